"""Reading of YAML and JSON files, with size limits and with source locations for error messages."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.reader import ReaderError

from stateshift.api.reasons import Reason
from stateshift.cli.options import MANIFEST_SUFFIXES
from stateshift.core.errors import TerminalError

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000  # Per file, with aliases expanded.

_BYTES_PER_VALUE = 64  # A long string counts as several values, so that aliases cannot multiply it without limit.


@dataclass(frozen=True)
class Document:
    file: str
    node: yaml.Node

    def get_child(self, key: str | int) -> "Document | None":
        entry = self._find_entry(key)
        return Document(self.file, entry[1]) if entry else None

    def get_text(self, key: str) -> str:
        """Return the source text of the scalar at `key`, or an empty string."""
        child = self.get_child(key)
        return child.node.value if child and isinstance(child.node, yaml.ScalarNode) else ""

    def list_items(self) -> list["Document"]:
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else ()
        return [Document(self.file, node) for node in nodes]

    def get_location(self, path: Sequence[str | int] = ()) -> str:
        """Return `file:line` for the longest prefix of `path` that exists."""
        entry = self._find_entry(path[0]) if path else None
        if entry is None:
            return _format_location(self.file, self.node.start_mark)
        key, value = entry
        child = Document(self.file, value)
        return (
            child.get_location(path[1:])
            if path[1:] and child._find_entry(path[1])
            else _format_location(self.file, key.start_mark)
        )

    def to_python(self) -> Any:
        """Construct the value. Null fields are omitted, as the API server omits them."""
        try:
            _require_unique_keys(self.file, self.node)
            return _remove_nulls(SafeConstructor().construct_document(self.node))
        except yaml.MarkedYAMLError as error:
            raise _create_syntax_error(self.file, error) from None
        except RecursionError:
            raise _create_depth_error(self.get_location()) from None
        except (
            ValueError,
            LookupError,
            AttributeError,
            OverflowError,
        ):  # PyYAML raises these for 2026-13-45 or `!!int x`.
            message = f"{self.get_location()}: this document has an invalid date or number. Correct or quote the value."
            raise TerminalError(Reason.INVALID_INPUT, message) from None

    def _find_entry(self, key: str | int) -> tuple[yaml.Node, yaml.Node] | None:
        if isinstance(self.node, yaml.MappingNode):
            direct_entries = (entry for entry in self.node.value if entry[0].value == key)
            return next(direct_entries, None) or next(
                filter(None, (base._find_entry(key) for base in self._list_merge_sources())), None
            )
        if isinstance(self.node, yaml.SequenceNode) and isinstance(key, int) and key < len(self.node.value):
            return self.node.value[key], self.node.value[key]
        return None

    def _list_merge_sources(self) -> Iterator["Document"]:
        """Yield the mappings that the merge key `<<` includes."""
        for key, value in self.node.value:
            if key.tag == "tag:yaml.org,2002:merge":
                yield from Document(self.file, value).list_items() or [Document(self.file, value)]


def read_file(path: str | Path, max_bytes: int) -> bytes:
    """Read `path`, or stdin for `-`. Return at most `max_bytes + 1` bytes, so the caller can reject a larger file."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(max_bytes + 1)
        with Path(path).open("rb") as stream:
            return stream.read(max_bytes + 1)
    except OSError as error:
        raise _create_read_error(path, error) from None


def read_documents(paths: Iterable[str]) -> Iterator[Document]:
    """Yield the documents of each file, of each directory tree in natural order, and for `-` of standard input."""
    for path in paths:
        if path == "-":
            yield from parse_documents("stdin", read_file(path, MAX_BYTES))
            continue
        try:
            files = list(_walk_directory(Path(path), set())) if Path(path).is_dir() else [Path(path)]
        except OSError as error:
            raise _create_read_error(path, error) from None
        for file in files:
            yield from parse_documents(str(file), read_file(file, MAX_BYTES))


