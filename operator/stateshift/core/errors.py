"""The errors that stop a run, classified by whether a retry can succeed.

A message names the object, the value found and the next step. It never contains an attribute's value.
"""

from stateshift.api.reasons import Reason
from stateshift.core.changes import Plan


class RunError(Exception):
    def __init__(self, reason: Reason, message: str, plan: Plan | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.plan = plan


class RetryableError(RunError):
    """The same request may succeed later."""


class TerminalError(RunError):
    """The request cannot succeed until a person changes something."""


class ConflictError(RetryableError):
    """The precondition of a conditional write failed."""

    def __init__(self, uri: str) -> None:
        super().__init__(Reason.STATE_CHANGED, f"{uri} changed after it was read. The run will read it again.")
        self.uri = uri
