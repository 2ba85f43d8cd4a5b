"""Terminal output. Results go to stdout; progress, prompts and errors go to stderr.

Addresses and ids come from state, which is untrusted, so all text passes through `escape_control_characters`.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import NamedTuple

import click

Color = str | None

_COLUMN_GAP = "  "
_MAX_COLUMN_WIDTH = 100  # A longer value misaligns only its own row.


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILURE = 1
    PARTIAL = 2


class TableRow(NamedTuple):
    cells: Sequence[str | None]
    first_cell_color: Color = None
    note: str | None = None
    """Printed on its own line below the row."""


def escape_control_characters(text: str, keep: str = "") -> str:
    """Replace each non-printable character that is not in `keep` with its escape sequence."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def format_timestamp(timestamp: datetime) -> str:
    """Return `timestamp` in the RFC 3339 format that `restore.before` accepts."""
    return f"{timestamp.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


class Console:
    """Stdout or stderr, with its terminal capabilities."""

    def __init__(self, *, err: bool = False) -> None:
        self._is_stderr = err
        self.is_terminal = (sys.stderr if err else sys.stdout).isatty() and os.environ.get("TERM") != "dumb"
        self._width = shutil.get_terminal_size().columns if self.is_terminal else sys.maxsize
        self._has_color = self.is_terminal and not os.environ.get("NO_COLOR")

    def colorize(self, text: str, color: Color = None, *, bold: bool = False, dim: bool = False) -> str:
        """Escape `text`, and style it if the stream supports color."""
        text = escape_control_characters(text)
        if self._has_color and (color or bold or dim):
            return click.style(text, fg=color, bold=bold or None, dim=dim or None)
        return text

    def write(self, lines: Iterable[str]) -> None:
        """Print `lines`. The caller must have passed them through `colorize` or `escape_control_characters`."""
        click.echo("".join(f"{line}\n" for line in lines), nl=False, err=self._is_stderr, color=True)

    def set_status_line(self, text: str) -> None:
        """Replace the unterminated last line. Do nothing if the stream is not a terminal."""
        if self.is_terminal:
            line = self.colorize(escape_control_characters(text)[: self._width - 1], dim=True)
            click.echo(f"\r\x1b[K{line}", nl=False, err=self._is_stderr)

    def format_table(self, header: Sequence[str], rows: Sequence[TableRow]) -> Iterator[str]:
        """Yield a table without truncating any value. If the terminal is too narrow, yield one line per value."""
        cells = [[escape_control_characters(cell or "-") for cell in row.cells] for row in rows]
        max_lengths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
        widths = [min(length, _MAX_COLUMN_WIDTH) for length in max_lengths]
        indent = " " * (widths[0] + 2 * len(_COLUMN_GAP))
        fits_terminal = sum(max_lengths) + len(_COLUMN_GAP) * len(max_lengths) <= self._width
        if fits_terminal:
            yield _COLUMN_GAP + self.colorize(_COLUMN_GAP.join(map(str.ljust, header, widths)).rstrip(), dim=True)
        for row, (first_cell, *remaining_cells) in zip(rows, cells, strict=True):
            prefix = _COLUMN_GAP + self.colorize(first_cell.ljust(widths[0]), row.first_cell_color) + _COLUMN_GAP
            if fits_terminal:
                yield prefix + _COLUMN_GAP.join(map(str.ljust, remaining_cells, widths[1:])).rstrip()
            else:
                label_width = max(map(len, header[1:]))
                for label, cell in zip(header[1:], remaining_cells, strict=True):
                    if cell != "-":
                        yield f"{prefix}{self.colorize(label.lower().ljust(label_width), dim=True)} {cell}"
                        prefix = indent
            if row.note:
                yield indent + self.colorize(row.note, "yellow")


def print_note(message: str) -> None:
    Console(err=True).write([escape_control_characters(message)])


def print_error(reason: str, message: str) -> None:
    console = Console(err=True)
    console.write([f"{console.colorize(reason, 'red', bold=True)}: {escape_control_characters(message)}"])


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


def is_interactive() -> bool:
    """Return whether a user can see a prompt on stderr and answer it on stdin."""
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(prompt: str) -> bool:
    try:
        return click.confirm(escape_control_characters(prompt), err=True)
    except click.Abort:
        print_note("")
        return False
