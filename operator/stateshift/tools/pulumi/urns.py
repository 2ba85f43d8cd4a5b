"""URNs, the short addresses that select them, and resource names that derive from an ancestor's.

A URN contains the types of a resource's ancestors but not their names. A rename therefore changes one URN, while a
new parent or type changes the URN of every descendant.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

URN_PREFIX = "urn:pulumi:"
ROOT_TYPE = "pulumi:pulumi:Stack"
PROVIDER_TYPE_PREFIX = "pulumi:providers:"

_TYPE_TOKEN = re.compile(r"[\w-]+:[\w./-]*:[A-Z]\w*")

Renames = tuple[tuple[str, str], ...]
"""The old and the new name of each renamed ancestor, nearest first."""


class Urn(NamedTuple):
    stack: str
    project: str
    qualified_type: str
    """The ancestors' types and the resource's own type, joined by `$`."""
    name: str

    @staticmethod
    def parse(text: str) -> "Urn":
        """Parse `text`, which must satisfy `is_urn`."""
        return Urn(*text.removeprefix(URN_PREFIX).split("::", 3))

    def __str__(self) -> str:
        return URN_PREFIX + "::".join(self)

    @property
    def type(self) -> str:
        return self.qualified_type.rpartition("$")[2]

    @property
    def short_address(self) -> str:
        return f"{self.type}::{self.name}"

    def with_parent(self, parent: "Urn | None") -> "Urn":
        """Return the URN of this type and name as a child of `parent`, in the stack of `parent`."""
        if parent is None:
            return self._replace(qualified_type=self.type)
        qualified_type = self.type if parent.qualified_type == ROOT_TYPE else f"{parent.qualified_type}${self.type}"
        return Urn(parent.stack, parent.project, qualified_type, self.name)


class UrnPattern(NamedTuple):
    """The parts of a URN that an address specifies."""

    name: str
    type: str | None = None
    """The resource's own type or its qualified type."""
    urn: str | None = None

    @staticmethod
    def parse(address: str) -> "UrnPattern":
        if is_urn(address):
            urn = Urn.parse(address)
            return UrnPattern(urn.name, urn.type, address)
        type_token, separator, name = address.partition("::")
        return UrnPattern(name, type_token) if separator else UrnPattern(address)

    def __str__(self) -> str:
        return self.urn or (f"{self.type}::{self.name}" if self.type else self.name)

    @property
    def own_type(self) -> str | None:
        return self.type and self.type.rpartition("$")[2]

    def matches(self, urn: Urn) -> bool:
        if self.urn:
            return self.urn == str(urn)
        return self.name == urn.name and self.type in (None, urn.type, urn.qualified_type)


def is_urn(text: str) -> bool:
    return text.startswith(URN_PREFIX) and text.count("::") >= 3


def is_type_token(text: str) -> bool:
    """Tell `aws:s3/bucket:Bucket` from `arn:aws:iam`. A heuristic: any text can be a type, and a name can hold `::`."""
    return text.startswith(PROVIDER_TYPE_PREFIX) or _TYPE_TOKEN.fullmatch(text) is not None


def get_package(type_token: str) -> str:
    """Return `aws` for both `aws:s3/bucket:Bucket` and `pulumi:providers:aws`."""
    return type_token.removeprefix(PROVIDER_TYPE_PREFIX).partition(":")[0]


def is_provider_urn(text: str) -> bool:
    return is_urn(text) and Urn.parse(text).type.startswith(PROVIDER_TYPE_PREFIX)


def is_default_provider(urn: str) -> bool:
    """Return whether `urn` is that of a provider which the engine registers, by Pulumi's own test."""
    return is_provider_urn(urn) and Urn.parse(urn).name.startswith("default")


def split_provider_reference(reference: str) -> tuple[str, str]:
    """Return the URN and the id in the value of a `provider` field."""
    urn, _, provider_id = reference.rpartition("::")
    return urn, provider_id


def derive_name(name: str, renames: Iterable[tuple[str, str]]) -> str:
    """Return `name` with its prefix replaced by the first of `renames` that it derives from, if any.

    Pulumi's inherited aliases also replace a prefix, but the program confirms each one. State cannot, so the prefix
    must not end inside a word or a number: `network` does not derive from `net`.
    """
    for old_name, new_name in renames:
        if name.startswith(old_name):
            suffix = name[len(old_name) :]
            last_char, next_char = old_name[-1:], suffix[:1]
            if not ((last_char.isalpha() and next_char.islower()) or (last_char.isdigit() and next_char.isdigit())):
                return new_name + suffix
    return name
