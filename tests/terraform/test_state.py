"""Parsing, preserving, creating and restoring a state file."""

import codecs
import json
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core.changes import Stack, hash_sensitive_id
from stateshift.core.errors import TerminalError
from stateshift.core.move_resolver import resolve_moves
from stateshift.core.pending_writes import prepare_writes
from stateshift.core.state_format import MoveStatement
from stateshift.core.storage import Blob
from stateshift.tools.terraform.addresses import decode_provider
from stateshift.tools.terraform.encryption import Cipher
from stateshift.tools.terraform.format import TerraformFormat
from stateshift.tools.terraform.state import TerraformState
from tests.helpers.store import SECRET, create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import (
    APP,
    BUILT_IN,
    DATA,
    RENAME,
    TerraformStore,
    create_instance,
    create_keyed_resource,
    create_resource,
    create_sample_store,
    create_state,
    strip_guards,
)

QUEUE = create_resource("queue", create_instance("queue-1"))

JSON_STYLES = {
    "terraform": lambda document: json.dumps(document, indent=2) + "\n",
    "tofu": lambda document: json.dumps(document, separators=(",", ":")) + "\n",
    "four spaces and no last newline": lambda document: json.dumps(document, indent=4),
    "CRLF": lambda document: (json.dumps(document, indent=2) + "\n").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("layout", JSON_STYLES)
def test_rename_changes_only_name_serial_and_guard_when_state_has_any_json_style(minio, layout):
    resource_with_unknown_fields = create_resource(
        "queue", create_instance("queue-1", future=["NUMBERS"]), future="NUMBERS"
    )
    parent = create_resource("fn", create_instance("fn-1", "terraform_data.queue", future="NUMBERS"))
    numbers = "1.50" if layout == "tofu" else "1E400"
    text = JSON_STYLES[layout](create_state(APP, [resource_with_unknown_fields, parent], future="NUMBERS")).replace(
        '"NUMBERS"', numbers
    )
    store = TerraformStore(minio)
    store.save(APP, text.encode())

    store.assert_applied(RENAME)

    expected = text.replace('queue"', 'work_queue"').replace('"serial": 1', '"serial": 2').replace('l":1', 'l":2')
    head, _, tail = expected.rpartition('terraform\\"]')
    assert store.read(APP).decode() == f'{head}terraform\\"].stateshift_split--guard{tail}'


def test_state_merges_entries_when_resource_appears_twice(minio):
    store = TerraformStore(minio, {APP: [create_keyed_resource("queue", 0), create_keyed_resource("queue", 1)]})
    store.assert_applied(RENAME)
    assert set(store.read_ids(APP)) == {"terraform_data.work_queue[0]", "terraform_data.work_queue[1]"}


def encode_state(*resources, **extra_fields):
    return json.dumps(create_state(APP, resources, **extra_fields)).encode()


UNREADABLE_STATES = {
    "no state": (b"", Reason.STACK_NOT_FOUND, "has no state"),
    "truncated": (encode_state(QUEUE)[:-40], Reason.DAMAGED_STATE, "truncated"),
    "a BOM": (codecs.BOM_UTF8 + encode_state(QUEUE), Reason.DAMAGED_STATE, "byte order mark"),
    "UTF-16": (encode_state(QUEUE).decode().encode("utf-16"), Reason.DAMAGED_STATE, "byte order mark"),
    "another file": (b'{"resources": []}', Reason.DAMAGED_STATE, "no `version`"),
    "version 3": (encode_state(version=3), Reason.UNSUPPORTED_STATE, "0.12"),
    "version 5": (encode_state(version=5), Reason.UNSUPPORTED_STATE, "Upgrade"),
    "the last serial": (encode_state(QUEUE, serial=2**64 - 1), Reason.DAMAGED_STATE, "serial"),
    "deep": (b'{"outputs":' + b"[" * 100_000 + b"]" * 100_000 + b"}", Reason.LIMIT_EXCEEDED, "nests"),
    "a bad module": (encode_state(create_resource("a", module="a.b")), Reason.DAMAGED_STATE, "module"),
    "no provider": (
        encode_state(create_resource("queue", create_instance("q"), provider=None)),
        Reason.DAMAGED_STATE,
        "`provider`",
    ),
    "a keyed provider path": (
        encode_state(create_resource("queue", create_instance("q"), provider=f"module.m[0].{BUILT_IN}")),
        Reason.DAMAGED_STATE,
        "`provider`",
    ),
    "duplicate key": (
        encode_state(create_resource("queue", create_instance("a"), create_instance("b"))),
        Reason.DAMAGED_STATE,
        "two objects",
    ),
}


@pytest.mark.parametrize("name", UNREADABLE_STATES)
def test_apply_refuses_state_when_terraform_cannot_read_it(minio, name):
    body, reason, expected_text = UNREADABLE_STATES[name]
    store = TerraformStore(minio)
    store.save(APP, body)
    store.assert_rejected(RENAME, reason, expected_text)


def create_sensitive_paths(name, *keys):
    indexes = ({"value": key, "type": "string" if isinstance(key, str) else "number"} for key in keys)
    return [[{"type": "get_attr", "value": name}, *({"type": "index", "value": index} for index in indexes)]]


def test_identity_shows_id_when_it_contains_no_sensitive_value(minio):
    attributes = {"id": "orders", "tags": {"name": "orders", "token": SECRET}}
    queue = create_instance(
        "orders",
        attributes=attributes,
        sensitive_attributes=create_sensitive_paths("tags", "token") + create_sensitive_paths("gone"),
    )
    result = TerraformStore(minio, {APP: [create_resource("queue", queue)]}).assert_applied(RENAME)
    assert result.plan.changes[0].identity.id == "orders"


@pytest.mark.parametrize("marked", [["id"], ["name"], ["users"], ["users", 0, "name"], ["input", "name"]], ids=str)
def test_identity_hashes_id_when_it_contains_sensitive_value(minio, marked):
    id, dynamic = f"role/{SECRET}", {"value": {"name": SECRET}, "type": ["object", {"name": "string"}]}
    attributes = {"id": id, "name": SECRET, "users": [{"name": SECRET}], "input": dynamic}
    instance = create_instance(id, attributes=attributes, sensitive_attributes=create_sensitive_paths(*marked))
    store = TerraformStore(
        minio, {APP: [create_resource("queue", instance), create_resource("other", create_instance("other-1"))]}
    )

    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("terraform_data.queue", "terraform_data.other")]),
        Reason.DESTINATION_OCCUPIED,
    )
    result = store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("terraform_data.queue", "terraform_data.b", id=id)])
    )

    assert result.plan.changes[0].identity.id == hash_sensitive_id(id)
    assert SECRET not in msgspec.json.encode(store.read_records()).decode()


