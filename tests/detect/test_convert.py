import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from testenv.terraform import TerraformProject, render_s3_backend
from tests.helpers.command import run_cli, save_manifests
from tests.helpers.corpus import list_cases
from tests.helpers.terraform import APP, TerraformStore

REMOVED_BLOCK = "removed {{\n  from = {}\n  lifecycle {{\n    destroy = false\n  }}\n}}\n"


def render_moved_blocks(*pairs):
    return "".join("moved {{\n  from = {}\n  to = {}\n}}\n".format(*pair.split(" > ")) for pair in pairs)


def render_mapping(*environments):
    return json.dumps(
        {"environments": [dict(zip(("account", "region", "resources"), item, strict=True)) for item in environments]},
        indent=2,
    )


@pytest.fixture
def convert(tmp_path):
    def run(text, *extra_arguments, name="moved.tf"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return run_cli("convert", tmp_path / name, "--store", "prod", *extra_arguments)

    return run


def get_moves(result):
    assert result.code == 0, result.err
    return [f"{move['from']} > {move['to']}" for move in yaml.safe_load(result.out)["spec"]["moves"]]


@pytest.mark.parametrize(
    "ordered",
    [
        ["t.a > t.b", "t.b > t.c", "t.c > t.d"],
        ["module.a > module.b", "module.b.t.x > module.b.t.y"],
        ["module.a.t.x > t.x", "module.a > module.b"],
        ["t.a > t.b", 't.b[0] > t.b["k"]'],
        ["t.a > t.a[0]", "t.a[0] > t.b[0]"],
    ],
)
def test_convert_orders_moves_when_blocks_are_in_any_order(convert, ordered):
    assert (
        get_moves(convert(render_moved_blocks(*ordered)))
        == get_moves(convert(render_moved_blocks(*reversed(ordered))))
        == ordered
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (render_moved_blocks("t.a > t.b", "t.b > t.a"), "cycle"),
        (render_moved_blocks("t.a > t.c", "t.b > t.c"), "Two moves claim t.c"),
        (render_moved_blocks("t.a > t.b", "t.a > t.c"), "Two moves claim t.a"),
        (render_moved_blocks("t.a > t.a"), "onto itself"),
        (render_moved_blocks("t.a > u.a"), "change type"),
        (render_moved_blocks("t.a > module.a"), "only one is a module"),
        (render_moved_blocks("t.a[var.x] > t.b"), "is not an address"),
        ("removed {\n  from = t.a\n}\n", "destroy = false"),
        (REMOVED_BLOCK.format("t.a").replace("false", "true"), "destroy = false"),
        (REMOVED_BLOCK.format("module.old") + render_moved_blocks("module.old.t.a > t.a"), "--only moved"),
        ("moved {\n  from = t.a\n}\n", "no address in `to`"),
        ('moved {\n  from = "marker-secret-7f3a" "\n', "moved.tf:2 cannot be read as HCL"),
        ("x = " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("#" * 5_000_000, "limit of 4 MiB"),
        ('resource "t" "a" {}\n', "no move to convert"),
    ],
    ids=lambda value: value[:24],
)
def test_convert_fails_with_reason_when_code_is_invalid(convert, text, expected_message):
    result = convert(text)
    assert (result.code, result.out) == (1, "")
    assert expected_message in result.err


def test_convert_prefixes_addresses_when_module_is_given(convert):
    result = convert(
        render_moved_blocks("t.a > t.b") + REMOVED_BLOCK.format("t.c"), "--module", "module.net[*]", "--optional"
    )
    spec = yaml.safe_load(result.out)["spec"]
    assert spec["moves"] == [{"from": "module.net[*].t.a", "to": "module.net[*].t.b", "optional": True}]
    assert spec["forget"] == ["module.net[*].t.c"]


PLAIN_CODE = render_moved_blocks(r't.a["é \"x\" $${y}"] > module.m[0].t.b')
COMMENTED_CODE = f"/* moved {{ from = x.y }} */\nlocals {{\n  a = <<-T\n    moved {{}}\n  T\n}}\n// c\n{PLAIN_CODE}"


@pytest.mark.parametrize(
    "text",
    [
        COMMENTED_CODE.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN_CODE.replace("\n", " # why\n").replace("  ", "\t").rstrip().encode(),
        PLAIN_CODE.encode("utf-16"),
        PLAIN_CODE.encode() * 2,
    ],
    ids=["Windows", "comments", "UTF-16", "twice"],
)
def test_convert_gives_same_output_when_code_encoding_differs(convert, text):
    assert convert(text).out == convert(PLAIN_CODE).out
    assert get_moves(convert(text)) == [r't.a["é \"x\" $${y}"] > module.m[0].t.b']


def test_convert_reads_hcl_and_json_when_path_is_directory(convert, tmp_path):
    convert(render_moved_blocks("t.b > t.c"))
    convert(json.dumps({"moved": [{"from": "t.a", "to": "t.b"}]}), name="more.tf.json")
    assert get_moves(run_cli("convert", tmp_path)) == ["t.a > t.b", "t.b > t.c"]


HCL_TOKENS = [
    "moved",
    "removed",
    "lifecycle",
    "from",
    "to",
    "destroy",
    "=",
    "{",
    "}",
    "\n",
    "t.a",
    "[",
    "]",
    '"',
    "${",
    "0",
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*HCL_TOKENS, "moved {\n", "from = t.b\n", "}\n", "<<E\n", "E\n"]), max_size=12))
def test_convert_raises_no_internal_error_when_code_is_random(tmp_path_factory, tokens):
    file = tmp_path_factory.getbasetemp() / "any.tf"
    file.write_text(" ".join(tokens))
    assert "InternalError" not in run_cli("convert", file).err


