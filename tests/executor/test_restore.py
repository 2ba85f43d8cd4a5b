import time
from datetime import UTC, datetime

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.result import get_change_action
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, create_sample_store, create_state
from tests.helpers.store import create_rollback, create_undo


@pytest.fixture
def store(minio):
    return create_sample_store(minio)


def get_version_id(store, stack="App"):
    return store.save(stack, store.load(stack))["VersionId"]


def create_restore(version, stack="App", **extra_fields):
    return create_rollback(restore={"stack": stack, "versionId": version}, **extra_fields)


def test_restore_lists_changes_when_awaiting_approval(store):
    version, start = get_version_id(store), store.read_contents()
    store.deploy_resource("App", "Later")
    store.update("App", lambda document: document["resources"].pop("Fn"))

    result = store.apply(create_restore(version))
    assert result.reason is Reason.AWAITING_APPROVAL
    assert [(get_change_action(change), change.identity.id) for change in result.plan.changes] == [
        ("Forget", "App-Later"),
        ("Add", "fn-1"),
    ]

    assert store.apply(create_restore(version, approvedPlan=result.plan.id)).reason is Reason.APPLIED
    assert store.read_contents() == start


def test_restore_approval_is_invalid_when_any_deploy_follows(store):
    version = get_version_id(store)
    store.deploy_resource("App", "Later")
    plan = store.apply(create_restore(version)).plan
    store.update("App", lambda document: document.update(outputs={"Url": "new"}))
    store.assert_rejected(create_restore(version, approvedPlan=plan.id), Reason.AWAITING_APPROVAL)


def test_restore_selects_last_earlier_version_when_before_is_set(store):
    store.deploy_resource("App", "Kept")
    expected = store.read_contents()
    time.sleep(0.01)
    moment = datetime.now(UTC)
    time.sleep(0.01)
    store.deploy_resource("App", "Lost")
    store.assert_applied(create_rollback(restore={"stack": "App", "before": moment}))
    assert store.read_contents() == expected


def test_restore_recreates_state_when_it_was_deleted(store):
    version, start = get_version_id(store), store.read_contents()
    store.delete(store.get_state_key("App"))
    store.assert_applied(create_restore(version))
    assert store.read_contents() == start


def test_undo_reverts_restore_when_state_is_unchanged(store):
    version = get_version_id(store)
    store.deploy_resource("App", "Later")
    latest = store.read_contents()
    store.assert_applied(create_restore(version))
    store.assert_applied(create_undo("back"))
    assert store.read_contents() == latest


def test_undo_of_restore_is_refused_when_deploy_followed(store):
    version = get_version_id(store)
    store.deploy_resource("App", "Later")
    store.assert_applied(create_restore(version))
    store.deploy_resource("App", "Latest")
    store.assert_rejected(create_undo("back"), Reason.CANNOT_UNDO, "would lose")


def test_restore_is_refused_when_version_belongs_to_another_key(store):
    store.assert_rejected(create_restore(get_version_id(store, "Data")), Reason.VERSION_NOT_FOUND)


def test_restore_is_refused_when_time_precedes_first_version(store):
    store.assert_rejected(
        create_rollback(restore={"stack": "App", "before": "2001-01-01T00:00:00Z"}), Reason.VERSION_NOT_FOUND
    )


@pytest.mark.parametrize("other", [create_state("Data", {}), create_state("App", {}, stackInstanceId="earlier-life")])
def test_restore_is_refused_when_version_is_not_state_of_stack(store, other):
    today = store.load("App")
    version = store.save("App", other)["VersionId"]
    store.save("App", today)
    store.assert_rejected(create_restore(version), Reason.WRONG_STORE)


def test_restore_is_refused_when_object_has_moved_to_another_stack(store):
    version = get_version_id(store)
    store.assert_applied(MOVE)
    store.assert_rejected(create_restore(version), Reason.UNSAFE_MOVE, "db-1", "StateRefactor default/split")
    store.assert_applied(create_undo())
    store.assert_applied(create_restore(version))


def test_restore_warns_when_it_drops_object_that_was_moved_in(store):
    version = get_version_id(store, "Data")
    store.assert_applied(MOVE)
    assert "no state tracks it" in store.apply(create_restore(version, "Data")).plan.warnings[0]


def test_restore_is_refused_when_stack_has_open_move(store):
    version = get_version_id(store)
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/state.json", 1)):
        store.apply(MOVE)
    store.force_unlock()
    store.assert_rejected(create_restore(version), Reason.MOVE_PENDING, "default/split")


def test_restore_is_refused_when_bucket_has_no_versions(minio):
    create_sample_store(minio, versioned=False).assert_rejected(
        create_restore("any"), Reason.VERSION_NOT_FOUND, "Enable versioning", "undo"
    )
