"""Updates the dependencies of one state's objects for a plan.

An item of `dependencies` names a block of code, without keys. It stands for the instances of that block within its
*scope*: the innermost module instance that also contains the dependent. After a plan it names the blocks to which
those instances have moved. Newer OpenTofu also writes `depends_on`, whose items name single instances.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Literal, NamedTuple

from stateshift.api.reasons import Reason
from stateshift.core.changes import Dependency, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import RawFields
from stateshift.core.state_format import PriorStateLoader
from stateshift.tools.common.dependencies import index_restored_dependencies
from stateshift.tools.terraform.addresses import Address, AddressSyntaxError, ModulePath, decode_address, strip_keys
from stateshift.tools.terraform.resources import decode_dependencies
from stateshift.tools.terraform.state import TerraformState

DependencyField = Literal["dependencies", "depends_on"]
DEPENDENCY_FIELDS: tuple[DependencyField, ...] = ("dependencies", "depends_on")


class _Destination(NamedTuple):
    """The address of an instance, block or module after the plan. None in its place means that it is forgotten."""

    stack: Stack
    address: Address


_ScopedModule = tuple[ModulePath, ModulePath]
"""A module without keys, and a scope."""


class DependencyMapper:
    """Maps each dependency in one state to the dependencies that replace it after `plan`."""

    def __init__(self, stack: Stack, state: TerraformState, plan: Plan) -> None:
        self._stack = stack
        self._state = state
        self._moves: dict[Address, _Destination | None] = {}
        self._duplicates: set[Address] = set()
        for change in plan.changes:
            before, after = change.before, change.after
            if before and before.stack == stack and state.get_identity(before.address) == change.identity:
                address = decode_address(before.address)
                self._moves[address] = _Destination(after.stack, decode_address(after.address)) if after else None
                if change.is_duplicate:
                    self._duplicates.add(address)
        self._blocks = _BlockMapping(stack, state, self._moves)
        self._get_final_block = cache(self._find_final_block)
        self._get_block_destinations = cache(self._find_block_destinations)

    def list_removed_dependencies(self) -> Iterator[Dependency]:
        for dependent, name, (_, is_removed) in self._map_affected_dependencies():
            if is_removed:
                yield Dependency(StackAddress(self._stack, str(dependent)), StackAddress(self._stack, name))

    def find_changed_dependents(self) -> set[Address]:
        """Return the instances that do not move, but whose dependencies change."""
        results = self._map_affected_dependencies(excluded=self._moves)
        return {dependent for dependent, name, (new_names, _) in results if new_names != [name]}

    def map_dependency(self, dependent: Address, field: DependencyField, name: str) -> tuple[list[str], bool]:
        """Return the names that replace `name` in `field`, and whether any part of the dependency is removed."""
        stack, own_block = self._get_final_block(dependent)
        if name not in self._blocks.affected_names:
            is_removed = stack != self._stack or (name == own_block and dependent in self._moves)
            return [] if is_removed else [name], is_removed
        dependency = decode_address(name)
        if field == "depends_on":
            destinations = [_format_destination(self._blocks.map_instance(dependency))]
        else:
            destinations = self._get_block_destinations(name, _get_scope(dependent.module, dependency.module))
        new_names = [
            new_name
            for new_stack, new_name in filter(None, destinations)
            if new_stack == stack and (new_name != own_block or field == "depends_on")
        ]
        return new_names, len(new_names) < len(destinations)

    def _map_affected_dependencies(
        self, excluded: Collection[Address] = ()
    ) -> Iterator[tuple[Address, str, tuple[list[str], bool]]]:
        """Yield each dependency that may change, of each object that stays tracked, with its `map_dependency`."""
        moved_blocks, is_unaffected = {address.block for address in self._moves}, self._blocks.affected_names.isdisjoint
        for block, entry in self._state.entries.items():
            for header in entry.objects:
                if (
                    is_unaffected(header.dependencies or ())
                    and is_unaffected(header.depends_on or ())
                    and block not in moved_blocks
                ):
                    continue
                address = Address(block.module, block.resource, header.key)
                if self._blocks.map_instance(address) and address not in self._duplicates and address not in excluded:
                    name_lists = entry.split_dependencies(header)[0], header.depends_on or ()
                    for field, names in zip(DEPENDENCY_FIELDS, name_lists, strict=True):
                        yield from ((address, name, self.map_dependency(address, field, name)) for name in names)

    def _find_block_destinations(self, name: str, scope: ModulePath) -> list[tuple[Stack, str] | None]:
        return list(map(_format_destination, self._blocks.map_block(decode_address(name).config, scope)))

    def _find_final_block(self, dependent: Address) -> tuple[Stack, str]:
        destination = self._blocks.map_instance(dependent)
        assert destination
        return destination.stack, str(destination.address.config)


class PriorDependencies:
    """In an undo, one state's dependencies before the original run. Reads the prior state only when it must."""

    def __init__(self, stack: Stack, plan: Plan, load_prior_state: PriorStateLoader[TerraformState]) -> None:
        self._stack = stack
        self._is_undo = plan.undoes is not None
        self._load_prior_state = load_prior_state
        restored_edges = index_restored_dependencies(plan, stack)
        self.restored_names = {decode_address(dependent): set(names) for dependent, names in restored_edges.items()}

    def list_restored(self, dependent: Address, fields: RawFields, field: DependencyField) -> list[str]:
        """Return the names that the undo gives back to `field` of the object `fields`."""
        restored = self.restored_names.get(dependent)
        return [name for name in self._list_prior(dependent, fields, field) if name in restored] if restored else []

    def filter_names(
        self, dependent: Address, fields: RawFields, field: DependencyField, names: Sequence[str]
    ) -> Sequence[str]:
        """Return those of `names` that the object depended on before, if the undo splits blocks that were merged."""
        if len(names) < 2 or not self._is_undo:
            return names
        prior_names = set(self._list_prior(dependent, fields, field))
        return [name for name in names if name in prior_names] or names

    def _list_prior(self, dependent: Address, fields: RawFields, field: DependencyField) -> list[str]:
        instance = self._prior_state and self._prior_state.get_instance(dependent)
        for prior_fields in instance.objects if instance else ():
            if prior_fields.get("deposed") == fields.get("deposed"):
                return decode_dependencies(prior_fields, field)
        return []

    @cached_property
    def _prior_state(self) -> TerraformState | None:
        try:
            return self._load_prior_state(self._stack)
        except TerminalError as error:
            # A version can expire, and extra dependencies are safe. A run that removed dependencies saved a copy.
            if error.reason is not Reason.VERSION_NOT_FOUND or self.restored_names:
                raise
            return None


