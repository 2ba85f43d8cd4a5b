"""Rejects plans that are unsafe under Alchemy's rules, and adds warnings to the others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Dependency, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import encode_raw
from stateshift.core.text import format_list
from stateshift.tools.alchemy.addresses import list_selectors, require_storable, split_fqn, to_file_name
from stateshift.tools.alchemy.row import Row
from stateshift.tools.alchemy.stage import Stage
from stateshift.tools.common.dependencies import find_removed_dependencies, index_destination_stacks

Stages = Mapping[Stack, Stage]


class _ContentRule(NamedTuple):
    """Describes a resource type whose deletion also deletes the contents of a container."""

    container_type: str
    name_attribute: str
    """The attribute that holds the container's name, in both rows."""
    enabling_prop: str | None = None
    """The prop that must be true for the contents to be deleted."""

    def is_enabled(self, row: Row) -> bool:
        return self.enabling_prop is None or row.decode_props().get(self.enabling_prop) == encode_raw(True)


_CONTENT_RULES = {
    "AWS.Website.AssetDeployment": _ContentRule("AWS.S3.Bucket", "bucketName", "purge"),
    "AWS.ECR.Image": _ContentRule("AWS.ECR.Repository", "repositoryName"),
}
_NAME_ATTRIBUTES = {rule.container_type: rule.name_attribute for rule in _CONTENT_RULES.values()}


def validate_plan(plan: Plan, stages: Stages) -> Plan:
    for stack, stage in stages.items():
        require_finished_deploy(stack, stage)
    moves = [change for change in plan.changes if change.after and not change.is_duplicate]
    _require_free_file_names(moves, plan, stages)
    _require_no_unlisted_duplicate(plan, stages)
    _require_no_remaining_content_owner(plan, stages)
    warnings = (*_list_encryption_warnings(moves, stages), *(() if plan.undoes else _list_deploy_warnings(moves)))
    return plan.with_appended(removed_dependencies=tuple(_list_removed_dependencies(plan, stages)), warnings=warnings)


def require_finished_deploy(stack: Stack, stage: Stage) -> None:
    if statuses := [f"{fqn} is {row.unfinished_status}" for fqn, row in stage.rows.items() if row.unfinished_status]:
        raise TerminalError(
            Reason.UNFINISHED_DEPLOY,
            f"A deploy of {stack} is in progress or was interrupted: {format_list(statuses)}. "
            "Wait for that deploy, or deploy the current program again.",
        )


def require_unique_sources(spec: RefactorSpec) -> None:
    """Allow two moves from one address only if a move between them has that address as its destination."""
    source_indexes: dict[tuple[str, str], int] = {}
    destination_indexes: dict[tuple[str, str], int] = {}
    for index, move in enumerate(spec.moves):
        stack = move.from_stack or spec.stack
        for fqn in dict.fromkeys((move.from_, *move.formerly)):
            reuse_index = max(destination_indexes.get((stack, name), -1) for name in list_selectors(split_fqn(fqn)))
            if (previous_index := source_indexes.get((stack, fqn), -1)) > reuse_index:
                raise TerminalError(
                    Reason.AMBIGUOUS,
                    f"moves[{previous_index}] and moves[{index}] both claim {fqn} in {stack}, which can have been "
                    f"only one resource. Remove {fqn} from one of the two moves.",
                )
            source_indexes[stack, fqn] = index
        destination_indexes[move.to_stack or spec.stack, move.to or move.from_] = index


def require_no_duplicates(stack: Stack, prior: Stage) -> None:
    """Refuse to restore a version that has two rows for one instance."""
    fqns_by_instance = defaultdict(list)
    for fqn, row in prior.rows.items():
        if row.instance_id:
            fqns_by_instance[row.instance_id].append(fqn)
    if duplicates := next((fqns for fqns in fqns_by_instance.values() if len(fqns) > 1), None):
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"At that time {stack} had an unfinished rename, with two rows for one resource "
            f"({format_list(duplicates)}). Choose an earlier or a later time.",
        )


def _list_rows(stages: Stages) -> Iterator[tuple[StackAddress, Row]]:
    return ((StackAddress(stack, fqn), row) for stack, stage in stages.items() for fqn, row in stage.rows.items())


