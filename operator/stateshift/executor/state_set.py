"""The states that one run works on, in whichever stores they are, and a cache of states for read-only callers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Move, RefactorSpec
from stateshift.api.store import StateStore
from stateshift.core.backend import Backend, SnapshotRef
from stateshift.core.changes import Stack
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.state_format import MoveStatement, PriorStateLoader, State
from stateshift.executor.record import Commit, Record
from stateshift.executor.record_store import RecordStore


class RelatedRecords(NamedTuple):
    """The records of the other stores whose runs can reach one state."""

    declared: Sequence[RecordStore]
    """The records of StateStores."""
    guessed: Sequence[RecordStore]
    """The records that a store with an overlapping prefix would have. Access to them may be denied."""
    errors: Sequence[RunError]
    """One error for each StateStore that could not be opened."""


class StateSet:
    def __init__(
        self,
        store: StateStore,
        backend: Backend[Any],
        open_export_backend: Callable[[str], Backend[Any]],
        open_related_records: Callable[[str], RelatedRecords],
    ) -> None:
        """`open_export_backend` takes a name in the store's `exportTo`, and `open_related_records` a stack's name."""
        self.open_related_records = open_related_records
        self.namespace = store.metadata.namespace
        self.store_name = store.metadata.name
        self.export_to = store.spec.export_to
        self.primary_backend = backend
        self.format = backend.format
        self.records = RecordStore(backend)
        self.states: dict[Stack, State] = {}
        """Each state as it was last read or written."""
        self._open_export_backend = cache(open_export_backend)
        self._record_stores = {"": self.records}
        self._snapshots: dict[tuple[Stack, SnapshotRef], State] = {}
        self._resolved_stacks: dict[tuple[str, str], Stack] = {}

    def get_store_backend(self, store: str) -> Backend[Any]:
        """`store` is as in `Stack.store`: empty for the run's own store."""
        return self._open_export_backend(store) if store else self.primary_backend

    def get_backend(self, stack: Stack) -> Backend[Any]:
        return self.get_store_backend(stack.store)

    def get_records(self, store: str) -> RecordStore:
        if store not in self._record_stores:
            self._record_stores[store] = RecordStore(self.get_store_backend(store))
        return self._record_stores[store]

    def get_state_uri(self, stack: Stack) -> str:
        return self.get_backend(stack).states.get_state_uri(stack.name)

    def resolve_stack(self, name: str, store: str = "") -> Stack:
        """Return the canonical stack for a `name` as a user wrote it."""
        if (name, store) not in self._resolved_stacks:
            canonical_name = self.get_store_backend(store).states.normalize_stack_name(name)
            self._resolved_stacks[name, store] = Stack(canonical_name, store)
        return self._resolved_stacks[name, store]

    def resolve_move(self, spec: RefactorSpec, move: Move) -> MoveStatement:
        store = move.to_store_ref.name if move.to_store_ref and move.to_store_ref.name != self.store_name else ""
        source = self.resolve_stack(move.from_stack or spec.stack)
        return MoveStatement(move, source, self.resolve_stack(move.to_stack or spec.stack, store))

    def resolve_stacks(self, spec: RefactorSpec) -> set[Stack]:
        statements = (self.resolve_move(spec, move) for move in spec.moves)
        stacks = {stack for statement in statements for stack in (statement.source, statement.destination)}
        return stacks | {self.resolve_stack(spec.stack)} if spec.forget or not stacks else stacks

    def match_base_states(self, commit: Commit, stacks: Iterable[Stack]) -> dict[Stack, Stack]:
        """Map each stack of another run's `commit` to the one among `stacks` that is the same state."""
        matches: dict[Stack, Stack] = {}
        for stack in stacks:
            bases = [base for base in commit.base_states if base.uri == self.get_state_uri(stack)]
            if len(bases) > 1:  # Two servers have this bucket and key.
                bases = [base for base in bases if base.store_id == self.get_records(stack.store).read_store_id()]
            matches |= {base.stack: stack for base in bases}
        return matches

    def require_distinct(self, stacks: Iterable[Stack], *, read_only: bool = False) -> None:
        """Refuse two stacks that are one state. With `read_only`, skip a check that needs a store's id created."""
        stacks_by_uri: dict[str, list[Stack]] = defaultdict(list)
        for stack in sorted(stacks):
            uri = self.get_state_uri(stack)
            for first in stacks_by_uri[uri]:
                if not _are_on_different_servers(
                    self.get_records(first.store), self.get_records(stack.store), read_only
                ):
                    raise TerminalError(
                        Reason.INVALID_SPEC, f"{first} and {stack} are one state, {uri}. Name it through one store."
                    )
            stacks_by_uri[uri].append(stack)

    def require_as_committed(self, commit: Commit) -> None:
        """Raise `WrongStore` unless each stack of `commit` still resolves to the state that it was planned on."""
        for base in commit.base_states:
            if (uri := self.get_state_uri(base.stack)) != base.uri:
                raise TerminalError(
                    Reason.WRONG_STORE,
                    f"{base.stack} was {base.uri} when the run was planned, and is {uri} now. "
                    "Restore the bucket and prefix of its StateStore.",
                )
            records = self.get_records(base.stack.store)
            # The run's own store needs no check: the record was found there.
            if base.stack.store and base.store_id and (store_id := records.read_store_id()) != base.store_id:
                raise TerminalError(
                    Reason.WRONG_STORE,
                    f"{base.stack} was planned in the store with id {base.store_id}, but {records.store_id_uri} "
                    f"holds {store_id or 'no id'}. Restore the `endpoint` of StateStore {base.stack.store}.",
                )

    def fetch_states(self, stacks: Iterable[Stack]) -> dict[Stack, State]:
        stacks = sorted(stacks)
        states = map_concurrently(lambda stack: self.get_backend(stack).states.read(stack.name), stacks)
        return dict(zip(stacks, states, strict=True))

    def read_states(self, stacks: Iterable[Stack]) -> None:
        self.states |= self.fetch_states(stacks)

    def load_prior_state(self, commit: Commit, stack: Stack) -> State:
        """Return the state of `stack` from before the run of `commit`. Each snapshot is read once."""
        snapshot = commit.get_base_state(stack).snapshot
        assert snapshot, "only a stack that had a state can have lost an object"
        if (stack, snapshot) not in self._snapshots:
            self._snapshots[stack, snapshot] = self.get_backend(stack).states.load_snapshot(stack.name, snapshot)
        return self._snapshots[stack, snapshot]

    def create_snapshot_loader(self, commit: Commit) -> PriorStateLoader[State]:
        return partial(self.load_prior_state, commit)


