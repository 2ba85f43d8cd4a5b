"""The matcher's view of one tool: the objects that were removed from the code, and those that were added.

Throughout this package, `old` is an address in state and `new` is an address in the new code.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from stateshift.core.changes import ResourceIdentity, StackAddress
from stateshift.core.json_codec import JsonObject
from stateshift.detect.compare import (
    CandidateIndex,
    Comparison,
    UnknownValue,
    align_unknown_values,
    compare,
    iter_leaves,
)

Matches = Mapping[StackAddress, StackAddress]
"""Maps an address in the new code to the same object's address in state."""

MatchLookup = Callable[[StackAddress], StackAddress | None]


class MatchSource(ABC):
    def __init__(
        self, removed: Mapping[StackAddress, Hashable], added: Mapping[StackAddress, Hashable], known: Matches
    ) -> None:
        """`removed` and `added` map each object to its kind. Only objects of the same kind can match.

        The objects in `known` are already matched, and may refer to added objects.
        """
        self.removed = removed
        self.added = added
        self.known = known
        self._unmatched_cache: dict[StackAddress, tuple[JsonObject, tuple[StackAddress, ...]]] = {}
        self._declared_cache: dict[tuple[StackAddress | None, ...], JsonObject] = {}
        self._shape_ids: dict[Hashable, int] = {}

    @abstractmethod
    def get_identity(self, old: StackAddress) -> ResourceIdentity: ...

    @abstractmethod
    def get_recorded_value(self, old: StackAddress) -> JsonObject: ...

    @abstractmethod
    def evaluate_declaration(self, new: StackAddress, get_match: MatchLookup, /) -> JsonObject:
        """Return the value of `new` in the code. Must pass the same addresses to `get_match` whatever it returns."""

    @abstractmethod
    def get_substitutions(
        self, unknown: UnknownValue, recorded: Any, /
    ) -> Iterable[tuple[StackAddress, Collection[StackAddress]]]:
        """Yield each added object in `unknown`, with its possible matches if `unknown` evaluates to `recorded`."""

    def get_declared_value(self, new: StackAddress, matches: Matches) -> JsonObject:
        unmatched_value, parents = self._evaluate_unmatched(new)
        if not any(parent_matches := [matches.get(parent) for parent in parents]):
            return unmatched_value
        if (key := (new, *parent_matches)) not in self._declared_cache:
            self._declared_cache[key] = self.evaluate_declaration(new, matches.get)
        return self._declared_cache[key]

    def get_parents(self, new: StackAddress) -> Collection[StackAddress]:
        """Return the added objects that must have a match before `new` can have one."""
        return self._evaluate_unmatched(new)[1]

    def find_candidates(self, new: StackAddress, matches: Matches) -> frozenset[StackAddress]:
        """Return the removed objects that `new` could match under some matching of its unmatched parents."""
        index = self._indexes.get(self.added[new])
        return index.find_candidates(self.get_declared_value(new, matches)) if index else frozenset()

    def compare_pair(self, new: StackAddress, old: StackAddress, matches: Matches, /) -> Comparison:
        """Compare `new` with `old`, treating each parent that is not in `matches` as a different object."""
        comparison = compare(self.get_declared_value(new, matches), self.get_recorded_value(old))
        if paths := [path for path, unknown in comparison.undecided.items() if unknown.has_unmatched_parent]:
            comparison.different += paths
            for path in paths:
                del comparison.undecided[path]
            comparison.unmatched_parents = [key for key in self._evaluate_unmatched(new)[1] if key not in matches]
        return comparison

    def infer_parent_matches(
        self, new: StackAddress, old: StackAddress, matches: Matches
    ) -> Iterator[tuple[StackAddress, set[StackAddress]]]:
        """Yield each unmatched parent of `new`, with the removed objects that `old` refers to at the same path."""
        if not self._evaluate_unmatched(new)[1]:
            return
        declared_value, recorded_value = self.get_declared_value(new, matches), self.get_recorded_value(old)
        for unknown_value, values in align_unknown_values(declared_value, [recorded_value]):
            candidates: dict[StackAddress, set[StackAddress]] = defaultdict(set)
            for value in values:
                for parent, olds in self.get_substitutions(unknown_value, value):
                    candidates[parent].update(olds)
            yield from ((parent, olds) for parent, olds in candidates.items() if parent not in matches)

    def get_shape_id(self, new: StackAddress, matches: Matches) -> int:
        """Return a number that is equal for added objects that differ only in unmatched parents of the same kind."""
        leaves = frozenset(iter_leaves(self.get_declared_value(new, matches)))
        return self._shape_ids.setdefault(leaves, len(self._shape_ids))

    @cached_property
    def removed_by_kind(self) -> Mapping[Hashable, list[StackAddress]]:
        by_kind = defaultdict(list)
        for old, kind in self.removed.items():
            by_kind[kind].append(old)
        return dict(by_kind)

    @cached_property
    def _indexes(self) -> Mapping[Hashable, CandidateIndex]:
        return {
            kind: CandidateIndex({old: self.get_recorded_value(old) for old in self.removed_by_kind[kind]})
            for kind in self.removed_by_kind.keys() & self.added.values()
        }

    def _evaluate_unmatched(self, new: StackAddress) -> tuple[JsonObject, tuple[StackAddress, ...]]:
        """Return the value of `new` when no object has a match, and the added objects that it refers to."""
        if new not in self._unmatched_cache:
            parents: dict[StackAddress, None] = {}
            self._unmatched_cache[new] = self.evaluate_declaration(new, parents.setdefault), tuple(parents)
        return self._unmatched_cache[new]
