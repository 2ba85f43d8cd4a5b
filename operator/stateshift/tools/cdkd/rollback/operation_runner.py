"""Runs one operation of a rollback. The entry is classified again, and only the approved action is executed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

import msgspec

from stateshift.core.changes import Operation
from stateshift.core.text import format_list
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.classifier import (
    AWS_ACTIONS,
    DELETE_ACTIONS,
    FAILURE_ACTIONS,
    REVERT_ACTIONS,
    STATE_ONLY_ACTIONS,
    WARNING_ACTIONS,
    Action,
    Classifier,
    CleanupPolicy,
    RollbackOptions,
    Step,
)
from stateshift.tools.cdkd.rollback.errors import AwsApiError, AwsTransportError, OperationError
from stateshift.tools.cdkd.rollback.job import StoredOptions
from stateshift.tools.cdkd.rollback.journal import JournalEntry, Segment
from stateshift.tools.cdkd.rollback.planner import ClaimIndex, FailedDependencies
from stateshift.tools.cdkd.rollback.providers import dispatch
from stateshift.tools.cdkd.rollback.resources import Resource, iter_strings
from stateshift.tools.cdkd.rollback.working_state import OperationStatus, ProgressWriter
from stateshift.tools.common.timestamps import to_millis

OperationResult = tuple[OperationStatus, str]
"""The final status, and a note that replaces the planned note unless it is empty."""

_DONE: OperationResult = OperationStatus.DONE, ""
_MAX_DEPLOY_MILLIS = 24 * 3600 * 1000  # The journal records when a deploy failed, but not when it started.
_BOTH_DELETED_NOTE = "Neither the old nor the new resource exists now: deploy again to create the resource."


@dataclass(frozen=True)
class RollbackContext:
    """The values that all operations of one attempt share."""

    operations: Sequence[Operation]
    writer: ProgressWriter
    aws: AwsClient
    options: StoredOptions
    committed_at: datetime


@dataclass(frozen=True)
class OperationRunner:
    context: RollbackContext
    segment: Segment
    index: int
    entry: JournalEntry
    failures: FailedDependencies
    get_claim_index: Callable[[], ClaimIndex]
    """Called on demand, because building the index reads every record and few updates need it."""

    def run(self) -> OperationResult | None:
        """Return the result, or None if `run_delete_phase` must follow. Raise OperationError on failure."""
        action = Action(self.context.operations[self.index].action)
        if action in FAILURE_ACTIONS:
            return OperationStatus.FAILED, ""
        if action not in AWS_ACTIONS | STATE_ONLY_ACTIONS:
            return OperationStatus.WARNING if action in WARNING_ACTIONS else OperationStatus.SKIPPED, ""
        step = self._build_step(action)
        if step is None:
            return _DONE
        if blocking_reason := self.failures.get_blocking_reason(step):
            raise OperationError(blocking_reason)
        if action in AWS_ACTIONS:
            self.context.writer.verify_lock()
        return self._execute_step(step)

    def run_delete_phase(self) -> OperationResult | None:
        """Run the operation in the segment's last phase, after the operations of all its dependents have finished."""
        return self.run()

    def _build_step(self, action: Action) -> Step | None:
        """Return None if an earlier attempt completed the step and saved the state, but not the run record."""
        state, address = self.context.writer.working_state, self.entry.address
        orphan = [address] if action is Action.ORPHAN else []
        skip_snapshot = self.context.options.skip_final_snapshot
        options = RollbackOptions(orphan, revert_failed=True, skip_final_snapshot=skip_snapshot)
        classifier = Classifier(self.segment, options, state.has_modern_schema)
        step = classifier.classify_entry(self.entry, state.records.get(address))
        if step.action in (Action.ALREADY_DONE, Action.FAILED_NO_CHANGE):
            return None
        if step.action is not action and not (action is Action.SHARED and step.action in DELETE_ACTIONS):
            raise OperationError("The state record does not match the plan, so the resource is not changed.")
        return replace(step, action=action)

    def _execute_step(self, step: Step) -> OperationResult | None:
        if step.action in DELETE_ACTIONS and (warning := self._delete_created_resource(step)):
            return OperationStatus.WARNING, warning
        if step.action in REVERT_ACTIONS:
            aws = self._get_client(step.previous)
            dispatch.update_resource(aws, step.deployed, step.previous, is_failed=self.entry.is_failed)
            self._rewrite_attachments(self._list_overlapping_attachments(step.deployed))
        self.context.writer.apply_step(step)
        return _DONE

    def _delete_created_resource(self, step: Step) -> str | None:
        """Return a warning if the resource is not known to be deleted."""
        resource, aws = step.deployed, self._get_client(step.deployed)
        failed_at = min(self.segment.header.timestamp, to_millis(self.context.committed_at))
        if self.entry.is_name_reuse_possible and dispatch.is_created_after(aws, resource, failed_at):
            return "The resource with this name was created after the deploy, so it is not deleted."
        may_be_adopted = dispatch.can_adopt_existing(resource.type)
        if may_be_adopted and dispatch.is_created_before(aws, resource, failed_at - _MAX_DEPLOY_MILLIS):
            raise OperationError(
                "The resource is over a day older than the deploy, so the deploy adopted it and did not create it. "
                "Add the logical id to `orphan` to keep the resource, or delete the resource manually."
            )
        overlapping = self._list_overlapping_attachments(resource)
        did_exist = self._delete_resource(resource, overlapping, take_snapshot=step.action is Action.SNAPSHOT_DELETE)
        is_reliable = self.context.options.is_account_verified and not dispatch.uses_inferred_identifier(resource)
        if not (did_exist or is_reliable):
            return "AWS did not find the resource, which does not prove that it was deleted. The state record is kept."
        return None

    def _delete_resource(self, resource: Resource, overlapping: Sequence[Resource], *, take_snapshot: bool) -> bool:
        did_exist, claims = True, {claim for record in overlapping for claim in dispatch.list_claims(record)}
        # An attachment that `overlapping` covers completely is only overwritten, so that its targets never lack one.
        if not (claims and claims.issuperset(dispatch.list_claims(resource))):
            snapshot_time = self.context.committed_at if take_snapshot else None
            did_exist = dispatch.delete_resource(self._get_client(resource), resource, snapshot_time)
        self._rewrite_attachments(overlapping)
        return did_exist

    def _list_overlapping_attachments(self, resource: Resource, *, include_own_address: bool = False) -> list[Resource]:
        """Return the remaining records that write a policy to one of the targets of `resource`."""
        owners = self.get_claim_index().find_owners(resource) if dispatch.is_attachment(resource) else {}
        return [record for address, record in owners.items() if include_own_address or address != self.entry.address]

    def _rewrite_attachments(self, attachments: Sequence[Resource]) -> None:
        for attachment in attachments:
            dispatch.create_resource(self._get_client(attachment), attachment)

    def _get_client(self, resource: Resource) -> AwsClient:
        token = f"{self.context.aws.idempotency_token}-{self.index}"
        return replace(self.context.aws, idempotency_token=token, provenance=resource.reference_provenance)


