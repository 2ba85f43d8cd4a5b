"""Dependencies end as `moved` blocks and an apply would leave them."""

import json

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import TerraformProject
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    SPLIT,
    TerraformStore,
    create_instance,
    create_keyed_resource,
    create_resource,
    create_sample_store,
    index_dependencies,
    index_instances,
)

MODULE = """
resource "terraform_data" "unused" { count = 0 }
resource "terraform_data" "X" {}
resource "terraform_data" "y" { depends_on = [terraform_data.X, terraform_data.unused] }
"""


def render_module_call(name, keys=None):
    for_each = f"for_each = toset({json.dumps(list(keys))})" if keys else ""
    return f'module "{name}" {{\n  source = "./m"\n  {for_each}\n}}\n'


def render_resource(name, *dependencies, count=None):
    count_argument = "" if count is None else f"count = {count}"
    return (
        f'resource "terraform_data" "{name}" {{\n  depends_on = [{", ".join(dependencies)}]\n  {count_argument}\n}}\n'
    )


# The old code, the new code, the moves, and the new name of the module's resource `x`.
REFACTORS = {
    "a module is renamed": (
        render_module_call("a", "pq") + render_resource("app", "module.a"),
        render_module_call("b", "pq") + render_resource("app", "module.b"),
        [("module.a", "module.b")],
        "x",
    ),
    "one instance leaves a module": (
        render_module_call("a", "pq") + render_resource("app", "module.a"),
        render_module_call("a", "q") + render_module_call("b") + render_resource("app", "module.a", "module.b"),
        [('module.a["p"]', "module.b")],
        "x",
    ),
    "a resource is renamed in every instance": (
        render_module_call("a", "pq") + render_resource("app", "module.a"),
        render_module_call("a", "pq") + render_resource("app", "module.a"),
        [(f'module.a["{key}"].terraform_data.x', f'module.a["{key}"].terraform_data.z') for key in "pq"],
        "z",
    ),
    "one instance leaves a resource": (
        render_resource("a", count=2) + render_resource("app", "terraform_data.a"),
        render_resource("a", count=1)
        + render_resource("b")
        + render_resource("app", "terraform_data.a", "terraform_data.b"),
        [("terraform_data.a[1]", "terraform_data.b")],
        "x",
    ),
    "two resources merge": (
        render_resource("a") + render_resource("b", "terraform_data.a") + render_resource("app", "terraform_data.a"),
        render_resource("c", count=2) + render_resource("app", "terraform_data.c"),
        [("terraform_data.a", "terraform_data.c[0]"), ("terraform_data.b", "terraform_data.c[1]")],
        "x",
    ),
}


@pytest.mark.parametrize("name", REFACTORS)
def test_dependencies_match_moved_blocks_and_are_restored_when_run_is_undone(minio, tmp_path, name):
    old, new, pairs, inner_name = REFACTORS[name]
    project, state_path = TerraformProject(tmp_path, "tofu"), tmp_path / "terraform.tfstate"
    project.write(old).write(MODULE.replace("X", "x"), "m/main.tf").init().apply()
    store = TerraformStore(minio)
    store.save(APP, state_path.read_bytes())
    before = store.read_contents()
    blocks = "".join(f"moved {{\n  from = {source}\n  to = {target}\n}}\n" for source, target in pairs)
    project.write(new + blocks).write(MODULE.replace("X", inner_name), "m/main.tf").init().apply()

    store.assert_applied(create_refactor(stack=APP, moves=[create_move(*pair) for pair in pairs]))

    assert store.read_dependencies(APP) == index_dependencies(json.loads(state_path.read_text()))
    store.assert_applied(create_undo())
    assert store.read_contents() == before


