"""An `ObjectStore` in Kubernetes Secrets, for the records and copies of a store that has no bucket.

The Secrets have none of Terraform's labels, so Terraform never reads one as a chunk of a state. An object is one head
Secret. Data that does not fit is first written to immutable continuation Secrets, so that each write still commits
with one conditional write of the head.
"""

import hashlib
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

from stateshift.api.reasons import Reason
from stateshift.core.compression import compress, decompress
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import ConflictError, TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject
from stateshift.core.storage import MAX_SECRET_BYTES, Blob, KubeResourceClient, ObjectInfo, ObjectVersion

_DIRECTORY_LABEL = "stateshift.dev/folder"
_KEY_ANNOTATION = "stateshift.dev/key"
_CONTINUATION_ANNOTATION = "stateshift.dev/continued-in"
_MANAGED_LABELS = {"app.kubernetes.io/managed-by": "stateshift"}


@dataclass(frozen=True)
class ChunkCodec:
    """Stores a byte stream under `data_key` in a sequence of Secrets."""

    data_key: str

    def split(self, stream: bytes) -> list[bytes]:
        return [stream[start : start + MAX_SECRET_BYTES] for start in range(0, len(stream), MAX_SECRET_BYTES)]

    def join(self, secrets: Iterable[JsonObject]) -> bytes:
        return b"".join(map(self.get_chunk, secrets))

    def get_chunk(self, secret: JsonObject) -> bytes:
        return b64decode(secret.get("data", {}).get(self.data_key) or "")

    def with_chunk(self, secret: JsonObject, chunk: bytes) -> JsonObject:
        return secret | {"data": secret.get("data", {}) | {self.data_key: chunk}}


_CODEC = ChunkCodec("content")


class SecretObjectStore:
    def __init__(self, client: KubeResourceClient) -> None:
        self._client = client

    def get_uri(self, key: str) -> str:
        return self._client.get_uri(_get_head_name(key))

    def read(self, key: str, version_id: str | None = None) -> Blob | None:
        head = self._client.get(_get_head_name(key))
        if head is None:
            return None
        continuations = map_concurrently(self._client.get, _list_continuation_names(head))
        if None in continuations:
            if self._client.get(_get_head_name(key)) != head:
                raise ConflictError(self.get_uri(key))
            raise CorruptStateError(self.get_uri(key), "one of its continuation Secrets has been deleted")
        return _to_blob(key, decompress(_CODEC.join([head, *filter(None, continuations)]), self.get_uri(key)), head)

    def read_all(self, keys: Iterable[str]) -> list[Blob | None]:
        return map_concurrently(self.read, keys)

    def create(self, key: str, body: bytes, template: Blob | None = None) -> Blob:
        return self._put(key, body, None)

    def replace(self, current: Blob, body: bytes) -> Blob:
        return self._put(current.key, body, dict(current.metadata))

    def delete(self, current: Blob) -> None:
        self._client.delete(dict(current.metadata))
        self._delete_secrets(_list_continuation_names(dict(current.metadata)))

    def load_full_metadata(self, blob: Blob) -> Blob:
        return blob

    def list_objects(self, prefix: str, *, shallow: bool = False) -> Iterator[ObjectInfo]:
        infos = []
        for secret in self._client.list_by_labels(_get_labels(prefix)):
            key, created_at = _get_annotation(secret, _KEY_ANNOTATION), secret["metadata"]["creationTimestamp"]
            if key and key.startswith(prefix) and not (shallow and "/" in key.removeprefix(prefix)):
                size = len(secret.get("data", {}).get(_CODEC.data_key) or "") * 3 // 4
                infos.append(ObjectInfo(key, _get_etag(secret), datetime.fromisoformat(created_at), size))
        return iter(sorted(infos, key=lambda info: info.key))

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        raise TerminalError(
            Reason.VERSION_NOT_FOUND, "Secrets keep no earlier versions. To revert a run of stateshift, use `undo`."
        )

    def purge_old_versions(self, key: str) -> None:
        """Secrets keep no earlier versions."""

    def probe(self, prefix: str) -> None:
        self._client.list_by_labels(_MANAGED_LABELS | {_DIRECTORY_LABEL: "none"})

    def _put(self, key: str, body: bytes, current: JsonObject | None) -> Blob:
        head_name, write_id = _get_head_name(key), uuid4().hex[:12]
        head_chunk, *chunks = _CODEC.split(compress(body, "gzip"))
        continuations = {f"{head_name}-{write_id}-{index}": chunk for index, chunk in enumerate(chunks, 1)}
        for name, chunk in continuations.items():
            self._client.create(_CODEC.with_chunk({"metadata": {"name": name, "labels": _MANAGED_LABELS}}, chunk))
        metadata: JsonObject = current["metadata"] if current else {"name": head_name, "labels": _get_labels(key)}
        annotations = {_KEY_ANNOTATION: key, _CONTINUATION_ANNOTATION: " ".join(continuations)}
        metadata = metadata | {"annotations": metadata.get("annotations", {}) | annotations}
        head = _CODEC.with_chunk({"metadata": metadata}, head_chunk)
        try:
            blob = _to_blob(key, body, self._client.replace(head) if current else self._client.create(head))
        except ConflictError:
            # A retry after a lost response conflicts with its own first attempt.
            if (stored := self.read(key)) is None or stored.body != body:
                self._delete_secrets(continuations)
                raise
            blob = stored
        self._delete_secrets(_list_continuation_names(current) if current else ())
        return blob

    def _delete_secrets(self, names: Iterable[str]) -> None:
        for secret in filter(None, map(self._client.get, names)):
            with suppress(ConflictError):
                self._client.delete(secret)


def _get_head_name(key: str) -> str:
    return f"stateshift-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


def _get_labels(key: str) -> dict[str, str]:
    """Include the directory below the metadata prefix, so that a listing of records does not download copies."""
    directories = key.split("/")[:-1]
    return _MANAGED_LABELS | ({_DIRECTORY_LABEL: directories[1]} if len(directories) > 1 else {})


def _get_annotation(secret: JsonObject, name: str) -> str:
    return str(secret["metadata"].get("annotations", {}).get(name, ""))


def _list_continuation_names(head: JsonObject) -> list[str]:
    """Accept only names that `_put` can have generated for `head`, because these Secrets are later deleted."""
    names = _get_annotation(head, _CONTINUATION_ANNOTATION).split()
    return [name for name in names if name.startswith(f"{head['metadata']['name']}-")]


def _get_etag(secret: JsonObject) -> str:
    return f"{secret['metadata']['uid']}:{secret['metadata']['resourceVersion']}"


def _to_blob(key: str, body: bytes, head: JsonObject) -> Blob:
    return Blob(key, body, _get_etag(head), metadata={"metadata": head["metadata"]})
