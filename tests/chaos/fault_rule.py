"""The proxy rule for all S3 traffic. It serializes requests, and injects faults into some of the operator's."""

import threading
from typing import NamedTuple

from testenv import proxy


class Write(NamedTuple):
    key: str
    version_id: str
    is_operator_request: bool


def _forward_late(forward):
    """Close the client's connection, and forward the request later."""
    threading.Timer(1.5, forward).start()


FAULTS = {
    "500": proxy.INTERNAL_ERROR,
    "503 SlowDown": proxy.SLOW_DOWN,
    "409": proxy.CONFLICT,
    "timeout": proxy.hang_request(0.3),
    "late delivery": _forward_late,
    "dropped response": proxy.drop_response,
    "truncated body": proxy.truncate_response,
}


class FaultRule:
    """Records the order of all writes, because S3 orders only the versions of a single key."""

    def __init__(self, rng, fault_counts):
        self.writes = []
        self.fault_rate = 0.0
        self._rng = rng
        self._fault_counts = fault_counts
        self._request_lock = threading.Lock()

    def __call__(self, request):
        is_operator_request = "stateshift" in request.headers.get("User-Agent", "")

        def forward_serially(forward):
            with self._request_lock:
                reply = forward()
                version_id = {name.lower(): value for name, value in reply.headers.items()}.get("x-amz-version-id")
                if request.method in ("PUT", "DELETE") and reply.status < 300 and version_id:
                    self.writes.append(Write(request.path.split("/", 2)[2], version_id, is_operator_request))
                return reply

        if not is_operator_request or self._rng.random() >= self.fault_rate * (1 if request.method == "GET" else 3):
            return forward_serially
        name = self._rng.choice([name for name in FAULTS if name != "409" or request.method != "GET"])
        self._fault_counts[name] += 1
        return lambda forward: FAULTS[name](lambda: forward_serially(forward))
