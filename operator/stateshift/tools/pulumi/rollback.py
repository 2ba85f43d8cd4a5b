"""Rollback of a checkpoint: a restore, the undo of a restructure, and the derived names in the undo of a rename."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json_losslessly
from stateshift.core.state_format import UndoContext
from stateshift.core.text import format_list
from stateshift.core.undo_plan import append_later_changes, require_approval_without_history
from stateshift.tools.pulumi import integrity
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import Renames, Urn, derive_name
from stateshift.tools.pulumi.values import ResourceRewriter, normalize_value

_VOLATILE_FIELDS = {"modified", "sourcePosition", "stackTrace"}  # An update rewrites these in unchanged resources too.
_LINK_FIELDS = {"parent", "dependencies", "propertyDependencies", "deletedWith", "replaceWith"}


def restore_checkpoint(current: Checkpoint, prior: Checkpoint) -> Checkpoint | None:
    """Do not verify the integrity of `current`, because a corrupt checkpoint is one reason to restore."""
    if current.blob and _decode_without_manifest(current) == _decode_without_manifest(prior):
        return None
    integrity.require_no_pending_operations(current)
    integrity.verify_integrity(prior, "That is the earlier version; choose another from `stateshift history`.")
    prior_creation_time, creation_time = _get_root_creation_time(prior), _get_root_creation_time(current)
    if prior_creation_time and creation_time and prior_creation_time != creation_time:
        raise TerminalError(
            Reason.WRONG_STORE,
            f"That version of {current.stack_name} is from before the stack was destroyed and deployed again. "
            "Choose another from `stateshift history`.",
        )
    if current.blob is None:
        return replace(prior, blob=None)
    return replace(prior, blob=current.blob, location=current.location, indent=current.indent)


def revert_rewrite(current: Checkpoint, original: Checkpoint, written: Checkpoint) -> Checkpoint:
    """Return a three-way merge. Raises `CannotUndo` if the rewrite and a later update conflict."""
    integrity.verify_integrity(current)
    merged_resources = dict(_merge_resources(current, original, written))
    unchanged_records = [resource for resource in current.resources if resource.urn not in merged_resources]
    deleted = {urn: {"urn": ""} for urn, resources in merged_resources.items() if resources == []}
    # The rewriter changes exactly the resources that mention a deleted URN.
    rewriter = ResourceRewriter(lambda urn: None if urn in deleted else urn, deleted, current.secrets, current.secrets)
    conflicts = [urn for urn, resources in merged_resources.items() if resources is None]
    conflicts += [resource.urn for resource in unchanged_records if rewriter.rewrite_resource(resource) is not resource]
    if original.snippets != written.snippets:
        conflicts.append("its snippets")
    if conflicts:
        raise TerminalError(
            Reason.CANNOT_UNDO,
            f"A later update of {current.stack_name} has changed or refers to resources that the run wrote: "
            f"{format_list(conflicts)}. An undo would lose that update. Write the reverse `restructure`, or restore a "
            "version from `stateshift history`.",
        )
    restored_resources = [resource for resources in merged_resources.values() for resource in resources or ()]
    removed_resources = [resource for resource in current.resources if resource.urn in merged_resources]
    result = integrity.sort_by_prior_order(original, [*unchanged_records, *restored_resources])
    added = [(original, restored_resources)]
    return integrity.build_checkpoint(current, result, Reason.CANNOT_UNDO, added=added, removed=removed_resources)


def add_later_objects(undo: UndoContext[Checkpoint]) -> Plan:
    """Rename the descendants that a deploy has added to a renamed component, if their names derive from its name.

    `validate_plan` moves every other later descendant with its parent.
    """
    changes = [change for stack in sorted(undo.inverse.stacks) for change in _rename_descendants(undo, stack)]
    stacks = {change.source.stack for change in changes}
    stacks_without_history = {stack for stack in stacks if _list_prior_names(undo, stack) is None}
    unverified_addresses = [change.source for change in changes if change.source.stack in stacks_without_history]
    return require_approval_without_history(append_later_changes(undo, changes), unverified_addresses)


def _decode_without_manifest(state: Checkpoint) -> object:
    return decode_json_losslessly(state.with_sections({"manifest": None}).encode_json(), state.location)


def _get_root_creation_time(state: Checkpoint) -> str | None:
    return next((resource.created for resource in state.resources if resource.is_root), None)


def _merge_resources(
    current: Checkpoint, original: Checkpoint, written: Checkpoint
) -> Iterator[tuple[str, list[Resource] | None]]:
    """Yield each URN that the rewrite changed, with its reverted resources, or with None if an update conflicts."""
    original_by_urn, written_by_urn, current_by_urn = map(_group_by_urn, (original, written, current))
    rewriter = ResourceRewriter(lambda urn: urn, {}, original.secrets, current.secrets)
    for urn in list(original_by_urn | written_by_urn):
        if _decode_documents(original_by_urn[urn]) == _decode_documents(written_by_urn[urn]):
            continue
        original_documents = _normalize_resources(original, original_by_urn[urn])
        written_documents = _normalize_resources(written, written_by_urn[urn])
        current_documents = _normalize_resources(current, current_by_urn[urn])
        if current_documents == written_documents:
            yield urn, list(map(rewriter.rewrite_resource, original_by_urn[urn]))
        elif original_documents != written_documents:
            is_unique = len(original_documents) == len(written_documents) == len(current_documents) == 1
            links = is_unique and _get_original_links(original_documents[0], written_documents[0], current_documents[0])
            yield urn, [current_by_urn[urn][0].with_fields(links)] if isinstance(links, dict) else None


def _get_original_links(original: JsonObject, written: JsonObject, current: JsonObject) -> JsonObject | None:
    """Return the fields that the rewrite changed, if all are links and no update has changed them since."""
    fields = {name for name in original | written if original.get(name) != written.get(name)}
    if fields <= _LINK_FIELDS and all(current.get(name) == written.get(name) for name in fields):
        return {name: original.get(name) for name in fields}
    return None


def _group_by_urn(state: Checkpoint) -> dict[str, list[Resource]]:
    resources_by_urn = defaultdict(list)
    for resource in state.resources:
        resources_by_urn[resource.urn].append(resource)
    return resources_by_urn


def _decode_documents(resources: list[Resource]) -> list[JsonObject]:
    return [resource.decode_document() for resource in resources]


def _normalize_resources(state: Checkpoint, resources: list[Resource]) -> list[JsonObject]:
    """Omit the volatile fields and destroy guards: an update that only clears a guard is no conflict."""
    documents = [
        {name: value for name, value in document.items() if name not in _VOLATILE_FIELDS}
        for document in _decode_documents([resource.with_guard(None) for resource in resources])
    ]
    return list(normalize_value(documents, state.secrets, state.location))


def _rename_descendants(undo: UndoContext[Checkpoint], stack: Stack) -> Iterator[Change]:
    recorded_changes = {change.before: change for change in undo.inverse.changes}
    list_prior_names = cache(lambda: _list_prior_names(undo, stack) or set())
    ancestors: dict[str, tuple[StackAddress, Renames]] = {}  # By current URN: the destination, and the renames so far.
    for address, resource in undo.states[stack].live_resources.items():
        source, urn = StackAddress(stack, address), Urn.parse(address)
        parent, renames = ancestors.get(resource.parent or "", (None, ()))
        if source in recorded_changes:
            destination = recorded_changes[source].after
        elif parent:
            name = _restore_name(urn.name, renames)
            is_renamed = name != urn.name and (urn.type, urn.name) not in list_prior_names()
            renamed_urn = urn._replace(name=name) if is_renamed else urn
            destination = StackAddress(parent.stack, str(renamed_urn.with_parent(Urn.parse(parent.address))))
            if is_renamed:
                yield Change(source, destination, resource.identity)
        else:
            continue
        if destination:
            name = Urn.parse(destination.address).name
            is_renamed_component = not resource.custom and name != urn.name
            ancestors[address] = destination, ((urn.name, name), *renames) if is_renamed_component else renames


def _restore_name(name: str, renames: Renames) -> str:
    """Replace an ancestor's name where it is the prefix of `name`, or else a whole word of it."""
    if (derived_name := derive_name(name, renames)) != name:
        return derived_name
    for current, restored_name in renames:
        if match := re.search(f"(?<![A-Za-z0-9]){re.escape(current)}(?![A-Za-z0-9])", name):
            return name[: match.start()] + restored_name + name[match.end() :]
    return name


def _list_prior_names(undo: UndoContext[Checkpoint], stack: Stack) -> set[tuple[str, str]] | None:
    """Return the type and name of each resource of `stack` before the run, or None if that state is unavailable."""
    if stack in undo.created_stacks:
        return set()
    state = undo.load_prior_state(stack)
    return None if state is None else {(urn.type, urn.name) for urn in map(Urn.parse, state.live_resources)}
