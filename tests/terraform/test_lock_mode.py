"""A store must say how its backend locks. Where it takes no lock, pending markers protect a move."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.changes import RunId
from stateshift.executor.recovery import abandon_run, release_orphaned_locks
from testenv.terraform import BINARIES
from tests.helpers import crash_scenarios, fault_injection
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import APP, DATA, MOVE, RENAME, SPLIT, create_sample_store, render_code
from tests.helpers.terraform_backends import UnlockedStore

RUN = RunId("StateRefactor", "default", "split")
MOVE_TO_NEW_STATE = create_refactor(
    stack=APP, createStack=True, moves=[create_move("terraform_data.db", toStack="new.tfstate")]
)
OTHER_RENAME = create_refactor("other", stack=APP, moves=[create_move("terraform_data.queue", "terraform_data.jobs")])


@pytest.fixture
def interrupted_store(minio):
    """Both states are marked, and both hold `db-1`."""
    store = create_sample_store(minio, UnlockedStore)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", APP, nth=1)):
        store.apply(MOVE)
    assert list(store.list_tracked_ids().values()).count("db-1") == 2
    return store


@pytest.fixture
def store_with_stale_marker(interrupted_store):
    """The run is closed, and a user has put back the destination's version that has the marker."""
    marked_body = interrupted_store.read(DATA)
    interrupted_store.assert_applied(MOVE)
    interrupted_store.write(DATA, marked_body)
    return interrupted_store


@pytest.mark.parametrize("settings", [None, {}])
@pytest.mark.parametrize(
    "manifest", [RENAME, create_rollback(restore={"stack": APP, "versionId": "v"})], ids=["run", "restore"]
)
def test_apply_refuses_with_lock_mode_required_when_store_names_none(minio, settings, manifest):
    lines = ("{dynamodbTable: TABLE}", "{locking: LockfileOnly}", "{locking: None}")
    create_sample_store(minio, terraform=settings).assert_rejected(manifest, Reason.LOCK_MODE_REQUIRED, *lines)


def test_committed_run_resumes_and_is_undone_when_lock_mode_is_removed(interrupted_store):
    store = interrupted_store
    del store.specs["prod"]["terraform"]

    assert store.assert_applied(MOVE).is_resumed
    assert store.list_locks_and_markers() == []
    store.assert_applied(MOVE)
    store.assert_applied(create_undo())

    assert store.read_ids(APP)["terraform_data.db"] == "db-1"


@pytest.mark.parametrize("binary", BINARIES)
def test_binary_refuses_apply_and_destroy_when_move_is_half_written(interrupted_store, tmp_path, binary):
    store = interrupted_store
    etags = store.list_etags()
    projects = {
        stack: store.create_project(tmp_path / stack, stack, binary, render_code(*names))
        for stack, names in ((APP, ("key", "queue", "legacy", "fn")), (DATA, ("logs", "store")))
    }
    for project in projects.values():
        for arguments in ((), ("-destroy",)):
            error = " ".join(project.apply(*arguments, check=False).stderr.split())
            assert "Provider configuration not present" in error
            assert "stateshift-pending-move" in error
    assert store.list_etags() == etags

    store.assert_applied(MOVE)

    for project in projects.values():
        project.require_clean_plan()


@pytest.mark.parametrize("fault", ["crash before", "response dropped"])
def test_move_marks_both_states_before_any_edit_when_any_request_fails(minio, fault):
    initial_objects = create_sample_store(minio).list_tracked_ids()

    def assert_marked_while_half_written(store):
        objects = store.list_tracked_ids()
        if objects != initial_objects and "legacy-1" in objects.values():  # The source's edit is the last.
            assert all(map(store.is_deploy_blocked, (APP, DATA)))

    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_sample_store(minio, UnlockedStore), SPLIT),
        fault,
        after_fault=assert_marked_while_half_written,
        reads=fault == "crash before",
    )


def test_move_to_new_state_is_undone_when_crashed_after_any_write(minio):
    crash_scenarios.assert_undoable_after_every_crash(
        lambda: (create_sample_store(minio, UnlockedStore), MOVE_TO_NEW_STATE)
    )


def test_move_to_new_state_resumes_when_crashed_after_any_write(minio):
    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_sample_store(minio, UnlockedStore, versioned=False), MOVE_TO_NEW_STATE), "crash after"
    )


def test_stale_worker_leaves_no_marker_when_run_was_undone(minio):
    crash_scenarios.assert_tolerates_stale_worker(lambda: (create_sample_store(minio, UnlockedStore), MOVE))


def test_abandon_removes_markers_when_move_is_half_written(interrupted_store):
    assert abandon_run(interrupted_store.create_state_set(), RUN).reason is Reason.ABANDONED
    assert interrupted_store.list_locks_and_markers() == []


def test_other_run_waits_for_marker_when_lock_files_were_deleted(interrupted_store):
    for stack in (APP, DATA):
        interrupted_store.force_unlock(stack)
    interrupted_store.assert_rejected(OTHER_RENAME, Reason.MOVE_PENDING, "stateshift resume default/split")
    assert release_orphaned_locks(interrupted_store.create_state_set()) == []


def test_sweep_removes_marker_when_its_run_is_closed(store_with_stale_marker):
    assert len(release_orphaned_locks(store_with_stale_marker.create_state_set())) == 1
    assert store_with_stale_marker.list_locks_and_markers() == []


def test_new_run_removes_marker_when_its_run_is_closed(store_with_stale_marker):
    store = store_with_stale_marker
    store.assert_applied(
        create_refactor("other", stack=DATA, moves=[create_move("terraform_data.logs", "terraform_data.audit")])
    )
    assert store.read_ids(DATA) == {"terraform_data.audit": "logs-1", "terraform_data.store": "db-1"}


def test_restore_omits_marker_when_version_has_one(interrupted_store):
    store = interrupted_store
    version_id = store.write(DATA, store.read(DATA))["VersionId"]
    store.assert_applied(MOVE)
    store.deploy_resource(DATA, "later")

    store.assert_applied(create_rollback(restore={"stack": DATA, "versionId": version_id}))

    assert set(store.read_ids(DATA)) == {"terraform_data.logs", "terraform_data.store"}


def test_rename_writes_state_once_when_backend_takes_no_lock(minio):
    store = create_sample_store(minio, UnlockedStore)
    store.assert_applied(RENAME)
    assert store.load(APP)["serial"] == 2
