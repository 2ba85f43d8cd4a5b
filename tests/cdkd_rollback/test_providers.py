"""Tests each handler against an emulator through the service's own API, and each call against botocore's model."""

import ast
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import botocore.session
import pytest
from botocore import xform_name
from botocore.stub import Stubber

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.core.json_codec import encode_raw
from stateshift.storage.aws import AccessKey, AwsAccount
from stateshift.tools.cdkd.rollback import providers
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers import dispatch
from stateshift.tools.cdkd.rollback.resources import Resource
from testenv.servers import ACCESS_KEY, REGION, SECRET_KEY
from tests.cdkd_rollback import resource_types
from tests.cdkd_rollback.samples import SAMPLES, SNAPSHOTS, ApiClient
from tests.cdkd_rollback.stacks import ACCOUNT, generate_name
from tests.helpers.store import StoreFixture

# moto returns HTTP 500 for a missing resource of these types. AWS returns a not-found error.
TYPES_WITHOUT_NOT_FOUND_ERROR = {
    "AWS::ApiGateway::Authorizer",
    "AWS::ApiGateway::Resource",
    "AWS::ApiGateway::RestApi",
    "AWS::AppSync::GraphQLApi",
    "AWS::EC2::NetworkAclEntry",
}
API_NAME = re.compile(r"[a-z0-9-]+\.[a-z_0-9]+")
BUILDER_OPTIONS = ("retry_codes", "not_found_codes", "encode")
COMMITTED_AT = datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC)


def create_client(server):
    account = AwsAccount(StoreFixture.aws, REGION, server.url, AccessKey(ACCESS_KEY, SECRET_KEY))
    return AwsClient(
        account,
        ACCOUNT,
        ReferenceScope(REGION, False),
        threading.Event(),
        generate_name("stateshift-rollback-operation-"),
    )


def create_record(type, sample, **change):
    properties = {name: value for name, value in (sample.properties | change).items() if value is not None}
    fields = {"resourceType": type, "physicalId": sample.id, "properties": properties, "attributes": sample.attributes}
    return Resource.parse(encode_raw(fields), "the sample")


@pytest.mark.parametrize("type", SAMPLES)
def test_handler_reverts_deletes_and_recreates_resource(request, type):
    registered = SAMPLES[type]
    server = request.getfixturevalue("aws" if registered.emulator == "moto" else "ministack")
    sample = registered.create_sample(ApiClient(server), generate_name())
    old, deployed = create_record(type, sample), create_record(type, sample, **sample.change)
    assert sample.exists()
    original = sample.read_properties(sample.id)

    if registered.tests_update:
        dispatch.update_resource(create_client(server), old, deployed, is_failed=False)
        assert [
            before for before, after in zip(original, sample.read_properties(sample.id), strict=True) if before == after
        ] == []
        for _ in range(2):  # A resumed run repeats the update.
            dispatch.update_resource(create_client(server), deployed, old, is_failed=False)
            assert sample.read_properties(sample.id) == original

    assert dispatch.delete_resource(create_client(server), old)
    assert not sample.exists()
    if type not in TYPES_WITHOUT_NOT_FOUND_ERROR:
        dispatch.delete_resource(create_client(server), old)

    if registered.tests_create:
        client = create_client(server)
        assert dispatch.find_id_by_name(client, old) is None or dispatch.is_versioned(old)
        restored = dispatch.configure_resource(client, old, dispatch.create_resource(client, old))
        assert sample.exists()
        assert sample.read_properties(restored.id) == original
        assert dispatch.has_idempotent_create(old) or dispatch.find_id_by_name(client, old) == restored.id


@pytest.mark.parametrize("type", SNAPSHOTS)
def test_delete_resource_takes_one_snapshot_when_repeated(request, type):
    server = request.getfixturevalue("aws" if SAMPLES[type].emulator == "moto" else "ministack")
    sample = SAMPLES[type].create_sample(ApiClient(server), generate_name())
    resource = create_record(type, sample)

    for _ in range(2):
        dispatch.delete_resource(create_client(server), resource, COMMITTED_AT)

    assert not sample.exists()
    assert ApiClient(server)(*SNAPSHOTS[type]).count(f"{sample.id}-final-20270102-030405") == 1


def test_delete_resource_raises_interrupted_when_cancelled_during_wait(aws):
    """moto never finishes deleting a cache, and neither emulator takes its snapshot, so check only the request."""
    type, client, requests = "AWS::ElastiCache::CacheCluster", create_client(aws), []
    resource = create_record(type, SAMPLES[type].create_sample(ApiClient(aws), generate_name()))
    events = client.account.get_client("elasticache").meta.events
    events.register("provide-client-params.*.DeleteCacheCluster", lambda params, **_: requests.append(params))
    client.cancel_event.set()

    with pytest.raises(RetryableError, match="asked to stop"):
        dispatch.delete_resource(client, resource, COMMITTED_AT)

    assert requests == [
        {"CacheClusterId": resource.id, "FinalSnapshotIdentifier": f"{resource.id}-final-20270102-030405"}
    ]


def test_delete_resource_keeps_volume_when_lock_is_lost_during_snapshot(aws):
    def raise_lock_lost():
        raise TerminalError(Reason.LOCK_LOST, "The lock has gone.")

    client = replace(create_client(aws), verify_lock=raise_lock_lost)
    with Stubber(client.account.get_client("ec2", REGION)) as ec2:
        for state in ("pending", "pending", "pending", "completed", "completed"):
            ec2.add_response("describe_snapshots", {"Snapshots": [{"SnapshotId": "snap-1", "State": state}]})
        with pytest.raises(TerminalError, match="The lock has gone"):
            dispatch.delete_resource(client, Resource("AWS::EC2::Volume", "vol-1"), COMMITTED_AT)


