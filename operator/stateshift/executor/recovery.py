"""Recovery from workers that stopped: their unfinished moves, their locks and markers, and runs that cannot finish.

Unfinished moves on a run's stacks are handled before the run's own plan. One that the tool's own command began is
finished under the tool's pending marker, which is its only record. One that a stateshift run began is left to that run.

A store is swept because a stale worker can resume after a later attempt has finished, take a lock or set a pending
marker, and then die.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from stateshift.api.reasons import Reason
from stateshift.core.backend import PendingMove
from stateshift.core.changes import Change, Plan, RunId, Stack, StackAddress
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.core.locks import FencingToken
from stateshift.core.pending_writes import PreparedWrite, describe_endpoints, get_identity_at, require_resumable
from stateshift.core.state_format import States
from stateshift.executor.apply import prepare_validated_writes
from stateshift.executor.attempt import Attempt, RunHooks, clear_pending_markers
from stateshift.executor.record import Outcome, Record
from stateshift.executor.record_store import VersionedRecord
from stateshift.executor.result import RunPhase, RunResult
from stateshift.executor.state_set import StateSet


@dataclass(frozen=True)
class Recovery:
    moves: Sequence[Change]
    writes: Sequence[PreparedWrite]
    closed_runs: Sequence[Record]
    """Closed runs whose pending markers remain."""

    def add_to_plan(self, plan: Plan) -> Plan:
        endpoints = [(move.source, move.destination) for move in self.moves]
        return plan.with_appended(
            side_effects=(f"Finishes the interrupted move of {old} to {new}." for old, new in endpoints),
            approval_inputs=(
                ("finishMove", old.stack.name, old.address, new.stack.name, new.address) for old, new in endpoints
            ),
        )

    def apply(self, attempt: Attempt) -> None:
        for record in self.closed_runs:
            clear_pending_markers(attempt.state_set, record)
        for write in self.writes:
            attempt.write_state(write.stack, write.state)
        if self.moves and (pending_marker := attempt.state_set.primary_backend.pending_marker):
            attempt.locks.verify()
            pending_marker.clear(attempt.token, (), self.moves)


def plan_recovery(
    state_set: StateSet, read_states: Callable[[Iterable[Stack]], None], *, finish_moves: bool
) -> Recovery:
    """`read_states` adds the other stack of each move to `state_set`. Without `finish_moves`, a move is refused."""
    pending_moves: dict[StackAddress, PendingMove] = {}
    closed_runs: dict[FencingToken, Record] = {}
    visited_stacks: set[Stack] = set()
    while stacks := sorted(set(state_set.states) - visited_stacks):
        visited_stacks.update(stacks)
        for stack in stacks:
            for move in state_set.get_backend(stack).list_pending_moves(stack.name, state_set.states[stack]):
                if move.token:
                    closed_runs[move.token] = closed_runs.get(move.token) or _require_closed_run(
                        state_set, move, move.token
                    )
                elif not finish_moves:
                    raise TerminalError(
                        Reason.UNFINISHED_MOVE,
                        f"The move of {move.before} to {move.after} was interrupted. "
                        "Finish that move first: apply a StateRefactor that names either stack.",
                    )
                elif move.before.stack == stack or move.before not in pending_moves:  # The source takes precedence.
                    pending_moves[move.before] = move
        endpoints = (address for move in pending_moves.values() for address in (move.before, move.after))
        read_states({state_set.resolve_stack(address.stack.name) for address in endpoints} - visited_stacks)
    moves = [_to_change(move, state_set.states) for move in pending_moves.values()]
    require_resumable(moves, state_set.states)
    writes = prepare_validated_writes(state_set, Plan(tuple(moves)), state_set.states) if moves else []
    return Recovery(moves, writes, list(closed_runs.values()))


def _require_closed_run(state_set: StateSet, move: PendingMove, token: FencingToken) -> Record:
    if (record := state_set.records.find_closed_record(token)) and record.commit:
        return record
    activity = f"editing {move.before.stack}" if move.before == move.after else f"moving {move.before} to {move.after}"
    raise RetryableError(
        Reason.MOVE_PENDING,
        f"{token.run} is still {activity}. Waiting for that run. "
        f"If its resource has been deleted, run `stateshift resume {token.run.qualified_name}`.",
    )


def _to_change(move: PendingMove, states: States) -> Change:
    at_source, at_destination = get_identity_at(states, move.before), get_identity_at(states, move.after)
    if states[move.after.stack].version is None:
        problem = f"{move.after.stack} has no state. Deploy that stack first"
    elif at_source and at_destination and at_source != at_destination:
        problem = f"the two hold different objects ({at_source}; {at_destination}). Delete or orphan the extra one"
    elif identity := at_source or at_destination:
        return Change(move.before, move.after, identity)
    else:
        problem = "neither holds the object. Import the object into the destination"
    raise TerminalError(
        Reason.UNFINISHED_MOVE, f"The interrupted move of {move.before} to {move.after} cannot be finished: {problem}."
    )


def find_open_runs(state_set: StateSet, is_excluded: Callable[[RunId], bool], closed_etags: set[str]) -> list[Record]:
    """`closed_etags` holds, between calls, the ETags of closed records, which are not read again."""
    return [record for record in _read_changed_records(state_set, "", is_excluded, closed_etags) if record.is_open]


def find_undone_runs(
    state_set: StateSet, is_excluded: Callable[[RunId], bool], closed_etags: set[str]
) -> Iterator[RunId]:
    """Yield the runs that an undo has begun to revert. An open undo is read again: it may not have marked its run."""
    for record in _read_changed_records(state_set, "StateRollback", is_excluded, closed_etags):
        if record.commit and record.commit.plan.undoes:
            yield record.commit.plan.undoes


def release_orphaned_locks(state_set: StateSet, export_stores: Collection[str] = ()) -> list[str]:
    """Return a description of each lock or marker removed. A run's locks may be in any store that it exports to."""
    descriptions = []
    for backend in map(state_set.get_store_backend, ("", *export_stores)):
        locker, locked_stack_names = backend.locker, set(backend.locker.list_locked_stacks())
        if backend.pending_marker and not backend.capabilities.lock_survives_crash:
            for stack_name, token in backend.pending_marker.list_tokens(locked_stack_names):
                if (record := state_set.records.find_closed_record(token)) and record.commit:
                    clear_pending_markers(state_set, record)
                    descriptions.append(f"the pending marker that {token.run} left on {stack_name}")
        for stack_name in locked_stack_names:
            lock_info = locker.get_lock_info(stack_name)
            if lock_info and lock_info.token and (record := state_set.records.find_closed_record(lock_info.token)):
                locker.release(stack_name, record.token)
                descriptions.append(f"the lock that {record.run} left at {locker.get_lock_uri(stack_name)}")
    return descriptions


