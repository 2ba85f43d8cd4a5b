"""Validating a plan against cdkd's states: refusals, removed dependencies and warnings.

A hazard is a record that the plan leaves in its stack, and whose deletion would damage a moved or forgotten resource.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Dependency, Plan, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.tools.cdkd.dependents import AUTO_DELETE_TYPES, DependentKind, ReferenceIndex, find_dependents
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CDK_METADATA, NESTED_STACK, CdkdState, States
from stateshift.tools.common.dependencies import find_removed_dependencies, index_destination_stacks

IAM_NAME_PROPERTIES = {"AWS::IAM::Role": "RoleName", "AWS::IAM::ManagedPolicy": "ManagedPolicyName"}
"""The types whose generated name some cdkd releases derive again in an update, with the property that sets the name."""

_FIRST_SCHEMA_WITH_MARKS = 14
_LOGICAL_ID = re.compile(r"[A-Za-z0-9]{1,255}")
_IMMOVABLE_TYPES = {
    NESTED_STACK: "a nested stack, whose own state is stored under its logical id",
    CDK_METADATA: "CDK's metadata resource",
}
_KMS_KEY = "AWS::KMS::Key"
_PARENT_TYPES = frozenset({"AWS::RDS::DBCluster", "AWS::Cognito::UserPool", "AWS::Glue::Database"})
"""Types whose deletion also deletes the resources of the same service that name them."""
_MAX_DESCRIBED_HAZARDS = 3


def validate_plan(plan: Plan, states: States) -> Plan:
    for stack, state in states.items():
        require_no_journal(stack, state)
    moves = [change for change in plan.changes if change.before and change.after]
    for move in moves:
        if not plan.undoes:  # An undo restores the previous id, whether or not that is valid.
            _require_logical_id(move)
        _require_movable(move, states)
    plan = _check_hazards(plan, states)
    return plan.with_appended(
        removed_dependencies=tuple(_find_removed_dependencies(plan, states)),
        warnings=() if plan.undoes else tuple(_generate_warnings(moves, states)),
    )


def require_no_journal(stack: Stack, state: CdkdState) -> None:
    if state.journal and state.blob:
        raise TerminalError(
            Reason.UNFINISHED_DEPLOY,
            f"{stack} has a rollback journal from a failed deploy, which names resources by their current logical "
            "ids. First roll that deploy back, or deploy successfully.",
        )


def _require_logical_id(move: Change) -> None:
    logical_id = move.destination.address
    if not _LOGICAL_ID.fullmatch(logical_id) and logical_id != move.source.address:
        raise TerminalError(
            Reason.INVALID_ADDRESS,
            f"{logical_id!r} is not a logical id, which has only letters and digits. "
            "Copy the id from the synthesized template; a construct path is not accepted.",
        )


def _require_movable(move: Change, states: States) -> None:
    source, destination = move.source, move.destination
    if description := _IMMOVABLE_TYPES.get(move.identity.type):
        raise TerminalError(Reason.UNSAFE_MOVE, f"{source} is {description}. Keep its logical id and stack unchanged.")
    if (region := split_stack_name(source.stack.name)[1]) != split_stack_name(destination.stack.name)[1]:
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"{source} cannot move to {destination.stack}: the resource would stay in the region {region}. "
            "Choose a stack in that region.",
        )
    for address in (source, destination):
        if "parentStack" in states[address.stack].fields or "~" in address.stack.name:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{address.stack} is a nested stack, which cdkd locks and deploys through its parent. "
                "Keep its logical ids unchanged.",
            )
        if states[address.stack].has_orphan(address.address):
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{address} is also the id of a resource that a rollback left behind, which the next deploy "
                "would adopt. Deploy first, or choose another id.",
            )


def _find_removed_dependencies(plan: Plan, states: States) -> Iterator[Dependency]:
    """Omit the dependencies of a forgotten record: an undo restores that record whole."""
    destination_stacks = index_destination_stacks(plan)
    for stack in sorted({address.stack for address in destination_stacks}):
        headers = states[stack].headers.items()
        edges = ((logical_id, target) for logical_id, header in headers for target in header.dependencies or ())
        removed_dependencies = find_removed_dependencies(stack, edges, destination_stacks)
        yield from (edge for edge in removed_dependencies if destination_stacks.get(edge.dependent, stack))


def _generate_warnings(moves: Sequence[Change], states: States) -> Iterator[str]:
    for move in moves:
        name = IAM_NAME_PROPERTIES.get(move.identity.type)
        if name and name not in states[move.source.stack].get_record_header(move.source.address).properties:
            yield (
                f"{move.destination} is an {move.identity.type} with a generated name. Some cdkd releases derive "
                f"that name again on its next update, and then replace it. Set {name} to its current name first."
            )
    stacks = {address.stack for move in moves if move.is_cross_stack for address in (move.source, move.destination)}
    if outdated_stacks := sorted(stack for stack in stacks if states[stack].schema < _FIRST_SCHEMA_WITH_MARKS):
        yield (
            f"{format_list(outdated_stacks)}: last written by a cdkd that may ignore unfinished moves (schema below "
            f"{_FIRST_SCHEMA_WITH_MARKS}). If this run is interrupted, only its lock, which expires after 30 minutes, "
            "blocks that cdkd."
        )
    if stacks:
        yield "Outputs and exports stay where they are until the next deploy. Deploy the destination first."
    if vacated_ids := [
        move.source.address
        for move in moves
        if states[move.source.stack].metadata.stack_instance_id is UNSET
        and move.source.address.lower() in (move.identity.id or "").lower()
    ]:
        yield (
            f"Do not give a new resource a vacated id ({format_list(vacated_ids)}): "
            "cdkd would ask AWS for the name that the moved resource still has."
        )


@dataclass(frozen=True)
class _Hazard:
    """If a deploy deletes the record at `address`, it damages the resource that `change` moves or forgets."""

    address: StackAddress
    resource_type: str
    effect: str
    change: Change

    def __str__(self) -> str:
        target_id = self.change.source.address
        return f"{self.address} ({self.resource_type}) stays behind, and deleting it {self.effect} {target_id}"


def _check_hazards(plan: Plan, states: States) -> Plan:
    """Refuse a plan that leaves a cleanup resource behind, and require approval where damage is only possible."""
    plan = _skip_restored_auto_deletes(plan)
    changes_by_stack: dict[Stack, dict[str, Change]] = defaultdict(dict)
    for change in plan.changes:
        if change.before and change.before != change.after:
            changes_by_stack[change.before.stack][change.before.address] = change
    cleanups: list[_Hazard] = []
    hazards: list[_Hazard] = []
    for stack, changes in sorted(changes_by_stack.items()):
        state = states[stack]
        _require_no_side_record(stack, state, changes)
        for dependent in find_dependents(state, changes, state.headers):
            change, header = changes[dependent.target_id], state.get_record_header(dependent.logical_id)
            if _is_left_behind(changes.get(dependent.logical_id), change):
                address = StackAddress(stack, dependent.logical_id)
                hazard = _Hazard(address, header.resource_type, dependent.rule.effect, change)
                if dependent.rule.kind is DependentKind.CLEANUP:
                    cleanups.append(hazard)
                elif not header.is_retained:
                    hazards.append(hazard)
        hazards += (*_find_parent_hazards(stack, state, changes), *_find_duplicate_hazards(stack, state, changes))
    if cleanups:
        raise _create_cleanup_error(cleanups, plan)
    return _report_hazards(plan, hazards)


def _skip_restored_auto_deletes(plan: Plan) -> Plan:
    """Keep auto-delete resources forgotten in an undo. The next deploy recreates them, and their Create is a no-op.

    Mismatched code could point a restored one at another bucket, which would empty the original bucket.
    """
    additions = (change for change in plan.changes if change.before is None)
    addresses = {change.destination for change in additions if change.identity.type in AUTO_DELETE_TYPES}
    changes = tuple(change for change in plan.changes if change.before or change.after not in addresses)
    skipped = tuple(f"{address} stays forgotten. The next deploy creates it again." for address in sorted(addresses))
    return replace(plan, changes=changes).with_appended(skipped=skipped)


def _is_left_behind(dependent_change: Change | None, target_change: Change) -> bool:
    if dependent_change is None:
        return True
    destination, target_destination = dependent_change.after, target_change.after
    return destination is not None and (target_destination is None or target_destination.stack != destination.stack)


def _is_outgoing(change: Change) -> bool:
    return change.is_cross_stack or change.after is None


def _require_no_side_record(stack: Stack, state: CdkdState, changes: Mapping[str, Change]) -> None:
    """A superseded copy or an orphan is not an address, so `forget` cannot remove it."""
    outgoing = {change.identity: change for change in changes.values() if _is_outgoing(change)}
    side_records = list(state.list_side_records())
    index = ReferenceIndex(state, changes if side_records else ())
    for logical_id, header in side_records:
        target_ids = [target_id for target_id, rule in index.find_targets(header) if rule.kind is DependentKind.CLEANUP]
        if change := outgoing.get(ResourceIdentity(header.resource_type, header.physical_id)):
            target_ids.append(change.source.address)
        if target_ids:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{stack} has an entry {logical_id} ({header.resource_type}) in `supersededResources` or `orphans` "
                f"that names {format_list(target_ids)}, so its deletion would damage that resource. "
                "Deploy the previous code first, so that cdkd deletes or adopts the entry.",
            )


def _find_parent_hazards(stack: Stack, state: CdkdState, changes: Mapping[str, Change]) -> Iterator[_Hazard]:
    parent_ids = [
        logical_id
        for logical_id, header in state.headers.items()
        if (header.resource_type == _KMS_KEY or header.resource_type in _PARENT_TYPES)
        and not (header.is_retained or logical_id in changes)
    ]
    index = ReferenceIndex(state, parent_ids)
    for logical_id, change in changes.items() if parent_ids else ():
        if _is_outgoing(change):
            for parent_id in index.find_references(state.decode_properties(state.get_record_header(logical_id))):
                parent_type = state.get_record_header(parent_id).resource_type
                if parent_type == _KMS_KEY:
                    yield _Hazard(StackAddress(stack, parent_id), parent_type, "may prevent the decryption of", change)
                elif change.identity.type.startswith(parent_type.rpartition("::")[0]):
                    yield _Hazard(StackAddress(stack, parent_id), parent_type, "also deletes", change)


def _find_duplicate_hazards(stack: Stack, state: CdkdState, changes: Mapping[str, Change]) -> Iterator[_Hazard]:
    """Forgetting one of two records is the remedy for a duplicate, so only moves count."""
    moves = {(move.identity.type, move.identity.id): move for move in changes.values() if move.is_cross_stack}
    for logical_id, header in state.headers.items() if moves else ():
        change = moves.get((header.resource_type, header.physical_id))
        if change is None or header.is_retained or logical_id in changes:
            continue
        if state.get_fingerprint(logical_id) == state.get_fingerprint(change.source.address):
            yield _Hazard(StackAddress(stack, logical_id), header.resource_type, "deletes the same resource as", change)


def _create_cleanup_error(hazards: list[_Hazard], plan: Plan) -> TerminalError:
    logical_ids = list(dict.fromkeys(hazard.address.address for hazard in hazards))
    forget_field = f"`forget: [{format_list(logical_ids, 20)}]`"
    action = f"First apply a StateRefactor with {forget_field}" if plan.undoes else f"Add {forget_field}"
    return TerminalError(
        Reason.UNSAFE_MOVE,
        f"{_describe_hazards(hazards)} {action}, with `stack: {hazards[0].address.stack.name}`. "
        "A deploy that still declares a forgotten custom resource creates it again.",
    )


def _report_hazards(plan: Plan, hazards: list[_Hazard]) -> Plan:
    """Only warn for a rename: the new code usually still declares a record that keeps its logical id."""
    warnings = tuple(f"{hazard}, whatever that resource's own policy is." for hazard in hazards)
    plan = plan.with_appended(warnings=warnings)
    approval_hazards = [hazard for hazard in hazards if _is_outgoing(hazard.change)]
    if not approval_hazards:
        return plan
    reason = (
        f"{plan.approval_reason} {_describe_hazards(approval_hazards)} Move or forget what stays behind, "
        "or approve the plan if the new code still declares it in that stack."
    )
    inputs = (
        ("leftBehind", hazard.address.stack.name, hazard.address.address, hazard.change.source.address)
        for hazard in approval_hazards
    )
    return replace(plan, approval_reason=reason.strip()).with_appended(approval_inputs=tuple(sorted(inputs)))


def _describe_hazards(hazards: list[_Hazard]) -> str:
    text = " ".join(f"{hazard}." for hazard in hazards[:_MAX_DESCRIBED_HAZARDS])
    omitted_count = len(hazards) - _MAX_DESCRIBED_HAZARDS
    return f"{text} There are {omitted_count:,} more." if omitted_count > 0 else text
