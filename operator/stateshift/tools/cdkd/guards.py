"""cdkd's destroy guard: `deletionPolicy: Retain` on a moved record.

A deploy that does not declare the record's logical id drops the record and leaves the resource in AWS. A deploy that
declares it writes the template's policy back, with no AWS call.
"""

from collections.abc import Iterable, Sequence
from typing import cast

from msgspec.structs import replace

from stateshift.core.changes import Change, DestroyGuard, Plan, StackAddress
from stateshift.core.json_codec import JsonObject, encode_raw
from stateshift.core.state_format import GuardPolicy
from stateshift.core.text import format_count, format_list
from stateshift.tools.cdkd.state import NESTED_STACK, RETAIN, CdkdState, States

_GUARD_KIND = "Retain"
_FIRST_SCHEMA_WITH_POLICIES = 5


def plan_guards(plan: Plan, states: States, policy: GuardPolicy) -> Plan:
    primary_destinations = {change.after for change in plan.changes if not change.is_duplicate}
    changes = []
    reused_ids: list[StackAddress] = []
    nested_stacks: list[StackAddress] = []
    for change in plan.changes:
        guard = None
        if change.after and policy.applies_to(change):
            if change.identity.type == NESTED_STACK:  # Retain would detach the child stack.
                nested_stacks.append(change.destination)
            elif change.before is None:
                if policy.load_prior_state:
                    prior = cast(CdkdState, policy.load_prior_state(change.destination.stack))
                    guard = _create_guard(prior, change.destination)
            elif not change.is_duplicate:
                guard = change.previous_guard or _create_guard(states[change.source.stack], change.source)
                if change.destination.address in states[change.destination.stack].records:
                    reused_ids.append(change.destination)
            elif change.after not in primary_destinations:
                primary_destinations.add(change.after)
                guard = _create_guard(states[change.destination.stack], change.destination)
        changes.append(replace(change, guard=guard))
    plan = replace(plan, changes=tuple(changes))
    warnings = tuple(_describe_unguarded(plan, states, reused_ids, nested_stacks))
    return plan.with_appended(side_effects=tuple(_describe_guards(plan, policy)), warnings=warnings)


def apply_guard(record: JsonObject, change: Change) -> JsonObject:
    """Return `record` with `change.guard` written, or else with `change.previous_guard` removed."""
    if change.guard:
        return record | {"deletionPolicy": RETAIN}
    if change.previous_guard is None:
        return record
    if change.previous_guard.original is None:  # cdkd reports a null policy as a change.
        return {name: value for name, value in record.items() if name != "deletionPolicy"}
    return record | {"deletionPolicy": change.previous_guard.original}


def write_guards(state: CdkdState, changes: Iterable[tuple[str, Change]]) -> CdkdState:
    """For each logical id and change, apply the change's guards to that record if it has the change's identity."""
    records = dict(state.records)
    for logical_id, change in changes:
        if state.get_identity(logical_id) != change.identity:
            continue
        if change.guard or (change.previous_guard and state.has_guard(logical_id, change.previous_guard)):
            records[logical_id] = encode_raw(apply_guard(state.get_record(logical_id), change))
    return state.with_fields(records)


def _create_guard(state: CdkdState, address: StackAddress) -> DestroyGuard | None:
    """Return None if the user's own policy retains the resource."""
    header = state.get_record_header(address.address)
    return None if header.is_retained else DestroyGuard(_GUARD_KIND, header.deletion_policy, header.guard_fingerprint)


def _describe_guards(plan: Plan, policy: GuardPolicy) -> Iterable[str]:
    if guarded_changes := plan.guarded_changes:
        yield (
            f"Guards {format_count(len(guarded_changes), 'resource')} with `deletionPolicy: Retain`, so a deploy of "
            "mismatched code leaves them in AWS. Until one deploy, `cdkd diff` shows that policy and `cdkd destroy` "
            "leaves them in AWS too. To remove the guards, deploy the matching code, run "
            f"`stateshift unguard {policy.run.namespace}/{policy.run.name}`, or set `guard: false`."
        )


def _describe_unguarded(
    plan: Plan, states: States, reused_ids: Sequence[StackAddress], nested_stacks: Sequence[StackAddress]
) -> Iterable[str]:
    if reused_ids:
        yield (
            f"Cannot guard {format_list(reused_ids, 20)}: the previous code declares the same logical id for another "
            "resource, so its deploy would update or replace the moved one, and DeletionPolicy does not apply to a "
            "replacement. Deploy with `cdkd deploy --require-approval=destructive`."
        )
    if nested_stacks:
        yield f"Cannot guard {format_list(nested_stacks, 20)}: Retain would detach a nested stack from its parent."
    addresses = (change.destination for change in plan.guarded_changes)
    if unguarded := [address for address in addresses if states[address.stack].schema < _FIRST_SCHEMA_WITH_POLICIES]:
        yield (
            f"Cannot guard {format_list(unguarded, 20)} against the cdkd that last wrote the state: below schema "
            f"{_FIRST_SCHEMA_WITH_POLICIES}, cdkd records no deletion policy. Upgrade cdkd before the next deploy."
        )
