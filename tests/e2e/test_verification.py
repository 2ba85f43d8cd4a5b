"""A finished run's conditions follow its states and its store."""

import json
import uuid

import pytest

from testenv.proxy import SLOW_DOWN, match_request, respond_with_error
from testenv.servers import REGION, wait_until
from tests.e2e.invariants import FINALIZER, get_conditions, list_done_steps
from tests.e2e.tenant import create_store_manifest, get_ready_message, serialize_manifest
from tests.helpers.cdkd import MOVE, RENAME, CdkdStore, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo


def request_sweep(tenant):
    annotations = {"stateshift.dev/retry": uuid.uuid4().hex}
    tenant.kube.patch(
        tenant.get_key(RENAME)._replace(kind="StateStore", name="prod"), {"metadata": {"annotations": annotations}}
    )


def edit_store(tenant, store, **s3_fields):
    tenant.apply(create_store_manifest(store, s3=store.specs["prod"]["s3"] | s3_fields))


def apply_outside_cluster(tenant, store, request):
    metadata = request.metadata.model_copy(update={"namespace": tenant.namespace})
    return store.assert_applied(request.model_copy(update={"metadata": metadata}))


def wait_for_deployed(tenant, run, expected):
    return tenant.wait_for_status(
        run, lambda resource: get_conditions(resource)["Deployed"]["status"] == expected, expected
    )


