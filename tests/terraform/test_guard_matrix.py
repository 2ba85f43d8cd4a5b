"""Destroy guards, tested against the real binaries with real providers.

The guards rely on undocumented behavior, so a failure here after an upgrade means that a release changed it.
One guard blocks a whole apply, so each mismatch is applied alone, beside matching code for all other shapes.
"""

import json
import re
from typing import NamedTuple

import pytest

from testenv.terraform import BINARIES, TerraformProject
from tests.helpers.command import run_cli
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import APP, DATA, TerraformStore, list_guards

for_each_binary = pytest.mark.parametrize("binary", BINARIES)

ALIAS_ERROR = "Provider configuration not present"
DEPENDENCY_ERROR = "Self reference"
PROVIDERS = """
terraform {
  required_providers {
    null   = { source = "example.com/hashicorp/null" }
    random = { source = "example.com/hashicorp/random" }
  }
}
"""
ROOT = PROVIDERS + 'provider "null" { alias = "west" }\n'


def format_resource(name, *arguments, trigger='"constant"'):
    lines = "\n".join((*arguments, f"triggers = {{ value = {trigger} }}"))
    return f'resource "null_resource" "{name}" {{\n{lines}\n}}\n'


def format_counted(name, values):
    return format_resource(name, f"count = {len(values)}", trigger=f"{json.dumps(list(values))}[count.index]")


def format_keyed(name, **values):
    return format_resource(name, f"for_each = {json.dumps(values)}", trigger="each.value")


def format_module(name, *arguments, source="simple"):
    return "\n".join((f'module "{name}" {{', f'source = "./{source}"', *arguments, "}\n"))


class Shape(NamedTuple):
    moves: list[tuple[str, str]]
    old_code: str
    new_code: str
    wrong_code: str
    """Matches neither the move nor its undo."""


SHAPES = {
    "rename": Shape(
        [("null_resource.a", "null_resource.a_new")],
        *(format_resource(name, "provider = null.west") for name in ("a", "a_new", "a_typo")),
    ),
    "into module": Shape(
        [("null_resource.b", "module.b.null_resource.this")],
        format_resource("b"),
        format_module("b"),
        format_module("b_typo"),
    ),
    "module rename": Shape(
        [("module.c", "module.c_new")],
        *(format_module(name, "count = 2", source="service") for name in ("c", "c_new", "c_typo")),
    ),
    "key change": Shape(
        [('null_resource.d["old"]', 'null_resource.d["new"]')],
        *(format_keyed("d", kept="y", **{key: "x"}) for key in ("old", "new", "typo")),
    ),
    "module key change": Shape(
        [('module.e["old"]', 'module.e["new"]')],
        *(format_module("e", f'for_each = toset(["{key}"])') for key in ("old", "new", "typo")),
    ),
    "count to for_each": Shape(
        [("null_resource.f[0]", 'null_resource.f_new["x"]'), ("null_resource.f[1]", 'null_resource.f_new["y"]')],
        format_counted("f", "xy"),
        format_keyed("f_new", x="x", y="y"),
        format_keyed("f_new", x="x", typo="y"),
    ),
    "index shift": Shape(
        [("null_resource.g[0]", "null_resource.g_first"), ("null_resource.g[1]", "null_resource.g[0]")],
        format_counted("g", "xy"),
        format_counted("g", "y") + format_resource("g_first", trigger='"x"'),
        format_counted("g", "zy") + format_resource("g_first", trigger='"x"'),
    ),
    "swap": Shape(
        [
            ("null_resource.h1", "null_resource.spare"),
            ("null_resource.h2", "null_resource.h1"),
            ("null_resource.spare", "null_resource.h2"),
        ],
        format_resource("h1", trigger='"x"') + format_resource("h2", trigger='"y"'),
        format_resource("h1", trigger='"y"') + format_resource("h2", trigger='"x"'),
        format_resource("h1", trigger='"y"') + format_resource("h_typo", trigger='"x"'),
    ),
    "unchanged key in `to`": Shape(
        [("null_resource.i[0]", "null_resource.i_new[0]")],
        format_counted("i", "x"),
        format_counted("i_new", "x"),
        format_keyed("i_new", x="x"),
    ),
}


