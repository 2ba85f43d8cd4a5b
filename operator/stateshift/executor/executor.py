"""One run from start to end: open, lock, read, plan, commit, write, close.

An error before the commit aborts the run: its locks are released and its name stays unused. After the commit the run
only rolls forward, and releases no lock until it has an outcome.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from stateshift.api.reasons import Reason, Step
from stateshift.core.changes import Plan, Stack
from stateshift.core.concurrency import run_concurrently
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.json_codec import NestingLimitError
from stateshift.core.locks import LockHeldError
from stateshift.core.text import format_list
from stateshift.executor import apply
from stateshift.executor.attempt import Attempt, RunHooks, clear_pending_markers
from stateshift.executor.guard_removal import GuardRemoval, resume_removal, select_removable, start_removal
from stateshift.executor.job import Job, PreparedPlan, RunRequest
from stateshift.executor.record import BaseState, Commit, Outcome, Record
from stateshift.executor.record_store import VersionedRecord
from stateshift.executor.recovery import Recovery, plan_recovery
from stateshift.executor.result import RunPhase, RunResult, summarize_plan
from stateshift.executor.state_set import ReadCache, StateSet
from stateshift.executor.verification import complete_fresh_result, verify_run

Replayer = Callable[[Attempt, bool], Outcome]
"""Applies an attempt's `replay` plan, with its stacks locked and read. The second argument is True on a resume."""


