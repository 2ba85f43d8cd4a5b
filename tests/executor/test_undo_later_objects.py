"""An object added since a run goes back with the container that the run created, or the undo is refused."""

import json

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import list_providers
from tests.helpers import alchemy, cdkd, pulumi
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import APP, DATA, TerraformStore, create_instance, create_keyed_resource, create_resource


def create_named_resource(module, name, key=None, **options):
    return create_resource(name, create_instance(f"{module}/{name}/{key}", key=key), module=module, type="t", **options)


def add_resources(store, resources, stack=APP):
    store.update(stack, lambda document: document["resources"].extend(resources))


def prepare_terraform(minio, initial, moves, later):
    store = TerraformStore(minio, {APP: [create_named_resource(*item) for item in initial]})
    store.assert_applied(create_refactor(stack=APP, moves=[create_move(*item) for item in moves], guard=False))
    add_resources(store, [create_named_resource(*later)])
    return store


def delete_old_versions(store):
    for version in store.server.s3.list_object_versions(Bucket=store.bucket, Prefix=store.prefix)["Versions"]:
        if not version["IsLatest"]:
            store.server.s3.delete_object(Bucket=store.bucket, Key=version["Key"], VersionId=version["VersionId"])


OLD, NEW = "module.old", "module.new"
MOVED_BACK = {
    "module": ([(OLD, "a")], [(OLD, NEW)], (NEW, "x"), "module.old.t.x"),
    "nested module": ([(OLD, "a")], [(OLD, NEW)], (f"{NEW}.module.m[0]", "x"), "module.old.module.m[0].t.x"),
    "module instance": ([(f"{OLD}[0]", "a")], [(OLD, NEW)], (f"{NEW}[1]", "a"), "module.old[1].t.a"),
    "resource key": ([(None, "a", "k")], [("t.a", "t.b")], (None, "b", "x"), 't.a["x"]'),
    "rekeyed module": ([(f"{OLD}[0]", "a")], [(f"{OLD}[0]", f'{OLD}["k"]')], (f'{OLD}["k"]', "x"), "module.old[0].t.x"),
    "shift": ([(OLD, "a"), (NEW, "b")], [(NEW, "module.c"), (OLD, NEW)], (NEW, "x"), "module.old.t.x"),
    "renamed in every instance": (
        [(f"{OLD}[0]", "a")],
        [(f"{OLD}[*].t.a", f"{OLD}[*].t.b")],
        (f"{OLD}[1]", "b"),
        "module.old[1].t.a",
    ),
}
LEFT_IN_PLACE = {
    "merged resource": ([(None, "a", 0), (None, "b", 1)], [("t.a[*]", "t.b[*]")], (None, "b", 2), "t.b[2]"),
    "merged module": ([(OLD, "a"), (NEW, "b")], [(f"{OLD}.t.a", f"{NEW}.t.a")], (NEW, "x"), "module.new.t.x"),
    "rename within module": ([(OLD, "a")], [(f"{OLD}.t.a", f"{OLD}.t.b")], (OLD, "x"), "module.old.t.x"),
    "pattern that matches older objects": (
        [(f"{OLD}[0]", "a"), (f"{OLD}[1]", "b")],
        [(f"{OLD}[*].t.a", f"{OLD}[*].t.b")],
        (f"{OLD}[2]", "b"),
        "module.old[2].t.b",
    ),
}
REFUSED = {
    "count to for_each": ([(None, "a", 0)], [("t.a[0]", 't.a["k"]')], (None, "a", "x"), "different kinds"),
    "module keys": ([(OLD, "a")], [(OLD, f"{OLD}[0]")], (f"{OLD}[1]", "b"), "different kinds"),
    "renamed and rekeyed": ([(None, "a", 0)], [("t.a[0]", 't.b["k"]')], (None, "b", "x"), 't.b["x"]'),
    "extracted module": ([(None, "a")], [("t.a", f"{NEW}.t.a")], (NEW, "x"), "module.new.t.x"),
    "split module": ([(OLD, "a"), (OLD, "b")], [(f"{OLD}.t.a", f"{NEW}.t.a")], (NEW, "x"), "module.new.t.x"),
    "two origins": (
        [(OLD, "a"), ("module.c", "b")],
        [(OLD, NEW), ("module.c.t.b", f"{NEW}.t.b")],
        (NEW, "x"),
        "module.new.t.x",
    ),
}


