"""Terraform's state, as the binaries themselves read and write it."""

import copy
import hashlib
import json
import re
import uuid

from testenv.terraform import TerraformProject, render_s3_backend
from tests.helpers.store import SECRET, StoreFixture, create_move, create_refactor

BUILT_IN = 'provider["terraform.io/builtin/terraform"]'
GUARD_ALIAS = re.compile(r"\.stateshift_\w+--guard(--)?")
APP, DATA = "app.tfstate", "data.tfstate"


def create_instance(id, *dependencies, key=None, **extra_fields):
    """Return a `terraform_data` instance whose code is `input = SECRET`."""
    value = {"value": SECRET, "type": "string"}
    attributes = {"id": id, "input": value, "output": value, "triggers_replace": None}
    fields = {"schema_version": 0, "attributes": attributes, "sensitive_attributes": []}
    fields |= {"dependencies": sorted(dependencies)} if dependencies else {}
    return ({} if key is None else {"index_key": key}) | fields | extra_fields


def create_resource(
    name, *instances, module=None, type="terraform_data", mode="managed", provider=BUILT_IN, **extra_fields
):
    fields = {"module": module, "mode": mode, "type": type, "name": name, "provider": provider}
    return {name: value for name, value in fields.items() if value} | {"instances": list(instances)} | extra_fields


def create_keyed_resource(name, *keys, **options):
    """Return a resource whose ids are `NAME-KEY`."""
    return create_resource(name, *(create_instance(f"{name}-{key}", key=key) for key in keys), **options)


def sort_resources(resources):
    return sorted(resources, key=lambda entry: [entry.get(part, "") for part in ("module", "mode", "type", "name")])


def create_state(stack, resources, **extra_fields):
    lineage = str(uuid.UUID(bytes=hashlib.sha256(stack.encode()).digest()[:16]))
    header = {"version": 4, "terraform_version": "1.11.0", "serial": 1, "lineage": lineage, "outputs": {}}
    return header | {"resources": sort_resources(resources), "check_results": None} | extra_fields


def index_instances(document):
    """Index the objects by label: its address with the last key as JSON, and ` (deposed)` if it is."""
    instances = {}
    for entry in document["resources"] if document else ():
        parts = (entry.get("module"), entry["mode"] == "data" and "data", entry["type"], entry["name"])
        for fields in entry["instances"]:
            key = f"[{json.dumps(fields['index_key'], ensure_ascii=False)}]" if "index_key" in fields else ""
            instances[".".join(filter(None, parts)) + key + (" (deposed)" if "deposed" in fields else "")] = fields
    return instances


def index_ids(document):
    objects = index_instances(document).items()
    return {label: (fields.get("attributes") or fields["attributes_flat"]).get("id") for label, fields in objects}


def index_dependencies(document):
    """Index `dependencies` by label, without self-dependency guards."""
    objects = index_instances(strip_guards(document))
    return {label: fields["dependencies"] for label, fields in objects.items() if "dependencies" in fields}


def strip_guards(document):
    """Return a copy of the state `document` without destroy guards."""
    document = copy.deepcopy(document)
    for entry in document["resources"] if document else ():
        for fields in (entry, *entry["instances"]):
            if "provider" in fields:
                fields["provider"] = GUARD_ALIAS.sub(lambda match: "." if match[1] else "", fields["provider"])
            markers = [name for name in fields.get("dependencies", ()) if name.endswith("--guard")]
            if markers:
                module = re.sub(r'\[(\d+|"([^"\\]|\\.)*")\]', "", entry.get("module", ""))
                for name in (*markers, ".".join(filter(None, (module, entry["type"], entry["name"])))):
                    fields["dependencies"].remove(name)
                if not fields["dependencies"]:
                    del fields["dependencies"]
    return document


def list_guards(document):
    """Return the guards of each guarded object, by its label: `alias`, `dependency` or `alias+dependency`."""
    guards = {}
    for entry in document["resources"] if document else ():
        for label, fields in index_instances({"resources": [entry]}).items():
            has_alias = GUARD_ALIAS.search(fields.get("provider") or entry["provider"])
            has_dependency = any(name.endswith("--guard") for name in fields.get("dependencies", ()))
            if has_alias or has_dependency:
                guards[label] = "+".join(["alias"] * bool(has_alias) + ["dependency"] * has_dependency)
    return guards


def create_lock_body(who="ana@build-7", id="7d0c5f0e-5f0b-4c0e-9a53-2f1d3a6b8c11"):
    info = {"ID": id, "Operation": "OperationTypeApply", "Info": "", "Who": who, "Version": "1.15.5"}
    return json.dumps(info | {"Created": "2020-01-02T03:04:05.123456789Z", "Path": ""}, separators=(",", ":"))


