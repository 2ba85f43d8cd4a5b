"""Handlers for API Gateway, AppSync and Cognito."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, join_fields
from stateshift.tools.cdkd.rollback.providers.handler import (
    Call,
    PropertyChange,
    ResourceHandler,
    as_setter,
    delete_with,
    skip_delete,
)
from stateshift.tools.cdkd.rollback.resources import Resource, parse_boolean

_REST_API_ID: JsonObject = {"RestApiId": from_property("RestApiId")}
_API_ID: JsonObject = {"ApiId": from_property("ApiId")}
_API_DEFAULTS: JsonObject = {"Name": None, "Description": "", "DisableExecuteApiEndpoint": False}
_ROUTE_DEFAULTS: JsonObject = {
    "RouteKey": None,
    "Target": None,
    "AuthorizationType": "NONE",
    "AuthorizerId": "",
    "AuthorizationScopes": [],
}
_INTEGRATION_REQUIRED = ("IntegrationMethod", "IntegrationUri", "PayloadFormatVersion", "TimeoutInMillis")
_INTEGRATION_DEFAULTS: JsonObject = {"Description": "", **dict.fromkeys(_INTEGRATION_REQUIRED)}
_STAGE_PATHS = {"DeploymentId": "/deploymentId", "Description": "/description"}


@as_setter(*_STAGE_PATHS, "TracingEnabled", "Variables", required=["DeploymentId"])
def _update_rest_stage(aws: AwsClient, change: PropertyChange) -> None:
    values = {_STAGE_PATHS[name]: change.get_new(name, "") for name in change.list_changed(_STAGE_PATHS)}
    if change.list_changed(["TracingEnabled"]):
        values["/tracingEnabled"] = parse_boolean(change.get_new("TracingEnabled"))
    old, new = change.get_old("Variables", {}), change.get_new("Variables", {})
    values |= {f"/variables/{name}": value for name, value in new.items() if old.get(name) != value}
    patch = [{"op": "replace", "path": path, "value": value} for path, value in values.items()]
    patch += [{"op": "remove", "path": f"/variables/{name}"} for name in old if name not in new]
    aws.call(
        "apigateway.update_stage",
        RestApiId=change.get_new("RestApiId"),
        StageName=change.after.id,
        PatchOperations=patch,
    )


def _clear_account_role(aws: AwsClient, account: Resource) -> bool:
    """Clear the CloudWatch role only if it is this stack's role, because the whole region shares the setting."""
    role = account.properties.get("CloudWatchRoleArn")
    if role and aws.call("apigateway.get_account").get("cloudwatchRoleArn") == role:
        patch = [{"op": "replace", "path": "/cloudwatchRoleArn", "value": ""}]
        aws.call("apigateway.update_account", PatchOperations=patch)
    return True


HANDLERS = {
    "ApiGateway::RestApi": ResourceHandler(delete_with("apigateway.delete_rest_api", RestApiId=ID)),
    "ApiGateway::Account": ResourceHandler(_clear_account_role, identifier=None),
    "ApiGateway::Resource": ResourceHandler(
        delete_with("apigateway.delete_resource", **_REST_API_ID, ResourceId=ID),
        identifier=join_fields("RestApiId", "id"),
    ),
    "ApiGateway::Method": ResourceHandler(
        delete_with("apigateway.delete_method", RestApiId=from_id(0), ResourceId=from_id(1), HttpMethod=from_id(2))
    ),
    "ApiGateway::Authorizer": ResourceHandler(
        delete_with("apigateway.delete_authorizer", **_REST_API_ID, AuthorizerId=ID),
        identifier=join_fields("RestApiId", "id"),
    ),
    "ApiGateway::Deployment": ResourceHandler(
        delete_with("apigateway.delete_deployment", **_REST_API_ID, DeploymentId=ID),
        identifier=join_fields("id", "RestApiId"),
    ),
    "ApiGateway::Stage": ResourceHandler(
        delete_with("apigateway.delete_stage", **_REST_API_ID, StageName=ID),
        [_update_rest_stage],
        identifier=join_fields("RestApiId", "id"),
        name_property=("StageName", ID),
    ),
    "ApiGatewayV2::Api": ResourceHandler(
        delete_with("apigatewayv2.delete_api", ApiId=ID),
        [Call("apigatewayv2.update_api", ApiId=ID).as_patch_setter(_API_DEFAULTS)],
    ),
    "ApiGatewayV2::Stage": ResourceHandler(
        delete_with("apigatewayv2.delete_stage", **_API_ID, StageName=ID),
        identifier=join_fields("ApiId", "id"),
        name_property=("StageName", ID),
    ),
    "ApiGatewayV2::Route": ResourceHandler(
        delete_with("apigatewayv2.delete_route", **_API_ID, RouteId=ID),
        [Call("apigatewayv2.update_route", **_API_ID, RouteId=ID).as_patch_setter(_ROUTE_DEFAULTS)],
        identifier=join_fields("ApiId", "id"),
    ),
    "ApiGatewayV2::Integration": ResourceHandler(
        delete_with("apigatewayv2.delete_integration", **_API_ID, IntegrationId=ID),
        [Call("apigatewayv2.update_integration", **_API_ID, IntegrationId=ID).as_patch_setter(_INTEGRATION_DEFAULTS)],
        identifier=join_fields("ApiId", "id"),
    ),
    "ApiGatewayV2::Authorizer": ResourceHandler(
        delete_with("apigatewayv2.delete_authorizer", **_API_ID, AuthorizerId=ID), identifier=join_fields("id", "ApiId")
    ),
    "AppSync::GraphQLApi": ResourceHandler(
        delete_with("appsync.delete_graphql_api", ApiId=ID), identifier=lambda api: api.attributes["Arn"]
    ),
    "AppSync::GraphQLSchema": ResourceHandler(skip_delete, identifier=None),
    "AppSync::DataSource": ResourceHandler(
        delete_with("appsync.delete_data_source", **_API_ID, Name=from_property("Name")),
        identifier=lambda source: source.attributes["DataSourceArn"],
    ),
    "AppSync::Resolver": ResourceHandler(
        delete_with(
            "appsync.delete_resolver",
            **_API_ID,
            TypeName=from_property("TypeName"),
            FieldName=from_property("FieldName"),
        ),
        identifier=lambda resolver: resolver.attributes["ResolverArn"],
    ),
    "AppSync::ApiKey": ResourceHandler(
        delete_with("appsync.delete_api_key", **_API_ID, Id=from_id(-1)), identifier=None, has_secret_id=True
    ),
    "Cognito::UserPool": ResourceHandler(delete_with("cognito-idp.delete_user_pool", UserPoolId=ID), is_stateful=True),
}
