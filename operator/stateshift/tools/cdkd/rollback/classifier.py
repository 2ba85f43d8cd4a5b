"""The rollback actions, and the rules that select one for a journal entry. The first matching rule applies."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from msgspec.structs import replace

from stateshift.tools.cdkd.rollback.journal import JournalEntry, Segment
from stateshift.tools.cdkd.rollback.resources import Resource, is_json_equal, list_changed_keys


class Action(StrEnum):
    # These change AWS and the state.
    DELETE = "delete"
    SNAPSHOT_DELETE = "snapshot-delete"
    REVERT = "revert"
    FAILED_REVERT = "failed-revert"
    RECREATE = "recreate"
    READOPT = "readopt"
    READOPT_OR_RECREATE = "readopt-or-recreate"
    # These change only the state.
    ORPHAN = "orphan"
    RETAIN = "retain"
    SHARED = "shared"
    # These are skipped, because no change is needed.
    ALREADY_DONE = "already-done"
    IMPORTED = "imported"
    FAILED_LEFT = "failed-left"
    FAILED_NO_CHANGE = "failed-no-change"
    # These end with a warning, because no rollback is possible.
    UNRECOVERABLE = "unrecoverable"
    MISMATCH = "mismatch"
    ABSENT = "absent"
    FAILED_NO_ID = "failed-no-id"
    # These fail and keep the journal, because the rollback is unsafe or unsupported.
    REFUSED = "refused"
    SNAPSHOT_REFUSED = "snapshot-refused"
    HELD_BACK = "held-back"


DELETE_ACTIONS = frozenset({Action.DELETE, Action.SNAPSHOT_DELETE})
REVERT_ACTIONS = frozenset({Action.REVERT, Action.FAILED_REVERT})
REPLACEMENT_ACTIONS = frozenset({Action.RECREATE, Action.READOPT, Action.READOPT_OR_RECREATE})
AWS_ACTIONS = DELETE_ACTIONS | REVERT_ACTIONS | REPLACEMENT_ACTIONS
STATE_ONLY_ACTIONS = frozenset({Action.ORPHAN, Action.RETAIN, Action.SHARED})
WARNING_ACTIONS = frozenset({Action.UNRECOVERABLE, Action.MISMATCH, Action.ABSENT, Action.FAILED_NO_ID})
FAILURE_ACTIONS = frozenset({Action.REFUSED, Action.SNAPSHOT_REFUSED, Action.HELD_BACK})

CleanupPolicy = Literal["delete", "snapshot", "keep"]
"""What happens to the new resource when a replacement is rolled back."""

_KNOWN_POLICIES = (None, "Delete", "Retain", "RetainExceptOnCreate", "Snapshot")
_NO_RECORD_NOTE = "The state has no record of the resource, so the resource is not changed."
_ID_MISMATCH_NOTE = "The state now tracks a different resource under this logical id. Neither resource is changed."
_NO_PREVIOUS_NOTE = "The journal has no previous properties for the resource. Deploy the old code to restore them."


@dataclass(frozen=True)
class Step:
    """The action that rolls back one journal entry."""

    entry: JournalEntry
    action: Action
    note: str = ""
    resource: Resource | None = None
    """The resource as the deploy left it in AWS. Set for every action that changes the resource."""
    cleanup_policy: CleanupPolicy = "delete"

    @property
    def deployed(self) -> Resource:
        assert self.resource
        return self.resource

    @property
    def previous(self) -> Resource:
        assert self.entry.previous
        return self.entry.previous


@dataclass(frozen=True)
class RollbackOptions:
    orphan: Collection[str] = ()
    revert_failed: bool = False
    skip_final_snapshot: bool = False


@dataclass(frozen=True)
class Classifier:
    segment: Segment
    options: RollbackOptions
    has_modern_schema: bool
    claimed_keys: Collection[str] = ()
    """The keys of failed creates whose resource may belong to another record, stack or deploy."""

    def classify_entry(self, entry: JournalEntry, current: Resource | None) -> Step:
        """Return the step for `entry`. `current` is the state's record with the same logical id."""
        if entry.is_failed:
            return self._classify_failed(entry, current)
        if entry.fields.change_type == "DELETE":
            return Step(entry, Action.UNRECOVERABLE, "The deploy deleted the resource, which cannot be restored.")
        if entry.address in self.options.orphan:
            return _classify_orphan(entry, current)
        if step := _classify_unparsed(entry) or self._classify_imported(entry):
            return step
        if entry.is_create:
            return self._classify_create(entry, current)
        if entry.previous is None or current is None:
            return Step(entry, Action.ABSENT, _NO_RECORD_NOTE if entry.previous else _NO_PREVIOUS_NOTE)
        if _is_replacement(entry):
            return self._classify_replacement(entry, entry.previous, current)
        return _classify_update(entry, entry.previous, current)

    def _classify_imported(self, entry: JournalEntry) -> Step | None:
        fields = entry.fields
        for imported in self.segment.header.imported_resources:
            if imported.logical_id == entry.address:
                if (imported.physical_id, imported.resource_type) != (fields.physical_id, fields.resource_type):
                    return Step(entry, Action.MISMATCH, "`cdkd import` assigned this logical id to another resource.")
                if _is_replacement(entry) and (_is_old_resource_retained(entry) or fields.old_resource_may_survive):
                    return Step(entry, Action.MISMATCH, "The new resource was imported. The old one may remain in AWS.")
                return Step(entry, Action.IMPORTED, "`cdkd import` adopted the resource after the deploy.")
        return None

    def _classify_create(self, entry: JournalEntry, current: Resource | None) -> Step:
        fields = entry.fields
        if current is None:
            return Step(entry, Action.ALREADY_DONE)
        if fields.physical_id not in (None, "", current.id) or fields.resource_type != current.type:
            return Step(entry, Action.MISMATCH, _ID_MISMATCH_NOTE)
        if not fields.physical_id and current.deletion_policy != "Retain":
            return Step(entry, Action.ABSENT, "The journal entry has no physical id, so the resource is not changed.")
        properties = entry.get_sent_properties(current.properties)
        provisioned_by = current.provisioned_by or fields.provisioned_by
        return self._classify_delete(entry, replace(current, properties=properties, provisioned_by=provisioned_by))

    def _classify_delete(self, entry: JournalEntry, deployed: Resource, note: str = "") -> Step:
        policy = deployed.deletion_policy
        if policy not in _KNOWN_POLICIES:
            return Step(entry, Action.REFUSED, "This release does not support the resource's DeletionPolicy.", deployed)
        if policy == "Retain":
            return Step(entry, Action.RETAIN, "The DeletionPolicy is Retain, so the resource stays in AWS.", deployed)
        if policy is None and self.has_modern_schema and _has_default_snapshot_policy(deployed):
            policy = "Snapshot"
        needs_snapshot = policy == "Snapshot" and not self.options.skip_final_snapshot
        return Step(entry, Action.SNAPSHOT_DELETE if needs_snapshot else Action.DELETE, note, deployed)

    def _classify_replacement(self, entry: JournalEntry, previous: Resource, current: Resource) -> Step:
        fields = entry.fields
        if fields.previous_resource_type not in (None, previous.type):
            return Step(entry, Action.REFUSED, "The journal entry has two different types for the old resource.")
        if _is_restored(entry, previous, current):
            return Step(entry, Action.ALREADY_DONE)
        if (current.id, current.type) != (fields.physical_id, fields.resource_type):
            if is_json_equal(current.properties, previous.properties):
                return Step(entry, Action.ALREADY_DONE)
            return Step(entry, Action.MISMATCH, _ID_MISMATCH_NOTE)
        deployed_resource = replace(current, provisioned_by=current.provisioned_by or fields.provisioned_by)
        cleanup_policy = self._get_cleanup_policy(current)
        if cleanup_policy == "keep" and fields.old_deleted_before_create:
            note = "Restoring the old resource requires deleting the new resource, whose UpdateReplacePolicy is Retain."
            return Step(entry, Action.REFUSED, note, deployed_resource)
        if fields.old_resource_may_survive:
            action = Action.READOPT_OR_RECREATE
        else:
            action = Action.READOPT if _is_old_resource_retained(entry) else Action.RECREATE
        return Step(entry, action, "", deployed_resource, cleanup_policy)

    def _get_cleanup_policy(self, current: Resource) -> CleanupPolicy:
        policy = current.update_replace_policy
        if policy not in _KNOWN_POLICIES or (policy == "Retain" and self.has_modern_schema):
            return "keep"
        return "snapshot" if policy == "Snapshot" and not self.options.skip_final_snapshot else "delete"

    def _classify_failed(self, entry: JournalEntry, current: Resource | None) -> Step:
        fields = entry.fields
        has_leaked_resource = entry.is_create and fields.physical_id and fields.physical_id_recovered_from_error
        # An unknown field may also indicate a leaked resource.
        if (has_leaked_resource or entry.parse_error) and entry.address in self.options.orphan:
            return Step(entry, Action.FAILED_LEFT, "Any resource that the failed operation created stays in AWS.")
        if step := _classify_unparsed(entry):
            return step
        if has_leaked_resource:
            return self._classify_imported(entry) or self._classify_leaked(entry)
        if not self.options.revert_failed:
            note = "The operation failed and is not reverted."
            if fields.change_type == "UPDATE":
                note += " A later run cannot revert the update: see `revertFailed`."
            return Step(entry, Action.FAILED_LEFT, note)
        if fields.change_type == "DELETE":
            return Step(entry, Action.FAILED_NO_CHANGE, "The delete failed, so the resource still exists.")
        if step := self._classify_imported(entry):
            return step
        classify = self._classify_failed_create if entry.is_create else _classify_failed_update
        return classify(entry, current)

    def _classify_leaked(self, entry: JournalEntry) -> Step:
        note = "The create failed but left a resource in AWS."
        if entry.key in self.claimed_keys:
            return Step(entry, Action.MISMATCH, f"{note} Another record or stack may own that resource now.")
        if entry.fields.replaced_resource_deleted:
            note += " The old resource was already deleted: deploy again to create it."
        return self._classify_delete(entry, entry.to_resource(), note)

    def _classify_failed_create(self, entry: JournalEntry, current: Resource | None) -> Step:
        fields = entry.fields
        if not fields.physical_id:
            return Step(entry, Action.FAILED_NO_ID, "The create failed without an id. Check AWS for a leaked resource.")
        if fields.physical_id_recovered_from_error is False:
            return Step(entry, Action.MISMATCH, "A later deploy may own the resource, so the resource is not changed.")
        if current is None or (current.id != fields.physical_id and not self.has_modern_schema):
            return Step(entry, Action.FAILED_NO_CHANGE)
        return self._classify_create(entry, current)