class TerraformStore(StoreFixture):
    """The `s3` backend with the lock file. `stacks` gives each stack's resources."""

    tool = "terraform"

    def __init__(self, server, stacks=None, **options):
        super().__init__(server, **{"terraform": {"locking": "LockfileOnly"}} | options)
        self.save_stacks(stacks)

    def save_stacks(self, stacks):
        for stack, resources in (stacks or {}).items():
            self.save(stack, create_state(stack, resources))

    @property
    def stacks(self):
        return [key for key in self.list_etags() if not key.endswith(".tflock")]

    def read(self, stack):
        return self.get(stack)

    def write(self, stack, body):
        return self.put(stack, body, ContentType="application/json")

    def load(self, stack):
        body = self.read(stack)
        return json.loads(body) if body else None

    def save(self, stack, document):
        body = document if isinstance(document, bytes) else f"{json.dumps(document, indent=2)}\n".encode()
        return self.write(stack, body)

    def update(self, stack, change):
        document = self.load(stack)
        change(document)
        ordered = sort_resources(document["resources"])
        return self.save(stack, document | {"serial": document["serial"] + 1, "resources": ordered})

    def read_ids(self, stack):
        return index_ids(self.load(stack))

    def read_dependencies(self, stack):
        return index_dependencies(self.load(stack))

    def list_guards(self):
        return {(stack, label): kind for stack in self.stacks for label, kind in list_guards(self.load(stack)).items()}

    def lock(self, stack, body=None):
        self.put(f"{stack}.tflock", body or create_lock_body())

    def read_lock_info(self, stack):
        body = self.get(f"{stack}.tflock")
        return body and json.loads(body)

    def force_unlock(self, stack):
        self.delete(f"{stack}.tflock")

    def render_backend(self, stack, **extra_fields):
        return render_s3_backend(self.server, self.bucket, f"{self.prefix}/{stack}", **extra_fields)

    def create_project(self, directory, stack, binary="terraform", code="", **extra_fields):
        """Return a project of the real binary, initialized on `stack`."""
        return TerraformProject(directory, binary, self.render_backend(stack, **extra_fields)).write(code).init()

    def list_tracked_ids(self):
        return {(stack, label): id for stack in self.stacks for label, id in self.read_ids(stack).items()}

    def read_contents(self):
        """An undo empties a state that its run created, and the lineage of such a state is random.

        An undo also writes guards of its own, so `list_guards` reports those separately.
        """
        documents = {stack: strip_guards(self.load(stack)) for stack in self.stacks}
        return {
            stack: document | {"serial": None, "lineage": document["lineage"] == create_state(stack, [])["lineage"]}
            for stack, document in documents.items()
            if document and document["resources"]
        }

    def is_deploy_blocked(self, stack):
        return self.read_lock_info(stack) is not None

    def list_locks_and_markers(self):
        return [key for key in self.list_etags() if key.endswith(".tflock")]

    def deploy_resource(self, stack, name):
        added = create_resource(name, create_instance(f"{stack}-{name}"))
        return self.update(stack, lambda document: document["resources"].append(added))


def create_sample_store(server, store_class=TerraformStore, **options):
    """Create two stacks. `fn` depends on `db`, `key`, `legacy` and `queue`, and `db` on `key`."""
    dependencies = [f"terraform_data.{name}" for name in ("db", "key", "legacy", "queue")]
    app = [
        create_resource("key", create_instance("key-1")),
        create_resource("db", create_instance("db-1", "terraform_data.key")),
        create_resource("queue", create_instance("queue-1")),
        create_resource("legacy", create_instance("legacy-1")),
        create_resource("fn", create_instance("fn-1", *dependencies)),
    ]
    return store_class(server, {APP: app, DATA: [create_resource("logs", create_instance("logs-1"))]}, **options)


def render_code(*names):
    """Return the code that matches these resources of the sample store."""
    return "".join(f'resource "terraform_data" "{name}" {{\n  input = "{SECRET}"\n}}\n' for name in names)


RENAME = create_refactor(stack=APP, moves=[create_move("terraform_data.queue", "terraform_data.work_queue")])
MOVE = create_refactor(stack=APP, moves=[create_move("terraform_data.db", "terraform_data.store", toStack=DATA)])
SPLIT = create_refactor(
    stack=APP,
    forget=["terraform_data.legacy"],
    moves=[
        create_move("terraform_data.db", "terraform_data.store", toStack=DATA),
        create_move("terraform_data.queue", "terraform_data.db"),
    ],
)


def create_password(name, value=None, **options):
    """Return a `random_password`, whose id is always `none`."""
    attributes = {"id": "none", "result": value or f"{name}-{options}"}
    return create_resource(name, create_instance("none", attributes=attributes), type="random_password", **options)
