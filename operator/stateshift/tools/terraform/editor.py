"""Applies one `StackEdit` to a state. Refuses a result that Terraform would misread, or that no code could match."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from graphlib import CycleError, TopologicalSorter

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import PriorStateLoader, StackEdit
from stateshift.core.text import format_list
from stateshift.tools.terraform import guards, interlock
from stateshift.tools.terraform.addresses import Address, InstanceKey, decode_address, decode_provider, iterate_calls
from stateshift.tools.terraform.dependencies import DEPENDENCY_FIELDS, DependencyMapper, PriorDependencies
from stateshift.tools.terraform.resources import Instance, ResourceEntry, decode_dependencies, set_object_field
from stateshift.tools.terraform.state import TerraformState


class StateEditor:
    def __init__(
        self,
        edit: StackEdit,
        plan: Plan,
        states: Mapping[Stack, TerraformState],
        load_prior_state: PriorStateLoader[TerraformState],
    ) -> None:
        self._edit = edit
        self._is_undo = plan.undoes is not None
        self._states = states
        self._load_prior_state = load_prior_state
        self._state = states[edit.stack]
        self._prior_dependencies = PriorDependencies(edit.stack, plan, load_prior_state)
        self._get_mapper = cache(lambda stack: DependencyMapper(stack, states[stack], plan))
        self._edited_blocks: dict[Address, dict[InstanceKey, Instance]] = {}

    def apply_edit(self) -> TerraformState:
        edit = self._edit
        added_guards = {
            decode_address(change.destination.address): guards.set_guard(self._build_instance(change), change.guard)
            for change in (*edit.renames, *edit.additions)
        }
        source_changes = (*edit.renames, *edit.deduplications, *edit.removals)
        removed_addresses = {decode_address(change.source.address) for change in source_changes}
        for address in removed_addresses:
            del self._edit_block(address)[address.key]
        self._update_unmoved_dependents(removed_addresses)
        for address, instance in added_guards.items():
            self._add_instance(address, instance)

        state = self._initialize_state()
        entries = {
            block: ResourceEntry.from_instances(block, instances, state.style) if instances else None
            for block, instances in self._edited_blocks.items()
        }
        renames = {
            decode_address(change.source.address).block: decode_address(change.destination.address).block
            for change in edit.renames
        }
        result = state.with_entries(entries, renames)
        if not self._is_undo:  # An undo restores the prior addresses, even beside objects that were deployed since.
            _require_one_key_type(edit.stack, self._state, result, added_guards)
            _require_no_cycle(edit.stack, result, _find_merged_blocks(self._state, (*edit.renames, *edit.additions)))
        return result

    def _edit_block(self, address: Address) -> dict[InstanceKey, Instance]:
        """Return the mutable instances of the block that contains `address`."""
        block = address.block
        if block not in self._edited_blocks:
            self._edited_blocks[block] = dict(self._state.get_instances(block))
        return self._edited_blocks[block]

    def _add_instance(self, address: Address, instance: Instance) -> None:
        """A resource has one provider configuration, and a different one can mean another region or account."""
        instances = self._edit_block(address)
        sibling = next(iter(instances.values()), None)
        if sibling and sibling.provider.configuration != instance.provider.configuration:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"The object that would become {address} in {self._edit.stack} uses {instance.provider.configuration}, "
                f"and the other instances there use {sibling.provider.configuration}. Give it a resource of its own.",
            )
        instances[address.key] = instance

    def _build_instance(self, change: Change) -> Instance:
        destination = decode_address(change.destination.address)
        if change.before is None:
            if self._is_undo:
                return self._load_prior_state(self._edit.stack).require_instance(change.destination.address)
            return interlock.create_instance(destination, change.identity)
        instance = self._states[change.before.stack].require_instance(change.before.address)
        old_provider, new_provider = change.attribute_changes.get("provider", (None, None))
        if new_provider and old_provider == str(instance.provider):
            instance = replace(instance, provider=decode_provider(new_provider) or instance.provider)
        mapper = self._get_mapper(change.before.stack)
        return self._update_dependencies(instance, mapper, decode_address(change.before.address), destination)

    def _update_unmoved_dependents(self, removed: set[Address]) -> None:
        mapper = self._get_mapper(self._edit.stack)
        for address in mapper.find_changed_dependents().union(self._prior_dependencies.restored_names) - removed:
            instance = self._state.get_instance(address)
            if instance and (updated := self._update_dependencies(instance, mapper, address, address)) != instance:
                self._edit_block(address)[address.key] = updated

    def _update_dependencies(
        self, instance: Instance, mapper: DependencyMapper, source: Address, destination: Address
    ) -> Instance:
        objects, prior = [], self._prior_dependencies
        for fields in instance.objects:
            for field in DEPENDENCY_FIELDS:
                old_names, names = decode_dependencies(fields, field), prior.list_restored(destination, fields, field)
                for name in old_names:
                    names += prior.filter_names(
                        destination, fields, field, mapper.map_dependency(source, field, name)[0]
                    )
                if set(names) != set(old_names):
                    fields = set_object_field(fields, field, sorted(set(names)) or None)
            objects.append(fields)
        return replace(instance, objects=tuple(objects))

    def _initialize_state(self) -> TerraformState:
        """A new state inherits encryption and storage settings from a source, preferably an encrypted one."""
        sources = {change.before.stack for change in self._edit.additions if change.before}
        if self._state.version or not sources:
            return self._state.initialize()
        source = max(sorted(sources), key=lambda stack: self._states[stack].envelope is not None)
        template_blob = self._states[source].blob if source.store == self._edit.stack.store else None
        return replace(self._state.initialize(self._states[source]), template_blob=template_blob)


def _require_one_key_type(
    stack: Stack, original: TerraformState, result: TerraformState, added: Collection[Address]
) -> None:
    """A resource or module call has `count`, `for_each` or neither, so an apply destroys instances with other keys.

    A data source that remains in a module's old instance is harmless, because the apply drops it.
    """
    examples: dict[Address, dict[type, Address]] = defaultdict(dict)
    for block in {address.block for address in added}:
        for key in result.entries[block].list_keys():
            examples[block].setdefault(type(key), block._replace(key=key))
    modules = {address.module for address in added if address.module and not address.is_data}
    calls = {call for module in (modules and modules - original.modules) for call, _ in iterate_calls(module)}
    roots = {call.module[0].name for call in calls}
    for module in result.modules if calls else ():
        for call, instance in iterate_calls(module) if module and module[0].name in roots else ():
            if call in calls:
                examples[call].setdefault(type(instance[-1].key), Address(instance))
    for address, by_key_type in examples.items():
        if len(by_key_type) > 1:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{address} in {stack} would have keys of different kinds, as in "
                f"{format_list(sorted(map(str, by_key_type.values())))}, and the next apply would destroy some. "
                "Move or forget all of its instances in this run.",
            )


def _require_no_cycle(stack: Stack, result: TerraformState, merged_blocks: set[str]) -> None:
    """Refuse a dependency cycle through one of `merged_blocks`, because it would fail an apply."""
    if not merged_blocks:
        return
    edges: dict[str, set[str]] = defaultdict(set)
    for block, entry in result.entries.items():
        if names := [name for header in entry.objects for name in header.dependencies or ()]:
            edges[str(block.config)].update(names)
    reachable: dict[str, set[str]] = {}
    frontier = set(merged_blocks)
    while frontier:
        name = frontier.pop()
        reachable[name] = edges[name] - {name}
        frontier.update(dependency for dependency in reachable[name] if dependency not in reachable)
    try:
        TopologicalSorter(reachable).prepare()
    except CycleError as error:
        if merged_blocks.intersection(cycle := error.args[1]):
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{format_list(sorted(set(cycle)))} in {stack} would form a dependency cycle, which fails an apply. "
                "Remove one of those dependencies from the code and apply that first.",
            ) from None


def _find_merged_blocks(original: TerraformState, changes: Iterable[Change]) -> set[str]:
    """Return the destination blocks that already exist, are already a dependency, or have several source blocks."""
    sources: dict[Address, set[tuple[Stack, Address]]] = defaultdict(set)
    for change in changes:
        if change.before:
            old, new = (decode_address(endpoint.address).config for endpoint in (change.source, change.destination))
            if change.is_cross_stack or old != new:
                sources[new].add((change.source.stack, old))
    resources = {block.resource for block in sources}
    existing_configs = {block.config for block in original.entries if block.resource in resources}
    return {
        str(block)
        for block in sources
        if len(sources[block]) > 1 or block in existing_configs or str(block) in original.dependency_names
    }