@pytest.mark.parametrize("case", MOVED_BACK | LEFT_IN_PLACE)
def test_undo_moves_later_object_only_when_run_created_its_container(minio, case):
    initial, moves, later, expected_address = (MOVED_BACK | LEFT_IN_PLACE)[case]
    store = prepare_terraform(minio, initial, moves, later)
    initial_ids = TerraformStore(minio, {APP: [create_named_resource(*item) for item in initial]}).read_ids(APP)
    assert store.apply(create_undo()).reason is Reason.APPLIED
    later_id = create_named_resource(*later)["instances"][0]["attributes"]["id"]
    assert store.read_ids(APP) == initial_ids | {expected_address: later_id}


@pytest.mark.parametrize("case", REFUSED)
def test_undo_is_refused_when_later_object_has_no_address(minio, case):
    initial, moves, later, expected_text = REFUSED[case]
    prepare_terraform(minio, initial, moves, later).assert_rejected(create_undo(), Reason.CANNOT_UNDO, expected_text)


def test_undo_moves_later_object_when_record_has_format_1(minio):
    store = prepare_terraform(minio, *MOVED_BACK["module"][:3])
    key = "_stateshift/runs/StateRefactor/default/split.record"
    record = json.loads(store.get(key)) | {"format": 1}
    commit = record["commit"]
    del record["storeId"], commit["spec"], commit["stacks"], commit["bases"][0]["storeId"]
    del commit["plan"]["changes"][0]["moveIndexes"]
    store.put(key, json.dumps(record).encode())
    store.assert_applied(create_undo())
    assert set(store.read_ids(APP)) == {"module.old.t.a", "module.old.t.x"}


def test_undo_succeeds_when_later_object_was_moved_out_first(minio):
    store = prepare_terraform(minio, *REFUSED["extracted module"][:3])
    store.assert_applied(create_refactor("move-out", stack=APP, moves=[create_move(f"{NEW}.t.x", "t.x")]))
    store.assert_applied(create_undo())
    assert set(store.read_ids(APP)) == {"t.a", "t.x"}


def test_undo_succeeds_when_later_key_was_forgotten_first(minio):
    store = prepare_terraform(minio, *REFUSED["count to for_each"][:3])
    store.assert_applied(create_refactor("forget", stack=APP, forget=['t.a["x"]']))
    store.assert_applied(create_undo())
    assert set(store.read_ids(APP)) == {"t.a[0]"}


def test_undo_is_refused_when_destination_of_later_object_is_occupied(minio):
    store = prepare_terraform(minio, *MOVED_BACK["module"][:3])
    add_resources(store, [create_named_resource(OLD, "x")])
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "module.old.t.x", "occupied")


def test_undo_ignores_later_data_source_when_it_has_no_address(minio):
    store = prepare_terraform(minio, *REFUSED["extracted module"][:2], (None, "unrelated"))
    add_resources(store, [create_named_resource(NEW, "x", mode="data")])
    assert store.apply(create_undo()).reason is Reason.APPLIED


def test_undo_moves_later_object_to_source_stack_when_run_created_destination_stack(minio):
    store = TerraformStore(minio, {APP: [create_keyed_resource("a", 0, module=OLD)]})
    store.assert_applied(create_refactor(stack=APP, moves=[create_move(OLD, toStack=DATA)], createStack=True))
    add_resources(store, [create_keyed_resource("x", 0, module=OLD), create_keyed_resource("root", 0)], DATA)
    store.assert_applied(create_undo())
    assert (set(store.read_ids(APP).values()), list(store.read_ids(DATA).values())) == ({"a-0", "x-0"}, ["root-0"])


@pytest.mark.parametrize("case", [MOVED_BACK["module"], LEFT_IN_PLACE["merged resource"]], ids=["rename", "merge"])
def test_undo_needs_approval_when_prior_version_has_expired(minio, case):
    store = prepare_terraform(minio, *case[:3])
    delete_old_versions(store)
    result = store.apply(create_undo())
    assert (result.reason, "no longer available" in result.message) == (Reason.AWAITING_APPROVAL, True)


