"""The writes that remain, derived from a plan and the current states, for a first attempt and a resumed one alike.

Progress is read from the objects' identities, because another program may have finished the move, or deployed, since
the plan was made.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stateshift.api.reasons import Reason, Step
from stateshift.core.changes import Change, Plan, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import PriorStateLoader, StackEdit, State, StateFormat, States, StateT
from stateshift.core.text import format_list


@dataclass(frozen=True)
class PreparedWrite:
    step: Step
    stack: Stack
    state: State


def prepare_writes(
    state_format: StateFormat[StateT],
    plan: Plan,
    states: Mapping[Stack, StateT],
    load_prior_state: PriorStateLoader[StateT],
) -> list[PreparedWrite]:
    """Make every remaining edit in memory, so that any refusal by the tool precedes the first write.

    Destinations are written before sources, so that every object is always in at least one state.
    """
    states = dict(states)
    edits = compute_pending_edits(plan.changes, states)
    sources = {change.source.stack for change in plan.changes if change.is_cross_stack}
    writes = []
    for edit in edits:
        moving_out = [change for change in edit.removals if change.is_cross_stack]
        if moving_out and (marked_state := state_format.mark_moving_out(states[edit.stack], moving_out)):
            states[edit.stack] = marked_state
            writes.append(PreparedWrite(Step.SOURCE_MARKED, edit.stack, marked_state))
    for stack, changes in _find_missing_guards(plan, states).items():
        states[stack] = state_format.write_guards(states[stack], changes)
        if all(edit.stack != stack for edit in edits):
            writes.append(PreparedWrite(Step.DESTINATION_ADDED, stack, states[stack]))
    for edit in sorted(edits, key=lambda edit: edit.stack in sources):
        states[edit.stack] = state_format.apply_edit(edit, plan, states, load_prior_state)
        step = Step.SOURCE_DROPPED if edit.stack in sources else Step.DESTINATION_ADDED
        writes.append(PreparedWrite(step if sources else Step.RENAMED, edit.stack, states[edit.stack]))
    return writes


def compute_pending_edits(changes: Sequence[Change], states: States) -> list[StackEdit]:
    """Return one edit for each stack that does not yet hold the result of `changes`.

    Raises `Diverged` if an object is at neither its source nor its destination.
    """
    progress = ChangeProgress(changes, states, Reason.DIVERGED)
    departures = {change.before: change for change in changes if progress.is_at_source(change)}
    arrivals = {change.after for change in departures.values() if not change.is_duplicate}
    edits: dict[Stack, StackEdit] = {}
    diverged = []
    for change in changes:
        is_at_source = departures.get(change.before) is change
        is_occupied = get_identity_at(states, change.after) and change.after not in departures
        if (
            change.after is None
            or progress.is_at_destination(change)
            or (change.is_duplicate and change.after in arrivals)
        ):
            _add_to_edits(edits, change, states, must_add=False, must_remove=is_at_source)
        elif (change.before and not is_at_source) or change.is_duplicate or is_occupied:
            diverged.append(change)
        else:
            _add_to_edits(edits, change, states, must_add=True, must_remove=is_at_source)
    if diverged:
        details = (f"{change.identity} was expected, but {describe_endpoints(change, states)}" for change in diverged)
        raise TerminalError(
            Reason.DIVERGED, f"The states match neither the start nor the end of the move: {format_list(details, 3)}."
        )
    return [edits[stack] for stack in sorted(edits)]


def get_identity_at(states: States, address: StackAddress | None) -> ResourceIdentity | None:
    return states[address.stack].get_identity(address.address) if address else None


def describe_endpoints(change: Change, states: States) -> str:
    """Say what the source and the destination of `change` hold."""
    endpoints = filter(None, (change.before, change.after))
    return " and ".join(f"{address} holds {get_identity_at(states, address) or 'nothing'}" for address in endpoints)


class ChangeProgress:
    """Whether each change's object is at its source or at its destination.

    Identities decide, except at a reused address: one that the changes vacate and then fill with an equal identity,
    as in a shift of modules that each hold a data source. In a stack with atomic writes, the other addresses of that
    write indicate which object a reused address holds.
    """

    def __init__(self, changes: Sequence[Change], states: States, reason: Reason) -> None:
        """Raise `TerminalError` with `reason` if the indicators of a reused address disagree."""
        self._states = states
        self._is_refilled: dict[StackAddress, bool] = {}  # Whether the second object has replaced the first.
        reused_addresses = _find_reused_addresses(changes)
        indications: dict[Stack, set[bool]] = defaultdict(set)  # True: the stack has been written.
        for change, address in _find_indicators(changes, reused_addresses):
            is_present = get_identity_at(states, address) == change.identity
            indications[address.stack].add(is_present == (address == change.after))
        for address, identity in reused_addresses.items():
            if len(indications[address.stack]) != 1:
                raise TerminalError(
                    reason,
                    f"{address} may hold either of two objects with the same identity ({identity}), because only some "
                    "of the objects that move with them are in place. Move those back, or write a new StateRefactor.",
                )
            self._is_refilled[address] = True in indications[address.stack]

    def is_at_source(self, change: Change) -> bool:
        source = change.before
        return bool(
            source and get_identity_at(self._states, source) == change.identity and not self._is_refilled.get(source)
        )

    def is_at_destination(self, change: Change) -> bool:
        destination = change.after
        if destination is None or destination == change.before:
            return False
        is_refilled = self._is_refilled.get(destination, True)
        return get_identity_at(self._states, destination) == change.identity and is_refilled


def require_resumable(changes: Sequence[Change], states: States) -> None:
    """Raise `NeedsTwoRuns` if a resumed run could not read the progress of `changes` from the states."""
    moves = [change for change in changes if change.is_cross_stack]
    if bidirectional_stacks := {move.source.stack for move in moves} & {move.destination.stack for move in moves}:
        raise TerminalError(
            Reason.NEEDS_TWO_RUNS,
            f"{min(bidirectional_stacks)} would both lose objects to another stack and gain objects from one. "
            "Use one StateRefactor for each direction.",
        )
    reused_addresses = _find_reused_addresses(changes)
    indicated_stacks = {address.stack for _, address in _find_indicators(changes, reused_addresses)}
    for address, identity in reused_addresses.items():
        if not (address.stack in indicated_stacks and states[address.stack].has_atomic_writes):
            raise TerminalError(
                Reason.NEEDS_TWO_RUNS,
                f"{address} would be vacated and then filled by an object with the same type and id "
                f"({identity}), so a resumed run could not distinguish the two. Use two StateRefactors.",
            )


def _add_to_edits(
    edits: dict[Stack, StackEdit], change: Change, states: States, *, must_add: bool, must_remove: bool
) -> None:
    def get_edit(stack: Stack) -> StackEdit:
        return edits.get(stack) or edits.setdefault(stack, StackEdit(stack))

    before, after = change.before, change.after
    if before and after and not change.is_cross_stack:
        if must_remove:
            edit = get_edit(before.stack)
            (edit.renames if must_add else edit.deduplications).append(change)
        return
    if after and must_add:
        get_edit(after.stack).additions.append(change)
    if before and (
        must_remove or (states[before.stack].is_moving_out(before.address) and not get_identity_at(states, before))
    ):
        get_edit(before.stack).removals.append(change)


def _find_missing_guards(plan: Plan, states: States) -> dict[Stack, list[Change]]:
    """Return, by destination, the moves that the tool's own command has finished without `Change.guard`."""
    unguarded_moves = defaultdict(list)
    for change in plan.guarded_changes:
        address, state = change.destination.address, states[change.destination.stack]
        is_in_place = (
            change.is_cross_stack and not state.has_atomic_writes and state.get_identity(address) == change.identity
        )
        if is_in_place and change.guard and not state.has_guard(address, change.guard):
            unguarded_moves[change.destination.stack].append(change)
    return unguarded_moves


def _find_reused_addresses(changes: Sequence[Change]) -> dict[StackAddress, ResourceIdentity]:
    vacated_identities = {change.before: change.identity for change in changes if change.before != change.after}
    return {
        change.after: change.identity
        for change in changes
        if change.after and not change.is_duplicate and vacated_identities.get(change.after) == change.identity
    }


def _find_indicators(
    changes: Sequence[Change], reused_addresses: Mapping[StackAddress, ResourceIdentity]
) -> Iterator[tuple[Change, StackAddress]]:
    """Yield, in stacks with a reused address, each endpoint whose identity changes when its move is written."""
    stacks = {address.stack for address in reused_addresses}
    for change in changes if stacks else ():
        if change.before and change.after and change.before != change.after and not change.is_duplicate:
            for address in (change.before, change.after):
                if address.stack in stacks and address not in reused_addresses:
                    yield change, address
