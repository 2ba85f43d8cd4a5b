import json

import pytest
import yaml

from tests.detect.plans import create_addition, create_deletion, create_plan, create_provider, detect_moves, get_moves
from tests.helpers.command import run_cli
from tests.helpers.store import SECRET

VPC = create_deletion("aws_vpc.a", id="vpc-1", cidr="10.0.0.0/16"), create_addition("aws_vpc.b", cidr="10.0.0.0/16")
GENERATED = "terraform-20270104110558123400000001"


def test_detect_matches_only_zero_value_when_argument_is_unset():
    olds = create_deletion("aws_x.a", name="a", tags={}, note=""), create_deletion("aws_x.b", name="b", tags={"k": "v"})
    news = create_addition("aws_x.c", name="a", tags=None, note=None), create_addition("aws_x.d", name="b", tags=None)
    result = detect_moves(app=create_plan(*olds, *news))
    assert get_moves(result) == {"aws_x.a": "aws_x.c"}
    assert "may have become aws_x.d, but tags differs" in result.destructive_changes[0].reason


@pytest.mark.parametrize(("name", "is_matched"), [("customer-data", False), (GENERATED, True)])
def test_detect_matches_only_generated_name_when_provider_chooses_name(name, is_matched):
    result = detect_moves(
        app=create_plan(
            create_deletion("aws_s3_bucket.a", bucket=name, acl="private"),
            create_addition("aws_s3_bucket.b", "bucket", "bucket_prefix", acl="private"),
        )
    )
    assert bool(result.moves) == is_matched


@pytest.mark.parametrize(
    ("id", "is_matched"), [("reader", True), ("arn:aws:iam::1:policy/reader", True), ("p-123", False)]
)
def test_detect_ignores_undecided_argument_only_when_other_arguments_determine_id(id, is_matched):
    old = create_deletion("aws_policy.a", id=id, name="reader", policy='{"Resource": "vpc-1"}')
    new = create_addition("aws_policy.b", name="reader", references={"policy": "aws_vpc.b.id"})
    assert ("aws_policy.a" in get_moves(detect_moves(app=create_plan(*VPC, old, new)))) == is_matched


@pytest.mark.parametrize(
    ("arn", "is_matched"),
    [(None, False), ("arn:aws:s3:::site/index", False), ("arn:aws:lambda:r:1:function:index", True)],
)
def test_detect_gives_no_move_when_id_may_be_scoped_to_undecided_parent(arn, is_matched):
    old = create_deletion("aws_x.a", id="index", arn=arn, key="index", parent="site")
    new = create_addition("aws_x.b", "arn", key="index", references={"parent": "local.parent"})
    assert bool(detect_moves(app=create_plan(old, new)).moves) == is_matched


def test_detect_gives_no_move_when_only_generated_name_determines_id():
    old = create_deletion("aws_policy.a", id=GENERATED, name=GENERATED, policy='{"Resource": "vpc-1"}')
    new = create_addition("aws_policy.b", "name", "name_prefix", references={"policy": "aws_vpc.b.id"})
    assert get_moves(detect_moves(app=create_plan(*VPC, old, new))) == {"aws_vpc.a": "aws_vpc.b"}


def test_detect_ignores_computed_match_when_new_block_sets_no_argument():
    result = detect_moves(
        app=create_plan(create_deletion("aws_eip.a", instance="i-1"), create_addition("aws_eip.b", "instance"))
    )
    assert "sets no argument" in result.destructive_changes[0].reason
    assert detect_moves(app=create_plan(create_deletion("null_resource.a"), create_addition("null_resource.b"))).moves


def test_detect_does_not_treat_unknown_as_computed_when_block_is_dynamic():
    new = create_addition("aws_x.b", size=1)
    new["change"]["after"]["rule"], new["change"]["after_unknown"]["rule"] = [{"port": 1}], [{"peer": True}]
    old = create_deletion("aws_x.a", size=1, rule=[{"port": 1, "peer": "sg-1"}])
    assert not detect_moves(app=create_plan(old, new)).moves
    new["block"]["expressions"]["rule"] = [{"port": {"constant_value": 1}}]
    assert detect_moves(app=create_plan(old, new)).moves
    new["block"]["expressions"]["rule"][0]["peer"] = {"references": ["aws_vpc.b.id", "aws_vpc.b"]}
    assert get_moves(detect_moves(app=create_plan(*VPC, old, new))) == {"aws_vpc.a": "aws_vpc.b"}
    old["change"]["before"]["rule"][0]["peer"] = "vpc-1"
    assert len(detect_moves(app=create_plan(*VPC, old, new)).moves) == 2


@pytest.mark.parametrize(
    ("other", "before", "key", "is_matched"),
    [
        ({"region": "us-west-2"}, {}, "aws", False),
        ({"region": "us-west-2"}, {}, "aws.other", False),
        ({"region": "us-west-2"}, {"arn": "arn:aws:sqs:us-east-1:1:q"}, "aws", True),
        ({"region": "us-west-2"}, {"arn": "arn:aws:sqs:us-east-1:1:q"}, "aws.other", False),
        ({"region": "us-east-1", "profile": "audit"}, {"arn": "arn:aws:sqs:us-east-1:1:q"}, "aws", False),
        ({"region": "us-east-1", "profile": "audit"}, {"arn": "arn:aws:sqs:us-east-1:1:q"}, "aws.other", False),
    ],
)
def test_detect_requires_matching_region_when_plan_has_several_provider_blocks(other, before, key, is_matched):
    changes = create_deletion("aws_q.a", name="q", **before), create_addition("aws_q.b", "arn", name="q", provider=key)
    body = create_plan(*changes, providers=create_provider(region="us-east-1") | create_provider("other", **other))
    assert bool(detect_moves(app=body).moves) == is_matched
    assert detect_moves(app=body, same_provider=True).moves