def test_sweep_reports_drifted_then_applied_when_state_is_reverted_and_repaired(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    old_state = store.load("App")
    tenant.assert_applied(RENAME)
    new_state = store.load("App")

    store.save("App", old_state)
    request_sweep(tenant)
    resource = tenant.wait_for_reason(RENAME, "Drifted")
    assert "Stalled" in get_conditions(resource)
    assert tenant.wait_for_event(resource, "Drifted")["type"] == "Warning"

    store.save("App", new_state)
    request_sweep(tenant)
    tenant.wait_for_reason(RENAME, "Applied")


def test_new_resource_reports_drifted_and_writes_nothing_when_state_was_reverted(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    old_state = store.load("App")
    apply_outside_cluster(tenant, store, RENAME)
    store.save("App", old_state)
    etags = store.list_etags()

    tenant.create(RENAME)

    tenant.wait_for_reason(RENAME, "Drifted")
    assert store.list_etags() == etags


@pytest.mark.parametrize("is_in_cluster", [True, False], ids=["operator", "command-line"])
def test_run_is_undone_then_applied_when_restore_is_made_and_undone(tenant, minio, is_in_cluster):
    def run_rollback(request):
        if is_in_cluster:
            tenant.assert_applied(request)
        else:
            apply_outside_cluster(tenant, store, request)
            request_sweep(tenant)

    store = tenant.register_store(create_sample_store(minio))
    version_id = store.save("App", store.load("App"))["VersionId"]
    tenant.assert_applied(RENAME)

    run_rollback(create_rollback("restore", restore={"stack": "App", "versionId": version_id}, approval="Auto"))
    tenant.wait_for_reason(RENAME, "Undone")

    run_rollback(create_undo("restore"))
    tenant.wait_for_reason(RENAME, "Applied")


def test_run_is_not_ready_when_state_cannot_be_read(tenant, minio, fault_proxy):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    tenant.assert_applied(RENAME)
    state = store.load("App")

    store.save("App", b"{")
    request_sweep(tenant)
    assert "cannot be verified" in get_ready_message(tenant.wait_for_reason(RENAME, "DamagedState"))

    store.save("App", state)
    fault_proxy.rule = lambda request: respond_with_error(403, "AccessDenied")
    request_sweep(tenant)
    tenant.wait_for_reason(RENAME, "AccessDenied")

    fault_proxy.rule = None
    request_sweep(tenant)
    tenant.wait_for_reason(RENAME, "Applied")


def test_new_resource_recovers_when_its_first_verification_failed(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    apply_outside_cluster(tenant, store, RENAME)
    state = store.load("App")
    store.save("App", b"{")
    tenant.create(RENAME)
    tenant.wait_for_reason(RENAME, "DamagedState")

    store.save("App", state)
    request_sweep(tenant)

    assert tenant.wait_for_reason(RENAME, "Applied")["status"]["states"] == [{"stack": f"App/{REGION}"}]


def test_run_is_not_ready_when_store_is_deleted(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(RENAME)
    tenant.delete(create_store_manifest(store))
    tenant.wait_for_reason(RENAME, "StoreNotFound")
    tenant.apply(create_store_manifest(store))
    tenant.wait_for_reason(RENAME, "Applied")


@pytest.mark.parametrize("field", ["prefix", "region"])
def test_finished_run_stalls_as_wrong_store_and_does_not_run_again_when_store_is_edited(tenant, minio, field):
    store, other_store = tenant.register_store(create_sample_store(minio)), create_sample_store(minio)
    store.put("App/eu-west-1/state.json", json.dumps(store.load("App") | {"region": "eu-west-1"}))
    assert tenant.assert_applied(RENAME)["status"]["storeId"]
    etags = store.list_etags(), other_store.list_etags()

    edit_store(tenant, store, **{field: other_store.prefix if field == "prefix" else "eu-west-1"})
    tenant.wait_for_reason(RENAME, "WrongStore")
    tenant.kube.patch(tenant.get_key(RENAME), {"spec": {"guard": False}})
    tenant.wait_for_reason(RENAME, "WrongStore")
    assert (store.list_etags(), other_store.list_etags()) == etags

    edit_store(tenant, store)
    tenant.wait_for_reason(RENAME, "Applied")


@pytest.mark.parametrize("is_deleted", [False, True], ids=["live", "deleted"])
def test_open_run_stalls_as_wrong_store_until_prefix_is_restored(tenant, minio, fault_proxy, is_deleted):
    store, other_store = (
        tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url),
        create_sample_store(minio),
    )
    other_etags = other_store.list_etags()
    fault_proxy.rule = lambda request: SLOW_DOWN if match_request("PUT", store.get_state_key("Data"))(request) else None
    tenant.apply(MOVE)
    tenant.wait_for_status(MOVE, lambda resource: "SourceMarked" in list_done_steps(resource), "marked")

    edit_store(tenant, store, endpoint=fault_proxy.url, prefix=other_store.prefix)
    if is_deleted:
        tenant.delete(MOVE, "--wait=false")
    resource = tenant.wait_for_reason(MOVE, "WrongStore")
    assert resource["metadata"]["finalizers"] == [FINALIZER]
    assert json.loads(resource["metadata"]["annotations"][FINALIZER])[2] == resource["status"]["storeId"]
    assert (other_store.list_etags(), other_store.read_records()) == (other_etags, [])

    edit_store(tenant, store)  # The same store, through another endpoint.
    if is_deleted:
        wait_until(lambda: tenant.get(MOVE) is None, "the resource to be deleted")
    else:
        tenant.wait_for_reason(MOVE, "Applied")
    assert (store.read_ids("Data")["Store"], store.list_locks_and_markers()) == ("db-1", [])


def test_run_stalls_as_wrong_store_when_store_was_edited_during_its_last_write(tenant, minio, fault_proxy):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("App")))
    tenant.apply(RENAME)
    held_request.wait()
    edit_store(tenant, store, prefix="elsewhere")
    tenant.wait_for_reason(create_store_manifest(store), "Reachable")

    held_request.deliver()

    tenant.wait_for_reason(RENAME, "WrongStore")
    assert ("WorkQueue" in store.read_ids("App"), store.list_locks_and_markers()) == (True, [])


def test_store_edit_retries_no_refusal_when_store_did_not_cause_it(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    missing_address = create_refactor("address", stack="App", moves=[create_move("Late", "Later")])
    missing_stack = create_refactor("stack", stack="New", moves=[create_move("Late", "Later")])
    tenant.apply(missing_address, missing_stack)
    tenant.wait_for_reason(missing_address, "AddressNotFound")
    tenant.wait_for_reason(missing_stack, "StackNotFound")
    store.deploy_resource("App", "Late")
    store.save("New", store.load("App") | {"stackName": "New"})

    tenant.apply(create_store_manifest(store, exportTo=["data"]))
    tenant.wait_for_reason(create_store_manifest(store), "Reachable")
    tenant.assert_applied(RENAME)

    assert "Later" not in store.read_ids("App") | store.read_ids("New")


def test_deployed_becomes_true_when_matching_code_is_deployed(tenant, minio, operator):
    def wait_for_gauge(expected):
        wait_until(
            lambda: operator.get_metric("stateshift_undeployed_resources") == expected, f"the gauge to be {expected}"
        )

    store = tenant.register_store(create_sample_store(minio))
    condition = get_conditions(tenant.assert_applied(RENAME))["Deployed"]
    assert (condition["status"], condition["reason"]) == ("False", "GuardsActive")
    wait_for_gauge(1)

    store.deploy_matching_code("App")
    request_sweep(tenant)

    wait_for_deployed(tenant, RENAME, "True")
    wait_for_gauge(0)


def test_guards_are_removed_when_guard_is_set_to_false_after_run(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(RENAME)
    assert store.get_policies("App") == {"WorkQueue": "Retain"}
    store.lock("App")
    manifest = serialize_manifest(RENAME)
    manifest["spec"]["guard"] = False
    tenant.apply(manifest)
    tenant.wait_for_reason(RENAME, "LockHeld")

    store.force_unlock("App")

    assert get_conditions(tenant.wait_for_reason(RENAME, "Applied"))["Deployed"]["reason"] == "NoGuards"
    assert (store.get_policies("App"), store.list_locks_and_markers()) == ({}, [])


def test_sweep_reads_each_state_once_and_no_record_when_nothing_changed(tenant, minio, fault_proxy):
    def count_reads(suffix):
        return sum(method == "GET" and path.endswith(suffix) for method, path in fault_proxy.seen)

    def run_sweep():
        fault_proxy.seen.clear()
        request_sweep(tenant)
        wait_until(lambda: count_reads("/state.json"), "the sweep to read the state")

    store = CdkdStore(minio, {"App": {f"Old{index}": create_record(f"queue-{index}") for index in range(8)}})
    runs = [
        create_refactor(f"rename-{index}", stack="App", moves=[create_move(f"Old{index}", f"New{index}")])
        for index in range(8)
    ]
    tenant.register_store(store, endpoint=fault_proxy.url).deploy_resource("App", "Unrelated")
    tenant.apply(*runs)
    for run in runs:
        tenant.wait_for_reason(run, "Applied")
    store.deploy_matching_code("App")

    run_sweep()
    for run in runs:
        wait_for_deployed(tenant, run, "True")
    digests = tenant.wait_for_status(
        create_store_manifest(store), lambda resource: "verifiedDigests" in resource["status"], "verified"
    )
    assert count_reads("/state.json") == 1
    assert len(digests["status"]["verifiedDigests"]) == 1

    run_sweep()
    request_sweep(tenant)  # Sweeps of one store do not overlap, so a second read shows that the first has ended.
    wait_until(lambda: count_reads("/state.json") == 2, "the next sweep")
    assert count_reads(".record") == 0
