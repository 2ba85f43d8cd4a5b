"""Validation of records that stay in their stack, and whose deletion would damage a moved resource."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.cdkd import CdkdStore, create_record
from tests.helpers.store import create_move, create_refactor, create_undo

BUCKET = "AWS::S3::Bucket"
MOVE_TARGET = create_refactor(stack="App", moves=[create_move("Target", toStack="Data")])
RENAME_TARGET = create_refactor(stack="App", moves=[create_move("Target", "Renamed")])
FORGET_TARGET = create_refactor(stack="App", forget=["Target"])


def create_hazard_record(physical_id, resource_type, **properties):
    return create_record(physical_id, type=resource_type) | {"properties": properties}


AUTO_DELETE = create_hazard_record("Helper", "Custom::S3AutoDeleteObjects", BucketName="name-1")


def create_store(minio, helper=AUTO_DELETE, target_type=BUCKET, **target_properties):
    target = create_hazard_record("name-1", target_type, **target_properties) | {
        "attributes": {"Arn": "arn:aws:x:::alias"}
    }
    return CdkdStore(minio, {"App": {"Target": target, "Helper": helper}, "Data": {}})


@pytest.mark.parametrize("request_", [MOVE_TARGET, RENAME_TARGET, FORGET_TARGET], ids=["move", "rename", "forget"])
def test_validation_refuses_when_an_auto_delete_resource_stays(minio, request_):
    create_store(minio).assert_rejected(
        request_, Reason.UNSAFE_MOVE, "deletes every object in Target", "forget: [Helper]"
    )


@pytest.mark.parametrize(
    ("target_type", "helper_type", "properties"),
    [
        ("AWS::ECR::Repository", "Custom::ECRAutoDeleteImages", {"RepositoryName": "name-1"}),
        (BUCKET, "Custom::CDKBucketDeployment", {"DestinationBucketName": "name-1", "RetainOnDelete": False}),
        (BUCKET, "Custom::S3BucketNotifications", {"BucketName": "name-1"}),
        (
            "AWS::Lambda::Function",
            "Custom::LogRetention",
            {"LogGroupName": "/aws/lambda/name-1", "RemovalPolicy": "destroy"},
        ),
    ],
    ids=["images", "deployment", "notifications", "logs"],
)
def test_validation_refuses_until_forgotten_when_a_cleanup_resource_stays(minio, target_type, helper_type, properties):
    store = create_store(minio, create_hazard_record("helper", helper_type, **properties), target_type)
    store.assert_rejected(MOVE_TARGET, Reason.UNSAFE_MOVE, helper_type)
    store.assert_applied(create_refactor(stack="App", forget=["Helper"], moves=MOVE_TARGET.spec.moves))
    assert store.list_tracked_ids() == {("Data", "Target"): "name-1"}


@pytest.mark.parametrize(
    ("helper_type", "pinned_id", "expected_reason"),
    [
        ("Custom::S3AutoDeleteObjects", "helper", Reason.APPLIED),
        ("Custom::S3AutoDeleteObjects", "another-id", Reason.AWAITING_APPROVAL),
        ("Custom::Migration", "helper", Reason.AWAITING_APPROVAL),
    ],
)
def test_forget_needs_no_approval_only_when_its_pin_matches_a_cleanup_resource(
    minio, helper_type, pinned_id, expected_reason
):
    store = create_store(minio, create_hazard_record("helper", helper_type))
    request = create_refactor(stack="App", forget=[{"address": "Helper", "id": pinned_id}])
    assert store.apply(request).reason is expected_reason


def test_validation_accepts_a_cleanup_resource_only_when_it_ends_in_the_same_stack(minio):
    store = create_store(minio)
    moves = [create_move("Target", toStack="Data"), create_move("Helper", "Renamed")]
    store.assert_rejected(create_refactor(stack="App", moves=moves), Reason.UNSAFE_MOVE)
    store.assert_applied(
        create_refactor(stack="App", moves=[create_move("Target", "Bucket"), create_move("Helper", "Renamed")])
    )
    assert store.get_policies("App") == {"Bucket": "Retain", "Renamed": "Retain"}


@pytest.mark.parametrize(
    "helper",
    [
        create_hazard_record("helper", "Custom::S3AutoDeleteObjects", BucketName="name-10"),
        create_hazard_record("helper", "Custom::CDKBucketDeployment", DestinationBucketName="name-1"),
        create_hazard_record("helper", "Custom::LogRetention", LogGroupName="name-1"),
        create_hazard_record("helper", "Custom::AWS", Create='{"Bucket":"name-1"}'),
        create_hazard_record("helper", "Custom::Seed", ServiceToken="name-1"),
        create_hazard_record("helper", "Custom::Seed", Bucket="name-1") | {"deletionPolicy": "Retain"},
        create_hazard_record("helper", "AWS::Lambda::Function", Bucket="name-1"),
    ],
    ids=["other bucket", "kept objects", "kept logs", "no delete call", "handler", "retained", "reader"],
)
def test_validation_needs_no_approval_when_the_deletion_is_harmless(minio, helper):
    assert create_store(minio, helper).apply(MOVE_TARGET).reason is Reason.APPLIED


@pytest.mark.parametrize(
    "helper",
    [
        create_hazard_record("name-1", "AWS::S3::BucketPolicy", Bucket="name-1"),
        create_hazard_record("helper", "Custom::Seed", Location="s3://name-1/prefix"),
        create_hazard_record("helper", "Custom::AWS", Delete='{"parameters":{"Arn":"arn:aws:x:::alias"}}'),
        create_hazard_record("helper", "AWS::CloudFormation::Stack", Parameters={"Bucket": "name-1"}),
        create_hazard_record("key-1", "AWS::KMS::Key"),
        create_hazard_record("name-1", BUCKET, Key="arn:aws:kms:::key/key-1"),
    ],
    ids=["policy", "custom", "sdk call", "nested stack", "key", "duplicate"],
)
def test_validation_requires_approval_when_what_stays_may_damage_the_resource(minio, helper):
    store = create_store(minio, helper, Key="arn:aws:kms:::key/key-1")
    result = store.apply(MOVE_TARGET)
    assert (result.reason, store.read_ids("Data")) == (Reason.AWAITING_APPROVAL, {})
    assert f"Helper in App/us-east-1 ({helper['resourceType']}) stays behind" in result.message
    moves = [create_move("Target", toStack="Data")]
    assert store.apply(create_refactor(stack="App", forget=["Helper"], moves=moves)).reason is Reason.APPLIED


def test_validation_only_warns_when_a_rename_leaves_a_policy_at_its_id(minio):
    result = create_store(minio, create_hazard_record("name-1", "AWS::S3::BucketPolicy", Bucket="name-1")).apply(
        RENAME_TARGET
    )
    assert result.reason is Reason.APPLIED
    assert any("removes the policy of Target" in warning for warning in result.plan.warnings)


@pytest.mark.parametrize("field", ["supersededResources", "orphans"])
@pytest.mark.parametrize(
    "side_record", [AUTO_DELETE, create_hazard_record("name-1", BUCKET)], ids=["cleanup", "same id"]
)
def test_validation_refuses_when_a_side_record_names_the_resource(minio, field, side_record):
    store = create_store(minio, create_record("other"))
    store.update("App", lambda document: document.update({field: [{"logicalId": "Old", "state": side_record}]}))
    store.assert_rejected(MOVE_TARGET, Reason.UNSAFE_MOVE, "Old", "Deploy the previous code first")


def test_undo_refuses_until_forgotten_when_a_deploy_created_a_new_auto_delete_resource(minio):
    store = create_store(minio)
    store.assert_applied(create_refactor(stack="App", forget=["Helper"], moves=MOVE_TARGET.spec.moves))
    store.update("Data", lambda document: document["resources"].update(Helper=AUTO_DELETE))
    store.assert_rejected(create_undo(), Reason.UNSAFE_MOVE, "First apply a StateRefactor", "stack: Data/us-east-1")
    store.assert_applied(create_refactor("forget", stack="Data", forget=["Helper"]))
    store.assert_applied(create_undo())
    assert store.list_tracked_ids() == {("App", "Target"): "name-1"}


def test_status_stays_applied_when_a_deploy_recreates_the_forgotten_custom_resource(minio):
    store, request = (
        create_store(minio),
        create_refactor(stack="App", forget=["Helper"], moves=RENAME_TARGET.spec.moves),
    )
    store.assert_applied(request)
    store.update("App", lambda document: document["resources"].update(Helper=AUTO_DELETE))
    assert store.create_runner().get_status(request).reason is Reason.APPLIED
