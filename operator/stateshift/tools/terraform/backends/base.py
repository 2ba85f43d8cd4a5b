"""What Terraform's backends share: encryption, serials, the lock's body and the pending marker."""

import shlex
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.backend import PendingMarker, PendingMove
from stateshift.core.changes import Change, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json
from stateshift.core.locks import FencingToken, LockHandle, LockInfo
from stateshift.core.storage import Blob, ObjectStore, StorageProvider
from stateshift.tools.common.key_locker import KeyLocker
from stateshift.tools.common.object_backend import ObjectStateClient
from stateshift.tools.terraform import interlock
from stateshift.tools.terraform.addresses import Address, Resource
from stateshift.tools.terraform.encryption import Cipher
from stateshift.tools.terraform.json_style import encode_go_json
from stateshift.tools.terraform.resources import ResourceEntry
from stateshift.tools.terraform.state import TerraformState

# Interlock labels begin with `stateshift_`, so no run name produces this address.
_MARKER_ADDRESS = Address((), Resource("managed", interlock.RESOURCE_TYPE, "stateshift-pending-move"))
_MAX_LOCK_FIELD_LENGTH = 200


class TerraformStateClient(ObjectStateClient[TerraformState]):
    """A subclass supplies `read_blob` and `write_blob`."""

    def __init__(self, object_store: ObjectStore, storage: StorageProvider) -> None:
        super().__init__(object_store)
        self.cipher = Cipher(storage.get_passphrase)
        self.marker_tokens: dict[str, FencingToken | None] = {}
        """By stack, the token of the pending marker that was last read or set. The next write keeps that marker."""
        self._marker_writes: dict[tuple[str, str | None], TerraformState] = {}
        """By stack and version, the state that replaced that version and differs from it only in its marker."""

    @abstractmethod
    def read_blob(self, stack_name: str) -> Blob | None: ...

    @abstractmethod
    def write_blob(
        self, stack_name: str, current: Blob | None, body: bytes, template: Blob | None, lock: LockHandle
    ) -> Blob:
        """Replace `current` conditionally. If it is None, create the state with the metadata of `template`."""

    def get_last_serial(self, stack_name: str, current: TerraformState, desired: TerraformState) -> int:
        return max(current.header.serial, desired.header.serial)

    def parse_state(self, stack_name: str, blob: Blob) -> TerraformState:
        return _extract_marker(TerraformState.from_blob(blob, self.object_store.get_uri(blob.key), self.cipher))

    def encode_state(self, state: TerraformState) -> bytes:
        return state.encode(self.cipher)

    def get_blob(self, state: TerraformState) -> Blob | None:
        return state.blob or state.template_blob

    def read(self, stack_name: str) -> TerraformState:
        state = _extract_marker(
            TerraformState.from_blob(self.read_blob(stack_name), self.get_state_uri(stack_name), self.cipher)
        )
        self.marker_tokens[stack_name] = state.pending_token
        return state

    def write(
        self, stack_name: str, current: TerraformState, desired: TerraformState, lock: LockHandle
    ) -> TerraformState:
        # The executor read `current` before the marker changed. Only this client's marker writes may have replaced it.
        while successor := self._marker_writes.pop((stack_name, current.version), None):
            current = successor
        pending_token = self.marker_tokens.get(stack_name, current.pending_token)
        return self._write_state(stack_name, current, desired, pending_token, lock)

    def write_marker(
        self, stack_name: str, state: TerraformState, token: FencingToken | None, lock: LockHandle
    ) -> None:
        """Write `state` again with the pending marker of `token`, or with no marker if `token` is None."""
        self._marker_writes[stack_name, state.version] = self._write_state(stack_name, state, state, token, lock)

    def list_marker_candidates(self) -> Iterable[str]:
        """List the unlocked stacks that may hold a pending marker."""
        return ()

    def validate_state(self, stack_name: str, desired: TerraformState) -> None:
        if desired.envelope:
            self.cipher.require_passphrase(self.get_state_uri(stack_name))

    def _write_state(
        self,
        stack_name: str,
        current: TerraformState,
        desired: TerraformState,
        marker_token: FencingToken | None,
        lock: LockHandle,
    ) -> TerraformState:
        # Terraform checks a saved plan by serial alone. With an old serial that plan would overwrite this write.
        desired = desired.initialize().with_serial(self.get_last_serial(stack_name, current, desired) + 1)
        desired = replace(desired, pending_token=marker_token)
        body = _insert_marker(desired).encode(self.cipher)
        blob = self.write_blob(stack_name, current.blob, body, desired.template_blob, lock)
        self.marker_tokens[stack_name] = marker_token
        return replace(desired, blob=blob, template_blob=None, is_edited=marker_token is not None)