@pytest.mark.parametrize(
    "case", [case for case in list_cases("terraform") if (case / "moved.tf").exists()], ids=lambda case: case.name
)
def test_convert_gives_expected_moves_when_file_is_from_corpus(case):
    result = run_cli("convert", case / "moved.tf")
    if case.name in ("cycle", "two-into-one", "cross-type"):
        assert (result.code, result.out) == (1, "")
        return
    spec = yaml.safe_load(result.out)["spec"]
    actual = spec.get("moves", []) + [{"forget": address} for address in spec.get("forget", ())]
    assert sorted(actual, key=str) == sorted(json.loads((case / "case.json").read_text())["moves"], key=str)


def test_convert_gives_clean_terraform_plan_when_manifest_is_applied(server, convert, tmp_path):
    def render_resources(*names):
        return "".join(f'resource "terraform_data" "{name}" {{ count = 2 }}\n' for name in names)

    bucket = server.create_bucket(versioned=True)
    project = TerraformProject(tmp_path / "app", backend=render_s3_backend(server, bucket, "app")).init()
    project.write(render_resources("a", "old")).apply()
    blocks = render_moved_blocks("t.b > t.c", "t.a > t.b") + REMOVED_BLOCK.format("t.old")
    result = convert(blocks.replace("t.", "terraform_data."), "--stack", "app")
    store = {"apiVersion": "stateshift.dev/v1alpha1", "kind": "StateStore", "metadata": {"name": "prod"}}
    spec = {"tool": "terraform", "s3": {"bucket": bucket, "region": "us-east-1", "endpoint": server.url}}
    store = save_manifests(tmp_path / "store.yaml", store | {"spec": spec | {"terraform": {"locking": "LockfileOnly"}}})
    assert (yaml.safe_load(result.out)["spec"]["interlock"], "`stateshift plan`" in result.err) == (True, True)
    (run,) = run_cli("plan", "-f", store, "-", "-o", "json", stdin=result.out.encode()).json["runs"]
    assert run_cli("apply", "-f", store, "-", stdin=result.out.encode()).code == 0
    project.write(render_resources("c")).write(run["plan"]["hints"][0], "interlock.tf").require_clean_plan()


def test_convert_pins_forget_so_that_reused_address_is_retained_when_store_is_readable(server, convert, tmp_path):
    store = TerraformStore(server)
    project = store.create_project(tmp_path / "app", APP, "terraform", 'resource "terraform_data" "old" { count = 2 }')
    project.apply()
    store_file = save_manifests(tmp_path / "store.yaml", store.get_store("prod"))
    arguments = REMOVED_BLOCK.format("terraform_data.old"), "--stack", APP, "-f", store_file

    result = convert(*arguments)

    (item,) = yaml.safe_load(result.out)["spec"]["forget"]
    assert (item["address"], item["type"]) == ("terraform_data.old", "terraform_data")
    assert item["id"] in project.run("state", "pull").stdout
    assert "pins no `id`" not in result.err
    assert yaml.safe_load(convert(*arguments, "--no-pin").out)["spec"]["forget"] == ["terraform_data.old"]
    project.run("apply", "-auto-approve", "-replace=terraform_data.old[0]", "-replace=terraform_data.old[1]")
    assert run_cli("apply", "--yes", "-f", store_file, "-", stdin=result.out.encode()).code == 0
    assert project.run("state", "list").stdout.count("terraform_data.old[") == 2


