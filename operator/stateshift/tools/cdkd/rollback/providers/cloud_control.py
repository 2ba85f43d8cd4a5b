"""Cloud Control, which handles every `cc-api` record and every operation that a type's handler does not support."""

import json
from collections.abc import Collection
from typing import Any

import jsonpointer

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import AwsApiError
from stateshift.tools.cdkd.rollback.providers.handler import PropertyChange
from stateshift.tools.cdkd.rollback.resources import Resource, list_changed_keys

_TIMEOUT_MINUTES = 60
_PENDING_STATUSES = ("PENDING", "IN_PROGRESS", "CANCEL_IN_PROGRESS")
_SECRET_VALUE_PROPERTIES = {"SecretString", "GenerateSecretString"}


def read_resource(aws: AwsClient, type: str, identifier: str) -> JsonObject | None:
    try:
        response = aws.call("cloudcontrol.get_resource", TypeName=type, Identifier=identifier)
    except AwsApiError as error:
        if _is_resource_not_found(error):
            return None
        raise
    model: JsonObject = json.loads(response["ResourceDescription"].get("Properties") or "{}")
    return model


def delete_resource(aws: AwsClient, type: str, identifier: str) -> bool:
    try:
        _run_request(aws, "cloudcontrol.delete_resource", TypeName=type, Identifier=identifier)
    except AwsApiError as error:
        if _is_resource_not_found(error):
            return error.was_retried
        raise
    return True


def create_resource(aws: AwsClient, resource: Resource) -> str:
    parameters = {"DesiredState": _build_desired_state(resource), "ClientToken": aws.idempotency_token}
    return str(_run_request(aws, "cloudcontrol.create_resource", TypeName=resource.type, **parameters)["Identifier"])


def update_resource(aws: AwsClient, change: PropertyChange, identifier: str, *, is_failed: bool) -> None:
    """Patch top-level properties against the live model, so that a retry does not remove a property twice."""
    type, desired = change.after.type, _build_desired_state(change.after)
    live = read_resource(aws, type, identifier)
    if live is None:
        raise AwsApiError("cloudcontrol:GetResource", "ResourceNotFoundException")
    write_only, create_only = _read_restricted_properties(aws, type, desired.keys() - live.keys())
    names = list_changed_keys(change.before.properties, change.after.properties)
    names = [name for name in names if not (is_failed and name in create_only)]
    patch = [_build_patch_operation(name, desired, live) for name in names if name in desired or name in live]
    if patch or write_only.intersection(names):
        # Cloud Control cannot read write-only properties, so a patch that omits one would unset it.
        resent = sorted(write_only.intersection(desired) - create_only - _SECRET_VALUE_PROPERTIES - set(names))
        patch += [_build_patch_operation(name, desired, live) for name in resent]
        _run_request(aws, "cloudcontrol.update_resource", TypeName=type, Identifier=identifier, PatchDocument=patch)


def get_request_status(aws: AwsClient, request_token: str) -> JsonObject:
    response = aws.call("cloudcontrol.get_resource_request_status", RequestToken=request_token)
    return dict(response["ProgressEvent"])


def _run_request(aws: AwsClient, api_name: str, **parameters: object) -> JsonObject:
    """Submit a request and wait for its success. An earlier attempt's request for the resource must finish first."""

    def try_submit() -> JsonObject | None:
        try:
            return dict(aws.send_request(api_name, aws.resolve_secrets(parameters))["ProgressEvent"])
        except AwsApiError as error:
            if not error.is_transient:
                raise
            return None

    def read_if_finished() -> JsonObject | None:
        latest_status = get_request_status(aws, event["RequestToken"])
        return None if latest_status["OperationStatus"] in _PENDING_STATUSES else latest_status

    event = aws.wait_until(try_submit, "Cloud Control to accept the request", _TIMEOUT_MINUTES)
    if event["OperationStatus"] in _PENDING_STATUSES:
        event = aws.wait_until(read_if_finished, "Cloud Control", _TIMEOUT_MINUTES)
    if event["OperationStatus"] != "SUCCESS":
        raise AwsApiError(f"Cloud Control request {event.get('RequestToken')}", event.get("ErrorCode", "Cancelled"))
    return event


def _is_resource_not_found(error: AwsApiError) -> bool:
    """Match exact codes, because Cloud Control also has not-found codes for the type and for the request token."""
    return error.code in ("NotFound", "ResourceNotFoundException")


def _read_restricted_properties(aws: AwsClient, type: str, unreturned: Collection[str]) -> tuple[set[str], set[str]]:
    """Return the properties that contain a write-only value, and the create-only properties."""
    try:
        schema = json.loads(aws.call("cloudformation.describe_type", Type="RESOURCE", TypeName=type)["Schema"])
    except AwsApiError:  # Deploy roles often lack DescribeType. Assume that unreturned properties are write-only.
        return set(unreturned), set()
    write_only = {pointer.split("/")[2] for pointer in schema.get("writeOnlyProperties", ())}
    create_only_paths = (pointer.split("/")[2:] for pointer in schema.get("createOnlyProperties", ()))
    return write_only, {path[0] for path in create_only_paths if len(path) == 1}


def _build_patch_operation(name: str, desired: JsonObject, live: JsonObject) -> JsonObject:
    path = f"/{jsonpointer.escape(name)}"
    if name not in desired:
        return {"op": "remove", "path": path}
    return {"op": "replace" if name in live else "add", "path": path, "value": desired[name]}


def _build_desired_state(resource: Resource) -> JsonObject:
    desired: JsonObject = _remove_nulls(resource.properties)
    if resource.type == "AWS::Events::Rule" and isinstance(desired.get("EventPattern"), dict):
        desired["EventPattern"] = json.dumps(resource.properties["EventPattern"])
    return desired


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _remove_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_remove_nulls(item) for item in value if item is not None]
    return value
