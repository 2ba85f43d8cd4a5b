"""`check` and `detect` on plans that destroy guards, interlocks and targeting affect."""

import json

import pytest
import yaml

from testenv.terraform import BINARIES, TerraformProject
from tests.detect.plans import create_addition, create_deletion, create_plan
from tests.detect.test_terraform_binaries import render_code
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.store import create_move, create_refactor
from tests.helpers.terraform import APP, TerraformStore

for_each_binary = pytest.mark.parametrize("binary", BINARIES)


def save_plan(project, *arguments):
    """Return the file that `plan -out` and `show -json` leave, and the errors of `plan`."""
    (project.directory / "plan").unlink(missing_ok=True)
    errors = project.run("plan", "-out=plan", *arguments, check=False).stderr
    plan_path = project.directory / "plan.json"
    plan_path.write_text(project.run("show", "-json", "plan", check=False).stdout)
    return plan_path, errors


def deploy_project(server, directory, binary, *lines):
    store = TerraformStore(server)
    project = store.create_project(directory, APP, binary, render_code(*lines))
    project.apply()
    return store, project


@for_each_binary
def test_check_names_run_and_next_step_when_self_dependency_blocks_plan(server, tmp_path, binary):
    store, project = deploy_project(server, tmp_path, binary, 'db: input = "db"')
    store.assert_applied(
        create_refactor(
            "key-db", stack=APP, moves=[create_move("terraform_data.db", 'module.m["a"].terraform_data.db')]
        )
    )
    module = 'module "m" {{; source = "./m"; for_each = toset(["{}"]); }}'
    project.write(render_code('db: input = "db"'), "m/main.tf").write(render_code(module.format("a"))).init()
    matching = run_cli("check", "--plan", save_plan(project)[0])
    assert (matching.code, matching.out) == (0, "The next deploy destroys nothing.\n")

    plan_path, errors = save_plan(project.write(render_code(module.format("b"))))
    blocked = run_cli("check", "--plan", plan_path, "--allow-delete", "*")
    assert "Self reference" in errors
    assert blocked.code == 1
    for expected in ("destroy guard of run key-db", 'module.m["a"].terraform_data.db', "would fail", "guard: false"):
        assert expected in blocked.out
    assert "`stateshift unguard key-db`" in run_cli("check", "--plan", plan_path, "-o", "json").json["errors"][0]

    assert (
        run_cli("unguard", "key-db", "-f", save_manifests(tmp_path / "store.yaml", store.get_store("prod"))).code == 0
    )
    plan_path, errors = save_plan(project)
    assert (errors, run_cli("check", "--plan", plan_path, "--allow-delete", "*").code) == ("", 0)


@for_each_binary
def test_detect_corrects_destination_when_guarded_move_has_wrong_key(server, tmp_path, binary):
    store, project = deploy_project(server, tmp_path, binary, 'db: input = "db"')
    store.assert_applied(
        create_refactor("typo", stack=APP, moves=[create_move("terraform_data.db", 'terraform_data.db["mian"]')])
    )
    plan_path, _ = save_plan(project.write(render_code('db: for_each = toset(["main"]); input = "db"')))
    store_path = save_manifests(tmp_path / "store.yaml", store.get_store("prod"))

    detected = run_cli("detect", "--plan", f"{APP}={plan_path}", "-f", store_path)

    assert "destroy guard of run typo" in detected.err
    assert run_cli("apply", "-f", store_path, "-", stdin=detected.out.encode()).code == 0
    project.require_clean_plan()


@for_each_binary
def test_check_explains_empty_input_when_missing_alias_blocks_plan(server, tmp_path, binary):
    store, project = deploy_project(server, tmp_path, binary, 'db: input = "db"')
    store.assert_applied(
        create_refactor("rename-db", stack=APP, moves=[create_move("terraform_data.db", "terraform_data.store")])
    )

    plan_path, errors = save_plan(project)

    result = run_cli("check", "--plan", plan_path)
    assert "stateshift_rename_db--guard" in errors
    assert result.code == 1
    assert "`Provider configuration not present`" in result.err
    assert "stateshift unguard" in result.err


