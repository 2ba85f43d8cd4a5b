"""A run's record, which is kept in the store and is the source of truth. A resource's status is only a view of it.

Each field pins its stored key. A record holds no attribute values.
"""

from bisect import bisect_left
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import field

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.backend import SnapshotRef
from stateshift.core.changes import Change, Plan, RunId, Stack, StoredStruct, hash_sensitive_id
from stateshift.core.locks import FencingToken

RECORD_FORMAT = 2


class BaseState(StoredStruct, frozen=True):
    """A state as the run found it. `store_id` and the stack's name identify the state."""

    stack: Stack = field(name="stack")
    uri: str = field(name="location")
    version: str | None = field(name="version")
    snapshot: SnapshotRef | None = field(name="kept", default=None)
    store_id: str = field(name="storeId", default="")
    """The UUID of the stack's store. Empty in format 1."""


class Commit(StoredStruct, frozen=True):
    """The point of no return. After it the run only rolls forward, from this data and not from the manifest."""

    spec_digest: str = field(name="specDigest")
    committed_at: datetime = field(name="at")
    plan: Plan = field(name="plan")
    base_states: tuple[BaseState, ...] = field(name="bases")
    result: SnapshotRef | None = field(name="result", default=None)
    """For a rewrite: a copy of the state to write."""
    spec: Mapping[str, Any] = field(name="spec", default_factory=dict)
    """For a refactor: `stack`, `moves` and `forget` as written, in the manifest's schema. Empty in format 1."""
    stacks: tuple[Stack, ...] = field(name="stacks", default=())
    """Every stack that the plan was made on, written or not. Empty in format 1."""

    def parse_spec(self) -> RefactorSpec | None:
        """Return the stored moves as a spec, with a placeholder `storeRef`, or None if the record has none."""
        return RefactorSpec.model_validate({"storeRef": {"name": "recorded"}, **self.spec}) if self.spec else None

    @property
    def base_stacks(self) -> list[Stack]:
        return sorted(base.stack for base in self.base_states)

    def get_base_state(self, stack: Stack) -> BaseState:
        return next(base for base in self.base_states if base.stack == stack)


class Outcome(StoredStruct, frozen=True):
    reason: Reason = field(name="reason")
    message: str = field(name="message")


class OperationProgress(StoredStruct, frozen=True):
    """The progress of one cloud operation of a replay."""

    outcome: str = field(name="outcome", default="")
    """Empty while the operation is in progress."""
    note: str = field(name="note", default="")
    checkpoint: Mapping[str, str] = field(name="memo", default_factory=dict)
    """The tokens, names and ids that a resumed run needs to avoid repeating the operation."""


class Record(StoredStruct, frozen=True):
    format: int = field(name="format")
    run: RunId = field(name="run")
    uid: str = field(name="uid")
    opened_at: datetime = field(name="openedAt")
    attempt: int = field(name="attempt", default=0)
    nonce: str = field(name="nonce", default="")
    stacks: tuple[Stack, ...] = field(name="stacks", default=())
    """Every stack that any attempt may have locked. No stack is ever removed."""
    commit: Commit | None = field(name="commit", default=None)
    progress: Mapping[int, OperationProgress] = field(name="progress", default_factory=dict)
    """By index in the plan's `operations`."""
    outcome: Outcome | None = field(name="outcome", default=None)
    """With a commit: how the run ended. Without one: why the last attempt aborted."""
    closed_at: datetime | None = field(name="closedAt", default=None)
    """Set after the pending markers and locks have been removed."""
    undone_by: RunId | None = field(name="undoneBy", default=None)
    store_id: str = field(name="storeId", default="")
    """The UUID of the store that holds this record. Empty if the run was opened in format 1."""
    region: str = field(name="region", default="")
    """The store's `default_region` when the run was opened. Empty if it was opened in format 1."""
    unguarding: tuple[int, ...] = field(name="unguarding", default=())
    """The indexes of the plan's changes whose destroy guard or interlock entry is being removed."""
    unguarded: tuple[int, ...] = field(name="unguarded", default=())
    """The indexes, in order, of the plan's changes whose destroy guard or interlock entry has been removed."""

    @property
    def token(self) -> FencingToken:
        return FencingToken(self.run, self.uid, self.attempt)

    @property
    def is_open(self) -> bool:
        return self.closed_at is None

    @property
    def guarded_changes(self) -> dict[int, Change]:
        """The changes, by index, for which the run wrote a destroy guard."""
        changes = self.commit.plan.changes if self.commit else ()
        return {index: change for index, change in enumerate(changes) if change.guard}

    def was_unguarded(self, index: int) -> bool:
        position = bisect_left(self.unguarded, index)
        return self.unguarded[position : position + 1] == (index,)

    @property
    def timestamp(self) -> datetime:
        return self.commit.committed_at if self.commit else self.opened_at


def dump_statements(spec: RefactorSpec) -> dict[str, Any]:
    """Return the value of `Commit.spec`. Pinned ids are hashed, because a state may mark them sensitive."""
    statements = spec.model_dump(mode="json", exclude_defaults=True, include={"stack", "moves", "forget"})
    for statement in (*statements.get("moves", ()), *statements.get("forget", ())):
        if isinstance(statement, dict) and "id" in statement and not statement["id"].startswith("sha256:"):
            statement["id"] = hash_sensitive_id(statement["id"])
    return statements
