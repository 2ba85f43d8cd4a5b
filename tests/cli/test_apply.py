import pytest

from tests.helpers.cdkd import MOVE, RENAME, SPLIT
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows, to_document
from tests.helpers.fault_injection import match_request, pause_worker, record_requests
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

MANUAL_RENAME = create_refactor(stack="App", approval="Manual", moves=[create_move("Queue", "WorkQueue")])


def test_plan_lists_changes_and_writes_nothing(store, write_manifests):
    manifest_file = write_manifests(SPLIT)
    with record_requests() as requests:
        result = run_cli("plan", "-f", manifest_file)
    assert result.code == 0
    assert ["Move", "Db", "Store", "AWS::DynamoDB::Table", "db-1", "Retain"] in split_rows(result.out)
    assert ["Rename", "Queue", "Db", "AWS::SQS::Queue", "queue-1", "Retain"] in split_rows(result.out)
    assert ["Forget", "Legacy", "-", "AWS::S3::Bucket", "legacy-1", "-"] in split_rows(result.out)
    assert "From App/us-east-1 to Data/us-east-1:" in result.out
    assert {request.method for request in requests} == {"GET"}


def test_apply_moves_resources_and_prints_each_step(store, write_manifests):
    result = run_cli("apply", "-f", write_manifests(SPLIT))
    assert result.code == 0
    assert store.read_ids("Data")["Store"] == "db-1"
    assert [line.split()[1] for line in result.err.splitlines()] == list(store.read_records()[0].commit.plan.steps)
    assert result.out.endswith("Applied: StateRefactor default/split: 1 rename, 1 move, 1 removal.\n")


def test_apply_prints_planned_plan_when_output_is_json(store, write_manifests):
    (planned,) = run_cli("plan", "-f", write_manifests(RENAME), "-o", "json").json["runs"]
    (applied,) = run_cli("apply", "-f", write_manifests(RENAME), "-o", "json").json["runs"]
    assert (planned["ready"], planned["reason"]) == (False, "NotApplied")
    assert (applied["ready"], applied["steps"]) == (True, ["Planned", "Renamed"])
    assert applied["plan"] == planned["plan"]
    assert applied["plan"]["changes"][0]["to"] == "WorkQueue"


def test_cli_prints_json_error_when_command_fails_before_any_run(store_file, tmp_path):
    for arguments, reason in (
        (("apply", "-f", tmp_path / "missing.yaml"), "InvalidInput"),
        (("resume", "nothing", "-f", store_file), "RunNotFound"),
    ):
        result = run_cli(*arguments, "-o", "json")
        assert (result.code, list(result.json), result.json["error"]["reason"]) == (1, ["error"], reason)
        assert result.json["error"]["message"] in result.err


def test_apply_writes_nothing_when_manifest_is_already_applied(store, write_manifests):
    run_cli("apply", "-f", write_manifests(RENAME))
    before = store.list_etags()
    assert run_cli("apply", "-f", write_manifests(RENAME)) == (
        0,
        "Applied: StateRefactor default/split: 1 rename.\n",
        "",
    )
    assert store.list_etags() == before


def test_status_reports_each_stage_of_run_from_record(store, write_manifests):
    def get_status(request):
        result = run_cli("status", "-f", write_manifests(request), "-o", "json")
        return result.code, result.json["runs"][0]["reason"]

    assert get_status(MOVE) == (1, "NotApplied")
    crash_during_move(store)
    assert get_status(MOVE) == (2, "Running")
    assert "run `stateshift resume default/split`" in run_cli("status", "-f", write_manifests(MOVE)).err
    store.assert_applied(MOVE)
    assert get_status(MOVE) == (0, "Applied")
    assert get_status(RENAME) == (1, "NameSpent")
    store.assert_applied(create_undo())
    assert get_status(MOVE) == (1, "Undone")


def test_status_finds_run_by_name_when_files_contain_only_store(store, store_file):
    assert "RunNotFound" in run_cli("status", "split", "-f", store_file).err
    store.assert_applied(RENAME)
    result = run_cli("status", "-f", store_file, "split")
    assert result.code == 0
    assert ["Rename", "Queue", "WorkQueue", "AWS::SQS::Queue", "queue-1", "Retain"] in split_rows(result.out)


def test_apply_skips_later_manifests_when_one_is_rejected(store, write_manifests):
    before = store.list_etags()
    result = run_cli(
        "apply",
        "-f",
        write_manifests(create_refactor("typo", stack="App", moves=[create_move("Qeue", "Jobs")]), RENAME),
    )
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("AddressNotFound: StateRefactor default/typo: Qeue")
    assert result.err.endswith("Not tried: StateRefactor default/split.\n")
    assert store.list_etags() == before


def test_plan_prints_note_when_rejection_may_depend_on_earlier_manifest(write_manifests):
    result = run_cli(
        "plan",
        "-f",
        write_manifests(RENAME, create_refactor("next", stack="App", moves=[create_move("WorkQueue", "Jobs")])),
    )
    assert result.code == 1
    assert "without the manifests before it" in result.err


@pytest.mark.parametrize("order", [(MOVE, create_undo()), (create_undo(), MOVE)], ids=["refactor first", "undo first"])
def test_apply_reverts_state_and_exits_1_when_files_contain_refactor_and_its_undo(store, write_manifests, order):
    before = store.list_tracked_ids()
    result = run_cli("apply", "-f", write_manifests(*order), "-o", "json")
    assert result.code == 1
    assert [(run["name"], run["reason"]) for run in result.json["runs"]] == [
        ("split", "Undone"),
        ("undo-split", "Applied"),
    ]
    assert store.list_tracked_ids() == before
    etags = store.list_etags()
    second_result = run_cli("apply", "-f", write_manifests(*order))
    assert (second_result.code, store.list_etags()) == (1, etags)
    assert "Remove this manifest" in second_result.err


