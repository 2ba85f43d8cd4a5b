"""The controller in this process, on a real API server. The tests deliver the watch events themselves."""

import json
import logging
import re
import secrets
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest

from stateshift.api.reasons import Reason
from stateshift.controller import finalizers, logs, status
from stateshift.controller.context import ControllerOptions
from stateshift.controller.controller import Controller
from stateshift.controller.object_patcher import ObjectPatcher, StaleObjectError
from stateshift.controller.reference_resolver import Permissions
from stateshift.controller.workqueue import RateLimiter
from stateshift.core.changes import RunId
from stateshift.executor.result import RunPhase, RunResult
from stateshift.kube.client import KubeClient, ObjectKey
from testenv.proxy import start_proxy
from testenv.servers import ROOT, wait_until
from tests.e2e.invariants import get_conditions
from tests.e2e.tenant import Tenant, create_store_manifest, get_ready_message
from tests.helpers.cdkd import RENAME, CdkdStore, create_record, create_sample_store
from tests.helpers.fault_injection import record_requests
from tests.helpers.store import SECRET, create_move, create_refactor, create_undo


@pytest.fixture
def tenant(cluster):
    namespace = f"team-{secrets.token_hex(4)}"
    cluster.run_kubectl("create", "namespace", namespace)
    with closing(
        Tenant(cluster, KubeClient.connect(str(cluster.kubeconfig)), SimpleNamespace(history=[]), namespace)
    ) as instance:
        yield instance


@pytest.fixture
def leadership():
    return SimpleNamespace(is_leader=True)


@pytest.fixture(scope="module")
def fault_proxy(minio):
    with start_proxy(minio.url) as server:
        yield server


@pytest.fixture
def controller(tenant, minio, fault_proxy, leadership):
    options = ControllerOptions(Permissions([minio.url, fault_proxy.url]), 3600, 2**30)
    with closing(Controller(tenant.kube, options, lambda: leadership.is_leader)) as instance:
        instance.on_started_leading()
        yield instance


def deliver_event(controller, tenant, manifest):
    controller.on_update(tenant.get(manifest))


def wait_until_idle(controller):
    wait_until(lambda: controller.context.queue.get_depth() == 0, "the queue to empty")
    controller.context.queue.drain()


def build_waiting_status(patcher, text="Waiting."):
    return status.build_run_status(
        patcher.obj, RunResult(RunId(*patcher.key), RunPhase.RETRYING, Reason.LOCK_HELD, text)
    )


