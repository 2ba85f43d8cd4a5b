"""Pulumi's S3 backend. A checkpoint is stored under its project, or in a legacy store under the stack's name alone.

The lock is any object under the stack's lock prefix. A client lists the prefix, adds its object, and lists again, so
two concurrent clients can both fail and cannot both succeed. Each attempt of a run has its own object, so no delete
can remove another holder's lock.
"""

import heapq
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.backend import METADATA_PREFIX, Backend, RecordLocation, StoreCapabilities
from stateshift.core.errors import ConflictError, RunError, TerminalError
from stateshift.core.json_codec import CorruptStateError, decode_json
from stateshift.core.locks import FencingToken, Locker, LockHandle, LockHeldError, LockInfo, LockLostError
from stateshift.core.storage import Blob, ObjectStore, ObjectVersion, StorageProvider
from stateshift.tools.common import object_backend
from stateshift.tools.common.object_backend import ObjectStateClient
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.format import PulumiFormat
from stateshift.tools.pulumi.secrets import SecretsManager

STACK_NAME_PATTERN = re.compile(r"(?:(?:organization/)?([\w.-]{1,100})/)?([\w.-]{1,100})", re.ASCII)

_UNLOCK_HINT = "run `pulumi cancel`"


class _LockBody(msgspec.Struct):
    pid: int = 0
    username: str = "someone"
    hostname: str = "an unknown host"
    timestamp: datetime | None = None


class PulumiLocker(Locker):
    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        """`prefix` is that of the `locks` directory."""
        self._object_store = object_store
        self._prefix = prefix

    def get_lock_uri(self, stack_name: str) -> str:
        return self._object_store.get_uri(self._get_stack_prefix(stack_name))

    def list_locked_stacks(self) -> Iterable[str]:
        relative_keys = object_backend.list_relative_keys(self._object_store, self._prefix)
        directories = {key.rpartition("/")[0] for key in relative_keys}
        return {
            name
            for directory in directories
            if STACK_NAME_PATTERN.fullmatch(name := directory.removeprefix("organization/"))
            and self._get_stack_prefix(name) == f"{self._prefix}{directory}/"
        }

    def get_lock_info(self, stack_name: str) -> LockInfo | None:
        """Prefer a stateshift run to any other holder, so that garbage collection finds the run's lock."""
        lock_infos = (lock_info for _, lock_info in self._read_locks(stack_name))
        return min(lock_infos, key=lambda lock_info: lock_info.token is None, default=None)

    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        key = f"{self._get_stack_prefix(stack_name)}stateshift-{token.uid}-{token.attempt}.json"
        self._find_superseded_locks(stack_name, token, key)
        body = _LockBody(os.getpid(), str(token), "stateshift", datetime.now(UTC))
        blob = self._object_store.create(key, msgspec.json.encode(body))
        handle = _PulumiLockHandle(self._object_store, blob, self.get_lock_uri(stack_name))
        try:
            superseded_locks = self._find_superseded_locks(stack_name, token, key)
        except RunError:
            handle.release()
            raise
        for superseded_lock in superseded_locks:  # Deleted last, so that the stack is never unlocked in between.
            _delete_lock(self._object_store, superseded_lock)
        return handle

    def release(self, stack_name: str, token: FencingToken) -> None:
        for blob, lock_info in self._read_locks(stack_name):
            if token.supersedes_or_equals(lock_info.token):
                _delete_lock(self._object_store, blob)

    def _get_stack_prefix(self, stack_name: str) -> str:
        return f"{self._prefix}{'organization/' if '/' in stack_name else ''}{stack_name}/"

    def _find_superseded_locks(self, stack_name: str, token: FencingToken, own_key: str) -> list[Blob]:
        """Return the locks of the run's earlier attempts. Raises `LockHeldError` if there is any other lock."""
        locks = self._read_locks(stack_name, excluded_key=own_key)
        for blob, lock_info in locks:
            if not token.supersedes_or_equals(lock_info.token):
                raise LockHeldError(self._object_store.get_uri(blob.key), lock_info)
        return [blob for blob, _ in locks]

    def _read_locks(self, stack_name: str, excluded_key: str = "") -> list[tuple[Blob, LockInfo]]:
        prefix = self._get_stack_prefix(stack_name)
        keys = [info.key for info in self._object_store.list_objects(prefix, shallow=True)]
        blobs = self._object_store.read_all(key for key in keys if key not in (prefix, excluded_key))
        return [(blob, _decode_lock_info(blob)) for blob in blobs if blob]


@dataclass(frozen=True)
class _PulumiLockHandle:
    object_store: ObjectStore
    blob: Blob
    uri: str

    def verify(self) -> None:
        if self.object_store.read(self.blob.key) is None:
            raise LockLostError(self.uri)

    def release(self) -> None:
        _delete_lock(self.object_store, self.blob)


def _decode_lock_info(blob: Blob) -> LockInfo:
    try:
        body = decode_json(blob.body, _LockBody, blob.key)
        acquired_at = body.timestamp and body.timestamp.astimezone(UTC)
    except (TerminalError, OverflowError, ValueError):
        return LockInfo.create_unreadable(_UNLOCK_HINT)
    holder = f"{body.username}@{body.hostname} (pid {body.pid})"
    return LockInfo(holder, FencingToken.parse(body.username), acquired_at, unlock_hint=_UNLOCK_HINT)


def _delete_lock(object_store: ObjectStore, blob: Blob) -> None:
    with suppress(ConflictError):
        object_store.delete(blob)


_SUFFIXES = (".json", ".json.gz", ".json.zst")
_MAX_METADATA_BYTES = 2**16


