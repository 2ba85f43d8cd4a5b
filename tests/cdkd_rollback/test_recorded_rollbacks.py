"""Compares rollbacks with recordings of the real `cdkd rollback`: the plans, the states and the exit codes."""

import base64
import hashlib
import io
import json
import zipfile

import pytest

from stateshift.api.reasons import Reason
from stateshift.tools.cdkd.rollback.journal import get_segment_index
from tests.cdkd_rollback.recorded import RecordedRollback, parse_options
from tests.cdkd_rollback.stacks import create_rollback_request, get_outcomes
from tests.helpers.corpus import list_cases

EXIT_CODES = {Reason.APPLIED: 0, Reason.NOTHING_TO_REVERT: 1, Reason.PARTIAL: 2}

# cdkd reverts the function and the parameter before it restores the table and the queue that they refer to.
# stateshift restores each replaced resource immediately before its dependents.
ORDER_OVERRIDES = {
    "rollback-replacement": ["LedgerB7379752", "OrdersA9B65338", "CheckoutB7CD3E82", "JobsDF1CC2D4", "JobsArn0A15613C"],
    "rollback-replacement-retain": ["LedgerB7379752", "OrdersA9B65338", "TableArnParamC3B0EFCC"],
}


@pytest.mark.parametrize("directory", list_cases("cdkd", "rollback-*"), ids=lambda directory: directory.name)
def test_rollback_matches_recorded_cdkd_rollback(request, minio, directory):
    case = RecordedRollback(directory)
    uses_moto = case.expected["emulator"].startswith("moto")
    store = case.rebuild(minio, request.getfixturevalue("empty_aws" if uses_moto else "ministack"))
    for run_number, run in enumerate(case.expected["runs"], 1):
        before = read_inventory(store) if uses_moto else None

        result = store.apply(create_rollback_request(f"run-{run_number}", **parse_options(run)), approve=True)

        assert EXIT_CODES.get(result.reason) == run["exitCode"], (result.message, result.progress)
        assert list_actions(result) == list_recorded_actions(directory.name, run)
        state, journal = case.read_files(run_number)
        assert strip_timestamp(store.load("Shop")) == strip_timestamp(state)
        assert store.journal == journal
        assert store.list_locks_and_markers() == []
        if result.plan:
            assert [name for name, outcome in get_outcomes(result).items() if outcome == "Failed"] == run["failed"]
        if uses_moto:
            assert read_inventory(store) == compute_expected_inventory(before, result, state)
    for address, record in (state or {}).get("resources", {}).items():
        if address not in {*parse_options(run)["orphan"], *UNREVERTED_ADDRESSES.get(directory.name, ())}:
            assert_aws_matches_record(store, record)
    EXTRA_ASSERTIONS.get(directory.name, lambda store: None)(store)


def list_actions(result):
    operations = result.plan.operations if result.plan else ()
    return [
        (get_segment_index(operation.journal_entry_key), operation.action, operation.address, operation.identity.type)
        for operation in operations
    ]


def list_recorded_actions(name, run):
    plan = [(step["segment"], step["action"], step["logicalId"], step["type"]) for step in run["plan"]]
    return sorted(plan, key=lambda step: ORDER_OVERRIDES[name].index(step[2])) if name in ORDER_OVERRIDES else plan


def strip_timestamp(state):
    return state and state | {"lastModified": None}


LISTINGS = {
    "AWS::SQS::Queue": ("sqs", "list_queues", "QueueUrls", None),
    "AWS::SNS::Topic": ("sns", "list_topics", "Topics", "TopicArn"),
    "AWS::SNS::Subscription": ("sns", "list_subscriptions", "Subscriptions", "SubscriptionArn"),
    "AWS::DynamoDB::Table": ("dynamodb", "list_tables", "TableNames", None),
    "AWS::S3::Bucket": ("s3", "list_buckets", "Buckets", "Name"),
    "AWS::IAM::Role": ("iam", "list_roles", "Roles", "RoleName"),
    "AWS::Lambda::Function": ("lambda", "list_functions", "Functions", "FunctionName"),
    "AWS::Lambda::EventSourceMapping": ("lambda", "list_event_source_mappings", "EventSourceMappings", "UUID"),
    "AWS::Logs::LogGroup": ("logs", "describe_log_groups", "logGroups", "logGroupName"),
    "AWS::SSM::Parameter": ("ssm", "describe_parameters", "Parameters", "Name"),
    "AWS::RDS::DBInstance": ("rds", "describe_db_instances", "DBInstances", "DBInstanceIdentifier"),
}


def read_inventory(store):
    """Return the type and the id of every resource on the emulator."""
    return {
        (type, item[field] if field else item)
        for type, (service, call, items, field) in LISTINGS.items()
        for item in getattr(store.get_client(service), call)().get(items, ())
    }


def compute_expected_inventory(before, result, state):
    """Return `before` minus the deleted resources, plus the tracked resources, so `shared-ledger` must remain."""
    deleted = {
        (operation.identity.type, operation.identity.id)
        for index, operation in enumerate(result.plan.operations if result.plan else ())
        if operation.action in ("delete", "snapshot-delete", "recreate", "readopt")
        and result.progress[index].outcome == "Done"
    }
    tracked = {(record["resourceType"], record["physicalId"]) for record in (state or {}).get("resources", {}).values()}
    return before - deleted | {pair for pair in tracked if pair[0] in LISTINGS}


