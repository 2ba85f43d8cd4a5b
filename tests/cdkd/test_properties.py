"""Property tests of random stacks and moves, against a model that applies each move to plain dictionaries."""

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from tests.helpers.cdkd import CdkdStore, create_record
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.store import create_move, create_refactor

NAMES = list("ABCDEFGH")


@st.composite
def generate_cases(draw):
    """Return two stacks, a valid refactor that moves only from App to Data, and the expected id at each address."""
    stacks = {}
    for stack in ("App", "Data"):
        names = draw(st.lists(st.sampled_from(NAMES), min_size=2, max_size=5, unique=True))
        stacks[stack] = {
            name: create_record(f"{stack}-{name}", *(earlier for earlier in names[:index] if draw(st.booleans())))
            for index, name in enumerate(names)
        }
    expected_ids = {(stack, name): f"{stack}-{name}" for stack in stacks for name in stacks[stack]}
    forget = draw(st.lists(st.sampled_from(sorted(stacks["App"])), max_size=1))
    for name in forget:
        del expected_ids["App", name]
    moves = []
    for _ in range(draw(st.integers(1, 6))):
        source = draw(st.sampled_from(sorted(expected_ids)))
        candidates = [(stack, name) for stack in sorted({source[0], "Data"}) for name in [*NAMES, "X", "Y", "Z"]]
        target = draw(st.sampled_from([address for address in candidates if address not in expected_ids]))
        expected_ids[target] = expected_ids.pop(source)
        moves.append(create_move(source[1], target[1], fromStack=source[0], toStack=target[0]))
    assume(any(physical_id != f"{stack}-{name}" for (stack, name), physical_id in expected_ids.items()))
    return stacks, create_refactor(stack="App", forget=forget, moves=moves), expected_ids


def list_dependencies(store):
    """Return each dependency as a pair of physical ids. Raise KeyError for a dangling dependency."""
    return {
        (record["physicalId"], resources[target]["physicalId"])
        for resources in (store.load(stack)["resources"] for stack in store.stacks)
        for record in resources.values()
        for target in record.get("dependencies", ())
    }


@settings(max_examples=40)
@given(case=generate_cases())
def test_refactor_matches_model_addresses_and_dependencies_when_moves_are_random(minio, case):
    stacks, request, expected_ids = case
    store = CdkdStore(minio, stacks)
    initial_dependencies = list_dependencies(store)
    store.assert_applied(request)
    assert store.list_tracked_ids() == expected_ids
    stack_by_id = {physical_id: stack for (stack, _), physical_id in expected_ids.items()}
    assert list_dependencies(store) == {
        (dependent, dependency)
        for dependent, dependency in initial_dependencies
        if dependent in stack_by_id and stack_by_id[dependent] == stack_by_id.get(dependency)
    }


@settings(max_examples=30)
@given(
    case=generate_cases(),
    deploys=st.dictionaries(st.sampled_from(["Later", "Latest"]), st.sampled_from(["App", "Data"])),
)
def test_undo_keeps_later_deploys_when_moves_are_random(minio, case, deploys):
    stacks, request, _ = case
    store = assert_undo_keeps_later_deploys(
        lambda: CdkdStore(minio, stacks), request, [(stack, name) for name, stack in deploys.items()]
    )
    assert store.apply(request).reason is Reason.UNDONE
