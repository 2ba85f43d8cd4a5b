"""Layouts, compression, versions, the lock, and checkpoints that are refused."""

import json
from codecs import BOM_UTF8
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.executor.recovery import release_orphaned_locks
from stateshift.tools.pulumi.backend import parse_layout_version
from tests.helpers import fault_injection
from tests.helpers.pulumi import (
    APP,
    CODECS,
    DATA,
    MOVE,
    QUEUE,
    RENAME,
    SPLIT,
    PulumiStore,
    create_sample_programs,
    create_sample_store,
)
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import SECRET, create_move, create_refactor, create_rollback, create_undo


def create_restore(**options):
    return create_rollback(restore={"stack": APP, **options})


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("legacy", [False, True])
def test_backend_edits_existing_key_when_store_has_any_layout_and_compression(minio, legacy, suffix):
    store = create_sample_store(minio, legacy=legacy, suffix=suffix, versioned=False)
    keys, initial_contents = set(store.list_etags()), store.read_contents()
    store.assert_applied(SPLIT)
    assert store.find_resource(DATA, "records")
    assert set(store.list_etags()) == keys
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_backend_accepts_bare_name_or_own_project_when_layout_is_legacy(minio):
    store = create_sample_store(minio, legacy=True)
    store.assert_rejected(
        create_refactor(stack="other/app", moves=RENAME.spec.moves), Reason.STACK_NOT_FOUND, "project shop"
    )
    store.put(".pulumi/meta.yaml", BOM_UTF8 + b"# old\r\nversion: 0\r\n")
    store.lock(APP)
    store.assert_rejected(RENAME, Reason.LOCK_HELD)
    store.cancel(APP)
    store.assert_applied(create_refactor(stack="app", moves=RENAME.spec.moves))


@pytest.mark.parametrize("stack", ["app", "shop/../app", "shop/..", "acme/shop/app", "shop/a pp", "shop/app\n"])
def test_backend_refuses_stack_when_name_is_malformed(minio, stack):
    create_sample_store(minio).assert_rejected(
        create_refactor(stack=stack, moves=RENAME.spec.moves), Reason.INVALID_STACK
    )


@pytest.mark.parametrize(("metadata", "reason"), [("version: 2", Reason.UNSUPPORTED_STATE), ("", Reason.DAMAGED_STATE)])
def test_backend_refuses_store_when_layout_is_unknown(minio, metadata, reason):
    store = create_sample_store(minio)
    store.put(".pulumi/meta.yaml", metadata)
    store.assert_rejected(RENAME, reason, "meta.yaml")


def test_backend_edits_newest_variant_when_several_exist(minio):
    store = create_sample_store(minio)
    stale_body = store.get(store.get_state_key(APP))
    store.save(APP, store.load(APP), ".json.zst")
    store.put(store.get_state_key(APP, ".json"), stale_body)
    store.put(store.get_state_key(APP), store.get(store.get_state_key(APP)))
    store.assert_applied(RENAME)
    assert store.find_resource(APP, "jobs")
    assert store.get(store.get_state_key(APP, ".json")) == stale_body


@pytest.mark.parametrize("indent", [None, 4])
def test_checkpoint_keeps_other_bytes_when_resource_is_renamed(minio, indent):
    app, _ = create_sample_programs()
    app.resources[6] |= {"future": {"z": "NUMBER", "a": None}}
    app.sections["metadata"] = {"future": "NUMBER"}
    text = json.dumps(app.to_document() | {"future": 1}, indent=indent, separators=None if indent else (",", ":"))
    text = text.replace('"NUMBER"', "1.10e+400").encode()
    store = PulumiStore(minio)
    store.save(APP, text)
    store.assert_applied(create_refactor(stack=APP, moves=RENAME.spec.moves, guard=False))
    time = store.load(APP)["checkpoint"]["latest"]["manifest"]["time"].encode()
    expected = text.replace(b"Queue::queue", b"Queue::jobs").replace(b"2026-01-02T03:04:05Z", time)
    assert store.get(store.get_state_key(APP)) == expected != text


def test_checkpoint_is_parsed_when_it_has_bom_and_crlf(minio):
    store = create_sample_store(minio)
    store.save(APP, BOM_UTF8 + json.dumps(store.load(APP), indent=2).replace("\n", "\r\n").encode())
    store.assert_applied(RENAME)
    assert store.find_resource(APP, "jobs")