def _read_changed_records(
    state_set: StateSet, kind: str, is_excluded: Callable[[RunId], bool], closed_etags: set[str]
) -> Iterator[Record]:
    for info in state_set.records.list_records(kind):
        if (
            not is_excluded(info.run)
            and info.etag not in closed_etags
            and (record := state_set.records.read_key(info.key))
        ):
            yield record
            if not record.is_open:
                closed_etags.add(info.etag)


@dataclass(frozen=True)
class AbandonPreview:
    """What abandoning a run would leave, for the user to confirm."""

    record: Record
    resource_locations: Sequence[str]
    """For each change, what its source and its destination hold now."""
    duplicates: Sequence[str]
    """The objects that two states track. Without the pending markers, a deploy of either state could destroy them."""
    lock_uris: Sequence[str]
    """The locks that would be released."""


def preview_abandon(state_set: StateSet, run: RunId) -> AbandonPreview:
    record, states = _load_open_record(state_set, run).record, state_set.states
    resource_locations, duplicates, lock_uris = [], [], []
    for stack in record.commit.base_stacks if record.commit else ():
        try:
            state_set.read_states([stack])
        except TerminalError as error:
            resource_locations.append(error.message)
    for change in record.commit.plan.changes if record.commit else ():
        if all(address.stack in states for address in (change.before, change.after) if address):
            resource_locations.append(f"{change.identity}: {describe_endpoints(change, states)}.")
            identities = get_identity_at(states, change.before), get_identity_at(states, change.after)
            if change.is_cross_stack and identities == (change.identity, change.identity):
                duplicates.append(f"{change.before} and {change.after}")
    for stack in record.stacks:
        locker = state_set.get_backend(stack).locker
        if (lock_info := locker.get_lock_info(stack.name)) and record.token.supersedes_or_equals(lock_info.token):
            lock_uris.append(locker.get_lock_uri(stack.name))
    return AbandonPreview(record, resource_locations, duplicates, lock_uris)


def abandon_run(state_set: StateSet, run: RunId) -> RunResult:
    attempt = Attempt(state_set, run, _load_open_record(state_set, run), (), RunHooks())
    record = attempt.record
    if record.commit is None:
        outcome = Outcome(Reason.NOT_APPLIED, f"{run} had written nothing. Its locks have been released.")
        attempt.close(outcome)
        return RunResult(run, RunPhase.STALLED, outcome.reason, outcome.message, attempt=record.attempt)
    if record.outcome is None:
        state_set.require_as_committed(record.commit)
        attempt.acquire_locks(record.commit.base_stacks)
        with attempt.renew_locks():
            for stack in record.commit.base_stacks:
                _invalidate_stale_writes(attempt, stack)
        message = (
            f"{run} was abandoned before it finished, so neither the old code nor the new is known to be safe. "
            "Undo the run, or finish its moves with a manifest under a new name."
        )
        attempt.save_outcome(Outcome(Reason.ABANDONED, message))
    attempt.close()
    return RunResult.from_record(attempt.record)


def _invalidate_stale_writes(attempt: Attempt, stack: Stack) -> None:
    """Write the state again, so that the precondition of a stale worker's write no longer matches."""
    state_set = attempt.state_set
    try:
        state_set.get_backend(stack).states.recover_partial_write(stack.name, attempt.locks)
        state_set.read_states([stack])
    except TerminalError as error:
        if error.reason in (Reason.DAMAGED_STATE, Reason.UNSUPPORTED_STATE):  # No worker can have planned on it.
            return
        raise
    state = state_set.states[stack]
    if state.version is None and attempt.commit.get_base_state(stack).version is not None:
        return  # The state has been deleted since. A state that the run was to create is created empty.
    moving_out = [
        change for change in attempt.commit.plan.changes if change.is_cross_stack and change.source.stack == stack
    ]
    attempt.write_state(stack, state_set.format.unmark_moving_out(state, moving_out))


def _load_open_record(state_set: StateSet, run: RunId) -> VersionedRecord:
    stored = state_set.records.load(run)
    if stored is None or not stored.record.is_open:
        message = f"{run} is not open in this store, so there is nothing to abandon. See `stateshift history`."
        raise TerminalError(Reason.RUN_NOT_FOUND, message)
    return stored
