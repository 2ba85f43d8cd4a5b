"""A summary of each watched resource.

The cache lags behind the API server, so it only decides what to reconcile. A reconciler reads the live object.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from sys import intern
from typing import ClassVar

from stateshift.api.model import RunRef
from stateshift.api.reasons import Reason
from stateshift.api.refactor import StateRefactor
from stateshift.controller import finalizers
from stateshift.controller.status import RETRIED_REASONS, StorePin, get_conditions, get_store_pin, is_status_current
from stateshift.core.changes import RunId, Stack
from stateshift.core.errors import RetryableError, RunError
from stateshift.executor.record import Record
from stateshift.jobs.ordering import Footprint, Peer, RunSummary
from stateshift.kube.client import KubeObject, ObjectKey

_REASONS = {reason.value: reason for reason in Reason}
_LOCATION_FIELDS = ("bucket", "prefix", "region", "endpoint")
# Covers the one-second resolution of Kubernetes timestamps, and the time that a client takes between two resources.
_CONCURRENCY_WINDOW = timedelta(seconds=5)


def get_object_key(run: RunId) -> ObjectKey:
    return ObjectKey(run.kind, run.namespace, run.name)


@dataclass(frozen=True, slots=True)
class CacheEntry:
    uid: str
    generation: int
    store_name: str
    undo_target_name: str | None
    reason: Reason | None
    """None until the status describes this generation."""
    is_finished: bool
    retry_annotation: str | None
    has_finalizer: bool
    open_run_start_times: tuple[datetime, ...]
    """For a run: the start of its own open run. For a store: the start of each run in `status.openRuns`."""
    created_at: datetime
    finished_at: datetime | None
    stack_name: str
    depends_on: tuple[RunRef, ...]
    has_skipped_moves: bool
    pinned_store: StorePin | None
    states: tuple[Stack, ...] | None
    """The states against which the sweep verifies a finished run. None if the run's own reconcile is responsible."""
    has_legacy_status: bool
    """Whether release 0.1.0 wrote the status, which then lists no states."""
    is_deployed: bool | None
    store_location: tuple[str | None, ...]
    """For a store: the fields that decide which states its stack names resolve to."""

    @staticmethod
    def from_object(obj: KubeObject) -> "CacheEntry":
        metadata, spec, status = obj["metadata"], obj["spec"], obj.get("status", {})
        conditions = get_conditions(obj) if is_status_current(obj) else {}
        open_run = finalizers.get_open_run(obj)
        listed_start_times = (datetime.fromisoformat(run["since"]) for run in status.get("openRuns", ()))
        is_finished = conditions.get("Finished", {}).get("status") == "True"
        states = status.get("states") if conditions else None
        return CacheEntry(
            uid=metadata["uid"],
            generation=metadata["generation"],
            store_name=intern(spec.get("storeRef", metadata)["name"]),
            undo_target_name=spec.get("undo", {}).get("name"),
            reason=_REASONS.get(conditions.get("Ready", {}).get("reason", "")),
            is_finished=is_finished,
            retry_annotation=finalizers.get_retry_annotation(obj),
            has_finalizer=open_run is not None,
            open_run_start_times=(open_run.opened_at,) if open_run else tuple(listed_start_times),
            created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
            finished_at=datetime.fromisoformat(conditions["Finished"]["lastTransitionTime"]) if is_finished else None,
            stack_name=intern(spec.get("stack", "")),
            depends_on=tuple(RunRef.model_construct(**reference) for reference in spec.get("dependsOn", ())),
            has_skipped_moves=bool(status.get("plan", {}).get("counts", {}).get("skipped")),
            pinned_store=get_store_pin(obj),
            states=None if states is None else tuple(Stack(ref["stack"], ref.get("store", "")) for ref in states),
            has_legacy_status="storeName" not in status,
            is_deployed={"True": True, "False": False}.get(conditions.get("Deployed", {}).get("status", "")),
            store_location=(spec["tool"], *map(spec.get("s3", {}).get, _LOCATION_FIELDS)) if "tool" in spec else (),
        )

    @property
    def spec_version(self) -> tuple[str, int]:
        return self.uid, self.generation

    @property
    def is_ready(self) -> bool:
        return self.reason in (Reason.APPLIED, Reason.REACHABLE)

    @property
    def is_terminal(self) -> bool:
        """Whether the run needs no reconcile of its own until a user changes something."""
        is_final = self.states is not None or (self.is_finished and self.reason not in RETRIED_REASONS)
        return is_final and self.retry_annotation is None and not self.has_finalizer

    @property
    def is_verified_by_sweep(self) -> bool:
        is_legacy_applied = self.has_legacy_status and self.reason is Reason.APPLIED
        return self.is_terminal and (self.states is not None or is_legacy_applied)

    def needs_reconcile(self, previous: "CacheEntry | None") -> bool:
        """Return False for events that the operator's own writes caused, which would otherwise bypass the backoff."""
        return not self.is_terminal and (
            previous is None
            or previous.is_terminal
            or previous.spec_version != self.spec_version
            or self.retry_annotation not in (None, previous.retry_annotation)
        )


class ObjectCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[ObjectKey, CacheEntry] = {}
        self._runs_by_store: dict[tuple[str, str], dict[ObjectKey, CacheEntry]] = defaultdict(dict)
        # These two indexes, by namespace, avoid scanning terminal runs.
        self._active_runs: dict[str, dict[ObjectKey, CacheEntry]] = defaultdict(dict)
        self._waiting_dependents: dict[str, dict[ObjectKey, CacheEntry]] = defaultdict(dict)
        self._footprints: dict[ObjectKey, Footprint] = {}
        self._dirty_keys: set[ObjectKey] = set()

    def get(self, key: ObjectKey) -> CacheEntry | None:
        return self._entries.get(key)

    def put(self, key: ObjectKey, entry: CacheEntry) -> None:
        with self._lock:
            previous = self._entries.get(key)
            if previous and (previous.uid, previous.store_name) != (entry.uid, entry.store_name):
                self._remove_from_store_index(key, previous)
            self._entries[key] = entry
            if key.kind == "StateStore":
                return
            self._runs_by_store[key.namespace, entry.store_name][key] = entry
            for index, is_eligible in ((self._active_runs, True), (self._waiting_dependents, bool(entry.depends_on))):
                if is_eligible and not entry.is_terminal:
                    index[key.namespace][key] = entry
                else:
                    index[key.namespace].pop(key, None)

    def delete(self, key: ObjectKey, uid: str) -> None:
        with self._lock:
            if (entry := self._entries.get(key)) and entry.uid == uid:
                del self._entries[key]
                self._active_runs[key.namespace].pop(key, None)
                self._waiting_dependents[key.namespace].pop(key, None)
                self._remove_from_store_index(key, entry)

    def _remove_from_store_index(self, key: ObjectKey, entry: CacheEntry) -> None:
        self._runs_by_store[key.namespace, entry.store_name].pop(key, None)
        self._footprints.pop(key, None)

    def list_entries(self) -> dict[ObjectKey, CacheEntry]:
        with self._lock:
            return dict(self._entries)

    def list_runs(self, namespace: str, store_name: str) -> dict[ObjectKey, CacheEntry]:
        with self._lock:
            return dict(self._runs_by_store.get((namespace, store_name), {}))

    def list_active_runs(self, namespace: str) -> dict[ObjectKey, CacheEntry]:
        """Return the runs that are not terminal."""
        with self._lock:
            return dict(self._active_runs[namespace])

    def list_waiting_dependents(self, namespace: str) -> dict[ObjectKey, CacheEntry]:
        """Return the runs with `dependsOn` that are not terminal."""
        with self._lock:
            return dict(self._waiting_dependents[namespace])

    def list_undo_targets(self, key: ObjectKey, undo: CacheEntry) -> list[CacheEntry]:
        """Return the runs, of either kind, that `spec.undo.name` of the StateRollback `key` can refer to."""
        name = undo.undo_target_name or ""
        target_keys = {ObjectKey(kind, key.namespace, name) for kind in ("StateRefactor", "StateRollback")} - {key}
        return [entry for entry in map(self.get, target_keys) if entry and entry.store_name == undo.store_name]

    def get_footprint(self, key: ObjectKey) -> Footprint | None:
        return self._footprints.get(key)

    def put_footprint(self, key: ObjectKey, footprint: Footprint) -> None:
        """Cache the footprint of a committed run until its resource is deleted."""
        with self._lock:
            if key in self._entries:
                self._footprints[key] = footprint

    def mark_dirty(self, key: ObjectKey) -> None:
        """Record that the status of `key` may be stale, even if the run is terminal."""
        with self._lock:
            self._dirty_keys.add(key)

    def pop_dirty(self, key: ObjectKey) -> bool:
        with self._lock:
            is_dirty = key in self._dirty_keys
            self._dirty_keys.discard(key)
            return is_dirty


@dataclass(frozen=True)
class ClusterCatalog:
    """Serves `jobs.ordering` from the cache. `Controller.on_update` requeues a waiting run when the cache changes."""

    unmet_dependency_error: ClassVar[type[RunError]] = RetryableError

    cache: ObjectCache
    planned_run: CacheEntry

    def get_summary(self, run: RunId) -> RunSummary | None:
        entry = self.cache.get(get_object_key(run))
        return RunSummary(entry.reason, entry.depends_on, entry.pinned_store is not None) if entry else None

    def list_peers(self, request: StateRefactor, read_record: Callable[[RunId], Record | None]) -> Iterator[Peer]:
        window_start = self.planned_run.created_at - _CONCURRENCY_WINDOW
        for key, entry in self.cache.list_runs(request.metadata.namespace, self.planned_run.store_name).items():
            is_stalled = entry.is_finished and not entry.is_ready
            if key.kind != request.kind or key.name == request.metadata.name or is_stalled:
                continue
            is_concurrent = entry.finished_at is None or entry.finished_at >= window_start
            if not (is_concurrent or entry.has_skipped_moves):
                continue
            footprint = self.cache.get_footprint(key)
            if footprint is None and entry.is_ready and (record := read_record(RunId(*key))) and record.commit:
                footprint = Footprint.from_record(record)
                self.cache.put_footprint(key, footprint)
            if footprint:
                yield Peer(footprint, is_concurrent)
