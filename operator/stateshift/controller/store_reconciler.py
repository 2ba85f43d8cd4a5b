"""Reconciles a StateStore with a sweep: probe the store, collect garbage, and verify its finished runs."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from stateshift.api.kinds import KINDS, RunResource
from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.controller.cache import CacheEntry, get_object_key
from stateshift.controller.context import ControllerContext
from stateshift.controller.object_patcher import ObjectPatcher, StaleObjectError
from stateshift.controller.status import StorePin, build_run_status, build_store_status
from stateshift.core.changes import RunId, Stack
from stateshift.core.errors import RetryableError, RunError, TerminalError
from stateshift.core.text import format_count
from stateshift.executor import recovery
from stateshift.executor.record import Record
from stateshift.executor.result import RunPhase, RunResult
from stateshift.executor.state_set import ReadCache, StateSet
from stateshift.jobs.guards import create_guard_policy
from stateshift.jobs.runner import Runner, get_run_id
from stateshift.jobs.store_factory import StoreClient
from stateshift.kube.client import KubeError, KubeObject, ObjectKey

_OPEN_RUN_SWEEP_SECONDS = 30.0  # The sweep interval of a store that lists open runs.
# The results that remain valid until a state, a record or the store changes.
_STABLE_REASONS = (Reason.APPLIED, Reason.DRIFTED, Reason.UNDONE, Reason.WRONG_STORE, Reason.NOT_APPLIED)

_Runs = Mapping[ObjectKey, CacheEntry]


class StateStoreReconciler:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        # For each store: the ETags of the records that need not be read again.
        self._closed_run_etags: dict[ObjectKey, set[str]] = defaultdict(set)
        self._undo_etags: dict[ObjectKey, set[str]] = defaultdict(set)

    def reconcile(self, key: ObjectKey) -> float | None:
        """Return the seconds until the next sweep, or None if the store does not exist."""
        context, interval = self._context, self._context.options.sweep_seconds
        obj = context.read_object(key)
        if obj is None:
            self._closed_run_etags.pop(key, None)
            self._undo_etags.pop(key, None)
            not_found_error = RetryableError(Reason.STORE_NOT_FOUND, f"{key} does not exist. Create it again.")
            _mark_unverifiable(context, self._list_finished_runs(key), not_found_error)
            return None
        patcher, resolver = context.create_patcher(obj), context.create_resolver(key.namespace)
        resolver.objects[key] = obj
        try:
            store = StoreClient(key.name, resolver)
            store.backend.record_location.object_store.probe(store.backend.record_location.prefix)
            verifier = _RunVerifier(context, store, obj.get("status", {}).get("verifiedDigests", ()))
            message, open_runs = self._collect_garbage(patcher, store)
            verifier.verify_runs(self._list_finished_runs(key))
        except KubeError:
            raise
        except Exception as exception:
            error = exception if isinstance(exception, RunError) else context.report_internal_error(exception)
            patcher.finalize_status(build_store_status(obj, _get_phase(error), error.reason, error.message, None))
            _mark_unverifiable(context, self._list_finished_runs(key), error)
            return min(context.prepare_retry(key, _get_phase(error), error.reason, resolver), interval)
        status = build_store_status(obj, RunPhase.SUCCEEDED, Reason.REACHABLE, message, open_runs, verifier.digests)
        patcher.finalize_status(status)
        if open_runs:
            interval = min(_OPEN_RUN_SWEEP_SECONDS, interval)
        if verifier.error:
            reason = verifier.error.reason
            return min(context.prepare_retry(key, _get_phase(verifier.error), reason, resolver), interval)
        context.rate_limiter.forget(key)
        return interval

    def _list_finished_runs(self, store_key: ObjectKey) -> _Runs:
        runs = self._context.cache.list_runs(store_key.namespace, store_key.name)
        return {key: entry for key, entry in runs.items() if entry.is_verified_by_sweep}

    def _collect_garbage(self, patcher: ObjectPatcher, store: StoreClient) -> tuple[str, list[Record] | None]:
        """Return the status message and the orphaned runs. A failure leaves the store Ready: runs can still use it."""
        state_set, message, open_runs = store.create_state_set(), "The store can be reached.", None
        try:
            open_runs = self._find_orphaned_runs(patcher.key, state_set)
            if open_runs:
                message += (
                    f" It has {format_count(len(open_runs), 'open run')} without a resource in this cluster: see "
                    "`status.openRuns`. Apply the manifest again, or run `stateshift resume NAMESPACE/NAME`."
                )
            self._enqueue_undone_runs(patcher.key, state_set)
            for description in recovery.release_orphaned_locks(state_set, store.spec.export_to):
                self._context.metrics.leftovers_cleared.inc()
                patcher.record_event("LeftoverCleared", f"Removed {description}.")
        except RunError as error:
            message += f" Its sweep did not finish. {error.message}"
        return message, open_runs

    def _find_orphaned_runs(self, store_key: ObjectKey, state_set: StateSet) -> list[Record]:
        def has_resource(run: RunId) -> bool:
            if (entry := self._context.cache.get(get_object_key(run))) is None:
                return False
            return run.namespace != store_key.namespace or entry.store_name == store_key.name or entry.has_finalizer

        records = recovery.find_open_runs(state_set, has_resource, self._closed_run_etags[store_key])
        orphans = (record for record in records if not has_resource(record.run))
        return sorted(orphans, key=lambda record: record.opened_at)

    def _enqueue_undone_runs(self, store_key: ObjectKey, state_set: StateSet) -> None:
        """Find undos that the command line or another cluster ran, or that this operator crashed before reporting."""
        cache = self._context.cache

        def is_reported(undo: RunId) -> bool:
            if (entry := cache.get(key := get_object_key(undo))) is None:
                return undo.namespace != store_key.namespace
            return not any(target.is_ready for target in cache.list_undo_targets(key, entry))

        for run in recovery.find_undone_runs(state_set, is_reported, self._undo_etags[store_key]):
            self._context.enqueue_undone_run(get_object_key(run), store_key.name)


class _RunVerifier:
    """Verifies a store's finished runs against its current states, during one sweep.

    Runs that share a state form a group, and each state is read once. A group's digest covers everything that its
    runs' conditions depend on. The store's status keeps the digests, so an unchanged group costs no record read,
    even after a restart.
    """

    def __init__(self, context: ControllerContext, store: StoreClient, previous_digests: Collection[str]) -> None:
        self.digests: list[str] = []
        """One digest for each group whose runs all have a stable result."""
        self.error: RunError | None = None
        """The reason to repeat the sweep early."""
        self._context = context
        self._store = store
        self._state_set = store.create_state_set()
        self._previous_digests = frozenset(previous_digests)

    def verify_runs(self, runs: _Runs) -> None:
        """Update the status of each of `runs` whose result has changed."""
        if not runs:
            return
        try:
            # Records are listed before states are read, so that the next sweep sees a record that changes in between.
            records = list(self._state_set.records.list_records())
        except RunError as error:
            self.error = error
            _mark_unverifiable(self._context, runs, error)
            return
        store_specs = self._get_store_specs()
        rollback_digest = _compute_digest(store_specs, [info for info in records if info.run.kind == "StateRollback"])
        all_records_digest = _compute_digest(store_specs, records)
        recorded_runs = {info.run for info in records}
        self._context.memory_limiter.release()  # Each group is tracked separately, and must not wait for the sweep.
        for group in _group_by_state(runs):
            with self._context.memory_limiter.track_run():
                self._verify_group(group, rollback_digest, all_records_digest, recorded_runs)

    def _verify_group(
        self, runs: _Runs, rollback_digest: str, all_records_digest: str, recorded_runs: Collection[RunId]
    ) -> None:
        read_cache, versions = ReadCache(), {}
        for stack in sorted({stack for entry in runs.values() for stack in entry.states or ()}):
            try:
                versions[stack] = read_cache.read_states(self._state_set, [stack])[stack].version
            except RunError as error:
                self.error = error
                affected_runs = {key: entry for key, entry in runs.items() if stack in (entry.states or ())}
                _mark_unverifiable(self._context, affected_runs, error)
                runs = {key: entry for key, entry in runs.items() if key not in affected_runs}

        def compute_group_digest(group: _Runs) -> str:
            # Only a rollback's record can make a Ready run not Ready. Any record can explain a drift.
            records_digest = rollback_digest if all(entry.is_ready for entry in group.values()) else all_records_digest
            results = [
                (key, entry.uid, entry.generation, entry.reason, entry.is_deployed, RunId(*key) in recorded_runs)
                for key, entry in sorted(group.items())
            ]
            return _compute_digest(records_digest, list(versions.items()), results)

        if (digest := compute_group_digest(runs)) in self._previous_digests:
            self.digests.append(digest)
            return
        runner = Runner(self._store.resolver, cache=read_cache)
        verified = {key: updated for key, entry in runs.items() if (updated := self._verify_run(runner, key, entry))}
        if len(verified) == len(runs):
            self.digests.append(compute_group_digest(verified))

    def _verify_run(self, runner: Runner, key: ObjectKey, entry: CacheEntry) -> CacheEntry | None:
        """Return the run's entry once its status is current, or None if it has no stable result yet."""
        obj = self._context.read_object(key)
        if obj is None or entry.pinned_store is None:
            return None
        try:
            # Another worker may have verified the run against newer states than the cached ones.
            if CacheEntry.from_object(obj) != entry:
                raise StaleObjectError
            request = parse_run_resource(obj)
            result = verify_pinned_run(runner, request, entry.pinned_store)
            if result.is_open or (result.active_guard_count and not entry.is_ready and _has_disabled_guards(request)):
                self._context.force_reconcile(key)  # The run needs to write state, which a sweep never does.
                return None
            patcher = self._context.create_patcher(obj)
            patcher.finalize_status(build_run_status(obj, result))
        except StaleObjectError:
            self.error = RetryableError(Reason.STATE_CHANGED, f"{key} changed while it was being verified.")
            return None
        except ValidationError:
            self._context.force_reconcile(key)
            return None
        if result.reason not in _STABLE_REASONS:
            self.error = result.to_error(f"{key} could not be verified.")
            return None
        return CacheEntry.from_object(patcher.obj)

    def _get_store_specs(self) -> list[object]:
        """Return this store's spec, and the uid and generation of this store and of each store that it exports to."""
        names, namespace = (self._store.name, *self._store.spec.export_to), self._store.resource.metadata.namespace
        entries = (self._context.cache.get(ObjectKey("StateStore", namespace, name)) for name in names)
        return [self._store.spec.model_dump_json(), *(entry and entry.spec_version for entry in entries)]


