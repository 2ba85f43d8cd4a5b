"""Resolves moves, and an undo's later objects, to FQNs. A selector names a row, a namespace with its rows, or both."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import AddressMap, MoveStatement
from stateshift.core.text import format_list
from stateshift.core.undo_plan import Hierarchy
from stateshift.tools.alchemy import generated_names
from stateshift.tools.alchemy.addresses import FqnPath, encode_attribute_changes, format_tag, list_selectors, split_fqn
from stateshift.tools.alchemy.row import Row
from stateshift.tools.alchemy.stage import Stage


@dataclass(frozen=True)
class _TrackedRow:
    """A row with the path and options that the moves so far have given it."""

    row: Row
    path: FqnPath
    pins: tuple[str, ...] = ()
    allow_replace: bool = False
    is_named_by_move: bool = False
    """Whether a move named the row itself, and not only an enclosing namespace."""


class AlchemyAddressMap(AddressMap):
    def __init__(self, spec: RefactorSpec, stages: Mapping[Stack, Stage]) -> None:
        self._stages = stages
        self._source_selectors = {
            StackAddress(Stack(move.from_stack or spec.stack), fqn)
            for move in spec.moves
            for fqn in (move.from_, *move.formerly)
        }
        self._tracked: dict[StackAddress, _TrackedRow] = {}
        self._addresses_by_selector: dict[StackAddress, dict[StackAddress, None]] = defaultdict(dict)
        for stack, stage in stages.items():
            for fqn, row in stage.rows.items():
                self._add_row(StackAddress(stack, fqn), _TrackedRow(row, row.get_path(fqn)))

    def select_addresses(self, selector: StackAddress) -> Sequence[StackAddress]:
        return list(self._addresses_by_selector.get(selector, ()))

    def map_addresses(self, source: StackAddress, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
        destination = statement.destination_selector
        is_nested = destination != source and _is_within(destination, source)
        addresses = self._select_unnested(source, destination) if is_nested else self.select_addresses(source)
        return {address: _rebase_address(address, source, destination) for address in addresses}

    def is_source_reused(self, address_map: Mapping[StackAddress, StackAddress], statement: MoveStatement) -> bool:
        """Require evidence that a destination's row came from its source, unless that source is only in `formerly`.

        An occupied destination may also be a mistake, and after a skipped move the next deploy would delete the source.
        """
        pairs = address_map.items()
        if not all(self._is_occupied(source, destination) for source, destination in pairs):
            return False
        if any(self._has_moved_from(source, destination) for source, destination in pairs):
            return True
        types_match = all(self._get_row(a).identity.type == self._get_row(b).identity.type for a, b in pairs)
        return types_match and not self.select_addresses(StackAddress(statement.source, statement.move.from_))

    def trace_address(self, selector: StackAddress, statement: MoveStatement) -> StackAddress:
        source, destination = StackAddress(statement.source, statement.move.from_), statement.destination_selector
        return _rebase_address(selector, source, destination) if _is_within(selector, source) else selector

    def apply_moves(
        self, address_map: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        removed_rows = [(self._remove_row(source), destination) for source, destination in address_map.items()]
        moved_rows = [(tracked_row, destination) for tracked_row, destination in removed_rows if destination]
        if statement and moved_rows:
            _require_pinned_attributes(statement, [tracked_row.row for tracked_row, _ in moved_rows])
            for tracked_row, destination in moved_rows:
                self._add_row(destination, _apply_statement(tracked_row, destination, statement))

    def finalize_plan(self, plan: Plan) -> Plan:
        changes: list[Change] = []
        warnings: list[str] = []
        hints: list[str] = []
        for change in plan.changes:
            if change.after and not change.is_duplicate:
                tracked_row = self._tracked[change.after]
                row, keeps_id = tracked_row.row, not tracked_row.is_named_by_move
                pins = [name for name in tracked_row.pins if row.can_pin(name)]
                attribute_changes = encode_attribute_changes(
                    row.get_path(change.source.address), tracked_row.path, pins, allow_replace=tracked_row.allow_replace
                )
                change = msgspec.structs.replace(change, attribute_changes=attribute_changes)
                hints += (generated_names.format_pin_hint(change, name) for name in pins)
                if affected_names := generated_names.find_affected_attributes(row, change, keeps_logical_id=keeps_id):
                    warnings.append(generated_names.require_replacement_allowed(change, affected_names))
            changes.append(change)
        plan = msgspec.structs.replace(plan, changes=tuple(changes))
        return plan.with_appended(warnings=tuple(warnings), hints=tuple(hints))

    def _select_unnested(self, source: StackAddress, destination: StackAddress) -> Sequence[StackAddress]:
        """After a move such as `Db` to `Db/Main`, `Db` still selects the rows, and they must not move again."""
        addresses, nested_addresses = self.select_addresses(source), self.select_addresses(destination)
        if not nested_addresses:
            return addresses
        siblings = sorted(set(addresses).difference(nested_addresses, [source]))
        if siblings and destination not in self._tracked:
            raise TerminalError(
                Reason.AMBIGUOUS,
                f"{destination} already has rows, next to {format_list(sibling.address for sibling in siblings)}, so "
                f"{source.address} may or may not have moved there. List each of its rows or namespaces as a move.",
            )
        return [source] if source in self._tracked else []

    def _is_occupied(self, source: StackAddress, destination: StackAddress) -> bool:
        """Return whether `destination` holds another resource, which no move of the manifest adds or removes."""
        tracked = self._tracked.get(destination)
        if tracked is None or tracked.row is not self._stages[destination.stack].rows.get(destination.address):
            return False
        is_duplicate = tracked.row.instance_id and tracked.row.instance_id == self._get_row(source).instance_id
        return not is_duplicate and self._source_selectors.isdisjoint(_list_selectors(destination.stack, tracked.path))

    def _has_moved_from(self, source: StackAddress, destination: StackAddress) -> bool:
        """Return whether the row at `destination` is tagged with `source`, or has a name that only `source` gives."""
        row = self._get_row(destination)
        leaves = ((address, self._tracked[address].path[-1]) for address in (source, destination))
        origins = [address for address, name in leaves if generated_names.has_name_generated_at(row, address, name)]
        return origins == [source] or row.get_tag(format_tag(destination)) == format_tag(source)

    def _get_row(self, address: StackAddress) -> Row:
        return self._tracked[address].row

    def _add_row(self, address: StackAddress, tracked: _TrackedRow) -> None:
        self._tracked[address] = tracked
        for selector in _list_selectors(address.stack, tracked.path):
            self._addresses_by_selector[selector][address] = None

    def _remove_row(self, address: StackAddress) -> _TrackedRow:
        tracked_row = self._tracked.pop(address)
        for selector in _list_selectors(address.stack, tracked_row.path):
            del self._addresses_by_selector[selector][address]
        return tracked_row


class NamespaceHierarchy(Hierarchy[Stage, str]):
    """A row's own FQN is also the namespace of its children."""

    def __init__(self, stages: Mapping[Stack, Stage]) -> None:
        self._stages = stages

    def list_containers(self, state: Stage, address: str) -> list[str]:
        return list_selectors(split_fqn(address))

    def list_enclosing_containers(self, state: Stage, address: str) -> list[str]:
        return self.list_containers(state, address)[1:]

    def infer_origin(self, container: str, change: Change) -> str | None:
        suffix, destination = change.source.address.removeprefix(container), change.destination.address
        return destination.removesuffix(suffix) if destination.endswith(suffix) else None

    def move_to_origin(self, source: StackAddress, container: str, origin: str, stack: Stack) -> Change | None:
        """Return None for a row with a generated name that the next deploy could replace at its new FQN."""
        row, fqn = self._stages[source.stack].rows[source.address], origin + source.address.removeprefix(container)
        old_path = row.get_path(source.address)
        logical_id = old_path[-1]
        keeps_id = fqn.endswith(f"/{logical_id}")
        new_path = (*split_fqn(fqn.removesuffix(f"/{logical_id}")), logical_id) if keeps_id else split_fqn(fqn)
        attribute_changes = encode_attribute_changes(old_path, new_path)
        change = Change(source, StackAddress(stack, fqn), row.identity, attribute_changes=attribute_changes)
        return None if generated_names.find_affected_attributes(row, change, keeps_logical_id=keeps_id) else change


