"""The job that plans a rollback. It reads the planner's inputs from AWS and the store, and validates them."""

import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stateshift.api.reasons import Reason
from stateshift.core.changes import Operation, Plan, ResourceIdentity, Stack
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import NestingLimitError
from stateshift.core.state_format import State
from stateshift.core.text import format_list
from stateshift.executor.job import Job, PreparedPlan
from stateshift.storage.aws import AwsAccount, translate_aws_errors
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.backend import CdkdStateClient
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.classifier import AWS_ACTIONS, FAILURE_ACTIONS, Action, RollbackOptions, Step
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.journal import Journal, JournalEntry
from stateshift.tools.cdkd.rollback.planner import Planner
from stateshift.tools.cdkd.rollback.providers import cloud_control, dispatch
from stateshift.tools.cdkd.rollback.resources import Resource, iter_strings
from stateshift.tools.cdkd.rollback.working_state import WorkingState, read_journal
from stateshift.tools.cdkd.state import CdkdState

_ACCOUNT_ID = re.compile(r"arn:[^:]*:[^:]*:[^:]*:(\d{12}):|https?://[^/]+/(\d{12})/")
_FLAG_KEYS = ("accountProven", "skipFinalSnapshot", "firstDeploy")  # In the order of the StoredOptions fields.
_CROSS_ACCOUNT_TYPES = {"AWS::SNS::Subscription"}  # A subscription's ARN contains the account of its topic.


class WrongAccountError(TerminalError):
    """The credentials are for another account, where a delete would find nothing or an unrelated resource."""

    def __init__(self, stack: Stack, expected_ids: Iterable[str], caller_id: str) -> None:
        self.expected_ids, self.caller_id = sorted(expected_ids), caller_id
        super().__init__(
            Reason.WRONG_ACCOUNT,
            f"{stack} has resources in the AWS account {format_list(self.expected_ids)}, but the credentials are for "
            f"{caller_id}. Set `deployCredentials`, or AWS_PROFILE on the command line, to the stack's account.",
        )


@dataclass(frozen=True)
class StoredOptions:
    """The options in a committed plan. Applying the plan uses these and ignores the manifest."""

    account_id: str
    is_account_verified: bool
    """Whether the state identifies `account_id`. If not, a resource that is not found may be in another account."""
    skip_final_snapshot: bool
    is_first_deploy: bool
    """Whether the stack had no state before the deploy. If so, a state that becomes empty is deleted."""

    @staticmethod
    def from_dict(stored: Mapping[str, str]) -> "StoredOptions":
        return StoredOptions(stored["account"], *(key in stored for key in _FLAG_KEYS))

    def to_dict(self) -> dict[str, str]:
        flags = zip(_FLAG_KEYS, (self.is_account_verified, self.skip_final_snapshot, self.is_first_deploy), strict=True)
        return {"account": self.account_id} | {key: "true" for key, is_set in flags if is_set}


