"""Alchemy's bucket, as Alchemy itself reads and writes it, and a deploy simulated by the rules of its engine."""

import base64
import hashlib
import json
import time
from dataclasses import dataclass, field

from tests.helpers.store import SECRET, StoreFixture, create_move, create_refactor

APP, DATA = "shop/prod", "data/prod"
LEASE, MARKER, OUTPUT = "__lease__.json", "stateshift-fence.json", "__stack_output__.json"


def derive_instance_id(name):
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def generate_name(stage, fqn):
    stack, stage = stage.split("/")
    suffix = base64.b32encode(bytes.fromhex(derive_instance_id(fqn))).decode().lower()[:16]
    return f"{stack}-{fqn.rpartition('/')[2]}-{stage}-{suffix}"


def derive_name_fields(fqn):
    *ids, logical_id = fqn.split("/")
    namespace = None
    for segment in ids:
        namespace = {"Id": segment} | ({"Parent": namespace} if namespace else {})
    return {"fqn": fqn, "logicalId": logical_id} | ({"namespace": namespace} if namespace else {})


def create_row(fqn, *downstream, **extra_fields):
    """Return a deployed resource with an explicit name and the instance id `derive_instance_id(fqn)`."""
    name = f"stated-{derive_instance_id(fqn)[:6]}"
    return {
        "status": "created",
        **derive_name_fields(fqn),
        "instanceId": derive_instance_id(fqn),
        "resourceType": "AWS.SQS.Queue",
        "props": {"queueName": name, "password": {"__redacted__": SECRET}},
        "attr": {"queueName": name},
        "bindings": [],
        "providerVersion": 0,
        "downstream": list(downstream),
        "removalPolicy": "destroy",
    } | extra_fields


def create_unnamed_row(fqn, *downstream, stage=APP):
    """Return a resource whose name Alchemy generated."""
    name = generate_name(stage, fqn)
    return create_row(
        fqn, *downstream, props={}, attr={"queueArn": f"arn:aws:sqs:us-east-1:1:{name}", "queueName": name}
    )


def create_action_row(fqn, *downstream):
    fields = {"kind": "action", "status": "ran", **derive_name_fields(fqn), "actionType": "Seed", "inputHash": "a42e"}
    return fields | {"input": {"password": SECRET}, "output": {}, "downstream": list(downstream)}


def to_old_generation(deployed_row):
    """Return the `old` of a moved row that has dependents or has changed stage."""
    return deployed_row | {"props": deployed_row["props"] | {"stateshift:moved": True}}


def add_guard(old, run="StateRefactor default/split"):
    """Return the `old` generation with the destroy guard of `run`."""
    return old | {"removalPolicy": "protect", "stateshift": {"policy": old["removalPolicy"], "guard": run}}


def is_protected(document):
    generations = [document, document["old"]] if document["status"] == "updating" else [document]
    return any(generation.get("removalPolicy") == "protect" for generation in generations)


def normalize_row(stage, fqn, document):
    """Return the deployed row if `document` is `updating` only to hold a guard, as after an undo."""
    old = document.get("old", {})
    if document.get("stateshift") != {"branded": f"{stage}/{fqn}"} or "guard" not in old.get("stateshift", {}):
        return document
    deployed_row = old | {"props": document["props"], "removalPolicy": old["stateshift"]["policy"]}
    return {name: value for name, value in deployed_row.items() if name != "stateshift"}


def get_file_name(fqn):
    return fqn.replace("/", "__") + ".json"


def decode_row(body):
    return json.loads(body.partition(b"\n")[2] if body.startswith(b"alchemy:sealed:") else body)


@dataclass
class DeployResult:
    """What a deploy does, by FQN."""

    refused: bool = False
    created: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    """Orphans whose resource is deleted in the cloud."""
    forgotten: list[str] = field(default_factory=list)


def plan_deploy(rows, program):
    """Return what a deploy of the FQNs in `program` would do to `rows`."""
    deploy = DeployResult(created=[fqn for fqn in program if fqn not in rows])
    for fqn, document in rows.items():
        policy = document.get("removalPolicy", "destroy")
        if fqn in program and document["status"] == "updating":
            assert document["old"]["instanceId"] == document["instanceId"], "the engine crashes without `old`"
            deploy.updated.append(fqn)
        elif fqn not in program and is_protected(document):
            return DeployResult(refused=True)
        elif fqn not in program:
            (deploy.deleted if policy == "destroy" and "instanceId" in document else deploy.forgotten).append(fqn)
    return deploy


