"""Writes several files of a stage as one transaction.

The stage's write-ahead log is emptied after each write, never deleted, and never has the same bytes twice. A stale
worker therefore cannot begin a write that it planned earlier.
"""

import hashlib
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from uuid import uuid4

import msgspec

from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import RunError
from stateshift.core.locks import LockHandle
from stateshift.core.storage import Blob
from stateshift.tools.alchemy.addresses import OUTPUT_FILE, TEMPORARY_FQN_PREFIX, is_state_file, to_file_name
from stateshift.tools.alchemy.row import Row
from stateshift.tools.alchemy.stage import Stage, StageObjects, StageReader
from stateshift.tools.common.object_backend import list_object_versions
from stateshift.tools.common.write_ahead_log import WriteAheadLog

_BITS_TO_WHITESPACE = bytes.maketrans(b"01", b" \t")

Batch = dict[str, bytes | None]
"""New bodies by file name, which may be written in any order. None deletes the file."""


class _Intent(msgspec.Struct):
    body: bytes | None = msgspec.field(name="body")
    """The file's final content, or None if it is deleted."""
    digests: list[str] = msgspec.field(name="on_the_way")
    """The digest of the file's content before the write, and after each batch that changes it."""


class LogEntry(msgspec.Struct):
    id: str = msgspec.field(name="id")
    intents: dict[str, _Intent] = msgspec.field(name="intents", default_factory=dict)
    """The intents by file name. Empty after the write has finished."""
    is_stage_empty: bool = msgspec.field(name="vacant", default=False)
    """Whether the write leaves no file. Such a stage still exists."""

    def list_created_files(self) -> Iterator[tuple[str, str]]:
        """List the name and first digest of each file that did not exist before the write."""
        return ((name, intent.digests[1]) for name, intent in self.intents.items() if not intent.digests[0])


class StageWriter:
    def __init__(self, reader: StageReader, log_key: str) -> None:
        self.reader = reader
        self.log = WriteAheadLog(reader.object_store, log_key, LogEntry)
        self._object_store = reader.object_store

    def compute_version(self, files: Mapping[str, Blob], log_blob: Blob | None) -> str | None:
        if not files and not (log_blob and self.log.decode_entry(log_blob).is_stage_empty):
            return None
        etags = sorted((name, blob.etag) for name, blob in files.items())
        return compute_digest(msgspec.json.encode((etags, log_blob and log_blob.etag)))

    def write(self, current: Stage, desired: Stage, lock: LockHandle) -> StageObjects:
        files, before, after = dict(current.objects.files), current.encode_files(), desired.encode_files()
        changes = {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}
        bodies = _strip_nonces(files)
        batches = plan_batches(bodies, changes, self.reader.uri)
        entry = LogEntry(uuid4().hex, _create_intents(bodies, batches), is_stage_empty=not after)
        self.reader.require_unchanged(files)
        log_blob = self.log.begin(entry, lock, current.objects.log, desired.get_template_blob())
        log_blob = self._roll_forward(log_blob, entry, batches, files, lock)
        self.reader.require_unchanged(files)
        return StageObjects(files, log_blob, current.objects.pending_marker, self.compute_version(files, log_blob))

    def recover(self, lock: LockHandle) -> None:
        """Rewrite every file of an unfinished entry, so that no file keeps an ETag that a stale worker knows."""
        log_blob = self.log.read()
        if log_blob is None or not (entry := self.log.decode_entry(log_blob)).intents:
            return
        files = self.reader.read_files(self.reader.list_files(), entry.intents)
        bodies = _strip_nonces(files)
        changes = {name: intent.body for name, intent in entry.intents.items()}
        if any(compute_digest(bodies.get(name)) not in intent.digests for name, intent in entry.intents.items()):
            changes = dict(bodies)  # Keep another writer's changes. The executor then compares resource identities.
        self._roll_forward(log_blob, entry, plan_batches(bodies, changes, self.reader.uri), files, lock)

    def _roll_forward(
        self, log_blob: Blob, entry: LogEntry, batches: Sequence[Batch], files: dict[str, Blob], lock: LockHandle
    ) -> Blob:
        """Write `batches`, update `files` in place, and return the emptied log."""
        object_store, templates = self._object_store, self._find_templates(files, entry)
        created_blobs: list[Blob] = []
        deleted_by_marker_id: dict[str, Blob] = {}

        def write_file(batch: Batch, name: str) -> None:
            body = batch[name]
            if body is None:
                blob = files.pop(name)
                if marker_id := object_store.delete(blob):
                    deleted_by_marker_id[marker_id] = blob
            elif name in files:
                files[name] = object_store.replace(object_store.load_full_metadata(files[name]), _append_nonce(body))
            else:
                template = object_store.load_full_metadata(templates[name]) if name in templates else log_blob
                files[name] = object_store.create(self.reader.prefix + name, _append_nonce(body), template)
                created_blobs.append(files[name])

        try:
            for batch in batches:
                lock.verify()
                map_concurrently(partial(write_file, batch), batch)
            lock.verify()
        except RunError:
            for marker_id, blob in deleted_by_marker_id.items():
                with suppress(RunError):
                    if lost_row := self._find_wrongly_deleted_row(blob, marker_id):
                        object_store.create(lost_row.key, _append_nonce(lost_row.body.rstrip()), template=lost_row)
            with suppress(RunError):
                self._revert_stale_creations(created_blobs, entry)
            raise
        self.reader.cache.update(files)
        return self.log.finish_with_entry(log_blob, LogEntry(uuid4().hex, is_stage_empty=entry.is_stage_empty))

    def _find_templates(self, files: Mapping[str, Blob], entry: LogEntry) -> dict[str, Blob]:
        """Map each file that a resource moves to, to the resource's previous object, whose S3 metadata it keeps."""
        uri = self.reader.uri
        current_rows = _parse_resources({name: files[name].body for name in entry.intents if name in files}, uri)
        blobs = {row.instance_id: files[name] for name, row in current_rows.items()}
        desired_rows = _parse_resources({name: intent.body for name, intent in entry.intents.items()}, uri)
        return {name: blobs[row.instance_id] for name, row in desired_rows.items() if row.instance_id in blobs}

    def _revert_stale_creations(self, created: Sequence[Blob], entry: LogEntry) -> None:
        """If a successor has finished `entry`, delete each file that still has the ETag that this worker gave it.

        A creation is the only request whose condition can hold again after the run has been undone.
        """
        log_blob = self.log.read() if created else None
        if log_blob and self.log.decode_entry(log_blob).id != entry.id:
            for blob in created:
                if (stored := self._object_store.read(blob.key)) and stored.etag == blob.etag:
                    self._object_store.delete(stored)

    def _find_wrongly_deleted_row(self, intended: Blob, marker_id: str) -> Blob | None:
        """Return the object that a DELETE removed instead of `intended`, if the stage still lacks its resource.

        On a server that ignores the condition, a stale worker's DELETE can remove a row that an undo has restored.
        Only a versioned bucket still has that row. For a key that was already deleted, MinIO returns the earlier
        delete marker. A run would have written the log after that deletion, and a deploy would have destroyed the
        resource or given it another row.
        """
        versions = list_object_versions(self._object_store, intended.key)
        if len(versions) < 2 or versions[0].id != marker_id or versions[1].is_delete_marker:
            return None
        log_versions = list_object_versions(self._object_store, self.log.key)
        if any(version.modified_at >= versions[0].modified_at for version in log_versions):
            return None
        deleted_blob = self._object_store.read(intended.key, versions[1].id)
        if deleted_blob is None or deleted_blob.etag == intended.etag:
            return None
        listing, uri = self.reader.list_files(), self.reader.uri
        bodies = _strip_nonces(self.reader.read_files(listing, filter(is_state_file, listing)))
        tracked_ids = {row.instance_id for row in _parse_resources(bodies, uri).values()}
        rows = _parse_resources({deleted_blob.key.removeprefix(self.reader.prefix): deleted_blob.body}, uri).values()
        is_lost = any(row.summary.status != "deleting" and row.instance_id not in tracked_ids for row in rows)
        return deleted_blob if is_lost else None


