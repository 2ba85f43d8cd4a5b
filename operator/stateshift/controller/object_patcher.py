"""Writes the status, finalizer and Events of one resource during a reconcile.

A patch addresses an object by name, and the name may have passed to another object, or the object to another worker.
Each patch is therefore conditional on the resourceVersion, and is retried only after an unrelated change.
"""

import logging
from collections.abc import Callable, Iterator

from stateshift.api.model import API_VERSION
from stateshift.controller import finalizers, logs
from stateshift.controller.status import format_current_time, get_conditions
from stateshift.kube.client import KubeClient, KubeError, KubeObject, ObjectKey

_MAX_ATTEMPTS = 5
_MAX_EVENT_MESSAGE_LENGTH = 1024

_event_log = logging.getLogger("stateshift.controller.events")  # docs/metrics.md shows this logger name.


class StaleObjectError(Exception):
    """The object has changed since it was read, or this replica is no longer the leader."""


class ObjectPatcher:
    """Every method that patches the object raises StaleObjectError or KubeError if it cannot."""

    def __init__(self, kube: KubeClient, obj: KubeObject, is_leader: Callable[[], bool]) -> None:
        self.key = ObjectKey.from_object(obj)
        self._original = obj
        self.obj = obj
        """The object after the latest patch."""
        self.is_deleting = "deletionTimestamp" in obj["metadata"]
        self._kube = kube
        self._is_leader = is_leader
        self._status = obj.get("status")

    def add_finalizer(self, store_id: str | None = None) -> None:
        """Add the finalizer, or `store_id` to its annotation. A spec edit or a deletion makes a new finalizer fail."""
        if not self._is_leader():
            raise StaleObjectError
        open_run = finalizers.get_open_run(self.obj)
        if open_run is None or (store_id and open_run.store_id is None):
            for obj in self._iterate_attempts(require_same_generation=open_run is None):
                if self._try_patch_metadata(obj, finalizers.build_add_patch(obj, store_id)):
                    return

    def remove_finalizer(self) -> None:
        if finalizers.get_open_run(self.obj):
            for obj in self._iterate_attempts():
                if self._try_patch_metadata(obj, finalizers.build_remove_patch(obj)):
                    return

    def remove_retry_annotation(self) -> None:
        for obj in self._iterate_attempts():
            if self._try_patch_metadata(obj, {"annotations": {finalizers.RETRY_ANNOTATION: None}}):
                return

    def patch_status(self, status: KubeObject) -> None:
        if status == self._status:
            return
        for obj in self._iterate_attempts(require_same_generation=True):
            if obj.get("status") != self._status:
                raise StaleObjectError
            operations = [
                {"op": "replace", "path": "/metadata/resourceVersion", "value": obj["metadata"]["resourceVersion"]},
                {"op": "add", "path": "/status", "value": status},
            ]
            if self._try_patch(operations, "status"):
                self._status = self.obj["status"]
                return

    def finalize_status(self, status: KubeObject) -> bool:
        """Write `status`. If Ready has a new reason or generation, record an Event and return True."""
        self.patch_status(status)
        previous, current = (get_conditions(obj).get("Ready", {}) for obj in (self._original, self.obj))
        if all(previous.get(field) == current[field] for field in ("reason", "observedGeneration")):
            return False
        self.record_event(current["reason"], current["message"], is_warning="Stalled" in get_conditions(self.obj))
        return True

    def record_nothing_undone(self) -> None:
        """Warn that deleting a StateRefactor does not undo it, because users revert a commit and expect that."""
        if self.key.kind == "StateRefactor":
            message = (
                f"Deleting {self.key} undid nothing: its changes remain in state, so the old code is not safe to "
                f"deploy. To revert them, apply a StateRollback with `undo: {{name: {self.key.name}}}`."
            )
            with logs.bind_object(self.key):
                self.record_event("NothingUndone", message, is_warning=True)

    def record_event(self, reason: str, message: str, *, is_warning: bool = False) -> None:
        """Log `message` and create an Event. Events are best effort, so a failure is only logged."""
        (kind, namespace, name), timestamp = self.key, format_current_time()
        reference = {"apiVersion": API_VERSION, "kind": kind, "namespace": namespace, "name": name}
        _event_log.log(logging.WARNING if is_warning else logging.INFO, "%s", message, extra={"reason": reason})
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": namespace, "generateName": f"{name[:48].rstrip('.-')}-"},
            "involvedObject": reference | {"uid": self.obj["metadata"]["uid"]},
            "type": "Warning" if is_warning else "Normal",
            "reason": reason,
            "message": message[:_MAX_EVENT_MESSAGE_LENGTH],
            "source": {"component": "stateshift"},
            "firstTimestamp": timestamp,
            "lastTimestamp": timestamp,
            "count": 1,
        }
        try:
            self._kube.create(event)
        except KubeError as error:
            _event_log.info("An Event could not be created. %s", error)

    def _iterate_attempts(self, *, require_same_generation: bool = False) -> Iterator[KubeObject]:
        """Yield the object to patch, reading it again after each conflict, and finally raise StaleObjectError."""
        expected, fields = self._original["metadata"], ("uid", "generation") if require_same_generation else ("uid",)
        obj: KubeObject | None = self.obj
        for _ in range(_MAX_ATTEMPTS):
            if not (obj and self._is_leader() and all(obj["metadata"][field] == expected[field] for field in fields)):
                break
            yield obj
            obj = self._kube.get(self.key)
        raise StaleObjectError

    def _try_patch_metadata(self, obj: KubeObject, metadata: KubeObject) -> bool:
        return self._try_patch({"metadata": metadata | {"resourceVersion": obj["metadata"]["resourceVersion"]}})

    def _try_patch(self, patch: KubeObject | list[KubeObject], subresource: str = "") -> bool:
        try:
            self.obj = self._kube.patch(self.key, patch, subresource)
        except KubeError as error:
            if error.status in (404, 409):
                return False
            raise
        return True
