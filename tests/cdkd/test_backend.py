"""Sharing a bucket with cdkd: its lock, its pending marker, and moves that either program left unfinished."""

import json
import time

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.changes import RunId
from stateshift.core.errors import RetryableError
from stateshift.core.locks import FencingToken
from stateshift.executor.result import RunPhase
from tests.helpers import fault_injection
from tests.helpers.cdkd import (
    MOVE,
    PENDING_MOVES_KEY,
    RENAME,
    create_move_out_mark,
    create_pending_move,
    create_record,
    create_sample_store,
)
from tests.helpers.store import create_refactor, create_rollback


def test_move_writes_in_cdkds_order_when_it_crosses_stacks(minio):
    store = create_sample_store(minio)
    store.put(PENDING_MOVES_KEY, '{"moves": []}')
    with fault_injection.record_requests() as requests:
        store.assert_applied(MOVE)
    written_keys = [request.path.partition(f"{store.prefix}/")[2] for request in requests if request.method == "PUT"]
    app, data = store.get_state_key("App"), store.get_state_key("Data")
    assert [key for key in written_keys if key in (PENDING_MOVES_KEY, app, data)] == [
        PENDING_MOVES_KEY,
        app,
        data,
        app,
        PENDING_MOVES_KEY,
    ]


def test_move_leaves_marker_mark_and_lock_in_cdkds_format_when_interrupted(minio):
    store = create_sample_store(minio)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", store.get_state_key("Data"))):
        store.apply(MOVE)
    (entry,), (mark,) = store.read_pending_moves(), store.load("App")["pendingMovesOut"]
    assert entry.pop("stateshift").startswith("stateshift:StateRefactor/default/split:")
    assert entry | {"startedAt": 1} == create_pending_move("Db", "Store")
    assert mark | {"startedAt": 1} == create_move_out_mark("Db", "Store")
    lock = store.load("App", "lock.json")
    assert lock["expiresAt"] - lock["timestamp"] == pytest.approx(30 * 60_000, abs=1000)


def test_pending_marker_keeps_entry_when_another_run_wrote_it(minio):
    store, foreign_entry = create_sample_store(minio), create_pending_move("X", "Y", "One", "Two") | {"note": "foreign"}
    store.put(PENDING_MOVES_KEY, json.dumps({"moves": [foreign_entry]}))
    store.assert_applied(MOVE)
    assert store.read_pending_moves() == [foreign_entry]


def test_apply_releases_other_locks_and_retries_when_one_lock_is_held(minio):
    store = create_sample_store(minio)
    store.lock("Data")
    assert (
        store.assert_rejected(MOVE, Reason.LOCK_HELD, "ana@build-7:4242", "under a minute").phase is RunPhase.RETRYING
    )
    store.force_unlock()
    store.assert_applied(MOVE)


def test_apply_only_reads_when_lock_is_still_held(minio):
    store = create_sample_store(minio)
    store.lock("Data")
    store.apply(MOVE)
    with fault_injection.record_requests() as requests:
        assert store.apply(MOVE).reason is Reason.LOCK_HELD
    assert {request.method for request in requests} == {"GET"}


def test_locker_takes_over_lock_when_it_has_expired(minio):
    store = create_sample_store(minio)
    store.lock("App", minutes=-1)
    store.assert_applied(RENAME)
    assert store.list_locks_and_markers() == []


def test_locker_leaves_lock_when_it_is_unreadable(minio):
    store = create_sample_store(minio)
    store.save("App", b"[]", "lock.json")
    store.assert_rejected(RENAME, Reason.LOCK_HELD, "force-unlock")


def test_locker_renews_lock_only_when_it_still_exists(minio):
    store, token = create_sample_store(minio), FencingToken(RunId("StateRefactor", "default", "split"), "abc", 1)
    lock = store.create_state_set().primary_backend.locker.acquire("App/us-east-1", token)
    store.lock("App", str(token), minutes=20)
    lock.verify()
    assert store.load("App", "lock.json")["expiresAt"] > (time.time() + 29 * 60) * 1000

    store.force_unlock()
    with pytest.raises(RetryableError, match="was removed or taken"):
        lock.verify()
    assert store.list_locks_and_markers() == []


