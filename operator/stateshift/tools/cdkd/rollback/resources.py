"""A resource record of a cdkd state, and functions that compare and convert its properties."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from stateshift.core.json_codec import JsonObject, decode_json, decode_json_losslessly, encode_raw
from stateshift.tools.cdkd.state import Generation


class Provenance(msgspec.Struct):
    """The region and the versions from which a dynamic reference was resolved at deploy time."""

    region: str | None = None
    versions: list[str | int] = []


class Resource(msgspec.Struct, frozen=True, rename="camel"):
    type: str = msgspec.field(name="resourceType")
    id: str = msgspec.field(name="physicalId", default="")
    properties: JsonObject = {}
    attributes: JsonObject = {}
    provisioned_by: str | None = None
    stored_dependencies: list[str] | None = msgspec.field(name="dependencies", default=None)
    deletion_policy: Any = None
    update_replace_policy: Any = None
    reference_provenance: dict[str, Provenance] = {}
    name_generation: Generation = 0
    name_generation_high: Generation = 0
    raw: msgspec.Raw = msgspec.field(name="", default=msgspec.Raw(b"{}"))
    """The complete JSON record, including the fields that this class does not declare."""

    @staticmethod
    def parse(raw: msgspec.Raw, location: str) -> "Resource":
        return replace(decode_json(raw, Resource, location), raw=raw)

    def __repr__(self) -> str:
        return f"<{self.type} {self.id}>"

    @property
    def dependencies(self) -> list[str]:
        return self.stored_dependencies or []

    def select_properties(self, names: Iterable[str]) -> JsonObject:
        return {name: self.properties[name] for name in names if self.properties.get(name) is not None}

    def with_fields(self, **fields: object) -> "Resource":
        """Return a copy with `fields` set in the JSON record. A value of None removes the field."""
        merged_fields = decode_json_losslessly(self.raw, self.id) | fields
        record = {name: value for name, value in merged_fields.items() if name not in fields or value is not None}
        return Resource.parse(encode_raw(record), self.id)


def is_json_equal(left: object, right: object) -> bool:
    """Compare two values as JSON, where `true` does not equal `1`."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(is_json_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_json_equal, left, right))
    return left == right and isinstance(left, bool) == isinstance(right, bool)


def list_changed_keys(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Return the keys whose values differ. A null value equals an absent key."""
    return [key for key in {**after, **before} if not is_json_equal(before.get(key), after.get(key))]


def iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)


def parse_boolean(value: object) -> bool:
    """Parse a template's boolean, which may be written as a string."""
    return value is True or value == "true"


def to_tag_map(tags: Any) -> JsonObject:
    return tags if isinstance(tags, dict) else {tag["Key"]: tag.get("Value", "") for tag in tags or ()}


def to_tag_list(tags: Any) -> list[JsonObject]:
    return [{"Key": key, "Value": value} for key, value in to_tag_map(tags).items()]


def subtract_items(items: Iterable[Any], excluded: Collection[Any]) -> list[Any]:
    return [item for item in items if not any(is_json_equal(item, candidate) for candidate in excluded)]


def rename_keys(value: Any, aliases: Mapping[str, str]) -> Any:
    """Rename keys at every depth of `value`, from the template's names to the API's names."""
    if isinstance(value, list):
        return [rename_keys(item, aliases) for item in value]
    if isinstance(value, dict):
        return {aliases.get(key, key): rename_keys(item, aliases) for key, item in value.items()}
    return value