def test_create_stack_writes_new_lineage_and_first_serial_when_state_is_absent(minio):
    store = create_sample_store(minio)
    moves = [create_move("terraform_data.db", toStack="new.tfstate")]
    store.assert_rejected(create_refactor(stack=APP, moves=moves), Reason.STACK_NOT_FOUND)
    store.assert_applied(create_refactor(stack=APP, moves=moves, createStack=True))
    old, new = store.load(APP), store.load("new.tfstate")
    assert (old["serial"], old["lineage"]) == (2, create_state(APP, [])["lineage"])
    assert (new["serial"], new["terraform_version"], len(new["lineage"])) == (1, old["terraform_version"], 36)
    assert new["lineage"] != old["lineage"]


def create_restore(version):
    return create_rollback(restore={"stack": APP, "versionId": version})


def test_restore_raises_serial_and_can_be_undone_when_lineage_matches(minio):
    store = create_sample_store(minio)
    version, earlier = store.deploy_resource(APP, "earlier")["VersionId"], store.load(APP)
    store.deploy_resource(APP, "later")
    later = store.load(APP)

    result = store.assert_applied(create_restore(version))

    assert [change.source.address for change in result.plan.changes] == ["terraform_data.later"]
    assert store.load(APP) == earlier | {"serial": later["serial"] + 1}
    store.assert_applied(create_undo("back"))
    assert strip_guards(store.load(APP)) == later | {"serial": later["serial"] + 2}
    assert store.list_guards() == {(APP, "terraform_data.later"): "alias"}


def test_restore_exceeds_every_earlier_serial_when_state_was_deleted(minio):
    store = create_sample_store(minio)
    version = store.deploy_resource(APP, "earlier")["VersionId"]
    store.deploy_resource(APP, "later")
    store.delete(APP)
    store.assert_applied(create_restore(version))
    assert (store.load(APP)["serial"], "terraform_data.earlier" in store.read_ids(APP)) == (4, True)


def test_restore_refuses_version_when_lineage_differs(minio):
    store = TerraformStore(minio)
    version = store.save(APP, create_state(DATA, [QUEUE]))["VersionId"]
    store.save(APP, create_state(APP, []))
    store.assert_rejected(create_restore(version), Reason.WRONG_STORE, "lineage")


def list_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from list_paths(value[key], (*path, key))


SAMPLE = create_state(
    APP,
    [
        create_resource(
            "a", create_instance("a", key=0, sensitive_attributes=[[{"value": "input"}]]), module="module.m"
        ),
        create_resource(
            "b", create_instance("b", "module.m.terraform_data.a", depends_on=[], deposed="1", provider=BUILT_IN)
        ),
    ],
)
FRAGMENTS = st.sampled_from(["module.m", "module.m[*]", "module.m[0].t.a", "module", "data", "a.", "[", BUILT_IN])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5) | FRAGMENTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=3
)


@settings(max_examples=600)
@given(st.sampled_from(list(list_paths(SAMPLE))[1:]), VALUES)
def test_format_edits_or_refuses_state_when_any_field_has_arbitrary_value(path, value):
    document = parent = json.loads(json.dumps(SAMPLE))
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    format, stack, cipher = TerraformFormat(), Stack(APP), Cipher(lambda: None)
    spec = create_refactor(stack=APP, moves=[create_move("module.m", "module.n")]).spec
    with suppress(TerminalError):
        states = {stack: TerraformState.from_blob(Blob(APP, json.dumps(document).encode(), "1"), APP, cipher)}
        plan = resolve_moves(
            format.create_address_map("n", spec, stack, states),
            states,
            [],
            [MoveStatement(spec.moves[0], stack, stack)],
        )
        for write in prepare_writes(format, format.validate_plan(plan, states), states, None):
            assert b"module.n" in write.state.encode(cipher)


@given(st.lists(st.sampled_from(["module.m.", "provider", '["a/b"]', ".x", "[", "]", '"', " ", "\n"])).map("".join))
def test_decode_provider_round_trips_or_returns_none_when_text_is_arbitrary(text):
    provider = decode_provider(text)
    assert provider is None or str(provider) == text
