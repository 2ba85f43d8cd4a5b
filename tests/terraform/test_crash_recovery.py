import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import TerraformProject
from tests.helpers import crash_scenarios, fault_injection
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    MOVE,
    RENAME,
    SPLIT,
    create_instance,
    create_resource,
    create_sample_store,
)
from tests.helpers.terraform_backends import CHUNK_SIZE, SecretsStore, UnreadableStateError, create_large_resource

INTERLOCKED = create_refactor(
    stack=APP, createStack=True, interlock=True, moves=[create_move("terraform_data.db", toStack="new.tfstate")]
)

# A store with a table sends every request that one with only the lock file sends.
table_and_lease = pytest.mark.parametrize("store_factory", ["table", "lease"], indirect=True)


def test_move_recovers_when_crashed_before_any_request(store_factory):
    crash_scenarios.assert_recovers_from_every_crash(lambda: (store_factory(), MOVE), "crash before")


@table_and_lease
def test_move_recovers_when_response_to_any_write_is_lost(store_factory):
    crash_scenarios.assert_recovers_from_every_crash(lambda: (store_factory(), MOVE), "response dropped", reads=False)


def test_split_recovers_and_blocks_real_apply_when_object_is_in_both_states(store_factory, tmp_path):
    stores_with_duplicate = []

    def assert_apply_blocked(store):
        if list(store.list_tracked_ids().values()).count("db-1") == 2:
            stores_with_duplicate.append(store)
            for binary, stack in (("terraform", APP), ("tofu", DATA)):
                project = TerraformProject(
                    tmp_path / f"{binary}-{len(stores_with_duplicate)}", binary, store.render_backend(stack)
                ).init()
                result = project.apply(check=False)  # With no code, it would destroy everything.
                assert "Error acquiring the state lock" in result.stderr
                assert "stateshift resume default/split" in result.stderr

    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (store_factory(), SPLIT), "crash after", after_fault=assert_apply_blocked
    )
    assert stores_with_duplicate


def test_rename_recovers_when_bucket_is_unversioned(minio):
    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_sample_store(minio, versioned=False), RENAME), "crash after"
    )


def test_interlocked_move_is_undoable_when_crashed_while_creating_state(minio):
    crash_scenarios.assert_undoable_after_every_crash(lambda: (create_sample_store(minio), INTERLOCKED))
    crash_scenarios.assert_tolerates_stale_worker(lambda: (create_sample_store(minio), INTERLOCKED))


@pytest.mark.parametrize("is_undo", [False, True])
def test_resume_writes_every_guard_when_run_crashes_after_any_write(minio, is_undo):
    stores = []

    def create_scenario():
        stores.append(create_sample_store(minio))
        if is_undo:
            stores[-1].assert_applied(SPLIT)
        return stores[-1], create_undo() if is_undo else SPLIT

    if is_undo:
        kinds = {(APP, "db"): "dependency", (APP, "legacy"): "alias", (APP, "queue"): "alias"}
    else:
        kinds = {(APP, "db"): "dependency", (DATA, "store"): "alias"}
    expected = {(stack, f"terraform_data.{name}"): kind for (stack, name), kind in kinds.items()}

    crash_scenarios.assert_recovers_from_every_crash(create_scenario, "crash after")

    assert [store.list_guards() for store in stores] == [expected] * len(stores)


def test_unguard_removes_every_guard_when_repeated_after_crash_after_any_write(minio):
    def create_guarded_store():
        store = create_sample_store(minio)
        return store, store.assert_applied(SPLIT).run

    store, run = create_guarded_store()
    expected_contents = store.read_contents()
    with fault_injection.record_requests() as requests:
        store.create_runner().unguard("prod", run)

    for write in (request for request in requests if request.is_write):
        store, run = create_guarded_store()
        with fault_injection.inject_crash(fault_injection.match_index(write.index), after=True):
            store.create_runner().unguard("prod", run)
        assert store.read_contents() == expected_contents
        assert store.create_runner().unguard("prod", run).reason is Reason.APPLIED
        assert (store.list_guards(), store.read_contents(), store.list_locks_and_markers()) == (
            {},
            expected_contents,
            [],
        )


def create_large_store(cluster):
    """The source shrinks from two parts to one, and the destination grows from one to two."""
    app = [create_large_resource("db", CHUNK_SIZE), create_resource("queue", create_instance("queue-1"))]
    return SecretsStore(cluster, {APP: app, DATA: [create_resource("logs", create_instance("logs-1"))]})


def record_chunk_writes(cluster):
    store = create_large_store(cluster)
    with fault_injection.record_requests() as requests:
        store.assert_applied(MOVE)
    assert [len(store.list_chunks(stack)) for stack in (APP, DATA)] == [1, 2]
    writes = [request for request in requests if request.is_write]
    chunk_indexes = [index for index, request in enumerate(writes) if "/secrets/tfstate-" in request.path]
    return writes[chunk_indexes[0] - 2 : chunk_indexes[-1] + 2], store.read_contents()


def test_resume_repairs_state_when_crashed_between_chunks(cluster):
    writes, expected_contents = record_chunk_writes(cluster)
    partial_write_count = 0
    for crash_point in writes:
        store = create_large_store(cluster)
        with fault_injection.inject_crash(fault_injection.match_index(crash_point.index), after=True):
            store.apply(MOVE)
        try:
            assert "db-1" in store.list_tracked_ids().values()
        except UnreadableStateError:
            partial_write_count += 1
            assert all(map(store.is_deploy_blocked, (APP, DATA)))
            other_refactor = create_refactor(
                "other", stack=APP, moves=[create_move("terraform_data.queue", toStack=DATA)]
            )
            assert store.create_runner().plan(other_refactor).reason is Reason.MOVE_PENDING
        store.assert_applied(MOVE)
        assert (store.read_contents(), store.list_locks_and_markers()) == (expected_contents, [])
    assert partial_write_count >= 2


def test_stale_worker_leaves_states_readable_when_paused_between_chunks(cluster):
    writes, _ = record_chunk_writes(cluster)
    for crash_point in writes[:4]:  # The journal, a new part, and each part's content.
        store = create_large_store(cluster)
        initial_contents = store.read_contents()
        with fault_injection.pause_worker(
            fault_injection.match_index(crash_point.index),
            lambda store=store: [store.assert_applied(MOVE), store.assert_applied(create_undo())],
        ):
            store.apply(MOVE)
        assert (store.read_contents(), store.list_locks_and_markers()) == (initial_contents, [])
