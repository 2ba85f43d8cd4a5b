"""Application of one `StackEdit` to a checkpoint."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, DestroyGuard, Plan, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.core.state_format import PriorStateLoader, StackEdit
from stateshift.tools.common.dependencies import index_restored_dependencies, restore_dependencies
from stateshift.tools.pulumi.change_index import COPY_OF, NEW_ROOT, ChangeIndex, get_new_fields
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.integrity import AddedResources, build_checkpoint, sort_by_prior_order
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import ROOT_TYPE
from stateshift.tools.pulumi.values import ResourceRewriter


class CheckpointEditor:
    def __init__(
        self,
        edit: StackEdit,
        plan: Plan,
        states: Mapping[Stack, Checkpoint],
        load_prior_state: PriorStateLoader[Checkpoint],
    ) -> None:
        self._edit = edit
        self._plan = plan
        self._states = states
        self._load_prior_state = load_prior_state
        self._state = states[edit.stack]
        source_changes = (*edit.renames, *edit.deduplications, *edit.removals)
        self._changes_by_urn = {change.source.address: change for change in source_changes}

    def apply_edit(self) -> Checkpoint:
        edit, state = self._edit, self._state
        resources = list(self._rewrite_retained_resources())
        added = self._collect_additions({resource.urn for resource in resources})
        resources += [resource for _, added_resources in added for resource in added_resources]
        if self._plan.undoes:
            resources = self._restore_dependencies_and_order(resources, added)
        new_urns = {move.source.address: move.destination.address for move in (*edit.renames, *edit.deduplications)}
        removed = [state.live_resources[change.source.address] for change in (*edit.deduplications, *edit.removals)]
        removed += [resource for resource in state.resources if resource.replace_with]  # May have lost `replaceWith`.
        reason = Reason.CANNOT_UNDO if self._plan.undoes else Reason.UNSAFE_MOVE
        state = state.with_renamed_snippet_references(new_urns)
        return build_checkpoint(state, resources, reason, added=added, removed=removed)

    def _rewrite_retained_resources(self) -> Iterator[Resource]:
        rewriter = self._create_rewriter(self._edit.stack)
        renamed_urns = {change.source.address for change in self._edit.renames}
        guards = {change.destination.address: change.guard for change in self._edit.deduplications if change.guard}
        for resource in self._state.resources:
            if resource.urn in renamed_urns:
                yield _apply_change(rewriter.rewrite_resource(resource), self._changes_by_urn[resource.urn])
            elif resource.urn in guards:
                yield rewriter.rewrite_resource(resource).with_guard(guards[resource.urn])
            elif resource.urn not in self._changes_by_urn:
                yield rewriter.rewrite_resource(resource)

    def _collect_additions(self, retained_urns: Collection[str]) -> list[AddedResources]:
        """Return a new root first, then provider copies, then the other resources in their source order."""
        originals = ChangeIndex(self._plan.changes, self._states).map_provider_copies()
        roots, forgotten_guards = [], {}
        moves_by_stack: dict[Stack, list[tuple[str, Change]]] = defaultdict(list)
        for change in self._edit.additions:
            urn = change.destination.address
            if NEW_ROOT in change.attribute_changes:
                roots.append(Resource.from_document({"urn": urn, "custom": False, "type": ROOT_TYPE}))
            elif source := change.before or originals.get(change.destination):
                moves_by_stack[source.stack].append((source.address, change))
            elif COPY_OF in change.attribute_changes:
                raise TerminalError(Reason.DIVERGED, f"The provider to copy to {change.destination} no longer exists.")
            else:
                forgotten_guards[urn] = change.guard
        added_groups: list[AddedResources] = [(self._state, roots)] if roots else []
        added_groups += [self._rewrite_moved_resources(stack, moves) for stack, moves in sorted(moves_by_stack.items())]
        if forgotten_guards:
            final_urns = {*retained_urns, *(change.destination.address for change in self._edit.additions)}
            added_groups.append(self._restore_forgotten_resources(forgotten_guards, final_urns))
        return added_groups

    def _rewrite_moved_resources(self, source_stack: Stack, moves: Sequence[tuple[str, Change]]) -> AddedResources:
        source, rewrite_resource = self._states[source_stack], self._create_rewriter(source_stack).rewrite_resource
        indexes = {urn: index for index, urn in enumerate(source.live_resources)}
        moves = sorted(moves, key=lambda move: (move[1].before is not None, indexes[move[0]]))
        return source, [_apply_change(rewrite_resource(source.live_resources[urn]), change) for urn, change in moves]

    def _restore_forgotten_resources(
        self, guards: Mapping[str, DestroyGuard | None], final_urns: Collection[str]
    ) -> AddedResources:
        prior = self._load_prior_state(self._edit.stack)
        rewriter = ResourceRewriter({urn: urn for urn in final_urns}.get, {}, prior.secrets, self._state.secrets)
        resources = (resource for urn, resource in prior.live_resources.items() if urn in guards)
        return prior, [rewriter.rewrite_resource(resource).with_guard(guards[resource.urn]) for resource in resources]

    def _create_rewriter(self, source_stack: Stack) -> ResourceRewriter:
        """Return the rewriter for the resources of `source_stack` that end in the edited stack."""
        stack, source = self._edit.stack, self._states[source_stack]
        source_changes, external_changes = {}, []
        for change in self._plan.changes:
            if change.before and change.before.stack == source_stack:
                source_changes[change.before.address] = change
            elif change.before and change.before.address not in source.live_resources:
                external_changes.append(change)  # A resource reference may point into another stack.
        if source_stack == stack:
            source_changes = self._changes_by_urn
        new_urns = {
            urn: change.after.address if change.after and change.after.stack == stack else None
            for urn, change in source_changes.items()
        }
        # An edit of attributes alone may be a repeat, which must not rewrite the references a second time.
        changes_urns = self._edit.additions or any(move.before != move.after for move in self._changes_by_urn.values())
        moves = [*external_changes, *source_changes.values()] if changes_urns else []
        reference_fields = {move.source.address: {"urn": move.after.address} for move in moves if move.after}
        map_link = (lambda urn: new_urns.get(urn, urn)) if source_stack == stack else new_urns.get
        return ResourceRewriter(map_link, reference_fields, source.secrets, self._state.secrets)

    def _restore_dependencies_and_order(self, resources: list[Resource], added: list[AddedResources]) -> list[Resource]:
        """Restore what the undone run removed. Appends the resources that regain a dependency to `added`."""
        stack = self._edit.stack
        if restored_urns := index_restored_dependencies(self._plan, stack, {resource.urn for resource in resources}):
            prior = self._load_prior_state(stack)
            restored_resources = {
                index: _add_dependencies(resource, prior.live_resources[resource.urn], set(restored_urns[resource.urn]))
                for index, resource in enumerate(resources)
                if resource.urn in restored_urns and resource.urn in prior.live_resources and not resource.delete
            }
            resources = [restored_resources.get(index, resource) for index, resource in enumerate(resources)]
            added.append((prior, restored_resources.values()))
        if added or any(change.attribute_changes for change in self._edit.renames):
            with suppress(TerminalError):  # The prior version may have expired, and any valid order is acceptable.
                return sort_by_prior_order(self._load_prior_state(stack), resources)
        return resources


def _apply_change(resource: Resource, change: Change) -> Resource:
    fields: JsonObject = {"urn": change.destination.address, **get_new_fields(change)}
    if change.before != change.after:
        fields |= resource.get_guard_fields(change.guard)
    if change.before is None:  # Two resources may not have the same alias.
        fields["aliases"] = None
    return resource.with_fields(fields)


def _add_dependencies(resource: Resource, prior: Resource, restored_urns: Collection[str]) -> Resource:
    """Return `resource` with each of `restored_urns` in the dependency fields in which `prior` has it."""

    def merge_urns(prior_urns: list[str] | None, current_urns: list[str] | None) -> list[str] | None:
        urns = [urn for urn in prior_urns or () if urn in restored_urns]
        return restore_dependencies(current_urns or (), urns, prior_urns or ()) if urns else current_urns

    by_input, prior_by_input = resource.property_dependencies or {}, prior.property_dependencies or {}
    fields = {
        "dependencies": merge_urns(prior.dependencies, resource.dependencies),
        "replaceWith": merge_urns(prior.replace_with, resource.replace_with),
        "propertyDependencies": {name: merge_urns(prior_by_input.get(name), urns) for name, urns in by_input.items()},
        "deletedWith": resource.deleted_with or (prior.deleted_with in restored_urns and prior.deleted_with),
    }
    return resource.with_fields({name: value for name, value in fields.items() if value})
