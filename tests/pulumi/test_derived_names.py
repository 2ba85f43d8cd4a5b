"""Names that derive from a renamed component's name, and a misspelled `from`."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from tests.helpers.pulumi import APP, BUCKET, DATA, QUEUE, Program, PulumiStore
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import create_move, create_refactor, create_undo

NETWORK, VPC, SUBNET = "x:index:Network", "aws:ec2/vpc:Vpc", "aws:ec2/subnet:Subnet"
RENAME_COMPONENT = create_move(f"{NETWORK}::net", "main")


def create_program():
    program = Program()
    vpc = program.add_resource(VPC, "net", program.add_component(NETWORK, "net"))
    subnet = program.add_resource(SUBNET, "net-private", vpc)
    program.add_resource(QUEUE, "net-private-routes", subnet)
    program.add_resource(QUEUE, "net-gateway", subnet)
    program.add_resource(QUEUE, "network", subnet)
    program.add_resource(QUEUE, "net-outsider")
    return program


def list_names(store, stack=APP):
    return " ".join(address.split("::")[1] for address in list(store.read_resources(stack))[2:])


@pytest.mark.parametrize(
    ("moves", "expected_names"),
    [
        ([RENAME_COMPONENT], "main main main-private main-private-routes main-gateway"),
        (
            [RENAME_COMPONENT, create_move(f"{VPC}::net", "main")],
            "main main main-private main-private-routes main-gateway",
        ),
        (
            [create_move(f"{VPC}::net", "main"), RENAME_COMPONENT],
            "main main main-private main-private-routes main-gateway",
        ),
        ([RENAME_COMPONENT, create_move("net-private", "a")], "main main a a-routes main-gateway"),
        ([create_move("net-private", "a"), RENAME_COMPONENT], "main main a a-routes main-gateway"),
        (
            [RENAME_COMPONENT, create_move("net-gateway", toParent="main-private")],
            "main main main-private main-private-routes net-gateway",
        ),
    ],
)
def test_rename_changes_derived_names_when_no_move_selects_them(moves, expected_names):
    store = InMemoryStore(create_program())
    initial_contents = store.read_contents()
    (warning,) = store.apply(create_refactor(stack=APP, moves=moves)).warnings
    assert list_names(store) == f"{expected_names} network net-outsider"
    assert "network." in warning
    store.undo()
    assert store.read_contents() == initial_contents


def test_rename_changes_derived_names_when_component_changes_stack():
    store = InMemoryStore(create_program(), Program(DATA))
    store.apply(create_refactor(stack=APP, moves=[RENAME_COMPONENT | {"toStack": DATA}]))
    assert list_names(store, DATA) == "main main main-private main-private-routes main-gateway network"


def test_restructure_changes_derived_names_when_it_renames_component():
    store, component = InMemoryStore(create_program()), {"type": NETWORK, "name": "net"}
    unchanged_entry = {"key": "gateway", "from": {"type": QUEUE, "name": "net-gateway"}}
    step = {"root": component, "resources": [{"key": "net", "from": component, "name": "main"}, unchanged_entry]}
    store.apply(create_refactor(stack=APP, restructure=[step]))
    assert list_names(store) == "main main main-private main-private-routes net-gateway network net-outsider"


def test_rename_only_warns_when_parent_is_custom_resource_outside_renamed_component():
    store = InMemoryStore(create_program())
    (warning,) = store.apply(create_refactor(stack=APP, moves=[create_move("net-private", "a")])).warnings
    assert list_names(store) == "net net a net-private-routes net-gateway network net-outsider"
    assert "net-private-routes." in warning


def test_rename_is_refused_when_derived_name_is_occupied():
    program = create_program()
    program.add_resource(QUEUE, "main-gateway", program.resources[4])
    with pytest.raises(TerminalError, match="main-gateway"):
        InMemoryStore(program).apply(create_refactor(stack=APP, moves=[RENAME_COMPONENT]))


def test_undo_renames_derived_child_when_deploy_added_it_since(minio):
    store = PulumiStore(minio, create_program())
    store.assert_applied(create_refactor(stack=APP, moves=[RENAME_COMPONENT]))
    store.deploy_resource(APP, "main-later", parent=store.find_resource(APP, "main-private"))
    store.assert_applied(create_undo())
    assert store.find_resource(APP, "net-later")["protect"] is True


@pytest.mark.parametrize("source", ["log", "lgos", "Logs"])
def test_move_is_refused_when_from_is_misspelled_and_to_names_another_type(source):
    program = Program()
    program.add_resource(BUCKET, "logs")
    program.add_resource(QUEUE, "jobs")
    with pytest.raises(TerminalError, match=f"nearest: {BUCKET}::logs.*`from: {QUEUE}::{source}`") as error:
        InMemoryStore(program).apply(create_refactor(stack=APP, moves=[create_move(source, "jobs")]))
    assert error.value.reason is Reason.ADDRESS_NOT_FOUND
    for skipped_source in (f"{QUEUE}::{source}", "queue"):
        assert (
            len(
                InMemoryStore(program)
                .apply(create_refactor(stack=APP, moves=[create_move(skipped_source, "jobs")]))
                .skipped
            )
            == 1
        )
