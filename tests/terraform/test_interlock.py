"""Code and state that do not match fail, on both binaries, and destroy nothing."""

import re

import pytest

from stateshift.api.reasons import Reason
from testenv.servers import ROOT
from testenv.terraform import BINARIES, TerraformProject
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    TerraformStore,
    create_instance,
    create_keyed_resource,
    create_resource,
    create_sample_store,
    create_state,
    render_code,
)
from tests.helpers.terraform_backends import SecretsStore

ENTRY = "terraform_data.stateshift_rename_db"
RENAME = create_refactor(
    "rename-db", stack=APP, interlock=True, moves=[create_move("terraform_data.db", "terraform_data.store")]
)
ALIAS = 'provider "terraform" { alias = "stateshift_rename_db" }\n'
RELEASED_BLOCK = (
    ALIAS
    + """\
resource "terraform_data" "stateshift_rename_db" {
  provider = terraform.stateshift_rename_db
  input    = "not-run"
  lifecycle {
    ignore_changes = [input]
    postcondition {
      condition     = self.input != "not-run"
      error_message = "StateRefactor rename-db has not run on this state."
    }
  }
}
"""
)
RANDOM_PROVIDER = (
    'terraform {\n  required_providers {\n    random = { source = "example.com/hashicorp/random" }\n  }\n}\n'
)
MOVED_BLOCK_ERROR = "Instance cannot be destroyed"
POSTCONDITION_ERROR = "has not run on this state"
SPLIT = create_refactor(stack=APP, interlock=True, moves=[create_move("terraform_data.db", toStack=DATA)])

for_each_binary = pytest.mark.parametrize("binary", BINARIES)


@pytest.fixture
def store(minio):
    return TerraformStore(minio, {APP: [create_resource("db", create_instance("db-1"))]})


def render_interlock(store):
    (hcl,) = store.create_runner().plan(RENAME).plan.hints
    return hcl


def assert_apply_fails(project, store, expected_text):
    before = store.list_tracked_ids()
    result = project.apply(check=False)
    assert result.returncode != 0
    assert expected_text in " ".join(result.stderr.split())
    assert store.list_tracked_ids() == before


@for_each_binary
def test_interlock_blocks_apply_when_code_and_state_differ(store, tmp_path, binary):
    old = store.create_project(tmp_path / "old", APP, binary, render_code("db"))
    new = store.create_project(tmp_path / "new", APP, binary, render_code("store") + render_interlock(store))

    assert_apply_fails(new, store, MOVED_BLOCK_ERROR)
    store.assert_applied(RENAME)
    assert_apply_fails(old, store, "Provider configuration not present")
    new.require_clean_plan()
    new.apply()
    assert_apply_fails(old, store, "Provider configuration not present")

    store.assert_applied(create_undo("rename-db"))
    assert_apply_fails(new, store, MOVED_BLOCK_ERROR)
    old.require_clean_plan()


@for_each_binary
def test_interlock_entry_is_removed_when_code_keeps_only_provider(store, tmp_path, binary):
    store.assert_applied(RENAME)
    project = store.create_project(tmp_path, APP, binary, render_code("store") + ALIAS)
    project.apply()
    project.write(render_code("store")).require_clean_plan()
    assert store.read_ids(APP) == {"terraform_data.store": "db-1"}
    store.assert_applied(create_undo("rename-db"))
    assert store.read_ids(APP) == {"terraform_data.db": "db-1"}


@for_each_binary
def test_released_block_admits_new_environment_when_entry_is_imported(minio, tmp_path, binary):
    new_store = TerraformStore(minio)
    project = new_store.create_project(tmp_path, APP, binary, render_code("store") + RELEASED_BLOCK)
    project.run("import", ENTRY, "new")
    project.apply()
    project.require_clean_plan()
    assert set(new_store.read_ids(APP)) == {ENTRY, "terraform_data.store"}
    assert new_store.assert_applied(RENAME).plan.changes == ()


def test_run_initializes_new_environment_when_moves_are_optional(store, minio, tmp_path):
    new_store = TerraformStore(minio)
    moves = [create_move("terraform_data.db", "terraform_data.store", optional=True)]
    new_store.assert_applied(create_refactor("rename-db", stack=APP, interlock=True, createStack=True, moves=moves))
    new_store.create_project(tmp_path, APP, code=render_code("store") + render_interlock(store)).apply()
    assert set(new_store.read_ids(APP)) == {ENTRY, "terraform_data.store"}


