"""cdkd's state bucket and its lock."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple
from uuid import uuid4

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.backend import METADATA_PREFIX, Backend, RecordLocation, StoreCapabilities
from stateshift.core.changes import ResourceIdentity
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import (
    CorruptStateError,
    JsonObject,
    RawFields,
    decode_json,
    encode_indented,
    encode_raw,
)
from stateshift.core.locks import FencingToken, LockHandle, LockInfo
from stateshift.core.storage import Blob, ObjectStore, ObjectVersion, StorageProvider
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.format import CdkdFormat
from stateshift.tools.cdkd.pending_moves import PendingMovesFile
from stateshift.tools.cdkd.state import CdkdState
from stateshift.tools.common import object_backend
from stateshift.tools.common.key_locker import KeyLocker
from stateshift.tools.common.object_backend import ObjectStateClient
from stateshift.tools.common.timestamps import from_millis, to_millis
from stateshift.tools.registry import get_default_prefix

_STATE_FILE, _LOCK_FILE = "state.json", "lock.json"
_UNLOCK_HINT = "run `cdkd force-unlock`"


def create_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[CdkdState]:
    assert spec.s3
    prefix = object_backend.get_key_prefix(spec, get_default_prefix(spec.tool))
    client = CdkdStateClient(storage.get_object_store(), prefix, spec.s3.region)
    return Backend(
        CdkdFormat(),
        client,
        CdkdLocker(client),
        RecordLocation(client.object_store, prefix + METADATA_PREFIX),
        StoreCapabilities(lock_survives_crash=False),
        history=client,
        pending_marker=PendingMovesFile(client.object_store, prefix),
    )


class Registration(NamedTuple):
    """An entry of cdkd's registry, which assigns each stack to one prefix."""

    blob: Blob
    prefix: str
    is_own_prefix: bool


class _RetainedResource(msgspec.Struct, rename="camel"):
    resource_type: str = ""
    physical_id: str = ""


class _RetainedFile(msgspec.Struct):
    resources: list[_RetainedResource] = []


class _CreateTokensFile(msgspec.Struct, rename="camel"):
    """`create-tokens.json`, from which cdkd derives the idempotency tokens of some create calls."""

    ledger_version: int
    nonce: Annotated[str, msgspec.Meta(min_length=1)]
    sent: RawFields = {}


class CdkdStateClient(ObjectStateClient[CdkdState]):
    def __init__(self, object_store: ObjectStore, prefix: str, default_region: str) -> None:
        super().__init__(object_store)
        self.prefix = prefix
        self.default_region = default_region

    def normalize_stack_name(self, stack_name: str) -> str:
        return names.normalize_stack_name(stack_name, self.default_region)

    def get_region(self, stack_name: str) -> str:
        return names.split_stack_name(stack_name)[1]

    def get_key(self, stack_name: str, file_name: str = _STATE_FILE) -> str:
        return f"{self.prefix}{stack_name}/{file_name}"

    def parse_state(self, stack_name: str, blob: Blob) -> CdkdState:
        return CdkdState.parse(blob, self.object_store.get_uri(blob.key))

    def encode_state(self, state: CdkdState) -> bytes:
        return state.encode()

    def get_blob(self, state: CdkdState) -> Blob | None:
        return state.blob

    def list_stacks_with_file(self, file_name: str) -> list[str]:
        stack_files = object_backend.list_stack_files(self.object_store, self.prefix)
        return [stack_name for stack_name, name in stack_files if name == file_name]

    def list_stacks(self) -> Iterable[str]:
        return self.list_stacks_with_file(_STATE_FILE)

    def read(self, stack_name: str) -> CdkdState:
        keys = [self.get_key(stack_name, name) for name in (_STATE_FILE, names.JOURNAL_FILE, "create-tokens.json")]
        blob, journal, tokens = self.object_store.read_all(keys)
        self._require_registered_here(stack_name)
        if tokens:
            _parse_create_tokens(tokens.body, self.object_store.get_uri(tokens.key))
        state = self.parse_state(stack_name, blob) if blob else self._read_legacy_state(stack_name)
        return replace(state, journal=journal, create_tokens=tokens)

    def write(self, stack_name: str, current: CdkdState, desired: CdkdState, lock: LockHandle) -> CdkdState:
        tokens = current.create_tokens
        if tokens and (vacated_ids := _find_vacated_ids(current, desired)):
            body = _rotate_create_tokens(tokens.body, vacated_ids, self.object_store.get_uri(tokens.key))
            tokens = object_backend.write_object(self.object_store, tokens.key, tokens, body, lock)
        last_modified = max(to_millis(), int(current.metadata.last_modified) + 1)
        desired = desired.with_fields(fields={"lastModified": last_modified})
        key = self.get_key(stack_name)
        blob = object_backend.write_object(self.object_store, key, current.blob, desired.encode(), lock)
        return replace(desired, blob=blob, create_tokens=tokens)

    def list_versions(self, stack_name: str) -> Sequence[ObjectVersion]:
        versions = super().list_versions(stack_name)
        return versions or object_backend.list_object_versions(self.object_store, self._get_legacy_key(stack_name))

    def list_dropped_objects(self, stack_name: str) -> Collection[ResourceIdentity]:
        """cdkd lists only the retained resources that have a generated name."""
        blob = self.object_store.read(self.get_key(stack_name, "retained.json"))
        rows = decode_json(blob.body, _RetainedFile, self.object_store.get_uri(blob.key)).resources if blob else ()
        return {ResourceIdentity(row.resource_type, row.physical_id) for row in rows if row.physical_id}

    def read_outside_prefix(self, key: str) -> Blob | None:
        """Return None also if access is denied: credentials may be confined to the prefix."""
        try:
            return self.object_store.read(key)
        except TerminalError as error:
            if error.reason is Reason.ACCESS_DENIED:
                return None
            raise

    def read_registration(self, stack_name: str) -> Registration | None:
        name, region = names.split_stack_name(stack_name)
        blob = self.read_outside_prefix(f"_cdkd-registry/{region}/{name}.json")
        prefix = decode_json(blob.body, JsonObject, self.object_store.get_uri(blob.key)).get("prefix") if blob else None
        if blob and isinstance(prefix, str):
            return Registration(blob, prefix, is_own_prefix=prefix.strip("/") == self.prefix.strip("/"))
        return None

    def _get_legacy_key(self, stack_name: str) -> str:
        return self.get_key(names.split_stack_name(stack_name)[0])

    def _read_legacy_state(self, stack_name: str) -> CdkdState:
        """A schema 1 state is edited at its legacy key. cdkd still reads it there, and migrates it itself."""
        blob = self.object_store.read(self._get_legacy_key(stack_name))
        state = self.parse_state(stack_name, blob) if blob else None
        if state and state.metadata.region in (None, "", self.get_region(stack_name)):
            return state
        return CdkdState(self.get_state_uri(stack_name))

    def _require_registered_here(self, stack_name: str) -> None:
        registration = self.read_registration(stack_name)
        if registration and not registration.is_own_prefix:
            raise TerminalError(
                Reason.WRONG_STORE,
                f"cdkd's registry assigns {stack_name} to the prefix {registration.prefix!r}. "
                "Set `s3.prefix` to that value.",
            )


