"""A store's runs and a stack's versions. Nothing here writes or takes a lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from stateshift.api.reasons import Reason
from stateshift.core.changes import RunId, Stack
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.storage import ObjectVersion
from stateshift.executor.record import Record
from stateshift.executor.record_store import RecordInfo
from stateshift.executor.result import RunPhase, RunResult
from stateshift.executor.state_set import ReadCache, StateSet
from stateshift.executor.verification import verify_run


@dataclass(frozen=True)
class HistoryRun:
    record: Record
    result: RunResult

    @property
    def timestamp(self) -> datetime:
        return self.record.timestamp


@dataclass(frozen=True)
class HistoryVersion:
    version: ObjectVersion
    object_count: int | None = None
    """None if the version is a delete marker, is only a part of a state, or cannot be read."""
    unreadable_reason: Reason | None = None
    changed_by: RunId | None = None
    """The run that read this version and then changed the state."""


@dataclass(frozen=True)
class History:
    """Runs and versions, newest first."""

    runs: Sequence[HistoryRun]
    omitted_run_count: int
    versions: Sequence[HistoryVersion] = ()
    omitted_version_count: int = 0
    errors: Sequence[TerminalError] = ()
    """An error for each item that could not be listed. The rest is still shown, because it may be urgently needed."""


def read_history(state_set: StateSet, stack_name: str | None, limit: int) -> History:
    """Return the runs and versions of `stack_name`, or the runs of all stacks. Open runs are listed beyond `limit`."""
    stack = state_set.resolve_stack(stack_name) if stack_name else None
    outcomes = map_concurrently(lambda info: _read_record(state_set, info), state_set.records.list_records())
    errors = [item for item in outcomes if isinstance(item, TerminalError)]
    records = [item for item in outcomes if isinstance(item, Record) and (stack is None or stack in item.stacks)]
    unsorted_runs = (HistoryRun(record, get_recorded_result(record)) for record in records)
    runs = sorted(unsorted_runs, key=lambda run: run.timestamp, reverse=True)
    listed_runs = [run for index, run in enumerate(runs) if index < limit or run.record.is_open]
    history = History(listed_runs, len(runs) - len(listed_runs), errors=errors)
    if stack is None:
        return history
    try:
        versions = _list_versions(state_set, stack)
    except TerminalError as error:
        return replace(history, errors=[*errors, error])
    changed_by = _index_runs_by_base_version(runs, stack)
    described_versions = map_concurrently(
        lambda item: _describe_version(state_set, stack, item, changed_by), versions[:limit]
    )
    return replace(history, versions=described_versions, omitted_version_count=len(versions) - len(described_versions))


def find_record(state_set: StateSet, candidates: Sequence[RunId]) -> Record:
    """Return the record of the one of `candidates` that the store has. Prefers an open run, then a committed run."""
    records = [record for run in candidates if (record := state_set.records.read(run))]
    records = [item for item in records if item.is_open] or [item for item in records if item.commit] or records
    name = candidates[0].qualified_name
    if not records:
        raise TerminalError(
            Reason.RUN_NOT_FOUND, f"This store has no run named {name}. `stateshift history` lists its runs."
        )
    if len(records) > 1:
        qualified_names = " or ".join(f"{record.run.kind}/{name}" for record in records)
        raise TerminalError(Reason.AMBIGUOUS, f"Two runs are named {name}. Write {qualified_names}.")
    return records[0]


def get_recorded_result(record: Record) -> RunResult:
    if record.commit:
        return RunResult.from_record(record)
    if record.is_open or record.outcome is None:
        message = f"{record.run} has begun, and has written no state."
        return RunResult(record.run, RunPhase.RETRYING, Reason.RUNNING, message, is_open=record.is_open)
    return RunResult(record.run, RunPhase.STALLED, record.outcome.reason, record.outcome.message)


def get_verified_result(state_set: StateSet, record: Record, read_cache: ReadCache | None = None) -> RunResult:
    """Return the run's result as the current states show it."""
    return verify_run(state_set, record, get_recorded_result(record), read_cache or ReadCache())


def _read_record(state_set: StateSet, info: RecordInfo) -> Record | TerminalError | None:
    try:
        return state_set.records.read_key(info.key)
    except TerminalError as error:
        return error


def _list_versions(state_set: StateSet, stack: Stack) -> Sequence[ObjectVersion]:
    if versions := state_set.primary_backend.require_history(stack.name).list_versions(stack.name):
        return versions
    raise TerminalError(Reason.STACK_NOT_FOUND, f"{stack} has no state. Check its name, the bucket and the prefix.")


def _index_runs_by_base_version(runs: Sequence[HistoryRun], stack: Stack) -> dict[str | None, RunId]:
    bases = ((base, run.record.run) for run in runs if run.record.commit for base in run.record.commit.base_states)
    return {base.version: run for base, run in bases if base.stack == stack and base.version}


def _describe_version(
    state_set: StateSet, stack: Stack, version: ObjectVersion, changed_by: Mapping[str | None, RunId]
) -> HistoryVersion:
    if version.is_delete_marker:
        return HistoryVersion(version)
    try:
        state = state_set.primary_backend.require_history(stack.name).read_version(stack.name, version)
        if state is None:
            return HistoryVersion(version)
        return HistoryVersion(version, sum(1 for _ in state.list_addresses()), changed_by=changed_by.get(state.version))
    except TerminalError as error:
        return HistoryVersion(version, unreadable_reason=error.reason)