def _require_free_file_names(moves: Sequence[Change], plan: Plan, stages: Stages) -> None:
    sources = {change.before for change in plan.changes}
    unmoved_addresses = (address for address, _ in _list_rows(stages) if address not in sources)
    fqns_by_file = {(address.stack, to_file_name(address.address)): address.address for address in unmoved_addresses}
    for destination in (change.destination for change in moves):
        require_storable(destination.address)
        if fqn := fqns_by_file.get((destination.stack, to_file_name(destination.address))):
            raise TerminalError(
                Reason.DESTINATION_OCCUPIED, f"{destination} would share its file with {fqn}. Rename {fqn} first."
            )


def _require_no_unlisted_duplicate(plan: Plan, stages: Stages) -> None:
    """A second row for a resource is an orphan, and the next deploy would delete the resource with it."""
    moves_by_instance = {change.identity.id: change for change in plan.changes if change.after and change.identity.id}
    listed_addresses = {address for change in plan.changes for address in (change.before, change.after)}
    for address, row in _list_rows(stages):
        if (change := moves_by_instance.get(row.instance_id or "")) and address not in listed_addresses:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{address} is a second row for {change.before or change.after} ({change.identity}), and a deploy "
                "would delete the resource as an orphan. List the row in `formerly` or in `forget`.",
            )


def _require_no_remaining_content_owner(plan: Plan, stages: Stages) -> None:
    """Refuse a plan that takes a container out of a stage and leaves there a row that would empty it."""
    departing_stacks = index_destination_stacks(plan)
    containers = {}
    for change in plan.changes:
        if change.before in departing_stacks and (attribute := _NAME_ATTRIBUTES.get(change.identity.type)):
            source = change.source
            if name := _get_attribute(stages[source.stack].rows[source.address], attribute):
                containers[source.stack, change.identity.type, name] = source
    for address, row in _list_rows(stages) if containers else ():
        rule, fqn = _CONTENT_RULES.get(row.summary.resource_type), address.address
        if rule is None or address in departing_stacks or not rule.is_enabled(row):
            continue
        if container := containers.get((address.stack, rule.container_type, _get_attribute(row, rule.name_attribute))):
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{container} would leave its stage while {fqn} ({row.summary.resource_type}) stays. A deploy that "
                f"deletes or replaces {fqn} would delete contents of {container.address}. "
                f"Move {fqn} too, or list it in `forget`.",
            )


def _get_attribute(row: Row, name: str) -> bytes:
    return bytes(row.decode_attributes().get(name, b""))


def _list_removed_dependencies(plan: Plan, stages: Stages) -> Iterator[Dependency]:
    destination_stacks = index_destination_stacks(plan)
    for stack in sorted({address.stack for address in destination_stacks}):
        edges = ((dependent, fqn) for fqn, row in stages[stack].rows.items() for dependent in row.dependents)
        yield from find_removed_dependencies(stack, edges, destination_stacks)


def _list_encryption_warnings(moves: Sequence[Change], stages: Stages) -> Iterator[str]:
    destinations = {
        change.destination.stack
        for change in moves
        if change.is_cross_stack and stages[change.source.stack].rows[change.source.address].encryption_header
    }
    if unencrypted := sorted(stack for stack in destinations if stages[stack].sealed_row is None):
        yield (
            f"Sealed rows move to {format_list(unencrypted)}, which has no sealed row. Its program must use the same "
            "state encryption as the source's, or it cannot read the stage."
        )


def _list_deploy_warnings(moves: Sequence[Change]) -> Iterator[str]:
    resource_moves = [change for change in moves if change.identity.id]
    destinations = {change.after for change in moves}
    if vacated_addresses := [change.source.address for change in resource_moves if change.before not in destinations]:
        yield (
            f"Deploy once before the program gives a vacated id ({format_list(vacated_addresses)}) to a new resource. "
            "Until then the tags of the moved resource name that id, and the new resource could adopt it."
        )
    if any(change.is_cross_stack for change in resource_moves):
        yield (
            "Change both programs before deploying either. The destination must deploy to the same account "
            "and region, and register the providers of what it gains. No guard stops the source's old program: it "
            "can adopt a moved resource, which its new program then deletes. Gate deploys with `stateshift status`."
        )
