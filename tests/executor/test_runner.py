"""A name runs once, whoever applies it and however often."""

from unittest import mock

import pytest

from stateshift.api.reasons import Reason, Step
from stateshift.executor.attempt import RunHooks
from stateshift.jobs.runner import get_run_id
from stateshift.tools.cdkd.format import CdkdFormat
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, RENAME, create_sample_store
from tests.helpers.store import create_move, create_refactor


@pytest.fixture
def store(minio):
    return create_sample_store(minio)


def test_apply_only_reads_when_run_has_finished(store):
    store.assert_applied(RENAME)
    store.deploy_resource("App", "Queue")
    with fault_injection.record_requests() as requests:
        store.assert_applied(RENAME)
    assert {request.method for request in requests} == {"GET"}


def test_apply_is_refused_when_name_has_run_with_another_spec(store):
    store.assert_applied(RENAME)
    store.assert_rejected(MOVE, Reason.NAME_SPENT, "new name")


def test_name_stays_unused_when_run_is_refused(store):
    store.assert_rejected(
        create_refactor(stack="App", moves=[create_move("Typo", "WorkQueue")]), Reason.ADDRESS_NOT_FOUND
    )
    store.assert_applied(RENAME)
    assert "WorkQueue" in store.read_ids("App")


def test_committed_run_follows_record_when_spec_has_changed(store):
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", 1)):
        store.apply(MOVE)
    assert store.apply(RENAME).reason is Reason.NAME_SPENT
    assert ("Store" in store.read_ids("Data"), "Queue" in store.read_ids("App"), store.list_locks_and_markers()) == (
        True,
        True,
        [],
    )


def test_resume_finishes_run_when_manifest_is_unavailable(store):
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", 2)):
        store.apply(MOVE)
    result = store.create_runner().resume("prod", get_run_id(MOVE))
    assert (result.reason, result.is_resumed, store.list_locks_and_markers()) == (Reason.APPLIED, True, [])


def test_resume_aborts_run_when_it_has_not_committed(store):
    start = store.read_contents()
    with fault_injection.inject_crash(fault_injection.match_request("PUT", ".record", 1)):
        store.apply(MOVE)
    assert store.create_runner().resume("prod", get_run_id(MOVE)).reason is Reason.NOT_APPLIED
    assert (store.read_contents(), store.list_locks_and_markers()) == (start, [])


def test_run_releases_locks_when_bug_raises_before_commit(store):
    with mock.patch.object(CdkdFormat, "validate_plan", side_effect=KeyError), pytest.raises(KeyError):
        store.apply(MOVE)
    assert (store.list_locks_and_markers(), store.read_records()[0].is_open) == ([], False)


def test_hooks_receive_steps_in_order_when_move_crosses_stacks(store):
    steps = []
    store.create_runner(RunHooks(lambda record, step: steps.append(step))).apply(MOVE)
    assert [step for step in steps if step] == [
        Step.PLANNED,
        Step.PENDING_RECORDED,
        Step.SOURCE_MARKED,
        Step.DESTINATION_ADDED,
        Step.SOURCE_DROPPED,
        Step.PENDING_CLEARED,
    ]