class RootModule:
    """A root module with the local backend, whose state is copied from and to one stack of `store`."""

    def __init__(self, store, stack, directory, binary, module_calls=""):
        self._store, self._stack = store, stack
        self._state_path = directory / "terraform.tfstate"
        self.project = TerraformProject(directory, binary).write(ROOT, "providers.tf")
        self.project.write(PROVIDERS + format_resource("this"), "simple/main.tf")
        password = 'resource "random_password" "this" { length = 8 }\n'
        service = password + format_resource("this", trigger="random_password.this.result")
        self.project.write(PROVIDERS + service, "service/main.tf").write(module_calls).init()

    def run(self, code, *arguments):
        if body := self._store.read(self._stack):
            self._state_path.write_bytes(body)
        return self.project.write(code).run(*arguments, check=False)

    def deploy(self, code):
        result = self.run(code, "apply", "-auto-approve")
        self._store.save(self._stack, self._state_path.read_bytes())
        return result

    def assert_blocked(self, code, error_pattern=f"{ALIAS_ERROR}|{DEPENDENCY_ERROR}"):
        expected_state = self._store.load(self._stack)
        result = self.run(code, "apply", "-auto-approve")
        assert result.returncode == 1, (code, result.stdout)
        assert re.search(error_pattern, result.stderr), result.stderr
        assert json.loads(self._state_path.read_text())["resources"] == expected_state["resources"]

    def assert_cleared_by(self, code):
        """Assert that `code` plans no change, and that one apply keeps every object and removes every guard."""
        expected_ids = self._store.read_ids(self._stack)
        assert list_guards(self._store.load(self._stack))
        result = self.run(code, "plan", "-detailed-exitcode")
        assert result.returncode == 0, result.stdout + result.stderr
        assert self.deploy(code).returncode == 0
        assert self._store.read_ids(self._stack) == expected_ids
        assert b"stateshift" not in self._store.read(self._stack)


def join_code(version, **overrides):
    return "".join(overrides.get(name, getattr(shape, version)) for name, shape in SHAPES.items())


def count_active_guards(store, result):
    backend = store.create_state_set().primary_backend
    states = {stack: backend.states.read(stack.name) for stack in result.plan.stacks}
    return sum(
        states[change.destination.stack].has_guard(change.destination.address, change.guard)
        for change in result.plan.guarded_changes
    )


@for_each_binary
def test_guards_block_mismatched_code_and_clear_when_matching_code_is_applied(minio, tmp_path, binary):
    store = TerraformStore(minio)
    module_calls = "".join(map(format_module, ("b", "b_typo", "e")))
    module_calls += "".join(format_module(name, source="service") for name in ("c", "c_new", "c_typo"))
    root = RootModule(store, APP, tmp_path, binary, module_calls)
    assert root.deploy(join_code("old_code")).returncode == 0
    original_ids = store.read_ids(APP)
    request = create_refactor(
        stack=APP, moves=[create_move(*pair) for shape in SHAPES.values() for pair in shape.moves]
    )

    for run, stale_version, matching_version in (
        (request, "old_code", "new_code"),
        (create_undo(), "new_code", "old_code"),
    ):
        result = store.assert_applied(run)
        assert count_active_guards(store, result) == len(result.plan.changes)
        for name, shape in SHAPES.items():
            for code in (getattr(shape, stale_version), shape.wrong_code):
                root.assert_blocked(join_code(matching_version, **{name: code}))
        root.assert_cleared_by(join_code(matching_version))
        assert count_active_guards(store, result) == 0

    assert store.read_ids(APP) == original_ids


@for_each_binary
def test_guards_block_mismatched_code_when_object_moves_between_states(minio, tmp_path, binary):
    store = TerraformStore(minio)
    source, destination = (RootModule(store, stack, tmp_path / stack, binary) for stack in (APP, DATA))
    source.deploy(format_resource("db"))
    destination.deploy(format_resource("logs"))
    original_objects = store.list_tracked_ids()

    store.assert_applied(
        create_refactor(stack=APP, interlock=False, moves=[create_move("null_resource.db", toStack=DATA)])
    )
    for code in ("", format_resource("typo")):
        destination.assert_blocked(format_resource("logs") + code, ALIAS_ERROR)
    destination.assert_cleared_by(format_resource("logs") + format_resource("db"))

    store.assert_applied(create_undo())
    for code in ("", format_resource("typo")):
        source.assert_blocked(code, ALIAS_ERROR)
    source.assert_cleared_by(format_resource("db"))
    assert store.list_tracked_ids() == original_objects


@for_each_binary
def test_guards_admit_matching_code_when_runs_follow_each_other_without_deploy(minio, tmp_path, binary):
    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, binary)
    old_code = format_counted("a", "xyz") + format_resource("user", trigger="null_resource.a[0].id")
    root.deploy(old_code)
    original_resources = store.load(APP)["resources"]

    store.assert_applied(create_refactor("first", stack=APP, moves=[create_move("null_resource.a", "null_resource.b")]))
    store.assert_applied(
        create_refactor("second", stack=APP, moves=[create_move("null_resource.b[2]", 'null_resource.c["z"]')])
    )
    root.assert_blocked(old_code, ALIAS_ERROR)
    new_code = format_counted("b", "xy") + format_keyed("c", z="z")
    new_code += format_resource("user", trigger="null_resource.b[0].id")
    assert root.run(new_code, "plan", "-detailed-exitcode").returncode == 0
    store.assert_applied(create_undo("second"))
    store.assert_applied(create_undo("first"))

    root.assert_blocked(new_code, ALIAS_ERROR)
    root.assert_cleared_by(old_code)
    assert store.load(APP)["resources"] == original_resources


