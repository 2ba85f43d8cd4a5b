"""The output of `detect`, and of `check` as text, Markdown or JSON."""

import re
from collections.abc import Iterable, Iterator, Sequence

import click

from stateshift.api.reasons import Reason
from stateshift.cli import terminal
from stateshift.core.changes import StackAddress
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_count
from stateshift.detect.destroy_check import CheckResult
from stateshift.detect.result import DestructiveChange, format_relative_address
from stateshift.tools.common.detector import DetectOutput

_CHECK_HINT = "Make the missing moves, revert the changes, or allow each with --allow-delete or --allow-replace."
_MAX_ROWS = 50  # A pull request comment has a maximum length.
_MARKUP_CHARACTER = re.compile(r"[\\`*_\[\]<>|&~$!#@:]")


def print_detect_output(output: DetectOutput) -> None:
    """Print the generated document to standard output, and the report to standard error."""
    click.echo(output.document, nl=False)
    result, moves = output.result, output.result.moves
    lines = [f"Proven: {format_count(len(moves), 'pair')}." if moves else "No rename or move is proven."]
    lines += (f"  {move.old} -> {format_relative_address(move.new, move.old)}" for move in moves[:_MAX_ROWS])
    if moves[_MAX_ROWS:]:
        lines.append(f"  and {len(moves) - _MAX_ROWS:,} more")
    _print_lines([*lines, *result.notes], to_stderr=True)
    for change in result.destructive_changes:
        terminal.print_error(Reason.WOULD_DELETE, str(change))
    if result.destructive_changes:
        terminal.print_note(
            "For each of those, revert the change and deploy it after the rename, or allow the deletion with "
            "--allow-delete ADDRESS (`allowDelete` in a StateRefactor with `templates`)."
        )
    for ambiguity in result.ambiguities:
        terminal.print_error(Reason.AMBIGUOUS, str(ambiguity))
    if result.ambiguities:
        _print_lines(output.ambiguity_hint.splitlines(), to_stderr=True)
    _print_lines(output.epilogue.splitlines(), to_stderr=True)
    if output.error:
        terminal.print_error(Reason.WOULD_DELETE, output.error)


def print_check_result(result: CheckResult, output_format: str) -> None:
    if output_format == "json":
        terminal.print_json(_encode_result(result))
    else:
        _print_lines(_render_markdown(result) if output_format == "markdown" else _render_text(result))


def _print_lines(lines: Iterable[str], *, to_stderr: bool = False) -> None:
    terminal.Console(err=to_stderr).write(map(terminal.escape_control_characters, lines))


def _format_summary(result: CheckResult) -> str:
    if result.prediction.blockers:
        return "The next deploy would fail before it changes anything."
    if result.refused:
        return f"The next deploy would not keep {format_count(len(result.refused), 'object')}."
    if result.prediction.errors:
        return "The next deploy cannot be checked."
    if result.prediction.is_partial:
        return "Only the objects in the partial plan were checked, and they pass. A full deploy has not been checked."
    return f"The next deploy destroys nothing{' that has not been allowed' if result.allowed else ''}."


def _list_errors(result: CheckResult) -> list[str]:
    return [*result.prediction.blockers, *result.prediction.errors]


def _needs_hint(result: CheckResult) -> bool:
    """A blocker's message has its own next steps, and no flag overrides a blocker."""
    return bool(result.refused and not result.prediction.blockers)


def _render_text(result: CheckResult) -> Iterator[str]:
    yield from map(str, result.refused)
    yield from (f"Allowed: {change}" for change in result.allowed)
    yield from (*_list_errors(result), *result.prediction.notes)
    yield f"{_format_summary(result)} {_CHECK_HINT}" if _needs_hint(result) else _format_summary(result)


def _render_markdown(result: CheckResult) -> Iterator[str]:
    yield f"### stateshift check {'passed' if result.passes else 'failed'}"
    for paragraph in (_format_summary(result), *_list_errors(result), *result.prediction.notes):
        yield from ("", _escape_markdown(paragraph))
    if result.refused:
        yield from _render_table(result.refused)
    if _needs_hint(result):
        yield from ("", _CHECK_HINT)
    if result.allowed:
        yield from ("", f"<details><summary>{format_count(len(result.allowed), 'object')} allowed</summary>")
        yield from (*_render_table(result.allowed), "", "</details>")


def _render_table(changes: Sequence[DestructiveChange]) -> Iterator[str]:
    yield from ("", "| Object | Stack | Would be | Why |", "| --- | --- | --- | --- |")
    for change in changes[:_MAX_ROWS]:
        address, stack = _format_code_span(change.address.address), _format_code_span(str(change.address.stack))
        yield f"| {address} | {stack} | {change.action} | {_escape_markdown(change.reason)} |"
    if changes[_MAX_ROWS:]:
        yield from ("", f"And {len(changes) - _MAX_ROWS:,} more, which `-o text` lists.")


def _format_code_span(text: str) -> str:
    delimiter = "`" * (1 + max(map(len, re.findall(r"`+", text)), default=0))
    padding = " " * ("`" in text)
    return delimiter + padding + text.replace("|", "\\|") + padding + delimiter


def _escape_markdown(text: str) -> str:
    """An address may contain any text. Escape all but plain phrases in backticks, and disable `@` mentions."""
    parts = re.split(r"(`[a-z_ ]+`)", text)
    parts[::2] = [_MARKUP_CHARACTER.sub(r"\\\g<0>", part).replace("@", "@&#8203;") for part in parts[::2]]
    return "".join(parts)


def _encode_result(result: CheckResult) -> JsonObject:
    def encode_address(address: StackAddress) -> JsonObject:
        return {"stack": str(address.stack), "address": address.address}

    def encode_change(change: DestructiveChange) -> JsonObject:
        partner = change.likely_match and encode_address(change.likely_match)
        fields = {"type": change.type, "fate": change.action, "reason": change.reason, "partner": partner}
        return encode_address(change.address) | fields

    changes = {"refused": list(map(encode_change, result.refused)), "allowed": list(map(encode_change, result.allowed))}
    messages = {"errors": _list_errors(result), "notes": result.prediction.notes}
    return {"passes": result.passes, "partial": result.prediction.is_partial, **changes, **messages}
