"""`plan`, `apply` and `status` for all the manifests in `-f`, in dependency order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import ClassVar

from stateshift.api.kinds import RunResource
from stateshift.api.reasons import Reason
from stateshift.api.refactor import StateRefactor
from stateshift.api.rollback import StateRollback
from stateshift.cli import terminal
from stateshift.cli.clients.local_resolver import LocalResolver
from stateshift.cli.clients.local_runner import LocalRunner
from stateshift.cli.manifests import Manifests, load_manifests
from stateshift.cli.options import CommonOptions
from stateshift.cli.output.progress import show_elapsed_time
from stateshift.cli.output.run_printer import RunPrinter, RunView
from stateshift.cli.terminal import ExitCode
from stateshift.core.changes import RunId
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.text import format_list
from stateshift.executor.record import Record
from stateshift.executor.result import RunResult
from stateshift.executor.state_set import ReadCache
from stateshift.jobs.ordering import Footprint, Peer, RunSummary, list_candidates
from stateshift.jobs.runner import Runner, get_run_id
from stateshift.jobs.store_factory import ReferenceResolver

_FINISHED_REASONS = (Reason.APPLIED, Reason.UNDONE, Reason.ABANDONED, Reason.PARTIAL)


class ManifestBatch:
    """The runs in the files of `-f`. It is also their `PeerCatalog`."""

    unmet_dependency_error: ClassVar[type[RunError]] = TerminalError

    def __init__(self, options: CommonOptions) -> None:
        manifests = load_manifests(options.files, options.namespace)
        if not manifests.run_resources:
            raise TerminalError(
                Reason.INVALID_INPUT, "The files contain no StateRefactor or StateRollback. Add one to -f."
            )
        resources = {get_run_id(resource): resource for resource in _sort_undos(manifests.run_resources)}
        self._resources = _sort_by_dependencies(resources)
        self._get_resolver = cache(_create_resolver_factory(manifests, options))
        self._cache = ReadCache()
        self._printer = RunPrinter(options.output_format)
        self._local_runner = LocalRunner(self._printer, options, catalog=self, cache=self._cache)
        self._unread_runs = [run for run, resource in self._resources.items() if isinstance(resource, StateRefactor)]
        self._summaries: dict[RunId, RunSummary] = {}
        self._skipping_runs: dict[RunId, Footprint | None] = {}  # Each footprint is read on first use.

    def plan_all(self) -> ExitCode:
        runnable_runs: set[RunId] = set()
        for run, resource in self._resources.items():
            with show_elapsed_time():
                result = self._create_runner(run).plan(resource)
            view = RunView.from_result(result)
            is_runnable = result.reason is Reason.NOT_APPLIED and result.plan is not None
            self._store_result(result, assume_ready=is_runnable)
            show_plan = result.reason not in _FINISHED_REASONS
            self._printer.print_result(view.as_success() if is_runnable else view, show_plan=show_plan)
            if result.plan and is_runnable and result.plan.approval_reason:
                terminal.print_note("This plan will need approval, for the reason in its first warning.")
            may_differ = not is_runnable or not runnable_runs.isdisjoint(_list_depends_on(run, resource))
            if runnable_runs and may_differ and not result.is_committed:
                terminal.print_note(
                    "This plan uses the current state, without the manifests before it that are pending."
                )
            if is_runnable:
                runnable_runs.add(run)
        return self._printer.finish_output()

    def apply_all(self) -> ExitCode:
        """Stop at the first run that does not finish, because later manifests may depend on it.

        A drifted run does not stop the batch: a later manifest may repair it, so it is verified again at the end.
        """
        pending_runs, applied_runs = dict.fromkeys(self._resources), list[RunId]()
        for run, resource in self._resources.items():
            del pending_runs[run]
            result = self._local_runner.apply_resource(self._get_resolver(run.namespace), resource)
            self._print_result(result)
            if result.attempt:
                self._cache.clear()
            if result.attempt and isinstance(resource, StateRollback):  # It may have reverted an earlier run.
                applied_runs = self._verify_runs(applied_runs, Reason.APPLIED)
            if result.reason is Reason.APPLIED:
                applied_runs.append(run)
            if result.reason not in (*_FINISHED_REASONS, Reason.DRIFTED) or self._local_runner.cancel_event.is_set():
                break
        drifted_runs = [run for run, summary in self._summaries.items() if summary.reason == Reason.DRIFTED]
        self._verify_runs([run for run in drifted_runs if run not in pending_runs], Reason.DRIFTED)
        if pending_runs:
            terminal.print_note(f"Not tried: {format_list(pending_runs)}.")
        return max(self._printer.finish_output(), ExitCode.FAILURE if pending_runs else ExitCode.SUCCESS)

    def show_status(self) -> ExitCode:
        for run, resource in self._resources.items():
            result = self._create_runner(run).get_status(resource, check_dependencies=True)
            self._print_result(result, show_deployed=True)
        return self._printer.finish_output()

    def get_summary(self, run: RunId) -> RunSummary | None:
        if run in self._resources and run not in self._summaries:
            self._store_result(self._create_runner(run).get_status(self._resources[run]))
        return self._summaries.get(run)

    def list_peers(self, request: StateRefactor, read_record: Callable[[RunId], Record | None]) -> Iterator[Peer]:
        """No peer is concurrent, because the files are ordered. A later manifest may have run in an earlier command."""
        own_run = get_run_id(request)
        while self._unread_runs:
            if (run := self._unread_runs.pop()) != own_run:
                self.get_summary(run)
        for run, footprint in list(self._skipping_runs.items()):
            if run.namespace != own_run.namespace or self._resources[run].spec.store_ref != request.spec.store_ref:
                continue
            if footprint is None and (record := read_record(run)) and record.commit:
                footprint = self._skipping_runs[run] = Footprint.from_record(record)
            if footprint:
                yield Peer(footprint, is_concurrent=False)

    def _create_runner(self, run: RunId) -> Runner:
        return Runner(self._get_resolver(run.namespace), cache=self._cache, catalog=self)

    def _verify_runs(self, runs: Sequence[RunId], previous_reason: Reason) -> list[RunId]:
        """Print the status of each run whose reason is no longer `previous_reason`. Return the other runs."""
        unchanged_runs = []
        for run in runs:
            if (result := self._create_runner(run).get_status(self._resources[run])).reason is previous_reason:
                unchanged_runs.append(run)
            else:
                self._print_result(result)
        return unchanged_runs

    def _store_result(self, result: RunResult, *, assume_ready: bool = False) -> None:
        """Keep the latest result of a run. With `assume_ready`, its dependents treat the run as applied."""
        reason = Reason.APPLIED if assume_ready else result.reason
        depends_on = self._resources[result.run].spec.depends_on
        self._summaries[result.run] = RunSummary(reason, depends_on, result.is_committed)
        if result.reason is Reason.APPLIED and result.plan and result.plan.skipped:
            self._skipping_runs.setdefault(result.run, None)
        else:
            self._skipping_runs.pop(result.run, None)

    def _print_result(self, result: RunResult, *, show_deployed: bool = False) -> None:
        self._store_result(result)
        ran_earlier = result.reason in (Reason.APPLIED, Reason.UNDONE, Reason.DRIFTED) and not result.attempt
        self._printer.print_result(RunView.from_result(result), show_plan=not ran_earlier, show_deployed=show_deployed)


def _create_resolver_factory(manifests: Manifests, options: CommonOptions) -> Callable[[str], ReferenceResolver]:
    """Use a cluster only with `--context`, so that an omitted file cannot select the current context's store."""
    if manifests.stores or not options.context:
        return LocalResolver(manifests, manifests.namespace, options.context).with_namespace
    from stateshift.cli.clients.cluster import ClusterClient

    return partial(ClusterClient(options).create_resolver, manifests=manifests)


