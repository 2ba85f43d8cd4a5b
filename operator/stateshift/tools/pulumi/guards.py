"""Destroy guards: `protect: true` on each entry whose URN changes.

Pulumi refuses to delete a protected entry, and takes `protect` from the program whenever the program registers
the resource. So a program that lacks the URN fails, and one that declares it clears the guard.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace as replace_checkpoint

from msgspec.structs import replace

from stateshift.core.changes import Change, DestroyGuard, Plan, Stack, StackAddress
from stateshift.core.state_format import GuardPolicy
from stateshift.core.text import format_count, format_list
from stateshift.tools.pulumi import urns
from stateshift.tools.pulumi.change_index import COPY_OF, PROVIDER, get_new_fields
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import Urn

GUARD_KIND = "Protect"

_REUSED_URN = (
    "The old program also declares these URNs, so it would update or replace their resources, and `protect` stops "
    "only a deletion: {}. Deploy nothing but the matching program."
)
_COPIED_PROVIDER = (
    "These resources get a copy of their provider: {}. A program that configures it for another region or account "
    "replaces them, and `protect` stops only a deletion. Check that `pulumi preview` shows no replacement."
)
_DELETE_HOOK = "With `--skip-preview`, Pulumi runs these resources' BeforeDelete hooks before it checks `protect`: {}."
_UNWRITTEN_STACK = (
    "These resources get no destroy guard, because their stack already tracks them and the run does not write it: {}."
)


def plan_guards(
    plan: Plan, states: Mapping[Stack, Checkpoint], policy: GuardPolicy, result: Checkpoint | None = None
) -> Plan:
    """Return `plan` with its guards, their effect and their limitations. `result` is the output of a rewrite."""
    run = policy.run
    guard = DestroyGuard(GUARD_KIND, fingerprint=f"{run.kind}/{run.namespace}/{run.name}")
    destinations = {change.after for change in plan.changes if not change.is_duplicate}
    provider_copies = {change.after for change in plan.changes if COPY_OF in change.attribute_changes}
    limitations: dict[str, list[str]] = defaultdict(list)
    changes = []
    for change in plan.changes:
        if change.before == change.after:  # Its URN stays, so an earlier run's guard is still needed.
            changes.append(replace(change, previous_guard=None))
            continue
        needs_guard = False
        if change.after and policy.applies_to(change) and not (change.is_duplicate and change.after in destinations):
            destinations.add(change.after)
            resource = _get_entry(change, states, result)
            if _is_guardable(change, resource) and not (change.is_duplicate and resource.guard_fingerprint):
                needs_guard = not (change.is_duplicate and change.is_cross_stack)
                for template in _list_limitations(change, resource, states, provider_copies):
                    limitations[template].append(Urn.parse(change.after.address).short_address)
        changes.append(replace(change, guard=guard) if needs_guard else change)
    plan = replace(plan, changes=tuple(changes))
    warnings = tuple(template.format(format_list(names)) for template, names in limitations.items())
    return plan.with_appended(side_effects=tuple(_describe_guards(plan, policy)), warnings=warnings)


def write_guards(state: Checkpoint, changes: Sequence[Change]) -> Checkpoint:
    by_urn = {change.destination.address: change for change in changes if change.guard or change.previous_guard}

    def update_guard(resource: Resource) -> Resource:
        change = by_urn.get(resource.urn)
        if change and not resource.delete and (change.guard or resource.has_guard(change.previous_guard)):
            return resource.with_guard(change.guard)
        return resource

    return replace_checkpoint(state, resources=list(map(update_guard, state.resources)))


def replace_guards(result: Checkpoint, changes: Sequence[Change]) -> Checkpoint:
    """Return the `result` of a rewrite in which each entry with a new URN has its change's guard and no other."""
    guards = {
        change.after.address: change.guard for change in changes if change.after and change.after != change.before
    }
    resources = [
        resource.with_guard(guards[resource.urn]) if resource.urn in guards and not resource.delete else resource
        for resource in result.resources
    ]
    return replace_checkpoint(result, resources=resources)


def _get_entry(change: Change, states: Mapping[Stack, Checkpoint], result: Checkpoint | None) -> Resource:
    """Return the entry that `change` leaves at `after`, or a blank one if it comes from no current state."""
    if result:
        return result.live_resources[change.destination.address]
    origin = change.after if change.is_duplicate else change.before
    return (origin and states[origin.stack].live_resources.get(origin.address)) or Resource()


def _is_guardable(change: Change, resource: Resource) -> bool:
    """Exclude entries that a matching program may drop: a new SDK version renames each default provider."""
    is_provider = change.identity.type.startswith(urns.PROVIDER_TYPE_PREFIX)
    if is_provider and (not change.before or urns.is_default_provider(change.destination.address)):
        return False
    return change.identity.type != urns.ROOT_TYPE and resource.accepts_guard


def _list_limitations(
    change: Change, resource: Resource, states: Mapping[Stack, Checkpoint], provider_copies: set[StackAddress | None]
) -> Iterator[str]:
    if change.is_duplicate:
        if change.is_cross_stack:
            yield _UNWRITTEN_STACK
        return
    if resource.custom and change.destination.address in states[change.destination.stack].live_resources:
        yield _REUSED_URN
    provider = get_new_fields(change).get(PROVIDER) if provider_copies else None
    if (
        provider
        and StackAddress(change.destination.stack, urns.split_provider_reference(provider)[0]) in provider_copies
    ):
        yield _COPIED_PROVIDER
    if resource.resource_hooks and resource.resource_hooks.get("BeforeDelete"):
        yield _DELETE_HOOK


def _describe_guards(plan: Plan, policy: GuardPolicy) -> Iterator[str]:
    if guard_count := len(plan.guarded_changes):
        yield (
            f"Sets `protect` on {format_count(guard_count, 'resource')} as a destroy guard: `pulumi destroy`, and "
            "`pulumi up` of a program that lacks a new URN, fail instead of deleting. The first `pulumi up` of the "
            "matching program clears it. To remove it sooner, run "
            f"`stateshift unguard {policy.run.namespace}/{policy.run.name}` or set `guard: false`."
        )
