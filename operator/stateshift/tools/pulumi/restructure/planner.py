"""Planning of a list of steps as one rewrite of the whole checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Entry, RefactorSpec
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import NestingLimitError
from stateshift.core.text import format_list
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.integrity import verify_integrity
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.restructure.migration import Migration, TargetNode
from stateshift.tools.pulumi.restructure.step import Step
from stateshift.tools.pulumi.urns import Urn, UrnPattern


def plan_restructure(spec: RefactorSpec, stack: Stack, state: Checkpoint) -> tuple[Plan, Checkpoint | None]:
    steps = [Step(index, step_spec) for index, step_spec in enumerate(spec.restructure)]
    verify_integrity(state)
    try:
        plan, result = _apply_steps(steps, stack, state)
        if result is state:
            return plan, None
        _require_idempotent(steps, stack, result)
    except RecursionError:
        raise NestingLimitError(state.location) from None
    # The plan shows no property, so the manifest's digest binds an approval to the edits.
    plan = replace(plan, approval_digest=spec.compute_digest())
    return plan.with_appended(warnings=state.list_secret_warnings()), result


class _AppliedStepDetector:
    """Infers from a state which steps have been applied, although the resources that they select no longer exist."""

    def __init__(self, state: Checkpoint, steps: Sequence[Step]) -> None:
        self._state = state
        self._urns_by_name: dict[str, list[Urn]] = defaultdict(list)
        for urn in map(Urn.parse, state.live_resources if steps else ()):
            self._urns_by_name[urn.name].append(urn)
        self.applied_steps = set(self._find_applied_steps(steps))

    def list_skip_warnings(self, step: Step) -> Iterator[str]:
        if missing_patterns := [pattern for pattern in step.predecessor_patterns if not self._list_matches(pattern)]:
            yield (
                f"{step.label} is skipped, because its results exist and these resources do not: "
                f"{format_list(missing_patterns)}. If the step has never run on this stack, check their spelling."
            )

    def _find_applied_steps(self, steps: Sequence[Step]) -> Iterator[Step]:
        """Accept a missing result if a later applied step has consumed it."""
        consumed_keys: set[tuple[str, str | None]] = set()
        produced_urns: set[Urn] = set()
        for step in reversed(steps):
            entries = step.entries.values()
            results = [(step.get_result_pattern(entry), self._list_results(step, entry)) for entry in entries]
            result_urns = produced_urns.union(*(urns for _, urns in results))
            predecessors = list(map(self._list_matches, step.predecessor_patterns))
            if (
                all(urns or (pattern.name, pattern.own_type) in consumed_keys for pattern, urns in results)
                and all(map(result_urns.issuperset, predecessors))
                # If every predecessor exists and the step adds nothing, only its edits show whether it was applied.
                and not (all(predecessors) and all(entry.from_ for entry in entries))
            ):
                produced_urns = result_urns
                consumed_keys.update((pattern.name, pattern.own_type) for pattern in step.predecessor_patterns)
                yield step

    def _list_matches(self, pattern: UrnPattern) -> list[Urn]:
        return [urn for urn in self._urns_by_name[pattern.name] if pattern.matches(urn)]

    def _list_results(self, step: Step, entry: Entry) -> list[Urn]:
        urns = self._list_matches(step.get_result_pattern(entry))
        if parent_key := entry.parent or entry.split_from:
            parent_urns = set(map(str, self._list_matches(step.get_result_pattern(step.entries[parent_key]))))
            return [urn for urn in urns if self._state.live_resources[str(urn)].parent in parent_urns]
        return urns


def _apply_steps(steps: Sequence[Step], stack: Stack, state: Checkpoint) -> tuple[Plan, Checkpoint]:
    plan, detector = Plan(method="rewrite"), _AppliedStepDetector(state, steps)
    for index, step in enumerate(steps):
        migration = None if step in detector.applied_steps else Migration(step, state)
        if migration is None or migration.is_noop:
            skipped_notes = (f"{stack} is already as {step.label} leaves it.",)
            plan = plan.with_appended(skipped=skipped_notes, warnings=tuple(detector.list_skip_warnings(step)))
            continue
        state = migration.apply_step()
        detector = _AppliedStepDetector(state, steps[index + 1 :])
        plan = replace(plan, changes=_compose_changes(plan.changes, _list_changes(stack, migration)))
        warnings = tuple(_list_absorption_warnings(migration))
        plan = plan.with_appended(side_effects=tuple(_render_migration(step, migration)), warnings=warnings)
    return plan, state


def _require_idempotent(steps: Sequence[Step], stack: Stack, result: Checkpoint) -> None:
    """Require that `steps`, applied to their own `result`, change nothing or are rejected."""
    try:
        _, second_result = _apply_steps(steps, stack, result)
    except TerminalError:
        return
    if second_result is not result:
        raise TerminalError(
            Reason.INVALID_SPEC,
            f"`restructure` would change {stack} again each time that it is applied. "
            "Add an `expect` that is true only before the first application.",
        )


def _compose_changes(first: Sequence[Change], second: Iterable[Change]) -> tuple[Change, ...]:
    """Combine a change from A to B in `first` and a change from B to C in `second` into one from A to C."""
    by_destination: dict[StackAddress | None, Change] = {change.after: change for change in first if change.after}
    composed = [
        replace(change, before=by_destination.pop(change.before).before) if change.before in by_destination else change
        for change in second
    ]
    removals = [change for change in first if change.after is None]
    return (*removals, *by_destination.values(), *(change for change in composed if change.before or change.after))


def _list_changes(stack: Stack, migration: Migration) -> Iterator[Change]:
    for node, resource in migration.new_resources.items():
        if node.source is None or node.source.urn != resource.urn or (node.entry and resource is not node.source):
            source = StackAddress(stack, node.source.urn) if node.source else None
            yield Change(source, StackAddress(stack, resource.urn), resource.identity)
        yield from (Change(StackAddress(stack, absorbed.urn), None, absorbed.identity) for absorbed in node.absorbed)


def _list_absorption_warnings(migration: Migration) -> Iterator[str]:
    """Warn because equal ids do not prove that two resources are one: an ECR repository and its policy share one."""
    return (
        f"The custom resource {absorbed.urn} (id {absorbed.identity.id}) is absorbed by {node.urn.short_address}. "
        "Any part of its cloud object that the absorbing resource does not manage is no longer tracked."
        for node in migration.tree.nodes
        for absorbed in node.absorbed
        if absorbed.custom
    )


def _render_migration(step: Step, migration: Migration) -> Iterator[str]:
    tree, new_resources = migration.tree, migration.new_resources
    before, after = list(tree.old_resources.values()), list(new_resources.values())
    if tree.old_root.is_root:  # The whole stack would hide the change, and any deploy would invalidate an approval.
        changed_nodes = [node for node, resource in new_resources.items() if node.entry or resource is not node.source]
        before = _select_with_ancestors({old.urn for node in changed_nodes for old in node.predecessors}, before)
        after = _select_with_ancestors({str(node.urn) for node in changed_nodes}, after)
    notes = {old.urn: f"absorbed by {node.urn.short_address}" for node in tree.nodes for old in node.absorbed}
    yield f"Before {step.label}:"
    yield from _render_tree(before, notes)
    yield f"After {step.label}:"
    yield from _render_tree(after, {str(node.urn): _describe_source(node) for node in tree.nodes})


def _describe_source(node: TargetNode) -> str:
    if node.source:
        old_address = Urn.parse(node.source.urn).short_address
        return "" if old_address == node.urn.short_address else f"was {old_address}"
    return f"split from {node.split_from.urn.short_address}" if node.split_from else "new"


def _select_with_ancestors(urns: set[str], resources: Sequence[Resource]) -> list[Resource]:
    selected_urns = {resources[0].urn, *urns}
    for resource in reversed(resources):
        if resource.urn in selected_urns and resource.parent:
            selected_urns.add(resource.parent)
    return [resource for resource in resources if resource.urn in selected_urns]


def _render_tree(resources: Sequence[Resource], notes_by_urn: Mapping[str, str]) -> Iterator[str]:
    """Yield one line for each of `resources`, of which the first is the root."""
    children = defaultdict(list)
    for resource in resources[1:]:
        children[resource.parent].append(resource)
    pending = [(resources[0], "  ", "  ")]
    while pending:
        resource, prefix, indent = pending.pop()
        note = f"  ({notes_by_urn[resource.urn]})" if notes_by_urn.get(resource.urn) else ""
        yield f"{prefix}{Urn.parse(resource.urn).short_address}{note}"
        for index, child in enumerate(reversed(children[resource.urn])):
            pending.append((child, indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   ")))
