"""Detection of the moves in plans, and explanation of each deletion, replacement and blocked plan."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from stateshift.core.changes import Stack, StackAddress
from stateshift.core.text import format_count, format_list
from stateshift.detect.compare import format_path
from stateshift.detect.destroy_check import PredictedChanges, predict_deletions
from stateshift.detect.matcher import match_resources
from stateshift.detect.result import (
    DestroyAction,
    DestructiveChange,
    DetectedMove,
    DetectionResult,
    build_result,
    format_relative_address,
)
from stateshift.tools.terraform import addresses
from stateshift.tools.terraform.detect.plans import Instance, PlanFile, Plans, redact_path
from stateshift.tools.terraform.detect.source import PlanSource
from stateshift.tools.terraform.guard_markers import get_run_name, split_self_dependency
from stateshift.tools.terraform.interlock import is_interlock_address

_FULL_PLAN_HINT = "Plan without -target, -exclude or -refresh-only to cover every object."
_ACTION_REASONS = {
    "delete_because_no_module": "Its module is no longer in the code.",
    "delete_because_wrong_repetition": "Its block has gained or lost `count` or `for_each`.",
    "delete_because_count_index": "Its index is past `count`.",
    "delete_because_each_key": "Its key is no longer in `for_each`.",
    "replace_because_tainted": "It is tainted.",
    "replace_by_request": "The plan was made with -replace.",
    "replace_by_triggers": "An object in its `replace_triggered_by` changes.",
}
_REPLACEMENT_ORDERS: Mapping[tuple[str, ...], str] = {
    ("delete", "create"): "It is destroyed before its replacement is created (no `create_before_destroy`).",
    ("create", "delete"): "Its replacement is created first (`create_before_destroy`), which fails on a name conflict.",
}


def detect_moves(plans: Plans, *, same_provider: bool = False) -> DetectionResult:
    source = PlanSource(plans, same_provider=same_provider)
    result = build_result(source, match_resources(source), partial(_create_deletion, source))
    changes = list(_list_unmatchable_changes(plans, source))
    notes = [f"The plan for {stack} failed, so it may not show everything." for stack in plans if plans[stack].errored]
    notes += _describe_partial_plans(plans, "so renames may be missing")
    notes += (message for stack, plan in plans.items() for message in _explain_blockers(stack, plan))
    if count := sum(change.action is DestroyAction.REPLACED for change in changes):
        notes.append(f"As planned, {format_count(count, 'object')} would be replaced. `stateshift check` says why.")
    deletions = (*result.destructive_changes, *(change for change in changes if change.action is DestroyAction.DELETED))
    return DetectionResult(_disable_blocking_guards(result.moves, source), result.ambiguities, deletions, tuple(notes))


def predict_changes(plans: Plans) -> PredictedChanges:
    source = PlanSource(plans)
    create_deletion = partial(_create_deletion, source)
    result = build_result(source, match_resources(source), create_deletion)
    changes = [*predict_deletions(result, create_deletion), *_list_unmatchable_changes(plans, source)]
    blockers = {stack: list(_explain_blockers(stack, plan)) for stack, plan in plans.items()}
    errors = [_explain_failure(stack, changes) for stack, plan in plans.items() if plan.errored and not blockers[stack]]
    notes = _describe_partial_plans(plans, "and a full one may destroy more")
    return PredictedChanges(changes, errors, notes, list(chain(*blockers.values())), is_partial=bool(notes))


def _describe_partial_plans(plans: Plans, consequence: str) -> list[str]:
    stacks = (stack for stack, plan in plans.items() if plan.is_partial)
    return [f"The plan for {stack} is partial, {consequence}. {_FULL_PLAN_HINT}" for stack in stacks]


def _create_deletion(
    source: PlanSource, old: StackAddress, reason: str, likely_match: StackAddress | None
) -> DestructiveChange:
    instance = source.instances[old]
    reason = f"{reason} {_ACTION_REASONS.get(instance.action_reason, '')}".strip()
    return DestructiveChange(old, instance.type, DestroyAction.DELETED, reason, likely_match)


def _list_unmatchable_changes(plans: Plans, source: PlanSource) -> Iterator[DestructiveChange]:
    """Yield the changes that a move of the object itself cannot prevent."""
    for stack, plan in plans.items():
        for instance in plan.instances:
            address, actions = StackAddress(stack, instance.address), instance.change.actions
            if instance.mode != "managed" or (address in source.removed and not instance.deposed):
                continue
            if is_interlock_address(instance.address) and (plan.errored or not instance.previous_address):
                continue  # An interlock entry has no cloud object, and an interlock's `moved` block fails the plan.
            if actions == ("delete",):
                yield DestructiveChange(address, instance.type, DestroyAction.DELETED, _explain_deletion(instance))
            elif "delete" in actions or ("forget" in actions and "create" in actions):
                reason = f"{_explain_replacement(address, instance, source)} {_REPLACEMENT_ORDERS.get(actions, '')}"
                yield DestructiveChange(address, instance.type, DestroyAction.REPLACED, reason.strip())


def _explain_deletion(instance: Instance) -> str:
    if instance.deposed:
        return f"This is the deposed object {instance.deposed}, left by a `create_before_destroy` that did not finish."
    return f"The plan moves it here from {instance.previous_address}, and the code does not declare this address."


def _explain_replacement(address: StackAddress, instance: Instance, source: PlanSource) -> str:
    paths = dict.fromkeys(format_path(redact_path(tuple(path), instance)) for path in instance.change.replace_paths)
    parents = source.get_parents(address) if address in source.known else ()
    parent_list = format_list(format_relative_address(parent, address) for parent in parents)
    sentences = (
        _ACTION_REASONS.get(instance.action_reason),
        (path_list := format_list(paths, 10)) and f"A change to {path_list} cannot be made in place.",
        parent_list and f"It refers to {parent_list}, which the plan creates.",
    )
    return " ".join(filter(None, sentences)) or "The provider cannot update it in place."


def _explain_failure(stack: Stack, changes: Iterable[DestructiveChange]) -> str:
    destroyed_text = format_list(change.address.address for change in changes if change.address.stack == stack)
    cause = f" The cause may be `prevent_destroy` on {destroyed_text}." if destroyed_text else ""
    return f"The plan for {stack} ended in an error, so it cannot be applied.{cause} See what `plan` printed."


def _explain_blockers(stack: Stack, plan: PlanFile) -> Iterator[str]:
    """Yield a message for each run whose self-dependency or interlock stops `plan` from being applied.

    A missing alias cannot be found here: the plan that it blocks is not saved.
    """
    prior_instances = plan.list_prior_instances()
    destroyed_addresses = {instance.address for instance in plan.instances if "delete" in instance.change.actions}
    addresses_by_marker: dict[str, dict[str, None]] = defaultdict(dict)
    for prior in prior_instances:
        if prior.depends_on and prior.address in destroyed_addresses:
            _, marker = split_self_dependency(prior.depends_on, str(addresses.parse_address(prior.address).config))
            if marker:
                addresses_by_marker[marker][prior.address] = None
    for marker, blocked in addresses_by_marker.items():
        run_name = get_run_name(marker)
        yield (
            f"The destroy guard of run {run_name} blocks the plan for {stack}, which deletes or replaces "
            f"{format_list(blocked)}. Terraform reports this as `Self reference` or `Cycle`. If the code is older than "
            "the run, deploy the new code. If the move had a wrong `to`, correct it with a new StateRefactor. If the "
            f"change is intended, run `stateshift unguard {run_name}` or set `guard: false`, and plan again."
        )
    existing = {prior.address for prior in prior_instances}
    for block in plan.configuration.root_module.resources if plan.errored else ():
        # Only the entry has an `input`. The other resources of an interlock are targets for its `moved` blocks.
        if is_interlock_address(block.address) and "input" in block.expressions and block.address not in existing:
            yield (
                f"The plan for {stack} failed, and its code declares the interlock {block.address}, which the state "
                "lacks. Apply the StateRefactor of that interlock, and plan again."
            )


def _disable_blocking_guards(moves: Sequence[DetectedMove], source: PlanSource) -> tuple[DetectedMove, ...]:
    """Return `moves`, with `guard` False where a self-dependency would block a replacement by the new code."""
    if not (replaced := _find_replaced_destinations(moves, source)):
        return tuple(moves)
    existing_blocks = {
        (address.stack, addresses.parse_address(address.address).config)
        for address, instance in source.instances.items()
        if instance.change.before
    }

    def needs_self_dependency(destination: StackAddress) -> bool:
        address = addresses.parse_address(destination.address)
        return any(key is not None for key in address.keys) or (destination.stack, address.config) in existing_blocks

    return tuple(replace(move, guard=not (move.new in replaced and needs_self_dependency(move.new))) for move in moves)


def _find_replaced_destinations(moves: Sequence[DetectedMove], source: PlanSource) -> set[StackAddress]:
    """Return the destinations with an argument that depends, transitively, on an object that a plan replaces."""
    pending = [address for address in source.known if "delete" in source.instances[address].change.actions]
    dependents: dict[StackAddress, list[StackAddress]] = defaultdict(list)
    for move in moves if pending else ():
        for dependency in source.list_unknown_dependencies(move.new):
            dependents[dependency].append(move.new)
    replaced_addresses: set[StackAddress] = set()
    while pending:
        reached_addresses = set(dependents.pop(pending.pop(), ())) - replaced_addresses
        replaced_addresses |= reached_addresses
        pending += reached_addresses
    return replaced_addresses
