"""Undo through the operator, and a store's garbage collection."""

import pytest

from testenv.servers import wait_until
from tests.e2e.invariants import get_conditions
from tests.e2e.tenant import create_store_manifest, get_ready_message
from tests.helpers.cdkd import MOVE, RENAME, create_sample_store
from tests.helpers.fault_injection import inject_crash, match_request
from tests.helpers.store import create_rollback, create_undo

UNDO = create_undo()


def apply_outside_cluster(tenant, store, request):
    """Apply `request` as `stateshift apply -f` does, with no resource in the cluster."""
    metadata = request.metadata.model_copy(update={"namespace": tenant.namespace})
    return store.assert_applied(request.model_copy(update={"metadata": metadata}))


def request_sweep(tenant):
    tenant.run_kubectl("annotate", "--overwrite", "statestore/prod", "stateshift.dev/retry=now")


def test_undo_keeps_later_deploys_and_stalls_refactor(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    original = store.list_tracked_ids()
    tenant.assert_applied(MOVE)
    store.deploy_resource("Data", "Later")

    tenant.assert_applied(UNDO)

    obj = tenant.wait_for_reason(MOVE, "Undone")
    assert "Stalled" in get_conditions(obj)
    assert "Remove this manifest" in get_ready_message(obj)
    assert store.list_tracked_ids() == original | {("Data", "Later"): "Data-Later"}


@pytest.mark.parametrize("manifests", [(MOVE, UNDO), (UNDO, MOVE)], ids=["refactor first", "undo first"])
def test_refactor_and_undo_converge_when_applied_in_any_order_and_recreated(tenant, minio, manifests):
    store = tenant.register_store(create_sample_store(minio))
    original, etags = store.list_tracked_ids(), []
    for _ in range(2):
        tenant.apply(*manifests)
        tenant.wait_for_reason(UNDO, "Applied")
        tenant.wait_for_reason(MOVE, "Undone")
        etags.append(store.list_etags())
        tenant.run_kubectl("delete", "staterefactors,staterollbacks", "--all")

    assert store.list_tracked_ids() == original
    assert etags[0] == etags[1]


def test_undo_is_requeued_when_its_refactor_arrives_later(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    original = store.list_tracked_ids()
    tenant.apply(UNDO)
    tenant.wait_for_reason(UNDO, "RunNotFound")
    tenant.apply(RENAME)

    tenant.wait_for_reason(RENAME, "Undone")
    tenant.wait_for_reason(UNDO, "Applied")
    assert store.list_tracked_ids() == original


def test_undo_succeeds_when_refactor_resource_is_deleted(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    original = store.list_tracked_ids()
    tenant.assert_applied(MOVE)
    tenant.delete(MOVE)
    tenant.assert_applied(UNDO)
    assert store.list_tracked_ids() == original


def test_restore_awaits_approval_when_approval_is_unset(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    version = store.save("Data", store.load("Data"))["VersionId"]
    store.deploy_resource("Data", "Later")
    spec = {"restore": {"stack": "Data", "versionId": version}}
    tenant.apply(create_rollback(**spec))
    plan = tenant.wait_for_reason(create_rollback(**spec), "AwaitingApproval")["status"]["plan"]
    assert [change["from"] for change in plan["changes"]] == ["Later"]

    tenant.assert_applied(create_rollback(**spec, approvedPlan=plan["id"]))
    assert store.read_ids("Data") == {"Logs": "logs-1"}


def test_refactor_is_undone_and_ready_again_when_restore_is_applied_and_undone(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    version_id = store.save("App", store.load("App"))["VersionId"]
    tenant.assert_applied(RENAME)
    tenant.assert_applied(
        create_rollback("restore", restore={"stack": "App", "versionId": version_id}, approval="Auto")
    )
    assert "StateRollback" in get_ready_message(tenant.wait_for_reason(RENAME, "Undone"))
    tenant.assert_applied(create_undo("restore"))
    tenant.wait_for_reason(RENAME, "Applied")


def test_sweep_reports_undone_when_undo_ran_outside_cluster(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(MOVE)
    apply_outside_cluster(tenant, store, UNDO)
    request_sweep(tenant)
    tenant.wait_for_reason(MOVE, "Undone")


def test_sweep_lists_open_run_when_it_has_no_resource(tenant, minio, operator):
    store = create_sample_store(minio)
    with inject_crash(match_request("PUT", store.get_state_key("Data"))):
        apply_outside_cluster(tenant, store, MOVE)
    tenant.register_store(store)

    obj = tenant.wait_for_reason(create_store_manifest(store), "Reachable")
    (open_run,) = obj["status"]["openRuns"]
    assert (open_run["name"], open_run["stacks"]) == ("split", ["App/us-east-1", "Data/us-east-1"])
    assert "stateshift resume" in get_ready_message(obj)
    wait_until(lambda: operator.get_metric("stateshift_open_runs") == 1, "the gauge")

    tenant.assert_applied(MOVE)
    tenant.wait_for_status(
        create_store_manifest(store), lambda obj: "openRuns" not in obj["status"], "free of open runs"
    )


def test_sweep_releases_only_orphaned_lock_when_deploy_holds_another(tenant, minio):
    store = create_sample_store(minio)
    apply_outside_cluster(tenant, store, RENAME)
    store.lock("App", owner=str(store.read_records()[0].token))
    store.lock("Data")
    tenant.register_store(store)

    assert (
        "App"
        in tenant.wait_for_event(tenant.wait_for_reason(create_store_manifest(store), "Reachable"), "LeftoverCleared")[
            "message"
        ]
    )
    assert store.list_locks_and_markers() == [store.get_state_key("Data", "lock.json")]
