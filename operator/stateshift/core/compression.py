"""gzip and zstd, with the size limit applied to the decompressed bytes."""

import gzip
import zlib
from io import BytesIO
from typing import Literal

import zstandard

from stateshift.core.json_codec import MAX_STATE_BYTES, CorruptStateError, SizeLimitError, acquire_memory

Codec = Literal["gzip", "zstd"]

_MAGIC_NUMBERS: dict[Codec, bytes] = {"gzip": b"\x1f\x8b", "zstd": b"\x28\xb5\x2f\xfd"}
_CHUNK_BYTES = 2**20


def detect_codec(body: bytes) -> Codec | None:
    return next((codec for codec, magic in _MAGIC_NUMBERS.items() if body.startswith(magic)), None)


def compress(body: bytes, codec: Codec | None) -> bytes:
    if codec is None:
        return body
    return gzip.compress(body, compresslevel=6, mtime=0) if codec == "gzip" else zstandard.compress(body)


def decompress(body: bytes, uri: str) -> bytes:
    """Decompress `body` by its magic number, or return it unchanged if it has none."""
    codec = detect_codec(body)
    if codec is None:
        return body
    source, result = BytesIO(body), BytesIO()
    try:
        with gzip.open(source) if codec == "gzip" else zstandard.open(source) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                if result.tell() + len(chunk) > MAX_STATE_BYTES:
                    raise SizeLimitError(uri)
                acquire_memory.get()(len(chunk))
                result.write(chunk)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise CorruptStateError(uri, f"it starts as {codec} but does not decompress") from None
    return result.getvalue()
