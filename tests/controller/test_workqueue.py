import threading
from collections import Counter
from queue import Empty, Queue

import pytest

from stateshift.controller.workqueue import WorkQueue
from stateshift.kube.client import ObjectKey

A, B, C = (ObjectKey("StateRefactor", "shop", name) for name in "abc")


class BlockingReconciler:
    """Each reconcile puts its key in `started_keys`, and blocks until `results` has a value to return."""

    def __init__(self, **limits):
        self.started_keys, self.results = Queue(), Queue()
        self.queue = WorkQueue(self._reconcile, **limits)

    def _reconcile(self, key):
        self.started_keys.put(key)
        return self.results.get()

    def wait_for_start(self):
        return self.started_keys.get(timeout=30)

    def assert_none_started(self):
        with pytest.raises(Empty):
            self.started_keys.get(timeout=0.1)


def test_add_requeues_key_once_when_key_is_being_processed():
    reconciler = BlockingReconciler()
    reconciler.queue.resume()
    reconciler.queue.add(A)
    reconciler.wait_for_start()
    for _ in range(3):
        reconciler.queue.add(A)
    reconciler.assert_none_started()

    reconciler.results.put(None)
    assert reconciler.wait_for_start() == A
    reconciler.results.put(None)
    reconciler.assert_none_started()


def test_add_uses_earliest_due_time_when_key_is_delayed():
    reconciler = BlockingReconciler()
    reconciler.queue.resume()
    reconciler.queue.add(A, 3600)
    reconciler.assert_none_started()
    reconciler.queue.add(A)
    reconciler.wait_for_start()
    reconciler.results.put(0.01)
    assert reconciler.wait_for_start() == A


def test_queue_starts_keys_in_order_when_concurrency_is_limited():
    reconciler = BlockingReconciler(max_concurrent_reconciles=1, slow_threshold_seconds=3600)
    for key in (B, A):
        reconciler.queue.add(key)
    reconciler.assert_none_started()
    reconciler.queue.resume()
    assert reconciler.wait_for_start() == B
    reconciler.assert_none_started()
    assert reconciler.queue.get_depth() == 1
    reconciler.results.put(None)
    assert reconciler.wait_for_start() == A


def test_queue_starts_keys_up_to_max_threads_when_reconciles_are_slow():
    reconciler = BlockingReconciler(max_concurrent_reconciles=1, slow_threshold_seconds=0.01, max_threads=2)
    for key in (A, B, C):
        reconciler.queue.add(key)
    reconciler.queue.resume()
    assert {reconciler.wait_for_start(), reconciler.wait_for_start()} == {A, B}
    reconciler.assert_none_started()


def test_queue_loses_no_event_when_adds_are_concurrent():
    add_counts, observed_counts, done = Counter(), {}, threading.Event()
    keys = [ObjectKey("StateRefactor", "shop", str(number)) for number in range(20)]

    def reconcile(key):
        observed_counts[key] = add_counts[key]
        if all(observed_counts.get(queued_key) == 100 for queued_key in keys):
            done.set()

    queue = WorkQueue(reconcile, max_concurrent_reconciles=4)
    queue.resume()
    for key in keys * 100:
        add_counts[key] += 1
        queue.add(key)
    assert done.wait(30)


def test_drain_waits_past_grace_period_only_when_reconcile_is_uninterruptible():
    reconciler, drained = BlockingReconciler(), threading.Event()
    reconciler.queue.resume()
    reconciler.queue.add(A)
    reconciler.wait_for_start()
    reconciler.queue.drain(0)
    assert reconciler.queue.mark_uninterruptible(A)
    reconciler.queue.pause()
    assert not reconciler.queue.mark_uninterruptible(B)

    threading.Thread(target=lambda: (reconciler.queue.drain(0), drained.set()), daemon=True).start()

    assert not drained.wait(0.1)
    reconciler.results.put(None)
    assert drained.wait(30)
