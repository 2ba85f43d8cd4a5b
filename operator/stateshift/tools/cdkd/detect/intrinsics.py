"""Resolving a template's intrinsic functions against the records in state, as cdkd does, without calling AWS.

A value that cannot be resolved, such as a malformed function, becomes an `UnknownValue` with the cause. An import is
resolved in the new template that exports it, because that stack is deployed first.
"""

import base64
import ipaddress
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import DestroyGuard, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json
from stateshift.detect.compare import ABSENT, UnknownValue, compare, get_at_path, iter_leaves
from stateshift.detect.inputs import require_max_depth
from stateshift.tools.cdkd.detect.assembly import Output, Resource
from stateshift.tools.cdkd.detect.scope import NO_VALUE, Scope, format_scalar
from stateshift.tools.cdkd.detect.unknown_values import PartialString, Reference, concatenate_parts, propagate_unknowns
from stateshift.tools.cdkd.state import CdkdState, is_custom_resource

ReferenceLookup = Callable[[Reference], Any]

_SUB_VARIABLE = re.compile(r"\$\{([^${}]++)\}")
_LEAF_OVERHEAD = 32
_MAX_SUBNETS = 256
_CIRCULAR = UnknownValue("a definition that refers to itself")
_MASK = "***"
_MASKED_VALUE = UnknownValue("a secret that cdkd has masked")


class App:
    """The stacks that are deployed together."""

    def __init__(self, scopes: Mapping[Stack, Scope], guards: Mapping[StackAddress, DestroyGuard] = {}) -> None:
        """`guards` has the destroy guards that the stacks' records still carry."""
        self.scopes = scopes
        self.guards = guards
        self.exports: dict[tuple[str, str], tuple[Scope, Output]] = {}
        """The output that declares each export, by region and export name."""
        for scope in scopes.values():
            for output in scope.template.outputs.values():
                if output.export and self.evaluate_condition(scope.stack, output.condition) is True:
                    name = self._resolve_value(scope, _reject_reference, output.export.name)
                    if isinstance(name, str):
                        self.exports[scope.region, name] = scope, output

    def list_addresses(self) -> Iterator[StackAddress]:
        """Yield the address of each resource whose condition is true or unknown."""
        for stack, scope in self.scopes.items():
            for logical_id, resource in scope.template.resources.items():
                if self.evaluate_condition(stack, resource.condition) is not False:
                    yield StackAddress(stack, logical_id)

    def get_resource(self, address: StackAddress) -> Resource:
        return self.scopes[address.stack].template.resources[address.address]

    def resolve_resource(self, address: StackAddress, lookup: ReferenceLookup) -> JsonObject:
        scope, resource = self.scopes[address.stack], self.get_resource(address)
        policies = resource.deletion_policy, resource.update_replace_policy
        declaration = build_comparable(resource.type, resource.properties or {}, *policies)
        resolved_value: JsonObject = scope.rewrite_strings(self._resolve_value(scope, lookup, declaration))
        return resolved_value

    def evaluate_condition(self, stack: Stack, condition: str | None) -> bool | UnknownValue:
        if condition is None:
            return True
        expression = {"Fn::If": [condition, True, False]}
        result: bool | UnknownValue = self._resolve_value(self.scopes[stack], _reject_reference, expression)
        return result

    def _resolve_value(self, scope: Scope, lookup: ReferenceLookup, value: Any) -> Any:
        try:
            return _Resolver(self, scope, lookup, {}).resolve_value(value)
        except RecursionError:
            raise TerminalError(
                Reason.LIMIT_EXCEEDED,
                f"The template of {scope.stack} has a chain of conditions or imports that exceeds the recursion limit. "
                "Check the code that generated the template.",
            ) from None


