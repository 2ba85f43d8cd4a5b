"""`RunClient`: the operations on a single run that the local and cluster clients share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from pydantic import ValidationError

from stateshift.api.kinds import RunResource, format_validation_error
from stateshift.api.reasons import Reason
from stateshift.api.rollback import StateRollback
from stateshift.cli import terminal
from stateshift.cli.clients.local_runner import LocalRunner
from stateshift.cli.manifests import generate_name
from stateshift.cli.options import CommonOptions, RunName
from stateshift.cli.output.run_printer import RunPrinter, RunView, format_section
from stateshift.cli.terminal import Console, ExitCode
from stateshift.core.changes import RunId
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.text import format_list
from stateshift.executor.recovery import AbandonPreview, abandon_run, preview_abandon
from stateshift.executor.result import RunResult
from stateshift.jobs.failed_deploy import list_stacks_with_journal
from stateshift.jobs.history import find_record
from stateshift.jobs.runner import Runner
from stateshift.jobs.store_factory import StoreClient

T = TypeVar("T")


class RunClient(ABC):
    """Implements the commands on one run. Each prints its result and returns the exit code, or raises `RunError`."""

    def __init__(self, options: CommonOptions, namespace: str) -> None:
        self._options = options
        self._namespace = namespace
        self._printer = RunPrinter(options.output_format)
        self._runner = LocalRunner(self._printer, options)

    @abstractmethod
    def get_store(self, run_name: RunName | None = None) -> StoreClient:
        """Return the store that `--store` names, else the store of `run_name`, else the only store."""

    @abstractmethod
    def show_status(self, run_name: RunName) -> ExitCode: ...

    @abstractmethod
    def approve_run(self, run_name: RunName) -> ExitCode: ...

    @abstractmethod
    def _submit_run(self, resource: RunResource) -> ExitCode:
        """Show the plan, prompt for approval and wait for the run. A declined run must leave nothing stored."""

    @abstractmethod
    def _notify_run_closed(self, run: RunId) -> None:
        """Notify the operator, if there is one, that this process has closed `run`."""

    def undo_run(self, run_name: RunName) -> ExitCode:
        undo = {"name": run_name.name} | ({"kind": run_name.kinds[0]} if len(run_name.kinds) == 1 else {})
        return self._create_rollback(self.get_store(run_name), f"undo-{run_name.name}-", {"undo": undo})

    def revert_failed_deploy(self, stack: str | None, fields: Mapping[str, object]) -> ExitCode:
        store = self.get_store()
        stack = _find_stack_with_journal(store) if stack is None else stack
        label = re.sub(r"[^a-z0-9]+", "-", stack.partition("/")[0].lower())
        return self._create_rollback(store, f"rollback-{label}-", {"failedDeploy": {"stack": stack, **fields}})

    def resume_run(self, run_name: RunName) -> ExitCode:
        store, run = self._find_run(run_name)
        result = self._execute_locally(store, lambda runner: runner.resume(store.name, run))
        return self._printer.print_final_result(RunView.from_result(result))

    def abandon_run(self, run_name: RunName) -> ExitCode:
        store, run = self._find_run(run_name)
        _print_abandon_preview(preview_abandon(store.create_state_set(), run))
        if not self._options.auto_approve:
            _require_abandon_confirmation(run)
        result = self._execute_locally(store, lambda _: _try_abandon(store, run))
        view = RunView.from_result(result)
        is_closed = result.attempt > 0 or result.reason in (Reason.ABANDONED, Reason.APPLIED)
        return self._printer.print_final_result(view.as_success() if is_closed else view, show_plan=False)

    def remove_guards(self, run_name: RunName, *, interlock: bool) -> ExitCode:
        store, run = self._find_run(run_name)
        result = self._execute_locally(store, lambda runner: runner.unguard(store.name, run, interlock=interlock))
        if result.is_open is not False or not result.state_versions or result.active_guard_count:
            return self._printer.print_final_result(RunView.from_result(result))
        entries = "destroy guards or interlock entries" if interlock else "destroy guards"
        terminal.print_note(f"The state {'now has' if result.attempt else 'has'} no {entries} of {run}.")
        return self._printer.print_final_result(RunView.from_result(result).as_success(), show_plan=False)

    def _list_run_ids(self, run_name: RunName) -> list[RunId]:
        return [RunId(kind, self._namespace, run_name.name) for kind in run_name.kinds]

    def _find_run(self, run_name: RunName) -> tuple[StoreClient, RunId]:
        store = self.get_store(run_name)
        return store, find_record(store.create_state_set(), self._list_run_ids(run_name)).run

    def _execute_locally(self, store: StoreClient, action: Callable[[Runner], RunResult]) -> RunResult:
        result = self._runner.run_with_retry(store.resolver, action)
        if result.is_committed and result.is_open is False:
            self._notify_run_closed(result.run)
        return result

    def _create_rollback(self, store: StoreClient, name_prefix: str, spec_fields: Mapping[str, object]) -> ExitCode:
        metadata = {"name": generate_name(name_prefix), "namespace": self._namespace}
        spec = {"storeRef": {"name": store.name}, "approval": "Manual", **spec_fields}
        try:
            rollback = StateRollback.model_validate({"metadata": metadata, "spec": spec})
        except ValidationError as error:
            raise TerminalError(
                Reason.INVALID_SPEC, f"The arguments make an invalid StateRollback: {format_validation_error(error)}."
            ) from None
        return self._submit_run(rollback)


def get_unique_match(run_name: RunName, matches: Sequence[T]) -> T | None:
    """Return the only item of `matches`, or None. Raise `Ambiguous` if `run_name` matches both kinds."""
    if len(matches) > 1:
        qualified_names = " or ".join(f"{kind}/{run_name.name}" for kind in run_name.kinds)
        raise TerminalError(Reason.AMBIGUOUS, f"Two resources are named {run_name.name}. Write {qualified_names}.")
    return matches[0] if matches else None


def _find_stack_with_journal(store: StoreClient) -> str:
    stacks = list_stacks_with_journal(store)
    if not stacks:
        message = f"No stack of StateStore {store.name} has a rollback journal, so there is no failed deploy to revert."
        raise TerminalError(Reason.NOTHING_TO_REVERT, message)
    if len(stacks) > 1:
        raise TerminalError(
            Reason.AMBIGUOUS,
            f"These stacks have a failed deploy: {format_list(stacks, 100)}. Name one: `stateshift rollback STACK`.",
        )
    return stacks[0]


def _print_abandon_preview(preview: AbandonPreview) -> None:
    console, record = Console(err=True), preview.record
    title, open_time = console.colorize(str(record.run), bold=True), terminal.format_timestamp(record.opened_at)
    warning = "Tracked twice, so either stack's deploy could destroy the object. Undo the run before any deploy"
    console.write([f"{title} has been open since {open_time}.{'' if record.commit else ' It has written no state.'}"])
    console.write(format_section(console, "Object locations", preview.resource_locations))
    console.write(format_section(console, "Locks to release", preview.lock_uris))
    console.write([*format_section(console, warning, preview.duplicates, "red"), ""])


def _require_abandon_confirmation(run: RunId) -> None:
    if not terminal.is_interactive():
        raise TerminalError(Reason.AWAITING_APPROVAL, f"There is no terminal. To abandon {run}, pass --yes.")
    if not terminal.confirm(f"Abandon {run}?"):
        raise TerminalError(Reason.AWAITING_APPROVAL, f"{run} is still open. Nothing has been written.")


def _try_abandon(store: StoreClient, run: RunId) -> RunResult:
    try:
        return abandon_run(store.create_state_set(), run)
    except RunError as error:
        return RunResult.from_error(run, error)
