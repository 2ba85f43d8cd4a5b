"""One row and its edits. An edit preserves the bytes of every field that it does not name.

A moved row is *retagging* until the next deploy. Its status is `updating`, so that the deploy updates the resource's
tags. Its removal policy is `retain`, so that a program that lacks the new FQN only forgets the resource. Its `old`
generation holds the destroy guard, if the run wrote one.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core import json_codec
from stateshift.core.changes import ResourceIdentity
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject, RawFields
from stateshift.core.storage import Blob
from stateshift.tools.alchemy.addresses import FqnPath, split_fqn

SEALED_PREFIX = b"alchemy:sealed:"

_ANNOTATION_KEY = "stateshift"
_MOVED_PROP = {"stateshift:moved": json_codec.encode_raw(True)}
_IDENTIFIER_PATTERN = re.compile(r"^(arn|id|name)$|(Arn|Id|Identifier|Name)$")
_FINISHED_STATUSES = ("created", "updated", "ran")
_UNFINISHED_STATUSES = ("creating", "updating", "deleting", "replacing", "replaced", "running")


class AlchemyV1Error(TerminalError):
    def __init__(self, uri: str) -> None:
        super().__init__(
            Reason.UNSUPPORTED_STATE,
            f"{uri} is state of Alchemy v1 (0.x), which has no instance ids and no lock. "
            "stateshift edits only v2 stores: migrate the app to v2 first.",
        )
        self.uri = uri


class _Namespace(msgspec.Struct, rename="pascal"):
    id: str
    parent: "_Namespace | None" = None


class _Annotation(msgspec.Struct, omit_defaults=True):
    """The data that stateshift keeps in a row. Alchemy drops it when it updates the resource."""

    tag: str | None = msgspec.field(default=None, name="branded")
    """In a retagging row: the stage and FQN in the resource's tags, if known."""
    original_policy: str | None = msgspec.field(default=None, name="policy")
    """In a row that is about to move, or a guarded `old`: its own removal policy, empty if it had none."""
    guard_owner: str | None = msgspec.field(default=None, name="guard")
    """In `old`: the run that set `protect` there. Alchemy keeps all of `old` through a failed update."""


class _Generation(msgspec.Struct, kw_only=True):
    downstream: Sequence[str] | None = None
    old: "_Generation | None" = None
    removal_policy: str | None = msgspec.field(default=None, name="removalPolicy")
    annotation: _Annotation | None = msgspec.field(default=None, name=_ANNOTATION_KEY)


class RowSummary(_Generation, rename="camel"):
    """The fields that are decoded for every row."""

    status: str
    fqn: str = ""
    logical_id: str = ""
    namespace: _Namespace | None = None
    kind: str = "resource"
    resource_type: str = ""
    action_type: str = ""
    instance_id: str | None = None
    adopting: bool = False
    seq: msgspec.Raw = msgspec.Raw()


