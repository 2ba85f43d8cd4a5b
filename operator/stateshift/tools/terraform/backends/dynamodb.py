"""The `s3` backend with a `dynamodb_table`, which holds a second lock and the MD5 digest of each state.

Terraform fails every read if the digest does not match, and accepts a missing digest. So the digest is deleted before
a write and never written: a stale worker could write an old one. Terraform's next write restores it.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.concurrency import map_concurrently, run_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.locks import FencingToken, Locker, LockHandle, LockHeldError, LockInfo
from stateshift.core.storage import AttributeStore, Blob, StorageProvider
from stateshift.tools.terraform.backends.base import TerraformLocker
from stateshift.tools.terraform.backends.s3 import LockFileLocker, S3StateClient

_MD5_PATTERN = re.compile(rb"[0-9a-fA-F]{32}")


class DynamoDbStateClient(S3StateClient):
    def __init__(self, spec: StoreSpec, storage: StorageProvider, table: str) -> None:
        super().__init__(spec, storage)
        self.locker = _DualLocker(self, storage.get_attribute_store(table, "Info"))
        self._digest_store = storage.get_attribute_store(table, "Digest")
        self._read_digests: dict[str, Blob | None] = {}

    def read_blob(self, stack_name: str) -> Blob | None:
        blob, digest = self._read_blob_and_digest(stack_name)
        if not _matches_digest(blob, digest):
            lock_info = self.locker.get_lock_info(stack_name)
            if lock_info and not lock_info.token:  # An apply may be between its two writes.
                raise LockHeldError(self.locker.get_lock_uri(stack_name), lock_info)
            blob, digest = self._read_blob_and_digest(stack_name)
        if digest and not _matches_digest(blob, digest):
            raise TerminalError(
                Reason.DAMAGED_STATE,
                f"{self.get_state_uri(stack_name)} does not match its digest {self._digest_store.get_uri(digest.key)}, "
                "so Terraform cannot read the state either. An apply may have been killed, or a client wrote the state "
                "without the table. Check that the state is correct, then delete the digest item.",
            )
        self._read_digests[stack_name] = digest
        return blob

    def write_blob(
        self, stack_name: str, current: Blob | None, body: bytes, template: Blob | None, lock: LockHandle
    ) -> Blob:
        if (digest := self._read_digests.pop(stack_name, None)) and digest.body:
            self._digest_store.delete(digest)
        return super().write_blob(stack_name, current, body, template, lock)

    def _read_blob_and_digest(self, stack_name: str) -> list[Blob | None]:
        digest_key = f"{self.get_state_path(stack_name)}-md5"
        reads = (partial(super().read_blob, stack_name), partial(self._digest_store.read, digest_key))
        return map_concurrently(lambda read: read(), reads)


class _ItemLocker(TerraformLocker):
    def __init__(self, client: S3StateClient, attribute_store: AttributeStore) -> None:
        super().__init__(attribute_store)
        self._client = client
        self._attribute_store = attribute_store

    def get_lock_key(self, stack_name: str) -> str:
        return self._client.get_state_path(stack_name)

    get_state_path = get_lock_key

    def list_locked_stacks(self) -> Iterable[str]:
        prefix = self.get_lock_key("")
        try:
            return [key.removeprefix(prefix) for key in self._attribute_store.list_keys(prefix)]
        except TerminalError as error:
            if error.reason is Reason.ACCESS_DENIED:  # Terraform's usual policy grants no Scan.
                return ()
            raise


class _DualLocker(Locker):
    """Takes both the lock file and the table's item, because a client may check only one of them."""

    def __init__(self, client: S3StateClient, attribute_store: AttributeStore) -> None:
        self._file_locker = LockFileLocker(client, has_lock_mode=True)
        self._item_locker = _ItemLocker(client, attribute_store)

    def get_lock_uri(self, stack_name: str) -> str:
        return f"{self._file_locker.get_lock_uri(stack_name)} or {self._item_locker.get_lock_uri(stack_name)}"

    def get_lock_info(self, stack_name: str) -> LockInfo | None:
        lockers = (self._file_locker, self._item_locker)
        lock_infos = map_concurrently(lambda locker: locker.get_lock_info(stack_name), lockers)
        return min(filter(None, lock_infos), key=lambda lock_info: lock_info.token is not None, default=None)

    def list_locked_stacks(self) -> Iterable[str]:
        return {*self._file_locker.list_locked_stacks(), *self._item_locker.list_locked_stacks()}

    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        file_lock = self._file_locker.acquire(stack_name, token)
        return _DualLockHandle(self, stack_name, token, file_lock, self._item_locker.acquire(stack_name, token))

    def release(self, stack_name: str, token: FencingToken) -> None:
        try:
            self._item_locker.release(stack_name, token)
        except TerminalError as error:
            if error.reason is not Reason.STORAGE_REFUSED:  # A table that does not exist holds no lock.
                raise
        finally:
            self._file_locker.release(stack_name, token)


@dataclass(frozen=True)
class _DualLockHandle:
    locker: Locker
    stack_name: str
    token: FencingToken
    file_lock: LockHandle
    item_lock: LockHandle

    def verify(self) -> None:
        run_concurrently(self.file_lock.verify, self.item_lock.verify)

    def release(self) -> None:
        self.locker.release(self.stack_name, self.token)


def _matches_digest(blob: Blob | None, digest: Blob | None) -> bool:
    """Terraform ignores a malformed digest."""
    if digest is None or not _MD5_PATTERN.fullmatch(digest.body):
        return True
    return blob is not None and hashlib.md5(blob.body, usedforsecurity=False).hexdigest() == digest.etag.lower()