@pytest.mark.skipif("random" not in list_providers(), reason="needs the random provider")
def test_terraform_plans_no_change_when_module_with_provider_and_later_object_is_undone(minio, tmp_path):
    store = TerraformStore(minio)
    project = store.create_project(tmp_path, APP)

    def write_code(call, *names):
        source = 'random = { source = "example.com/hashicorp/random" }'
        requirement = f"terraform {{\n required_providers {{\n {source}\n}}\n}}\n"
        resources = "".join(f'resource "random_id" "{name}" {{\n byte_length = 4\n}}\n' for name in names)
        project.write(f'{requirement}provider "random" {{\n alias = "own"\n}}\n', "m/providers.tf")
        project.write(resources.replace("{\n", "{\n provider = random.own\n"), "m/main.tf")
        return project.write(f'module "{call}" {{\n source = "./m"\n}}\n').init()

    write_code("old", "a").apply()
    store.assert_applied(create_refactor(stack=APP, moves=[create_move(OLD, NEW)]))
    write_code("new", "a", "added").apply()
    store.assert_applied(create_undo())
    write_code("old", "a", "added").require_clean_plan()


def prepare_alchemy(minio, target, later_row, **options):
    store = alchemy.AlchemyStore(
        minio, {alchemy.APP: [alchemy.create_row("Old/A")], alchemy.DATA: [alchemy.create_row("Logs")]}
    )
    store.assert_applied(create_refactor(stack=alchemy.APP, moves=[create_move(*target, **options)]))
    store.save(options.get("toStack", alchemy.APP), later_row)
    return store


def test_undo_moves_later_row_when_run_renamed_its_namespace(minio):
    store = prepare_alchemy(minio, ("Old", "New"), alchemy.create_unnamed_row("New/Added"))
    store.assert_applied(create_undo())
    assert store.read_ids() == {
        "Old/A": alchemy.derive_instance_id("Old/A"),
        "Old/Added": alchemy.derive_instance_id("New/Added"),
    }


def test_undo_is_refused_when_later_row_has_name_generated_from_other_stage(minio):
    store = prepare_alchemy(
        minio, ("Old",), alchemy.create_unnamed_row("Old/Added", stage=alchemy.DATA), toStack=alchemy.DATA
    )
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "Old/Added")


@pytest.mark.parametrize("namespace", ["New", "Old/A"])
def test_undo_is_refused_when_namespace_of_later_row_has_no_origin(minio, namespace):
    store = prepare_alchemy(minio, ("Old/A", f"{namespace}/B"), alchemy.create_row(f"{namespace}/Added"))
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, f"{namespace}/Added")


def test_undo_renames_later_descendants_when_names_derive_from_component(minio):
    def create_program(name):
        program = pulumi.Program()
        component = program.add_component("shop:index:Store", name)
        program.add_resource(pulumi.TABLE, f"{name}-table", component)
        program.add_resource(pulumi.TABLE, "archive-literal", component)
        return program, component

    store = pulumi.PulumiStore(minio, create_program("store")[0])
    moves = [create_move("store", "archive"), create_move("store-table", "archive-table")]
    store.assert_applied(create_refactor(stack=pulumi.APP, moves=moves))
    program, component = create_program("archive")
    cache = program.add_component("shop:index:Cache", "archive-cache", component)
    added = [
        cache,
        program.add_resource(pulumi.BUCKET, "logs-archive", cache),
        program.add_resource(pulumi.QUEUE, "q", cache),
    ]
    store.update(pulumi.APP, lambda resources: resources.extend(added))

    plan = store.assert_applied(create_undo()).plan
    expected_names = {"store", "store-table", "store-cache", "logs-store"}
    assert {change.destination.address.rpartition("::")[2] for change in plan.changes} == expected_names
    assert store.find_resource(pulumi.APP, "q")["parent"] == store.find_resource(pulumi.APP, "store-cache")["urn"]


@pytest.mark.parametrize(("path", "expected_reason"), [("New/Added", Reason.CANNOT_UNDO), ("Other", Reason.APPLIED)])
def test_undo_is_refused_when_cdkd_construct_that_run_created_has_later_resource(minio, path, expected_reason):
    store = cdkd.CdkdStore(minio, {"App": {"OldA": cdkd.create_record("a", constructPath="App/Old/A")}})
    store.assert_applied(create_refactor(stack="App", moves=[create_move("OldA", "NewA", constructPath="App/New/A")]))
    added = cdkd.create_record("added", constructPath=f"App/{path}")
    store.update("App", lambda document: document["resources"].update(Added=added))
    assert store.apply(create_undo()).reason is expected_reason