def parse_documents(file: str, content: bytes) -> Iterator[Document]:
    if len(content) > MAX_BYTES:
        raise TerminalError(
            Reason.LIMIT_EXCEEDED, f"{file} exceeds the limit of {MAX_BYTES >> 20} MiB. Split the file."
        )
    if not content.strip():  # Ignoring it would let `status -f` succeed for a manifest that was never read.
        raise TerminalError(Reason.INVALID_INPUT, f"{file} is empty. Check the program that wrote it, or omit it.")
    composer = _BoundedComposer(file, content)
    try:
        while composer.check_node():
            if node := composer.get_node():
                yield Document(file, node)
    except yaml.MarkedYAMLError as error:
        raise _create_syntax_error(file, error) from None
    except ReaderError as error:
        message = f"{file} is not text at byte {error.position} ({error.reason}). Save it as UTF-8."
        raise TerminalError(Reason.INVALID_INPUT, message) from None


class _BoundedComposer(Composer, yaml.CSafeLoader):
    """libyaml's parser under PyYAML's composer, since the composer written in C has no limit on depth."""

    def __init__(self, file: str, content: bytes) -> None:
        yaml.CSafeLoader.__init__(self, content)
        Composer.__init__(self)
        self._file = file
        self._depth = 0
        self._value_count = 0
        self._anchor_sizes: dict[str, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event, start_count = self.peek_event(), self._value_count
        assert isinstance(event, yaml.NodeEvent)
        is_alias = isinstance(event, yaml.AliasEvent)
        self._value_count += 1 + len(getattr(event, "value", "")) // _BYTES_PER_VALUE
        if is_alias and event.anchor and event.anchor in self.anchors:  # An anchor without a size is recursive.
            self._value_count += self._anchor_sizes.get(event.anchor, MAX_VALUES)
        if self._value_count > MAX_VALUES:
            raise TerminalError(
                Reason.LIMIT_EXCEEDED,
                f"{_format_location(self._file, event.start_mark)}: with aliases expanded, the file contains more than "
                f"the limit of {MAX_VALUES:,} values. Split the file, or remove the aliases.",
            )
        if self._depth == MAX_DEPTH:
            raise _create_depth_error(_format_location(self._file, event.start_mark))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor and not is_alias:
            self._anchor_sizes[event.anchor] = self._value_count - start_count
        return node


def _create_read_error(path: str | Path, error: OSError) -> TerminalError:
    return TerminalError(Reason.INVALID_INPUT, f"Cannot read {error.filename or path}: {error.strerror}.")


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the manifest files under `directory`, skipping hidden subdirectories such as `.git` and `.terraform`."""
    if (resolved_path := directory.resolve()) in visited:  # A symbolic link can form a cycle.
        return
    visited.add(resolved_path)
    for path in sorted(directory.iterdir(), key=_get_natural_sort_key):
        if not path.is_dir():
            if path.suffix.lower() in MANIFEST_SUFFIXES:
                yield path
        elif not path.name.startswith("."):
            yield from _walk_directory(path, visited)


def _get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Compare digit sequences as numbers, so that `9-a.yaml` precedes `10-b.yaml`."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _require_unique_keys(file: str, node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _require_unique_keys(file, item)
    elif isinstance(node, yaml.MappingNode):
        key_nodes: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and (first := key_nodes.setdefault(key.value, key)) is not key:
                raise TerminalError(
                    Reason.INVALID_INPUT,
                    f"{_format_location(file, key.start_mark)}: `{key.value}` is given twice, first on line "
                    f"{first.start_mark.line + 1}. Remove one, or add the missing `-` or `---`.",
                )
            _require_unique_keys(file, value)


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def _format_location(file: str, mark: Any) -> str:
    return f"{file}:{mark.line + 1}" if mark else file


def _create_syntax_error(file: str, error: yaml.MarkedYAMLError) -> TerminalError:
    details = ", ".join(filter(None, (error.context, error.problem)))
    return TerminalError(
        Reason.INVALID_INPUT, f"{_format_location(file, error.problem_mark)}: this is not valid YAML: {details}."
    )


def _create_depth_error(location: str) -> TerminalError:
    return TerminalError(
        Reason.LIMIT_EXCEEDED, f"{location}: nested deeper than the limit of {MAX_DEPTH} levels. Reduce the nesting."
    )
