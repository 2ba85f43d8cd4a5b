"""The local files and the store that `detect`, `check` and `convert` read."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.cli import terminal, yaml_files
from stateshift.cli.yaml_files import Document
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.tools import registry
from stateshift.tools.common.detector import Detector, DetectorOptions, MappingEnvironment

if TYPE_CHECKING:
    from stateshift.cli.manifests import Manifests

_MAPPING_SCHEMA = '{"environments": [{"account": ..., "region": ..., "resources": {"Stack.Old": "Stack.New"}}]}'


def create_detector(input_format: registry.InputFormat, **option_values: Any) -> Detector:
    options = DetectorOptions(**option_values)
    return registry.create_detector(input_format, options, _LocalHost(options))


class _LocalHost:
    """A `DetectorHost`. Its imports are deferred so that a command without a store does not load the AWS SDK."""

    read_file = staticmethod(yaml_files.read_file)
    print_note = staticmethod(terminal.print_note)

    def __init__(self, options: DetectorOptions) -> None:
        self._options = options

    @cached_property
    def _manifests(self) -> "Manifests":
        from stateshift.cli.manifests import load_manifests

        return load_manifests(self._options.files, self._options.namespace)

    @property
    def store_resource(self) -> StateStore:
        from stateshift.cli.clients.local_resolver import select_store

        return select_store(self._manifests, self._options.store)

    def open_store(self) -> registry.Store:
        from stateshift.cli.clients.local_resolver import LocalResolver
        from stateshift.jobs.store_factory import StoreClient

        metadata = self.store_resource.metadata
        return StoreClient(metadata.name, LocalResolver(self._manifests, metadata.namespace))

    def read_mappings(self, paths: Iterable[str]) -> list[MappingEnvironment]:
        documents = yaml_files.read_documents(paths)
        return [environment for document in documents for environment in _parse_mapping(document)]


def _parse_mapping(document: Document) -> Iterator[MappingEnvironment]:
    if (content := document.to_python()) is None:
        return
    environments = document.get_child("environments")
    if not (environments and isinstance(content.get("environments"), list)):
        raise _create_input_error(document, f"this is not a mapping file, which is {_MAPPING_SCHEMA}")
    for environment in environments.list_items():
        resources, region = environment.get_child("resources"), environment.get_text("region")
        has_account = environment.get_child("account")
        if not (resources and region and has_account and isinstance(locations := resources.to_python(), dict)):
            raise _create_input_error(environment, "an environment needs `account`, `region` and `resources`")
        if len(locations) != len(resources.node.value):
            raise _create_input_error(resources, "a resource has no new location. Add one, or remove the resource")
        moves = [
            (_parse_location(resources, old, old), _parse_location(resources, old, locations[old])) for old in locations
        ]
        yield MappingEnvironment(environment.get_text("account"), region, moves)


def _parse_location(resources: Document, key: str, location: object) -> StackAddress:
    stack_name, _, logical_id = str(location).rpartition(".")
    if not (isinstance(location, str) and stack_name and logical_id.isalnum()):
        raise _create_input_error(resources, f"{str(location)[:300]!r} is not `Stack.LogicalId`", (key,))
    return StackAddress(Stack(stack_name), logical_id)


def _create_input_error(document: Document, problem: str, path: tuple[str, ...] = ()) -> TerminalError:
    return TerminalError(Reason.INVALID_INPUT, f"{document.get_location(path)}: {problem}.")
