"""Applies a committed rollback plan, one journal segment at a time. A resumed attempt runs the same code."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from graphlib import TopologicalSorter

from stateshift.api.reasons import Reason, Step
from stateshift.core.changes import Operation, Stack
from stateshift.core.errors import RunError
from stateshift.core.text import format_count, format_list
from stateshift.executor.attempt import Attempt
from stateshift.executor.record import Outcome
from stateshift.storage.aws import AwsAccount
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.classifier import DELETE_ACTIONS, REPLACEMENT_ACTIONS, Action
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.job import StoredOptions, WrongAccountError, get_caller_account_id
from stateshift.tools.cdkd.rollback.journal import JournalEntry, get_segment_index
from stateshift.tools.cdkd.rollback.operation_runner import (
    OperationRunner,
    ReplacementCheckpoint,
    ReplacementRunner,
    RollbackContext,
)
from stateshift.tools.cdkd.rollback.planner import ClaimIndex, FailedDependencies, iter_deletion_levels
from stateshift.tools.cdkd.rollback.providers.dispatch import MALFORMED_RECORD_ERRORS
from stateshift.tools.cdkd.rollback.working_state import OperationStatus, ProgressWriter

_MAX_CONCURRENT_DELETES = 16
_PURGE_FAILED_MESSAGE = (
    "The bucket may still have old versions of the journal, which can contain secrets. "
    "Delete them, and allow s3:ListBucketVersions and s3:DeleteObjectVersion for later runs."
)


def apply_rollback(attempt: Attempt, account: AwsAccount, *, is_resumed: bool) -> Outcome:
    commit = attempt.commit
    stack, options = commit.base_states[0].stack, StoredOptions.from_dict(commit.plan.replay_options)
    region, operations = names.split_stack_name(stack.name)[1], commit.plan.operations
    if is_resumed and (caller_id := get_caller_account_id(account, region)) != options.account_id:
        raise WrongAccountError(stack, [options.account_id], caller_id)
    writer = ProgressWriter(attempt, stack)
    if _is_plan_stale(writer, operations):
        return Outcome(
            Reason.PARTIAL,
            f"cdkd deployed or rolled back {stack} after this run was interrupted, so this run makes no more changes. "
            "If the stack still has a journal, create a new StateRollback.",
        )
    scope, token = ReferenceScope.from_state(writer.state, region), f"stateshift-rollback-{attempt.record.uid}"
    cancel_event = attempt.hooks.cancel_event
    aws = AwsClient(account, options.account_id, scope, cancel_event, token, verify_lock=writer.verify_lock)
    try:
        _apply_segments(RollbackContext(operations, writer, aws, options, commit.committed_at))
    except RunError as error:
        if error.reason is Reason.INTERRUPTED:
            with suppress(RunError):
                writer.flush(force_record=True)
        raise
    writer.flush(force_record=True)
    if options.is_first_deploy and not writer.journal.segments and writer.working_state.is_empty:
        writer.delete_state()
    outcome = _build_outcome(stack, writer, operations)
    if not writer.journal.segments and not writer.purge_journal_versions():
        outcome = Outcome(outcome.reason, f"{outcome.message} {_PURGE_FAILED_MESSAGE}")
    if outcome.reason is Reason.APPLIED:
        attempt.complete_step(Step.REVERTED)
    return outcome


def _apply_segments(context: RollbackContext) -> None:
    writer = context.writer
    indexes_by_segment: dict[int, list[int]] = defaultdict(list)
    for index, operation in enumerate(context.operations):
        indexes_by_segment[get_segment_index(operation.journal_entry_key)].append(index)
    while writer.journal.segments:
        indexes = indexes_by_segment[writer.journal.segments[-1].index]
        _SegmentRunner(context, indexes).run()
        if any(writer.get_status(index) == OperationStatus.FAILED for index in indexes):
            return
        supersede = writer.working_state.has_modern_schema
        writer.write_journal(writer.journal.encode_without_newest_segment(supersede=supersede))


def _is_plan_stale(writer: ProgressWriter, operations: Sequence[Operation]) -> bool:
    """Return whether cdkd changed the stack. That requires the lock to expire or be forced between two attempts."""
    journal_keys = {entry.key for entry in writer.journal.iter_entries()}
    planned_keys = [operation.journal_entry_key for operation in operations]
    pending_keys = {key for index, key in enumerate(planned_keys) if not writer.get_status(index)}
    is_state_missing = writer.state.blob is None and bool(writer.journal.segments)
    return is_state_missing or not pending_keys <= journal_keys <= set(planned_keys)


def _build_outcome(stack: Stack, writer: ProgressWriter, operations: Sequence[Operation]) -> Outcome:
    addresses_by_status: dict[str, list[str]] = defaultdict(list)
    for index, operation in enumerate(operations):
        addresses_by_status[writer.get_status(index)].append(operation.address)
    summary = f"{format_count(len(addresses_by_status[OperationStatus.DONE]), 'operation')} reverted"
    if failed_ids := dict.fromkeys(addresses_by_status[OperationStatus.FAILED]):
        if unstarted_ids := addresses_by_status[""]:
            summary += f", {len(unstarted_ids)} not started"
        return Outcome(
            Reason.PARTIAL,
            f"{stack} is partly rolled back: {summary}, and {format_list(failed_ids)} failed. The journal is kept. "
            "Fix the cause in each operation's note or use `orphan`, then create a new StateRollback.",
        )
    if warned_ids := dict.fromkeys(addresses_by_status[OperationStatus.WARNING]):
        return Outcome(
            Reason.PARTIAL,
            f"{stack} is rolled back as far as possible: {summary}, with a warning for {format_list(warned_ids)}. "
            "The journal is deleted. Read each operation's note, then deploy the old code.",
        )
    return Outcome(Reason.APPLIED, f"Rolled back {stack}: {summary}.")


class _SegmentRunner:
    """Rolls back the journal's newest segment: failed entries and updates sequentially, then deletes concurrently."""

    def __init__(self, context: RollbackContext, operation_indexes: Sequence[int]) -> None:
        self._context, self._writer = context, context.writer
        self._segment = context.writer.journal.segments[-1]
        self._operations = {index: context.operations[index] for index in operation_indexes}
        self._entries = {entry.key: entry for entry in self._segment.entries}
        self._failures = FailedDependencies()
        self._id_maps: dict[str, Mapping[str, str]] = {}  # The old-to-new id map of each re-created resource.
        for index in sorted(context.writer.progress):
            self._track_progress(index)

    def run(self) -> None:
        pending = {
            index: self._entries[operation.journal_entry_key]
            for index, operation in self._operations.items()
            if not self._writer.get_status(index)
        }
        completed_entries = {index: entry for index, entry in pending.items() if not entry.is_failed}
        self._run_sequentially([index for index in pending if index not in completed_entries])
        self._remove_failed_entries()
        self._run_sequentially([index for index, entry in completed_entries.items() if not entry.is_create])
        self._run_deletes([index for index in completed_entries if not self._writer.get_status(index)])

    def _run_sequentially(self, indexes: Sequence[int]) -> None:
        for index in indexes:
            self._run_operation(index)
            self._writer.flush()

    def _remove_failed_entries(self) -> None:
        """Remove reverted failed entries. The state does not show the revert, so a later run would repeat it."""
        get_status, unreverted_statuses = self._writer.get_status, ("", OperationStatus.FAILED)
        operations = (item for index, item in self._operations.items() if get_status(index) not in unreverted_statuses)
        reverted_keys = {item.journal_entry_key for item in operations if item.action != Action.FAILED_LEFT}
        if any(entry.key in reverted_keys for entry in self._segment.failed):
            self._writer.write_journal(self._writer.journal.encode_without_failed_entries(reverted_keys))

    def _run_deletes(self, indexes: Sequence[int]) -> None:
        """Delete the resources that the deploy created, including the new resources of replacements."""
        claims = self._build_claim_index()
        nodes = {self._operations[index].address: index for index in indexes}
        graph = {index: [nodes[name] for name in self._get_dependencies(index) if name in nodes] for index in indexes}
        run_dependents_first(graph, lambda index: self._run_operation(index, claims), self._writer)

    def _run_operation(self, index: int, delete_phase_claims: ClaimIndex | None = None) -> None:
        self._context.aws.raise_if_cancelled()
        runner_class = ReplacementRunner if self._operations[index].action in REPLACEMENT_ACTIONS else OperationRunner
        get_claim_index = (lambda: delete_phase_claims) if delete_phase_claims else self._build_claim_index
        try:
            entry = self._get_entry(index)
            runner = runner_class(self._context, self._segment, index, entry, self._failures, get_claim_index)
            result = runner.run_delete_phase() if delete_phase_claims else runner.run()
        except OperationError as error:
            result = OperationStatus.FAILED, str(error)
        except MALFORMED_RECORD_ERRORS:
            result = OperationStatus.FAILED, "The state record or an AWS response does not match the type's schema."
        if result:
            self._writer.set_status(index, *result)
        self._track_progress(index)

    def _track_progress(self, index: int) -> None:
        """Record the operation's changed ids or its failure, which affect the later operations."""
        operation = self._context.operations[index]
        checkpoint = ReplacementCheckpoint.from_dict(self._writer.get_checkpoint(index))
        if checkpoint and (id_map := checkpoint.id_map):
            earlier_map = self._id_maps.get(operation.address, {})
            self._id_maps[operation.address] = {old: id_map.get(new, new) for old, new in earlier_map.items()} | id_map
        if self._writer.get_status(index) == OperationStatus.FAILED:
            self._failures.record_failure(operation.address, operation.action, self._get_dependencies(index))

    def _get_entry(self, index: int) -> JournalEntry:
        operation = self._operations[index]
        entry = self._entries[operation.journal_entry_key]
        if entry.fields.pending_cloud_control_request and operation.identity.id:
            return entry.with_created_id(operation.identity.id)
        addresses = [entry.address, *(entry.previous.dependencies if entry.previous else ())]
        id_map = {old: new for address in addresses for old, new in self._id_maps.get(address, {}).items()}
        return entry.with_mapped_ids(id_map)

    def _build_claim_index(self) -> ClaimIndex:
        """Index the records that this segment does not delete."""
        deleted = {operation.address for operation in self._operations.values() if operation.action in DELETE_ACTIONS}
        return ClaimIndex(self._writer.working_state.iter_records_except(deleted))

    def _get_dependencies(self, index: int) -> list[str]:
        """Return the dependencies of the resource as the deploy left it."""
        if checkpoint := ReplacementCheckpoint.from_dict(self._writer.get_checkpoint(index)):
            return checkpoint.dependencies
        record = self._writer.working_state.records.get(self._context.operations[index].address)
        return record.dependencies if record else []


