"""Fault injection between this process and real servers. It patches urllib3, which both SDKs use."""

import itertools
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple
from unittest import mock
from urllib.parse import unquote

from urllib3.connectionpool import HTTPConnectionPool
from urllib3.exceptions import ProtocolError

_urlopen = HTTPConnectionPool.urlopen


class SimulatedCrashError(BaseException):
    """Raised for every request after a simulated crash, so that none reaches a server."""


class Request(NamedTuple):
    index: int
    method: str
    path: str
    is_write: bool


@contextmanager
def intercept_requests(interceptor):
    """Pass each request to `interceptor(request, send)`, and yield the list of intercepted requests."""
    requests, indexes = [], itertools.count()

    def urlopen(pool, method, url, *args, **kwargs):
        # Every request to DynamoDB is a POST.
        is_read = method in ("GET", "HEAD") or ".GetItem" in str((kwargs.get("headers") or {}).get("X-Amz-Target"))
        request = Request(next(indexes), method, unquote(url), is_write=not is_read)
        requests.append(request)
        return interceptor(request, lambda: _urlopen(pool, method, url, *args, **kwargs))

    with mock.patch.object(HTTPConnectionPool, "urlopen", urlopen):
        yield requests


def record_requests():
    return intercept_requests(lambda request, send: send())


def match_index(index):
    return lambda request: request.index == index


def match_request(method, suffix, nth=0):
    """Return a predicate that matches only the `nth` `method` request whose path ends with `suffix`, from 0."""
    match_indexes = itertools.count()
    return lambda request: request.method == method and request.path.endswith(suffix) and next(match_indexes) == nth


@contextmanager
def inject_crash(predicate, *, after=False):
    """Abort the block before the request that matches `predicate`, or, with `after`, once the server has handled it.

    Yields an event that is set if the crash happened.
    """
    crashed = threading.Event()

    def intercept(request, send):
        if not crashed.is_set():
            if not predicate(request):
                return send()
            crashed.set()
            if after:
                send().drain_conn()
        raise SimulatedCrashError

    with intercept_requests(intercept), suppress(SimulatedCrashError):
        yield crashed


def drop_response(predicate):
    def intercept(request, send):
        response = send()
        if predicate(request):
            response.drain_conn()
            raise ProtocolError("Connection aborted.", ConnectionResetError())
        return response

    return intercept_requests(intercept)


@contextmanager
def pause_worker(predicate, while_paused):
    """Delay the first request that matches `predicate` until `while_paused()` has returned."""
    outcome = []

    def intercept(request, send):
        if not outcome and predicate(request):
            outcome.append(None)
            try:
                while_paused()
            except BaseException as error:  # The SDK would suppress the error, or retry it as a network error.
                outcome[0] = error
        return send()

    with intercept_requests(intercept):
        yield
    assert outcome, "no request matched the predicate"
    if outcome[0]:
        raise outcome[0]
