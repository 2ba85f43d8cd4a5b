"""Applying a `StackEdit` to a cdkd state, and updating the references to changed logical ids.

cdkd stores resolved values, so a record rarely contains an intrinsic function. A plain string is never edited.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import UNSET, Raw
from msgspec.structs import replace

from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.json_codec import JsonObject, RawFields, decode_json_losslessly, encode_raw
from stateshift.core.state_format import PriorStateLoader, StackEdit
from stateshift.tools.cdkd.guards import apply_guard, write_guards
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CdkdState, States
from stateshift.tools.common.dependencies import index_restored_dependencies, restore_dependencies
from stateshift.tools.common.timestamps import to_millis

# Matches every JSON encoding of these keys, except one that escapes a letter or a colon.
_INTRINSIC_KEY = re.compile(rb'"(?:Ref|Fn::GetAtt|Fn::Sub)"')
_SUB_VARIABLE = re.compile(r"\$\{([^!}][^}]*)\}")


def apply_edit(edit: StackEdit, plan: Plan, states: States, load_prior_state: PriorStateLoader[CdkdState]) -> CdkdState:
    state = states[edit.stack]
    renames = {change.source.address: change for change in edit.renames}
    new_ids = {change.source.address: change.destination.address for change in (*edit.renames, *edit.deduplications)}
    removed_ids = {change.source.address for change in edit.removals}

    records: RawFields = {}
    for logical_id, raw in state.records.items():
        if logical_id in renames:
            record = _update_references(state.get_record(logical_id), new_ids, removed_ids)
            records[new_ids[logical_id]] = _encode_moved_record(record, renames[logical_id], state)
        elif logical_id not in removed_ids and logical_id not in new_ids:
            if _may_reference(state, logical_id, new_ids, removed_ids):
                raw = encode_raw(_update_references(state.get_record(logical_id), new_ids, removed_ids))
            records[logical_id] = raw

    incoming_ids = _index_incoming_ids(plan, edit.stack)
    for change in edit.additions:
        if source := change.before:
            record = _copy_from_source(states[source.stack], source.address, incoming_ids[source.stack])
        else:
            record = load_prior_state(edit.stack).get_record(change.destination.address)
        records[change.destination.address] = _encode_moved_record(record, change, state)

    for logical_id, restored_names in index_restored_dependencies(plan, edit.stack, records).items():
        record = decode_json_losslessly(records[logical_id], state.location)
        prior = load_prior_state(edit.stack).get_record_header(logical_id).dependencies or ()
        record["dependencies"] = restore_dependencies(record.get("dependencies") or (), restored_names, prior)
        records[logical_id] = encode_raw(record)

    fields = {
        "skippedOutputs": None,
        "pendingMovesOut": _exclude_marks(state, edit.removals),
        **_retire_name_generations(state, [*new_ids, *removed_ids]),
        **_update_side_records(state, new_ids, removed_ids),
    }
    # Raise the schema only as far as an added record needs: the team's cdkd refuses a schema that it does not know.
    schema = max((states[change.before.stack].schema for change in edit.additions if change.before), default=0)
    if schema > state.schema:
        fields["version"] = schema
    guarded_duplicates = [(change.destination.address, change) for change in edit.deduplications if change.guard]
    return write_guards(state.with_fields(records, fields), guarded_duplicates)


def add_marks(state: CdkdState, changes: Sequence[Change]) -> CdkdState:
    """Return `state` with the source of each change listed in `pendingMovesOut`."""
    marks = _exclude_marks(state, changes) or []
    for change in changes:
        stack, region = split_stack_name(change.destination.stack.name)
        destination = {"toStack": stack, "toRegion": region, "to": change.destination.address}
        marks.append({"from": change.source.address, **destination, "startedAt": to_millis()})
    # Guard the source too: `cdkd refactor` may finish the move, and it copies the source's record.
    state = write_guards(state, ((change.source.address, change) for change in changes if not change.is_duplicate))
    return state.with_fields(fields={"pendingMovesOut": marks, "skippedOutputs": None})


def remove_marks(state: CdkdState, changes: Sequence[Change]) -> CdkdState:
    """Revert `add_marks`: each marked record gets back the guard, if any, that it had before the run."""
    inverses = (
        (change.source.address, replace(change, guard=change.previous_guard, previous_guard=change.guard))
        for change in changes
        if state.is_moving_out(change.source.address) and not change.is_duplicate
    )
    return write_guards(state, inverses).with_fields(fields={"pendingMovesOut": _exclude_marks(state, changes)})


def _exclude_marks(state: CdkdState, changes: Sequence[Change]) -> list[JsonObject] | None:
    source_ids = {change.source.address for change in changes}
    return [mark for mark in state.get_field("pendingMovesOut", ()) if mark["from"] not in source_ids] or None


def _index_incoming_ids(plan: Plan, destination: Stack) -> Mapping[Stack, dict[str, str]]:
    """For each source stack, map the old to the new logical id of every record that it moves to `destination`."""
    index: dict[Stack, dict[str, str]] = defaultdict(dict)
    for change in plan.changes:
        if change.is_cross_stack and change.destination.stack == destination:
            index[change.source.stack][change.source.address] = change.destination.address
    return index


def _copy_from_source(source: CdkdState, logical_id: str, new_ids: Mapping[str, str]) -> JsonObject:
    """Return the record with only its dependencies on `new_ids`, which move to the same stack."""
    dependencies = source.get_record_header(logical_id).dependencies or ()
    return _update_references(source.get_record(logical_id), new_ids, set(dependencies) - new_ids.keys())


def _encode_moved_record(record: JsonObject, change: Change, state: CdkdState) -> Raw:
    """Encode `record` for its new logical id, whose retired name generations it must not reuse."""
    retired_generation = state.metadata.retired_name_generations.get(change.destination.address, 0)
    if retired_generation > max(record.get("nameGeneration", 0), record.get("nameGenerationHigh", 0)):
        record["nameGenerationHigh"] = retired_generation
    if "constructPath" in change.attribute_changes:
        record["constructPath"] = change.attribute_changes["constructPath"][1]
        if record["constructPath"] is None:
            del record["constructPath"]
    return encode_raw(apply_guard(record, change))


def _retire_name_generations(state: CdkdState, vacated_ids: Iterable[str]) -> JsonObject:
    """Record each vacated id's name generation, so that the next resource with that id gets a different name."""
    vacated_ids = [logical_id for logical_id in vacated_ids if logical_id in state.records]
    if state.metadata.stack_instance_id is UNSET or not vacated_ids:
        return {}
    retired = dict(state.metadata.retired_name_generations)
    for logical_id in vacated_ids:
        retired[logical_id] = max(retired.get(logical_id, 0), state.get_record_header(logical_id).highest_generation)
    return {"retiredNameGenerations": retired}


