"""The fields of a state that a refactor changes, and those that it preserves."""

import json

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.cdkd import MOVE, RENAME, SPLIT, CdkdStore, create_record, create_sample_store, create_state
from tests.helpers.store import create_move, create_refactor, create_undo

DB_TO_STORE = create_refactor(stack="App", moves=[create_move("Db", "Store")])
INSTANCE_ID = "0b1c2d3e-4f50-4a6b-8c7d-9e0f1a2b3c4d"


def test_rename_keeps_position_and_dependents_when_id_changes(minio):
    store = create_sample_store(minio)
    store.assert_applied(RENAME)
    resources = store.load("App")["resources"]
    assert list(resources) == ["Key", "Db", "WorkQueue", "Legacy", "Fn"]
    assert resources["Fn"]["dependencies"] == ["Db", "Legacy", "WorkQueue"]


def test_rename_updates_only_intrinsics_when_properties_contain_the_id(minio):
    def create_properties(name):
        return {
            "ref": {"Ref": name},
            "list": [{"Fn::GetAtt": [name, {"Ref": name}]}],
            "dotted": {"Fn::GetAtt": f"{name}.Endpoint.Port"},
            "sub": {"Fn::Sub": f"${{{name}}}/${{{name}.Arn}}/${{!Db}}/${{Dbx}}"},
            "bound": {"Fn::Sub": ["${Db}/${Db.Arn}", {"Db": {"Ref": name}}]},
            "plain": "Db ${Db}",
            "notAlone": {"Ref": "Db", "other": 1},
        }

    function = create_record("fn", observedProperties={"ref": {"Ref": "Db"}})
    store = CdkdStore(
        minio, {"App": {"Db": create_record("db"), "Fn": function | {"properties": create_properties("Db")}}}
    )
    store.assert_applied(DB_TO_STORE)
    assert store.load("App")["resources"]["Fn"] == function | {"properties": create_properties("Store")}


def test_move_removes_and_reports_dependencies_when_they_would_cross_stacks(minio):
    store = create_sample_store(minio)
    plan = store.assert_applied(MOVE).plan
    assert sorted(map(str, plan.removed_dependencies)) == ["Db -> Key in App/us-east-1", "Fn -> Db in App/us-east-1"]
    assert store.load("App")["resources"]["Fn"]["dependencies"] == ["Legacy", "Queue"]
    assert store.load("Data")["resources"]["Store"]["dependencies"] == []


def test_move_removes_dependency_when_its_vacated_id_is_reused(minio):
    store = create_sample_store(minio)
    store.assert_applied(SPLIT)
    assert store.load("App")["resources"]["Fn"]["dependencies"] == ["Db"]
    assert store.read_ids("App")["Db"] == "queue-1"


@pytest.mark.parametrize("schema", range(2, 19))
def test_rename_keeps_version_and_unknown_fields_when_schema_is_supported(minio, schema):
    def create_document(name):
        return create_state("App", {name: create_record("db", future={"a": [None]})}, version=schema, later={"b": "é"})

    store = CdkdStore(minio)
    store.save("App", create_document("Db"))
    store.assert_applied(DB_TO_STORE)
    assert store.read_contents()["App"] == create_document("Store") | {"lastModified": None}


def test_rename_writes_legacy_key_when_schema_is_1(minio):
    store = CdkdStore(minio)
    store.put("App/state.json", json.dumps(create_state("App", {"Db": create_record("db")}, version=1)))
    store.assert_applied(DB_TO_STORE)
    assert list(store.list_etags()) == ["App/state.json"]
    assert list(json.loads(store.get("App/state.json"))["resources"]) == ["Store"]


def test_move_raises_destination_schema_when_source_schema_is_higher(minio):
    store = create_sample_store(minio)
    store.update("App", lambda document: document.update(version=18))
    store.assert_applied(MOVE)
    assert store.load("Data")["version"] == 18


