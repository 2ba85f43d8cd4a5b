"""One worker's attempt at a run. It owns the record and the locks until a later attempt takes them over."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from msgspec.structs import replace

from stateshift.api.reasons import Reason, Step
from stateshift.core.backend import Backend, SnapshotRef
from stateshift.core.changes import Change, RunId, Stack
from stateshift.core.concurrency import map_concurrently, run_in_background
from stateshift.core.errors import ConflictError, RetryableError, RunError
from stateshift.core.locks import FencingToken, LockHandle
from stateshift.core.state_format import State
from stateshift.executor.record import RECORD_FORMAT, Commit, OperationProgress, Outcome, Record
from stateshift.executor.record_store import VersionedRecord
from stateshift.executor.state_set import StateSet

_RENEWAL_INTERVAL_SECONDS = 10.0  # Well below the shortest TTL that a tool gives its lock.


@dataclass(frozen=True)
class RunHooks:
    """How the caller observes and controls a run."""

    on_progress: Callable[[Record, Step | None], None] = lambda record, step: None
    """Called after each step, and with None for progress within a step. It must not block."""
    cancel_event: threading.Event = field(default_factory=threading.Event)
    """Asks a replay to stop at its next safe point. An edit of state is short, and always runs to its end."""
    before_read: Callable[[Sequence[str]], None] = lambda state_uris: None
    """Called with the states' URIs before any is read. It may raise `RetryableError` to queue the run."""
    before_write: Callable[[str], None] = lambda store_id: None
    """Called with `RunResult.store_id` before an attempt writes its record. If it raises, no attempt is made."""


class LockSet:
    """The `LockHandle` of all the locks that an attempt holds."""

    def __init__(self) -> None:
        self.handles: dict[Stack, LockHandle] = {}

    def verify(self) -> None:
        map_concurrently(lambda handle: handle.verify(), list(self.handles.values()))

    def release(self) -> None:
        map_concurrently(lambda stack: self.handles.pop(stack).release(), list(self.handles))