class Executor:
    """Serves one call for one run. A method that returns a `RunResult` raises only if it made no attempt."""

    def __init__(
        self, state_set: StateSet, request: RunRequest, replayer: Replayer, hooks: RunHooks, read_cache: ReadCache
    ) -> None:
        self.state_set = state_set
        self._request = request
        self._run = request.run
        self._replayer = replayer
        self._hooks = hooks
        self._read_cache = read_cache
        self._stored: VersionedRecord | None = None

    def load_record(self, *, prefetch_store_id: bool = False) -> Record | None:
        """Read the run's record, on which the other methods act. A new run also needs the store's id."""
        records, expected_id = self.state_set.records, self._request.expected_store_id
        load = partial(records.load, self._run, self._request.stacks)
        self._stored = run_concurrently(records.read_store_id, load) if prefetch_store_id else load()
        if expected_id:
            store_id = (self._stored and self._stored.record.store_id) or records.read_store_id()
            if (actual_id := store_id and records.qualify_store_id(store_id)) != expected_id:
                raise TerminalError(
                    Reason.WRONG_STORE,
                    f"{self._run} began in the store with id {expected_id}, but StateStore {self.state_set.store_name} "
                    f"now resolves to {records.store_id_uri}, with {f'id {actual_id}' if actual_id else 'no id'}. "
                    "Restore the store's bucket, prefix, region and endpoint.",
                )
        return self._stored.record if self._stored else None

    def start(self, job: Job) -> RunResult:
        """Plan and apply a run that has not committed."""
        try:
            stacks = job.list_stacks()
            self._hooks.before_read([self.state_set.get_state_uri(stack) for stack in stacks])
            self._finish_predecessor(job)
            self.state_set.require_distinct(stacks)
            if not self._is_open:
                self._run_preflight_checks(job, stacks)
        except RunError as error:
            return self.abort(error)
        return self._make_attempt(partial(self._plan_and_apply, job), stacks)

    def abort(self, error: RunError) -> RunResult:
        """Report `error` for a run that has not committed, and close its record if an earlier attempt left it open."""
        return RunResult.from_error(self._run, error, is_open=self._is_open and bool(self.resume().is_open))

    def preview(self, job: Job) -> RunResult:
        """Return the plan that a run that has not committed would have now. Takes no lock and writes nothing."""
        plan = self._plan_without_locks(job, self._read_cache)
        message = f"{self._run} has not run. Its plan: {summarize_plan(plan)}."
        return RunResult(self._run, RunPhase.STALLED, Reason.NOT_APPLIED, message, plan, (Step.PLANNED,))

    def resume(self) -> RunResult:
        """Finish a committed run from its record alone, abort any other open run, and verify a finished run."""
        if not self._is_open:
            return self.get_result()
        if commit := self._record.commit:
            self._hooks.before_read([base.uri for base in commit.base_states])
        return self._make_attempt(self._roll_forward)

    def get_result(self) -> RunResult:
        """Return the result of a committed run, as its record and the current states show it."""
        return verify_run(
            self.state_set, self._record, self._to_result(self._record), self._read_cache, self._request.refactor_spec
        )

    def remove_guards(self, removal: GuardRemoval) -> RunResult | None:
        """Remove guards of a finished run. Returns None, having taken no lock, if the states hold none of them."""
        record, commit = self._record, self._record.commit
        assert commit
        if not (changes := removal.list_candidates(self.state_set, record)):
            return None
        self.state_set.require_as_committed(commit)
        if not select_removable(record, changes, self._read_cache.read_states(self.state_set, commit.plan.stacks)):
            return None
        self._hooks.before_read([base.uri for base in commit.base_states])
        return self._make_attempt(partial(start_removal, changes=changes))

    @property
    def _record(self) -> Record:
        assert self._stored
        return self._stored.record

    @property
    def _is_open(self) -> bool:
        return self._stored is not None and self._stored.record.is_open

    def _to_result(self, record: Record) -> RunResult:
        result = RunResult.from_record(record, self._request.spec_digest)
        return (
            replace(result, store_id=self.state_set.records.qualify_store_id(record.store_id))
            if record.store_id
            else result
        )

    def _make_attempt(self, operation: Callable[[Attempt], None], stacks: Iterable[Stack] = ()) -> RunResult:
        was_open, was_committed = self._is_open, bool(self._stored and self._record.commit)
        self._read_cache.clear()
        try:
            attempt = Attempt(self.state_set, self._run, self._stored, stacks, self._hooks)
        except RunError as error:
            return RunResult.from_error(self._run, error, is_open=was_open or not isinstance(error, TerminalError))
        try:
            with attempt.renew_locks():
                operation(attempt)
            attempt.close()
            self._stored = attempt.stored
            result = (
                self.get_result()
                if was_committed
                else complete_fresh_result(self._record, self._to_result(self._record), self.state_set.states)
            )
        except RunError as error:
            result = self._handle_error(attempt, error)
        except Exception:  # A bug must not keep deploys out of a state that the run has not written.
            self._handle_error(attempt, TerminalError(Reason.INTERNAL_ERROR, "stateshift failed unexpectedly."))
            raise
        return replace(result, attempt=attempt.record.attempt, is_resumed=was_open)

    def _plan_and_apply(self, job: Job, attempt: Attempt) -> None:
        self.state_set.states.clear()
        attempt.lock_and_read(job.list_stacks())
        prepared_plan, recovery = self._create_plan(job, attempt.lock_and_read)
        self._require_approval(prepared_plan.plan)
        recovery.apply(attempt)
        attempt.save_commit(self._create_commit(attempt, prepared_plan))
        self._apply_commit(attempt, prepared_plan)

    def _roll_forward(self, attempt: Attempt) -> None:
        record = attempt.record
        if record.commit is None:
            raise TerminalError(
                Reason.NOT_APPLIED,
                f"{record.run} had not committed to a plan, so it has been withdrawn. Apply its manifest to run it.",
            )
        self.state_set.require_as_committed(record.commit)
        if record.outcome is None:
            self.state_set.states.clear()
            attempt.lock_and_read(record.commit.base_stacks)
            self._apply_commit(attempt, None)
        elif record.unguarding:
            resume_removal(attempt)

    def _apply_commit(self, attempt: Attempt, prepared: PreparedPlan | None) -> None:
        """Only the attempt that committed has `prepared`. A later attempt has only the record."""
        plan = attempt.commit.plan
        attempt.complete_step(Step.PLANNED)
        if plan.method == "replay":
            attempt.save_outcome(self._replayer(attempt, prepared is None))
        else:
            apply.apply_plan(attempt, prepared)
            attempt.save_outcome(Outcome(Reason.APPLIED, f"Applied: {summarize_plan(plan)}."))

    def _handle_error(self, attempt: Attempt, error: RunError) -> RunResult:
        record = attempt.record
        with suppress(RunError):
            if not attempt.may_have_committed:
                attempt.close(Outcome(error.reason, error.message))
            elif (latest_record := self.state_set.records.read(record.run)) and not latest_record.is_open:
                # A later attempt has finished, perhaps before this one set a pending marker or took a lock.
                if record.commit:
                    clear_pending_markers(self.state_set, record)
                attempt.release_locks()
        result = RunResult.from_error(record.run, error, is_open=attempt.record.is_open)
        if record.commit is None:
            return result
        if isinstance(error, TerminalError) and record.outcome is None:
            command = f"stateshift abandon {record.run.qualified_name}"
            hint = f"The run keeps its locks and pending markers until it can continue, or you run `{command}`."
            result = replace(result, message=f"{error.message} {hint}")
        steps = attempt.steps or [Step.PLANNED]
        return replace(result, plan=record.commit.plan, steps=steps, progress=record.progress, is_committed=True)

    def _load_open_predecessor(self, job: Job) -> VersionedRecord | None:
        run = job.get_predecessor()
        stored = self.state_set.records.load(run) if run else None
        return stored if stored and stored.record.is_open and stored.record.commit else None

    def _finish_predecessor(self, job: Job) -> None:
        if stored := self._load_open_predecessor(job):
            if (
                self._request.approval.depends_on_plan
            ):  # Finishing the predecessor writes, so it needs the approval too.
                self._require_approval(self._plan_without_locks(job, ReadCache()))
            request = RunRequest(stored.record.run)
            executor = Executor(self.state_set, request, self._replayer, RunHooks(), self._read_cache)
            executor._stored = stored
            if (result := executor.resume()).is_open:
                raise result.to_error(f"{result.run} must finish first.")

    def _run_preflight_checks(self, job: Job, stacks: Iterable[Stack]) -> None:
        """Raise without writing a record or a lock if an attempt would only abort."""
        is_retry = self._stored is not None
        for stack in stacks if is_retry else ():
            locker = self.state_set.get_backend(stack).locker
            lock_info = locker.get_lock_info(stack.name)
            if lock_info and not lock_info.is_expired and not (lock_info.token and lock_info.token.run == self._run):
                raise LockHeldError(locker.get_lock_uri(stack.name), lock_info)
        if is_retry or self._request.approval.depends_on_plan:
            self._require_approval(self._plan_without_locks(job, ReadCache()))

    def _plan_without_locks(self, job: Job, read_cache: ReadCache) -> Plan:
        def read_states(stacks: Iterable[Stack]) -> None:
            self.state_set.states |= read_cache.read_states(self.state_set, stacks)

        self.state_set.require_distinct(job.list_stacks(), read_only=True)
        self.state_set.states.clear()
        read_states(job.list_stacks())
        if stored := self._load_open_predecessor(job):
            return self._plan_after(stored.record, job)
        return self._create_plan(job, read_states)[0].plan

    def _plan_after(self, predecessor: Record, job: Job) -> Plan:
        """Plan on the states as the open run `predecessor` will leave them, so that an approval stays valid."""
        run = predecessor.run
        try:
            writes = apply.prepare_pending_writes(self.state_set, predecessor)
        except TerminalError as error:
            hint = f"Run `stateshift resume {run.qualified_name}`."
            raise TerminalError(error.reason, f"{run} must finish first. {error.message} {hint}") from None
        plan = job.create_plan(self.state_set.states | {write.stack: write.state for write in writes}).plan
        return plan.with_appended(warnings=(f"{run} is still open, and will be finished first.",))

    def _create_plan(self, job: Job, read_states: Callable[[Iterable[Stack]], None]) -> tuple[PreparedPlan, Recovery]:
        try:
            recovery = plan_recovery(self.state_set, read_states, finish_moves=job.finishes_interrupted_moves)
            prepared = job.create_plan(self.state_set.states | {write.stack: write.state for write in recovery.writes})
        except RecursionError:
            raise NestingLimitError(f"A value in {format_list(sorted(self.state_set.states))}") from None
        return replace(prepared, plan=recovery.add_to_plan(prepared.plan)), recovery

    def _create_commit(self, attempt: Attempt, prepared: PreparedPlan) -> Commit:
        plan, state_set = prepared.plan, self.state_set
        # Old versions may expire, so each state that an undo will have to read is copied.
        copied_stacks = {change.source.stack for change in plan.changes if change.after is None}
        copied_stacks |= {edge.dependent.stack for edge in plan.removed_dependencies}
        written_stacks = {write.stack for write in prepared.writes} | plan.stacks
        base_states = []
        for index, stack in enumerate(sorted(written_stacks if plan.method == "edit" else state_set.states)):
            state, force_copy = state_set.states[stack], stack in copied_stacks or plan.method == "rewrite"
            snapshot = attempt.save_snapshot(stack, state, str(index), force_copy=force_copy) if state.version else None
            store_id = state_set.get_records(stack.store).ensure_store_id() if stack.store else attempt.record.store_id
            base_states.append(BaseState(stack, state_set.get_state_uri(stack), state.version, snapshot, store_id))
        result = None
        if plan.method == "rewrite" and prepared.writes:
            (write,) = prepared.writes
            result = attempt.save_snapshot(write.stack, write.state, "result", force_copy=True)
        spec_digest, stacks = self._request.spec_digest, tuple(sorted(state_set.states))
        assert spec_digest
        return Commit(spec_digest, datetime.now(UTC), plan, tuple(base_states), result, prepared.spec, stacks)

    def _require_approval(self, plan: Plan) -> None:
        approval = self._request.approval
        if not approval.allows_plan(plan):
            mismatch = f"The approved plan, {approval.plan_id}, is not the current plan. " if approval.plan_id else ""
            approval_reason = f"{plan.approval_reason} " if plan.approval_reason else ""
            raise TerminalError(
                Reason.AWAITING_APPROVAL,
                f"{mismatch}{approval_reason}Nothing has been written. Review the plan ({summarize_plan(plan)}), "
                f"then set `spec.approvedPlan: {plan.id}` or run `stateshift approve {self._run.name}`.",
                plan,
            )
