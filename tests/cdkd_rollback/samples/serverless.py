"""Queues, topics, functions, APIs, events and monitoring."""

import json

from tests.cdkd_rollback.samples.registry import (
    ROLE,
    TAGS,
    Sample,
    build_policy,
    create_function,
    create_queue_arn,
    register_delete_sample,
    register_sample,
)
from tests.cdkd_rollback.stacks import ACCOUNT


@register_sample("SQS::Queue", tests_update=True, tests_create=True)
def create_queue_sample(api, name):
    url = api("sqs.create_queue", "QueueUrl", QueueName=name, Attributes={"DelaySeconds": "5"})
    redrive = {"deadLetterTargetArn": create_queue_arn(api, f"{name}-dead"), "maxReceiveCount": 3}
    return Sample(
        url,
        {"DelaySeconds": 5},
        lambda: api.call_if_exists("sqs.get_queue_url", QueueName=name),
        {"DelaySeconds": None, "VisibilityTimeout": "90", "RedrivePolicy": redrive, "Tags": TAGS},
        lambda id: [
            *api(
                "sqs.get_queue_attributes",
                "Attributes.[DelaySeconds, VisibilityTimeout, RedrivePolicy]",
                QueueUrl=id,
                AttributeNames=["All"],
            ),
            api("sqs.list_queue_tags", "Tags || null", QueueUrl=id),
        ],
    )


@register_sample("SQS::QueuePolicy", tests_update=True, tests_create=True)
def create_queue_policy_sample(api, name):
    urls = [
        api(
            "sqs.create_queue",
            "QueueUrl",
            QueueName=f"{name}-{index}",
            Attributes={"Policy": json.dumps(build_policy())},
        )
        for index in range(2)
    ]

    def read_properties(id=None):
        response = (
            api("sqs.get_queue_attributes", "Attributes.Policy", QueueUrl=url, AttributeNames=["All"]) for url in urls
        )
        return [json.loads(text or "null") for text in response]

    change = {"PolicyDocument": build_policy("sqs:*"), "Queues": urls[:1]}
    return Sample(
        urls[0],
        {"PolicyDocument": build_policy(), "Queues": urls},
        lambda: any(read_properties()),
        change,
        read_properties,
    )


@register_sample("SNS::Topic", tests_update=True, tests_create=True)
def create_topic_sample(api, name):
    arn = api("sns.create_topic", "TopicArn", Name=name)
    return Sample(
        arn,
        {},
        lambda: api.call_if_exists("sns.get_topic_attributes", TopicArn=arn),
        {"DisplayName": "new", "Tags": TAGS},
        lambda id: [
            api("sns.get_topic_attributes", "Attributes.DisplayName", TopicArn=id),
            api("sns.list_tags_for_resource", "Tags", ResourceArn=id),
        ],
    )


@register_sample("SNS::TopicPolicy", tests_update=True, tests_create=True)
def create_topic_policy_sample(api, name):
    arn = api("sns.create_topic", "TopicArn", Name=name, Attributes={"Policy": json.dumps(build_policy("sns:Publish"))})

    def read_properties(id=None):
        return [json.loads(api("sns.get_topic_attributes", "Attributes.Policy", TopicArn=arn))]

    properties = {"PolicyDocument": build_policy("sns:Publish"), "Topics": [arn]}
    return Sample(
        arn,
        properties,
        lambda: read_properties()[0].get("Id") != "__default_policy_ID",
        {"PolicyDocument": build_policy("sns:*")},
        read_properties,
    )


@register_sample("SNS::Subscription", tests_update=True, tests_create=True)
def create_subscription_sample(api, name):
    endpoints = {
        "TopicArn": create_topic_sample(api, name).id,
        "Protocol": "sqs",
        "Endpoint": create_queue_arn(api, name),
    }
    arn = api("sns.subscribe", "SubscriptionArn", **endpoints, Attributes={"RawMessageDelivery": "true"})

    def read_properties(id):
        response = api("sns.get_subscription_attributes", "Attributes", SubscriptionArn=id)
        return [response["RawMessageDelivery"], json.loads(response.get("FilterPolicy") or "{}")]

    return Sample(
        arn,
        endpoints | {"RawMessageDelivery": True},
        lambda: api("sns.list_subscriptions_by_topic", "Subscriptions", TopicArn=endpoints["TopicArn"]),
        {"RawMessageDelivery": None, "FilterPolicy": {"kind": ["order"]}},
        read_properties,
    )


