"""The destroy guard: `deletionPolicy: Retain` on each moved record."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.changes import RunId
from stateshift.executor.recovery import abandon_run
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, RENAME, CdkdStore, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

RUN = RunId("StateRefactor", "default", "split")
RENAME_DB = create_refactor(stack="App", moves=[create_move("Db", "Store")])
GUARDED = {"Store": "Retain"}


def create_store(minio, **fields):
    return CdkdStore(minio, {"App": {"Db": create_record("db", **fields), "Other": create_record("other")}, "Data": {}})


def count_requests(minio, **spec):
    store = create_sample_store(minio)
    with fault_injection.record_requests() as requests:
        store.assert_applied(
            create_refactor(stack="App", forget=["Legacy"], moves=[create_move("Db", toStack="Data")], **spec)
        )
    store.deploy_matching_code()
    with fault_injection.record_requests() as undo_requests:
        store.assert_applied(create_rollback(undo={"name": "split"}, **spec))
    return len(requests), len(undo_requests)


@pytest.mark.parametrize("fields", [{}, {"deletionPolicy": "Delete"}, {"deletionPolicy": "Snapshot"}], ids=str)
def test_guard_changes_only_the_deletion_policy_when_written_and_removed(minio, fields):
    store = create_store(minio, **fields)
    (effect,) = store.assert_applied(RENAME_DB).plan.side_effects
    assert all(text in effect for text in ("cdkd diff", "cdkd destroy", "unguard default/split", "guard: false"))
    assert store.load("App")["resources"] == {
        "Store": create_record("db", deletionPolicy="Retain"),
        "Other": create_record("other"),
    }
    store.create_runner().unguard("prod", RUN)
    assert store.load("App")["resources"]["Store"] == create_record("db", **fields)


@pytest.mark.parametrize("policy", ["Retain", "RetainExceptOnCreate", {"Ref": "Policy"}], ids=str)
def test_guard_is_skipped_when_the_record_already_retains(minio, policy):
    store = create_store(minio, deletionPolicy=policy)
    assert not store.assert_applied(RENAME_DB).plan.guarded_changes
    store.assert_applied(create_rollback(undo={"name": "split"}, guard=False))
    assert store.get_policies("App") == {"Db": policy}


def test_unguard_keeps_retain_when_a_deploy_has_since_set_it(minio):
    store = create_store(minio, deletionPolicy="Delete", updateReplacePolicy="Delete")
    store.assert_applied(RENAME_DB)
    store.update("App", lambda document: document["resources"]["Store"].update(updateReplacePolicy="Retain"))
    store.create_runner().unguard("prod", RUN)
    assert store.get_policies("App") == GUARDED


def test_guard_is_omitted_for_one_move_when_that_move_disables_it(minio):
    store = create_store(minio)
    store.assert_applied(
        create_refactor(stack="App", moves=[create_move("Db", "Store"), create_move("Other", "Second", guard=False)])
    )
    assert store.get_policies("App") == GUARDED


@pytest.mark.parametrize("guard", [True, False])
def test_later_move_carries_the_original_policy_when_the_record_is_guarded(minio, guard):
    store = create_store(minio, deletionPolicy="Snapshot")
    store.assert_applied(create_refactor("first", stack="App", moves=[create_move("Db", "Middle")]))
    store.assert_applied(
        create_refactor(stack="App", moves=[create_move("Middle", "Store", toStack="Data")], guard=guard)
    )
    assert store.get_policies("Data") == {"Store": "Retain" if guard else "Snapshot"}
    store.create_runner().unguard("prod", RUN)
    assert store.get_policies("Data") == {"Store": "Snapshot"}


def test_undo_guards_every_record_when_it_moves_or_restores_them(minio):
    store = create_store(minio, deletionPolicy="Snapshot")
    store.assert_applied(create_refactor(stack="App", forget=["Db"], moves=[create_move("Other", "Store")]))
    store.assert_applied(create_undo())
    assert store.get_policies("App") == {"Db": "Retain", "Other": "Retain"}
    store.create_runner().unguard("prod", RunId("StateRollback", "default", "undo-split"))
    assert store.get_policies("App") == {"Db": "Snapshot"}


def test_restore_brings_back_a_removable_guard_when_the_version_had_one(minio):
    store = create_store(minio)
    store.assert_applied(RENAME_DB)
    version = store.save("App", store.load("App"))["VersionId"]
    store.deploy_matching_code()
    store.assert_applied(create_rollback(restore={"stack": "App", "versionId": version}))
    assert store.get_policies("App") == GUARDED
    store.create_runner().unguard("prod", RUN)
    assert store.get_policies("App") == {}


@pytest.mark.parametrize("stack", ["App", "Data"])
def test_guard_is_on_the_surviving_record_when_a_duplicate_is_dropped(minio, stack):
    store = create_store(minio)
    store.update(stack, lambda document: document["resources"].update(Store=create_record("db")))
    store.assert_applied(create_refactor(stack="App", moves=[create_move("Db", "Store", toStack=stack)]))
    assert ("Db" in store.read_ids("App"), store.get_policies(stack)) == (False, GUARDED)


def test_plan_names_unguardable_records_when_ids_are_swapped(minio):
    moves = [create_move("Db", "Spare"), create_move("Other", "Db"), create_move("Spare", "Other")]
    (warning, *_) = [
        text
        for text in create_store(minio).assert_applied(create_refactor(stack="App", moves=moves)).plan.warnings
        if "guard" in text
    ]
    assert all(text in warning for text in ("Db in App", "Other in App", "--require-approval=destructive"))


@pytest.mark.parametrize(("schema", "expected"), [(4, True), (5, False)])
def test_plan_names_unguardable_records_when_the_schema_has_no_policies(minio, schema, expected):
    store = create_store(minio)
    store.update("App", lambda document: document.update(version=schema))
    assert any("Cannot guard Store" in text for text in store.assert_applied(RENAME_DB).plan.warnings) is expected


def test_abandon_restores_the_source_policy_when_the_move_was_only_marked(minio):
    store = create_sample_store(minio)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", 1)):
        store.apply(MOVE)
    assert store.get_policies("App") == {"Db": "Retain"}
    abandon_run(store.create_state_set(), RUN)
    assert store.get_policies("App") == {}


def test_status_reports_deployed_when_matching_code_clears_the_guard(minio):
    store = create_sample_store(minio)
    assert store.assert_applied(RENAME).is_deployed is False
    store.deploy_matching_code()
    assert store.create_runner().get_status(RENAME).is_deployed is True


def test_status_reports_drifted_when_cdkd_lists_the_resource_as_retained(minio):
    store = create_store(minio)
    store.assert_applied(RENAME_DB)
    store.update("App", lambda document: document["resources"].pop("Store"))
    assert store.create_runner().get_status(RENAME_DB).reason is Reason.APPLIED
    row = {"logicalId": "Store", "resourceType": "AWS::SQS::Queue", "physicalId": "db", "keptAt": 1}
    store.save("App", {"retainedVersion": 1, "resources": [row]}, "retained.json")
    assert store.create_runner().get_status(RENAME_DB).reason is Reason.DRIFTED


def test_guard_adds_no_storage_request_when_it_replaces_no_earlier_guard(minio):
    assert count_requests(minio, guard=True) == count_requests(minio, guard=False)