def _list_depends_on(run: RunId, resource: RunResource) -> Iterator[RunId]:
    return (dependency for reference in resource.spec.depends_on for dependency in list_candidates(run, reference))


def _sort_by_dependencies(resources: Mapping[RunId, RunResource]) -> dict[RunId, RunResource]:
    """Keep the input order, except that each run follows its dependencies. Ignore an edge that closes a cycle."""

    def list_dependencies(run: RunId) -> Iterator[RunId]:
        yield from _list_depends_on(run, resources[run])
        if target := _get_undo_target(resources[run]):
            yield from (RunId(kind, *target) for kind in ("StateRefactor", "StateRollback"))

    ordered_resources: dict[RunId, RunResource] = {}
    unvisited_runs = set(resources)
    path: list[tuple[RunId | None, Iterator[RunId]]] = [(None, iter(resources))]  # Depth first, without recursion.
    while path:
        run, dependencies = path[-1]
        if dependency := next((candidate for candidate in dependencies if candidate in unvisited_runs), None):
            unvisited_runs.remove(dependency)
            path.append((dependency, list_dependencies(dependency)))
        else:
            path.pop()
            if run:
                ordered_resources[run] = resources[run]
    return ordered_resources


def _sort_undos(resources: Sequence[RunResource]) -> list[RunResource]:
    """Keep the input order, except that an undo which precedes its target moves directly after the target."""
    target_indexes = {
        (resource.metadata.namespace, resource.metadata.name): index
        for index, resource in enumerate(resources)
        if _get_undo_target(resource) is None
    }

    def get_sort_key(index: int) -> tuple[int, bool]:
        target = _get_undo_target(resources[index])
        return (max(index, target_indexes.get(target, index)), True) if target else (index, False)

    return [resources[index] for index in sorted(range(len(resources)), key=get_sort_key)]


def _get_undo_target(resource: RunResource) -> tuple[str, str] | None:
    undo = resource.spec.undo if isinstance(resource, StateRollback) else None
    return (resource.metadata.namespace, undo.name) if undo else None
