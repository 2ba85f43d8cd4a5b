"""Destroy guards, judged by Alchemy's own engine: each shape of move, and its undo, against each kind of program."""

from dataclasses import dataclass

import pytest

from stateshift.api.reasons import Reason
from stateshift.jobs.runner import get_run_id
from tests.helpers.alchemy import APP, DATA
from tests.helpers.store import create_move, create_refactor, create_undo

DB, A, B = {"name": "db"}, {"name": "a"}, {"name": "b"}
LOGS = {"Logs": {"name": "logs"}}
PINNED = {"name": "<the generated name>"}
RENAME = create_refactor(stack=APP, moves=[create_move("Db", "Table")])


def with_dependent(fqn):
    return {fqn: DB, "Api": {"name": "api", "needs": fqn}}


@dataclass(frozen=True)
class Shape:
    """`old`, `new` and `wrong` hold programs by stage. `wrong` does not match the `to` of `moves`."""

    moves: list
    old: dict
    new: dict
    wrong: dict


SHAPES = {
    "rename": Shape(
        [create_move("Db", "Table")],
        old={APP: with_dependent("Db")},
        new={APP: with_dependent("Table")},
        wrong={APP: with_dependent("Tabel")},
    ),
    "namespace": Shape(
        [create_move("Store", "Data")],
        old={APP: {"Store/Key": {}, "Store/Db": DB | {"needs": "Store/Key"}}},
        new={APP: {"Data/Key": {}, "Data/Db": DB | {"needs": "Data/Key"}}},
        wrong={APP: {"Date/Key": {}, "Date/Db": DB | {"needs": "Date/Key"}}},
    ),
    "shift": Shape(
        [create_move("B", "C"), create_move("A", "B")],
        old={APP: {"A": A, "B": B}},
        new={APP: {"B": A, "C": B}},
        wrong={APP: {"B": B, "C": A}},
    ),
    "swap": Shape(
        [create_move("A", "Spare"), create_move("B", "A"), create_move("Spare", "B")],
        old={APP: {"A": A, "B": B}},
        new={APP: {"A": B, "B": A}},
        wrong={APP: {"A": B, "Spare": A}},
    ),
    "cross-stack": Shape(
        [create_move("Db", toStack=DATA)],
        old={APP: with_dependent("Db"), DATA: LOGS},
        new={APP: {"Api": {"name": "api"}}, DATA: LOGS | {"Db": DB}},
        wrong={DATA: LOGS | {"Database": DB}},
    ),
    "pin": Shape(
        [create_move("Db", "Table", pin=["name"])],
        old={APP: {"Db": {}}},
        new={APP: {"Table": PINNED}},
        wrong={APP: {"Table": {}}},
    ),
}


def resolve_pin(programs, name):
    return {
        stage: {fqn: {"name": name} if props is PINNED else props for fqn, props in program.items()}
        for stage, program in programs.items()
    }


@pytest.fixture
def assert_nothing_deleted(store, run_engine):
    """A stage with a guard must refuse the program. Any other has no moved row, and may only replace `Api`."""

    def check_programs(programs):
        for stage, program in programs.items():
            result = run_engine(store.read_files(), program, stage)
            if store.get_guard_owners(stage):
                assert (result["events"], "ProtectedResource" in str(result["error"])) == ([], True)
            else:
                assert {event for event in result["events"] if event.startswith("delete")} <= {"delete Api"}

    return check_programs


@pytest.fixture
def assert_deploys_cleanly(store, deploy):
    def check_programs(programs):
        for stage, program in programs.items():
            assert all(event.startswith("update") for event in deploy(program, stage))
            assert deploy(program, stage) == []
            assert {document["removalPolicy"] for document in store.read_rows(stage).values()} == {"destroy"}
        assert not any(b"stateshift" in body or b'"old"' in body for body in store.read_files().values())

    return check_programs


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("deploy_before_undo", [True, False], ids=["deployed", "not deployed"])
def test_guard_admits_only_matching_program_when_run_or_undo_is_applied(
    store, deploy, assert_nothing_deleted, assert_deploys_cleanly, shape, deploy_before_undo
):
    for stage, program in shape.old.items():
        deploy(program, stage)
    objects = store.list_tracked_ids()
    new = resolve_pin(shape.new, store.read_rows().get("Db", {}).get("attr", {}).get("name"))
    request = create_refactor(stack=APP, moves=shape.moves)
    assert store.assert_applied(request).is_deployed is False
    assert_nothing_deleted(shape.old)
    assert_nothing_deleted(shape.wrong)
    if deploy_before_undo:
        assert_deploys_cleanly(new)
        assert store.assert_applied(request).is_deployed is True
    store.assert_applied(create_undo())
    assert_nothing_deleted(new)
    assert_nothing_deleted(shape.wrong)
    assert_deploys_cleanly(shape.old)
    assert store.list_tracked_ids() == objects


