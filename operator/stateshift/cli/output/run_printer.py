"""Printing of a run's plan and result as text or JSON, and the command's exit code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from stateshift.api.reasons import Reason
from stateshift.api.status import PlannedChange, PlanStatus
from stateshift.cli import terminal
from stateshift.cli.terminal import Color, Console, ExitCode, TableRow, escape_control_characters
from stateshift.core.changes import RunId
from stateshift.executor.result import RunPhase, RunResult, build_plan_status, describe_deployment
from stateshift.tools.pulumi.urns import Urn, is_urn


@dataclass(frozen=True)
class RunView:
    """The printable status of a run, built from a `RunResult` or from a resource's status."""

    run: RunId
    reason: str
    message: str
    exit_code: ExitCode
    plan: PlanStatus | None = None
    steps: tuple[str, ...] = ()
    is_deployed: bool | None = None
    """Whether a deploy has cleared the run's destroy guards. None if the run has no guards or is not Ready."""
    deployment_message: str = ""

    @classmethod
    def from_result(cls, result: RunResult) -> Self:
        exit_code = ExitCode.SUCCESS if result.phase is RunPhase.SUCCEEDED else ExitCode.FAILURE
        if result.reason in (Reason.PARTIAL, Reason.ABANDONED) or (result.is_committed and result.is_open):
            exit_code = ExitCode.PARTIAL
        plan = build_plan_status(result.plan, result.progress) if result.plan else None
        message = result.message + (f" {format_resume_hint(result.run)}" if result.reason is Reason.RUNNING else "")
        deployment = result.is_deployed, describe_deployment(result)
        return cls(result.run, result.reason, message, exit_code, plan, tuple(result.steps), *deployment)

    def as_success(self) -> Self:
        """Return a copy with exit code 0, for a command that succeeded although the run is not applied."""
        return replace(self, exit_code=ExitCode.SUCCESS)

    def to_json(self) -> dict[str, Any]:
        return {
            **serialize_run_id(self.run),
            "ready": self.reason == Reason.APPLIED,
            "deployed": self.is_deployed,
            "reason": self.reason,
            "message": self.message,
            "steps": self.steps,
            "plan": self.plan and self.plan.model_dump(mode="json", exclude_none=True),
        }


class RunPrinter:
    """Prints text as results arrive, or one JSON document in `finish_output`."""

    def __init__(self, output_format: str) -> None:
        self._is_json = output_format == "json"
        self._views: dict[RunId, RunView] = {}
        self._printed_plans: dict[RunId, PlanStatus] = {}

    def print_plan(self, run: RunId, plan: PlanStatus) -> None:
        """Print `plan` once. On later calls, print only its operations, if their outcomes have changed."""
        if self._is_json:
            return
        console, printed_plan = Console(), self._printed_plans.get(run)
        if printed_plan is None or printed_plan.id != plan.id:
            console.write(format_plan(console, str(run), plan))
        elif printed_plan.operations != plan.operations:
            console.write([*format_operations(console, plan), ""])
        self._printed_plans[run] = plan

    def request_approval(self, run: RunId, plan: PlanStatus) -> str | None:
        """Prompt for approval of `plan`. Return None if it is approved, and otherwise the rejection message."""
        self.print_plan(run, plan)
        if not terminal.is_interactive():
            return f"Plan {plan.id} needs approval, and there is no terminal. Review the plan, then pass --yes."
        if self._is_json or not Console().is_terminal:  # The user must see the plan even if stdout is redirected.
            console = Console(err=True)
            console.write(format_plan(console, str(run), plan))
        return None if terminal.confirm(f"Run plan {plan.id}?") else "The plan was declined."

    def print_result(self, view: RunView, *, show_plan: bool = True, show_deployed: bool = False) -> None:
        """Print `view`. It replaces any earlier result of the same run in the JSON output and the exit code."""
        self._views[view.run] = view
        if self._is_json:
            return
        if view.plan and show_plan:
            self.print_plan(view.run, view.plan)
        console = Console(err=view.exit_code is not ExitCode.SUCCESS)
        color = "red" if view.exit_code else "green" if view.reason == Reason.APPLIED else "yellow"
        message = view.message.removeprefix(f"{view.reason}: ")
        if str(view.run) not in message:
            message = f"{view.run}: {message}"
        if show_deployed and view.is_deployed is not None:
            message += f" {'Deployed' if view.is_deployed else 'Not deployed'}. {view.deployment_message}"
        console.write([f"{console.colorize(view.reason, color, bold=True)}: {escape_control_characters(message)}"])

    def print_final_result(self, view: RunView, *, show_plan: bool = True, show_deployed: bool = False) -> ExitCode:
        self.print_result(view, show_plan=show_plan, show_deployed=show_deployed)
        return self.finish_output()

    def finish_output(self) -> ExitCode:
        """Print the JSON document if that format was requested. Return the highest exit code of all results."""
        if self._is_json:
            terminal.print_json({"runs": [view.to_json() for view in self._views.values()]})
        return max((view.exit_code for view in self._views.values()), default=ExitCode.SUCCESS)


