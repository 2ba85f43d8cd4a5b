"""The operator process: startup checks, watches, leader election, HTTP probes and graceful shutdown."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from stateshift import __version__
from stateshift.api.kinds import KINDS
from stateshift.controller import logs
from stateshift.controller.context import ControllerOptions
from stateshift.controller.controller import Controller
from stateshift.controller.handlers import run_watches
from stateshift.controller.leader_election import LeaderElector
from stateshift.controller.memory_limiter import configure_allocator
from stateshift.kube.client import KubeClient, KubeError, ObjectKey

_log = logging.getLogger(__name__)


class StartupError(Exception):
    """The operator cannot start. The message is safe to print."""


@dataclass(frozen=True)
class ManagerOptions:
    controller_options: ControllerOptions
    namespaces: Sequence[str] | None
    """None means all namespaces. Empty means the namespace of the kubeconfig context or of the pod."""
    context: str | None
    listen_address: tuple[str, int] | None
    lease_name: str | None
    """NAME or NAMESPACE/NAME. None disables leader election."""
    lease_seconds: int
    log_level: str


class _ShutdownEvent(threading.Event):
    """Set on SIGTERM or SIGINT, or when a thread dies, since the operator would then appear healthy but not work."""

    def __init__(self) -> None:
        super().__init__()
        self.is_signaled = False
        threading.excepthook = self._on_thread_exception
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._on_signal)

    def wait_for_shutdown(self) -> None:
        # Poll, because a signal that is delivered to another thread is handled only when the main thread wakes.
        while not (self.is_signaled or self.wait(0.1)):
            pass
        self.set()

    def _on_signal(self, *_: object) -> None:
        self.is_signaled = True  # Calling `set` here could deadlock on the lock that the interrupted `wait` holds.

    def _on_thread_exception(self, arguments: threading.ExceptHookArgs) -> None:
        logs.log_uncaught_exception(*arguments[:3])
        self.set()


def run_manager(options: ManagerOptions) -> bool:
    """Run the operator. Return True if a signal stopped it, and False if it failed."""
    logs.configure_logging(options.log_level)
    configure_allocator()
    try:
        kube = KubeClient.connect(context=options.context)
        namespaces = () if options.namespaces is None else options.namespaces or (kube.namespace,)
        _require_crds(kube, namespaces)
        elector = _create_leader_elector(kube, options)
    except KubeError as error:
        raise StartupError(str(error)) from None
    controller = Controller(kube, options.controller_options, elector.is_leader if elector else lambda: True)
    ready_event, shutdown_event = threading.Event(), _ShutdownEvent()
    if options.listen_address:
        registry = controller.context.metrics.registry
        serve_probes(*options.listen_address, registry, lambda: ready_event.is_set() and not shutdown_event.is_set())

    def watch_until_shutdown() -> None:
        try:
            run_watches(controller, options.context, namespaces, ready_event, shutdown_event)
        except Exception as error:
            _log.error("The watches have failed. Check the API server, the CRDs and RBAC.", exc_info=error)
        finally:
            shutdown_event.set()

    watch_thread = threading.Thread(target=watch_until_shutdown, name="watches", daemon=True)
    watch_thread.start()
    _log.info("stateshift %s watches %s.", __version__, ", ".join(namespaces) or "every namespace")
    with ExitStack() as exit_stack:
        if elector:
            exit_stack.enter_context(elector.run_election(controller))
        else:
            controller.on_started_leading()
        shutdown_event.wait_for_shutdown()
        _log.info("Stopping after the active runs have finished their writes.")
        controller.close()
    watch_thread.join(timeout=5)
    return shutdown_event.is_signaled


def _require_crds(kube: KubeClient, namespaces: Sequence[str]) -> None:
    """Fail if a CRD is missing. kopf would only log one warning, appear healthy, and never watch the kind."""
    for namespace in namespaces or (None,):
        for kind in KINDS:
            try:
                next(kube.list_objects(kind, namespace, page_size=1), None)
            except KubeError as error:
                if error.status == 404:
                    raise StartupError(f"The cluster has no {kind}. Run `kubectl apply -f crds/` first.") from None
                raise


def _create_leader_elector(kube: KubeClient, options: ManagerOptions) -> LeaderElector | None:
    if options.lease_name is None:
        return None
    namespace, _, name = options.lease_name.rpartition("/")
    key = ObjectKey("Lease", namespace or kube.namespace, name)
    kube.get(key)  # Fail early: a replica that may not read the Lease would remain a standby indefinitely.
    return LeaderElector(kube, key, options.lease_seconds)


def get_default_probe_address() -> str:
    """Return loopback, or in a pod the wildcard address, because the kubelet may connect over IPv4 or IPv6."""
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        return "127.0.0.1"
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def serve_probes(address: str, port: int, registry: CollectorRegistry, is_ready: Callable[[], bool]) -> None:
    """Serve `/metrics`, `/readyz` and `/healthz`, which checks nothing because a failed watch ends the process."""

    class ProbeHandler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:  # noqa: N802
            path = urlsplit(self.path).path
            if path == "/metrics":
                super().do_GET()
            elif path == "/healthz" or (path == "/readyz" and is_ready()):
                self._send_status(HTTPStatus.OK)
            else:
                self._send_status(HTTPStatus.SERVICE_UNAVAILABLE if path == "/readyz" else HTTPStatus.NOT_FOUND)

        def _send_status(self, status: HTTPStatus) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{status.phrase}\n".encode())

    class ProbeServer(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET

        def server_bind(self) -> None:
            if self.address_family == socket.AF_INET6:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            super().server_bind()

        def handle_error(self, *_: object) -> None:
            """Ignore client disconnects. The default implementation prints a traceback into the JSON log."""

    try:
        server = ProbeServer((address, port), ProbeHandler.factory(registry))
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}:{port} ({error.strerror}). Check --metrics-port.") from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="probes", daemon=True).start()