def test_dependencies_are_removed_and_listed_when_they_would_cross_states(minio):
    store = create_sample_store(minio)
    result = store.assert_applied(SPLIT)

    assert store.read_dependencies(APP) == {"terraform_data.fn": ["terraform_data.db", "terraform_data.key"]}
    assert store.read_dependencies(DATA) == {}
    assert sorted(map(str, result.plan.removed_dependencies)) == [
        f"terraform_data.{dependent} -> terraform_data.{target} in {APP}"
        for dependent, target in (("db", "key"), ("fn", "db"), ("fn", "legacy"))
    ]


def test_dependencies_are_preserved_when_both_objects_move_together(minio):
    store = create_sample_store(minio)
    moves = [
        create_move(f"terraform_data.{name}", f"module.m.terraform_data.{name}", toStack=DATA) for name in ("db", "key")
    ]
    store.assert_applied(create_refactor(stack=APP, moves=moves))
    assert store.read_dependencies(DATA) == {"module.m.terraform_data.db": ["module.m.terraform_data.key"]}


def test_dependencies_are_updated_when_dependent_is_deposed(minio):
    dependent = create_resource(
        "b", create_instance("new"), create_instance("old", "terraform_data.a", deposed="00000001")
    )
    store = TerraformStore(minio, {APP: [create_resource("a", create_instance("a")), dependent]})
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("terraform_data.a", "terraform_data.c")]))
    assert store.read_dependencies(APP) == {"terraform_data.b (deposed)": ["terraform_data.c"]}


def test_depends_on_follows_each_instance_when_instances_move_apart(minio):
    dependent = create_resource("b", create_instance("b", depends_on=["terraform_data.a[0]", "terraform_data.a[1]"]))
    store = TerraformStore(minio, {APP: [create_keyed_resource("a", 0, 1), dependent]})
    before = store.read_contents()
    moves = [create_move("terraform_data.a[1]", 'terraform_data.c["k"]')]

    store.assert_applied(create_refactor(stack=APP, forget=["terraform_data.a[0]"], moves=moves))

    assert index_instances(store.load(APP))["terraform_data.b"]["depends_on"] == ['terraform_data.c["k"]']
    store.assert_applied(create_undo())
    assert store.read_contents() == before


def test_merge_is_refused_when_it_would_create_cycle(minio):
    chain = [("a",), ("b", "terraform_data.a"), ("c", "terraform_data.b")]
    store = TerraformStore(minio, {APP: [create_resource(link[0], create_instance(*link)) for link in chain]})
    moves = [
        create_move("terraform_data.a", "terraform_data.x[0]"),
        create_move("terraform_data.c", "terraform_data.x[1]"),
    ]
    store.assert_rejected(
        create_refactor(stack=APP, moves=moves), Reason.UNSAFE_MOVE, "terraform_data.b, terraform_data.x", "cycle"
    )


def test_merge_is_refused_when_block_without_dependents_would_join_cycle(minio):
    existing = create_resource("x", create_instance("x", "terraform_data.b", key=0))
    resources = [
        create_resource("a", create_instance("a")),
        create_resource("b", create_instance("b", "terraform_data.a")),
        existing,
    ]
    request = create_refactor(stack=APP, moves=[create_move("terraform_data.a", "terraform_data.x[1]")])
    TerraformStore(minio, {APP: resources}).assert_rejected(request, Reason.UNSAFE_MOVE, "cycle")


def test_undo_of_merge_keeps_both_dependencies_when_prior_version_has_expired(minio):
    store = create_sample_store(minio)
    version = store.deploy_resource(APP, "later")["VersionId"]
    moves = [
        create_move("terraform_data.key", "terraform_data.x[0]"),
        create_move("terraform_data.queue", "terraform_data.x[1]"),
    ]
    store.assert_applied(create_refactor(stack=APP, moves=moves))
    minio.s3.delete_object(Bucket=store.bucket, Key=f"{store.prefix}/{APP}", VersionId=version)

    store.assert_applied(create_undo())

    assert store.read_dependencies(APP)["terraform_data.db"] == ["terraform_data.key", "terraform_data.queue"]