@register_sample("Lambda::Function", tests_update=True, tests_create=True)
def create_function_sample(api, name):
    arn, properties = create_function(api, name)
    change = {
        "Timeout": 30,
        "MemorySize": "256",
        "Environment": {"Variables": {"PORT": 80}},
        "Code": {"ZipFile": "# longer\n" * 20},
        "ReservedConcurrentExecutions": 5,
        "Tags": TAGS,
    }
    path = "[Configuration.[Timeout, MemorySize, Environment.Variables || null, CodeSize], [Concurrency, Tags || null]]"
    return Sample(
        name,
        properties,
        lambda: api.call_if_exists("lambda.get_function", FunctionName=name),
        change,
        lambda id: [item for group in api("lambda.get_function", path, FunctionName=id) for item in group],
        {"Arn": arn},
    )


@register_sample("Lambda::EventSourceMapping", tests_update=True, tests_create=True)
def create_mapping_sample(api, name):
    create_function(api, name)
    endpoints = {"FunctionName": name, "EventSourceArn": create_queue_arn(api, name)}
    return Sample(
        api("lambda.create_event_source_mapping", "UUID", **endpoints),
        endpoints,
        lambda: api("lambda.list_event_source_mappings", "EventSourceMappings", **endpoints),
        {"BatchSize": 3, "Enabled": False},
        lambda id: api("lambda.get_event_source_mapping", "[BatchSize, State]", UUID=id),
    )


@register_sample("Lambda::Permission", tests_update=True, tests_create=True)
def create_permission_sample(api, name):
    grant = {
        "FunctionName": create_function(api, name)[0],
        "Action": "lambda:InvokeFunction",
        "Principal": "sns.amazonaws.com",
    }
    api("lambda.add_permission", StatementId="Allow", **grant)

    def read_properties(id=None):
        response = json.loads(api.call_if_exists("lambda.get_policy", "Policy", FunctionName=name) or "{}")
        return [item["Principal"] for item in response.get("Statement", ())]

    return Sample("Allow", grant, read_properties, {"Principal": "s3.amazonaws.com"}, read_properties)


@register_sample("Lambda::LayerVersion", tests_create=True)
def create_layer_sample(api, name):
    api("s3.create_bucket", Bucket=name)
    api("s3.put_object", Bucket=name, Key="layer.zip", Body=b"PK\x05\x06" + bytes(18))
    properties = {"Content": {"S3Bucket": name, "S3Key": "layer.zip"}, "Description": "old"}

    def read_properties(id=None):
        return api("lambda.list_layer_versions", "LayerVersions[].Description", LayerName=name)

    return Sample(
        api("lambda.publish_layer_version", "LayerVersionArn", LayerName=name, **properties),
        properties,
        read_properties,
        read_properties=read_properties,
    )


@register_sample("Lambda::Url", tests_update=True)
def create_url_sample(api, name):
    arn = create_function(api, name)[0]
    api("lambda.create_function_url_config", FunctionName=arn, AuthType="AWS_IAM")

    def read_properties(id=arn):
        return api.call_if_exists("lambda.get_function_url_config", "[AuthType]", FunctionName=id)

    return Sample(
        arn, {"TargetFunctionArn": arn, "AuthType": "AWS_IAM"}, read_properties, {"AuthType": "NONE"}, read_properties
    )


@register_sample("Lambda::EventInvokeConfig", emulator="ministack", tests_update=True)
def create_invoke_config_sample(api, name):
    create_function(api, name)
    name_parameter = {"FunctionName": name, "Qualifier": "$LATEST"}
    api("lambda.put_function_event_invoke_config", **name_parameter, MaximumRetryAttempts=1)

    def read_properties(id=None):
        return api.call_if_exists("lambda.get_function_event_invoke_config", "[MaximumRetryAttempts]", **name_parameter)

    return Sample(
        f"{name}|$LATEST",
        name_parameter | {"MaximumRetryAttempts": 1},
        read_properties,
        {"MaximumRetryAttempts": 2},
        read_properties,
    )


