"""Maps watch events to work queue keys, and keys to reconcilers. An event can be stale, so it only selects keys."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from stateshift.api.reasons import Reason
from stateshift.controller import logs
from stateshift.controller.cache import CacheEntry
from stateshift.controller.context import ControllerContext, ControllerOptions
from stateshift.controller.object_patcher import StaleObjectError
from stateshift.controller.run_reconciler import RunReconciler, StateRefactorReconciler, StateRollbackReconciler
from stateshift.controller.store_reconciler import StateStoreReconciler
from stateshift.controller.workqueue import WorkQueue
from stateshift.executor.result import RunPhase
from stateshift.kube.client import KubeClient, KubeError, KubeObject, ObjectKey

_FIRST_SWEEP_DELAY_SECONDS = 5.0  # After a restart, new runs go first and the watches list what the sweep can skip.
_RESYNC_PERIOD_SECONDS = 3600.0  # A stalled resource raises alerts, so check periodically that it still exists.
_REQUEUE_DELAY_SECONDS = 0.25
_GRACE_PERIOD_SECONDS = 0.5  # An unresponsive store must not delay a change of leader.

# The terminal errors that any edit of the run's store retries, and those that only an edit of its location retries.
_STORE_SETTING_REASONS = frozenset({Reason.WRONG_STORE, Reason.LOCK_MODE_REQUIRED})
_STORE_LOCATION_REASONS = frozenset({Reason.STACK_NOT_FOUND, Reason.INVALID_STACK, Reason.INVALID_SPEC})

_log = logging.getLogger(__name__)


class Controller:
    def __init__(self, kube: KubeClient, options: ControllerOptions, is_leader: Callable[[], bool]) -> None:
        self._is_closing = self._is_closed = False
        self._queue = WorkQueue(self._reconcile)
        self.context = ControllerContext(kube, options, lambda: is_leader() and not self._is_closed, self._queue)
        self._cache = self.context.cache
        self._reconcilers: dict[str, StateStoreReconciler | RunReconciler] = {
            "StateStore": StateStoreReconciler(self.context),
            "StateRefactor": StateRefactorReconciler(self.context),
            "StateRollback": StateRollbackReconciler(self.context),
        }
        self._first_sweep_delay = min(_FIRST_SWEEP_DELAY_SECONDS, options.sweep_seconds)
        self._event_executor = ThreadPoolExecutor(1, "events")
        self._leadership_lock = threading.Lock()

    def on_started_leading(self) -> None:
        with self._leadership_lock:
            if not self._is_closing:
                self.context.cancel_event = threading.Event()
                self._queue.resume()

    def on_stopped_leading(self) -> None:
        with self._leadership_lock:
            self._queue.pause()
            self.context.cancel_event.set()

    def close(self) -> None:
        """Wait until the active runs have finished their writes. Other active reconciles write no further status."""
        self._is_closing = True
        self.on_stopped_leading()
        self._queue.drain(_GRACE_PERIOD_SECONDS)
        self._is_closed = True

    def on_update(self, obj: KubeObject) -> None:
        """Handle an object that was listed, created or modified."""
        key, entry = ObjectKey.from_object(obj), CacheEntry.from_object(obj)
        previous = self._cache.get(key)
        self._cache.put(key, entry)
        if key.kind == "StateStore":
            self._on_store_update(key, entry, previous)
        else:
            self._on_run_update(key, entry, previous)

    def on_delete(self, obj: KubeObject) -> None:
        key, entry = ObjectKey.from_object(obj), CacheEntry.from_object(obj)
        self._cache.delete(key, entry.uid)
        self._queue.add(key)  # The reconcile releases the keyed lock and the other in-memory data of `key`.
        self._enqueue_dependents(key)
        if entry.has_finalizer or not entry.is_finished:
            self._queue.add(ObjectKey("StateStore", key.namespace, entry.store_name))
        if entry.is_ready and self.context.is_leader():
            self._event_executor.submit(self.context.create_patcher(obj).record_nothing_undone)

    def _on_run_update(self, key: ObjectKey, entry: CacheEntry, previous: CacheEntry | None) -> None:
        if previous is None or (previous.spec_version, previous.reason) != (entry.spec_version, entry.reason):
            self._enqueue_dependents(key)
        if previous is None and entry.is_verified_by_sweep:  # The store may have been deleted, or swept already.
            self._queue.add(ObjectKey("StateStore", key.namespace, entry.store_name), self._first_sweep_delay)
        if entry.needs_reconcile(previous):
            self.context.rate_limiter.forget(key)
            self._queue.add(key)
        elif entry.is_terminal and not entry.is_ready:
            self._queue.add(key, _RESYNC_PERIOD_SECONDS)

    def _enqueue_dependents(self, key: ObjectKey) -> None:
        """Requeue the runs whose `dependsOn` names `key`, and those in a cycle, which `key` may have been part of."""
        for dependent, entry in self._cache.list_waiting_dependents(key.namespace).items():
            is_named = any(reference.name == key.name for reference in entry.depends_on)
            if dependent != key and (is_named or entry.reason is Reason.DEPENDENCY_CYCLE):
                self._queue.add(dependent)

    def _on_store_update(self, key: ObjectKey, entry: CacheEntry, previous: CacheEntry | None) -> None:
        is_edited = previous is not None and previous.spec_version != entry.spec_version
        if previous is None or is_edited or entry.retry_annotation != previous.retry_annotation:
            is_restart = entry.is_ready and previous is None
            self._queue.add(key, self._first_sweep_delay if is_restart else 0)
        if previous is None or is_edited or (previous.reason and entry.is_ready and not previous.is_ready):
            for run_key in self._cache.list_active_runs(key.namespace):
                self._queue.add(run_key)
        # A standby must not queue these retries: it would run them whenever it became the leader.
        if previous and is_edited and self.context.is_leader():
            self._retry_store_errors(key, is_relocated=entry.store_location != previous.store_location)

    def _retry_store_errors(self, store_key: ObjectKey, *, is_relocated: bool) -> None:
        """Retry the errors that the store's previous spec can have caused. The sweep handles finished runs."""
        reasons = _STORE_SETTING_REASONS | _STORE_LOCATION_REASONS if is_relocated else _STORE_SETTING_REASONS
        for key, entry in self._cache.list_runs(store_key.namespace, store_key.name).items():
            may_retry = key.kind == "StateRefactor" or entry.pinned_store is not None
            if may_retry and entry.is_terminal and entry.reason in reasons and not entry.is_verified_by_sweep:
                self.context.force_reconcile(key)

    def _reconcile(self, key: ObjectKey) -> float | None:
        context = self.context
        if not context.is_leader():
            return _REQUEUE_DELAY_SECONDS
        context.reference_poller.forget(key)
        with logs.bind_object(key), context.memory_limiter.track_run():
            try:
                requeue_after = self._reconcilers[key.kind].reconcile(key)
            except StaleObjectError:
                return _REQUEUE_DELAY_SECONDS
            except KubeError as error:
                _log.warning("%s The reconcile will be retried.", error)
                return min(context.rate_limiter.get_delay(key, RunPhase.RETRYING, Reason.STORAGE_UNAVAILABLE), 5)
            except Exception as error:
                reason = context.report_internal_error(error).reason
                return context.rate_limiter.get_delay(key, RunPhase.STALLED, reason)
        entry = self._cache.get(key)
        return _RESYNC_PERIOD_SECONDS if requeue_after is None and entry and not entry.is_ready else requeue_after