def _list_selectors(stack: Stack, path: FqnPath) -> Iterator[StackAddress]:
    return (StackAddress(stack, selector) for selector in list_selectors(path))


def _is_within(address: StackAddress, namespace: StackAddress) -> bool:
    return address.stack == namespace.stack and f"{address.address}/".startswith(f"{namespace.address}/")


def _rebase_address(address: StackAddress, source: StackAddress, destination: StackAddress) -> StackAddress:
    return StackAddress(destination.stack, destination.address + address.address.removeprefix(source.address))


def _apply_statement(tracked: _TrackedRow, destination: StackAddress, statement: MoveStatement) -> _TrackedRow:
    path, selector = tracked.path, statement.destination_selector.address
    relative_fqn = destination.address.removeprefix(selector)
    depth = next(depth for depth in range(len(path), 0, -1) if "/".join(("", *path[depth:])) == relative_fqn)
    return replace(
        tracked,
        path=_infer_path(selector, path[:depth]) + path[depth:],
        pins=tuple(dict.fromkeys((*tracked.pins, *statement.move.pin))),
        allow_replace=tracked.allow_replace or statement.move.allow_replace,
        is_named_by_move=tracked.is_named_by_move or not relative_fqn,
    )


def _infer_path(fqn: str, old_path: FqnPath) -> FqnPath:
    """Split `fqn` at each slash, unless the current logical id contains one. The next deploy corrects the result."""
    namespace, logical_id = old_path[:-1], old_path[-1]
    if fqn == "/".join(old_path):
        return old_path
    if "/" in logical_id and f"/{fqn}".endswith(f"/{logical_id}"):
        return (*split_fqn(fqn.removesuffix(logical_id))[:-1], logical_id)
    if "/" in logical_id and fqn.startswith(prefix := "/".join((*namespace, ""))):
        return (*namespace, fqn.removeprefix(prefix))
    return split_fqn(fqn)


def _require_pinned_attributes(statement: MoveStatement, rows: Sequence[Row]) -> None:
    attributes = {name for row in rows for name in row.decode_attributes()} if statement.move.pin else set()
    if missing_names := [name for name in statement.move.pin if name not in attributes]:
        raise TerminalError(
            Reason.INVALID_SPEC,
            f"{statement.move.from_} in {statement.source} has no attribute {format_list(missing_names)} to pin. "
            f"Its attributes are: {format_list(sorted(attributes), 20) or 'none'}. Correct `pin`.",
        )
