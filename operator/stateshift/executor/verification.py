"""Checking a finished run against the current states, so that Ready describes the state and not only the record."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache, cached_property
from itertools import accumulate, islice
from typing import NamedTuple

from msgspec import structs

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, ResourceIdentity, RunId, Stack, StackAddress
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.pending_writes import get_identity_at
from stateshift.core.state_diff import index_identities
from stateshift.core.state_format import AddressMap, MoveStatement, State, States
from stateshift.core.text import format_list
from stateshift.executor.record import Commit, Record
from stateshift.executor.result import RunPhase, RunResult
from stateshift.executor.state_set import ReadCache, StateSet


class Drift(NamedTuple):
    """One object that is not where the run left it. A later run may explain it."""

    source: StackAddress
    destination: StackAddress | None
    """None for a forgotten object."""
    description: str


def find_change_drift(changes: Sequence[Change], states: States) -> Iterator[Drift]:
    arrivals = {change.destination: change for change in changes if change.after and not change.is_duplicate}
    chain_heads = _find_chain_heads(changes, arrivals)
    for change in changes:
        source, destination = change.before, change.after
        if source is None or source == destination or (at_source := get_identity_at(states, source)) is None:
            continue
        if source in arrivals and arrivals[source].identity == at_source:
            continue  # The run itself put this object there.
        if at_source == change.identity and states[source.stack].is_distinctive(at_source):
            yield Drift(source, destination, f"{source} holds {at_source} again")
        elif destination and _is_duplicated(source, destination, states):
            yield _describe_duplicate(source, destination, at_source)
        # In a shift the source is meant to be filled, and only old code also fills the shift's first address.
        elif (
            destination
            and not get_identity_at(states, destination)
            and get_identity_at(states, chain_heads.get(source, source))
        ):
            yield _describe_empty_destination(source, destination, at_source)


def find_skipped_move_drift(
    address_map: AddressMap, statements: Sequence[MoveStatement], changes: Sequence[Change], states: States
) -> Iterator[Drift]:
    """Check the `statements` that produced none of `changes`: their objects had moved already, or did not exist."""
    applied_indexes = {index for change in changes for index in change.move_indexes}
    changed_addresses = {address for change in changes for address in (change.before, change.after)}
    for index, statement in enumerate(statements):
        if index in applied_indexes:
            continue
        for source, destination in _map_addresses(address_map, statement).items():
            at_source = get_identity_at(states, source)
            if source in changed_addresses or source == destination or at_source is None:
                continue
            if statement.move.id is not None and states[source.stack].is_distinctive(at_source):
                if at_source.matches(statement.move.type, statement.move.id):
                    yield Drift(source, destination, f"{source} holds {at_source} again")
            elif _is_duplicated(source, destination, states):
                yield _describe_duplicate(source, destination, at_source)
            else:
                first_destination = address_map.get_destination_selector(statement)
                destinations = accumulate(statements[index + 1 :], address_map.trace_address, initial=first_destination)
                if not any(map(address_map.select_addresses, destinations)):
                    yield _describe_empty_destination(source, destination, at_source)
                break


def find_skipped_forget_drift(
    address_map: AddressMap, stack: Stack, spec: RefactorSpec, states: States
) -> Iterator[Drift]:
    """Check that no object that `spec.forget` pins by id is tracked again. Only a pinned item can be skipped."""
    for item in spec.forget_items:
        for address in address_map.select_addresses(StackAddress(stack, item.address)) if item.id else ():
            identity = get_identity_at(states, address)
            if identity and identity.matches(item.type, item.id) and states[stack].is_distinctive(identity):
                yield Drift(address, None, f"{address} holds {identity}, which was to be forgotten")


def _map_addresses(address_map: AddressMap, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
    """Return where `statement` would move the objects that are at its source now."""
    for address in (statement.move.from_, *statement.move.formerly):
        with suppress(TerminalError):  # The address has been reused for something that the move cannot apply to.
            if pairs := address_map.map_addresses(StackAddress(statement.source, address), statement):
                return pairs
    return {}


def _find_chain_heads(
    changes: Sequence[Change], arrivals: Mapping[StackAddress, Change]
) -> dict[StackAddress, StackAddress]:
    """Map each address in a chain of moves (`a` to `b`, `b` to `c`) to the chain's first address."""
    successors = {change.before: change.after for change in changes if change.before and not change.is_duplicate}
    heads = {}
    for head in successors.keys() - arrivals.keys():
        address = successors[head]
        while address and address not in heads:
            heads[address] = head
            address = successors.get(address)
    return heads


def _is_duplicated(source: StackAddress, destination: StackAddress, states: States) -> bool:
    physical_key = states[source.stack].get_physical_key(source.address)
    if physical_key is not None and physical_key == states[destination.stack].get_physical_key(destination.address):
        return True
    identity = get_identity_at(states, source)
    return bool(
        identity and identity == get_identity_at(states, destination) and states[source.stack].is_distinctive(identity)
    )


def _describe_duplicate(source: StackAddress, destination: StackAddress, identity: ResourceIdentity) -> Drift:
    return Drift(source, destination, f"{source} and {destination} both hold {identity}")


