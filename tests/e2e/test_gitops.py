"""What GitOps tools do to a resource. Helm's `--wait` judges by kstatus, as Flux does."""

import json

import pytest
import yaml

from testenv.chart import run_helm
from testenv.servers import ROOT
from testenv.terraform import TerraformProject, render_kubernetes_backend
from tests.e2e.tenant import serialize_manifest
from tests.helpers.cdkd import MOVE, create_sample_store
from tests.helpers.store import create_move, create_refactor

SERVER_SIDE = "--server-side", "--field-manager=gitops"
FLUX = ROOT / "examples/flux"


@pytest.fixture(scope="module")
def operator_flags(namespace):
    return [f"--allow-secret-writes={namespace}"]


@pytest.fixture
def install_manifest(tenant, tmp_path):
    """Installs a chart that holds one manifest, and waits for it."""

    def install_manifest(manifest, timeout):
        (tmp_path / "templates").mkdir(exist_ok=True)
        (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: app, version: 1.0.0}")
        (tmp_path / "templates/run.yaml").write_text(yaml.safe_dump(serialize_manifest(manifest)))
        options = f"--namespace={tenant.namespace}", "--wait", f"--timeout={timeout}"
        return run_helm("upgrade", "--install", "app", tmp_path, *options, cluster=tenant.cluster, check=False)

    return install_manifest


def test_helm_wait_succeeds_when_refactor_becomes_ready(tenant, minio, install_manifest):
    store = tenant.register_store(create_sample_store(minio))
    store.lock("Data")

    assert install_manifest(MOVE, "1s").returncode == 1
    tenant.wait_for_reason(MOVE, "LockHeld")
    store.force_unlock("Data")

    assert install_manifest(MOVE, "60s").returncode == 0
    assert store.read_ids("Data")["Store"] == "db-1"


def test_helm_wait_fails_immediately_when_refactor_stalls(tenant, minio, install_manifest):
    tenant.register_store(create_sample_store(minio))

    result = install_manifest(create_refactor(stack="App", moves=[create_move("Qeue", "Jobs")]), "1h")

    assert result.returncode == 1
    assert "Qeue" in result.stderr


def test_refactor_does_not_run_again_or_drift_when_pruned_replaced_or_reapplied(tenant, minio):
    store, manifest = tenant.register_store(create_sample_store(minio)), json.dumps(serialize_manifest(MOVE))
    tenant.apply(MOVE, flags=SERVER_SIDE)
    tenant.wait_for_reason(MOVE, "Applied")
    store.deploy_resource("App", "Db")  # The old address is in use again, so a second run would fail.
    expected_etags, records = store.list_etags(), store.read_records()

    for change_resource in (
        lambda: None,
        lambda: tenant.delete(MOVE),
        lambda: tenant.run_kubectl("replace", "--force", "-f", "-", stdin=manifest),
    ):
        change_resource()
        tenant.apply(MOVE, flags=SERVER_SIDE)
        obj = tenant.wait_for_reason(MOVE, "Applied")
        assert (obj["spec"], obj["metadata"]["generation"]) == (serialize_manifest(MOVE)["spec"], 1)
        assert obj["metadata"].keys().isdisjoint({"annotations", "labels", "finalizers"})
        assert tenant.run_kubectl("diff", *SERVER_SIDE, "-f", "-", stdin=manifest).stdout == ""

    assert (store.list_etags(), store.read_records()) == (expected_etags, records)


def test_flux_example_blocks_deploy_when_code_and_state_do_not_match(tenant, tmp_path):
    old_code, new_code = (
        'resource "terraform_data" "main" { input = "10.0.0.0/16" }\n',
        (FLUX / "network/main.tf").read_text(),
    )
    project = TerraformProject(tmp_path, "tofu", render_kubernetes_backend(tenant.cluster, tenant.namespace, "network"))
    project.write(old_code).init().apply()

    def deploy_code(code):
        return project.write(code).apply(check=False)

    def sync_directory(directory):
        tenant.run_kubectl("apply", *SERVER_SIDE, "-f", str(FLUX / directory))
        tenant.run_kubectl("wait", "--for=condition=Ready", "--timeout=60s", "-f", str(FLUX / directory))

    assert "Instance cannot be destroyed" in deploy_code(new_code).stderr
    sync_directory("state")
    assert "Provider configuration not present" in deploy_code(old_code).stderr
    assert "0 added, 0 changed, 0 destroyed" in deploy_code(new_code).stdout

    sync_directory("revert")
    assert "Instance cannot be destroyed" in deploy_code(new_code).stderr
    assert "0 added, 0 changed, 0 destroyed" in deploy_code(old_code).stdout
