"""The inputs of one stack's template other than its resources: parameters, exports and asset stores."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any
from uuid import UUID

import msgspec

from stateshift.api.reasons import Reason
from stateshift.api.refactor import TemplateInputs
from stateshift.core.changes import Stack
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json
from stateshift.detect.compare import UnknownValue
from stateshift.detect.inputs import require_max_depth
from stateshift.tools.cdkd.backend import CdkdStateClient
from stateshift.tools.cdkd.detect.assembly import Parameter, Template
from stateshift.tools.cdkd.detect.unknown_values import PartialString, StringVariants, concatenate_parts
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CdkdState

NO_VALUE = object()

_MAX_EXPANDED_CHARACTERS = 2**26
"""The limit on the output of one template's functions. Nested functions can expand a short template exponentially."""
_PARTITIONS = {
    "cn-": ("aws-cn", "amazonaws.com.cn"),
    "us-gov-": ("aws-us-gov", "amazonaws.com"),
    "us-iso-": ("aws-iso", "c2s.ic.gov"),
    "us-isob-": ("aws-iso-b", "sc2s.sgov.gov"),
    "us-isof-": ("aws-iso-f", "csp.hci.ic.gov"),
    "eu-isoe-": ("aws-iso-e", "cloud.adc-e.uk"),
    "eusc-": ("aws-eusc", "amazonaws.eu"),
    "": ("aws", "amazonaws.com"),
}
_SSM_TYPE = re.compile(r"AWS::SSM::Parameter::Value<(.+)>")
_SSM_REFERENCE = re.compile(r"\{\{resolve:ssm:([^{}]++)\}\}")
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")
_ASSET_STORE = r"(?<![\w.-])cdk-[a-z0-9]+-(container-)?assets-[0-9]{{12}}-{region}(?![\w-])"


class _BootstrapFile(msgspec.Struct, rename="camel"):
    asset_bucket: str
    container_repo: str


class _StackOutputs(msgspec.Struct, rename="camel"):
    outputs: JsonObject = {}
    export_names: list[str] | None = None


class BucketEnvironment:
    """The values that templates read from outside the assembly, as last deployed. Each is loaded on first use."""

    def __init__(self, client: CdkdStateClient, inputs: TemplateInputs, get_account: Callable[[], str | None]) -> None:
        self.inputs = inputs
        self._client = client
        self._get_account = get_account
        self.get_asset_stores = cache(self._read_asset_stores)

    @cached_property
    def account(self) -> str | None:
        return self._get_account()

    def get_export(self, name: str, region: str) -> Any:
        by_region = self._exports_by_name.get(name, {})
        return by_region.get(region, next(iter(by_region.values())) if len(by_region) == 1 else None)

    def get_outputs(self, stack: Stack) -> Mapping[str, Any]:
        return self._outputs_by_stack.get(stack.name, _StackOutputs()).outputs

    def _read_asset_stores(self, region: str) -> tuple[str, str] | None:
        """Return the bucket and the repository that cdkd substitutes for CDK's, or None if it substitutes none."""
        if blob := self._client.read_outside_prefix(f"cdkd-bootstrap/{region}.json"):
            bootstrap = decode_json(blob.body, _BootstrapFile, self._client.object_store.get_uri(blob.key))
            return bootstrap.asset_bucket, bootstrap.container_repo
        return None

    @cached_property
    def _outputs_by_stack(self) -> Mapping[str, _StackOutputs]:
        stacks, object_store = list(self._client.list_stacks()), self._client.object_store
        outputs = {}
        for stack, blob in zip(stacks, object_store.read_all(map(self._client.get_key, stacks)), strict=True):
            if blob:
                outputs[stack] = decode_json(blob.body, _StackOutputs, object_store.get_uri(blob.key))
                require_max_depth([outputs[stack].outputs], object_store.get_uri(blob.key))
        return outputs

    @cached_property
    def _exports_by_name(self) -> Mapping[str, JsonObject]:
        """Each export's value in each region."""
        exports: dict[str, JsonObject] = {}
        for stack, stack_outputs in self._outputs_by_stack.items():
            for name in stack_outputs.outputs if stack_outputs.export_names is None else stack_outputs.export_names:
                exports.setdefault(name, {})[split_stack_name(stack)[1]] = stack_outputs.outputs.get(name)
        return exports


