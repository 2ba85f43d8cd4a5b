"""A stage's state, and the reader of its objects."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from stateshift.core.changes import DestroyGuard, ResourceIdentity
from stateshift.core.errors import ConflictError
from stateshift.core.json_codec import MAX_STATE_BYTES, CorruptStateError, SizeLimitError
from stateshift.core.state_format import State
from stateshift.core.storage import Blob, ObjectInfo, ObjectStore
from stateshift.tools.alchemy.addresses import OUTPUT_FILE, is_state_file, to_file_name, to_fqn
from stateshift.tools.alchemy.row import Row


@dataclass(frozen=True)
class StageObjects:
    """The objects that a stage was read from."""

    files: Mapping[str, Blob] = field(default_factory=dict)
    """The rows and the output, by file name."""
    log: Blob | None = None
    pending_marker: Blob | None = None
    version: str | None = None


@dataclass(frozen=True)
class Stage(State):
    rows: Mapping[str, Row]
    """The rows, by FQN."""
    output: bytes | None = field(default=None, repr=False)
    objects: StageObjects = field(default_factory=StageObjects)

    @staticmethod
    def parse(objects: StageObjects, stage_uri: str) -> "Stage":
        rows = {}
        for file_name, blob in objects.files.items():
            if file_name != OUTPUT_FILE:
                row = Row.parse(blob.body, stage_uri + file_name, blob)
                # An id such as `a__b` cannot be decoded from its file name. The row's own FQN lets a move rename it.
                rows[row.summary.fqn if to_file_name(row.summary.fqn) == file_name else to_fqn(file_name)] = row
        output = objects.files.get(OUTPUT_FILE)
        return Stage(rows, output.body.rstrip() if output else None, objects)

    @property
    def version(self) -> str | None:
        return self.objects.version

    @cached_property
    def sealed_row(self) -> Row | None:
        """Any sealed row. A program encrypts all of a stage's secrets in the same way."""
        return next((row for row in self.rows.values() if row.encryption_header), None)

    def list_addresses(self) -> Iterable[str]:
        return self.rows

    def get_identity(self, address: str) -> ResourceIdentity | None:
        return self.rows[address].identity if address in self.rows else None

    def get_fingerprint(self, address: str) -> object | None:
        return self.rows[address].instance_id

    def get_physical_key(self, address: str) -> object | None:
        row = self.rows.get(address)
        return (row.summary.resource_type, identifiers) if row and (identifiers := row.get_identifiers()) else None

    def may_have_guard(self, address: str) -> bool:
        return address in self.rows and self.rows[address].guard_owner is not None

    def has_guard(self, address: str, guard: DestroyGuard) -> bool:
        return address in self.rows and self.rows[address].guard_owner == guard.fingerprint

    def with_rows(self, rows: Mapping[str, Row]) -> "Stage":
        return replace(self, rows=rows)

    def encode_files(self) -> dict[str, bytes]:
        bodies = {to_file_name(fqn): row.body for fqn, row in self.rows.items()}
        return bodies if self.output is None else bodies | {OUTPUT_FILE: self.output}

    def get_template_blob(self) -> Blob | None:
        """Return a stored object whose encryption settings a copy of these rows must inherit."""
        blobs = (*self.objects.files.values(), *(row.blob for row in self.rows.values()))
        return next(filter(None, blobs), None)


class StageReader:
    """Reads a stage with one listing, and then downloads only the files whose ETag is not cached."""

    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        self.object_store = object_store
        self.prefix = prefix
        self.uri = object_store.get_uri(prefix)
        self.cache: dict[str, Blob] = {}

    def list_files(self) -> dict[str, ObjectInfo]:
        return {info.key.removeprefix(self.prefix): info for info in self.object_store.list_objects(self.prefix)}

    def read_files(self, listing: Mapping[str, ObjectInfo], file_names: Iterable[str]) -> dict[str, Blob]:
        """Return each of `file_names` that is in `listing`."""
        infos = {name: listing[name] for name in file_names if name in listing}
        if sum(info.size for info in infos.values()) > MAX_STATE_BYTES:
            raise SizeLimitError(self.uri)
        if nested_name := next((name for name in infos if "/" in name), None):
            raise CorruptStateError(self.uri, f"Alchemy would read {nested_name}, in a subdirectory, as a row")
        stale = [name for name, info in infos.items() if name not in self.cache or self.cache[name].etag != info.etag]
        for name, blob in zip(stale, self.object_store.read_all(self.prefix + name for name in stale), strict=True):
            if blob is None:
                raise ConflictError(self.uri + name)
            self.cache[name] = blob
        return {name: self.cache[name] for name in infos}

    def require_unchanged(self, files: Mapping[str, Blob]) -> None:
        """Raise `ConflictError` unless the stage consists of `files`. Older Alchemy deploys without the lease."""
        etags = {name: info.etag for name, info in self.list_files().items() if is_state_file(name)}
        if etags != {name: blob.etag for name, blob in files.items()}:
            raise ConflictError(self.uri)
