"""One resource of a checkpoint: the decoded fields that edits need, and the raw bytes that were read."""

import msgspec

from stateshift.core.changes import DestroyGuard, ResourceIdentity, hash_sensitive_id
from stateshift.core.json_codec import JsonObject, decode_json, decode_json_losslessly, encode_raw
from stateshift.tools.pulumi.urns import PROVIDER_TYPE_PREFIX, ROOT_TYPE, split_provider_reference

_GUARD_PREFIX = "stateshift-guard:"
"""Begins the `sourcePosition` of an entry whose `protect` is a destroy guard: `PREFIX fingerprint ; original`.

A program that itself sets `protect` may change no other field, and Pulumi drops fields that it does not know.
`sourcePosition` only labels diagnostics, and Pulumi overwrites it exactly when it overwrites `protect`.
"""


class Resource(msgspec.Struct, rename="camel", gc=False):
    urn: str = ""
    type: str = ""
    custom: bool = False
    id: str | None = None
    parent: str | None = None
    provider: str | None = None
    dependencies: list[str] | None = None
    property_dependencies: dict[str, list[str] | None] | None = None
    deleted_with: str | None = None
    replace_with: list[str] | None = None
    view_of: str | None = None
    aliases: list[str] | None = None
    delete: bool = False
    """True for a replaced resource that awaits deletion. Its URN may equal that of a live resource."""
    pending_replacement: bool = False
    external: bool = False
    """True if the program only reads the cloud object, and never deletes it."""
    protect: bool = False
    retain_on_delete: bool = False
    source_position: str | None = None
    taint: bool = False
    refresh_before_update: bool = False
    resource_hooks: JsonObject | None = None
    extension_ref: str | None = None
    snippet_id: str | None = msgspec.field(default=None, name="snippetID")
    additional_secret_outputs: list[str] | None = None
    created: str | None = None
    raw: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    """The complete JSON object. Only this field is written."""

    @staticmethod
    def from_document(document: JsonObject) -> "Resource":
        raw = encode_raw(document)
        resource = decode_json(raw, Resource, document["urn"])
        resource.raw = raw
        return resource

    def decode_document(self) -> JsonObject:
        document: JsonObject = decode_json_losslessly(self.raw, self.urn)
        return document

    def with_fields(self, fields: JsonObject) -> "Resource":
        return Resource.from_document(merge_fields(self.decode_document(), fields))

    @property
    def identity(self) -> ResourceIdentity:
        is_secret = self.id and "id" in (self.additional_secret_outputs or ())
        return ResourceIdentity(self.type, hash_sensitive_id(self.id) if self.id and is_secret else self.id or None)

    @property
    def is_provider(self) -> bool:
        return self.type.startswith(PROVIDER_TYPE_PREFIX)

    @property
    def is_root(self) -> bool:
        return self.type == ROOT_TYPE and not self.parent

    @property
    def provider_urn(self) -> str | None:
        return split_provider_reference(self.provider)[0] if self.provider else None

    @property
    def provider_reference(self) -> str:
        """For a provider, the value of `provider` in the resources that use it."""
        return f"{self.urn}::{self.id or ''}"

    @property
    def guard_fingerprint(self) -> str | None:
        """The fingerprint of the entry's destroy guard, or None if it has none."""
        return self._parse_source_position()[0] if self.protect else None

    @property
    def has_user_protect(self) -> bool:
        return self.protect and self.guard_fingerprint is None

    @property
    def accepts_guard(self) -> bool:
        """False if the user protects it, it owns no cloud object, or it is a view, which no program registers."""
        return not (self.external or self.pending_replacement or self.view_of or self.has_user_protect)

    def has_guard(self, guard: DestroyGuard | None) -> bool:
        return guard is not None and self.guard_fingerprint == guard.fingerprint

    def get_guard_fields(self, guard: DestroyGuard | None) -> JsonObject:
        """Return the fields for `with_fields` that replace any destroy guard with `guard`. A user's `protect` stays."""
        fingerprint, original = self._parse_source_position()
        if guard and self.accepts_guard:
            return {"protect": True, "sourcePosition": f"{_GUARD_PREFIX}{guard.fingerprint};{original}"}
        return {} if fingerprint is None else {"protect": None, "sourcePosition": original or None}

    def with_guard(self, guard: DestroyGuard | None) -> "Resource":
        fields = self.get_guard_fields(guard)
        return self.with_fields(fields) if fields else self

    def _parse_source_position(self) -> tuple[str | None, str]:
        """Return the guard's fingerprint, if any, and the position that Pulumi wrote."""
        position = self.source_position or ""
        if not position.startswith(_GUARD_PREFIX):
            return None, position
        fingerprint, _, original = position.removeprefix(_GUARD_PREFIX).partition(";")
        return fingerprint, original

    def list_dependencies(self) -> list[str]:
        """Return the URNs in the four dependency fields. Unlike a parent or a provider, a dependency can be removed."""
        urns = [*(self.dependencies or ()), *(self.replace_with or ())]
        if self.property_dependencies:
            for property_urns in self.property_dependencies.values():
                urns += property_urns or ()
        return [*urns, self.deleted_with] if self.deleted_with else urns

    def list_links(self) -> list[str]:
        """Return every URN that the resource mentions outside its property values."""
        return [*filter(None, (self.parent, self.provider_urn, self.view_of)), *self.list_dependencies()]


def merge_fields(document: JsonObject, fields: JsonObject) -> JsonObject:
    """Return `document` with `fields` set. A value of None removes its field."""
    return {name: value for name, value in (document | fields).items() if value is not None or name not in fields}
