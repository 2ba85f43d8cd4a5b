"""Handlers for Lambda, and for the types that have no object in AWS."""

import io
import zipfile

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn, join_fields
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler, Setter
from stateshift.tools.cdkd.rollback.resources import Resource, to_tag_map

_NO_VPC: JsonObject = {"SubnetIds": [], "SecurityGroupIds": []}
_FUNCTION_DEFAULTS: JsonObject = {
    "DeadLetterConfig": {"TargetArn": ""},
    "Description": "",
    "Environment": {"Variables": {}},
    "EphemeralStorage": {"Size": 512},
    "FileSystemConfigs": [],
    "Handler": None,
    "ImageConfig": {},
    "KmsKeyArn": "",
    "Layers": [],
    "LoggingConfig": {"LogFormat": "Text"},
    "MemorySize": 128,
    "Role": None,
    "Runtime": None,
    "SnapStart": {"ApplyOn": "None"},
    "Timeout": 3,
    "TracingConfig": {"Mode": "PassThrough"},
    "VpcConfig": _NO_VPC,
}
_MAPPING_DEFAULTS: JsonObject = {
    "BatchSize": None,
    "BisectBatchOnFunctionError": False,
    "DestinationConfig": {"OnFailure": {}},
    "Enabled": True,
    "FilterCriteria": {},
    "FunctionName": None,
    "FunctionResponseTypes": [],
    "MaximumBatchingWindowInSeconds": 0,
    "MaximumRecordAgeInSeconds": -1,
    "MaximumRetryAttempts": -1,
    "ParallelizationFactor": 1,
    "ScalingConfig": {},
    "TumblingWindowInSeconds": 0,
}
_SOURCE_PROPERTIES = ("EventSourceArn", "StartingPosition", "StartingPositionTimestamp")
_PERMISSION_PROPERTIES = (
    "Action", "EventSourceToken", "FunctionName", "FunctionUrlAuthType", "InvokedViaFunctionUrl", "Principal",
    "PrincipalOrgID", "SourceAccount", "SourceArn",
)  # fmt: skip
_LAYER_PROPERTIES = ("CompatibleArchitectures", "CompatibleRuntimes", "Content", "Description", "LicenseInfo")
_GET_FUNCTION = Call("lambda.get_function_configuration", FunctionName=ID)
_UPDATE_FUNCTION = Call("lambda.update_function_configuration", FunctionName=ID)
_GET_MAPPING = Call("lambda.get_event_source_mapping", UUID=ID)
_IN_USE_CODES = ["ResourceInUseException"]
_DELETE_MAPPING = Call("lambda.delete_event_source_mapping", UUID=ID, retry_codes=_IN_USE_CODES)
_REMOVE_PERMISSION = Call(
    "lambda.remove_permission",
    FunctionName=from_property("FunctionName"),
    StatementId=from_id(-1),
    retry_codes=["ResourceConflictException"],
)


def _wait_until_idle(aws: AwsClient, function: Resource) -> JsonObject:
    def read_if_idle() -> JsonObject | None:
        live = _GET_FUNCTION(aws, function)
        return None if live.get("State") == "Pending" or live.get("LastUpdateStatus") == "InProgress" else live

    live = aws.wait_until(read_if_idle, "the function")
    if "Failed" in (live.get("State"), live.get("LastUpdateStatus")):
        reason_code = live.get("LastUpdateStatusReasonCode") or live.get("StateReasonCode")
        raise OperationError(f"Lambda could not apply the change ({reason_code}).")
    return live


def _build_code(aws: AwsClient, function: Resource) -> JsonObject:
    """Return the `Code` parameter. Inline code becomes a ZIP archive of one file, named after the handler's module."""
    code = dict(function.properties["Code"])
    if "ZipFile" in code:
        module = function.properties.get("Handler", "index.handler").rpartition(".")[0] or "index"
        member = zipfile.ZipInfo(module + (".py" if function.properties["Runtime"].startswith("python") else ".js"))
        member.external_attr = 0o644 << 16
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as writer:
            writer.writestr(member, aws.resolve_secrets(code["ZipFile"]))
        code["ZipFile"] = archive.getvalue()
    return code


