"""The kopf handlers. kopf maintains the watches and delivers events; it writes nothing to the cluster.

The handlers only update the cache and the work queue. kopf's change handlers are not used, because a reconcile must
also start when another resource changes, runs only on the leader, and must finish its writes during a shutdown.
"""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

import kopf
from kubernetes.client.rest import should_bypass_proxies

from stateshift.api.kinds import KINDS
from stateshift.api.model import GROUP, VERSION
from stateshift.controller.controller import Controller
from stateshift.kube.client import KubeClient

_REGISTRY = kopf.OperatorRegistry()


@kopf.on.event(GROUP, VERSION, KINDS["StateStore"].plural, id="stores", registry=_REGISTRY)
@kopf.on.event(GROUP, VERSION, KINDS["StateRefactor"].plural, id="refactors", registry=_REGISTRY)
@kopf.on.event(GROUP, VERSION, KINDS["StateRollback"].plural, id="rollbacks", registry=_REGISTRY)
async def handle_event(event: Any, resource: kopf.Resource, memo: Any, **_: Any) -> None:
    """Pass a watch event to the controller. This runs on the event loop, so it must not block."""
    controller: Controller = memo.controller
    obj = {"kind": resource.kind} | event["object"]
    if event["type"] == "DELETED":
        controller.on_delete(obj)
    else:
        controller.on_update(obj)


@kopf.on.login(registry=_REGISTRY)
def load_credentials(memo: Any, **_: Any) -> kopf.ConnectionInfo:
    """Load the kubeconfig on every call, because kopf logs in again when a token has been rotated."""
    configuration = KubeClient.connect(context=memo.kube_context).api_client.configuration
    scheme, _separator, token = (configuration.get_api_key_with_prefix("BearerToken") or "").rpartition(" ")
    bypasses_proxy = should_bypass_proxies(configuration.host, configuration.no_proxy or "")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=None if bypasses_proxy else configuration.proxy,
    )


def run_watches(
    controller: Controller,
    kube_context: str | None,
    namespaces: Sequence[str],
    ready_event: threading.Event,
    stop_event: threading.Event,
) -> None:
    """Watch `namespaces`, or all if it is empty, until `stop_event` is set or a watch fails permanently."""
    asyncio.run(
        kopf.operator(
            registry=_REGISTRY,
            memo=kopf.Memo(controller=controller, kube_context=kube_context),
            settings=_create_settings(),
            standalone=True,
            identity="stateshift",  # type: ignore[arg-type]  # The default looks up an OS user, which may not exist.
            clusterwide=not namespaces,
            namespaces=namespaces,
            ready_flag=ready_event,
            stop_flag=stop_event,
        )
    )


def _create_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # Scanning for CRDs and namespaces requires a ClusterRole.
    settings.posting.enabled = False
    settings.watching.chunk_size = 500
    settings.watching.connect_timeout = 10
    settings.queueing.idle_timeout = 0.1  # kopf keeps a task for each object until it has been idle this long.
    settings.networking.error_backoffs = (0.25, 0.5, *[1] * 10, *[2] * 25)
    settings.process.ultimate_exiting_timeout = None  # The default kills a process that is finishing its writes.
    settings.persistence.diffbase_storage = _NullDiffBaseStorage()
    return settings


class _NullDiffBaseStorage(kopf.DiffBaseStorage):
    """Stops kopf from copying and comparing each object on every event, which only change handlers need."""

    def build(self, **_: Any) -> Any:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None
