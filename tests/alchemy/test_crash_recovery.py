import pytest

from tests.helpers import crash_scenarios, fault_injection
from tests.helpers.alchemy import APP, DATA, RENAME, AlchemyStore, create_row, derive_name_fields, plan_deploy
from tests.helpers.store import create_move, create_refactor, create_undo

SWAP = create_refactor(stack=APP, moves=[create_move("A", "Spare"), create_move("B", "A"), create_move("Spare", "B")])
SHIFT_OUT = create_refactor(stack=APP, moves=[create_move("B", toStack=DATA), create_move("A", "B")], createStack=True)


def create_queue_store(server):
    return AlchemyStore(server, {APP: [create_row("Key", "Queue"), create_row("Queue")]}, versioned=False)


def create_pair_store(server):
    return AlchemyStore(server, {APP: [create_row("A", "B"), create_row("B")]})


def create_deletion_check(*programs):
    """Each of `programs` maps stages to FQNs. Until a run has begun to write, only the first can be deployed."""

    def assert_nothing_deleted(store):
        stages = store.read_stages()
        is_unwritten = all("stateshift" not in row for rows in stages.values() for row in rows.values())
        for program in programs[:1] if is_unwritten else programs:
            for stage, fqns in program.items():
                assert store.preview_deploy(stage, fqns).deleted == []

    return assert_nothing_deleted


@crash_scenarios.parametrize_faults
def test_rename_deletes_no_resource_when_crashed_and_marker_is_ignored(minio, fault):
    def assert_safe(store):
        rows = store.read_rows()
        assert plan_deploy(rows, ["Key", "Queue"]).deleted == []
        if rows != {"Key": create_row("Key", "Queue"), "Queue": create_row("Queue")}:
            assert plan_deploy(rows, ["Key", "Jobs"]).deleted == []

    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_queue_store(minio), RENAME), fault, after_fault=assert_safe
    )


@crash_scenarios.parametrize_faults
def test_swap_blocks_deploys_when_partially_written(minio, fault):
    def assert_safe(store):
        ids = store.read_ids()
        assert store.is_deploy_blocked(APP) or (set(ids) == {"A", "B"} and ids["A"] != ids["B"])

    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_pair_store(minio), SWAP), fault, after_fault=assert_safe
    )


def test_move_recovers_when_it_includes_shift(minio):
    assert_safe = create_deletion_check({APP: ["A", "B"], DATA: []}, {APP: ["B"], DATA: ["B"]})
    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_pair_store(minio), SHIFT_OUT), "crash after", after_fault=assert_safe
    )


def forget_row(store):
    store.assert_applied(create_refactor("forget", stack=APP, forget=["Queue"]))


def destroy_row(store):
    store.save(APP, create_row("Queue", status="deleting"))
    store.delete(f"{APP}/Queue.json")


def rename_row_natively(store):
    store.save(APP, create_row("Queue") | derive_name_fields("Work"))
    store.delete(f"{APP}/Queue.json")


@pytest.mark.parametrize("remove_row", [forget_row, destroy_row, rename_row_natively])
def test_stale_delete_restores_no_row_when_row_was_removed_on_purpose(minio, remove_row):
    store = AlchemyStore(minio, {APP: [create_row("Queue")]})

    def undo_run_and_remove_row():
        store.assert_applied(RENAME)
        store.assert_applied(create_undo())
        remove_row(store)

    with fault_injection.pause_worker(fault_injection.match_request("DELETE", "/Queue.json"), undo_run_and_remove_row):
        store.apply(RENAME)
    assert "Queue" not in store.read_rows()