def _classify_unparsed(entry: JournalEntry) -> Step | None:
    if not entry.parse_error:
        return None
    return Step(entry, Action.REFUSED, f"This release cannot parse the journal entry ({entry.parse_error}).")


def _classify_orphan(entry: JournalEntry, current: Resource | None) -> Step:
    if not entry.is_create:
        hint = " Reverted dependents may refer to the old resource: orphan them too." if _is_replacement(entry) else ""
        return Step(entry, Action.ORPHAN, f"The resource keeps its deployed properties.{hint}")
    if current and entry.fields.physical_id not in (None, current.id):
        return Step(entry, Action.ORPHAN, "The state keeps its record, which now tracks a different resource.")
    return Step(entry, Action.ORPHAN, "The resource stays in AWS and is removed from the state.", current)


def _classify_update(entry: JournalEntry, previous: Resource, current: Resource) -> Step:
    if is_json_equal(current.properties, previous.properties):
        return Step(entry, Action.ALREADY_DONE)
    if current.id not in (entry.fields.physical_id, previous.id) or current.type != previous.type:
        return Step(entry, Action.MISMATCH, _ID_MISMATCH_NOTE)
    return Step(entry, Action.REVERT, "", replace(current, provisioned_by=entry.fields.provisioned_by))


def _classify_failed_update(entry: JournalEntry, current: Resource | None) -> Step:
    fields, previous = entry.fields, entry.previous
    if current is None or previous is None:
        return Step(entry, Action.ABSENT, _NO_PREVIOUS_NOTE if current else _NO_RECORD_NOTE)
    if fields.old_deleted_before_create or fields.replacement_orphaned == "delete-first":
        return Step(entry, Action.UNRECOVERABLE, "A failed replacement deleted the resource. Deploy again.")
    if fields.replacement_orphaned:
        return Step(entry, Action.FAILED_NO_CHANGE, "The replacement failed, and the old resource is unchanged.")
    if not fields.resource_type == previous.type == (fields.previous_resource_type or previous.type):
        return Step(entry, Action.MISMATCH, "The deploy was changing the resource type, which no update can revert.")
    if current.id != previous.id:
        return Step(entry, Action.MISMATCH, _ID_MISMATCH_NOTE)
    properties = entry.get_sent_properties(current.properties)
    deployed = replace(current, properties=properties, provisioned_by=fields.provisioned_by or current.provisioned_by)
    return Step(entry, Action.FAILED_REVERT, "", deployed)