class ReplacementCheckpoint(msgspec.Struct, frozen=True):
    """The progress of a replacement's rollback. It is saved before each request that must not be sent twice.

    The state loses the new resource's record during the rollback, so the fields that its delete needs are stored here.
    The stages are:

        adopting   The old resource still exists and is being added to the state.
        clearing   The new resource has the old resource's name and is being deleted.
        creating   The name was free, so a resource that has the name now was created by this run.
        restored   The state tracks the old resource. The cleanup of the new resource is pending.
    """

    stage: Literal["adopting", "clearing", "creating", "restored"] = msgspec.field(name="stage")
    cleanup_policy: CleanupPolicy = msgspec.field(name="disposal")
    provisioned_by: str | None = msgspec.field(name="route")
    dependencies: list[str] = msgspec.field(name="needs")
    is_new_deleted: bool = msgspec.field(name="cleared", default=False)
    """Whether the new resource was already deleted to free its name."""
    prior_version_id: str | None = msgspec.field(name="newest", default=None)
    """For a versioned type, the newest version that this run did not create."""
    id_map: dict[str, str] = msgspec.field(name="swaps", default_factory=dict)
    """Maps the previous id and ARNs of a re-created resource to its current id and ARNs."""

    @staticmethod
    def from_dict(stored: Mapping[str, str]) -> "ReplacementCheckpoint | None":
        return msgspec.json.decode(stored["replacement"], type=ReplacementCheckpoint) if stored else None

    def to_dict(self) -> dict[str, str]:
        return {"replacement": msgspec.json.encode(self).decode()}

    def get_new_resource(self, entry: JournalEntry) -> Resource:
        new = entry.to_resource()
        return msgspec.structs.replace(new, provisioned_by=self.provisioned_by, stored_dependencies=self.dependencies)


