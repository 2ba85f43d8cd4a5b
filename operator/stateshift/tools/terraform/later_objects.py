"""Extends an undo to the instances that were added later to a module or resource that the run created."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stateshift.api.reasons import Reason
from stateshift.core import undo_plan
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import UndoContext
from stateshift.core.text import format_list
from stateshift.tools.terraform import addresses
from stateshift.tools.terraform.addresses import Address, InstanceKey, ModuleCall, ProviderAddress, Resource
from stateshift.tools.terraform.state import TerraformState


class _Step(NamedTuple):
    name: str | Resource
    """A module call's name, or the resource that ends an address."""
    key: InstanceKey


_Steps = tuple[_Step, ...]


class _Container(NamedTuple):
    steps: _Steps
    """With `WILDCARD` for each key before the last step, it is the block in all instances of the enclosing modules."""
    includes_all_keys: bool
    """Whether it is a whole call or resource, and not the one instance that the last step's key selects."""

    def __str__(self) -> str:
        return str(_join_steps(self.steps))

    @property
    def has_wildcards(self) -> bool:
        return any(step.key is addresses.WILDCARD for step in self.steps)


def add_later_objects(undo: UndoContext[TerraformState]) -> Plan:
    plan = undo_plan.add_later_objects(undo, _Hierarchy(undo))
    for stack in sorted(plan.stacks):
        _require_one_key_type(plan, stack, undo.states[stack])
    return plan


class _Hierarchy(undo_plan.Hierarchy[TerraformState, _Container]):
    def __init__(self, undo: UndoContext[TerraformState]) -> None:
        self._states = undo.states
        self._provider_changes = {
            (change.source.stack, change.destination.stack, values[0]): values[1]
            for change in undo.inverse.changes
            if (values := change.attribute_changes.get("provider"))
        }

    def list_containers(self, state: TerraformState, address: str) -> Iterator[_Container]:
        steps = _split_address(address)
        for depth in range(len(steps), 0, -1):
            for prefix in dict.fromkeys((steps[:depth], _replace_parent_keys(steps[:depth]))):
                yield _create_container(prefix, includes_all_keys=False)
                yield _create_container(prefix, includes_all_keys=True)

    def infer_origin(self, container: _Container, change: Change) -> _Container | None:
        source, destination = _split_address(change.source.address), _split_address(change.destination.address)
        prefix, suffix = source[: len(container.steps)], source[len(container.steps) :]
        depth = len(destination) - len(suffix)
        if depth < 1 or destination[depth:] != suffix:
            return None
        origin = destination[:depth]
        if container.includes_all_keys and origin[-1].key != prefix[-1].key:
            return None
        if container.has_wildcards:
            if _list_parent_keys(origin) != _list_parent_keys(prefix):
                return None
            origin = _replace_parent_keys(origin)
        return _create_container(origin, container.includes_all_keys)

    def move_to_origin(self, source: StackAddress, container: _Container, origin: _Container, stack: Stack) -> Change:
        steps = _split_address(source.address)
        prefix, suffix = steps[: len(container.steps)], steps[len(container.steps) :]
        parent_keys = iter(_list_parent_keys(prefix))
        new_prefix = [
            step._replace(key=next(parent_keys)) if step.key is addresses.WILDCARD else step for step in origin.steps
        ]
        if container.includes_all_keys:
            new_prefix[-1] = new_prefix[-1]._replace(key=prefix[-1].key)
        state = self._states[source.stack]
        identity, instance = state.get_identity(source.address), state.require_instance(source.address)
        assert identity
        old = str(instance.provider)
        new = self._provider_changes.get((source.stack, stack, old), old)
        if new == old and suffix:
            new = str(_move_provider(instance.provider, prefix, tuple(new_prefix)))
        destination = StackAddress(stack, str(_join_steps((*new_prefix, *suffix))))
        return Change(source, destination, identity, attribute_changes={} if new == old else {"provider": (old, new)})

    def is_disposable(self, address: str) -> bool:
        return addresses.decode_address(address).is_data


def _move_provider(provider: ProviderAddress, old: _Steps, new: _Steps) -> ProviderAddress:
    """Return `provider` once the module `old` is `new`. Equal last steps show that an enclosing module moved."""
    while min(len(old), len(new)) > 1 and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    return provider.move_with_module(_join_steps(old).module, _join_steps(new).module)


def _require_one_key_type(plan: Plan, stack: Stack, state: TerraformState) -> None:
    """Code gives a block `count`, `for_each` or neither, so an apply destroys the instances with other keys."""
    vacated = {change.source.address for change in plan.changes if change.before and change.source.stack == stack}
    added_addresses = [
        change.destination.address for change in plan.changes if change.after and change.destination.stack == stack
    ]
    added_types = _group_by_key_type(added_addresses)
    remaining_types = _group_by_key_type(address for address in state.list_addresses() if address not in vacated)
    for block, examples in added_types.items():
        remaining = remaining_types.get(block, {})
        if len(examples | remaining) > 1 and not examples.keys() <= remaining.keys():
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"The undo would give {block} in {stack} keys of different kinds, as in "
                f"{format_list((examples | remaining).values())}, and the next apply would destroy "
                "some. Forget the newer instances first, or write a new StateRefactor that gives each a key.",
            )


def _group_by_key_type(instances: Iterable[str]) -> dict[_Container, dict[type, str]]:
    """Return one of `instances` for each block and type of key. Modules with only data sources are ignored."""
    examples: dict[_Container, dict[type, str]] = defaultdict(dict)
    for address in instances:
        steps = _split_address(address)
        for depth in range(len(steps) if addresses.decode_address(address).is_data else 1, len(steps) + 1):
            block = _create_container(steps[:depth], includes_all_keys=True)
            examples[block].setdefault(type(steps[depth - 1].key), address)
    return examples


def _create_container(steps: _Steps, includes_all_keys: bool) -> _Container:
    last = _Step(steps[-1].name, None) if includes_all_keys else steps[-1]
    return _Container((*steps[:-1], last), includes_all_keys)


def _replace_parent_keys(steps: _Steps) -> _Steps:
    return (*(step if step.key is None else _Step(step.name, addresses.WILDCARD) for step in steps[:-1]), steps[-1])


def _list_parent_keys(steps: _Steps) -> list[InstanceKey]:
    return [step.key for step in steps[:-1] if step.key is not None]


def _split_address(text: str) -> _Steps:
    address = addresses.decode_address(text)
    assert address.resource
    return (*(_Step(*call) for call in address.module), _Step(address.resource, address.key))


def _join_steps(steps: _Steps) -> Address:
    module = tuple(ModuleCall(name, key) for name, key in steps if isinstance(name, str))
    name, key = steps[-1]
    return Address(module) if isinstance(name, str) else Address(module, name, key)
