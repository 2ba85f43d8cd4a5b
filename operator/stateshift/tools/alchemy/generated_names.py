"""Physical names that Alchemy derives from a row's id: `<stack>-<logical id>-<stage>-<base32 of the instance id>`.

Some providers compute the name again at each deploy, and replace the resource if the result differs.
"""

import base64
import json
import re
from collections.abc import Sequence

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import RawFields
from stateshift.core.text import format_list
from stateshift.tools.alchemy.addresses import allows_replacement, format_tag, get_pins, to_file_name
from stateshift.tools.alchemy.row import Row

_INSTANCE_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
_MIN_SUFFIX_LENGTH = 6  # The suffix has 16 characters unless the service allows only short names.


def find_affected_attributes(row: Row, change: Change, *, keeps_logical_id: bool) -> list[str]:
    """Return the attributes whose generated name `change` may alter, the bare name first."""
    suffix = _get_name_suffix(row)
    # If the row returns to the address in its tags, no deploy has seen it anywhere else.
    if suffix is None or row.get_tag(format_tag(change.source)) == format_tag(change.destination):
        return []
    attributes = _to_lowercase_json(row.decode_attributes())
    props = _to_lowercase_json(row.decode_props()) | {name: attributes[name] for name in get_pins(change)}
    stable_names = [text.strip('"') for text in props.values() if text.startswith('"') and suffix in text]
    if keeps_logical_id and not change.is_cross_stack:
        stable_names.append(_get_name_prefix(change.source, row.summary.logical_id) + suffix)
    affected_names = [
        name for name, text in attributes.items() if suffix in text and not any(n in text for n in stable_names)
    ]
    return sorted(affected_names, key=lambda name: (len(attributes[name]), not name.lower().endswith("name")))


def has_name_generated_at(row: Row, address: StackAddress, logical_id: str) -> bool:
    """Return whether an attribute contains the name that Alchemy generates for `logical_id` at `address`."""
    suffix = _get_name_suffix(row)
    return suffix is not None and any(
        _get_name_prefix(address, logical_id) + suffix in text
        for text in _to_lowercase_json(row.decode_attributes()).values()
    )


def require_replacement_allowed(change: Change, attributes: Sequence[str]) -> str:
    """Return a warning about the affected `attributes`. Raises `UnsafeMove` unless `change` has `allowReplace`."""
    risk = (
        f"{change.source} ({change.identity.type}) has a name generated from its stack, id and stage "
        f"(in {format_list(attributes, 3)}), so as {change.destination} the next deploy may replace it."
    )
    if allows_replacement(change):
        return f"{risk} Read `alchemy plan` before you deploy."
    raise TerminalError(
        Reason.UNSAFE_MOVE,
        f"{risk} To keep the resource, add `pin: [{attributes[0]}]` to the move, and the line "
        f"`{_format_prop(change.source, attributes[0])}` to the resource's props in the program. "
        "To accept a replacement, add `allowReplace: true`.",
    )


def format_pin_hint(change: Change, attribute: str) -> str:
    return f"// In the props of {change.destination}:\n{_format_prop(change.destination, attribute)}"


def _format_prop(address: StackAddress, attribute: str) -> str:
    """Return a line of TypeScript with the value's location, because plans and messages contain no values."""
    key = attribute if attribute.isidentifier() else json.dumps(attribute)
    return f"{key}: {json.dumps(f'<attr.{attribute} of {address.stack}/{to_file_name(address.address)}>')},"


def _get_name_suffix(row: Row) -> str | None:
    if not (row.instance_id and _INSTANCE_ID_PATTERN.fullmatch(row.instance_id)):
        return None
    return base64.b32encode(bytes.fromhex(row.instance_id)).decode().lower()[:_MIN_SUFFIX_LENGTH]


def _get_name_prefix(address: StackAddress, logical_id: str) -> str:
    stack, stage = address.stack.name.split("/")
    return re.sub(r"[^a-z0-9-]", "-", f"{stack}-{logical_id}-{stage}-".lower())


def _to_lowercase_json(fields: RawFields) -> dict[str, str]:
    """Some services store names in lower case."""
    return {name: bytes(value).decode("latin-1").lower() for name, value in fields.items()}
