"""The `kubernetes` backend, which tofu-controller uses: state in Secrets, locked by a Lease.

Terraform splits a state's gzip stream into the Secrets `NAME`, `NAME-part-1`, and so on. Chunks of different writes are
unreadable together, and several Secrets cannot be written atomically, so a write of several uses a write-ahead log.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.backend import METADATA_PREFIX
from stateshift.core.compression import compress, decompress
from stateshift.core.errors import ConflictError, RetryableError, TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject
from stateshift.core.locks import FencingToken, LockHandle
from stateshift.core.storage import MAX_SECRET_BYTES, Blob, KubeResourceClient, StorageProvider
from stateshift.storage.secret_store import ChunkCodec, SecretObjectStore
from stateshift.tools.common.write_ahead_log import WriteAheadLog
from stateshift.tools.terraform.backends.base import TerraformLocker, TerraformStateClient
from stateshift.tools.terraform.state import TerraformState

CHUNK_SUFFIX_PATTERN = re.compile(r"-part-([1-9][0-9]{0,5})\Z")
STATE_CODEC = ChunkCodec("tfstate")

_EMPTY_CHUNK = compress(b"", "gzip")
"""The initial content of a new Secret. If a stale worker leaves one, it adds nothing to the stream."""


class LogEntry(msgspec.Struct):
    prior_digests: list[str | None] = msgspec.field(name="before")
    compressed: bytes = msgspec.field(name="packed")
    labels: dict[str, str] = msgspec.field(name="labels")


class ChunkedSecret:
    def __init__(
        self, client: KubeResourceClient, name: str, selector: Mapping[str, str], log: WriteAheadLog[LogEntry]
    ) -> None:
        """`selector` holds the labels by which Terraform finds the Secrets."""
        self._client = client
        self._name = name
        self._selector = selector
        self._log = log

    def read(self) -> list[JsonObject]:
        secrets = {secret["metadata"]["name"]: secret for secret in self._client.list_by_labels(self._selector)}
        if self._name not in secrets and (first := self._client.get(self._name)):
            secrets[self._name] = first  # OpenTofu finds the Secret by name alone.
        chunk_count = sum(CHUNK_SUFFIX_PATTERN.sub("", name) == self._name for name in secrets)
        names = [self._get_secret_name(index) for index in range(chunk_count)]
        if missing_names := [name for name in names if name not in secrets]:
            raise CorruptStateError(self._client.get_uri(self._name), f"its part {missing_names[0]} is missing")
        return [secrets[name] for name in names]

    def write(
        self, current: Sequence[JsonObject], compressed: bytes, labels: Mapping[str, str], lock: LockHandle
    ) -> list[JsonObject]:
        """Store `compressed` if the Secrets are still `current`. New Secrets get `labels`."""
        if len(current) <= 1 and len(compressed) <= MAX_SECRET_BYTES:
            lock.verify()
            return [self._replace(current[0], compressed) if current else self._create(0, compressed, labels)]
        entry = LogEntry(_compute_stored_digests(current), compressed, dict(labels))
        log_blob = self._log.begin(entry, lock)
        secrets = self._roll_forward(current, entry, lock)
        self._log.finish_by_deleting(log_blob)
        return secrets

    def has_partial_write(self) -> bool:
        return self._log.read() is not None

    def recover(self, lock: LockHandle) -> None:
        log_blob = self._log.read()
        if log_blob is None:
            return
        entry, secrets = self._log.decode_entry(log_blob), self.read()
        # Finish even a write that has not begun, so that the requests of its stale worker no longer match.
        if _is_applicable(entry, secrets):
            self._roll_forward(secrets, entry, lock)
        lock.verify()
        self._log.finish_by_deleting(log_blob)

    def _roll_forward(self, current: Sequence[JsonObject], entry: LogEntry, lock: LockHandle) -> list[JsonObject]:
        chunks, secrets = STATE_CODEC.split(entry.compressed), list(current)
        for index in range(len(current), len(chunks)):
            lock.verify()
            secrets.append(self._create(index, _EMPTY_CHUNK, entry.labels))
        for index, chunk in enumerate(chunks):
            if STATE_CODEC.get_chunk(secrets[index]) != chunk:
                lock.verify()
                secrets[index] = self._replace(secrets[index], chunk)
        while len(secrets) > len(chunks):
            lock.verify()
            self._client.delete(secrets.pop())
        return secrets

    def _create(self, index: int, chunk: bytes, labels: Mapping[str, str]) -> JsonObject:
        metadata = {"name": self._get_secret_name(index), "labels": {**labels, **self._selector}}
        metadata["annotations"] = {"encoding": "gzip"}
        return self._client.create(STATE_CODEC.with_chunk({"metadata": metadata}, chunk))

    def _replace(self, secret: JsonObject, chunk: bytes) -> JsonObject:
        return self._client.replace(STATE_CODEC.with_chunk(secret, chunk))

    def _get_secret_name(self, index: int) -> str:
        return f"{self._name}-part-{index}" if index else self._name


def _compute_digest(chunk: bytes) -> str | None:
    return None if chunk == _EMPTY_CHUNK else hashlib.sha256(chunk).hexdigest()


def _compute_stored_digests(secrets: Sequence[JsonObject]) -> list[str | None]:
    return [_compute_digest(STATE_CODEC.get_chunk(secret)) for secret in secrets]


def _is_applicable(entry: LogEntry, secrets: Sequence[JsonObject]) -> bool:
    """Return whether each chunk is from before or after `entry`. Otherwise another writer has replaced the state."""
    final_digests = map(_compute_digest, STATE_CODEC.split(entry.compressed))
    digests = zip_longest(_compute_stored_digests(secrets), entry.prior_digests, final_digests)
    return all(stored in (prior, final) for stored, prior, final in digests)


_SEGMENT_PATTERN = re.compile(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?")  # Both a label's value and part of a name.
_STATE_LABELS = {"tfstate": "true", "app.kubernetes.io/managed-by": "terraform"}
_WORKSPACE_LABEL, _SUFFIX_LABEL = "tfstateWorkspace", "tfstateSecretSuffix"
_LOCK_INFO_ANNOTATION = "app.terraform.io/lock-info"
# A new serial and nonce can enlarge the stream between the size check and the write.
_MAX_SINGLE_SECRET_BYTES = MAX_SECRET_BYTES - 4096


class KubernetesStateClient(TerraformStateClient):
    """A state's `Blob` holds the decompressed bytes, and has the Secrets as its metadata."""

    def __init__(self, backend_labels: Mapping[str, str], storage: StorageProvider) -> None:
        self._secrets = storage.get_kube_resource_client("Secret")
        super().__init__(SecretObjectStore(self._secrets), storage)
        self._backend_labels = backend_labels

    def normalize_stack_name(self, stack_name: str) -> str:
        segments = _split_stack_name(stack_name)
        if not all(map(_SEGMENT_PATTERN.fullmatch, segments)) or CHUNK_SUFFIX_PATTERN.search(stack_name):
            raise TerminalError(
                Reason.INVALID_STACK,
                f"{stack_name[:200]!r} names no state Secret. Write the backend's `secret_suffix`, or "
                "`WORKSPACE/SUFFIX`, each of at most 63 lower-case letters, digits, `-` and `.`.",
            )
        return "/".join(segments).removeprefix("default/")

    def get_key(self, stack_name: str) -> str:
        return _get_secret_name(stack_name)

    def get_state_uri(self, stack_name: str) -> str:
        return self._secrets.get_uri(self.get_key(stack_name))

    def list_stacks(self) -> Iterable[str]:
        return [_get_stack_name(secret) for secret in self._secrets.list_by_labels(_STATE_LABELS)]

    def read_blob(self, stack_name: str) -> Blob | None:
        chunked_secret, uri = self._open_chunked_secret(stack_name), self.get_state_uri(stack_name)
        secrets = chunked_secret.read()
        try:
            body = decompress(STATE_CODEC.join(secrets), uri)
        except TerminalError:
            if not chunked_secret.has_partial_write():
                raise
            raise RetryableError(
                Reason.MOVE_PENDING,
                f"{uri} is between the writes of its parts. Waiting for the run that is writing them. "
                "If that run has stopped, find it with `stateshift history` and resume it.",
            ) from None
        return _to_state_blob(stack_name, body, secrets) if secrets else None

    def write_blob(
        self, stack_name: str, current: Blob | None, body: bytes, template: Blob | None, lock: LockHandle
    ) -> Blob:
        # Terraform overwrites a state that lacks one of its backend's labels, and ignores additional labels.
        template_secrets = _get_secrets(current) or _get_secrets(template)
        template_labels = template_secrets[0]["metadata"].get("labels", {}) if template_secrets else {}
        labels = {**template_labels, **self._backend_labels}
        gzip_stream = compress(body, "gzip")
        secrets = self._open_chunked_secret(stack_name).write(_get_secrets(current), gzip_stream, labels, lock)
        return _to_state_blob(stack_name, body, secrets)

    def recover_partial_write(self, stack_name: str, lock: LockHandle) -> None:
        self._open_chunked_secret(stack_name).recover(lock)

    def validate_state(self, stack_name: str, desired: TerraformState) -> None:
        super().validate_state(stack_name, desired)
        secrets, uri = _get_secrets(desired.blob), self.get_state_uri(stack_name)
        if any(secret.get("immutable") for secret in secrets):
            raise TerminalError(Reason.STORAGE_REFUSED, f"{uri} is immutable. Create it again without `immutable`.")
        if desired.is_opentofu and len(secrets) <= 1 and _exceeds_one_secret(desired.encode(self.cipher)):
            raise TerminalError(
                Reason.LIMIT_EXCEEDED,
                f"{uri} would exceed 1 MiB compressed, and OpenTofu cannot read a state in several "
                "Secrets. Move fewer objects into the state, or keep it in a bucket.",
            )

    def _open_chunked_secret(self, stack_name: str) -> ChunkedSecret:
        name = self.get_key(stack_name)
        log = WriteAheadLog(self.object_store, f"{METADATA_PREFIX}journals/{name}", LogEntry)
        return ChunkedSecret(self._secrets, name, _get_labels(stack_name), log)


