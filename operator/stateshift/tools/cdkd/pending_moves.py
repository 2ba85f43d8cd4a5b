"""`_refactor/pending.json`: the moves in progress, whose stacks cdkd refuses to deploy.

No lock covers the file. stateshift never deletes it, edits it only with If-Match, and puts a nonce in every write, so
that a stale worker cannot list its move again.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple
from uuid import uuid4

import msgspec
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from stateshift.api.reasons import Reason
from stateshift.core.backend import PendingMarker, PendingMove
from stateshift.core.changes import Change, Stack, StackAddress
from stateshift.core.errors import ConflictError, RetryableError
from stateshift.core.json_codec import decode_json, encode_indented, encode_raw
from stateshift.core.locks import FencingToken, LockHandle
from stateshift.core.storage import Blob, ObjectStore
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CdkdState
from stateshift.tools.common.timestamps import to_millis


class _Entry(msgspec.Struct):
    from_stack: str = msgspec.field(name="fromStack")
    from_region: str = msgspec.field(name="fromRegion")
    from_id: str = msgspec.field(name="from")
    to_stack: str = msgspec.field(name="toStack")
    to_region: str = msgspec.field(name="toRegion")
    to_id: str = msgspec.field(name="to")
    token: object = msgspec.field(name="stateshift", default=None)


class _Document(msgspec.Struct):
    moves: list[msgspec.Raw]


class _ParsedEntry(NamedTuple):
    move: PendingMove
    raw: msgspec.Raw


class PendingMovesFile(PendingMarker[CdkdState]):
    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        self._object_store = object_store
        self._key = f"{prefix}_refactor/pending.json"
        self._uri = object_store.get_uri(self._key)

    def set(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change], lock: LockHandle) -> None:
        addresses = {address for move in moves for address in (move.source, move.destination)}

        def add_entries(entries: list[_ParsedEntry]) -> list[msgspec.Raw]:
            other_entries = _exclude_own_entries(entries, token, moves)
            for move, _ in other_entries:
                if move.before in addresses or move.after in addresses:
                    raise RetryableError(
                        Reason.MOVE_PENDING,
                        f"{self._uri} lists another move of {move.before} to {move.after}. "
                        "Waiting for that move to finish.",
                    )
            lock.verify()
            return [*(entry.raw for entry in other_entries), *(_encode_entry(move, token) for move in moves)]

        if moves:
            self._update(add_entries)

    def clear(self, token: FencingToken, stack_names: Sequence[str], moves: Sequence[Change]) -> None:
        if moves:
            self._update(lambda entries: [entry.raw for entry in _exclude_own_entries(entries, token, moves)])

    def list_moves(self, stack_name: str, state: CdkdState) -> Sequence[PendingMove]:
        moves = {move.before: move for move in self._read_moves()}
        for mark in state.metadata.pending_moves_out:  # The state's mark takes precedence over the file's entry.
            source = StackAddress(Stack(stack_name), mark.source)
            destination = StackAddress(Stack(f"{mark.to_stack}/{mark.to_region}"), mark.to)
            moves[source] = PendingMove(source, destination, moves[source].token if source in moves else None)
        return [move for move in moves.values() if stack_name in (move.before.stack.name, move.after.stack.name)]

    def list_tokens(self, locked_stack_names: Collection[str]) -> Iterable[tuple[str, FencingToken]]:
        return {(move.before.stack.name, move.token) for move in self._read_moves() if move.token}

    def _read_moves(self) -> list[PendingMove]:
        return [entry.move for entry in self._parse_entries(self._object_store.read(self._key))]

    @retry(
        retry=retry_if_exception_type(ConflictError),
        stop=stop_after_attempt(10),
        wait=wait_random_exponential(0.01, 1),
        reraise=True,
    )
    def _update(self, transform: Callable[[list[_ParsedEntry]], list[msgspec.Raw]]) -> None:
        # Create the file empty first. cdkd deletes an empty file, so a write of entries that was conditional on the
        # file's absence could succeed again after cdkd had finished the move.
        blob = self._object_store.read(self._key) or self._object_store.create(self._key, _encode_document([]))
        self._object_store.replace(blob, _encode_document(transform(self._parse_entries(blob))))

    def _parse_entries(self, blob: Blob | None) -> list[_ParsedEntry]:
        raw_entries = decode_json(blob.body, _Document, self._uri).moves if blob else ()
        return [_ParsedEntry(_decode_entry(raw, self._uri), raw) for raw in raw_entries]


def _exclude_own_entries(
    entries: list[_ParsedEntry], token: FencingToken, moves: Sequence[Change]
) -> list[_ParsedEntry]:
    """Drop the entries of `token`'s run, and cdkd's own entries for any of `moves`."""
    endpoints = {(move.source, move.destination) for move in moves}

    def is_own(move: PendingMove) -> bool:
        return token.supersedes_or_equals(move.token) if move.token else (move.before, move.after) in endpoints

    return [entry for entry in entries if not is_own(entry.move)]


def _decode_entry(raw: msgspec.Raw, uri: str) -> PendingMove:
    entry = decode_json(raw, _Entry, f"An entry of {uri}")
    source = StackAddress(Stack(f"{entry.from_stack}/{entry.from_region}"), entry.from_id)
    destination = StackAddress(Stack(f"{entry.to_stack}/{entry.to_region}"), entry.to_id)
    return PendingMove(source, destination, FencingToken.parse(entry.token))


def _encode_entry(move: Change, token: FencingToken) -> msgspec.Raw:
    from_stack, from_region = split_stack_name(move.source.stack.name)
    to_stack, to_region = split_stack_name(move.destination.stack.name)
    return encode_raw(
        {"fromStack": from_stack, "fromRegion": from_region, "from": move.source.address}
        | {"toStack": to_stack, "toRegion": to_region, "to": move.destination.address}
        | {"startedAt": to_millis(), "stateshift": str(token)}
    )


def _encode_document(entries: list[msgspec.Raw]) -> bytes:
    return encode_indented({"moves": entries, "nonce": uuid4().hex})
