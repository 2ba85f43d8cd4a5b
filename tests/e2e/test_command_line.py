"""The commands without `-f`, against an API server and an operator."""

import os
import threading
from pathlib import Path

import pytest
import yaml

from testenv.servers import find_free_port
from tests.e2e.installation import CLUSTER_WIDE
from tests.e2e.tenant import create_store_manifest, serialize_manifest
from tests.helpers.cdkd import MOVE, RENAME, create_sample_store
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows
from tests.helpers.store import create_move, create_refactor, create_rollback

MANUAL = create_refactor(stack="App", approval="Manual", moves=[create_move("Queue", "WorkQueue")])


@pytest.fixture
def store(bare_tenant, minio, monkeypatch):
    monkeypatch.setenv(
        "KUBECONFIG", str(bare_tenant.cluster.create_kubeconfig(bare_tenant.cluster.token, bare_tenant.namespace))
    )
    return bare_tenant.register_store(create_sample_store(minio))


def list_rollbacks(tenant):
    return list(tenant.kube.list_objects("StateRollback", tenant.namespace))


def test_status_prints_each_step_when_run_first_waits_for_lock(store, tenant):
    store.lock("App")
    tenant.apply(MOVE)
    tenant.wait_for_reason(MOVE, "LockHeld")
    threading.Timer(0.5, store.force_unlock, ["App"]).start()
    result = run_cli("status", "split")
    assert result.code == 0
    assert [row[1] for row in split_rows(result.err) if row[0] == "done"] == list(
        store.read_records()[0].commit.plan.steps
    )
    assert ["Move", "Db", "Store", "AWS::DynamoDB::Table", "db-1", "Retain"] in split_rows(result.out)


def test_commands_read_store_from_cluster_when_files_contain_none(store, bare_tenant, tmp_path):
    context = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())["current-context"]
    arguments = (
        "-f",
        save_manifests(tmp_path / "rename.yaml", RENAME),
        "-n",
        bare_tenant.namespace,
        "--context",
        context,
    )
    assert [run_cli(command, *arguments).code for command in ("status", "plan", "apply", "status")] == [1, 0, 0, 0]
    assert store.read_ids("App")["WorkQueue"] == "queue-1"


def test_status_exits_1_when_refactor_is_undone(store, tenant):
    tenant.assert_applied(RENAME)
    assert run_cli("undo", "split", "--yes").code == 0
    tenant.wait_for_reason(RENAME, "Undone")
    result = run_cli("status", f"{tenant.namespace}/split", "-o", "json")
    assert (result.code, result.json["runs"][0]["reason"]) == (1, "Undone")


def test_status_exits_2_when_run_is_partly_applied(store, tenant):
    crash_during_move(
        store, MOVE.model_copy(update={"metadata": MOVE.metadata.model_copy(update={"namespace": tenant.namespace})})
    )
    assert run_cli("abandon", "split", "--yes").code == 0
    tenant.apply(MOVE)
    assert run_cli("status", "split").code == 2


@pytest.mark.parametrize("answer", [None, "n"])
def test_approve_changes_nothing_when_not_confirmed(store, tenant, answer):
    tenant.apply(MANUAL)
    result = run_cli("approve", "split", answer=answer)
    assert (result.code, "WorkQueue" in result.text) == (1, True)
    assert "approvedPlan" not in tenant.get(MANUAL)["spec"]


def test_approve_fails_when_related_deploy_changes_plan(store, tenant):
    def replace_queue():
        store.update("App", lambda state: state["resources"]["Queue"].update(physicalId="queue-2"))
        return "y"

    tenant.apply(MANUAL)
    result = run_cli("approve", "split", answer=replace_queue)
    assert (result.code, "The state changed after plan" in result.text) == (1, True)
    assert "Queue" in store.read_ids("App")
    assert run_cli("approve", "split", "--yes").code == 0
    assert store.read_ids("App")["WorkQueue"] == "queue-2"


def test_approve_fails_when_resource_is_edited_during_prompt(store, tenant):
    def edit_refactor():
        tenant.apply(create_refactor(stack="App", approval="Manual", forget=["Db"]))
        return "y"

    tenant.apply(MANUAL)
    assert "ResourceChanged" in run_cli("approve", "split", answer=edit_refactor).text
    assert "approvedPlan" not in tenant.get(MANUAL)["spec"]


@pytest.mark.parametrize("answer", [None, "n"])
def test_undo_leaves_no_resource_when_not_confirmed(store, tenant, answer):
    tenant.assert_applied(RENAME)
    result = run_cli("undo", "split", answer=answer)
    assert ["Rename", "WorkQueue", "Queue", "AWS::SQS::Queue", "queue-1", "Retain"] in split_rows(result.text)
    assert (result.code, list_rollbacks(tenant), "WorkQueue" in store.read_ids("App")) == (1, [], True)


def test_undo_leaves_no_resource_when_run_does_not_exist(store, tenant):
    result = run_cli("undo", "typo", "--yes")
    assert (result.code, result.err.partition(":")[0], list_rollbacks(tenant)) == (1, "RunNotFound", [])


@pytest.mark.skipif(CLUSTER_WIDE, reason="The operator watches every namespace")
def test_status_reports_missing_operator_when_namespace_is_not_watched(store, bare_tenant):
    bare_tenant.kube.create(serialize_manifest(RENAME) | {"metadata": {"name": "split", "namespace": "kube-public"}})
    result = run_cli("status", "split", "-n", "kube-public", "--timeout", "0.1")
    bare_tenant.cluster.run_kubectl("delete", "-n", "kube-public", "staterefactor/split")
    assert (result.code, "No operator has reconciled" in result.err) == (1, True)


def test_resume_selects_store_from_resource_when_namespace_has_several(store, tenant):
    store.specs["test"] = store.specs["prod"]
    tenant.register_store(store)
    tenant.assert_applied(RENAME)
    assert "Choose with --store" in run_cli("history").err
    assert run_cli("history", "--store", "test").code == 0
    assert run_cli("resume", "split").code == 0


def test_status_requires_kind_when_two_resources_share_name(store, tenant):
    tenant.assert_applied(RENAME)
    tenant.assert_applied(create_rollback("split", undo={"name": "split"}))
    assert "Write StateRefactor/split or StateRollback/split" in run_cli("status", "split").err
    assert run_cli("status", "StateRollback/split").code == 0


def test_history_sends_no_user_credentials_when_resource_sets_endpoint(store, bare_tenant, minio, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)
    bare_tenant.apply(
        create_store_manifest(store, "prod", credentials={"operatorIdentity": {}}) | {"metadata": {"name": "lent"}}
    )
    result = run_cli("history", "--store", "lent")
    assert (result.code, result.err.partition(":")[0]) == (1, "NotAllowed")


def test_status_reports_reason_when_cluster_is_unusable(cluster, monkeypatch, tmp_path):
    def get_status_error(kubeconfig):
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        result = run_cli("status", "split")
        assert result.code == 1
        return result.err

    unreachable_kubeconfig = tmp_path / "down"
    unreachable_kubeconfig.write_text(
        cluster.kubeconfig.read_text().replace(cluster.url, f"https://127.0.0.1:{find_free_port()}")
    )
    assert get_status_error(cluster.kubeconfig).startswith("RunNotFound")
    assert get_status_error(cluster.create_kubeconfig("wrong-token")).startswith("AccessDenied")
    assert get_status_error(unreachable_kubeconfig).startswith("StorageUnavailable")
    assert "With -f, no cluster is needed." in get_status_error(tmp_path / "missing")
