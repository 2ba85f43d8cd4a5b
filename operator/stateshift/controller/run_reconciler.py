"""Reconciles a StateRefactor or a StateRollback: read the live object, run the executor, and write the status."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from stateshift.api.kinds import format_validation_error
from stateshift.api.reasons import Reason, Step
from stateshift.controller import finalizers
from stateshift.controller.cache import CacheEntry, ClusterCatalog, get_object_key
from stateshift.controller.context import ControllerContext
from stateshift.controller.object_patcher import StaleObjectError
from stateshift.controller.reference_resolver import ClusterResolver
from stateshift.controller.status import RETRIED_REASONS, build_run_status
from stateshift.controller.store_reconciler import parse_run_resource, verify_pinned_run
from stateshift.core.changes import Plan, RunId
from stateshift.core.concurrency import run_in_background
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.executor.attempt import RunHooks
from stateshift.executor.record import Record
from stateshift.executor.result import RunPhase, RunResult
from stateshift.jobs.ordering import Footprint
from stateshift.jobs.runner import Runner
from stateshift.jobs.store_factory import StoreClient
from stateshift.kube.client import KubeError, KubeObject, ObjectKey

_QUEUED_REQUEUE_SECONDS = 60.0  # Only a fallback: releasing the keyed lock requeues the next run.
_SWEEP_DEBOUNCE_SECONDS = 1.0  # Lets many resumed runs share one sweep.
_PROGRESS_INTERVAL_SECONDS = 0.5
_OUT_OF_ORDER_REASONS = (Reason.ADDRESS_NOT_FOUND, Reason.DESTINATION_OCCUPIED, Reason.STACK_NOT_FOUND)

_log = logging.getLogger(__name__)


class RunReconciler:
    """The reconcile logic that the two kinds of run share."""

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        # For each open run: its object and its references, to continue while the API server is unavailable.
        self._snapshots: dict[ObjectKey, dict[ObjectKey, KubeObject]] = {}

    def reconcile(self, key: ObjectKey) -> float | None:
        """Return the seconds after which to requeue `key`, or None."""
        is_dirty, scope = self._context.cache.pop_dirty(key), None
        try:
            scope = self._create_scope(key, is_dirty)
            return self._reconcile_scope(scope) if scope else None
        except BaseException:
            if is_dirty:
                self._context.cache.mark_dirty(key)
            raise
        finally:
            if not (scope and scope.is_queued):
                self._context.state_lock.release(key)

    def _create_scope(self, key: ObjectKey, is_dirty: bool) -> "ReconcileScope | None":
        """Read the live object. Return None if it needs no reconcile."""
        snapshot, entry = self._snapshots.get(key, {}), self._context.cache.get(key)
        if entry and entry.is_ready and entry.is_terminal and not (is_dirty or snapshot):
            return None  # A new leader's queue still holds every run that the previous leader finished.
        try:
            obj = self._context.read_object(key)
        except KubeError as error:
            if not (snapshot and error.is_transient):
                raise
            obj = snapshot[key]
        if obj is None or not _needs_execution(obj, is_dirty):
            self._forget_run(key)
            return None
        return ReconcileScope(self._context, obj, self._context.create_resolver(key.namespace, snapshot))

    def _reconcile_scope(self, scope: "ReconcileScope") -> float | None:
        context, patcher, key = self._context, scope.patcher, scope.key
        with run_in_background(scope.publish_progress):
            result = self._handle_result(scope, scope.execute_run())
            self._update_snapshot(scope, result)
            if result.is_committed and result.is_open is False:
                self._enqueue_affected_objects(scope, result)
            if not scope.is_queued:
                context.state_lock.release(key)
        if result.is_open is False:
            patcher.remove_finalizer()
            if patcher.is_deleting:
                if result.phase is RunPhase.SUCCEEDED:
                    patcher.record_nothing_undone()
                return None
        is_retried = result.phase is RunPhase.RETRYING or result.reason in RETRIED_REASONS
        is_final = not is_retried and finalizers.get_open_run(patcher.obj) is None
        self._finalize_status(scope, result, is_final)
        entry = CacheEntry.from_object(patcher.obj)
        is_unverified = not (entry.is_ready or result.state_versions)
        if entry.is_verified_by_sweep and (is_unverified or scope.has_store_changed()):
            context.queue.add(scope.store_key, _SWEEP_DEBOUNCE_SECONDS)
        if is_final or entry.is_verified_by_sweep:
            context.rate_limiter.forget(key)
            return None
        if scope.is_queued:
            return _QUEUED_REQUEUE_SECONDS
        return context.prepare_retry(key, result.phase, result.reason, scope.resolver)

    def _finalize_status(self, scope: "ReconcileScope", result: RunResult, is_final: bool) -> None:
        patcher, (kind, namespace, name) = scope.patcher, scope.key
        is_committed = result.is_committed or scope.entry.pinned_store is not None
        if is_final and not is_committed:
            command = f"kubectl annotate -n {namespace} {kind.lower()}/{name} {finalizers.RETRY_ANNOTATION}=now"
            result = replace(result, message=f"{result.message} To try again with the same spec, run `{command}`.")
        has_changed = patcher.finalize_status(build_run_status(patcher.obj, result))
        if has_changed and result.phase is RunPhase.STALLED and not is_committed:
            self._context.metrics.record_outcome(scope.tool, result)
        if result.is_resumed and result.is_open is False:
            patcher.record_event("Resumed", f"Attempt {result.attempt} resumed the open run and closed it.")
        if scope.entry.retry_annotation is not None:
            patcher.remove_retry_annotation()

    def _update_snapshot(self, scope: "ReconcileScope", result: RunResult) -> None:
        if result.is_open is not False and finalizers.get_open_run(scope.patcher.obj):
            references = {key: obj for key, obj in scope.resolver.objects.items() if obj}
            self._snapshots[scope.key] = references | {scope.key: scope.patcher.obj}
        else:
            self._snapshots.pop(scope.key, None)

    def _handle_result(self, scope: "ReconcileScope", result: RunResult) -> RunResult:
        """Return the result to report, after handling an error that the order of concurrent runs can have caused."""
        raise NotImplementedError

    def _enqueue_affected_objects(self, scope: "ReconcileScope", result: RunResult) -> None:
        """Requeue what waits for this closed run. Manifests applied together must converge in any arrival order."""
        if result.is_resumed:  # The store may have listed the run as having no resource.
            self._context.queue.add(scope.store_key, _SWEEP_DEBOUNCE_SECONDS)
        for key, entry in self._context.cache.list_active_runs(scope.key.namespace).items():
            if key != scope.key and entry.undo_target_name == scope.key.name:
                self._context.queue.add(key)

    def _forget_run(self, key: ObjectKey) -> None:
        self._snapshots.pop(key, None)


class StateRefactorReconciler(RunReconciler):
    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._dependents: dict[ObjectKey, set[ObjectKey]] = {}  # The failed runs to retry when each run closes.

    def _handle_result(self, scope: "ReconcileScope", result: RunResult) -> RunResult:
        if result.reason in _OUT_OF_ORDER_REASONS and not (result.is_committed and result.is_open is False):
            for key, entry in self._context.cache.list_active_runs(scope.key.namespace).items():
                is_peer = key != scope.key and key.kind == scope.key.kind and entry.store_name == scope.store_key.name
                if is_peer and not entry.is_finished:
                    self._dependents.setdefault(key, set()).add(scope.key)
        return result

    def _enqueue_affected_objects(self, scope: "ReconcileScope", result: RunResult) -> None:
        super()._enqueue_affected_objects(scope, result)
        for dependent in self._dependents.pop(scope.key, ()):
            self._context.force_reconcile(dependent)

    def _forget_run(self, key: ObjectKey) -> None:
        super()._forget_run(key)
        self._dependents.pop(key, None)


class StateRollbackReconciler(RunReconciler):
    def _handle_result(self, scope: "ReconcileScope", result: RunResult) -> RunResult:
        targets = self._context.cache.list_undo_targets(scope.key, scope.entry)
        if result.reason is Reason.RUN_NOT_FOUND and any(not target.is_finished for target in targets):
            message = f"{scope.entry.undo_target_name} has not run yet. It will be undone after it has finished."
            return replace(result, phase=RunPhase.RETRYING, message=message)
        return result

    def _enqueue_affected_objects(self, scope: "ReconcileScope", result: RunResult) -> None:
        if result.attempt:  # A rollback can change the result of any finished run.
            self._context.queue.add(scope.store_key)
        super()._enqueue_affected_objects(scope, result)


class ReconcileScope:
    """One execution of a run. It calls the executor and implements the executor's hooks."""

    def __init__(self, context: ControllerContext, obj: KubeObject, resolver: ClusterResolver) -> None:
        self.patcher = context.create_patcher(obj)
        self.resolver = resolver
        self.key = self.patcher.key
        self.entry = CacheEntry.from_object(obj)
        self.store_key = ObjectKey("StateStore", self.key.namespace, self.entry.store_name)
        self.is_queued = False
        """Whether the run waits for the keyed lock, which will requeue it."""
        self._context = context
        self._run = RunId(*self.key)
        self._steps: list[Step] = []
        self._started_at = self._last_step_at = time.monotonic()
        self._progress = None if self.entry.reason else self._create_running_result("Locking and reading the state.")
        hooks = RunHooks(self._on_progress, context.cancel_event, self._on_before_read, self._on_before_write)
        self._runner = Runner(resolver, hooks, catalog=ClusterCatalog(context.cache, self.entry))

    @property
    def tool(self) -> str:
        store = self.resolver.objects.get(self.store_key)
        return store["spec"]["tool"] if store else "unknown"

    def has_store_changed(self) -> bool:
        """Return whether the StateStore has been edited since the run read it."""
        store, latest_store = self.resolver.objects.get(self.store_key), self._context.cache.get(self.store_key)
        if store is None or latest_store is None:
            return False
        return (store["metadata"]["uid"], store["metadata"]["generation"]) != latest_store.spec_version

    def publish_progress(self, stop_event: threading.Event) -> None:
        """Periodically write the latest progress. This has its own thread, so the API server never delays a run."""
        published_status = None
        with suppress(StaleObjectError):
            while not stop_event.wait(_PROGRESS_INTERVAL_SECONDS):
                if (progress := self._progress) and progress is not published_status:
                    with suppress(KubeError):
                        self.patcher.patch_status(build_run_status(self.patcher.obj, progress))
                        published_status = progress

    def execute_run(self) -> RunResult:
        try:
            result = self._resume_or_apply()
        except (StaleObjectError, KubeError):
            raise
        except Exception as error:
            internal_error = self._context.report_internal_error(error)
            result = RunResult.from_error(self._run, internal_error, is_open=self._is_record_open())
        if self._steps or result.is_resumed:  # An attempt that only removes destroy guards has no steps.
            self._context.metrics.record_attempt(self.tool, result, time.monotonic() - self._started_at)
        if result.reason is Reason.LOCK_HELD and not self.is_queued:
            self._context.metrics.lock_waits.labels(self.tool).inc()
        if result.attempt and result.is_committed and result.plan:
            self._enqueue_reverted_runs(result.plan)
        return result

    def _resume_or_apply(self) -> RunResult:
        open_run = finalizers.get_open_run(self.patcher.obj)
        if open_run and (self.patcher.is_deleting or open_run.store_name != self.entry.store_name):
            # The spec no longer describes the open run, so resume it from its record.
            result = self._runner.resume(open_run.store_name, self._run, store_id=open_run.store_id)
            if result.is_open is not False:
                hint = f"This resource stays until its run in StateStore {open_run.store_name} is closed."
                return replace(result, message=f"{result.message} {hint}")
            if self.patcher.is_deleting:
                return result
            self.patcher.remove_finalizer()
            open_run = None
        try:
            request = parse_run_resource(self.patcher.obj)
        except ValidationError as error:
            message = f"{self._run} is not valid: {format_validation_error(error)}."
            return RunResult.from_error(self._run, TerminalError(Reason.INVALID_SPEC, message))
        pin = self.entry.pinned_store
        store_id = (open_run.store_id if open_run else None) or (pin.id if pin else None)
        if pin and store_id is None:  # Without an id, only the run's record shows that this is still its store.
            result = verify_pinned_run(self._runner, request, pin)
            if not result.is_committed:
                return result
        return self._runner.apply(request, store_id=store_id)

    def _is_record_open(self) -> bool | None:
        """Read the record after an exception, which may have aborted the run. Return None if it cannot be read."""
        if not (open_run := finalizers.get_open_run(self.patcher.obj)):
            return None
        try:
            record = StoreClient(open_run.store_name, self.resolver).create_state_set().records.read(self._run)
        except Exception:  # This is most likely the exception that has just been logged.
            return None
        return record is not None and record.is_open

    def _mark_uninterruptible(self) -> None:
        if not self._context.queue.mark_uninterruptible(self.key):
            raise StaleObjectError

    def _on_before_read(self, state_uris: Sequence[str]) -> None:
        self._mark_uninterruptible()  # An undo finishes the run that it reverts before `before_write` is called.
        if uri := self._context.state_lock.try_acquire(self.key, state_uris):
            self.is_queued = True
            raise RetryableError(Reason.LOCK_HELD, f"Earlier runs are queued for {uri}. This run starts after them.")

    def _on_before_write(self, store_id: str) -> None:
        self._mark_uninterruptible()
        self.patcher.add_finalizer(store_id)

    def _on_progress(self, record: Record, step: Step | None) -> None:
        assert record.commit
        plan = record.commit.plan
        if step is Step.PLANNED:  # The next run on these states starts before the watch delivers this run's status.
            self._context.cache.put_footprint(self.key, Footprint.from_record(record))
        else:
            self._enqueue_reverted_runs(plan)
        if step:
            step_started_at, self._last_step_at = self._last_step_at, time.monotonic()
            self._context.metrics.step_seconds.labels(self.tool, step).observe(self._last_step_at - step_started_at)
            self._steps.append(step)
            _log.debug("%s is done.", step, extra={"step": step, "attempt": record.attempt})
        if plan.method == "replay":
            self._context.memory_limiter.release()  # A replay can take an hour, and other runs must not wait for it.
        base = self._create_running_result(f"Applying plan {plan.id}.")
        self._progress = replace(base, plan=plan, steps=tuple(self._steps), progress=record.progress, is_committed=True)

    def _enqueue_reverted_runs(self, plan: Plan) -> None:
        if plan.undoes:
            self._context.enqueue_undone_run(get_object_key(plan.undoes), self.entry.store_name)
        for key in map(get_object_key, (*plan.reverts, *plan.reinstates)):  # These runs may belong to other stores.
            if self._context.cache.get(key):
                self._context.force_reconcile(key)

    def _create_running_result(self, message: str) -> RunResult:
        return RunResult(self._run, RunPhase.RETRYING, Reason.RUNNING, message)


def _needs_execution(obj: KubeObject, is_dirty: bool) -> bool:
    entry = CacheEntry.from_object(obj)
    return entry.has_finalizer if "deletionTimestamp" in obj["metadata"] else is_dirty or not entry.is_terminal
