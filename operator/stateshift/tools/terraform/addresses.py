"""Addresses of modules, resources, instances and provider configurations.

A key may contain dots, brackets, quotes or a whole address, so addresses are compared as parsed steps and never
as text. `0`, `""` and `"0"` are three different keys, and each differs from no key.
"""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError

MAX_MODULE_DEPTH = 32
MAX_STEPS = 256
MAX_INDEX = 2**63 - 1

_NAME = r'[^\s.\[\]"]++'
_STEP = re.compile(rf'\s*+({_NAME})\s*+(?:\[\s*+("(?:[^"\\\n]|\\.)*+"|[^\]"]*+)\s*+\]\s*+)?(\.|\Z)')
_PROVIDER = re.compile(
    rf'((?:module\.{_NAME}\.)*+)(provider(?:\["[^"]++"\]|\.\s*+{_NAME}))(\.{_NAME})?(\[.++(?<=\]))?', re.DOTALL
)
_NUMBER = re.compile(r"[0-9]{1,30}(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?")
_ESCAPE_SEQUENCE = re.compile(r"\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|\$?\$\{|%?%\{")
_SPECIAL_CHARACTER = re.compile(r'[$%]\{|["\\]|[^ -~]')
_UNESCAPED = {r"\"": '"', r"\\": "\\", r"\n": "\n", r"\r": "\r", r"\t": "\t", "$${": "${", "%%{": "%{"}
_ESCAPED = {text: escape for escape, text in _UNESCAPED.items()}


class Wildcard(Enum):
    ANY_KEY = "*"


WILDCARD = Wildcard.ANY_KEY
InstanceKey = int | str | Wildcard | None


class AddressSyntaxError(ValueError):
    """The message is a clause that completes "X is not an address: "."""


class ModuleCall(NamedTuple):
    name: str
    key: InstanceKey = None


ModulePath = tuple[ModuleCall, ...]


class Resource(NamedTuple):
    mode: str
    """`managed` or `data`."""
    type: str
    name: str


class Address(NamedTuple):
    """The address of a module if `resource` is None. `str` returns the canonical form, which Terraform prints."""

    module: ModulePath = ()
    resource: Resource | None = None
    key: InstanceKey = None

    def __str__(self) -> str:
        steps = [f"module.{call.name}{_format_key(call.key)}" for call in self.module]
        if self.resource:
            mode, type, name = self.resource
            steps.append(f"{'data.' if mode == 'data' else ''}{type}.{name}{_format_key(self.key)}")
        return ".".join(steps)

    @property
    def keys(self) -> tuple[InstanceKey, ...]:
        """The key of each module call, and then the key of the resource."""
        return (*(call.key for call in self.module), *((self.key,) if self.resource else ()))

    @property
    def is_data(self) -> bool:
        return self.resource is not None and self.resource.mode == "data"

    @property
    def config(self) -> "Address":
        """The address without any key. It names a block in the code, as `dependencies` does."""
        return Address(strip_keys(self.module), self.resource)

    @property
    def block(self) -> "Address":
        """The address without the resource's key. It names one entry of the state's `resources`."""
        return self if self.key is None else Address(self.module, self.resource)


class ProviderAddress(NamedTuple):
    """The provider configuration of an object, such as `module.a.provider["…/aws"].west["eu"]`.

    Terraform silently drops a resource whose provider it cannot parse, such as one with a key in `module`.
    """

    module: ModulePath
    """The module that contains the `provider` block."""
    source: str
    alias: str
    key: str
    """Empty unless the block has OpenTofu's `for_each`."""

    def __str__(self) -> str:
        return f"{self.configuration}{self.key}"

    @property
    def configuration(self) -> str:
        return f"{Address(self.module)}{'.' if self.module else ''}{self.source}{self.alias}"

    def move_with_module(self, source: ModulePath, destination: ModulePath) -> "ProviderAddress":
        """Return the address after the module `source` has moved. A call with keys cannot contain a provider."""
        if self.module[: len(source)] != source or destination != strip_keys(destination):
            return self
        return self._replace(module=destination + self.module[len(source) :])


@lru_cache(maxsize=32_768)
def strip_keys(module: ModulePath) -> ModulePath:
    return tuple(ModuleCall(call.name) for call in module)


def iterate_calls(module: ModulePath) -> Iterator[tuple[Address, ModulePath]]:
    """Yield each module call along `module`, without its key, and the instance of that call which `module` is in."""
    for depth, call in enumerate(module):
        yield Address((*module[:depth], ModuleCall(call.name))), module[: depth + 1]


def format_config(address: Address) -> str:
    """Return `str(address.config)` for a resource. Faster where many resources share a module."""
    assert address.resource
    mode, type, name = address.resource
    return f"{_format_config_prefix(address.module)}{'data.' if mode == 'data' else ''}{type}.{name}"


@lru_cache(maxsize=1024)
def _format_config_prefix(module: ModulePath) -> str:
    return "".join(f"module.{call.name}." for call in module)


