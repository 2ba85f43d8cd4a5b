"""The entry point of the controller and the command line: apply, plan, look up, resume or unguard one run."""

from contextlib import suppress
from functools import partial

from stateshift.api.kinds import RunResource
from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec, StateRefactor
from stateshift.core.changes import RunId, Stack
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.state_format import GuardPolicy
from stateshift.executor.attempt import RunHooks
from stateshift.executor.executor import Executor
from stateshift.executor.guard_removal import GuardRemoval
from stateshift.executor.job import ApprovalPolicy, Job, RunRequest
from stateshift.executor.result import RunPhase, RunResult
from stateshift.executor.state_set import ReadCache, StateSet
from stateshift.jobs import failed_deploy, history
from stateshift.jobs.guards import create_guard_policy
from stateshift.jobs.ordering import EmptyCatalog, OrderCheckedJob, PeerCatalog, require_dependencies
from stateshift.jobs.refactor import RefactorJob
from stateshift.jobs.restore import RestoreJob
from stateshift.jobs.store_factory import ReferenceResolver, StoreClient
from stateshift.jobs.undo import UndoJob
from stateshift.tools.registry import open_failed_deploys


def get_run_id(resource: RunResource) -> RunId:
    return RunId(resource.kind, resource.metadata.namespace, resource.metadata.name)


