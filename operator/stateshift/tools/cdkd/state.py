"""A stack's `state.json`.

cdkd adds fields without changing `version`, so this module tests for fields and not for versions. A value that is not
edited keeps the bytes that were read.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType

from stateshift.api.reasons import Reason
from stateshift.core import json_codec
from stateshift.core.changes import DestroyGuard, ResourceIdentity, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject, RawFields
from stateshift.core.state_format import State
from stateshift.core.storage import Blob

_MAX_SCHEMA = 18
NESTED_STACK = "AWS::CloudFormation::Stack"
CDK_METADATA = "AWS::CDK::Metadata"
RETAIN = "Retain"

Generation = Annotated[int, msgspec.Meta(ge=0)]


def is_custom_resource(resource_type: str) -> bool:
    return resource_type.startswith("Custom::") or resource_type == "AWS::CloudFormation::CustomResource"


class RecordHeader(msgspec.Struct, rename="camel"):
    """The part of a resource's record that a refactor reads."""

    resource_type: Annotated[str, msgspec.Meta(min_length=1)]
    properties: RawFields
    physical_id: str = ""
    dependencies: list[str] | None = None
    name_generation: Generation = 0
    name_generation_high: Generation = 0
    deletion_policy: Any = None
    update_replace_policy: Any = None

    @property
    def highest_generation(self) -> int:
        return max(self.name_generation, self.name_generation_high)

    @property
    def is_retained(self) -> bool:
        """An older cdkd recorded policies unresolved, and cdkd reads such an intrinsic as Retain."""
        policy = self.deletion_policy
        return policy in (RETAIN, "RetainExceptOnCreate") or not isinstance(policy, str | None)

    @property
    def guard_fingerprint(self) -> str:
        """CDK's `RemovalPolicy.RETAIN` sets both policies and a guard sets one, so the second distinguishes them."""
        return hashlib.sha256(msgspec.json.encode((self.physical_id, self.update_replace_policy))).hexdigest()[:16]


class MoveOutMark(msgspec.Struct, rename="camel"):
    """An entry of `pendingMovesOut`."""

    source: str = msgspec.field(name="from")
    to_stack: str
    to_region: str
    to: str


class _OrphanRecord(RecordHeader):
    attributes: RawFields = {}


class _Orphan(msgspec.Struct, rename="camel"):
    logical_id: str
    state: _OrphanRecord


class _SupersededCopy(msgspec.Struct, rename="camel"):
    logical_id: str
    state: RawFields


class StackMetadata(msgspec.Struct, rename="camel"):
    """The top-level fields that a refactor reads."""

    version: int | UnsetType = UNSET
    stack_name: str = ""
    region: str | None = None
    last_modified: float = 0
    stack_instance_id: str | UnsetType = UNSET
    retired_name_generations: dict[str, Generation] = {}
    pending_moves_out: list[MoveOutMark] = []
    orphans: list[_Orphan] = []
    superseded_resources: list[_SupersededCopy] = []


