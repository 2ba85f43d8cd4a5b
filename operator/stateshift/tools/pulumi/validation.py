"""Completion of a refactor's or an undo's plan with the changes that it implies, and rejection of unsafe plans."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Dependency, Plan, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.tools.common.dependencies import find_removed_dependencies, index_destination_stacks
from stateshift.tools.pulumi.cascading_deletes import check_cascading_deletes
from stateshift.tools.pulumi.change_index import COPY_OF, NEW_ROOT, PARENT, ChangeIndex, get_new_fields
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.providers import ProviderAssigner
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import ROOT_TYPE, Renames, Urn


def validate_plan(plan: Plan, states: Mapping[Stack, Checkpoint]) -> Plan:
    index = ChangeIndex(plan.changes, states)
    warnings = _move_later_descendants(index) if plan.undoes else []
    assigner = ProviderAssigner(index)
    assigner.assign_providers()
    if plan.undoes:
        _retain_resources_in_use(index)
    else:
        _require_forgettable(index)
        _require_undoable_provider_copies(index)
        warnings += _describe_unchanged_names(index)
    _add_missing_roots(index)
    _require_no_pending_deletes(index)
    plan = check_cascading_deletes(plan, index)
    for stack in sorted(plan.stacks):
        warnings += states[stack].list_secret_warnings()
    plan = replace(plan, changes=index.changes)
    plan = replace(plan, removed_dependencies=tuple(_find_removed_dependencies(plan, index)))
    return plan.with_appended(warnings=(*assigner.list_warnings(), *warnings))


def _changes_descendant_urns(change: Change | None) -> bool:
    if change is None or change.after is None:
        return False
    old_urn, new_urn = Urn.parse(change.source.address), Urn.parse(change.after.address)
    return change.is_cross_stack or old_urn.qualified_type != new_urn.qualified_type


def _move_later_descendants(index: ChangeIndex) -> list[str]:
    """Move the descendants that a deploy has added since the run that is being undone. Return a warning for each."""
    warnings = []
    for address, resource, _ in _iterate_affected_descendants(index):
        parent_change = index.by_source.get(StackAddress(address.stack, resource.parent or ""))
        if parent_change and _changes_descendant_urns(parent_change) and address not in index.by_source:
            urn = str(Urn.parse(resource.urn).with_parent(Urn.parse(parent_change.destination.address)))
            index.put_change(Change(address, StackAddress(parent_change.destination.stack, urn), resource.identity))
            warnings.append(f"{resource.urn} moves with its parent, and becomes {urn}.")
    return warnings


def _iterate_affected_descendants(index: ChangeIndex) -> Iterator[tuple[StackAddress, Resource, Renames]]:
    """Yield each retained resource below a changed parent or a renamed ancestor, with its ancestors' renames.

    A change that the caller adds for a yielded resource applies to that resource's descendants.
    """
    for stack in sorted({address.stack for address in index.by_source}):
        renames_by_parent: dict[str | None, Renames] = {}
        for urn, resource in index.states[stack].live_resources.items():
            address, renames = StackAddress(stack, urn), renames_by_parent.get(resource.parent, ())
            if resource.parent in renames_by_parent and index.get_destination(address):
                yield address, resource, renames
            change = index.by_source.get(address)
            if change and change.after and not resource.is_root:
                old_name, new_name = Urn.parse(urn).name, Urn.parse(change.after.address).name
                renames = ((old_name, new_name), *renames) if old_name != new_name else renames
            if change or renames:
                renames_by_parent[urn] = renames


def _find_dependents_of_forgotten(index: ChangeIndex) -> dict[StackAddress, list[str]]:
    """Map each forgotten resource to the URNs of the resources that stay in its stack and link to it."""
    forgotten = {address for address, change in index.by_source.items() if change.after is None}
    dependents: dict[StackAddress, list[str]] = {}
    for source, resource, destination in index.iterate_retained({address.stack for address in forgotten}):
        if destination.stack == source.stack:
            new_fields = get_new_fields(index.get_change(source))
            links = (resource.with_fields(dict.fromkeys(new_fields)) if new_fields else resource).list_links()
            for address in forgotten.intersection(StackAddress(source.stack, urn) for urn in links):
                dependents.setdefault(address, []).append(resource.urn)
    return dependents


def _require_forgettable(index: ChangeIndex) -> None:
    for address, change in index.by_source.items():
        if change.after is None and index.get_resource(address).has_user_protect:
            message = f"{address} is protected, so it cannot be forgotten. Run `pulumi state unprotect` on it first."
            raise TerminalError(Reason.UNSAFE_MOVE, message)
    for address, dependents in sorted(_find_dependents_of_forgotten(index).items()):
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"{address} cannot be forgotten while it has these children or dependents: {format_list(dependents)}. "
            "Forget or move them too.",
        )


def _require_undoable_provider_copies(index: ChangeIndex) -> None:
    """Reject a provider copy at a URN that the plan vacates: `require_resumable` would reject the plan's undo."""
    for copy in (change for change in index.changes if COPY_OF in change.attribute_changes):
        if (departure := index.by_source.get(copy.destination)) and departure.identity == copy.identity:
            raise TerminalError(
                Reason.NEEDS_TWO_RUNS,
                f"{copy.destination} would be vacated and then filled by a provider copy with the same id, so an undo "
                "could not distinguish the two. Reparent or forget that provider in one StateRefactor, and make the "
                "cross-stack moves in a second.",
            )


