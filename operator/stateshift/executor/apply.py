"""Applying a committed plan of changes, or a rewrite of a whole state."""

from functools import cache, partial

from msgspec.structs import replace

from stateshift.api.reasons import Reason, Step
from stateshift.core.changes import Plan, RunId, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.pending_writes import PreparedWrite, get_identity_at, prepare_writes
from stateshift.core.state_format import State, States
from stateshift.core.text import format_list
from stateshift.executor.attempt import Attempt
from stateshift.executor.job import PreparedPlan
from stateshift.executor.record import Commit, Record
from stateshift.executor.run_history import RecordedRun, RunHistory
from stateshift.executor.state_set import StateSet


def prepare_validated_writes(state_set: StateSet, plan: Plan, states: States) -> list[PreparedWrite]:
    writes = prepare_writes(state_set.format, plan, states, cache(partial(_load_prior_state, state_set, plan.undoes)))
    for write in writes:
        state_set.get_backend(write.stack).states.validate_state(write.stack.name, write.state)
    return writes


def prepare_pending_writes(state_set: StateSet, record: Record) -> list[PreparedWrite]:
    """Return the writes that a committed run has not made, judging by `record` and the states as last read."""
    commit = record.commit
    assert commit
    if record.outcome:
        return []
    if commit.plan.method == "rewrite":
        return _prepare_pending_rewrite(state_set, commit)
    _require_not_reversed(state_set, commit)
    return prepare_validated_writes(state_set, commit.plan, state_set.states)


def apply_plan(attempt: Attempt, prepared: PreparedPlan | None) -> None:
    plan = attempt.commit.plan
    writes = prepared.writes if prepared else prepare_pending_writes(attempt.state_set, attempt.record)
    _mark_undone(attempt)
    _mark_reverted_runs(attempt)
    if writes:
        attempt.set_pending_markers({write.stack for write in writes}, plan.changes)
    for step in plan.steps:
        for write in writes:
            if write.step is step:
                attempt.write_state(write.stack, write.state)
        if step is not Step.PENDING_CLEARED:  # That step follows the outcome.
            attempt.complete_step(step)
    _unmark_reinstated_runs(attempt)


def _prepare_pending_rewrite(state_set: StateSet, commit: Commit) -> list[PreparedWrite]:
    if commit.result is None:
        return []
    (base,) = commit.base_states
    current = state_set.states[base.stack]
    desired = state_set.get_backend(base.stack).states.load_snapshot(base.stack.name, commit.result)
    result = state_set.format.restore_state(base.stack, current, desired)
    if result is None:
        return []
    if current.version != base.version:
        raise TerminalError(
            Reason.DIVERGED,
            f"{base.stack} matches neither the start nor the end of the plan: another client has written it since.",
        )
    return [PreparedWrite(Step.REWRITTEN, base.stack, result)]


def _require_not_reversed(state_set: StateSet, commit: Commit) -> None:
    """Refuse a move that may have been finished and then reversed. By identities alone it seems not to have begun."""
    states = state_set.states
    moves = [change for change in commit.plan.changes if change.is_cross_stack and not change.is_duplicate]
    stacks = {address.stack for move in moves for address in (move.source, move.destination)}
    if (
        moves
        and all(
            get_identity_at(states, move.before) == move.identity != get_identity_at(states, move.after)
            for move in moves
        )
        and all(states[stack].version != commit.get_base_state(stack).version for stack in stacks)
        and not any(state_set.get_backend(stack).list_pending_moves(stack.name, states[stack]) for stack in stacks)
    ):
        raise TerminalError(
            Reason.DIVERGED,
            f"{format_list(sorted(stacks))} have all been written since the plan was made, with no pending "
            "marker, and the objects are at their sources. The move may have been finished and then reversed.",
        )


def _mark_undone(attempt: Attempt) -> None:
    """Mark the undone run before the undo's first write, so that it is never Ready while its result is reverted."""
    records, undone_run = attempt.state_set.records, attempt.commit.plan.undoes
    stored = records.load(undone_run) if undone_run else None
    if stored and stored.record.undone_by != attempt.record.run:
        attempt.locks.verify()
        records.save(replace(stored.record, undone_by=attempt.record.run), stored)


def _mark_reverted_runs(attempt: Attempt) -> None:
    """Mark the runs that a restore reverts, also before the write. A run that is undone keeps its first cause."""
    if reverts := attempt.commit.plan.reverts:
        for run in _read_history(attempt).find_runs(reverts):
            if run.stored.record.undone_by is None:
                _save_undone_by(attempt, run, attempt.record.run)


def _unmark_reinstated_runs(attempt: Attempt) -> None:
    """Unmark the reinstated runs after the write, so that each is Ready only once the state holds its result."""
    if reinstates := attempt.commit.plan.reinstates:
        history = _read_history(attempt)
        for run in history.find_runs(reinstates):
            if (undone_by := history.find_reverter_elsewhere(run)) != run.stored.record.undone_by:
                _save_undone_by(attempt, run, undone_by)


def _read_history(attempt: Attempt) -> RunHistory:
    (base,) = attempt.commit.base_states
    return RunHistory(attempt.state_set, base.stack)


def _save_undone_by(attempt: Attempt, run: RecordedRun, undone_by: RunId | None) -> None:
    attempt.locks.verify()
    run.records.save(replace(run.stored.record, undone_by=undone_by), run.stored)


def _load_prior_state(state_set: StateSet, undone_run: RunId | None, stack: Stack) -> State:
    record = state_set.records.read(undone_run) if undone_run else None
    assert record, "only an undo reads prior states"
    assert record.commit
    return state_set.load_prior_state(record.commit, stack)