def get_deployment(document):
    return document["checkpoint"]["latest"]


def add_pending_operation(document):
    get_deployment(document)["pending_operations"] = [
        {"resource": get_deployment(document)["resources"][6], "type": "updating"}
    ]


@pytest.mark.parametrize(
    ("corrupt_document", "reason", "expected_text"),
    [
        (lambda document: document.update(version=2), Reason.UNSUPPORTED_STATE, "version 2"),
        (lambda document: document.update(version=5), Reason.UNSUPPORTED_STATE, "version 5"),
        (lambda document: document.update(version=4, features=["taint", "warp"]), Reason.UNSUPPORTED_STATE, "'warp'"),
        (add_pending_operation, Reason.UNFINISHED_DEPLOY, f"updating urn:pulumi:app::shop::{QUEUE}::queue"),
        (lambda document: document.update(deployment=document.pop("checkpoint")), Reason.DAMAGED_STATE, "stack export"),
        (lambda document: get_deployment(document)["manifest"].update(magic="0"), Reason.DAMAGED_STATE, "magic"),
        (lambda document: get_deployment(document)["resources"].pop(1), Reason.DAMAGED_STATE, "the provider of"),
        (lambda document: get_deployment(document)["resources"].pop(2), Reason.DAMAGED_STATE, "depends on"),
        (lambda document: get_deployment(document)["resources"].pop(3), Reason.DAMAGED_STATE, "the parent of"),
        (
            lambda document: get_deployment(document)["resources"].append(get_deployment(document)["resources"][2]),
            Reason.DAMAGED_STATE,
            "two resources",
        ),
        (lambda document: get_deployment(document)["resources"][3].update(id="x"), Reason.DAMAGED_STATE, "has an id"),
        (lambda document: get_deployment(document)["resources"][8].pop("urn"), Reason.DAMAGED_STATE, "resources[8]"),
        (
            lambda document: get_deployment(document)["resources"][8].update(dependencies=SECRET),
            Reason.DAMAGED_STATE,
            "dependencies",
        ),
        (lambda document: get_deployment(document).update(snippets=[{"uuid": "a"}] * 2), Reason.DAMAGED_STATE, "uuid"),
    ],
)
def test_move_is_refused_when_checkpoint_is_corrupt_or_unsupported(minio, corrupt_document, reason, expected_text):
    store = create_sample_store(minio)
    document = store.load(APP)
    corrupt_document(document)
    store.save(APP, document)
    store.assert_rejected(MOVE, reason, expected_text)


@pytest.mark.parametrize("depth", [700, 100_000])
def test_move_is_refused_when_nesting_exceeds_limit(minio, depth):
    app, data = create_sample_programs()
    app.resources[4]["inputs"] = {"deep": "HERE"}
    store = PulumiStore(minio, data)
    store.save(APP, json.dumps(app.to_document()).replace('"HERE"', "[" * depth + "]" * depth).encode())
    store.assert_rejected(MOVE, Reason.LIMIT_EXCEEDED)


