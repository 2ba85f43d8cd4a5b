"""The in-memory state that a rollback modifies, and the writer that saves the rollback's progress."""

import threading
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from enum import StrEnum

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import Stack
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.json_codec import JsonObject, encode_indented, encode_raw
from stateshift.core.storage import Blob
from stateshift.executor.attempt import Attempt
from stateshift.executor.record import OperationProgress
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.backend import CdkdStateClient
from stateshift.tools.cdkd.rollback.classifier import DELETE_ACTIONS, REPLACEMENT_ACTIONS, REVERT_ACTIONS, Action, Step
from stateshift.tools.cdkd.rollback.journal import Journal
from stateshift.tools.cdkd.rollback.resources import Resource
from stateshift.tools.cdkd.state import CdkdState
from stateshift.tools.common import object_backend
from stateshift.tools.common.timestamps import to_millis

_LAST_LEGACY_SCHEMA = 8
_MAX_STALENESS_SECONDS = 1.0  # Applies to the last lock verification and to the progress in the run record.


class OperationStatus(StrEnum):
    DONE = "Done"
    SKIPPED = "Skipped"
    WARNING = "Warning"
    FAILED = "Failed"


class WorkingState:
    """A mutable copy of a stack's records. Planning and applying both update it with `apply_step`."""

    def __init__(self, state: CdkdState) -> None:
        self.has_modern_schema = state.schema > _LAST_LEGACY_SCHEMA
        """Whether the rules of later cdkd releases apply."""
        self.records = {
            address: Resource.parse(raw, f"The record {address} in {state.location}")
            for address, raw in state.records.items()
        }
        self._location = state.location
        self._orphans: list[JsonObject] = state.get_field("orphans", [])
        self._superseded: list[JsonObject] = state.get_field("supersededResources", [])
        self._retired_generations = dict(state.metadata.retired_name_generations)
        self._has_name_generations = "stackInstanceId" in state.fields

    @property
    def is_empty(self) -> bool:
        return not (self.records or self._orphans or self._superseded)

    def list_physical_ids(self) -> list[tuple[str, str]]:
        """Return the type and the physical id of every resource, including the detached resources."""
        return [(resource.type, resource.id) for _, resource in (*self.records.items(), *self.iter_detached())]

    def iter_records_except(self, addresses: Collection[str]) -> Iterator[tuple[str, Resource]]:
        return ((address, record) for address, record in self.records.items() if address not in addresses)

    def iter_detached(self) -> Iterator[tuple[str, Resource]]:
        """Yield each resource that the stack retained or has yet to delete, with its former logical id."""
        for item in (*self._orphans, *self._superseded):
            yield item["logicalId"], Resource.parse(encode_raw(item["state"]), self._location)

    def apply_step(self, step: Step, restored: Resource | None = None) -> None:
        """Record that `step` succeeded. `restored` overrides `step.previous` if a re-created resource has a new id."""
        is_orphaned_create = step.action is Action.ORPHAN and step.entry.is_create
        if step.action in REVERT_ACTIONS:
            self.records[step.entry.address] = step.previous
        elif step.action in REPLACEMENT_ACTIONS:
            self._restore_record(step, restored or step.previous)
        elif step.action in DELETE_ACTIONS or step.action in (Action.RETAIN, Action.SHARED) or is_orphaned_create:
            self._remove_record(step)

    def merge_into(self, state: CdkdState) -> CdkdState:
        detached = {"orphans": self._orphans, "supersededResources": self._superseded}
        fields: JsonObject = {key: rows or None for key, rows in detached.items() if rows != state.get_field(key, [])}
        if self._retired_generations:
            fields["retiredNameGenerations"] = self._retired_generations
        records = {address: record.raw for address, record in self.records.items()}
        return state.with_fields(records, fields | {"skippedOutputs": None})

    def _remove_record(self, step: Step) -> None:
        address, generation = step.entry.address, step.entry.fields.name_generation
        record = self.records.get(address)
        # A resource that a failed create leaked has no record, so `record` may track a different resource.
        if record and step.resource and record.id == step.resource.id:
            del self.records[address]
            generation = max(generation, record.name_generation, record.name_generation_high)
            if step.action is Action.RETAIN and self.has_modern_schema:
                self._orphans = [orphan for orphan in self._orphans if orphan["logicalId"] != address]
                self._orphans.append({"logicalId": address, "orphanedAt": to_millis(), "state": record.raw})
        if self._has_name_generations:
            self._retired_generations[address] = max(generation, self._retired_generations.get(address, 0))

    def _restore_record(self, step: Step, record: Resource) -> None:
        address, generation = step.entry.address, step.entry.fields.name_generation
        if self._has_name_generations and generation > max(record.name_generation, record.name_generation_high):
            record = record.with_fields(nameGenerationHigh=generation)
        self.records[address] = record
        # The next successful deploy would delete the restored resource if it stayed in `supersededResources`.
        restored_key = (address, step.previous.id)
        self._superseded = [
            item for item in self._superseded if (item["logicalId"], item["state"].get("physicalId")) != restored_key
        ]


