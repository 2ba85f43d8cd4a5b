"""Selecting and writing destroy guards.

The missing alias never blocks matching code, but Terraform reads it only if the code lacks the whole resource
block. The self-dependency blocks every destroy of its instance, an intended replacement too, so it is added
only where the alias is insufficient.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from msgspec import structs

from stateshift.core.changes import Change, DestroyGuard, Plan, RunId, Stack
from stateshift.core.state_format import GuardPolicy
from stateshift.core.text import format_count, format_list
from stateshift.tools.terraform.addresses import (
    WILDCARD,
    Address,
    InstanceKey,
    decode_address,
    format_config,
    parse_address,
    strip_keys,
)
from stateshift.tools.terraform.guard_markers import create_marker
from stateshift.tools.terraform.resources import Instance, ResourceEntry
from stateshift.tools.terraform.state import TerraformState

MISSING_ALIAS = "MissingAlias"
SELF_DEPENDENCY = "SelfDependency"
"""`DestroyGuard.kind` is one of these, or both joined by `+`. Its `fingerprint` is the run's marker."""


def plan_guards(plan: Plan, states: Mapping[Stack, TerraformState], policy: GuardPolicy) -> Plan:
    if not policy.enabled:
        return plan
    changes = list(plan.changes)
    unguarded: list[Change] = []
    selector = _GuardSelector(states, policy)
    for stack, indexes_by_block in _group_by_destination(plan).items():
        declared_blocks = _find_declared_blocks(states[stack], indexes_by_block)
        guarded_blocks = {} if plan.undoes else _index_guarded_blocks(states[stack], indexes_by_block)
        for block, indexes in indexes_by_block.items():
            is_declared = block in declared_blocks
            # All instances of an entry share its alias, so they must keep or lose it together.
            is_merged = len(indexes) > 1 and len({changes[index].move_indexes for index in indexes}) > 1
            covered_indexes = [index for index in indexes if policy.applies_to(changes[index])]
            use_alias = not is_declared and len(covered_indexes) == len(indexes)
            for index in covered_indexes:
                change = changes[index]
                require_dependency = is_declared or is_merged or _may_be_vacated(change, guarded_blocks)
                guard, is_complete = selector.select_guard(change, use_alias, require_dependency)
                changes[index] = structs.replace(change, guard=guard)
                if not is_complete:
                    unguarded.append(change)
    plan = structs.replace(plan, changes=tuple(changes))
    return plan.with_appended(side_effects=_describe_guards(plan, policy.run), warnings=_describe_unguarded(unguarded))


def set_guard(instance: Instance, guard: DestroyGuard | None) -> Instance:
    """Return `instance` with `guard` in place of any guard that it had."""
    alias_marker = guard.fingerprint if guard and MISSING_ALIAS in guard.kind else ""
    has_dependency = guard and SELF_DEPENDENCY in guard.kind and not instance.has_pending_destroy
    dependency_marker = guard.fingerprint if guard and has_dependency else ""
    if (alias_marker, dependency_marker) == (instance.alias_marker, instance.dependency_marker):
        return instance
    return Instance(instance.objects, instance.provider, instance.entry_fields, alias_marker, dependency_marker)


def write_guards(state: TerraformState, changes: Sequence[Change]) -> TerraformState:
    changes_by_block: dict[Address, dict[InstanceKey, Change]] = defaultdict(dict)
    for change in changes:
        if change.guard or change.previous_guard:
            address = decode_address(change.destination.address)
            changes_by_block[address.block][address.key] = change
    entries = {}
    for block, changes_by_key in changes_by_block.items():
        instances = _replace_guards(state.get_instances(block), changes_by_key)
        if instances != state.get_instances(block):
            entries[block] = ResourceEntry.from_instances(block, instances, state.style)
    return state.with_entries(entries, {}) if entries else state


def _replace_guards(
    instances: Mapping[InstanceKey, Instance], changes: Mapping[InstanceKey, Change]
) -> dict[InstanceKey, Instance]:
    removed_markers = {change.previous_guard.fingerprint for change in changes.values() if change.previous_guard}
    result = {}
    for key, instance in instances.items():
        change = changes.get(key)
        if instance.alias_marker in removed_markers:
            instance = replace(instance, alias_marker="")
        if change and change.previous_guard and instance.dependency_marker == change.previous_guard.fingerprint:
            instance = replace(instance, dependency_marker="")
        result[key] = set_guard(instance, change.guard) if change and change.guard else instance
    return result


