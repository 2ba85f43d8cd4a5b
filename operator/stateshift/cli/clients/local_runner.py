"""Execution of runs in this process, with approval prompts, retries and progress output."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stateshift.api.kinds import RunResource
from stateshift.api.reasons import Reason
from stateshift.cli.options import CommonOptions
from stateshift.cli.output.progress import ProgressMonitor
from stateshift.cli.output.run_printer import RunPrinter
from stateshift.executor.result import RunPhase, RunResult, build_plan_status
from stateshift.executor.state_set import ReadCache
from stateshift.jobs.ordering import PeerCatalog
from stateshift.jobs.runner import Runner
from stateshift.jobs.store_factory import ReferenceResolver


@dataclass(frozen=True)
class LocalRunner:
    printer: RunPrinter
    options: CommonOptions
    catalog: PeerCatalog | None = None
    cache: ReadCache | None = None
    cancel_event: threading.Event = field(default_factory=threading.Event)
    """Set when the process receives a termination signal."""

    def apply_resource(self, resolver: ReferenceResolver, resource: RunResource) -> RunResult:
        """Run `resource`. If its plan needs approval, prompt for it and then run only that plan."""
        result = self.run_with_retry(resolver, lambda runner: runner.apply(resource, approve=self.options.auto_approve))
        if result.reason is not Reason.AWAITING_APPROVAL or result.plan is None:
            return result
        plan = build_plan_status(result.plan)
        if approved_id := resource.spec.approved_plan:
            return _reject_plan(result, f"`approvedPlan` is {approved_id}, but the current plan is {plan.id}.")
        if self.cancel_event.is_set():
            return _reject_plan(result, "Stopped on a signal.")
        if rejection := self.printer.request_approval(result.run, plan):
            return _reject_plan(result, rejection)
        approved_resource = replace_spec_fields(resource, approved_plan=plan.id)
        result = self.run_with_retry(resolver, lambda runner: runner.apply(approved_resource))
        if result.reason is Reason.AWAITING_APPROVAL:
            return _reject_plan(result, f"The state changed after plan {plan.id} was shown. Run the command again.")
        return result

    def run_with_retry(self, resolver: ReferenceResolver, action: Callable[[Runner], RunResult]) -> RunResult:
        """Call `action` until its result is not retryable, the timeout expires or a signal arrives."""
        monitor = ProgressMonitor(self.printer, self.cancel_event)
        runner = Runner(resolver, monitor.hooks, self.cache, self.catalog)
        result = monitor.run_task(lambda: self._retry_action(action, runner, monitor))
        if not _is_retryable(result):
            return result
        cause = "on a signal" if self.cancel_event.is_set() else f"after {self.options.timeout_seconds:g} s (--timeout)"
        name = f"{result.run.namespace}/{result.run.name}"
        hint = f" The run is still open: continue it with `stateshift resume {name}`." if result.is_open else ""
        return replace(result, message=f"{result.message} Stopped waiting {cause}.{hint}")

    def _retry_action(
        self, action: Callable[[Runner], RunResult], runner: Runner, monitor: ProgressMonitor
    ) -> RunResult:
        if not _is_retryable(result := action(runner)):
            return result
        import tenacity  # Imported here, because most commands never retry.

        timeout = tenacity.stop_after_delay(self.options.timeout_seconds)
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_result(_is_retryable),
            wait=tenacity.wait_exponential(0.25, max=5) + tenacity.wait_random(0, 0.25),
            stop=timeout | tenacity.stop_when_event_set(self.cancel_event),
            sleep=tenacity.sleep_using_event(self.cancel_event),
            retry_error_callback=lambda _: None,
        ):
            if attempt.retry_state.attempt_number > 1 and not self.cancel_event.is_set():
                previous, result = result, action(runner)
                if result.is_open is None:  # An unreachable store cannot report whether the run has started.
                    result = replace(result, is_open=previous.is_open, is_committed=previous.is_committed)
            if _is_retryable(result):
                monitor.enqueue_wait(result.reason, result.message)
            attempt.retry_state.set_result(result)
        return result


def replace_spec_fields(resource: RunResource, **spec_fields: object) -> RunResource:
    return resource.model_copy(update={"spec": resource.spec.model_copy(update=spec_fields)})


def _is_retryable(result: RunResult) -> bool:
    return result.phase is RunPhase.RETRYING


def _reject_plan(result: RunResult, message: str) -> RunResult:
    return replace(result, message=f"{message} Nothing has been written.")
