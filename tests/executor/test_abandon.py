import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.executor.recovery import abandon_run, preview_abandon
from stateshift.jobs.runner import get_run_id
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, create_sample_store
from tests.helpers.store import create_undo

RUN = get_run_id(MOVE)


def create_interrupted_store(minio, write_index):
    store = create_sample_store(minio)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", write_index)):
        store.apply(MOVE)
    return store


def test_preview_lists_duplicates_and_locks_when_move_is_half_written(minio):
    preview = preview_abandon(create_interrupted_store(minio, 2).create_state_set(), RUN)
    assert preview.duplicates == ["Db in App/us-east-1 and Store in Data/us-east-1"]
    assert "db-1" in preview.resource_locations[0]
    assert [lock.split("/")[-3] for lock in preview.lock_uris] == ["App", "Data"]


@pytest.mark.parametrize("write_index", range(3))
def test_abandon_releases_locks_and_stays_undoable_when_move_is_interrupted(minio, write_index):
    store = create_interrupted_store(minio, write_index)
    objects = store.list_tracked_ids()
    assert abandon_run(store.create_state_set(), RUN).reason is Reason.ABANDONED
    assert (store.list_tracked_ids(), store.list_locks_and_markers(), store.is_deploy_blocked("App")) == (
        objects,
        [],
        False,
    )
    store.assert_rejected(MOVE, Reason.ABANDONED)

    store.assert_applied(create_undo())
    assert store.read_contents() == create_sample_store(minio).read_contents()


def test_abandon_releases_locks_when_state_is_corrupt(minio):
    store = create_interrupted_store(minio, 1)
    store.save("Data", b"{")
    assert store.apply(MOVE).reason is Reason.DAMAGED_STATE
    abandon_run(store.create_state_set(), RUN)
    assert store.list_locks_and_markers() == []


def test_abandon_waits_when_another_client_holds_lock(minio):
    store = create_interrupted_store(minio, 1)
    store.lock("Data")
    with pytest.raises(RetryableError, match="ana@build-7"):
        abandon_run(store.create_state_set(), RUN)
    assert store.load("Data", "lock.json")["owner"] == "ana@build-7:4242"


def test_abandon_is_refused_when_run_has_finished(minio):
    store = create_sample_store(minio)
    store.assert_applied(MOVE)
    with pytest.raises(TerminalError, match="nothing to abandon"):
        abandon_run(store.create_state_set(), RUN)
