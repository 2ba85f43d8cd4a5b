"""State locks, and the fencing token that names their holder.

A token names a run and an attempt. A worker takes over or releases only the locks of its own attempt or an earlier
one, so a stale worker that resumes never releases its successor's lock.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol

from stateshift.api.reasons import Reason
from stateshift.core.changes import RunId
from stateshift.core.errors import RetryableError
from stateshift.core.text import format_count

_TOKEN_PATTERN = re.compile(r"stateshift:(\w+)/([a-z0-9.-]+)/([a-z0-9.-]+):([0-9a-f]+):([0-9]{1,9})")
_MAX_HOLDER_LENGTH = 200


@dataclass(frozen=True)
class FencingToken:
    run: RunId
    uid: str
    """Distinguishes runs that have the same name in two stores."""
    attempt: int

    def __str__(self) -> str:
        """Return printable ASCII that needs no quoting in JSON or in a shell."""
        return f"stateshift:{self.run.kind}/{self.run.namespace}/{self.run.name}:{self.uid}:{self.attempt}"

    @staticmethod
    def parse(text: object) -> "FencingToken | None":
        match = _TOKEN_PATTERN.fullmatch(text) if isinstance(text, str) else None
        return FencingToken(RunId(*match.group(1, 2, 3)), match[4], int(match[5])) if match else None

    def supersedes_or_equals(self, other: "FencingToken | None") -> bool:
        """Return whether `other` is this attempt or an earlier attempt of the same run."""
        return other is not None and other.uid == self.uid and other.attempt <= self.attempt


@dataclass(frozen=True)
class LockInfo:
    """The holder of a lock, as the lock describes it."""

    holder: str
    token: FencingToken | None = None
    """None if the holder is not stateshift."""
    acquired_at: datetime | None = None
    expires_at: datetime | None = None
    unlock_hint: str = ""
    """The tool's own way to release the lock if its holder has died."""

    @staticmethod
    def create_unreadable(unlock_hint: str) -> "LockInfo":
        return LockInfo("someone unknown (the lock is unreadable)", unlock_hint=unlock_hint)

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= datetime.now(UTC)


class LockHeldError(RetryableError):
    def __init__(self, uri: str, lock_info: LockInfo) -> None:
        token, acquired_at = lock_info.token, lock_info.acquired_at
        holder = str(token.run) if token else lock_info.holder[:_MAX_HOLDER_LENGTH]
        since = f" since {acquired_at:%Y-%m-%d %H:%M:%S} UTC ({_format_age(acquired_at)})" if acquired_at else ""
        unlock_hint = f"run `stateshift resume {token.run.qualified_name}`" if token else lock_info.unlock_hint
        hint = f" If its holder has died, {unlock_hint}." if unlock_hint else ""
        super().__init__(Reason.LOCK_HELD, f"{uri} is held by {holder}{since}. Waiting for the lock.{hint}")
        self.uri = uri
        self.lock_info = lock_info


class LockLostError(RetryableError):
    def __init__(self, uri: str) -> None:
        super().__init__(
            Reason.LOCK_LOST,
            f"The lock {uri} was removed or taken while this run held it. Writing has stopped, "
            "and the run will lock and read again.",
        )
        self.uri = uri


class LockHandle(Protocol):
    """One or more acquired locks."""

    def verify(self) -> None:
        """Raise `LockLostError` unless the lock is still held, and renew it if renewal is due.

        Call it before each write, and after reading whatever that write is conditional on.
        """

    def release(self) -> None:
        """Release the lock. Does nothing if another holder has taken it."""


class Locker(ABC):
    """Locks the stacks of one store in the way that their tool does."""

    ttl: timedelta | None = None
    """How long a lock lasts without renewal. None if it never expires."""

    @abstractmethod
    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        """Take the lock if it is free, expired, or held by `token` or an earlier attempt of the same run.

        Raises `LockHeldError` otherwise. After any error, `release` removes what a partial acquisition left.
        """

    @abstractmethod
    def release(self, stack_name: str, token: FencingToken) -> None:
        """Release the lock without its handle, if `token` or an earlier attempt of the same run holds it."""

    @abstractmethod
    def get_lock_info(self, stack_name: str) -> LockInfo | None:
        """Return the current holder, even if the lock has expired, or None if the stack is not locked."""

    @abstractmethod
    def get_lock_uri(self, stack_name: str) -> str: ...

    @abstractmethod
    def list_locked_stacks(self) -> Iterable[str]: ...

    def require_lock_mode(self) -> None:  # noqa: B027
        """Raise `LockModeRequired` if the store does not say how the tool locks. Called only for a new run."""


def _format_age(since: datetime) -> str:
    """Round down to one unit, because status is written again whenever its message changes."""
    for unit in ("day", "hour", "minute"):
        if (count := (datetime.now(UTC) - since) // timedelta(**{f"{unit}s": 1})) > 0:
            return format_count(count, unit)
    return "under a minute"
