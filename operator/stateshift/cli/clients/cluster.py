"""The client for commands without `-f`. It reads stores from a cluster, whose operator executes the runs."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from stateshift.api.kinds import RunResource
from stateshift.api.model import API_VERSION
from stateshift.api.reasons import Reason, Step
from stateshift.api.status import PlanStatus
from stateshift.api.store import StateStore
from stateshift.cli import terminal
from stateshift.cli.clients.base import RunClient, get_unique_match
from stateshift.cli.manifests import Manifests
from stateshift.cli.options import CommonOptions, RunName
from stateshift.cli.output.progress import StepPrinter
from stateshift.cli.output.run_printer import RunPrinter, RunView
from stateshift.cli.terminal import ExitCode
from stateshift.controller import finalizers
from stateshift.controller.reference_resolver import ClusterResolver, Permissions
from stateshift.controller.status import get_conditions
from stateshift.core.changes import RunId
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.core.text import format_list
from stateshift.jobs.store_factory import ReferenceResolver, StoreClient
from stateshift.kube.client import KubeClient, KubeError, KubeObject, ObjectKey
from stateshift.storage.aws import AwsClientFactory
from stateshift.storage.credentials import CallerEnvironment, Credentials
from stateshift.tools.registry import CredentialsField

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.5


@contextmanager
def _translate_kube_errors() -> Iterator[None]:
    try:
        yield
    except KubeError as error:
        hint = "With -f, no cluster is needed."
        if error.is_transient:
            raise RetryableError(Reason.STORAGE_UNAVAILABLE, f"{error} {hint}") from None
        if error.status == 404:
            raise TerminalError(
                Reason.STORE_NOT_FOUND, f"The cluster lacks stateshift's CRDs, or the namespace. {hint}"
            ) from None
        reason = Reason.ACCESS_DENIED if error.status in (401, 403) else Reason.INVALID_SPEC
        raise TerminalError(reason, str(error)) from None


class ClusterClient(RunClient):
    @_translate_kube_errors()
    def __init__(self, options: CommonOptions) -> None:
        self._kube = KubeClient.connect(context=options.context)
        super().__init__(options, options.namespace or self._kube.namespace)

    @_translate_kube_errors()
    def get_store(self, run_name: RunName | None = None) -> StoreClient:
        obj = self._find_object(run_name) if run_name and not self._options.store else None
        name = self._options.store or (obj["spec"]["storeRef"]["name"] if obj else self._find_store_name(run_name))
        return StoreClient(name, self.create_resolver(self._namespace))

    def create_resolver(self, namespace: str, manifests: Manifests | None = None) -> ReferenceResolver:
        return _UserClusterResolver(self._kube, namespace, manifests or Manifests(namespace))

    @_translate_kube_errors()
    def show_status(self, run_name: RunName) -> ExitCode:
        view = self._create_poller(self._get_object(run_name)).wait_until_finished()
        return self._printer.print_final_result(view, show_deployed=True)

    @_translate_kube_errors()
    def approve_run(self, run_name: RunName) -> ExitCode:
        return self._printer.print_final_result(self._create_poller(self._get_object(run_name)).approve_plan())

    @_translate_kube_errors()
    def _submit_run(self, resource: RunResource) -> ExitCode:
        body = resource.model_dump(mode="json", exclude_unset=True)
        poller = self._create_poller(self._kube.create({"apiVersion": API_VERSION, "kind": resource.kind, **body}))
        try:
            return self._printer.print_final_result(poller.approve_plan())
        finally:
            if not poller.is_approved:
                with suppress(KubeError):  # A resource that cannot be deleted only waits for approval.
                    self._kube.delete(poller.key)
                    terminal.print_note(f"{poller.key} did not run, and has been deleted.")

    def _notify_run_closed(self, run: RunId) -> None:
        patch = {"metadata": {"annotations": {finalizers.RETRY_ANNOTATION: "now"}}}
        with suppress(KubeError):  # The resource may be deleted. Otherwise the operator reconciles it later.
            self._kube.patch(ObjectKey(run.kind, run.namespace, run.name), patch)

    def _create_poller(self, obj: KubeObject) -> "_StatusPoller":
        return _StatusPoller(self._kube, obj, self._printer, self._options)

    def _find_object(self, run_name: RunName) -> KubeObject | None:
        objects = (self._kube.get(ObjectKey(kind, self._namespace, run_name.name)) for kind in run_name.kinds)
        return get_unique_match(run_name, [obj for obj in objects if obj])

    def _get_object(self, run_name: RunName) -> KubeObject:
        if obj := self._find_object(run_name):
            return obj
        raise TerminalError(
            Reason.RUN_NOT_FOUND,
            f"The cluster has no {' or '.join(run_name.kinds)} {self._namespace}/{run_name.name}. "
            "Check -n and --context. `stateshift history` also lists runs whose resource was deleted.",
        )

    def _find_store_name(self, run_name: RunName | None) -> str:
        """Return the name of the store that lists `run_name` as open, or else of the only store."""
        stores = list(self._kube.list_objects("StateStore", self._namespace))
        stores = [store for store in stores if run_name and run_name.name in _list_open_runs(store)] or stores
        names = [str(store["metadata"]["name"]) for store in stores]
        if not names:
            message = f"The namespace {self._namespace} has no StateStore. Check -n and --context, or pass one with -f."
            raise TerminalError(Reason.STORE_NOT_FOUND, message)
        if len(names) > 1:
            raise TerminalError(
                Reason.AMBIGUOUS, f"{self._namespace} has the StateStores {format_list(names)}. Choose with --store."
            )
        return names[0]


class _UserClusterResolver(ClusterResolver):
    """Resolves references as the user, whose own AWS credentials replace the operator's identity."""

    def __init__(self, kube: KubeClient, namespace: str, manifests: Manifests) -> None:
        super().__init__(kube, namespace, AwsClientFactory(), Permissions(endpoints=None, secret_writes=[namespace]))
        self._manifests, self._manifest_namespace = manifests, namespace

    def get_config_map(self, name: str) -> Mapping[str, bytes]:
        data = self._manifests.get_config_map(self._manifest_namespace, name)
        return super().get_config_map(name) if data is None else data

    def get_credentials(self, store: StateStore, purpose: CredentialsField) -> Credentials:
        spec = store.spec
        credentials = spec.credentials if purpose == "credentials" else spec.deploy_credentials
        if credentials and credentials.secret_ref:
            return super().get_credentials(store, purpose)
        if endpoint := (spec.s3 and spec.s3.endpoint) or spec.aws_endpoint:
            raise TerminalError(
                Reason.NOT_ALLOWED,
                f"StateStore {store.metadata.name} has no `{purpose}.secretRef`, and your own credentials are not "
                f"sent to {endpoint}, which a cluster resource specifies. If you trust that endpoint, "
                "save the store to a file and pass -f.",
            )
        return CallerEnvironment()


