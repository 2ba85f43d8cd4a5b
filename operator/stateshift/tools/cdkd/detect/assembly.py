"""Parsing a CDK cloud assembly: its manifests and its CloudFormation templates."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Stack
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.detect.inputs import decode_text, parse_json, require_max_depth
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import NESTED_STACK, CdkdState

MAX_FILE_BYTES = 32 * 2**20

_MANIFEST_FILE = "manifest.json"
_TEMPLATE_FILE = re.compile(r"([^./]+)\.template\.json")
_TEMPLATE_DESCRIPTION = "a CloudFormation template in JSON, as `cdk synth` writes it"
_ENVIRONMENT = re.compile(r"aws://(?:unknown-account|([^/]+))/(?:unknown-region|([^/]+))")


class AssemblyReader(Protocol):
    """Reads an assembly's files from a directory, a ConfigMap or an S3 prefix."""

    def get_location(self, name: str = "") -> str: ...

    def list_names(self) -> Iterable[str]: ...

    def read(self, name: str) -> bytes | None:
        """Return None if the file is absent. A larger file may be truncated to `MAX_FILE_BYTES + 1` bytes."""


@dataclass(frozen=True)
class Artifact:
    name: str
    """The stack's physical name."""
    file: str
    account: str | None = None
    region: str | None = None


class _ArtifactProperties(msgspec.Struct, rename="camel"):
    template_file: str = ""
    stack_name: str = ""
    directory_name: str = ""


class _ManifestEntry(msgspec.Struct):
    type: str = ""
    environment: str = ""
    properties: _ArtifactProperties = msgspec.field(default_factory=_ArtifactProperties)


class _Manifest(msgspec.Struct):
    artifacts: dict[str, _ManifestEntry] = {}
    missing: list[Any] = []


class Resource(msgspec.Struct, rename="pascal"):
    type: str
    properties: JsonObject | None = None
    condition: str | None = None
    deletion_policy: Any = None
    update_replace_policy: Any = None
    depends_on: str | list[str] = []
    metadata: JsonObject = {}

    @property
    def construct_path(self) -> str | None:
        path = self.metadata.get("aws:cdk:path")
        return path if isinstance(path, str) and path else None


class Parameter(msgspec.Struct, rename="pascal"):
    type: str = "String"
    default: str | int | float | bool | None = None


class Export(msgspec.Struct, rename="pascal"):
    name: Any


class Output(msgspec.Struct, rename="pascal"):
    value: Any = None
    export: Export | None = None
    condition: str | None = None


class Template(msgspec.Struct, rename="pascal"):
    resources: dict[str, Resource] = {}
    parameters: dict[str, Parameter] = {}
    conditions: JsonObject = {}
    mappings: JsonObject = {}
    outputs: dict[str, Output] = {}
    transform: Any = None


def list_artifacts(reader: AssemblyReader) -> list[Artifact]:
    """Return the assembly's stacks. Without a manifest, each `STACK.template.json` is a stack in the store's region."""
    if (body := reader.read(_MANIFEST_FILE)) is not None:
        return list(_parse_manifest(reader, "", body, {""}))
    matches = map(_TEMPLATE_FILE.fullmatch, sorted(reader.list_names()))
    return [Artifact(match[1], match[0]) for match in matches if match]


def parse_template(body: bytes, location: str) -> Template:
    text = decode_text(body, location, MAX_FILE_BYTES)
    require_max_depth([parse_json(text, JsonObject, location, _TEMPLATE_DESCRIPTION)], location)
    template = parse_json(text, Template, location, _TEMPLATE_DESCRIPTION)
    if template.transform or '"Fn::Transform"' in text:
        raise TerminalError(
            Reason.INVALID_INPUT,
            f"{location} uses a macro, which only CloudFormation can expand. Exclude its stack, or list its moves "
            "in a StateRefactor without `templates`.",
        )
    return template


def list_nested_stacks(stack: Stack, template: Template, state: CdkdState) -> Iterator[tuple[Stack, Resource]]:
    """Yield the nested stacks that both `template` and `state` have."""
    name, region = split_stack_name(stack.name)
    for logical_id, resource in template.resources.items():
        if resource.type == NESTED_STACK and logical_id in state.records:
            yield Stack(f"{name}~{logical_id}/{region}"), resource


def get_nested_template_path(parent_file: str, resource: Resource) -> str:
    """Return the path in the assembly of the template of the nested stack `resource`, which `parent_file` declares."""
    name = resource.metadata.get("aws:asset:path")
    if not isinstance(name, str):
        raise TerminalError(Reason.TEMPLATES_NOT_FOUND, f"{parent_file} has no `aws:asset:path` metadata for it.")
    return _join_inside_assembly(posixpath.dirname(parent_file), name, parent_file)


def remove_overridden_defaults(template: Template, resource: Resource) -> Template:
    """Return the child's `template` without the parameter defaults that its parent's `resource` overrides."""
    overrides = (resource.properties or {}).get("Parameters")
    parameters = {
        name: replace(parameter, default=None) if isinstance(overrides, dict) and name in overrides else parameter
        for name, parameter in template.parameters.items()
    }
    return replace(template, parameters=parameters)


def create_missing_file_error(reader: AssemblyReader, name: str) -> TerminalError:
    problem = f"{reader.get_location(name)} is missing, and the assembly's manifest lists it."
    return TerminalError(Reason.TEMPLATES_NOT_FOUND, f"{problem} Add the file, or run `cdk synth` again.")


def _parse_manifest(reader: AssemblyReader, directory: str, body: bytes, visited: set[str]) -> Iterator[Artifact]:
    location = reader.get_location(posixpath.join(directory, _MANIFEST_FILE))
    text = decode_text(body, location, MAX_FILE_BYTES)
    manifest = parse_json(text, _Manifest, location, "the manifest of a cloud assembly")
    if manifest.missing:
        raise TerminalError(
            Reason.INVALID_INPUT,
            f"{location} lacks context that CDK must look up, so its templates contain placeholder values. "
            "Run `cdk synth` with credentials, or commit cdk.context.json.",
        )
    for name, entry in manifest.artifacts.items():
        if entry.type == "aws:cloudformation:stack":
            environment = _ENVIRONMENT.fullmatch(entry.environment)
            file = _join_inside_assembly(directory, entry.properties.template_file, location)
            yield Artifact(entry.properties.stack_name or name, file, *(environment.groups() if environment else ()))
        elif entry.type == "cdk:cloud-assembly":
            stage = _join_inside_assembly(directory, entry.properties.directory_name, location)
            if stage not in visited:
                visited.add(stage)
                if (stage_body := reader.read(file := f"{stage}/{_MANIFEST_FILE}")) is None:
                    raise create_missing_file_error(reader, file)
                yield from _parse_manifest(reader, stage, stage_body, visited)


def _join_inside_assembly(directory: str, name: str, location: str) -> str:
    if "\\" in name or not name.isprintable() or {"", ".", ".."} & set(name.split("/")):
        message = f"{location} names {name!r}, which is not inside the assembly. Run `cdk synth` again."
        raise TerminalError(Reason.INVALID_INPUT, message)
    return posixpath.join(directory, name)
