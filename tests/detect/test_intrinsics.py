import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.api.refactor import TemplateInputs
from stateshift.core.errors import TerminalError
from stateshift.detect.compare import UnknownValue
from stateshift.tools.cdkd.detect import assembly, intrinsics, predict, renames
from stateshift.tools.cdkd.detect.source import TemplateSource
from tests.detect.stacks import (
    ACCOUNT,
    FakeEnvironment,
    create_address,
    create_app,
    create_deployed_state,
    create_resource,
    detect_moves,
    get_moves,
    ref,
)

SECTIONS = {
    "Parameters": {
        "Size": {"Type": "Number", "Default": "3"},
        "Ports": {"Type": "List<Number>", "Default": "80, 443"},
        "Stage": {"Type": "String"},
        "Ami": {"Type": "AWS::SSM::Parameter::Value<String>", "Default": "/ami"},
        "Unset": {"Type": "String"},
    },
    "Conditions": {
        "Prod": {"Fn::Equals": [ref("Stage"), "prod"]},
        "Unknown": {"Fn::Equals": [ref("Unset"), "x"]},
        "Either": {"Fn::Or": [{"Condition": "Unknown"}, {"Condition": "Prod"}]},
        "Never": {"Fn::And": [{"Condition": "Unknown"}, {"Fn::Not": [{"Condition": "Prod"}]}]},
        "Loop": {"Fn::Not": [{"Condition": "Loop"}]},
    },
    "Mappings": {"Sizes": {"us-east-1": {"prod": [1, 2]}}},
    "Outputs": {"Loop": {"Value": {"Fn::ImportValue": "loop"}, "Export": {"Name": "loop"}}},
}
INPUTS = {
    "parameters": {"Stage": "prod"},
    "ssm": {"/ami": "ami-1"},
    "availabilityZones": ["eu-west-1a", "us-east-1b"],
}
ENVIRONMENT = FakeEnvironment(
    TemplateInputs.model_validate(INPUTS), asset_stores=("own-assets", "own-images"), exports={"shared": "s"}
)
DEPLOYED_RESOURCES = {"Q": create_resource()}


def resolve_value(value, sections=SECTIONS, **fields):
    body = sections | {"Resources": DEPLOYED_RESOURCES | {"X": create_resource(V=value)}}
    app, states = create_app({"App": create_deployed_state(DEPLOYED_RESOURCES)}, {"App": body}, ENVIRONMENT, **fields)
    return TemplateSource(app, states, {}).get_declared_value(create_address("X"), {})["Properties"].get("V")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([ref("Size"), ref("Ports"), ref("Stage"), ref("Ami")], [3, [80, 443], "prod", "ami-1"]),
        ({"Fn::Sub": "${AWS::Partition}:${AWS::Region}:${AWS::AccountId}"}, f"aws:us-east-1:{ACCOUNT}"),
        ({"Fn::Sub": ["${Q}-${Q.Arn}-${!Q}-${N}", {"Q": True, "N": 1.0}]}, "true-arn:aws:x:App-Q-${Q}-1"),
        ({"Fn::GetAtt": "Q.Arn"}, "arn:aws:x:App-Q"),
        ({"Fn::Join": ["-", [ref("AWS::StackName"), ref("AWS::NoValue"), ref("Size")]]}, "App-3"),
        ({"Fn::Select": ["1", {"Fn::Split": [",", "a,b"]}]}, "b"),
        ({"Fn::Select": [0, ["a", ref("Unset")]]}, "a"),
        ({"Fn::GetAZs": ""}, ["us-east-1b"]),
        ([{"Fn::If": [name, 1, ref("AWS::NoValue")]} for name in ("Either", "Never")], [1]),
        ({"Fn::FindInMap": ["Sizes", ref("AWS::Region"), ref("Stage")]}, [1, 2]),
        ({"Fn::FindInMap": ["Sizes", "x", "y", {"DefaultValue": 0}]}, 0),
        ({"Fn::Base64": "é"}, "w6k="),
        ({"Fn::Cidr": ["10.0.0.0/16", 2, "8"]}, ["10.0.0.0/24", "10.0.1.0/24"]),
        ({"Fn::ImportValue": "shared"}, "s"),
        ({"Fn::GetStackOutput": {"StackName": "Other", "OutputName": "shared"}}, "s"),
    ],
)
def test_resolver_returns_value_when_inputs_are_known(value, expected):
    assert resolve_value(value) == expected


@pytest.mark.parametrize(
    "value",
    [
        ref("Unset"),
        ref("Nothing"),
        {"Fn::If": ["Unknown", 1, 1]},
        {"Fn::If": ["Loop", 1, 1]},
        {"Fn::GetAtt": ["Q", "Missing"]},
        {"Fn::ImportValue": "loop"},
        {"Fn::ImportValue": "absent"},
        {"Fn::GetAZs": "ap-south-1"},
        {"Fn::Select": [5, []]},
        {"Fn::ToJsonString": {}},
    ],
)
def test_resolver_returns_unknown_value_when_function_needs_aws_or_is_malformed(value):
    assert isinstance(resolve_value(value), UnknownValue)


def test_stack_id_uses_instance_id_when_state_requests_it():
    result = resolve_value(
        ref("AWS::StackId"), stackIdFromInstance=True, stackInstanceId="3f2b8c1e-5a47-4d09-9b6e-0c1d2e3f4a5b"
    )
    assert result == f"arn:aws:cloudformation:us-east-1:{ACCOUNT}:stack/App/95795932-f1c3-4fd7-8f4a-327678bcb744"


