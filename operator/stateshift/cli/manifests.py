"""Loading of the manifests in `-f`, validated as strictly as by `kubectl apply`."""

import base64
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError
from pydantic_core import ErrorDetails

from stateshift.api.kinds import KINDS, RunResource, format_field_path
from stateshift.api.model import API_VERSION, GROUP, Resource
from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.cli.yaml_files import Document, read_documents
from stateshift.core.errors import TerminalError
from stateshift.core.text import find_similar, format_list

R = TypeVar("R", bound=Resource)

# The models ignore unknown fields at these two levels, which would hide a misindented `moves` or a misspelt namespace.
_TOP_FIELDS = {"apiVersion", "kind", "metadata", "spec", "status"}
_METADATA_FIELDS = {"name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"}
_METADATA_FIELDS |= {"uid", "resourceVersion", "generation", "managedFields", "selfLink", "creationTimestamp"}
_METADATA_FIELDS |= {"deletionTimestamp", "deletionGracePeriodSeconds"}


class ConfigMap(Resource):
    data: dict[str, Annotated[str, AfterValidator(str.encode)]] = {}  # noqa: RUF012
    binary_data: dict[str, Annotated[str, AfterValidator(base64.b64decode)]] = {}  # noqa: RUF012


@dataclass
class Manifests:
    namespace: str
    """The default for manifests that specify no namespace."""
    stores: list[StateStore] = field(default_factory=list)
    run_resources: list[RunResource] = field(default_factory=list)
    _resources: dict[tuple[str, str, str], tuple[Resource, Document]] = field(default_factory=dict)
    _config_maps: dict[tuple[str, str], Document] = field(default_factory=dict)

    def get_config_map(self, namespace: str, name: str) -> Mapping[str, bytes] | None:
        """Return a ConfigMap's data. It is validated on use, because a directory may contain unrelated ConfigMaps."""
        document = self._config_maps.get((namespace, name))
        if document is None:
            return None
        config_map = _validate_model(ConfigMap, document, document.to_python())
        content: dict[str, Any] = config_map.data | config_map.binary_data
        return content

    def add_document(self, document: Document) -> None:
        kind, version = document.get_text("kind"), document.get_text("apiVersion")
        if items := (kind.endswith("List") and document.get_child("items")) or (document.list_items() and document):
            for item in items.list_items():
                self.add_document(item)
        elif (kind, version) == ("ConfigMap", "v1") and (metadata := document.get_child("metadata")):
            self._config_maps[metadata.get_text("namespace") or self.namespace, metadata.get_text("name")] = document
        elif kind in KINDS or version.startswith(GROUP):
            self._add_resource(self._parse_resource(document, kind, version), document)

    def _parse_resource(self, document: Document, kind: str, version: str) -> StateStore | RunResource:
        body = document.to_python()
        if version != API_VERSION:
            raise _create_spec_error(document, ("apiVersion",), f"must be {API_VERSION}")
        if kind not in KINDS:
            raise _create_spec_error(document, ("kind",), f"must be one of {format_list(KINDS)}")
        for name in body.keys() - _TOP_FIELDS:
            raise _create_spec_error(
                document, (name,), _describe_unknown_field(str(name), _TOP_FIELDS, _list_field_names(KINDS[kind]))
            )
        if isinstance(metadata := body.get("metadata"), dict):
            for name in metadata.keys() - _METADATA_FIELDS:
                raise _create_spec_error(
                    document, ("metadata", name), _describe_unknown_field(str(name), _METADATA_FIELDS)
                )
            metadata["namespace"] = metadata.get("namespace") or self.namespace
            if "generateName" in metadata:
                metadata.setdefault("name", generate_name(str(metadata["generateName"])))
        return _validate_model(KINDS[kind], document, body)

    def _add_resource(self, resource: StateStore | RunResource, document: Document) -> None:
        key = resource.kind, resource.metadata.namespace, resource.metadata.name
        first, first_document = self._resources.setdefault(key, (resource, document))
        if first != resource:
            raise TerminalError(
                Reason.AMBIGUOUS,
                f"{document.get_location()}: {key[0]} {key[1]}/{key[2]} is also at {first_document.get_location()}, "
                "with another spec. Rename one of the two resources.",
            )
        if first is resource and isinstance(resource, StateStore):
            self.stores.append(resource)
        elif first is resource and isinstance(resource, RunResource):
            self.run_resources.append(resource)


def load_manifests(paths: Iterable[str], namespace: str | None = None) -> Manifests:
    """Read the stateshift resources and ConfigMaps in `paths`, and ignore other kinds."""
    manifests = Manifests(namespace or "default")
    for document in read_documents(paths):
        manifests.add_document(document)
    return manifests


def generate_name(prefix: str) -> str:
    """Complete a `generateName`. The suffix is longer than the API server's, because a reused name cannot run."""
    return prefix[:55] + secrets.token_hex(4)


def _validate_model(model: type[R], document: Document, body: object) -> R:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        # A misspelt field also makes the right one missing, and the misspelling is the more useful error.
        details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        raise _create_spec_error(document, details["loc"], _describe_error(model, details)) from None


def _describe_error(model: type[BaseModel], details: ErrorDetails) -> str:
    value = details["input"]
    if details["type"] == "extra_forbidden":
        name, fields = str(details["loc"][-1]), _list_field_names(model)
        return _describe_unknown_field(name, fields, fields)
    if details["type"] == "string_type" and isinstance(value, int | float | date):
        parsed_type = (
            "true or false" if isinstance(value, bool) else "a date" if isinstance(value, date) else "a number"
        )
        return f"YAML reads this as {parsed_type}, which can change its spelling. Quote the value"
    if details["type"] == "string_pattern_mismatch" and details["loc"][-1] in ("name", "namespace"):
        return "must be lower-case letters, digits, dashes and dots, with a letter or a digit at each end"
    messages = {"tuple_type": "must be a list", "model_type": "must be a mapping", "missing": "is required"}
    return messages.get(details["type"], details["msg"].removeprefix("Value error, "))


def _describe_unknown_field(name: str, valid_names: Iterable[str], other_level_names: Iterable[str] = ()) -> str:
    if name in other_level_names:
        return "no such field at this level. Check its indentation"
    # Names of a very different length would match as substrings, such as `remove` for `move`.
    candidates = sorted(candidate for candidate in valid_names if 2 / 3 < len(name) / len(candidate) < 3 / 2)
    nearest_names = find_similar(name, candidates, limit=1, min_score=60)
    return f"no such field. The nearest is `{nearest_names[0]}`" if nearest_names else "no such field"


def _list_field_names(model: type[BaseModel]) -> set[str]:
    return {name for schema in model.model_json_schema()["$defs"].values() for name in schema.get("properties", ())}


def _create_spec_error(document: Document, path: tuple[Any, ...], message: str) -> TerminalError:
    return TerminalError(Reason.INVALID_SPEC, f"{document.get_location(path)}: {format_field_path(path)}: {message}.")