def _configure_function(aws: AwsClient, change: PropertyChange) -> None:
    default_logging = {"LoggingConfig": {"LogFormat": "Text", "LogGroup": f"/aws/lambda/{change.after.id}"}}
    _UPDATE_FUNCTION.as_patch_setter(_FUNCTION_DEFAULTS | default_logging).apply(aws, change)
    _wait_until_idle(aws, change.after)


@handler.as_setter("Code", "Architectures", required=["Code"])
def _update_code(aws: AwsClient, change: PropertyChange) -> None:
    architectures = change.get_new("Architectures", ["x86_64"])
    code = _build_code(aws, change.after)
    aws.call("lambda.update_function_code", FunctionName=change.after.id, Architectures=architectures, **code)
    _wait_until_idle(aws, change.after)


def _create_function(aws: AwsClient, function: Resource) -> str:
    parameters = function.select_properties([*_FUNCTION_DEFAULTS, "Architectures", "PackageType"])
    aws.call("lambda.create_function", FunctionName=function.id, Code=_build_code(aws, function), **parameters)
    return function.id


def _detach_from_vpc(aws: AwsClient, function: Resource) -> None:
    """Remove the VPC configuration, so that Lambda releases its network interfaces and their subnets sooner."""
    if function.properties.get("VpcConfig"):
        _UPDATE_FUNCTION(aws, function, VpcConfig=_NO_VPC)
        _wait_until_idle(aws, function)


def _configure_mapping(aws: AwsClient, change: PropertyChange) -> None:
    batch_size = 10 if ":sqs:" in change.get_new("EventSourceArn", "") else 100
    update = Call("lambda.update_event_source_mapping", UUID=ID, retry_codes=_IN_USE_CODES)
    update.as_patch_setter(_MAPPING_DEFAULTS | {"BatchSize": batch_size}).apply(aws, change)


def _create_mapping(aws: AwsClient, mapping: Resource) -> str:
    parameters = mapping.select_properties([*_MAPPING_DEFAULTS, *_SOURCE_PROPERTIES])
    return str(aws.call("lambda.create_event_source_mapping", **parameters)["UUID"])


def _find_mapping_id(aws: AwsClient, mapping: Resource) -> str | None:
    filters = {name: mapping.properties[name] for name in ("FunctionName", "EventSourceArn")}
    ids = aws.list_items("lambda.list_event_source_mappings", "EventSourceMappings[].UUID", **filters)
    return next(iter(ids), None)


def _read_mapping_attributes(aws: AwsClient, mapping: Resource) -> JsonObject:
    arn = _GET_MAPPING(aws, mapping).get("EventSourceMappingArn")
    return {"EventSourceMappingArn": arn} if arn else {}


def _add_permission(aws: AwsClient, permission: Resource) -> str:
    """Remove any statement with the same id first, because a statement cannot be updated."""
    _REMOVE_PERMISSION.call_if_exists(aws, permission)
    add = Call("lambda.add_permission", StatementId=from_id(-1), retry_codes=["ResourceConflictException"])
    add(aws, permission, **permission.select_properties(_PERMISSION_PROPERTIES))
    return permission.id


def _update_permission(aws: AwsClient, change: PropertyChange) -> None:
    _add_permission(aws, change.after)
    if _list_statement_keys(change.before) != _list_statement_keys(change.after):
        _REMOVE_PERMISSION.call_if_exists(aws, change.before)


def _list_statement_keys(permission: Resource) -> list[str]:
    function = permission.properties["FunctionName"].rpartition("function:")[2]
    return [f"{function}|{from_id(-1)(permission)}"]


def _get_layer_name(version: Resource) -> str:
    return version.id.split(":")[-2]


def _publish_layer(aws: AwsClient, version: Resource) -> str:
    publish = Call("lambda.publish_layer_version", LayerName=_get_layer_name)
    return str(publish(aws, version, **version.select_properties(_LAYER_PROPERTIES))["LayerVersionArn"])