class AlchemyStore(StoreFixture):
    tool = "alchemy"

    def __init__(self, server, stages=None, **options):
        super().__init__(server, **options)
        self._bodies = {}  # By ETag.
        for stage, rows in (stages or {}).items():
            for document in rows:
                self.save(stage, document)

    def save(self, stage, document, **headers):
        return self.put(f"{stage}/{get_file_name(document['fqn'])}", json.dumps(document, indent=2).encode(), **headers)

    def create_row(self, stage, document):
        """Write `document` as a deploy does: with the status `creating` first."""
        self.save(stage, document | {"status": "creating"})
        self.save(stage, document)

    def put(self, key, body, **headers):
        response = super().put(key, body, **headers)
        self._bodies[response["ETag"]] = body
        return response

    def upload(self, root):
        for path in root.rglob("*.json"):
            self.put(path.relative_to(root).as_posix(), path.read_bytes())
        return self

    def read_files(self):
        etags = self.list_etags()
        self._bodies |= {etag: self.get(key) for key, etag in etags.items() if etag not in self._bodies}
        return {key: self._bodies[etag] for key, etag in etags.items()}

    def read_stages(self):
        """Return every row except the pending marker, by stage and by the FQN that Alchemy reads from its key."""
        stages = {}
        for key, body in self.read_files().items():
            stage, _, file_name = key.rpartition("/")
            if stage and file_name.endswith(".json") and file_name not in (LEASE, MARKER, OUTPUT):
                stages.setdefault(stage, {})[file_name.removesuffix(".json").replace("__", "/")] = decode_row(body)
        return stages

    def read_rows(self, stage=APP):
        return self.read_stages().get(stage, {})

    def read_ids(self, stage=APP):
        return {fqn: document.get("instanceId") for fqn, document in self.read_rows(stage).items()}

    def put_lease(self, stage=APP, token="0dc40e51-befe-4580-8335-c3b5f769af02", seconds=60):
        body = {"token": token, "expiresAt": int((time.time() + seconds) * 1000)}
        self.put(f"{stage}/{LEASE}", json.dumps(body).encode())

    def preview_deploy(self, stage, program):
        """Return what a deploy would do after any lease has expired."""
        return (
            DeployResult(refused=True) if self.is_deploy_blocked(stage) else plan_deploy(self.read_rows(stage), program)
        )

    def deploy_program(self, stage, program):
        """Deploy the FQNs in `program`, each with the default removal policy."""
        deploy, rows = self.preview_deploy(stage, program), self.read_rows(stage)
        for fqn in deploy.created:
            self.create_row(stage, create_row(fqn, instanceId=derive_instance_id(f"new {fqn}")))
        for fqn in deploy.updated:
            fields = {name: value for name, value in rows[fqn].items() if name not in ("old", "stateshift")}
            self.save(stage, fields | {"status": "updated", "removalPolicy": "destroy"})
        for fqn in (*deploy.deleted, *deploy.forgotten):
            self.delete(f"{stage}/{get_file_name(fqn)}")
        return deploy

    def list_tracked_ids(self):
        rows = ((stage, fqn, document) for stage, rows in self.read_stages().items() for fqn, document in rows.items())
        return {(stage, fqn): document["instanceId"] for stage, fqn, document in rows if "instanceId" in document}

    def read_contents(self):
        return {
            stage: {fqn: normalize_row(stage, fqn, document) for fqn, document in rows.items()}
            for stage, rows in self.read_stages().items()
        }

    def get_guard_owners(self, stage=APP):
        """Return the run that guards each guarded row, by FQN."""
        notes = {fqn: document.get("old", {}).get("stateshift", {}) for fqn, document in self.read_rows(stage).items()}
        return {fqn: note["guard"] for fqn, note in notes.items() if "guard" in note}

    def is_deploy_blocked(self, stack):
        return f"{stack}/{MARKER}" in self.list_etags(f"{stack}/")

    def list_locks_and_markers(self):
        return [key for key in self.list_etags() if key.endswith(LEASE) or "/stateshift-" in key]

    def deploy_resource(self, stack, name):
        self.create_row(stack, create_row(name, instanceId=derive_instance_id(f"{stack} {name}")))


def create_sample_store(server, **options):
    """Create two stages. `Api` depends on `Store/Db`, `Queue` and `Legacy`, and `Store/Db` on `Store/Key`."""
    app = [
        create_row("Store/Key", "Store/Db"),
        create_row("Store/Db", "Api"),
        create_row("Queue", "Api"),
        create_row("Legacy", "Api"),
        create_row("Api"),
    ]
    return AlchemyStore(server, {APP: app, DATA: [create_row("Logs")]}, **options)


RENAME = create_refactor(stack=APP, moves=[create_move("Queue", "Jobs")])
MOVE = create_refactor(stack=APP, moves=[create_move("Store", toStack=DATA)])
