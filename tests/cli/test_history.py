from tests.helpers import alchemy
from tests.helpers.cdkd import RENAME, create_sample_store
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo


def test_history_lists_runs_newest_first_with_outcomes(store, store_file):
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    store.apply(create_refactor("typo", stack="App", moves=[create_move("Qeue", "Jobs")]))
    result = run_cli("history", "-f", store_file)
    assert result.code == 0
    assert [row[:3] for row in split_rows(result.out)[2:5]] == [
        ["AddressNotFound", "StateRefactor", "default/typo"],
        ["Applied", "StateRollback", "default/undo-split"],
        ["Undone", "StateRefactor", "default/split"],
    ]
    assert "Undone by StateRollback default/undo-split." in result.out


def test_history_lists_open_run_when_it_exceeds_limit(store, store_file):
    crash_during_move(store)
    for name in ("a", "b"):
        store.apply(create_refactor(name, stack="Missing"))
    history = run_cli("history", "-f", store_file, "--limit", "1", "-o", "json").json
    assert [(run["name"], run["open"]) for run in history["runs"]] == [("b", False), ("split", True)]
    assert history["earlierRuns"] == 1
    assert "`stateshift resume default/split`" in run_cli("history", "-f", store_file).out


def test_history_lists_restorable_versions_with_object_counts(store, store_file):
    store.assert_applied(create_refactor("elsewhere", stack="Data", forget=["Logs"]))
    store.assert_applied(create_refactor(stack="App", forget=["Legacy"]))
    store.assert_applied(create_refactor("rename", stack="App", moves=[create_move("Key", "Master")]))
    store.save("App", b"{")
    history = run_cli("history", "App", "-f", store_file, "-o", "json").json
    assert [run["name"] for run in history["runs"]] == ["rename", "split"]
    assert [(version["objects"], version["unreadable"]) for version in history["versions"]] == [
        (None, "DamagedState"),
        (4, None),
        (4, None),
        (5, None),
    ]
    assert [version["before"] for version in history["versions"][2:]] == [
        "StateRefactor default/rename",
        "StateRefactor default/split",
    ]
    oldest_version = history["versions"][-1]
    assert [oldest_version["time"], oldest_version["versionId"], "5"] == split_rows(
        run_cli("history", "App", "-f", store_file).out
    )[-1][:3]
    store.delete(store.get_state_key("App"))
    assert run_cli("history", "App", "-f", store_file, "-o", "json").json["versions"][0]["deleted"]
    store.assert_applied(create_rollback(restore={"stack": "App", "versionId": oldest_version["versionId"]}))
    assert "Legacy" in store.read_ids("App")


def test_history_lists_runs_when_bucket_is_unversioned(minio, store, tmp_path):
    unversioned_store = create_sample_store(minio, versioned=False)
    unversioned_store.assert_applied(RENAME)
    result = run_cli(
        "history", "App", "-f", save_manifests(tmp_path / "store.yaml", unversioned_store.get_store("prod"))
    )
    assert result.code == 0
    assert "default/split" in result.out
    assert "Enable versioning" in result.err


def test_history_lists_other_runs_when_one_record_is_corrupt(store, store_file):
    store.assert_applied(RENAME)
    store.put("_stateshift/runs/StateRefactor/default/broken.record", b"{")
    result = run_cli("history", "-f", store_file)
    assert result.code == 1
    assert "default/split" in result.out
    assert "broken.record is damaged" in result.err


def test_history_fails_when_stack_never_existed(store_file):
    result = run_cli("history", "Ap", "-f", store_file)
    assert (result.code, result.err.partition(":")[0]) == (1, "StackNotFound")


def test_history_lists_versions_by_file_when_stack_has_one_file_per_row(minio, store, tmp_path):
    alchemy_store = alchemy.create_sample_store(minio)
    alchemy_store.assert_applied(alchemy.RENAME)
    result = run_cli(
        "history", alchemy.APP, "-f", save_manifests(tmp_path / "store.yaml", alchemy_store.get_store("prod"))
    )
    assert result.code == 0
    assert "Queue.json, deleted" in result.out
    assert "DamagedState" not in result.out
