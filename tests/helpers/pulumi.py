"""A Pulumi S3 backend, read and written as the Pulumi CLI does."""

import gzip
import json
from base64 import b64decode
from functools import cache
from hashlib import sha256

import zstandard

from tests.helpers import pulumi_oracle as oracle
from tests.helpers.pulumi_oracle import REFERENCE_SIGNATURE, ROOT, SECRET_SIGNATURE, SIGNATURE_KEY
from tests.helpers.store import SECRET, StoreFixture, create_move, create_refactor

PASSPHRASE = "correct horse battery staple"
SALTS = {"app": "YXBwLXNhbHQ=", "data": "ZGF0YXNhbHQ="}
CODECS = {
    ".json": (bytes, bytes),
    ".json.gz": (gzip.compress, gzip.decompress),
    ".json.zst": (zstandard.compress, zstandard.decompress),
}
APP, DATA = "shop/app", "shop/data"
BUCKET, QUEUE, TABLE = "aws:s3/bucket:Bucket", "aws:sqs/queue:Queue", "aws:dynamodb/table:Table"


def create_resource_reference(resource):
    id_field = {"id": resource["id"]} if "id" in resource else {}
    return {SIGNATURE_KEY: REFERENCE_SIGNATURE, "urn": resource["urn"], **id_field, "packageVersion": ""}


def get_provider_reference(provider):
    return f"{provider['urn']}::{provider['id']}"


def strip_guard(resource):
    """Return `resource` without its destroy guard, if it has one."""
    prefix, _, original = resource.get("sourcePosition", "").partition(";")
    if not prefix.startswith("stateshift-guard:"):
        return resource
    fields = {name: value for name, value in resource.items() if name not in ("protect", "sourcePosition")}
    return fields | ({"sourcePosition": original} if original else {})


class Program:
    """Builds a checkpoint by registering resources in order, as an update does."""

    def __init__(self, stack=APP, *, salt=None, empty=False):
        self.project, self.name = stack.split("/")
        self.stack = stack
        self.resources = []
        self.sections = {}
        salt = salt or SALTS.get(self.name, SALTS["data"])
        self.key = oracle.derive_key(PASSPHRASE, salt)
        self.secrets_provider = {"type": "passphrase", "state": {"salt": f"v1:{salt}:{_encrypt_check_value(self.key)}"}}
        self.root = self.aws = None
        if not empty:
            self.root = self._register(ROOT, f"{self.project}-{self.name}", None, custom=False)
            self.aws = self._register("pulumi:providers:aws", "default", None, inputs={"region": "eu-west-1"})

    def add_component(self, type, name, parent=None, **fields):
        return self._register(type, name, parent or self.root, custom=False, **fields)

    def add_provider(self, name, parent=None, **fields):
        return self._register("pulumi:providers:aws", name, parent or self.root, **fields)

    def add_resource(self, type, name, parent=None, *, needs=(), provider=None, **fields):
        urns = [resource["urn"] for resource in needs]
        edges = {"dependencies": urns, "propertyDependencies": {"link": list(urns), "size": None}} if urns else {}
        fields = {"provider": get_provider_reference(provider or self.aws), "inputs": {"note": SECRET}} | edges | fields
        return self._register(type, name, parent or self.root, **fields)

    def create_secret(self, value=SECRET):
        return {SIGNATURE_KEY: SECRET_SIGNATURE, "ciphertext": oracle.encrypt(self.key, json.dumps(value).encode())}

    def to_document(self):
        manifest = {"time": "2026-01-02T03:04:05Z", "magic": sha256(b"v3.260.0").hexdigest(), "version": "v3.260.0"}
        latest = {"manifest": manifest, "secrets_providers": self.secrets_provider, "resources": self.resources}
        latest = {name: value for name, value in (latest | self.sections).items() if value}
        features = {
            oracle.FEATURES[field] for resource in self.resources for field in oracle.FEATURES if resource.get(field)
        }
        version = {"version": 4, "features": sorted(features)} if features else {"version": 3}
        return version | {"checkpoint": {"stack": f"organization/{self.stack}", "latest": latest}}

    def _register(self, type, name, parent, *, custom=True, **fields):
        type_prefix = oracle.split_urn(parent["urn"])[2] + "$" if parent and parent is not self.root else ""
        resource = {"urn": f"urn:pulumi:{self.name}::{self.project}::{type_prefix}{type}::{name}", "custom": custom}
        resource |= {"id": f"{self.name}-{name}-{len(self.resources)}"} if custom else {}
        resource |= {"type": type, "created": f"2026-01-02T03:04:05.{len(self.resources):06}Z"}
        resource |= {"parent": parent["urn"]} if parent else {}
        self.resources.append(resource | fields)
        return self.resources[-1]