register_delete_sample(
    "ApiGateway::RestApi",
    "apigateway.create_rest_api",
    "id",
    ("apigateway.get_rest_api", "id", {"restApiId": "ID"}),
    name="NAME",
)


def create_rest_api(api, name):
    """Create a REST API with one method, which a deployment requires."""
    id, root = api("apigateway.create_rest_api", "[id, rootResourceId]", name=name)
    method = {"restApiId": id, "resourceId": root, "httpMethod": "GET"}
    api("apigateway.put_method", **method, authorizationType="NONE")
    api("apigateway.put_integration", **method, type="MOCK")
    return id, root


@register_sample("ApiGateway::Method")
def create_rest_method_sample(api, name):
    id, root = create_rest_api(api, name)
    return Sample(
        f"{id}|{root}|GET",
        {},
        lambda: api.call_if_exists("apigateway.get_method", restApiId=id, resourceId=root, httpMethod="GET"),
    )


def _register_rest_child(kind, arguments):
    @register_sample(f"ApiGateway::{kind.title()}")
    def create_child(api, name):
        id, root = create_rest_api(api, name)
        child_id = api(f"apigateway.create_{kind}", "id", restApiId=id, **arguments(root))
        return Sample(
            child_id, {"RestApiId": id}, lambda: child_id in api(f"apigateway.get_{kind}s", "items[].id", restApiId=id)
        )


_register_rest_child("resource", lambda root: {"parentId": root, "pathPart": "orders"})
_register_rest_child(
    "authorizer", lambda root: {"name": "any", "type": "TOKEN", "identitySource": "method.request.header.Authorization"}
)
_register_rest_child("deployment", lambda root: {})


@register_sample("ApiGateway::Stage", tests_update=True)
def create_rest_stage_sample(api, name):
    id = create_rest_api(api, name)[0]
    old, new = (api("apigateway.create_deployment", "id", restApiId=id) for _ in range(2))
    api("apigateway.create_stage", restApiId=id, stageName="prod", deploymentId=old)

    def read_properties(stage="prod"):
        return api.call_if_exists(
            "apigateway.get_stage", "[deploymentId, variables || null]", restApiId=id, stageName=stage
        )

    return Sample(
        "prod",
        {"RestApiId": id, "DeploymentId": old},
        read_properties,
        {"DeploymentId": new, "Variables": {"tier": "gold"}},
        read_properties,
    )


@register_sample("ApiGateway::Account")
def create_account_sample(api, name):
    api("apigateway.update_account", patchOperations=[{"op": "replace", "path": "/cloudwatchRoleArn", "value": ROLE}])
    return Sample("Account", {"CloudWatchRoleArn": ROLE}, lambda: api("apigateway.get_account", "cloudwatchRoleArn"))


@register_sample("ApiGatewayV2::Api", tests_update=True)
def create_http_api_sample(api, name):
    id = api("apigatewayv2.create_api", "ApiId", Name=name, ProtocolType="HTTP")

    def read_properties(id=id):
        return api.call_if_exists("apigatewayv2.get_api", "[Name]", ApiId=id)

    return Sample(id, {"Name": name}, read_properties, {"Name": "new"}, read_properties)


def _register_http_child(kind, properties, change=(), key=None):
    @register_sample(f"ApiGatewayV2::{kind}", tests_update=bool(change))
    def create_child(api, name):
        parent = {"ApiId": create_http_api_sample(api, name).id}
        child_id = api(f"apigatewayv2.create_{kind.lower()}", key or f"{kind}Id", **parent, **properties)

        def read_properties(id=child_id):
            response = api.call_if_exists(f"apigatewayv2.get_{kind.lower()}", **parent, **{key or f"{kind}Id": id})
            return response and [response[name] for name in change or properties]

        return Sample(child_id, parent | properties, read_properties, dict(change), read_properties)


