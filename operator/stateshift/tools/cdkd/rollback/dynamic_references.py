"""Parsing and resolution of `{{resolve:...}}` references. A resolved secret is held only for one API call."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.errors import AwsApiError, OperationError
from stateshift.tools.cdkd.rollback.resources import Provenance, iter_strings
from stateshift.tools.cdkd.state import CdkdState

_MASKED_VALUE = "***"
_TOKEN = re.compile(r"\{\{resolve:([^{}]*)\}\}")
_ARN_PREFIX = r"arn:[^:]*:[^:]*:(?P<region>[a-z0-9-]+):\d*:"
_SECRET_REFERENCE = re.compile(
    rf"secretsmanager:(?P<name>{_ARN_PREFIX}secret:[^:]+|[^:]+)"
    r"(:(SecretString)?(:(?P<key>[^:]*)(:(?P<stage>[^:]*)(:(?P<version>[^:]*))?)?)?)?"
)
_PARAMETER_REFERENCE = re.compile(rf"ssm(-secure)?:(?P<name>{_ARN_PREFIX}[^:]+|[^:]+)(:(?P<version>[^:]+))?")

RequestSender = Callable[[str, JsonObject, str], JsonObject]
"""Sends one AWS request. The arguments are the API name, the parameters and the region."""


@dataclass(frozen=True)
class _Reference:
    service: str
    name: str
    region: str
    key: str | None
    stage: str | None
    version: str | None
    deployed_version: str | None
    """The version that was resolved at deploy time, if the reference does not specify `version`."""


@dataclass(frozen=True)
class ReferenceScope:
    """The default region of a stack's dynamic references."""

    region: str
    is_region_ambiguous: bool
    """Whether a reference without an ARN may have come from a stack in another region."""

    @staticmethod
    def from_state(state: CdkdState, region: str) -> "ReferenceScope":
        fields = [state.get_field(name) for name in ("imports", "outputReads")]
        reads = [read for field in fields if isinstance(field, list) for read in field if isinstance(read, dict)]
        has_cross_region_read = any(read.get("sourceRegion", region) != region for read in reads)
        return ReferenceScope(region, has_cross_region_read or "parentStack" in state.fields)

    def require_resolvable(self, value: object, provenance: Mapping[str, Provenance]) -> None:
        """Raise OperationError if `value` contains a masked value or an unsupported reference. Does not call AWS."""
        for text in iter_strings(value):
            if text == _MASKED_VALUE:
                raise OperationError(f"A previous property value was stored as {_MASKED_VALUE} and cannot be restored.")
            if "{{resolve:" in _TOKEN.sub("", text):
                raise OperationError("A property contains a malformed dynamic reference.")
            for token in _TOKEN.finditer(text):
                self._parse_reference(token, provenance)

    def resolve_secrets(self, value: Any, provenance: Mapping[str, Provenance], send_request: RequestSender) -> Any:
        """Return a copy of `value` in which each reference is replaced by its secret."""
        self.require_resolvable(value, provenance)
        read_secret = cache(lambda reference: _read_secret(reference, send_request))

        def resolve_node(node: Any) -> Any:
            if isinstance(node, dict):
                return {name: resolve_node(child) for name, child in node.items()}
            if isinstance(node, list):
                return [resolve_node(child) for child in node]
            if isinstance(node, str):
                return _TOKEN.sub(lambda token: read_secret(self._parse_reference(token, provenance)), node)
            return node

        return resolve_node(value)

    def _parse_reference(self, token: re.Match[str], provenance: Mapping[str, Provenance]) -> _Reference:
        match = _SECRET_REFERENCE.fullmatch(token[1]) or _PARAMETER_REFERENCE.fullmatch(token[1])
        if match is None:
            raise OperationError("A property contains a dynamic reference that this release cannot resolve.")
        origin, groups = provenance.get(token[0], Provenance()), match.groupdict()
        region = groups["region"] or origin.region
        if region is None and self.is_region_ambiguous:
            raise OperationError("A property refers to a secret by name, and the state does not record its region.")
        deployed_version = str(origin.versions[0]) if len(origin.versions) == 1 and not groups["version"] else None
        service = "secretsmanager" if match.re is _SECRET_REFERENCE else "ssm"
        key, stage, version = (groups.get(name) or None for name in ("key", "stage", "version"))
        return _Reference(service, groups["name"], region or self.region, key, stage, version, deployed_version)


def _read_secret(reference: _Reference, send_request: RequestSender) -> str:
    read_version = _read_parameter if reference.service == "ssm" else _read_secret_string
    if reference.deployed_version:
        try:
            return read_version(reference, reference.deployed_version, send_request)
        except AwsApiError as error:
            if not error.is_not_found:
                raise OperationError(str(error)) from None
    try:
        return read_version(reference, reference.version, send_request)
    except AwsApiError as error:  # The caller must not mistake a missing secret for a missing resource.
        raise OperationError(f"Cannot read a referenced secret: {error}") from None


def _read_parameter(reference: _Reference, version: str | None, send_request: RequestSender) -> str:
    name = f"{reference.name}:{version}" if version else reference.name
    response = send_request("ssm.get_parameter", {"Name": name, "WithDecryption": True}, reference.region)
    return str(response["Parameter"]["Value"])


def _read_secret_string(reference: _Reference, version: str | None, send_request: RequestSender) -> str:
    version_selector = {"VersionId": version} if version else {"VersionStage": reference.stage}
    parameters = {"SecretId": reference.name, **version_selector}
    response = send_request("secretsmanager.get_secret_value", parameters, reference.region)
    try:
        value = json.loads(response["SecretString"])[reference.key] if reference.key else response["SecretString"]
    except (ValueError, LookupError, TypeError):
        raise OperationError("A referenced secret has no SecretString, or lacks the referenced JSON key.") from None
    return value if isinstance(value, str) else json.dumps(value)
