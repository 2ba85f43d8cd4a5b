"""A real API server, MinIO and the operator. Runs start through the operator or through the CLI."""

import compileall
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml
from urllib3 import PoolManager
from urllib3.exceptions import HTTPError

from stateshift.api.model import API_VERSION
from stateshift.kube.client import KubeClient
from testenv import servers
from testenv.operator import OperatorProcess
from testenv.proxy import start_proxy
from tests.helpers.pulumi import PASSPHRASE
from tests.helpers.store import StoreFixture

Manifest = dict[str, Any]


class BenchmarkEnvironment:
    def __init__(self, directory: Path, exit_stack: ExitStack, endpoints: Sequence[str] = ()) -> None:
        compileall.compile_dir(servers.ROOT / "operator", quiet=1)  # As pip and the image do.
        self.directory = directory
        self.minio = exit_stack.enter_context(servers.start_minio(directory))
        self.proxy = exit_stack.enter_context(start_proxy(self.minio.url))
        self.cluster = exit_stack.enter_context(servers.start_cluster(directory))
        self.cluster.install_crds()
        self.kube = KubeClient.connect(str(self.cluster.kubeconfig))
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "aws", "namespace": "default"}}
        self.kube.create(secret | {"stringData": self.minio.credentials | {"passphrase": PASSPHRASE}})
        flags = (f"--allow-endpoint={url}" for url in (self.minio.url, self.proxy.url, *endpoints))
        self.operator = exit_stack.enter_context(OperatorProcess(directory, self.cluster.kubeconfig, *flags))
        self._name_indexes = itertools.count()
        self._ready_conditions: dict[str, dict[str, str]] = {}
        self._changed = threading.Condition()
        for plural in ("statestores", "staterefactors", "staterollbacks"):
            threading.Thread(target=self._watch_resources, args=(plural,), daemon=True).start()

    def create_manifest(self, kind: str, spec: dict[str, Any], name: str = "") -> Manifest:
        metadata = {"name": name or f"run-{next(self._name_indexes)}", "namespace": "default"}
        return {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}

    def create_store(self, store: StoreFixture, endpoint: str = "") -> Manifest:
        spec = store.specs["prod"] | {"credentials": {"secretRef": {"name": "aws"}}}
        spec |= {"s3": spec["s3"] | {"endpoint": endpoint or self.minio.url}}
        spec |= {"passphraseRef": {"name": "aws", "key": "passphrase"}}
        return self.create_manifest("StateStore", spec, store.prefix)

    def register_store(self, store: StoreFixture, endpoint: str = "") -> None:
        self.apply(self.create_store(store, endpoint))

    def create_refactor(
        self, store: StoreFixture, stack: str, moves: Sequence[dict[str, str]], **fields: Any
    ) -> Manifest:
        spec = {"storeRef": {"name": store.prefix}, "stack": stack, "interlock": False, "moves": moves}
        return self.create_manifest("StateRefactor", spec | fields)

    def create_rollback(self, store: StoreFixture, **spec: Any) -> Manifest:
        return self.create_manifest("StateRollback", {"storeRef": {"name": store.prefix}, "approval": "Auto", **spec})

    def apply(self, *manifests: Manifest) -> None:
        """Create `manifests`, and wait until a watch reports each one as Ready."""
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self.kube.create, manifests))
        for name in (manifest["metadata"]["name"] for manifest in manifests):
            with self._changed:
                if not self._changed.wait_for(lambda name=name: name in self._ready_conditions, 600):
                    raise TimeoutError(f"{name} did not finish within 600 s")
            if self._ready_conditions[name]["status"] != "True":
                raise RuntimeError(self._ready_conditions[name]["message"])

    def save_manifests(self, *manifests: Manifest) -> Path:
        path = self.directory / f"{next(self._name_indexes)}.yaml"
        path.write_text(yaml.safe_dump_all(manifests))
        return path

    def run_cli(self, *arguments: object) -> None:
        program = Path(sys.executable).with_name("stateshift")
        env = {**os.environ, **self.minio.credentials, "STATESHIFT_PASSPHRASE": PASSPHRASE}
        result = subprocess.run([program, *map(str, arguments)], env=env, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stdout + result.stderr)

    def restart_operator(self) -> None:
        self.operator.kill()
        self.operator.start()

    def get_memory_mb(self, field: str = "VmRSS") -> float:
        """Return the operator's resident memory, or its peak if `field` is VmHWM."""
        lines = Path(f"/proc/{self.operator.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    def get_cpu_seconds(self) -> float:
        return sum(psutil.Process(self.operator.process.pid).cpu_times()[:2])

    def _watch_resources(self, plural: str) -> None:
        url = f"{self.cluster.url}/apis/{API_VERSION}/{plural}?watch=true"
        pool, headers = (
            PoolManager(ca_certs=str(self.cluster.ca_path)),
            {"Authorization": f"Bearer {self.cluster.token}"},
        )
        while True:  # The server drops a watch that falls behind.
            with suppress(HTTPError, ValueError, KeyError):
                for line in pool.request("GET", url, headers=headers, preload_content=False, retries=0):
                    self._record_if_finished(json.loads(line)["object"])
            time.sleep(0.1)

    def _record_if_finished(self, resource: Manifest) -> None:
        conditions = {condition["type"]: condition for condition in resource["status"].get("conditions", ())}
        if conditions and conditions["Finished"]["status"] == "True":
            with self._changed:
                self._ready_conditions[resource["metadata"]["name"]] = conditions["Ready"]
                self._changed.notify_all()


@contextmanager
def start_environment() -> Iterator[BenchmarkEnvironment]:
    servers.isolate_environment()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as exit_stack:
        yield BenchmarkEnvironment(Path(directory), exit_stack)
