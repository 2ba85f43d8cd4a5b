"""A batch's requests are concurrent, so a crash can leave any subset of them. The crash tests cover only some."""

import json
from itertools import combinations

import pytest

from stateshift.tools.alchemy.stage_writer import plan_batches
from tests.helpers.alchemy import create_row, derive_instance_id, get_file_name


def create_stage_files(**origins):
    """Return files in which row FQN holds the resource first created at its origin. A moved row is retained."""
    moved = {fqn: {"removalPolicy": "retain"} if fqn != origin else {} for fqn, origin in origins.items()}
    rows = (create_row(fqn, instanceId=derive_instance_id(origin), **moved[fqn]) for fqn, origin in origins.items())
    return {get_file_name(row["fqn"]): json.dumps(row).encode() for row in rows}


def apply_changes(files, changes):
    return {file: body for file, body in (files | changes).items() if body is not None}


def list_intermediate_states(files, batches):
    for batch in batches:
        for count in range(len(batch)):
            yield from (apply_changes(files, dict(written)) for written in combinations(batch.items(), count))
        files = apply_changes(files, batch)
    yield files


def assert_safe(files, expected_ids):
    rows = [json.loads(body) for body in files.values()]
    instances = [row["instanceId"] for row in rows]
    assert expected_ids <= set(instances)
    assert all(row["removalPolicy"] == "retain" for row in rows if instances.count(row["instanceId"]) > 1)


@pytest.mark.parametrize(
    "origins",
    [{"A": "B", "B": "A", "C": "C"}, {"A": "C", "B": "A", "C": "B"}, {"B": "A", "C": "B", "D": "C"}, {"A": "B"}],
    ids=["swap", "rotation", "shift", "forget and refill"],
)
def test_plan_batches_keeps_every_resource_safe_when_write_and_recovery_both_crash(origins):
    start, end = create_stage_files(A="A", B="B", C="C"), create_stage_files(**origins)
    batches = plan_batches(start, {file: end.get(file) for file in start | end if start.get(file) != end.get(file)}, "")
    logged_changes = {file: body for batch in batches for file, body in batch.items()}
    for crashed in list_intermediate_states(start, batches):
        recovery_states = list(list_intermediate_states(crashed, plan_batches(crashed, logged_changes, "")))
        for files in recovery_states:
            assert_safe(files, set(map(derive_instance_id, origins.values())))
        assert recovery_states[-1] == end
