"""A store on a real server. It reads and writes state as the store's tool does, without the product's code."""

import secrets
from abc import ABC, abstractmethod
from functools import cache

from botocore.exceptions import ClientError

from stateshift.api.kinds import KINDS
from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from stateshift.jobs.runner import Runner
from stateshift.jobs.store_factory import StoreClient
from stateshift.storage.aws import AccessKey, AwsClientFactory
from stateshift.storage.credentials import SecretVariables
from testenv.servers import ACCESS_KEY, REGION, SECRET_KEY

SECRET = "marker-secret-7f3a"
"""A canary in attribute values. It must not appear in any output."""

_AWS = AwsClientFactory()


def create_manifest(kind, name, **spec):
    return KINDS[kind].model_validate({"metadata": {"name": name}, "spec": spec})


def create_refactor(name="split", **spec):
    """`interlock` defaults to false, which every tool accepts. Pass `interlock=None` to leave it unset."""
    return create_manifest("StateRefactor", name, **{"storeRef": {"name": "prod"}, "interlock": False, **spec})


def create_rollback(name="back", **spec):
    return create_manifest("StateRollback", name, **{"storeRef": {"name": "prod"}, **spec})


def create_undo(name="split"):
    return create_rollback(f"undo-{name}", undo={"name": name})


def create_move(source, destination=None, **extra_fields):
    return {"from": source, **({"to": destination} if destination else {}), **extra_fields}


@cache
def _get_shared_bucket(server, versioned):
    return server.create_bucket(versioned=versioned)


class StoreFixture(ABC):
    """A unique prefix in a bucket. The fixture is also the ReferenceResolver of the runs that it starts."""

    tool: str
    aws = _AWS

    def __init__(self, server, *, versioned=True, bucket=None, **spec):
        self.server = server
        self.bucket = bucket or _get_shared_bucket(server, versioned)
        self.prefix = f"w{secrets.token_hex(6)}"
        self.key = AccessKey(ACCESS_KEY, SECRET_KEY)
        self.secrets = {}
        self.config_maps = {}
        self.api_client = None
        s3 = {"bucket": self.bucket, "prefix": self.prefix, "region": REGION, "endpoint": server.url}
        self.specs = {"prod": {"tool": self.tool, "s3": s3, **spec}}

    @abstractmethod
    def list_tracked_ids(self) -> dict[tuple[str, str], str]:
        """Return the id of every tracked object, by stack and address."""

    @abstractmethod
    def read_contents(self):
        """Return every state without the fields that change on each write, such as serials and timestamps."""

    @abstractmethod
    def is_deploy_blocked(self, stack) -> bool:
        """Return whether the tool would refuse to deploy `stack`, even after every lock with a TTL has expired."""

    @abstractmethod
    def list_locks_and_markers(self) -> list[str]:
        """Return a name for every lock and pending marker."""

    @abstractmethod
    def deploy_resource(self, stack, name):
        """Add a resource to `stack`, as an unrelated deploy would. The resource depends only on `name`."""

    def create_runner(self, hooks=None):
        return Runner(self, hooks)

    def apply(self, request, **options):
        return self.create_runner().apply(request, **options)

    def assert_applied(self, request):
        result = self.apply(request, approve=True)
        assert (result.phase, result.reason) == (RunPhase.SUCCEEDED, Reason.APPLIED), result.message
        return result

    def assert_rejected(self, request, reason, *expected_texts):
        """Apply `request`, and assert that it fails with `reason`, reports `expected_texts` and changes nothing."""
        initial_state = self.list_etags(), self.list_locks_and_markers()
        result = self.apply(request, approve=True)
        assert result.reason is reason, result.message
        assert result.phase is not RunPhase.SUCCEEDED
        assert (self.list_etags(), self.list_locks_and_markers()) == initial_state
        assert not result.is_open
        assert SECRET not in result.message
        for text in expected_texts:
            assert text in result.message
        return result

    def create_state_set(self):
        return StoreClient("prod", self).create_state_set()

    def read_records(self):
        return self.create_state_set().records.read_all_records()

    def list_etags(self, key_prefix=""):
        """Return the ETags of the tool's objects under `key_prefix`, by key."""
        pages = self.server.s3.get_paginator("list_objects_v2").paginate(
            Bucket=self.bucket, Prefix=f"{self.prefix}/{key_prefix}"
        )
        etags = {item["Key"].partition("/")[2]: item["ETag"] for page in pages for item in page.get("Contents", ())}
        return {key: etag for key, etag in etags.items() if not key.startswith("_stateshift/")}

    def get(self, key):
        try:
            return self.server.s3.get_object(Bucket=self.bucket, Key=f"{self.prefix}/{key}")["Body"].read()
        except ClientError as error:
            if error.response["Error"]["Code"] != "NoSuchKey":
                raise
            return None

    def put(self, key, body, **headers):
        return self.server.s3.put_object(Bucket=self.bucket, Key=f"{self.prefix}/{key}", Body=body, **headers)

    def delete(self, key):
        self.server.s3.delete_object(Bucket=self.bucket, Key=f"{self.prefix}/{key}")

    def get_store(self, name):
        return create_manifest("StateStore", name, **self.specs[name])

    def list_stores(self):
        return [self.get_store(name) for name in self.specs]

    def get_credentials(self, store, field):
        values = {
            "AWS_ACCESS_KEY_ID": self.key.id,
            "AWS_SECRET_ACCESS_KEY": self.key.secret,
            "AWS_SESSION_TOKEN": self.key.token or "",
        }
        return SecretVariables("credentials", {name: value.encode() for name, value in values.items()})

    def get_secret(self, ref, variable):
        return self.secrets.get(variable)

    def get_config_map(self, name):
        return self.config_maps[name]

    def get_kube_client(self):
        return self.api_client
