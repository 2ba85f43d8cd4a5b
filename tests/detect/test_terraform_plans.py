"""Property test: a real plan with arbitrary values substituted gives a result or a `TerminalError`."""

import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.core.changes import Stack
from stateshift.core.errors import TerminalError
from stateshift.detect.compare import get_at_path, iter_leaves
from stateshift.tools.terraform.detect import plans, renames
from tests.helpers.corpus import DATA_DIRECTORY

FULL_PLAN = json.loads((DATA_DIRECTORY / "terraform/detect-aws-into-module/plan.json").read_text())
PLAN = {name: FULL_PLAN[name] for name in ("format_version", "resource_changes", "configuration")}
PATHS = sorted({path[:end] for path, _ in iter_leaves(PLAN) for end in range(2, len(path) + 1)}, key=str)
STRUCTURAL_PATHS = [path for path in PATHS if "configuration" in path or "after_unknown" in path or len(path) < 5]
REFERENCES = [
    "var.x",
    "each.value",
    "count.index",
    "module.network",
    'module.network["a"].x',
    "data.a",
    "aws_vpc.this",
    "[",
]
UNEXPECTED_VALUES = [
    None,
    True,
    0,
    "",
    "x.y",
    "module.a[",
    [],
    {},
    [True],
    [{}],
    [[{"a": True}]],
    {"a": [True]},
    ["update"],
    ["delete"],
]
VALUES = st.sampled_from([*UNEXPECTED_VALUES, *REFERENCES]) | st.lists(st.sampled_from(REFERENCES), max_size=3)


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(STRUCTURAL_PATHS) | st.sampled_from(PATHS), VALUES), min_size=1, max_size=3))
def test_detect_moves_returns_result_or_terminal_error_when_plan_is_mutated(edits):
    plan = json.loads(json.dumps(PLAN))
    for path, value in edits:
        with suppress(TypeError, IndexError):
            get_at_path(plan, path[:-1])[path[-1]] = json.loads(json.dumps(value))
    with suppress(TerminalError):
        parsed = {Stack("app"): plans.parse_plan(json.dumps(plan).encode(), "plan.json")}
        assert all(move.identity.type for move in renames.detect_moves(parsed).moves)
        assert "not-a-real-secret" not in repr(renames.predict_changes(parsed))