@pytest.mark.parametrize(
    ("stack", "cause"), [(None, "No state was read"), ("absent", "has no id"), ("../outside", "could not be read")]
)
def test_convert_reports_unpinned_forget_when_state_gives_no_id(server, convert, tmp_path, stack, cause):
    store_file = save_manifests(tmp_path / "store.yaml", TerraformStore(server).get_store("prod"))
    result = convert(REMOVED_BLOCK.format("t.old"), *(("--stack", stack, "-f", store_file) if stack else ()))
    assert yaml.safe_load(result.out)["spec"]["forget"] == ["t.old"]
    assert cause in result.err
    assert "`forget` pins no `id` for t.old" in result.err


ENVIRONMENT = "012345678901", "eu-west-1", {"App.A": "App.B", "App.B": "Data.C"}


def test_convert_vacates_id_before_filling_it_when_mapping_has_chain(convert):
    spec = yaml.safe_load(convert(render_mapping(ENVIRONMENT), name="map.json").out)["spec"]
    assert spec["stack"] == "App/eu-west-1"
    assert spec["moves"] == [{"from": "B", "to": "C", "toStack": "Data/eu-west-1"}, {"from": "A", "to": "B"}]
    assert get_moves(convert(render_mapping(ENVIRONMENT), "--revert", name="map.json")) == ["B > A", "C > B"]


def test_convert_gives_manifest_per_region_when_account_is_selected(convert):
    text = render_mapping(
        ENVIRONMENT, (ENVIRONMENT[0], "us-east-1", ENVIRONMENT[2]), ("999999999999", *ENVIRONMENT[1:])
    )
    assert "--account" in convert(text, name="map.json").err
    manifests = yaml.safe_load_all(convert(text, "--account", ENVIRONMENT[0], name="map.json").out)
    assert [item["spec"]["stack"] for item in manifests] == ["App/eu-west-1", "App/us-east-1"]


@pytest.mark.parametrize(
    "text",
    [
        render_mapping(ENVIRONMENT).replace("\n", "\r\n").encode("utf-8-sig"),
        render_mapping(ENVIRONMENT).replace("  ", "\t").encode("utf-16"),
        render_mapping(ENVIRONMENT).replace('"012345678901"', "012345678901").replace('"Data.C"', '"Data.C",').encode(),
        b"# pairs\n---\n" + yaml.safe_dump(json.loads(render_mapping(ENVIRONMENT))).encode() + b"---\n",
    ],
    ids=["Windows", "tabs", "as typed", "YAML"],
)
def test_convert_gives_same_output_when_mapping_encoding_differs(convert, text):
    assert (
        convert(text, "--account", ENVIRONMENT[0], name="m.json").out
        == convert(render_mapping(ENVIRONMENT), name="m.json").out
        != ""
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (render_mapping((*ENVIRONMENT[:2], {"App.A": "App.B", "App.B": "App.A"})), "cycle"),
        (render_mapping((*ENVIRONMENT[:2], {"App.A": "App.C", "App.B": "App.C"})), "Two moves claim"),
        (render_mapping((*ENVIRONMENT[:2], {"App.A": "B"})), "m.json:7: 'B' is not `Stack.LogicalId`"),
        (render_mapping((*ENVIRONMENT[:2], {"App.A": None})), "no new location"),
        (render_mapping(ENVIRONMENT).replace('"App.B": "Data', '"App.A": "Data'), "given twice"),
        ('{"environments": [{"resources": {}}]}', "needs `account`"),
        ("[]", "not a mapping file"),
    ],
    ids=range(7),
)
def test_convert_fails_with_reason_when_mapping_is_invalid(convert, text, expected_message):
    result = convert(text, name="m.json")
    assert (result.code, result.out) == (1, "")
    assert expected_message in result.err


def test_convert_orders_manifests_when_chain_spans_stacks(convert):
    result = convert(render_mapping(("123456789012", "eu-west-1", {"A.Db": "B.Db", "B.Db": "C.Db"})), name="map.json")
    assert [item["spec"]["stack"] for item in yaml.safe_load_all(result.out)] == ["B/eu-west-1", "A/eu-west-1"]


def test_convert_orders_manifests_with_depends_on_only_when_they_share_a_stack(convert):
    chain = "123456789012", "eu-west-1", {"A.Db": "B.Db", "B.Db": "C.Db"}
    result = convert(render_mapping(chain, (chain[0], "us-east-1", {"A.Db": "A.Store"})), name="map.json")
    first, second, other_region = yaml.safe_load_all(result.out)
    dependencies = [manifest["spec"].get("dependsOn") for manifest in (first, second, other_region)]
    assert dependencies == [None, [{"name": first["metadata"]["name"]}], None]
