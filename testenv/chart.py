"""Renders and installs the Helm chart. The test cluster runs no pods, so the operator runs as a local process."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from testenv.servers import ROOT, Cluster

CHART = ROOT / "charts" / "stateshift"
IMAGE = {"image": {"repository": "registry.example.com/stateshift"}}
LATER_RELEASE = {"crds": {"install": False}, "userRoles": {"create": False}}


def run_helm(
    *arguments: object, values: Mapping[str, Any] | None = None, cluster: Cluster | None = None, check: bool = True
) -> subprocess.CompletedProcess[str]:
    command = ["helm", *map(str, arguments), *(["--values=-"] if values is not None else [])]
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | {f"HELM_{kind}_HOME": home for kind in ("CACHE", "CONFIG", "DATA")}
        env["KUBECONFIG"] = str(cluster.kubeconfig) if cluster else os.devnull
        result = subprocess.run(command, input=json.dumps(values), env=env, capture_output=True, text=True, timeout=120)
    if check and result.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {result.stderr}")
    return result


class Release:
    """The objects that the chart renders for `values`."""

    def __init__(self, namespace: str = "stateshift", **values: Any) -> None:
        self.namespace = namespace
        self.text = run_helm("template", "stateshift", CHART, f"--namespace={namespace}", values=IMAGE | values).stdout
        self.objects = [obj for obj in yaml.load_all(self.text, yaml.CSafeLoader) if obj]

    def list_objects(self, kind: str) -> list[dict[str, Any]]:
        return [obj for obj in self.objects if obj["kind"] == kind]

    def get_object(self, kind: str) -> dict[str, Any]:
        (obj,) = self.list_objects(kind)
        return obj

    @property
    def container(self) -> dict[str, Any]:
        return self.get_object("Deployment")["spec"]["template"]["spec"]["containers"][0]

    @property
    def flags(self) -> list[str]:
        """The flags of `stateshift operator`, except `--metrics-port`: local processes cannot share a port."""
        return [flag.replace("$$", "$") for flag in self.container["args"][1:] if "--metrics-port=" not in flag]

    def apply(self, cluster: Cluster) -> Path:
        """Create the namespace and the objects. Return a kubeconfig with the token of the pod's service account."""
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}
        cluster.run_kubectl("apply", "--server-side", "-f", "-", stdin=yaml.safe_dump(namespace) + self.text)
        token = cluster.run_kubectl("create", "token", f"--namespace={self.namespace}", "stateshift").stdout.strip()
        return cluster.create_kubeconfig(token, self.namespace)
