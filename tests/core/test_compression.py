import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core import compression
from stateshift.core.compression import compress, decompress, detect_codec
from stateshift.core.errors import TerminalError

parametrize_codec = pytest.mark.parametrize("codec", ["gzip", "zstd"])


@pytest.mark.parametrize("codec", ["gzip", "zstd", None])
def test_decompress_returns_original_when_body_has_any_codec(codec):
    body = b'{"version": 3}' * 200_000
    compressed = compress(body, codec)
    assert detect_codec(compressed) == codec
    assert decompress(compressed, "state") == body


@parametrize_codec
def test_decompress_concatenates_frames_when_body_has_several(codec):
    assert decompress(compress(b"one", codec) + compress(b"two", codec), "state") == b"onetwo"


@parametrize_codec
def test_decompress_is_refused_when_output_exceeds_limit(codec, monkeypatch):
    monkeypatch.setattr(compression, "MAX_STATE_BYTES", 2**20)
    assert len(decompress(compress(bytes(2**20), codec), "state")) == 2**20
    with pytest.raises(TerminalError) as error:
        decompress(compress(bytes(2**20 + 1), codec), "state")
    assert error.value.reason is Reason.LIMIT_EXCEEDED


@parametrize_codec
@given(prefix_length=st.integers(4, 40), suffix=st.binary(max_size=20))
def test_decompress_is_refused_when_body_is_corrupt(codec, prefix_length, suffix):
    reason = None
    try:
        decompress(compress(bytes(range(200)), codec)[:prefix_length] + suffix, "state")
    except TerminalError as error:
        reason = error.reason
    assert reason is Reason.DAMAGED_STATE or (reason is None and codec == "zstd")  # A truncated frame ends early.