@pytest.mark.parametrize("write_index", range(3), ids=["listed", "marked", "added"])
def test_resume_changes_nothing_when_cdkd_finished_the_move(minio, write_index):
    store = create_sample_store(minio)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", write_index)):
        store.apply(MOVE)
    store.force_unlock()
    store.finish_moves()
    finished = store.read_contents()
    store.assert_applied(MOVE)
    assert (store.read_contents(), store.list_locks_and_markers()) == (finished, [])
    assert (store.get_policies("App"), store.get_policies("Data")) == ({}, {"Store": "Retain"})


def create_interrupted_store(minio, *, is_listed=True, is_marked=True, has_source=True, destination_id=None):
    """Return a store in which `cdkd refactor` was killed while it moved App.Db to Data.Store."""
    store = create_sample_store(minio)
    db = store.load("App")["resources"]["Db"]
    if is_listed:
        store.put(PENDING_MOVES_KEY, json.dumps({"moves": [create_pending_move("Db", "Store")]}))
    if is_marked:
        store.update("App", lambda document: document.update(pendingMovesOut=[create_move_out_mark("Db", "Store")]))
    if destination_id:
        copy = db | {"physicalId": destination_id, "dependencies": []}
        store.update("Data", lambda document: document["resources"].update(Store=copy))
    if not has_source:
        store.update("App", lambda document: document["resources"].pop("Db"))
    return store


@pytest.mark.parametrize("stack", ["App", "Data"])
@pytest.mark.parametrize(
    "progress",
    [
        {"is_marked": False},
        {},
        {"destination_id": "db-1"},
        {"destination_id": "db-1", "has_source": False, "is_marked": False},
    ],
    ids=["listed", "marked", "added", "dropped"],
)
def test_refactor_finishes_cdkds_move_when_it_names_either_stack(minio, stack, progress):
    store = create_interrupted_store(minio, **progress)
    plan = store.assert_applied(create_refactor(stack=stack)).plan
    assert "Finishes the interrupted move" in plan.side_effects[0]
    assert ("Db" in store.read_ids("App"), store.read_ids("Data")["Store"]) == (False, "db-1")
    assert (store.is_deploy_blocked("App"), store.is_deploy_blocked("Data"), store.list_locks_and_markers()) == (
        False,
        False,
        [],
    )


def test_refactor_finishes_cdkds_move_when_only_the_mark_exists(minio):
    store = create_interrupted_store(minio, is_listed=False)
    store.assert_applied(RENAME)
    assert (store.read_ids("Data")["Store"], store.read_ids("App")["WorkQueue"]) == ("db-1", "queue-1")
    assert not store.is_deploy_blocked("App")


def test_refactor_clears_pending_move_when_source_stack_was_destroyed(minio):
    store = create_interrupted_store(minio, destination_id="db-1")
    store.delete(store.get_state_key("App"))
    store.assert_applied(create_refactor(stack="Data"))
    assert (store.read_pending_moves(), store.load("App")) == ([], None)


@pytest.mark.parametrize(
    ("progress", "message"),
    [({"destination_id": "db-2"}, "different objects"), ({"has_source": False}, "neither holds")],
)
def test_refactor_keeps_pending_move_when_it_cannot_be_finished(minio, progress, message):
    create_interrupted_store(minio, **progress).assert_rejected(RENAME, Reason.UNFINISHED_MOVE, message)


def test_refactor_keeps_pending_move_when_destination_stack_was_destroyed(minio):
    store = create_interrupted_store(minio)
    store.delete(store.get_state_key("Data"))
    store.assert_rejected(RENAME, Reason.UNFINISHED_MOVE, "has no state")


def test_refactor_keeps_pending_move_when_its_own_plan_is_rejected(minio):
    create_interrupted_store(minio).assert_rejected(
        create_refactor(stack="App", forget=["Nope"]), Reason.ADDRESS_NOT_FOUND
    )


def test_restore_is_rejected_when_stack_has_a_pending_move(minio):
    store = create_interrupted_store(minio)
    version = store.save("Data", store.load("Data") | {"resources": {"X": create_record("x")}})["VersionId"]
    store.assert_rejected(create_rollback(restore={"stack": "Data", "versionId": version}), Reason.UNFINISHED_MOVE)
