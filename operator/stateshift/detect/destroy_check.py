"""The check before a deploy: every destructive change must be allowed by name."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate

from stateshift.core.changes import StackAddress
from stateshift.core.text import format_list
from stateshift.detect.result import (
    DeletionFactory,
    DestroyAction,
    DestructiveChange,
    DetectionResult,
    format_relative_address,
)

_DELETE_ACTIONS = (DestroyAction.DELETED, DestroyAction.ABANDONED, DestroyAction.EMPTIED)


class AllowList:
    """Patterns in which `*` matches any text. Brackets are literal, because addresses contain them."""

    def __init__(self, patterns: Sequence[str], get_aliases: Callable[[StackAddress], Iterable[str]]) -> None:
        """`get_aliases` returns the names by which a user may refer to an address."""
        self._names = set(patterns)
        globs = [translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)) for pattern in patterns if "*" in pattern]
        self._glob = re.compile("|".join(globs)) if globs else None
        self._get_aliases = get_aliases

    def __contains__(self, address: StackAddress) -> bool:
        aliases = self._get_aliases(address)
        return any(alias in self._names or (self._glob and self._glob.match(alias)) for alias in aliases)


@dataclass(frozen=True)
class PredictedChanges:
    """What the next deploy would do to the current state."""

    destructive_changes: Sequence[DestructiveChange]
    errors: Sequence[str] = ()
    """The reasons why the input may not show every change."""
    notes: Sequence[str] = ()
    blockers: Sequence[str] = ()
    """An explanation of each destroy guard or interlock that makes the deploy fail."""
    is_partial: bool = False
    """Whether the input covers only some of the objects."""


@dataclass(frozen=True)
class CheckResult:
    prediction: PredictedChanges
    refused: Sequence[DestructiveChange]
    allowed: Sequence[DestructiveChange]

    @property
    def passes(self) -> bool:
        return not (self.refused or self.prediction.errors or self.prediction.blockers)


def evaluate_check(prediction: PredictedChanges, deletions: AllowList, replacements: AllowList) -> CheckResult:
    refused_changes: list[DestructiveChange] = []
    allowed_changes: list[DestructiveChange] = []
    for change in sorted(prediction.destructive_changes, key=lambda change: change.address):
        allow_list = deletions if change.action in _DELETE_ACTIONS else replacements
        (allowed_changes if change.address in allow_list else refused_changes).append(change)
    return CheckResult(prediction, refused_changes, allowed_changes)


def exclude_allowed(result: DetectionResult, deletions: AllowList) -> DetectionResult:
    """Remove the changes that `deletions` allows, and each ambiguity whose removed objects it all allows."""
    allowed = [change.address for change in result.destructive_changes if change.address in deletions]
    ambiguities = []
    for ambiguity in result.ambiguities:
        if all(old in deletions for old in ambiguity.olds):
            allowed += ambiguity.olds
        else:
            ambiguities.append(ambiguity)
    notes = [f"As allowed, the next deploy will not keep {format_list(allowed, 20)}."] if allowed else []
    changes = tuple(change for change in result.destructive_changes if change.address not in deletions)
    return replace(result, ambiguities=tuple(ambiguities), destructive_changes=changes, notes=(*result.notes, *notes))


def predict_deletions(result: DetectionResult, create_deletion: DeletionFactory) -> Iterator[DestructiveChange]:
    """Yield what a deploy would delete if none of the moves in `result` were applied first."""
    for move in result.moves:
        destination = format_relative_address(move.new, move.old)
        reason = f"A move is missing: it is now {destination}. `stateshift detect` writes the move."
        yield create_deletion(move.old, reason, move.new)
    for ambiguity in result.ambiguities:
        candidates = format_list(format_relative_address(new, ambiguity.olds[0]) for new in ambiguity.news)
        for old in ambiguity.olds:
            yield create_deletion(old, f"A move may be missing: it looks like {candidates}.", None)
    yield from result.destructive_changes