class TerraformPendingMarker(PendingMarker[TerraformState]):
    """A state entry that names an undeclared provider alias. Terraform cannot plan, apply or destroy such a state.

    The entry exists only in the stored bytes. A parsed state carries the token instead, so no plan, copy or restore
    contains the entry. Every backend has this marker, because the store's lock mode may be edited while one is set.
    """

    def __init__(self, client: TerraformStateClient) -> None:
        self._client = client

    def set(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change], lock: LockHandle) -> None:
        for stack_name in stack_names if moves else ():
            state = self._client.read(stack_name)
            # An absent state gets the marker with its first write, because only that write has its encryption settings.
            if state.version and not token.supersedes_or_equals(state.pending_token):
                self._client.write_marker(stack_name, state, token, lock)
            self._client.marker_tokens[stack_name] = token

    def clear(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change]) -> None:
        for stack_name in stack_names if moves else ():
            if self._client.marker_tokens.get(stack_name, token) is None:
                continue
            try:
                state = self._client.read(stack_name)
            except TerminalError as error:
                if error.reason in (Reason.DAMAGED_STATE, Reason.UNSUPPORTED_STATE):  # `abandon` must still close.
                    continue
                raise
            if token.supersedes_or_equals(state.pending_token):
                self._client.write_marker(stack_name, state, None, _NoLock())

    def list_moves(self, stack_name: str, state: TerraformState) -> Sequence[PendingMove]:
        address = StackAddress(Stack(stack_name), str(_MARKER_ADDRESS))
        return (PendingMove(address, address, state.pending_token),) if state.pending_token else ()

    def list_tokens(self, locked_stack_names: Collection[str]) -> Iterable[tuple[str, FencingToken]]:
        for stack_name in {*locked_stack_names, *self._client.list_marker_candidates()}:
            if token := read_marker_token(self._client, stack_name):
                yield stack_name, token


class _NoLock:
    """The sweep holds no lock when it clears a marker. The write's precondition protects that write."""

    def verify(self) -> None:
        pass

    def release(self) -> None:
        pass


class TerraformLocker(KeyLocker):
    """The lock has the same body in a lock file, a DynamoDB item and a Lease. It never expires."""

    def get_state_path(self, stack_name: str) -> str:
        """Return the lock's `Path` field."""
        return ""

    def encode_lock_info(self, stack_name: str, token: FencingToken, acquired_at: datetime) -> bytes:
        # `tofu force-unlock` deletes an item only if the item equals its own serialisation: these keys in this order,
        # no spaces, whole seconds, and Go's escapes.
        return encode_go_json(
            {
                "ID": str(token),
                "Operation": str(token.run),
                "Info": f"If this run has stopped, finish it with `stateshift resume {token.run.qualified_name}`. "
                "Forcing the lock open can leave an object in two states.",
                "Who": "stateshift",
                "Version": "",
                "Created": f"{acquired_at:%Y-%m-%dT%H:%M:%SZ}",
                "Path": self.get_state_path(stack_name),
            }
        )

    def decode_lock_info(self, body: bytes) -> LockInfo:
        try:
            fields = decode_json(body, JsonObject, "the lock")
        except TerminalError:
            return LockInfo.create_unreadable("delete the lock")
        lock_id, holder, operation = (_sanitize_field(fields.get(name)) for name in ("ID", "Who", "Operation"))
        return LockInfo(
            f"{holder or 'someone unknown'} ({operation.removeprefix('OperationType') or 'no operation named'})",
            FencingToken.parse(fields.get("ID")),
            _parse_timestamp(fields.get("Created")),
            unlock_hint=f"run `terraform force-unlock {shlex.quote(lock_id)}`" if lock_id else "delete the lock",
        )


def read_marker_token(client: TerraformStateClient, stack_name: str) -> FencingToken | None:
    """Return None also for an unreadable state, which must not stop the sweep of the others."""
    with suppress(TerminalError):
        return client.read(stack_name).pending_token
    return None


def _extract_marker(state: TerraformState) -> TerraformState:
    identity = state.get_identity(str(_MARKER_ADDRESS)) if _MARKER_ADDRESS in state.entries else None
    token = FencingToken.parse(identity.id) if identity else None
    return replace(state.with_entries({_MARKER_ADDRESS: None}, {}), pending_token=token) if token else state


def _insert_marker(state: TerraformState) -> TerraformState:
    if state.pending_token is None:
        return state
    identity = ResourceIdentity(interlock.RESOURCE_TYPE, str(state.pending_token))
    instance = interlock.create_instance(_MARKER_ADDRESS, identity)
    entry = ResourceEntry.from_instances(_MARKER_ADDRESS, {None: instance}, state.style)
    return state.with_entries({_MARKER_ADDRESS: entry}, {})


def _sanitize_field(value: object) -> str:
    return "".join(filter(str.isprintable, value[:_MAX_LOCK_FIELD_LENGTH])) if isinstance(value, str) else ""


def _parse_timestamp(value: object) -> datetime | None:
    with suppress(msgspec.ValidationError, OverflowError):
        timestamp = msgspec.convert(value, datetime)
        return timestamp.astimezone(UTC) if timestamp.tzinfo else None
    return None