def _is_replacement(entry: JournalEntry) -> bool:
    fields, previous = entry.fields, entry.previous
    if previous is None:
        return False
    if {previous.type, fields.previous_resource_type or previous.type} != {fields.resource_type}:
        return True
    if fields.physical_id in (None, previous.id):
        return fields.old_deleted_before_create
    return fields.was_replaced is not False


def _is_restored(entry: JournalEntry, previous: Resource, current: Resource) -> bool:
    if (current.id, current.type) != (previous.id, previous.type):
        return False
    if (entry.fields.physical_id, entry.fields.resource_type) != (previous.id, previous.type):
        return True
    # The old and the new resource have the same id, so only the changed properties distinguish them.
    changed_names = list_changed_keys(previous.properties, entry.get_sent_properties(current.properties))
    return all(is_json_equal(current.properties.get(name), previous.properties.get(name)) for name in changed_names)


def _is_old_resource_retained(entry: JournalEntry) -> bool:
    if entry.fields.old_resource_retained is not None:
        return entry.fields.old_resource_retained
    has_retain_policy = entry.previous is not None and entry.previous.update_replace_policy == "Retain"
    return has_retain_policy and not entry.fields.old_deleted_before_create


def _has_default_snapshot_policy(resource: Resource) -> bool:
    is_standalone = resource.type == "AWS::RDS::DBInstance" and "DBClusterIdentifier" not in resource.properties
    return is_standalone or resource.type == "AWS::RDS::DBCluster"
