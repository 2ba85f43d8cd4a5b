import json
import time

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.locks import FencingToken
from stateshift.executor.recovery import abandon_run, release_orphaned_locks
from stateshift.jobs.runner import get_run_id
from tests.helpers import fault_injection
from tests.helpers.alchemy import (
    APP,
    DATA,
    LEASE,
    MARKER,
    MOVE,
    RENAME,
    AlchemyStore,
    DeployResult,
    create_row,
    create_sample_store,
    derive_instance_id,
)
from tests.helpers.store import create_move, create_refactor, create_undo


@pytest.fixture
def store(minio):
    return AlchemyStore(minio, {APP: [create_row("Queue"), create_row("Api")]})


def apply_and_crash(store, request=RENAME, key_suffix="/Jobs.json"):
    with fault_injection.inject_crash(fault_injection.match_request("PUT", key_suffix), after=True) as crashed:
        store.apply(request)
    assert crashed.is_set()


def test_run_acquires_lease_only_when_it_has_expired(store):
    store.put_lease()
    store.assert_rejected(RENAME, Reason.LOCK_HELD, "an Alchemy command", "expires at")
    store.put_lease(seconds=-1)
    store.assert_applied(RENAME)
    assert store.list_locks_and_markers() == []


def test_run_acquires_lease_when_it_is_unreadable(store):
    store.put(f"{APP}/{LEASE}", b"{")
    store.assert_applied(RENAME)


def test_verify_renews_lease_in_alchemy_format(store):
    token, locker = FencingToken(get_run_id(RENAME), "ab", 1), store.create_state_set().primary_backend.locker
    lock = locker.acquire(APP, token)
    store.put_lease(token=str(token), seconds=40)
    lock.verify()
    expected = {"token": str(token), "expiresAt": pytest.approx((time.time() + 60) * 1000, abs=10_000)}
    assert json.loads(store.get(f"{APP}/{LEASE}")) == expected


def test_pending_marker_blocks_deploys_and_runs_when_lease_has_expired(store):
    apply_and_crash(store)
    store.put_lease(seconds=-1)
    assert store.preview_deploy(APP, ["Jobs", "Api"]).refused
    assert "stateshift resume default/split" in json.loads(store.get(f"{APP}/{MARKER}"))["note"]
    result = store.apply(create_refactor("other", stack=APP, moves=[create_move("Api", "Web")]))
    assert result.reason is Reason.MOVE_PENDING
    assert "default/split is still editing shop/prod" in result.message
    store.assert_applied(RENAME)
    assert store.preview_deploy(APP, ["Jobs", "Api"]) == DeployResult(updated=["Jobs"])


def test_run_stops_writing_when_lease_is_lost(store):
    with fault_injection.pause_worker(fault_injection.match_request("PUT", "/Queue.json"), store.put_lease):
        assert store.apply(RENAME).reason is Reason.LOCK_LOST
    assert set(store.read_rows()) == {"Queue", "Api"}


@pytest.mark.parametrize("key_suffix", [f"/{MARKER}", "/Jobs.json"])
def test_run_keeps_deploy_when_deploy_takes_no_lease(store, key_suffix):
    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", key_suffix), lambda: store.deploy_resource(APP, "Late")
    ):
        assert store.apply(RENAME).reason is Reason.STATE_CHANGED
    store.assert_applied(RENAME)
    assert set(store.read_rows()) == {"Jobs", "Api", "Late"}


def test_recovery_keeps_deploy_when_deploy_bypassed_pending_marker(store):
    apply_and_crash(store)
    store.delete(f"{APP}/{MARKER}")
    assert store.deploy_program(APP, ["Jobs", "Api"]) == DeployResult(updated=["Jobs"], forgotten=["Queue"])
    deployed = store.read_contents()
    store.assert_applied(RENAME)
    assert store.read_contents() == deployed


def test_deploy_deletes_nothing_when_abandoned_move_left_duplicate_rows(minio):
    store = create_sample_store(minio)
    apply_and_crash(store, MOVE, f"{DATA}/Store__Db.json")
    assert abandon_run(store.create_state_set(), get_run_id(MOVE)).reason is Reason.ABANDONED
    assert store.list_locks_and_markers() == []
    assert store.preview_deploy(APP, ["Api", "Legacy", "Queue"]) == DeployResult(forgotten=["Store/Db", "Store/Key"])
    assert store.preview_deploy(DATA, ["Logs"]).refused
    store.assert_applied(create_undo())
    assert store.read_ids(DATA) == {"Logs": derive_instance_id("Logs")}
    assert store.read_ids()["Store/Db"] == derive_instance_id("Store/Db")


def test_garbage_collection_removes_marker_and_lease_when_run_is_closed(store):
    apply_and_crash(store)
    orphaned = {key: store.get(key) for key in store.list_locks_and_markers()}
    store.assert_applied(RENAME)
    for key, body in orphaned.items():
        store.put(key, body)
    assert len(release_orphaned_locks(store.create_state_set())) == 2
    assert store.list_locks_and_markers() == []