@pytest.mark.parametrize(("profile", "is_matched"), [("prod", True), ("audit", False)])
def test_detect_requires_equal_provider_settings_when_move_spans_plans(profile, is_matched):
    result = detect_moves(
        app=create_plan(VPC[0], providers=create_provider(profile="prod")),
        net=create_plan(VPC[1], providers=create_provider(profile=profile)),
    )
    assert bool(result.moves) == is_matched
    assert is_matched or "--same-provider" in result.destructive_changes[0].reason


def test_detect_keeps_moves_within_stacks_when_both_have_same_rename():
    result = detect_moves(dev=create_plan(*VPC), prod=create_plan(*VPC))
    assert [(move.old.stack.name, move.new.stack.name) for move in result.moves] == [("dev", "dev"), ("prod", "prod")]


def test_detect_reports_deletion_when_object_is_deposed():
    result = detect_moves(app=create_plan(VPC[0] | {"deposed": "00aa"}, VPC[1]))
    assert not result.moves
    assert "deposed" in result.destructive_changes[0].reason


def run_with_plans(tmp_path, *arguments, **stacks):
    for name, body in stacks.items():
        (tmp_path / name).write_text(json.dumps(body))
    return run_cli(*arguments, "--plan", *(f"{name}={tmp_path / name}" for name in stacks))


def test_detect_omits_id_and_keys_when_value_is_sensitive(tmp_path):
    body = create_plan(
        create_deletion("aws_x.a", {"token": True}, id=f"user/{SECRET}", token=SECRET),
        create_addition("aws_x.b", token=SECRET),
        create_deletion("aws_y.a", {"keys": True}, keys={SECRET: "1"}),
        create_addition("aws_y.b", keys={SECRET: "2"}),
    )
    result = run_with_plans(tmp_path, "detect", app=body)
    assert yaml.safe_load(result.out)["spec"]["moves"] == [{"from": "aws_x.a", "to": "aws_x.b", "type": "aws_x"}]
    assert "but keys differs" in result.err
    assert "but keys differs" in run_with_plans(tmp_path, "check", app=body).out


def test_detect_gives_manifest_per_direction_when_moves_go_both_ways(tmp_path):
    one, other = (
        create_plan(VPC[0], create_addition("aws_x.b", n=1)),
        create_plan(VPC[1], create_deletion("aws_x.a", n=1)),
    )
    result = run_with_plans(tmp_path, "detect", "--name", "swap", "--no-pin", one=one, other=other)
    manifests = list(yaml.safe_load_all(result.out))
    assert [manifest["metadata"]["name"] for manifest in manifests] == ["swap-1", "swap-2"]
    assert manifests[1]["spec"]["moves"] == [{"from": "aws_x.a", "to": "aws_x.b", "toStack": "one"}]
    assert "stateshift_swap_2" in result.err


def test_detect_and_check_escape_key_when_it_contains_markup(tmp_path):
    address = 'aws_x.a["x | `y` <b> @team: #\\n"]'
    body = create_plan(create_deletion(address, n=1), create_addition(address.replace(".a", ".b"), n=1))
    assert yaml.safe_load(run_with_plans(tmp_path, "detect", app=body).out)["spec"]["moves"][0]["from"] == address
    markdown = run_with_plans(tmp_path, "check", "-o", "markdown", app=body).out
    (row,) = [line for line in markdown.splitlines() if "deleted" in line]
    assert markdown.startswith("### stateshift check failed\n")
    assert row.replace("\\|", "").count("|") == 5
    assert "\\<b\\> \\@&#8203;team" in row


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_detect_reads_plan_when_encoding_is_not_plain_utf8(encoding):
    text = json.dumps(create_plan(*VPC), indent=2).replace("\n", "\r\n")
    assert "to: aws_vpc.b" in run_cli("detect", "--plan", "app=-", stdin=text.encode(encoding)).out


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"", "is not a plan"),
        (b"PK\x03\x04", "is a saved plan"),
        (b'{"format_version": "1.0", "values": {}}', "prints the state"),
        (b'{"version": 4, "resources": []}', "is not a plan"),
        (b'{"format_version": "2.0", "resource_changes": []}', "has format 2.0"),
        (
            json.dumps(create_plan(create_deletion("a.b", x=json.loads("[" * 80 + "]" * 80)))).encode(),
            "limit of 64 levels",
        ),
        (b'{"variables": {"a":' + b"[" * 100_000, "limit of 64 levels"),
        (f'{{"format_version": "1.2", "resource_changes": "{SECRET}"}}'.encode(), "resource_changes"),
    ],
    ids=range(8),
)
def test_check_fails_when_input_is_not_a_plan(body, expected_message):
    result = run_cli("check", "--plan", "-", stdin=body)
    assert result.code == 1
    assert expected_message in result.err
