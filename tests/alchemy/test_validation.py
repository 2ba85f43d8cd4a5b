import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.tools.alchemy.row import Row
from tests.helpers.alchemy import APP, MARKER, RENAME, AlchemyStore, create_action_row, create_row
from tests.helpers.store import SECRET, create_move, create_refactor

V1 = json.dumps({"kind": "aws::Queue", "id": "Queue", "seq": 0, "status": "created", "props": {"key": SECRET}})


@pytest.fixture
def store(minio):
    return AlchemyStore(minio, {APP: [create_row("Queue")]})


def test_run_is_refused_when_deploy_is_unfinished(store):
    for status in ("creating", "deleting", "replaced", "updating"):
        store.save(APP, create_row(status.title(), status=status, old=create_row("Old")))
    store.save(APP, create_action_row("Seed") | {"status": "running"})
    store.assert_rejected(
        RENAME, Reason.UNFINISHED_DEPLOY, "Creating is creating", "Updating is updating", "Seed is running"
    )


@pytest.mark.parametrize("seconds", [-60, 60])
def test_run_is_refused_when_stage_migrated_to_dynamodb(store, seconds):
    store.put_lease(token="migrated:dynamodb", seconds=seconds)
    for _ in ("first", "retried"):
        store.assert_rejected(RENAME, Reason.UNSUPPORTED_STATE, "DynamoDB")
    assert store.create_runner().plan(RENAME).reason is Reason.UNSUPPORTED_STATE


@pytest.mark.parametrize("key", [f"alchemy/{APP}/Queue", f"{APP}/scope/Queue", f"{APP}/Queue.json"])
def test_run_is_refused_when_store_is_v1(minio, key):
    store = AlchemyStore(minio)
    store.put(key, V1.encode())
    store.assert_rejected(RENAME, Reason.UNSUPPORTED_STATE, "Alchemy v1")


def test_run_is_refused_when_store_format_is_newer(store):
    store.put("__alchemy_store__.json", b'{"format":2}')
    store.assert_rejected(RENAME, Reason.UNSUPPORTED_STATE, "store format 2")


@pytest.mark.parametrize(
    ("fqn", "expected_text"),
    [
        ("a__b", "read it back as 'a/b'"),
        ("a_/b", "read it back as 'a/_b'"),
        ("__lease__", "reserved"),
        ("/stack_output/", "reserved"),
        ("stateshift-fence", "reserved"),
        ("a//b", "empty segment"),
        ("..\\x", "backslash"),
    ],
)
def test_run_is_refused_when_fqn_cannot_be_stored(store, fqn, expected_text):
    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("Queue", fqn)]), Reason.INVALID_ADDRESS, expected_text
    )


def test_run_is_refused_when_key_is_too_long(store):
    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("Queue", "é" * 600)]), Reason.LIMIT_EXCEEDED, "1024 bytes"
    )


@pytest.mark.parametrize("stage", ["shop", "shop/prod/eu", "../prod", "_stateshift/runs"])
def test_run_is_refused_when_stage_name_is_malformed(store, stage):
    store.assert_rejected(
        create_refactor(stack=stage, moves=[create_move("Queue", "Jobs")]), Reason.INVALID_STACK, stage
    )


@pytest.mark.parametrize(
    ("file", "body", "reason"),
    [
        ("notes.json", f'{{"status": "{SECRET}"}}', Reason.DAMAGED_STATE),
        ("Cut.json", json.dumps(create_row("Cut"))[:-9], Reason.DAMAGED_STATE),
        ("backup/Queue.json", json.dumps(create_row("Queue")), Reason.DAMAGED_STATE),
        ("Deep.json", '{"props":' + "[" * 100_000, Reason.LIMIT_EXCEEDED),
        (MARKER, "{}", Reason.UNFINISHED_MOVE),
    ],
    ids=lambda value: value[:12],
)
def test_run_is_refused_when_file_is_invalid(store, file, body, reason):
    store.put(f"{APP}/{file}", body.encode())
    store.assert_rejected(RENAME, reason, file)


def test_run_ignores_file_when_it_has_no_json_suffix(store):
    store.put(f"{APP}/README.txt", b"not a row")
    store.assert_applied(RENAME)


FIELDS = st.sampled_from([*create_row("A/B"), "old", "stateshift", "kind", "seq", "Id", "Parent", "branded", "policy"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "updating", "action", "A"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(FIELDS, VALUES, max_size=2), st.sampled_from([b"", b"alchemy:sealed:1:x\n", b"\xff"]))
def test_row_is_refused_or_keeps_identity_when_fields_are_corrupted(fields, prefix):
    with suppress(TerminalError):
        original = Row.parse(prefix + json.dumps(create_row("A/B") | fields).encode(), "A__B.json")
        edited = original.set_retain_policy().start_retagging("x").rename(original.get_path("C"))
        edited = edited.apply_pins({"queueName": True}).rewrite_dependents(sorted)
        assert Row.parse(edited.body, "C.json").identity == original.identity
