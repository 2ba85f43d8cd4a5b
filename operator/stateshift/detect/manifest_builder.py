"""Generating StateRefactors: the order of the moves, their division into runs, and the YAML."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import yaml
from pydantic import ValidationError

from stateshift.api.kinds import format_validation_error
from stateshift.api.model import API_VERSION
from stateshift.api.reasons import Reason
from stateshift.api.refactor import MAX_MOVES, StateRefactor
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.detect.result import DetectedMove

T = TypeVar("T")

AddressPath = tuple[Hashable, ...]
"""An address as a sequence of steps. It contains every address of which it is a prefix."""

_UNLIMITED_LINE_WIDTH = 2**30


class PathMove(NamedTuple):
    """A move to be ordered: its addresses as text, and as paths."""

    old: str
    new: str
    old_path: AddressPath
    new_path: AddressPath

    def __str__(self) -> str:
        return f"{self.old} to {self.new}"


def order_chained_moves(moves: Iterable[PathMove]) -> list[PathMove]:
    """Order `moved` blocks: an object follows a chain to its end, and leaves a module before the module moves."""
    moves = _deduplicate_moves(moves)
    sources = _PathIndex({move.old_path: move for move in moves})
    destinations = _PathIndex({move.new_path: move for move in moves})
    return _sort_topologically(
        {move: [*destinations.find_overlapping(move.old_path), *sources.find_nested(move.old_path)] for move in moves}
    )


def order_simultaneous_moves(moves: Iterable[PathMove]) -> list[PathMove]:
    """Order moves that are declared to apply together, so that each address is vacated before it is filled."""
    moves = _deduplicate_moves(moves)
    sources = _PathIndex({move.old_path: move for move in moves})
    return _sort_topologically({move: list(sources.find_overlapping(move.new_path)) for move in moves})


class _PathIndex:
    def __init__(self, moves: Mapping[AddressPath, PathMove]) -> None:
        self._moves = moves
        self._by_prefix: dict[AddressPath, list[PathMove]] = defaultdict(list)
        for path, move in moves.items():
            for end in range(1, len(path)):
                self._by_prefix[path[:end]].append(move)

    def find_nested(self, path: AddressPath) -> Sequence[PathMove]:
        return self._by_prefix.get(path, ())

    def find_overlapping(self, path: AddressPath) -> Iterator[PathMove]:
        yield from self.find_nested(path)
        yield from filter(None, (self._moves.get(path[: end + 1]) for end in range(len(path))))


def _deduplicate_moves(moves: Iterable[PathMove]) -> list[PathMove]:
    """Remove repeated moves. Raises `TerminalError` if different moves share a source or a destination."""
    moves = list(dict.fromkeys(moves))
    by_endpoint: dict[tuple[str, AddressPath], PathMove] = {}
    for move in moves:
        if move.old_path == move.new_path:
            raise TerminalError(Reason.INVALID_ADDRESS, f"{move.old} would move onto itself. Remove that move.")
        for field, path, address in (("from", move.old_path, move.old), ("to", move.new_path, move.new)):
            if (first := by_endpoint.setdefault((field, path), move)) != move:
                raise TerminalError(Reason.AMBIGUOUS, f"Two moves claim {address}: {first}, and {move}. Remove one.")
    return moves


def _sort_topologically(predecessors: Mapping[PathMove, list[PathMove]]) -> list[PathMove]:
    sorter = TopologicalSorter[PathMove](dict.fromkeys(predecessors, ()))  # Independent moves keep their order.
    for move, earlier_moves in predecessors.items():
        sorter.add(move, *(earlier_move for earlier_move in earlier_moves if earlier_move != move))
    try:
        return list(sorter.static_order())
    except CycleError as error:
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"These moves form a cycle: {format_list(error.args[1][1:])}. "
            "For a swap, write a StateRefactor that uses a temporary address.",
        ) from None


class MoveSpec(NamedTuple):
    old: StackAddress
    new: StackAddress
    extra_fields: Mapping[str, object] = MappingProxyType({})

    @staticmethod
    def from_detected(move: DetectedMove, *, pin: bool) -> "MoveSpec":
        pins = {"type": move.identity.type, "id": move.identity.id} if pin else {}
        fields: JsonObject = _omit_empty(pins | {"constructPath": move.construct_path})
        return MoveSpec(move.old, move.new, fields if move.guard else fields | {"guard": False})


def split_into_runs(moves: Sequence[MoveSpec]) -> list[Sequence[MoveSpec]]:
    """Split `moves` so that no run exceeds `MAX_MOVES`, or has a stack that both loses and gains objects."""
    cross_stack = [move for move in moves if move.old.stack != move.new.stack]
    groups = [moves]
    if {move.old.stack for move in cross_stack} & {move.new.stack for move in cross_stack}:
        # Only adjacent moves are grouped, so an address is still vacated before it is filled.
        groups = [list(group) for _, group in groupby(moves, lambda move: move.old.stack)]
    return [group[start : start + MAX_MOVES] for group in groups for start in range(0, len(group), MAX_MOVES)]


def enumerate_runs(runs: Sequence[T]) -> Iterator[tuple[int, T]]:
    """Number `runs` from 1. A single run gets 0, which adds no suffix to its name."""
    return enumerate(runs, len(runs) > 1)


@dataclass(frozen=True)
class ManifestBuilder:
    store_name: str
    namespace: str | None
    name: str | None
    format_stack: Callable[[Stack], str] = str

    def build_refactor(
        self, moves: Sequence[MoveSpec], *, number: int = 0, stack: Stack | None = None, **spec_fields: object
    ) -> JsonObject:
        """Return a valid StateRefactor, with `number` appended to its name. False or empty fields are omitted."""
        stack = stack or moves[0].old.stack
        spec: JsonObject = {"storeRef": {"name": self.store_name}, "stack": self.format_stack(stack)}
        spec |= _omit_empty(spec_fields | {"moves": [self._build_move(move, stack) for move in moves]})
        name = self.name and (f"{self.name}-{number}" if number else self.name)
        metadata = _omit_empty({"name": name or _generate_name(spec), "namespace": self.namespace})
        manifest = {"apiVersion": API_VERSION, "kind": "StateRefactor", "metadata": metadata, "spec": spec}
        try:
            StateRefactor.model_validate(manifest)
        except ValidationError as error:
            message = f"The StateRefactor would not be valid: {format_validation_error(error)}."
            raise TerminalError(Reason.INVALID_SPEC, message) from None
        return manifest

    def _build_move(self, move: MoveSpec, default_stack: Stack) -> JsonObject:
        stacks = {"fromStack": move.old.stack, "toStack": move.new.stack}
        stack_fields = {field: self.format_stack(stack) for field, stack in stacks.items() if stack != default_stack}
        return {"from": move.old.address, "to": move.new.address, **stack_fields, **move.extra_fields}


def render_manifests(manifests: Sequence[JsonObject]) -> str:
    """Return `manifests` as YAML, each with a `dependsOn` on the last earlier manifest of each of its stacks."""
    documents = _add_dependencies(manifests)
    return yaml.dump_all(documents, Dumper=yaml.CSafeDumper, sort_keys=False, width=_UNLIMITED_LINE_WIDTH)


def _add_dependencies(manifests: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """A cluster runs manifests in any order, and an address must be vacated before it is filled."""
    last_run_by_stack: dict[str, str] = {}
    for manifest in manifests:
        spec = manifest["spec"]
        stacks = {move[field] for move in spec.get("moves", ()) for field in ("fromStack", "toStack") if field in move}
        stacks.add(spec["stack"])
        run_names = sorted({last_run_by_stack[stack] for stack in stacks if stack in last_run_by_stack})
        last_run_by_stack |= dict.fromkeys(stacks, manifest["metadata"]["name"])
        yield manifest | {"spec": spec | _omit_empty({"dependsOn": [{"name": name} for name in run_names]})}


def _generate_name(spec: JsonObject) -> str:
    """Hash the addresses: a name runs once in a store, and the same moves need the same name in every environment."""
    moves = [(move["from"], move["to"], move.get("fromStack"), move.get("toStack")) for move in spec.get("moves", ())]
    forgotten = [item if isinstance(item, str) else item["address"] for item in spec.get("forget", ())] or None
    return f"refactor-{hashlib.sha256(repr((spec['stack'], forgotten, moves)).encode()).hexdigest()[:8]}"


def _omit_empty(fields: Mapping[str, object]) -> JsonObject:
    return {name: value for name, value in fields.items() if value}
