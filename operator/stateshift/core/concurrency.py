"""Threads that inherit the caller's context variables, which select the run for logs and memory limits."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_MAX_THREADS = 16


def map_concurrently(function: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> list[ResultT]:
    """Apply `function` to `items` on threads. If calls fail, raise the first item's error once all have ended."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(min(len(items), _MAX_THREADS)) as pool:
        context = copy_context()
        return list(pool.map(lambda item: context.copy().run(function, item), items))


def run_concurrently(side_task: Callable[[], object], main_task: Callable[[], ResultT]) -> ResultT:
    """Run both tasks at the same time. Return the result of `main_task` once both have succeeded."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(copy_context().run, main_task)
        side_task()
        return future.result()


@contextmanager
def run_in_background(task: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `task` on a thread during the block. At the block's end, set the task's event and join the thread."""
    stop_event = threading.Event()
    thread = threading.Thread(target=copy_context().run, args=(task, stop_event), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
