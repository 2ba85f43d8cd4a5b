"""Encodes JSON in the style of an existing state file. Terraform indents it, and OpenTofu writes one line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from stateshift.core.json_codec import RawFields

_OPENING_BRACE = re.compile(rb"\s*\{(?:(\r?\n)([ \t]{0,16}))?")
_ESCAPED_BY_GO = re.compile("[<>&\u2028\u2029]")


@dataclass(frozen=True)
class JsonStyle:
    newline: bytes = b"\n"
    """Empty if the document is on one line."""
    indent: bytes = b"  "
    trailer: bytes = b"\n"

    @staticmethod
    def from_document(body: bytes) -> "JsonStyle":
        match = _OPENING_BRACE.match(body)
        assert match, "`body` must be a JSON object"
        return JsonStyle(match[1] or b"", match[2] or b"", body[body.rindex(b"}") + 1 :])

    def encode_value(self, value: object, depth: int) -> bytes:
        text = msgspec.json.format(msgspec.json.encode(value), indent=len(self.indent) or -1)
        return text.replace(b"\n", self.newline + self.indent * depth)

    def encode_document(self, fields: RawFields, resources: Sequence[bytes | msgspec.Raw]) -> bytes:
        """Copy `resources` verbatim and only once, because they can total hundreds of megabytes."""
        field_indent, resource_indent = (self.newline + self.indent * depth for depth in (1, 2))
        colon = b": " if self.newline else b":"
        chunks: list[bytes | msgspec.Raw] = []
        for name, value in fields.items():
            chunks += (b"," if chunks else b"{", field_indent, msgspec.json.encode(name), colon)
            if name != "resources":
                chunks.append(self.encode_value(value, depth=1))
            elif resources:
                elements: list[bytes | msgspec.Raw] = [b"," + resource_indent] * (2 * len(resources) - 1)
                elements[::2] = resources
                chunks += (b"[", resource_indent, *elements, field_indent, b"]")
            else:
                chunks.append(b"[]")
        return b"".join((*chunks, self.newline, b"}", self.trailer))


def encode_go_json(value: object) -> bytes:
    """Encode `value` with the escapes of Go's `encoding/json`."""
    return _ESCAPED_BY_GO.sub(lambda match: f"\\u{ord(match[0]):04x}", msgspec.json.encode(value).decode()).encode()


def set_field(fields: RawFields, name: str, value: object, field_order: Sequence[str]) -> RawFields:
    """Return `fields` with `name` set, or removed if `value` is None. A new field is inserted by `field_order`."""
    if value is None:
        return {key: raw for key, raw in fields.items() if key != name} if name in fields else fields
    encoded_value = msgspec.Raw(encode_go_json(value))
    if name in fields:
        return fields | {name: encoded_value}
    items, later_names = list(fields.items()), field_order[field_order.index(name) + 1 :]
    position = next((index for index, (key, _) in enumerate(items) if key in later_names), len(items))
    return dict([*items[:position], (name, encoded_value), *items[position:]])
