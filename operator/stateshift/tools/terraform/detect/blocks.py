"""Parsing and rendering of `moved` and `removed` blocks."""

import re
from collections.abc import Hashable
from typing import Any

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.detect.compare import get_at_path
from stateshift.detect.inputs import NestingLimitError, decode_text, parse_json
from stateshift.detect.manifest_builder import PathMove
from stateshift.tools.terraform import addresses
from stateshift.tools.terraform.addresses import Address, ModulePath

MAX_BYTES = 4 * 2**20

_INTERPOLATION = re.compile(r"\$\{(.*)\}", re.DOTALL)


def parse_blocks(body: bytes, file: str, module: ModulePath) -> tuple[list[tuple[Address, Address]], list[Address]]:
    """Return the addresses in the `moved` blocks and in the `removed` blocks, each prefixed with `module`."""
    text = decode_text(body, file, MAX_BYTES)
    is_json = file.endswith(".json")
    config = parse_json(text, JsonObject, file, "Terraform code in JSON") if is_json else _parse_hcl(text, file)
    moved_blocks = [_parse_moved(block, file, module) for block in _list_blocks(config, "moved")]
    return moved_blocks, [_parse_removed(block, file, module) for block in _list_blocks(config, "removed")]


def render_moved_block(old: str, new: str) -> str:
    return f"moved {{\n  from = {addresses.parse_address(old)}\n  to   = {addresses.parse_address(new)}\n}}\n"


def create_path_move(old: Address, new: Address) -> PathMove:
    end = -1 if old.keys[-1] is None and new.keys[-1] is None else None  # Without a key, every instance moves.
    return PathMove(str(old), str(new), _get_path(old)[:end], _get_path(new)[:end])


def is_overlapping(removed: Address, moved: Address) -> bool:
    """Return whether either address contains the other, ignoring instance keys."""
    return all(left == right for left, right in zip(_get_path(removed.config), _get_path(moved.config), strict=False))


def _get_path(address: Address) -> tuple[Hashable, ...]:
    resource = (address.resource, address.key) if address.resource else ()
    return (*(part for call in address.module for part in call), *resource)


def _parse_hcl(text: str, file: str) -> JsonObject:
    import hcl2  # Imported here, because only `convert` needs it.
    from lark import LarkError

    try:
        return hcl2.loads(text.replace("\r\n", "\n") + "\n")
    except RecursionError:
        raise NestingLimitError(file) from None
    except (LarkError, RuntimeError, ValueError) as error:
        line = getattr(error, "line", -1)  # The error's message would quote the code, which may contain a secret.
        raise TerminalError(
            Reason.INVALID_INPUT,
            f"{file}{f':{line}' if isinstance(line, int) and line > 0 else ''} cannot be read as HCL. "
            "Correct it, or copy its `moved` and `removed` blocks to a separate file.",
        ) from None


def _list_blocks(parent: Any, block_type: str) -> list[Any]:
    blocks = parent.get(block_type, [])
    return blocks if isinstance(blocks, list) else [blocks]


def _parse_moved(block: Any, file: str, module: ModulePath) -> tuple[Address, Address]:
    old, new = (_parse_argument(block, "moved", argument, file, module) for argument in ("from", "to"))
    if bool(old.resource) != bool(new.resource):
        raise TerminalError(Reason.INVALID_ADDRESS, f"{file}: {old} cannot become {new}, since only one is a module.")
    if old.resource and new.resource and old.resource[:2] != new.resource[:2]:
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"{file}: {old} would change type to become {new}, which only its provider can do. "
            "Keep that `moved` block in the code, and out of the files that you convert.",
        )
    return old, new


def _parse_removed(block: Any, file: str, module: ModulePath) -> Address:
    address = _parse_argument(block, "removed", "from", file, module)
    if not any(get_at_path(lifecycle, ("destroy",)) is False for lifecycle in _list_blocks(block, "lifecycle")):
        raise TerminalError(
            Reason.WOULD_DELETE,
            f"{file}: the `removed` block for {address} makes Terraform destroy it, and a StateRefactor only "
            "forgets. To forget it, add `lifecycle { destroy = false }`.",
        )
    return address


def _parse_argument(block: Any, block_type: str, argument: str, file: str, module: ModulePath) -> Address:
    if not isinstance(text := get_at_path(block, (argument,)), str):
        message = f"{file}: a `{block_type}` block has no address in `{argument}`. Add one."
        raise TerminalError(Reason.INVALID_INPUT, message)
    try:
        address = addresses.parse_address(match[1] if (match := _INTERPOLATION.fullmatch(text)) else text)
    except TerminalError as error:
        raise TerminalError(error.reason, f"{file}: {error.message}") from None
    return address._replace(module=module + address.module)
