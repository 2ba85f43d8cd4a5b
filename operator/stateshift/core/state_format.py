"""The interfaces through which the executor reads and edits a tool's states. No implementation does I/O."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Move, RefactorSpec
from stateshift.core.changes import (
    Change,
    DestroyGuard,
    Plan,
    ResourceIdentity,
    RunId,
    Stack,
    StackAddress,
)
from stateshift.core.errors import TerminalError


class State(ABC):
    """One stack's state, which may be absent. It is immutable: an edit returns a new instance."""

    has_atomic_writes: ClassVar[bool] = False
    """Whether a plan's changes to the state are stored in one write, which the tool never completes itself."""
    has_retention_guards: ClassVar[bool] = False
    """Whether a destroy guard is a plain retention policy, which blocks no deploy and which user code can also set."""

    @property
    @abstractmethod
    def version(self) -> str | None:
        """The content version, which changes with every write. None if the stack has no state. An edit keeps it."""

    @abstractmethod
    def list_addresses(self) -> Iterable[str]:
        """List the canonical address of every object. This is slow, so a successful run should avoid it."""

    @abstractmethod
    def get_identity(self, address: str) -> ResourceIdentity | None:
        """Return the identity of the object at the canonical `address`, or None if the address is empty."""

    @abstractmethod
    def get_fingerprint(self, address: str) -> object | None:
        """Return a value that two entries share only if they track one object, or None if nothing can prove that."""

    def is_moving_out(self, address: str) -> bool:
        """Return whether the state marks `address` as the source of an unfinished move."""
        return False

    def is_distinctive(self, identity: ResourceIdentity) -> bool:
        """Return whether `identity` names one object. An id that many objects share, such as `none`, does not."""
        return identity.id is not None

    def get_physical_key(self, address: str) -> object | None:
        """Return a value that two entries share if they name one cloud object under different ids, or None.

        For a tool that gives an adopted object a new id. The value may hold attributes: never show or store it.
        """
        return None

    def may_have_guard(self, address: str) -> bool:
        """Return whether the entry at `address` has a setting that an earlier run may have written as a guard.

        Only then does a run read the store's records, so this must be cheap and usually false.
        """
        return False

    def has_guard(self, address: str, guard: DestroyGuard) -> bool:
        """Return whether the entry at `address` still carries `guard`: no matching deploy has cleared it."""
        return False


StateT = TypeVar("StateT", bound=State)
States = Mapping[Stack, State]


@dataclass(frozen=True)
class MoveStatement:
    """An item of `spec.moves`, with its stacks resolved."""

    move: Move
    source: Stack
    destination: Stack

    @property
    def destination_selector(self) -> StackAddress:
        """The destination as the manifest writes it."""
        return StackAddress(self.destination, self.move.to or self.move.from_)


