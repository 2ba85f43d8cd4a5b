"""The job of `undo`, which applies the inverse of a run to the current state, from the run's record alone."""

from dataclasses import replace
from functools import cache

from stateshift.api.reasons import Reason, Step
from stateshift.api.rollback import Undo
from stateshift.core.changes import Plan, RunId, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.pending_writes import PreparedWrite
from stateshift.core.state_diff import diff_states
from stateshift.core.state_format import GuardPolicy, PriorStateLoader, State, States, UndoContext
from stateshift.core.undo_plan import check_reimported_objects, invert_plan
from stateshift.executor.apply import prepare_validated_writes
from stateshift.executor.job import Job, PreparedPlan
from stateshift.executor.record import Commit, Record
from stateshift.executor.state_set import StateSet
from stateshift.jobs.guards import attach_previous_guards
from stateshift.jobs.restore import add_reverted_runs


class UndoJob(Job):
    def __init__(self, guard_policy: GuardPolicy, spec: Undo, state_set: StateSet) -> None:
        run = guard_policy.run
        self._guard_policy = guard_policy
        self._state_set = state_set
        kinds = [spec.kind] if spec.kind else ["StateRefactor", "StateRollback"]
        candidates = [candidate for kind in kinds if (candidate := RunId(kind, run.namespace, spec.name)) != run]
        records = [record for run_id in candidates if (record := state_set.records.read(run_id)) and record.commit]
        if not records:
            raise TerminalError(
                Reason.RUN_NOT_FOUND,
                f"No run named {run.namespace}/{spec.name} has changed anything in this store, so there is "
                "nothing to undo yet. `stateshift history` lists the runs that have.",
            )
        if len(records) > 1:
            raise TerminalError(
                Reason.AMBIGUOUS,
                f"A StateRefactor and a StateRollback have both run as {spec.name}. Set `undo.kind`, "
                f"or on the command line write StateRefactor/{spec.name}.",
            )
        self._undone_run = records[0].run
        self._commit = _require_reversible(records[0])
        state_set.require_as_committed(self._commit)

    def get_predecessor(self) -> RunId:
        return self._undone_run

    def list_stacks(self) -> set[Stack]:
        return {base.stack for base in self._commit.base_states}

    def create_plan(self, states: States) -> PreparedPlan:
        self._require_not_undone()
        if self._commit.plan.method == "rewrite":
            return self._plan_inverse_rewrite(states)
        load_snapshot = self._state_set.create_snapshot_loader(self._commit)
        inverse_plan = invert_plan(self._undone_run, self._commit.plan, states)
        inverse = self._add_later_objects(inverse_plan, states, load_snapshot)
        inverse = check_reimported_objects(inverse, states, load_snapshot)
        plan = self._state_set.format.validate_plan(attach_previous_guards(inverse, states, self._state_set), states)
        guard_policy = replace(self._guard_policy, load_prior_state=load_snapshot)
        plan = self._state_set.format.plan_guards(plan, states, guard_policy)
        return PreparedPlan(plan, prepare_validated_writes(self._state_set, plan, states))

    def _add_later_objects(self, inverse: Plan, states: States, load_snapshot: PriorStateLoader[State]) -> Plan:
        @cache
        def load_prior_state(stack: Stack) -> State | None:
            try:
                return load_snapshot(stack)
            except TerminalError:  # The version has expired, or the credentials cannot read versions.
                return None

        created_stacks = frozenset(base.stack for base in self._commit.base_states if base.snapshot is None)
        context = UndoContext(inverse, self._commit.plan, states, created_stacks, load_prior_state)
        return self._state_set.format.add_later_objects(context)

    def _require_not_undone(self) -> None:
        records = self._state_set.records
        record = records.read(self._undone_run)
        undo = records.read(record.undone_by) if record and record.undone_by else None
        if undo and not (undo.outcome and undo.outcome.reason is Reason.ABANDONED):
            message = f"{self._undone_run} has already been undone, by {undo.run}. Remove any second undo manifest."
            raise TerminalError(Reason.CANNOT_UNDO, message)

    def _plan_inverse_rewrite(self, states: States) -> PreparedPlan:
        (base,) = self._commit.base_states
        stack, current, state_format = base.stack, states[base.stack], self._state_set.format
        original = self._commit.plan
        rewrite_plan = Plan(method="rewrite", undoes=self._undone_run)
        empty_plan = add_reverted_runs(rewrite_plan, original.reinstates, original.reverts)
        no_changes = PreparedPlan(empty_plan)
        if self._commit.result is None:
            return no_changes
        if base.snapshot is None:
            raise TerminalError(
                Reason.CANNOT_UNDO,
                f"{stack} had no state before {self._undone_run}, and stateshift never deletes one. "
                "Use `forget` for the objects that the state should not track.",
            )
        backend = self._state_set.get_backend(stack)
        prior, written_state = (
            backend.states.load_snapshot(stack.name, snapshot) for snapshot in (base.snapshot, self._commit.result)
        )
        desired = state_format.restore_state(stack, current, prior)
        if desired is None:
            return no_changes
        if state_format.restore_state(stack, current, written_state) is not None:
            desired = state_format.revert_rewrite(stack, current, prior, written_state)
        backend.states.validate_state(stack.name, desired)
        side_effects = (f"Takes back what {self._undone_run} wrote to {stack}.",)
        inputs = (("undo", self._undone_run.kind, self._undone_run.name, stack.name),)
        plan = empty_plan.with_appended(
            changes=diff_states(stack, current, desired), side_effects=side_effects, approval_inputs=inputs
        )
        plan = attach_previous_guards(plan, states, self._state_set)
        plan, desired = state_format.add_guards_to_rewrite(plan, states, desired, self._guard_policy)
        return PreparedPlan(plan, [PreparedWrite(Step.REWRITTEN, stack, desired)])


def _require_reversible(record: Record) -> Commit:
    assert record.commit
    plan = record.commit.plan
    if plan.method == "replay":
        message = f"{record.run} changed resources in AWS, which an undo cannot revert. Deploy again."
        raise TerminalError(Reason.CANNOT_UNDO, message)
    if plan.undoes:
        message = f"{record.run} is itself an undo. To run {plan.undoes} again, apply its manifest under a new name."
        raise TerminalError(Reason.CANNOT_UNDO, message)
    return record.commit