@cache
def _encrypt_check_value(key):
    return oracle.encrypt(key, b"pulumi")


class CheckpointReader:
    """Reads checkpoints through the oracle. A subclass provides `stacks` and `load`."""

    compares_guards = False

    def get_secrets_key(self, latest):
        state = latest.get("secrets_providers", {}).get("state", {})
        if "encryptedkey" in state:
            context = {"team": "shop"} if "context_team=shop" in state["url"] else {}
            encrypted_key = b64decode(state["encryptedkey"])
            kms = self.server.create_client("kms")
            return kms.decrypt(CiphertextBlob=encrypted_key, EncryptionContext=context)["Plaintext"]
        return oracle.derive_key(PASSPHRASE, state["salt"].split(":")[1]) if "salt" in state else None

    def read_decrypted(self, stack):
        """Return the verified checkpoint with its secrets decrypted."""
        document = self.load(stack)
        oracle.verify_checkpoint(document, *stack.split("/"))
        return oracle.decrypt_secrets(document, self.get_secrets_key(document["checkpoint"].get("latest", {})))

    def read_resources(self, stack):
        """Return the decrypted live resources, keyed by the URN's qualified type and name."""
        resources = self.read_decrypted(stack)["checkpoint"]["latest"].get("resources", [])
        return {resource["urn"].split("::", 2)[2]: resource for resource in resources if not resource.get("delete")}

    def find_resource(self, stack, name):
        (match,) = (
            resource for resource in self.read_resources(stack).values() if oracle.split_urn(resource["urn"])[3] == name
        )
        return match

    def list_tracked_ids(self):
        return {
            (stack, address): resource["id"]
            for stack in self.stacks
            for address, resource in self.read_resources(stack).items()
            if "provider" in resource
        }

    def list_protected(self, stack):
        return [
            oracle.split_urn(entry["urn"])[3] for entry in self.read_resources(stack).values() if entry.get("protect")
        ]

    def read_contents(self):
        """Omit destroy guards unless `compares_guards` is set, because an undo adds them to the original state."""
        documents = {stack: self.read_decrypted(stack) for stack in self.stacks}
        for document in documents.values():
            latest = document["checkpoint"].get("latest", {})
            latest.get("manifest", {}).pop("time", None)
            if "resources" in latest and not self.compares_guards:
                latest["resources"] = list(map(strip_guard, latest["resources"]))
        return documents


