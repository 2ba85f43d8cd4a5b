"""Bad input gets a stable reason and a clear message, and no state is written."""

import json

import pytest

from stateshift.api.reasons import Reason
from stateshift.storage.aws import AccessKey
from tests.helpers.cdkd import (
    MOVE,
    PENDING_MOVES_KEY,
    RENAME,
    CdkdStore,
    create_record,
    create_sample_store,
    create_state,
)
from tests.helpers.store import SECRET, create_move, create_refactor

CORRUPT_STATES = {
    "truncated": json.dumps(create_state("Data", {"A": create_record("a")})).encode()[:-30],
    "empty": b"",
    "not UTF-8": json.dumps(create_state("Data", {})).encode("utf-16"),
    "a list": [SECRET],
    "no resources": {"version": 16},
    "resources is a list": create_state("Data", [SECRET]),
    "a record is text": create_state("Data", {"A": SECRET}),
    "a record has no type": create_state("Data", {"A": {"physicalId": "a", "properties": {}}}),
    "properties is text": create_state("Data", {"A": create_record("a") | {"properties": SECRET}}),
    "a negative generation": create_state("Data", {"A": create_record("a", nameGeneration=-1)}),
    "null marks": create_state("Data", {}, pendingMovesOut=None),
    "orphans is an object": create_state("Data", {}, orphans={}),
    "an orphan twice": create_state("Data", {}, orphans=[{"logicalId": "A", "state": create_record("a")}] * 2),
    "an orphan without an id": create_state("Data", {}, orphans=[{"logicalId": "A", "state": create_record("")}]),
}


@pytest.mark.parametrize("corruption", CORRUPT_STATES)
def test_move_writes_nothing_when_destination_is_corrupt(minio, corruption):
    store = create_sample_store(minio)
    store.save("Data", CORRUPT_STATES[corruption])
    store.assert_rejected(MOVE, Reason.DAMAGED_STATE, "Data/us-east-1/state.json")


@pytest.mark.parametrize("version", [19, "16", None, 0, True])
def test_refactor_is_rejected_when_schema_is_unknown(minio, version):
    store = create_sample_store(minio)
    store.update("App", lambda document: document.update(version=version, minReaderVersion=16))
    store.assert_rejected(RENAME, Reason.UNSUPPORTED_STATE, "1 to 18")


@pytest.mark.parametrize("depth", [600, 100_000])
def test_refactor_is_rejected_when_nesting_exceeds_the_limit(minio, depth):
    store = create_sample_store(minio)
    document = json.dumps(create_state("App", {"Queue": create_record("q") | {"properties": {"a": "N"}}}))
    store.save("App", document.replace('"N"', "[" * depth + "]" * depth).encode())
    store.assert_rejected(RENAME, Reason.LIMIT_EXCEEDED)


@pytest.mark.parametrize("body", ["{", "{}", '{"moves": [{"from": 1}]}'])
def test_refactor_is_rejected_when_pending_marker_is_corrupt(minio, body):
    store = create_sample_store(minio)
    store.put(PENDING_MOVES_KEY, body)
    store.assert_rejected(RENAME, Reason.DAMAGED_STATE, "pending.json")


@pytest.mark.parametrize("tokens", [b"{", {"ledgerVersion": 2, "nonce": "n"}, {"ledgerVersion": 1, "nonce": ""}])
def test_refactor_is_rejected_when_create_tokens_file_is_corrupt(minio, tokens):
    store = create_sample_store(minio)
    store.save("App", tokens, "create-tokens.json")
    store.assert_rejected(MOVE, Reason.DAMAGED_STATE, "create-tokens.json")


@pytest.mark.parametrize("stack", ["App", "Data"])
def test_move_is_rejected_when_either_stack_has_a_rollback_journal(minio, stack):
    store = create_sample_store(minio)
    store.save(stack, {"journalVersion": 1, "segments": []}, "rollback-journal.json")
    store.assert_rejected(MOVE, Reason.UNFINISHED_DEPLOY, stack)


@pytest.mark.parametrize(
    "stack", ["../other", "App/../../x", "/App", "App//x", "a\\b", "_stateshift", "App\n", "A/b/c"]
)
def test_refactor_is_rejected_when_stack_name_could_escape_the_prefix(minio, stack):
    create_sample_store(minio).assert_rejected(
        create_refactor(stack=stack, moves=[create_move("Queue", "Work")]), Reason.INVALID_STACK
    )


def test_refactor_names_bucket_when_it_is_missing(minio):
    result = CdkdStore(minio, bucket="no-such-bucket").apply(RENAME)
    assert result.reason is Reason.BUCKET_NOT_FOUND
    assert "no-such-bucket" in result.message


def test_refactor_is_rejected_when_access_is_denied(minio):
    store = create_sample_store(minio)
    store.key = AccessKey("nobody", SECRET)
    store.assert_rejected(RENAME, Reason.ACCESS_DENIED, "credentials")


def test_refactor_is_rejected_when_registry_has_another_prefix(minio):
    store = create_sample_store(minio, bucket=minio.create_bucket())
    minio.s3.put_object(Bucket=store.bucket, Key="_cdkd-registry/us-east-1/App.json", Body='{"prefix": "team"}')
    store.assert_rejected(RENAME, Reason.WRONG_STORE, "'team'")


def test_move_is_rejected_when_destination_is_a_construct_path(minio):
    create_sample_store(minio).assert_rejected(
        create_refactor(stack="App", moves=[create_move("Db", "App/Store")]), Reason.INVALID_ADDRESS
    )


@pytest.mark.parametrize("resource_type", ["AWS::CloudFormation::Stack", "AWS::CDK::Metadata"])
def test_move_is_rejected_when_type_is_immovable(minio, resource_type):
    CdkdStore(minio, {"App": {"Queue": create_record("q", type=resource_type)}}).assert_rejected(
        RENAME, Reason.UNSAFE_MOVE
    )


def test_move_is_rejected_when_stack_is_nested(minio):
    store = create_sample_store(minio)
    store.update("App", lambda document: document.update(parentStack="Root"))
    store.assert_rejected(RENAME, Reason.UNSAFE_MOVE, "nested")


def test_move_is_rejected_when_destination_is_in_another_region(minio):
    store = create_sample_store(minio)
    store.put("Data/eu-west-1/state.json", json.dumps(create_state("Data", {}, region="eu-west-1")))
    store.assert_rejected(
        create_refactor(stack="App", moves=[create_move("Db", toStack="Data/eu-west-1")]), Reason.UNSAFE_MOVE, "region"
    )


@pytest.mark.parametrize("logical_id", ["Queue", "WorkQueue"])
def test_move_is_rejected_when_an_orphan_has_either_id(minio, logical_id):
    store = create_sample_store(minio)
    store.update(
        "App", lambda document: document.update(orphans=[{"logicalId": logical_id, "state": create_record("o")}])
    )
    store.assert_rejected(RENAME, Reason.UNSAFE_MOVE, "rollback left behind")