class Attempt:
    def __init__(
        self,
        state_set: StateSet,
        run: RunId,
        previous: VersionedRecord | None,
        stacks: Iterable[Stack],
        hooks: RunHooks,
    ) -> None:
        """Replace the record `previous` with the next attempt number, so that no earlier attempt can write it again."""
        now, records = datetime.now(UTC), state_set.records
        region = state_set.primary_backend.states.default_region
        record = previous.record if previous else Record(RECORD_FORMAT, run, uuid4().hex[:12], now, region=region)
        if record.commit is None and not record.is_open:
            record = replace(record, opened_at=now, outcome=None, closed_at=None)
        elif not record.is_open:  # A finished run is reopened to remove its destroy guards.
            record = replace(record, closed_at=None, unguarding=())
        store_id = record.store_id or records.ensure_store_id()
        hooks.before_write(records.qualify_store_id(store_id))
        self.state_set = state_set
        self.hooks = hooks
        self.locks = LockSet()
        self.steps: list[Step] = []
        self.may_have_committed = record.commit is not None
        self.stored = previous
        all_stacks = tuple(sorted({*record.stacks, *stacks}))
        self._save(replace(record, attempt=record.attempt + 1, stacks=all_stacks, store_id=store_id))

    @property
    def record(self) -> Record:
        assert self.stored
        return self.stored.record

    @property
    def token(self) -> FencingToken:
        return self.record.token

    @property
    def commit(self) -> Commit:
        assert self.record.commit
        return self.record.commit

    def save_commit(self, commit: Commit) -> None:
        self.may_have_committed = True  # The write may be stored even if it raises.
        self._save(replace(self.record, commit=commit))

    def save_progress(self, progress: Mapping[int, OperationProgress]) -> None:
        self._save(replace(self.record, progress=progress))

    def save_guard_removal(self, pending: tuple[int, ...], completed: tuple[int, ...]) -> None:
        self._save(replace(self.record, unguarding=pending, unguarded=completed))

    def save_outcome(self, outcome: Outcome) -> None:
        self.locks.verify()
        self._save(replace(self.record, outcome=outcome))

    def complete_step(self, step: Step) -> None:
        if step not in self.steps:
            self.steps.append(step)
            self.hooks.on_progress(self.record, step)

    def lock_and_read(self, stacks: Iterable[Stack]) -> None:
        stacks = sorted(set(stacks) - set(self.locks.handles))
        self.acquire_locks(stacks)
        for stack in stacks:
            self.state_set.get_backend(stack).states.recover_partial_write(stack.name, self.locks)
        self.state_set.read_states(stacks)

    def acquire_locks(self, stacks: Sequence[Stack]) -> None:
        """Add `stacks` to the record, so that a later attempt can release their locks, then lock them in order."""
        if not set(stacks).issubset(self.record.stacks):
            self._save(replace(self.record, stacks=tuple(sorted({*self.record.stacks, *stacks}))))
        for stack in stacks:
            self.locks.handles[stack] = self.state_set.get_backend(stack).locker.acquire(stack.name, self.token)

    def renew_locks(self) -> AbstractContextManager[None]:
        """Renew the locks that expire, during the block. The next `locks.verify` reports a failed renewal."""

        def renew_until(stop_event: threading.Event) -> None:
            while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
                for stack, handle in list(self.locks.handles.items()):
                    if self.state_set.get_backend(stack).locker.ttl:
                        with suppress(RunError):
                            handle.verify()

        return run_in_background(renew_until)

    def save_snapshot(self, stack: Stack, state: State, label: str, *, force_copy: bool) -> SnapshotRef:
        backend, token = self.state_set.get_backend(stack), self.token
        prefix = f"{backend.record_location.prefix}copies/{token.run.kind}/{token.run.qualified_name}/"
        force_copy = force_copy or not backend.capabilities.has_versions
        return backend.states.save_snapshot(
            stack.name, state, f"{prefix}{token.uid}-{token.attempt}-{label}.copy", force_copy=force_copy
        )

    def write_state(self, stack: Stack, state: State) -> None:
        backend, current = self.state_set.get_backend(stack), self.state_set.states[stack]
        if (
            not backend.capabilities.has_conditional_write
            and backend.states.read(stack.name).version != current.version
        ):
            raise ConflictError(self.state_set.get_state_uri(stack))
        self.state_set.states[stack] = backend.states.write(stack.name, current, state, self.locks)

    def set_pending_markers(self, stacks: Iterable[Stack], changes: Sequence[Change]) -> None:
        moves = [change for change in changes if change.is_cross_stack]
        for backend, stack_names in _group_by_backend(self.state_set, stacks):
            if backend.pending_marker and not backend.capabilities.lock_survives_crash:
                backend.pending_marker.set(self.token, stack_names, moves, self.locks)

    def close(self, outcome: Outcome | None = None) -> None:
        """Clear the pending markers, release the locks, and only then close the record, which lists them."""
        if self.record.commit:
            clear_pending_markers(self.state_set, self.record)
            if Step.PENDING_CLEARED in self.commit.plan.steps and Step.SOURCE_DROPPED in self.steps:
                self.complete_step(Step.PENDING_CLEARED)
        self.release_locks()
        self._save(replace(self.record, closed_at=datetime.now(UTC), outcome=outcome or self.record.outcome))

    def release_locks(self) -> None:
        """Release this attempt's locks, and those that earlier attempts left."""

        def release_lock(stack: Stack) -> None:
            if handle := self.locks.handles.pop(stack, None):
                handle.release()
            else:
                self.state_set.get_backend(stack).locker.release(stack.name, self.token)

        map_concurrently(release_lock, self.record.stacks)

    def _save(self, record: Record) -> None:
        try:
            self.stored = self.state_set.records.save(record, self.stored)
        except ConflictError:
            message = f"Another worker has taken over {record.run}. Waiting for that worker."
            raise RetryableError(Reason.SUPERSEDED, message) from None


def clear_pending_markers(state_set: StateSet, record: Record) -> None:
    assert record.commit
    moves = [change for change in record.commit.plan.changes if change.is_cross_stack]
    for backend, stack_names in _group_by_backend(state_set, record.commit.base_stacks):
        if backend.pending_marker:
            backend.pending_marker.clear(record.token, stack_names, moves)


def _group_by_backend(state_set: StateSet, stacks: Iterable[Stack]) -> Iterator[tuple[Backend[Any], list[str]]]:
    stack_names: dict[str, list[str]] = defaultdict(list)
    for stack in sorted(stacks):
        stack_names[stack.store].append(stack.name)
    return ((state_set.get_store_backend(store), names) for store, names in stack_names.items())
