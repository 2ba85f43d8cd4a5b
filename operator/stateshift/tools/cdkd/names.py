"""Stack names such as `App/eu-west-1`. A stack's name is also its key prefix in the store."""

import re

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.tools.common.object_backend import require_inside_prefix

JOURNAL_FILE = "rollback-journal.json"

_STACK_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.~-]*(/[a-z0-9]+(-[a-z0-9]+)*)?")


def normalize_stack_name(stack: str, default_region: str) -> str:
    require_inside_prefix(stack)
    if not _STACK_NAME.fullmatch(stack):
        message = f"{stack!r} is not a cdkd stack. Write its physical name, as `App` or `App/eu-west-1`."
        raise TerminalError(Reason.INVALID_STACK, message)
    return stack if "/" in stack else f"{stack}/{default_region}"


def split_stack_name(stack: str) -> tuple[str, str]:
    """Return the stack's physical name and its region."""
    name, _, region = stack.partition("/")
    return name, region