def test_delete_resource_waits_when_volume_is_still_deleting(aws):
    client = create_client(aws)
    with Stubber(client.account.get_client("ec2", REGION)) as ec2:
        ec2.add_response("delete_volume", {})
        ec2.add_response("describe_volumes", {"Volumes": [{"State": "deleting"}]})
        ec2.add_client_error("describe_volumes", "InvalidVolume.NotFound")
        assert dispatch.delete_resource(client, Resource("AWS::EC2::Volume", "vol-1"))
        ec2.assert_no_pending_responses()


@pytest.mark.parametrize(
    ("type", "call", "code", "message"),
    [
        ("ApiGateway::RestApi", "apigateway.delete_rest_api", "ConflictException", "due to concurrent modification"),
        ("DynamoDB::Table", "dynamodb.delete_table", "LimitExceededException", ""),
        ("Kinesis::Stream", "kinesis.delete_stream", "LimitExceededException", ""),
        ("Kinesis::Stream", "kinesis.delete_stream", "ResourceInUseException", ""),
    ],
)
def test_delete_resource_retries_when_another_request_conflicts(aws, type, call, code, message):
    client, (service, method) = create_client(aws), call.split(".")
    with Stubber(client.account.get_client(service, REGION)) as stub:
        stub.add_client_error(method, code, message)
        stub.add_client_error(method, "AccessDenied")
        if status := {"dynamodb": "describe_table", "kinesis": "describe_stream_summary"}.get(service):
            stub.add_client_error(status, "AccessDenied")
        with pytest.raises(OperationError, match="AccessDenied"):
            dispatch.delete_resource(client, Resource(f"AWS::{type}", "orders"))
        stub.assert_no_pending_responses()


@pytest.mark.parametrize(
    ("type", "id", "name"),
    [
        ("AWS::RDS::DBInstance", "Shop__Db.", "shop-db-final-20270102-030405"),
        ("AWS::RDS::DBInstance", "1st", "r1st-final-20270102-030405"),
        ("AWS::ElastiCache::CacheCluster", "c" * 27 + "-tail", "c" * 27 + "-final-20270102-030405"),
    ],
)
def test_format_snapshot_name_matches_cdkd_format(type, id, name):
    assert dispatch.format_snapshot_name(Resource(type, id), COMMITTED_AT) == name


MANIFEST = '{"schemaVersion": 2, "mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": []}'
CONTENT_CASES = {
    "AWS::S3::Bucket": (
        lambda api, id: [api("s3.put_object", Bucket=id, Key="{{resolve:ssm:a key}}", Body=b"1") for _ in range(2)],
        {"Tags": [{"Key": "aws-cdk:auto-delete-objects", "Value": "true"}]},
    ),
    "AWS::ECR::Repository": (
        lambda api, id: api("ecr.put_image", repositoryName=id, imageManifest=MANIFEST),
        {"EmptyOnDelete": True},
    ),
}


@pytest.mark.parametrize("type", CONTENT_CASES)
def test_delete_resource_deletes_content_only_when_template_opts_in(aws, type):
    add_content, opt_in_properties = CONTENT_CASES[type]
    sample = SAMPLES[type].create_sample(ApiClient(aws), generate_name())
    add_content(ApiClient(aws), sample.id)

    with pytest.raises(OperationError, match="NotEmpty"):
        dispatch.delete_resource(create_client(aws), create_record(type, sample))
    assert sample.exists()

    dispatch.delete_resource(create_client(aws), create_record(type, sample, **opt_in_properties))
    assert not sample.exists()


def iter_declared_calls():
    """Yield each `"service.method"` in the providers' source, its parameter names, and whether those are complete."""
    for path in sorted(Path(providers.__file__).parent.glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and not ast.unparse(node.func).endswith("properties.get"):
                names = [keyword.arg for keyword in node.keywords if keyword.arg not in BUILDER_OPTIONS]
                is_complete = ast.unparse(node.func) in ("delete_with", "aws.call")
                for argument in node.args:
                    if isinstance(argument, ast.Constant) and API_NAME.fullmatch(str(argument.value)):
                        yield argument.value, names, is_complete


def test_declared_calls_match_botocore_model():
    get_model = cache(botocore.session.get_session().get_service_model)
    calls = list(iter_declared_calls())
    for name, arguments, is_complete in calls:
        service, method = name.split(".")
        (operation,) = (
            candidate for candidate in get_model(service).operation_names if xform_name(candidate) == method
        )
        shape = get_model(service).operation_model(operation).input_shape
        parameter_names = {argument.lower() for argument in arguments if argument}
        assert parameter_names <= {member.lower() for member in (shape.members if shape else ())}, name
        if is_complete and None not in arguments:
            assert {member.lower() for member in shape.required_members} <= parameter_names, name
    assert len(calls) > 250


def test_resource_types_page_matches_generated_page():
    assert resource_types.PAGE_PATH.read_text() == resource_types.render_page(), (
        "run python -m tests.cdkd_rollback.resource_types"
    )


def test_samples_cover_every_handler_capability():
    capabilities = {
        type: (bool(handler.setters), bool(handler.creator)) for type, handler in providers.HANDLERS.items()
    }
    assert [
        type for type, sample in SAMPLES.items() if (sample.tests_update, sample.tests_create) != capabilities[type]
    ] == []
