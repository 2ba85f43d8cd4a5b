"""Destroy guards: `removalPolicy: protect` in the `old` generation of an `updating` row.

Alchemy beta.88 and later refuse a plan that deletes or replaces such a row, and drop `old` after one update.
The row's own policy stays `retain`, because versions before beta.86 treat `protect` as `destroy`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from stateshift.core.changes import Change, DestroyGuard, Plan, Stack, StackAddress
from stateshift.core.state_format import GuardPolicy
from stateshift.core.text import format_count, format_list
from stateshift.tools.alchemy.addresses import allows_replacement, format_tag
from stateshift.tools.alchemy.row import Row
from stateshift.tools.alchemy.stage import Stage

_GUARD_KIND = "ProtectedOldGeneration"

_ACTION_REASON = "an action has no removal policy, so a program that does not match runs it again"
_REPLACE_REASON = "`allowReplace` is set, so `retain` alone applies and any program may replace them"
_DEPENDENT_REASON = (
    "they depend on a resource with `allowReplace`, so `retain` alone applies and a deploy may replace them"
)


def plan_guards(plan: Plan, stages: Mapping[Stack, Stage], policy: GuardPolicy) -> Plan:
    """Set `Change.guard` where `policy` asks for it, with an effect for those and a warning for each exclusion."""
    guard = DestroyGuard(_GUARD_KIND, fingerprint=str(policy.run))
    destinations = {change.after for change in plan.changes if not change.is_duplicate}
    dependents = _find_dependents((c.source for c in plan.changes if allows_replacement(c)), stages)
    changes = []
    excluded_fqns = defaultdict(list)
    for change in plan.changes:
        if change.after and policy.applies_to(change) and not (change.is_duplicate and change.after in destinations):
            if reason := _get_exclusion_reason(change, dependents):
                excluded_fqns[reason].append(change.after)
            else:
                change = replace(change, guard=guard)
        changes.append(change)
    plan = replace(plan, changes=tuple(changes)).with_appended(
        warnings=tuple(
            f"No destroy guard on {format_list(addresses)}: {reason}." for reason, addresses in excluded_fqns.items()
        )
    )
    if not plan.guarded_changes:
        return plan
    effect = (
        f"Guards {format_count(len(plan.guarded_changes), 'resource')}: Alchemy (beta.88 or later) refuses to delete "
        "or replace them, with `protected by RemovalPolicy.protect()`, until a matching program is deployed. To remove "
        f"the guards without a deploy, run `stateshift unguard {policy.run.namespace}/{policy.run.name}` "
        "or set `guard: false`."
    )
    return plan.with_appended(side_effects=(effect,))


def write_guards(stage: Stage, changes: Sequence[Change]) -> Stage:
    rows = dict(stage.rows)
    for change in changes:
        fqn = change.destination.address
        if change.previous_guard and stage.has_guard(fqn, change.previous_guard):
            rows[fqn] = rows[fqn].remove_guard()
            if rows[fqn].is_retagging and rows[fqn].get_tag("") == format_tag(change.destination):
                rows[fqn] = rows[fqn].cancel_retagging()  # Its tags are current: only the guard needed the update.
        if change.guard:
            rows[fqn] = add_guard(rows[fqn], change.destination, change.guard)
    return stage.with_rows(rows)


def add_guard(row: Row, address: StackAddress, guard: DestroyGuard) -> Row:
    """Return `row` with `guard`, or unchanged if it belongs to an unfinished deploy."""
    return row if row.unfinished_status else row.start_retagging(format_tag(address)).add_guard(guard.fingerprint)


def _get_exclusion_reason(change: Change, dependents: set[StackAddress]) -> str | None:
    if change.identity.id is None:
        return _ACTION_REASON
    if allows_replacement(change):
        return _REPLACE_REASON
    return _DEPENDENT_REASON if change.before in dependents else None


def _find_dependents(roots: Iterable[StackAddress], stages: Mapping[Stack, Stage]) -> set[StackAddress]:
    """Return the transitive dependents of `roots`. A replacement can propagate to each of them."""
    dependents: set[StackAddress] = set()
    pending = list(roots)
    while pending:
        current = pending.pop()
        row = stages[current.stack].rows.get(current.address)
        discovered_rows = {StackAddress(current.stack, fqn) for fqn in (row.dependents if row else ())} - dependents
        dependents |= discovered_rows
        pending += discovered_rows
    return dependents
