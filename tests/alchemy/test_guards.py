"""What a run writes as a destroy guard. `test_engine.py` tests its effect on Alchemy."""

from datetime import UTC, datetime

import pytest

from stateshift.jobs.runner import get_run_id
from tests.helpers import fault_injection
from tests.helpers.alchemy import APP, DATA, RENAME, AlchemyStore, create_action_row, create_row, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

OWNER, UNDO_OWNER = "StateRefactor default/split", "StateRollback default/undo-split"


@pytest.fixture
def store(minio):
    return AlchemyStore(minio, {APP: [create_row("Queue")]})


def has_guard(store, plan):
    (change,) = plan.guarded_changes
    return store.create_state_set().primary_backend.states.read(APP).has_guard(change.destination.address, change.guard)


def test_plan_names_guard_and_its_removal_when_settings_are_default(store):
    (effect,) = store.assert_applied(RENAME).plan.side_effects
    for expected in ("Guards 1 resource", "matching program", "stateshift unguard default/split", "guard: false"):
        assert expected in effect
    assert store.get_guard_owners() == {"Jobs": OWNER}


def test_plan_names_unguarded_rows_when_guard_cannot_apply(minio):
    rows = [
        create_row("Key", "Db"),
        create_row("Db", "Rule"),
        create_row("Rule"),
        create_action_row("Seed"),
        create_row("OptOut"),
        create_row("Queue"),
    ]
    store = AlchemyStore(minio, {APP: rows})
    options = {"Key": {"allowReplace": True}, "OptOut": {"guard": False}}
    moves = [create_move(row["fqn"], f"New{row['fqn']}", **options.get(row["fqn"], {})) for row in rows]
    plan = store.assert_applied(create_refactor(stack=APP, moves=moves)).plan
    assert store.get_guard_owners() == {"NewQueue": OWNER}
    assert {warning.partition(":")[0] for warning in plan.warnings if "guard" in warning} == {
        "No destroy guard on NewKey in shop/prod",
        "No destroy guard on NewDb in shop/prod, NewRule in shop/prod",
        "No destroy guard on NewSeed in shop/prod",
    }


def test_has_guard_is_false_when_matching_program_is_deployed(store):
    plan = store.assert_applied(RENAME).plan
    assert has_guard(store, plan)
    store.deploy_program(APP, ["Jobs"])
    assert not has_guard(store, plan)


def test_has_guard_is_false_when_later_run_guards_same_address(store):
    plan = store.assert_applied(RENAME).plan
    store.assert_applied(create_refactor("out", stack=APP, moves=[create_move("Jobs", "Work")]))
    later_plan = store.assert_applied(create_refactor("in", stack=APP, moves=[create_move("Work", "Jobs")])).plan
    assert (has_guard(store, plan), has_guard(store, later_plan)) == (False, True)


@pytest.mark.parametrize("policy", ["destroy", "retain", "protect"])
def test_move_restores_declared_policy_when_it_removes_earlier_guard(minio, policy):
    store = AlchemyStore(minio, {APP: [create_row("Queue", removalPolicy=policy)]})
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("again", stack=APP, moves=[create_move("Jobs", "Work")], guard=False))
    assert store.read_rows()["Work"]["old"] == create_row("Queue", removalPolicy=policy)


def test_undo_guards_row_when_no_deploy_followed_run(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    assert store.get_guard_owners() == {"Queue": UNDO_OWNER}


def test_unguard_settles_row_when_its_tags_are_current(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    store.create_runner().unguard("prod", get_run_id(create_undo()))
    assert store.read_rows() == {"Queue": create_row("Queue")}


def test_undo_of_restore_guards_row_when_it_renames_it(store):
    request = create_rollback(restore={"stack": APP, "before": datetime.now(UTC).isoformat()})
    store.assert_applied(RENAME)
    store.assert_applied(request)
    store.assert_applied(create_undo("back"))
    assert store.get_guard_owners() == {"Jobs": "StateRollback default/undo-back"}


def test_undo_guards_row_when_guarded_row_was_forgotten(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("drop", stack=APP, forget=["Jobs"]))
    assert store.read_rows() == {}
    store.assert_applied(create_undo("drop"))
    assert store.get_guard_owners() == {"Jobs": "StateRollback default/undo-drop"}
    assert store.read_rows()["Jobs"]["old"]["stateshift"]["policy"] == "destroy"


def test_restore_removes_guard_when_time_precedes_run(store):
    request = create_rollback(restore={"stack": APP, "before": datetime.now(UTC).isoformat()})
    store.assert_applied(RENAME)
    store.assert_applied(request)
    assert store.read_rows() == {"Queue": create_row("Queue")}


def test_run_guards_destination_when_it_finishes_native_rename(minio):
    store = AlchemyStore(
        minio, {APP: [create_row("Queue"), create_row("Jobs", instanceId=create_row("Queue")["instanceId"])]}
    )
    store.assert_applied(RENAME)
    assert store.get_guard_owners() == {"Jobs": OWNER}


def test_run_sends_no_extra_request_when_guard_is_enabled(minio):
    def count_requests(guard):
        store = create_sample_store(minio)
        with fault_injection.record_requests() as requests:
            store.assert_applied(
                create_refactor(
                    stack=APP, moves=[create_move("Queue", "Jobs"), create_move("Store", toStack=DATA)], guard=guard
                )
            )
        return len(requests)

    assert count_requests(guard=True) == count_requests(guard=False)
