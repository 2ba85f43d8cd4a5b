"""The supported tools. No other module selects a tool by name.

Implementations are named by import path, so that a command loads only the parts that it uses.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError

if TYPE_CHECKING:
    from stateshift.api.refactor import Templates
    from stateshift.api.rollback import FailedDeploy
    from stateshift.api.store import StoreSpec, Tool
    from stateshift.core.backend import Backend
    from stateshift.core.changes import DestroyGuard, Stack, StackAddress
    from stateshift.core.storage import StorageProvider
    from stateshift.detect.result import DetectionResult
    from stateshift.detect.source import Matches
    from stateshift.executor.attempt import Attempt
    from stateshift.executor.job import Job
    from stateshift.executor.record import Outcome
    from stateshift.storage.aws import AwsAccount
    from stateshift.tools.common.detector import Detector, DetectorHost, DetectorOptions

InputFormat = Literal["cloud-assembly", "cdk-mapping", "plan", "hcl"]


class _Registration(NamedTuple):
    backend_factory: str
    """A function from a `StoreSpec` and a `StorageProvider` to a `Backend`, which includes the tool's format."""
    failed_deploys: str | None = None
    """A `FailedDeploys` class, constructed from a `Store`."""
    detector: str | None = None
    """A subclass of `Detector`."""
    input_formats: tuple[InputFormat, ...] = ()
    """The formats that `detector` reads."""
    template_loader: str | None = None
    """A function with the signature of `load_templates`."""
    default_prefix: str = ""
    """The key prefix that the tool uses if `s3.prefix` is unset."""


_TOOLS: Mapping[Tool, _Registration] = {
    "cdkd": _Registration(
        "cdkd.backend:create_backend",
        failed_deploys="cdkd.failed_deploys:CdkdFailedDeploys",
        detector="cdkd.detect.detector:CdkdDetector",
        input_formats=("cloud-assembly", "cdk-mapping"),
        template_loader="cdkd.detect.app_loader:load_templates",
        default_prefix="cdkd",
    ),
    "terraform": _Registration(
        "terraform.backend:create_backend",
        detector="terraform.detect.detector:TerraformDetector",
        input_formats=("plan", "hcl"),
    ),
    "pulumi": _Registration("pulumi.backend:create_backend"),
    "alchemy": _Registration("alchemy.backend:create_backend"),
}

CredentialsField = Literal["credentials", "deployCredentials"]


class Store(Protocol):
    """An opened StateStore, as a tool's extra jobs see it."""

    name: str
    spec: StoreSpec

    @property
    def backend(self) -> Backend[Any]: ...

    def get_aws_account(self, field: CredentialsField = "credentials") -> AwsAccount: ...

    def find_active_guards(
        self, addresses: set[StackAddress], states: Mapping[Stack, Any]
    ) -> dict[StackAddress, DestroyGuard]:
        """Return the guard that a recorded run wrote at each of `addresses`, if the entry still carries it."""


class FailedDeploys(Protocol):
    """Reverts the cloud changes of failed deploys, for a tool that keeps a journal of them."""

    def list_stacks(self) -> list[str]:
        """List, in order, the stacks that have a failed deploy to revert."""

    def list_journal_entries(self, stack: Stack) -> Collection[str]:
        """List the `Operation.journal_entry_key` of each operation in the journal of `stack`."""

    def create_job(self, spec: FailedDeploy, stack: Stack) -> Job: ...

    def apply_plan(self, attempt: Attempt, *, is_resumed: bool) -> Outcome:
        """Carry out the committed plan of `attempt`, saving progress to its record."""


class TemplateSet(Protocol):
    """The new code that `spec.templates` refers to."""

    location: str
    notes: list[str]

    @property
    def declared_addresses(self) -> Mapping[Stack, Collection[str]]: ...

    def get_address_aliases(self, address: StackAddress) -> Iterable[str]: ...

    def detect_moves(
        self, states: Mapping[Stack, Any], named: Matches, forgotten: Collection[StackAddress]
    ) -> DetectionResult:
        """Return the `named` and the detected moves. Raises `TerminalError` if a named move changes its object."""


def create_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[Any]:
    backend: Backend[Any] = _import_object(_TOOLS[spec.tool].backend_factory)(spec, storage)
    return backend


def get_default_prefix(tool: Tool) -> str:
    return _TOOLS[tool].default_prefix


def open_failed_deploys(store: Store) -> FailedDeploys:
    """Raises `WrongStore` if the store's tool keeps no journal of failed deploys."""
    if (path := _TOOLS[store.spec.tool].failed_deploys) is None:
        raise TerminalError(
            Reason.WRONG_STORE,
            f"StateStore {store.name} is for {store.spec.tool}, and only cdkd keeps a journal of a failed deploy. "
            "Use `restore` to bring back an earlier state.",
        )
    failed_deploys: FailedDeploys = _import_object(path)(store)
    return failed_deploys


def create_detector(input_format: InputFormat, options: DetectorOptions, host: DetectorHost) -> Detector:
    tool = next(tool for tool, registration in _TOOLS.items() if input_format in registration.input_formats)
    path = _TOOLS[tool].detector
    assert path
    detector: Detector = _import_object(path)(tool, options, host)
    return detector


def load_templates(store: Store, spec: Templates, get_config_map: Callable[[str], Mapping[str, bytes]]) -> TemplateSet:
    """Raises `WrongStore` if the store's tool has no templates, and `TemplatesNotFound` if `spec` locates none."""
    if (path := _TOOLS[store.spec.tool].template_loader) is None:
        message = f"StateStore {store.name} is for {store.spec.tool}, and `templates` is for cdkd. Name a cdkd store."
        raise TerminalError(Reason.WRONG_STORE, message)
    templates: TemplateSet = _import_object(path)(store, spec, get_config_map)
    return templates


def _import_object(path: str) -> Any:
    return resolve_name(f"{__package__}.{path}")
