"""The client for commands with `-f`. It reads stores from files and executes runs in this process."""

from stateshift.api.kinds import RunResource
from stateshift.api.reasons import Reason
from stateshift.cli.clients.base import RunClient, get_unique_match
from stateshift.cli.clients.local_resolver import LocalResolver, select_store
from stateshift.cli.clients.local_runner import replace_spec_fields
from stateshift.cli.manifests import load_manifests
from stateshift.cli.options import CommonOptions, RunName
from stateshift.cli.output.run_printer import RunView
from stateshift.cli.terminal import ExitCode
from stateshift.core.changes import RunId
from stateshift.core.errors import TerminalError
from stateshift.jobs import history
from stateshift.jobs.runner import Runner, get_run_id
from stateshift.jobs.store_factory import StoreClient


class LocalClient(RunClient):
    def __init__(self, options: CommonOptions) -> None:
        self._manifests = load_manifests(options.files, options.namespace)
        # If all stores are in one namespace, `-n` is not needed.
        namespaces = {store.metadata.namespace for store in self._manifests.stores}
        default_namespace = namespaces.pop() if len(namespaces) == 1 else self._manifests.namespace
        super().__init__(options, options.namespace or default_namespace)
        self._resolver = LocalResolver(self._manifests, self._namespace, options.context)

    def get_store(self, run_name: RunName | None = None) -> StoreClient:
        resource = self._find_resource(run_name) if run_name else None
        store_name = self._options.store or (resource.spec.store_ref.name if resource else None)
        metadata = select_store(self._manifests, store_name).metadata
        return StoreClient(metadata.name, self._resolver.with_namespace(metadata.namespace))

    def show_status(self, run_name: RunName) -> ExitCode:
        if resource := self._find_resource(run_name):
            result = Runner(self._resolver).get_status(resource)
        else:
            states = self.get_store(run_name).create_state_set()
            result = history.get_verified_result(states, history.find_record(states, self._list_run_ids(run_name)))
        return self._printer.print_final_result(RunView.from_result(result), show_deployed=True)

    def approve_run(self, run_name: RunName) -> ExitCode:
        if (resource := self._find_resource(run_name)) is None:
            raise TerminalError(
                Reason.RUN_NOT_FOUND,
                f"The files contain no manifest {self._namespace}/{run_name.name}. Add its file to -f, "
                "or omit -f to approve a resource in the cluster.",
            )
        return self._submit_run(replace_spec_fields(resource, approval="Manual", approved_plan=None))

    def _submit_run(self, resource: RunResource) -> ExitCode:
        store = select_store(self._manifests, resource.spec.store_ref.name)
        result = self._runner.apply_resource(self._resolver.with_namespace(store.metadata.namespace), resource)
        return self._printer.print_final_result(RunView.from_result(result))

    def _notify_run_closed(self, run: RunId) -> None:
        """Do nothing. An operator, if there is one, reads the outcome from the record."""

    def _find_resource(self, run_name: RunName) -> RunResource | None:
        run_ids = self._list_run_ids(run_name)
        matches = [resource for resource in self._manifests.run_resources if get_run_id(resource) in run_ids]
        return get_unique_match(run_name, matches)
