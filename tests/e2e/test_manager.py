"""The operator process under signals, leader changes and API server outages."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.error import HTTPError

import pytest

from stateshift.kube.client import KubeClient
from testenv import servers
from testenv.operator import OperatorProcess
from testenv.proxy import hang_request, match_request
from testenv.servers import wait_until
from tests.e2e.installation import install_chart
from tests.e2e.invariants import StatusRecorder, list_done_steps
from tests.e2e.tenant import Tenant
from tests.helpers.cdkd import MOVE, RENAME, create_sample_store
from tests.helpers.store import create_move, create_refactor

LEADER_ELECTION_FLAGS = "--leader-elect", "--lease-seconds=3"


def pause_during_move(tenant, fault_proxy, store):
    """Start MOVE, and return the held write to its destination once the source is marked."""
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("Data")))
    tenant.apply(MOVE)
    tenant.wait_for_status(MOVE, lambda obj: "SourceMarked" in list_done_steps(obj), "marked")
    held_request.wait()
    return held_request


def assert_moved(store):
    assert (store.read_ids("Data")["Store"], "Db" in store.read_ids("App"), store.list_locks_and_markers()) == (
        "db-1",
        False,
        [],
    )


def is_leader(operator):
    return operator.get_metric("stateshift_leader") == 1


def is_ready(operator):
    try:
        return bool(operator.get("/readyz"))
    except HTTPError:
        return False


def test_restart_resumes_open_move_and_skips_finished_runs_when_operator_was_killed(
    bare_tenant, start_operator, minio, fault_proxy
):
    store, operator = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url), start_operator()
    bare_tenant.assert_applied(create_refactor("earlier", stack="App", moves=[create_move("Queue", "WorkQueue")]))
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    operator.kill()
    held_request.drop()
    assert store.is_deploy_blocked("App")
    assert store.is_deploy_blocked("Data")
    fault_proxy.seen.clear()

    operator.start()

    bare_tenant.wait_for_event(bare_tenant.wait_for_reason(MOVE, "Applied"), "Resumed")
    assert_moved(store)
    assert operator.get_metric("stateshift_resumes_total") == 1
    assert [path for _, path in fault_proxy.seen if "earlier" in path] == []


def test_shutdown_finishes_active_writes_and_starts_no_run_when_sigterm_arrives(
    bare_tenant, start_operator, minio, fault_proxy
):
    store, operator = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url), start_operator()
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    # A signal can be delivered to any thread. Linux prefers the thread whose id is passed.
    threads = {int(task.name) for task in Path(f"/proc/{operator.process.pid}/task").iterdir()}
    os.kill(min(threads - {operator.process.pid}), signal.SIGTERM)
    wait_until(lambda: not is_ready(operator), "/readyz to fail")
    later = create_refactor("later", stack="App", forget=["Legacy"])
    bare_tenant.apply(later)
    assert operator.get("/healthz")

    held_request.deliver()

    assert operator.process.wait(30) == 0
    bare_tenant.wait_for_reason(MOVE, "Applied")
    assert_moved(store)
    assert bare_tenant.get(later)["status"] == {"observedGeneration": -1}


def test_standby_becomes_leader_when_leader_is_terminated_or_killed(bare_tenant, start_operator, minio, fault_proxy):
    store = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    first = start_operator("--leader-elect", "--lease-seconds=600")  # It cannot expire in this test.
    wait_until(lambda: is_leader(first), "a leader")
    second = start_operator(*LEADER_ELECTION_FLAGS)
    bare_tenant.assert_applied(create_refactor("earlier", stack="App", forget=["Legacy"]))
    assert (is_leader(second), second.get_metric("stateshift_storage_requests_total")) == (False, 0)

    first.terminate()
    wait_until(lambda: is_leader(second), "the hand-over")
    assert first.process.wait(30) == 0

    first.start()
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    second.kill()
    held_request.drop()
    bare_tenant.wait_for_reason(MOVE, "Applied")
    assert_moved(store)


def test_stale_leader_changes_nothing_when_it_resumes(bare_tenant, start_operator, minio, fault_proxy):
    store, first = (
        bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url),
        start_operator(*LEADER_ELECTION_FLAGS),
    )
    wait_until(lambda: is_leader(first), "a leader")
    start_operator(*LEADER_ELECTION_FLAGS)
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    first.pause()
    bare_tenant.wait_for_reason(MOVE, "Applied")
    store.deploy_resource("Data", "Later")
    store.lock("App")
    original = store.read_contents(), store.list_locks_and_markers(), bare_tenant.get(MOVE)

    held_request.deliver()
    first.resume()
    assert not is_leader(first)
    first.terminate()

    assert first.process.wait(30) == 0
    assert (store.read_contents(), store.list_locks_and_markers(), bare_tenant.get(MOVE)) == original


def test_run_is_applied_when_other_runs_hang(bare_tenant, start_operator, minio, fault_proxy):
    store = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    start_operator()
    fault_proxy.rule = lambda request: hang_request(25) if "hung" in request.path else None
    for number in range(20):
        bare_tenant.create(create_refactor(f"hung-{number}", stack="App"))

    bare_tenant.assert_applied(RENAME)

    assert "WorkQueue" in store.read_ids("App")
    hung = [path for _, path in fault_proxy.seen if "hung" in path and "@" not in path]
    assert len(hung) == len(set(hung)) == 20  # Each is still in its first request.


def test_move_finishes_when_api_server_is_down(bare_tenant, start_operator, cluster, minio, fault_proxy):
    store = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url)
    start_operator()
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    cluster.stop()
    try:
        store.force_unlock()  # Forces a second attempt, which has only the cached objects.
        held_request.deliver()
        wait_until(lambda: not store.read_records()[0].is_open, "the run to close")
    finally:
        cluster.start()

    assert_moved(store)
    bare_tenant.wait_for_reason(MOVE, "Applied")
    bare_tenant.assert_applied(create_refactor("later", stack="App", forget=["Legacy"]))


def test_new_cluster_finishes_move_when_original_cluster_is_lost(
    bare_tenant, start_operator, minio, fault_proxy, tmp_path
):
    store, operator = bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url), start_operator()
    held_request = pause_during_move(bare_tenant, fault_proxy, store)
    operator.kill()
    held_request.drop()

    with servers.start_cluster(tmp_path / "new") as new_cluster:
        assert "kubectl apply -f crds/" in get_startup_error(new_cluster.kubeconfig)
        new_cluster.install_crds()
        kubeconfig, scope = install_chart(new_cluster, bare_tenant.namespace)
        kube = KubeClient.connect(str(new_cluster.kubeconfig))
        with (
            closing(StatusRecorder(new_cluster, kube)) as status_recorder,
            closing(Tenant(new_cluster, kube, status_recorder, bare_tenant.namespace)) as tenant,
            OperatorProcess(tmp_path, kubeconfig, *scope, f"--allow-endpoint={minio.url}"),
        ):
            tenant.register_store(store)
            tenant.assert_applied(MOVE)

    assert_moved(store)
    assert len(store.read_records()) == 1


def test_watches_bypass_proxy_when_no_proxy_matches(bare_tenant, start_operator, minio, fault_proxy, monkeypatch):
    bare_tenant.register_store(create_sample_store(minio))
    for name, value in {"https_proxy": fault_proxy.url, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    start_operator()
    bare_tenant.assert_applied(RENAME)


def test_operator_exits_with_message_when_rbac_denies_list(cluster):
    cluster.run_kubectl("create", "serviceaccount", "nobody")
    token = cluster.run_kubectl("create", "token", "nobody").stdout
    assert "cannot list resource" in get_startup_error(cluster.create_kubeconfig(token.strip()))


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["-A", "-n", "shop"], "not both"),
        (["-n", "team-*"], "not a namespace name"),
        (["--allow-endpoint=minio"], "http://"),
        (["--lend-identity=shop"], "NAMESPACE=ROLE_ARN"),
    ],
)
def test_operator_exits_with_message_when_flags_are_invalid(flags, expected_error):
    assert expected_error in get_startup_error("/dev/null", *flags)


def get_startup_error(kubeconfig, *flags):
    command = ["env", f"KUBECONFIG={kubeconfig}", sys.executable, "-m", "stateshift", "operator", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr
