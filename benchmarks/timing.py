"""Timing and reporting, shared by the benchmarks."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

IS_SMOKE_TEST = bool(os.environ.get("BENCH_SMOKE"))
"""Whether to check only that the benchmarks run, with small inputs and one round."""


def scale_size(size: int) -> int:
    """Return `size`, or at most 20 in a smoke test."""
    return min(size, 20) if IS_SMOKE_TEST else size


def scale_rounds(rounds: int) -> int:
    return 1 if IS_SMOKE_TEST else rounds


def measure_ms(operation: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    operation(*arguments)
    return (time.perf_counter() - start_time) * 1000


def measure_median_ms(
    operation: Callable[[Any], object],
    set_up: Callable[[], Any] = lambda: None,
    rounds: int = 5,
    *,
    warm_up: bool = True,
) -> float:
    """Return the median time of `operation(set_up())`, excluding `set_up`. `warm_up` adds an uncounted first round."""
    rounds, warm_up = scale_rounds(rounds), warm_up and not IS_SMOKE_TEST
    return statistics.median([measure_ms(operation, set_up()) for _ in range(rounds + warm_up)][-rounds:])


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table for `docs/performance.md`."""
    if IS_SMOKE_TEST:
        print("Smoke test: the inputs are smaller than the labels say, and the times are not representative.")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
