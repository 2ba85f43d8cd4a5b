"""Limits the total size of the states in memory, regardless of the number of runs.

A run acquires the size of each object before it reads the body, and the decompressed size as it decompresses.
"""

import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from stateshift.core.json_codec import acquire_memory

_MAX_NONBLOCKING_BYTES = 128 * 2**10  # Small runs, and the reads that verify a lock, never wait.
_GC_THRESHOLD_BYTES = 8 * 2**20
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_current_run: ContextVar[object | None] = ContextVar("current_run", default=None)


def configure_allocator() -> None:
    """Call this before any thread starts. By default glibc gives each thread an arena that stays at its peak size."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_ARENA_MAX, 1)
    gc.freeze()  # The garbage collector need not scan the objects that imports created.


class MemoryLimiter:
    """A weighted semaphore of bytes."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._condition = threading.Condition()
        self._pending_bytes: dict[object, int] = {}
        self._acquired_bytes: dict[object, int] = {}  # The oldest run is first.
        self._uncollected_bytes = 0

    @contextmanager
    def track_run(self) -> Iterator[None]:
        """Attribute each `acquire` in this context to one run, and release the total on exit."""
        run = object()
        self._pending_bytes[run] = 0
        run_token, callback_token = _current_run.set(run), acquire_memory.set(self.acquire)
        try:
            yield
        finally:
            self._collect_garbage(run)
            self.release()
            acquire_memory.reset(callback_token)
            _current_run.reset(run_token)

    def acquire(self, byte_count: int, before_wait: Callable[[], None] = lambda: None) -> bool:
        """Block until `byte_count` is available. If that needs a wait, call `before_wait` first and return True.

        The oldest run never blocks, so a run above the limit still runs.
        """
        run, must_wait = _current_run.get(), False
        with self._condition:
            if run not in self._pending_bytes:
                return False
            self._pending_bytes[run] += byte_count
            if (requested_bytes := self._pending_bytes[run]) > _MAX_NONBLOCKING_BYTES:
                self._pending_bytes[run] = 0
                self._acquired_bytes.setdefault(run, 0)
                if must_wait := not self._can_acquire(run, requested_bytes):
                    before_wait()
                    self._condition.wait_for(lambda: self._can_acquire(run, requested_bytes))
                self._acquired_bytes[run] += requested_bytes
        return must_wait

    def release(self) -> None:
        """Stop tracking the current run, so that no other run waits for it."""
        with self._condition:
            self._pending_bytes.pop(_current_run.get(), None)
            if self._acquired_bytes.pop(_current_run.get(), None) is not None:
                self._condition.notify_all()

    def _can_acquire(self, run: object, byte_count: int) -> bool:
        is_oldest = next(iter(self._acquired_bytes)) is run
        return is_oldest or sum(self._acquired_bytes.values()) + byte_count <= self._max_bytes

    def _collect_garbage(self, run: object) -> None:
        """Collect explicitly. Python's thresholds count objects, not bytes, so whole states would stay in memory."""
        with self._condition:
            self._uncollected_bytes += self._pending_bytes.get(run, 0) + self._acquired_bytes.get(run, 0)
            if self._uncollected_bytes <= _GC_THRESHOLD_BYTES:
                return
            self._uncollected_bytes = 0
        gc.collect()
        if hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)
