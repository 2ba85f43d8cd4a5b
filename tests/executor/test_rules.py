"""One test for each rule of the run protocol. Each fails if its rule is taken out."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor import recovery
from stateshift.executor.recovery import abandon_run
from stateshift.executor.result import RunPhase
from stateshift.jobs.runner import get_run_id
from stateshift.tools.cdkd.backend import CdkdStateClient, create_backend
from testenv import proxy
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, PENDING_MOVES_KEY, RENAME, create_pending_move, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo


@pytest.fixture
def store(minio):
    return create_sample_store(minio)


def crash_at(store, request, when, **options):
    with fault_injection.inject_crash(when, **options) as dead:
        store.apply(request)
    assert dead.is_set()


def match_state_write(write_index):
    """In a move: 0 marks the source, 1 adds to the destination, 2 drops from the source."""
    return fault_injection.match_request("PUT", "/state.json", write_index)


def test_stale_worker_keeps_locks_when_later_attempt_holds_them(store):
    def interrupt_successor():
        crash_at(store, MOVE, match_state_write(2))

    with fault_injection.pause_worker(fault_injection.match_request("PUT", ".record", 1), interrupt_successor):
        assert store.apply(MOVE).reason is Reason.SUPERSEDED
    assert [store.load(stack, "lock.json")["owner"][-2:] for stack in store.stacks] == [":2", ":2"]


def test_stale_worker_does_not_acquire_lock_when_later_attempt_holds_it(store):
    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", "lock.json"), lambda: crash_at(store, MOVE, match_state_write(2))
    ):
        store.apply(MOVE)
    assert [store.load(stack, "lock.json")["owner"][-2:] for stack in store.stacks] == [":2", ":2"]


def test_committed_run_keeps_locks_when_waiting_for_another_lock(store):
    crash_at(store, MOVE, match_state_write(2))
    store.lock("Data")
    assert store.apply(MOVE).reason is Reason.LOCK_HELD
    assert store.load("App", "lock.json")["owner"].startswith("stateshift:")


def test_run_releases_earlier_locks_when_spec_is_corrected(store):
    crash_at(store, MOVE, fault_injection.match_request("PUT", ".record", 1))
    assert len(store.list_locks_and_markers()) == 2
    store.assert_applied(RENAME)
    assert store.list_locks_and_markers() == []


def test_sweep_releases_lock_when_its_run_is_closed(store):
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "lock.json"), after=True):
        store.apply(RENAME)
    stray = store.load("App", "lock.json")
    assert recovery.release_orphaned_locks(store.create_state_set()) == []

    store.assert_applied(RENAME)
    store.save("App", stray, "lock.json")
    store.lock("Data")
    assert len(recovery.release_orphaned_locks(store.create_state_set())) == 1
    assert store.list_locks_and_markers() == [store.get_state_key("Data", "lock.json")]


def test_sweep_clears_pending_marker_when_its_run_is_closed(store):
    crash_at(store, MOVE, match_state_write(0))
    stray = store.get(PENDING_MOVES_KEY)
    store.assert_applied(MOVE)
    store.put(PENDING_MOVES_KEY, stray)
    assert len(recovery.release_orphaned_locks(store.create_state_set())) == 1
    assert store.list_locks_and_markers() == []


@pytest.mark.parametrize(
    ("suffix", "write_index"),
    [(".record", 1), (PENDING_MOVES_KEY, 0), ("/state.json", 0)],
    ids=["committed", "listed", "marked"],
)
def test_run_stops_writing_when_lock_is_forced_open(store, suffix, write_index):
    store.put(PENDING_MOVES_KEY, '{"moves": []}')
    last_write, seen = fault_injection.match_request("PUT", suffix, write_index), {}

    def intercept_request(request, send):
        reply = send()
        if last_write(request):
            store.force_unlock()
            store.lock("Data")
            seen.update(store.list_etags())
        return reply

    with fault_injection.intercept_requests(intercept_request):
        assert store.apply(MOVE).reason is Reason.LOCK_LOST
    assert store.list_etags() == seen


def test_run_is_not_applied_when_lock_is_lost_before_outcome(store):
    with fault_injection.pause_worker(match_state_write(0), store.force_unlock):
        assert store.apply(RENAME).reason is Reason.LOCK_LOST
    assert store.read_records()[0].outcome is None
    store.assert_applied(RENAME)


def test_run_keeps_concurrent_write_when_deploy_takes_no_lock(store):
    with fault_injection.pause_worker(match_state_write(0), lambda: store.deploy_resource("App", "Later")):
        assert store.apply(RENAME).reason is Reason.STATE_CHANGED
    store.assert_applied(RENAME)
    assert {"Later", "WorkQueue"} <= set(store.read_ids("App"))


def test_stale_write_fails_when_undo_has_finished_run(store):
    start = store.read_contents()
    with fault_injection.pause_worker(match_state_write(0), lambda: store.assert_applied(create_undo())):
        store.apply(RENAME)
    assert store.read_contents() == start


def test_stale_write_fails_when_run_was_abandoned(store):
    with fault_injection.pause_worker(
        match_state_write(1), lambda: abandon_run(store.create_state_set(), get_run_id(MOVE))
    ):
        store.apply(MOVE)
    assert ("Db" in store.read_ids("App"), "Store" in store.read_ids("Data"), store.list_locks_and_markers()) == (
        True,
        False,
        [],
    )


def test_write_has_new_bytes_when_clock_does_not_advance(store):
    store.update("App", lambda document: document.update(lastModified=2**50))
    first = store.save("App", store.load("App"))["VersionId"]
    for request in (RENAME, create_undo(), create_refactor("again", stack="App", forget=["Key"])):
        store.assert_applied(request)
    store.assert_applied(create_rollback(restore={"stack": "App", "versionId": first}))
    versions = store.server.s3.list_object_versions(
        Bucket=store.bucket, Prefix=f"{store.prefix}/{store.get_state_key('App')}"
    )
    assert len({version["ETag"] for version in versions["Versions"][:5]}) == 5


@pytest.mark.parametrize("write_index", [0, 1], ids=["creation", "listing"])
def test_stale_worker_sets_no_pending_marker_when_move_has_finished(store, write_index):
    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", PENDING_MOVES_KEY, write_index), lambda: store.assert_applied(MOVE)
    ):
        store.apply(MOVE)
    assert store.read_pending_moves() == []
    s3, marker = store.server.s3, {"Bucket": store.bucket, "Key": f"{store.prefix}/{PENDING_MOVES_KEY}"}
    versions = s3.list_object_versions(Bucket=store.bucket, Prefix=marker["Key"])["Versions"]
    bodies = [s3.get_object(**marker, VersionId=item["VersionId"])["Body"].read() for item in versions]
    assert sum(b'"from"' in body for body in bodies) == 1, "it was listed again, if only for a moment"


def test_resume_stalls_when_move_was_finished_and_reversed(store):
    start = {stack: store.load(stack) for stack in store.stacks}
    crash_at(store, MOVE, match_state_write(1))
    store.force_unlock()
    store.finish_moves()
    for stack, document in start.items():
        store.save(stack, document | {"lastModified": 99})
    result = store.apply(MOVE)
    assert (result.reason, result.is_open) == (Reason.DIVERGED, True)
    assert "Store" not in store.read_ids("Data")


def test_committed_run_continues_when_marker_lists_other_objects(store):
    crash_at(store, MOVE, match_state_write(0))
    theirs = create_pending_move("Queue", "Queue") | {"stateshift": "stateshift:StateRefactor/default/other:abc:1"}
    store.put(PENDING_MOVES_KEY, json.dumps({"moves": [*store.read_pending_moves(), theirs]}))
    store.assert_applied(MOVE)
    assert store.read_pending_moves() == [theirs]


def test_new_run_waits_when_open_move_has_lost_its_locks(store):
    crash_at(store, MOVE, match_state_write(1))
    store.force_unlock()
    other = create_refactor("other", stack="App", moves=[create_move("Queue", "Work")])
    store.assert_rejected(other, Reason.MOVE_PENDING, "stateshift resume default/split")


def test_delete_is_not_retried_when_response_is_lost(store):
    def intercept_request(request, send):
        reply = send()
        if request.method == "DELETE":
            reply.drain_conn()
            store.lock("App")
            raise ConnectionResetError
        return reply

    with fault_injection.intercept_requests(intercept_request) as requests:
        store.apply(RENAME)
    assert [request.method for request in requests].count("DELETE") == 1
    store.assert_applied(RENAME)
    assert store.load("App", "lock.json")["owner"] == "ana@build-7:4242"


def test_run_stalls_with_pending_markers_when_states_have_diverged(store):
    crash_at(store, MOVE, match_state_write(1))
    store.deploy_resource("Data", "Store")
    result = store.apply(MOVE)
    assert (result.reason, result.is_open) == (Reason.DIVERGED, True)
    assert "Store in Data/us-east-1 holds AWS::SQS::Queue Data-Store" in result.message
    assert store.is_deploy_blocked("App")
    assert len(store.list_locks_and_markers()) == 3


@pytest.mark.parametrize(
    ("matcher", "fault"),
    [
        (proxy.match_request("DELETE", "lock.json"), proxy.CONFLICT),
        (proxy.match_request("GET", "journal.json"), proxy.truncate_response),
    ],
    ids=["409 on unlocking", "half of a 404"],
)
def test_run_finishes_cleanly_when_storage_fault_is_transient(store, matcher, fault):
    with proxy.start_proxy(store.server.url) as between:
        store.specs["prod"]["s3"]["endpoint"] = between.url
        between.rule = lambda request: fault if matcher(request) else None
        assert store.apply(RENAME).phase is RunPhase.RETRYING
        between.rule = None
        store.assert_applied(RENAME)
    assert store.list_locks_and_markers() == []


def test_write_reads_state_again_when_store_has_no_conditional_write(store):
    def create_unconditional_backend(spec, storage):
        backend = create_backend(spec, storage)
        return replace(backend, capabilities=replace(backend.capabilities, has_conditional_write=False))

    with (
        mock.patch("stateshift.tools.cdkd.backend.create_backend", create_unconditional_backend),
        fault_injection.pause_worker(
            fault_injection.match_request("PUT", ".record", 1), lambda: store.deploy_resource("App", "Later")
        ),
        mock.patch.object(CdkdStateClient, "write") as write,
    ):
        assert store.apply(RENAME).reason is Reason.STATE_CHANGED
    write.assert_not_called()
