"""Makes a write of several objects recoverable.

The lock's holder stores an entry with `begin`, writes the objects, and then marks the entry finished. The next holder
rolls an unfinished entry forward. Each write of the log is conditional.
"""

from dataclasses import replace
from typing import Generic, TypeVar

import msgspec

from stateshift.core.json_codec import decode_json
from stateshift.core.locks import LockHandle
from stateshift.core.storage import Blob, ObjectStore

EntryT = TypeVar("EntryT")


class WriteAheadLog(Generic[EntryT]):
    """A log of at most one entry, which is the object at `key`."""

    def __init__(self, object_store: ObjectStore, key: str, entry_type: type[EntryT]) -> None:
        self.key = key
        self._object_store = object_store
        self._entry_type = entry_type

    def read(self) -> Blob | None:
        return self._object_store.read(self.key)

    def decode_entry(self, blob: Blob) -> EntryT:
        return decode_json(blob.body, self._entry_type, self._object_store.get_uri(self.key))

    def begin(self, entry: EntryT, lock: LockHandle, current: Blob | None = None, template: Blob | None = None) -> Blob:
        """Store `entry` if the log is still `current`. It contains state, so it is encrypted as `template` is."""
        body = msgspec.json.encode(entry)
        lock.verify()
        if current is None:
            return self._object_store.create(self.key, body, template)
        return self._object_store.replace(replace(current, metadata=(template or current).metadata), body)

    def finish_with_entry(self, current: Blob, final_entry: EntryT) -> Blob:
        return self._object_store.replace(current, msgspec.json.encode(final_entry))

    def finish_by_deleting(self, current: Blob) -> None:
        self._object_store.delete(current)