UNREVERTED_ADDRESSES = {
    "rollback-failed-update-left": ["JobsDF1CC2D4"],
    "rollback-secret-reference": ["Payments130453D3"],
}


def assert_aws_matches_record(store, record):
    """Assert that AWS has the record's properties, and none of the properties that the deploy added."""
    id, expected = record["physicalId"], record["properties"]
    match record["resourceType"].removeprefix("AWS::"):
        case "SSM::Parameter":
            assert store.get_client("ssm").get_parameter(Name=id)["Parameter"]["Value"] == expected["Value"]
        case "SQS::Queue":
            live = store.get_client("sqs").get_queue_attributes(QueueUrl=id, AttributeNames=["All"])["Attributes"]
            assert int(live["VisibilityTimeout"]) == expected.get("VisibilityTimeout", 30)
            assert json.loads(live.get("RedrivePolicy") or "null") == expected.get("RedrivePolicy")
        case "SNS::Topic":
            live = store.get_client("sns").get_topic_attributes(TopicArn=id)["Attributes"]
            assert live["DisplayName"] == expected.get("DisplayName", "")
        case "Logs::LogGroup":
            (live,) = store.get_client("logs").describe_log_groups(logGroupNamePrefix=id)["logGroups"]
            assert live.get("retentionInDays") == expected.get("RetentionInDays")
        case "DynamoDB::Table":
            live = store.get_client("dynamodb").describe_time_to_live(TableName=id)["TimeToLiveDescription"]
            assert live["TimeToLiveStatus"] == "DISABLED"
            assert (
                store.get_client("dynamodb").describe_table(TableName=id)["Table"]["KeySchema"] == expected["KeySchema"]
            )
        case "S3::Bucket":
            with pytest.raises(Exception, match="NoSuchCORSConfiguration"):
                store.get_client("s3").get_bucket_cors(Bucket=id)
        case "IAM::Policy":
            live = store.get_client("iam").get_role_policy(RoleName=expected["Roles"][0], PolicyName=id)
            assert live["PolicyDocument"] == expected["PolicyDocument"]
        case "Lambda::EventSourceMapping":
            assert store.get_client("lambda").get_event_source_mapping(UUID=id)["BatchSize"] == expected["BatchSize"]
        case "Lambda::Function":
            live = store.get_client("lambda").get_function_configuration(FunctionName=id)
            assert (live["Timeout"], live.get("Environment")) == (
                expected.get("Timeout", 3),
                expected.get("Environment"),
            )


def build_archive(source):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as writer:
        member = zipfile.ZipInfo("index.py")
        member.external_attr = 0o644 << 16  # Lambda requires a world-readable file.
        writer.writestr(member, source)
    return buffer.getvalue()


def assert_old_code_restored(store):
    source = store.tracked["Worker11F36D0F"]["properties"]["Code"]["ZipFile"]
    assert '"ok"' in source
    live = store.get_client("lambda").get_function_configuration(FunctionName="Shop-Worker11F36D0F")
    assert base64.b64decode(live["CodeSha256"]) == hashlib.sha256(build_archive(source)).digest()


def assert_secrets_resolved(store):
    live = store.get_client("lambda").get_function_configuration(FunctionName="Shop-Payments130453D3")["Environment"]
    secret = json.loads(store.get_client("secretsmanager").get_secret_value(SecretId="shop/psp")["SecretString"])
    token = store.get_client("ssm").get_parameter(Name="/shop/token", WithDecryption=True)["Parameter"]["Value"]
    assert live["Variables"] == {
        "API_KEY": secret["current"],
        "DSN": f"postgres://shop:{secret['db']}@db.example/shop",
        "TOKEN": token,
        "TIER": "gold",
    }
    stored = repr(store.read_records()) + store.get(store.get_state_key("Shop")).decode()
    assert not [value for value in (*secret.values(), token) if value in stored]


def assert_one_snapshot(store):
    (snapshot,) = store.get_client("rds").describe_db_snapshots(SnapshotType="manual")["DBSnapshots"]
    assert snapshot["DBSnapshotIdentifier"].startswith("shop-db-final-")


def assert_old_model_restored(store):
    client = store.get_client("cloudcontrol")
    live = client.get_resource(TypeName="AWS::Athena::WorkGroup", Identifier="shop-reports")["ResourceDescription"]
    assert json.loads(live["Properties"]) == {"Name": "shop-reports", "Description": "reports 1"}
    assert client.list_resources(TypeName="AWS::Athena::DataCatalog")["ResourceDescriptions"] == []


def assert_objects_retained(store):
    assert store.get_client("s3").list_objects_v2(Bucket="shop-invoicesf0222e8d")["KeyCount"] == 1


EXTRA_ASSERTIONS = {
    "rollback-update": assert_old_code_restored,
    "rollback-secret-reference": assert_secrets_resolved,
    "rollback-snapshot": assert_one_snapshot,
    "rollback-cloud-control": assert_old_model_restored,
    "rollback-nonempty-bucket": assert_objects_retained,
}
