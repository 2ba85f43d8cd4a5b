import re

import pytest

from stateshift.cli.output.run_printer import format_plan
from stateshift.cli.terminal import Console
from stateshift.core.changes import Change, Operation, Plan, ResourceIdentity, Stack, StackAddress
from stateshift.executor.result import build_plan_status
from stateshift.tools.terraform.interlock import StackSummary, render_blocks
from tests.helpers.cdkd import RENAME
from tests.helpers.command import run_cli, split_rows
from tests.helpers.store import create_move, create_refactor

CONTROL_TEXT = "[bold red]x\x1b]0;title\x07\x1b[2J\x9b2J\r\nApplied: \u202e"
STYLE_ESCAPES = re.compile(r"\x1b\[[0-9;]*m|\r\x1b\[K")


def render_plan(plan, **options):
    return "\n".join(format_plan(Console(), "split", build_plan_status(plan, **options)))


def create_rename(index):
    before, after = (StackAddress(Stack("App"), f"{name}{index}") for name in ("Old", "New"))
    return Change(before, after, ResourceIdentity("Queue", f"queue-{index}"))


def assert_escaped(text):
    lines = STYLE_ESCAPES.sub("", text).split("\n")
    assert all(line.isprintable() and not line.startswith("Applied: \\u202e") for line in lines)
    assert "[bold red]x\\x1b]0;title" in text


def test_cli_escapes_control_characters_when_state_lock_manifest_or_argument_contains_them(store, write_manifests):
    store.update("App", lambda state: state["resources"]["Queue"].update(physicalId=CONTROL_TEXT))
    store.lock("App", owner=CONTROL_TEXT)
    for arguments in (
        ("plan", "-f", write_manifests(RENAME)),
        ("apply", "-f", write_manifests(RENAME), "--timeout", "0"),
        ("plan", "-f", CONTROL_TEXT),
        ("history", "App", CONTROL_TEXT.replace("\n", "")),
    ):
        result = run_cli(*arguments, answer="n")
        assert_escaped(result.out + result.err)
    result = run_cli(
        "plan",
        "-f",
        write_manifests(create_refactor(stack="App", moves=[create_move(CONTROL_TEXT, "Jobs")])),
        answer="n",
    )
    assert_escaped(result.out + result.err)


def test_format_plan_escapes_control_characters_in_every_field():
    address, identity = StackAddress(Stack(CONTROL_TEXT), CONTROL_TEXT), ResourceIdentity(CONTROL_TEXT, CONTROL_TEXT)
    texts = dict.fromkeys(("side_effects", "skipped", "warnings"), (CONTROL_TEXT,))
    operations = (Operation(CONTROL_TEXT, identity, CONTROL_TEXT, CONTROL_TEXT),)
    plan = Plan(
        (Change(address, None, identity),), operations=operations, hints=(CONTROL_TEXT.replace("\n", ""),), **texts
    )
    assert_escaped(render_plan(plan))


@pytest.mark.parametrize(("answer", "no_color", "has_color"), [("n", "", True), ("n", "1", False), (None, "", False)])
def test_plan_uses_color_only_when_terminal_allows_it(write_manifests, monkeypatch, answer, no_color, has_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    assert ("\x1b[" in run_cli("plan", "-f", write_manifests(RENAME), answer=answer).out) is has_color


def test_plan_prints_one_line_per_value_when_terminal_is_narrow(write_manifests, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = split_rows(run_cli("plan", "-f", write_manifests(RENAME), answer="n").text)
    start = rows.index(["Rename", "from", "Queue"])
    assert rows[start + 1 : start + 4] == [["to", "WorkQueue"], ["type", "AWS::SQS::Queue"], ["id", "queue-1"]]


@pytest.mark.parametrize(
    ("destination", "expected_addresses"),
    [
        ("acme:Site$aws:Bucket::files", ["assets", "files"]),
        ("aws:Bucket::assets", ["acme:Site$aws:Bucket::assets", "aws:Bucket::assets"]),
    ],
    ids=["renamed", "reparented"],
)
def test_format_plan_shortens_urn_to_parts_that_table_lacks(destination, expected_addresses):
    before, after = (
        StackAddress(Stack("shop/prod"), f"urn:pulumi:prod::shop::{suffix}")
        for suffix in ("acme:Site$aws:Bucket::assets", destination)
    )
    text = render_plan(Plan((Change(before, after, ResourceIdentity("aws:Bucket", "b-1")),)))
    assert ["Rename", *expected_addresses, "aws:Bucket", "b-1"] in split_rows(text)


def test_format_plan_prints_hints_verbatim():
    (block,) = render_blocks("split", {Stack("app"): StackSummary((), (), (), None, may_be_opentofu=False)})
    assert f"\n{block}" in render_plan(Plan(hints=(block,)))


def test_format_plan_indents_tree_under_its_heading():
    text = render_plan(Plan(side_effects=("Before:", "  box", "  └─ files", "After:", "  files")))
    assert "  - Before:\n      box\n      └─ files\n  - After:\n      files\n" in text


def test_format_plan_prints_omitted_count_when_list_is_truncated():
    text = render_plan(Plan(tuple(map(create_rename, range(1003)))), limit=2)
    assert text.count("Rename ") == 2
    assert "and 1,001 more" in text


def test_format_plan_prints_approval_reason():
    assert "  - It is a swap." in render_plan(Plan((create_rename(1),), approval_reason="It is a swap."))
