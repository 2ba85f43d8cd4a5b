"""Pulumi's implementation of `StateFormat`."""

from collections.abc import Mapping, Sequence

from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.state_format import AddressMap, GuardPolicy, PriorStateLoader, StackEdit, StateFormat, UndoContext
from stateshift.tools.pulumi import guards, integrity, rollback, validation
from stateshift.tools.pulumi.address_map import PulumiAddressMap
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.editor import CheckpointEditor
from stateshift.tools.pulumi.restructure.planner import plan_restructure

_States = Mapping[Stack, Checkpoint]


class PulumiFormat(StateFormat[Checkpoint]):
    supported_fields = frozenset({"to_parent", "to_store_ref", "restructure"})

    def create_address_map(self, run_name: str, spec: RefactorSpec, stack: Stack, states: _States) -> AddressMap:
        for state in states.values():
            integrity.verify_integrity(state)
        return PulumiAddressMap(spec.moves, states)

    def add_later_objects(self, undo: UndoContext[Checkpoint]) -> Plan:
        return rollback.add_later_objects(undo)

    def validate_plan(self, plan: Plan, states: _States) -> Plan:
        if plan.undoes:  # `create_address_map` has verified a refactor's states.
            for state in states.values():
                integrity.verify_integrity(state)
        return validation.validate_plan(plan, states)

    def apply_edit(
        self, edit: StackEdit, plan: Plan, states: _States, load_prior_state: PriorStateLoader[Checkpoint]
    ) -> Checkpoint:
        integrity.require_no_pending_operations(states[edit.stack])
        return CheckpointEditor(edit, plan, states, load_prior_state).apply_edit()

    def plan_guards(self, plan: Plan, states: _States, policy: GuardPolicy) -> Plan:
        return guards.plan_guards(plan, states, policy)

    def write_guards(self, state: Checkpoint, changes: Sequence[Change]) -> Checkpoint:
        return guards.write_guards(state, changes)

    def add_guards_to_rewrite(
        self, plan: Plan, states: _States, result: Checkpoint, policy: GuardPolicy
    ) -> tuple[Plan, Checkpoint]:
        plan = guards.plan_guards(plan, states, policy, result)
        return plan, guards.replace_guards(result, plan.changes)

    def plan_restructure(self, spec: RefactorSpec, stack: Stack, state: Checkpoint) -> tuple[Plan, Checkpoint | None]:
        return plan_restructure(spec, stack, state)

    def restore_state(self, stack: Stack, current: Checkpoint, prior: Checkpoint) -> Checkpoint | None:
        return rollback.restore_checkpoint(current, prior)

    def revert_rewrite(
        self, stack: Stack, current: Checkpoint, original: Checkpoint, written: Checkpoint
    ) -> Checkpoint:
        return rollback.revert_rewrite(current, original, written)