class ReplacementRunner(OperationRunner):
    """Rolls back a replacement. `run` restores the old resource, and `run_delete_phase` cleans up the new resource."""

    def run(self) -> OperationResult | None:
        checkpoint = self._checkpoint
        return None if checkpoint and checkpoint.stage == "restored" else super().run()

    def run_delete_phase(self) -> OperationResult:
        checkpoint = self._checkpoint
        assert checkpoint
        if checkpoint.is_new_deleted:
            return self._describe_restored(checkpoint.id_map)
        new = checkpoint.get_new_resource(self.entry)
        note = f"The old resource is restored. The new resource, {dispatch.format_id(new)}, stays in AWS untracked"
        if checkpoint.cleanup_policy == "keep":
            return OperationStatus.WARNING, f"{note}, because of its UpdateReplacePolicy."
        if dependents := self.failures.list_failed_dependents(self.entry.address):
            return OperationStatus.WARNING, f"{note}, because {format_list(dependents)} still depends on it."
        if not dispatch.is_attachment(new) and (owners := self.get_claim_index().find_owners(new)):
            return OperationStatus.WARNING, f"The new resource is not deleted, because {format_list(owners)} tracks it."
        try:
            self.context.writer.verify_lock()
            if not self._delete_new_resource(checkpoint) and dispatch.uses_inferred_identifier(new):
                return OperationStatus.WARNING, f"{note}, or was already deleted: AWS did not find it."
        except OperationError as error:
            return OperationStatus.WARNING, f"{note}. {error}"
        return self._describe_restored(checkpoint.id_map)

    @property
    def _checkpoint(self) -> ReplacementCheckpoint | None:
        return ReplacementCheckpoint.from_dict(self.context.writer.get_checkpoint(self.index))

    def _save_checkpoint(self, checkpoint: ReplacementCheckpoint, **fields: object) -> ReplacementCheckpoint:
        checkpoint = msgspec.structs.replace(checkpoint, **fields)
        self.context.writer.save_checkpoint(self.index, checkpoint.to_dict())
        return checkpoint

    def _build_step(self, action: Action) -> Step | None:
        if checkpoint := self._checkpoint:  # The step is partly applied, so the state cannot be used to classify it.
            return Step(self.entry, action, "", checkpoint.get_new_resource(self.entry), checkpoint.cleanup_policy)
        return super()._build_step(action)

    def _execute_step(self, step: Step) -> None:
        old, new, saved_checkpoint = step.previous, step.deployed, self._checkpoint
        initial = ReplacementCheckpoint("adopting", step.cleanup_policy, new.provisioned_by, new.dependencies)
        checkpoint = saved_checkpoint or initial
        if saved_checkpoint.stage == "adopting" if saved_checkpoint else self._can_readopt(step):
            checkpoint, restored_resource = self._save_checkpoint(checkpoint), old
        else:
            aws, created_id = self._get_client(old), None
            if checkpoint.stage == "creating":
                created_id = _find_created_id(aws, old, checkpoint)
            else:
                checkpoint = self._prepare_create(step, checkpoint)
            created_id = created_id or self._create_old_resource(aws, old, checkpoint)
            try:
                restored_resource = dispatch.configure_resource(aws, old, created_id)
            except OperationError as error:
                raise OperationError(f"{error} {_abort_create(aws, step, created_id, checkpoint)}") from None
        self.context.writer.apply_step(step, restored_resource)
        self._save_checkpoint(checkpoint, stage="restored", id_map=_build_id_map(old, restored_resource))

    def _can_readopt(self, step: Step) -> bool:
        old, fields = step.previous, self.entry.fields
        aws, old_id = self._get_client(old), dispatch.format_id(old)
        if step.action is Action.READOPT:
            # The new resource is about to be deleted, so verify that the old resource exists.
            if dispatch.can_check_existence(old) and not dispatch.is_present(aws, old):
                raise OperationError(f"The retained resource {old_id} no longer exists, so the new resource is kept.")
            return True
        if step.action is Action.RECREATE or not dispatch.is_present(aws, old):
            return False
        if fields.old_resource_may_survive == "unconfirmed":
            raise OperationError(f"The old resource {old_id} may have a delete in progress. Retry after it is deleted.")
        if fields.old_resource_identity and dispatch.is_created_after(aws, old, self.segment.header.timestamp):
            raise OperationError(f"{old_id} was created after the deploy, so it is not the old resource.")
        return True

    def _prepare_create(self, step: Step, checkpoint: ReplacementCheckpoint) -> ReplacementCheckpoint:
        """Delete the new resource if it conflicts with the old resource, and save the `creating` stage."""
        old, aws = step.previous, self._get_client(step.previous)
        dispatch.require_creatable(old)
        aws.resolve_secrets(old.properties)  # An unreadable secret must fail the step before anything is deleted.
        existing_id = dispatch.find_id_by_name(aws, old)
        prior_version_id, conflicting_id = (existing_id, None) if dispatch.is_versioned(old) else (None, existing_id)
        has_conflict = conflicting_id is not None
        if has_conflict and (conflicting_id, old.type) != (step.deployed.id, step.deployed.type):
            display_id = dispatch.format_id(Resource(old.type, str(conflicting_id)))
            raise OperationError(f"{display_id} has the old resource's name, but is not known to be the old resource.")
        if has_conflict or self.entry.fields.old_deleted_before_create or checkpoint.stage == "clearing":
            if step.cleanup_policy == "keep":
                raise OperationError("The new resource has the old resource's name, and UpdateReplacePolicy is Retain.")
            self._delete_new_resource(self._save_checkpoint(checkpoint, stage="clearing"))
            self.context.writer.remove_record(self.entry.address)
            checkpoint = msgspec.structs.replace(checkpoint, is_new_deleted=True)
        return self._save_checkpoint(checkpoint, stage="creating", prior_version_id=prior_version_id)

    def _create_old_resource(self, aws: AwsClient, old: Resource, checkpoint: ReplacementCheckpoint) -> str:
        self.context.writer.verify_lock()
        try:
            return dispatch.create_resource(aws, old)
        except OperationError as error:
            may_exist = isinstance(error, AwsTransportError) or (isinstance(error, AwsApiError) and error.was_retried)
            if may_exist and (created_id := _find_created_id(aws, old, checkpoint)):
                return created_id
            raise OperationError(f"{error} {_BOTH_DELETED_NOTE}" if checkpoint.is_new_deleted else str(error)) from None

    def _delete_new_resource(self, checkpoint: ReplacementCheckpoint) -> bool:
        new = checkpoint.get_new_resource(self.entry)
        overlapping = self._list_overlapping_attachments(new, include_own_address=checkpoint.stage == "restored")
        take_snapshot = checkpoint.cleanup_policy == "snapshot" and dispatch.can_snapshot(new, is_replacement=True)
        return self._delete_resource(new, overlapping, take_snapshot=take_snapshot)

    def _describe_restored(self, id_map: Mapping[str, str]) -> OperationResult:
        """Report a changed physical id. A dependent that has no journal entry may still refer to the previous id."""
        if not id_map:
            return _DONE
        records = dict(self.context.writer.working_state.records)
        stale = [
            address
            for address, record in records.items()
            if self.entry.address in record.dependencies and id_map.keys() & set(iter_strings(record.properties))
        ]
        note = f"The resource is restored as {dispatch.format_id(records[self.entry.address])}."
        if stale:
            return OperationStatus.WARNING, f"{note} {format_list(stale)} still refers to the old id: deploy again."
        return OperationStatus.DONE, note


