"""`unguard` and `guard: false`, for every tool."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from stateshift.jobs.runner import get_run_id
from tests.helpers import alchemy, cdkd, crash_scenarios, fault_injection, pulumi, terraform
from tests.helpers.store import create_move, create_refactor, create_undo

every_tool = pytest.mark.parametrize("tool", [cdkd, terraform, pulumi, alchemy], ids=lambda tool: tool.__name__[14:])


def disable_guards(request):
    return request.model_copy(update={"spec": request.spec.model_copy(update={"guard": False})})


def remove_guards(store, request, **options):
    return store.create_runner().unguard("prod", get_run_id(request), **options)


@every_tool
@pytest.mark.parametrize("shape", ["RENAME", "MOVE"])
def test_unguard_leaves_state_of_unguarded_run_when_run_was_guarded(minio, tool, shape):
    store, control, request = tool.create_sample_store(minio), tool.create_sample_store(minio), getattr(tool, shape)
    assert control.assert_applied(disable_guards(request)).is_deployed is None
    result = store.assert_applied(request)
    assert (result.is_deployed, result.active_guard_count > 0) == (False, True)
    assert store.create_runner().get_status(request).active_guard_count == result.active_guard_count

    result = remove_guards(store, request)
    assert (result.reason, result.is_deployed, result.active_guard_count) == (Reason.APPLIED, None, 0)
    assert (store.read_contents(), store.list_locks_and_markers()) == (control.read_contents(), [])

    with fault_injection.record_requests() as requests:
        assert remove_guards(store, request).attempt == store.assert_applied(request).attempt == 0
    assert not any(item.is_write for item in requests)
    store.assert_applied(create_undo())


@every_tool
def test_guard_adds_no_storage_request_when_enabled(minio, tool):
    request_counts = []
    for request in (tool.MOVE, disable_guards(tool.MOVE)):
        store = tool.create_sample_store(minio)
        with fault_injection.record_requests() as requests:
            store.assert_applied(request)
        request_counts.append(len(requests))
    assert request_counts[0] == request_counts[1]


@every_tool
def test_guard_removal_finishes_when_worker_crashes_at_any_write(minio, tool):
    def create_scenario():
        store = tool.create_sample_store(minio)
        store.assert_applied(tool.RENAME)
        return store

    request, control = disable_guards(tool.RENAME), create_scenario()
    with fault_injection.record_requests() as requests:
        control.assert_applied(request)
    for number in [item.index for item in requests if item.is_write]:
        for inject_fault in crash_scenarios.FAULTS.values():
            store = create_scenario()
            with inject_fault(number):
                store.apply(request)
            assert store.list_tracked_ids() == control.list_tracked_ids()
            assert store.assert_applied(request).active_guard_count == 0
            assert (store.read_contents(), store.list_locks_and_markers()) == (control.read_contents(), [])


def test_apply_removes_only_that_moves_guards_when_one_move_disables_them(minio):
    store = cdkd.create_sample_store(minio)
    store.assert_applied(create_refactor(stack="App", moves=[create_move("Queue", "Jobs"), create_move("Db", "Store")]))
    result = store.assert_applied(
        create_refactor(stack="App", moves=[create_move("Queue", "Jobs", guard=False), create_move("Db", "Store")])
    )
    resources = store.load("App")["resources"]
    assert [resources[name].get("deletionPolicy") for name in ("Jobs", "Store")] == [None, "Retain"]
    assert (result.is_deployed, result.active_guard_count) == (False, 1)


def test_unguard_keeps_run_ready_when_a_deploy_holds_the_lock(minio):
    store = cdkd.create_sample_store(minio)
    store.assert_applied(cdkd.RENAME)
    store.lock("App")
    result = remove_guards(store, cdkd.RENAME)
    assert (result.phase, result.reason, result.is_open) == (RunPhase.RETRYING, Reason.LOCK_HELD, False)
    assert store.create_runner().get_status(cdkd.RENAME).reason is Reason.APPLIED


def test_status_is_deployed_only_when_a_deploy_has_cleared_the_guard(minio):
    store, later = (
        cdkd.create_sample_store(minio),
        create_refactor("later", stack="App", moves=[create_move("WorkQueue", "Jobs")]),
    )
    store.assert_applied(cdkd.RENAME)
    store.assert_applied(later)
    assert [store.create_runner().get_status(request).is_deployed for request in (cdkd.RENAME, later)] == [None, False]
    store.update("App", lambda state: state["resources"]["Jobs"].pop("deletionPolicy"))
    assert store.create_runner().get_status(later).is_deployed is True


def test_unguard_removes_interlock_entries_only_when_asked(minio):
    store = terraform.create_sample_store(minio)
    request = terraform.MOVE.model_copy(update={"spec": terraform.MOVE.spec.model_copy(update={"interlock": True})})
    store.assert_applied(request)

    def count_entries():
        return sum("stateshift_" in address for _, address in store.list_tracked_ids())

    remove_guards(store, request)
    assert count_entries() == 2
    assert remove_guards(store, request, interlock=True).reason is Reason.APPLIED
    assert (count_entries(), store.list_locks_and_markers()) == (0, [])
    store.assert_applied(create_undo())


def test_unguard_is_refused_when_run_has_not_committed(minio):
    assert remove_guards(cdkd.create_sample_store(minio), cdkd.RENAME).reason is Reason.RUN_NOT_FOUND


def test_unguard_removes_guard_again_when_guarded_version_was_put_back(minio):
    store = terraform.create_sample_store(minio)
    store.assert_applied(terraform.RENAME)
    guarded_state = store.get(terraform.APP)
    remove_guards(store, terraform.RENAME)
    store.put(terraform.APP, guarded_state)
    assert remove_guards(store, terraform.RENAME).attempt > 0
    assert b"stateshift" not in store.get(terraform.APP)


def test_apply_removes_disabled_guard_when_run_has_drifted(minio):
    store = cdkd.create_sample_store(minio)
    store.assert_applied(cdkd.RENAME)
    store.update("App", lambda state: state["resources"].update(Queue=cdkd.create_record("queue-1")))
    assert store.apply(disable_guards(cdkd.RENAME)).reason is Reason.DRIFTED
    assert "deletionPolicy" not in store.load("App")["resources"]["WorkQueue"]
