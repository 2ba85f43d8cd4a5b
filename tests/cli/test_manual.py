import re

from stateshift.api.reasons import Reason
from stateshift.cli.main import cli
from testenv.servers import ROOT

RUNBOOKS = (ROOT / "docs/runbooks.md").read_text()


def test_runbooks_give_meaning_state_and_action_for_every_reason():
    entries = re.findall(r"^#### (\w+)\n\n.+\. State: .+\.\n.+\.$", RUNBOOKS, re.MULTILINE)
    assert sorted(entries) == sorted(Reason)


def test_runbooks_have_heading_for_every_internal_link():
    headings = re.findall(r"^#+ (.+)$", RUNBOOKS, re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    assert len(anchors) == len(headings)
    assert set(re.findall(r"\]\(#(.+?)\)", RUNBOOKS)) <= anchors


def test_cli_manual_lists_every_command():
    manual = (ROOT / "docs/cli.md").read_text()
    assert [name for name in cli.list_commands(None) if not re.search(rf"\| .*`{name}[ `]", manual)] == []