@for_each_binary
@pytest.mark.parametrize("destination", ["terraform_data.store", "terraform_data.db[1]"], ids=["moved", "expiring"])
def test_check_names_interlock_when_run_has_not_been_applied(server, tmp_path, binary, destination):
    store, project = deploy_project(server, tmp_path, binary, "db: count = 1")
    request = create_refactor(stack=APP, interlock=True, moves=[create_move("terraform_data.db[0]", destination)])
    (interlock,) = store.create_runner().plan(request).plan.hints
    project.write(render_code("store: " if "store" in destination else "db: count = 2")).write(
        interlock, "interlock.tf"
    )

    result = run_cli("check", "--plan", save_plan(project)[0], "-o", "json")

    (error,) = result.json["errors"]
    assert (result.code, result.json["refused"]) == (1, [])
    assert "declares the interlock terraform_data.stateshift_split, which the state lacks" in error


@for_each_binary
def test_detect_ignores_interlock_entry_when_code_replaces_it(tmp_path, binary):
    project = TerraformProject(tmp_path, binary).write(render_code('stateshift_first: input = "run"'))
    project.apply()
    plan_path, _ = save_plan(project.write(render_code('stateshift_second: input = "run"')))

    detected = run_cli("detect", "--plan", f"{APP}={plan_path}")

    assert (detected.code, detected.out) == (0, "")
    assert run_cli("check", "--plan", plan_path).code == 0


@for_each_binary
def test_check_reports_partial_plan_when_objects_are_left_out(tmp_path, binary):
    module = 'module "m" {; source = "./m"; count = 1; }'
    project = TerraformProject(tmp_path, binary).write(render_code("db: count = 1"), "m/main.tf")
    project.write(render_code(module, "web: ", "old: ")).init().apply()
    project.write(render_code(module, "web: ", "new: ", "moved {; from = @old; to = @new; }"))
    full = run_cli("check", "--plan", save_plan(project)[0], "-o", "json")
    assert (full.code, full.json["partial"], full.json["notes"]) == (0, False, [])

    project.write(render_code("web: ", "old: "))
    excluded = ["-exclude=module.m"] if binary == "tofu" else []
    for argument in ("-target=terraform_data.web", "-refresh-only", *excluded):
        plan_path, _ = save_plan(project, argument)
        result = run_cli("check", "--plan", plan_path)
        assert "is partial" in result.out, argument
        assert "destroys nothing" not in result.out
        assert "is partial" in run_cli("detect", "--plan", f"{APP}={plan_path}").err


@pytest.mark.parametrize(
    ("key", "vpc_actions", "expected"),
    [
        ('["a"]', ["delete", "create"], {'aws_policy.new["a"]': False, 'aws_rule.new["a"]': False}),
        ("", ["delete", "create"], {}),
        ('["a"]', ["update"], {}),
    ],
    ids=["self-dependency", "missing alias", "no replacement"],
)
def test_detect_disables_guard_when_self_dependency_would_block_replacement(key, vpc_actions, expected):
    vpc = create_addition("aws_vpc.main", cidr="10.1.0.0/16")
    vpc["change"] |= {"actions": vpc_actions, "before": {"id": "vpc-1", "cidr": "10.0.0.0/16"}}
    changes = (
        create_deletion("aws_policy.old", id="reader", name="reader", policy='{"Resource": "vpc-1"}'),
        create_addition(f"aws_policy.new{key}", name="reader", references={"policy": "aws_vpc.main.id"}),
        create_deletion("aws_rule.old", name="rule", policy="reader"),
        create_addition(f"aws_rule.new{key}", name="rule", references={"policy": f"aws_policy.new{key}.id"}),
        create_deletion("aws_queue.old", name="queue"),
        create_addition(f"aws_queue.new{key}", name="queue"),
    )

    result = run_cli("detect", "--plan", "app=-", stdin=json.dumps(create_plan(vpc, *changes)).encode())

    moves = yaml.safe_load(result.out)["spec"]["moves"]
    assert len(moves) == 3
    assert {entry["to"]: entry["guard"] for entry in moves if "guard" in entry} == expected
    assert ("`guard: false`" in result.err) == bool(expected)
