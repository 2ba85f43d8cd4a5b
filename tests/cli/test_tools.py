"""The commands work with the state of every tool."""

import pytest

from tests.helpers import alchemy, pulumi, terraform
from tests.helpers.command import run_cli, save_manifests


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("tool", [terraform, pulumi, alchemy], ids=lambda tool: tool.__name__.rpartition(".")[2])
def test_cli_applies_lists_and_undoes_move_for_each_tool(tool, minio, tmp_path, monkeypatch):
    monkeypatch.setenv("STATESHIFT_PASSPHRASE", pulumi.PASSPHRASE)
    tool_store = tool.create_sample_store(minio)
    before, manifest_file = (
        tool_store.list_tracked_ids(),
        save_manifests(tmp_path / "move.yaml", tool_store.get_store("prod"), tool.MOVE),
    )
    assert run_cli("apply", "-f", manifest_file).code == 0
    assert tool_store.list_tracked_ids() != before
    history = run_cli("history", tool.APP, "-f", manifest_file, "-o", "json").json
    assert [run["reason"] for run in history["runs"]] == ["Applied"]
    assert {version["unreadable"] for version in history["versions"]} == {None}
    assert run_cli("undo", "split", "-f", manifest_file, "--yes").code == 0
    assert before.items() <= tool_store.list_tracked_ids().items()


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize("passphrase", ["", "wrong"])
def test_plan_fails_when_passphrase_variable_is_empty_or_wrong(minio, tmp_path, monkeypatch, passphrase):
    monkeypatch.setenv("STATESHIFT_PASSPHRASE", passphrase)
    manifest_file = save_manifests(
        tmp_path / "move.yaml", pulumi.create_sample_store(minio).get_store("prod"), pulumi.MOVE
    )
    result = run_cli("plan", "-f", manifest_file)
    assert (result.code, result.err.partition(":")[0]) == (1, "CannotDecrypt")