def test_finished_run_sends_no_storage_request_when_events_are_stale_or_repeated(controller, tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    stale = tenant.create(RENAME)
    controller.on_update(stale)
    done = tenant.wait_for_reason(RENAME, "Applied")
    wait_until_idle(controller)

    with record_requests() as requests:
        for obj in (stale, done, stale, done):
            controller.on_update(obj)
            wait_until_idle(controller)

    assert [request for request in requests if store.bucket in request.path or request.method != "GET"] == []


def test_log_contains_only_type_and_frames_when_exception_is_unexpected(controller, tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    lines, handler = [], logging.Handler()
    handler.emit = lambda entry: lines.append(json.loads(logs.LogFormatter().format(entry)))
    with (
        mock.patch.object(logging.getLogger("stateshift"), "handlers", [handler]),
        mock.patch.object(logging.getLogger("stateshift"), "propagate", False),
        mock.patch("stateshift.jobs.refactor.resolve_moves", side_effect=KeyError(SECRET)),
    ):
        controller.on_update(tenant.create(RENAME))
        assert "KeyError" in get_ready_message(tenant.wait_for_reason(RENAME, "InternalError"))

    (line,) = (line for line in lines if "exception" in line)
    assert (line["name"], line["exception"]["type"]) == ("split", "KeyError")
    assert any("jobs/refactor.py" in frame for frame in line["exception"]["frames"])
    assert SECRET not in json.dumps(lines)
    assert store.list_locks_and_markers() == []
    assert finalizers.get_open_run(tenant.get(RENAME)) is None
    controller.context.queue.add(tenant.get_key(RENAME))
    tenant.wait_for_reason(RENAME, "Applied")


def test_finalizer_remains_when_exception_follows_commit(controller, tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    with mock.patch("stateshift.executor.apply.apply_plan", side_effect=KeyError):
        controller.on_update(tenant.create(RENAME))
        assert finalizers.get_open_run(tenant.wait_for_reason(RENAME, "InternalError"))
    assert store.read_records()[0].is_open


def test_close_returns_and_run_does_not_start_when_store_is_unresponsive(controller, tenant, minio, fault_proxy):
    store = tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    held_request, original = fault_proxy.hold(lambda request: True), store.list_etags()
    controller.on_update(tenant.create(RENAME))
    held_request.wait()

    controller.close()

    assert len(fault_proxy.seen) == len(set(fault_proxy.seen))  # No request has timed out and been repeated.
    held_request.deliver()
    controller.context.queue.drain()
    assert store.list_etags() == original


def test_standby_queues_no_retry_when_store_is_edited(controller, tenant, minio, leadership):
    store, late = (
        tenant.register_store(create_sample_store(minio)),
        create_refactor(stack="App", moves=[create_move("Late", "Later")]),
    )
    deliver_event(controller, tenant, create_store_manifest(store))
    controller.on_update(tenant.create(late))
    controller.on_update(tenant.wait_for_reason(late, "AddressNotFound"))
    wait_until_idle(controller)
    leadership.is_leader = False
    controller.on_stopped_leading()
    tenant.apply(create_store_manifest(store, exportTo=["data"]))
    deliver_event(controller, tenant, create_store_manifest(store))
    store.deploy_resource("App", "Late")

    leadership.is_leader = True
    controller.on_started_leading()
    wait_until_idle(controller)

    assert "Later" not in store.read_ids("App")


def test_undo_keeps_reconciling_when_its_refactor_is_unfinished(controller, tenant, minio):
    tenant.register_store(create_sample_store(minio)).lock("App")
    controller.on_update(tenant.create(RENAME))
    controller.on_update(tenant.create(create_undo()))
    assert "Reconciling" in get_conditions(tenant.wait_for_reason(create_undo(), "RunNotFound"))


def test_status_truncates_changes_and_keeps_counts_when_plan_is_large(controller, tenant, minio):
    tenant.register_store(
        CdkdStore(minio, {"App": {f"Old{index}": create_record(f"queue-{index}") for index in range(300)}})
    )
    renames = create_refactor(stack="App", moves=[create_move(f"Old{index}", f"New{index}") for index in range(300)])
    controller.on_update(tenant.create(renames))
    plan = tenant.wait_for_reason(renames, "Applied")["status"]["plan"]
    assert (len(plan["changes"]), plan["counts"]["changes"]) == (50, 300)


def test_patcher_retries_when_concurrent_change_is_unrelated(tenant):
    patcher = ObjectPatcher(tenant.kube, tenant.create(RENAME), lambda: True)
    tenant.kube.patch(patcher.key, {"metadata": {"finalizers": ["example.com/backup"]}})
    patcher.add_finalizer()
    tenant.kube.patch(patcher.key, {"metadata": {"labels": {"team": "shop"}}})
    patcher.patch_status(build_waiting_status(patcher))
    assert finalizers.get_open_run(tenant.get(RENAME)).store_name == "prod"
    patcher.remove_finalizer()

    obj = tenant.get(RENAME)
    assert (get_ready_message(obj), obj["metadata"]["finalizers"]) == ("Waiting.", ["example.com/backup"])


@pytest.mark.parametrize("concurrent_change", ["edited", "recreated", "status written", "leadership lost"])
def test_patch_status_raises_when_object_or_leader_has_changed(tenant, leadership, concurrent_change):
    patcher = ObjectPatcher(tenant.kube, tenant.create(RENAME), lambda: leadership.is_leader)
    match concurrent_change:
        case "edited":
            tenant.kube.patch(patcher.key, {"spec": {"stack": "Data"}})
        case "recreated":
            tenant.kube.delete(patcher.key)
            tenant.create(RENAME)
        case "status written":
            ObjectPatcher(tenant.kube, patcher.obj, lambda: True).patch_status(
                build_waiting_status(patcher, "Another worker's.")
            )
        case "leadership lost":
            leadership.is_leader = False
    original = tenant.get(RENAME)

    with pytest.raises(StaleObjectError):
        patcher.patch_status(build_waiting_status(patcher))
    assert tenant.get(RENAME) == original


def test_get_open_run_returns_no_store_id_when_release_0_1_0_wrote_annotation():
    annotations = {finalizers.FINALIZER: '["old","2027-01-04T09:30:00Z"]'}
    open_run = finalizers.get_open_run({"metadata": {"finalizers": [finalizers.FINALIZER], "annotations": annotations}})
    assert (open_run.store_name, open_run.opened_at.isoformat(), open_run.store_id) == (
        "old",
        "2027-01-04T09:30:00+00:00",
        None,
    )


def write_legacy_status(tenant, request):
    """Reduce the status of `request` to the fields that release 0.1.0 wrote."""
    return tenant.kube.patch(
        tenant.get_key(request), {"status": dict.fromkeys(("storeName", "storeId", "states"))}, "status"
    )


def sweep_store(controller, tenant, store):
    controller.context.queue.add(tenant.get_key(create_store_manifest(store)))
    wait_until_idle(controller)


def test_sweep_verifies_run_when_release_0_1_0_wrote_its_status(controller, tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    old_state = store.load("App")
    controller.on_update(tenant.create(RENAME))
    tenant.wait_for_reason(RENAME, "Applied")
    controller.on_update(write_legacy_status(tenant, RENAME))
    store.save("App", old_state)

    sweep_store(controller, tenant, store)

    assert tenant.wait_for_reason(RENAME, "Drifted")["status"]["storeId"]


def test_retry_does_not_run_again_when_status_has_no_store_id_and_prefix_is_edited(controller, tenant, minio):
    store, other_store = tenant.register_store(create_sample_store(minio)), create_sample_store(minio)
    controller.on_update(tenant.create(RENAME))
    tenant.wait_for_reason(RENAME, "Applied")
    write_legacy_status(tenant, RENAME)
    tenant.apply(create_store_manifest(other_store))

    controller.on_update(
        tenant.kube.patch(tenant.get_key(RENAME), {"metadata": {"annotations": {finalizers.RETRY_ANNOTATION: "now"}}})
    )

    tenant.wait_for_reason(RENAME, "WrongStore")
    assert ("WorkQueue" in store.read_ids("App"), other_store.read_records()) == (True, [])


def test_sweep_reads_no_record_when_controller_restarts_and_nothing_changed(controller, tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    controller.on_update(tenant.create(RENAME))
    resource = tenant.wait_for_reason(RENAME, "Applied")
    controller.on_update(resource)
    sweep_store(controller, tenant, store)

    with (
        closing(Controller(tenant.kube, controller.context.options, lambda: True)) as restarted,
        record_requests() as requests,
    ):
        restarted.on_started_leading()
        restarted.on_update(resource)
        sweep_store(restarted, tenant, store)

    paths = [request.path for request in requests]
    assert sum(path.endswith(store.get_state_key("App")) for path in paths) == 1
    assert [path for path in paths if path.endswith(".record") or "/staterefactors/" in path] == []


def test_rate_limiter_doubles_delay_up_to_limit_until_reason_changes():
    rate_limiter, key = RateLimiter(), ObjectKey("StateRefactor", "shop", "split")
    delays = [rate_limiter.get_delay(key, RunPhase.RETRYING, Reason.LOCK_HELD) for _ in range(8)]
    assert delays[:6] == sorted(delays[:6])
    assert 4 <= delays[-1] <= 5
    assert rate_limiter.get_delay(key, RunPhase.RETRYING, Reason.STORAGE_UNAVAILABLE) <= 0.25


def test_metrics_page_lists_every_metric(controller):
    families = controller.context.metrics.registry.collect()
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    documented_names = set(re.findall(r"^\| `(stateshift_\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE))
    assert documented_names == {name for name in names if name.startswith("stateshift_")}