class _BlockMapping:
    """Infers where the blocks of one stack's code have moved, from where a plan moves their instances."""

    def __init__(self, stack: Stack, state: TerraformState, moves: Mapping[Address, _Destination | None]) -> None:
        self._stack = stack
        self._state = state
        self._moves = moves

    @cached_property
    def affected_names(self) -> set[str]:
        """The dependency names that may refer to something that moves. Most other names are never parsed."""
        blocks = {address.config for address in self._moves}
        roots = {module[0].name for module, _ in self._module_destinations}
        names = self._state.dependency_names.intersection(map(str, blocks))
        for name in self._state.dependency_names - names:
            if "[" in name or (roots and name.startswith("module.") and name.split(".", 2)[1] in roots):
                with suppress(AddressSyntaxError):
                    config = decode_address(name).config
                    if config in blocks or (config.module and config.module[0].name in roots):
                        names.add(name)
        return names

    def map_instance(self, address: Address) -> _Destination | None:
        return self._moves[address] if address in self._moves else _Destination(self._stack, address)

    def map_block(self, block: Address, scope: ModulePath) -> Collection[_Destination | None]:
        """Return the blocks that receive the instances of `block` within `scope`."""
        unchanged_blocks = [_Destination(self._stack, block)]
        if scope not in self._affected_scopes and block not in self._renamed_blocks:
            return unchanged_blocks
        if destinations := self._block_destinations.get((block, scope)):
            return destinations
        # A dependency can name a block without instances, as with `count = 0`. That block moves with its module.
        for depth in range(len(block.module), 0, -1):
            scoped_module = block.module[:depth], scope[:depth]
            modules = self._module_destinations.get(scoped_module)
            if modules and None not in modules:
                moved_blocks = {
                    _Destination(stack, block._replace(module=address.module + block.module[depth:]))
                    for stack, address in filter(None, modules)
                }
                return moved_blocks.union(unchanged_blocks) if scoped_module in self._occupied_modules else moved_blocks
        # Or the block is renamed in the code that all instances of its module share.
        destinations = self._block_destinations.get((block, ()))
        if destinations and all(self._is_in_module(destination, block.module) for destination in destinations):
            return destinations
        return unchanged_blocks

    @cached_property
    def _affected_scopes(self) -> set[ModulePath]:
        """The module instances that contain the source of a move."""
        return {address.module[:depth] for address in self._moves for depth in range(len(address.module) + 1)}

    @cached_property
    def _renamed_blocks(self) -> set[Address]:
        return {old.config for old, new in self._moves.items() if new and new.address.module == old.module}

    @cached_property
    def _block_destinations(self) -> dict[tuple[Address, ModulePath], set[_Destination | None]]:
        """For each block that loses an instance, and each scope, the blocks that receive its instances."""
        index: dict[tuple[Address, ModulePath], set[_Destination | None]] = defaultdict(set)
        moved_blocks = {(strip_keys(address.module), address.resource) for address in self._moves}
        for block, entry in self._state.entries.items():
            if (strip_keys(block.module), block.resource) in moved_blocks:
                instances = (self.map_instance(Address(block.module, block.resource, key)) for key in entry.list_keys())
                blocks, config = (
                    {new and _Destination(new.stack, new.address.config) for new in instances},
                    block.config,
                )
                for depth in range(len(block.module) + 1):
                    index[config, block.module[:depth]] |= blocks
        return index

    @cached_property
    def _module_destinations(self) -> dict[_ScopedModule, set[_Destination | None]]:
        """The modules that each module's vacated instances become. Includes None if an instance is split up."""
        index: dict[_ScopedModule, set[_Destination | None]] = defaultdict(set)
        for address, destination in self._moves.items():
            if not self._is_in_module(destination, address.module):
                for module, scope in _list_scoped_modules(address.module):
                    if (module, address.module[: len(module)]) not in self._occupied_modules:
                        index[module, scope].add(destination and _infer_module_move(address, len(module), destination))
        return index

    @cached_property
    def _occupied_modules(self) -> set[_ScopedModule]:
        """The modules in which an instance remains."""
        departures = Counter(old.block for old, new in self._moves.items() if not self._is_in_module(new, old.module))
        roots = {block.module[0].name for block in departures if block.module}
        modules = {
            block.module
            for block, entry in self._state.entries.items()
            if block.module and block.module[0].name in roots and len(entry.list_keys()) > departures[block]
        }
        return {scoped_module for module in modules for scoped_module in _list_scoped_modules(module)}

    def _is_in_module(self, destination: _Destination | None, module: ModulePath) -> bool:
        return destination is not None and (destination.stack, destination.address.module) == (self._stack, module)


def _format_destination(destination: _Destination | None) -> tuple[Stack, str] | None:
    return (destination.stack, str(destination.address)) if destination else None


def _get_scope(dependent: ModulePath, dependency: ModulePath) -> ModulePath:
    depth = 0
    while depth < min(len(dependent), len(dependency)) and dependent[depth].name == dependency[depth].name:
        depth += 1
    return dependent[:depth]


def _list_scoped_modules(module: ModulePath) -> Iterator[_ScopedModule]:
    """Yield each module along the path `module`, with each scope that contains it."""
    config = strip_keys(module)
    return ((config[:depth], module[:scope]) for depth in range(1, len(module) + 1) for scope in range(depth + 1))


def _infer_module_move(old: Address, depth: int, destination: _Destination) -> _Destination | None:
    """Return the new address of the module `old.module[:depth]`, if the object's address within it is unchanged."""
    inner_path, new = old.module[depth:], destination.address
    new_depth = len(new.module) - len(inner_path)
    if new_depth < 1 or (new.module[new_depth:], new.resource, new.key) != (inner_path, old.resource, old.key):
        return None
    return _Destination(destination.stack, Address(strip_keys(new.module[:new_depth])))
