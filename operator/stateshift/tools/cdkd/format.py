"""The `StateFormat` of cdkd, in which an address is a logical id and names one resource."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core import undo_plan
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json
from stateshift.core.state_format import (
    AddressMap,
    GuardPolicy,
    MoveStatement,
    PriorStateLoader,
    StackEdit,
    StateFormat,
    UndoContext,
)
from stateshift.tools.cdkd import editor, guards, validation
from stateshift.tools.cdkd.dependents import DependentKind, get_deletion_rule
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CdkdState, States


class CdkdFormat(StateFormat[CdkdState]):
    supported_fields = frozenset({"construct_path", "templates", "allow_delete"})

    def create_address_map(self, run_name: str, spec: RefactorSpec, stack: Stack, states: States) -> AddressMap:
        return _LogicalIdMap(states)

    def add_later_objects(self, undo: UndoContext[CdkdState]) -> Plan:
        return undo_plan.add_later_objects(undo, _ConstructTree())

    def validate_plan(self, plan: Plan, states: States) -> Plan:
        return validation.validate_plan(plan, states)

    def apply_edit(
        self, edit: StackEdit, plan: Plan, states: States, load_prior_state: PriorStateLoader[CdkdState]
    ) -> CdkdState:
        validation.require_no_journal(edit.stack, states[edit.stack])
        return editor.apply_edit(edit, plan, states, load_prior_state)

    def plan_guards(self, plan: Plan, states: States, policy: GuardPolicy) -> Plan:
        return guards.plan_guards(plan, states, policy)

    def write_guards(self, state: CdkdState, changes: Sequence[Change]) -> CdkdState:
        return guards.write_guards(state, ((change.destination.address, change) for change in changes))

    def mark_moving_out(self, state: CdkdState, changes: Sequence[Change]) -> CdkdState | None:
        unmarked_changes = [change for change in changes if not state.is_moving_out(change.source.address)]
        return editor.add_marks(state, unmarked_changes) if unmarked_changes else None

    def unmark_moving_out(self, state: CdkdState, changes: Sequence[Change]) -> CdkdState:
        return editor.remove_marks(state, changes)

    def restore_state(self, stack: Stack, current: CdkdState, prior: CdkdState) -> CdkdState | None:
        validation.require_no_journal(stack, current)
        _require_same_stack(stack, current, prior)
        # A retired name generation stays retired, whichever records are restored.
        retired = dict(prior.metadata.retired_name_generations)
        for logical_id, generation in current.metadata.retired_name_generations.items():
            retired[logical_id] = max(generation, retired.get(logical_id, 0))
        fields: JsonObject = {"pendingMovesOut": None} | ({"retiredNameGenerations": retired} if retired else {})
        restored_state = replace(current, fields=prior.fields).with_fields(prior.records, fields)
        return None if current.blob and _decode_content(restored_state) == _decode_content(current) else restored_state


class _LogicalIdMap(AddressMap):
    def __init__(self, states: States) -> None:
        self._states = states
        self._is_occupied: dict[StackAddress, bool] = {}
        self._construct_paths: dict[StackAddress, str] = {}

    def select_addresses(self, selector: StackAddress) -> Sequence[StackAddress]:
        is_in_state = selector.address in self._states[selector.stack].records
        return [selector] if self._is_occupied.get(selector, is_in_state) else []

    def map_addresses(self, source: StackAddress, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
        return dict.fromkeys(self.select_addresses(source), self.get_destination_selector(statement))

    def apply_moves(
        self, destinations: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        for source, destination in destinations.items():
            self._is_occupied[source] = False
            previous_path = self._construct_paths.pop(source, None)
            if destination and statement:
                self._is_occupied[destination] = True
                if path := statement.move.construct_path or previous_path:
                    self._construct_paths[destination] = path

    def is_safe_to_forget_again(self, resource_type: str) -> bool:
        """A cleanup resource holds no data, and a deploy that declares it repeats its Create."""
        rule = get_deletion_rule(resource_type)
        return rule is not None and rule.kind is DependentKind.CLEANUP

    def finalize_plan(self, plan: Plan) -> Plan:
        return structs.replace(plan, changes=tuple(map(self._add_construct_path, plan.changes)))

    def _add_construct_path(self, change: Change) -> Change:
        if change.after not in self._construct_paths or change.is_duplicate:
            return change
        old_path = self._states[change.source.stack].get_construct_path(change.source.address)
        paths = old_path, self._construct_paths[change.destination]
        return structs.replace(change, attribute_changes={"constructPath": paths})


class _ConstructTree(undo_plan.Hierarchy[CdkdState, str]):
    """Infers no origin, so a resource that was added to a construct that the run created always blocks the undo.

    A logical id contains a hash of the construct path, and only the reverted template can confirm the old id.
    """

    def list_containers(self, state: CdkdState, address: str) -> list[str]:
        """The first segment of a `constructPath` is the stack, which is not a container."""
        path = state.get_construct_path(address) if address in state.records else None
        segments = (path or "").split("/")
        return ["/".join(segments[:depth]) for depth in range(len(segments), 1, -1)]

    def infer_origin(self, container: str, change: Change) -> None:
        return None

    def move_to_origin(self, source: StackAddress, container: str, origin: str, stack: Stack) -> None:
        return None


def _require_same_stack(stack: Stack, current: CdkdState, prior: CdkdState) -> None:
    name, region = split_stack_name(stack.name)
    if prior.metadata.stack_name not in ("", name) or prior.metadata.region not in (None, "", region):
        problem = "belongs to another stack or region"
    elif current.blob and prior.metadata.stack_instance_id != current.metadata.stack_instance_id:
        problem = "is from before the stack was destroyed and deployed again"
    else:
        return
    message = f"That version of {stack} {problem}. Choose another from `stateshift history`."
    raise TerminalError(Reason.WRONG_STORE, message)


def _decode_content(state: CdkdState) -> JsonObject:
    return decode_json(state.with_fields(fields={"lastModified": None}).encode(), JsonObject, state.location)
