"""The deletions and replacements that `check` predicts for `cdkd deploy`."""

import pytest

from stateshift.detect.result import DestroyAction
from stateshift.tools.cdkd.detect import predict
from tests.detect.stacks import create_app, create_deployed_state, create_resource, predict_changes, ref

FUNCTION = "AWS::Lambda::Function"
ROLE = "AWS::IAM::Role"


def test_prediction_propagates_replacement_when_dependents_reference_it():
    def create_resources(name, delay):
        return {
            "Bucket": create_resource("AWS::S3::Bucket", BucketName=name),
            "Policy": create_resource("AWS::S3::BucketPolicy", Bucket=ref("Bucket")),
            "Fn": create_resource(FUNCTION, Environment=ref("Bucket")),
            "Queue": create_resource(DelaySeconds=delay),
            "Table": create_resource("AWS::DynamoDB::Table", KeySchema=[name]),
            "Novel": create_resource("AWS::Novel::Thing", Size=delay),
            "Nested": create_resource("AWS::CloudFormation::Stack", TemplateURL=name),
        }

    removed = {
        "Logs": create_resource("AWS::Logs::LogGroup", {"DeletionPolicy": "Retain"}),
        "Retyped": create_resource(),
    }
    changes = predict_changes(
        create_deployed_state(create_resources("a", 1) | removed),
        create_resources("b", 2) | {"Retyped": create_resource(FUNCTION)},
    )
    assert {name: change.action for name, change in changes.items()} == {
        "Logs": DestroyAction.ABANDONED,
        **dict.fromkeys(("Bucket", "Policy", "Retyped"), DestroyAction.REPLACED),
        **dict.fromkeys(("Table", "Novel", "Nested"), DestroyAction.MAYBE_REPLACED),
    }
    assert "Properties.BucketName differs" in changes["Bucket"].reason
    assert "refers to Bucket" in changes["Policy"].reason


@pytest.mark.parametrize(
    ("type", "attribute", "is_changed"),
    [
        ("AWS::EC2::LaunchTemplate", "LatestVersionNumber", True),
        ("AWS::SSM::Parameter", "Value", True),
        ("Custom::Lookup", "Name", True),
        ("AWS::DynamoDB::Table", "Arn", False),
    ],
)
def test_prediction_replaces_dependent_when_update_changes_its_attribute(type, attribute, is_changed):
    def create_resources(value):
        server = create_resource(
            "AWS::EC2::Instance", LaunchTemplate={"Version": {"Fn::GetAtt": ["Source", attribute]}}
        )
        disk = create_resource("AWS::EC2::VolumeAttachment", InstanceId=ref("Server"))
        return {"Source": create_resource(type, Value=value), "Server": server, "Disk": disk}

    records = create_deployed_state(create_resources("a"))
    records["Source"]["attributes"] = {attribute: records["Source"]["attributes"]["Arn"]}
    assert predict_changes(records, create_resources("a")) == {}
    assert predict_changes(records, create_resources("b")).keys() == ({"Server", "Disk"} if is_changed else set())


def test_prediction_deletes_copy_when_it_is_superseded():
    resources = {"Db": create_resource("AWS::RDS::DBInstance")}
    copies = [{"logicalId": "Db", "state": create_deployed_state(resources)["Db"]}]
    (change,) = predict.predict_changes(
        *create_app({"App": create_deployed_state(resources)}, {"App": resources}, supersededResources=copies)
    ).destructive_changes
    assert (change.address.address, change.type, change.action) == ("Db", "AWS::RDS::DBInstance", DestroyAction.DELETED)


@pytest.mark.parametrize(
    ("name", "id", "is_replaced"),
    [
        ("App-Role", "Role", False),
        ("App-Role-0123456789ab", "Role", False),
        (f"App-{'x' * 51}-0a1b2c3d", "x" * 70, False),
        ("App-Old", "Role", True),
        ("App-RoleOne", "Role", True),
        (f"App-{'x' * 40}Old", f"{'x' * 40}New", True),
    ],
)
def test_prediction_replaces_changed_role_when_name_is_from_another_id(name, id, is_replaced):
    record = create_deployed_state({id: create_resource(ROLE, Description="a")})[id] | {"physicalId": name}
    changes = predict_changes({id: record}, {id: create_resource(ROLE, Description="b")})
    assert ["Set RoleName" in change.reason for change in changes.values()] == [True] * is_replaced