def serialize_run_id(run: RunId) -> dict[str, str]:
    return {"kind": run.kind, "namespace": run.namespace, "name": run.name}


def format_resume_hint(run: RunId) -> str:
    return f"If no worker is active, run `stateshift resume {run.namespace}/{run.name}`."


_COLORS = {"Rename": "cyan", "Move": "blue", "Forget": "red", "Add": "green", "DropCopy": "yellow", "Update": "cyan"}


def format_plan(console: Console, title: str, plan: PlanStatus) -> Iterator[str]:
    counts = plan.counts
    yield console.colorize(title, bold=True) + escape_control_characters(f": {plan.summary} (plan {plan.id})")
    yield from _format_changes(console, plan.changes)
    yield from _format_omitted_count(counts.changes - len(plan.changes))
    yield from format_operations(console, plan)
    yield from format_section(console, "Also", plan.effects, total=counts.effects)
    yield from format_section(console, "Dropped references", plan.dropped_references, total=counts.dropped_references)
    yield from format_section(console, "Skipped", plan.skipped, total=counts.skipped)
    yield from format_section(console, "Warnings", plan.warnings, "yellow", total=counts.warnings)
    yield from _format_hints(console, plan.hints)
    yield ""


def format_operations(console: Console, plan: PlanStatus) -> Iterator[str]:
    header = ("ACTION", "RESOURCE", "TYPE", "ID", *(["OUTCOME"] if plan.counts.operations_ended else []))
    rows = []
    for operation in plan.operations:
        cells = (operation.action, operation.address, operation.type, operation.id, operation.outcome)
        color = "red" if "delete" in operation.action.lower() else "cyan"
        rows.append(TableRow(cells[: len(header)], color, operation.note))
    if rows:
        yield from ("", *console.format_table(header, rows))
        yield from _format_omitted_count(plan.counts.operations - len(rows))


def format_section(
    console: Console, heading: str, items: Sequence[str], color: Color = None, total: int = 0
) -> Iterator[str]:
    """Yield a bulleted list. `total` is its length before truncation. An indented item continues the previous one."""
    if items or total:
        yield from ("", console.colorize(f"{heading}:", color, bold=True))
        yield from (f"  {' ' if item.startswith(' ') else '-'} {escape_control_characters(item)}" for item in items)
        yield from _format_omitted_count(total - len(items))


def _format_changes(console: Console, changes: Sequence[PlannedChange]) -> Iterator[str]:
    rows_by_heading = defaultdict(list)
    header = ("ACTION", "FROM", "TO", "TYPE", "ID", *(["GUARD"] if any(change.guard for change in changes) else []))
    for change in changes:
        source, destination = change.from_stack or change.to_stack, change.to_stack or change.from_stack
        heading = f"In {source}:" if source == destination else f"From {source} to {destination}:"
        addresses = _shorten_address(change.from_, change.to), _shorten_address(change.to, change.from_)
        cells = (change.action, *addresses, change.type, change.id, change.guard)
        rows_by_heading[heading].append(TableRow(cells[: len(header)], _COLORS[change.action]))
    for heading, rows in rows_by_heading.items():
        yield from ("", console.colorize(heading, bold=True), *console.format_table(header, rows))


def _shorten_address(address: str | None, counterpart: str | None) -> str | None:
    """Reduce a URN to its name, since the table shows the stack and type. Keep the qualified type if it changes."""
    urn, other_urn = (Urn.parse(text) if text and is_urn(text) else None for text in (address, counterpart))
    if urn is None:
        return address
    has_new_type = other_urn and other_urn.qualified_type != urn.qualified_type
    return f"{urn.qualified_type}::{urn.name}" if has_new_type else urn.name


def _format_hints(console: Console, hints: Sequence[str]) -> Iterator[str]:
    """Yield `hints` without indentation or wrapping, so that the user can copy them verbatim."""
    if hints:
        yield from ("", console.colorize("To paste:", bold=True))
    for hint in hints:
        text = escape_control_characters(hint, keep="\n\t").rstrip("\n")
        yield f"\n{text}" if "\n" in text else text


def _format_omitted_count(count: int) -> Iterator[str]:
    if count > 0:
        yield f"  and {count:,} more, omitted to limit the size of status. `stateshift plan -f` lists all items."
