"""The result of a run, and its plan as the resource's status and `-o json` show it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from stateshift.api.reasons import Reason, Step
from stateshift.api.status import PlanCounts, PlannedChange, PlannedOperation, PlanStatus
from stateshift.core.changes import Change, Operation, Plan, RunId, Stack
from stateshift.core.errors import RetryableError, RunError, TerminalError
from stateshift.core.text import format_count
from stateshift.executor.record import OperationProgress, Record


class RunPhase(Enum):
    SUCCEEDED = "Succeeded"
    """The new code is safe to deploy."""
    RETRYING = "Retrying"
    """The same request may succeed later."""
    STALLED = "Stalled"
    """A person must act."""


@dataclass(frozen=True)
class RunResult:
    run: RunId
    phase: RunPhase
    reason: Reason
    message: str
    plan: Plan | None = None
    steps: Sequence[Step] = ()
    """The completed steps."""
    progress: Mapping[int, OperationProgress] = field(default_factory=dict)
    is_open: bool | None = False
    """Whether the run may still hold locks or pending markers. None if its record could not be read."""
    is_committed: bool = False
    """Whether the run's name is used, and state may have been written."""
    attempt: int = 0
    """The number of the attempt that this call made, or 0 if it made none."""
    is_resumed: bool = False
    """Whether that attempt took over a run that an earlier attempt had left open."""
    is_deployed: bool | None = None
    """Whether deploys have cleared all the run's destroy guards. None if it has none, or is not Ready."""
    active_guard_count: int = 0
    """How many of the run's destroy guards are still in the state."""
    store_id: str | None = None
    """Identifies the store that holds the run's record. None if the run has no record there."""
    state_versions: Mapping[Stack, str | None] = field(default_factory=dict)
    """The version of each state against which this result was verified. Empty if no state can change it."""

    def to_error(self, prefix: str) -> RunError:
        """Return this result as the error of another run that depends on it. `prefix` precedes the message."""
        error_type = RetryableError if self.phase is RunPhase.RETRYING else TerminalError
        return error_type(self.reason, f"{prefix} {self.message}")

    @staticmethod
    def from_error(run: RunId, error: RunError, *, is_open: bool | None = None) -> "RunResult":
        phase = RunPhase.RETRYING if isinstance(error, RetryableError) else RunPhase.STALLED
        steps = (Step.PLANNED,) if error.reason is Reason.AWAITING_APPROVAL else ()
        return RunResult(run, phase, error.reason, error.message, error.plan, steps, is_open=is_open)

    @staticmethod
    def from_record(record: Record, spec_digest: str | None = None) -> "RunResult":
        """Describe a committed run. If `spec_digest` differs from the record's, the result is `NameSpent`."""
        commit, run = record.commit, record.run
        assert commit
        if spec_digest not in (None, commit.spec_digest):
            message = (
                f"{run} has already run with another spec, on {commit.committed_at:%Y-%m-%d}, and a name runs once. "
                "Restore that spec, and give the new spec a new name."
            )
            return RunResult(
                run, RunPhase.STALLED, Reason.NAME_SPENT, message, is_open=record.is_open, is_committed=True
            )
        phase, steps = RunPhase.STALLED, commit.plan.steps
        if record.is_open or record.outcome is None:
            phase, reason, steps = RunPhase.RETRYING, Reason.RUNNING, steps[:1]
            message = f"{run} has begun and not finished."
        elif record.undone_by:
            reason = Reason.UNDONE
            message = (
                f"{run} was undone by {record.undone_by}, so code that expects its result is not safe to deploy. "
                "Remove this manifest, or give it a new name to run it again. "
                "If that run was a restore, undoing it also brings the result back."
            )
        else:
            reason, message = record.outcome.reason, record.outcome.message
            if reason is Reason.APPLIED:
                phase = RunPhase.SUCCEEDED
            else:
                steps = steps[:1]
        return RunResult(run, phase, reason, message, commit.plan, steps, record.progress, record.is_open, True)


def build_plan_status(
    plan: Plan, progress: Mapping[int, OperationProgress] = {}, limit: int | None = None
) -> PlanStatus:
    """Return `plan` as status, with each list truncated to `limit` items."""
    warnings = (plan.approval_reason, *plan.warnings) if plan.approval_reason else plan.warnings
    counts = PlanCounts(
        changes=len(plan.changes),
        guards=len(plan.guarded_changes),
        operations=len(plan.operations),
        operationsEnded=sum(bool(step.outcome) for step in progress.values()),
        droppedReferences=len(plan.removed_dependencies),
        effects=len(plan.side_effects),
        skipped=len(plan.skipped),
        warnings=len(warnings),
    )
    return PlanStatus(
        id=plan.id,
        summary=summarize_plan(plan),
        counts=counts,
        changes=tuple(map(_to_planned_change, plan.changes[:limit])),
        operations=tuple(
            _to_planned_operation(operation, progress.get(index, OperationProgress()))
            for index, operation in enumerate(plan.operations[:limit])
        ),
        droppedReferences=tuple(map(str, plan.removed_dependencies[:limit])),
        effects=plan.side_effects[:limit],
        skipped=plan.skipped[:limit],
        warnings=warnings[:limit],
        hints=plan.hints[:limit],
    )


def describe_deployment(result: RunResult) -> str:
    """Return the message of the `Deployed` condition of a Ready run."""
    if result.is_deployed is None:
        return "The run has no destroy guards, so the state does not show whether matching code was deployed."
    if result.is_deployed:
        return "A deploy of matching code has cleared the run's destroy guards."
    return (
        f"The state still has {format_count(result.active_guard_count, 'destroy guard')} of this run. Deploy the "
        f"matching code, or remove the guards with `guard: false` or `stateshift unguard {result.run.qualified_name}`."
    )


def _to_planned_change(change: Change) -> PlannedChange:
    before, after = change.before, change.after
    return PlannedChange.model_validate(
        {"action": get_change_action(change), "type": change.identity.type, "id": change.identity.id}
        | ({"fromStack": str(before.stack), "from": before.address} if before else {})
        | ({"toStack": str(after.stack), "to": after.address} if after else {})
        | ({"guard": change.guard.kind} if change.guard else {})
    )


def _to_planned_operation(operation: Operation, progress: OperationProgress) -> PlannedOperation:
    return PlannedOperation(
        address=operation.address,
        type=operation.identity.type,
        id=operation.identity.id,
        action=operation.action,
        note=progress.note or operation.note or None,
        outcome=progress.outcome or None,
    )


ChangeAction = Literal["Rename", "Move", "Forget", "Add", "DropCopy", "Update"]

_ACTION_NOUNS: dict[ChangeAction, str] = {
    "Rename": "rename",
    "Move": "move",
    "Forget": "removal",
    "Add": "addition",
    "DropCopy": "leftover",
    "Update": "update",
}


def get_change_action(change: Change) -> ChangeAction:
    if change.is_duplicate:
        return "DropCopy"
    if change.after is None:
        return "Forget"
    if change.before is None:
        return "Add"
    if change.before == change.after:
        return "Update"
    return "Move" if change.is_cross_stack else "Rename"


def summarize_plan(plan: Plan) -> str:
    actions = Counter(map(get_change_action, plan.changes))
    counts = {noun: actions[name] for name, noun in _ACTION_NOUNS.items()} | {"operation": len(plan.operations)}
    if not any(counts.values()):
        counts = {"other change": len(plan.side_effects)}
    return ", ".join(format_count(count, noun) for noun, count in counts.items() if count) or "no changes"
