"""The three kinds, and formatting of their validation errors."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from stateshift.api.refactor import StateRefactor
from stateshift.api.rollback import StateRollback
from stateshift.api.store import StateStore

RunResource = StateRefactor | StateRollback

KINDS: Mapping[str, type[StateStore | RunResource]] = {
    kind.__name__: kind for kind in (StateStore, StateRefactor, StateRollback)
}


def format_validation_error(error: ValidationError, limit: int = 5) -> str:
    """Describe the first `limit` invalid fields, without their values."""
    errors = error.errors()[:limit]
    messages = [
        f"{format_field_path(details['loc'])}: {details['msg'].removeprefix('Value error, ')}" for details in errors
    ]
    omitted_count = error.error_count() - len(messages)
    return "; ".join(messages) + (f"; and {omitted_count} more" if omitted_count else "")


def format_field_path(location: tuple[Any, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
