"""The plan of an undo: a run's recorded changes, inverted and checked against the current states.

It includes the objects that were added to a container (a module, resource, namespace or construct) since the run
created it. A container's origin, the container that it replaced, is inferred from the run's recorded objects and never
from the moves as written: a pattern or a merge has no inverse.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Generic, TypeVar

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Plan, RunId, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.move_resolver import require_state
from stateshift.core.pending_writes import ChangeProgress, get_identity_at, require_resumable
from stateshift.core.state_diff import index_identities, is_same_object
from stateshift.core.state_format import PriorStateLoader, State, States, StateT, UndoContext
from stateshift.core.text import format_count, format_list


def invert_plan(run: RunId, plan: Plan, states: States) -> Plan:
    # A removed duplicate is not restored beside the retained entry: a deploy would delete the object through one.
    duplicates = {change.after: change for change in plan.changes if change.is_duplicate}
    inverses = [change.invert() for change in plan.changes if not change.is_duplicate]
    inverted_addresses = {change.before for change in inverses}
    inverses += [change.invert() for address, change in duplicates.items() if address not in inverted_addresses]

    progress = ChangeProgress(inverses, states, Reason.CANNOT_UNDO)
    departures = {change.before for change in inverses if progress.is_at_source(change)}
    changes, skipped = [], []
    for change in inverses:
        is_at_source, is_at_destination = change.before in departures, progress.is_at_destination(change)
        if not is_at_source and (is_at_destination or change.after is None):
            skipped.append(f"{change.after or change.before} is already as it was before {run}.")
            continue
        if change.before and not is_at_source:
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"{run} left {change.identity} at {change.before}, which now holds "
                f"{get_identity_at(states, change.before) or 'nothing'}. Undo the run that has moved the object since, "
                "or write a new StateRefactor.",
            )
        if change.after:
            require_state(change.after.stack, states[change.after.stack])
        identity = get_identity_at(states, change.after) if change.after not in departures else None
        # After an abandoned move, both addresses may hold the object.
        if identity and not (is_at_destination and is_same_object(states, change.source, change.destination)):
            message = f"{change.after} has been filled since {run}, by {identity}. Move or forget that object first."
            raise TerminalError(Reason.CANNOT_UNDO, message)
        changes.append(replace(change, is_duplicate=is_at_destination))
    require_resumable(changes, states)
    warning = f"{run} skipped {format_count(len(plan.skipped), 'move')}. An undo reverts only the moves that it made."
    inverse = Plan(tuple(changes), restored_dependencies=plan.removed_dependencies, undoes=run, skipped=tuple(skipped))
    return inverse.with_appended(warnings=(warning,) if plan.skipped else ())


def check_reimported_objects(plan: Plan, states: States, load_prior_state: PriorStateLoader[State]) -> Plan:
    """Refuse `plan`, or make it need approval, if an object that it restores may have been imported since.

    With two entries for one object, a deploy that deletes either entry destroys the object.
    """
    descriptions, approval_inputs = [], []
    for change, candidate in _find_reimport_candidates(plan, states, load_prior_state):
        fingerprint = load_prior_state(candidate.stack).get_fingerprint(change.destination.address)
        if fingerprint is not None and fingerprint == states[candidate.stack].get_fingerprint(candidate.address):
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"{change.destination} ({change.identity}) was forgotten, and is tracked again as {candidate.address}. "
                "Forget that entry first, or rename it with a new StateRefactor.",
            )
        descriptions.append(f"{change.destination} has the type and id of {candidate.address}")
        approval_input = ("possibleDuplicate", candidate.stack.name, change.destination.address, candidate.address)
        approval_inputs.append(approval_input)
    if not descriptions:
        return plan
    approval_reason = (
        f"{plan.approval_reason} {format_list(descriptions)}, which is a newer entry. If both are one object, a deploy "
        "that deletes either entry destroys it: forget the newer entry first. Otherwise approve the plan."
    )
    return replace(plan, approval_reason=approval_reason.lstrip()).with_appended(approval_inputs=tuple(approval_inputs))


def _find_reimport_candidates(
    plan: Plan, states: States, load_prior_state: PriorStateLoader[State]
) -> Iterator[tuple[Change, StackAddress]]:
    """Yield each new entry that has the identity of an object that `plan` restores to the same stack."""
    added_changes = (change for change in plan.changes if change.before is None and change.identity.id)
    additions = {(change.destination.stack, change.identity): change for change in added_changes}
    changed_addresses = {address for change in plan.changes for address in (change.before, change.after)}
    for stack in sorted({stack for stack, _ in additions}):
        for address, identity in index_identities(states[stack]).items():
            change, candidate = additions.get((stack, identity)), StackAddress(stack, address)
            if (
                change
                and candidate not in changed_addresses
                and load_prior_state(stack).get_identity(address) != identity
            ):
                yield change, candidate


ContainerT = TypeVar("ContainerT", bound=Hashable)


class Hierarchy(ABC, Generic[StateT, ContainerT]):
    """A tool's containers, of type `ContainerT`. `str(container)` names one in messages."""

    @abstractmethod
    def list_containers(self, state: StateT, address: str) -> Iterable[ContainerT]:
        """List the containers of the object at `address`, innermost first."""

    def list_enclosing_containers(self, state: StateT, address: str) -> Iterable[ContainerT]:
        """List the containers whose existence the object at `address` proves."""
        return self.list_containers(state, address)

    @abstractmethod
    def infer_origin(self, container: ContainerT, change: Change) -> ContainerT | None:
        """Return the container to which `change` takes a member of `container`, if its relative address stays."""

    @abstractmethod
    def move_to_origin(
        self, source: StackAddress, container: ContainerT, origin: ContainerT, stack: Stack
    ) -> Change | None:
        """Return the change that takes `source` from `container` to `origin` in `stack`, or None if it is unsafe."""

    def is_disposable(self, address: str) -> bool:
        """Return whether a deploy deletes nothing when it drops the entry at `address`."""
        return False


