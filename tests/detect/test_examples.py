import json
import subprocess

import yaml

from stateshift.cli.manifests import load_manifests
from testenv.servers import ROOT
from testenv.terraform import TerraformProject
from tests.detect.stacks import create_deployed_state
from tests.helpers.cdkd import CdkdStore
from tests.helpers.command import run_cli

EXAMPLES = ROOT / "examples" / "detect"


def test_terraform_example_passes_check_when_detected_blocks_are_added(tmp_path):
    project = TerraformProject(tmp_path).write((EXAMPLES / "terraform/before/main.tf").read_text())
    project.apply()
    project.write((EXAMPLES / "terraform/after/main.tf").read_text()).run("plan", "-out=p")
    plan = project.run("show", "-json", "p").stdout.encode()
    assert run_cli("check", "--plan", "-", stdin=plan).code == 1
    project.write(run_cli("detect", "--plan", "-", "--moved-blocks", stdin=plan).out, "moved.tf").run("plan", "-out=p")
    assert run_cli("check", "--plan", "-", stdin=project.run("show", "-json", "p").stdout.encode()).code == 0


def test_kustomize_example_renames_table_when_applied(minio, tmp_path):
    built = subprocess.run(["kubectl", "kustomize", EXAMPLES / "kustomize"], capture_output=True, check=True).stdout
    (tmp_path / "built.yaml").write_bytes(built)
    manifests = load_manifests([str(tmp_path)])
    (table,) = json.loads((EXAMPLES / "kustomize/cdk.out/Shop.template.json").read_text())["Resources"].values()
    store = CdkdStore(minio, {"Shop": create_deployed_state({"Orders": table}, "Shop")})
    store.config_maps["rename-orders"] = manifests.get_config_map("default", "rename-orders")
    store.assert_applied(*manifests.run_resources)
    assert store.read_ids("Shop") == {"OrdersTable315BB997": "Shop-Orders"}


def test_mapping_example_gives_two_moves_when_converted():
    assert len(yaml.safe_load(run_cli("convert", EXAMPLES / "mapping.json").out)["spec"]["moves"]) == 2
