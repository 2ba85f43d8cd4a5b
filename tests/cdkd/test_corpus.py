"""States that the real cdkd wrote, refactored with their expected moves."""

import json

import pytest

from tests.helpers import corpus
from tests.helpers.cdkd import CdkdStore
from tests.helpers.store import create_move, create_refactor, create_undo


@pytest.mark.parametrize("case", corpus.list_cases("cdkd", "refactor-*"), ids=lambda case: case.name)
def test_refactor_keeps_physical_ids_and_dependencies_when_cdkd_wrote_the_state(minio, case):
    store = CdkdStore(minio)
    for path in case.glob("state/cdkd/*/*/state.json"):
        store.save(path.parts[-3], path.read_bytes())
    expected = json.loads((case / "expected.json").read_text())
    pairs = {tuple(pair["from"].split(".")): tuple(pair["to"].split(".")) for pair in expected["pairs"]}
    initial_ids, initial_contents = store.list_tracked_ids(), store.read_contents()

    moves = [create_move(old[1], new[1], fromStack=old[0], toStack=new[0]) for old, new in pairs.items()]
    store.assert_applied(create_refactor(stack=store.stacks[0], moves=moves))

    assert store.list_tracked_ids() == {
        pairs.get(address, address): physical_id for address, physical_id in initial_ids.items()
    }
    for stack, document in initial_contents.items():
        for logical_id, record in document["resources"].items():
            new_stack, name = pairs.get((stack, logical_id), (stack, logical_id))
            targets = [pairs.get((stack, target), (stack, target)) for target in record.get("dependencies", ())]
            dependencies = [target for target_stack, target in targets if target_stack == new_stack]
            guard = {"deletionPolicy": "Retain"} if (stack, logical_id) in pairs else {}
            assert store.load(new_stack)["resources"][name] == record | guard | (
                {"dependencies": dependencies} if targets else {}
            )

    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents
