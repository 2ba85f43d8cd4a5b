"""The entries of a state's `resources` and their instances. An entry is decoded in full only when it is needed."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec

from stateshift.core import json_codec
from stateshift.core.changes import ResourceIdentity, hash_sensitive_id
from stateshift.core.json_codec import CorruptStateError, JsonObject, RawFields
from stateshift.detect.compare import ABSENT, get_at_path, iter_leaves
from stateshift.tools.terraform import addresses, guard_markers
from stateshift.tools.terraform.addresses import Address, InstanceKey, ProviderAddress
from stateshift.tools.terraform.json_style import JsonStyle, set_field

MAX_ID_LENGTH = 2048

_ENTRY_FIELD_ORDER = ("module", "mode", "type", "name", "each", "provider", "instances")
_OBJECT_FIELD_ORDER = (
    "index_key", "status", "deposed", "provider", "schema_version", "attributes", "attributes_flat",
    "sensitive_attributes", "identity_schema_version", "identity", "private", "dependencies", "depends_on",
    "create_before_destroy", "skip_destroy",
)  # fmt: skip
_NULL = msgspec.Raw(b"null")
_UNSET_VALUES = (_NULL, msgspec.Raw(b'""'))


class ObjectHeader(msgspec.Struct, gc=False):
    """The fields that are decoded for every element of an entry's `instances`."""

    index_key: Annotated[int, msgspec.Meta(ge=0, le=addresses.MAX_INDEX)] | str | None = None
    deposed: str | None = None
    provider: str | None = None
    dependencies: tuple[str, ...] | None = None
    depends_on: tuple[str, ...] | None = None

    @property
    def key(self) -> InstanceKey:
        return unicodedata.normalize("NFC", self.index_key) if isinstance(self.index_key, str) else self.index_key


class EntryHeader(msgspec.Struct, gc=False):
    """The fields that are decoded for every entry."""

    mode: Literal["managed", "data"]
    type: str
    name: str
    module: str = ""
    provider: str | None = None
    instances: tuple[ObjectHeader, ...] | None = None


class _IdAttribute(msgspec.Struct, gc=False):
    id: Any = None


class _ObjectId(msgspec.Struct, gc=False):
    attributes: _IdAttribute | None = None


class _EntryIds(msgspec.Struct, gc=False):
    instances: list[_ObjectId] | None = None


@dataclass(frozen=True)
class Instance:
    """The current object and the deposed objects at one address. They always move together."""

    objects: tuple[RawFields, ...] = field(repr=False)
    """Elements of `instances`, the current object first, without any destroy guard."""
    provider: ProviderAddress
    """The real provider, even while a missing alias replaces it in the state."""
    entry_fields: RawFields = field(repr=False)
    """The fields of the entry that the instance was read from."""
    alias_marker: str = ""
    """The marker of the missing alias on its entry, if there is one."""
    dependency_marker: str = ""
    """The marker of its self-dependency, if there is one."""

    @property
    def has_pending_destroy(self) -> bool:
        """Whether any code would destroy one of `objects`, because that object is tainted or deposed."""
        last = self.objects[-1]
        return last.get("status", _NULL) not in _UNSET_VALUES or last.get("deposed", _NULL) not in _UNSET_VALUES

    def get_identity(self, address: Address, location: str) -> ResourceIdentity:
        assert address.resource
        resource_type, current = address.resource.type, self.objects[0]
        if address.is_data:  # Any refresh can change the id of a data source.
            return ResourceIdentity(resource_type)
        attribute: _IdAttribute | None = json_codec.decode_json(_get_attributes(current), _IdAttribute | None, location)  # type: ignore[arg-type]
        if attribute is None or type(attribute.id) not in (str, int) or attribute.id == "":
            return ResourceIdentity(resource_type)
        id = str(attribute.id)
        is_hashed = len(id) > MAX_ID_LENGTH or _is_sensitive(id, current, location)
        return ResourceIdentity(resource_type, hash_sensitive_id(id) if is_hashed else id)

    def get_fingerprint(self, location: str) -> object:
        """Return the provider and all attributes. An id is not enough: every `random_password` has the id `none`."""
        return self.provider, [
            (
                fields.get("status"),
                fields.get("deposed"),
                json_codec.decode_json_losslessly(_get_attributes(fields), location),
            )
            for fields in self.objects
        ]

    def decode_attributes(self, location: str) -> object:
        """Return the attributes of the current object."""
        return json_codec.decode_json_losslessly(_get_attributes(self.objects[0]), location)


class ResourceEntry:
    __slots__ = ("_instances", "header", "objects", "text")

    def __init__(self, header: EntryHeader, text: bytes | msgspec.Raw) -> None:
        self.header = header
        self.text = text
        self.objects = header.instances or ()
        self._instances: dict[InstanceKey, Instance] | None = None

    @staticmethod
    def from_fields(fields: RawFields, style: JsonStyle) -> "ResourceEntry":
        text = style.encode_value(fields, depth=2)
        return ResourceEntry(msgspec.json.decode(text, type=EntryHeader), text)

    @staticmethod
    def from_instances(block: Address, instances: Mapping[InstanceKey, Instance], style: JsonStyle) -> "ResourceEntry":
        """`instances` must share one provider configuration. Unknown entry fields come from the first instance."""
        assert block.resource
        first = next(iter(instances.values()))
        has_provider_keys = any(instance.provider.key for instance in instances.values())
        alias_marker = max(instance.alias_marker for instance in instances.values())

        def format_provider(instance: Instance) -> str:
            return str(guard_markers.add_missing_alias(instance.provider, alias_marker))

        fields = set_field(first.entry_fields, "module", str(Address(block.module)) or None, _ENTRY_FIELD_ORDER)
        fields = set_field(fields, "name", block.resource.name, _ENTRY_FIELD_ORDER)
        entry_provider = None if has_provider_keys else format_provider(first)
        fields = set_field(fields, "provider", entry_provider, _ENTRY_FIELD_ORDER)
        objects = []
        for key in sorted(instances, key=lambda key: (key is not None, isinstance(key, str), key)):
            provider = format_provider(instances[key]) if has_provider_keys else None
            for object_fields in _encode_objects(instances[key], block):
                keyed_fields = set_object_field(object_fields, "index_key", key)
                objects.append(set_object_field(keyed_fields, "provider", provider))
        return ResourceEntry.from_fields(fields | {"instances": json_codec.encode_raw(objects)}, style)

    @property
    def sort_key(self) -> tuple[str, str, str, str]:
        """Terraform and OpenTofu write entries in this order."""
        return self.header.module, self.header.mode, self.header.type, self.header.name

    @property
    def has_guard(self) -> bool:
        providers = filter(None, map(addresses.decode_provider, self.list_providers()))
        has_alias = any(guard_markers.split_missing_alias(provider)[1] for provider in providers)
        return has_alias or any(self.split_dependencies(header)[1] for header in self.objects)

    def list_keys(self) -> dict[InstanceKey, None]:
        """Return the instance keys as an ordered set."""
        return dict.fromkeys(header.key for header in self.objects)

    def list_providers(self) -> Iterator[str]:
        return filter(None, (self.header.provider, *(header.provider for header in self.objects)))

    def list_ids(self) -> list[str]:
        """Return the string ids without decoding other attributes. An entry of an unexpected shape has none."""
        try:
            objects = msgspec.json.decode(self.text, type=_EntryIds).instances or ()
        except msgspec.ValidationError:
            return []
        return [item.attributes.id for item in objects if item.attributes and isinstance(item.attributes.id, str)]

    def split_dependencies(self, header: ObjectHeader) -> tuple[Sequence[str], str]:
        """Return the real `dependencies` of one of `objects`, and the marker of its self-dependency."""
        if not header.dependencies:
            return (), ""
        prefix = _get_config_prefix(self.header.module)
        own_address = f"{prefix}{self.header.type}.{self.header.name}"
        return guard_markers.split_self_dependency(header.dependencies, own_address)

    def get_instances(self, location: str) -> Mapping[InstanceKey, Instance]:
        if self._instances is None:
            self._instances = self._decode_instances(location)
        return self._instances

    def merge_with(self, later: "ResourceEntry", style: JsonStyle, location: str) -> "ResourceEntry":
        """Combine two entries for one resource, as Terraform does when it reads them."""
        (_, objects), (fields, later_objects) = self._decode_fields(location), later._decode_fields(location)
        return ResourceEntry.from_fields(fields | {"instances": json_codec.encode_raw(objects + later_objects)}, style)

    def _decode_fields(self, location: str) -> tuple[RawFields, list[RawFields]]:
        fields = json_codec.decode_json(self.text, RawFields, location)
        return fields, json_codec.decode_json(fields["instances"], list[RawFields], location) if self.objects else []

    def _decode_instances(self, location: str) -> dict[InstanceKey, Instance]:
        entry_fields, objects = self._decode_fields(location)
        objects_by_key: dict[InstanceKey, dict[str, RawFields]] = {}
        providers: dict[InstanceKey, str] = {}
        dependency_markers: dict[InstanceKey, str] = {}
        for header, fields in zip(self.objects, objects, strict=True):
            key, deposed_key = header.key, header.deposed or ""
            if objects_by_key.setdefault(key, {}).setdefault(deposed_key, fields) is not fields:
                raise CorruptStateError(location, f"{self._name} has two objects under one key")
            providers.setdefault(key, header.provider or self.header.provider or "")
            dependencies, marker = self.split_dependencies(header)
            if marker:
                dependency_markers[key] = marker
                objects_by_key[key][deposed_key] = set_object_field(fields, "dependencies", dependencies or None)
        instances = {}
        for key, by_deposed_key in objects_by_key.items():
            provider = addresses.decode_provider(providers[key])
            if provider is None:
                raise CorruptStateError(location, f"{self._name} has no `provider` that Terraform can read")
            provider, alias_marker = guard_markers.split_missing_alias(provider)
            ordered = tuple(by_deposed_key[deposed_key] for deposed_key in sorted(by_deposed_key))
            instances[key] = Instance(ordered, provider, entry_fields, alias_marker, dependency_markers.get(key, ""))
        return instances

    @property
    def _name(self) -> str:
        return ".".join(filter(None, (self.header.module, self.header.type, self.header.name)))