@for_each_binary
def test_guards_admit_matching_code_when_it_destroys_tainted_deposed_or_replaced_objects(minio, tmp_path, binary):
    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, binary)
    data_source = 'data "null_data_source" "NAME" {}\n'
    root.deploy(format_counted("a", "xyz") + format_resource("b") + data_source.replace("NAME", "old"))

    def add_pending_destroys(document):
        instances = next(entry for entry in document["resources"] if entry["name"] == "a")["instances"]
        instances[0]["status"] = "tainted"
        instances.append(instances[1] | {"deposed": "00000001", "attributes": {"id": "1", "triggers": None}})

    store.update(APP, add_pending_destroys)
    ids = store.read_ids(APP)
    moves = [create_move(f"null_resource.a[{index}]", f'null_resource.a["{key}"]') for index, key in enumerate("xyz")]
    moves += [
        create_move("null_resource.b", "null_resource.c"),
        create_move("data.null_data_source.old", "data.null_data_source.new"),
    ]

    (warning,) = store.assert_applied(create_refactor(stack=APP, moves=moves)).plan.warnings

    assert [f'null_resource.a["{key}"]' in warning for key in "xyz"] == [True, True, False]
    new_code = format_keyed("a", x="x", y="y", z="z") + format_resource("c", trigger='"changed"')
    result = root.deploy(new_code + data_source.replace("NAME", "new"))
    assert "2 added, 0 changed, 3 destroyed" in result.stdout, result.stderr
    assert store.read_ids(APP)['null_resource.a["z"]'] == ids["null_resource.a[2]"]
    assert b"stateshift" not in store.read(APP)


@for_each_binary
def test_guards_block_old_code_when_undeployed_runs_swap_two_resources(minio, tmp_path, binary):
    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, binary)
    old_code = format_counted("a", "x") + format_counted("c", "xy")
    root.deploy(old_code)
    for index, names in enumerate((("a", "spare"), ("c", "a"), ("spare", "c"))):
        move = create_move(*(f"null_resource.{name}" for name in names))
        store.assert_applied(create_refactor(f"step-{index}", stack=APP, moves=[move]))

    root.assert_blocked(old_code, DEPENDENCY_ERROR)
    root.assert_cleared_by(format_counted("a", "xy") + format_counted("c", "x"))


def test_check_refuses_plan_when_code_declares_alias_guarded_block_with_other_keys(minio, tmp_path):
    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, "terraform")
    root.deploy(format_resource("a"))
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("null_resource.a", "null_resource.b")]))
    assert "1 to destroy" in root.run(format_keyed("b", x="constant"), "plan", "-out=plan").stdout
    (tmp_path / "plan.json").write_text(root.project.run("show", "-json", "plan").stdout)

    result = run_cli("check", "--plan", tmp_path / "plan.json")

    assert (result.code, "null_resource.b" in result.out) == (1, True)


def test_guards_keep_provider_keys_when_opentofu_provider_has_for_each(minio, tmp_path):
    def format_code(name, *keys):
        provider = 'provider "null" {\nalias = "by"\nfor_each = toset(["eu", "us", "ap"])\n}\n'
        return provider + format_resource(name, f"for_each = toset({json.dumps(keys)})", "provider = null.by[each.key]")

    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, "tofu")
    root.deploy(format_code("a", "eu", "us"))
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("null_resource.a", "null_resource.b")]))

    root.assert_blocked(format_code("a", "eu", "us"), ALIAS_ERROR)
    assert "0 to add, 0 to change, 1 to destroy" in root.run(format_code("b", "eu"), "plan").stdout
    root.assert_cleared_by(format_code("b", "eu", "us"))


@for_each_binary
def test_old_code_destroys_moved_object_when_guard_is_false(minio, tmp_path, binary):
    store = TerraformStore(minio)
    root = RootModule(store, APP, tmp_path, binary)
    root.deploy(format_resource("a"))
    store.assert_applied(
        create_refactor(stack=APP, guard=False, moves=[create_move("null_resource.a", "null_resource.b")])
    )
    assert "1 added, 0 changed, 1 destroyed" in root.deploy(format_resource("a")).stdout
