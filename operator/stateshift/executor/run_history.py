"""The committed runs that involved one state, from the records of every store that reaches it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, ResourceIdentity, RunId, Stack, StackAddress
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import RunError
from stateshift.core.state_format import State
from stateshift.core.storage import ObjectVersion
from stateshift.executor.record import BaseState, Commit
from stateshift.executor.record_store import RecordStore, VersionedRecord
from stateshift.executor.state_set import StateSet


@dataclass(frozen=True)
class RecordedRun:
    records: RecordStore
    stored: VersionedRecord
    commit: Commit
    base: BaseState | None
    """The run's base for the state. None if it involved only other states."""

    @property
    def id(self) -> RunId:
        return self.stored.record.run


class RunHistory:
    def __init__(self, state_set: StateSet, stack: Stack) -> None:
        """Read the records. Only a failure in the run's own store is raised."""
        self._state_set = state_set
        self._stack = stack
        related_stores = state_set.open_related_records(stack.name)
        self.errors = list(related_stores.errors)
        """One for each related store whose records could not be read."""
        runs = self._read_runs(state_set.records)
        for records in (*related_stores.declared, *related_stores.guessed):
            try:
                runs += self._read_runs(records)
            except RunError as error:
                if records in related_stores.declared or error.reason is not Reason.ACCESS_DENIED:
                    self.errors.append(error)
        self.all_runs = sorted(runs, key=lambda run: run.commit.committed_at)
        """Oldest first, including the runs on other states."""
        self.runs = [run for run in self.all_runs if run.base]

    def list_runs_after(self, version: ObjectVersion, state: State) -> list[RecordedRun]:
        """Return the runs that committed after `version`, which holds `state`, was written.

        The server's order of versions decides, or else its own clock: a worker's clock may differ from it.
        """
        if not self.runs:
            return []
        backend = self._state_set.get_backend(self._stack)
        versions = backend.require_history(self._stack.name).list_versions(self._stack.name)
        ages = {(candidate.key, candidate.id): index for index, candidate in enumerate(versions)}
        object_store = backend.record_location.object_store
        list_copies = cache(lambda prefix: {info.key: info.modified_at for info in object_store.list_objects(prefix)})

        def is_after(base: BaseState, committed_at: datetime) -> bool:
            if base.snapshot is None:  # The run created the state, so an older version must have been deleted first.
                deletion_times = (candidate.modified_at for candidate in versions if candidate.is_delete_marker)
                return any(version.modified_at <= deleted_at <= committed_at for deleted_at in deletion_times)
            if base.version == state.version:
                return True
            if base.snapshot.version_id:  # If that version has expired, it was older than any that remains.
                return (
                    ages.get((base.snapshot.key, base.snapshot.version_id), len(ages)) <= ages[version.key, version.id]
                )
            copies = list_copies(f"{backend.record_location.prefix}copies/")
            return version.modified_at < copies.get(base.snapshot.key, committed_at)

        later_indexes = (
            index for index, run in enumerate(self.runs) if run.base and is_after(run.base, run.commit.committed_at)
        )
        return self.runs[next(later_indexes, len(self.runs)) :]

    def compare_reverted_runs(self, later_runs: Sequence[RecordedRun]) -> tuple[tuple[RunId, ...], tuple[RunId, ...]]:
        """Return `Plan.reverts` and `Plan.reinstates` for a restore of the version that precedes `later_runs`."""
        later_ids = {run.id for run in later_runs}
        expected = set(_find_reverted_runs(self.runs[: len(self.runs) - len(later_runs)]))
        # A version from before a run also holds the result of that run's undo.
        expected |= {run.id for run in later_runs if run.commit.plan.undoes not in later_ids}
        current = _find_reverted_runs(self.runs)
        writing_runs = dict.fromkeys(
            run.id for run in self.runs if run.commit.plan.method == "edit" or _is_rewrite(run)
        )
        return (
            tuple(run for run in writing_runs if run in expected and run not in current),
            tuple(run for run in writing_runs if run in current and run not in expected),
        )

    def find_runs(self, ids: Sequence[RunId]) -> list[RecordedRun]:
        """Return the runs with `ids`. Raise an unreadable store's error if it may hold one that is missing."""
        expected = set(ids)
        runs = [run for run in self.runs if run.id in expected]
        if self.errors and expected - {run.id for run in runs}:
            raise self.errors[0]
        return runs

    def find_reverter_elsewhere(self, run: RecordedRun) -> RunId | None:
        """Return a rollback that still keeps `run` reverted, in a state other than this one."""
        undone_by = run.stored.record.undone_by
        if all(other.id != undone_by for other in self.runs):
            return undone_by
        runs_by_uri = defaultdict(list)
        for other in self.all_runs:
            for base in other.commit.base_states:
                runs_by_uri[base.uri].append(other)
        other_states = (runs_by_uri[base.uri] for base in run.commit.base_states if base != run.base)
        return next(filter(None, (_find_reverted_runs(runs).get(run.id) for runs in other_states)), None)

    def _read_runs(self, records: RecordStore) -> list[RecordedRun]:
        return [
            RecordedRun(records, stored, commit, next(filter(self._is_this_state, commit.base_states), None))
            for stored in map_concurrently(records.load_key, (info.key for info in records.list_records()))
            if stored and (commit := stored.record.commit)
        ]

    def _is_this_state(self, base: BaseState) -> bool:
        if base.uri != self._state_set.get_state_uri(self._stack):
            return False
        # With equal names the prefixes are equal too, so another store id means another server.
        is_comparable = base.stack.name == self._stack.name and base.store_id
        return not is_comparable or self._state_set.get_records(self._stack.store).read_store_id() in (
            None,
            base.store_id,
        )