class LeaseLocker(TerraformLocker):
    def __init__(self, backend_labels: Mapping[str, str], leases: KubeResourceClient) -> None:
        self._lease_store = _LeaseStore(leases)
        super().__init__(self._lease_store)
        self._backend_labels = backend_labels
        self._leases = leases

    def get_lock_key(self, stack_name: str) -> str:
        return f"lock-{_get_secret_name(stack_name)}"

    def list_locked_stacks(self) -> Iterable[str]:
        return [_get_stack_name(lease) for lease in self._leases.list_by_labels(_STATE_LABELS) if _is_held(lease)]

    def acquire(self, stack_name: str, token: FencingToken) -> LockHandle:
        self._lease_store.labels[self.get_lock_key(stack_name)] = {**self._backend_labels, **_get_labels(stack_name)}
        return super().acquire(stack_name, token)


class _LeaseStore:
    """A `KeyValueStore` of lock bodies. A key exists while its Lease has a `holderIdentity`, even an empty one."""

    def __init__(self, leases: KubeResourceClient) -> None:
        self.labels: dict[str, Mapping[str, str]] = {}
        """By key, the labels with which to create a missing Lease."""
        self._leases = leases

    def get_uri(self, key: str) -> str:
        return self._leases.get_uri(key)

    def read(self, key: str) -> Blob | None:
        lease = self._leases.get(key)
        return _to_lock_blob(lease) if lease and _is_held(lease) else None

    def create(self, key: str, body: bytes) -> Blob:
        lease = self._leases.get(key)
        if lease is None:
            return _to_lock_blob(
                self._leases.create(_with_lock({"metadata": {"name": key, "labels": self.labels[key]}}, body))
            )
        if _is_held(lease):
            raise ConflictError(self.get_uri(key))
        return _to_lock_blob(self._leases.replace(_with_lock(lease, body)))

    def replace(self, current: Blob, body: bytes) -> Blob:
        return _to_lock_blob(self._leases.replace(_with_lock(current.metadata, body)))

    def delete(self, current: Blob) -> None:
        self._leases.replace(_with_lock(current.metadata, None))