def _update_side_records(state: CdkdState, new_ids: Mapping[str, str], removed_ids: Collection[str]) -> JsonObject:
    """An orphan keeps its logical id. A superseded copy follows a rename, and stays in its stack in a move."""
    fields = {name: rows for name in ("orphans", "supersededResources") if (rows := state.get_field(name))}
    for row in fields.get("orphans", ()):
        row["state"] = _update_references(row["state"], new_ids, removed_ids)
    for row in fields.get("supersededResources", ()):
        row["logicalId"] = new_ids.get(row["logicalId"], row["logicalId"])
        row["state"] = _update_references(row["state"], new_ids, ())
    return fields


def _may_reference(state: CdkdState, logical_id: str, new_ids: Mapping[str, str], removed_ids: Collection[str]) -> bool:
    if any(id in new_ids or id in removed_ids for id in state.get_record_header(logical_id).dependencies or ()):
        return True
    return bool(new_ids and _INTRINSIC_KEY.search(state.records[logical_id]))


def _update_references(record: JsonObject, new_ids: Mapping[str, str], removed_ids: Collection[str]) -> JsonObject:
    """Return `record` with all `new_ids` applied simultaneously, and without its dependencies on `removed_ids`."""
    result = dict(record)
    if dependencies := record.get("dependencies"):
        result["dependencies"] = list({new_ids.get(id, id): None for id in dependencies if id not in removed_ids})
    for name in record.keys() & {"properties", "attributes"}:
        result[name] = _rename_in_value(record[name], new_ids)
    return result


def _rename_in_value(value: Any, new_ids: Mapping[str, str]) -> Any:
    match value:
        case list():
            return [_rename_in_value(item, new_ids) for item in value]
        case {"Ref": str(target), **rest} if not rest:
            return {"Ref": new_ids.get(target, target)}
        case {"Fn::GetAtt": str(path), **rest} if not rest:
            return {"Fn::GetAtt": _rename_in_path(path, new_ids)}
        case {"Fn::GetAtt": [str(target), *attribute], **rest} if not rest:
            return {"Fn::GetAtt": [new_ids.get(target, target), *_rename_in_value(attribute, new_ids)]}
        case {"Fn::Sub": str(text), **rest} if not rest:
            return {"Fn::Sub": _rename_in_sub(text, new_ids, ())}
        case {"Fn::Sub": [str(text), dict(variables)], **rest} if not rest:
            renamed_variables = {name: _rename_in_value(item, new_ids) for name, item in variables.items()}
            return {"Fn::Sub": [_rename_in_sub(text, new_ids, variables), renamed_variables]}
        case dict():
            return {key: _rename_in_value(item, new_ids) for key, item in value.items()}
    return value


def _rename_in_path(path: str, new_ids: Mapping[str, str]) -> str:
    target, dot, attribute = path.partition(".")
    return new_ids.get(target, target) + dot + attribute


def _rename_in_sub(text: str, new_ids: Mapping[str, str], bound_variables: Collection[str]) -> str:
    def rename_variable(match: re.Match[str]) -> str:
        is_bound = match[1] in bound_variables or match[1].partition(".")[0] in bound_variables
        return match[0] if is_bound else f"${{{_rename_in_path(match[1], new_ids)}}}"

    return _SUB_VARIABLE.sub(rename_variable, text)
