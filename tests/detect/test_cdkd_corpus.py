"""Assemblies and states that the real CDK and cdkd wrote."""

import json

import pytest
import yaml

from tests.helpers.cdkd import CdkdStore
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.corpus import list_cases

pytestmark = pytest.mark.parametrize("case", list_cases("cdkd", "refactor-*"), ids=lambda case: case.name)


@pytest.fixture
def store(server, case):
    store = CdkdStore(server)
    for file in case.glob("state/cdkd/*/*/state.json"):
        store.save(file.parent.parent.name, file.read_bytes())
    return store


@pytest.fixture
def run_command(store, case, tmp_path):
    store_file = save_manifests(tmp_path / "store.yaml", store.get_store("prod"))
    account = json.loads((case / "expected.json").read_text())["account"]
    return lambda command, code, *arguments: run_cli(
        command, "--cdk-out", case / code, "-f", store_file, "--account", account, *arguments
    )


def parse_moves(result):
    specs = [manifest["spec"] for manifest in yaml.safe_load_all(result.out)]
    return {
        f"{move.get('fromStack', spec['stack'])}.{move['from']}": f"{move.get('toStack', spec['stack'])}.{move['to']}"
        for spec in specs
        for move in spec["moves"]
    }


def test_detect_reports_exactly_the_expected_moves_when_code_is_refactored(run_command, case):
    expected = json.loads((case / "expected.json").read_text())
    ambiguous_ids = {old for group in expected["ambiguous"] for old in group["from"]}
    result = run_command("detect", "after")
    assert parse_moves(result) == {
        pair["from"]: pair["to"] for pair in expected["pairs"] if pair["from"] not in ambiguous_ids
    }
    assert result.code == bool(ambiguous_ids or expected["changed"])
    for changed in expected["changed"]:
        old, new = (changed[end].partition(".")[2] for end in ("from", "to"))
        (line,) = [line for line in result.err.splitlines() if line.startswith(f"WouldDelete: {old} ")]
        assert all(text in line for text in (new, *changed["differs"]))


def test_detect_and_check_pass_when_code_is_deployed(run_command):
    result = run_command("detect", "before")
    assert (result.code, result.out) == (0, "")
    assert run_command("check", "before").code == 0


def test_check_fails_when_printed_manifest_is_not_yet_applied(run_command, case, tmp_path):
    expected = json.loads((case / "expected.json").read_text())
    refused = {change["address"] for change in run_command("check", "after", "-o", "json").json["refused"]}
    assert refused >= {pair["from"].partition(".")[2] for pair in expected["pairs"] + expected["changed"]}
    mapping = ["--mapping", case / "override.json"] if expected["ambiguous"] else []
    allowed = [text for pair in expected["changed"] for text in ("--allow-delete", pair["from"])]
    result = run_command("detect", "after", *mapping, *allowed)
    assert result.code == 0
    assert parse_moves(result) == {pair["from"]: pair["to"] for pair in expected["pairs"]}
    (tmp_path / "refactor.yaml").write_text(result.out)
    assert run_cli("apply", "-f", tmp_path).code == 0
    assert run_command("check", "after", *allowed).code == 0
    repeated = run_command("detect", "after", *mapping, *allowed)
    assert (repeated.code, repeated.out) == (0, "")