def add_later_objects(undo: UndoContext[StateT], hierarchy: Hierarchy[StateT, ContainerT]) -> Plan:
    """Return `undo.inverse` with a change for each later object. Raise `CannotUndo` if one has no destination."""
    return _Planner(undo, hierarchy).create_plan()


def append_later_changes(undo: UndoContext[StateT], changes: Sequence[Change]) -> Plan:
    """Return `undo.inverse` with `changes` appended. Raise `CannotUndo` if a destination is occupied."""
    if not changes:
        return undo.inverse
    vacated = {change.before for change in (*undo.inverse.changes, *changes)}
    filled = {change.after for change in undo.inverse.changes}
    for change in changes:
        if change.after in filled or (get_identity_at(undo.states, change.after) and change.after not in vacated):
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"{change.source} was added after {undo.inverse.undoes} and would move to {change.destination}, "
                "which is occupied. Move or forget one of the two objects first.",
            )
        filled.add(change.after)
    side_effect = (
        f"Also moves {format_count(len(changes), 'object')} added after {undo.inverse.undoes}: "
        f"{format_list(f'{change.source.address} to {change.destination.address}' for change in changes)}."
    )
    plan = undo.inverse.with_appended(changes=tuple(changes), side_effects=(side_effect,))
    require_resumable(plan.changes, undo.states)
    return plan


def require_approval_without_history(plan: Plan, addresses: Sequence[StackAddress]) -> Plan:
    """Make `plan` wait for approval, because no state shows whether the objects at `addresses` predate the run."""
    if not addresses:
        return plan
    approval_reason = (
        f"The state from before {plan.undoes} is no longer available, so it is unknown whether "
        f"{format_list(addresses)} existed then. Check that the plan leaves each at the address that the reverted code "
        "declares. If it does not, write a new StateRefactor instead."
    )
    inputs = tuple(("unknownAge", address.stack.name, address.address) for address in sorted(addresses))
    return replace(plan, approval_reason=approval_reason).with_appended(approval_inputs=inputs)


