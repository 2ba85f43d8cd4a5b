"""The interface between the commands `detect`, `check` and `convert` and a tool."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore, Tool
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.detect.destroy_check import PredictedChanges
from stateshift.detect.manifest_builder import ManifestBuilder
from stateshift.detect.result import DetectionResult
from stateshift.tools.registry import Store

HCL_SUFFIXES = (".tf", ".tofu", ".tf.json", ".tofu.json")


@dataclass(frozen=True)
class DetectorOptions:
    """The options of the three commands, named as their click parameters are. See `--help` for each."""

    files: Sequence[str]
    store: str | None
    namespace: str | None
    account: str | None
    paths: Sequence[str] = ()
    cdk_out: str | None = None
    plans: Sequence[tuple[str | None, str]] = ()
    """Pairs of an optional stack name and a file."""
    stacks: Sequence[str] = ()
    zones: tuple[str, ...] = ()
    parameters: dict[str, str] = field(default_factory=dict)
    ssm: dict[str, str] = field(default_factory=dict)
    allow_delete: Sequence[str] = ()
    name: str | None = None
    no_pin: bool = False
    mapping: str | None = None
    revert: bool = False
    moved_blocks: bool = False
    same_provider: bool = False
    optional: bool = False
    stack: str | None = None
    module: str | None = None
    only: str | None = None


class MappingEnvironment(NamedTuple):
    """An item of `environments` in a `cdk refactor` mapping file. The stack names have no region."""

    account: str
    region: str
    moves: Sequence[tuple[StackAddress, StackAddress]]


class DetectorHost(Protocol):
    """The files, the store and the terminal of a command. Each method raises `TerminalError` for invalid input."""

    @property
    def store_resource(self) -> StateStore:
        """The selected StateStore of `DetectorOptions.files`."""

    def open_store(self) -> Store: ...

    def read_file(self, path: str | Path, max_bytes: int) -> bytes:
        """Return up to `max_bytes + 1` bytes, so that the caller can reject a larger file. `-` is standard input."""

    def read_mappings(self, paths: Iterable[str]) -> list[MappingEnvironment]: ...

    def print_note(self, message: str) -> None: ...


class DetectOutput(NamedTuple):
    document: str
    """The manifests or the code, for standard output."""
    result: DetectionResult
    ambiguity_hint: str
    """How to resolve the ambiguities of `result`."""
    epilogue: str = ""
    error: str = ""
    """Why `document` does not prevent a deletion, although the move is proven."""


@dataclass(frozen=True)
class Detector(ABC):
    """Compares a tool's code with its state. No method takes a lock or writes to a store."""

    tool: Tool
    options: DetectorOptions
    host: DetectorHost

    @abstractmethod
    def detect_moves(self) -> DetectOutput:
        """Return the proven moves, and the deletions and ambiguities that `options.allow_delete` does not allow."""

    @abstractmethod
    def predict_changes(self) -> PredictedChanges:
        """Return what the next deploy would destroy if no move were applied first."""

    @abstractmethod
    def convert_files(self) -> list[JsonObject]:
        """Return StateRefactors for the moves that `options.paths` declare in the tool's own format."""

    @abstractmethod
    def get_address_aliases(self, address: StackAddress) -> Iterable[str]:
        """Return the names by which an allow list may refer to `address`."""

    def create_builder(self, format_stack: Callable[[Stack], str] = str) -> ManifestBuilder:
        options, tool = self.options, self.tool
        if not options.files:
            if options.store is None:
                self.host.print_note(f"The StateStore is assumed to be named {tool}. Name another with --store or -f.")
            return ManifestBuilder(options.store or tool, options.namespace, options.name, format_stack)
        metadata = self.host.store_resource.metadata
        if self.host.store_resource.spec.tool != tool:
            raise TerminalError(Reason.WRONG_STORE, f"StateStore {metadata.name} is not for {tool}. Name one that is.")
        namespace = None if metadata.namespace == "default" else metadata.namespace
        return ManifestBuilder(metadata.name, namespace, options.name, format_stack)
