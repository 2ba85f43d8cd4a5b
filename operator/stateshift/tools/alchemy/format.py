"""Applies a plan's edits to a stage."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.state_format import AddressMap, GuardPolicy, PriorStateLoader, StackEdit, StateFormat, UndoContext
from stateshift.core.undo_plan import add_later_objects
from stateshift.tools.alchemy import guards, validation
from stateshift.tools.alchemy.address_map import AlchemyAddressMap, NamespaceHierarchy
from stateshift.tools.alchemy.addresses import format_tag, get_destination_path, get_pins
from stateshift.tools.alchemy.encryption import RowEncryptor
from stateshift.tools.alchemy.row import Row
from stateshift.tools.alchemy.stage import Stage
from stateshift.tools.common.dependencies import index_restored_dependencies, restore_dependencies


class AlchemyFormat(StateFormat[Stage]):
    supported_fields = frozenset({"create_stack", "pin", "allow_replace"})

    def __init__(self, encryptor: RowEncryptor) -> None:
        self._encryptor = encryptor

    def create_address_map(
        self, run_name: str, spec: RefactorSpec, stack: Stack, states: Mapping[Stack, Stage]
    ) -> AddressMap:
        validation.require_unique_sources(spec)
        return AlchemyAddressMap(spec, states)

    def add_later_objects(self, undo: UndoContext[Stage]) -> Plan:
        return add_later_objects(undo, NamespaceHierarchy(undo.states))

    def validate_plan(self, plan: Plan, states: Mapping[Stack, Stage]) -> Plan:
        return validation.validate_plan(plan, states)

    def apply_edit(
        self, edit: StackEdit, plan: Plan, states: Mapping[Stack, Stage], load_prior_state: PriorStateLoader[Stage]
    ) -> Stage:
        stack, stage = edit.stack, states[edit.stack]
        validation.require_finished_deploy(stack, stage)
        rows = _rename_and_remove_rows(stage, edit)
        if not plan.undoes:  # The rename that left two rows may have stopped before it updated the tags.
            for fqn in rows.keys() & (change.destination.address for change in edit.deduplications):
                rows[fqn] = rows[fqn].start_retagging(None)
        moves = (change for change in plan.changes if change.is_cross_stack)
        incoming = {move.source: move.destination.address for move in moves if move.destination.stack == stack}
        for change in edit.additions:
            fqn = change.destination.address
            if change.before is None:
                rows[fqn] = load_prior_state(stack).rows[fqn].remove_guard()
                continue
            source = change.source.stack
            row = states[source].rows[change.source.address]
            row = row.rewrite_dependents(partial(_map_incoming_dependents, incoming, source))
            row = _move_row(row, change).expose_stable_outputs()  # Rows of the destination may later depend on it.
            rows[fqn] = self._encryptor.rewrap_row(row, source, stack, stage)
        for fqn, restored in index_restored_dependencies(plan, stack, rows, by_dependency=True).items():
            prior = load_prior_state(stack).rows[fqn].dependents
            rows[fqn] = rows[fqn].rewrite_dependents(partial(restore_dependencies, restored=restored, prior=prior))
        for change in (*edit.renames, *edit.deduplications, *edit.additions):
            if change.guard and (fqn := change.destination.address) in rows:
                rows[fqn] = guards.add_guard(rows[fqn], change.destination, change.guard)
        return stage.with_rows(rows)

    def plan_guards(self, plan: Plan, states: Mapping[Stack, Stage], policy: GuardPolicy) -> Plan:
        return guards.plan_guards(plan, states, policy)

    def write_guards(self, state: Stage, changes: Sequence[Change]) -> Stage:
        return guards.write_guards(state, changes)

    def mark_moving_out(self, state: Stage, changes: Sequence[Change]) -> Stage | None:
        fqns = (change.source.address for change in changes)
        marked_rows = {fqn: row for fqn in fqns if (row := state.rows[fqn].set_retain_policy()) is not state.rows[fqn]}
        return state.with_rows({**state.rows, **marked_rows}) if marked_rows else None

    def unmark_moving_out(self, state: Stage, changes: Sequence[Change]) -> Stage:
        """Keep `retain`, because the row may have a duplicate. The next deploy restores the declared policy."""
        return state.with_rows({fqn: row.remove_annotation() for fqn, row in state.rows.items()})

    def restore_state(self, stack: Stack, current: Stage, prior: Stage) -> Stage | None:
        validation.require_no_duplicates(stack, prior)
        tags = {row.instance_id: row.get_tag(format_tag(StackAddress(stack, fqn))) for fqn, row in current.rows.items()}
        rows = dict(prior.rows)
        for fqn, row in prior.rows.items():
            expected_tag = format_tag(StackAddress(stack, fqn))
            if not row.unfinished_status and (tag := tags.get(row.instance_id, expected_tag)) != expected_tag:
                rows[fqn] = row.start_retagging(tag)
        restored_stage = replace(current, rows=rows, output=prior.output)
        return None if restored_stage.encode_files() == current.encode_files() else restored_stage


def _rename_and_remove_rows(stage: Stage, edit: StackEdit) -> dict[str, Row]:
    new_fqns: dict[str, str | None] = {change.source.address: None for change in edit.removals}
    new_fqns |= {change.source.address: change.destination.address for change in (*edit.renames, *edit.deduplications)}

    def update_dependents(row: Row) -> Row:
        if not any(fqn in new_fqns for fqn in row.list_dependents_of_all_generations()):
            return row
        return row.rewrite_dependents(lambda fqns: [new_fqn for fqn in fqns if (new_fqn := new_fqns.get(fqn, fqn))])

    rows = {fqn: update_dependents(row) for fqn, row in stage.rows.items() if fqn not in new_fqns}
    for change in edit.renames:
        rows[change.destination.address] = _move_row(update_dependents(stage.rows[change.source.address]), change)
    return rows


def _map_incoming_dependents(incoming: Mapping[StackAddress, str], source: Stack, fqns: Sequence[str]) -> list[str]:
    """Return the new FQNs of those dependents in `source` that move to the same stage."""
    return [new_fqn for fqn in fqns if (new_fqn := incoming.get(StackAddress(source, fqn)))]


def _move_row(row: Row, change: Change) -> Row:
    row = row.remove_guard()
    if pins := get_pins(change):
        row = row.apply_pins(pins)
    tag = row.get_tag(format_tag(change.source))
    if row.is_retagging and tag == format_tag(change.destination):
        return row.cancel_retagging()
    return row.start_retagging(tag).rename(get_destination_path(change))
