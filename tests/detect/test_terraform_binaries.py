"""`detect` and `check` on plans from the real binaries, which also verify the generated moves."""

import json
import re

import pytest
import yaml

from testenv.terraform import BINARIES, TerraformProject, render_s3_backend
from tests.detect.plans import detect_moves, get_moves
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.corpus import list_cases
from tests.helpers.store import SECRET


def render_code(*lines):
    """A line `name: argument; argument` is a terraform_data, and `@name` refers to one."""
    blocks = []
    for line in lines:
        name, colon, body = line.partition(": ")
        text = f'resource "terraform_data" "{name}" {{\n{body}\n}}' if colon and name.isidentifier() else line
        blocks.append(text.replace("; ", "\n").replace("@", "terraform_data."))
    return "\n".join(blocks) + "\n"


def save_plan_json(project):
    project.run("plan", "-out=p", check=False)
    (project.directory / "plan.json").write_text(project.run("show", "-json", "p").stdout)
    return project.directory / "plan.json"


def create_changed_project(directory, before, after, binary="terraform", **modules):
    project = TerraformProject(directory, binary).write(render_code(*before))
    project.apply()
    for name, lines in modules.items():
        project.write(render_code(*lines), f"{name}/main.tf")
    project.write(render_code(*after))
    return project.init() if modules else project


def strip_resource_type(result):
    return {re.sub(r"terraform_data\.", "", old): re.sub(r"terraform_data\.", "", new) for old, new in result.items()}


@pytest.mark.parametrize("case", list_cases("terraform", "detect-*"), ids=lambda case: case.name)
def test_detect_gives_exactly_the_true_moves_when_plan_is_from_corpus(case):
    result = run_cli("detect", "--plan", f"app.tfstate={case / 'plan.json'}", "--allow-delete", "*.gone")
    moves = [move for manifest in yaml.safe_load_all(result.out) for move in manifest["spec"]["moves"]]
    expected = json.loads((case / "case.json").read_text())["moves"]
    assert {move["from"]: move["to"] for move in moves} == {move["from"]: move["to"] for move in expected}
    assert result.code == (not expected)
    assert "not-a-real-secret" not in result.text


@pytest.mark.parametrize("binary", BINARIES)
def test_detect_gives_no_move_when_objects_are_only_similar(tmp_path, binary):
    before = [
        'full: input = "a"; triggers_replace = "set"',
        'kept: input = "kept"',
        'sibling: input = @kept.id; triggers_replace = "sibling"',
        "one: triggers_replace = 1",
        "two: triggers_replace = 2",
        'parent: input = "parent"',
        'prefixed: input = "db-${@parent.id}"; triggers_replace = "text"',
        'hidden: input = @kept.id; triggers_replace = "local"',
        "falsy: input = false",
    ]
    after = [
        'fewer: input = "a"',
        'kept: input = "kept"',
        'fresh: input = "fresh"',
        'child: input = @fresh.id; triggers_replace = "sibling"',
        "one: triggers_replace = 2",
        "two: triggers_replace = 1",
        'parent2: input = "parent"',
        'prefixed2: input = "cache-${@parent2.id}"; triggers_replace = "text"',
        "locals { id = @fresh.id }",
        'hidden2: input = local.id; triggers_replace = "local"',
        "empty: ",
    ]
    result = detect_moves(
        app=json.loads(save_plan_json(create_changed_project(tmp_path, before, after, binary)).read_text())
    )
    assert strip_resource_type(get_moves(result)) == {"parent": "parent2"}
    assert len(result.destructive_changes) == 5
    assert "2 objects would be replaced" in result.notes[0]


@pytest.mark.parametrize("binary", BINARIES)
def test_detect_gives_clean_plan_when_references_distinguish_identical_objects(tmp_path, binary):
    before = [
        "p: count = 2; input = count.index",
        "c: count = 2; input = @p[count.index].id",
        'q1: input = "q1"',
        'q2: input = "q2"',
        'd1: input = { parent = @q1.output, kind = "d" }',
        'd2: input = { parent = @q2.output, kind = "d" }',
        't1: input = "twin"',
        't2: input = "twin"',
        "user: input = @t2.id",
        'all: input = @p[*].id; triggers_replace = "all"',
    ]
    after = [
        "parent: for_each = { y = 0, x = 1 }; input = each.value",
        "child: for_each = @parent; input = each.value.id",
        'module "a" {; source = "./m"; name = "q2"; }',
        'module "b" {; source = "./m"; name = "q1"; }',
        'e1: input = { parent = module.a.output, kind = "d" }',
        'e2: input = { parent = module.b.output, kind = "d" }',
        'u1: input = "twin"',
        'u2: input = "twin"',
        "user: input = @u1.id",
        'every: input = [@parent["y"].id, @parent["x"].id]; triggers_replace = "all"',
    ]
    module = ['variable "name" {}', "q: input = var.name", 'output "output" { value = @q.output }']
    project = create_changed_project(tmp_path, before, after, binary, m=module)
    result = run_cli("detect", "--plan", save_plan_json(project), "--moved-blocks")
    assert result.code == 0, result.err
    assert result.out.count("moved {") == 11
    assert "0 to add, 0 to change, 0 to destroy" in project.write(result.out, "moved.tf").run("plan").stdout