class _StatusPoller:
    """Polls a resource's status while the operator executes its run, and approves its plan."""

    def __init__(self, kube: KubeClient, obj: KubeObject, printer: RunPrinter, options: CommonOptions) -> None:
        self.key = ObjectKey.from_object(obj)
        self.is_approved = False
        self._kube, self._object = kube, obj
        self._printer, self._step_printer = printer, StepPrinter()
        self._options = options

    def wait_until_finished(self) -> RunView:
        """Print progress until the `Finished` condition is true or the timeout expires."""
        deadline, delay_seconds = time.monotonic() + self._options.timeout_seconds, _MIN_POLL_SECONDS
        try:
            while not _is_finished(self._object):
                self._print_progress(view := _create_view(self._object))
                if time.monotonic() >= deadline:
                    note = f"Stopped following after {self._options.timeout_seconds:g} s (--timeout)."
                    return replace(view, message=f"{view.message} {note}")
                time.sleep(delay_seconds)
                delay_seconds = min(delay_seconds * 1.5, _MAX_POLL_SECONDS)
                self._refresh_object()
        finally:
            self._step_printer.clear_status_line()
        view = _create_view(self._object)
        if view.reason != Reason.AWAITING_APPROVAL:
            self._print_progress(view)
        return view

    def approve_plan(self) -> RunView:
        """Wait for the plan, prompt for approval unless `--yes` is set, and wait for the result."""
        view, name = self.wait_until_finished(), f"{self.key.namespace}/{self.key.name}"
        if view.reason != Reason.AWAITING_APPROVAL or (plan := view.plan) is None:
            return view
        self._printer.print_plan(view.run, plan)
        if not self._options.auto_approve and (rejection := self._printer.request_approval(view.run, plan)):
            return replace(view, message=f"{rejection} Nothing has been written.")
        self.is_approved = True
        self._set_approved_plan(plan.id)
        try:
            view = self.wait_until_finished()
        except KeyboardInterrupt:
            terminal.print_note(f"The operator continues the run. Follow it with `stateshift status {name}`.")
            raise
        if view.reason == Reason.AWAITING_APPROVAL:
            hint = f"Nothing has been written. Run `stateshift approve {name}`."
            return replace(view, message=f"The state changed after plan {plan.id} was shown. {hint}")
        return view

    def _set_approved_plan(self, plan_id: str) -> None:
        """Bind the approval to `plan_id`. The `test` operations bind it to this resource, and so to its store."""
        metadata = self._object["metadata"]
        tests = [{"op": "test", "path": f"/metadata/{name}", "value": metadata[name]} for name in ("uid", "generation")]
        patch = [*tests, {"op": "add", "path": "/spec/approvedPlan", "value": plan_id}]
        try:
            self._object = self._kube.patch(self.key, patch)
        except KubeError as error:
            self._refresh_object()
            if self._object["metadata"]["generation"] == metadata["generation"]:
                raise KubeError(error.status, f"{self.key} could not be approved. {error}") from None
            raise TerminalError(
                Reason.RESOURCE_CHANGED, f"{self.key} was edited after its plan was shown. Review the plan again."
            ) from None

    def _refresh_object(self) -> None:
        try:
            obj = self._kube.get(self.key)
        except KubeError as error:
            if not error.is_transient:
                raise
            self._step_printer.print_wait(Reason.STORAGE_UNAVAILABLE, str(error))
            return
        if obj is None or obj["metadata"]["uid"] != self._object["metadata"]["uid"]:
            raise TerminalError(
                Reason.RUN_NOT_FOUND,
                f"{self.key} has been deleted, which undoes nothing. `stateshift history` shows the run's outcome.",
            )
        self._object = obj

    def _print_progress(self, view: RunView) -> None:
        if view.plan:
            if not view.plan.counts.operations_ended:  # The outcomes are printed once, with the final result.
                self._step_printer.clear_status_line()
                self._printer.print_plan(view.run, view.plan)
            self._step_printer.set_operation_count(view.plan.counts.operations_ended, view.plan.counts.operations)
        for step in view.steps:
            self._step_printer.print_step(step)
        if not _is_finished(self._object):
            if view.reason not in (Reason.RUNNING, Reason.NOT_APPLIED):
                self._step_printer.print_wait(view.reason, view.message)
            self._step_printer.refresh_status_line()


