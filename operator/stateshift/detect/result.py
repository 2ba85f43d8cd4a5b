"""The result of comparing new code with state. It holds addresses, types, ids and paths, and no attribute value."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from stateshift.core.changes import ResourceIdentity, StackAddress
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.detect.compare import CandidateIndex, Comparison, format_path
from stateshift.detect.matcher import MatchResult
from stateshift.detect.source import Matches, MatchSource

_MAX_LIKELY_MATCHES = 8


@dataclass(frozen=True)
class DetectedMove:
    old: StackAddress
    new: StackAddress
    identity: ResourceIdentity
    construct_path: str | None = None
    guard: bool = True
    """False if the move's destroy guard would block a deploy of the new code."""


@dataclass(frozen=True)
class Ambiguity:
    """Removed and added objects that can be matched in more than one way."""

    type: str
    olds: tuple[StackAddress, ...]
    news: tuple[StackAddress, ...]

    def __str__(self) -> str:
        base = self.olds[0]
        removed = format_list((format_relative_address(old, base) for old in self.olds), 10)
        added = format_list((format_relative_address(new, base) for new in self.news), 10)
        return f"Nothing proves which {self.type} became which in {base.stack}. Removed: {removed}. Added: {added}."


class DestroyAction(StrEnum):
    """The values are public: `check -o json` prints them as `fate`."""

    DELETED = "deleted"
    ABANDONED = "abandoned"
    """The object stays in the cloud, untracked, and the code may create an empty replacement."""
    EMPTIED = "emptied"
    REPLACED = "replaced"
    MAYBE_REPLACED = "perhaps replaced"


@dataclass(frozen=True)
class DestructiveChange:
    """An object that the next deploy would not keep."""

    address: StackAddress
    type: str
    action: DestroyAction
    reason: str
    """One or more complete sentences."""
    likely_match: StackAddress | None = None

    def __str__(self) -> str:
        return f"{self.address} ({self.type}) would be {self.action}. {self.reason}"


@dataclass(frozen=True)
class DetectionResult:
    moves: tuple[DetectedMove, ...] = ()
    ambiguities: tuple[Ambiguity, ...] = ()
    destructive_changes: tuple[DestructiveChange, ...] = ()
    """The changes that remain after `moves` are applied and `ambiguities` are resolved."""
    notes: tuple[str, ...] = ()
    cleanups_to_forget: tuple[StackAddress, ...] = ()
    """Objects whose deletion would destroy the content of a moved object."""

    def guess_ambiguous_moves(self) -> Iterator[tuple[StackAddress, StackAddress]]:
        """Yield (old, new) for each ambiguity: objects that keep their address first, then the rest in order."""
        for ambiguity in self.ambiguities:
            unchanged_addresses = {old.address for old in ambiguity.olds} & {new.address for new in ambiguity.news}
            olds, news = (
                sorted(addresses, key=lambda endpoint: (endpoint.address not in unchanged_addresses, endpoint.address))
                for addresses in (ambiguity.olds, ambiguity.news)
            )
            yield from zip(olds, news, strict=False)


DeletionFactory = Callable[[StackAddress, str, StackAddress | None], DestructiveChange]
"""Describes a tool's deletion of a removed object, given its address, why it has no match, and its likely match."""


def build_result(source: MatchSource, matches: MatchResult, create_deletion: DeletionFactory) -> DetectionResult:
    moves = (DetectedMove(old, new, source.get_identity(old)) for new, old in matches.proven.items())
    ambiguities = (
        Ambiguity(source.get_identity(min(group.olds)).type, tuple(sorted(group.olds)), tuple(sorted(group.news)))
        for group in matches.ambiguous
    )
    deletions = (
        create_deletion(old, _explain_unmatched(source, old, new, matches.proven), new)
        for old, new in sorted(_find_likely_matches(source, matches).items())
    )
    return DetectionResult(tuple(sorted(moves, key=lambda move: move.old)), tuple(ambiguities), tuple(deletions))


def format_relative_address(address: StackAddress, base: StackAddress) -> str:
    """Format `address`, omitting its stack if `base` has the same stack."""
    return address.address if address.stack == base.stack else str(address)


def explain_mismatch(new: StackAddress, comparison: Comparison) -> str:
    """Return a clause that says why `new` is not proven to be the object with which it was compared."""
    if paths := list(dict.fromkeys(map(format_path, comparison.different))):
        parents = format_list(format_relative_address(parent, new) for parent in comparison.unmatched_parents)
        cause = f" (it refers to {parents}, which would be created)" if parents else ""
        return f"{format_list(paths, 10)} {'differs' if len(paths) == 1 else 'differ'}{cause}"
    causes = (f"{format_path(path)} depends on {unknown.cause}" for path, unknown in comparison.undecided.items())
    undecided_text = format_list(dict.fromkeys(causes), 3)
    return comparison.rejection_reason or undecided_text or "the objects that refer to them do not confirm the match"


def _explain_unmatched(source: MatchSource, old: StackAddress, new: StackAddress | None, matches: Matches) -> str:
    if new is None:
        return "It is no longer in the code."
    mismatch = explain_mismatch(new, source.compare_pair(new, old, matches))
    return f"It may have become {format_relative_address(new, old)}, but {mismatch}."


def _find_likely_matches(source: MatchSource, matches: MatchResult) -> Mapping[StackAddress, StackAddress | None]:
    """Map each removed object that is neither proven nor ambiguous to its likeliest match. Used only in messages."""
    resolved_addresses = {*matches.proven, *matches.proven.values()}
    resolved_addresses.update(*(group.olds | group.news for group in matches.ambiguous))
    likely_matches = dict.fromkeys(old for old in source.removed if old not in resolved_addresses)
    likely_matches |= {old: new for new, old in matches.unproven.items()}
    olds = [old for old, new in likely_matches.items() if new is None]
    news = {new for new in source.added if new not in resolved_addresses and new not in matches.unproven}
    for *_, old, new in sorted(_score_pairs(source, olds, sorted(news), matches.proven)) if olds and news else ():
        if likely_matches[old] is None and new in news:
            likely_matches[old] = new
            news.remove(new)
    return likely_matches


def _score_pairs(
    source: MatchSource, olds: Sequence[StackAddress], news: Sequence[StackAddress], matches: Matches
) -> Iterator[tuple[int, float, StackAddress, StackAddress]]:
    """Yield tuples that sort by the number of differences, and then by the similarity of the addresses."""
    from rapidfuzz import fuzz  # Imported here, because only an unmatched object needs it.

    trees_by_kind: dict[Hashable, dict[StackAddress, JsonObject]] = defaultdict(dict)
    for new in news:
        trees_by_kind[source.added[new]][new] = source.get_declared_value(new, matches)
    indexes = {kind: CandidateIndex(trees) for kind, trees in trees_by_kind.items()}
    for old in olds:
        if index := indexes.get(source.removed[old]):
            for new in index.find_nearest(source.get_recorded_value(old), _MAX_LIKELY_MATCHES):
                difference_count = len(source.compare_pair(new, old, matches).different)
                yield difference_count, -fuzz.ratio(old.address, new.address), old, new