class Scope:
    def __init__(self, stack: Stack, template: Template, state: CdkdState, environment: BucketEnvironment) -> None:
        self.stack = stack
        self.name, self.region = split_stack_name(stack.name)
        self.template = template
        self.state = state
        self.environment = environment
        self.condition_cache: dict[str, bool | UnknownValue] = {}
        self._expanded_characters = 0

    def count_expansion(self, character_count: int) -> None:
        """Add to the size of the functions' output. Raise `LimitExceeded` once the total is above the limit."""
        self._expanded_characters += character_count
        if self._expanded_characters > _MAX_EXPANDED_CHARACTERS:
            raise TerminalError(
                Reason.LIMIT_EXCEEDED,
                f"The functions in the template of {self.stack} produce more than the limit of "
                f"{_MAX_EXPANDED_CHARACTERS >> 20} MiB. Check the code that generated the template.",
            )

    def resolve_name(self, name: str) -> Any:
        """Return the value of the parameter or pseudo parameter `name`."""
        if name in self.template.parameters:
            return self._resolve_parameter(name, self.template.parameters[name])
        if name == "AWS::AccountId":
            return self._account
        if name == "AWS::StackId":
            return self._build_stack_id()
        return self._pseudo_parameters.get(name, UnknownValue(f"{name}, which the template does not declare"))

    def list_zones(self, region: str) -> Any:
        region = region or self.region
        zones = [zone for zone in self.environment.inputs.availability_zones if zone.startswith(region)]
        return zones or UnknownValue(f"the availability zones of {region}, which have not been supplied")

    def rewrite_strings(self, value: Any) -> Any:
        """Return the resolved `value` with the substitutions that cdkd makes in strings before it records them."""
        if isinstance(value, str):
            return self._expand_variants(value) if "assets-" in value or "{{resolve:ssm:" in value else value
        if isinstance(value, dict):
            return {key: self.rewrite_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.rewrite_strings(item) for item in value]
        if isinstance(value, PartialString):
            return replace(value, literals=tuple(map(self._replace_asset_stores, value.literals)))
        return value

    @cached_property
    def _pseudo_parameters(self) -> Mapping[str, Any]:
        partition, suffix = next(values for prefix, values in _PARTITIONS.items() if self.region.startswith(prefix))
        return {
            "AWS::Region": self.region,
            "AWS::StackName": self.name,
            "AWS::Partition": partition,
            "AWS::URLSuffix": suffix,
            "AWS::NotificationARNs": [],
            "AWS::NoValue": NO_VALUE,
        }

    @property
    def _account(self) -> str | UnknownValue:
        return self.environment.account or UnknownValue("the account, which has not been supplied")

    def _build_stack_id(self) -> Any:
        if receiver_id := self.state.get_field("signalReceiverStackId"):
            return receiver_id
        suffix = "cdkd"
        if self.state.get_field("stackIdFromInstance"):
            digest = hashlib.sha256(f"AWS::StackId\0{self.state.metadata.stack_instance_id}".encode()).digest()
            suffix = str(UUID(bytes=digest[:16], version=4))
        prefix = f"arn:{self._pseudo_parameters['AWS::Partition']}:cloudformation:{self.region}:"
        return concatenate_parts([prefix, self._account, f":stack/{self.name}/{suffix}"])

    def _resolve_parameter(self, name: str, parameter: Parameter) -> Any:
        inputs, type = self.environment.inputs, parameter.type
        text = inputs.parameters.get(name, format_scalar(parameter.default))
        if text is None:
            return UnknownValue(f"the parameter {name}, which has not been supplied")
        if match := _SSM_TYPE.fullmatch(type):
            if text not in inputs.ssm:
                return UnknownValue(f"the SSM parameter that {name} names, which has not been supplied")
            text, type = inputs.ssm[text], match[1]
        if type == "CommaDelimitedList" or type.startswith("List<"):
            return [_parse_number(item.strip()) if type == "List<Number>" else item.strip() for item in text.split(",")]
        return _parse_number(text) if type == "Number" else text

    def _expand_variants(self, text: str) -> str | UnknownValue:
        """cdkd records a SecureString unresolved, and replaces an asset store only if it is configured to."""
        ssm = self.environment.inputs.ssm
        variants = {text, self._replace_asset_stores(text)}
        variants |= {_SSM_REFERENCE.sub(lambda match: ssm.get(match[1], match[0]), variant) for variant in variants}
        is_complete = all(name in ssm for name in _SSM_REFERENCE.findall(text))
        cause = "" if is_complete else "an SSM parameter, which has not been supplied"
        return StringVariants(cause, tuple(sorted(variants))) if cause or len(variants) > 1 else text

    def _replace_asset_stores(self, text: str) -> str:
        if "assets-" in text and (stores := self.environment.get_asset_stores(self.region)):
            return re.sub(_ASSET_STORE.format(region=self.region), lambda match: stores[bool(match[1])], text)
        return text


def format_scalar(value: Any) -> str | None:
    """Format a string, number or boolean as JavaScript does. Return None for any other value."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value) if isinstance(value, int | float) else None


def _parse_number(text: str) -> str | float:
    """Return `text` unchanged if it is not a number."""
    return (float(text) if "." in text else int(text)) if _NUMBER.fullmatch(text) else text
