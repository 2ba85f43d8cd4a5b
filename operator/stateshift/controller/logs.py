"""JSON logging. An exception is logged as its type and stack frames only, because its message could quote state."""

import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from stateshift.kube.client import ObjectKey

_current_key: ContextVar[ObjectKey | None] = ContextVar("current_key", default=None)


@contextmanager
def bind_object(key: ObjectKey) -> Iterator[None]:
    """Add `key` to every log line of this context, including the lines of libraries."""
    token = _current_key.set(key)
    try:
        yield
    finally:
        _current_key.reset(token)


class LogFormatter(JsonFormatter):
    def __init__(self) -> None:
        field_names = {"levelname": "level", "name": "logger", "exc_info": "exception"}
        super().__init__("%(levelname)s %(name)s %(message)s", rename_fields=field_names, timestamp="time")

    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        super().add_fields(log_data, record, message_dict)
        log_data.pop("settings", None)  # kopf attaches all of its settings to each record.
        if key := _current_key.get():
            log_data.update(kind=key.kind, namespace=key.namespace, name=key.name)

    def formatException(self, ei: Any) -> Any:  # noqa: N802
        frames = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in traceback.extract_tb(ei[2])]
        return {"type": ei[0].__name__, "frames": frames}


def configure_logging(level: str) -> None:
    """Apply `level` to stateshift's loggers only, because the AWS SDK logs whole states at the debug level."""
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("stateshift").setLevel(level.upper())
    for logger_name in ("urllib3", "kopf._core.reactor.running"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    sys.excepthook = log_uncaught_exception


def log_uncaught_exception(*exc_info: Any) -> None:
    logging.getLogger("stateshift").critical("An exception was not caught.", exc_info=exc_info)
