"""A store fixture that reads and writes the state bucket as cdkd does."""

import json
import time

from tests.helpers.store import SECRET, StoreFixture, create_move, create_refactor

REGION = "us-east-1"
PENDING_MOVES_KEY = "_refactor/pending.json"


def create_record(physical_id, *dependencies, type="AWS::SQS::Queue", **extra_fields):
    fields = {"physicalId": physical_id, "resourceType": type, "properties": {"Password": SECRET}}
    return fields | ({"dependencies": list(dependencies)} if dependencies else {}) | extra_fields


def create_state(stack, resources, **extra_fields):
    fields = {"version": 16, "region": REGION, "stackName": stack, "resources": resources}
    return fields | {"outputs": {}, "lastModified": 1} | extra_fields


def create_pending_move(source, target, from_stack="App", to_stack="Data"):
    source_fields = {"fromStack": from_stack, "fromRegion": REGION, "from": source}
    return source_fields | {"toStack": to_stack, "toRegion": REGION, "to": target, "startedAt": 1}


def create_move_out_mark(source, target, to_stack="Data"):
    return {"from": source, "toStack": to_stack, "toRegion": REGION, "to": target, "startedAt": 1}


def clear_guards(document):
    """Edit `document` as a deploy of matching code does. CDK gives a resource's two policies the same value."""
    for record in document["resources"].values():
        if record.get("deletionPolicy") == "Retain":
            del record["deletionPolicy"]
            if "updateReplacePolicy" in record:
                record["deletionPolicy"] = record["updateReplacePolicy"]
    return document


class CdkdStore(StoreFixture):
    tool = "cdkd"

    def __init__(self, server, stacks=None, *, compare_guards=False, **options):
        super().__init__(server, **options)
        self.compare_guards = compare_guards
        self.stacks = []
        for stack, resources in (stacks or {}).items():
            self.save(stack, create_state(stack, resources))

    def get_state_key(self, stack, file="state.json"):
        return f"{stack}/{REGION}/{file}"

    def load(self, stack, file="state.json"):
        body = self.get(self.get_state_key(stack, file))
        return body and json.loads(body)

    def save(self, stack, document, file="state.json"):
        if stack not in self.stacks:
            self.stacks.append(stack)
        body = document if isinstance(document, bytes) else json.dumps(document, indent=2)
        return self.put(self.get_state_key(stack, file), body, ContentType="application/json")

    def update(self, stack, mutate):
        document = self.load(stack)
        mutate(document)
        self.save(stack, document | {"lastModified": document["lastModified"] + 1})

    def read_ids(self, stack):
        return {name: record["physicalId"] for name, record in self.load(stack)["resources"].items()}

    def read_pending_moves(self):
        return json.loads(self.get(PENDING_MOVES_KEY) or '{"moves": []}')["moves"]

    def lock(self, stack, owner="ana@build-7:4242", minutes=30):
        timestamp = int(time.time() * 1000)
        self.save(
            stack, {"owner": owner, "timestamp": timestamp, "expiresAt": timestamp + minutes * 60_000}, "lock.json"
        )

    def force_unlock(self, *stacks):
        for stack in stacks or self.stacks:
            self.delete(self.get_state_key(stack, "lock.json"))

    def finish_moves(self):
        """Finish the pending moves, as `cdkd refactor` does before its own work."""
        for move in self.read_pending_moves():
            source, target = self.load(move["fromStack"]), self.load(move["toStack"])
            if record := source["resources"].pop(move["from"], None):
                target["resources"].setdefault(move["to"], record | {"dependencies": []})
            source.pop("pendingMovesOut", None)
            for stack, document in ((move["toStack"], target), (move["fromStack"], source)):
                self.save(stack, document | {"lastModified": document["lastModified"] + 1})
        self.delete(PENDING_MOVES_KEY)

    def list_tracked_ids(self):
        return {(stack, name): record for stack in self.stacks for name, record in self.read_ids(stack).items()}

    def read_contents(self):
        """Omit destroy guards unless `compare_guards` is set, because an undo writes guards too."""
        documents = {stack: self.load(stack) | {"lastModified": None} for stack in self.stacks}
        return (
            documents
            if self.compare_guards
            else {stack: clear_guards(document) for stack, document in documents.items()}
        )

    def get_policies(self, stack):
        resources = self.load(stack)["resources"]
        return {name: record["deletionPolicy"] for name, record in resources.items() if "deletionPolicy" in record}

    def deploy_matching_code(self, *stacks):
        for stack in stacks or self.stacks:
            self.update(stack, clear_guards)

    def is_deploy_blocked(self, stack):
        is_pending = any(stack in (move["fromStack"], move["toStack"]) for move in self.read_pending_moves())
        return is_pending or "pendingMovesOut" in self.load(stack)

    def list_locks_and_markers(self):
        locks = [key for key in self.list_etags() if key.endswith("/lock.json")]
        return locks + ([PENDING_MOVES_KEY] if b'"from"' in (self.get(PENDING_MOVES_KEY) or b"") else [])

    def deploy_resource(self, stack, name):
        self.update(stack, lambda document: document["resources"].update({name: create_record(f"{stack}-{name}")}))


def create_sample_store(server, **options):
    """Create two stacks. `Fn` depends on `Db` and `Queue`, and `Db` on `Key`."""
    app = {
        "Key": create_record("key-1", type="AWS::KMS::Key"),
        "Db": create_record("db-1", "Key", type="AWS::DynamoDB::Table"),
        "Queue": create_record("queue-1"),
        "Legacy": create_record("legacy-1", type="AWS::S3::Bucket"),
        "Fn": create_record("fn-1", "Db", "Legacy", "Queue", type="AWS::Lambda::Function"),
    }
    return CdkdStore(server, {"App": app, "Data": {"Logs": create_record("logs-1")}}, **options)


RENAME = create_refactor(stack="App", moves=[create_move("Queue", "WorkQueue")])
MOVE = create_refactor(stack="App", moves=[create_move("Db", "Store", toStack="Data")])
SPLIT = create_refactor(
    stack="App", forget=["Legacy"], moves=[create_move("Db", "Store", toStack="Data"), create_move("Queue", "Db")]
)
