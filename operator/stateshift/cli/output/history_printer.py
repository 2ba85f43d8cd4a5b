"""Printing of a store's history, as tables or as JSON."""

from collections.abc import Iterator
from typing import Any

from stateshift.api.reasons import Reason
from stateshift.cli import terminal
from stateshift.cli.output.run_printer import format_resume_hint, serialize_run_id
from stateshift.cli.terminal import Console, ExitCode, TableRow, format_timestamp
from stateshift.core.text import format_count
from stateshift.executor.result import summarize_plan
from stateshift.jobs.history import History, HistoryRun, HistoryVersion


def print_history(history: History, stack: str | None, output_format: str) -> ExitCode:
    if output_format == "json":
        runs = {"runs": list(map(_serialize_run, history.runs)), "earlierRuns": history.omitted_run_count}
        versions = list(map(_serialize_version, history.versions))
        terminal.print_json(runs | {"versions": versions, "earlierVersions": history.omitted_version_count})
    else:
        console = Console()
        console.write(_format_history(console, history, stack))
    for error in history.errors:
        terminal.print_error(error.reason, error.message)
    # The history of a store without versioning is complete, so `VersionNotFound` is not a failure.
    is_complete = all(error.reason is Reason.VERSION_NOT_FOUND for error in history.errors)
    return ExitCode.SUCCESS if is_complete else ExitCode.FAILURE


def _format_history(console: Console, history: History, stack: str | None) -> Iterator[str]:
    scope = f"on {stack}" if stack else "in this store"
    if rows := list(map(_create_run_row, history.runs)):
        yield console.colorize(f"Runs {scope}:", bold=True)
        yield from console.format_table(("OUTCOME", "RUN", "TIME", "CHANGES", "STACKS"), rows)
        yield from _format_omitted_count(history.omitted_run_count, "earlier run")
    else:
        yield console.colorize(f"No runs {scope}.")
    if rows := list(map(_create_version_row, history.versions)):
        yield from ("", console.colorize(f"Versions of {stack}:", bold=True))
        yield from console.format_table(("TIME", "VERSION", "OBJECTS", "NOTE"), rows)
        yield from _format_omitted_count(history.omitted_version_count, "earlier version")


def _create_run_row(run: HistoryRun) -> TableRow:
    record, reason = run.record, run.result.reason
    changes = summarize_plan(record.commit.plan) if record.commit else "nothing written"
    cells = (str(record.run), format_timestamp(run.timestamp), changes, ", ".join(map(str, record.stacks)))
    if record.is_open:
        return TableRow(("Open", *cells), "red", format_resume_hint(record.run))
    note = f"Undone by {record.undone_by}." if record.undone_by else None
    return TableRow((reason, *cells), "green" if reason is Reason.APPLIED else "yellow", note)


def _create_version_row(entry: HistoryVersion) -> TableRow:
    notes = (
        entry.object_count is None and entry.version.key.rpartition("/")[2],
        entry.version.is_delete_marker and "deleted",
        entry.unreadable_reason,
        entry.changed_by and f"before {entry.changed_by}",
    )
    object_count = None if entry.object_count is None else f"{entry.object_count:,}"
    note = ", ".join(text for text in notes if text)
    return TableRow((format_timestamp(entry.version.modified_at), entry.version.id, object_count, note))


def _format_omitted_count(count: int, noun: str) -> Iterator[str]:
    if count:
        yield f"  and {format_count(count, noun)}. Raise --limit to see more."


def _serialize_run(run: HistoryRun) -> dict[str, Any]:
    record = run.record
    return {
        **serialize_run_id(record.run),
        "time": format_timestamp(run.timestamp),
        "open": record.is_open,
        "reason": run.result.reason,
        "message": run.result.message,
        "changes": summarize_plan(record.commit.plan) if record.commit else None,
        "stacks": [str(stack) for stack in record.stacks],
    }


def _serialize_version(entry: HistoryVersion) -> dict[str, Any]:
    return {
        "versionId": entry.version.id,
        "key": entry.version.key,
        "time": format_timestamp(entry.version.modified_at),
        "objects": entry.object_count,
        "deleted": entry.version.is_delete_marker,
        "unreadable": entry.unreadable_reason,
        "before": entry.changed_by and str(entry.changed_by),
    }
