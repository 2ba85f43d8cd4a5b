"""FQNs, the file names of a stage, and the `Change.attribute_changes` that accompany a change of FQN."""

from collections.abc import Iterable

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, StackAddress
from stateshift.core.errors import TerminalError

FILE_SUFFIX = ".json"
OUTPUT_FILE = "__stack_output__.json"
LEASE_FILE = "__lease__.json"
STORE_FORMAT_FILE = "__alchemy_store__.json"
MARKER_FILE = "stateshift-fence.json"
TEMPORARY_FQN_PREFIX = "stateshift-spare-"

_ALLOW_REPLACE_KEY = "allowReplace"
_PATH_KEY = "path"
_PIN_KEY_PREFIX = "props."

FqnPath = tuple[str, ...]
"""A row's namespaces, outermost first, and then its logical id. Any segment may contain a slash."""


def to_file_name(fqn: str) -> str:
    return fqn.replace("/", "__") + FILE_SUFFIX


def to_fqn(file_name: str) -> str:
    return file_name.removesuffix(FILE_SUFFIX).replace("__", "/")


def is_state_file(file_name: str) -> bool:
    """Return whether `file_name` is a row or the stage's output."""
    return file_name.endswith(FILE_SUFFIX) and file_name not in (LEASE_FILE, MARKER_FILE)


def split_fqn(fqn: str) -> FqnPath:
    return tuple(fqn.split("/"))


def list_selectors(path: FqnPath) -> list[str]:
    """List the FQN of `path` and of each enclosing namespace, innermost first."""
    return ["/".join(path[:depth]) for depth in range(len(path), 0, -1)]


def format_tag(address: StackAddress) -> str:
    """Return the stage and FQN that a deploy at `address` writes into the resource's tags."""
    return f"{address.stack.name}/{address.address}"


def require_storable(fqn: str) -> None:
    file_name = to_file_name(fqn)
    reserved_files = (OUTPUT_FILE, LEASE_FILE, STORE_FORMAT_FILE, MARKER_FILE)
    if file_name in reserved_files or file_name.startswith(TEMPORARY_FQN_PREFIX):
        problem = f"its file, {file_name}, is reserved"
    elif "" in split_fqn(fqn) or "\\" in fqn or not fqn.isprintable():
        problem = "it has an empty segment, a backslash or a control character"
    elif to_fqn(file_name) != fqn:
        problem = f"Alchemy would read it back as {to_fqn(file_name)!r}, and delete the resource as an orphan"
    else:
        return
    raise TerminalError(Reason.INVALID_ADDRESS, f"{fqn!r} cannot be an FQN: {problem}. Choose another id.")


def encode_attribute_changes(
    old_path: FqnPath, new_path: FqnPath, pins: Iterable[str] = (), *, allow_replace: bool = False
) -> dict[str, tuple[str | None, str | None]]:
    changes: dict[str, tuple[str | None, str | None]] = {_PIN_KEY_PREFIX + pin: (None, f"attr.{pin}") for pin in pins}
    if any("/" in segment for segment in (*old_path, *new_path)):
        changes[_PATH_KEY] = (msgspec.json.encode(old_path).decode(), msgspec.json.encode(new_path).decode())
    if allow_replace:
        changes[_ALLOW_REPLACE_KEY] = (None, "true")
    return changes


def allows_replacement(change: Change) -> bool:
    """Return whether a move set `allowReplace`. The result is False in an undo, which keeps the instance."""
    return change.attribute_changes.get(_ALLOW_REPLACE_KEY, (None, None))[1] is not None


def get_destination_path(change: Change) -> FqnPath:
    _, path = change.attribute_changes.get(_PATH_KEY, (None, None))
    return tuple(msgspec.json.decode(path, type=list[str])) if path else split_fqn(change.destination.address)


def get_pins(change: Change) -> dict[str, bool]:
    """Map each pinned attribute to True, or to False if an undo removes the pin."""
    pins = {key: new for key, (_, new) in change.attribute_changes.items() if key.startswith(_PIN_KEY_PREFIX)}
    return {key.removeprefix(_PIN_KEY_PREFIX): new is not None for key, new in pins.items()}