class PulumiStore(CheckpointReader, StoreFixture):
    tool = "pulumi"

    def __init__(self, server, *programs, legacy=False, suffix=".json", **options):
        super().__init__(server, **options)
        self.legacy = legacy
        self.stacks = {}  # Maps each stack to the suffix of its key.
        self.secrets["STATESHIFT_PASSPHRASE"] = PASSPHRASE
        if not legacy:
            self.put(".pulumi/meta.yaml", "version: 1\n")
        for program in programs:
            self.save(program.stack, program.to_document(), suffix)

    def get_state_key(self, stack, suffix=None):
        return f".pulumi/stacks/{stack.split('/')[1] if self.legacy else stack}{suffix or self.stacks[stack]}"

    def get_lock_prefix(self, stack):
        return f".pulumi/locks/{stack.split('/')[1] if self.legacy else f'organization/{stack}'}/"

    def load(self, stack):
        return json.loads(CODECS[self.stacks[stack]][1](self.get(self.get_state_key(stack))))

    def save(self, stack, document, suffix=None):
        """Write `document`, and then delete the previous compression variant, as the CLI does."""
        previous = self.stacks.get(stack)
        self.stacks[stack] = suffix = suffix or previous or ".json"
        text = document if isinstance(document, bytes) else json.dumps(document, separators=(",", ":")).encode()
        response = self.put(self.get_state_key(stack), CODECS[suffix][0](text))
        if previous not in (None, suffix):
            self.delete(self.get_state_key(stack, previous))
        return response

    def update(self, stack, mutate_resources):
        """Call `mutate_resources` with the resource list, and re-encrypt each secret, as the CLI does."""
        document = self.load(stack)
        latest = document["checkpoint"]["latest"]
        mutate_resources(latest.setdefault("resources", []))
        key = self.get_secrets_key(latest)

        def reencrypt_secret(node):
            if node.get(SIGNATURE_KEY) != SECRET_SIGNATURE or "ciphertext" not in node:
                return node
            return node | {"ciphertext": oracle.encrypt(key, oracle.decrypt(key, node["ciphertext"]))}

        self.save(stack, json.loads(json.dumps(document), object_hook=reencrypt_secret))

    def run_program(self, stack, declared_resources):
        """Model `pulumi up` of a program. Return the URNs whose deletion blocked it, and those that it deleted."""
        document = self.load(stack)
        latest = document["checkpoint"]["latest"]
        blocked, deleted, latest["resources"] = oracle.plan_update(latest["resources"], declared_resources)
        if blocked:
            return blocked, []
        self.save(stack, document)
        return [], deleted

    def lock(self, stack, name="0c5f7e0e.json"):
        body = {"pid": 4242, "username": "ana", "hostname": "build-7", "timestamp": "2026-01-02T04:04:05+01:00"}
        self.put(self.get_lock_prefix(stack) + name, json.dumps(body))

    def cancel(self, stack):
        """Delete every lock of `stack`, as `pulumi cancel` does."""
        for key in self.list_etags(self.get_lock_prefix(stack)):
            self.delete(key)

    def is_deploy_blocked(self, stack):
        return bool(self.list_etags(self.get_lock_prefix(stack)))

    def list_locks_and_markers(self):
        return list(self.list_etags(".pulumi/locks/"))

    def deploy_resource(self, stack, name, **fields):
        assert not self.is_deploy_blocked(stack)
        program = Program(stack)
        added = program.add_resource(QUEUE, name, outputs={"url": name}, **fields)
        declared_resources = [program.root, program.aws, added]

        def register_resources(resources):
            resources += [
                resource
                for resource in declared_resources
                if resource["urn"] not in {existing["urn"] for existing in resources}
            ]

        self.update(stack, register_resources)


def create_sample_programs():
    """Return two programs. In the first, `worker` depends on the table in `store`, which depends on `key`."""
    app, data = Program(APP), Program(DATA)
    key = app.add_resource("aws:kms/key:Key", "key")
    component = app.add_component("shop:index:Store", "store")
    table = app.add_resource(TABLE, "table", component, needs=[key], outputs={"password": app.create_secret()})
    app.add_resource(BUCKET, "files", component, needs=[table])
    component["outputs"] = {
        "table": create_resource_reference(table),
        "hidden": app.create_secret({"table": create_resource_reference(table)}),
    }
    queue = app.add_resource(QUEUE, "queue")
    app.add_resource("aws:lambda/function:Function", "worker", needs=[table, queue])
    app.add_resource(BUCKET, "legacy", needs=[key], outputs={"token": app.create_secret()})
    data.add_resource(BUCKET, "logs")
    return app, data


def create_sample_store(server, **options):
    return PulumiStore(server, *create_sample_programs(), **options)


RENAME = create_refactor(stack=APP, moves=[create_move("queue", "jobs")])
MOVE = create_refactor(stack=APP, moves=[create_move("store", toStack=DATA)])
SPLIT = create_refactor(
    stack=APP,
    forget=["legacy"],
    moves=[create_move("store", "records", toStack=DATA), create_move("queue", toParent="key")],
)