class _Resolver:
    """The method for an intrinsic function returns None if its arguments are malformed."""

    def __init__(self, app: App, scope: Scope, lookup: ReferenceLookup, output_cache: dict[int, Any]) -> None:
        self._app = app
        self._scope = scope
        self._lookup = lookup
        self._output_cache = output_cache

    def resolve_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [resolved for item in value if (resolved := self.resolve_value(item)) is not NO_VALUE]
        if not isinstance(value, dict):
            return value
        if len(value) == 1:
            ((name, argument),) = value.items()
            if name == "Ref" or name.startswith("Fn::"):
                return self._call_function(name, argument)
        return {key: resolved for key, item in value.items() if (resolved := self.resolve_value(item)) is not NO_VALUE}

    def _call_function(self, name: str, argument: Any) -> Any:
        if name in _LAZY_FUNCTIONS:
            result = _LAZY_FUNCTIONS[name](self, argument)
        else:
            argument = self.resolve_value(argument)
            result = propagate_unknowns(argument) or self._call_eager_function(name, argument)
        if result is None:
            return UnknownValue(f"{name[:40]}, which is malformed here or needs AWS")
        self._scope.count_expansion(_estimate_size(result))
        return result

    def _call_eager_function(self, name: str, argument: Any) -> Any:
        """`argument` is resolved, and contains no unknown value."""
        match name, argument:
            case "Fn::Split", [str(delimiter), str(text)] if delimiter:
                return text.split(delimiter)
            case "Fn::Base64", str(text):
                return base64.b64encode(text.encode()).decode()
            case "Fn::Cidr", [str(block), count, host_bits]:
                return _split_cidr(block, _parse_unsigned(count), _parse_unsigned(host_bits))
            case "Fn::GetAZs", str(region):
                return self._scope.list_zones(region)
            case "Fn::ImportValue", str(export_name):
                return self._resolve_import(export_name)
            case "Fn::FindInMap", [str(map_name), top_key, second_key, *options]:
                path = map_name, format_scalar(top_key) or "", format_scalar(second_key) or ""
                value = get_at_path(self._scope.template.mappings, path)
                value = get_at_path(options, (0, "DefaultValue")) if value is ABSENT else value
                return None if value is ABSENT else value
            case "Fn::GetStackOutput", {"StackName": str(stack_name), "OutputName": str(output)}:
                stack = Stack(f"{stack_name}/{argument.get('Region') or self._scope.region}")
                return None if "RoleArn" in argument else self._resolve_stack_output(stack, output)
        return None

    def _resolve_ref(self, name: Any) -> Any:
        if not isinstance(name, str):
            return None
        if name in self._scope.template.resources:
            return self._lookup(Reference(StackAddress(self._scope.stack, name)))
        return self._scope.resolve_name(name)

    def _resolve_get_att(self, argument: Any) -> Any:
        match argument.split(".", 1) if isinstance(argument, str) else self.resolve_value(argument):
            case [str(name), str(attribute)] if name in self._scope.template.resources:
                return self._lookup(Reference(StackAddress(self._scope.stack, name), attribute))
            case list(arguments):
                return propagate_unknowns(arguments)
        return None

    def _resolve_if(self, argument: Any) -> Any:
        match argument:
            case [str(name), if_true, if_false]:
                result = self._evaluate_condition({"Condition": name})
                return self.resolve_value(if_true if result else if_false) if isinstance(result, bool) else result
        return None

    def _evaluate_condition(self, expression: Any) -> bool | UnknownValue:
        match expression:
            case bool():
                return expression
            case {"Condition": str(name)} if name in self._scope.template.conditions:
                cache = self._scope.condition_cache
                if name not in cache:
                    cache[name] = _CIRCULAR
                    resolver = _Resolver(self._app, self._scope, _reject_reference, {})
                    cache[name] = resolver._evaluate_condition(self._scope.template.conditions[name])
                return cache[name]
            case {"Fn::Equals": [left, right]}:
                operands = [self.resolve_value(left), self.resolve_value(right)]
                return propagate_unknowns(operands) or compare(*operands).is_same
            case {"Fn::Not": [operand]}:
                result = self._evaluate_condition(operand)
                return result if isinstance(result, UnknownValue) else not result
            case {"Fn::And": list(operands)} | {"Fn::Or": list(operands)}:
                is_or, results = "Fn::Or" in expression, [self._evaluate_condition(operand) for operand in operands]
                unknowns = (result for result in results if isinstance(result, UnknownValue))
                return is_or if is_or in results else next(unknowns, not is_or)
        return UnknownValue("a condition that is missing or malformed")

    def _resolve_join(self, argument: Any) -> Any:
        match arguments := self.resolve_value(argument):
            case [str(delimiter), list(items)]:
                return self._concatenate_values([part for item in items for part in (delimiter, item)][1:])
        return propagate_unknowns(arguments)

    def _resolve_sub(self, argument: Any) -> Any:
        match [argument, {}] if isinstance(argument, str) else argument:
            case [str(text), dict(variables)]:
                values = {name: self.resolve_value(item) for name, item in variables.items()}
                parts = _SUB_VARIABLE.split(text)
                parts[1::2] = [values[name] if name in values else self._resolve_variable(name) for name in parts[1::2]]
                return self._concatenate_values(parts)
        return None

    def _resolve_variable(self, name: str) -> Any:
        if name.startswith("!"):
            return f"${{{name[1:]}}}"
        return self._call_function("Fn::GetAtt" if "." in name else "Ref", name)

    def _concatenate_values(self, values: list[Any]) -> Any:
        parts: list[Any] = [value if isinstance(value, UnknownValue) else format_scalar(value) for value in values]
        if None in parts:
            return propagate_unknowns(values)
        self._scope.count_expansion(sum(map(_estimate_size, parts)))
        return concatenate_parts(parts)

    def _resolve_select(self, argument: Any) -> Any:
        match arguments := self.resolve_value(argument):
            case [position, list(items)] if (index := _parse_unsigned(position)) is not None:
                if index < len(items) and items[index] is not None:
                    return items[index]
        return propagate_unknowns(arguments)

    def _resolve_import(self, name: str) -> Any:
        if export := self._app.exports.get((self._scope.region, name)):
            return self._resolve_output(*export)
        value = self._scope.environment.get_export(name, self._scope.region)
        return UnknownValue("an export that no stack in the store has") if value is None else _replace_masks(value)

    def _resolve_stack_output(self, stack: Stack, name: str) -> Any:
        if (scope := self._app.scopes.get(stack)) and name in scope.template.outputs:
            return self._resolve_output(scope, scope.template.outputs[name])
        return _replace_masks(self._scope.environment.get_outputs(stack).get(name))

    def _resolve_output(self, scope: Scope, output: Output) -> Any:
        cache = self._output_cache
        if id(output) not in cache:
            cache[id(output)] = _CIRCULAR
            cache[id(output)] = _Resolver(self._app, scope, self._lookup, cache).resolve_value(output.value)
        return cache[id(output)]