def create_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[Checkpoint]:
    prefix = object_backend.get_key_prefix(spec)
    client = PulumiStateClient(storage, f"{prefix}.pulumi/")
    return Backend(
        PulumiFormat(),
        client,
        PulumiLocker(client.object_store, f"{prefix}.pulumi/locks/"),
        RecordLocation(client.object_store, prefix + METADATA_PREFIX),
        StoreCapabilities(),
        history=client,
    )


class PulumiStateClient(ObjectStateClient[Checkpoint]):
    def __init__(self, storage: StorageProvider, root_prefix: str) -> None:
        super().__init__(storage.get_object_store())
        self._storage = storage
        self._metadata_key = f"{root_prefix}meta.yaml"
        self._stacks_prefix = f"{root_prefix}stacks/"
        self._expected_projects: dict[str, set[str]] = defaultdict(set)
        """For each stack of a legacy store, the project names that the manifest gives it."""

    def normalize_stack_name(self, stack_name: str) -> str:
        object_backend.require_inside_prefix(stack_name)
        match = STACK_NAME_PATTERN.fullmatch(stack_name)
        if match is None or not (match[1] or self._is_legacy):
            raise TerminalError(
                Reason.INVALID_STACK,
                f"{stack_name!r} does not name a Pulumi stack of this store. Write the name as `project/stack`, "
                "each part of at most 100 letters, digits, `_`, `.` and `-`.",
            )
        project, name = match.groups()
        if not self._is_legacy:
            return f"{project}/{name}"
        if project:
            self._expected_projects[name].add(project)
        return name

    def get_key(self, stack_name: str) -> str:
        return self._list_keys(stack_name)[0]

    def parse_state(self, stack_name: str, blob: Blob) -> Checkpoint:
        return Checkpoint.parse(stack_name, blob, self.object_store.get_uri(blob.key), self._storage)

    def encode_state(self, state: Checkpoint) -> bytes:
        return state.encode()

    def get_blob(self, state: Checkpoint) -> Blob | None:
        return state.blob

    def list_stacks(self) -> Iterable[str]:
        keys = object_backend.list_relative_keys(self.object_store, self._stacks_prefix)
        return (key.removesuffix(suffix) for key in keys for suffix in _SUFFIXES if key.endswith(suffix))

    def read(self, stack_name: str) -> Checkpoint:
        blob = self._read_newest_variant(stack_name)
        if blob is None:
            secrets = SecretsManager(stack_name, None, self._storage)
            return Checkpoint(stack_name, self.get_state_uri(stack_name), secrets)
        state = self.parse_state(stack_name, blob)
        if state.project and (other_projects := self._expected_projects[stack_name] - {state.project}):
            raise TerminalError(
                Reason.STACK_NOT_FOUND,
                f"The stack {stack_name} of this legacy store belongs to the project {state.project}, "
                f"not {min(other_projects)}. Check the stack's name and the store's bucket and prefix.",
            )
        return state

    def write(self, stack_name: str, current: Checkpoint, desired: Checkpoint, lock: LockHandle) -> Checkpoint:
        desired = desired.with_new_timestamp()
        blob = object_backend.write_object(
            self.object_store, self.get_key(stack_name), current.blob, desired.encode(), lock
        )
        return replace(desired, blob=blob)

    def list_versions(self, stack_name: str) -> Sequence[ObjectVersion]:
        """Merge the histories of the three keys. A change of compression deletes a key, but not the stack."""
        keys = self._list_keys(stack_name)
        oldest_first = list(self.object_store.list_versions(keys[0]))[::-1]
        histories = ([version for version in oldest_first if version.key == key] for key in keys)
        versions = []
        existing_keys: set[str] = set()
        for version in heapq.merge(*histories, key=lambda version: (version.modified_at, version.is_delete_marker)):
            existing_keys = existing_keys - {version.key} if version.is_delete_marker else existing_keys | {version.key}
            if not (version.is_delete_marker and existing_keys):
                versions.append(version)
        return versions[::-1]

    def _list_keys(self, stack_name: str) -> list[str]:
        return [self._stacks_prefix + stack_name + suffix for suffix in _SUFFIXES]

    def _read_newest_variant(self, stack_name: str) -> Blob | None:
        """The Pulumi CLI writes the compression variant that its environment selects, and reads the newest."""
        keys = self._list_keys(stack_name)
        blobs = {blob.key: blob for blob in self.object_store.read_all(keys) if blob}
        if len(blobs) < 2:
            return next(iter(blobs.values()), None)
        objects = self.object_store.list_objects(keys[0])
        variants = [(info.modified_at, info.key) for info in objects if info.key in blobs]
        return blobs[max(variants)[1]] if variants else None

    @cached_property
    def _is_legacy(self) -> bool:
        if blob := self.object_store.read(self._metadata_key):
            return parse_layout_version(blob.body, self.object_store.get_uri(blob.key)) == 0
        objects = self.object_store.list_objects(self._stacks_prefix, shallow=True)
        return any(info.key.endswith(_SUFFIXES) for info in objects)


class _StoreMetadata(msgspec.Struct):
    version: int


def parse_layout_version(body: bytes, uri: str) -> int:
    try:
        version = msgspec.yaml.decode(body[:_MAX_METADATA_BYTES], type=_StoreMetadata).version
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise CorruptStateError(uri, "the file is not YAML with an integer `version`") from None
    if version not in (0, 1):
        message = f"{uri} has layout version {version}, and this release supports 0 and 1. Upgrade stateshift."
        raise TerminalError(Reason.UNSUPPORTED_STATE, message)
    return version
