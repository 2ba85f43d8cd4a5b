"""Reading and writing what a store holds about its runs: their records, and the store's id."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID, uuid4

import msgspec
from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.backend import Backend
from stateshift.core.changes import RunId, Stack
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import ConflictError, TerminalError
from stateshift.core.json_codec import CorruptStateError, decode_json
from stateshift.core.locks import FencingToken
from stateshift.core.storage import Blob
from stateshift.executor.record import RECORD_FORMAT, Record

_SUFFIX = ".record"  # Not `.json`, which some tools would read as state.


@dataclass(frozen=True)
class VersionedRecord:
    record: Record
    blob: Blob
    """The precondition of the record's next write."""


class RecordInfo(NamedTuple):
    """An item of a listing. `etag` changes whenever the record does."""

    run: RunId
    key: str
    etag: str


class _FormatHeader(msgspec.Struct):
    format: int


class RecordStore:
    """The records of one store.

    Stores that differ only in `default_region` share a prefix, and a name runs once in each region. The first
    region's record is `NAME.record`, and any other region's is `NAME@REGION.record`.
    """

    def __init__(self, backend: Backend[Any], prefix: str | None = None) -> None:
        """`prefix` selects the records of another store in the same bucket."""
        self._state_client = backend.states
        self._object_store = backend.record_location.object_store
        prefix = prefix or backend.record_location.prefix
        self._records_prefix = f"{prefix}runs/"
        self._store_id_key = f"{prefix}store.id"
        self.store_id_uri = self._object_store.get_uri(self._store_id_key)
        self._store_id: str | None = None
        self._has_read_store_id = False
        self._resolved_keys: dict[RunId, str] = {}
        self._displaced_runs: set[RunId] = set()  # Another region's record has their `NAME.record`.

    def read_store_id(self) -> str | None:
        """Return the store's UUID, or None if no run has created it. Only the first call makes a request.

        A URL cannot identify a store, because one bucket may have several endpoints.
        """
        if not self._has_read_store_id:
            blob = self._object_store.read(self._store_id_key)
            try:
                self._store_id = str(UUID(blob.body.decode().strip())) if blob else None
            except ValueError:
                raise CorruptStateError(self.store_id_uri, "the object does not hold a UUID") from None
            self._has_read_store_id = True
        return self._store_id

    def ensure_store_id(self) -> str:
        if self.read_store_id() is None:
            store_id, self._has_read_store_id = str(uuid4()), False
            with suppress(ConflictError):  # A concurrent run has created the id, so it is read again.
                self._object_store.create(self._store_id_key, f"{store_id}\n".encode())
                self._store_id, self._has_read_store_id = store_id, True
        if stored_id := self.read_store_id():
            return stored_id
        raise ConflictError(self.store_id_uri)

    def qualify_store_id(self, store_id: str) -> str:
        """Return the id by which a caller recognises this store. Each region of a store has its own runs."""
        return f"{store_id}/{region}" if (region := self._state_client.default_region) else store_id

    def load(self, run: RunId, stacks: Collection[Stack] = ()) -> VersionedRecord | None:
        """Return this region's record of `run`. `stacks` are those to which its manifest resolves, if known."""
        region = self._state_client.default_region
        if not region or run in self._resolved_keys:
            return self.load_key(self._resolved_keys.get(run) or self._get_key(run))
        regional, unqualified = map_concurrently(self.load_key, (self._get_key(run, region), self._get_key(run)))
        if unqualified and not regional and not self._is_same_run(unqualified.record, stacks):
            self._displaced_runs.add(run)
            return None
        if stored := regional or unqualified:
            self._resolved_keys[run] = stored.blob.key
        return stored

    def load_key(self, key: str) -> VersionedRecord | None:
        blob = self._object_store.read(key)
        return VersionedRecord(self._parse_record(blob), blob) if blob else None

    def read(self, run: RunId) -> Record | None:
        stored = self.load(run)
        return stored.record if stored else None

    def read_key(self, key: str) -> Record | None:
        stored = self.load_key(key)
        return stored.record if stored else None

    def find_closed_record(self, token: FencingToken) -> Record | None:
        """Return the record of the run that wrote `token` into a lock or marker, in any region, if it is closed."""
        key = self._get_key(token.run)
        records = [self.read_key(key)]
        if self._state_client.default_region and not (records[0] and records[0].uid == token.uid):
            records = [self.read_key(info.key) for info in self._list_prefix(key.removesuffix(_SUFFIX) + "@")]
        closed_records = (record for record in records if record and not record.is_open)
        return next((record for record in closed_records if record.token.supersedes_or_equals(token)), None)

    def read_all_records(self, *, skip_unparsable: bool = False) -> list[Record]:
        """Return the records of every region, oldest first."""
        records = []
        for blob in filter(None, self._object_store.read_all(info.key for info in self.list_records())):
            try:
                records.append(self._parse_record(blob))
            except TerminalError:
                if not skip_unparsable:
                    raise
        return sorted(records, key=lambda record: record.timestamp)

    def list_records(self, kind: str = "") -> Iterator[RecordInfo]:
        """List every run of every region, or only the runs of `kind`."""
        return self._list_prefix(f"{self._records_prefix}{kind}/" if kind else self._records_prefix)

    def save(self, record: Record, previous: VersionedRecord | None) -> VersionedRecord:
        """Replace `previous`, or create the record if it is None. Raises `ConflictError` if the record has changed.

        Each write has a new nonce, so that at most one worker's next write can succeed.
        """
        record = replace(record, format=RECORD_FORMAT, nonce=uuid4().hex)
        body = msgspec.json.encode(record)
        if previous:
            return VersionedRecord(record, self._object_store.replace(previous.blob, body))
        key = self._get_key(record.run, record.region if record.run in self._displaced_runs else "")
        stored = VersionedRecord(record, self._object_store.create(key, body))
        self._resolved_keys[record.run] = key
        return stored

    def _is_same_run(self, record: Record, stacks: Collection[Stack]) -> bool:
        """Return whether `record`, which another region's store may have written, describes this region's run."""
        client = self._state_client
        if record.region == client.default_region:
            return True
        recorded_regions = {client.get_region(stack.name) for stack in record.stacks}
        if not stacks:
            return not record.region or client.default_region in recorded_regions
        if record.region:
            return set(stacks) <= set(record.stacks)
        return {client.get_region(stack.name) for stack in stacks} <= recorded_regions

    def _list_prefix(self, prefix: str) -> Iterator[RecordInfo]:
        for info in self._object_store.list_objects(prefix):
            segments = info.key.removeprefix(self._records_prefix).removesuffix(_SUFFIX).partition("@")[0].split("/")
            if info.key.endswith(_SUFFIX) and len(segments) == 3:
                yield RecordInfo(RunId(*segments), info.key, info.etag)

    def _get_key(self, run: RunId, region: str = "") -> str:
        return f"{self._records_prefix}{run.kind}/{run.qualified_name}{region and '@'}{region}{_SUFFIX}"

    def _parse_record(self, blob: Blob) -> Record:
        uri = self._object_store.get_uri(blob.key)
        if (record_format := decode_json(blob.body, _FormatHeader, uri).format) not in range(1, RECORD_FORMAT + 1):
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"{uri} has record format {record_format}, and this release reads formats 1 to {RECORD_FORMAT}. "
                "Upgrade stateshift.",
            )
        return decode_json(blob.body, Record, uri)
