"""`detect --cdk-out`, against a bucket."""

import json

import pytest
import yaml

from tests.detect.stacks import ACCOUNT, create_deployed_state, create_resource
from tests.helpers.cdkd import CdkdStore
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.store import SECRET

BEFORE = {
    "A": create_resource(),
    "B": create_resource(),
    "Db": create_resource("AWS::RDS::DBInstance", Password=SECRET),
}
AFTER = {
    "X": create_resource(),
    "Y": create_resource(),
    "Store": BEFORE["Db"] | {"Metadata": {"aws:cdk:path": "App/Store"}},
}


def create_artifact(file, environment=f"aws://{ACCOUNT}/us-east-1", **properties):
    return {
        "type": "aws:cloudformation:stack",
        "environment": environment,
        "properties": {"templateFile": file, **properties},
    }


@pytest.fixture
def store(server):
    return CdkdStore(server, {"App": create_deployed_state(BEFORE)})


@pytest.fixture
def write_file(tmp_path):
    def write_json(name, body):
        (tmp_path / "cdk.out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cdk.out" / name).write_text(json.dumps(body))

    write_json("manifest.json", {"artifacts": {"App": create_artifact("App.template.json")}})
    write_json("App.template.json", {"Resources": AFTER})
    return write_json


@pytest.fixture
def run_detect(store, write_file, tmp_path):
    store_file = save_manifests(tmp_path / "store.yaml", store.get_store("prod"))
    return lambda *arguments, **options: run_cli(
        "detect", "--cdk-out", tmp_path / "cdk.out", "-f", store_file, *arguments, **options
    )


def parse_moves(result):
    return {move["from"]: move["to"] for move in yaml.safe_load(result.out)["spec"]["moves"]}


def test_detect_pins_moves_and_writes_nothing_when_no_pin_is_absent(store, run_detect):
    before = store.list_etags()
    pinned, unpinned = (yaml.safe_load(run_detect(*arguments).out) for arguments in ((), ("--no-pin",)))
    move = {"from": "Db", "to": "Store", "constructPath": "App/Store"}
    assert pinned["spec"]["moves"] == [move | {"type": "AWS::RDS::DBInstance", "id": "App-Db"}]
    assert unpinned["spec"] == {"storeRef": {"name": "prod"}, "stack": "App", "moves": [move]}
    assert unpinned["metadata"] == pinned["metadata"]
    assert (store.list_etags(), store.read_records()) == (before, [])


def test_detect_applies_and_reverts_mapping_when_given_its_printed_draft(store, run_detect, write_file, tmp_path):
    ambiguous = run_detect()
    draft = ambiguous.err[ambiguous.err.index("{") :].encode()
    resolved = run_detect("--mapping", "-", stdin=draft)
    assert (ambiguous.code, resolved.code) == (1, 0)
    assert parse_moves(resolved) == {"A": "X", "B": "Y", "Db": "Store"}
    assert run_cli("apply", "-f", tmp_path / "store.yaml", "-", stdin=resolved.out.encode()).code == 0
    assert "made already" in run_detect("--mapping", "-", stdin=draft).err
    write_file("App.template.json", {"Resources": BEFORE})
    assert parse_moves(run_detect("--mapping", "-", "--revert", stdin=draft)) == {"X": "A", "Y": "B", "Store": "Db"}


@pytest.mark.parametrize(
    ("account", "pairs", "message"),
    [
        (ACCOUNT, {"App.Nope": "App.X"}, "not in state"),
        (ACCOUNT, {"App.A": "App.B"}, "in state already"),
        (ACCOUNT, {"App.A": "App.Store"}, "Type"),
        ("999999999999", {"App.A": "App.X"}, f"not for {ACCOUNT}"),
    ],
)
def test_detect_prints_no_manifest_when_mapping_is_invalid(run_detect, account, pairs, message):
    text = json.dumps({"environments": [{"account": account, "region": "us-east-1", "resources": pairs}]})
    result = run_detect("--mapping", "-", stdin=text.encode())
    assert (result.code, result.out) == (1, "")
    assert message in result.err