def test_rename_preserves_number_text_when_record_is_rewritten(minio):
    numbers = "[1.0,1e-7,12345678901234567890123,0.10000000000000000555,-0.0]"
    resources = {"Db": create_record("db", n="N"), "Fn": create_record("fn", "Db", n="N")}
    store = CdkdStore(minio)
    store.save("App", json.dumps(create_state("App", resources, n="N")).replace('"N"', numbers).encode())
    store.assert_applied(DB_TO_STORE)
    assert "".join(store.get(store.get_state_key("App")).decode().split()).count(numbers) == 3


def test_rename_retires_name_generations_when_stack_has_an_instance_id(minio):
    store = CdkdStore(minio)
    fields = {"stackInstanceId": INSTANCE_ID, "retiredNameGenerations": {"Store": 3}, "skippedOutputs": {"Url": "d"}}
    store.save("App", create_state("App", {"Db": create_record("db", nameGeneration=1)}, **fields))
    store.assert_applied(DB_TO_STORE)
    after = store.load("App")
    assert after["retiredNameGenerations"] == {"Store": 3, "Db": 1}
    assert after["resources"] == {
        "Store": create_record("db", nameGeneration=1, nameGenerationHigh=3, deletionPolicy="Retain")
    }
    assert "skippedOutputs" not in after


def test_rename_updates_side_records_when_they_reference_the_id(minio):
    store = create_sample_store(minio)
    orphan = {"logicalId": "Left", "orphanedAt": 1, "state": create_record("left", "Db")}
    superseded = {"logicalId": "Db", "supersededAt": 1, "state": create_record("db-0")}
    store.update("App", lambda document: document.update(orphans=[orphan], supersededResources=[superseded]))
    store.assert_applied(DB_TO_STORE)
    after = store.load("App")
    assert after["orphans"] == [orphan | {"state": create_record("left", "Store")}]
    assert after["supersededResources"] == [superseded | {"logicalId": "Store"}]


def test_undo_restores_construct_path_when_move_set_it(minio):
    store = CdkdStore(minio, {"App": {"Db": create_record("db", constructPath="App/Db")}})
    store.assert_applied(
        create_refactor(stack="App", moves=[create_move("Db", "Store", constructPath="App/Data/Store")])
    )
    assert store.load("App")["resources"]["Store"]["constructPath"] == "App/Data/Store"
    store.assert_applied(create_undo())
    assert store.load("App")["resources"]["Db"]["constructPath"] == "App/Db"


@pytest.mark.parametrize("request_", [DB_TO_STORE, MOVE], ids=["rename", "move"])
def test_write_rotates_create_tokens_when_an_id_is_vacated(minio, request_):
    store = create_sample_store(minio)
    tokens = {"ledgerVersion": 1, "nonce": "first", "sent": {"Db": {}, "Key": {"token": "t"}}, "stateRecorded": True}
    store.save("App", tokens, "create-tokens.json")
    store.assert_applied(request_)
    after = store.load("App", "create-tokens.json")
    assert after.pop("nonce") != "first"
    assert after == {"ledgerVersion": 1, "sent": {"Key": {"token": "t"}}, "stateRecorded": True}


@pytest.mark.parametrize(("properties", "expected"), [({}, True), ({"RoleName": "fixed"}, False)])
def test_plan_warns_when_role_has_a_generated_name(minio, properties, expected):
    store = CdkdStore(minio, {"App": {"Db": create_record("r", type="AWS::IAM::Role") | {"properties": properties}}})
    assert any("RoleName" in warning for warning in store.assert_applied(DB_TO_STORE).plan.warnings) is expected


def test_plan_warns_when_schema_predates_the_pending_marker(minio):
    store = create_sample_store(minio)
    store.update("Data", lambda document: document.update(version=8))
    assert any("30 minutes" in warning for warning in store.assert_applied(MOVE).plan.warnings)


def test_metadata_keys_differ_from_stack_files_when_run_has_finished(minio):
    store = create_sample_store(minio, versioned=False)
    assert store.apply(SPLIT).reason is Reason.APPLIED
    objects = minio.s3.list_objects_v2(Bucket=store.bucket, Prefix=f"{store.prefix}/_stateshift/")["Contents"]
    assert {item["Key"].rpartition(".")[2] for item in objects} == {"record", "copy", "id"}
