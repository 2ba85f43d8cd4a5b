"""The order of several manifests: `dependsOn`, file names and directories."""

import json

import pytest

from tests.helpers.cdkd import MOVE, RENAME
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows
from tests.helpers.fault_injection import record_requests
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo


def create_rename(name, source, destination, *dependencies, **move_fields):
    depends_on = [{"name": dependency} for dependency in dependencies]
    return create_refactor(
        name, stack="App", moves=[create_move(source, destination, **move_fields)], dependsOn=depends_on
    )


def run_command(command, *paths):
    result = run_cli(command, "-f", *paths, "-o", "json")
    return result.code, [(run["name"], run["reason"]) for run in result.json["runs"]]


FORWARD = create_rename("forward", "Queue", "Jobs")
REVERSE = create_rename("reverse", "Jobs", "Queue")
ORDERED_REVERSE = create_rename("reverse", "Jobs", "Queue", "forward")


def test_commands_follow_depends_on_when_dependent_is_listed_first(store, write_manifests):
    path = write_manifests(ORDERED_REVERSE, FORWARD)
    assert run_command("status", path) == (1, [("forward", "NotApplied"), ("reverse", "DependencyNotReady")])
    plan = run_cli("plan", "-f", path)
    assert (plan.code, "without the manifests before it" in plan.err) == (0, True)

    for command in ("apply", "status"):
        assert run_command(command, path) == (0, [("forward", "Applied"), ("reverse", "Applied")])
    assert store.read_ids("App")["Queue"] == "queue-1"


@pytest.mark.parametrize("command", ["apply", "plan", "status"])
@pytest.mark.parametrize(
    ("requests", "reason"),
    [
        ([ORDERED_REVERSE], "DependencyNotFound"),
        ([create_rollback(undo={"name": "split"}, dependsOn=[{"name": "absent"}])], "DependencyNotFound"),
        ([create_rename("a", "Queue", "Jobs", "a")], "DependencyCycle"),
        ([create_rename("a", "Queue", "Jobs", "b"), create_rename("b", "Db", "Store", "a")], "DependencyCycle"),
    ],
    ids=["missing", "rollback", "self", "cycle"],
)
def test_commands_refuse_and_write_nothing_when_dependency_is_invalid(
    store, write_manifests, command, requests, reason
):
    code, results = run_command(command, write_manifests(*requests))
    assert (code, {result for _, result in results}, store.read_records()) == (1, {reason}, [])


def test_apply_uses_record_when_dependency_is_not_in_files(store, write_manifests):
    old_state = store.load("App")
    store.assert_applied(FORWARD)
    new_state = store.load("App")
    store.save("App", old_state)
    result = run_cli("apply", "-f", write_manifests(ORDERED_REVERSE))
    assert (result.code, "DependencyNotReady" in result.err, "(Drifted)" in result.err) == (1, True, True)

    store.save("App", new_state)
    assert run_command("apply", write_manifests(ORDERED_REVERSE)) == (0, [("reverse", "Applied")])


@pytest.mark.parametrize(
    ("forgotten_address", "expected_code", "expected_reason"), [("Queue", 0, "Applied"), ("Legacy", 1, "Drifted")]
)
def test_apply_continues_and_verifies_again_when_run_has_drifted(
    store, write_manifests, forgotten_address, expected_code, expected_reason
):
    old_entry = store.load("App")["resources"]["Queue"]
    store.assert_applied(FORWARD)
    store.update("App", lambda state: state["resources"].update(Queue=old_entry))
    assert run_command("status", write_manifests(FORWARD)) == (1, [("forward", "Drifted")])

    path = write_manifests(FORWARD, create_refactor("repair", stack="App", forget=[forgotten_address]))

    assert run_command("apply", path) == (expected_code, [("forward", expected_reason), ("repair", "Applied")])
    assert forgotten_address not in store.read_ids("App")


def test_apply_requires_kind_when_dependency_name_fits_both_kinds(store, write_manifests):
    store.assert_applied(RENAME)
    store.assert_applied(create_rollback("split", undo={"name": "split"}))
    assert run_command("apply", write_manifests(create_rename("next", "Db", "Store", "split"))) == (
        1,
        [("next", "Ambiguous")],
    )


def test_apply_ignores_depends_on_when_run_has_committed(store, write_manifests):
    crash_during_move(store)
    request = create_refactor(stack="App", moves=MOVE.spec.moves, dependsOn=[{"name": "absent"}])
    assert run_command("apply", write_manifests(request)) == (0, [("split", "Applied")])


