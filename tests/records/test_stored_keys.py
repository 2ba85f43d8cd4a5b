"""Stored keys are explicit, and each has a sample, so that renaming an attribute cannot lose stored data."""

import ast
import inspect
import json
from collections import defaultdict
from functools import cache

import msgspec
import pytest
from msgspec import inspect as type_info

from stateshift.core.changes import StoredStruct
from stateshift.executor.record import RECORD_FORMAT, Record
from stateshift.tools.alchemy.locking import _MarkerBody
from stateshift.tools.alchemy.row import _Annotation
from stateshift.tools.alchemy.stage_writer import LogEntry as AlchemyLogEntry
from stateshift.tools.cdkd.pending_moves import _Entry
from stateshift.tools.cdkd.rollback.operation_runner import ReplacementCheckpoint
from stateshift.tools.terraform.backends.kubernetes import LogEntry as TerraformLogEntry
from tests.records.fixtures import SAMPLE_DIRECTORY, SAMPLE_PATHS, format_sample_id, read_stored_objects

DOCUMENT_TYPES = (Record, ReplacementCheckpoint, AlchemyLogEntry, TerraformLogEntry)
MARKER_TYPES = (_MarkerBody, _Entry, _Annotation)  # Written into the objects of a tool.


@cache
def list_documents(path):
    """Return `(struct type, decoded JSON)` for each record, checkpoint and journal in the sample at `path`."""
    documents = []
    for key, body in read_stored_objects(path).items():
        if key.endswith(".record"):
            record = json.loads(body)
            checkpoints = (step.get("memo", {}).get("replacement") for step in record.get("progress", {}).values())
            documents += [
                (Record, record),
                *((ReplacementCheckpoint, json.loads(text)) for text in checkpoints if text),
            ]
        elif "/journals/" in key:
            documents.append(
                (AlchemyLogEntry if path.name.startswith("alchemy") else TerraformLogEntry, json.loads(body))
            )
    return documents


def list_struct_types(node):
    """Return every struct type that is reachable from the msgspec type `node`."""
    match node:
        case type_info.StructType():
            return {node.cls}.union(*(list_struct_types(field.type) for field in node.fields))
        case type_info.UnionType():
            return set().union(*map(list_struct_types, node.types))
        case type_info.CollectionType():
            return list_struct_types(node.item_type)
        case type_info.DictType():
            return list_struct_types(node.value_type)
    return set()


def collect_keys(node, value, keys):
    """Add to `keys[struct type]` the keys that the JSON `value`, of msgspec type `node`, sets."""
    match node, value:
        case type_info.StructType(), dict():
            keys[node.cls].update(value)
            children = [(field.type, value.get(field.encode_name)) for field in node.fields]
        case type_info.UnionType(), _:
            children = [(member, value) for member in node.types]
        case type_info.CollectionType(), list():
            children = [(node.item_type, item) for item in value]
        case type_info.DictType(), dict():
            children = [(node.value_type, item) for item in value.values()]
        case _:
            children = []
    for child in children:
        collect_keys(*child, keys)


def get_sampled_keys(record_format):
    keys = defaultdict(set)
    for path in SAMPLE_DIRECTORY.glob(f"format-{record_format}/*.json"):
        for struct_type, document in list_documents(path):
            collect_keys(type_info.type_info(struct_type), document, keys)
    return keys


STRUCT_TYPES = sorted(set().union(*map(list_struct_types, type_info.multi_type_info(DOCUMENT_TYPES))), key=str)


def test_format_1_samples_set_all_62_record_keys():
    assert (
        sum(len(keys) for struct_type, keys in get_sampled_keys(1).items() if issubclass(struct_type, StoredStruct))
        == 62
    )


def test_current_format_samples_set_every_stored_key():
    sampled_keys = get_sampled_keys(RECORD_FORMAT)
    missing = [
        f"{struct_type.__name__}.{key}"
        for struct_type in STRUCT_TYPES
        for key in struct_type.__struct_encode_fields__
        if key not in sampled_keys[struct_type]
    ]
    assert missing == [], "add a scenario to tests/records/generate_samples.py, and run it"


@pytest.mark.parametrize("path", SAMPLE_PATHS, ids=format_sample_id)
def test_stored_document_is_unchanged_when_decoded_and_encoded(path):
    assert list_documents(path)
    for struct_type, document in list_documents(path):
        decoded = msgspec.json.decode(json.dumps(document), type=struct_type)
        assert json.loads(msgspec.json.encode(decoded)) == document


@pytest.mark.parametrize("struct_type", [*STRUCT_TYPES, *MARKER_TYPES], ids=lambda struct_type: struct_type.__name__)
def test_stored_struct_pins_every_key(struct_type):
    (definition,) = ast.parse(inspect.getsource(struct_type)).body
    pinned = {
        statement.target.id
        for statement in definition.body
        if isinstance(statement, ast.AnnAssign)
        and isinstance(statement.value, ast.Call)
        and any(keyword.arg == "name" for keyword in statement.value.keywords)
    }
    assert pinned == set(struct_type.__struct_fields__), "give each field `msgspec.field(name=...)`"