def _retain_resources_in_use(index: ChangeIndex) -> None:
    """Keep an undo from removing a root or a provider that its run added and that a later deploy uses."""
    for address, change in list(index.by_source.items()):
        if NEW_ROOT in change.attribute_changes and index.get_resource(address).decode_document().get("outputs"):
            del index.by_source[address]
    while addresses_in_use := _find_dependents_of_forgotten(index):
        for address in addresses_in_use:
            del index.by_source[address]


def _add_missing_roots(index: ChangeIndex) -> None:
    new_parents = {
        StackAddress(change.after.stack, parent)
        for change in index.changes
        if change.after and (parent := get_new_fields(change).get(PARENT))
    }
    for address in sorted(new_parents - {change.after for change in index.changes}):
        state, urn = index.states[address.stack], address.address
        if urn not in state.live_resources and urn == str(state.root_urn):
            identity = ResourceIdentity(ROOT_TYPE)
            index.put_change(Change(None, address, identity, attribute_changes={NEW_ROOT: (None, urn)}))


def _require_no_pending_deletes(index: ChangeIndex) -> None:
    """Reject a plan that affects a pending delete: it shares the live resource's URN, so no change can select it."""
    changed_addresses = {address for change in index.changes for address in (change.before, change.after)}

    def is_affected(stack: Stack, resource: Resource) -> bool:
        return (
            StackAddress(stack, resource.urn) in changed_addresses
            or any(not index.ends_in(StackAddress(stack, urn), stack) for urn in resource.list_links())
            or _changes_descendant_urns(index.by_source.get(StackAddress(stack, resource.parent or "")))
        )

    for stack, state in index.states.items():
        if urns := format_list(resource.urn for resource in state.pending_deletes if is_affected(stack, resource)):
            message = f"{stack} has a replaced copy of {urns} that awaits deletion. Run `pulumi up` to delete it."
            raise TerminalError(Reason.UNFINISHED_DEPLOY, message)


def _find_removed_dependencies(plan: Plan, index: ChangeIndex) -> Iterator[Dependency]:
    destination_stacks = index_destination_stacks(plan)
    for source, resource, _ in index.iterate_retained(index.list_source_stacks()):
        edges = ((source.address, urn) for urn in dict.fromkeys(resource.list_dependencies()))
        yield from find_removed_dependencies(source.stack, edges, destination_stacks)
    for copy, original in index.map_provider_copies().items():
        for urn in dict.fromkeys(index.get_resource(original).list_dependencies()):
            if not index.ends_in(dependency := StackAddress(original.stack, urn), copy.stack):
                yield Dependency(copy, dependency)


def _describe_unchanged_names(index: ChangeIndex) -> Iterator[str]:
    """List the candidates, because state cannot show whether the program builds a name from an ancestor's."""
    names = []
    for address, _, renames in _iterate_affected_descendants(index):
        if renames and (destination := index.get_destination(address)):
            name = Urn.parse(address.address).name
            if name == Urn.parse(destination.address).name and any(old_name in name for old_name, _ in renames):
                names.append(name)
    if names:
        yield (
            f"These resources keep names that contain the old name of a renamed ancestor: {format_list(names)}. "
            "If the program derives one from that name, add a move for it, or the next update replaces it."
        )
