"""Generated trees and moves: both stacks stay valid, no id or secret is lost, and an undo restores the state."""

import re
from collections import Counter

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stateshift.core.errors import TerminalError
from tests.helpers import pulumi_oracle as oracle
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.pulumi import APP, BUCKET, DATA, QUEUE, Program, PulumiStore, create_resource_reference
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import create_move, create_refactor


@st.composite
def draw_program(draw, stack):
    program = Program(stack)
    resources, providers = [], [program.aws]
    for index in range(draw(st.integers(2, 8))):
        name, existing_resources = f"{program.name}{index}", st.sampled_from([program.root, *resources])
        parent, dependencies = (
            draw(existing_resources),
            draw(st.lists(existing_resources, max_size=2, unique_by=lambda resource: resource["urn"])),
        )
        outputs = {
            "hidden": program.create_secret([name, create_resource_reference(draw(existing_resources))]),
            "plain": create_resource_reference(draw(existing_resources)),
        }
        resource_type = draw(st.sampled_from([QUEUE, BUCKET, "x:index:Box", "x:index:Crate", "provider"]))
        if resource_type == "provider":
            edges = {"dependencies": [resource["urn"] for resource in dependencies]} if dependencies else {}
            providers.append(program.add_provider(name, parent, inputs={"token": program.create_secret(name)}, **edges))
        elif resource_type.startswith("x:"):
            resources.append(program.add_component(resource_type, name, parent, outputs=outputs))
        else:
            link = draw(st.sampled_from([{}, {"deletedWith": parent["urn"]}, {"replaceWith": [parent["urn"]]}]))
            provider = draw(st.sampled_from(providers))
            resources.append(
                program.add_resource(
                    resource_type, name, parent, needs=dependencies, provider=provider, outputs=outputs, **link
                )
            )
    return program


def list_names(program):
    return [oracle.split_urn(resource["urn"])[3] for resource in program.resources[2:]]


@st.composite
def draw_scenario(draw):
    app, data = draw(draw_program(APP)), draw(draw_program(DATA))
    moves = []
    for name in draw(st.lists(st.sampled_from(list_names(app)), min_size=1, max_size=3, unique=True)):
        destination = draw(st.sampled_from([app, data]))
        parent = draw(st.sampled_from([None, None, oracle.ROOT, *list_names(destination)]))
        moves.append(
            create_move(name, draw(st.sampled_from([None, f"new-{name}"])), toStack=destination.stack, toParent=parent)
        )
    if draw(st.booleans()):
        moves.append(create_move(draw(st.sampled_from(list_names(data))), "renamed", fromStack=DATA, toStack=DATA))
    return app, data, create_refactor(stack=APP, moves=moves)


def summarize_resources(store):
    """Return each id with its secret, and the URNs of the dangling resource references."""
    resources = [resource for stack in (APP, DATA) for resource in store.read_resources(stack).values()]
    secrets_by_id = Counter(
        (resource.get("id"), resource["outputs"]["hidden"]["secret"][0])
        for resource in resources
        if "outputs" in resource
    )
    return secrets_by_id, set(oracle.list_referenced_urns(resources)) - {resource["urn"] for resource in resources}


def apply_or_discard(app, data, request):
    store = InMemoryStore(app, data)
    try:
        store.apply(request)
    except TerminalError as error:
        expected_refusals = "dependency cycle|own descendant|where it is|is a provider|does not exist|has `deletedWith`"
        assume(not re.search(expected_refusals, error.message))
        assume("filled by a provider copy with the same id" not in error.message)
        raise
    return store


@settings(max_examples=100)
@given(draw_scenario())
def test_refactor_preserves_resources_and_is_undoable_when_moves_are_generated(scenario):
    initial, store = InMemoryStore(*scenario[:2]), apply_or_discard(*scenario)
    assert summarize_resources(store) == summarize_resources(initial)
    store.undo()
    assert store.read_contents() == initial.read_contents()


@settings(max_examples=20)
@given(draw_program(APP), draw_program(DATA))
def test_rename_and_move_preserve_resources_when_tree_is_generated(app, data):
    initial = summarize_resources(InMemoryStore(app, data))
    for name, resource in zip(list_names(app), app.resources[2:], strict=True):
        store = InMemoryStore(app, data)
        store.apply(create_refactor(stack=APP, moves=[create_move(name, "renamed")]))
        is_movable = resource.get("deletedWith") is None
        if is_movable and not resource["type"].startswith("pulumi:providers:"):
            store.apply(create_refactor(stack=APP, moves=[create_move("renamed", toStack=DATA)]))
        assert summarize_resources(store) == initial


@settings(max_examples=6)
@given(draw_scenario(), st.lists(st.sampled_from([APP, DATA]), min_size=1, unique=True))
def test_undo_keeps_later_deploys_when_moves_are_generated(minio, scenario, deployed_stacks):
    apply_or_discard(*scenario)
    app, data, request = scenario
    assert_undo_keeps_later_deploys(
        lambda: PulumiStore(minio, app, data), request, [(stack, "later") for stack in deployed_stacks]
    )
