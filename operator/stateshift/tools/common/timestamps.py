"""Unix milliseconds, the timestamp format of cdkd and Alchemy."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_MILLIS = 253_402_214_400_000  # The last day that a datetime can hold.


def to_millis(timestamp: datetime | None = None) -> int:
    return ((timestamp or datetime.now(UTC)) - _EPOCH) // timedelta(milliseconds=1)


def from_millis(value: object) -> datetime | None:
    """Return None unless `value` is a JSON number."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return _EPOCH + timedelta(milliseconds=min(max(value, 0), _MAX_MILLIS))
