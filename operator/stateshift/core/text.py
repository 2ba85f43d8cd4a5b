"""Formatting for messages."""

from collections.abc import Iterable
from itertools import islice


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items, and append a count of the rest."""
    iterator = iter(items)
    text = ", ".join(map(str, islice(iterator, limit)))
    omitted_count = sum(1 for _ in iterator)
    return f"{text} and {omitted_count} more" if omitted_count else text


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def find_similar(text: str, candidates: Iterable[str], limit: int = 3, min_score: float = 0) -> list[str]:
    """Return up to `limit` candidates, most similar to `text` first. Scores run from 0 to 100."""
    from rapidfuzz import fuzz, process  # Imported here, because only error messages need it.

    matches = process.extract(
        text, list(candidates), scorer=fuzz.WRatio, processor=str.lower, limit=limit, score_cutoff=min_score
    )
    return [candidate for candidate, _, _ in matches]
