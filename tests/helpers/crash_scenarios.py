"""Crash scenarios that every tool and job must pass. Each one injects a fault at every request of a run in turn.

`create_scenario()` returns a new StoreFixture and a run's manifest. The invariants must hold after each fault, and a
resumed run must end in the same state as a run without faults.
"""

from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import msgspec
import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from tests.helpers.fault_injection import drop_response, inject_crash, match_index, pause_worker, record_requests
from tests.helpers.store import SECRET, create_rollback, create_undo

FAULTS = {
    "crash before": lambda index: inject_crash(match_index(index)),
    "crash after": lambda index: inject_crash(match_index(index), after=True),
    "response dropped": lambda index: drop_response(match_index(index)),
}

parametrize_faults = pytest.mark.parametrize("fault", FAULTS)


class BaselineRun:
    """A run without faults, which defines the expected result of the runs with faults."""

    def __init__(self, create_scenario, expected=Reason.APPLIED):
        store, request = create_scenario()
        self.initial_contents = store.read_contents()
        initial_ids = set(store.list_tracked_ids().values())
        with record_requests() as self.requests:
            result = store.apply(request, approve=True)
        assert result.reason is expected, result.message
        self.writes = [http_request for http_request in self.requests if http_request.is_write]
        self.final_contents = store.read_contents()
        self.retained_ids = initial_ids & set(store.list_tracked_ids().values())
        assert self.final_contents != self.initial_contents

    def assert_invariants(self, store):
        """Assert that no object is lost, and that no stack with a duplicated object can be deployed."""
        stacks_by_id = defaultdict(set)
        for (stack, _address), object_id in store.list_tracked_ids().items():
            stacks_by_id[object_id].add(stack)
        assert self.retained_ids <= set(stacks_by_id), "an object is in no state"
        for stack in {stack for stacks in stacks_by_id.values() if len(stacks) > 1 for stack in stacks}:
            assert store.is_deploy_blocked(stack), f"an object is in two states, and {stack} can be deployed"

    def assert_final_state(self, store, expected_contents):
        assert store.read_contents() == expected_contents
        assert store.list_locks_and_markers() == []
        records = store.read_records()
        assert not any(record.is_open for record in records)
        assert SECRET not in msgspec.json.encode(records).decode()


def assert_recovers_from_every_crash(create_scenario, fault, *, expected=Reason.APPLIED, after_fault=None, reads=True):
    """Inject `fault` at each request of the run, check the invariants, and resume the run.

    `after_fault(store)` makes tool-specific assertions before the resume. Without `reads`, only writes fail.
    """
    baseline = BaselineRun(create_scenario, expected)
    # A crash after a read is equivalent to a crash before the next request, which another fault covers.
    for crash_point in baseline.requests if reads and fault != "crash after" else baseline.writes:
        with _annotate_failure(fault, crash_point):
            store, request = create_scenario()
            result = None
            with FAULTS[fault](crash_point.index):
                result = store.apply(request, approve=True)
            baseline.assert_invariants(store)
            if after_fault:
                after_fault(store)
            if result is None or result.phase is RunPhase.RETRYING:
                result = store.apply(request, approve=True)
            assert result.reason is expected, result.message
            baseline.assert_final_state(store, baseline.final_contents)


def assert_undoable_after_every_crash(create_scenario):
    """Crash the run after each write, and assert that an undo restores the initial state. Reads change no state."""
    baseline = BaselineRun(create_scenario)
    for crash_point in baseline.writes:
        with _annotate_failure("crash after", crash_point):
            store, request = create_scenario()
            with inject_crash(match_index(crash_point.index), after=True):
                store.apply(request, approve=True)
            target = {"name": request.metadata.name}
            with record_requests() as http_requests:
                result = store.apply(create_rollback(undo=target, approval="Manual"))
            assert not any(http_request.method in ("PUT", "DELETE") for http_request in http_requests)
            if result.reason is Reason.RUN_NOT_FOUND:  # The run crashed before its commit.
                store.assert_applied(request)
                result = store.apply(create_rollback(undo=target))
            else:
                assert result.reason is Reason.AWAITING_APPROVAL, result.message
                result = store.apply(create_rollback(undo=target, approval="Manual", approvedPlan=result.plan.id))
            assert result.reason is Reason.APPLIED, result.message
            assert store.apply(request, approve=True).reason is Reason.UNDONE
            baseline.assert_final_state(store, baseline.initial_contents)


def assert_tolerates_stale_worker(create_scenario):
    """Pause a worker before each write while a second worker finishes and undoes the run, then resume the first."""
    baseline = BaselineRun(create_scenario)
    for pause_point in baseline.writes:
        with _annotate_failure("pause before", pause_point):
            store, request = create_scenario()
            with pause_worker(match_index(pause_point.index), partial(_apply_and_undo, store, request)):
                store.apply(request, approve=True)
            baseline.assert_final_state(store, baseline.initial_contents)


def assert_undo_keeps_later_deploys(create_store, request, deploys):
    """Assert that `request`, `deploys` and an undo leave the same state as `deploys` alone.

    `deploys` are pairs of a stack and the name of a new resource. Returns the store in which `request` was undone.
    """
    store, control_store = create_store(), create_store()
    store.assert_applied(request)
    for stack, name in deploys:
        store.deploy_resource(stack, name)
        control_store.deploy_resource(stack, name)
    store.assert_applied(create_undo(request.metadata.name))
    assert store.read_contents() == control_store.read_contents()
    assert store.list_locks_and_markers() == []
    return store


def _apply_and_undo(store, request):
    store.assert_applied(request)
    store.assert_applied(create_undo(request.metadata.name))


@contextmanager
def _annotate_failure(fault, http_request):
    try:
        yield
    except Exception as error:
        error.add_note(f"{fault}: {http_request}")
        raise
