"""cdkd's `rollback-journal.json`, which has one segment for each failed deploy, oldest first.

cdkd adds fields without changing `journalVersion`, and most new fields exist to prevent a delete. An entry with an
unknown field or value therefore gets a `parse_error` and is never applied.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import hash_sensitive_id
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import (
    CorruptStateError,
    JsonObject,
    RawFields,
    decode_json,
    encode_indented,
    encode_raw,
)
from stateshift.core.text import format_list
from stateshift.tools.cdkd.rollback.resources import Resource
from stateshift.tools.cdkd.state import Generation

_IGNORED_SEGMENT_FIELDS = {"runId", "cdkdVersion", "skipPrefix", "previousOutputs", "previousCrossStackReads"}


class _CloudControlRequest(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    request_token: str
    abandoned_at: Any = None


class JournalEntryFields(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """Every known field of an entry. Unused fields must be declared too, because an unknown field is an error."""

    logical_id: str
    resource_type: str
    change_type: Literal["CREATE", "UPDATE", "DELETE"] = "UPDATE"
    provisioned_by: Literal["sdk", "cc-api"] | None = None
    physical_id: str | None = None
    previous_state: msgspec.Raw = msgspec.Raw(b"null")
    properties: JsonObject | None = None
    attempted_properties: JsonObject | None = None
    old_resource_retained: bool | None = None
    old_resource_may_survive: Literal["kept", "unconfirmed", "deferred"] | None = None
    old_resource_identity: Any = None
    was_replaced: bool | None = None
    old_deleted_before_create: bool = False
    previous_resource_type: str | None = None
    name_generation: Generation = 0
    physical_id_recovered_from_error: bool | None = None
    deletion_policy: str | None = None
    created_resource_identity: str | None = None
    created_identifier_unique: bool = False
    replaced_physical_id: str | None = None
    replaced_resource_type: str | None = None
    replaced_resource_deleted: bool = False
    replacement_orphaned: Literal["create-first", "delete-first"] | None = None
    pending_cloud_control_request: _CloudControlRequest | None = None


class _MinimalEntryFields(msgspec.Struct, rename="camel"):
    """The fields that are needed to display or orphan an entry."""

    logical_id: str
    resource_type: str
    change_type: str
    physical_id: str | None = None


@dataclass(frozen=True)
class JournalEntry:
    key: str
    """Identifies the entry while it is in the journal. No entry of another journal has the same key."""
    is_failed: bool
    fields: JournalEntryFields = field(repr=False)
    previous: Resource | None
    parse_error: str
    """Describes the field or value that this release does not support. Empty if there is none."""
    raw: msgspec.Raw = field(repr=False)

    @property
    def address(self) -> str:
        return self.fields.logical_id

    @property
    def is_create(self) -> bool:
        return self.fields.change_type == "CREATE"

    @property
    def is_name_reuse_possible(self) -> bool:
        """Whether a failed create left an untracked resource, which may since have been replaced under the same name.

        False for a pending Cloud Control request: it may complete after the deploy, so creation time proves nothing.
        """
        fields = self.fields
        is_untracked = fields.physical_id_recovered_from_error or fields.created_resource_identity
        is_exempt = fields.created_identifier_unique or fields.pending_cloud_control_request
        return bool(self.is_failed and is_untracked and not is_exempt)

    def get_sent_properties(self, default: JsonObject) -> JsonObject:
        """Return the properties that the deploy sent to AWS, or `default` if the entry does not record them."""
        properties = self.fields.attempted_properties if self.is_failed else self.fields.properties
        return default if properties is None else properties

    def with_created_id(self, physical_id: str) -> "JournalEntry":
        """Return a copy of a pending Cloud Control create that is known to have created `physical_id`."""
        fields = replace(self.fields, physical_id=physical_id, physical_id_recovered_from_error=True)
        return dataclasses.replace(self, fields=replace(fields, provisioned_by="cc-api"))

    def with_mapped_ids(self, id_map: Mapping[str, str]) -> "JournalEntry":
        """Return a copy in which each old id of a re-created resource is replaced by its value in `id_map`."""
        if not id_map:
            return self
        id_pattern = "|".join(map(re.escape, sorted(id_map, key=len, reverse=True)))
        text = re.sub(rf"(?<![\w-])({id_pattern})(?![\w-])", lambda match: id_map[match[0]], bytes(self.raw).decode())
        return _parse_entry(self.key, msgspec.Raw(text), self.address, is_failed=self.is_failed)

    def to_resource(self) -> Resource:
        """Return the resource that the operation left in AWS, using only the fields of this entry."""
        fields = self.fields
        resource = Resource(fields.resource_type, fields.physical_id or "", self.get_sent_properties({}))
        return replace(resource, provisioned_by=fields.provisioned_by, deletion_policy=fields.deletion_policy)


class ImportedResource(msgspec.Struct, rename="camel"):
    logical_id: str
    physical_id: str
    resource_type: str


class SegmentHeader(msgspec.Struct, rename="camel"):
    operations: list[msgspec.Raw]
    failed_operations: list[msgspec.Raw] = []
    timestamp: float = 0
    reason: str = ""
    initial_deploy: bool = False
    role_arn: str | None = None
    imported_resources: list[ImportedResource] = []
    superseded_logical_ids: list[str] = []


@dataclass(frozen=True)
class Segment:
    index: int
    header: SegmentHeader = field(repr=False)
    completed: Sequence[JournalEntry]
    failed: Sequence[JournalEntry]
    raw: RawFields = field(repr=False)

    @property
    def entries(self) -> list[JournalEntry]:
        return [*self.failed, *self.completed]


class _JournalDocument(msgspec.Struct, rename="camel"):
    segments: list[msgspec.Raw]
    stack_name: str | None = None
    region: str | None = None


@dataclass(frozen=True)
class Journal:
    stack_name: str | None = None
    region: str | None = None
    segments: Sequence[Segment] = ()
    raw: RawFields = field(default_factory=dict, repr=False)

    @staticmethod
    def parse(body: bytes, location: str) -> "Journal":
        raw = decode_json(body, RawFields, location)
        version = decode_json(raw.get("journalVersion", b"null"), object, location)
        if type(version) is not int or version != 1:
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"The `journalVersion` of {location} is not 1, the only version that this release supports. "
                "Upgrade stateshift, or run `cdkd rollback`.",
            )
        document = decode_json(body, _JournalDocument, location)
        segments = [_parse_segment(index, segment, location) for index, segment in enumerate(document.segments)]
        return Journal(document.stack_name, document.region, segments, raw)

    def iter_entries(self) -> Iterator[JournalEntry]:
        return (entry for segment in self.segments for entry in segment.entries)

    def encode_without_failed_entries(self, keys: Collection[str]) -> bytes:
        """Encode the journal without those failed entries of the newest segment whose key is in `keys`."""
        *older, newest_segment = self.segments
        remaining_entries = [entry.raw for entry in newest_segment.failed if entry.key not in keys]
        raw_segment = dict(newest_segment.raw, failedOperations=encode_raw(remaining_entries))
        if not remaining_entries:
            del raw_segment["failedOperations"]
        return encode_indented({**self.raw, "segments": [*(segment.raw for segment in older), raw_segment]})

    def encode_without_newest_segment(self, *, supersede: bool) -> bytes | None:
        """Return None if no segment remains. `supersede` marks the removed logical ids in the previous segment."""
        *older, newest = self.segments
        if not older:
            return None
        raw_segments = [segment.raw for segment in older]
        removed_ids = [*newest.header.superseded_logical_ids, *(entry.address for entry in newest.entries)]
        if supersede and removed_ids:
            superseded_ids = dict.fromkeys([*older[-1].header.superseded_logical_ids, *removed_ids])
            raw_segments[-1] = dict(raw_segments[-1], supersededLogicalIds=encode_raw(list(superseded_ids)))
        return encode_indented({**self.raw, "segments": raw_segments})


def get_segment_index(entry_key: str) -> int:
    return int(entry_key.partition("@")[0])


def _parse_entry(key: str, raw: msgspec.Raw, location: str, parse_error: str = "", *, is_failed: bool) -> JournalEntry:
    minimal = decode_json(raw, _MinimalEntryFields, location)
    try:
        fields = msgspec.json.decode(raw, type=JournalEntryFields)
    except msgspec.ValidationError as error:  # The message quotes a field name or an enum value, never a property.
        parse_error = str(error)[:200]
        fields = JournalEntryFields(minimal.logical_id, minimal.resource_type, physical_id=minimal.physical_id)
        if minimal.change_type == "CREATE":
            fields = replace(fields, change_type="CREATE")
    record = {} if bytes(fields.previous_state) == b"null" else decode_json(fields.previous_state, RawFields, location)
    # A previous record without `properties` is ignored, because restoring it would unset every property.
    has_properties = bytes(record.get("properties", b"null")) != b"null"
    previous = Resource.parse(fields.previous_state, location) if has_properties else None
    return JournalEntry(key, is_failed, fields, previous, parse_error, raw)


def _parse_segment(index: int, body: msgspec.Raw, journal_location: str) -> Segment:
    location = f"Segment {index} of {journal_location}"
    header, raw = decode_json(body, SegmentHeader, location), decode_json(body, RawFields, location)
    unknown_fields = sorted(raw.keys() - set(SegmentHeader.__struct_encode_fields__) - _IGNORED_SEGMENT_FIELDS)
    parse_error = f"The segment has the unknown field {format_list(unknown_fields)}"[:200] if unknown_fields else ""
    key_prefix = f"{index}@{header.timestamp:.0f}"
    completed_entries = [
        _parse_entry(f"{key_prefix}/{position}", raw_entry, location, parse_error, is_failed=False)
        for position, raw_entry in enumerate(header.operations)
    ]
    failed_entries = []
    for raw_entry in header.failed_operations:  # Failed entries are removed individually, so positions are unstable.
        minimal = decode_json(raw_entry, _MinimalEntryFields, location)
        id_hash = hash_sensitive_id(minimal.physical_id or "")[-8:]
        key = f"{key_prefix}/{minimal.change_type[:6]}/{minimal.logical_id}/{id_hash}"
        failed_entries.append(_parse_entry(key, raw_entry, location, parse_error, is_failed=True))
    if len({entry.key for entry in failed_entries}) < len(failed_entries):
        raise CorruptStateError(location, "a failed operation is listed twice")
    return Segment(index, header, completed_entries, failed_entries, raw)