@dataclass(frozen=True)
class CdkdState(State):
    has_retention_guards = True

    location: str
    fields: RawFields = field(default_factory=dict, repr=False)
    """The top-level fields, in order. The value of `resources` is stale: `encode` replaces it with `records`."""
    records: RawFields = field(default_factory=dict, repr=False)
    blob: Blob | None = None
    journal: Blob | None = None
    create_tokens: Blob | None = None

    @staticmethod
    def parse(blob: Blob, location: str) -> "CdkdState":
        fields = json_codec.decode_json(blob.body, RawFields, location)
        _require_known_schema(fields, location)
        if "resources" not in fields:
            raise CorruptStateError(location, "it has no `resources`")
        records = json_codec.decode_json(fields["resources"], RawFields, f"`resources` of {location}")
        state = CdkdState(location, fields, records, blob)
        orphan_ids = {orphan.logical_id for orphan in state.metadata.orphans if orphan.state.physical_id}
        if len(orphan_ids) != len(state.metadata.orphans):
            raise CorruptStateError(location, "an entry of `orphans` is repeated or has no physical id")
        for logical_id in records:
            state.get_record_header(logical_id)  # Raises `CorruptStateError` for a malformed record.
        return state

    @property
    def version(self) -> str | None:
        return self.blob.content_version if self.blob else None

    @cached_property
    def metadata(self) -> StackMetadata:
        fields = {name: value for name, value in self.fields.items() if name != "resources"}
        return json_codec.decode_json(json_codec.encode_raw(fields), StackMetadata, self.location)

    @cached_property
    def moving_out_ids(self) -> set[str]:
        return {mark.source for mark in self.metadata.pending_moves_out}

    @property
    def schema(self) -> int:
        return self.metadata.version or 1

    def list_addresses(self) -> Iterable[str]:
        return self.records

    def get_identity(self, address: str) -> ResourceIdentity | None:
        if address not in self.records:
            return None
        header = self.get_record_header(address)
        return ResourceIdentity(header.resource_type, header.physical_id or None)

    def get_fingerprint(self, address: str) -> object | None:
        # A physical id is not sufficient: that of an inline policy is only its name, whichever role has the policy.
        header = self.get_record_header(address)
        return self.decode_properties(header) if header.physical_id else None

    def is_moving_out(self, address: str) -> bool:
        return address in self.moving_out_ids

    def is_distinctive(self, identity: ResourceIdentity) -> bool:
        """A custom resource's handler chooses its id, and may return the same id for a re-created resource."""
        return identity.id is not None and not is_custom_resource(identity.type)

    def may_have_guard(self, address: str) -> bool:
        """False for CDK's `RemovalPolicy.RETAIN`, which is too common to justify reading the store's records."""
        header = self.get_record_header(address) if address in self.records else None
        return header is not None and header.deletion_policy == RETAIN and header.update_replace_policy != RETAIN

    def has_guard(self, address: str, guard: DestroyGuard) -> bool:
        header = self.get_record_header(address) if address in self.records else None
        return header is not None and header.deletion_policy == RETAIN and header.guard_fingerprint == guard.fingerprint

    def get_record_header(self, logical_id: str) -> RecordHeader:
        if logical_id not in self._header_cache:
            location = f"The record {logical_id} in {self.location}"
            self._header_cache[logical_id] = json_codec.decode_json(self.records[logical_id], RecordHeader, location)
        return self._header_cache[logical_id]

    @cached_property
    def headers(self) -> Mapping[str, RecordHeader]:
        return {logical_id: self.get_record_header(logical_id) for logical_id in self.records}

    @cached_property
    def _header_cache(self) -> dict[str, RecordHeader]:
        return {}

    def decode_properties(self, header: RecordHeader) -> JsonObject:
        return json_codec.decode_json(json_codec.encode_raw(header.properties), JsonObject, self.location)

    def has_orphan(self, logical_id: str) -> bool:
        return any(orphan.logical_id == logical_id for orphan in self.metadata.orphans)

    def list_side_records(self) -> Iterator[tuple[str, RecordHeader]]:
        """Yield the logical id and the record of each orphan and each superseded copy."""
        for orphan in self.metadata.orphans:
            yield orphan.logical_id, orphan.state
        location = f"`supersededResources` of {self.location}"
        for copy in self.metadata.superseded_resources:
            yield copy.logical_id, json_codec.decode_json(json_codec.encode_raw(copy.state), RecordHeader, location)

    def get_record(self, logical_id: str) -> JsonObject:
        """Return a new copy of the whole record, decoded losslessly so that it can be edited and written back."""
        record: JsonObject = json_codec.decode_json_losslessly(self.records[logical_id], self.location)
        return record

    def get_construct_path(self, logical_id: str) -> str | None:
        path = self.get_record(logical_id).get("constructPath")
        return path if isinstance(path, str) else None

    def get_field(self, name: str, default: Any = None) -> Any:
        """Return a new copy of a top-level field, decoded losslessly."""
        return json_codec.decode_json_losslessly(self.fields[name], self.location) if name in self.fields else default

    def with_fields(self, records: RawFields | None = None, fields: Mapping[str, object] = {}) -> "CdkdState":
        """Return a copy with `records` and `fields` set. None removes a field: cdkd treats a null as corruption."""
        merged_fields = self.fields | {name: json_codec.encode_raw(value) for name, value in fields.items()}
        retained_fields = {name: value for name, value in merged_fields.items() if fields.get(name, value) is not None}
        return replace(self, fields=retained_fields, records=self.records if records is None else records)

    def encode(self) -> bytes:
        return json_codec.encode_indented({**self.fields, "resources": self.records})


States = Mapping[Stack, CdkdState]


def _require_known_schema(fields: RawFields, location: str) -> None:
    version = json_codec.decode_json(fields.get("version", b"1"), object, location)
    if type(version) is not int or not 1 <= version <= _MAX_SCHEMA:
        actual = f"schema {version}" if type(version) is int else "a `version` that is not an integer"
        message = f"{location} has {actual}, and this release supports schemas 1 to {_MAX_SCHEMA}. Upgrade stateshift."
        raise TerminalError(Reason.UNSUPPORTED_STATE, message)