class AddressMap(ABC):
    """The stacks' addresses while `core.move_resolver` applies a manifest's moves in order.

    A selector is a `StackAddress` as a user wrote it. It may name many objects, such as a module, a component or a
    namespace. Each method raises `TerminalError` for a malformed selector.
    """

    @abstractmethod
    def select_addresses(self, selector: StackAddress) -> Sequence[StackAddress]:
        """Return the address of each object that `selector` currently names."""

    @abstractmethod
    def map_addresses(self, source: StackAddress, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
        """Map each object that the selector `source` names to the address that `statement` would give it."""

    @abstractmethod
    def apply_moves(
        self, destinations: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        """Move all the objects in `destinations` at once. None removes an object. `statement` is None for `forget`."""

    def get_destination_selector(self, statement: MoveStatement) -> StackAddress:
        """Return a selector for the objects of `statement`, had the move already run."""
        return statement.destination_selector

    def trace_address(self, selector: StackAddress, statement: MoveStatement) -> StackAddress:
        """Return the selector to which the later move `statement` would take `selector`."""
        is_source = selector == StackAddress(statement.source, statement.move.from_)
        return self.get_destination_selector(statement) if is_source else selector

    def is_source_reused(self, address_pairs: Mapping[StackAddress, StackAddress], statement: MoveStatement) -> bool:
        """Return whether the objects are already at their destinations, and other objects now use their sources."""
        return False

    def is_safe_to_forget_again(self, resource_type: str) -> bool:
        """Return whether forgetting a newer object of `resource_type` is harmless, so a pin need not be unique."""
        return False

    def finalize_plan(self, plan: Plan) -> Plan:
        """Return `plan` with what the manifest asks for beyond addresses, as attribute changes or further changes."""
        return plan


@dataclass(frozen=True)
class StackEdit:
    """The changes that one stack still needs. They are written together."""

    stack: Stack
    renames: list[Change] = field(default_factory=list)
    """Moves within the stack. One with equal endpoints has only attribute changes, and may be applied twice."""
    deduplications: list[Change] = field(default_factory=list)
    """Duplicates within the stack: `before` is removed, and references to it then refer to `after`."""
    removals: list[Change] = field(default_factory=list)
    """Objects that are forgotten, or that another stack now holds. Any moving-out mark is removed too."""
    additions: list[Change] = field(default_factory=list)
    """Objects from another stack, which still holds them, and objects that have no source."""


@dataclass(frozen=True)
class GuardPolicy:
    """Which of a run's changes get a destroy guard."""

    run: RunId
    enabled: bool = True
    disabled_move_indexes: frozenset[int] = frozenset()
    destinations: Sequence[str] = ()
    """The destination address of each of `spec.moves`, as written."""
    load_prior_state: Callable[[Stack], State] | None = None
    """In an undo: returns a stack as it was before the run, which has the entries to restore."""

    def applies_to(self, change: Change) -> bool:
        return self.enabled and self.disabled_move_indexes.isdisjoint(change.move_indexes)


PriorStateLoader = Callable[[Stack], StateT]
"""In an undo: returns a stack's state from before the run that is being undone."""


@dataclass(frozen=True)
class UndoContext(Generic[StateT]):
    inverse: Plan
    """The inverse of the run's recorded changes."""
    original: Plan
    states: Mapping[Stack, StateT]
    created_stacks: frozenset[Stack]
    """The stacks that had no state before the run."""
    load_prior_state: Callable[[Stack], StateT | None]
    """Reads any other stack as it was before the run. Returns None if that version is no longer available."""


class StateFormat(ABC, Generic[StateT]):
    """A tool's rules for editing state. A refusal is a `TerminalError`, raised before the run's first write."""

    supported_fields: ClassVar[frozenset[str]]
    """The fields of `RefactorSpec` and `Move` that this tool supports and some other tool does not."""

    @abstractmethod
    def create_address_map(
        self, run_name: str, spec: RefactorSpec, stack: Stack, states: Mapping[Stack, StateT]
    ) -> AddressMap:
        """Return the addresses of `states` for the StateRefactor `run_name`. `stack` is its resolved `spec.stack`."""

    @abstractmethod
    def add_later_objects(self, undo: UndoContext[StateT]) -> Plan:
        """Return `undo.inverse` with the objects added since to a container, such as a module, that the run created.

        Raises `CannotUndo` if such an object can neither move back nor stay.
        """

    @abstractmethod
    def validate_plan(self, plan: Plan, states: Mapping[Stack, StateT]) -> Plan:
        """Refuse an unsafe refactor or undo, or return `plan` with its removed dependencies and warnings."""

    @abstractmethod
    def apply_edit(
        self, edit: StackEdit, plan: Plan, states: Mapping[Stack, StateT], load_prior_state: PriorStateLoader[StateT]
    ) -> StateT:
        """Return the state of `edit.stack` after `edit`. A resumed run has `plan` but no manifest.

        Each entry that the edit places loses its change's `previous_guard` and gains its change's `guard`.
        """

    def plan_guards(self, plan: Plan, states: Mapping[Stack, StateT], policy: GuardPolicy) -> Plan:
        """Return the validated `plan` with `Change.guard` set on each moved object that `policy` covers.

        Adds one effect that says what the guards block and how to remove them, and a warning that names the
        objects that cannot be guarded. `states` are from before the run.
        """
        return plan

    def write_guards(self, state: StateT, changes: Sequence[Change]) -> StateT:
        """Return `state` with each change's `previous_guard` removed from, and `guard` added to, its `after` entry.

        Changes nothing else. Used to remove a run's guards, and to guard the result of a rewrite.
        """
        return state

    def add_guards_to_rewrite(
        self, plan: Plan, states: Mapping[Stack, StateT], result: StateT, policy: GuardPolicy
    ) -> tuple[Plan, StateT]:
        """Return a rewrite's `plan` and `result`, both with the destroy guards that `policy` covers."""
        plan = self.plan_guards(plan, states, policy)
        return plan, self.write_guards(result, [change for change in plan.changes if change.after])

    @abstractmethod
    def restore_state(self, stack: Stack, current: StateT, prior: StateT) -> StateT | None:
        """Return the content of `prior` as the successor of `current`, or None if `current` has that content.

        Raises `TerminalError` if `prior` is not a state of the same stack.
        """

    def is_interlock(self, change: Change) -> bool:
        """Return whether `change` adds an interlock entry."""
        return False

    def mark_moving_out(self, state: StateT, changes: Sequence[Change]) -> StateT | None:
        """Return `state` with the sources of `changes` marked, or None if there is nothing to write."""
        return None

    def unmark_moving_out(self, state: StateT, changes: Sequence[Change]) -> StateT:
        """Return `state` without the marks of the abandoned `changes`."""
        return state

    def plan_restructure(self, spec: RefactorSpec, stack: Stack, state: StateT) -> tuple[Plan, StateT | None]:
        """Return the plan of `spec.restructure` and the resulting state, which is None if nothing changes."""
        raise NotImplementedError

    def revert_rewrite(self, stack: Stack, current: StateT, original: StateT, written: StateT) -> StateT:
        """Return `current` without an earlier rewrite from `original` to `written`, keeping the writes since."""
        raise TerminalError(
            Reason.CANNOT_UNDO,
            f"{stack} has been written since that run replaced it, and an undo would lose those writes. "
            "Choose a version from `stateshift history` and restore it.",
        )