def set_object_field(fields: RawFields, name: str, value: object) -> RawFields:
    return set_field(fields, name, value, _OBJECT_FIELD_ORDER)


def decode_dependencies(fields: RawFields, field_name: str) -> list[str]:
    return (field_name in fields and msgspec.json.decode(fields[field_name])) or []


@lru_cache(maxsize=1024)
def _get_config_prefix(module: str) -> str:
    return f"{addresses.decode_address(module).config}." if module else ""


def _encode_objects(instance: Instance, block: Address) -> Sequence[RawFields]:
    if not instance.dependency_marker:
        return instance.objects
    current, *deposed_objects = instance.objects
    dependencies = guard_markers.add_self_dependency(
        decode_dependencies(current, "dependencies"), addresses.format_config(block), instance.dependency_marker
    )
    return set_object_field(current, "dependencies", dependencies), *deposed_objects


def _get_attributes(fields: RawFields) -> msgspec.Raw:
    return fields.get("attributes") or fields.get("attributes_flat") or _NULL


def _is_sensitive(id: str, fields: RawFields, location: str) -> bool:
    """Return whether `id` is or contains a sensitive attribute. Providers often build an id from a name."""
    paths: list[list[JsonObject]] | None
    paths = json_codec.decode_json(fields.get("sensitive_attributes", _NULL), list[list[JsonObject]] | None, location)  # type: ignore[arg-type]
    if not paths:
        return False
    attributes = json_codec.decode_json(_get_attributes(fields), JsonObject, location)
    values = (leaf for path in paths for _, leaf in iter_leaves(_resolve_sensitive_path(attributes, path)))
    return any(_contains_value(id, value) for value in values)


def _resolve_sensitive_path(value: object, path: list[JsonObject]) -> object:
    """Return the value at `path`, or the enclosing value if a step cannot be followed, such as one into a set."""
    for depth, step in enumerate(path):
        key = step.get("value")
        key = key.get("value") if isinstance(key, dict) else key  # An index is stored with its type.
        child = get_at_path(value, (key,)) if isinstance(key, str) or (isinstance(key, int) and key >= 0) else ABSENT
        if child is ABSENT:
            return value if depth else None
        value = child
    return value


def _contains_value(id: str, value: object) -> bool:
    """A number must equal the whole id, because most ids contain a digit."""
    return value in id if isinstance(value, str) and value else isinstance(value, int) and str(value) == id