def test_interlock_is_added_to_both_states_with_stable_plan_id_when_move_is_cross_stack(minio):
    store = create_sample_store(minio)
    request = create_refactor(
        "rename-db", stack=APP, interlock=True, moves=[create_move("terraform_data.db", toStack=DATA)]
    )
    plan_id = store.create_runner().plan(request).plan.id
    store.deploy_resource(DATA, "unrelated")
    assert store.assert_applied(request).plan.id == plan_id
    assert all(ENTRY in store.read_ids(stack) for stack in (APP, DATA))


def test_cli_prints_block_and_applies_when_store_is_secrets(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    store = create_sample_store(cluster, SecretsStore)
    request = RENAME.model_copy(update={"metadata": RENAME.metadata.model_copy(update={"namespace": store.namespace})})
    arguments = (
        "-n",
        store.namespace,
        "-f",
        save_manifests(tmp_path / "manifests.yaml", store.get_store("prod"), request),
    )

    assert render_interlock(store) in run_cli("plan", *arguments).out
    assert run_cli("apply", *arguments).code == 0

    assert {ENTRY, "terraform_data.store"} <= set(store.read_ids(APP))


@for_each_binary
def test_released_block_matches_state_when_run_is_new(store, tmp_path, binary):
    project = store.create_project(tmp_path, APP, binary, render_code("store") + RELEASED_BLOCK)
    assert_apply_fails(project, store, POSTCONDITION_ERROR)
    store.assert_applied(RENAME)
    project.require_clean_plan()


@for_each_binary
def test_source_block_passes_apply_and_test_when_workspace_is_new(store, tmp_path, binary):
    project = store.create_project(tmp_path, APP, binary, render_code("store") + render_interlock(store))
    project.write('run "apply" {}\n', "main.tftest.hcl")
    assert "1 passed" in project.run("test").stdout

    project.run("workspace", "new", "review")
    project.apply()
    project.require_clean_plan()


@for_each_binary
def test_split_blocks_fail_both_root_modules_when_code_and_state_differ(store, tmp_path, binary):
    store.save_stacks({DATA: [create_resource("logs", create_instance("logs-1"))]})
    source_block, destination_block = store.create_runner().plan(SPLIT).plan.hints
    source = store.create_project(tmp_path / "app", APP, binary, source_block)
    destination = store.create_project(tmp_path / "data", DATA, binary, render_code("logs", "db") + destination_block)
    assert_apply_fails(source, store, MOVED_BLOCK_ERROR)
    assert_apply_fails(destination, store, POSTCONDITION_ERROR)

    store.assert_applied(SPLIT)
    source.require_clean_plan()
    destination.require_clean_plan()
    assert_apply_fails(source.write(render_code("db")), store, "Provider configuration not present")

    store.assert_applied(create_undo())
    assert_apply_fails(destination, store, POSTCONDITION_ERROR)
    source.require_clean_plan()


@for_each_binary
def test_destination_block_admits_new_workspace_when_expired(minio, tmp_path, binary):
    _, block = create_sample_store(minio).create_runner().plan(SPLIT).plan.hints
    expired_block = re.sub(r"\d{4}(-\d\d-\d\dT)", r"2020\1", block)
    project = TerraformStore(minio).create_project(tmp_path, DATA, binary, render_code("db") + expired_block)
    project.apply()
    project.require_clean_plan()


@for_each_binary
def test_shared_block_fails_plan_when_workspace_has_other_keys(minio, tmp_path, binary):
    def render_code(name, key):
        return f'{RANDOM_PROVIDER}resource "random_pet" "{name}" {{ for_each = toset(["{key}"]) }}\n'

    store, projects, blocks = TerraformStore(minio), {}, set()
    moves = [create_move("random_pet.old", "random_pet.new")]
    requests = {
        key: create_refactor(f"rename-{key}", stack=key, interlock=True, interlockName="rename", moves=moves)
        for key in ("dev", "prod")
    }
    for key, request in requests.items():
        projects[key] = store.create_project(tmp_path / key, key, binary, render_code("old", key))
        projects[key].apply()
        blocks.update(store.create_runner().plan(request).plan.hints)
    (block,) = blocks

    store.assert_applied(requests["dev"])

    projects["dev"].write(render_code("new", "dev") + block).require_clean_plan()
    error = {"terraform": "Unsupported source provider for move operation", "tofu": "unsupported move"}[binary]
    assert_apply_fails(projects["prod"].write(render_code("new", "prod") + block), store, error)


BLOCK_CASES = {
    "count to for_each": ([create_keyed_resource("a", 0)], [("a[0]", 'a["web"]')], ["a[0]"]),
    "count added": ([create_resource("a", create_instance("a-1"))], [("a", "a[0]")], ["a"]),
    "last index vacated": ([create_keyed_resource("a", 0, 1)], [("a[0]", "b"), ("a[1]", "a[0]")], ["a[1]"]),
    "index inserted": ([create_keyed_resource("a", 0)], [("a[0]", "a[1]")], []),
    "swap": ([create_keyed_resource("a", "x", "y")], [('a["x"]', "b"), ('a["y"]', 'a["x"]'), ("b", 'a["y"]')], []),
}


@pytest.mark.parametrize(("resources", "pairs", "expected"), BLOCK_CASES.values(), ids=BLOCK_CASES)
def test_block_names_only_vacated_addresses_when_moves_change_keys(minio, resources, pairs, expected):
    moves = [create_move(f"terraform_data.{source}", f"terraform_data.{target}") for source, target in pairs]
    store = TerraformStore(minio, {APP: resources})
    (block,) = store.create_runner().plan(create_refactor(stack=APP, interlock=True, moves=moves)).plan.hints
    assert re.findall(r"from = terraform_data\.(.*)", block) == expected
    assert ("postcondition" in block) == (not expected)


def declare_resource(name, arguments=""):
    return f'resource "terraform_data" "{name}" {{ {arguments} }}\n'


MODULE_CALL = 'module "m" { source = "./m" }\n'
CODE_CASES = {
    "count to for_each": (
        declare_resource("a", "count = 1"),
        declare_resource("a", 'for_each = toset(["web"])'),
        {"moves": [create_move("terraform_data.a[0]", 'terraform_data.a["web"]')]},
    ),
    "index shift": (
        declare_resource("a", "count = 2"),
        declare_resource("a", "count = 1"),
        {"forget": ["terraform_data.a[0]"], "moves": [create_move("terraform_data.a[1]", "terraform_data.a[0]")]},
    ),
    "module forgotten": (MODULE_CALL, "", {"forget": ["module.m"]}),
}


@for_each_binary
@pytest.mark.parametrize(("old_code", "new_code", "spec"), CODE_CASES.values(), ids=CODE_CASES)
def test_moved_blocks_fail_new_code_only_when_run_is_missing(minio, tmp_path, binary, old_code, new_code, spec):
    store, request = TerraformStore(minio), create_refactor(stack=APP, interlock=True, **spec)
    project = TerraformProject(tmp_path, binary, store.render_backend(APP)).write(
        declare_resource("a", "count = 2"), "m/main.tf"
    )
    project.write(old_code).init().apply()
    (block,) = store.create_runner().plan(request).plan.hints

    assert_apply_fails(project.write(new_code + block), store, MOVED_BLOCK_ERROR)
    store.assert_applied(request)
    project.require_clean_plan()


@pytest.mark.parametrize(("selector", "has_moved_block"), [('module.m["dev"]', True), ("module.m", False)])
def test_block_names_module_key_only_when_manifest_does(minio, selector, has_moved_block):
    store = TerraformStore(minio, {APP: [create_resource("db", create_instance("db-1"), module='module.m["dev"]')]})
    (block,) = store.create_runner().plan(create_refactor(stack=APP, interlock=True, forget=[selector])).plan.hints
    assert ('from = module.m["dev"].terraform_data.db' in block) is has_moved_block
    assert ("postcondition" in block) is not has_moved_block


@pytest.mark.parametrize("fields", [{"optional": True}, {"formerly": ["terraform_data.older"]}], ids=str)
def test_block_uses_postcondition_when_other_environments_may_lack_source(store, fields):
    moves = [create_move("terraform_data.db", "terraform_data.store", **fields)]
    (block,) = store.create_runner().plan(create_refactor(stack=APP, interlock=True, moves=moves)).plan.hints
    assert ("moved" in block, "postcondition" in block) == (False, True)


@pytest.mark.parametrize(("version", "has_expiry"), [("1.5.7", True), ("1.4.6", False)])
def test_block_uses_postcondition_when_binary_is_old(store, version, has_expiry):
    store.save(APP, create_state(APP, [create_resource("db", create_instance("db-1"))], terraform_version=version))
    block = render_interlock(store)
    assert ("moved" in block, "postcondition" in block, "plantimestamp" in block) == (False, True, has_expiry)


@pytest.mark.parametrize(
    "spec", [{"moves": [create_move("terraform_data.db", toStack=DATA)]}, {"forget": ["terraform_data.db"]}], ids=str
)
def test_apply_refuses_with_interlock_required_when_object_leaves_state(minio, spec):
    store = create_sample_store(minio)
    unset, enabled = (create_refactor(stack=APP, interlock=value, **spec) for value in (None, True))

    result = store.assert_rejected(unset, Reason.INTERLOCK_REQUIRED, "`interlock: true`", "`interlock: false`", "db")

    assert result.plan.hints == store.create_runner().plan(enabled).plan.hints
    store.assert_applied(create_refactor(stack=APP, interlock=False, **spec))
    store.assert_applied(unset)  # A committed run is not refused.
    store.assert_applied(create_undo())


def test_apply_needs_no_interlock_field_when_objects_stay_in_state(store):
    result = store.assert_applied(
        create_refactor(stack=APP, interlock=None, moves=[create_move("terraform_data.db", "terraform_data.b")])
    )
    assert (result.plan.hints, store.read_ids(APP)) == ((), {"terraform_data.b": "db-1"})


def test_plan_command_prints_blocks_when_interlock_is_required(minio, tmp_path, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)
    store = create_sample_store(minio)
    request = create_refactor(stack=APP, interlock=None, moves=[create_move("terraform_data.db", toStack=DATA)])
    result = run_cli("plan", "-f", save_manifests(tmp_path / "manifests.yaml", store.get_store("prod"), request))
    assert result.code == 1
    assert all(block in result.out + result.err for block in store.create_runner().plan(SPLIT).plan.hints)


@pytest.mark.parametrize(
    "entry_id", [None, "5761d636-1602-b379-50a5-b69ebd70b46f"], ids=["new entry", "released entry"]
)
def test_apply_refuses_interlock_name_when_another_run_holds_it(store, entry_id):
    store.assert_applied(RENAME)
    if entry_id:
        store.save_stacks(
            {
                APP: [
                    create_resource("store", create_instance("db-1")),
                    create_resource("stateshift_rename_db", create_instance(entry_id)),
                ]
            }
        )
    request = create_refactor(
        "drop", stack=APP, interlock=True, interlockName="rename-db", forget=["terraform_data.store"]
    )
    store.assert_rejected(request, Reason.DESTINATION_OCCUPIED, "StateRefactor rename-db", "interlockName")


def test_apply_refuses_interlock_name_when_interlock_is_off(store):
    request = create_refactor(stack=APP, interlockName="shared", forget=["terraform_data.db"])
    store.assert_rejected(request, Reason.INVALID_SPEC, "`interlock: true`")


def test_unguard_removes_entry_and_run_can_be_undone_when_interlock_is_requested(store, tmp_path):
    store.assert_applied(RENAME)
    (record,) = store.read_records()

    store.create_runner().unguard("prod", record.run, interlock=True)

    store.create_project(tmp_path, APP, code=render_code("store")).require_clean_plan()
    store.assert_applied(RENAME)
    store.assert_applied(create_undo("rename-db"))
    assert store.read_ids(APP) == {"terraform_data.db": "db-1"}


def test_flux_example_matches_block_when_it_is_generated_again(minio):
    store = TerraformStore(minio, {APP: [create_resource("main", create_instance("vpc-1"))]})
    moves = [create_move("terraform_data.main", "terraform_data.vpc")]
    (block,) = (
        store.create_runner().plan(create_refactor("rename-vpc", stack=APP, interlock=True, moves=moves)).plan.hints
    )
    assert (ROOT / "examples/flux/network/main.tf").read_text().endswith(block)
