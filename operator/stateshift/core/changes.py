"""A plan is data, so that preview, approval, resume and undo all read the same description of a run.

Records store these types. Each field pins its stored key, and changing a key needs a new record format.
They hold addresses, types and ids, and never an attribute's value.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Literal

import msgspec
from msgspec import field
from msgspec.structs import replace

from stateshift.api.reasons import Step


class StoredStruct(msgspec.Struct, frozen=True, order=True, omit_defaults=True):
    pass


class RunId(StoredStruct, frozen=True):
    kind: str = field(name="kind")
    namespace: str = field(name="namespace")
    name: str = field(name="name")

    def __str__(self) -> str:
        return f"{self.kind} {self.qualified_name}"

    @property
    def qualified_name(self) -> str:
        return f"{self.namespace}/{self.name}"


class Stack(StoredStruct, frozen=True):
    name: str = field(name="name")
    store: str = field(name="store", default="")
    """The StateStore that holds the stack. Empty for the run's own store."""

    def __str__(self) -> str:
        return f"{self.name} (store {self.store})" if self.store else self.name


class StackAddress(StoredStruct, frozen=True):
    stack: Stack = field(name="stack")
    address: str = field(name="address")

    def __str__(self) -> str:
        return f"{self.address} in {self.stack}"


class ResourceIdentity(StoredStruct, frozen=True):
    """The type and id, which a deploy changes only by replacing the object. Two objects may share an identity."""

    type: str = field(name="type")
    id: str | None = field(name="id", default=None)

    def __str__(self) -> str:
        return self.type if self.id is None else f"{self.type} {self.id}"

    def matches(self, resource_type: str | None, resource_id: str | None) -> bool:
        """Return whether this identity matches a pin. Either id may be the hash of the other."""
        if resource_type not in (None, self.type):
            return False
        if resource_id is None or self.id in (resource_id, hash_sensitive_id(resource_id)):
            return True
        return self.id is not None and hash_sensitive_id(self.id) == resource_id


def hash_sensitive_id(resource_id: str) -> str:
    """Return the value that is shown and stored in place of a sensitive id."""
    return f"sha256:{hashlib.sha256(resource_id.encode()).hexdigest()}"


class DestroyGuard(StoredStruct, frozen=True):
    """A destroy guard on a state entry. It blocks the entry's deletion until matching code is deployed."""

    kind: str = field(name="kind")
    """The tool's mechanism, such as `MissingAlias`."""
    original: str | None = field(name="original", default=None)
    """The setting that the guard replaced, which its removal restores."""
    fingerprint: str = field(name="fingerprint", default="")
    """Tool-specific data that distinguishes the guard from an equal setting in the user's code."""


class Change(StoredStruct, frozen=True):
    """The net change of one object's address. All the changes of a plan apply at once."""

    before: StackAddress | None = field(name="before")
    """None if the entry is restored from a snapshot, or created for the tool."""
    after: StackAddress | None = field(name="after")
    """None if the object is forgotten."""
    identity: ResourceIdentity = field(name="identity")
    is_duplicate: bool = field(name="leftover", default=False)
    """Whether `before` is a second entry for an object that another entry brings to `after`."""
    attribute_changes: Mapping[str, tuple[str | None, str | None]] = field(name="settings", default_factory=dict)
    """The old and new value of each other field of the entry that changes, by a tool-specific name."""
    guard: DestroyGuard | None = field(name="guard", default=None)
    """The destroy guard to write at `after`."""
    previous_guard: DestroyGuard | None = field(name="previousGuard", default=None)
    """An earlier run's guard on the entry at `before`, which this change removes."""
    move_indexes: tuple[int, ...] = field(name="moveIndexes", default=())
    """The indexes in `spec.moves` of the moves that produced this change."""

    @property
    def is_cross_stack(self) -> bool:
        return self.before is not None and self.after is not None and self.before.stack != self.after.stack

    @property
    def source(self) -> StackAddress:
        assert self.before is not None
        return self.before

    @property
    def destination(self) -> StackAddress:
        assert self.after is not None
        return self.after

    def invert(self) -> "Change":
        attribute_changes = {name: (new, old) for name, (old, new) in self.attribute_changes.items()}
        return Change(self.after, self.before, self.identity, attribute_changes=attribute_changes)


class Dependency(StoredStruct, frozen=True):
    """An edge between two objects, by their addresses before the run that removes the edge."""

    dependent: StackAddress = field(name="holder")
    dependency: StackAddress = field(name="target")

    def __str__(self) -> str:
        return f"{self.dependent.address} -> {self.dependency.address} in {self.dependent.stack}"


class Operation(StoredStruct, frozen=True):
    """One cloud operation of a failed deploy's rollback."""

    address: str = field(name="address")
    identity: ResourceIdentity = field(name="identity")
    action: str = field(name="action")
    note: str = field(name="note", default="")
    journal_entry_key: str = field(name="entry", default="")
    """The key of the journal entry that the operation reverts."""


