"""A state file of version 4. An edit preserves the bytes of everything that it does not change."""

import codecs
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Annotated
from uuid import uuid4

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import DestroyGuard, ResourceIdentity, hash_sensitive_id
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, RawFields, decode_json, encode_raw
from stateshift.core.locks import FencingToken
from stateshift.core.state_format import State
from stateshift.core.storage import Blob
from stateshift.tools.terraform import addresses, guard_markers
from stateshift.tools.terraform.addresses import Address, InstanceKey, ModulePath, Resource, decode_address
from stateshift.tools.terraform.encryption import Cipher, Envelope
from stateshift.tools.terraform.json_style import JsonStyle
from stateshift.tools.terraform.resources import EntryHeader, Instance, ResourceEntry

_DEFAULT_TERRAFORM_VERSION = "1.4.0"  # The first with `terraform_data`, for a new state with only an interlock.
_MAX_SERIAL = 2**64 - 1
_PLACEHOLDER_IDS = frozenset(
    form for id in ("none", "-", "0", "id", "static", "placeholder", "default") for form in (id, hash_sensitive_id(id))
)
_TYPES_WITH_VALUE_IDS = frozenset({
    "random_integer", "local_file", "local_sensitive_file", "time_offset", "time_rotating", "time_sleep", "time_static",
})  # fmt: skip
"""Their id is a small number, a timestamp or a content hash, which unrelated objects share."""


class StateHeader(msgspec.Struct):
    version: int | None = None
    terraform_version: str = _DEFAULT_TERRAFORM_VERSION
    serial: Annotated[int, msgspec.Meta(ge=0)] = 0
    lineage: str = ""


@dataclass(frozen=True)
class TerraformState(State):
    has_atomic_writes = True

    location: str
    fields: RawFields = field(default_factory=dict, repr=False)
    """The top-level fields in file order, with a placeholder for `resources`. Empty if there is no state."""
    entries: Mapping[Address, ResourceEntry] = field(default_factory=dict, repr=False)
    style: JsonStyle = field(default_factory=JsonStyle)
    envelope: Envelope | None = None
    """OpenTofu's encryption settings, if the state is encrypted."""
    blob: Blob | None = None
    """The stored object as it was read. None or an empty object if the state does not exist yet."""
    template_blob: Blob | None = None
    """If the state does not exist yet, a state in the same store whose storage settings it inherits."""
    is_edited: bool = False
    pending_token: FencingToken | None = None
    """The run whose pending marker the stored state holds. `entries` does not include the marker."""

    @staticmethod
    def from_blob(blob: Blob | None, location: str, cipher: Cipher) -> "TerraformState":
        if blob is None or not blob.body:
            return TerraformState(location, blob=blob)
        body, envelope = blob.body, None
        fields = _decode_fields(body, location)
        if "encryption_version" in fields:
            body, envelope = cipher.decrypt(fields, location)
            fields = _decode_fields(body, location)
        _validate_header(_decode_header(fields, location), location)
        style = JsonStyle.from_document(body)
        entries = _decode_entries(fields.get("resources"), style, location)
        return TerraformState(location, fields | {"resources": encode_raw([])}, entries, style, envelope, blob)

    @property
    def version(self) -> str | None:
        return self.blob.content_version if self.blob and self.blob.body else None

    @cached_property
    def header(self) -> StateHeader:
        return _decode_header(self.fields, self.location)

    @cached_property
    def providers(self) -> Collection[str]:
        """The real providers, without missing aliases."""
        texts = {text for entry in self.entries.values() for text in entry.list_providers()}
        providers = filter(None, map(addresses.decode_provider, texts))
        return {str(guard_markers.split_missing_alias(provider)[0]) for provider in providers}

    @cached_property
    def dependency_names(self) -> set[str]:
        """Every address in the `dependencies` or `depends_on` of any object."""
        headers = [header for entry in self.entries.values() for header in entry.objects]
        name_lists = [header.dependencies for header in headers] + [header.depends_on for header in headers]
        return set[str]().union(*filter(None, name_lists))

    @cached_property
    def modules(self) -> set[ModulePath]:
        """The module instances that directly contain a managed object."""
        return {block.module for block, entry in self.entries.items() if entry.objects and not block.is_data}

    @property
    def is_opentofu(self) -> bool:
        """A state does not name its binary, but Terraform neither encrypts a state nor writes it on one line."""
        return self.envelope is not None or not self.style.newline

    def list_addresses(self) -> Iterator[str]:
        return (str(block._replace(key=key)) for block, entry in self.entries.items() for key in entry.list_keys())

    def get_identity(self, address: str) -> ResourceIdentity | None:
        if address not in self._identity_cache:
            instance = self.get_instance(parsed_address := decode_address(address))
            self._identity_cache[address] = instance.get_identity(parsed_address, self.location) if instance else None
        return self._identity_cache[address]

    def get_fingerprint(self, address: str) -> object | None:
        instance, identity = self.get_instance(parsed_address := decode_address(address)), self.get_identity(address)
        if not (instance and identity) or (identity.id is None and not parsed_address.is_data):
            return None
        return instance.get_fingerprint(self.location)

    def is_distinctive(self, identity: ResourceIdentity) -> bool:
        return not (identity.id is None or identity.id in _PLACEHOLDER_IDS or identity.type in _TYPES_WITH_VALUE_IDS)

    def may_have_guard(self, address: str) -> bool:
        instance = self.get_instance(decode_address(address))
        return instance is not None and bool(instance.alias_marker or instance.dependency_marker)

    def has_guard(self, address: str, guard: DestroyGuard) -> bool:
        instance = self.get_instance(decode_address(address))
        return instance is not None and guard.fingerprint in (instance.alias_marker, instance.dependency_marker)

    def get_instances(self, block: Address) -> Mapping[InstanceKey, Instance]:
        entry = self.entries.get(block)
        return entry.get_instances(self.location) if entry else {}

    def get_instance(self, address: Address) -> Instance | None:
        return self.get_instances(address.block).get(address.key)

    def require_instance(self, address: str) -> Instance:
        """Return the instance at an address that a plan has already resolved in this state."""
        return self.get_instances((parsed_address := decode_address(address)).block)[parsed_address.key]

    def with_entries(
        self, updates: Mapping[Address, ResourceEntry | None], renames: Mapping[Address, Address]
    ) -> "TerraformState":
        """Apply `updates`, where None removes an entry. In an unsorted file, `renames` keep their positions."""
        is_sorted = all(left <= right for left, right in pairwise(entry.sort_key for entry in self.entries.values()))
        entries = {**self.entries, **updates}
        if not is_sorted:
            ordered_blocks = dict.fromkeys(
                block if entries[block] else renames.get(block, block) for block in self.entries
            )
            entries = ordered_blocks | entries
        items = [(block, entry) for block, entry in entries.items() if entry]
        if is_sorted:
            items.sort(key=lambda item: item[1].sort_key)
        return replace(self, entries=dict(items), is_edited=True)

    def with_serial(self, serial: int) -> "TerraformState":
        return replace(self, fields=self.fields | {"serial": encode_raw(serial)}, is_edited=True)

    def initialize(self, template: "TerraformState | None" = None) -> "TerraformState":
        """Turn an absent state into an empty one with a new lineage, and the style and encryption of `template`."""
        if self.fields:
            return self
        template = template or self
        header = {"version": 4, "terraform_version": template.header.terraform_version, "serial": 0}
        values = header | {"lineage": str(uuid4()), "outputs": {}, "resources": [], "check_results": None}
        fields = {name: encode_raw(value) for name, value in values.items()}
        return replace(self, fields=fields, style=template.style, envelope=template.envelope, is_edited=True)

    def encode(self, cipher: Cipher) -> bytes:
        """Return the bytes to store, encrypted if the state has an `envelope`."""
        if self.blob and not self.is_edited:
            return self.blob.body
        body = self.style.encode_document(self.fields, [entry.text for entry in self.entries.values()])
        if self.envelope is None:
            return body
        return cipher.encrypt(self.envelope, body, self.header.serial, self.header.lineage, self.location)

    @cached_property
    def _identity_cache(self) -> dict[str, ResourceIdentity | None]:
        return {}