class Runner:
    """Each method returns a `RunResult`, and none raises `RunError`.

    A method that is given `store_id` writes nothing, and reports `WrongStore`, if the store has another id.
    """

    def __init__(
        self,
        resolver: ReferenceResolver,
        hooks: RunHooks | None = None,
        cache: ReadCache | None = None,
        catalog: PeerCatalog | None = None,
    ) -> None:
        """Finished runs are verified against the states in `cache`. Without one, each call reads them.

        `catalog` has the other manifests. A dependency that is not among them is evaluated from its record.
        """
        self._resolver = resolver
        self._hooks = hooks or RunHooks()
        self._cache = cache
        self._catalog = catalog or EmptyCatalog()

    def apply(self, resource: RunResource, *, approve: bool = False, store_id: str | None = None) -> RunResult:
        """Start, resume or verify the run. `approve` accepts any plan, unless the manifest names one."""
        try:
            store, executor = self._open_run(resource, store_id, approve=approve)
            record = executor.load_record(prefetch_store_id=True)
            if record and record.commit:
                result = executor.resume()
                if result.active_guard_count:
                    result = executor.remove_guards(GuardRemoval(create_guard_policy(resource))) or result
                return failed_deploy.check_for_later_failure(result, resource, store)
            try:
                job = self._create_job(resource, store, executor.state_set)
            except RunError as error:
                return executor.abort(error)
            return executor.start(job)
        except RunError as error:
            return RunResult.from_error(get_run_id(resource), error)

    def plan(self, resource: RunResource) -> RunResult:
        """Write nothing. A plan that could run has the reason `NotApplied`."""
        try:
            store, executor = self._open_run(resource, None)
            if (record := executor.load_record()) and record.commit:
                return failed_deploy.check_for_later_failure(executor.get_result(), resource, store)
            return executor.preview(self._create_job(resource, store, executor.state_set))
        except RunError as error:
            return RunResult.from_error(get_run_id(resource), error)

    def get_status(
        self, resource: RunResource, *, store_id: str | None = None, check_dependencies: bool = False
    ) -> RunResult:
        """Report the run as its record and the current states show it. Writes nothing.

        With `check_dependencies`, a run that has not committed reports an unmet dependency instead of `NotApplied`.
        """
        run = get_run_id(resource)
        try:
            store, executor = self._open_run(resource, store_id)
            if (record := executor.load_record()) and record.commit:
                return failed_deploy.check_for_later_failure(executor.get_result(), resource, store)
            if check_dependencies:
                self._require_dependencies(resource, executor.state_set)
        except RunError as error:
            return RunResult.from_error(run, error)
        return RunResult(run, RunPhase.STALLED, Reason.NOT_APPLIED, f"{run} has not run in this store.")

    def resume(self, store_name: str, run: RunId, *, store_id: str | None = None) -> RunResult:
        """Finish a committed run from its record alone, or abort an open run that has not committed."""
        try:
            executor = self._open_record(store_name, RunRequest(run, store_id))
            record = executor.load_record()
            return executor.resume() if record and (record.commit or record.is_open) else _create_not_found_result(run)
        except RunError as error:
            return RunResult.from_error(run, error)

    def unguard(self, store_name: str, run: RunId, *, interlock: bool = False) -> RunResult:
        """Finish `run` if it is open, then remove its destroy guards and, with `interlock`, its interlock entries."""
        try:
            executor = self._open_record(store_name, RunRequest(run))
            record = executor.load_record()
            if record is None or record.commit is None:
                return _create_not_found_result(run)
            if record.is_open and (result := executor.resume()).is_open:
                return result
            removal = GuardRemoval(GuardPolicy(run, enabled=False), interlock)
            return executor.remove_guards(removal) or executor.get_result()
        except RunError as error:
            return RunResult.from_error(run, error)

    def _open_run(
        self, resource: RunResource, store_id: str | None, *, approve: bool = False
    ) -> tuple[StoreClient, Executor]:
        spec = resource.spec
        store = StoreClient(spec.store_ref.name, self._resolver)
        state_set = store.create_state_set()
        is_manual = store.spec.require_approval or (spec.approval or spec.default_approval) == "Manual"
        request = RunRequest(
            get_run_id(resource),
            store_id,
            spec.compute_digest(),
            ApprovalPolicy(is_manual, spec.approved_plan, approve),
            _list_regional_stacks(resource, state_set),
            spec if isinstance(spec, RefactorSpec) else None,
        )
        return store, self._create_executor(store, state_set, request)

    def _open_record(self, store_name: str, request: RunRequest) -> Executor:
        store = StoreClient(store_name, self._resolver)
        return self._create_executor(store, store.create_state_set(), request)

    def _create_executor(self, store: StoreClient, state_set: StateSet, request: RunRequest) -> Executor:
        replayer = partial(failed_deploy.replay, store)
        return Executor(state_set, request, replayer, self._hooks, self._cache or ReadCache())

    def _create_job(self, resource: RunResource, store: StoreClient, state_set: StateSet) -> Job:
        self._require_dependencies(resource, state_set)
        if isinstance(resource, StateRefactor):
            return OrderCheckedJob(resource, _create_refactor_job(resource, store, state_set), state_set, self._catalog)
        spec = resource.spec
        if spec.undo:
            return UndoJob(create_guard_policy(resource), spec.undo, state_set)
        if spec.failed_deploy:
            failed_stack = state_set.resolve_stack(spec.failed_deploy.stack)
            return open_failed_deploys(store).create_job(spec.failed_deploy, failed_stack)
        assert spec.restore
        return RestoreJob(spec.restore, state_set)

    def _require_dependencies(self, resource: RunResource, state_set: StateSet) -> None:
        cache = self._cache or ReadCache()

        def read_result(run: RunId) -> RunResult | None:
            record = state_set.records.read(run)
            return history.get_verified_result(state_set, record, cache) if record else None

        require_dependencies(get_run_id(resource), resource.spec.depends_on, self._catalog, read_result)


def _create_refactor_job(resource: StateRefactor, store: StoreClient, state_set: StateSet) -> Job:
    if resource.spec.templates:
        from stateshift.jobs.template_refactor import (
            TemplateRefactorJob,  # Imported here, because detection is slow to load.
        )

        return TemplateRefactorJob(resource, store, state_set)
    return RefactorJob(resource, store, state_set)


def _list_regional_stacks(resource: RunResource, state_set: StateSet) -> set[Stack]:
    """Return the stacks that `resource` names, if the store's runs are per region."""
    if state_set.primary_backend.states.default_region:
        with suppress(TerminalError):  # The job reports an invalid name, and a committed run resumes despite one.
            if isinstance(resource, StateRefactor):
                return state_set.resolve_stacks(resource.spec)
            if rollback := resource.spec.restore or resource.spec.failed_deploy:
                return {state_set.resolve_stack(rollback.stack)}
    return set()


def _create_not_found_result(run: RunId) -> RunResult:
    message = f"{run} has not run in this store. `stateshift history` lists the runs that have."
    return RunResult(run, RunPhase.STALLED, Reason.RUN_NOT_FOUND, message)