class _Planner(Generic[StateT, ContainerT]):
    def __init__(self, undo: UndoContext[StateT], hierarchy: Hierarchy[StateT, ContainerT]) -> None:
        self._undo = undo
        self._hierarchy = hierarchy
        self._get_origin = cache(self._infer_origin)
        self._recorded = {change.before for change in undo.inverse.changes}
        self._members: dict[tuple[Stack, ContainerT], list[Change]] = defaultdict(list)
        for change in undo.inverse.changes:
            if change.before and change.after and not hierarchy.is_disposable(change.before.address):
                for container in self._list_containers(change.before):
                    self._members[container].append(change)

    def create_plan(self) -> Plan:
        changes, candidates, unmovable = [], [], []
        for source in self._list_unrecorded(stack for stack, _ in self._members):
            created_parents = [container for container in self._list_containers(source) if self._was_created(container)]
            if not created_parents:
                continue
            change = self._move_back(source, created_parents)
            if self._hierarchy.is_disposable(source.address):
                change = change if change and self._is_free(change.destination) else None
            else:
                candidates.append(source)
                if change is None:
                    unmovable.append((source, created_parents[0][1]))
            if change:
                changes.append(change)
        if candidates and self._prior_states is None:
            return require_approval_without_history(append_later_changes(self._undo, changes), candidates)
        if unmovable:
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"{self._undo.inverse.undoes} created {unmovable[0][1]}, and "
                f"{format_list(source for source, _ in unmovable)} was added since. The undo has no safe address for "
                "that object, and the reverted code would delete it. Move or forget the object first, "
                "or write a new StateRefactor.",
            )
        return append_later_changes(self._undo, changes)

    def _move_back(self, source: StackAddress, containers: Iterable[tuple[Stack, ContainerT]]) -> Change | None:
        for container in containers:
            if origin := self._get_origin(container):
                return self._hierarchy.move_to_origin(source, container[1], origin[1], origin[0])
        return None

    def _infer_origin(self, container: tuple[Stack, ContainerT]) -> tuple[Stack, ContainerT] | None:
        """Return the one container from which all members of `container` came, if the run emptied it."""
        members = self._members[container]
        origins = {(change.destination.stack, self._hierarchy.infer_origin(container[1], change)) for change in members}
        stack, origin = origins.pop()
        if origins or origin is None:
            return None
        remaining = self._retained_containers if self._prior_states is not None else self._unrecorded_containers
        return None if (stack, origin) in remaining else (stack, origin)

    def _was_created(self, container: tuple[Stack, ContainerT]) -> bool:
        return container in self._members and container not in self._retained_containers

    def _is_free(self, address: StackAddress) -> bool:
        return address not in self._destinations and not get_identity_at(self._undo.states, address)

    @cached_property
    def _destinations(self) -> set[StackAddress | None]:
        return {change.after for change in self._undo.inverse.changes}

    @cached_property
    def _retained_containers(self) -> set[tuple[Stack, ContainerT]]:
        """The containers that held some object both before and after the run. Without history: a recorded one."""
        undo, retained_containers = self._undo, set()
        destinations = {change.source: change.after for change in undo.original.changes if change.before}
        prior_states = self._prior_states or {}
        sources = [
            StackAddress(stack, address) for stack, state in prior_states.items() for address in state.list_addresses()
        ]
        for source in sources or destinations:
            destination = destinations.get(source, source)
            if destination is None or self._hierarchy.is_disposable(source.address):
                continue
            prior_state = prior_states.get(source.stack, undo.states[source.stack])
            enclosing = self._hierarchy.list_enclosing_containers(prior_state, source.address)
            containers = {(source.stack, container) for container in enclosing}
            # A container that an unmoved object has only now, such as a construct path, is as old as that object.
            current = set(self._list_containers(destination))
            retained_containers |= containers & current if source in destinations else containers | current
        return retained_containers

    @cached_property
    def _unrecorded_containers(self) -> set[tuple[Stack, ContainerT]]:
        addresses = self._list_unrecorded(self._undo.states)
        return self._retained_containers.union(*map(self._list_containers, addresses))

    @cached_property
    def _prior_states(self) -> dict[Stack, StateT] | None:
        """None if any is no longer available. Read only when an unrecorded object shares a container."""
        states = {}
        for stack in sorted(self._undo.inverse.stacks - self._undo.created_stacks):
            if (state := self._undo.load_prior_state(stack)) is None:
                return None
            states[stack] = state
        return states

    def _list_unrecorded(self, stacks: Iterable[Stack]) -> list[StackAddress]:
        states = self._undo.states
        addresses = (
            StackAddress(stack, address) for stack in sorted(set(stacks)) for address in states[stack].list_addresses()
        )
        return [address for address in addresses if address not in self._recorded]

    def _list_containers(self, address: StackAddress) -> list[tuple[Stack, ContainerT]]:
        containers = self._hierarchy.list_containers(self._undo.states[address.stack], address.address)
        return [(address.stack, container) for container in containers]