def _is_rewrite(run: RecordedRun) -> bool:
    return run.commit.plan.method == "rewrite" and run.commit.result is not None


def _find_reverted_runs(runs: Iterable[RecordedRun]) -> dict[RunId, RunId]:
    """Map each run that is reverted after `runs`, all of one state and oldest first, to the rollback responsible."""
    reverted_runs: dict[RunId, RunId] = {}
    for run in runs:
        plan = run.commit.plan
        for reinstated_run in plan.reinstates:
            reverted_runs.pop(reinstated_run, None)
        reverted_runs |= dict.fromkeys(filter(None, (plan.undoes, *plan.reverts)), run.id)
    return reverted_runs


_ObjectKey = tuple[str, ResourceIdentity, str]
"""A state's URI (empty for the state that is being restored), an identity, and the address if the id is shared."""


@dataclass(frozen=True)
class Transfer:
    """What the recorded runs did to one object."""

    run: RunId | None = None
    """The last run that moved the object between stacks."""
    destination: Stack | None = None
    was_in_state: bool = False
    first_address: str | None = None
    """The object's address in the state when the first of the later runs changed it there."""


class TransferIndex:
    def __init__(
        self,
        runs: Sequence[RecordedRun],
        later_runs: Sequence[RecordedRun],
        identities: Collection[ResourceIdentity],
        is_unique: Callable[[ResourceIdentity], bool],
    ) -> None:
        """Follow the objects with `identities` through `runs`, oldest first, which include `later_runs`."""
        self._is_unique = is_unique
        self._tracked: dict[_ObjectKey, Transfer] = {}
        self._forgotten: dict[_ObjectKey, Transfer] = {}
        later_keys = {id(run) for run in later_runs}
        for run in runs:
            changes = [change for change in run.commit.plan.changes if change.identity in identities]
            self._apply_changes(run, changes, is_later=id(run) in later_keys)

    def list_departures(self) -> list[tuple[ResourceIdentity, Transfer]]:
        """Return the objects that runs moved out of the state and that another state still tracks."""
        tracked_items = self._tracked.items()
        return [(identity, transfer) for (uri, identity, _), transfer in tracked_items if uri and transfer.was_in_state]

    def find_arrival(self, address: str, identity: ResourceIdentity) -> RunId | None:
        """Return the run that moved the object at `address` into the state, if any did."""
        return self._tracked.get(self._create_key("", identity, address), Transfer()).run

    def _apply_changes(self, run: RecordedRun, changes: Sequence[Change], *, is_later: bool) -> None:
        def create_key(address: StackAddress, identity: ResourceIdentity) -> _ObjectKey:
            base = run.commit.get_base_state(address.stack)
            return self._create_key("" if base == run.base else base.uri, identity, address.address)

        arrivals = {}
        for change in sorted(changes, key=lambda change: change.before is None):
            if change.before is None:
                key = create_key(change.destination, change.identity)
                arrivals[key] = self._forgotten.pop(key, Transfer())
                continue
            key = create_key(change.before, change.identity)
            transfer = self._tracked.pop(key, Transfer())
            if not key[0]:
                first_address = transfer.first_address or (change.before.address if is_later else None)
                transfer = replace(transfer, was_in_state=True, first_address=first_address)
            if change.is_cross_stack:
                transfer = replace(transfer, run=run.id, destination=change.destination.stack)
            if change.after:
                arrivals[create_key(change.after, change.identity)] = transfer
            else:
                self._forgotten[key] = transfer
        self._tracked |= arrivals

    def _create_key(self, uri: str, identity: ResourceIdentity, address: str) -> _ObjectKey:
        return uri, identity, "" if self._is_unique(identity) else address