def _is_held(lease: JsonObject) -> bool:
    return lease.get("spec", {}).get("holderIdentity") is not None


def _with_lock(lease: Mapping[str, JsonObject], body: bytes | None) -> JsonObject:
    """Return `lease` held with `body`, or released if `body` is None. The API server drops a null `holderIdentity`."""
    annotations = dict(lease["metadata"].get("annotations", {}))
    annotations.pop(_LOCK_INFO_ANNOTATION, None)
    if body:
        annotations[_LOCK_INFO_ANNOTATION] = body.decode()
    spec = lease.get("spec", {}) | {"holderIdentity": msgspec.json.decode(body)["ID"] if body else None}
    return {"metadata": lease["metadata"] | {"annotations": annotations}, "spec": spec}


def _to_lock_blob(lease: JsonObject) -> Blob:
    """`holderIdentity` takes precedence over the annotation's `ID`."""
    metadata, fields = lease["metadata"], {}
    with suppress(msgspec.DecodeError, RecursionError):
        fields = msgspec.json.decode(metadata.get("annotations", {}).get(_LOCK_INFO_ANNOTATION, ""), type=JsonObject)
    body = msgspec.json.encode(fields | {"ID": lease["spec"]["holderIdentity"]})
    return Blob(metadata["name"], body, metadata["resourceVersion"], metadata=lease)


def _split_stack_name(stack_name: str) -> tuple[str, str]:
    workspace, slash, suffix = stack_name.rpartition("/")
    return workspace if slash else "default", suffix


def _get_stack_name(secret_or_lease: JsonObject) -> str:
    labels = secret_or_lease["metadata"]["labels"]
    return f"{labels.get(_WORKSPACE_LABEL)}/{labels.get(_SUFFIX_LABEL)}".removeprefix("default/")


def _get_secret_name(stack_name: str) -> str:
    return "-".join(("tfstate", *_split_stack_name(stack_name)))


def _get_labels(stack_name: str) -> dict[str, str]:
    return _STATE_LABELS | dict(zip((_WORKSPACE_LABEL, _SUFFIX_LABEL), _split_stack_name(stack_name), strict=True))


def _to_state_blob(stack_name: str, body: bytes, secrets: Sequence[JsonObject]) -> Blob:
    etag = " ".join(secret["metadata"]["resourceVersion"] for secret in secrets)
    return Blob(stack_name, body, etag, metadata={"secrets": secrets})


def _get_secrets(blob: Blob | None) -> Sequence[JsonObject]:
    return blob.metadata.get("secrets", ()) if blob else ()


def _exceeds_one_secret(body: bytes) -> bool:
    return len(body) > _MAX_SINGLE_SECRET_BYTES and len(compress(body, "gzip")) > _MAX_SINGLE_SECRET_BYTES