_LAZY_FUNCTIONS: Mapping[str, Callable[[_Resolver, Any], Any]] = {
    "Ref": _Resolver._resolve_ref,
    "Fn::GetAtt": _Resolver._resolve_get_att,
    "Fn::If": _Resolver._resolve_if,
    "Fn::Join": _Resolver._resolve_join,
    "Fn::Sub": _Resolver._resolve_sub,
    "Fn::Select": _Resolver._resolve_select,
}
"""The functions that take unresolved arguments, because they can have a result although an argument is unknown."""


def _reject_reference(reference: Reference) -> UnknownValue:
    return UnknownValue(f"the resource {reference.target.address}, where none may be used")


def _parse_unsigned(value: Any) -> int | None:
    digits = format_scalar(value) or ""
    return int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 10 else None


def _split_cidr(block: str, count: int | None, host_bits: int | None) -> list[str] | None:
    if count and count <= _MAX_SUBNETS and host_bits:
        with suppress(ValueError):
            network = ipaddress.ip_network(block, strict=False)
            return list(map(str, islice(network.subnets(new_prefix=network.max_prefixlen - host_bits), count)))
    return None


def _estimate_size(value: Any) -> int:
    if isinstance(value, PartialString):
        return sum(len(literal) + _LEAF_OVERHEAD for literal in value.literals)
    if isinstance(value, dict | list):
        return sum(_estimate_size(leaf) + _LEAF_OVERHEAD for _, leaf in iter_leaves(value))
    return len(value) if isinstance(value, str) else 0


class Record(msgspec.Struct, rename="camel"):
    resource_type: str
    properties: JsonObject
    physical_id: str = ""
    attributes: JsonObject | None = None
    dependencies: list[str] | None = None
    deletion_policy: str | None = None
    update_replace_policy: str | None = None
    unsettled_properties: Any = None
    unsettled_items: Any = None
    masked_property_fingerprints: JsonObject | None = None


def decode_record(state: CdkdState, logical_id: str) -> Record:
    """Return the record with an `UnknownValue` for each masked value."""
    body, location = state.records[logical_id], f"The record {logical_id} in {state.location}"
    record = decode_json(body, Record, location)
    require_max_depth([record.properties, record.attributes], location)
    if _MASK.encode() in bytes(body):
        record.properties, record.attributes = _replace_masks(record.properties), _replace_masks(record.attributes)
    return record


