"""Progress output for tasks that must not be interrupted.

A task runs in a worker thread. A blocked pager, a closed pipe or a signal then affects only the main thread,
which holds no lock.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from queue import Empty, SimpleQueue

from stateshift.api.reasons import Step
from stateshift.cli.output.run_printer import RunPrinter
from stateshift.cli.terminal import Color, Console, escape_control_characters
from stateshift.core.concurrency import run_in_background
from stateshift.executor.attempt import RunHooks
from stateshift.executor.record import Record
from stateshift.executor.result import RunResult, build_plan_status

_DEFERRED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REFRESH_SECONDS = 0.5


class StepPrinter:
    """Prints each progress message of a run once, above a status line with the elapsed time."""

    def __init__(self) -> None:
        self._console = Console(err=True)
        self._printed_lines: set[str] = set()
        self._start_time = time.monotonic()
        self._status_suffix = ""

    def print_step(self, step: str) -> None:
        self._print_once("done", "green", step)

    def print_wait(self, reason: str, message: str) -> None:
        self._print_once("wait", "yellow", f"{reason}: {message}")

    def set_operation_count(self, ended_count: int, total_count: int) -> None:
        if ended_count:
            self._status_suffix = f", {ended_count} of {total_count} operations ended"
            if not self._console.is_terminal:
                self._print_once("....", None, self._status_suffix.removeprefix(", "))

    def refresh_status_line(self) -> None:
        self._console.set_status_line(f"  ....  {time.monotonic() - self._start_time:.0f} s{self._status_suffix}")

    def clear_status_line(self) -> None:
        self._console.set_status_line("")

    def _print_once(self, label: str, color: Color, text: str) -> None:
        line = f"  {self._console.colorize(label, color)}  {escape_control_characters(text)}"
        if line not in self._printed_lines:
            self._printed_lines.add(line)
            self.clear_status_line()
            self._console.write([line])


class ProgressMonitor:
    """Runs a task in a worker thread, and prints the task's progress from the main thread."""

    def __init__(self, printer: RunPrinter, cancel_event: threading.Event) -> None:
        self.hooks = RunHooks(self._enqueue_progress, cancel_event)
        self._printer = printer
        self._step_printer = StepPrinter()
        self._print_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the queue.

    def enqueue_wait(self, reason: str, message: str) -> None:
        self._print_queue.put(partial(self._step_printer.print_wait, reason, message))

    def run_task(self, task: Callable[[], RunResult]) -> RunResult:
        """Return the result of `task`. While it runs, a termination signal only sets `cancel_event`."""
        with self._defer_signals(), ThreadPoolExecutor(1) as pool:
            future = pool.submit(task)
            future.add_done_callback(lambda _: self._print_queue.put(None))
            while print_update := self._get_next_update():
                print_update()
        self._step_printer.clear_status_line()
        return future.result()

    def _enqueue_progress(self, record: Record, step: Step | None) -> None:
        self._print_queue.put(partial(self._print_progress, record, step))

    def _get_next_update(self) -> Callable[[], None] | None:
        try:
            return self._print_queue.get(timeout=_REFRESH_SECONDS)
        except Empty:
            return self._step_printer.refresh_status_line

    def _print_progress(self, record: Record, step: Step | None) -> None:
        assert record.commit
        plan = record.commit.plan
        if step is Step.PLANNED:
            self._step_printer.clear_status_line()
            self._printer.print_plan(record.run, build_plan_status(plan, record.progress))
        ended_count = sum(bool(progress.outcome) for progress in record.progress.values())
        self._step_printer.set_operation_count(ended_count, len(plan.operations))
        if step:
            self._step_printer.print_step(step)

    @contextmanager
    def _defer_signals(self) -> Iterator[None]:
        def request_cancellation(*_: object) -> None:
            if not self.hooks.cancel_event.is_set():
                self.hooks.cancel_event.set()
                self.enqueue_wait("Stopping", "the writes in flight finish first.")

        # An ignored signal, such as SIGHUP under nohup, stays ignored.
        numbers = [number for number in _DEFERRED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        previous_handlers = {number: signal.signal(number, request_cancellation) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)


def show_elapsed_time() -> AbstractContextManager[None]:
    """Show the elapsed time during a read-only task, which a signal may safely interrupt."""

    def refresh_until_stopped(stop_event: threading.Event) -> None:
        step_printer = StepPrinter()
        while not stop_event.wait(_REFRESH_SECONDS):
            step_printer.refresh_status_line()
        step_printer.clear_status_line()

    return run_in_background(refresh_until_stopped)
