"""`detect`, `check` and `templates` on destroy guards, auto-delete resources and nested stacks."""

import json

import pytest
import yaml

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from tests.detect.stacks import arn, create_deployed_state, create_resource, ref
from tests.helpers.cdkd import CdkdStore, create_state
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.store import create_move, create_refactor

TABLE = create_resource("AWS::DynamoDB::Table", {"DeletionPolicy": "Delete"}, BillingMode="PAY_PER_REQUEST")
TEMPLATES = {"configMapRef": {"name": "cdk-out"}}
PROVIDER = {
    "Role": create_resource("AWS::IAM::Role"),
    "Handler": create_resource("AWS::Lambda::Function", Role=arn("Role")),
}


def create_bucket(name):
    return {
        name: create_resource("AWS::S3::Bucket", Tags=[{"Key": "aws-cdk:auto-delete-objects", "Value": "true"}]),
        f"{name}Policy": create_resource(
            "AWS::S3::BucketPolicy", Bucket=ref(name), PolicyDocument={"Allow": arn("Role")}
        ),
        f"{name}Cleanup": create_resource(
            "Custom::S3AutoDeleteObjects", ServiceToken=arn("Handler"), BucketName=ref(name)
        ),
    }


def create_nested_stack(file):
    return create_resource("AWS::CloudFormation::Stack", {"Metadata": {"aws:asset:path": file}})


class Project:
    """A store and a cloud assembly, which is both a directory and a ConfigMap."""

    def __init__(self, minio, directory, **stacks):
        self.store = CdkdStore(
            minio, {name: create_deployed_state(resources, name) for name, resources in stacks.items()}
        )
        self.directory = directory
        self.store_file = save_manifests(directory / "store.yaml", self.store.get_store("prod"))

    def write_templates(self, **stacks):
        files = {f"{name}.template.json": json.dumps({"Resources": body}).encode() for name, body in stacks.items()}
        self.store.config_maps["cdk-out"] = files
        for name, body in files.items():
            (self.directory / name).write_bytes(body)

    def run_command(self, command, *arguments):
        return run_cli(command, "--cdk-out", self.directory, "-f", self.store_file, *arguments)


@pytest.fixture
def create_project(minio, tmp_path, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)
    return lambda **stacks: Project(minio, tmp_path, **stacks)


@pytest.fixture
def bucket_project(create_project):
    """The code has moved an auto-delete bucket to a stack that gets a provider of its own."""
    project = create_project(App=PROVIDER | create_bucket("Uploads"), Data={})
    project.write_templates(App=PROVIDER, Data=PROVIDER | create_bucket("Uploads"))
    return project


def test_templates_pairs_a_guarded_record_when_it_is_renamed_again(create_project):
    project = create_project(App={"Db": TABLE})
    project.store.assert_applied(create_refactor("first", stack="App", moves=[create_move("Db", "Typo")]))
    project.write_templates(App={"Store": TABLE})
    assert "Typo in App/us-east-1 -> Store" in project.run_command("detect").err
    project.store.assert_applied(create_refactor(stack="App", templates=TEMPLATES))
    assert project.store.get_policies("App") == {"Store": "Retain"}


def test_check_explains_the_guard_only_when_the_code_does_not_match(create_project):
    project = create_project(App={"Db": TABLE})
    project.store.assert_applied(create_refactor(stack="App", moves=[create_move("Db", "Store")]))
    project.write_templates(App={"Db": TABLE})
    (change,) = project.run_command("check", "-o", "json").json["refused"]
    assert (change["address"], change["fate"]) == ("Store", "abandoned")
    assert "destroy guard would leave it in AWS, untracked" in change["reason"]
    project.write_templates(App={"Store": TABLE})
    assert project.run_command("check").code == 0