def _list_open_runs(store: KubeObject) -> list[str]:
    return [run["name"] for run in store.get("status", {}).get("openRuns", ())]


def _get_current_conditions(obj: KubeObject) -> dict[str, KubeObject]:
    """Return the conditions by type, or none if the status describes an older generation."""
    is_current = obj.get("status", {}).get("observedGeneration") == obj["metadata"]["generation"]
    return get_conditions(obj) if is_current else {}


def _is_finished(obj: KubeObject) -> bool:
    condition = _get_current_conditions(obj).get("Finished", {})
    return condition.get("status") == "True" and not finalizers.is_retry_requested(obj)


def _create_view(obj: KubeObject) -> RunView:
    run, conditions = RunId(*ObjectKey.from_object(obj)), _get_current_conditions(obj)
    if (ready := conditions.get("Ready")) is None:
        message = "No operator has reconciled this resource. Check that one is running and watches this namespace."
        return RunView(run, Reason.NOT_APPLIED, message, ExitCode.FAILURE)
    plan_fields = obj["status"].get("plan")
    plan = PlanStatus.model_validate(plan_fields, extra="ignore") if plan_fields else None  # The operator may be newer.
    steps = tuple(step for step in Step if conditions.get(step, {}).get("status") == "True")
    is_committed = Step.PLANNED in steps and ready["reason"] not in (Reason.AWAITING_APPROVAL, Reason.UNDONE)
    is_partial = is_committed and "states" not in obj["status"]  # Only a finished run lists its states.
    exit_code = ExitCode.SUCCESS if ready["status"] == "True" else ExitCode.PARTIAL if is_partial else ExitCode.FAILURE
    deployed = conditions.get("Deployed", {})
    deployment = {"True": True, "False": False}.get(deployed.get("status", "")), deployed.get("message", "")
    return RunView(run, ready["reason"], ready["message"], exit_code, plan, steps, *deployment)
