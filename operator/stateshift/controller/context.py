"""The dependencies and operations that all reconcilers share."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stateshift import __version__
from stateshift.api.reasons import Reason
from stateshift.controller.cache import ObjectCache
from stateshift.controller.memory_limiter import MemoryLimiter
from stateshift.controller.metrics import Metrics
from stateshift.controller.object_patcher import ObjectPatcher
from stateshift.controller.reference_resolver import ClusterResolver, Permissions, ReferencePoller
from stateshift.controller.status import ACCESS_REASONS
from stateshift.controller.workqueue import KeyedLock, RateLimiter, WorkQueue
from stateshift.core.errors import TerminalError
from stateshift.executor.result import RunPhase
from stateshift.kube.client import KubeClient, KubeObject, ObjectKey
from stateshift.storage.aws import AwsClientFactory

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ControllerOptions:
    permissions: Permissions
    sweep_seconds: float
    max_state_bytes: int
    """The total size of the states that all runs may have in memory."""


class ControllerContext:
    def __init__(
        self, kube: KubeClient, options: ControllerOptions, is_leader: Callable[[], bool], queue: WorkQueue
    ) -> None:
        self.kube = kube
        self.options = options
        self.is_leader = is_leader
        self.queue = queue
        self.cancel_event = threading.Event()
        """Set when this replica stops leading, and replaced when it leads again."""
        self.cache = ObjectCache()
        self.rate_limiter = RateLimiter()
        self.state_lock = KeyedLock(queue)
        self.memory_limiter = MemoryLimiter(options.max_state_bytes)
        self.metrics = Metrics(self.cache, queue, is_leader)
        self.reference_poller = ReferencePoller(kube, queue)
        self._aws = AwsClientFactory(self.metrics.record_request)

    def create_patcher(self, obj: KubeObject) -> ObjectPatcher:
        return ObjectPatcher(self.kube, obj, self.is_leader)

    def create_resolver(self, namespace: str, fallback_objects: Mapping[ObjectKey, KubeObject] = {}) -> ClusterResolver:
        return ClusterResolver(self.kube, namespace, self._aws, self.options.permissions, fallback_objects)

    def read_object(self, key: ObjectKey) -> KubeObject | None:
        """Read the live object. Evict a missing one from the cache, because a watch that relists misses deletions."""
        entry, obj = self.cache.get(key), self.kube.get(key)
        if obj is None:
            self.rate_limiter.forget(key)
            if entry:
                self.cache.delete(key, entry.uid)
        return obj

    def force_reconcile(self, key: ObjectKey) -> None:
        """Reconcile `key` even if its run is terminal."""
        self.cache.mark_dirty(key)
        self.queue.add(key)

    def enqueue_undone_run(self, key: ObjectKey, store_name: str) -> None:
        """Update the status of `key`, whose run in `store_name` an undo has started to revert."""
        entry = self.cache.get(key)
        if entry and entry.store_name == store_name and entry.reason is not Reason.UNDONE:
            self.force_reconcile(key)

    def prepare_retry(self, key: ObjectKey, phase: RunPhase, reason: Reason, resolver: ClusterResolver) -> float:
        """Return the backoff in seconds. After an access error, a changed Secret or ConfigMap requeues `key` sooner."""
        if reason in ACCESS_REASONS:
            self.reference_poller.track_references(key, resolver.objects)
        return self.rate_limiter.get_delay(key, phase, reason)

    def report_internal_error(self, error: Exception) -> TerminalError:
        """Log and count `error`. Return an error for the status without its message, which could quote state."""
        _log.error("An unexpected exception ended this attempt.", exc_info=error)
        self.metrics.internal_errors.inc()
        return TerminalError(
            Reason.INTERNAL_ERROR,
            f"stateshift {__version__} raised an unexpected {type(error).__name__} and will retry. "
            "Please report this, with the stack frames from the operator's log.",
        )