PlanMethod = Literal["edit", "rewrite", "replay"]

_CROSS_STACK_STEPS = (
    Step.PLANNED,
    Step.PENDING_RECORDED,
    Step.SOURCE_MARKED,
    Step.DESTINATION_ADDED,
    Step.SOURCE_DROPPED,
    Step.PENDING_CLEARED,
)


class Plan(StoredStruct, frozen=True):
    changes: tuple[Change, ...] = field(name="changes", default=())
    method: PlanMethod = field(name="method", default="edit")
    """`edit` applies `changes`. `rewrite` replaces a state, as `changes` describe. `replay` runs `operations`."""
    operations: tuple[Operation, ...] = field(name="operations", default=())
    removed_dependencies: tuple[Dependency, ...] = field(name="dropped", default=())
    restored_dependencies: tuple[Dependency, ...] = field(name="regained", default=())
    """For an undo: the `removed_dependencies` of the run that it reverts."""
    side_effects: tuple[str, ...] = field(name="effects", default=())
    """A description of everything else that the run does. Not part of `id`."""
    approval_inputs: tuple[tuple[str, ...], ...] = field(name="approvalInputs", default=())
    """Structured data, never English text, for each effect or risk that an approval must cover."""
    approval_digest: str = field(name="basis", default="")
    """A digest of any other input that an approval must cover."""
    replay_options: Mapping[str, str] = field(name="settings", default_factory=dict)
    """The options and AWS account that a resumed replay needs. `side_effects` describes them."""
    undoes: RunId | None = field(name="undoes", default=None)
    reverts: tuple[RunId, ...] = field(name="reverts", default=())
    """For a restore: the runs whose writes the restored version predates."""
    reinstates: tuple[RunId, ...] = field(name="reinstates", default=())
    """For a restore: the reverted runs whose result the restored version holds. Its undo swaps the two lists."""
    skipped: tuple[str, ...] = field(name="skipped", default=())
    warnings: tuple[str, ...] = field(name="warnings", default=())
    hints: tuple[str, ...] = field(name="hints", default=())
    """Text for the user to paste into their code."""
    approval_reason: str = field(name="doubt", default="")
    """Why the plan needs approval even if the manifest does not ask for one."""

    @property
    def id(self) -> str:
        """A hash of only what would change, so that an unrelated deploy does not invalidate an approval."""
        unordered_sets = (map(_strip_provenance, self.changes), self.removed_dependencies, self.restored_dependencies)
        encoded_sets = [sorted(msgspec.json.encode(item, order="sorted") for item in items) for items in unordered_sets]
        operations = [replace(operation, note="") for operation in self.operations]
        inputs = (encoded_sets, operations, self.approval_inputs, self.approval_digest)
        digest = hashlib.sha256(msgspec.json.encode(inputs))
        return f"p{digest.hexdigest()[:16]}"  # The letter keeps YAML from reading it as a number.

    @property
    def guarded_changes(self) -> list[Change]:
        return [change for change in self.changes if change.guard]

    @property
    def stacks(self) -> frozenset[Stack]:
        """The stacks that `changes` modify."""
        addresses = (address for change in self.changes for address in (change.before, change.after))
        return frozenset(address.stack for address in addresses if address)

    @property
    def steps(self) -> tuple[Step, ...]:
        if self.method == "rewrite":
            return Step.PLANNED, Step.REWRITTEN
        if self.method == "replay":
            return Step.PLANNED, Step.REVERTED
        if any(change.is_cross_stack for change in self.changes):
            return _CROSS_STACK_STEPS
        return Step.PLANNED, Step.RENAMED

    def with_appended(
        self,
        *,
        changes: Iterable[Change] = (),
        removed_dependencies: Iterable[Dependency] = (),
        side_effects: Iterable[str] = (),
        approval_inputs: Iterable[tuple[str, ...]] = (),
        skipped: Iterable[str] = (),
        warnings: Iterable[str] = (),
        hints: Iterable[str] = (),
    ) -> "Plan":
        return replace(
            self,
            changes=(*self.changes, *changes),
            removed_dependencies=(*self.removed_dependencies, *removed_dependencies),
            side_effects=(*self.side_effects, *side_effects),
            approval_inputs=(*self.approval_inputs, *approval_inputs),
            skipped=(*self.skipped, *skipped),
            warnings=(*self.warnings, *warnings),
            hints=(*self.hints, *hints),
        )


def _strip_provenance(change: Change) -> Change:
    """Remove the fields that a reordered manifest or an unrelated deploy alters without altering the result."""
    guard = change.guard and DestroyGuard(change.guard.kind)
    return replace(change, guard=guard, previous_guard=None, move_indexes=())
