"""Matching of the objects that were removed from the code with those that were added.

A wrong match points a tool at the wrong database, so a match must meet three conditions:

- It is unique. Each object is the other's only candidate, including undecided candidates; or every referrer of the
  new object referred to the old one; or each stack lost as many candidates as it gained, and this stack lost one.
- The values are equal once every reference is resolved through matches that are themselves proven.
- No referrer of either object contradicts it.

Candidates are kept in groups and never compared pairwise, so the cost is close to linear.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from stateshift.core.changes import StackAddress
from stateshift.detect.source import Matches, MatchSource

_Children = Mapping[StackAddress, list[StackAddress]]
_AddressSets = dict[StackAddress, set[StackAddress]]


@dataclass(eq=False)
class CandidateGroup:
    olds: set[StackAddress]
    news: set[StackAddress] = field(default_factory=set)

    @property
    def is_one_to_one(self) -> bool:
        return len(self.olds) == len(self.news) == 1


@dataclass(frozen=True)
class MatchResult:
    proven: Matches
    unproven: Matches
    """Matches that are unique, but whose values are not shown to be equal."""
    ambiguous: list[CandidateGroup]


def match_resources(source: MatchSource) -> MatchResult:
    children: dict[StackAddress, list[StackAddress]] = defaultdict(list)
    for new in source.added:
        for parent in source.get_parents(new):
            children[parent].append(new)
    excluded_addresses: set[StackAddress] = set()  # Matched in an earlier search, and then contradicted by a referrer.
    untrusted_addresses: set[StackAddress] = set()  # Used as referrers in an earlier search, and then not proven.
    while True:
        search = _Search(source, children, excluded_addresses, untrusted_addresses)
        search.run()
        if contradicted_addresses := search.find_contradicted():
            excluded_addresses |= contradicted_addresses
            continue
        proven_pairs = _filter_proven(source, children, search.matches)
        unproven = {new: old for new, old in search.matches.items() if new not in proven_pairs}
        if search.referrers.isdisjoint(unproven):
            return MatchResult(proven_pairs, unproven, search.merge_remaining_groups())
        untrusted_addresses |= unproven.keys()


def _filter_proven(source: MatchSource, children: _Children, proposed: Matches) -> Matches:
    matches = dict(proposed)
    rejected_news = [new for new, old in proposed.items() if not source.compare_pair(new, old, proposed).is_same]
    while rejected_news:
        if matches.pop(new := rejected_news.pop(), None):
            rejected_news += children.get(new, ())
    return matches


class _ShapeIndex:
    """The added objects of a group, by shape. A shape is computed only when it is needed."""

    def __init__(self) -> None:
        self._unindexed: set[StackAddress] = set()
        self._shape_ids: dict[StackAddress, int] = {}
        self._members: dict[int, dict[StackAddress, None]] = defaultdict(dict)

    def add(self, new: StackAddress) -> None:
        self.discard(new)
        self._unindexed.add(new)

    def discard(self, new: StackAddress) -> None:
        self._unindexed.discard(new)
        if (shape_id := self._shape_ids.pop(new, None)) is not None:
            del self._members[shape_id][new]
            if not self._members[shape_id]:
                del self._members[shape_id]

    def iter_representatives(self, source: MatchSource, matches: Matches) -> Iterator[StackAddress]:
        """Yield one added object of each shape."""
        while self._unindexed:
            new = self._unindexed.pop()
            self._shape_ids[new] = source.get_shape_id(new, matches)
            self._members[self._shape_ids[new]][new] = None
        return (next(reversed(members)) for members in self._members.values())


class _Search:
    """One pass of constraint propagation, which applies the uniqueness rules until none yields a match."""

    def __init__(
        self, source: MatchSource, children: _Children, excluded: set[StackAddress], untrusted: set[StackAddress]
    ) -> None:
        self.matches: dict[StackAddress, StackAddress] = {}
        self.referrers: set[StackAddress] = set()  # The objects whose references constrained a match.
        self._source = source
        self._children = children
        self._excluded = excluded
        self._untrusted = untrusted
        self._matched_olds: set[StackAddress] = set()
        self._groups: dict[frozenset[StackAddress], CandidateGroup] = {}
        self._group_by_new: dict[StackAddress, CandidateGroup] = {}  # Only objects that can still be matched.
        self._groups_by_old: dict[StackAddress, set[CandidateGroup]] = defaultdict(set)
        self._shapes: dict[CandidateGroup, _ShapeIndex] = defaultdict(_ShapeIndex)  # Only groups that have `news`.
        self._dirty_groups: set[CandidateGroup] = set()
        self._allowed_olds: _AddressSets = {}  # For an added object: the matches that all its referrers allow.
        self._required_news: _AddressSets = defaultdict(set)  # For a removed object: the matches that one requires.
        self._dirty_news: set[StackAddress] = set()

    def run(self) -> None:
        self._add_constraints(self._source.known)
        self._assign_groups(self._source.added)
        rules = self._match_isolated, self._match_by_referrer, self._match_by_elimination, self._match_by_stack
        while matches := next(filter(None, (self._filter_uncontested(rule()) for rule in rules)), None):
            self._accept_matches(matches)

    def find_contradicted(self) -> set[StackAddress]:
        return {new for new, old in self.matches.items() if not self._is_consistent(new, old)}

    def merge_remaining_groups(self) -> list[CandidateGroup]:
        """Return the unresolved groups, merging those that share a removed object."""
        remaining_addresses, components = set(self._shapes), []
        while remaining_addresses:
            component, reached_addresses = CandidateGroup(set()), [remaining_addresses.pop()]
            for group in reached_addresses:
                for old in group.olds - component.olds:
                    reached_addresses += self._groups_by_old[old] & remaining_addresses
                    remaining_addresses -= self._groups_by_old[old]
                component.olds |= group.olds
                component.news |= group.news
            components.append(component)
        return sorted(components, key=lambda group: min(group.olds))

    def _match_isolated(self) -> Iterator[tuple[StackAddress, StackAddress]]:
        groups, self._dirty_groups = self._dirty_groups, set()
        for group in groups:
            if group.is_one_to_one and self._is_isolated(group):
                yield min(group.news), min(group.olds)

    def _match_by_referrer(self) -> Iterator[tuple[StackAddress, StackAddress]]:
        news, self._dirty_news = self._dirty_news, set()
        for new in news:
            if (group := self._group_by_new.get(new)) and len(olds := self._allowed_olds[new] & group.olds) == 1:
                yield new, min(olds)

    def _match_by_elimination(self) -> Iterator[tuple[StackAddress, StackAddress]]:
        for group in self._shapes:
            if group.is_one_to_one and not self._has_competitor(group, old := min(group.olds)):
                yield min(group.news), old

    def _match_by_stack(self) -> Iterator[tuple[StackAddress, StackAddress]]:
        for group in self._shapes:
            counts = Counter(old.stack for old in group.olds)
            if len(counts) > 1 and counts == Counter(new.stack for new in group.news) and self._is_isolated(group):
                olds = {old.stack: old for old in group.olds}
                yield from ((new, olds[new.stack]) for new in group.news if counts[new.stack] == 1)

    def _has_competitor(self, group: CandidateGroup, old: StackAddress) -> bool:
        """Ignore a competitor whose parent would have to match an object that is absent or already matched."""
        source, matches = self._source, self.matches
        return any(
            not any(olds <= self._matched_olds for _, olds in source.infer_parent_matches(competitor, old, matches))
            for competing_group in self._groups_by_old[old] - {group}
            for competitor in self._shapes[competing_group].iter_representatives(source, matches)
        )

    def _is_isolated(self, group: CandidateGroup) -> bool:
        return all(len(self._groups_by_old[old]) == 1 for old in group.olds)

    def _is_consistent(self, new: StackAddress, old: StackAddress) -> bool:
        is_allowed = old in self._allowed_olds.get(new, (old,))
        return is_allowed and all(required_address == new for required_address in self._required_news.get(old, ()))

    def _filter_uncontested(self, proposed: Iterable[tuple[StackAddress, StackAddress]]) -> Matches:
        matches = {new: old for new, old in proposed if new not in self._excluded and self._is_consistent(new, old)}
        counts = Counter(matches.values())
        return {new: old for new, old in matches.items() if counts[old] == 1}

    def _accept_matches(self, matches: Matches) -> None:
        self.matches |= matches
        self._matched_olds.update(matches.values())
        for new in matches:
            self._remove_from_group(new)
        unmatchable: set[StackAddress] = set()
        for old in matches.values():
            for group in self._groups_by_old.pop(old, ()):
                group.olds.remove(old)
                self._dirty_groups.add(group)
                if not group.olds:
                    unmatchable |= group.news
        self._discard_with_descendants(unmatchable)
        self._add_constraints({new: old for new, old in matches.items() if new not in self._untrusted})
        children = (child for new in matches for child in self._children.get(new, ()))
        self._assign_groups({child for child in children if child in self._group_by_new})

    def _add_constraints(self, referrers: Matches) -> None:
        for new, old in referrers.items():
            for parent, olds in self._source.infer_parent_matches(new, old, {}):
                if not olds:  # The old reference was to an object that was not removed.
                    continue
                self.referrers.add(new)
                self._allowed_olds[parent] = self._allowed_olds.get(parent, olds) & olds
                self._dirty_news.add(parent)
                if len(olds) == 1:
                    self._required_news[min(olds)].add(parent)

    def _assign_groups(self, news: Iterable[StackAddress]) -> None:
        unmatchable = set()
        for new in news:
            candidates = self._source.find_candidates(new, self.matches)
            group = self._groups.get(candidates)
            if group is not None and group is self._group_by_new.get(new):
                self._shapes[group].add(new)  # Its shape may have changed.
                continue
            self._remove_from_group(new)
            if group is None or not group.news:
                group = self._groups[candidates] = CandidateGroup(set(candidates - self._matched_olds))
                for old in group.olds:
                    self._groups_by_old[old].add(group)
            group.news.add(new)
            self._shapes[group].add(new)
            self._group_by_new[new] = group
            self._dirty_groups.add(group)
            if not group.olds:
                unmatchable.add(new)
        self._discard_with_descendants(unmatchable)

    def _discard_with_descendants(self, unmatchable: Iterable[StackAddress]) -> None:
        """An object that refers to an unmatchable one has changed, so it no longer competes for a match."""
        pending = list(unmatchable)
        while pending:
            if (new := pending.pop()) in self._group_by_new:
                self._remove_from_group(new)
                pending += self._children.get(new, ())

    def _remove_from_group(self, new: StackAddress) -> None:
        if group := self._group_by_new.pop(new, None):
            group.news.remove(new)
            self._shapes[group].discard(new)
            self._dirty_groups.add(group)
            if group.news:
                return
            del self._shapes[group]
            for old in group.olds:
                self._groups_by_old[old].remove(group)
                if len(self._groups_by_old[old]) == 1:
                    self._dirty_groups |= self._groups_by_old[old]
