"""Prometheus metrics. Every label has a fixed set of values: no label names a resource, a stack or a bucket."""

import collections
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from stateshift import __version__
from stateshift.controller.cache import ObjectCache
from stateshift.controller.workqueue import WorkQueue
from stateshift.executor.result import RunPhase, RunResult, get_change_action

_DURATION_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 300, 1800)


class Metrics:
    def __init__(self, cache: ObjectCache, queue: WorkQueue, is_leader: Callable[[], bool]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_ResourceCollector(cache))
        ProcessCollector(registry=self.registry)
        self._add_gauge("build_info", "The release.", "version").labels(__version__).set(1)
        self._add_gauge("leader", "1 on the replica that is the leader.").set_function(is_leader)
        self._add_gauge("queue_depth", "Resources that are due and wait for a worker.").set_function(queue.get_depth)
        self._runs = self._add_counter("runs", "Runs that ended or were rejected.", "kind", "tool", "outcome")
        self._changes = self._add_counter("objects_moved", "Entries in state that runs changed.", "tool", "action")
        self._resumes = self._add_counter("resumes", "Attempts that resumed an open run.", "kind", "tool")
        self._requests = self._add_counter("storage_requests", "Requests to AWS.", "service", "operation")
        self._errors = self._add_counter("storage_errors", "Requests to AWS that failed.", "service", "operation")
        self._run_seconds = self._add_histogram("run_duration_seconds", "The attempt that ended a run.", "kind", "tool")
        self.step_seconds = self._add_histogram("step_duration_seconds", "Each step of a run.", "tool", "step")
        self.lock_waits = self._add_counter("lock_waits", "Attempts that found a lock held by another process.", "tool")
        self.leftovers_cleared = self._add_counter("leftovers_cleared", "Orphaned locks and pending markers removed.")
        self.internal_errors = self._add_counter("internal_errors", "Unexpected exceptions.")

    def record_request(self, service: str, operation: str, has_failed: bool) -> None:
        self._requests.labels(service, operation).inc()
        self._errors.labels(service, operation).inc(has_failed)  # A series at 0 lets `rate` see the first error.

    def record_attempt(self, tool: str, result: RunResult, duration_seconds: float) -> None:
        if result.is_resumed:
            self._resumes.labels(result.run.kind, tool).inc()
        if result.attempt and result.is_committed and result.is_open is False:
            self.record_outcome(tool, result)
            self._run_seconds.labels(result.run.kind, tool).observe(duration_seconds)
            if result.plan and result.phase is RunPhase.SUCCEEDED:
                for action, count in collections.Counter(map(get_change_action, result.plan.changes)).items():
                    self._changes.labels(tool, action).inc(count)

    def record_outcome(self, tool: str, result: RunResult) -> None:
        self._runs.labels(result.run.kind, tool, result.reason).inc()

    def _add_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(name, description, labels, "stateshift", registry=self.registry)

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, "stateshift", registry=self.registry)

    def _add_histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(name, description, labels, "stateshift", registry=self.registry, buckets=_DURATION_BUCKETS)


class _ResourceCollector(Collector):
    """Computes gauges from the cache at each scrape, so they are correct after a restart and on a standby."""

    def __init__(self, cache: ObjectCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        entries = self._cache.list_entries()
        start_times = [start_time for entry in entries.values() for start_time in entry.open_run_start_times]
        age = (datetime.now(UTC) - min(start_times)).total_seconds() if start_times else 0
        yield GaugeMetricFamily("stateshift_open_runs", "Runs that may hold locks or markers.", len(start_times))
        yield GaugeMetricFamily("stateshift_oldest_open_run_age_seconds", "The age of the oldest open run.", age)
        labels = ["kind", "reason"]
        stalled = GaugeMetricFamily("stateshift_stalled_resources", "Resources that need user action.", labels=labels)
        waiting = GaugeMetricFamily("stateshift_waiting_resources", "Resources that run or will retry.", labels=labels)
        not_ready_counts = collections.Counter(
            (entry.is_finished, key.kind, entry.reason)
            for key, entry in entries.items()
            if entry.reason and not entry.is_ready
        )
        for (is_finished, kind, reason), count in not_ready_counts.items():
            (stalled if is_finished else waiting).add_metric([kind, reason], count)
        undeployed_gauge = GaugeMetricFamily(
            "stateshift_undeployed_resources", "Ready runs whose destroy guards no deploy has cleared.", labels=["kind"]
        )
        undeployed_kinds = [key.kind for key, entry in entries.items() if entry.is_deployed is False]
        for kind in ("StateRefactor", "StateRollback"):
            undeployed_gauge.add_metric([kind], undeployed_kinds.count(kind))
        yield from (stalled, waiting, undeployed_gauge)
