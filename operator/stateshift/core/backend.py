"""The interfaces through which the executor reaches one tool's states in one store.

Unless a method says otherwise, `stack_name` is a result of `StateClient.normalize_stack_name`. Every method may raise
`RetryableError` or `TerminalError`, and none raises an SDK's own error.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, ResourceIdentity, StackAddress, StoredStruct
from stateshift.core.errors import TerminalError
from stateshift.core.locks import FencingToken, Locker, LockHandle
from stateshift.core.state_format import StateFormat, StateT
from stateshift.core.storage import ObjectStore, ObjectVersion

METADATA_PREFIX = "_stateshift/"


class SnapshotRef(StoredStruct, frozen=True):
    """The location of a state's earlier bytes: a version of the object at `key`, or a copy at `key`."""

    key: str = msgspec.field(name="key")
    version_id: str | None = msgspec.field(name="versionId", default=None)


class StateClient(ABC, Generic[StateT]):
    """Reads, writes and lists states. An instance lives for one run."""

    default_region = ""
    """The region of a stack whose name has none. Empty for a tool whose stacks have no region."""

    @abstractmethod
    def normalize_stack_name(self, stack_name: str) -> str:
        """Return the canonical form of a name as a user wrote it.

        Raises `InvalidStack` if the name is malformed or would leave the store's prefix.
        """

    @abstractmethod
    def get_state_uri(self, stack_name: str) -> str:
        """Return the state's URI without its endpoint. Stores with overlapping prefixes return the same URI."""

    @abstractmethod
    def list_stacks(self) -> Iterable[str]:
        """List the stacks that may have a state, from object names alone. A name may repeat."""

    @abstractmethod
    def read(self, stack_name: str) -> StateT:
        """Return the current state, whose `version` is None if there is none. Needs no lock and writes nothing."""

    @abstractmethod
    def write(self, stack_name: str, current: StateT, desired: StateT, lock: LockHandle) -> StateT:
        """Store `desired`, and return it as stored. Raises `ConflictError` if the state is no longer `current`.

        Verifies `lock` before each write request. The stored bytes differ from those of every earlier version,
        even if `desired` is `current`, so that no ETag recurs.
        """

    @abstractmethod
    def save_snapshot(self, stack_name: str, state: StateT, snapshot_key: str, *, force_copy: bool) -> SnapshotRef:
        """Return a reference from which `load_snapshot` can read `state`.

        Uses the object's version id if it has one and `force_copy` is False. Otherwise writes a copy, encrypted
        as `state` is, to `snapshot_key`. With `force_copy`, `state` may be an edit that has not been written.
        """

    @abstractmethod
    def load_snapshot(self, stack_name: str, snapshot: SnapshotRef) -> StateT:
        """Return the state at `snapshot`. Raises `VersionNotFound` if it has been deleted."""

    def validate_state(self, stack_name: str, desired: StateT) -> None:
        """Raise `TerminalError` if this store cannot hold `desired`. Called before the run's first write."""

    def recover_partial_write(self, stack_name: str, lock: LockHandle) -> None:
        """Finish an interrupted write of several objects. Called under the lock, before `read`."""

    def get_region(self, stack_name: str) -> str:
        return self.default_region

    def list_overlapping_record_prefixes(self, stack_name: str) -> Sequence[str]:
        """List the `RecordLocation.prefix` of each store with another prefix that could reach this state."""
        return ()

    def list_dropped_objects(self, stack_name: str) -> Collection[ResourceIdentity]:
        """Return the objects that the tool reports it stopped tracking without deleting them."""
        return ()


class StateHistory(ABC, Generic[StateT]):
    """Reads the earlier versions of states."""

    @abstractmethod
    def list_versions(self, stack_name: str) -> Sequence[ObjectVersion]:
        """List the versions, newest first. Raises `VersionNotFound` if versioning is turned off."""

    @abstractmethod
    def read_version(self, stack_name: str, version: ObjectVersion) -> StateT | None:
        """Return the state in an item of `list_versions`, or None if that item is only a part of a state."""

    @abstractmethod
    def find_version(
        self, stack_name: str, version_id: str | None, before: datetime | None
    ) -> tuple[ObjectVersion, StateT]:
        """Return the version `version_id`, or else the last one written before `before`, and its state.

        Raises `VersionNotFound` if there is none.
        """


@dataclass(frozen=True)
class PendingMove:
    """An unfinished move between two stacks of one store.

    A marker that covers a whole stack has one address in that stack as both `before` and `after`.
    """

    before: StackAddress
    after: StackAddress
    token: FencingToken | None
    """None if the tool's own command began the move."""


class PendingMarker(ABC, Generic[StateT]):
    """Makes the tool refuse to deploy a half-written stack, where the lock expires or the tool takes none."""

    @abstractmethod
    def set(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change], lock: LockHandle) -> None:
        """Mark the stacks that a run is about to write. `moves` are its cross-stack changes.

        Raises `MovePending` if another run's marker conflicts.
        """

    @abstractmethod
    def clear(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change]) -> None:
        """Remove the markers of `token` and its earlier attempts, and the tool's own markers for `moves`."""

    @abstractmethod
    def list_moves(self, stack_name: str, state: StateT) -> Sequence[PendingMove]:
        """List the unfinished moves into or out of the stack, whose current state is `state`."""

    @abstractmethod
    def list_tokens(self, locked_stack_names: Collection[str]) -> Iterable[tuple[str, FencingToken]]:
        """List each stack that a run has marked, with the run's token. Includes stacks that have no lock."""


@dataclass(frozen=True)
class StoreCapabilities:
    """What a store guarantees. The executor asks this, and never the store's type."""

    has_conditional_write: bool = True
    """If False, the executor reads the state again under the lock before each write."""
    lock_survives_crash: bool = True
    """Whether the tool stays locked out after its holder dies. If False, the executor sets the pending marker."""
    has_versions: bool = True
    """Whether a version id can serve as a snapshot. If False, the executor always asks for a copy."""


@dataclass(frozen=True)
class RecordLocation:
    """Where a store's id, run records and state copies are kept."""

    object_store: ObjectStore
    prefix: str
    """Ends in a slash. The tool does not mistake anything under it for a state."""


@dataclass(frozen=True)
class Backend(Generic[StateT]):
    """One tool's access to one store. A tool's `create_backend` assembles it."""

    format: StateFormat[StateT]
    states: StateClient[StateT]
    locker: Locker
    record_location: RecordLocation
    capabilities: StoreCapabilities
    history: StateHistory[StateT] | None = None
    pending_marker: PendingMarker[StateT] | None = None

    def require_history(self, stack_name: str) -> StateHistory[StateT]:
        if self.history is None:
            raise TerminalError(
                Reason.VERSION_NOT_FOUND,
                f"The store keeps no earlier versions of {self.states.get_state_uri(stack_name)}. "
                "To revert a run of stateshift, use `undo`, which needs no versions.",
            )
        return self.history

    def list_pending_moves(self, stack_name: str, state: StateT) -> Sequence[PendingMove]:
        return self.pending_marker.list_moves(stack_name, state) if self.pending_marker else ()
