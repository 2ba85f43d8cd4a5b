"""Shifts and swaps of objects that share one id."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers import crash_scenarios
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import APP, DATA, TerraformStore, create_instance, create_resource, index_instances


def create_service(index):
    def create_entry(name, id, **options):
        attributes = {"id": id, "result": f"{name}-{index}"}
        return create_resource(
            name, create_instance(id, attributes=attributes), module=f"module.m[{index}]", type="t", **options
        )

    return [
        create_entry("db", f"db-{index}"),
        create_entry("password", "none"),
        create_entry("zone", "zone", mode="data"),
    ]


class ServiceStore(TerraformStore):
    def __init__(self, minio):
        super().__init__(minio, {APP: create_service(0) + create_service(1), DATA: create_service(2)})

    def list_tracked_ids(self):
        objects = ((stack, *item) for stack in self.stacks for item in index_instances(self.load(stack)).items())
        return {(stack, label): fields["attributes"]["result"] for stack, label, fields in objects}


def create_shift(old, new, **extra_fields):
    return create_move(f"module.m[{old}]", f"module.m[{new}]", **extra_fields)


# Each request, and where it leaves the first, the second and the third service.
CASES = {
    "a shift up": (
        create_refactor(stack=APP, moves=[create_shift(1, 2), create_shift(0, 1)]),
        [(APP, 1), (APP, 2), (DATA, 2)],
    ),
    "a swap": (
        create_refactor(stack=APP, moves=[create_shift(0, 9), create_shift(1, 0), create_shift(9, 1)]),
        [(APP, 1), (APP, 0), (DATA, 2)],
    ),
    "a gap closed": (
        create_refactor(stack=APP, forget=["module.m[0]"], moves=[create_shift(1, 0)]),
        [None, (APP, 0), (DATA, 2)],
    ),
    "shifts at both ends of a move": (
        create_refactor(
            stack=APP,
            moves=[
                create_shift(2, 3, fromStack=DATA, toStack=DATA),
                create_shift(0, 2, toStack=DATA),
                create_shift(1, 0),
            ],
        ),
        [(DATA, 2), (APP, 0), (DATA, 3)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_shift_moves_passwords_and_data_sources_when_their_modules_move(minio, case):
    request, destinations = CASES[case]
    store = ServiceStore(minio)
    before = store.read_contents()
    store.assert_applied(request)
    assert store.list_tracked_ids() == {
        (destination[0], f"module.m[{destination[1]}].{kind}.{name}"): f"{name}-{index}"
        for index, destination in enumerate(destinations)
        for kind, name in (("t", "db"), ("t", "password"), ("data.t", "zone"))
        if destination
    }
    store.assert_applied(create_undo())
    assert store.read_contents() == before


@pytest.mark.parametrize("case", ["a gap closed", "shifts at both ends of a move"])
def test_shift_is_applied_once_when_run_or_undo_is_resumed(minio, case):
    request, _ = CASES[case]

    def create_undo_scenario():
        store = ServiceStore(minio)
        store.assert_applied(request)
        return store, create_undo()

    crash_scenarios.assert_recovers_from_every_crash(lambda: (ServiceStore(minio), request), "crash after")
    crash_scenarios.assert_recovers_from_every_crash(create_undo_scenario, "crash after")


def test_swap_needs_two_runs_when_all_moved_objects_share_identity(minio):
    first, second = (f"module.m[{index}].t.password" for index in (0, 1))
    swap = [create_move(first, "t.spare"), create_move(second, first), create_move("t.spare", second)]
    ServiceStore(minio).assert_rejected(create_refactor(stack=APP, moves=swap), Reason.NEEDS_TWO_RUNS)


def test_undo_is_refused_when_deploy_has_reused_first_address(minio):
    store = ServiceStore(minio)
    store.assert_applied(CASES["a shift up"][0])
    store.update(APP, lambda document: document["resources"].extend(create_service(0)[1:]))
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "same identity")