def _find_newest_layer_version(aws: AwsClient, version: Resource) -> str | None:
    versions = aws.list_items("lambda.list_layer_versions", "LayerVersions", LayerName=_get_layer_name(version))
    return str(max(versions, key=lambda item: item["Version"])["LayerVersionArn"]) if versions else None


_INVOKE_KEY: JsonObject = {"FunctionName": from_id(0), "Qualifier": from_id(1)}
_INVOKE_PROPERTIES = ("DestinationConfig", "MaximumEventAgeInSeconds", "MaximumRetryAttempts")
_URL_DEFAULTS: JsonObject = {"AuthType": None, "Cors": {}, "InvokeMode": "BUFFERED"}
_URL_KEY: JsonObject = {"FunctionName": from_property("TargetFunctionArn"), "Qualifier": from_property("Qualifier")}

HANDLERS = {
    "Lambda::Function": ResourceHandler(
        Call("lambda.delete_function", FunctionName=ID).as_delete(before=[handler.ignore_errors(_detach_from_vpc)]),
        [
            Setter(_FUNCTION_DEFAULTS, _configure_function, ["Handler", "Role", "Runtime"]),
            _update_code,
            handler.put_or_delete(
                "ReservedConcurrentExecutions",
                Call(
                    "lambda.put_function_concurrency",
                    FunctionName=ID,
                    ReservedConcurrentExecutions=from_property("ReservedConcurrentExecutions"),
                ),
                Call("lambda.delete_function_concurrency", FunctionName=ID),
            ),
            handler.sync_tags("lambda.tag_resource", "lambda.untag_resource", Resource=get_arn, encode=to_tag_map),
        ],
        Creator(
            [*_FUNCTION_DEFAULTS, "Architectures", "Code", "PackageType"],
            _create_function,
            _GET_FUNCTION.as_finder(),
            lambda aws, function: {"Arn": _wait_until_idle(aws, function)["FunctionArn"]},
        ),
        name_property=("FunctionName", ID),
        create_only=["PackageType"],
    ),
    "Lambda::EventSourceMapping": ResourceHandler(
        _DELETE_MAPPING.as_delete(status=_GET_MAPPING.as_query("State")),
        [Setter(_MAPPING_DEFAULTS, _configure_mapping, ["FunctionName"])],
        Creator([*_MAPPING_DEFAULTS, *_SOURCE_PROPERTIES], _create_mapping, _find_mapping_id, _read_mapping_attributes),
        create_only=_SOURCE_PROPERTIES,
    ),
    "Lambda::Permission": ResourceHandler(
        _REMOVE_PERMISSION.delete,
        [Setter(_PERMISSION_PROPERTIES, _update_permission)],
        Creator(_PERMISSION_PROPERTIES, _add_permission),
        identifier=join_fields("FunctionName", "id"),
        list_targets=_list_statement_keys,
    ),
    "Lambda::LayerVersion": ResourceHandler(
        handler.delete_with("lambda.delete_layer_version", LayerName=_get_layer_name, VersionNumber=from_id(-1, ":")),
        creator=Creator(_LAYER_PROPERTIES, _publish_layer, _find_newest_layer_version, is_versioned=True),
        name_property=("LayerName", _get_layer_name),
    ),
    "Lambda::Url": ResourceHandler(
        handler.delete_with("lambda.delete_function_url_config", **_URL_KEY),
        [Call("lambda.update_function_url_config", **_URL_KEY).as_patch_setter(_URL_DEFAULTS)],
    ),
    "Lambda::EventInvokeConfig": ResourceHandler(
        handler.delete_with(
            "lambda.delete_function_event_invoke_config", FunctionName=from_id(0), Qualifier=from_id(1)
        ),
        [Call("lambda.put_function_event_invoke_config", **_INVOKE_KEY).as_put_setter(*_INVOKE_PROPERTIES)],
    ),
    "CloudFormation::WaitConditionHandle": ResourceHandler(handler.skip_delete, identifier=None),
    "CDK::Metadata": ResourceHandler(
        handler.skip_delete, [Setter(["Analytics", "Modules"], lambda aws, change: None)], identifier=None
    ),
}
