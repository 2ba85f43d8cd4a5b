"""Leader election with a Lease. It only prevents duplicate work; conditional writes are what protect state.

No two clocks are compared. A standby acquires a Lease that it has observed unchanged for the full lease duration.
A leader stops acting before that duration has elapsed since its last renewal, even if its process was suspended.
"""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime

from stateshift.controller.controller import Controller
from stateshift.core.concurrency import run_in_background
from stateshift.kube.client import KubeClient, KubeError, KubeObject, ObjectKey

_RETRY_PERIOD_SECONDS = 0.5

_log = logging.getLogger(__name__)


class LeaderElector:
    def __init__(self, kube: KubeClient, key: ObjectKey, lease_seconds: int) -> None:
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._kube = replace(kube, timeout=lease_seconds / 4)
        self._key = key
        self._lease_seconds = lease_seconds
        self._renew_deadline = 0.0
        self._observed_version, self._observed_at = "", 0.0

    def is_leader(self) -> bool:
        return time.monotonic() < self._renew_deadline

    @contextmanager
    def run_election(self, controller: Controller) -> Iterator[None]:
        """Notify `controller` whenever leadership changes, and release the Lease on exit."""
        try:
            with run_in_background(lambda stop_event: self._run_renew_loop(controller, stop_event)):
                yield
        finally:
            self._release_lease()

    def _run_renew_loop(self, controller: Controller, stop_event: threading.Event) -> None:
        is_leader, last_error, delay_seconds = False, "", 0.0
        while not stop_event.wait(delay_seconds):
            try:
                self._try_acquire_or_renew()
                last_error, delay_seconds = "", self._lease_seconds / 5 if self.is_leader() else _RETRY_PERIOD_SECONDS
            except KubeError as error:
                if error.status != 409 and str(error) != last_error:
                    _log.warning("%s could not be acquired or renewed. %s", self._key, error)
                last_error, delay_seconds = str(error), _RETRY_PERIOD_SECONDS
            if is_leader != self.is_leader():
                is_leader = not is_leader
                transition = "leads" if is_leader else "no longer leads"
                _log.info("This replica %s.", transition, extra={"identity": self._identity})
                (controller.on_started_leading if is_leader else controller.on_stopped_leading)()

    def _try_acquire_or_renew(self) -> None:
        started_at = time.monotonic()
        lease = self._kube.get(self._key)
        if lease is None:
            metadata = {"namespace": self._key.namespace, "name": self._key.name}
            lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
            self._kube.create(lease | {"spec": self._build_spec({"leaseTransitions": -1})})
        elif self._can_acquire(lease):
            self._kube.replace(lease | {"spec": self._build_spec(lease.get("spec", {}))})
        else:
            self._renew_deadline = 0
            return
        self._renew_deadline = started_at + 0.8 * self._lease_seconds

    def _can_acquire(self, lease: KubeObject) -> bool:
        spec, version = lease.get("spec", {}), lease["metadata"]["resourceVersion"]
        if version != self._observed_version:
            self._observed_version, self._observed_at = version, time.monotonic()
        is_expired = time.monotonic() - self._observed_at > spec.get("leaseDurationSeconds", self._lease_seconds)
        return is_expired or spec.get("holderIdentity") in (None, "", self._identity)

    def _build_spec(self, spec: KubeObject) -> KubeObject:
        timestamp = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        if spec.get("holderIdentity") != self._identity:
            spec = spec | {"acquireTime": timestamp, "leaseTransitions": spec.get("leaseTransitions", 0) + 1}
        renewal = {"leaseDurationSeconds": self._lease_seconds, "renewTime": timestamp}
        return spec | renewal | {"holderIdentity": self._identity}

    def _release_lease(self) -> None:
        self._renew_deadline = 0
        with suppress(KubeError):  # A Lease that cannot be released expires.
            lease = self._kube.get(self._key)
            if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                self._kube.replace(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