def _find_created_id(aws: AwsClient, old: Resource, checkpoint: ReplacementCheckpoint) -> str | None:
    """Return the id of the resource that an earlier create request of this run created, if there is one."""
    existing_id = None if dispatch.has_idempotent_create(old) else dispatch.find_id_by_name(aws, old)
    return None if existing_id == checkpoint.prior_version_id else existing_id


def _abort_create(aws: AwsClient, step: Step, created_id: str, checkpoint: ReplacementCheckpoint) -> str:
    """Delete an empty, partly configured resource, whose name would block a retry. Return a note about the result."""
    created = step.previous.with_fields(physicalId=created_id)
    with suppress(OperationError):
        if checkpoint.is_new_deleted or created_id != step.deployed.id:
            dispatch.delete_resource(aws, created)
        return _BOTH_DELETED_NOTE if checkpoint.is_new_deleted else "The new resource is kept."
    return f"The resource was re-created as {dispatch.format_id(created)}, which no state tracks: delete it manually."


def _build_id_map(old: Resource, restored: Resource) -> dict[str, str]:
    arn_map = {
        arn: new_arn
        for name, arn in old.attributes.items()
        if isinstance(arn, str) and arn.startswith("arn:") and isinstance(new_arn := restored.attributes.get(name), str)
    }
    return {old_id: new_id for old_id, new_id in (arn_map | {old.id: restored.id}).items() if old_id != new_id}