def quote_string(text: str) -> str:
    """Return `text` as an HCL string literal. Unlike JSON quoting, this also escapes template sequences."""
    return f'"{_SPECIAL_CHARACTER.sub(_escape_match, text)}"'


def is_identifier(text: str) -> bool:
    return text.isidentifier() or (not text.startswith("-") and text.replace("-", "_").isidentifier())


def parse_address(text: str, *, wildcards: bool = False) -> Address:
    """Parse an address that a user wrote, or raise `InvalidAddress`. With `wildcards`, a key may be `[*]`."""
    try:
        address = decode_address(text)
        if not wildcards and WILDCARD in address.keys:
            raise AddressSyntaxError("`[*]` is not allowed here. Give one key, or none")
    except AddressSyntaxError as error:
        raise TerminalError(
            Reason.INVALID_ADDRESS, f"{text[:300]!r} is not an address: {error}.{_suggest_correction(text)}"
        ) from None
    return address


@lru_cache(maxsize=32_768)
def decode_address(text: str) -> Address:
    """Parse an address from a state or a plan, or raise `AddressSyntaxError`."""
    steps = list(parse_traversal(text))
    module = []
    while len(steps) >= 2 and steps[0] == ModuleCall("module"):
        module.append(steps[1])
        del steps[:2]
    if not steps:
        return Address(tuple(module))
    mode = "data" if steps[0] == ModuleCall("data") else "managed"
    if mode == "data" or (steps[0] == ModuleCall("resource") and len(steps) == 3):
        del steps[0]
    if len(steps) != 2 or steps[0].key is not None or steps[0].name in ("module", "data"):
        raise AddressSyntaxError("expected `TYPE.NAME`, `data.TYPE.NAME` or `module.NAME`, after any module calls")
    return Address(tuple(module), Resource(mode, steps[0].name, steps[1].name), steps[1].key)


@lru_cache(maxsize=1024)
def decode_provider(text: str) -> ProviderAddress | None:
    """Parse the `provider` of a state entry. Returns None if Terraform could not parse it."""
    if not (match := _PROVIDER.fullmatch(text)):
        return None
    return ProviderAddress(tuple(map(ModuleCall, match[1].split(".")[1::2])), match[2], match[3] or "", match[4] or "")


def parse_traversal(text: str) -> Iterator[ModuleCall]:
    """Yield the name and key of each dot-separated step of `text`, or raise `AddressSyntaxError`."""
    position = 0
    for _ in range(MAX_STEPS):
        if not (match := _STEP.match(text, position)):
            raise AddressSyntaxError(f"expected a name with at most one key in brackets at character {position + 1}")
        name, key, dot = match.groups()
        if not is_identifier(name):
            raise AddressSyntaxError("a name is a letter or `_`, and then letters, digits, `_` or `-`")
        yield ModuleCall(name, None if key is None else _parse_key(key.strip()))
        if not dot:
            return
        position = match.end()
    raise AddressSyntaxError(f"it has more than {MAX_STEPS} steps")


def _parse_key(text: str) -> InstanceKey:
    if text == "*":
        return WILDCARD
    if text.startswith('"'):
        return unicodedata.normalize("NFC", _ESCAPE_SEQUENCE.sub(_unescape_match, text[1:-1]))
    if _NUMBER.fullmatch(text) and (number := Decimal(text)) <= MAX_INDEX and number == int(number):
        return int(number)
    raise AddressSyntaxError("a key is a non-negative integer, or a string in double quotes")


def _format_key(key: InstanceKey) -> str:
    if key is None:
        return ""
    return f"[{quote_string(key) if isinstance(key, str) else '*' if key is WILDCARD else key}]"


def _escape_match(match: re.Match[str]) -> str:
    text = match[0]
    if text in _ESCAPED or text.isprintable():
        return _ESCAPED.get(text, text)
    return f"\\u{ord(text):04x}" if ord(text) < 0x10000 else f"\\U{ord(text):08x}"


def _unescape_match(match: re.Match[str]) -> str:
    text = match[0]
    if text in _UNESCAPED:
        return _UNESCAPED[text]
    if len(text) > 2 and ((code_point := int(text[2:], 16)) < 0xD800 or 0xDFFF < code_point <= 0x10FFFF):
        return chr(code_point)
    raise AddressSyntaxError(r"a key may use the escapes \" \\ \n \r \t \uXXXX and \UXXXXXXXX, and `$${` for `${`")


def _suggest_correction(text: str) -> str:
    """Return a hint for single quotes, quotes that a shell removed, or the legacy `.0` index syntax."""
    corrected_text = re.sub(r"\[\s*+'([^'\"]*+)'\s*+\]", r'["\1"]', text)
    corrected_text = re.sub(r'\[([^\W\d][^\[\]"]*+)\]', r'["\1"]', corrected_text)
    corrected_text = re.sub(r"\.([0-9]++)(?=\.|\Z)", r"[\1]", corrected_text)
    try:
        return f" Write {decode_address(corrected_text)}." if corrected_text != text else ""
    except AddressSyntaxError:
        return ""
