"""StateRefactor runs, through kubectl."""

import pytest

from stateshift.api.model import API_VERSION
from testenv.proxy import SLOW_DOWN, match_request
from testenv.servers import wait_until
from tests.e2e.invariants import FINALIZER, get_conditions, list_done_steps
from tests.e2e.tenant import create_secret_manifest, create_store_manifest, get_ready_message, serialize_manifest
from tests.helpers.cdkd import MOVE, RENAME, CdkdStore, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor


def with_spec_fields(manifest, **changes):
    serialized = serialize_manifest(manifest)
    return serialized | {"spec": serialized["spec"] | changes}


def test_rename_reports_status_event_metrics_and_logs_when_applied(tenant, minio, operator):
    store = tenant.register_store(create_sample_store(minio))
    runs = operator.get_metric("stateshift_runs_total", kind="StateRefactor", tool="cdkd", outcome="Applied")

    tenant.apply(RENAME)
    tenant.run_kubectl("wait", "--for=condition=Ready", "srf/split", "--timeout=60s")

    obj = tenant.get(RENAME)
    assert store.read_ids("App")["WorkQueue"] == "queue-1"
    assert list_done_steps(obj) == ["Planned", "Renamed"]
    assert obj["status"]["plan"]["changes"][0]["id"] == "queue-1"
    assert tenant.run_kubectl("get", "srf", "--no-headers").stdout.split()[:7] == [
        "split",
        "prod",
        "True",
        "Applied",
        "False",
        "1",
        "rename",
    ]
    assert tenant.wait_for_event(obj, "Applied")["type"] == "Normal"
    assert list(obj["metadata"]["annotations"]) == ["kubectl.kubernetes.io/last-applied-configuration"]
    assert (
        operator.get_metric("stateshift_runs_total", kind="StateRefactor", tool="cdkd", outcome="Applied") == runs + 1
    )
    assert operator.get_metric("stateshift_objects_moved_total", action="Rename") >= 1
    steps = [line for line in operator.read_log_lines() if "step" in line]
    assert {(line["kind"], line["namespace"]) for line in steps} == {("StateRefactor", tenant.namespace)}
    assert steps[-1]["name"] == "split"


def test_move_reports_steps_and_has_finalizer_when_run_is_open(tenant, minio, fault_proxy, operator):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("Data")))
    tenant.apply(MOVE)

    obj = tenant.wait_for_status(MOVE, lambda obj: "SourceMarked" in list_done_steps(obj), "marked")
    assert list_done_steps(obj) == ["Planned", "PendingRecorded", "SourceMarked"]
    assert obj["metadata"]["finalizers"] == [FINALIZER]
    assert operator.get_metric("stateshift_open_runs") == 1

    held_request.deliver()
    obj = tenant.wait_for_reason(MOVE, "Applied")
    assert len(list_done_steps(obj)) == 6
    assert store.read_ids("Data")["Store"] == "db-1"
    assert store.list_locks_and_markers() == []


def test_stalled_refactor_is_applied_when_spec_is_corrected(tenant, minio, operator):
    store = tenant.register_store(create_sample_store(minio))
    original = store.list_etags()
    tenant.apply(create_refactor(stack="App", moves=[create_move("Qeueu", "WorkQueue")]))
    tenant.run_kubectl("wait", "--for=condition=Finished", "srf/split", "--timeout=60s")

    obj = tenant.wait_for_reason(RENAME, "AddressNotFound")
    assert "Queue" in get_ready_message(obj)
    assert "finalizers" not in obj["metadata"]
    assert tenant.wait_for_event(obj, "AddressNotFound")["type"] == "Warning"
    assert store.list_etags() == original
    wait_until(lambda: operator.get_metric("stateshift_stalled_resources", reason="AddressNotFound") == 1, "the gauge")
    tenant.assert_applied(RENAME)


