"""Computes and orders the steps of a rollback from a journal and a state. This module does no I/O."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stateshift.core.text import format_list
from stateshift.tools.cdkd.rollback.classifier import (
    DELETE_ACTIONS,
    FAILURE_ACTIONS,
    REPLACEMENT_ACTIONS,
    REVERT_ACTIONS,
    Action,
    Classifier,
    RollbackOptions,
    Step,
)
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.journal import Journal, JournalEntry, Segment
from stateshift.tools.cdkd.rollback.providers import dispatch
from stateshift.tools.cdkd.rollback.resources import Resource
from stateshift.tools.cdkd.rollback.working_state import WorkingState


class ClaimIndex:
    """Indexes state records by the AWS objects that they manage. See `dispatch.list_claims`."""

    def __init__(self, records: Iterable[tuple[str, Resource]]) -> None:
        self._records_by_claim: dict[str, dict[str, Resource]] = defaultdict(dict)
        for address, record in records:
            for claim in dispatch.list_claims(record):
                self._records_by_claim[claim][address] = record

    def find_owners(self, resource: Resource) -> dict[str, Resource]:
        """Return the records that share a claim with `resource`, by address."""
        matches = (self._records_by_claim.get(claim, {}) for claim in dispatch.list_claims(resource))
        return {address: record for records in matches for address, record in records.items()}


class FailedDependencies:
    """Tracks the failed operations of one segment, and the steps that those failures block."""

    def __init__(self) -> None:
        self._failed_dependents: dict[str, list[str]] = defaultdict(list)
        self._failed_replacements: set[str] = set()

    def record_failure(self, address: str, action: str, deployed_dependencies: Iterable[str]) -> None:
        for dependency in deployed_dependencies:
            self._failed_dependents[dependency].append(address)
        if action in REPLACEMENT_ACTIONS:
            self._failed_replacements.add(address)

    def list_failed_dependents(self, address: str) -> list[str]:
        return self._failed_dependents.get(address, [])

    def get_blocking_reason(self, step: Step) -> str | None:
        if step.action in DELETE_ACTIONS and (dependents := self.list_failed_dependents(step.entry.address)):
            return f"The resource is kept, because its dependent {format_list(dependents)} cannot be rolled back."
        if step.action in REVERT_ACTIONS | REPLACEMENT_ACTIONS and (
            unrestored := sorted(self._failed_replacements.intersection(step.previous.dependencies))
        ):
            return f"The resource is not reverted, because its dependency {format_list(unrestored)} is not restored."
        return None


@dataclass(frozen=True)
class Planner:
    working_state: WorkingState
    """`plan_segments` modifies this to the state that the rollback would produce."""
    options: RollbackOptions
    scope: ReferenceScope
    external_ids: Collection[tuple[str, str]] = ()
    """The type and the physical id of each resource that another stack tracks."""

    def plan_segments(self, journal: Journal) -> list[list[Step]]:
        """Return the steps of each segment, newest segment first."""
        owned_ids = {*self.external_ids, *self.working_state.list_physical_ids()}
        superseded_addresses: set[str] = set()
        segment_steps = []
        for segment in reversed(journal.segments):
            superseded_addresses.update(segment.header.superseded_logical_ids)
            claimed_keys = {
                entry.key
                for entry in segment.failed
                if entry.address in superseded_addresses or _get_typed_id(entry) in owned_ids
            }
            classifier = Classifier(segment, self.options, self.working_state.has_modern_schema, claimed_keys)
            segment_steps.append(list(self._plan_segment(classifier)))
            superseded_addresses.update(entry.address for entry in segment.entries)
            owned_ids.update(map(_get_typed_id, segment.entries))
        return segment_steps

    def _plan_segment(self, classifier: Classifier) -> Iterator[Step]:
        segment, state, failures = classifier.segment, self.working_state, FailedDependencies()

        def classify_entry(entry: JournalEntry) -> Step:
            return classifier.classify_entry(entry, state.records.get(entry.address))

        updates = [classify_entry(entry) for entry in segment.completed if not entry.is_create]
        for entry in [*reversed(segment.failed), *_sort_updates(updates)]:
            yield self._simulate_step(classify_entry(entry), failures)
        creates = _sort_creates([entry for entry in segment.completed if entry.is_create], state.records)
        deleted = {entry.address for entry in creates if classify_entry(entry).action in DELETE_ACTIONS}
        claims = ClaimIndex([*state.iter_records_except(deleted), *state.iter_detached(), *_iter_retained(segment)])
        for entry in creates:
            yield self._simulate_step(self._skip_delete_if_shared(classify_entry(entry), claims), failures)

    def _skip_delete_if_shared(self, step: Step, claims: ClaimIndex) -> Step:
        """Change a delete to SHARED if the create returned a resource that another record tracks or retained."""
        if step.action not in DELETE_ACTIONS or dispatch.is_attachment(step.deployed):
            return step
        resource = step.deployed
        owners = list(claims.find_owners(resource))
        if dispatch.can_adopt_existing(resource.type) and (resource.type, resource.id) in self.external_ids:
            owners.append("a record of another stack")
        note = f"The resource also belongs to {format_list(owners)} and stays in AWS. Only this record is removed."
        return replace(step, action=Action.SHARED, note=note) if owners else step

    def _simulate_step(self, step: Step, failures: FailedDependencies) -> Step:
        entry, intended_action = step.entry, step.action
        try:
            step = self._validate_step(step)
        except OperationError as error:
            step = replace(step, action=Action.REFUSED, note=str(error))
        if blocking_reason := failures.get_blocking_reason(step):
            step = replace(step, action=Action.HELD_BACK, note=blocking_reason)
        elif step.action in FAILURE_ACTIONS:
            step = replace(step, note=f"{step.note} {_get_skip_hint(entry)}")
        if step.action in FAILURE_ACTIONS:
            record = self.working_state.records.get(entry.address)
            failures.record_failure(entry.address, intended_action, record.dependencies if record else ())
        self.working_state.apply_step(step)
        return step

    def _validate_step(self, step: Step) -> Step:
        """Return `step` with its final action and note. Raise OperationError if no handler supports the step."""
        if step.action in DELETE_ACTIONS:
            return _validate_delete(step)
        if step.action in REVERT_ACTIONS:
            self.scope.require_resolvable(step.previous.properties, step.previous.reference_provenance)
            dispatch.require_updatable(step.deployed, step.previous, is_failed=step.entry.is_failed)
            generator = step.previous.properties.get("GenerateSecretString")
            if generator not in (None, step.deployed.properties.get("GenerateSecretString")):
                return replace(step, note="The secret will get a new random value.")
        return self._validate_replacement(step) if step.action in REPLACEMENT_ACTIONS else step

    def _validate_replacement(self, step: Step) -> Step:
        old, new = step.previous, step.deployed
        notes = [f"Restores {dispatch.format_id(old)}."]
        if step.action is Action.RECREATE:
            self.scope.require_resolvable(old.properties, old.reference_provenance)
            dispatch.require_creatable(old)
        if step.action is not Action.READOPT and dispatch.is_stateful(old):
            subject = "The old resource" if step.action is Action.RECREATE else "If the old resource was deleted, it"
            notes.append(f"{subject} will be re-created empty, with only the data in its template.")
        if step.cleanup_policy == "snapshot" and not dispatch.can_snapshot(new, is_replacement=True):
            step = replace(step, cleanup_policy="delete")
        if step.cleanup_policy == "keep":
            notes.append("The new resource stays in AWS, untracked, because of its UpdateReplacePolicy.")
        else:
            dispatch.require_deletable(new)
            data_loss = " with any data in it" if dispatch.is_stateful(new) else ""
            qualifier = " after a snapshot" if step.cleanup_policy == "snapshot" else data_loss
            notes.append(f"The new resource is deleted{qualifier}.")
        return replace(step, note=" ".join(notes))


def _validate_delete(step: Step) -> Step:
    entry, resource = step.entry, step.deployed
    dispatch.require_deletable(resource)
    if step.action is Action.SNAPSHOT_DELETE and not dispatch.can_snapshot(resource):
        note = "The DeletionPolicy is Snapshot, but no snapshot can be taken. `skipFinalSnapshot` deletes without one."
        return replace(step, action=Action.SNAPSHOT_REFUSED, note=note)
    if (
        entry.is_name_reuse_possible
        and entry.fields.created_resource_identity
        and not dispatch.has_creation_time(resource)
    ):
        note = "The failed create left a resource in AWS, but its name may have been reused. Check it, then delete it."
        return replace(step, action=Action.MISMATCH, note=note)
    if step.action is Action.DELETE and dispatch.is_stateful(resource):
        return replace(step, note=f"{step.note} Any data in the resource is lost.".strip())
    return step


def _get_skip_hint(entry: JournalEntry) -> str:
    if entry.is_failed and not (entry.parse_error or entry.fields.physical_id_recovered_from_error):
        return "Unset `revertFailed` to leave the resource unchanged."
    return "Add the logical id to `orphan` to leave the resource unchanged."


def _iter_retained(segment: Segment) -> Iterator[tuple[str, Resource]]:
    """Yield the resources that the deploy removed from the state and left in AWS."""
    for entry in segment.completed:
        is_delete = entry.fields.change_type == "DELETE"
        if is_delete and entry.previous and entry.previous.deletion_policy in ("Retain", "RetainExceptOnCreate"):
            yield entry.address, entry.previous


def _get_typed_id(entry: JournalEntry) -> tuple[str, str]:
    return entry.fields.resource_type, entry.fields.physical_id or ""


def _sort_updates(steps: Sequence[Step]) -> list[JournalEntry]:
    """Return the entries in reverse order, except that replacements and secrets precede their dependents."""
    prerequisites = {
        step.entry.address: step.entry
        for step in steps
        if step.action in REPLACEMENT_ACTIONS or step.entry.fields.resource_type == "AWS::SecretsManager::Secret"
    }
    sorted_entries: list[JournalEntry] = []
    visited_keys = set()
    stack = [(step.entry, False) for step in steps]
    while stack:
        entry, is_expanded = stack.pop()
        if is_expanded:
            sorted_entries.append(entry)
        elif entry.key not in visited_keys:
            visited_keys.add(entry.key)
            dependencies = entry.previous.dependencies if entry.previous else []
            stack += [(entry, True), *((prerequisites[name], False) for name in dependencies if name in prerequisites)]
    return sorted_entries


def _sort_creates(creates: Sequence[JournalEntry], records: Mapping[str, Resource]) -> list[JournalEntry]:
    indexes = {entry.address: index for index, entry in enumerate(creates)}
    dependencies = (records[entry.address].dependencies if entry.address in records else [] for entry in creates)
    graph = {index: [indexes[name] for name in names if name in indexes] for index, names in enumerate(dependencies)}
    return [creates[index] for level in iter_deletion_levels(graph) for index in level]


def iter_deletion_levels(graph: Mapping[int, Collection[int]]) -> Iterator[list[int]]:
    """Yield the nodes of `graph`, which maps each node to its dependencies, in reverse topological order.

    A level has the nodes with no remaining dependent, in input order. Nodes blocked by a cycle follow one at a time.
    """
    positions = {node: position for position, node in enumerate(graph)}
    edges = {node: {target for target in graph[node] if target in graph and target != node} for node in graph}
    dependent_counts = Counter(target for targets in edges.values() for target in targets)
    level = [node for node in graph if not dependent_counts[node]]
    while level:
        yield level
        targets = [target for node in level for target in edges.pop(node)]
        dependent_counts.subtract(targets)
        level = sorted({target for target in targets if not dependent_counts[target]}, key=positions.__getitem__)
    yield from ([node] for node in edges)
