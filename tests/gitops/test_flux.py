"""The Flux example, against Flux's own CRDs. Its controllers do not run here."""

import subprocess

import yaml

from testenv.servers import ROOT

EXAMPLE = ROOT / "examples/flux"


def test_flux_crds_accept_example(cluster):
    export = ["flux", "install", "--export", "--components=source-controller,kustomize-controller"]
    objects = yaml.load_all(subprocess.run(export, capture_output=True, check=True).stdout, yaml.CSafeLoader)
    kinds = "GitRepository", "Kustomization"
    crds = [obj for obj in objects if obj.get("spec", {}).get("names", {}).get("kind") in kinds]
    definitions = yaml.safe_dump_all(crds)
    cluster.run_kubectl("create", "namespace", "flux-system")
    cluster.run_kubectl("create", "-f", "-", stdin=definitions)
    cluster.run_kubectl("wait", "--for=condition=Established", "-f", "-", stdin=definitions)

    created = cluster.run_kubectl("create", "--dry-run=server", "--validate=strict", "-f", str(EXAMPLE / "cluster"))

    assert len(created.stdout.splitlines()) == 3
