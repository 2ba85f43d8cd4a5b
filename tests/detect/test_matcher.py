"""Random stacks with many identical resources are renamed, changed and extended. Every match must be true."""

import random
from dataclasses import dataclass, replace

import pytest

from tests.detect import plans, stacks


@dataclass(frozen=True)
class Node:
    kind: int
    setting: int
    parents: tuple[int, ...]
    uses_list: bool


def generate_nodes(seed):
    """Return the nodes before and after a random change, and the name of each node after it."""
    rng = random.Random(seed)
    setting_count = rng.choice([1, 2, 4, 1000])
    before = []
    for index in range(rng.randint(2, 25)):
        parents = tuple(rng.sample(range(index), min(index, rng.choice([0, 0, 1, 1, 2]))))
        before.append(Node(rng.randrange(2), rng.randint(1, setting_count), parents, rng.random() < 0.3))
    # A changed or added resource differs from every removed one, or it would be indistinguishable from a rename.
    change_probability, rename_probability = rng.choice([0, 0.2]), rng.choice([0.3, 0.7, 1])
    after = [
        replace(node, setting=-1 - number) if rng.random() < change_probability else node
        for number, node in enumerate(before)
    ]
    after += [replace(rng.choice(before), setting=-100) for _ in range(rng.randrange(3))]
    labels = rng.sample(range(100), len(after))
    names = [
        f"N{label}" if number >= len(before) or rng.random() < rename_probability else f"O{number}"
        for number, label in enumerate(labels)
    ]
    return before, after, names


def detect_with_cdkd(before, after, names):
    def render_resources(nodes, names):
        def render_resource(node):
            parents = [names[parent] for parent in node.parents]
            properties = {
                f"P{number}": stacks.join("x/", stacks.arn(name)) if number else stacks.ref(name)
                for number, name in enumerate(parents)
            }
            properties = (
                {"List": list(map(stacks.arn, sorted(parents)))} if node.uses_list else properties
            )  # Sorted, as by CDK.
            return stacks.create_resource(f"AWS::Kind::K{node.kind}", Setting=node.setting, **properties)

        return {name: render_resource(node) for name, node in zip(names, nodes, strict=False)}

    olds = [f"O{number}" for number in range(len(before))]
    result = stacks.detect_moves(
        stacks.create_deployed_state(render_resources(before, olds)), render_resources(after, names)
    )
    return result, stacks.get_moves(result)


def detect_with_terraform(before, after, names):
    def format_address(number, name):
        return f"aws_k{after[number].kind}.{name}"

    def get_parent_ids(node):
        return {
            f"p{index}": f"id-of-{format_address(number, f'O{number}')}" for index, number in enumerate(node.parents)
        }

    changes = []
    for number, (node, name) in enumerate(zip(after, names, strict=True)):
        refers = {
            f"p{index}": f"{format_address(p, names[p])}.id"
            for index, p in enumerate(node.parents)
            if names[p][0] == "N"
        }
        known = {key: id for key, id in get_parent_ids(node).items() if key not in refers}
        new = plans.create_addition(format_address(number, name), setting=node.setting, references=refers, **known)
        old = (
            plans.create_deletion(
                format_address(number, f"O{number}"), setting=before[number].setting, **get_parent_ids(node)
            )
            if number < len(before)
            else None
        )
        if name[0] == "O":
            new["change"] |= {"actions": ["update"], "before": old["change"]["before"]}
        changes += [new, old] if old and name[0] == "N" else [new]
    result = plans.detect_moves(app=plans.create_plan(*changes))
    return result, {old.partition(".")[2]: new.partition(".")[2] for old, new in plans.get_moves(result).items()}


@pytest.mark.parametrize("detect_moves", [detect_with_cdkd, detect_with_terraform])
def test_match_resources_gives_only_true_matches_and_reports_the_rest_when_stacks_are_random(detect_moves):
    proven_count = 0
    for seed in range(500):
        before, after, names = generate_nodes(seed)
        renamed = {f"O{number}": name for number, name in enumerate(names[: len(before)]) if name[0] == "N"}
        expected = {old: new for old, new in renamed.items() if before[int(old[1:])] == after[int(old[1:])]}
        result, pairs = detect_moves(before, after, names)
        assert pairs.items() <= expected.items(), seed
        assert len(pairs) + len(result.destructive_changes) + sum(
            len(ambiguity.olds) for ambiguity in result.ambiguities
        ) == len(renamed), seed
        if after[: len(before)] == before and len({node.setting for node in before}) == len(before):
            assert (detect_moves is detect_with_cdkd and any(node.uses_list for node in before)) or pairs == expected, (
                seed
            )
        proven_count += len(pairs)
    assert proven_count > 1500