def test_stalled_refactor_runs_again_only_when_retry_is_requested(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    late = create_refactor(stack="App", moves=[create_move("Late", "Later")])
    tenant.apply(late)
    command = get_ready_message(tenant.wait_for_reason(late, "AddressNotFound")).split("`")[-2]
    store.deploy_resource("App", "Late")
    tenant.assert_applied(create_refactor("other", stack="App", moves=[create_move("Queue", "WorkQueue")]))
    assert "Later" not in store.read_ids("App")

    tenant.run_kubectl(*command.split()[1:])

    tenant.wait_for_reason(late, "Applied")
    tenant.wait_for_status(late, lambda obj: "stateshift.dev/retry" not in obj["metadata"]["annotations"], "unmarked")


def test_refactor_writes_nothing_when_recreated_with_same_or_different_spec(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    first = tenant.assert_applied(MOVE)
    expected_etags = store.list_etags()

    tenant.delete(MOVE)
    assert "undid nothing" in tenant.wait_for_event(first, "NothingUndone")["message"]
    tenant.apply(MOVE, flags=["--server-side"])
    assert tenant.wait_for_reason(MOVE, "Applied")["status"]["plan"] == first["status"]["plan"]
    tenant.apply(RENAME, flags=["--server-side"])
    tenant.wait_for_reason(RENAME, "NameSpent")

    assert store.list_etags() == expected_etags


def test_run_waits_and_names_holder_when_deploy_holds_lock(tenant, minio, operator):
    store = tenant.register_store(create_sample_store(minio))
    store.lock("Data")
    tenant.apply(MOVE)

    obj = tenant.wait_for_reason(MOVE, "LockHeld")
    assert "ana@build-7" in get_ready_message(obj)
    assert "Reconciling" in get_conditions(obj)
    assert store.list_locks_and_markers() == [store.get_state_key("Data", "lock.json")]
    assert operator.get_metric("stateshift_lock_waits_total", tool="cdkd") >= 1

    store.force_unlock("Data")
    tenant.wait_for_reason(MOVE, "Applied")


def test_run_is_requeued_when_store_and_valid_secret_are_created(tenant, minio):
    store = create_sample_store(minio)
    tenant.apply(RENAME)
    tenant.wait_for_reason(RENAME, "StoreNotFound")
    tenant.apply(create_store_manifest(store))
    tenant.wait_for_reason(RENAME, "SecretNotFound")
    tenant.apply(create_secret_manifest("aws", **minio.credentials | {"AWS_SECRET_ACCESS_KEY": "mistyped"}))
    tenant.wait_for_reason(RENAME, "AccessDenied")
    tenant.wait_for_reason(create_store_manifest(store), "AccessDenied")

    tenant.apply(create_secret_manifest("aws", **minio.credentials))

    tenant.wait_for_reason(RENAME, "Applied")
    tenant.wait_for_reason(create_store_manifest(store), "Reachable")


def test_stalled_run_is_retried_when_store_prefix_is_corrected(tenant, minio):
    store = create_sample_store(minio)
    tenant.register_store(store, s3=store.specs["prod"]["s3"] | {"prefix": "mistyped"})
    tenant.apply(RENAME)
    tenant.wait_for_reason(RENAME, "StackNotFound")
    tenant.apply(create_store_manifest(store))
    tenant.wait_for_reason(RENAME, "Applied")


def test_run_awaits_approval_when_store_requires_it(tenant, minio):
    store = tenant.register_store(create_sample_store(minio), requireApproval=True)
    original = store.list_etags()
    tenant.apply(with_spec_fields(MOVE, approval="Auto"))
    plan = tenant.wait_for_reason(MOVE, "AwaitingApproval")["status"]["plan"]["id"]
    tenant.apply(with_spec_fields(MOVE, approvedPlan=plan[:-1]))
    assert "is not the current plan" in get_ready_message(tenant.wait_for_reason(MOVE, "AwaitingApproval"))
    assert (store.list_etags(), store.read_records()) == (original, [])

    store.deploy_resource("App", "Unrelated")
    tenant.assert_applied(with_spec_fields(MOVE, approvedPlan=plan))


def test_deletion_waits_for_run_when_run_is_open(tenant, minio, fault_proxy):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    fault_proxy.rule = lambda request: SLOW_DOWN if match_request("PUT", store.get_state_key("Data"))(request) else None
    tenant.apply(MOVE)
    tenant.wait_for_status(MOVE, lambda obj: "SourceMarked" in list_done_steps(obj), "marked")

    tenant.delete(MOVE, "--wait=false")
    assert tenant.get(MOVE)
    fault_proxy.rule = None

    wait_until(lambda: tenant.get(MOVE) is None, "the resource to go")
    assert store.read_ids("Data")["Store"] == "db-1"
    assert store.list_locks_and_markers() == []


def test_open_run_closes_in_original_store_when_store_ref_is_edited(tenant, minio, fault_proxy):
    store, other_store = (
        tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url),
        create_sample_store(minio),
    )
    tenant.apply(create_store_manifest(other_store) | {"metadata": {"name": "staging"}})
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("Data")))
    tenant.apply(MOVE)
    held_request.wait()
    tenant.apply(with_spec_fields(MOVE, storeRef={"name": "staging"}))
    store.force_unlock()
    held_request.deliver()

    tenant.wait_for_reason(MOVE, "Applied")
    assert "Db" not in store.read_ids("App")
    assert store.list_locks_and_markers() == []


