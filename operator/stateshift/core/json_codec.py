"""Decoding JSON that holds secrets. An error names the location, and never the value."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError

MAX_STATE_BYTES = 512 * 2**20
"""The size limit of a state, both as stored and decompressed."""

acquire_memory: ContextVar[Callable[..., bool]] = ContextVar("acquire_memory", default=lambda *_: False)
"""In the operator, `MemoryLimiter.acquire`. Called with the size of each object body and each decompressed chunk."""

ValueT = TypeVar("ValueT")

JsonObject = dict[str, Any]
RawFields = dict[str, msgspec.Raw]
"""A JSON object whose values are kept as the bytes that were read."""

_NULL = msgspec.Raw(b"null")
_LOSSLESS_DECODER = msgspec.json.Decoder(float_hook=lambda text: msgspec.Raw(text.encode()))


def decode_json(body: bytes | msgspec.Raw, expected_type: type[ValueT], uri: str) -> ValueT:
    try:
        return msgspec.json.decode(body, type=expected_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _translate_decode_error(uri, error) from None


def decode_optional_field(fields: RawFields, name: str, expected_type: type[ValueT], uri: str) -> ValueT | None:
    """Return None if the field `name` is missing or null."""
    value = fields.get(name, _NULL)
    return None if value == _NULL else decode_json(value, expected_type, f"`{name}` of {uri}")


def decode_json_losslessly(body: bytes | msgspec.Raw, uri: str) -> Any:
    """Decode a value that will be written back. A number with a fraction or an exponent stays `Raw`."""
    try:
        return _LOSSLESS_DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _translate_decode_error(uri, error) from None


def encode_raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))


def encode_indented(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2)


class CorruptStateError(TerminalError):
    def __init__(self, uri: str, problem: str) -> None:
        message = f"{uri} is damaged: {problem}. Repair the object, or restore an earlier version."
        super().__init__(Reason.DAMAGED_STATE, message)
        self.uri = uri
        self.problem = problem


class SizeLimitError(TerminalError):
    def __init__(self, uri: str) -> None:
        message = f"{uri} exceeds the limit of {MAX_STATE_BYTES >> 20} MiB. Split it with the tool's own commands."
        super().__init__(Reason.LIMIT_EXCEEDED, message)
        self.uri = uri


class NestingLimitError(TerminalError):
    def __init__(self, uri: str) -> None:
        message = f"{uri} nests hundreds of levels deep, which exceeds the limit. Check which program wrote it."
        super().__init__(Reason.LIMIT_EXCEEDED, message)
        self.uri = uri


def _translate_decode_error(uri: str, error: Exception) -> TerminalError:
    if isinstance(error, RecursionError):
        return NestingLimitError(uri)
    return CorruptStateError(uri, "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else str(error))