def _decode_fields(body: bytes, location: str) -> RawFields:
    if body.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise CorruptStateError(location, "it begins with a byte order mark, and Terraform reads only plain UTF-8")
    return decode_json(body, RawFields, location)


def _decode_header(fields: RawFields, location: str) -> StateHeader:
    header_fields = {name: fields[name] for name in StateHeader.__struct_fields__ if name in fields}
    return decode_json(encode_raw(header_fields), StateHeader, location)


def _validate_header(header: StateHeader, location: str) -> None:
    if header.version is None:
        raise CorruptStateError(location, "it has no `version`, so it may not be a Terraform state")
    if header.version != 4:
        hint = "Apply it once with Terraform 0.12 or later" if header.version < 4 else "Upgrade stateshift"
        message = f"{location} has state version {header.version}, and this release supports version 4. {hint}."
        raise TerminalError(Reason.UNSUPPORTED_STATE, message)
    if header.serial >= _MAX_SERIAL:
        raise CorruptStateError(location, f"its `serial` has reached the maximum of {_MAX_SERIAL}")


def _decode_entries(resources: msgspec.Raw | None, style: JsonStyle, location: str) -> dict[Address, ResourceEntry]:
    if resources is None or resources == encode_raw(None):
        return {}
    field_location = f"`resources` of {location}"
    headers = decode_json(resources, list[EntryHeader], field_location)
    modules = {text: _decode_module(text, location) for text in {header.module for header in headers}}
    types = {header.type for header in headers}
    for name in types.union([header.name for header in headers]):
        if not addresses.is_identifier(name) or (name in ("module", "data") and name in types):
            raise CorruptStateError(location, f"{name[:200]!r} cannot be the `type` or `name` of a resource")
    entries: dict[Address, ResourceEntry] = {}
    for header, text in zip(headers, decode_json(resources, list[msgspec.Raw], field_location), strict=True):
        block = Address(modules[header.module], Resource(header.mode, header.type, header.name))
        entry = ResourceEntry(header, text)
        if (first := entries.setdefault(block, entry)) is not entry:
            entries[block] = first.merge_with(entry, style, location)
    return entries


def _decode_module(text: str, location: str) -> ModulePath:
    with suppress(addresses.AddressSyntaxError):
        address = decode_address(text) if text else Address()
        is_too_deep = len(address.module) > addresses.MAX_MODULE_DEPTH
        if not (address.resource or addresses.WILDCARD in address.keys or is_too_deep):
            return address.module
    raise CorruptStateError(location, f"{text[:200]!r} is not the address of a module")