def _describe_empty_destination(source: StackAddress, destination: StackAddress, identity: ResourceIdentity) -> Drift:
    return Drift(source, destination, f"{source} holds {identity} and {destination} is empty")


_MAX_CLOCK_SKEW = timedelta(minutes=15)  # S3 rejects a request from a clock that differs by more.
_MAX_INSPECTED_VERSIONS = 100


class _LaterChanges(NamedTuple):
    """What later runs did at the addresses of the run that is being verified."""

    departures: dict[StackAddress, Change]
    """The first change that moved or forgot the object at each address."""
    arrivals: set[StackAddress]
    format_1_restores: dict[StackAddress, RunId]
    """The restore that changed each address, if it predates format 2 and so marked no run as undone."""


def verify_run(
    state_set: StateSet, record: Record, result: RunResult, read_cache: ReadCache, spec: RefactorSpec | None = None
) -> RunResult:
    """Return `result`, which describes `record`, corrected by the current states.

    `spec` is the run's manifest, if the caller has it. Format 1 records need it to check skipped moves.
    Writes nothing and takes no lock. A state that cannot be read gives a result with the storage reason.
    """
    if record.commit is None or result.reason not in (Reason.APPLIED, Reason.UNDONE):
        return result
    try:
        state_set.require_as_committed(record.commit)
        committed_spec = record.commit.parse_spec() or spec
        return _Verifier(state_set, record, record.commit, read_cache, committed_spec).verify(result)
    except RunError as error:
        message = f"{record.run} has finished, but its result cannot be verified. {error.message}"
        return replace(
            result, phase=RunResult.from_error(record.run, error).phase, reason=error.reason, message=message
        )


def complete_fresh_result(record: Record, result: RunResult, states: States) -> RunResult:
    """Complete the `result` of a run that has just planned and written `states` under their locks."""
    guard_count = len(record.guarded_changes)
    versions = {stack: states[stack].version for stack in _list_verified_stacks(record) if stack in states}
    return replace(
        result, is_deployed=False if guard_count else None, active_guard_count=guard_count, state_versions=versions
    )


def has_active_guard(record: Record, index: int, state: State) -> bool:
    """Return whether `state` carries the destroy guard of the change at `index` in the plan of `record`."""
    assert record.commit
    change = record.commit.plan.changes[index]
    if state.has_retention_guards and record.was_unguarded(index):
        return False  # The guard was removed, so the policy is the user's. Any other guard is back after a restore.
    return change.guard is not None and state.has_guard(change.destination.address, change.guard)


def _list_verified_stacks(record: Record) -> frozenset[Stack]:
    assert record.commit
    plan = record.commit.plan
    return plan.stacks.union(record.commit.stacks or record.stacks) if plan.skipped else plan.stacks


