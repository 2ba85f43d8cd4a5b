"""A StateRefactor with `templates`."""

import json

import pytest
import yaml

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from tests.detect.stacks import create_deployed_state, create_resource, ref
from tests.helpers.cdkd import CdkdStore
from tests.helpers.store import SECRET, create_move, create_refactor, create_undo

DB = create_resource("AWS::RDS::DBInstance", Password=SECRET)
BEFORE = {"A": create_resource(), "B": create_resource(), "Db": DB}
TEMPLATES = {"configMapRef": {"name": "cdk-out"}}


@pytest.fixture
def store(minio):
    return CdkdStore(minio, {"App": create_deployed_state(BEFORE), "Data": {}})


def save_templates(store, **stacks):
    files = {
        f"{name}.template.json": json.dumps({"Resources": resources}).encode() for name, resources in stacks.items()
    }
    store.config_maps["cdk-out"] = files
    return files


def create_template_refactor(**spec):
    return create_refactor(**{"stack": "App", "templates": TEMPLATES, **spec})


def test_template_refactor_detects_other_moves_and_can_be_undone_when_one_move_is_named(store):
    before = store.list_tracked_ids()
    save_templates(
        store,
        App={"X": create_resource(attributes={"Metadata": {"aws:cdk:path": "App/X"}}), "Y": create_resource()},
        Data={"Db": DB},
    )
    store.assert_applied(create_template_refactor(moves=[create_move("B", "X")]))
    assert store.list_tracked_ids() == {("App", "X"): "App-B", ("App", "Y"): "App-A", ("Data", "Db"): "App-Db"}
    assert store.load("App")["resources"]["X"]["constructPath"] == "App/X"
    store.assert_applied(create_undo())
    assert store.list_tracked_ids() == before


def test_template_refactor_writes_nothing_and_gives_hints_when_moves_are_ambiguous(store):
    save_templates(store, App={"X": create_resource(), "Y": create_resource(), "Store": DB})
    plan = store.assert_rejected(create_template_refactor(), Reason.AMBIGUOUS, "Removed: A, B.", "Added: X, Y.").plan
    assert [change.destination.address for change in plan.changes] == ["Store"]
    assert len(plan.hints) == 4
    store.assert_applied(create_template_refactor(moves=yaml.safe_load(plan.hints[1])))
    assert store.read_ids("App") == {"Y": "App-A", "X": "App-B", "Store": "App-Db"}


def test_template_refactor_writes_nothing_when_deletion_is_not_allowed(store):
    save_templates(
        store,
        App={"A": create_resource(), "Store": create_resource(DB["Type"], Password="other"), "X": create_resource()},
    )
    store.assert_rejected(create_template_refactor(), Reason.WOULD_DELETE, "Properties.Password differs", "allowDelete")
    store.assert_rejected(
        create_template_refactor(moves=[create_move("Db", "Store")], allowDelete=["Db"]),
        Reason.RESOURCE_CHANGED,
        "Password",
    )
    assert store.create_runner().plan(create_template_refactor(forget=["Db"])).reason is Reason.NOT_APPLIED
    assert "will not keep Db" in " ".join(
        store.assert_applied(create_template_refactor(allowDelete=["App.Db"])).plan.warnings
    )
    assert store.read_ids("App") == {"A": "App-A", "X": "App-B", "Db": "App-Db"}


def test_template_refactor_reuses_id_when_named_move_vacates_it(store):
    dependent = create_resource("AWS::Lambda::Function", Queue=ref("B"))
    store.update("App", lambda state: state["resources"].update(create_deployed_state({"Fn": dependent})))
    save_templates(
        store,
        App={
            "A": create_resource(),
            "Db": create_resource(),
            "Store": DB,
            "Fn": dependent | {"Properties": {"Queue": ref("Db")}},
        },
    )
    store.assert_applied(create_template_refactor(moves=[create_move("Db", "Store")]))
    assert store.read_ids("App") == {"A": "App-A", "Db": "App-B", "Store": "App-Db", "Fn": "App-Fn"}


def test_template_refactor_is_rejected_when_templates_lack_destination(store):
    save_templates(store, App=BEFORE)
    store.assert_rejected(
        create_template_refactor(moves=[create_move("Db", "Store")]),
        Reason.ADDRESS_NOT_FOUND,
        "templates of the new code",
    )


@pytest.mark.parametrize("spec", [{}, {"allowDelete": ["A"]}, {"forget": ["A"]}], ids=str)
def test_template_refactor_keeps_name_usable_when_templates_are_stale(store, spec):
    save_templates(store, App=BEFORE)
    store.assert_rejected(create_template_refactor(**spec), Reason.TEMPLATES_NOT_FOUND, "from before the change")
    save_templates(store, App={"B": create_resource(), "Store": DB} | ({} if spec else {"A": create_resource()}))
    store.assert_applied(create_template_refactor(**spec))
    assert store.read_ids("App")["Store"] == "App-Db"


def test_template_refactor_does_not_revert_move_when_templates_are_stale(store):
    save_templates(store, App={"A": create_resource(), "B": create_resource(), "OldDb": DB})
    store.assert_rejected(
        create_template_refactor(moves=[create_move("OldDb", "Db")]), Reason.TEMPLATES_NOT_FOUND, "does not declare"
    )
    save_templates(store, App=BEFORE)
    assert not store.assert_applied(create_template_refactor(moves=[create_move("OldDb", "Db")])).plan.changes


def test_template_refactor_retries_when_bucket_lacks_new_templates(store):
    request = create_template_refactor(templates={"s3": {"folder": "templates/pr-7/"}})
    assert store.assert_rejected(request, Reason.TEMPLATES_NOT_FOUND).phase is RunPhase.RETRYING
    store.put("templates/pr-7/App.template.json", save_templates(store, App=BEFORE)["App.template.json"])
    assert store.assert_rejected(request, Reason.TEMPLATES_NOT_FOUND).phase is RunPhase.RETRYING
    for name, body in save_templates(store, App={"A": create_resource(), "B": create_resource(), "Store": DB}).items():
        store.put(f"templates/pr-7/{name}", body)
    store.assert_applied(request)
    assert store.read_ids("App")["Store"] == "App-Db"


def test_template_refactor_is_rejected_when_directory_leaves_prefix(store):
    store.assert_rejected(create_template_refactor(templates={"s3": {"folder": "../other"}}), Reason.INVALID_STACK)