class CdkdLocker(KeyLocker):
    """`lock.json`, which its holder renews."""

    ttl: timedelta = timedelta(minutes=30)

    def __init__(self, client: CdkdStateClient) -> None:
        super().__init__(client.object_store)
        self._client = client

    def get_lock_key(self, stack_name: str) -> str:
        return self._client.get_key(stack_name, _LOCK_FILE)

    def list_locked_stacks(self) -> Iterable[str]:
        return self._client.list_stacks_with_file(_LOCK_FILE)

    def encode_lock_info(self, stack_name: str, token: FencingToken, acquired_at: datetime) -> bytes:
        times = {"timestamp": to_millis(acquired_at), "expiresAt": to_millis(datetime.now(UTC) + self.ttl)}
        operation = "rollback" if token.run.kind == "StateRollback" else "refactor"
        return encode_indented({"owner": str(token), **times, "operation": operation})

    def decode_lock_info(self, body: bytes) -> LockInfo:
        try:
            fields = decode_json(body, JsonObject, _LOCK_FILE)
        except TerminalError:
            return LockInfo.create_unreadable(_UNLOCK_HINT)
        # cdkd treats a lock without a valid expiry as expired.
        expires_at = from_millis(fields.get("expiresAt")) or datetime.fromtimestamp(0, UTC)
        return LockInfo(
            f"{fields.get('owner', 'someone unknown')} ({fields.get('operation', 'cdkd')})",
            FencingToken.parse(fields.get("owner")),
            from_millis(fields.get("timestamp")),
            expires_at,
            f"the lock expires at {expires_at:%H:%M:%S} UTC, or you can {_UNLOCK_HINT}",
        )


def _parse_create_tokens(body: bytes, location: str) -> _CreateTokensFile:
    tokens = decode_json(body, _CreateTokensFile, location)
    if tokens.ledger_version != 1:
        raise CorruptStateError(location, "its `ledgerVersion` is not 1")
    return tokens


def _rotate_create_tokens(body: bytes, vacated_ids: Collection[str], location: str) -> bytes:
    """Without a new nonce, the create call of the next resource with a vacated id could return the moved resource."""
    sent = {id: entry for id, entry in _parse_create_tokens(body, location).sent.items() if id not in vacated_ids}
    fields = decode_json(body, RawFields, location)
    return encode_indented(fields | {"nonce": encode_raw(str(uuid4())), "sent": encode_raw(sent)})


def _find_vacated_ids(current: CdkdState, desired: CdkdState) -> set[str]:
    """Include the ids that are marked as moving out: cdkd may finish that move, and rotates no token when it does."""
    changed_ids = {key for key in current.records if desired.get_identity(key) != current.get_identity(key)}
    return changed_ids | desired.moving_out_ids