def run_dependents_first(
    graph: Mapping[int, Collection[int]], run_operation: Callable[[int], None], writer: ProgressWriter
) -> None:
    """Run the nodes of `graph` concurrently, each after its dependents, while one more thread flushes `writer`.

    After an exception no further node starts. The first exception is raised when the running nodes have finished.
    """
    sorter = _create_sorter(graph)
    ready: list[int] = []
    running: dict[Future[None], int] = {}
    flush: Future[None] | None = None
    errors: list[BaseException] = []
    with ThreadPoolExecutor(_MAX_CONCURRENT_DELETES + 1, thread_name_prefix="replay") as pool:
        while True:
            ready += sorter.get_ready()
            while ready and len(running) < _MAX_CONCURRENT_DELETES and not errors:
                index = ready.pop(0)
                running[pool.submit(run_operation, index)] = index
            if flush is None and writer.is_dirty and not errors:
                flush = pool.submit(writer.flush)
            if not running and flush is None:
                break
            for future in wait([*running, *filter(None, [flush])], return_when=FIRST_COMPLETED).done:
                errors += filter(None, [future.exception()])
                if future is flush:
                    flush = None
                else:
                    sorter.done(running.pop(future))
    if errors:
        raise errors[0]


def _create_sorter(graph: Mapping[int, Collection[int]]) -> TopologicalSorter[int]:
    """Return a prepared sorter that breaks each cycle at the same edge as the plan does."""
    depths = {node: depth for depth, level in enumerate(iter_deletion_levels(graph)) for node in level}
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(graph, ()))
    for node, dependencies in graph.items():
        for dependency in dependencies:
            if depths[node] < depths[dependency]:
                sorter.add(dependency, node)
    sorter.prepare()
    return sorter