def test_engine_deletes_shifted_resource_when_guard_is_disabled(store, deploy):
    shape = SHAPES["shift"]
    deploy(shape.old[APP])
    store.assert_applied(create_refactor(stack=APP, moves=shape.moves, guard=False))
    assert "delete B" in deploy(shape.old[APP])


def test_guard_blocks_program_that_lacks_row_when_forget_is_undone(store, deploy, assert_deploys_cleanly):
    deploy(LOGS | {"Db": DB})
    store.assert_applied(create_refactor(stack=APP, forget=["Db"]))
    store.assert_applied(create_undo())
    deploy(LOGS, expected_error="ProtectedResource")
    assert_deploys_cleanly({APP: LOGS | {"Db": DB}})


def test_unguard_admits_replacement_when_first_update_failed(store, deploy):
    deploy({"Db": DB})
    store.assert_applied(RENAME)
    deploy({"Table": DB | {"fail": True}}, expected_error="reconcile of Table failed")
    deploy({"Table": A}, expected_error="protected by RemovalPolicy.protect()")
    assert store.assert_applied(RENAME).active_guard_count == 1
    assert store.create_runner().unguard("prod", get_run_id(RENAME)).reason is Reason.APPLIED
    assert deploy({"Table": A}) == ["create Table", "delete Table"]


def test_unguard_keeps_protection_when_program_declared_it(store, deploy):
    deploy({"Db": DB | {"policy": "protect"}})
    store.assert_applied(RENAME)
    store.create_runner().unguard("prod", get_run_id(RENAME))
    table = store.read_rows()["Table"]
    assert (store.get_guard_owners(), table["removalPolicy"], table["old"]["removalPolicy"]) == ({}, *["protect"] * 2)
    deploy({"Table": A}, expected_error="ProtectedResource")


def test_matching_program_deploys_when_allow_replace_propagates_to_moved_dependent(store, deploy):
    deploy({"Key": {}, "Db": DB | {"needs": "Key"}})
    store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("Key", "Secret", allowReplace=True), create_move("Db", "Table")])
    )
    assert {"create Secret", "create Table"} <= set(deploy({"Secret": {}, "Table": DB | {"needs": "Secret"}}))


def test_dependent_is_not_replaced_when_its_dependency_moves_into_its_stage(store, deploy):
    deploy({"Db": DB})
    deploy({"Api": {"name": "api"}}, DATA)
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("Db", toStack=DATA)]))
    assert deploy(with_dependent("Db"), DATA) == ["update Api", "update Db"]


def test_binding_holder_is_only_updated_when_bound_resource_leaves(store, deploy):
    deploy({"Db": DB, "Api": {"name": "api", "binds": "Db"}})
    plan = store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("Db", toStack=DATA)], createStack=True)
    ).plan
    assert list(map(str, plan.removed_dependencies)) == ["Api -> Db in shop/prod"]
    assert deploy({"Api": {"name": "api"}}) == ["update Api"]
    assert deploy({"Db": DB}, DATA) == ["update Db"]


def test_status_is_drifted_when_old_source_program_adopts_moved_resource(store, deploy):
    deploy(LOGS | {"Db": DB})
    request = create_refactor(stack=APP, moves=[create_move("Db", toStack=DATA)], createStack=True)
    store.assert_applied(request)
    assert deploy(LOGS | {"Db": DB}, adoptable=["db"]) == ["update Db"]
    store.assert_rejected(request, Reason.DRIFTED, "Db in shop/prod and Db in data/prod")
    store.assert_applied(create_refactor("drop-adopted", stack=APP, forget=["Db"]))
    assert deploy(LOGS) == []
    store.assert_applied(request)


def test_status_stays_applied_when_source_reuses_id_for_another_resource(store, deploy):
    deploy({"Db": DB})
    request = create_refactor(stack=APP, moves=[create_move("Db", toStack=DATA)], createStack=True)
    store.assert_applied(request)
    assert deploy({"Db": A}, adoptable=["db"]) == ["create Db"]
    store.assert_applied(request)
