"""Values that a template does not determine: unmatched references, partial strings and strings with variants."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stateshift.core.changes import StackAddress
from stateshift.detect.compare import ABSENT, Match, UnknownValue, iter_leaves

_BOUNDARY_WORDS = re.compile(r"\A[A-Za-z0-9]++|(?<![A-Za-z0-9])[A-Za-z0-9]++\Z")


class Reference(NamedTuple):
    """An `Fn::GetAtt`, or a `Ref` if `attribute` is None."""

    target: StackAddress
    attribute: str | None = None


@dataclass(frozen=True)
class UnmatchedValue(UnknownValue):
    """A value that depends on unmatched added resources. `reference` is set if it is exactly one reference."""

    cause: str = "a resource that is not in state"
    reference: Reference | None = field(default=None, compare=False)
    equality_key: Hashable = None
    """The kind of the reference's target, and the attribute. Values that agree in both are interchangeable."""

    @property
    def has_unmatched_parent(self) -> bool:
        return True

    def match_value(self, recorded: Any) -> Match:
        return Match.DIFFERENT if recorded is ABSENT else Match.UNDECIDED


@dataclass(frozen=True)
class PartialString(UnknownValue):
    """A string with one of `unknowns` between each two consecutive `literals`."""

    literals: tuple[str, ...]
    unknowns: tuple[UnknownValue, ...]

    @property
    def has_unmatched_parent(self) -> bool:
        return any(unknown_value.has_unmatched_parent for unknown_value in self.unknowns)

    def match_value(self, recorded: Any) -> Match:
        is_possible = isinstance(recorded, str) and _find_offsets(self.literals, recorded)
        return Match.UNDECIDED if is_possible else Match.DIFFERENT

    def get_required_tokens(self) -> Iterable[Collection[str]]:
        # A word that is adjacent to an unknown may be only part of a token.
        literals = [f" {self.literals[0]}", *self.literals[1:-1], f"{self.literals[-1]} "]
        return [(" ".join(_BOUNDARY_WORDS.sub("", literal) for literal in literals),)]

    def match_unknowns(self, text: str) -> Iterator[tuple[UnknownValue, str, bool]]:
        """Yield each unknown, the widest substring of `text` that can contain it, and whether it is that substring."""
        earliest_offsets = _find_offsets(self.literals, text)
        from_end = _find_offsets([literal[::-1] for literal in reversed(self.literals)], text[::-1])[::-1]
        latest = [len(text) - offset - len(literal) for offset, literal in zip(from_end, self.literals, strict=False)]
        for index, unknown_value in enumerate(self.unknowns if earliest_offsets else ()):
            is_exact = earliest_offsets[index : index + 2] == latest[index : index + 2]
            yield unknown_value, text[earliest_offsets[index] + len(self.literals[index]) : latest[index + 1]], is_exact


@dataclass(frozen=True)
class StringVariants(UnknownValue):
    """A string that cdkd may have recorded as any of `variants`. If `cause` is set, other values are possible too."""

    variants: tuple[str, ...]

    def match_value(self, recorded: Any) -> Match:
        if recorded in self.variants:
            return Match.SAME
        return Match.UNDECIDED if self.cause else Match.DIFFERENT


def concatenate_parts(parts: Iterable[str | UnknownValue]) -> str | UnknownValue:
    fragments: list[list[str]] = [[]]
    unknowns: list[UnknownValue] = []
    for part in parts:
        if isinstance(part, str):
            fragments[-1].append(part)
        elif isinstance(part, PartialString):
            fragments[-1].append(part.literals[0])
            fragments += [[literal] for literal in part.literals[1:]]
            unknowns += part.unknowns
        else:
            fragments.append([])
            unknowns.append(part)
    literals = tuple(map("".join, fragments))
    return PartialString(unknowns[0].cause, literals, tuple(unknowns)) if unknowns else literals[0]


def propagate_unknowns(arguments: Any) -> UnknownValue | None:
    """Return the result of a function whose `arguments` contain an unknown value, or None if all are known."""
    if not (unknowns := [leaf for _, leaf in iter_leaves(arguments) if isinstance(leaf, UnknownValue)]):
        return None
    return UnmatchedValue() if any(leaf.has_unmatched_parent for leaf in unknowns) else UnknownValue(unknowns[0].cause)


def _find_offsets(literals: Sequence[str], text: str) -> list[int]:
    """Return the earliest offset of each literal in `text`, or an empty list if `text` does not match."""
    last_offset = len(text) - len(literals[-1])
    if last_offset < len(literals[0]) or not (text.startswith(literals[0]) and text.endswith(literals[-1])):
        return []
    offsets, start = [0], len(literals[0])
    for literal in literals[1:-1]:
        if (offset := text.find(literal, start, last_offset)) < 0:
            return []
        offsets.append(offset)
        start = offset + len(literal)
    return [*offsets, last_offset]