def test_detect_matches_in_second_round_when_reference_uses_local_value(tmp_path):
    lines = ['p1: input = "p"', "locals { id = @p1.id }", "c1: triggers_replace = local.id"]
    project = create_changed_project(tmp_path, lines, [line.replace("1", "2") for line in lines])
    first = run_cli("detect", "--plan", save_plan_json(project), "--moved-blocks")
    second = run_cli("detect", "--plan", save_plan_json(project.write(first.out, "moved.tf")), "--moved-blocks")
    assert (first.code, second.code) == (1, 0)
    assert "to   = terraform_data.c2" in second.out


def test_detect_matches_instances_when_referrer_uses_splat(tmp_path):
    lines = ["p1: count = 2; input = count.index", "c1: input = @p1[*].id"]
    project = create_changed_project(tmp_path, lines, [line.replace("1", "2") for line in lines])
    result = detect_moves(app=json.loads(save_plan_json(project).read_text()))
    assert strip_resource_type(get_moves(result)) == {"p1[0]": "p2[0]", "p1[1]": "p2[1]", "c1": "c2"}


def test_detect_does_not_match_referrer_when_index_is_not_its_own_key(tmp_path):
    before = ["p: count = 2; input = count.index", "c: count = 2; input = @p[1 - count.index].id"]
    after = ["q: count = 2; input = count.index", "d: count = 2; input = @q[1 - count.index].id"]
    result = detect_moves(app=json.loads(save_plan_json(create_changed_project(tmp_path, before, after)).read_text()))
    assert strip_resource_type(get_moves(result)) == {"p[0]": "q[0]", "p[1]": "q[1]"}


def test_detect_gives_clean_plans_with_interlock_when_state_is_split(server, tmp_path):
    bucket = server.create_bucket(versioned=True)
    app, data = (
        TerraformProject(tmp_path / key, backend=render_s3_backend(server, bucket, key)).init()
        for key in ("app", "data")
    )
    staying_blocks, moving_blocks = (
        ['web: input = "web"'],
        [f'db: input = sensitive("{SECRET}")', "replica: input = @db.id"],
    )
    app.write(render_code(*staying_blocks, *moving_blocks)).apply()
    app.write(render_code(*staying_blocks))
    data.write(render_code(*moving_blocks))
    s3 = {"bucket": bucket, "region": "us-east-1", "endpoint": server.url}
    store = {"apiVersion": "stateshift.dev/v1alpha1", "kind": "StateStore", "metadata": {"name": "prod"}}
    store_spec = {"tool": "terraform", "s3": s3, "terraform": {"locking": "LockfileOnly"}}
    store = save_manifests(tmp_path / "store.yaml", store | {"spec": store_spec})

    result = run_cli(
        "detect", "--plan", f"app={save_plan_json(app)}", f"data={save_plan_json(data)}", "-f", store, "--name", "split"
    )

    spec = yaml.safe_load(result.out)["spec"]
    assert (result.code, spec["interlock"], spec["createStack"]) == (0, True, True)
    assert run_cli("detect", "--plan", app.directory / "plan.json", data.directory / "plan.json", "--moved-blocks").code
    assert run_cli("apply", "-f", store, "-", stdin=result.out.encode()).code == 0
    _, *blocks = result.err.split("# For the root module of ")
    for project, block in zip((app, data), blocks, strict=True):
        assert block.startswith(f'"{project.directory.name}".')
        project.write(f"# {block}", "interlock.tf").require_clean_plan()


def test_check_gives_each_reason_when_plan_deletes_and_replaces(tmp_path):
    before = [
        'old: input = "renamed"',
        f'edited: triggers_replace = sensitive("{SECRET}")',
        "follower: lifecycle {; replace_triggered_by = [@edited]; }",
        "first: triggers_replace = 1; lifecycle {; create_before_destroy = true; }",
        "many: count = 2",
    ]
    after = [line.replace("old:", "new:").replace(SECRET, "other").replace("= 1", "= 3") for line in before[:-1]]
    file = save_plan_json(create_changed_project(tmp_path, before, [*after, "many: count = 1"]))
    result = run_cli("check", "--plan", file, "-o", "json")
    reasons = {change["address"].removeprefix("terraform_data."): change["reason"] for change in result.json["refused"]}
    assert result.code == 1
    assert "A move is missing: it is now terraform_data.new" in reasons["old"]
    assert "A change to triggers_replace" in reasons["edited"]
    assert "destroyed before its replacement" in reasons["edited"]
    assert "replace_triggered_by" in reasons["follower"]
    assert "replacement is created first" in reasons["first"]
    assert "past `count`" in reasons["many[1]"]
    allowed = ["--allow-replace", "*", "--allow-delete", "terraform_data.many"]
    assert run_cli("check", "--plan", file, *allowed).code == 1
    assert run_cli("check", "--plan", file, *allowed, "--allow-delete", "terraform_data.old").code == 0


@pytest.mark.parametrize("binary", BINARIES)
def test_check_fails_despite_allow_list_when_prevent_destroy_stops_plan(tmp_path, binary):
    guarded = "db: triggers_replace = {}; lifecycle {{; prevent_destroy = true; }}"
    file = save_plan_json(create_changed_project(tmp_path, [guarded.format(1)], [guarded.format(2)], binary))
    result = run_cli("check", "--plan", file, "--allow-replace", "*")
    assert result.code == 1
    assert "prevent_destroy" in result.out