_register_http_child("Stage", {"StageName": "prod"}, key="StageName")
_register_http_child("Route", {"RouteKey": "GET /old"}, {"RouteKey": "GET /new"})
_register_http_child(
    "Integration",
    {"IntegrationType": "HTTP_PROXY", "IntegrationUri": "https://old.example"},
    {"IntegrationUri": "https://new.example"},
)
_register_http_child(
    "Authorizer", {"Name": "any", "AuthorizerType": "JWT", "IdentitySource": ["$request.header.Authorization"]}
)
register_delete_sample(
    "AppSync::GraphQLApi",
    "appsync.create_graphql_api",
    "graphqlApi.apiId",
    ("appsync.get_graphql_api", "graphqlApi", {"apiId": "ID"}),
    name="NAME",
    authenticationType="API_KEY",
)


def _register_appsync_child(kind, create, listing, properties, id):
    @register_sample(f"AppSync::{kind}", emulator="ministack")
    def create_child(api, name):
        parent = api("appsync.create_graphql_api", "graphqlApi.apiId", name=name, authenticationType="API_KEY")
        child_id = api(
            f"appsync.{create}",
            id,
            apiId=parent,
            **{key[0].lower() + key[1:]: value for key, value in properties.items()},
        )
        call, path, arguments = listing
        return Sample(
            f"{parent}|{child_id}",
            {"ApiId": parent, **properties},
            lambda: api(f"appsync.{call}", path, apiId=parent, **arguments),
        )


_register_appsync_child("ApiKey", "create_api_key", ("list_api_keys", "apiKeys", {}), {}, "apiKey.id")
_register_appsync_child(
    "DataSource",
    "create_data_source",
    ("list_data_sources", "dataSources", {}),
    {"Name": "none", "Type": "NONE"},
    "dataSource.name",
)
_register_appsync_child(
    "Resolver",
    "create_resolver",
    ("list_resolvers", "resolvers", {"typeName": "Query"}),
    {"TypeName": "Query", "FieldName": "orders"},
    "resolver.fieldName",
)
register_delete_sample(
    "Cognito::UserPool",
    "cognito-idp.create_user_pool",
    "UserPool.Id",
    ("cognito-idp.describe_user_pool", "UserPool", {"UserPoolId": "ID"}),
    PoolName="NAME",
)


@register_sample("Events::Rule", tests_update=True, tests_create=True)
def create_rule_sample(api, name):
    api("events.create_event_bus", Name=name)
    name_parameter, targets = {"EventBusName": name}, [{"Id": "old", "Arn": create_queue_arn(api, name)}]
    arn = api("events.put_rule", "RuleArn", Name=name, **name_parameter, EventPattern='{"source":["old"]}')
    api("events.put_targets", Rule=name, **name_parameter, Targets=targets)
    return Sample(
        arn,
        name_parameter | {"EventPattern": {"source": ["old"]}, "Targets": targets},
        lambda: api.call_if_exists("events.describe_rule", Name=name, **name_parameter),
        {
            "EventPattern": {"source": ["new"]},
            "State": "DISABLED",
            "Targets": [targets[0] | {"Id": "new"}],
            "Tags": TAGS,
        },
        lambda id: [
            *api("events.describe_rule", "[EventPattern, State]", Name=name, **name_parameter),
            api("events.list_targets_by_rule", "Targets[].Id", Rule=name, **name_parameter),
            api("events.list_tags_for_resource", "Tags", ResourceARN=id),
        ],
    )


@register_sample("Events::EventBus", tests_update=True, tests_create=True)
def create_bus_sample(api, name):
    create_rule_sample(api, name)
    arn = api("events.describe_event_bus", "Arn", Name=name)
    return Sample(
        name,
        {"Name": name},
        lambda: api.call_if_exists("events.describe_event_bus", Name=name),
        {"Tags": TAGS},
        lambda id: [api("events.list_tags_for_resource", "Tags", ResourceARN=arn)],
        {"Arn": arn},
    )


