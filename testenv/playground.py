"""An API server, MinIO and the operator on loopback, with a real cdkd state loaded: `make playground`."""

import json
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from testenv import servers
from testenv.operator import OperatorProcess
from testenv.proxy import Proxy, start_proxy
from testenv.servers import REGION, ROOT, AwsServer, Cluster

BUCKET = "shop-state"
STACKS = ("ShopApi", "ShopData")


@dataclass(frozen=True)
class Playground:
    directory: Path
    cluster: Cluster
    minio: AwsServer
    proxy: Proxy
    """The proxy between the operator and MinIO."""
    operator: OperatorProcess

    def read_json(self, key: str) -> Any:
        return json.load(self.minio.s3.get_object(Bucket=BUCKET, Key=key)["Body"])

    def add_store(self, name: str, **spec_overrides: Any) -> None:
        """Apply the example's StateStore with the proxy as its endpoint, and save it as NAME.yaml for the CLI."""
        store = yaml.safe_load((ROOT / "examples/cdkd/store.yaml").read_text())
        store["metadata"]["name"] = name
        store["spec"] |= spec_overrides
        store["spec"]["s3"]["endpoint"] = self.proxy.url
        path = self.directory / f"{name}.yaml"
        path.write_text(yaml.safe_dump(store))
        self.cluster.run_kubectl("apply", "-f", str(path))
        self.cluster.run_kubectl("wait", "--for=condition=Ready", f"statestore/{name}")


def get_state_key(stack: str) -> str:
    return f"cdkd/{stack}/{REGION}/state.json"


@contextmanager
def start_playground() -> Iterator[Playground]:
    """Start the servers in a temporary directory. Stop them and delete it on exit, including on Ctrl-C and SIGTERM."""
    servers.isolate_environment()
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="stateshift-")))
        minio = exit_stack.enter_context(servers.start_minio(directory))
        cluster = exit_stack.enter_context(servers.start_cluster(directory))
        proxy = exit_stack.enter_context(start_proxy(minio.url))
        cluster.install_crds()
        secret_flags = (f"--from-literal={name}={value}" for name, value in minio.credentials.items())
        cluster.run_kubectl("create", "secret", "generic", "aws", *secret_flags)
        minio.create_bucket(BUCKET)
        for name in STACKS:
            body = (ROOT / f"tests/data/cdkd/{name}.json").read_bytes()
            minio.s3.put_object(Bucket=BUCKET, Key=get_state_key(name), Body=body, ContentType="application/json")
        flags = (f"--allow-endpoint={url}" for url in (proxy.url, minio.url))
        operator = exit_stack.enter_context(OperatorProcess(directory, cluster.kubeconfig, *flags))
        playground = Playground(directory, cluster, minio, proxy, operator)
        playground.add_store("shop")
        yield playground


def _format_instructions(playground: Playground) -> str:
    variables = {"KUBECONFIG": playground.cluster.kubeconfig, **playground.minio.credentials}
    variables |= {"AWS_REGION": REGION, "AWS_ENDPOINT_URL": playground.minio.url}
    exports = "\n".join(f"  export {name}={shlex.quote(str(value))}" for name, value in variables.items())
    path = shlex.quote(f"{Path(sys.executable).parent}:{ROOT / '.tools/bin'}")
    return f"""
The StateStore `shop` holds the cdkd stacks {" and ".join(STACKS)}. In another terminal:

  export PATH={path}:"$PATH"
{exports}
  unset AWS_PROFILE AWS_SESSION_TOKEN

  stateshift plan -f {playground.directory}/shop.yaml examples/cdkd/rename.yaml
  kubectl apply -f examples/cdkd/rename.yaml
  kubectl get stateshift

The operator's log is {playground.operator.log}, and its metrics are at {playground.operator.url}/metrics.
Ctrl-C stops everything and removes it."""


if __name__ == "__main__":
    print("Starting etcd, kube-apiserver, MinIO and the operator on loopback.", flush=True)
    with suppress(KeyboardInterrupt), start_playground() as playground:
        print(_format_instructions(playground), flush=True)
        signal.pause()
