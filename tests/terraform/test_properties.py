"""Seeded random states and moves, compared with the real binaries."""

import json
import os
import random
import re
from collections import defaultdict

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import BINARIES, TerraformProject
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.store import SECRET, create_move, create_refactor
from tests.helpers.terraform import APP, DATA, TerraformStore, create_instance, create_resource, create_state, index_ids

SCALE = int(os.environ.get("TEST_SCALE", "1"))
KEYS = ([None], [None], [0, 1], ["", "a.b"], ['q"]', "0"])


def format_key(key):
    return "" if key is None else f"[{json.dumps(key)}]"


class RandomModule:
    """A random module: resources that depend on earlier ones, and calls of further modules."""

    def __init__(self, rng, depth=0):
        names = rng.sample("abcd", rng.randint(1, 3))
        self.resources = {
            name: (rng.choice(KEYS), rng.sample(names[:index], rng.randint(0, index)))
            for index, name in enumerate(names)
        }
        calls = rng.sample("mn", rng.randint(0, 2 - depth))
        self.calls = {name: (rng.choice(KEYS), RandomModule(rng, depth + 1)) for name in calls}

    def list_entries(self, path="", config=""):
        for name, (keys, dependencies) in self.resources.items():
            dependency_names = [f"{config}terraform_data.{dependency}" for dependency in dependencies]
            ordered = sorted(keys, key=str)
            objects = [create_instance(f"{path}{name}{format_key(key)}", *dependency_names, key=key) for key in ordered]
            yield create_resource(name, *objects, module=path.removesuffix("."))
        for name, (keys, child) in self.calls.items():
            for key in keys:
                yield from child.list_entries(f"{path}module.{name}{format_key(key)}.", f"{config}module.{name}.")

    def write(self, project, directory="", extra_code=""):
        blocks = [extra_code]
        for name, (keys, dependencies) in self.resources.items():
            dependency_names = ", ".join(f"terraform_data.{dependency}" for dependency in dependencies)
            lines = f'input = "{SECRET}"\ndepends_on = [{dependency_names}]\n{render_repetition(keys)}'
            blocks.append(f'resource "terraform_data" "{name}" {{\n{lines}\n}}')
        for name, (keys, child) in self.calls.items():
            blocks.append(f'module "{name}" {{\nsource = "./{name}"\n{render_repetition(keys)}\n}}')
            child.write(project, f"{directory}{name}/")
        return project.write("\n".join(blocks), f"{directory}main.tf")


def render_repetition(keys):
    if keys == [None]:
        return ""
    return f"count = {len(keys)}" if keys[0] == 0 else f"for_each = toset({json.dumps(keys)})"


STEP = re.compile(r'(?:module|terraform_data)\.\w+(?:\[(?:\d+|"(?:[^"\\]|\\.)*")\])?')


def create_random_move(rng, labels):
    """Return a random prefix of one of `labels`, with or without its key, and a destination of the same kind."""
    steps = STEP.findall(rng.choice(sorted(labels)))
    *path, last = steps[: rng.randint(1, len(steps))]
    omits_key = rng.random() < 0.5
    source = ".".join([*path, last.partition("[")[0] if omits_key else last])
    module_path = rng.choice([path, path, [], [f"module.{rng.choice('mz')}{format_key(rng.choice([None, 0]))}"]])
    key = None if omits_key else rng.choice([None, 0, 2, "k"])
    return source, ".".join([*module_path, f"{last.partition('.')[0]}.{rng.choice('amwxyz')}{format_key(key)}"])


def has_mixed_key_types(labels):
    kinds = defaultdict(set)
    for steps in map(STEP.findall, labels):
        for depth, step in enumerate(steps):
            name, _, key = step.partition("[")
            kinds[(*steps[:depth], name)].add(key[:1] and key[0].isdigit())
    return any(len(key_types) > 1 for key_types in kinds.values())


@pytest.mark.parametrize("seed", range(20 * SCALE))
def test_moves_match_state_mv_when_state_and_moves_are_random(minio, tmp_path, seed):
    rng, state_path = random.Random(seed), tmp_path / "terraform.tfstate"
    entries = list(RandomModule(rng).list_entries())
    store, project = TerraformStore(minio, {APP: entries}), TerraformProject(tmp_path, BINARIES[seed % 2])
    state_path.write_text(json.dumps(create_state(APP, entries)))
    moves, failed = [], False
    while len(moves) < 1 + seed % 4 and not failed:
        labels = index_ids(json.loads(state_path.read_text()))
        source, target = create_random_move(rng, labels)
        if not (
            source.rpartition(".")[0].endswith("module") and any(label.startswith(f"{source}[") for label in labels)
        ):
            moves.append(create_move(source, target))  # `state mv` cannot rename a call that has keys, and we can.
            failed = project.run("state", "mv", source, target, check=False).returncode != 0
    expected_ids, before = index_ids(json.loads(state_path.read_text())), store.list_etags()

    result = store.apply(create_refactor(stack=APP, moves=moves), approve=True)

    if failed or has_mixed_key_types(expected_ids) or "dependency cycle" in result.message:
        assert result.reason is not Reason.APPLIED, moves
        assert store.list_etags() == before
    else:
        assert result.reason is Reason.APPLIED, (moves, result.message)
        assert store.read_ids(APP) == expected_ids, moves


def create_random_refactor(rng, store):
    """Return a refactor that plans successfully. A random move is kept only if the plan still succeeds."""
    labels, moves = store.read_ids(APP), []
    forget = [create_random_move(rng, labels)[0] for _ in range(rng.randint(0, 1))]
    interlock = rng.random() < 0.5

    def build_refactor(moves):
        return create_refactor(stack=APP, forget=forget, moves=moves, interlock=interlock)

    for _ in range(8):
        candidate = create_move(*create_random_move(rng, labels), toStack=rng.choice([APP, APP, DATA]))
        if store.create_runner().plan(build_refactor([*moves, candidate])).reason is Reason.NOT_APPLIED:
            moves.append(candidate)
    return build_refactor(moves)


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_undo_keeps_later_deploys_when_refactor_is_random(minio, tmp_path, seed):
    rng = random.Random(seed)
    old_code = RandomModule(rng)

    def create_store():
        return TerraformStore(
            minio, {APP: list(old_code.list_entries()), DATA: [create_resource("logs", create_instance("logs-1"))]}
        )

    request = create_random_refactor(rng, create_store())
    store = assert_undo_keeps_later_deploys(create_store, request, [(APP, "later"), (DATA, "later")])

    later = f'resource "terraform_data" "later" {{ input = "{SECRET}" }}'
    project = old_code.write(
        TerraformProject(tmp_path, BINARIES[seed % 2], store.render_backend(APP)), extra_code=later
    )
    assert "No changes" in project.init().require_clean_plan()
