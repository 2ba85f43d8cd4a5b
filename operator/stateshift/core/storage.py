"""The interfaces that the `storage` package implements for the tools and the executor.

Every S3 server supports only two conditional operations: create if absent, and replace an existing key if unchanged.
A delete is sent with a precondition, but no safety property may depend on it. Every method may raise
`RetryableError` or `TerminalError`, and none raises an SDK's own error.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Protocol

MAX_SECRET_BYTES = 2**20
"""The size limit of one Kubernetes Secret's data."""

ObjectMetadata = Mapping[str, Any]
"""An object's encryption, content type, tags and similar settings. Opaque outside `storage`."""


@dataclass(frozen=True)
class Blob:
    key: str
    body: bytes = field(repr=False)
    etag: str
    """The precondition of the next write."""
    version_id: str | None = None
    """None if the store keeps no versions."""
    metadata: ObjectMetadata = field(default_factory=dict, repr=False)
    content_digest: str | None = None
    """Set by a store whose `etag` can change while `body` does not."""

    @property
    def content_version(self) -> str:
        """Changes if and only if `body` is written."""
        return self.content_digest or self.etag


@dataclass(frozen=True)
class ObjectInfo:
    key: str
    etag: str
    modified_at: datetime
    size: int


@dataclass(frozen=True)
class ObjectVersion:
    key: str
    id: str
    modified_at: datetime
    is_delete_marker: bool = False


class KeyValueStore(Protocol):
    """Values by key, changed only conditionally. A failed precondition raises `ConflictError`.

    A retried write that fails only because its first try was stored counts as a success.
    """

    def get_uri(self, key: str) -> str:
        """Return the name of `key` for messages. It is the same whichever StateStore reaches the key."""

    def read(self, key: str) -> Blob | None: ...

    def create(self, key: str, body: bytes) -> Blob: ...

    def replace(self, current: Blob, body: bytes) -> Blob: ...

    def delete(self, current: Blob) -> str | None:
        """Delete `current`. The request is never retried, because a retry could delete another client's new value.

        Returns the version id of the delete marker, if the store keeps versions.
        """


class ObjectStore(KeyValueStore, Protocol):
    """A bucket, or an equivalent."""

    def read(self, key: str, version_id: str | None = None) -> Blob | None: ...

    def read_all(self, keys: Iterable[str]) -> list[Blob | None]:
        """Read `keys` concurrently, and return the results in the same order."""

    def create(self, key: str, body: bytes, template: Blob | None = None) -> Blob:
        """Create the object if it is absent, with the metadata of `template`."""

    def load_full_metadata(self, blob: Blob) -> Blob:
        """Return `blob` with its tags and grants, which take further requests, so that `replace` keeps them."""

    def list_objects(self, prefix: str, *, shallow: bool = False) -> Iterator[ObjectInfo]:
        """List the objects under `prefix` in key order. With `shallow`, omit keys with a further slash."""

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        """List the versions under `prefix` by key, newest first. Raises `VersionNotFound` if versioning is off."""

    def purge_old_versions(self, key: str) -> None:
        """Permanently delete every version of `key` except the current one."""

    def probe(self, prefix: str) -> None:
        """Make one cheap request, which raises the error that a run would meet."""


class AttributeStore(KeyValueStore, Protocol):
    """One attribute of the items of a DynamoDB table."""

    def list_keys(self, prefix: str) -> Iterator[str]:
        """List the keys under `prefix` of the items that have the attribute. Scans the whole table."""


class KubeResourceClient(Protocol):
    """One kind of Kubernetes object in one namespace. A failed precondition raises `ConflictError`."""

    def get_uri(self, name: str) -> str: ...

    def get(self, name: str) -> dict[str, Any] | None: ...

    def list_by_labels(self, labels: Mapping[str, str]) -> list[dict[str, Any]]:
        """Return a consistent snapshot of the objects that have `labels`."""

    def create(self, new: dict[str, Any]) -> dict[str, Any]: ...

    def replace(self, new: dict[str, Any]) -> dict[str, Any]:
        """Replace the object if its `resourceVersion` is current. `delete` has the same precondition."""

    def delete(self, was: dict[str, Any]) -> None: ...


class KeyManagementService(Protocol):
    """Encrypts and decrypts data keys."""

    def decrypt(self, ciphertext: bytes, context: Mapping[str, str]) -> tuple[bytes, str]:
        """Return the plaintext, and the ARN of the key that encrypted it."""

    def encrypt(self, key_id: str, plaintext: bytes, context: Mapping[str, str]) -> bytes: ...


class StorageProvider(Protocol):
    """The storage that one StateStore may reach. Each connection and secret is resolved on first use."""

    def get_object_store(self) -> ObjectStore: ...

    def get_attribute_store(self, table: str, attribute: str) -> AttributeStore: ...

    def get_kube_resource_client(self, kind: Literal["Secret", "Lease"]) -> KubeResourceClient: ...

    def get_kms_client(self, region: str | None = None) -> KeyManagementService: ...

    def get_passphrase(self) -> str | None: ...
