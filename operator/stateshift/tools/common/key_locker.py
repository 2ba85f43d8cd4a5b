"""A lock that is one value, created if absent. cdkd, Terraform and Alchemy all lock this way."""

import threading
from abc import abstractmethod
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from stateshift.core.errors import ConflictError
from stateshift.core.locks import FencingToken, Locker, LockHandle, LockHeldError, LockInfo, LockLostError
from stateshift.core.storage import KeyValueStore

_MAX_RENEWAL_INTERVAL = timedelta(minutes=2)


class KeyLocker(Locker):
    def __init__(self, key_value_store: KeyValueStore) -> None:
        self.key_value_store = key_value_store

    @abstractmethod
    def get_lock_key(self, stack_name: str) -> str: ...

    @abstractmethod
    def encode_lock_info(self, stack_name: str, token: FencingToken, acquired_at: datetime) -> bytes:
        """Return the lock's body in the tool's own format. A lock that expires does so `ttl` from now."""

    @abstractmethod
    def decode_lock_info(self, body: bytes) -> LockInfo:
        """Interpret `body` as the tool would, even if it is corrupt."""

    def get_lock_uri(self, stack_name: str) -> str:
        return self.key_value_store.get_uri(self.get_lock_key(stack_name))

    def get_lock_info(self, stack_name: str) -> LockInfo | None:
        blob = self.key_value_store.read(self.get_lock_key(stack_name))
        return self.decode_lock_info(blob.body) if blob else None

    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        key, body = self.get_lock_key(stack_name), self.encode_lock_info(stack_name, token, datetime.now(UTC))
        try:
            self.key_value_store.create(key, body)
        except ConflictError:
            if (blob := self.key_value_store.read(key)) is None:
                self.key_value_store.create(key, body)
            elif (
                token.supersedes_or_equals((lock_info := self.decode_lock_info(blob.body)).token)
                or lock_info.is_expired
            ):
                self.key_value_store.replace(blob, body)
            else:
                raise LockHeldError(self.get_lock_uri(stack_name), lock_info) from None
        return _KeyLockHandle(self, stack_name, token)

    def release(self, stack_name: str, token: FencingToken) -> None:
        blob = self.key_value_store.read(self.get_lock_key(stack_name))
        if blob and token.supersedes_or_equals(self.decode_lock_info(blob.body).token):
            with suppress(ConflictError):
                self.key_value_store.delete(blob)


class _KeyLockHandle:
    def __init__(self, locker: KeyLocker, stack_name: str, token: FencingToken) -> None:
        self._locker = locker
        self._stack_name = stack_name
        self._token = token
        self._renewal_mutex = threading.Lock()

    def verify(self) -> None:
        locker, stack_name = self._locker, self._stack_name
        # Read before renewing: on some servers a renewal would re-create a lock that was force-unlocked.
        with self._renewal_mutex:
            blob = locker.key_value_store.read(locker.get_lock_key(stack_name))
            if blob is None or (lock_info := locker.decode_lock_info(blob.body)).token != self._token:
                raise LockLostError(locker.get_lock_uri(stack_name))
            if self._is_renewal_due(lock_info):
                body = locker.encode_lock_info(stack_name, self._token, lock_info.acquired_at or datetime.now(UTC))
                try:
                    locker.key_value_store.replace(blob, body)
                except ConflictError:
                    raise LockLostError(locker.get_lock_uri(stack_name)) from None

    def release(self) -> None:
        self._locker.release(self._stack_name, self._token)

    def _is_renewal_due(self, lock_info: LockInfo) -> bool:
        ttl = self._locker.ttl
        if ttl is None or lock_info.expires_at is None:
            return False
        return ttl - (lock_info.expires_at - datetime.now(UTC)) >= min(ttl / 4, _MAX_RENEWAL_INTERVAL)