@dataclass(frozen=True)
class Row:
    uri: str
    encryption_header: bytes = field(repr=False)
    """The first line of a sealed row. Empty for any other row."""
    document: bytes = field(repr=False)
    summary: RowSummary
    blob: Blob | None = None
    """The object that the row was read from, before any edit."""

    @staticmethod
    def parse(body: bytes, uri: str, blob: Blob | None = None) -> "Row":
        body = body.removeprefix(BOM_UTF8)
        header, _, document = body.partition(b"\n") if body.startswith(SEALED_PREFIX) else (b"", b"", body)
        summary = json_codec.decode_json(document, RowSummary, uri)
        if summary.seq and not summary.resource_type:
            raise AlchemyV1Error(uri)
        if not (summary.action_type if summary.kind == "action" else summary.resource_type and summary.instance_id):
            raise CorruptStateError(uri, "Alchemy reads it as a row, but it lacks a type or an `instanceId`")
        return Row(uri, header, document.rstrip(), summary, blob)

    @property
    def body(self) -> bytes:
        return self.encryption_header + b"\n" + self.document if self.encryption_header else self.document

    @property
    def instance_id(self) -> str | None:
        """None for an action."""
        return None if self.summary.kind == "action" else self.summary.instance_id

    @property
    def identity(self) -> ResourceIdentity:
        if self.instance_id is None:
            return ResourceIdentity(f"action:{self.summary.action_type}")
        return ResourceIdentity(self.summary.resource_type, self.instance_id)

    @property
    def dependents(self) -> Sequence[str]:
        return self.summary.downstream or ()

    @property
    def is_retagging(self) -> bool:
        return self.summary.status == "updating" and self.summary.annotation is not None

    @property
    def guard_owner(self) -> str | None:
        """The run whose destroy guard is active on this row."""
        old = self.summary.old
        return old.annotation.guard_owner if self.summary.status == "updating" and old and old.annotation else None

    @property
    def unfinished_status(self) -> str | None:
        """The status, if it belongs to a deploy that is in progress or was interrupted."""
        if self.summary.status in _FINISHED_STATUSES or self.is_retagging:
            return None
        return self.summary.status if self.summary.status in _UNFINISHED_STATUSES else "of an unknown status"

    @property
    def is_first_write(self) -> bool:
        """Whether a deploy writes this version when the FQN has no row yet."""
        return self.summary.status in ("creating", "running") or self.summary.adopting

    def list_dependents_of_all_generations(self) -> Iterator[str]:
        generation: _Generation | None = self.summary
        while generation:
            yield from generation.downstream or ()
            generation = generation.old

    def get_tag(self, default: str) -> str | None:
        """Return the stage and FQN in the resource's tags. They are `default` unless the row is retagging."""
        return self.summary.annotation.tag if self.is_retagging and self.summary.annotation else default

    def get_path(self, fqn: str) -> FqnPath:
        path, namespace = [self.summary.logical_id], self.summary.namespace
        while namespace:
            path.insert(0, namespace.id)
            namespace = namespace.parent
        return tuple(path) if "/".join(path) == fqn else split_fqn(fqn)

    def decode_props(self) -> RawFields:
        return self._decode_object(self._decode_fields(), "props")

    def decode_attributes(self) -> RawFields:
        return self._decode_object(self._decode_fields(), "attr")

    def get_identifiers(self) -> dict[str, bytes]:
        """Return the string attributes that name the cloud object. Adoption changes `instanceId` but not these."""
        values = ((name, bytes(value)) for name, value in self.decode_attributes().items())
        return {name: value for name, value in values if _IDENTIFIER_PATTERN.search(name) and value.startswith(b'"')}

    def can_pin(self, name: str) -> bool:
        return name in self.decode_attributes() and self.decode_props().get(name) in (None, json_codec.encode_raw(None))

    def rename(self, path: FqnPath) -> "Row":
        namespace: JsonObject | None = None
        for segment in path[:-1]:
            namespace = {"Id": segment, "Parent": namespace} if namespace else {"Id": segment}
        return self._update({"fqn": "/".join(path), "logicalId": path[-1], "namespace": namespace})

    def set_retain_policy(self) -> "Row":
        """Return a row that is safe to duplicate: as an orphan it is forgotten, and its resource is kept."""
        policy = self.summary.removal_policy
        if self.instance_id is None or policy in ("retain", "protect"):
            return self
        return self._update({"removalPolicy": "retain", _ANNOTATION_KEY: _Annotation(original_policy=policy or "")})

    def remove_annotation(self) -> "Row":
        return self._update({_ANNOTATION_KEY: None}) if self.summary.annotation and not self.is_retagging else self

    def start_retagging(self, current_tag: str | None) -> "Row":
        if self.instance_id is None or self.is_retagging:
            return self
        old_row, annotation = self.remove_annotation(), self.summary.annotation
        if annotation and annotation.original_policy is not None:
            old_row = old_row._update({"removalPolicy": annotation.original_policy or None})
        row = old_row.set_retain_policy()._update(
            {"status": "updating", "old": msgspec.Raw(old_row.document), _ANNOTATION_KEY: _Annotation(current_tag)}
        )
        return row.expose_stable_outputs() if self.dependents else row

    def cancel_retagging(self) -> "Row":
        """Return the `old` generation of a retagging row, for a row that is back at the address in its tags."""
        fields = self.remove_guard()._decode_fields()
        return self._with_fields(self._decode_object(fields, "old"))._update({"props": fields.get("props")})

    def expose_stable_outputs(self) -> "Row":
        """Return this row with a prop in `old` that makes the pending update a change of props.

        Otherwise Alchemy plans the dependents of an `updating` row with all its outputs unknown, and replaces some.
        """
        return self._update_old({"props": self.decode_props() | _MOVED_PROP}) if self.is_retagging else self

    def add_guard(self, owner: str) -> "Row":
        """Return this retagging row with the destroy guard of `owner`, which replaces any other guard."""
        old = self.remove_guard().summary.old
        annotation = _Annotation(original_policy=(old and old.removal_policy) or "", guard_owner=owner)
        return self._update_old({"removalPolicy": "protect", _ANNOTATION_KEY: annotation})

    def remove_guard(self) -> "Row":
        """Return this row with the removal policy that `old` had before the guard, which may be `protect` too."""
        annotation = self.summary.old and self.summary.old.annotation
        if not (annotation and self.guard_owner):
            return self
        return self._update_old({"removalPolicy": annotation.original_policy or None, _ANNOTATION_KEY: None})

    def rewrite_dependents(self, rewrite: Callable[[Sequence[str]], Sequence[str]]) -> "Row":
        """Return this row with `rewrite` applied to the `downstream` of every generation."""

        def edit_generation(fields: RawFields) -> RawFields:
            current = json_codec.decode_optional_field(fields, "downstream", list[str], self.uri) or []
            desired = list(dict.fromkeys(rewrite(current)))
            return fields if desired == current else fields | {"downstream": json_codec.encode_raw(desired)}

        return self._with_fields(self._map_generations(self._decode_fields(), edit_generation))

    def apply_pins(self, pins: Mapping[str, bool]) -> "Row":
        """In every generation, copy each attribute that maps to True into `props`, and remove the other `pins`."""
        attributes = self.decode_attributes()
        pinned_props = {name: attributes[name] for name, is_pinned in pins.items() if is_pinned and name in attributes}

        def edit_generation(fields: RawFields) -> RawFields:
            props = {name: value for name, value in self._decode_object(fields, "props").items() if name not in pins}
            return fields | {"props": json_codec.encode_raw(props | pinned_props)}

        return self._with_fields(self._map_generations(self._decode_fields(), edit_generation))

    def _map_generations(self, fields: RawFields, edit: Callable[[RawFields], RawFields]) -> RawFields:
        old = self._decode_object(fields, "old")
        return edit(fields) | ({"old": json_codec.encode_raw(self._map_generations(old, edit))} if old else {})

    def _decode_fields(self) -> RawFields:
        return json_codec.decode_json(self.document, RawFields, self.uri)

    def _decode_object(self, fields: RawFields, name: str) -> RawFields:
        return json_codec.decode_optional_field(fields, name, RawFields, self.uri) or {}

    def _update(self, changes: Mapping[str, object]) -> "Row":
        return self._with_fields(_update_fields(self._decode_fields(), changes))

    def _update_old(self, changes: Mapping[str, object]) -> "Row":
        fields = self._decode_fields()
        old = _update_fields(self._decode_object(fields, "old"), changes)
        return self._with_fields(fields | {"old": json_codec.encode_raw(old)})

    def _with_fields(self, fields: RawFields) -> "Row":
        row = Row.parse(json_codec.encode_indented(fields), self.uri, self.blob)
        return replace(row, encryption_header=self.encryption_header)


def _update_fields(fields: RawFields, changes: Mapping[str, object]) -> RawFields:
    """Return `fields` with `changes` applied. A value of None removes the field."""
    updated_fields = fields | {name: json_codec.encode_raw(value) for name, value in changes.items()}
    return {name: value for name, value in updated_fields.items() if changes.get(name, True) is not None}
