import pytest

from stateshift.api.reasons import Reason
from tests.helpers import fault_injection
from tests.helpers.cdkd import MOVE, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor


def create_manual_refactor(**extra_fields):
    return create_refactor(
        stack="App", moves=[create_move("Db", "Store", toStack="Data")], approval="Manual", **extra_fields
    )


@pytest.fixture
def store(minio):
    return create_sample_store(minio)


def test_run_only_reads_when_approval_is_manual(store):
    with fault_injection.record_requests() as requests:
        result = store.apply(create_manual_refactor())
    assert result.reason is Reason.AWAITING_APPROVAL
    assert f"spec.approvedPlan: {result.plan.id}" in result.message
    assert {request.method for request in requests} == {"GET"}


def test_approval_stays_valid_when_deploy_is_unrelated(store):
    plan = store.apply(create_manual_refactor()).plan
    store.deploy_resource("App", "Later")
    store.deploy_resource("Data", "Later")
    assert store.apply(create_manual_refactor(approvedPlan=plan.id)).reason is Reason.APPLIED


@pytest.mark.parametrize(
    "deployed",
    [{"Db": create_record("db-2", "Key", type="AWS::DynamoDB::Table")}, {"Reader": create_record("reader", "Db")}],
    ids=["replaced", "a new dependent"],
)
def test_approval_is_invalid_when_deploy_changes_plan(store, deployed):
    plan = store.apply(create_manual_refactor()).plan
    store.update("App", lambda document: document["resources"].update(deployed))
    store.assert_rejected(
        create_manual_refactor(approvedPlan=plan.id), Reason.AWAITING_APPROVAL, f"{plan.id}, is not the current plan"
    )


def test_approval_is_invalid_when_plan_changes_before_lock(store):
    plan = store.apply(create_manual_refactor()).plan
    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", ".record"), lambda: store.deploy_resource("App", "Db")
    ):
        assert store.apply(create_manual_refactor(approvedPlan=plan.id)).reason is Reason.AWAITING_APPROVAL
    assert ("Store" in store.read_ids("Data"), store.list_locks_and_markers()) == (False, [])


def test_run_needs_approval_when_store_requires_it(minio):
    assert create_sample_store(minio, requireApproval=True).apply(MOVE).reason is Reason.AWAITING_APPROVAL