def test_detect_moves_the_policy_and_forgets_the_custom_resource_when_a_bucket_moves(bucket_project):
    result = bucket_project.run_command("detect")
    spec = yaml.safe_load(result.out)["spec"]
    assert (result.code, [item["address"] for item in spec["forget"]]) == (0, ["UploadsCleanup"])
    assert spec["forget"][0]["id"] == bucket_project.store.read_ids("App")["UploadsCleanup"]
    assert "approval" not in result.err
    assert "id" not in yaml.safe_load(bucket_project.run_command("detect", "--no-pin").out)["spec"]["forget"][0]
    result = bucket_project.store.apply(create_refactor(**spec))
    assert result.reason is Reason.APPLIED, result.message
    assert set(bucket_project.store.read_ids("Data")) == {"Uploads", "UploadsPolicy"}
    assert bucket_project.run_command("check").code == 0


@pytest.mark.parametrize("stack", ["Data", "App"], ids=["destination", "forgotten address"])
def test_run_reports_no_drift_when_a_deploy_recreates_the_custom_resource_with_the_same_id(bucket_project, stack):
    store = bucket_project.store
    record = store.load("App")["resources"]["UploadsCleanup"]
    request = create_refactor(**yaml.safe_load(bucket_project.run_command("detect").out)["spec"])
    assert store.apply(request).reason is Reason.APPLIED
    store.deploy_matching_code()
    store.update(stack, lambda document: document["resources"].update(UploadsCleanup=record))
    result = store.apply(request)
    assert result.phase is RunPhase.SUCCEEDED, result.message
    assert store.read_ids(stack)["UploadsCleanup"] == record["physicalId"]


@pytest.mark.parametrize("names", [[], ["Uploads"], ["Uploads", "UploadsPolicy"]], ids=str)
def test_templates_completes_the_moves_when_a_bucket_moves(bucket_project, names):
    request = create_refactor(
        stack="App", templates=TEMPLATES, moves=[create_move(name, toStack="Data") for name in names]
    )
    assert bucket_project.store.apply(request).reason is Reason.APPLIED
    assert set(bucket_project.store.read_ids("App")) == set(PROVIDER)
    assert set(bucket_project.store.read_ids("Data")) == {"Uploads", "UploadsPolicy"}


def test_check_reports_an_emptied_bucket_when_only_its_custom_resource_may_be_deleted(bucket_project):
    store = bucket_project.store
    records = store.load("App")["resources"]
    store.save("Data", create_state("Data", {name: records.pop(name) for name in ("Uploads", "UploadsPolicy")}))
    store.save("App", create_state("App", records))
    (change,) = bucket_project.run_command("check", "--allow-delete", "UploadsCleanup", "-o", "json").json["refused"]
    assert (change["address"], change["fate"]) == ("Uploads", "emptied")


def test_check_passes_when_the_code_disables_auto_delete(create_project):
    project = create_project(App=PROVIDER | create_bucket("Uploads"))
    project.write_templates(App={"Uploads": create_resource("AWS::S3::Bucket")})
    allowed = ["Role", "Handler", "UploadsPolicy", "UploadsCleanup"]
    assert project.run_command("check", *(f"--allow-delete={name}" for name in allowed)).code == 0


@pytest.mark.parametrize("command", ["detect", "check"])
def test_command_reports_a_rename_when_it_is_inside_a_nested_stack(create_project, command):
    parent, child = {"Child": create_nested_stack("child.json")}, {"Inner": create_nested_stack("inner.json")}
    project = create_project(**{"App": parent, "App~Child": child, "App~Child~Inner": {"Db": TABLE}})
    project.write_templates(App=parent)
    assert "App~Child/us-east-1 is not checked" in project.run_command(command).text
    (project.directory / "child.json").write_text(json.dumps({"Resources": child}))
    for name, expected_code in (("Db", 0), ("Store", 1)):
        (project.directory / "inner.json").write_text(json.dumps({"Resources": {name: TABLE}}))
        result = project.run_command(command)
        assert result.code == expected_code
    text = " ".join(result.text.split())
    assert "Db in App~Child~Inner/us-east-1 (AWS::DynamoDB::Table) would be deleted. It is now Store" in text