def list_fields(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from list_fields(node[key])


@settings(max_examples=250)
@given(st.data(), st.sampled_from([None, 0, 1.5, True, "", "x::y", "v1:a:b", "urn:pulumi:a::b::c::d", [], [None], {}]))
def test_refactor_is_refused_or_applied_when_any_field_is_corrupt(data, invalid_value):
    store = InMemoryStore(*create_sample_programs())
    stack = data.draw(st.sampled_from([APP, DATA]))
    document = store.load(stack)
    container, key = data.draw(st.sampled_from(list(list_fields(document))))
    container[key] = invalid_value
    store.save(stack, document)
    message = ""
    try:
        store.apply(SPLIT)
    except TerminalError as error:
        message = error.message
    assert SECRET not in message
    assert message or b"::records" in store.stacks[DATA]


@given(st.binary(max_size=20) | st.text("version: 01[]{}&*!-\n'", max_size=20).map(str.encode))
def test_parse_layout_version_returns_version_or_refuses_when_given_any_bytes(metadata):
    with suppress(TerminalError):
        assert parse_layout_version(metadata, "meta.yaml") in (0, 1)


def test_locker_reports_holder_when_pulumi_holds_lock(minio):
    store = create_sample_store(minio)
    store.lock(DATA)
    store.assert_rejected(MOVE, Reason.LOCK_HELD, "ana@build-7 (pid 4242)", "2026-01-02 03:04:05 UTC", "pulumi cancel")
    store.put(store.get_lock_prefix(DATA) + "0c5f7e0e.json", "not json")
    store.assert_rejected(MOVE, Reason.LOCK_HELD, "unreadable")
    store.cancel(DATA)
    store.lock(APP, "subfolder/other.json")
    store.lock("shop/app2")
    store.assert_applied(MOVE)


def test_locker_releases_own_lock_when_pulumi_locks_between_listings(minio):
    store = create_sample_store(minio)
    initial_contents = store.read_contents()
    with fault_injection.pause_worker(
        lambda request: request.method == "PUT" and "/locks/" in request.path, lambda: store.lock(APP)
    ):
        assert store.apply(RENAME).reason is Reason.LOCK_HELD
    assert (store.read_contents(), store.list_locks_and_markers()) == (
        initial_contents,
        [store.get_lock_prefix(APP) + "0c5f7e0e.json"],
    )


def test_lock_is_readable_and_collectable_when_worker_crashes(minio):
    store = create_sample_store(minio)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", store.get_state_key(APP))):
        store.apply(RENAME)
    (key,) = store.list_locks_and_markers()
    body = store.get(key)
    lock = json.loads(body)
    assert isinstance(lock["pid"], int)
    assert datetime.fromisoformat(lock["timestamp"]).tzinfo
    assert "StateRefactor/default/split" in lock["username"]
    store.assert_applied(RENAME)
    store.put(key, body)
    assert len(release_orphaned_locks(store.create_state_set())) == 1
    assert store.list_locks_and_markers() == []


def test_move_stops_and_keeps_deploy_when_pulumi_cancel_removes_lock(minio):
    store = create_sample_store(minio)

    def cancel_and_deploy():
        store.cancel(APP)
        store.deploy_resource(APP, "later")

    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", store.get_state_key(DATA)), cancel_and_deploy
    ):
        assert store.apply(MOVE).reason is Reason.LOCK_LOST
    store.assert_applied(MOVE)
    assert store.find_resource(APP, "later")
    assert [stack for (stack, _), resource_id in store.list_tracked_ids().items() if resource_id == "app-table-4"] == [
        DATA
    ]


def test_restore_succeeds_and_is_undoable_when_compression_has_changed(minio):
    store = create_sample_store(minio)
    initial_contents = store.read_contents()
    version = store.save(APP, store.load(APP))["VersionId"]
    store.save(APP, store.load(APP), ".json.gz")
    store.deploy_resource(APP, "later")
    deployed_contents = store.read_contents()
    assert store.create_runner().plan(create_restore(before=datetime.now(UTC))).plan.changes == ()
    (change,) = store.assert_applied(create_restore(versionId=version)).plan.changes
    assert (change.source.address.split("::")[-1], change.after, store.read_contents()) == (
        "later",
        None,
        initial_contents,
    )
    store.assert_applied(create_undo("back"))
    assert store.read_contents() == deployed_contents


def test_restore_repairs_corrupt_checkpoint_only_when_version_is_valid(minio):
    store = create_sample_store(minio)
    initial_contents, document = store.read_contents(), store.load(APP)
    valid_version = store.save(APP, document)["VersionId"]
    get_deployment(document)["resources"].reverse()
    corrupt_version = store.save(APP, document)["VersionId"]
    store.assert_applied(create_restore(versionId=valid_version))
    assert store.read_contents() == initial_contents
    store.assert_rejected(
        create_rollback("again", restore={"stack": APP, "versionId": corrupt_version}), Reason.DAMAGED_STATE, "earlier"
    )


def test_restore_is_refused_when_version_predates_destroy(minio):
    store = create_sample_store(minio)
    version = store.save(APP, store.load(APP))["VersionId"]
    store.update(APP, lambda resources: resources[0].update(created="2026-06-01T00:00:00Z"))
    store.assert_rejected(create_restore(versionId=version), Reason.WRONG_STORE, "destroyed")


def test_move_chain_is_skipped_when_already_applied(minio):
    store = create_sample_store(minio)
    chain = {"stack": APP, "moves": [create_move(f"{QUEUE}::queue", "jobs"), create_move("jobs", "work", toStack=DATA)]}
    store.assert_applied(create_refactor(**chain))
    assert len(store.assert_applied(create_refactor("again", **chain)).plan.skipped) == 2
