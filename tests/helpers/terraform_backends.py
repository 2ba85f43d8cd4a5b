"""Terraform's two other ways to lock: a DynamoDB table, and a Lease beside state in Secrets."""

import gzip
import hashlib
import json
import random
import secrets
from base64 import b64decode, b64encode
from functools import cache

from stateshift.kube.client import KubeClient, ObjectKey, send_request
from testenv.terraform import render_kubernetes_backend
from tests.helpers.store import create_manifest
from tests.helpers.terraform import TerraformStore, create_instance, create_lock_body, create_resource

CHUNK_SIZE = 2**20
PENDING_MARKER = "terraform_data.stateshift-pending-move"
LOCK_INFO_ANNOTATION = "app.terraform.io/lock-info"


@cache
def _create_lock_table(moto):
    client = moto.create_client("dynamodb")
    client.create_table(
        TableName="locks",
        KeySchema=[{"AttributeName": "LockID", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "LockID", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    return client


class DynamoDbStore(TerraformStore):
    """A backend that locks only in the table. `moto` serves the table, and `server` serves the bucket."""

    def __init__(self, server, stacks=None, *, moto, **options):
        self.moto, self.table = moto, _create_lock_table(moto)
        super().__init__(server, stacks, terraform={"dynamodbTable": "locks"}, awsEndpoint=moto.url, **options)

    def get_item(self, stack, attribute, suffix=""):
        matches = self.table.get_item(TableName="locks", Key=self._get_item_key(stack + suffix))
        return matches.get("Item", {}).get(attribute, {}).get("S")

    def set_item(self, stack, attribute, text, suffix=""):
        self.table.put_item(TableName="locks", Item=self._get_item_key(stack + suffix) | {attribute: {"S": text}})

    def write(self, stack, body):
        response = super().write(stack, body)
        self.set_item(stack, "Digest", hashlib.md5(body).hexdigest(), "-md5")
        return response

    def load(self, stack):
        digest = self.get_item(stack, "Digest", "-md5")
        assert digest in (None, hashlib.md5(self.read(stack) or b"").hexdigest()), "Terraform could not read this"
        return super().load(stack)

    def lock(self, stack, body=None):
        self.set_item(stack, "Info", body or create_lock_body())

    def read_lock_info(self, stack):
        return json.loads(self.get_item(stack, "Info") or "null")

    def force_unlock(self, stack):
        super().force_unlock(stack)
        self.table.delete_item(TableName="locks", Key=self._get_item_key(stack))

    def render_backend(self, stack, **extra_fields):
        table = {"dynamodb": self.moto, "dynamodb_table": "locks", "use_lockfile": False}
        return super().render_backend(stack, **table | extra_fields)

    def list_locks_and_markers(self):
        return super().list_locks_and_markers() + [stack for stack in self.stacks if self.read_lock_info(stack)]

    def _get_item_key(self, stack):
        return {"LockID": {"S": f"{self.bucket}/{self.prefix}/{stack}"}}


class UnlockedStore(TerraformStore):
    """A backend that takes no lock, so only the pending marker stops an apply."""

    def __init__(self, server, stacks=None, **options):
        super().__init__(server, stacks, terraform={"locking": "None"}, **options)

    def is_deploy_blocked(self, stack):
        return PENDING_MARKER in self.read_ids(stack)

    def list_tracked_ids(self):
        return {key: object_id for key, object_id in super().list_tracked_ids().items() if key[1] != PENDING_MARKER}

    def render_backend(self, stack, **extra_fields):
        return super().render_backend(stack, use_lockfile=False, **extra_fields)

    def list_locks_and_markers(self):
        return super().list_locks_and_markers() + list(filter(self.is_deploy_blocked, self.stacks))


@cache
def _connect_cluster(cluster):
    return KubeClient.connect(str(cluster.kubeconfig))


class UnreadableStateError(Exception):
    """The parts of a state do not make one gzip stream."""


class SecretsStore(TerraformStore):
    """The `kubernetes` backend, in a namespace of its own unless it is given one. A stack is a `secret_suffix`."""

    def __init__(self, cluster, stacks=None, *, namespace=None, labels=None):
        self.server, self.kube, self.labels = cluster, _connect_cluster(cluster), labels or {}
        self.api_client, self.secrets = self.kube.api_client, {}
        self.namespace = namespace or f"w{secrets.token_hex(6)}"
        self.specs = {"prod": {"tool": "terraform", "kubernetes": {}}}
        if not namespace:
            send_request(
                self.kube.api_client,
                "POST",
                "/api/v1/namespaces",
                {"metadata": {"name": self.namespace}},
                self.kube.timeout,
            )
        self.save_stacks(stacks)

    def get_store(self, name):
        store = create_manifest("StateStore", name, **self.specs[name])
        return store.model_copy(update={"metadata": store.metadata.model_copy(update={"namespace": self.namespace})})

    def list_resources(self, kind):
        return list(self.kube.list_objects(kind, self.namespace))

    def list_chunks(self, stack=None):
        """List the state Secrets by label, as Terraform does."""
        matches = (item for item in self.list_resources("Secret") if item["metadata"].get("labels", {}).get("tfstate"))
        return [item for item in matches if stack in (None, item["metadata"]["labels"]["tfstateSecretSuffix"])]

    @property
    def stacks(self):
        return sorted({item["metadata"]["labels"]["tfstateSecretSuffix"] for item in self.list_chunks()})

    def list_etags(self):
        return {item["metadata"]["name"]: item["metadata"]["resourceVersion"] for item in self.list_chunks()}

    def read(self, stack):
        try:
            return gzip.decompress(b"".join(b64decode(item["data"]["tfstate"]) for item in self.list_chunks(stack)))
        except Exception as error:
            raise UnreadableStateError(stack) from error

    def write(self, stack, body):
        for item in self.list_chunks(stack):
            self.kube.delete(ObjectKey.from_object(item))
        compressed = gzip.compress(body, 1)
        for index, start in enumerate(range(0, len(compressed), CHUNK_SIZE)):
            name = f"tfstate-default-{stack}" + (f"-part-{index}" if index else "")
            metadata = self._build_metadata(name, stack) | {"annotations": {"encoding": "gzip"}}
            data = {"tfstate": b64encode(compressed[start : start + CHUNK_SIZE]).decode()}
            self.kube.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})

    def get_lease(self, stack):
        return self.kube.get(ObjectKey("Lease", self.namespace, f"lock-tfstate-default-{stack}"))

    def lock(self, stack, body=None):
        body = body or create_lock_body()
        metadata = self._build_metadata(f"lock-tfstate-default-{stack}", stack) | {
            "annotations": {LOCK_INFO_ANNOTATION: body}
        }
        self.kube.create({"kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": json.loads(body)["ID"]}})

    def read_lock_info(self, stack):
        lease = self.get_lease(stack)
        return (
            json.loads(lease["metadata"]["annotations"][LOCK_INFO_ANNOTATION])
            if lease and "holderIdentity" in lease["spec"]
            else None
        )

    def force_unlock(self, stack):
        patch = {"metadata": {"annotations": {LOCK_INFO_ANNOTATION: None}}, "spec": {"holderIdentity": None}}
        self.kube.patch(ObjectKey.from_object(self.get_lease(stack)), patch)

    def render_backend(self, stack, **extra_fields):
        return render_kubernetes_backend(self.server, self.namespace, stack, labels=self.labels, **extra_fields)

    def list_locks_and_markers(self):
        return [item["metadata"]["name"] for item in self.list_resources("Lease") if "holderIdentity" in item["spec"]]

    def _build_metadata(self, name, stack):
        labels = {"tfstate": "true", "tfstateSecretSuffix": stack, "tfstateWorkspace": "default"}
        labels |= {"app.kubernetes.io/managed-by": "terraform"} | self.labels
        return {"name": name, "namespace": self.namespace, "labels": labels}


@cache
def create_large_resource(name, size):
    """Return a resource that takes about `size` bytes once it is compressed."""
    noise = b64encode(random.Random(name).randbytes(size)).decode()
    return create_resource(name, create_instance(f"{name}-1", private=noise))