def test_stale_worker_writes_no_status_when_object_is_recreated(tenant, minio, fault_proxy):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("Data")))
    tenant.apply(MOVE)
    held_request.wait()
    tenant.kube.patch(tenant.get_key(MOVE), {"metadata": {"finalizers": None}})
    tenant.delete(MOVE)
    uid = tenant.create(RENAME)["metadata"]["uid"]
    held_request.deliver()

    tenant.wait_for_reason(RENAME, "NameSpent")
    assert not any(list_done_steps(obj) for obj in tenant.list_history(RENAME) if obj["metadata"]["uid"] == uid)


def test_dependent_refactors_succeed_when_applied_in_reverse_order(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    first = create_refactor("first", stack="App", moves=[create_move("Queue", "Jobs")])
    second = create_refactor("second", stack="App", moves=[create_move("Jobs", "Tasks")])
    store.lock("App")
    tenant.apply(second, first)
    tenant.wait_for_reason(first, "LockHeld")
    store.force_unlock()

    tenant.wait_for_reason(second, "Applied")
    assert store.read_ids("App")["Tasks"] == "queue-1"


def test_runs_acquire_lock_once_each_when_they_share_stack(tenant, minio, fault_proxy):
    store = CdkdStore(minio, {"App": {f"Old{index}": create_record(f"queue-{index}") for index in range(50)}})
    tenant.register_store(store, endpoint=fault_proxy.url)
    renames = [
        create_refactor(f"rename-{index}", stack="App", moves=[create_move(f"Old{index}", f"New{index}")])
        for index in range(50)
    ]

    tenant.apply(*renames)

    for rename in renames:
        tenant.wait_for_reason(rename, "Applied")
    assert store.read_ids("App") == {f"New{index}": f"queue-{index}" for index in range(50)}
    assert sum(method == "PUT" and path.endswith("/lock.json") for method, path in fault_proxy.seen) == 50


def test_store_sends_no_request_when_access_is_not_allowed(tenant, minio, fault_proxy):
    store = create_sample_store(minio)
    cases = {
        "unlisted": (
            create_store_manifest(store, endpoint=f"{fault_proxy.url}/unlisted"),
            "NotAllowed",
            "--allow-endpoint",
        ),
        "identity": (create_store_manifest(store, credentials={"operatorIdentity": {}}), "NotAllowed", "identity"),
        "anonymous": (create_store_manifest(store) | {"spec": store.specs["prod"]}, "CredentialsMissing", "secretRef"),
        "no-bucket": (
            create_store_manifest(store, s3=store.specs["prod"]["s3"] | {"bucket": "absent"}),
            "BucketNotFound",
            "s3.bucket",
        ),
    }
    original = store.list_etags()
    stores = {name: manifest | {"metadata": {"name": name}} for name, (manifest, *_) in cases.items()}
    runs = {name: create_refactor(name, storeRef={"name": name}, stack="App", forget=["Legacy"]) for name in cases}

    tenant.apply(create_secret_manifest("aws", **minio.credentials), *stores.values(), *runs.values())

    for name, (_, reason, expected_text) in cases.items():
        assert expected_text in get_ready_message(tenant.wait_for_reason(stores[name], reason))
        assert expected_text in get_ready_message(tenant.wait_for_reason(runs[name], reason))
    assert (store.list_etags(), fault_proxy.seen) == (original, [])


@pytest.mark.parametrize(
    ("kind", "spec", "expected_error"),
    [
        ("StateStore", {"tool": "cdkd"}, "set exactly one of s3, kubernetes"),
        ("StateStore", {"tool": "cdkd", "kubernetes": {}}, "kubernetes is for tool: terraform"),
        ("StateRollback", {"storeRef": {"name": "prod"}}, "set exactly one of undo, restore, failedDeploy"),
        ("StateRefactor", {"storeRef": {"name": "prod"}, "stack": "App", "allowDelete": ["Db"]}, "needs templates"),
        ("StateRefactor", {"storeRef": {"name": "prod"}, "stack": "App", "move": []}, 'unknown field "spec.move"'),
    ],
)
def test_api_server_rejects_manifest_when_spec_is_malformed(tenant, kind, spec, expected_error):
    manifest = {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "bad"}, "spec": spec}
    assert expected_error in tenant.apply(manifest, check=False).stderr
