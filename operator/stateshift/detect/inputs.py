"""Parsing the JSON that other tools produce. An error names the file and the position, and never a value."""

import json
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError

T = TypeVar("T")

MAX_DEPTH = 64


class NestingLimitError(TerminalError):
    def __init__(self, file: str) -> None:
        message = f"{file} is nested deeper than the limit of {MAX_DEPTH} levels. Check the program that wrote it."
        super().__init__(Reason.LIMIT_EXCEEDED, message)
        self.file = file


def decode_text(body: bytes, file: str, max_bytes: int) -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell's `>` writes."""
    if len(body) > max_bytes:
        message = f"{file} is larger than the limit of {max_bytes >> 20} MiB. Split it."
        raise TerminalError(Reason.LIMIT_EXCEEDED, message)
    try:
        return body.decode(json.detect_encoding(body))
    except UnicodeDecodeError as error:
        message = f"{file} is not text at byte {error.start}. Save it as UTF-8."
        raise TerminalError(Reason.INVALID_INPUT, message) from None


def parse_json(text: str, schema: type[T], file: str, expected: str) -> T:
    """`expected` completes the error "`file` is not ...", and says how to produce valid input."""
    try:
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError as error:
        raise TerminalError(Reason.INVALID_INPUT, f"{file} is not {expected}: {error}.") from None
    except RecursionError:
        raise NestingLimitError(file) from None


def require_max_depth(values: Iterable[Any], file: str) -> None:
    """Raise `NestingLimitError` unless `values` are shallow enough to be traversed recursively."""
    level = [value for value in values if type(value) in (dict, list)]
    for _ in range(MAX_DEPTH):
        containers = (value.values() if type(value) is dict else value for value in level)
        level = [item for container in containers for item in container if type(item) in (dict, list)]
    if level:
        raise NestingLimitError(file)