class _GuardSelector:
    def __init__(self, states: Mapping[Stack, TerraformState], policy: GuardPolicy) -> None:
        self._states = states
        marker = create_marker(policy.run.name)
        self._create_guard = cache(
            lambda kind, provider: DestroyGuard(kind, str(provider) if provider else None, marker)
        )
        self._has_literal_key = cache(lambda index: _has_literal_key(policy.destinations[index]))

    def select_guard(
        self, change: Change, use_alias: bool, require_dependency: bool
    ) -> tuple[DestroyGuard | None, bool]:
        """Return the guard for `change`, and whether it blocks every mismatched deploy."""
        source = decode_address(change.before.address) if change.before else None
        instance = self._states[change.source.stack].get_instance(source) if source else None
        require_dependency = require_dependency or self._has_unconfirmed_key(change, source, instance)
        use_dependency = require_dependency and not (instance and instance.has_pending_destroy)
        is_complete = use_dependency == require_dependency
        if not use_alias:
            return self._create_guard(SELF_DEPENDENCY, None) if use_dependency else None, is_complete
        _, provider = change.attribute_changes.get("provider", (None, instance and instance.provider))
        kind = f"{MISSING_ALIAS}+{SELF_DEPENDENCY}" if use_dependency else MISSING_ALIAS
        return self._create_guard(kind, provider), is_complete

    def _has_unconfirmed_key(self, change: Change, source: Address | None, instance: Instance | None) -> bool:
        """Return whether this move, or an earlier one that no deploy has followed, wrote a key of the destination."""
        if source is None or instance is None:
            return False
        keys = _get_keys(decode_address(change.destination.address))
        is_written = instance.dependency_marker or any(map(self._has_literal_key, change.move_indexes))
        return bool(keys and (is_written or keys != _get_keys(source)))


def _group_by_destination(plan: Plan) -> dict[Stack, dict[Address, list[int]]]:
    """Return the indexes of the changes that put a managed object into each entry, except new interlock entries."""
    indexes: dict[Stack, dict[Address, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, change in enumerate(plan.changes):
        if change.after and not change.is_duplicate and (change.before or plan.undoes):
            address = decode_address(change.after.address)
            if not address.is_data:
                indexes[change.after.stack][address.block].append(index)
    return indexes


def _find_declared_blocks(state: TerraformState, blocks: Collection[Address]) -> set[Address]:
    """Return those of `blocks` that the old code declares. One with `count = 0` shows only as a dependency."""
    resources = {block.resource for block in blocks}
    declared = {(strip_keys(block.module), block.resource) for block in state.entries if block.resource in resources}
    return {
        block
        for block in blocks
        if (strip_keys(block.module), block.resource) in declared or format_config(block) in state.dependency_names
    }


def _index_guarded_blocks(state: TerraformState, blocks: Collection[Address]) -> dict[str, set[Address]]:
    """Return, for each resource type in `blocks`, the entries that still have the guard of an earlier run."""
    index: dict[str, set[Address]] = {block.resource.type: set() for block in blocks if block.resource}
    for block, entry in state.entries.items():
        if entry.header.type in index and entry.has_guard:
            index[entry.header.type].add(block)
    return index


def _may_be_vacated(change: Change, guarded_blocks: Mapping[str, Collection[Address]]) -> bool:
    """Return whether an undeployed run may have moved another resource away from the destination of `change`.

    Deployed code would then still declare that block. A move keeps the type, and a guard does not name its source.
    """
    blocks = guarded_blocks.get(change.identity.type, ())
    if not blocks or change.before is None or change.is_cross_stack:
        return bool(blocks)
    return len(blocks) > 1 or decode_address(change.before.address).block not in blocks


def _get_keys(address: Address) -> list[InstanceKey]:
    keys: list[InstanceKey] = [call.key for call in address.module if call.key is not None]
    return keys if address.key is None else [*keys, address.key]


def _has_literal_key(selector: str) -> bool:
    return any(key is not WILDCARD for key in _get_keys(parse_address(selector, wildcards=True)))


def _describe_guards(plan: Plan, run: RunId) -> tuple[str, ...]:
    guarded_changes = plan.guarded_changes
    if not guarded_changes:
        return ()
    kinds = {change.guard.kind for change in guarded_changes if change.guard}
    errors = []
    if any(MISSING_ALIAS in kind for kind in kinds):
        errors.append("`Provider configuration not present`")
    blocked_replacement = ""
    if any(SELF_DEPENDENCY in kind for kind in kinds):
        errors += ["`Self reference`", "`Cycle`"]
        blocked_replacement = " An intended replacement or scale-down in that first apply can also be blocked."
    addresses = format_list((change.destination.address for change in guarded_changes), 3)
    alias_only = [
        change.destination.address for change in guarded_changes if change.guard and change.guard.kind == MISSING_ALIAS
    ]
    limitation = (
        f" Code that declares the block of {format_list(alias_only, 3)} with other keys is not blocked, and destroys "
        "the object: run `stateshift check` on its plan."
    )
    name = run.name if run.namespace == "default" else f"{run.namespace}/{run.name}"
    return (
        f"Guards {format_count(len(guarded_changes), 'object')} ({addresses}): "
        f"code that lacks a destination fails with {' or '.join(errors)}.{limitation if alias_only else ''} "
        f"The first apply of matching code clears the guards.{blocked_replacement} "
        f"To remove them without an apply, run `stateshift unguard {name}` or set `guard: false`.",
    )


def _describe_unguarded(changes: Sequence[Change]) -> tuple[str, ...]:
    if not changes:
        return ()
    return (
        f"Cannot fully guard {format_list(change.destination for change in changes)}: a tainted instance, or one "
        "with a deposed object, must stay destroyable by matching code. Code that declares the resource block with "
        "other keys can destroy it. Apply the old code before this run, or check the next plan for deletes.",
    )
