"""Alchemy's state bucket: the current files of a stage, and its earlier states from their versions."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from itertools import islice

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.backend import (
    METADATA_PREFIX,
    Backend,
    RecordLocation,
    SnapshotRef,
    StateClient,
    StateHistory,
    StoreCapabilities,
)
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import RawFields, decode_json
from stateshift.core.locks import LockHandle
from stateshift.core.storage import Blob, ObjectStore, ObjectVersion, StorageProvider
from stateshift.core.text import format_list
from stateshift.tools.alchemy import addresses
from stateshift.tools.alchemy.addresses import MARKER_FILE, OUTPUT_FILE, is_state_file
from stateshift.tools.alchemy.encryption import RowEncryptor
from stateshift.tools.alchemy.format import AlchemyFormat
from stateshift.tools.alchemy.locking import AlchemyLocker, AlchemyPendingMarker
from stateshift.tools.alchemy.row import AlchemyV1Error, Row
from stateshift.tools.alchemy.stage import Stage, StageObjects, StageReader
from stateshift.tools.alchemy.stage_writer import LogEntry, StageWriter, compute_digest
from stateshift.tools.common.object_backend import (
    get_key_prefix,
    list_object_versions,
    list_stack_files,
    read_snapshot,
    require_inside_prefix,
)
from stateshift.tools.common.write_ahead_log import WriteAheadLog

_MAX_STORE_FORMAT = 1
_MAX_KEY_BYTES = 1024
_V1_SAMPLE_SIZE = 3


class _StoreFormat(msgspec.Struct):
    format: int


def create_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[Stage]:
    object_store, prefix = storage.get_object_store(), get_key_prefix(spec)
    locker = AlchemyLocker(object_store, prefix)
    client = AlchemyStateClient(object_store, prefix, locker)
    return Backend(
        AlchemyFormat(RowEncryptor(storage)),
        client,
        locker,
        RecordLocation(object_store, prefix + METADATA_PREFIX),  # No key in it ends in `.json`, so it holds no row.
        StoreCapabilities(lock_survives_crash=False, has_versions=False),
        history=client,
        pending_marker=AlchemyPendingMarker(object_store, prefix),
    )


class AlchemyStateClient(StateClient[Stage], StateHistory[Stage]):
    def __init__(self, object_store: ObjectStore, prefix: str, locker: AlchemyLocker) -> None:
        self.object_store = object_store
        self._prefix = prefix
        self._locker = locker
        self._get_writer = cache(self._create_writer)

    def normalize_stack_name(self, stack_name: str) -> str:
        require_inside_prefix(stack_name)
        if stack_name.count("/") != 1:
            raise TerminalError(Reason.INVALID_STACK, f"{stack_name!r} is not an Alchemy stage. Write `stack/stage`.")
        return stack_name

    def get_state_uri(self, stack_name: str) -> str:
        return self.object_store.get_uri(self._get_key(stack_name))

    def list_stacks(self) -> Iterable[str]:
        files = list_stack_files(self.object_store, self._prefix)
        return (stack_name for stack_name, file_name in files if is_state_file(file_name))

    def read(self, stack_name: str) -> Stage:
        writer = self._get_writer(stack_name)
        self._require_supported_format()
        listing = writer.reader.list_files()
        if addresses.LEASE_FILE in listing:
            self._locker.require_not_migrated(stack_name)
        files = writer.reader.read_files(listing, [addresses.MARKER_FILE, *filter(is_state_file, listing)])
        pending_marker = files.pop(addresses.MARKER_FILE, None)
        if not files:
            self._require_no_v1_state(stack_name)
        log_blob = writer.log.read()
        objects = StageObjects(files, log_blob, pending_marker, writer.compute_version(files, log_blob))
        return Stage.parse(objects, writer.reader.uri)

    def write(self, stack_name: str, current: Stage, desired: Stage, lock: LockHandle) -> Stage:
        return replace(desired, objects=self._get_writer(stack_name).write(current, desired, lock))

    def recover_partial_write(self, stack_name: str, lock: LockHandle) -> None:
        self._get_writer(stack_name).recover(lock)

    def validate_state(self, stack_name: str, desired: Stage) -> None:
        for fqn in desired.rows:
            if len(self._get_key(stack_name, addresses.to_file_name(fqn)).encode()) > _MAX_KEY_BYTES:
                raise TerminalError(
                    Reason.LIMIT_EXCEEDED,
                    f"The key of {fqn[:60]}... in {stack_name} would exceed S3's limit of {_MAX_KEY_BYTES} bytes. "
                    "Choose a shorter id.",
                )

    def save_snapshot(self, stack_name: str, state: Stage, snapshot_key: str, *, force_copy: bool) -> SnapshotRef:
        """Always write a copy, with each file in base64, because no single version represents a stage."""
        self.object_store.create(snapshot_key, msgspec.json.encode(state.encode_files()), state.get_template_blob())
        return SnapshotRef(snapshot_key)

    def load_snapshot(self, stack_name: str, snapshot: SnapshotRef) -> Stage:
        blob = read_snapshot(self.object_store, snapshot)
        bodies = decode_json(blob.body, dict[str, bytes], self.object_store.get_uri(snapshot.key))
        files = {file_name: replace(blob, body=body) for file_name, body in bodies.items()}
        return Stage.parse(StageObjects(files), self.get_state_uri(stack_name))

    def list_versions(self, stack_name: str) -> Sequence[ObjectVersion]:
        prefix = self._get_key(stack_name)
        versions = (v for v in self.object_store.list_versions(prefix) if is_state_file(v.key.removeprefix(prefix)))
        return sorted(versions, key=lambda version: version.modified_at, reverse=True)

    def read_version(self, stack_name: str, version: ObjectVersion) -> None:
        return None

    def find_version(
        self, stack_name: str, version_id: str | None, before: datetime | None
    ) -> tuple[ObjectVersion, Stage]:
        if before is None:
            raise TerminalError(
                Reason.INVALID_SPEC,
                f"{stack_name} consists of many objects, so no `versionId` identifies its state. Set `before` instead.",
            )
        writer = self._get_writer(stack_name)
        return read_stage_before(writer.reader, writer.log, before)

    def _get_key(self, stack_name: str, file_name: str = "") -> str:
        return f"{self._prefix}{stack_name}/{file_name}"

    def _create_writer(self, stack_name: str) -> StageWriter:
        log_key = f"{self._prefix}{METADATA_PREFIX}journals/{stack_name}.journal"
        return StageWriter(StageReader(self.object_store, self._get_key(stack_name)), log_key)

    def _require_supported_format(self) -> None:
        key = self._prefix + addresses.STORE_FORMAT_FILE
        blob, uri = self.object_store.read(key), self.object_store.get_uri(key)
        if blob and (store_format := decode_json(blob.body, _StoreFormat, uri).format) > _MAX_STORE_FORMAT:
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"{uri} has store format {store_format}, and this release supports {_MAX_STORE_FORMAT}. "
                "Upgrade stateshift.",
            )

    def _require_no_v1_state(self, stack_name: str) -> None:
        """Alchemy v1 writes files without a suffix under `alchemy/`, which `s3.prefix` may or may not include."""
        for prefix in (self._get_key(stack_name), self._get_key(f"alchemy/{stack_name}")):
            infos = self.object_store.list_objects(prefix)
            keys = (info.key for info in infos if not info.key.endswith(addresses.FILE_SUFFIX))
            for blob in filter(None, self.object_store.read_all(islice(keys, _V1_SAMPLE_SIZE))):
                fields: RawFields = {}
                with suppress(TerminalError):
                    fields = decode_json(blob.body, RawFields, blob.key)
                if "seq" in fields and "resourceType" not in fields:
                    raise AlchemyV1Error(self.object_store.get_uri(prefix))


def read_stage_before(
    reader: StageReader, log: WriteAheadLog[LogEntry], before: datetime
) -> tuple[ObjectVersion, Stage]:
    """Return the last write that precedes `before`, and the stage after that write."""
    latest_versions: dict[str, ObjectVersion] = {}
    oldest: dict[str, ObjectVersion] = {}
    for version in reader.object_store.list_versions(reader.prefix):
        name = version.key.removeprefix(reader.prefix)
        oldest[name] = version
        if version.modified_at < before:
            latest_versions.setdefault(name, version)
    if MARKER_FILE in latest_versions and not latest_versions[MARKER_FILE].is_delete_marker:
        raise TerminalError(
            Reason.VERSION_NOT_FOUND,
            f"At {before.isoformat()} a run had not finished editing {reader.uri}. "
            "Choose a time before or after that run. `stateshift history` lists the runs.",
        )
    state_versions = {name: version for name, version in latest_versions.items() if is_state_file(name)}
    files = _read_versions(reader.object_store, state_versions)
    if not files:
        raise TerminalError(
            Reason.VERSION_NOT_FOUND,
            f"{reader.uri} has no state from before {before.isoformat()}. "
            "`stateshift history` lists when its rows were written.",
        )
    stage = Stage.parse(StageObjects(files), reader.uri)
    later = {name: version for name, version in oldest.items() if is_state_file(name) and name not in latest_versions}
    if expired := _find_expired_files(reader, log, later, stage, before):
        raise TerminalError(
            Reason.VERSION_NOT_FOUND,
            f"Cannot restore {reader.uri} to {before.isoformat()}: the oldest version of {format_list(expired)} is "
            "later than that and is not a creation, so earlier versions have expired. Set `before` to a time after "
            f"{max(later[name].modified_at for name in expired).isoformat()}, or use `undo`, which needs no versions.",
        )
    return max(state_versions.values(), key=lambda version: version.modified_at), stage


def _find_expired_files(
    reader: StageReader,
    log: WriteAheadLog[LogEntry],
    oldest: Mapping[str, ObjectVersion],
    stage: Stage,
    before: datetime,
) -> list[str]:
    """Return the files of `oldest` that may have existed at `before`, although no version from then remains.

    S3 does not record expiry, so a file counts as created later only with evidence: its oldest version is a
    deploy's first write, a run's log entry created it, or `renamedFrom` moved there an instance with a known history.
    `stage` holds the files that do have a version from before `before`.
    """
    bodies = {name: blob.body for name, blob in _read_versions(reader.object_store, oldest).items()}
    rows = {name: Row.parse(body, reader.uri + name) for name, body in bodies.items() if name != OUTPUT_FILE}
    created = {name for name, row in rows.items() if row.is_first_write}
    if bodies.keys() - created:
        log_versions = list_object_versions(reader.object_store, log.key)
        later_versions = {version.id: version for version in log_versions if version.modified_at >= before}
        entries = map(log.decode_entry, _read_versions(reader.object_store, later_versions).values())
        creations = {creation for entry in entries for creation in entry.list_created_files()}
        created |= {name for name, body in bodies.items() if (name, compute_digest(body.rstrip())) in creations}
    known_ids = {row.instance_id for row in (*stage.rows.values(), *(rows[name] for name in created & rows.keys()))}
    renamed_files = {name for name, row in rows.items() if row.instance_id and row.instance_id in known_ids}
    return sorted(oldest.keys() - created - renamed_files)


def _read_versions(object_store: ObjectStore, versions: Mapping[str, ObjectVersion]) -> dict[str, Blob]:
    """Read each of `versions` that is not a delete marker."""
    refs = {name: SnapshotRef(v.key, v.id) for name, v in versions.items() if not v.is_delete_marker}
    return dict(zip(refs, map_concurrently(lambda ref: read_snapshot(object_store, ref), refs.values()), strict=True))
