"""Matches selectors and move patterns against the addresses of one state."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.tools.terraform.addresses import WILDCARD, Address, InstanceKey, ModuleCall, ModulePath, parse_address
from stateshift.tools.terraform.state import TerraformState


@dataclass(frozen=True)
class MovePattern:
    """The `from` and `to` of a move.

    If neither last step has a key, the move covers all instances and they keep their keys. If only one has a key,
    the other is the instance without a key. Each `[*]` of `to` takes the key of the matching `[*]` of `from`.
    """

    source: Address
    destination: Address

    @staticmethod
    def from_selectors(source: str, destination: str) -> "MovePattern":
        pattern = MovePattern(parse_address(source, wildcards=True), parse_address(destination, wildcards=True))
        for reason, problem in pattern._find_problems():
            raise TerminalError(reason, f"{pattern.source} cannot become {pattern.destination}: {problem}.")
        return pattern

    @cached_property
    def last_step(self) -> int:
        """The index of the last step of `source`."""
        return len(self.source.keys) - 1

    @cached_property
    def keeps_keys(self) -> bool:
        return self.source.keys[-1] is None and self.destination.keys[-1] is None

    def map_address(self, address: Address) -> Address | None:
        """Return the destination of `address`, or None if the move does not cover it."""
        if not matches_selector(self.source, address, all_instances=self.keeps_keys):
            return None
        old_keys = address.keys
        captured_keys = (key for expected, key in zip(self.source.keys, old_keys, strict=False) if expected is WILDCARD)
        keys = [next(captured_keys) if key is WILDCARD else key for key in self.destination.keys]
        if self.keeps_keys:
            keys[-1] = old_keys[self.last_step]
        module = tuple(ModuleCall(call.name, key) for call, key in zip(self.destination.module, keys, strict=False))
        if self.destination.resource:
            return Address(module, self.destination.resource, keys[-1])
        return Address(module + address.module[self.last_step + 1 :], address.resource, address.key)

    def _find_problems(self) -> Iterator[tuple[Reason, str]]:
        old, new = self.source.resource, self.destination.resource
        if old and not new:
            suggestion = Address(self.destination.module, old, self.source.key)
            yield Reason.INVALID_ADDRESS, f"that is a module. To move the resource into it, write {suggestion}"
        if new and not old:
            yield Reason.INVALID_ADDRESS, "a module can only become a module. Move its resources one by one"
        if old and new and old.mode != new.mode:
            yield Reason.UNSAFE_MOVE, "one is a data source and the other is managed. Forget it, or import it"
        if old and new and old.type != new.type:
            yield Reason.UNSAFE_MOVE, "only a provider can change a type. Use a `moved` block, or forget and import"
        if self.source.keys.count(WILDCARD) != self.destination.keys.count(WILDCARD):
            yield Reason.INVALID_ADDRESS, "`from` and `to` must have the same number of `[*]`"


def matches_selector(selector: Address, address: Address, *, all_instances: bool = True) -> bool:
    """With `all_instances`, a last step of `selector` that has no key also matches the instances that have one."""
    depth = len(selector.module)
    if selector.resource and (selector.resource != address.resource or depth != len(address.module)):
        return False
    if [call.name for call in selector.module] != [call.name for call in address.module[:depth]]:
        return False
    expected_keys = selector.keys
    if all_instances and expected_keys[-1] is None:
        expected_keys = expected_keys[:-1]
    return all(map(_matches_key, expected_keys, address.keys))


def _matches_key(expected: InstanceKey, key: InstanceKey) -> bool:
    return key is not None if expected is WILDCARD else expected == key


class AddressIndex:
    """The occupied addresses of one state while moves are resolved. A lookup is linear in the size of its result."""

    def __init__(self, state: TerraformState) -> None:
        self._entries = state.entries
        self._keys: dict[Address, dict[InstanceKey, None]] = {}
        self._module_tree: _ModuleTree | None = None

    def select_addresses(self, selector: Address) -> Iterator[Address]:
        """A last step without a key selects every instance."""
        if selector.resource:
            for module in self._expand_path(selector.module):
                yield from self._list_instances(Address(module, selector.resource), selector.key)
            return
        *path, call = selector.module
        for parent in self._expand_path(tuple(path)):
            for module in self._list_children(parent, call) if call.key is None else self._expand_call(parent, call):
                yield from self._walk_module(module)

    def list_direct_addresses(self, module: ModulePath) -> Iterator[Address]:
        for block in self._get_module_tree().blocks.get(module, ()):
            yield from self._list_instances(block)

    def add_address(self, address: Address) -> None:
        self._get_keys(address.block)[address.key] = None
        if self._module_tree:
            self._module_tree.add_block(address.block)

    def remove_address(self, address: Address) -> None:
        del self._get_keys(address.block)[address.key]

    def _get_module_tree(self) -> "_ModuleTree":
        """Build the tree on first use, because renaming a resource does not need it."""
        if self._module_tree is None:
            self._module_tree = _ModuleTree()
            for block in (*self._entries, *self._keys):
                self._module_tree.add_block(block)
        return self._module_tree

    def _get_keys(self, block: Address) -> dict[InstanceKey, None]:
        if block not in self._keys:
            self._keys[block] = self._entries[block].list_keys() if block in self._entries else {}
        return self._keys[block]

    def _list_instances(self, block: Address, expected: InstanceKey = None) -> list[Address]:
        keys = self._get_keys(block)
        if expected is None or expected is WILDCARD:
            return [Address(block.module, block.resource, key) for key in keys if expected is None or key is not None]
        return [Address(block.module, block.resource, expected)] if expected in keys else []

    def _expand_path(self, path: ModulePath) -> list[ModulePath]:
        modules: list[ModulePath] = [()]
        for call in path:
            modules = [module for parent in modules for module in self._expand_call(parent, call)]
        return modules

    def _expand_call(self, parent: ModulePath, call: ModuleCall) -> list[ModulePath]:
        if call.key is not WILDCARD:
            return [(*parent, call)]
        return [module for module in self._list_children(parent, call) if module[-1].key is not None]

    def _list_children(self, parent: ModulePath, call: ModuleCall) -> list[ModulePath]:
        return list(self._get_module_tree().children[parent].get(call.name, ()))

    def _walk_module(self, module: ModulePath) -> Iterator[Address]:
        yield from self.list_direct_addresses(module)
        for children in self._get_module_tree().children[module].values():
            for child in children:
                yield from self._walk_module(child)


class _ModuleTree:
    """Every module instance that has contained a resource. The innermost dictionaries are ordered sets."""

    def __init__(self) -> None:
        self.blocks: dict[ModulePath, dict[Address, None]] = {}
        self.children: dict[ModulePath, dict[str, dict[ModulePath, None]]] = defaultdict(dict)

    def add_block(self, block: Address) -> None:
        module = block.module
        if module not in self.blocks:
            for depth, call in enumerate(module):
                self.children[module[:depth]].setdefault(call.name, {})[module[: depth + 1]] = None
        self.blocks.setdefault(module, {})[block] = None
