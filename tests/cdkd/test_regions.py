"""Stores for two regions share one prefix, and a manifest runs once in each region."""

import json

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.recovery import release_orphaned_locks
from stateshift.jobs.runner import get_run_id
from stateshift.jobs.store_factory import StoreClient
from tests.helpers import fault_injection
from tests.helpers.cdkd import RENAME, create_record, create_sample_store, create_state
from tests.helpers.store import create_move, create_refactor, create_undo

EUROPE = "eu-west-1"
EUROPE_STATE = f"App/{EUROPE}/state.json"


@pytest.fixture
def store(minio):
    store = create_sample_store(minio)
    store.put(EUROPE_STATE, json.dumps(create_state("App", {"Queue": create_record("queue-eu")}, region=EUROPE)))
    store.specs["europe"] = store.specs["prod"] | {"s3": store.specs["prod"]["s3"] | {"region": EUROPE}}
    return store


def use_europe_store(request):
    store_ref = request.spec.store_ref.model_copy(update={"name": "europe"})
    return request.model_copy(update={"spec": request.spec.model_copy(update={"store_ref": store_ref})})


def list_europe_ids(store):
    return list(json.loads(store.get(EUROPE_STATE))["resources"])


def test_apply_edits_each_region_once_when_manifest_uses_both_stores(store):
    store.assert_applied(RENAME)
    assert store.create_runner().get_status(use_europe_store(RENAME)).reason is Reason.NOT_APPLIED
    store.assert_applied(use_europe_store(RENAME))
    assert ("WorkQueue" in store.read_ids("App"), list_europe_ids(store)) == (True, ["WorkQueue"])
    etags = store.list_etags()
    assert [store.assert_applied(request).attempt for request in (RENAME, use_europe_store(RENAME))] == [0, 0]
    assert store.list_etags() == etags


def test_apply_starts_own_run_when_other_region_ran_in_format_1(store):
    store.assert_applied(RENAME)
    key = "_stateshift/runs/StateRefactor/default/split.record"
    stored = json.loads(store.get(key))
    store.put(key, json.dumps({name: stored[name] for name in stored.keys() - {"region", "storeId"}} | {"format": 1}))
    assert [store.assert_applied(request).attempt for request in (RENAME, use_europe_store(RENAME))] == [0, 1]
    assert list_europe_ids(store) == ["WorkQueue"]


def test_apply_runs_once_when_manifest_names_the_region(store):
    request = create_refactor(stack=f"App/{EUROPE}", moves=[create_move("Queue", "WorkQueue")])
    assert [store.assert_applied(run).attempt for run in (request, use_europe_store(request))] == [1, 0]


def test_undo_reverts_only_its_region_when_both_regions_ran(store):
    store.assert_applied(RENAME)
    store.assert_rejected(use_europe_store(create_undo()), Reason.RUN_NOT_FOUND)
    store.assert_applied(use_europe_store(RENAME))
    store.assert_applied(use_europe_store(create_undo()))
    assert ("WorkQueue" in store.read_ids("App"), list_europe_ids(store)) == (True, ["Queue"])
    assert [store.apply(request).reason for request in (RENAME, use_europe_store(RENAME))] == [
        Reason.APPLIED,
        Reason.UNDONE,
    ]
    store.assert_applied(create_undo())
    assert "Queue" in store.read_ids("App")


def test_resume_and_garbage_collection_find_second_regions_run_when_it_was_interrupted(store):
    store.assert_applied(RENAME)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", EUROPE_STATE)):
        store.apply(use_europe_store(RENAME))
    lock_key = f"App/{EUROPE}/lock.json"
    lock = store.get(lock_key)
    assert store.create_runner().resume("europe", get_run_id(RENAME)).is_resumed
    assert list_europe_ids(store) == ["WorkQueue"]
    store.put(lock_key, lock)
    assert len(release_orphaned_locks(StoreClient("prod", store).create_state_set())) == 1
    assert store.list_locks_and_markers() == []
