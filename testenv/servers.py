"""MinIO, moto and a Kubernetes control plane, each on loopback and managed by a context manager."""

import os
import secrets
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
import yaml

ROOT = Path(__file__).parent.parent
REGION = "us-east-1"
ACCESS_KEY, SECRET_KEY = "stateshift", "loopback-only"


def isolate_environment() -> None:
    """Prevent this process and its children from using the user's AWS account, cluster or the internet."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "TF_", "STATESHIFT_", "KUBERNETES_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:1",  # A client without an explicit endpoint fails immediately.
        CHECKPOINT_DISABLE="1",
        KUBECONFIG=os.devnull,
        NO_PROXY="127.0.0.1",
    )


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(predicate: Callable[[], Any], description: str, timeout_seconds: float = 60) -> Any:
    """Poll `predicate` and return its first truthy result. Raise TimeoutError after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}")
        time.sleep(0.02)
    return result


@contextmanager
def start_process(
    command: Sequence[str], log_path: Path, env: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` with its output appended to `log_path`, and kill it on exit."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env={**os.environ, **env}
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_url(
    process: subprocess.Popen[bytes], log_path: Path, url: str, token: str = "", ca_path: Path | None = None
) -> None:
    def is_ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{process.args} exited:\n{log_path.read_text()[-2000:]}")
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
        with suppress(OSError):
            context = ssl.create_default_context(cafile=ca_path) if ca_path else None
            return urllib.request.urlopen(request, timeout=5, context=context).status == 200
        return False

    wait_until(is_ready, url, 120)


@dataclass(frozen=True)
class AwsServer:
    url: str

    @property
    def credentials(self) -> dict[str, str]:
        return {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}

    @cached_property
    def s3(self) -> Any:
        return self.create_client("s3")

    def create_client(self, service: str, region: str = REGION) -> Any:
        return boto3.client(
            service, region, endpoint_url=self.url, aws_access_key_id=ACCESS_KEY, aws_secret_access_key=SECRET_KEY
        )

    def create_bucket(self, name: str | None = None, *, versioned: bool = True) -> str:
        name = name or f"state-{secrets.token_hex(6)}"
        self.s3.create_bucket(Bucket=name)
        if versioned:
            self.s3.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
        return name


@contextmanager
def start_minio(directory: Path) -> Iterator[AwsServer]:
    address, log_path = f"127.0.0.1:{find_free_port()}", directory / "minio.log"
    env = {
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
    }
    command = ["minio", "server", f"--address={address}", f"--certs-dir={directory}/certs", f"{directory}/s3"]
    with start_process(command, log_path, env) as process:
        wait_for_url(process, log_path, f"http://{address}/minio/health/cluster")
        yield AwsServer(f"http://{address}")


@contextmanager
def start_moto(directory: Path) -> Iterator[AwsServer]:
    port, log_path = find_free_port(), directory / "moto.log"
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    with start_process(command, log_path, {"MOTO_IAM_LOAD_MANAGED_POLICIES": "true"}) as process:
        wait_for_url(process, log_path, f"http://127.0.0.1:{port}/moto-api/")
        yield AwsServer(f"http://127.0.0.1:{port}")


class Cluster:
    """etcd and kube-apiserver. There is no kubelet, so no pod runs."""

    def __init__(self, directory: Path, etcd_url: str) -> None:
        self.directory = directory
        self.url = f"https://127.0.0.1:{find_free_port()}"
        self.ca_path = directory / "apiserver.crt"
        self.token = secrets.token_hex(16)
        self.kubeconfig = self.create_kubeconfig(self.token)
        self._etcd_url = etcd_url
        self._apiserver = ExitStack()

    def start(self) -> None:
        directory, log_path = self.directory, self.directory / "apiserver.log"
        (directory / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        options = {
            "etcd-servers": self._etcd_url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.url.rpartition(":")[2],
            "cert-dir": directory,
            "token-auth-file": directory / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": directory / "apiserver.key",
            "service-account-signing-key-file": directory / "apiserver.key",
            "service-cluster-ip-range": "10.0.0.0/24",
            "endpoint-reconciler-type": "none",
        }
        command = ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())]
        process = self._apiserver.enter_context(start_process(command, log_path))
        for path in ("readyz", "api/v1/namespaces/default"):
            wait_for_url(process, log_path, f"{self.url}/{path}", self.token, self.ca_path)

    def stop(self) -> None:
        """Stop only the API server. etcd keeps its data for the next `start`."""
        self._apiserver.close()

    def create_kubeconfig(self, token: str, namespace: str = "default") -> Path:
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testenv",
            "clusters": [
                {"name": "testenv", "cluster": {"server": self.url, "certificate-authority": str(self.ca_path)}}
            ],
            "users": [{"name": "user", "user": {"token": token}}],
            "contexts": [
                {"name": "testenv", "context": {"cluster": "testenv", "user": "user", "namespace": namespace}}
            ],
        }
        path = self.directory / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(yaml.safe_dump(config))
        return path

    def run_kubectl(
        self, *arguments: str, stdin: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        command = ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.directory}/cache", *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        if check and result.returncode:
            raise RuntimeError(f"kubectl {' '.join(arguments)} failed: {result.stderr}")
        return result

    def install_crds(self) -> None:
        self.run_kubectl("apply", "--server-side", "-f", str(ROOT / "crds"))
        self.run_kubectl("wait", "--for=condition=Established", "--timeout=60s", "-f", str(ROOT / "crds"))


@contextmanager
def start_cluster(directory: Path) -> Iterator[Cluster]:
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    command = [
        "etcd",
        f"--data-dir={directory}/etcd",
        "--unsafe-no-fsync",
        f"--listen-client-urls={client_url}",
        f"--advertise-client-urls={client_url}",
        f"--listen-peer-urls={peer_url}",
        f"--initial-advertise-peer-urls={peer_url}",
        f"--initial-cluster=default={peer_url}",
    ]
    with start_process(command, directory / "etcd.log"):
        control_plane = Cluster(directory, client_url)
        try:
            control_plane.start()
            yield control_plane
        finally:
            control_plane.stop()