def plan_batches(current: Mapping[str, bytes], changes: Mapping[str, bytes | None], stage_uri: str) -> list[Batch]:
    """Order `changes` so that each remaining resource always has a row, and no duplicate row can delete it.

    1. Rows that are about to leave their file become `retain`.
    2. New files are created. A row whose destination file is still in use gets a temporary file.
    3. Existing files are overwritten.
    4. Old and temporary files are deleted.

    If `current` is an intermediate state of that sequence, the result completes the sequence.
    """
    old_rows = _parse_resources({name: current.get(name) for name in changes}, stage_uri)
    new_rows = _parse_resources(changes, stage_uri)
    bodies = {name: body for name, body in changes.items() if body is not None}
    unmoved = {name for name in old_rows.keys() & new_rows if old_rows[name].instance_id == new_rows[name].instance_id}
    departing = {name: row.set_retain_policy() for name, row in old_rows.items() if name not in unmoved}
    blocked_ids = {row.instance_id for name, row in new_rows.items() if name in current and name not in unmoved}
    temporary = dict(
        _to_temporary_file(row) for name, row in departing.items() if row.instance_id in blocked_ids and name in bodies
    )
    batches: list[Batch] = [
        {name: row.body for name, row in departing.items() if row is not old_rows[name]},
        {name: body for name, body in (bodies | temporary).items() if name not in current},
        {name: body for name, body in bodies.items() if name in current},
        dict.fromkeys([*(name for name in changes if name in current and name not in bodies), *temporary]),
    ]
    return [batch for batch in batches if batch]


def compute_digest(body: bytes | None) -> str:
    return "" if body is None else hashlib.sha256(body).hexdigest()


def _parse_resources(bodies: Mapping[str, bytes | None], stage_uri: str) -> dict[str, Row]:
    rows = {name: Row.parse(body, stage_uri + name) for name, body in bodies.items() if body and name != OUTPUT_FILE}
    return {name: row for name, row in rows.items() if row.instance_id}


def _to_temporary_file(row: Row) -> tuple[str, bytes]:
    fqn = TEMPORARY_FQN_PREFIX + compute_digest(str(row.instance_id).encode())[:16]
    return to_file_name(fqn), row.rename((fqn,)).body


def _create_intents(current: Mapping[str, bytes], batches: Sequence[Batch]) -> dict[str, _Intent]:
    intents: dict[str, _Intent] = {}
    for batch in batches:
        for name, body in batch.items():
            digests = intents[name].digests if name in intents else [compute_digest(current.get(name))]
            intents[name] = _Intent(body, [*digests, compute_digest(body)])
    return intents


def _strip_nonces(files: Mapping[str, Blob]) -> dict[str, bytes]:
    return {name: blob.body.rstrip() for name, blob in files.items()}


def _append_nonce(body: bytes) -> bytes:
    """Append a line of random whitespace, because a row has no serial that keeps its ETag from recurring."""
    return body + b"\n" + f"{secrets.randbits(48):048b}".encode().translate(_BITS_TO_WHITESPACE)