class FailedDeployJob(Job):
    def __init__(self, client: CdkdStateClient, stack: Stack, options: RollbackOptions, account: AwsAccount) -> None:
        self._client = client
        self._stack = stack
        self._stack_name, self._region = names.split_stack_name(stack.name)
        self._options = options
        self._account = account

    def list_stacks(self) -> set[Stack]:
        return {self._stack}

    def create_plan(self, states: Mapping[Stack, State]) -> PreparedPlan:
        state = states[self._stack]
        assert isinstance(state, CdkdState)
        journal, working_state = self._load_journal(state), WorkingState(state)
        scope = ReferenceScope.from_state(state, self._region)
        self._require_known_orphans(journal, working_state)
        is_account_verified = self._verify_account(journal, working_state)
        journal = self._resolve_pending_creates(journal, scope)
        try:
            planner = Planner(working_state, self._options, scope, self._read_external_ids(journal))
            segments = planner.plan_segments(journal)
        except RecursionError:
            raise NestingLimitError(state.location) from None
        steps = [step for segment in segments for step in segment]
        modified_resources = (step.deployed for step in steps if step.action in AWS_ACTIONS)
        if foreign_ids := _extract_account_ids(modified_resources) - {self._account_id}:
            raise WrongAccountError(self._stack, foreign_ids, self._account_id)
        skip_snapshot, is_first_deploy = self._options.skip_final_snapshot, journal.segments[0].header.initial_deploy
        options = StoredOptions(self._account_id, is_account_verified, skip_snapshot, is_first_deploy)
        stored, is_empty = options.to_dict(), working_state.is_empty
        assert state.journal
        plan = Plan(
            method="replay",
            operations=tuple(map(_to_operation, steps)),
            side_effects=tuple(self._iter_side_effects(options, is_state_empty=is_empty)),
            approval_inputs=(*sorted(stored.items()), ("region", self._region), ("empty", str(is_empty))),
            approval_digest=state.journal.etag,
            replay_options=stored,
            warnings=tuple(_iter_warnings(segments, options)),
        )
        return PreparedPlan(plan)

    @cached_property
    def _account_id(self) -> str:
        return get_caller_account_id(self._account, self._region)

    def _load_journal(self, state: CdkdState) -> Journal:
        journal = read_journal(self._client, state.journal)
        if state.blob is None or not journal.segments:
            raise TerminalError(
                Reason.NOTHING_TO_REVERT,
                f"{self._stack} has no {'state' if state.blob is None else 'rollback journal'}, so there is no failed "
                "deploy to revert. `stateshift rollback` lists the stacks that have a journal.",
            )
        if {journal.region or self._region, state.metadata.region or self._region} != {self._region}:
            problem = f"records a region other than {self._region}"
        elif journal.stack_name not in (None, self._stack_name):
            problem = f"has the journal of a stack other than {self._stack_name}"
        elif any(segment.header.reason == "nested-pending-parent" for segment in journal.segments):
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"{self._stack} is a nested stack and rolls back with its parent. Run `cdkd rollback` on the parent.",
            )
        else:
            return journal
        raise TerminalError(Reason.WRONG_STORE, f"{state.location} {problem}. Move the files to their original keys.")

    def _require_known_orphans(self, journal: Journal, state: WorkingState) -> None:
        """Reject a misspelled `orphan` item, because the rollback would delete the resource that it should keep."""
        addresses = {entry.address for entry in journal.iter_entries()}
        if unknown := [name for name in self._options.orphan if name not in addresses and name not in state.records]:
            raise TerminalError(
                Reason.ADDRESS_NOT_FOUND,
                f"`orphan` lists {format_list(unknown)}, which is not in the journal or the state of {self._stack}. "
                f"Use a logical id from the journal: {format_list(sorted(addresses), 20)}.",
            )

    def _verify_account(self, journal: Journal, state: WorkingState) -> bool:
        """Raise WrongAccountError on a mismatch. Return False if no record or bucket name identifies the account."""
        previous_records = (entry.previous for entry in journal.iter_entries() if entry.previous)
        roles = (Resource("AWS::IAM::Role", segment.header.role_arn or "") for segment in journal.segments)
        account_ids = _extract_account_ids([*state.records.values(), *previous_records]) or _extract_account_ids(roles)
        if account_ids and self._account_id not in account_ids:
            raise WrongAccountError(self._stack, account_ids, self._account_id)
        return bool(account_ids) or f"//cdkd-state-{self._account_id}" in self._client.get_state_uri(self._stack.name)

    def _resolve_pending_creates(self, journal: Journal, scope: ReferenceScope) -> Journal:
        """Look up each Cloud Control create that the deploy stopped waiting for, because it may have succeeded."""
        aws = AwsClient(self._account, self._account_id, scope, threading.Event())
        segments = [
            replace(segment, failed=[self._resolve_pending_create(entry, aws) for entry in segment.failed])
            for segment in journal.segments
        ]
        return replace(journal, segments=segments)

    def _resolve_pending_create(self, entry: JournalEntry, aws: AwsClient) -> JournalEntry:
        request = entry.fields.pending_cloud_control_request
        if request is None or entry.address in self._options.orphan:
            return entry
        try:
            event = cloud_control.get_request_status(aws, request.request_token)
        except OperationError:
            event = {}
        if event.get("OperationStatus") == "SUCCESS" and event.get("Identifier"):
            return entry.with_created_id(event["Identifier"])
        if event.get("OperationStatus") in ("FAILED", "CANCEL_COMPLETE"):
            return entry
        raise TerminalError(
            Reason.UNFINISHED_DEPLOY,
            f"The result of the Cloud Control request {request.request_token}, which creates {entry.address}, is "
            f"unknown. Retry after the request finishes, or add {entry.address} to `orphan`.",
        )

    def _read_external_ids(self, journal: Journal) -> set[tuple[str, str]]:
        """Read the other stacks' resource ids, but only if a create may have adopted or leaked one of them."""
        creates = [entry.fields for entry in journal.iter_entries() if entry.is_create]
        has_leaked_resource = any(fields.physical_id_recovered_from_error for fields in creates)
        if not (has_leaked_resource or any(dispatch.can_adopt_existing(fields.resource_type) for fields in creates)):
            return set()

        def read_physical_ids(stack_name: str) -> list[tuple[str, str]]:
            try:
                typed_ids = WorkingState(self._client.read(stack_name)).list_physical_ids()
            except TerminalError:
                if has_leaked_resource:
                    raise
                return []  # Otherwise one unreadable state would block the rollback of almost every other stack.
            is_same_region = names.split_stack_name(stack_name)[1] == self._region
            return [(type, id) for type, id in typed_ids if is_same_region or not dispatch.can_adopt_existing(type)]

        stack_names = [name for name in self._client.list_stacks_with_file("state.json") if name != self._stack.name]
        return {typed_id for typed_ids in map_concurrently(read_physical_ids, stack_names) for typed_id in typed_ids}

    def _iter_side_effects(self, options: StoredOptions, *, is_state_empty: bool) -> Iterator[str]:
        yield f"Changes resources in the AWS account {options.account_id}, in {self._region}."
        if options.skip_final_snapshot:
            yield "Takes no final snapshots."
        if options.is_first_deploy and is_state_empty:
            yield f"Deletes the state of {self._stack}: the failed deploy was its first."