@register_sample("Scheduler::Schedule", tests_update=True, tests_create=True)
def create_schedule_sample(api, name):
    api("scheduler.create_schedule_group", Name=name)
    properties = {
        "GroupName": name,
        "ScheduleExpression": "rate(1 hour)",
        "FlexibleTimeWindow": {"Mode": "OFF"},
        "Target": {"Arn": create_queue_arn(api, name), "RoleArn": ROLE},
    }
    api("scheduler.create_schedule", Name=name, **properties)

    def read_properties(id=name):
        return api.call_if_exists("scheduler.get_schedule", "[ScheduleExpression]", Name=id, GroupName=name)

    return Sample(name, properties, read_properties, {"ScheduleExpression": "rate(1 day)"}, read_properties)


@register_sample("StepFunctions::StateMachine", tests_update=True, tests_create=True)
def create_machine_sample(api, name):
    text = '{"StartAt":"${First}","States":{"${First}":{"Type":"Succeed"}}}'
    arn = api(
        "stepfunctions.create_state_machine",
        "stateMachineArn",
        name=name,
        roleArn=ROLE,
        definition=text.replace("${First}", "Old"),
    )
    return Sample(
        arn,
        {"RoleArn": ROLE, "DefinitionString": text, "DefinitionSubstitutions": {"First": "Old"}},
        lambda: api.call_if_exists("stepfunctions.describe_state_machine", stateMachineArn=arn),
        {"RoleArn": f"{ROLE}-2", "DefinitionSubstitutions": {"First": "New"}, "Tags": TAGS},
        lambda id: [
            *api("stepfunctions.describe_state_machine", "[roleArn, definition]", stateMachineArn=id),
            api("stepfunctions.list_tags_for_resource", "tags", resourceArn=id),
        ],
    )


@register_sample("Logs::LogGroup", tests_update=True, tests_create=True)
def create_log_group_sample(api, name):
    api("logs.create_log_group", logGroupName=name)
    arn = f"arn:aws:logs:us-east-1:{ACCOUNT}:log-group:{name}"

    def exists():
        return api("logs.describe_log_groups", "logGroups[0].[retentionInDays]", logGroupNamePrefix=name)

    return Sample(
        name,
        {},
        exists,
        {"RetentionInDays": 7, "Tags": TAGS},
        lambda id: [*exists(), api("logs.list_tags_for_resource", "tags", resourceArn=arn)],
        {"Arn": f"{arn}:*"},
    )


@register_sample("CloudWatch::Alarm", tests_update=True, tests_create=True)
def create_alarm_sample(api, name):
    properties = {
        "Namespace": "Shop",
        "MetricName": "Errors",
        "Statistic": "Sum",
        "Period": 60,
        "EvaluationPeriods": 1,
        "Threshold": 1,
        "ComparisonOperator": "GreaterThanThreshold",
    }
    api("cloudwatch.put_metric_alarm", AlarmName=name, **properties)

    def read_properties(id=name):
        return api(
            "cloudwatch.describe_alarms", "MetricAlarms[0].[Threshold, AlarmDescription || null]", AlarmNames=[id]
        )

    return Sample(name, properties, read_properties, {"Threshold": 2.5, "AlarmDescription": "new"}, read_properties)


@register_sample("CloudWatch::Dashboard", tests_update=True, tests_create=True)
def create_dashboard_sample(api, name):
    api("cloudwatch.put_dashboard", DashboardName=name, DashboardBody='{"widgets": []}')

    def read_properties(id=name):
        return api.call_if_exists("cloudwatch.get_dashboard", "[DashboardBody]", DashboardName=id)

    return Sample(name, {"DashboardBody": '{"widgets": []}'}, read_properties, {"DashboardBody": "{}"}, read_properties)


@register_sample("CloudTrail::Trail")
def create_trail_sample(api, name):
    api("s3.create_bucket", Bucket=name)
    arn = api("cloudtrail.create_trail", "TrailARN", Name=name, S3BucketName=name)
    api("cloudtrail.start_logging", Name=name)
    return Sample(arn, {}, lambda: api.call_if_exists("cloudtrail.get_trail", Name=name))