@pytest.mark.parametrize(
    ("type", "id", "expected"),
    [
        ("AWS::ApiGateway::Stage", "api|prod", "prod"),
        ("AWS::EC2::EIP", "1.2.3.4|eipalloc-1", "1.2.3.4"),
        ("AWS::Route53::RecordSet", "Z1|www|A", "www"),
        ("AWS::Events::Rule", "arn:aws:events:r:1:rule/bus/name", "bus|name"),
        ("AWS::Novel::Thing", "a|b", None),
    ],
)
def test_ref_selects_part_when_physical_id_is_compound(type, id, expected):
    result = intrinsics.resolve_reference(intrinsics.Record(type, {}, id), None)
    assert result == expected if expected else isinstance(result, UnknownValue)


@pytest.mark.parametrize(
    ("declared", "recorded", "is_matched"),
    [
        ({"Fn::Sub": "cdk-hnb659fds-assets-${AWS::AccountId}-${AWS::Region}"}, "own-assets", True),
        (f"host/cdk-hnb659fds-container-assets-{ACCOUNT}-us-east-1:tag", "host/own-images:tag", True),
        (f"my-cdk-hnb659fds-assets-{ACCOUNT}-us-east-1", "my-own-assets", False),
        ("{{resolve:ssm:/ami}}", "ami-1", True),
        ("{{resolve:ssm:/ami}}", "ami-2", False),
        ("{{resolve:ssm:/secure}}", "{{resolve:ssm:/secure}}", True),
        ("{{resolve:ssm:/plain}}", "anything", False),
    ],
)
def test_detect_compares_recorded_variant_when_cdkd_rewrites_the_string(declared, recorded, is_matched):
    result = detect_moves(
        create_deployed_state({"A": create_resource(V=recorded)}),
        {"X": create_resource(V=declared)},
        environment=ENVIRONMENT,
    )
    assert bool(get_moves(result)) == is_matched


def create_nested_sub(depth):
    return "x" * 100 if depth == 0 else {"Fn::Sub": ["${a}" * 100, {"a": create_nested_sub(depth - 1)}]}


CONDITION_CHAIN = {"Conditions": {f"C{n}": {"Fn::Not": [{"Condition": f"C{n + 1}"}]} for n in range(2000)}}


@pytest.mark.parametrize(
    ("value", "sections"),
    [(create_nested_sub(10), {}), (json.loads("[" * 70 + "]" * 70), {}), ({"Fn::If": ["C0", 1, 2]}, CONDITION_CHAIN)],
    ids=["expansion", "nesting", "chain"],
)
def test_resolver_raises_limit_exceeded_when_template_exceeds_a_limit(value, sections):
    with pytest.raises(TerminalError) as error:
        resolve_value(value, sections)
    assert error.value.reason is Reason.LIMIT_EXCEEDED


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b" " * (assembly.MAX_FILE_BYTES + 1), "limit of 32 MiB"),
        (b'{"Transform": "AWS::Serverless-2016-10-31"}', "macro"),
        (b"Resources: {}", "not a CloudFormation template"),
        (b'{"Resources": {"A": {}}}', "`Type`"),
    ],
    ids=["size", "macro", "YAML", "shape"],
)
def test_parse_template_raises_when_template_is_invalid(body, message):
    with pytest.raises(TerminalError, match=message):
        assembly.parse_template(body, "App.template.json")


_NAMES = ["Q", "X", "Y", "Arn", "Y.Arn", "Prod", "Unknown", "Sizes", "Ports", "Unset", "loop", "AWS::NoValue", "", ","]
_TEXTS = ["${Y}${Q.Arn}", "a${Unset}b${Y.Arn}", "${!x}${", "10.0.0.0/8", "::/0", "{{resolve:ssm:/ami}}", "²", "-1"]
_FUNCTIONS = ["GetAtt", "If", "Join", "Sub", "Select", "Split", "Base64", "Cidr", "FindInMap", "GetAZs", "ImportValue"]
_KEYS = ["Ref", "Condition", "DefaultValue", "StackName", "OutputName", "Region", "Y"]
_KEYS += [f"Fn::{name}" for name in (*_FUNCTIONS, "GetStackOutput", "Equals", "And", "Or", "Not")]
EXPRESSIONS = st.recursive(
    st.sampled_from([*_NAMES, *_TEXTS, None, True, 0, 1, 200, 1e300, 0.5, {}, []]),
    lambda inner: (
        st.dictionaries(st.sampled_from(_KEYS), inner | st.lists(inner, min_size=2, max_size=4), min_size=1, max_size=2)
        | st.lists(inner, max_size=3)
    ),
    max_leaves=10,
)


@settings(max_examples=250)
@given(EXPRESSIONS, EXPRESSIONS)
def test_detection_returns_or_raises_terminal_error_when_expressions_are_random(first, second):
    queue = {
        "Type": "AWS::SQS::Queue",
        "Properties": {"QueueName": first},
        "DeletionPolicy": second,
        "Condition": "Random",
    }
    body = SECTIONS | {"Resources": {"Q": queue, "X": create_resource(V=first), "Y": create_resource(V=second)}}
    body["Conditions"] = SECTIONS["Conditions"] | {"Random": second}
    body["Outputs"] = {
        "O": {"Value": second, "Export": {"Name": first}},
        "P": {"Value": first, "Export": {"Name": "Y"}},
    }
    before = create_deployed_state(
        {"Q": create_resource(QueueName="q"), "A": create_resource(V="App-Q"), "B": create_resource(V=["a"])}
    )
    with suppress(TerminalError):
        app, states = create_app({"App": before}, {"App": body}, ENVIRONMENT)
        assert set(get_moves(renames.detect_moves(app, states, {}))) <= {"A", "B", "Q"}
        assert all(change.reason for change in predict.predict_changes(app, states).destructive_changes)