def test_detect_fails_when_changed_resource_is_not_in_allow_delete(run_detect, write_file):
    write_file("App.template.json", {"Resources": {"Store": create_resource("AWS::RDS::DBInstance", Password="x")}})
    result = run_detect("--allow-delete", "A", "--allow-delete", "App.B")
    assert result.code == 1
    assert all(text in result.err for text in ("Db in App", "Properties.Password differs", "revert", "allowDelete"))
    assert run_detect("--allow-delete", "App.*").code == 0


def test_detect_reads_stage_and_skips_stack_when_its_account_differs(run_detect, write_file):
    stage = {"type": "cdk:cloud-assembly", "properties": {"directoryName": "prod"}}
    write_file(
        "manifest.json",
        {"artifacts": {"Prod": stage, "App": create_artifact("absent.json", "aws://999999999999/us-east-1")}},
    )
    write_file("prod/manifest.json", {"artifacts": {"ProdApp1234": create_artifact("t.json", stackName="App")}})
    write_file("prod/t.json", {"Resources": AFTER})
    result = run_detect("--account", ACCOUNT)
    assert parse_moves(result) == {"Db": "Store"}
    assert "for the account 999999999999" in result.err


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"artifacts": {"App": create_artifact("../store.yaml")}}, "not inside the assembly"),
        ({"artifacts": {"App": create_artifact("absent.json")}}, "absent.json is missing"),
        ({"artifacts": {"Other": create_artifact("App.template.json")}}, "No state was found for Other"),
        ({"artifacts": {}}, "holds no template"),
        ({"missing": [{"key": "vpc"}]}, "placeholder values"),
    ],
)
def test_detect_fails_when_assembly_is_invalid(run_detect, write_file, manifest, message):
    write_file("manifest.json", manifest)
    result = run_detect()
    assert (result.code, result.out) == (1, "")
    assert message in result.err


def test_detect_resolves_values_when_flags_bucket_and_sts_supply_them(moto, monkeypatch, write_file, tmp_path):
    for name, value in moto.credentials.items():
        monkeypatch.setenv(name, value)
    recorded = create_resource(V=[ACCOUNT, "us-east-1b", "given", "from-ssm", "exported", "own-assets"])
    store = CdkdStore(
        moto, {"App": create_deployed_state({"A": recorded}), "Other": {}}, bucket=moto.create_bucket(versioned=False)
    )
    store.update("Other", lambda state: state["outputs"].update(shared="exported"))
    bootstrap = json.dumps({"assetBucket": "own-assets", "containerRepo": "own-images"})
    moto.s3.put_object(Bucket=store.bucket, Key="cdkd-bootstrap/us-east-1.json", Body=bootstrap)
    values = [{"Ref": "AWS::AccountId"}, {"Fn::Select": [1, {"Fn::GetAZs": ""}]}, {"Ref": "P"}, "{{resolve:ssm:/a}}"]
    values += [{"Fn::ImportValue": "shared"}, {"Fn::Sub": "cdk-q-assets-${AWS::AccountId}-${AWS::Region}"}]
    write_file(
        "manifest.json",
        {"artifacts": {"App": create_artifact("App.template.json", "aws://unknown-account/unknown-region")}},
    )
    write_file(
        "App.template.json", {"Parameters": {"P": {"Type": "String"}}, "Resources": {"X": create_resource(V=values)}}
    )
    command = (
        "detect",
        "--cdk-out",
        tmp_path / "cdk.out",
        "-f",
        save_manifests(tmp_path / "store.yaml", store.get_store("prod")),
    )
    assert "has not been supplied" in run_cli(*command).err
    flags = "--availability-zones", "us-east-1a,us-east-1b", "--parameter", "P=given", "--ssm", "/a=from-ssm"
    assert parse_moves(run_cli(*command, *flags)) == {"A": "X"}
