"""Three-valued comparison of a declared value with a recorded one: same, different or undecided.

No type is coerced, so `true` differs from `1`. A result holds paths, and never the values at those paths.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from stateshift.core.changes import StackAddress
from stateshift.core.json_codec import JsonObject

Path = tuple[str | int, ...]
Leaf = tuple[Path, Hashable]

ABSENT = object()
ANY = object()
"""In a declared tree: a value that the cloud computes, which matches any recorded value."""

_MAX_LIST_LENGTH = 100  # Items are compared pairwise, and a longer list would identify no single object.
_TOKEN = re.compile(r"[A-Za-z0-9]+")
_NO_ADDRESSES: frozenset[StackAddress] = frozenset()


class Match(Enum):
    SAME = auto()
    UNDECIDED = auto()
    DIFFERENT = auto()


@dataclass(frozen=True)
class UnknownValue:
    """A placeholder in a tree for a value that is not fully known."""

    cause: str
    """Completes the sentence "it depends on ..."."""

    @property
    def has_unmatched_parent(self) -> bool:
        """Whether the value depends on an added object that has no match yet."""
        return False

    def match_value(self, recorded: Any) -> Match:
        return Match.UNDECIDED

    def get_required_tokens(self) -> Iterable[Collection[str]]:
        """Return sets of strings. A matching value contains every token of at least one string from each set."""
        return ()


@dataclass
class Comparison:
    different: list[Path] = field(default_factory=list)
    undecided: dict[Path, UnknownValue] = field(default_factory=dict)
    unmatched_parents: Sequence[StackAddress] = ()
    """The added objects that cause some of the differences."""
    rejection_reason: str = ""
    """Why the objects cannot be matched, even if their values are equal."""

    @property
    def is_same(self) -> bool:
        return not (self.different or self.undecided or self.rejection_reason)


def compare(declared: Any, recorded: Any) -> Comparison:
    comparison = Comparison()
    _compare_at(declared, recorded, (), comparison)
    return comparison


def _compare_at(declared: Any, recorded: Any, path: Path, comparison: Comparison) -> None:
    if isinstance(declared, dict) and isinstance(recorded, dict):
        for key, item in declared.items():
            if item is not ANY and (type(item) is not str or item != recorded.get(key)):
                _compare_at(item, recorded.get(key, ABSENT), (*path, key), comparison)
        comparison.different += [(*path, key) for key in recorded if key not in declared]
    elif isinstance(declared, list) and isinstance(recorded, list) and len(declared) == len(recorded):
        for index, item in enumerate(declared):
            _compare_at(item, recorded[index], (*path, index), comparison)
    elif isinstance(recorded, UnknownValue):
        comparison.undecided[path] = recorded
    elif isinstance(declared, UnknownValue):
        match = declared.match_value(recorded)
        if match is Match.DIFFERENT:
            comparison.different.append(path)
        elif match is Match.UNDECIDED:
            comparison.undecided[path] = declared
    elif declared is not ANY and (declared != recorded or isinstance(declared, bool) != isinstance(recorded, bool)):
        comparison.different.append(path)


def iter_leaves(value: Any, path: Path = ()) -> list[Leaf]:
    """Return every scalar and `UnknownValue` in `value`. Two trees are equal if their leaves are equal."""
    if not isinstance(value, dict | list):
        return [(path, (value,) if isinstance(value, bool) else value)]  # In Python, True == 1.
    leaves: list[Leaf] = [] if value else [(path, type(value))]
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is str or item is ANY:
            leaves.append(((*path, key), item))
        else:
            leaves += iter_leaves(item, (*path, key))
    return leaves


def align_unknown_values(declared: Any, recorded: Sequence[Any]) -> Iterator[tuple[UnknownValue, Sequence[Any]]]:
    """Yield each unknown value that has an unmatched parent, with the recorded values that may correspond to it.

    List indexes are ignored: CDK sorts some lists by logical id, so a rename reorders them.
    """
    if isinstance(declared, UnknownValue) and declared.has_unmatched_parent:
        yield declared, recorded
    elif isinstance(declared, dict):
        for key, item in declared.items():
            if isinstance(item, dict | list | UnknownValue):
                values = [tree[key] for tree in recorded if isinstance(tree, dict) and key in tree]
                yield from align_unknown_values(item, values)
    elif isinstance(declared, list) and len(declared) <= _MAX_LIST_LENGTH:
        values = [value for tree in recorded if isinstance(tree, list) and len(tree) == len(declared) for value in tree]
        for item in declared:
            if any(isinstance(leaf, UnknownValue) and leaf.has_unmatched_parent for _, leaf in iter_leaves(item)):
                yield from align_unknown_values(item, [value for value in values if not compare(item, value).different])


def get_at_path(value: Any, path: Path) -> Any:
    for step in path:
        if isinstance(value, dict):
            value = value.get(step, ABSENT)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return ABSENT
    return value


def format_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def tokenize(value: Any) -> set[str]:
    """Return the alphanumeric tokens of every string in `value`."""
    if isinstance(value, str):
        return set(_TOKEN.findall(value))
    return {token for _, leaf in iter_leaves(value) if isinstance(leaf, str) for token in _TOKEN.findall(leaf)}


class CandidateIndex:
    """An inverted index from leaves to trees of one kind, so that a lookup compares few trees."""

    def __init__(self, trees: Mapping[StackAddress, JsonObject]) -> None:
        self._trees = trees
        self._by_leaf: dict[Leaf, set[StackAddress]] = defaultdict(set)
        for address, tree in trees.items():
            for leaf in iter_leaves(tree):
                self._by_leaf[leaf].add(address)
        self._unknown_paths = {path for path, leaf in self._by_leaf if isinstance(leaf, UnknownValue)}
        self._unknown_ancestors = {path[:end] for path in self._unknown_paths for end in range(len(path))}
        self._by_token: dict[Path, dict[str, set[StackAddress]]] = {}
        self._result_cache: dict[frozenset[Leaf], frozenset[StackAddress]] = {}

    def find_candidates(self, declared: JsonObject) -> frozenset[StackAddress]:
        """Return the trees that do not differ from `declared`. Equal queries share one result object."""
        leaves, supersets = iter_leaves(declared), []
        for addresses in self._iter_supersets(leaves):
            if len(addresses) <= 1:
                return self._filter_matching(declared, addresses)
            supersets.append(addresses)
        if (cache_key := frozenset(leaves)) not in self._result_cache:
            supersets.sort(key=len)
            addresses = set(supersets[0]).intersection(*supersets[1:]) if supersets else self._trees
            self._result_cache[cache_key] = self._filter_matching(declared, addresses)
        return self._result_cache[cache_key]

    def find_nearest(self, tree: JsonObject, limit: int) -> list[StackAddress]:
        """Return up to `limit` trees that share the rarest leaves of `tree`."""
        if len(self._trees) <= limit:
            return list(self._trees)
        nearest_addresses: dict[StackAddress, None] = {}
        for addresses in sorted((self._by_leaf.get(leaf, _NO_ADDRESSES) for leaf in iter_leaves(tree)), key=len):
            if len(nearest_addresses) + len(addresses) <= limit:
                nearest_addresses |= dict.fromkeys(sorted(addresses))
        return list(nearest_addresses)

    def _filter_matching(self, declared: JsonObject, addresses: Iterable[StackAddress]) -> frozenset[StackAddress]:
        return frozenset(address for address in addresses if not compare(declared, self._trees[address]).different)

    def _iter_supersets(self, leaves: Iterable[Leaf]) -> Iterator[Collection[StackAddress]]:
        """Yield sets that each contain every candidate for a tree with `leaves`."""
        for path, leaf in leaves:
            if leaf is ANY or (self._unknown_paths and self._overlaps_unknown(path)):
                continue
            if not isinstance(leaf, UnknownValue):
                yield self._by_leaf.get((path, leaf), _NO_ADDRESSES)
                continue
            for texts in leaf.get_required_tokens():
                if (token_sets := [tokenize(text) for text in texts]) and all(token_sets):
                    rarest_matches = [self._find_by_rarest_token(path, tokens) for tokens in token_sets]
                    yield rarest_matches[0] if len(rarest_matches) == 1 else set().union(*rarest_matches)

    def _overlaps_unknown(self, path: Path) -> bool:
        prefixes = (path[: end + 1] for end in range(len(path)))
        return path in self._unknown_ancestors or not self._unknown_paths.isdisjoint(prefixes)

    def _find_by_rarest_token(self, path: Path, tokens: Iterable[str]) -> Collection[StackAddress]:
        if path not in self._by_token:
            self._by_token[path] = defaultdict(set)
            for address, tree in self._trees.items():
                for token in tokenize(get_at_path(tree, path)):
                    self._by_token[path][token].add(address)
        return min((self._by_token[path].get(token, _NO_ADDRESSES) for token in tokens), key=len)
