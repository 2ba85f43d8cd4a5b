"""The resource trees of Pulumi stacks, to which the move resolver applies each move in turn."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Move
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.move_resolver import require_state
from stateshift.core.state_format import AddressMap, MoveStatement
from stateshift.core.text import format_list
from stateshift.tools.pulumi.change_index import PARENT, with_attribute_change
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import ROOT_TYPE, URN_PREFIX, Renames, Urn, UrnPattern, derive_name, is_type_token

_LONG_NAME_LENGTH = 8


@dataclass(eq=False, slots=True)
class _Node:
    resource: Resource
    source_stack: Stack
    stack: Stack
    urn: Urn
    parent: "_Node | None" = None
    children: dict["_Node", None] = field(default_factory=dict)
    is_selected: bool = False
    """Whether an applied move has named this resource itself, and not an ancestor."""

    @property
    def address(self) -> StackAddress:
        return StackAddress(self.stack, str(self.urn))

    def add_child(self, child: "_Node") -> None:
        if child.parent:
            child.parent.children.pop(child, None)
        child.parent = self
        self.children[child] = None

    def is_in_subtree(self, subtree_root: "_Node") -> bool:
        node: _Node | None = self
        while node and node is not subtree_root:
            node = node.parent
        return node is subtree_root


class PulumiAddressMap(AddressMap):
    def __init__(self, moves: Sequence[Move], states: Mapping[Stack, Checkpoint]) -> None:
        self._states = states
        self._selectors_by_name: dict[str, list[tuple[UrnPattern, Move]]] = defaultdict(list)
        for move in moves:
            if move.to and move.to.startswith(URN_PREFIX):
                raise _create_invalid_name_error(move.to)
            for pattern in map(UrnPattern.parse, (move.from_, *move.formerly)):
                self._selectors_by_name[pattern.name].append((pattern, move))
        self._destination_names = {move.to for move in moves}
        self._unmatched_statements: list[MoveStatement] = []
        self._nodes_by_name: dict[Stack, dict[str, dict[Urn, _Node]]] = {stack: defaultdict(dict) for stack in states}
        self._roots: dict[Stack, _Node] = {}
        self._latest_destinations: dict[StackAddress, StackAddress] = {}
        self._reparented_nodes: dict[_Node, None] = {}
        for stack, state in states.items():
            self._build_tree(stack, state)

    def select_addresses(self, selector: StackAddress) -> Sequence[StackAddress]:
        return [node.address] if (node := self._find_node(selector)) else []

    def map_addresses(self, source: StackAddress, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
        move, stack = statement.move, statement.destination
        node = self._find_node(source, move)
        if node is None:
            selectors = (StackAddress(statement.source, address) for address in (move.from_, *move.formerly))
            if not any(map(self._list_matches, selectors)):
                self._unmatched_statements.append(statement)
            return {}
        urn = node.urn._replace(name=_get_new_name(node, source, move))
        if move.to_parent or stack != node.stack:
            parent = self._get_new_parent(statement)
            _require_movable(node, parent)
            urn = urn.with_parent(parent.urn)
        address_map = {
            descendant.address: StackAddress(stack, str(new_urn))
            for descendant, new_urn in self._map_subtree(node, urn)
            if descendant is node or new_urn != descendant.urn or stack != node.stack
        }
        self._latest_destinations |= address_map
        return address_map

    def apply_moves(
        self, address_map: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        destinations = {self._get_node(source): destination for source, destination in address_map.items()}
        duplicates = [source for source, destination in address_map.items() if statement and not destination]
        retained = {self._get_node(source): self._get_node(self._latest_destinations[source]) for source in duplicates}
        selected_address = next(iter(destinations))
        selected_address.is_selected = True
        is_moved = destinations[selected_address] is not None
        if statement and is_moved and (statement.move.to_parent or statement.destination != selected_address.stack):
            self._get_new_parent(statement).add_child(selected_address)
            self._reparented_nodes[selected_address] = None
        for node in destinations:
            del self._nodes_by_name[node.stack][node.urn.name][node.urn]
        for node, destination in destinations.items():
            if destination:
                node.stack, node.urn = destination.stack, Urn.parse(destination.address)
                self._nodes_by_name[node.stack][node.urn.name][node.urn] = node
            elif node.parent:
                node.parent.children.pop(node, None)
        for duplicate, retained_node in retained.items():
            for child in [child for child in duplicate.children if child.stack == retained_node.stack]:
                retained_node.add_child(child)

    def get_destination_selector(self, statement: MoveStatement) -> StackAddress:
        move, source = statement.move, UrnPattern.parse(statement.move.from_)
        name = move.to or source.name
        if source.urn and not move.to_parent and statement.source == statement.destination:
            return StackAddress(statement.destination, str(Urn.parse(source.urn)._replace(name=name)))
        return StackAddress(statement.destination, str(UrnPattern(name, source.own_type or move.type)))

    def trace_address(self, selector: StackAddress, statement: MoveStatement) -> StackAddress:
        if selector.stack != statement.source:
            return selector
        pattern, source = UrnPattern.parse(selector.address), UrnPattern.parse(statement.move.from_)
        destination = self.get_destination_selector(statement)
        if pattern.name == source.name and (None in (pattern.type, source.type) or pattern.own_type == source.own_type):
            return destination
        descendant = StackAddress(statement.destination, str(UrnPattern(pattern.name, pattern.own_type)))
        ancestors, nodes = self._list_matches(destination), self._list_matches(descendant)
        has_moved = any(node.is_in_subtree(ancestor) for ancestor in ancestors for node in nodes)
        return descendant if has_moved else selector

    def finalize_plan(self, plan: Plan) -> Plan:
        """Record each new parent that is not the old parent at its new address."""
        self._require_no_misspelled_source()
        by_source = {change.source: change for change in plan.changes}
        for node in self._reparented_nodes:
            source = StackAddress(node.source_stack, node.resource.urn)
            by_source.setdefault(source, Change(source, source, node.resource.identity))
        changes = (self._record_parent_change(change, by_source) for change in by_source.values())
        effective_changes = (change for change in changes if change.before != change.after or change.attribute_changes)
        return replace(plan, changes=tuple(effective_changes))

    def _map_subtree(self, subtree_root: _Node, urn: Urn) -> Iterator[tuple[_Node, Urn]]:
        """Yield the nodes of a subtree, parents first, with the URN that each has once `subtree_root` has `urn`."""
        has_derived_names = urn.name != subtree_root.urn.name and self._has_derived_names(subtree_root)
        root_renames: Renames = ((subtree_root.urn.name, urn.name),) if has_derived_names else ()
        queue = [(subtree_root, urn, root_renames)]
        for node, new_urn, renames in queue:
            yield node, new_urn
            for child in node.children:
                name = child.urn.name
                # A resource with a move of its own decides its name, and the names that derive from it.
                child_renames = ((name, name), *renames) if renames and self._has_own_move(child) else renames
                child_urn = child.urn.with_parent(new_urn)._replace(name=derive_name(name, child_renames))
                queue.append((child, child_urn, child_renames))

    def _has_derived_names(self, node: _Node) -> bool:
        """Return whether `node` is a component that a move names, or is inside one. Other names are mostly literal."""
        ancestor: _Node | None = node
        while ancestor and ancestor.urn.type != ROOT_TYPE:
            if not ancestor.resource.custom and (ancestor is node or self._has_own_move(ancestor)):
                return True
            ancestor = ancestor.parent
        return False

    def _has_own_move(self, node: _Node) -> bool:
        return node.is_selected or any(
            pattern.own_type in (None, node.urn.type) and node.resource.identity.matches(move.type, move.id)
            for pattern, move in self._selectors_by_name.get(node.urn.name, ())
        )

    def _require_no_misspelled_source(self) -> None:
        """Refuse to skip a move whose bare `from` nearly names a resource of another type than its destination's.

        A bare name has no type, so any resource that has the new name would be mistaken for the result of the move.
        """
        names_by_stack: dict[Stack, list[str]] = {}
        for statement in self._unmatched_statements:
            move, stack, nodes = statement.move, statement.source, self._nodes_by_name[statement.source]
            if move.id or move.type or UrnPattern.parse(move.from_).type:
                continue
            if stack not in names_by_stack:
                names_by_stack[stack] = sorted(nodes.keys() - self._selectors_by_name.keys() - self._destination_names)
            for destination in self._list_matches(self.get_destination_selector(statement))[:1]:
                for urn in (urn for name in _find_near_names(move.from_, names_by_stack[stack]) for urn in nodes[name]):
                    if urn.type != destination.urn.type:
                        raise TerminalError(
                            Reason.ADDRESS_NOT_FOUND,
                            f"{move.from_} does not exist in {stack} (nearest: {urn.short_address}), and "
                            f"{destination.urn.short_address} is of another type. Correct `from`. If the move has "
                            f"already run, write `from: {destination.urn.type}::{move.from_}`.",
                        )

    def _record_parent_change(self, change: Change, by_source: Mapping[StackAddress, Change]) -> Change:
        if change.after is None:
            return change
        old_parent = self._states[change.source.stack].live_resources[change.source.address].parent or None
        implied_parent = StackAddress(change.source.stack, old_parent) if old_parent else None
        if implied_parent and implied_parent in by_source:
            implied_parent = by_source[implied_parent].after
        parent = self._get_node(change.after).parent
        if implied_parent == (parent.address if parent else None):
            return change
        return with_attribute_change(change, PARENT, (old_parent, str(parent.urn) if parent else None))

    def _build_tree(self, stack: Stack, state: Checkpoint) -> None:
        nodes = {urn: _Node(resource, stack, stack, Urn.parse(urn)) for urn, resource in state.live_resources.items()}
        nodes_by_name = self._nodes_by_name[stack]
        for node in nodes.values():
            nodes_by_name[node.urn.name][node.urn] = node
            if parent := nodes.get(node.resource.parent or ""):
                parent.add_child(node)
            elif node.resource.is_root:
                self._roots.setdefault(stack, node)

    def _get_node(self, address: StackAddress) -> _Node:
        urn = Urn.parse(address.address)
        return self._nodes_by_name[address.stack][urn.name][urn]

    def _list_matches(self, selector: StackAddress) -> list[_Node]:
        nodes_by_name, pattern = self._nodes_by_name[selector.stack], UrnPattern.parse(selector.address)
        if pattern.urn:
            return [node] if (node := nodes_by_name[pattern.name].get(Urn.parse(pattern.urn))) else []
        matches = [node for urn, node in nodes_by_name[pattern.name].items() if pattern.matches(urn)]
        return matches or list(nodes_by_name[selector.address].values())  # A name may itself contain `::`.

    def _find_node(self, selector: StackAddress, move: Move | None = None) -> _Node | None:
        matches = self._list_matches(selector)
        if len(matches) > 1 and move:
            matches = [node for node in matches if node.resource.identity.matches(move.type, move.id)] or matches
        if len(matches) > 1:
            raise TerminalError(
                Reason.AMBIGUOUS,
                f"{selector} matches {len(matches)} resources: {format_list(node.urn for node in matches)}. "
                "Write the address as `type::name`, or as a URN.",
            )
        return matches[0] if matches else None

    def _get_new_parent(self, statement: MoveStatement) -> _Node:
        stack, address, state = statement.destination, statement.move.to_parent, self._states[statement.destination]
        require_state(stack, state, ", or create it with `pulumi stack init`")
        if address and address != ROOT_TYPE and (parent := self._find_node(StackAddress(stack, address))):
            return parent
        if address in (None, ROOT_TYPE) or (address and UrnPattern.parse(address).matches(state.root_urn)):
            return self._roots.setdefault(stack, _Node(Resource(), stack, stack, state.root_urn))
        raise TerminalError(
            Reason.ADDRESS_NOT_FOUND,
            f"The new parent, {address}, does not exist in {stack}. Correct `toParent`, or deploy that parent first.",
        )


def _get_new_name(node: _Node, source: StackAddress, move: Move) -> str:
    if move.to is None:
        return node.urn.name if source.address == move.from_ else UrnPattern.parse(move.from_).name
    type_token = UrnPattern.parse(move.to).own_type
    if type_token and (type_token == node.urn.type or is_type_token(type_token)):
        raise _create_invalid_name_error(move.to)
    return move.to


def _create_invalid_name_error(address: str) -> TerminalError:
    return TerminalError(
        Reason.INVALID_ADDRESS,
        f"`to` takes only the new name, but {address} is a URN or has a type. Write "
        f"`to: {UrnPattern.parse(address).name}`; `toParent`, `toStack` and `restructure` change the other parts.",
    )


def _require_movable(node: _Node, parent: _Node) -> None:
    if node.resource.is_root:
        problem = "is the root of its stack, and cannot move. Move its children instead"
    elif node.resource.is_provider and parent.stack != node.stack:
        problem = "is a provider. Move the resources that use it, which copies the provider"
    elif parent.is_in_subtree(node):
        problem = f"cannot be a child of {parent.urn}, which is itself or its own descendant. Choose another `toParent`"
    else:
        return
    raise TerminalError(Reason.UNSAFE_MOVE, f"{node.urn} {problem}.")


def _find_near_names(name: str, candidates: Sequence[str]) -> list[str]:
    """Return the `candidates` within one edit of `name`, or two edits of a long `name`, nearest first."""
    from rapidfuzz import distance, process  # Imported here, because only a run with a skipped move needs it.

    max_edits = 2 if len(name) >= _LONG_NAME_LENGTH else 1
    matches = process.extract(
        name, candidates, scorer=distance.OSA.distance, processor=str.lower, score_cutoff=max_edits, limit=None
    )
    return [candidate for candidate, _, _ in matches]