def get_caller_account_id(account: AwsAccount, region: str) -> str:
    with translate_aws_errors("the deploy credentials' account"):
        return str(account.get_client("sts", region).get_caller_identity()["Account"])


def _extract_account_ids(resources: Iterable[Resource]) -> set[str]:
    """Return the account ids in the physical ids and ARNs of `resources`."""
    identifiers = [
        [resource.id, resource.attributes.get("Arn"), resource.attributes.get("ARN")]
        for resource in resources
        if resource.type not in _CROSS_ACCOUNT_TYPES
    ]
    return {match[1] or match[2] for match in map(_ACCOUNT_ID.match, iter_strings(identifiers)) if match}


def _to_operation(step: Step) -> Operation:
    fields, previous = step.entry.fields, step.entry.previous
    resource = Resource(fields.resource_type, fields.physical_id or (previous.id if previous else ""))
    identity = ResourceIdentity(resource.type, dispatch.format_id(resource) or None)
    return Operation(step.entry.address, identity, step.action.value, step.note, step.entry.key)


def _iter_warnings(segments: Sequence[Sequence[Step]], options: StoredOptions) -> Iterator[str]:
    """Summarize the most important notes, because the status may list only the first operations."""
    steps = [step for segment in segments for step in segment]
    steps_by_template = {
        "Cannot be restored: {}.": [step for step in steps if step.action is Action.UNRECOVERABLE],
        "Will be re-created empty: {}.": [
            step for step in steps if step.action is Action.RECREATE and dispatch.is_stateful(step.previous)
        ],
        "Will be refused, so the run will end Partial: {}. Use `orphan` to skip these resources.": [
            step for step in steps if step.action in FAILURE_ACTIONS - {Action.HELD_BACK}
        ],
    }
    for template, matching_steps in steps_by_template.items():
        if matching_steps:
            yield template.format(format_list((step.entry.address for step in matching_steps), 20))
    if any(step.action in FAILURE_ACTIONS for segment in segments[:-1] for step in segment):
        yield "Earlier failed deploys are not rolled back until the later ones are completely rolled back."
    if not options.is_account_verified:
        yield f"No record names an AWS account. Check that the stack is in {options.account_id}."