def parse_run_resource(obj: KubeObject) -> RunResource:
    request = KINDS[obj["kind"]].model_validate(obj)
    assert not isinstance(request, StateStore)
    return request


def verify_pinned_run(runner: Runner, request: RunResource, pin: StorePin) -> RunResult:
    """Return the result of a run that committed in the store `pin`. Never start it, wherever the store resolves."""
    result = runner.get_status(request, store_id=pin.id)
    if result.reason is not Reason.NOT_APPLIED:
        return result
    if pin.id:
        message = (
            f"{result.run} has finished, but its record has been deleted from StateStore {pin.name}, so its result "
            "cannot be verified. Restore the record, or remove this manifest."
        )
        return replace(result, message=message, is_open=None)
    message = (
        f"{result.run} has finished, but StateStore {pin.name} now resolves to a location without its record. "
        "Restore the store's bucket, prefix, region and endpoint, or remove this manifest."
    )
    return RunResult.from_error(get_run_id(request), TerminalError(Reason.WRONG_STORE, message))


def _mark_unverifiable(context: ControllerContext, runs: _Runs, error: RunError) -> None:
    """Make each of `runs` not Ready, with the reason of `error`."""
    for key, entry in runs.items():
        obj = None if entry.reason is error.reason else context.read_object(key)
        if obj and CacheEntry.from_object(obj) == entry:
            message = f"{key} has finished, but its result cannot be verified. {error.message}"
            result = replace(RunResult.from_error(RunId(*key), error), message=message)
            with suppress(StaleObjectError):
                context.create_patcher(obj).finalize_status(build_run_status(obj, result))


def _get_phase(error: RunError) -> RunPhase:
    return RunPhase.RETRYING if isinstance(error, RetryableError) else RunPhase.STALLED


def _has_disabled_guards(request: RunResource) -> bool:
    policy = create_guard_policy(request)
    return not policy.enabled or bool(policy.disabled_move_indexes)


def _group_by_state(runs: _Runs) -> list[_Runs]:
    """Return the connected components of `runs`, where two runs are connected if they share a state."""
    parents: dict[Stack, Stack] = {}

    def find_root(stack: Stack) -> Stack:
        while (parent := parents.setdefault(stack, stack)) != stack:
            parents[stack] = stack = parents[parent]
        return stack

    # A status that release 0.1.0 wrote lists no states, so the spec's stack is used instead.
    stacks_by_run = {key: entry.states or (Stack(entry.stack_name),) for key, entry in runs.items()}
    for first_stack, *other_stacks in stacks_by_run.values():
        for stack in other_stacks:
            parents[find_root(stack)] = find_root(first_stack)
    groups: dict[Stack, dict[ObjectKey, CacheEntry]] = defaultdict(dict)
    for key, stacks in stacks_by_run.items():
        groups[find_root(stacks[0])][key] = runs[key]
    return list(groups.values())


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
