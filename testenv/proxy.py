"""An HTTP proxy on loopback that blocks, delays, rejects or truncates the requests that a rule matches.

with start_proxy(minio.url) as proxy:
    proxy.rule = lambda request: SLOW_DOWN if request.method == "PUT" else None
"""

import http.client
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_CONNECTION_HEADERS = {"connection", "content-length", "expect", "transfer-encoding"}


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes
    length: int | None = None
    """The Content-Length to send. If it exceeds the length of `body`, the connection is closed after `body`."""


Forward = Callable[[], Reply]
Fault = Callable[[Forward], Reply | None]
"""Handles one request, and may forward it. Returning None closes the connection without a response."""
Rule = Callable[[Request], Fault | None]
RequestPredicate = Callable[[Request], bool]


def respond_with_error(status: int, code: str) -> Fault:
    """Return a fault that responds with an S3 error and does not forward the request."""
    body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
    return lambda forward: Reply(status, {"Content-Type": "application/xml"}, body)


INTERNAL_ERROR = respond_with_error(500, "InternalError")
SLOW_DOWN = respond_with_error(503, "SlowDown")
CONFLICT = respond_with_error(409, "ConditionalRequestConflict")


def delay_request(seconds: float) -> Fault:
    def forward_after_delay(forward: Forward) -> Reply:
        time.sleep(seconds)
        return forward()

    return forward_after_delay


def hang_request(seconds: float = 0) -> Fault:
    """Return a fault that closes the connection after `seconds` and does not forward the request."""
    return lambda forward: time.sleep(seconds)


def drop_response(forward: Forward) -> None:
    forward()


def truncate_response(forward: Forward) -> Reply:
    reply = forward()
    return reply._replace(body=reply.body[: len(reply.body) // 2], length=reply.length or len(reply.body))


def match_request(method: str, suffix: str, skip: int = 0) -> RequestPredicate:
    """Return a predicate that matches `method` requests whose path ends with `suffix`, except the first `skip`."""
    match_indexes = itertools.count()
    return lambda request: request.method == method and request.path.endswith(suffix) and next(match_indexes) >= skip


class RequestBreakpoint:
    """A rule that blocks the first request that matches `predicate` until `deliver` or `drop` is called."""

    def __init__(self, predicate: RequestPredicate) -> None:
        self._predicate = predicate
        self._first_match = threading.Lock()
        self._matched, self._released = threading.Event(), threading.Event()
        self._should_forward = False

    def __call__(self, request: Request) -> Fault | None:
        return self._block_request if self._predicate(request) and self._first_match.acquire(blocking=False) else None

    def wait(self, timeout_seconds: float = 60) -> None:
        if not self._matched.wait(timeout_seconds):
            raise TimeoutError(f"No matching request arrived within {timeout_seconds} s")

    def deliver(self) -> None:
        self._should_forward = True
        self._released.set()

    def drop(self) -> None:
        self._released.set()

    def _block_request(self, forward: Forward) -> Reply | None:
        self._matched.set()
        self._released.wait()
        return forward() if self._should_forward else None


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rule: Rule | None = None
        self.seen: list[tuple[str, str]] = []
        """The method and path of every request."""

    def hold(self, predicate: RequestPredicate) -> RequestBreakpoint:
        self.rule = rule = RequestBreakpoint(predicate)
        return rule

    def handle_error(self, *_: object) -> None:
        """Ignore connection errors, because tests kill clients."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _handle_request(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        target, body = urlsplit(self.path), self.rfile.read(length)
        request = Request(self.command, unquote(target.path), target.query, dict(self.headers), body)
        self.server.seen.append((request.method, request.path))
        rule = self.server.rule
        fault = (rule and rule(request)) or (lambda forward: forward())
        reply = fault(lambda: self._forward_request(request)) if len(body) == length else None
        if reply:
            self._send_reply(reply)
        else:
            self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request  # noqa: N815

    def _forward_request(self, request: Request) -> Reply:
        # Keep the proxy's Host header, because the signature covers it.
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as connection:
            connection.request(request.method, self.path, request.body, request.headers)
            reply = connection.getresponse()
            length = int(reply.getheader("Content-Length", 0)) if request.method == "HEAD" else None
            return Reply(reply.status, dict(reply.getheaders()), reply.read(), length)

    def _send_reply(self, reply: Reply) -> None:
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name.lower() not in _CONNECTION_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(reply.length or len(reply.body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection |= len(reply.body) < (reply.length or 0)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def start_proxy(upstream: str) -> Iterator[Proxy]:
    with Proxy(upstream) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), name="proxy", daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
