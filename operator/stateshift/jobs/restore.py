"""The job of `restore`, which writes an earlier version of a state as its newest version."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from stateshift.api.reasons import Reason, Step
from stateshift.api.rollback import Restore
from stateshift.core.changes import Change, Plan, ResourceIdentity, RunId, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.pending_writes import PreparedWrite
from stateshift.core.state_diff import IdentityIndex, diff_states
from stateshift.core.state_format import State, States
from stateshift.core.text import format_list
from stateshift.executor.job import Job, PreparedPlan
from stateshift.executor.run_history import RunHistory, TransferIndex
from stateshift.executor.state_set import StateSet


class RestoreJob(Job):
    def __init__(self, spec: Restore, state_set: StateSet) -> None:
        self._spec = spec
        self._state_set = state_set
        self._stack = state_set.resolve_stack(spec.stack)
        state_set.primary_backend.locker.require_lock_mode()

    def list_stacks(self) -> set[Stack]:
        return {self._stack}

    def create_plan(self, states: States) -> PreparedPlan:
        stack, current, backend = self._stack, states[self._stack], self._state_set.primary_backend
        history = RunHistory(self._state_set, stack)
        self._require_no_open_run(history)
        version_history = backend.require_history(stack.name)
        version, prior = version_history.find_version(stack.name, self._spec.version_id, self._spec.before)
        desired = self._state_set.format.restore_state(stack, current, prior)
        timestamp = f"{version.modified_at:%Y-%m-%d %H:%M:%S} UTC"
        if desired is None:
            return PreparedPlan(Plan(method="rewrite", skipped=(f"{stack} is already as it was at {timestamp}.",)))
        backend.states.validate_state(stack.name, desired)
        changes, is_unique = diff_states(stack, current, desired), IdentityIndex(current, desired).is_unique
        later_runs = history.list_runs_after(version, prior)
        identities = {change.identity for change in changes if not (change.before and change.after)}
        transfers = TransferIndex(history.all_runs, later_runs, identities, is_unique)
        _require_not_moved_away(changes, transfers, desired, is_unique)
        plan = Plan(
            changes,
            "rewrite",
            side_effects=(f"Replaces {stack} with its version {version.id} of {timestamp}.",),
            approval_inputs=(("restore", stack.name, version.id),),
            approval_digest=current.version or "",  # A later deploy would be lost too, so it invalidates an approval.
            warnings=tuple(_describe_untracked(changes, transfers)),
            approval_reason=_describe_unreadable_stores(history),
        ).with_appended(warnings=("Only state changes. The cloud keeps the changes of later deploys.",))
        plan = add_reverted_runs(plan, *history.compare_reverted_runs(later_runs))
        return PreparedPlan(plan, [PreparedWrite(Step.REWRITTEN, stack, desired)])

    def _require_no_open_run(self, history: RunHistory) -> None:
        for run in history.runs:
            if run.stored.record.is_open:
                name = run.id.qualified_name
                raise TerminalError(
                    Reason.UNFINISHED_MOVE,
                    f"{run.id} is still open on {self._stack}. "
                    f"Run `stateshift resume {name}` or `stateshift abandon {name}` first.",
                )


def add_reverted_runs(plan: Plan, reverts: tuple[RunId, ...], reinstates: tuple[RunId, ...]) -> Plan:
    """Return `plan` with `reverts` and `reinstates`, an effect for each run, and an id that covers them."""
    side_effects = [f"Takes back {run}, which becomes Undone." for run in reverts]
    side_effects += [f"Brings back the result of {run}, which was Undone." for run in reinstates]
    inputs = [("reverts", run.kind, run.namespace, run.name) for run in reverts]
    inputs += [("reinstates", run.kind, run.namespace, run.name) for run in reinstates]
    plan = replace(plan, reverts=reverts, reinstates=reinstates)
    return plan.with_appended(side_effects=side_effects, approval_inputs=inputs)


def _require_not_moved_away(
    changes: Sequence[Change], transfers: TransferIndex, desired: State, is_unique: Callable[[ResourceIdentity], bool]
) -> None:
    """Refuse to restore an object that another state now tracks: a deploy of either state could destroy it."""
    restored_addresses = {change.destination.address for change in changes if change.before is None}
    addresses = {change.identity: change.destination.address for change in changes if change.before is None}
    for identity, transfer in transfers.list_departures():
        address = addresses.get(identity)
        if not is_unique(identity):
            if transfer.first_address is None:  # The object left before the version was written.
                continue
            # Otherwise the tool renamed the object in between, and any restored object may be that one.
            if desired.get_identity(transfer.first_address) == identity:
                address = transfer.first_address
        if address in restored_addresses:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"That version would bring back {address} ({identity}), which {transfer.run} has since "
                f"moved to {transfer.destination}. Undo that run first, or choose a later version.",
            )


def _describe_untracked(changes: Sequence[Change], transfers: TransferIndex) -> Iterator[str]:
    for change in changes:
        if change.after is None and (run := transfers.find_arrival(change.source.address, change.identity)):
            yield f"{change.before} was moved here by {run}. After this restore no state tracks it."


def _describe_unreadable_stores(history: RunHistory) -> str:
    if not history.errors:
        return ""
    return (
        "The records of a related store cannot be read, so the plan may omit runs that it reverts and objects "
        f"that moved there: {format_list((error.message for error in history.errors), 3)}"
    )
