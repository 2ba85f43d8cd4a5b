import pytest

from tests.helpers.cdkd import MOVE, RENAME, create_record
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows, to_document
from tests.helpers.fault_injection import inject_crash, match_request
from tests.helpers.store import create_manifest, create_move, create_refactor, create_rollback


def test_resume_finishes_run_when_manifest_is_absent(store, store_file):
    crash_during_move(store)
    result = run_cli("resume", "default/split", "-f", store_file)
    assert result.code == 0
    assert ("Db" in store.read_ids("App"), store.read_ids("Data")["Store"], store.list_locks_and_markers()) == (
        False,
        "db-1",
        [],
    )
    assert "done  SourceDropped" in result.err


def test_resume_finds_run_when_store_is_in_another_namespace(store, tmp_path):
    crash_during_move(store)
    other_namespace_store = to_document(store.get_store("prod")) | {"metadata": {"name": "copy", "namespace": "rescue"}}
    assert (
        run_cli("resume", "default/split", "-f", save_manifests(tmp_path / "store.yaml", other_namespace_store)).code
        == 0
    )


def test_resume_aborts_run_when_it_has_not_committed(store, store_file):
    with inject_crash(match_request("PUT", "lock.json"), after=True):
        store.apply(RENAME)
    result = run_cli("resume", "split", "-f", store_file)
    assert (result.code, store.list_locks_and_markers()) == (1, [])
    assert "withdrawn" in result.err


def test_resume_exits_2_and_suggests_abandon_when_run_cannot_finish(store, store_file):
    crash_during_move(store)
    store.update("Data", lambda state: state["resources"].update(Store=create_record("unrelated")))
    result = run_cli("resume", "split", "-f", store_file)
    assert result.code == 2
    assert "stateshift abandon default/split" in result.err


@pytest.mark.parametrize("answer", [None, "n"])
def test_abandon_prints_preview_and_writes_nothing_when_not_confirmed(store, store_file, answer):
    crash_during_move(store)
    before = store.list_etags()
    result = run_cli("abandon", "split", "-f", store_file, answer=answer)
    assert (result.code, store.list_etags()) == (1, before)
    assert "db-1" in result.text.partition("Object locations:")[2]
    assert store.get_state_key("Data", "lock.json") in result.text.partition("Locks to release:")[2]
    assert "Db in App/us-east-1 and Store in Data/us-east-1" in result.text.partition("Tracked twice")[2]


def test_abandon_releases_locks_and_leaves_run_partial(store, store_file, write_manifests):
    crash_during_move(store)
    assert run_cli("abandon", "split", "-f", store_file, answer="y").code == 0
    assert store.list_locks_and_markers() == []
    assert run_cli("status", "-f", write_manifests(MOVE)).code == 2


def test_apply_completes_move_under_new_name_when_run_was_abandoned(store, store_file, write_manifests):
    crash_during_move(store)
    run_cli("abandon", "split", "-f", store_file, "--yes")
    retry = create_refactor("again", stack="App", moves=[create_move("Db", "Store", toStack="Data")])
    assert run_cli("apply", "-f", write_manifests(retry)).code == 0
    assert ("Db" in store.read_ids("App"), store.read_ids("Data")["Store"]) == (False, "db-1")


def test_abandon_fails_when_run_is_closed(store, store_file):
    store.assert_applied(RENAME)
    result = run_cli("abandon", "split", "-f", store_file, "--yes")
    assert result.code == 1
    assert "is not open" in result.err


def test_undo_prints_plan_and_keeps_later_deploys(store, store_file):
    store.assert_applied(MOVE)
    store.deploy_resource("Data", "Later")
    result = run_cli("undo", "split", "-f", store_file, answer="y")
    assert result.code == 0
    assert ["Move", "Store", "Db", "AWS::DynamoDB::Table", "db-1", "Retain"] in split_rows(result.text)
    assert (store.read_ids("App")["Db"], sorted(store.read_ids("Data"))) == ("db-1", ["Later", "Logs"])


@pytest.mark.parametrize("answer", [None, "n"])
def test_undo_writes_nothing_when_not_approved(store, store_file, answer):
    store.assert_applied(MOVE)
    before = store.list_etags(), store.read_records()
    assert run_cli("undo", "split", "-f", store_file, answer=answer).code == 1
    assert (store.list_etags(), store.read_records()) == before


def test_undo_finishes_open_run_only_when_approved(store, store_file):
    objects = store.list_tracked_ids()
    crash_during_move(store)
    before = store.list_etags()
    declined = run_cli("undo", "split", "-f", store_file, answer="n")
    assert (declined.code, store.list_etags()) == (1, before)
    assert "is still open, and will be finished first" in declined.text
    assert run_cli("undo", "split", "-f", store_file, answer="y").code == 0
    assert (store.list_tracked_ids(), store.list_locks_and_markers()) == (objects, [])


def test_status_requires_kind_when_both_kinds_share_name(store, store_file):
    store.assert_applied(RENAME)
    store.assert_applied(create_rollback("split", undo={"name": "split"}))
    assert "Write StateRefactor/default/split or" in run_cli("status", "split", "-f", store_file).err
    assert run_cli("status", "StateRefactor/default/split", "-f", store_file).code == 1
    assert run_cli("status", "staterollback.stateshift.dev/split", "-f", store_file).code == 0


def test_approve_runs_only_named_manifest(store, write_manifests):
    stale = create_refactor(stack="App", approvedPlan="p0", moves=[create_move("Queue", "WorkQueue")])
    manifest_file = write_manifests(create_refactor("other", stack="App", forget=["Legacy"]), stale)
    assert run_cli("approve", "split", "-f", manifest_file).code == 1
    assert run_cli("approve", "split", "-f", manifest_file, answer="y").code == 0
    assert {"WorkQueue", "Legacy"} <= store.read_ids("App").keys()


def test_history_requires_store_option_when_files_contain_two_stores(store, write_manifests):
    manifest_file = write_manifests(create_manifest("StateStore", "test", **store.specs["prod"]))
    assert "Choose with --store" in run_cli("history", "-f", manifest_file).err
    assert run_cli("history", "-f", manifest_file, "--store", "test").code == 0


def test_unguard_removes_guards_and_exits_0_when_run_has_finished(store, store_file):
    store.assert_applied(RENAME)
    results = [run_cli("unguard", "split", "-f", store_file) for _ in range(2)]
    assert [result.code for result in results] == [0, 0]
    assert "now has no destroy guards" in results[0].err
    assert "deletionPolicy" not in store.load("App")["resources"]["WorkQueue"]


def test_status_by_name_exits_1_when_state_has_drifted(store, store_file):
    old_state = store.load("App")
    store.assert_applied(RENAME)
    store.save("App", old_state)
    result = run_cli("status", "split", "-f", store_file)
    assert (result.code, "Drifted" in result.text) == (1, True)