class ReadCache:
    """Reads each state once for one command or one sweep. It takes no lock, so no write is planned from it."""

    def __init__(self) -> None:
        self._states: dict[tuple[str, str, str], State] = {}
        self._records: dict[tuple[str, str], list[Record]] = {}

    def read_states(self, state_set: StateSet, stacks: Iterable[Stack]) -> dict[Stack, State]:
        keys = {stack: (state_set.namespace, stack.store or state_set.store_name, stack.name) for stack in stacks}
        if states := state_set.fetch_states(stack for stack, key in keys.items() if key not in self._states):
            self._states |= {keys[stack]: state for stack, state in states.items()}
            self._records.clear()  # A run commits before it writes, so records explain only states read before them.
        return {stack: self._states[key] for stack, key in keys.items()}

    def read_records(self, state_set: StateSet, store: str) -> list[Record]:
        key = (state_set.namespace, store or state_set.store_name)
        if key not in self._records:
            self._records[key] = state_set.get_records(store).read_all_records(skip_unparsable=True)
        return self._records[key]

    def clear(self) -> None:
        self._states.clear()
        self._records.clear()


def _are_on_different_servers(first: RecordStore, second: RecordStore, read_only: bool) -> bool:
    if first.store_id_uri != second.store_id_uri:  # Stores with overlapping prefixes have different ids anyway.
        return False
    if read_only:
        return first.read_store_id() is None or first.read_store_id() != second.read_store_id()
    return first.ensure_store_id() != second.ensure_store_id()