class ProgressWriter:
    """Writes the state, the run record and the journal, in that order and from one thread at a time.

    The order guarantees that the state includes every operation that the run record shows as finished, and that an
    entry leaves the journal only after the run record has its status. `index` is an operation's index in the plan.
    """

    def __init__(self, attempt: Attempt, stack: Stack) -> None:
        client = attempt.state_set.primary_backend.states
        assert isinstance(client, CdkdStateClient)
        self._attempt, self._stack, self._client = attempt, stack, client
        self._journal_blob = self.state.journal
        self.journal = read_journal(client, self._journal_blob)
        self.working_state = WorkingState(self.state)
        self.progress = dict(attempt.record.progress)
        self._revision = self._saved_revision = 0
        self._lock_verified_at = self._record_saved_at = time.monotonic()
        self._edit_mutex, self._write_mutex = threading.Lock(), threading.Lock()

    @property
    def state(self) -> CdkdState:
        state = self._attempt.state_set.states[self._stack]
        assert isinstance(state, CdkdState)
        return state

    @property
    def is_dirty(self) -> bool:
        return self._revision != self._saved_revision

    def get_checkpoint(self, index: int) -> Mapping[str, str]:
        return self.progress.get(index, OperationProgress()).checkpoint

    def get_status(self, index: int) -> str:
        """Return an OperationStatus value, or an empty string if the operation has not finished."""
        return self.progress.get(index, OperationProgress()).outcome

    def apply_step(self, step: Step, restored: Resource | None = None) -> None:
        with self._edit_mutex:
            self.working_state.apply_step(step, restored)
            self._revision += 1

    def remove_record(self, address: str) -> None:
        with self._edit_mutex:
            self.working_state.records.pop(address, None)
            self._revision += 1

    def set_status(self, index: int, status: OperationStatus, note: str) -> None:
        with self._edit_mutex:
            self.progress[index] = OperationProgress(status, note, self.get_checkpoint(index))

    def save_checkpoint(self, index: int, checkpoint: Mapping[str, str]) -> None:
        """Return only after `checkpoint` is durable, so that a resumed run reads it."""
        with self._edit_mutex:
            self.progress[index] = OperationProgress(checkpoint=checkpoint)
        self.flush(force_record=True)

    def verify_lock(self) -> None:
        """Verify the stack's lock unless it was verified recently. Call this before each change to AWS."""
        if time.monotonic() - self._lock_verified_at > _MAX_STALENESS_SECONDS:
            self._attempt.locks.verify()
            self._lock_verified_at = time.monotonic()

    def flush(self, *, force_record: bool = False) -> None:
        """Write the state. Without `force_record` the run record may lag; a resumed run then uses the state."""
        attempt = self._attempt
        with self._write_mutex:
            with self._edit_mutex:
                revision, progress = self._revision, dict(self.progress)
                state = self.working_state.merge_into(self.state) if self.is_dirty else None
            if state:
                started_at = time.monotonic()
                attempt.write_state(self._stack, state)
                self._saved_revision, self._lock_verified_at = revision, started_at
            is_record_due = force_record or time.monotonic() - self._record_saved_at > _MAX_STALENESS_SECONDS
            if is_record_due and progress != attempt.record.progress:
                attempt.save_progress(progress)
                self._record_saved_at = time.monotonic()
            attempt.hooks.on_progress(msgspec.structs.replace(attempt.record, progress=progress), None)

    def write_journal(self, body: bytes | None) -> None:
        """Replace the journal with `body`, or delete the journal if `body` is None."""
        self.flush(force_record=True)
        blob = self._journal_blob
        assert blob
        if body is None:
            self._delete_blob(blob)
            self._journal_blob = None
        else:
            self._journal_blob = object_backend.write_object(
                self._client.object_store, blob.key, blob, body, self._attempt.locks
            )
        self.journal = read_journal(self._client, self._journal_blob)

    def purge_journal_versions(self) -> bool:
        """Delete the journal's old versions, which can hold values that no state had. Return False on failure."""
        try:
            self._client.object_store.purge_old_versions(self._client.get_key(self._stack.name, names.JOURNAL_FILE))
        except RunError:  # The rollback is complete even if the bucket policy or Object Lock forbids the purge.
            return False
        return True

    def delete_state(self) -> None:
        """Remove the stack in the same way as cdkd does after it rolls back a first deploy."""
        objects, blob = self._client.object_store, self.state.blob
        retained_key = self._client.get_key(self._stack.name, "retained.json")
        if self.working_state.has_modern_schema and objects.read(retained_key) is None:
            objects.create(retained_key, encode_indented({"retainedVersion": 1, "resources": []}))
        if blob:
            self._delete_blob(blob)
            self._attempt.state_set.states[self._stack] = replace(self.state, blob=None)
        if self.working_state.has_modern_schema or blob is None:
            self._unregister_stack()

    def _unregister_stack(self) -> None:
        try:
            if (registration := self._client.read_registration(self._stack.name)) and registration.is_own_prefix:
                self._delete_blob(registration.blob)
        except TerminalError as error:
            if error.reason is not Reason.ACCESS_DENIED:  # The credentials may be restricted to the store's prefix.
                raise

    def _delete_blob(self, blob: Blob) -> None:
        self._attempt.locks.verify()
        self._client.object_store.delete(blob)


def read_journal(client: CdkdStateClient, blob: Blob | None) -> Journal:
    return Journal.parse(blob.body, client.object_store.get_uri(blob.key)) if blob else Journal()
