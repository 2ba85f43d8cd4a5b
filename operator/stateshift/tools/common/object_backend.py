"""States that are kept in an object store: their keys, conditional writes, snapshots and versions."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import datetime

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.backend import METADATA_PREFIX, SnapshotRef, StateClient, StateHistory
from stateshift.core.concurrency import run_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.locks import LockHandle
from stateshift.core.state_format import StateT
from stateshift.core.storage import Blob, ObjectStore, ObjectVersion


class ObjectStateClient(StateClient[StateT], StateHistory[StateT]):
    """Implements snapshots and history for a tool whose state is a single object."""

    def __init__(self, object_store: ObjectStore) -> None:
        self.object_store = object_store

    @abstractmethod
    def get_key(self, stack_name: str) -> str: ...

    @abstractmethod
    def parse_state(self, stack_name: str, blob: Blob) -> StateT: ...

    @abstractmethod
    def encode_state(self, state: StateT) -> bytes: ...

    @abstractmethod
    def get_blob(self, state: StateT) -> Blob | None:
        """Return the object that `state` was read from, whose metadata a copy inherits."""

    def get_state_uri(self, stack_name: str) -> str:
        return self.object_store.get_uri(self.get_key(stack_name))

    def save_snapshot(self, stack_name: str, state: StateT, snapshot_key: str, *, force_copy: bool) -> SnapshotRef:
        blob = self.get_blob(state)
        if blob and blob.version_id and not force_copy:
            return SnapshotRef(blob.key, blob.version_id)
        self.object_store.create(snapshot_key, self.encode_state(state), template=blob)
        return SnapshotRef(snapshot_key)

    def load_snapshot(self, stack_name: str, snapshot: SnapshotRef) -> StateT:
        return self.parse_state(stack_name, read_snapshot(self.object_store, snapshot))

    def list_versions(self, stack_name: str) -> Sequence[ObjectVersion]:
        return list_object_versions(self.object_store, self.get_key(stack_name))

    def read_version(self, stack_name: str, version: ObjectVersion) -> StateT:
        return self.load_snapshot(stack_name, SnapshotRef(version.key, version.id))

    def find_version(
        self, stack_name: str, version_id: str | None, before: datetime | None
    ) -> tuple[ObjectVersion, StateT]:
        for version in self.list_versions(stack_name):
            if version.id == version_id or (before is not None and version.modified_at < before):
                if version.is_delete_marker:
                    break
                return version, self.read_version(stack_name, version)
        criterion = f"with the id {version_id}" if before is None else f"from before {before.isoformat()}"
        raise TerminalError(
            Reason.VERSION_NOT_FOUND, f"{stack_name} has no state {criterion}. `stateshift history` lists its versions."
        )


def write_object(
    object_store: ObjectStore,
    key: str,
    current: Blob | None,
    body: bytes,
    lock: LockHandle,
    template: Blob | None = None,
) -> Blob:
    """Replace `current` and keep its metadata, or if it is None create the object with the metadata of `template`."""
    if current is None:
        lock.verify()
        return object_store.create(key, body, template=template)
    return object_store.replace(run_concurrently(lock.verify, lambda: object_store.load_full_metadata(current)), body)


def read_snapshot(object_store: ObjectStore, snapshot: SnapshotRef) -> Blob:
    blob = object_store.read(snapshot.key, snapshot.version_id)
    if blob is None:
        version = f"Version {snapshot.version_id} of " if snapshot.version_id else ""
        raise TerminalError(
            Reason.VERSION_NOT_FOUND,
            f"{version}{object_store.get_uri(snapshot.key)} no longer exists. Check the bucket's lifecycle rules, "
            "and restore the object from a backup if you have one.",
        )
    return blob


def list_object_versions(object_store: ObjectStore, key: str) -> list[ObjectVersion]:
    return [version for version in object_store.list_versions(key) if version.key == key]


def list_relative_keys(object_store: ObjectStore, prefix: str) -> Iterator[str]:
    return (info.key.removeprefix(prefix) for info in object_store.list_objects(prefix))


def list_stack_files(object_store: ObjectStore, prefix: str) -> Iterator[tuple[str, str]]:
    """List the stack name and file name of each key of the form `PREFIX/NAME/QUALIFIER/FILE`."""
    paths = (key.rpartition("/") for key in list_relative_keys(object_store, prefix))
    return ((stack_name, file_name) for stack_name, _, file_name in paths if stack_name.count("/") == 1)


def get_key_prefix(spec: StoreSpec, default: str = "") -> str:
    """Return `s3.prefix`, or `default` if it is unset. The result is empty or ends in one slash."""
    prefix = (default if spec.s3 is None or spec.s3.prefix is None else spec.s3.prefix).strip("/")
    if prefix and not _is_safe_path(prefix):
        message = f"s3.prefix {prefix!r} has an empty, `.`, `..` or `{METADATA_PREFIX}` segment. Remove that segment."
        raise TerminalError(Reason.INVALID_SPEC, message)
    return f"{prefix}/" if prefix else ""


def require_inside_prefix(stack_name: str) -> None:
    if not _is_safe_path(stack_name):
        raise TerminalError(
            Reason.INVALID_STACK,
            f"The stack name {stack_name!r} could leave the store's prefix. "
            f"Write the name with no empty, `.`, `..` or `{METADATA_PREFIX}` segment, backslash or control character.",
        )


def _is_safe_path(path: str) -> bool:
    """Servers and proxies may resolve dots and backslashes as a file system would."""
    forbidden_segments = {"", ".", "..", METADATA_PREFIX.rstrip("/")}
    return path.isprintable() and "\\" not in path and forbidden_segments.isdisjoint(path.split("/"))
