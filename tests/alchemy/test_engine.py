"""Deploys the result of a run with Alchemy's own engine."""

from datetime import UTC, datetime

from tests.helpers import crash_scenarios
from tests.helpers.alchemy import APP, DATA, LEASE, MARKER, AlchemyStore
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

OLD = {"Store/Db": {"name": "db"}, "Api": {"name": "api", "needs": "Store/Db"}}
NEW = {"Data/Table": {"name": "db"}, "Api": {"name": "api", "needs": "Data/Table"}}
RENAME = create_refactor(stack=APP, moves=[create_move("Store/Db", "Data/Table")])


def test_deploy_makes_one_update_when_row_is_renamed_or_rename_is_undone(store, deploy):
    deploy(OLD)
    store.assert_applied(RENAME)
    assert deploy(NEW) == ["update Table"]
    assert deploy(NEW) == []
    table = store.read_rows()["Data/Table"]
    assert (table["removalPolicy"], table.keys() & {"old", "stateshift"}) == ("destroy", set())
    store.assert_applied(create_undo())
    assert deploy(OLD) == ["update Db"]


def test_undo_leaves_nothing_to_deploy_when_unguarded_and_no_deploy_followed_run(store, deploy):
    deploy(OLD)
    store.assert_applied(RENAME)
    store.assert_applied(create_rollback(undo={"name": "split"}, guard=False))
    assert deploy(OLD) == []


def test_deploy_makes_one_update_when_restore_reverts_deployed_rename(store, deploy):
    deploy(OLD)
    restore = create_rollback(restore={"stack": APP, "before": datetime.now(UTC).isoformat()})
    store.assert_applied(RENAME)
    deploy(NEW)
    store.assert_applied(restore)
    assert deploy(OLD) == ["update Db"]


def test_deploy_makes_two_updates_when_rows_are_swapped(store, deploy):
    deploy({"A": {"name": "a"}, "B": {"name": "b"}})
    store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("A", "Spare"), create_move("B", "A"), create_move("Spare", "B")])
    )
    assert deploy({"A": {"name": "b"}, "B": {"name": "a"}}) == ["update A", "update B"]


def test_deploy_keeps_generated_name_when_pinned_or_only_namespace_is_renamed(store, deploy):
    deploy({"Pinned": {}, "Loose": {}, "In/Side": {}})
    name = store.read_rows()["Pinned"]["attr"]["name"]
    moves = [
        create_move("Pinned", "Kept", pin=["name"]),
        create_move("Loose", "Lost", allowReplace=True),
        create_move("In", "Out"),
    ]
    store.assert_applied(create_refactor(stack=APP, moves=moves))
    events = deploy({"Kept": {"name": name}, "Lost": {}, "Out/Side": {}})
    assert [event for event in events if "Lost" not in event] == ["update Kept", "update Side"]
    assert "create Lost" in events


def test_deploy_reads_sealed_row_when_it_changed_stage(store, deploy):
    store.secrets["STATESHIFT_PASSPHRASE"] = "pässphrase"
    deploy(OLD)
    deploy({"Logs": {}}, DATA)
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("Store", toStack=DATA)]))
    assert store.get(f"{DATA}/Store__Db.json").startswith(b"alchemy:sealed:")
    assert deploy({"Logs": {}, "Store/Db": {"name": "db"}}, DATA) == ["update Db"]
    assert deploy({"Api": {"name": "api"}}) == ["update Api"]


def test_deploy_deletes_no_resource_when_rename_crashed_at_any_request(minio, run_engine):
    initial_files = {key: text.encode() for key, text in run_engine({}, OLD)["files"].items()}
    checked_states = [initial_files]

    def create_scenario():
        store = AlchemyStore(minio)
        for key, body in initial_files.items():
            store.put(key, body)
        return store, RENAME

    def assert_safe(store):
        files = {key: body.rstrip() for key, body in store.read_files().items() if not key.endswith(LEASE)}
        rows = {key: body for key, body in files.items() if not key.endswith(MARKER)}
        if files != rows and len(checked_states) == 1:
            for program in (OLD, NEW, None):
                marked_result = run_engine(files, program)
                assert (marked_result["events"], "stateshift" in marked_result["error"]) == ([], True)
            assert "holds the test state lock" in run_engine(store.read_files(), OLD)["error"]
        if rows not in checked_states:
            checked_states.append(rows)
            for program in (OLD, NEW):
                unmarked_result = run_engine(rows, program)
                is_guarded = program is OLD and f"{APP}/Data__Table.json" in rows
                assert (
                    "ProtectedResource" in unmarked_result["error"] if is_guarded else unmarked_result["error"] is None
                )
                assert not {"delete Db", "delete Table"} & set(unmarked_result["events"])

    crash_scenarios.assert_recovers_from_every_crash(create_scenario, "crash after", after_fault=assert_safe)
    assert len(checked_states) == 4  # The start, the old row retained, both rows, and the end.