def test_apply_runs_undo_directly_after_target_when_undo_is_listed_first(store, write_manifests):
    redo = create_refactor("again", stack="App", moves=[create_move("Queue", "Jobs")])
    result = run_cli(
        "apply", "-f", write_manifests(create_rollback("split", undo={"name": "split"}), RENAME, redo), "-o", "json"
    )
    assert [run["reason"] for run in result.json["runs"]] == ["Undone", "Applied", "Applied"]
    assert store.read_ids("App")["Jobs"] == "queue-1"


@pytest.mark.parametrize(
    ("options", "answer", "should_run"),
    [((), None, False), ((), "n", False), ((), "y", True), (("--yes",), None, True)],
)
def test_apply_runs_manual_plan_only_when_approved(store, write_manifests, options, answer, should_run):
    result = run_cli("apply", "-f", write_manifests(MANUAL_RENAME), *options, answer=answer)
    assert (result.code, "WorkQueue" in store.read_ids("App"), bool(store.read_records())) == (
        0 if should_run else 1,
        should_run,
        should_run,
    )
    assert result.text.count("WorkQueue") == 1


def test_apply_prints_plan_to_stderr_when_prompting_with_json_output(write_manifests):
    result = run_cli("apply", "-f", write_manifests(MANUAL_RENAME), "-o", "json", answer="n")
    assert "WorkQueue" in result.err
    assert result.json["runs"][0]["reason"] == "AwaitingApproval"


def test_apply_rejects_approval_when_state_changes_during_prompt(store, write_manifests):
    def replace_queue_and_approve():
        store.update("App", lambda state: state["resources"]["Queue"].update(physicalId="queue-2"))
        return "y"

    result = run_cli("apply", "-f", write_manifests(MANUAL_RENAME), answer=replace_queue_and_approve)
    assert result.code == 1
    assert "The state changed after plan" in result.err
    assert "Queue" in store.read_ids("App")


def test_apply_ignores_yes_when_approved_plan_differs(store, write_manifests):
    stale = create_refactor(stack="App", approvedPlan="p0", moves=[create_move("Queue", "WorkQueue")])
    result = run_cli("apply", "-f", write_manifests(stale), "--yes")
    assert result.code == 1
    assert "`approvedPlan` is p0" in result.err
    assert "Queue" in store.read_ids("App")


def test_apply_retries_when_lock_is_held(store, write_manifests):
    store.lock("App")
    manifest_file = write_manifests(RENAME)
    with pause_worker(match_request("GET", "split.record", 1), store.force_unlock):
        result = run_cli("apply", "-f", manifest_file)
    assert result.code == 0
    assert "LockHeld" in result.err
    assert "ana@build-7:4242" in result.err


def test_apply_stops_retrying_when_timeout_expires(store, write_manifests):
    store.lock("App")
    result = run_cli("apply", "-f", write_manifests(RENAME), "--timeout", "0")
    assert result.code == 1
    assert "Stopped waiting after 0 s (--timeout)." in result.err
    assert store.list_locks_and_markers() == [store.get_state_key("App", "lock.json")]


def test_apply_uses_namespace_option_when_manifest_has_no_namespace(store, write_manifests):
    assert run_cli("apply", "-f", write_manifests(RENAME), "-n", "shop").code == 0
    assert store.read_records()[0].run.namespace == "shop"
    assert run_cli("status", "-f", write_manifests(RENAME)).code == 1


def test_apply_fails_when_store_is_in_another_namespace(write_manifests):
    other_namespace_manifest = to_document(RENAME) | {"metadata": {"name": "split", "namespace": "shop"}}
    result = run_cli("apply", "-f", write_manifests(other_namespace_manifest))
    assert result.code == 1
    assert "no StateStore shop/prod. It is in default" in result.err


def test_apply_runs_manifest_when_kind_comes_from_merge_key(store, store_file, tmp_path):
    (tmp_path / "list.yaml").write_text("""
        apiVersion: v1
        kind: List
        items:
          - &first
            apiVersion: stateshift.dev/v1alpha1
            kind: StateRefactor
            metadata: {name: first}
            spec: {storeRef: {name: prod}, stack: App, moves: [{from: Queue, to: Jobs}]}
          - <<: *first
            metadata: {name: second}
            spec: {storeRef: {name: prod}, stack: App, moves: [{from: Db, to: Store}]}
    """)
    assert run_cli("apply", "-f", store_file, tmp_path / "list.yaml").code == 0
    assert {"Jobs", "Store"} <= store.read_ids("App").keys()


def test_apply_ignores_cluster_when_files_lack_store_and_context_is_unset(tmp_path):
    result = run_cli("apply", "-f", save_manifests(tmp_path / "rename.yaml", RENAME))
    assert result.code == 1
    assert "Add its file to -f, or name the cluster that has it with --context." in result.err


def test_plan_gives_same_output_when_input_is_glob_directory_or_stdin(store_file, tmp_path):
    manifest = save_manifests(tmp_path / "rename.yml", RENAME)
    expected = run_cli("plan", "-f", store_file, "-f", manifest)
    assert expected.code == 0
    assert run_cli("plan", "-f", store_file, manifest) == expected
    assert run_cli("plan", "-f", tmp_path) == expected
    assert run_cli("plan", "-f", "-", manifest, stdin=store_file.read_bytes()) == expected