def test_apply_runs_undo_after_its_target_when_target_has_dependency(store, write_manifests):
    path = write_manifests(create_rename("split", "Db", "Store", "forward"), create_undo(), FORWARD)
    assert run_command("apply", path) == (1, [("forward", "Applied"), ("split", "Undone"), ("undo-split", "Applied")])


@pytest.mark.parametrize(
    "skipped", [REVERSE, create_rename("reverse", "Jobs", "Tasks", optional=True)], ids=["reversed", "optional"]
)
def test_apply_refuses_as_ambiguous_when_run_fills_source_of_skipped_move(store, write_manifests, skipped):
    assert run_command("apply", write_manifests(skipped, FORWARD)) == (
        1,
        [("reverse", "Applied"), ("forward", "Ambiguous")],
    )
    assert "Queue" in store.read_ids("App")
    assert run_command("apply", write_manifests(skipped, create_rename("forward", "Queue", "Jobs", "reverse")))[0] == 0


def test_apply_refuses_as_ambiguous_until_reordered_when_later_manifest_was_skipped_earlier(store, write_manifests):
    store.assert_applied(REVERSE)
    assert run_command("apply", write_manifests(FORWARD, REVERSE)) == (1, [("forward", "Ambiguous")])

    store.assert_applied(create_undo("reverse"))

    assert (
        run_command("apply", write_manifests(FORWARD, create_rename("reverse-2", "Jobs", "Queue", "forward")))[0] == 0
    )
    assert store.read_ids("App")["Queue"] == "queue-1"


def test_apply_sorts_files_by_number_when_names_differ_in_length(store, store_file, tmp_path):
    save_manifests(tmp_path / "9-forward.yaml", FORWARD)
    save_manifests(tmp_path / "10-reverse.yaml", REVERSE)
    assert run_command("apply", tmp_path) == (0, [("forward", "Applied"), ("reverse", "Applied")])
    assert store.read_ids("App")["Queue"] == "queue-1"


def test_status_reads_subdirectories_once_except_hidden_ones(store, store_file, tmp_path):
    for directory, request in (("2026/q1", FORWARD), (".cache", REVERSE)):
        (tmp_path / directory).mkdir(parents=True)
        save_manifests(tmp_path / directory / "run.yaml", request)
    (tmp_path / "2026/loop").symlink_to(tmp_path)
    assert run_command("status", tmp_path) == (1, [("forward", "NotApplied")])


def test_commands_show_guards_until_matching_code_is_deployed(store, write_manifests):
    def get_deployed():
        return run_cli("status", "-f", write_manifests(RENAME), "-o", "json").json["runs"][0]["deployed"]

    assert get_deployed() is None
    output = run_cli("apply", "-f", write_manifests(RENAME)).out
    assert ["ACTION", "FROM", "TO", "TYPE", "ID", "GUARD"] in split_rows(output)
    assert "stateshift unguard" in output
    assert "Not deployed. The state still has 1 destroy guard" in run_cli("status", "-f", write_manifests(RENAME)).out
    assert get_deployed() is False

    store.deploy_matching_code("App")
    assert get_deployed() is True
    assert "1 rename. Deployed." in run_cli("status", "-f", write_manifests(RENAME)).out


def count_state_reads(store, command, path):
    with record_requests() as requests:
        assert run_cli(command, "-f", path).code == 0
    return sum(request.path.endswith(store.get_state_key("App")) for request in requests)


@pytest.mark.parametrize("command", ["plan", "status", "apply"])
def test_command_reads_state_once_when_several_finished_manifests_name_it(store, write_manifests, command):
    requests = [FORWARD, create_rename("db", "Db", "Store"), create_rename("key", "Key", "MainKey")]
    for request in requests:
        store.assert_applied(request)
    assert count_state_reads(store, command, write_manifests(*requests)) == 1


def test_plan_reads_state_once_when_several_new_manifests_name_it(store, write_manifests):
    assert count_state_reads(store, "plan", write_manifests(FORWARD, create_rename("db", "Db", "Store"))) == 1


def test_status_reads_state_once_when_500_manifests_name_it(store, write_manifests):
    store.assert_applied(FORWARD)
    key = "_stateshift/runs/StateRefactor/default/{}.record"
    template, names = json.loads(store.get(key.format("forward"))), [f"copy-{index}" for index in range(500)]
    for name in names:  # Copying the record is much faster than making 500 runs.
        store.put(key.format(name), json.dumps(template | {"run": template["run"] | {"name": name}}))

    assert (
        count_state_reads(store, "status", write_manifests(*(create_rename(name, "Queue", "Jobs") for name in names)))
        == 1
    )
