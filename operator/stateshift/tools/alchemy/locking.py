"""Alchemy's lease and the pending marker, which block deploys of a stage while a run edits it."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.backend import PendingMarker, PendingMove
from stateshift.core.changes import Change, Stack, StackAddress
from stateshift.core.errors import ConflictError, RetryableError, TerminalError
from stateshift.core.json_codec import decode_json, encode_indented
from stateshift.core.locks import FencingToken, LockHandle, LockInfo
from stateshift.core.storage import Blob, ObjectStore
from stateshift.tools.alchemy.addresses import LEASE_FILE, MARKER_FILE
from stateshift.tools.alchemy.stage import Stage
from stateshift.tools.common.key_locker import KeyLocker
from stateshift.tools.common.object_backend import list_stack_files
from stateshift.tools.common.timestamps import from_millis, to_millis

_MIGRATED = LockInfo("migrated:dynamodb")


class _LeaseBody(msgspec.Struct):
    token: str = msgspec.field(name="token")
    expires_at: float = msgspec.field(name="expiresAt")


class _MarkerBody(msgspec.Struct):
    token: str = msgspec.field(name="owner", default="")


class AlchemyLocker(KeyLocker):
    """A stage's `__lease__.json`, which its holder renews."""

    ttl: timedelta = timedelta(minutes=1)

    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        super().__init__(object_store)
        self._object_store = object_store
        self._prefix = prefix

    def get_lock_key(self, stack_name: str) -> str:
        return f"{self._prefix}{stack_name}/{LEASE_FILE}"

    def list_locked_stacks(self) -> Iterable[str]:
        stack_files = list_stack_files(self._object_store, self._prefix)
        return [name for name, file_name in stack_files if file_name == LEASE_FILE]

    def encode_lock_info(self, stack_name: str, token: FencingToken, acquired_at: datetime) -> bytes:
        return msgspec.json.encode(_LeaseBody(str(token), to_millis(datetime.now(UTC) + self.ttl)))

    def decode_lock_info(self, body: bytes) -> LockInfo:
        lease = _LeaseBody("", 0)  # Alchemy treats an unreadable lease as expired.
        with suppress(TerminalError):
            lease = decode_json(body, _LeaseBody, LEASE_FILE)
        if lease.token == _MIGRATED.holder:
            return _MIGRATED
        expires_at = from_millis(lease.expires_at) or datetime.now(UTC)
        unlock_hint = f"the lease expires at {expires_at:%H:%M:%S} UTC"
        return LockInfo("an Alchemy command", FencingToken.parse(lease.token), None, expires_at, unlock_hint)

    def get_lock_info(self, stack_name: str) -> LockInfo | None:
        lock_info = super().get_lock_info(stack_name)
        return None if lock_info is _MIGRATED else lock_info

    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        try:
            return super().acquire(stack_name, token)
        except RetryableError:
            self.require_not_migrated(stack_name)
            raise

    def require_not_migrated(self, stack_name: str) -> None:
        if super().get_lock_info(stack_name) is _MIGRATED:
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"{self.get_lock_uri(stack_name)} says that the stage has moved to DynamoDB, so its rows in S3 are "
                "unused. Use `renamedFrom` in the program, or move the stage back with "
                "`alchemy state migrate --rollback`.",
            )


class AlchemyPendingMarker(PendingMarker[Stage]):
    """A row whose type no provider implements. It fails every plan of the stage, and never expires."""

    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        self._object_store = object_store
        self._prefix = prefix

    def set(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change], lock: LockHandle) -> None:
        note = (
            f"{token.run} is editing this stage. If it has stopped, run `stateshift resume {token.run.qualified_name}`."
        )
        fence_fields = {"resourceType": "stateshift.Fence", "status": "created", "owner": str(token), "note": note}
        body = encode_indented(fence_fields)
        for key in map(self._get_key, stack_names):
            blob = self._object_store.read(key)
            if blob and not token.supersedes_or_equals(holder := self._require_token(blob)):
                message = f"{self._object_store.get_uri(key)} belongs to {holder.run}. Waiting for that run."
                raise RetryableError(Reason.MOVE_PENDING, message)
            lock.verify()
            if blob:
                self._object_store.replace(blob, body)
            else:
                self._object_store.create(key, body)

    def clear(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change]) -> None:
        for key in map(self._get_key, stack_names):
            blob = self._object_store.read(key)
            if blob and token.supersedes_or_equals(_parse_token(blob)):
                with suppress(ConflictError):
                    self._object_store.delete(blob)

    def list_moves(self, stack_name: str, state: Stage) -> Sequence[PendingMove]:
        whole_stage, blob = StackAddress(Stack(stack_name), ""), state.objects.pending_marker
        return [PendingMove(whole_stage, whole_stage, self._require_token(blob))] if blob else ()

    def list_tokens(self, locked_stack_names: Collection[str]) -> Iterable[tuple[str, FencingToken]]:
        for stack_name, file_name in list(list_stack_files(self._object_store, self._prefix)):
            blob = self._object_store.read(self._get_key(stack_name)) if file_name == MARKER_FILE else None
            if blob and (token := _parse_token(blob)):
                yield stack_name, token

    def _get_key(self, stack_name: str) -> str:
        return f"{self._prefix}{stack_name}/{MARKER_FILE}"

    def _require_token(self, blob: Blob) -> FencingToken:
        if token := _parse_token(blob):
            return token
        raise TerminalError(
            Reason.UNFINISHED_MOVE,
            f"The pending marker {self._object_store.get_uri(blob.key)} names no run. "
            "Find out who created the marker, then delete it.",
        )


def _parse_token(blob: Blob) -> FencingToken | None:
    with suppress(TerminalError):
        return FencingToken.parse(decode_json(blob.body, _MarkerBody, blob.key).token)
    return None
