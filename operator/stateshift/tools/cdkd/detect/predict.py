"""Predicting what `cdkd deploy` would delete, empty or replace. Replacements follow AWS's create-only properties."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from stateshift.core.changes import StackAddress
from stateshift.core.json_codec import decode_json
from stateshift.core.text import format_list
from stateshift.detect.compare import Comparison, Path, UnknownValue
from stateshift.detect.destroy_check import PredictedChanges, predict_deletions
from stateshift.detect.matcher import match_resources
from stateshift.detect.result import (
    DestroyAction,
    DestructiveChange,
    build_result,
    explain_mismatch,
    format_relative_address,
)
from stateshift.tools.cdkd.dependents import AUTO_DELETE_TYPES, find_dependents
from stateshift.tools.cdkd.detect.intrinsics import App, Record
from stateshift.tools.cdkd.detect.renames import group_by_stack
from stateshift.tools.cdkd.detect.source import TemplateSource
from stateshift.tools.cdkd.detect.unknown_values import Reference
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import NESTED_STACK, States, is_custom_resource
from stateshift.tools.cdkd.validation import IAM_NAME_PROPERTIES

_MIN_TRUNCATED_NAME_LENGTH = 40  # cdkd truncates a long generated name, but never below this length.
_NAME_SUFFIXES = re.compile(r"(-[0-9a-f]{8,12}){1,2}\Z")
_COUNTER_ATTRIBUTE = re.compile("Version|Revision")
_NESTED_STACK_HINT = "Nothing can be moved inside a nested stack, so keep the old id with `overrideLogicalId`."

_Replacements = dict[StackAddress, DestructiveChange]
_Updates = Mapping[StackAddress, Collection[str | int]]
"""For each resource that may change, the names of the properties that may change."""


def predict_changes(app: App, states: States) -> PredictedChanges:
    source = TemplateSource(app, states, {})
    result = build_result(source, match_resources(source), source.create_deletion)
    deletions = [*predict_deletions(result, source.create_deletion), *_list_superseded_copies(app, states)]
    return PredictedChanges([*deletions, *_find_emptied_resources(source), *_predict_replacements(app, states)])


def predict_nested_deletions(app: App, states: States) -> Iterator[DestructiveChange]:
    """Yield every record that the templates of `app`, which has only nested stacks, no longer declare."""
    source = TemplateSource(app, states, {})
    result = build_result(source, match_resources(source), source.create_deletion)
    for move in result.moves:
        reason = f"It is now {format_relative_address(move.new, move.old)}. {_NESTED_STACK_HINT}"
        yield source.create_deletion(move.old, reason, move.new)
    for old in (old for ambiguity in result.ambiguities for old in ambiguity.olds):
        yield source.create_deletion(old, f"It may have been renamed. {_NESTED_STACK_HINT}", None)
    yield from result.destructive_changes


def _list_superseded_copies(app: App, states: States) -> Iterator[DestructiveChange]:
    for stack in app.scopes:
        for copy in states[stack].metadata.superseded_resources:
            type = decode_json(copy.state.get("resourceType", b'""'), str, states[stack].location)
            reason = "This is its old copy, which an earlier deploy replaced and has not deleted yet."
            yield DestructiveChange(StackAddress(stack, copy.logical_id), type, DestroyAction.DELETED, reason)


def _find_emptied_resources(source: TemplateSource) -> Iterator[DestructiveChange]:
    """Yield each resource that the deploy keeps while it deletes an auto-delete resource that names it."""
    for cleanup_stack, removed_ids in group_by_stack(source.removed).items():
        headers = source.states[cleanup_stack].headers
        cleanup_ids = (key for key in removed_ids if headers[key].resource_type in AUTO_DELETE_TYPES)
        cleanups = {key: headers[key] for key in cleanup_ids if not headers[key].is_retained}
        for stack, known_ids in group_by_stack(source.known).items() if cleanups else ():
            for dependent in find_dependents(source.states[stack], known_ids, cleanups):
                target = StackAddress(stack, dependent.target_id)
                # The handler skips a resource that has lost its tag, which is how `autoDeleteObjects` is turned off.
                if b"aws-cdk:auto-delete-" in msgspec.json.encode(source.app.get_resource(target).properties):
                    cleanup = format_relative_address(StackAddress(cleanup_stack, dependent.logical_id), target)
                    reason = (
                        f"The deploy deletes {cleanup}, which {dependent.rule.effect} it. "
                        "Put that custom resource in a StateRefactor's `forget` first."
                    )
                    yield DestructiveChange(target, source.get_identity(target).type, DestroyAction.EMPTIED, reason)


class _PartialDeploySource(TemplateSource):
    """The templates after a deploy has made `replacements` and `updates`. A replaced resource counts as added."""

    def __init__(self, app: App, states: States, replacements: _Replacements, updates: _Updates) -> None:
        replaced = [address for address, change in replacements.items() if change.action is DestroyAction.REPLACED]
        super().__init__(app, states, {}, replaced)
        self._replacements = replacements
        self._updates = updates

    def resolve_known_reference(self, reference: Reference) -> Any:
        target = reference.target
        if target in self._replacements or (target in self._updates and self._may_change_on_update(reference)):
            return UnknownValue(f"what the deploy does to {target.address}")
        return super().resolve_known_reference(reference)

    def _may_change_on_update(self, reference: Reference) -> bool:
        """True, for example, for a launch template's LatestVersionNumber and an SSM parameter's Value."""
        type, attribute = self.app.get_resource(reference.target).type, reference.attribute or ""
        is_opaque = is_custom_resource(type) or type == NESTED_STACK
        return is_opaque or attribute in self._updates[reference.target] or bool(_COUNTER_ATTRIBUTE.search(attribute))


def _predict_replacements(app: App, states: States) -> Iterable[DestructiveChange]:
    """Iterate to a fixed point: a change alters the values of references, which may cause further changes."""
    replacements: _Replacements = {}
    updates: _Updates = {}
    while True:
        source = _PartialDeploySource(app, states, replacements, updates)
        next_replacements, next_updates = dict(replacements), {}
        for address in source.known:
            comparison = source.compare_fields(address, address, {})
            if not comparison.is_same:
                paths = (*comparison.different, *comparison.undecided)
                next_updates[address] = {path[1] for path in paths if len(path) > 1}
            if classification := _classify_replacement(source, address, comparison):
                action, reason = classification
                if (policy := app.get_resource(address).update_replace_policy) in ("Retain", "Snapshot"):
                    reason += f" Its UpdateReplacePolicy is {policy}."
                type = source.get_record(address).resource_type
                next_replacements[address] = DestructiveChange(address, type, action, reason)
        if (next_replacements, next_updates) == (replacements, updates):
            return replacements.values()
        replacements, updates = next_replacements, next_updates


def _classify_replacement(
    source: TemplateSource, address: StackAddress, comparison: Comparison
) -> tuple[DestroyAction, str] | None:
    """Return the action and its reason, or None if the deploy keeps the resource."""
    record, resource = source.get_record(address), source.app.get_resource(address)
    changed_names = format_list(dict.fromkeys(path[1] for path in comparison.different if len(path) > 1))
    if not isinstance(condition := source.app.evaluate_condition(address.stack, resource.condition), bool):
        reason = f"It is deleted if its condition is false, and that depends on {condition.cause}."
    elif resource.type != record.resource_type:
        return DestroyAction.REPLACED, f"Its type changes to {resource.type}."
    elif certain := _filter_create_only(comparison, resource.type, only_certain=True):
        return DestroyAction.REPLACED, f"{explain_mismatch(address, certain)}, and that cannot change in place."
    elif possible := _filter_create_only(comparison, resource.type, only_certain=False):
        reason = f"{explain_mismatch(address, possible)}, and a change there can force a replacement."
    elif changed_names and resource.type == NESTED_STACK:
        reason = "It is a nested stack that changes, and replacements inside it are not checked."
    elif changed_names and resource.type not in _load_create_only_paths() and not is_custom_resource(resource.type):
        reason = f"It changes in {changed_names}, and this release does not know its type."
    elif changed_names and (name := IAM_NAME_PROPERTIES.get(resource.type)) and _has_stale_name(address, record, name):
        reason = f"It changes, and its generated name is from another id. Set {name} to that name."
    else:
        return None
    return DestroyAction.MAYBE_REPLACED, reason


def _has_stale_name(address: StackAddress, record: Record, name_property: str) -> bool:
    """Return whether cdkd generated the resource's name from another stack name or logical id than `address`."""
    expected = f"{split_stack_name(address.stack.name)[0]}-{address.address}".lower()
    actual = record.physical_id.rpartition("/")[2].lower()
    stem = _NAME_SUFFIXES.sub("", actual)
    is_truncated = _MIN_TRUNCATED_NAME_LENGTH <= len(stem) < len(actual) and expected.startswith(stem)
    return not (name_property in record.properties or f"{actual}-".startswith(f"{expected}-") or is_truncated)


def _filter_create_only(comparison: Comparison, type: str, *, only_certain: bool) -> Comparison | None:
    """Return the differences that may force a replacement, or with `only_certain` those that always do."""
    entries = (entry for entry in _load_create_only_paths().get(type, ()) if not (only_certain and entry[0] == "?"))
    create_only_paths = [["Properties", *entry.lstrip("?").split(".")] for entry in entries]

    def is_create_only(path: Path) -> bool:
        keys = [key for key in path if isinstance(key, str)]
        is_inside = any(keys[: len(create_only)] == create_only for create_only in create_only_paths)
        return is_inside or (not only_certain and any(nested[: len(keys)] == keys for nested in create_only_paths))

    different = list(filter(is_create_only, comparison.different))
    unknowns = () if only_certain else comparison.undecided.items()
    undecided = {path: unknown_value for path, unknown_value in unknowns if is_create_only(path)}
    return Comparison(different, undecided, comparison.unmatched_parents) if different or undecided else None


@cache
def _load_create_only_paths() -> Mapping[str, Sequence[str]]:
    lines = (files(__package__) / "create_only.txt").read_text().splitlines()
    return {type: paths for type, *paths in map(str.split, lines) if type != "#"}