def _replace_masks(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_masks(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_masks(item) for item in value]
    return _MASKED_VALUE if isinstance(value, str) and _MASK in value else value


def build_comparable(type: str, properties: JsonObject, deletion_policy: Any, update_replace_policy: Any) -> JsonObject:
    """Return the fields that cdkd compares to decide whether a resource has changed."""
    if is_custom_resource(type):
        properties = {name: value for name, value in properties.items() if name != "Timestamp"}
    policies = {"DeletionPolicy": deletion_policy, "UpdateReplacePolicy": update_replace_policy}
    return {"Type": type, "Properties": properties} | {name: policy for name, policy in policies.items() if policy}


def resolve_reference(record: Record, attribute: str | None) -> Any:
    """Return the value of an `Fn::GetAtt` of `attribute`, or of a `Ref` if `attribute` is None."""
    if attribute is None:
        return _get_ref_value(record)
    value = (record.attributes or {}).get(attribute, ABSENT)
    if value is ABSENT:
        value = get_at_path(record.attributes, tuple(attribute.split(".")))
    if value is ABSENT or value is None or attribute == "Ipv6CidrBlocks":
        return UnknownValue(f"the attribute {attribute} of an {record.resource_type}, which is not in state")
    return value


def _expand_types(*groups: str) -> set[str]:
    """Expand each `Service::A B` to `AWS::Service::A` and `AWS::Service::B`."""
    return {f"AWS::{group.split('::')[0]}::{name}" for group in groups for name in group.split("::")[1].split()}


# cdkd joins the parts of a compound physical id with `|`. `Ref` returns one part.
_LAST_PART_TYPES = _expand_types(
    "ApiGateway::Model RequestValidator Stage Resource Authorizer",
    "ApiGatewayV2::Stage Route Integration Model Deployment RouteResponse IntegrationResponse",
    "Cognito::UserPoolClient UserPoolResourceServer UserPoolGroup UserPoolIdentityProvider UserPoolDomain UserPoolUser",
    "AppConfig::Environment ConfigurationProfile HostedConfigurationVersion Deployment",
    "AutoScaling::LifecycleHook",
    "CodeDeploy::DeploymentGroup",
)
_FIRST_PART_TYPES = _expand_types(
    "EC2::EIP VPCCidrBlock",
    "ECS::Service",
    "ApiGateway::Deployment DocumentationPart",
    "ApiGatewayV2::Authorizer ApiMapping",
)
_PART_SELECTORS: dict[str, Callable[[list[str]], str | None]] = {
    **dict.fromkeys(_LAST_PART_TYPES, lambda parts: parts[-1]),
    **dict.fromkeys(_FIRST_PART_TYPES, lambda parts: parts[0]),
    "AWS::Route53::RecordSet": lambda parts: parts[1] if len(parts) == 3 else None,
    "AWS::Glue::Table": lambda parts: parts[1] if len(parts) == 2 else None,
}
_REF_ATTRIBUTES = {
    "AWS::AppSync::GraphQLApi": "Arn",
    "AWS::AppSync::ApiKey": "Arn",
    "AWS::AppSync::DataSource": "DataSourceArn",
    "AWS::AppSync::Resolver": "ResolverArn",
    "AWS::S3Vectors::VectorBucket": "VectorBucketArn",
    "AWS::Backup::BackupSelection": "SelectionId",
    "AWS::CodeCommit::Repository": "RepositoryId",
}
_ARN_NAME = re.compile(r"arn:.*?:(?:rule|trail)/(.+)")


def _get_ref_value(record: Record) -> Any:
    type, physical_id = record.resource_type, record.physical_id
    if type in _REF_ATTRIBUTES:
        return resolve_reference(record, _REF_ATTRIBUTES[type])
    if type in ("AWS::Events::Rule", "AWS::CloudTrail::Trail"):
        return match[1].replace("/", "|") if (match := _ARN_NAME.fullmatch(physical_id)) else physical_id
    value: str | None = physical_id
    if type == "AWS::WAFv2::WebACL" or type.startswith("AWS::S3Tables::"):
        value = None
    elif "|" in physical_id:
        value = _PART_SELECTORS[type](physical_id.split("|")) if type in _PART_SELECTORS else None
    return value or UnknownValue(f"the `Ref` of an {type}, which state does not show")
