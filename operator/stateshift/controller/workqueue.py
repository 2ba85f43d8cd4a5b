"""Scheduling of reconciles: the work queue, its rate limiter, and the lock that orders runs on the same state."""

import heapq
import random
import threading
import time
from collections.abc import Callable, Sequence

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from stateshift.kube.client import ObjectKey

_SHORT_BACKOFF_REASONS = (Reason.LOCK_HELD, Reason.MOVE_PENDING, Reason.SUPERSEDED)


class WorkQueue:
    """A delaying queue, initially paused. Each key is queued at most once and processed by at most one thread.

    A reconcile older than `slow_threshold_seconds` stops counting towards `max_concurrent_reconciles`, so neither
    an hour-long rollback nor an unresponsive store blocks other runs.
    """

    def __init__(
        self,
        reconcile: Callable[[ObjectKey], float | None],
        max_concurrent_reconciles: int = 16,
        slow_threshold_seconds: float = 2.0,
        max_threads: int = 128,
    ) -> None:
        """`reconcile` returns the seconds after which to requeue the key, or None. It must not raise."""
        self._reconcile = reconcile
        self._max_concurrent_reconciles = max_concurrent_reconciles
        self._slow_threshold_seconds = slow_threshold_seconds
        self._max_threads = max_threads
        self._condition = threading.Condition()
        self._due_times: dict[ObjectKey, float] = {}
        self._heap: list[tuple[float, ObjectKey]] = []  # An item that differs from `_due_times` is obsolete.
        self._start_times: dict[ObjectKey, float] = {}  # The active reconciles, oldest first.
        self._uninterruptible_keys: set[ObjectKey] = set()
        self._is_paused = True
        threading.Thread(target=self._dispatch_items, name="dispatch", daemon=True).start()

    def add(self, key: ObjectKey, delay_seconds: float = 0) -> None:
        """Queue `key`, unless it is already due earlier. A key that is being processed is processed again."""
        due_time = time.monotonic() + delay_seconds
        with self._condition:
            if due_time < self._due_times.get(key, float("inf")):
                self._due_times[key] = due_time
                self._schedule_item(key)

    def resume(self) -> None:
        with self._condition:
            self._is_paused = False
            self._condition.notify_all()

    def pause(self) -> None:
        with self._condition:
            self._is_paused = True

    def mark_uninterruptible(self, key: ObjectKey) -> bool:
        """Make `drain` wait for the active reconcile of `key`, even after `grace_period`.

        Returns False if the queue is paused. The caller must then not start a write.
        """
        with self._condition:
            if not self._is_paused:
                self._uninterruptible_keys.add(key)
            return not self._is_paused

    def drain(self, grace_period: float | None = None) -> None:
        """Wait for the active reconciles. After `grace_period` seconds, wait only for the uninterruptible ones."""
        with self._condition:
            self._condition.wait_for(lambda: not self._start_times, grace_period)
            self._condition.wait_for(lambda: not self._uninterruptible_keys)

    def get_depth(self) -> int:
        current_time = time.monotonic()
        with self._condition:
            return sum(due_time <= current_time for due_time in self._due_times.values())

    def _schedule_item(self, key: ObjectKey) -> None:
        if key in self._due_times and key not in self._start_times:
            heapq.heappush(self._heap, (self._due_times[key], key))
        self._condition.notify_all()

    def _dispatch_items(self) -> None:
        with self._condition:
            while True:
                delay_seconds = self._get_dispatch_delay()
                if delay_seconds is None or delay_seconds > 0:
                    self._condition.wait(delay_seconds)
                    continue
                due_time, key = heapq.heappop(self._heap)
                if self._due_times.get(key) == due_time:
                    del self._due_times[key]
                    threading.Thread(target=self._process_item, args=(key,), name=str(key), daemon=True).start()
                    self._start_times[key] = time.monotonic()

    def _get_dispatch_delay(self) -> float | None:
        """Return the seconds until the next key may start, or None if the queue must change first."""
        if self._is_paused or not self._heap or len(self._start_times) >= self._max_threads:
            return None
        start_times, limit = list(self._start_times.values()), self._max_concurrent_reconciles
        free_slot_time = start_times[-limit] + self._slow_threshold_seconds if len(start_times) >= limit else 0
        return max(self._heap[0][0], free_slot_time) - time.monotonic()

    def _process_item(self, key: ObjectKey) -> None:
        try:
            if (requeue_after := self._reconcile(key)) is not None:
                self.add(key, requeue_after)
        finally:
            with self._condition:
                del self._start_times[key]
                self._uninterruptible_keys.discard(key)
                self._schedule_item(key)


class RateLimiter:
    def __init__(self) -> None:
        self._last_failures: dict[ObjectKey, tuple[Reason, float]] = {}

    def get_delay(self, key: ObjectKey, phase: RunPhase, reason: Reason) -> float:
        """Return the seconds before the next attempt, with jitter. The delay doubles while `reason` is unchanged."""
        max_retrying_delay = 5.0 if reason in _SHORT_BACKOFF_REASONS else 15.0
        base_delay, max_delay = (5.0, 300.0) if phase is RunPhase.STALLED else (0.25, max_retrying_delay)
        last_reason, last_delay = self._last_failures.get(key, (None, 0.0))
        delay = min(2 * last_delay, max_delay) if reason is last_reason else base_delay
        self._last_failures[key] = reason, delay
        return delay * random.uniform(0.8, 1)

    def forget(self, key: ObjectKey) -> None:
        self._last_failures.pop(key, None)


class KeyedLock:
    """A non-blocking FIFO lock for each state URI, so that the runs of this process do not contend in the store.

    It only saves requests: the lock in the store provides mutual exclusion. A run joins the waiters of all its states
    atomically, so all states order runs in the same way and no deadlock is possible.
    """

    def __init__(self, queue: WorkQueue) -> None:
        self._queue = queue
        self._mutex = threading.RLock()
        self._waiters: dict[str, dict[ObjectKey, None]] = {}  # An ordered set for each URI, with the holder first.
        self._requested_uris: dict[ObjectKey, frozenset[str]] = {}

    def try_acquire(self, key: ObjectKey, state_uris: Sequence[str]) -> str | None:
        """Lock `state_uris` and return None, or return a contended URI and requeue `key` once all are available."""
        with self._mutex:
            if self._requested_uris.get(key) != frozenset(state_uris):
                self.release(key)
                self._requested_uris[key] = frozenset(state_uris)
                for uri in state_uris:
                    self._waiters.setdefault(uri, {})[key] = None
            return self._find_contended_uri(key)

    def release(self, key: ObjectKey) -> None:
        """Remove `key` as a holder and as a waiter."""
        with self._mutex:
            for uri in self._requested_uris.pop(key, ()):
                waiters = self._waiters[uri]
                was_holder = next(iter(waiters)) == key
                del waiters[key]
                if not waiters:
                    del self._waiters[uri]
                elif was_holder and not self._find_contended_uri(successor := next(iter(waiters))):
                    self._queue.add(successor)

    def _find_contended_uri(self, key: ObjectKey) -> str | None:
        return min((uri for uri in self._requested_uris[key] if next(iter(self._waiters[uri])) != key), default=None)
