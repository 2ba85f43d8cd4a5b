"""Removing a finished run's destroy guards, and optionally its interlock entries.

The run's own record is reopened, so the locks name that run and `resume` finishes an interrupted removal.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.pending_writes import get_identity_at
from stateshift.core.state_format import GuardPolicy, State, States
from stateshift.executor.apply import prepare_validated_writes
from stateshift.executor.attempt import Attempt
from stateshift.executor.record import Record
from stateshift.executor.state_set import StateSet
from stateshift.executor.verification import has_active_guard


@dataclass(frozen=True)
class GuardRemoval:
    policy: GuardPolicy
    """The guards that this policy covers stay."""
    includes_interlock: bool = False

    def list_candidates(self, state_set: StateSet, record: Record) -> dict[int, Change]:
        """Return the changes of `record`, by index, whose guard or interlock entry is to be removed."""
        assert record.commit
        return {
            index: change
            for index, change in enumerate(record.commit.plan.changes)
            if (
                not self.policy.applies_to(change)
                if change.guard
                else self.includes_interlock and state_set.format.is_interlock(change)
            )
        }


def select_removable(record: Record, changes: Mapping[int, Change], states: States) -> dict[int, Change]:
    """Return the `changes` whose guard or interlock entry is still in `states`."""

    def is_present(index: int, change: Change) -> bool:
        if change.guard:
            return has_active_guard(record, index, states[change.destination.stack])
        return get_identity_at(states, change.after) == change.identity

    return {index: change for index, change in changes.items() if is_present(index, change)}


def start_removal(attempt: Attempt, changes: Mapping[int, Change]) -> None:
    """Remove the guards of `changes`. An error before the intent is recorded closes the record again."""
    try:
        indexes, results = _prepare_states(attempt, changes)
    except Exception:
        attempt.close()
        raise
    attempt.save_guard_removal(indexes, attempt.record.unguarded)
    _write_states(attempt, results)


def resume_removal(attempt: Attempt) -> None:
    changes = {index: attempt.commit.plan.changes[index] for index in attempt.record.unguarding}
    _write_states(attempt, _prepare_states(attempt, changes)[1])


def _prepare_states(attempt: Attempt, changes: Mapping[int, Change]) -> tuple[tuple[int, ...], dict[Stack, State]]:
    """Lock and read the run's stacks. Return the indexes of `changes` still to remove, and the states without them."""
    state_set, states = attempt.state_set, attempt.state_set.states
    states.clear()
    attempt.lock_and_read(attempt.commit.plan.stacks)
    removable = select_removable(attempt.record, changes, states)
    guard_removals, interlock_removals = defaultdict(list), []
    for change in removable.values():
        if change.guard:
            removal = Change(change.after, change.after, change.identity, previous_guard=change.guard)
            guard_removals[change.destination.stack].append(removal)
        else:
            interlock_removals.append(Change(change.after, None, change.identity))
    write_guards = state_set.format.write_guards
    results = {stack: write_guards(states[stack], removals) for stack, removals in guard_removals.items()}
    writes = prepare_validated_writes(state_set, Plan(tuple(interlock_removals)), states | results)
    return tuple(sorted(removable)), results | {write.stack: write.state for write in writes}


def _write_states(attempt: Attempt, results: States) -> None:
    attempt.set_pending_markers(results, ())
    for stack in sorted(results):
        attempt.write_state(stack, results[stack])
    attempt.locks.verify()
    attempt.save_guard_removal((), tuple(sorted({*attempt.record.unguarded, *attempt.record.unguarding})))