class _Verifier:
    def __init__(
        self, state_set: StateSet, record: Record, commit: Commit, read_cache: ReadCache, spec: RefactorSpec | None
    ) -> None:
        self._state_set = state_set
        self._record = record
        self._commit = commit
        self._read_cache = read_cache
        self._spec = spec
        self._list_versions = cache(lambda history, stack: history.list_versions(stack.name))
        self._read_version = cache(lambda history, stack, version: history.read_version(stack.name, version))
        self._states = read_cache.read_states(state_set, _list_verified_stacks(record))

    def verify(self, result: RunResult) -> RunResult:
        record = self._record
        result = replace(result, state_versions={stack: state.version for stack, state in self._states.items()})
        if result.reason is Reason.UNDONE:
            return result
        guarded_changes = record.guarded_changes.items()
        active_count = sum(
            has_active_guard(record, index, self._states[change.destination.stack]) for index, change in guarded_changes
        )
        result = replace(result, active_guard_count=active_count)
        descriptions: dict[str, None] = {}
        for drift in self._find_drift():
            if drift.destination and (restore := self._later_changes.format_1_restores.get(drift.destination)):
                undone = RunResult.from_record(structs.replace(record, undone_by=restore))
                return replace(undone, store_id=result.store_id, state_versions=result.state_versions)
            if not self._is_explained(drift):
                descriptions[drift.description] = None
        if descriptions:
            message = (
                f"The state no longer holds the result of {record.run}: {format_list(descriptions, 3)}. "
                "Do not deploy yet. Restore a version from `stateshift history`, or apply corrected moves "
                "under a new name. If the change was intended, remove this manifest."
            )
            return replace(result, phase=RunPhase.STALLED, reason=Reason.DRIFTED, message=message)
        if active_count:
            return replace(result, is_deployed=False)
        is_cleared = any(
            self._was_cleared(change) for index, change in guarded_changes if not record.was_unguarded(index)
        )
        return replace(result, is_deployed=is_cleared or None)

    def _find_drift(self) -> Iterator[Drift]:
        state_set, spec, plan = self._state_set, self._spec, self._commit.plan
        yield from find_change_drift(plan.changes, self._states)
        yield from self._find_dropped_objects()
        if spec and plan.skipped:
            stack = state_set.resolve_stack(spec.stack)
            address_map = state_set.format.create_address_map(self._record.run.name, spec, stack, self._states)
            statements = [state_set.resolve_move(spec, move) for move in spec.moves]
            yield from find_skipped_move_drift(address_map, statements, plan.changes, self._states)
            yield from find_skipped_forget_drift(address_map, stack, spec, self._states)

    def _is_explained(self, drift: Drift) -> bool:
        """Return whether a later run filled the source, or moved or forgot the object and it has not come back."""
        if drift.source in self._later_changes.arrivals:
            return True
        departure = self._later_changes.departures.get(drift.destination) if drift.destination else None
        if departure is None or departure.after is None:
            return departure is not None
        is_back = get_identity_at(self._states, drift.source) == departure.identity
        return not (is_back and self._states[drift.source.stack].is_distinctive(departure.identity))

    def _find_dropped_objects(self) -> Iterator[Drift]:
        """Find the objects that a deploy stopped tracking while a retention guard kept them from deletion."""
        list_dropped = cache(lambda stack: self._state_set.get_backend(stack).states.list_dropped_objects(stack.name))
        for index, change in self._record.guarded_changes.items():
            stack = change.destination.stack
            if (
                self._states[stack].has_retention_guards
                and not self._is_in_place(change)
                and not self._record.was_unguarded(index)
            ):
                was_dropped = self._was_dropped_with_guard(change)
                if change.identity in list_dropped(stack) if was_dropped is None else was_dropped:
                    description = (
                        f"a deploy stopped tracking {change.identity} at {change.destination}, and its guard kept it"
                    )
                    yield Drift(change.before or change.destination, change.destination, description)

    def _was_dropped_with_guard(self, change: Change) -> bool | None:
        """Return True if a deploy created another object of the same type and dropped this one while it had its guard.

        Returns False if a deploy cleared the guard first, and None if the state's versions show neither.
        """
        address, first_guarded = change.destination.address, None
        assert change.guard
        for state in self._read_later_versions(change.destination.stack):
            identity = state.get_identity(address)
            if identity == change.identity and state.has_guard(address, change.guard):
                first_guarded = first_guarded or state
            elif first_guarded and identity:
                return False
            elif first_guarded:
                created_ids = set(index_identities(state).values()) - set(index_identities(first_guarded).values())
                return any(identity.type == change.identity.type for identity in created_ids) or None
        return None

    def _read_later_versions(self, stack: Stack) -> Iterator[State]:
        """Yield the versions of `stack` since about the time of the run, oldest first, as far as they can be read."""
        history, earliest_time = self._state_set.get_backend(stack).history, self._commit.committed_at - _MAX_CLOCK_SKEW
        if history is None:
            return
        with suppress(TerminalError):  # The bucket may keep no versions, or the credentials may not read them.
            versions = (
                version
                for version in reversed(self._list_versions(history, stack))
                if version.modified_at >= earliest_time and not version.is_delete_marker
            )
            inspected_versions = islice(versions, _MAX_INSPECTED_VERSIONS)
            yield from filter(None, (self._read_version(history, stack, version) for version in inspected_versions))

    def _was_cleared(self, change: Change) -> bool:
        """Return whether a deploy, and not a later run, removed the guard of `change`."""
        if self._is_in_place(change):
            return True
        departure = self._later_changes.departures.get(change.destination)
        return departure is None or departure.previous_guard is None

    def _is_in_place(self, change: Change) -> bool:
        return get_identity_at(self._states, change.after) == change.identity

    @cached_property
    def _later_changes(self) -> _LaterChanges:
        later_changes = _LaterChanges({}, set(), {})
        for run, commit in self._list_later_runs():
            stacks = self._state_set.match_base_states(commit, self._states)
            is_restore = run.kind == "StateRollback" and commit.plan.method == "rewrite" and commit.plan.undoes is None
            for change in commit.plan.changes if stacks else ():
                source, destination = (
                    StackAddress(stacks[address.stack], address.address)
                    if address and address.stack in stacks
                    else None
                    for address in (change.before, change.after)
                )
                if is_restore and source and not commit.stacks:
                    later_changes.format_1_restores.setdefault(source, run)
                if not is_restore and source != destination:
                    if source:
                        later_changes.departures.setdefault(source, change)
                    if destination:
                        later_changes.arrivals.add(destination)
        return later_changes

    def _list_later_runs(self) -> list[tuple[RunId, Commit]]:
        """Return the runs that committed after this one, oldest first. A run and its undo cancel out."""
        state_set, records = self._state_set, []
        stores = {"", *(stack.store for stack in self._states)}
        for store in stores:
            records += self._read_cache.read_records(state_set, store)
        for store in set(state_set.export_to) - stores - {state_set.store_name}:
            with suppress(RunError):  # The run did not use this store, so the caller need not have access to it.
                records += self._read_cache.read_records(state_set, store)
        later_records = (record for record in records if record.timestamp > self._record.timestamp)
        records = sorted(later_records, key=lambda record: record.timestamp)
        undone_runs = {record.run for record in records if record.undone_by}
        return [
            (record.run, record.commit)
            for record in records
            if record.commit and not record.undone_by and record.commit.plan.undoes not in undone_runs
        ]
