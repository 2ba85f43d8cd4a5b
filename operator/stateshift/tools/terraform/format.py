"""Terraform's implementation of `StateFormat`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import AddressMap, GuardPolicy, PriorStateLoader, StackEdit, StateFormat, UndoContext
from stateshift.tools.terraform import guards, interlock, later_objects, validation
from stateshift.tools.terraform.address_map import TerraformAddressMap
from stateshift.tools.terraform.editor import StateEditor
from stateshift.tools.terraform.state import TerraformState

_States = Mapping[Stack, TerraformState]


class TerraformFormat(StateFormat[TerraformState]):
    supported_fields = frozenset({"to_store_ref", "create_stack", "interlock", "interlock_name"})

    def create_address_map(self, run_name: str, spec: RefactorSpec, stack: Stack, states: _States) -> AddressMap:
        return TerraformAddressMap(states, run_name, spec)

    def is_interlock(self, change: Change) -> bool:
        return interlock.is_interlock(change)

    def add_later_objects(self, undo: UndoContext[TerraformState]) -> Plan:
        return later_objects.add_later_objects(undo)

    def validate_plan(self, plan: Plan, states: _States) -> Plan:
        return validation.validate_plan(plan, states)

    def apply_edit(
        self, edit: StackEdit, plan: Plan, states: _States, load_prior_state: PriorStateLoader[TerraformState]
    ) -> TerraformState:
        return StateEditor(edit, plan, states, load_prior_state).apply_edit()

    def plan_guards(self, plan: Plan, states: _States, policy: GuardPolicy) -> Plan:
        return guards.plan_guards(plan, states, policy)

    def write_guards(self, state: TerraformState, changes: Sequence[Change]) -> TerraformState:
        return guards.write_guards(state, changes)

    def restore_state(self, stack: Stack, current: TerraformState, prior: TerraformState) -> TerraformState | None:
        _require_restorable(stack, current, prior)
        if current.version and _normalize_content(current) == _normalize_content(prior):
            return None
        envelope = current.envelope if current.version else prior.envelope
        result = replace(
            prior, location=current.location, blob=current.blob, template_blob=prior.blob, envelope=envelope
        )
        return result.with_serial(max(current.header.serial, prior.header.serial))


def _require_restorable(stack: Stack, current: TerraformState, prior: TerraformState) -> None:
    if prior.version is None:
        reason, problem = Reason.VERSION_NOT_FOUND, "is empty"
    elif current.version and prior.header.lineage != current.header.lineage:
        reason, problem = Reason.WRONG_STORE, "has a different lineage, so it belongs to another state"
    elif current.version and prior.envelope and not current.envelope:
        reason, problem = Reason.UNSAFE_MOVE, "is encrypted and the current one is not, so it would become plaintext"
    else:
        return
    raise TerminalError(reason, f"That version of {stack} {problem}. Choose another from `stateshift history`.")


def _normalize_content(state: TerraformState) -> tuple[object, ...]:
    """Return a value that is independent of `serial`, `terraform_version` and whitespace."""
    fields = {name: value for name, value in state.fields.items() if name not in ("serial", "terraform_version")}
    entries = {block: msgspec.json.format(bytes(entry.text), indent=-1) for block, entry in state.entries.items()}
    return msgspec.json.format(msgspec.json.encode(fields), indent=-1), entries
