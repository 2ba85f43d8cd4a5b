from itertools import pairwise

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.tools.cdkd.detect import renames
from tests.detect.stacks import (
    arn,
    create_app,
    create_deployed_state,
    create_resource,
    detect_moves,
    get_moves,
    get_reasons,
    join,
    ref,
)

FUNCTION = "AWS::Lambda::Function"
IDENTICAL = {"A": create_resource(), "B": create_resource()}
RENAMED = {"X": create_resource(), "Y": create_resource()}


def create_function(**properties):
    return create_resource(FUNCTION, **properties)


@pytest.mark.parametrize(
    "create_reference",
    [ref, arn, lambda name: join("to ", arn(name), "/*"), lambda name: join(arn(name), ":", arn("Key"))],
    ids=["Ref", "GetAtt", "text", "text with two unknowns"],
)
@pytest.mark.parametrize("referrer", ["Fn", "Renamed"])
def test_detect_matches_identical_resources_when_a_referrer_distinguishes_them(create_reference, referrer):
    key = create_resource("AWS::KMS::Key")
    before = create_deployed_state(IDENTICAL | {"Key": key, "Fn": create_function(Queue=create_reference("B"))})
    result = get_moves(
        detect_moves(before, RENAMED | {"Key": key, referrer: create_function(Queue=create_reference("X"))})
    )
    assert (result["B"], result["A"]) == ("X", "Y")


def test_detect_reports_ambiguity_when_only_list_position_differs():
    before = create_deployed_state(IDENTICAL | {"Fn": create_function(Resource=[arn("A"), arn("B")])})
    result = detect_moves(before, RENAMED | {"Fn": create_function(Resource=[arn("X"), arn("Y")])})
    assert (get_moves(result), len(result.ambiguities)) == ({}, 1)


def test_detect_matches_identical_resources_when_their_list_items_differ():
    def create_statements(reader, writer):
        return [{"Action": "read", "Resource": [arn(reader)]}, {"Action": "write", "Resource": [arn(writer)]}]

    before = create_deployed_state(IDENTICAL | {"Fn": create_function(Statement=create_statements("A", "B"))})
    assert get_moves(
        detect_moves(before, RENAMED | {"Fn": create_function(Statement=create_statements("Y", "X")[::-1])})
    ) == {
        "A": "Y",
        "B": "X",
    }


def test_detect_matches_nothing_when_referrers_conflict():
    before = create_deployed_state(
        IDENTICAL | {"One": create_function(Queue=ref("A")), "Two": create_function(Queue=ref("B"))}
    )
    assert (
        get_moves(
            detect_moves(
                before, RENAMED | {"One": create_function(Queue=ref("X")), "Two": create_function(Queue=ref("X"))}
            )
        )
        == {}
    )


@pytest.mark.parametrize("referrer", ["Fn", "Renamed"])
def test_detect_rejects_equal_properties_when_a_referrer_contradicts_them(referrer):
    before = create_deployed_state(
        {"A": create_resource(Delay=1), "B": create_resource(Delay=2), "Fn": create_function(Queue=ref("A"))}
    )
    assert (
        get_moves(
            detect_moves(
                before,
                {
                    "X": create_resource(Delay=2),
                    "Y": create_resource(Delay=3),
                    referrer: create_function(Queue=ref("X")),
                },
            )
        )
        == {}
    )


def test_detect_reports_ambiguity_when_one_identical_resource_changed():
    result = detect_moves(create_deployed_state(IDENTICAL), {"X": create_resource(), "Y": create_resource(Delay=1)})
    assert (get_moves(result), len(result.ambiguities)) == ({}, 1)


def test_detect_treats_candidate_as_ambiguous_when_its_value_is_unknown():
    unknown = create_resource(Zone={"Fn::Select": [0, {"Fn::GetAZs": ""}]})
    before = create_deployed_state({"A": create_resource(Zone="us-east-1a")})
    assert detect_moves(before, {"X": create_resource(Zone="us-east-1a"), "Y": unknown}).ambiguities
    assert "Properties.Zone depends on the availability zones" in get_reasons(detect_moves(before, {"Y": unknown}))["A"]


@pytest.mark.parametrize(("old", "new"), [(1, True), ("1", 1), (None, ""), ([1, 2], [2, 1]), ({}, [])])
def test_detect_reports_difference_when_only_coercion_would_equate_values(old, new):
    assert (
        "Properties.V"
        in get_reasons(
            detect_moves(create_deployed_state({"A": create_resource(V=old)}), {"X": create_resource(V=new)})
        )["A"]
    )


@pytest.mark.parametrize(
    ("function", "code", "is_matched"), [("Fn", "v1", False), ("Fn", "v2", False), ("Renamed", "v1", True)]
)
def test_detect_matches_version_only_when_its_function_was_renamed(function, code, is_matched):
    before = create_deployed_state(
        {"Fn": create_function(Code="v1"), "V1": create_resource("AWS::Lambda::Version", FunctionName=ref("Fn"))}
    )
    after = {
        function: create_function(Code=code),
        "V2": create_resource("AWS::Lambda::Version", FunctionName=ref(function)),
    }
    assert ("V1" in get_moves(detect_moves(before, after))) == is_matched


def test_detect_matches_layer_and_function_when_both_are_renamed():
    def create_resources(layer, function):
        return {
            layer: create_resource("AWS::Lambda::LayerVersion", Content="a.zip"),
            function: create_function(Layers=[ref(layer)]),
        }

    assert get_moves(detect_moves(create_deployed_state(create_resources("A", "F")), create_resources("B", "G"))) == {
        "A": "B",
        "F": "G",
    }


@pytest.mark.parametrize(("code", "is_matched"), [("v1", True), ("v2", False)])
def test_detect_matches_custom_resource_only_when_its_handler_is_unchanged(code, is_matched):
    def create_resources(name, code):
        return {"Fn": create_function(Code=code), name: create_resource("Custom::Migration", ServiceToken=arn("Fn"))}

    assert (
        bool(detect_moves(create_deployed_state(create_resources("Run1", "v1")), create_resources("Run2", code)).moves)
        == is_matched
    )


def test_detect_rejects_deployment_when_it_lost_a_method():
    def create_api(name, *methods):
        parts = {method: create_resource("AWS::ApiGateway::Method", Verb=method[:3]) for method in methods}
        return parts | {name: create_resource("AWS::ApiGateway::Deployment", {"DependsOn": list(methods)})}

    result = detect_moves(create_deployed_state(create_api("D1", "Get", "Put")), create_api("D2", "GetAll"))
    assert get_moves(result) == {"Get": "GetAll"}
    assert "no longer captures Put" in get_reasons(result)["D1"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"properties": {"Password": "***"}}, "masked"),
        ({"properties": {"Password": "***"}, "maskedPropertyFingerprints": {"Password": "sha256:0"}}, "differs"),
        ({"unsettledProperties": ["Password"]}, "unsettled"),
        ({"deletionPolicy": "Retain"}, "DeletionPolicy differs"),
    ],
)
def test_detect_explains_rejection_when_record_cannot_prove_the_match(record, message):
    before = create_deployed_state({"A": create_resource(Password="x")})
    assert message in get_reasons(detect_moves({"A": before["A"] | record}, {"X": create_resource(Password="x")}))["A"]


def test_detect_rejects_match_when_resource_is_a_nested_stack():
    nested = create_resource("AWS::CloudFormation::Stack")
    assert "nested stack" in get_reasons(detect_moves(create_deployed_state({"A": nested}), {"X": nested}))["A"]


def test_detect_ignores_resource_when_its_condition_is_false():
    body = {"Conditions": {"Never": {"Fn::Equals": ["true", True]}}}
    body["Resources"] = {"X": create_resource(), "Y": create_resource(attributes={"Condition": "Never"})}
    assert get_moves(detect_moves(create_deployed_state({"A": create_resource()}), body)) == {"A": "X"}


def test_detect_matches_identical_resources_when_a_new_export_distinguishes_them():
    records = {"App": create_deployed_state(IDENTICAL | {"Fn": create_function(Queue=arn("B"))}), "Data": {}}
    data = {"Resources": RENAMED, "Outputs": {"O": {"Value": arn("X"), "Export": {"Name": "x"}}}}
    templates = {"App": {"Fn": create_function(Queue={"Fn::ImportValue": "x"})}, "Data": data}
    assert get_moves(renames.detect_moves(*create_app(records, templates), {})) == {"B": "Data.X", "A": "Data.Y"}


def test_detect_rejects_move_when_destination_has_no_state():
    result = renames.detect_moves(
        *create_app(
            {"App": create_deployed_state({"A": create_resource()})}, {"App": {}, "Data": {"A": create_resource()}}
        ),
        {},
    )
    assert "Data/us-east-1 has no state" in get_reasons(result)["A"]


def test_detect_infers_remaining_matches_when_one_is_explicit():
    before = create_deployed_state(
        IDENTICAL | {"P": create_function(Queue=ref("A")), "Q": create_function(Queue=ref("B"))}
    )
    after = RENAMED | {"R": create_function(Queue=ref("X")), "S": create_function(Queue=ref("Y"))}
    assert get_moves(detect_moves(before, after)) == {}
    assert get_moves(detect_moves(before, after, {"A": "Y"})) == {"A": "Y", "B": "X", "P": "S", "Q": "R"}


def test_detect_raises_when_explicit_match_is_changed_or_undeclared():
    for explicit, reason in (({"A": "X"}, Reason.RESOURCE_CHANGED), ({"A": "Z"}, Reason.ADDRESS_NOT_FOUND)):
        with pytest.raises(TerminalError) as error:
            detect_moves(create_deployed_state(IDENTICAL), {"X": create_resource(Delay=1)}, explicit)
        assert error.value.reason is reason


def test_detect_adds_note_when_a_referrer_contradicts_an_explicit_match():
    before = create_deployed_state(IDENTICAL | {"Fn": create_function(Queue=ref("A"))})
    result = detect_moves(before, RENAMED | {"Fn": create_function(Queue=ref("X"))}, {"A": "Y", "B": "X"})
    assert "not swapped" in result.notes[0]


def test_detect_matches_identical_resources_when_they_form_a_reference_chain():
    def create_chain(*names):
        return {names[0]: create_resource()} | {
            name: create_resource(Dlq=arn(previous)) for previous, name in pairwise(names)
        }

    assert get_moves(detect_moves(create_deployed_state(create_chain(*"ABCD")), create_chain(*"ZYXW"))) == dict(
        zip("ABCD", "ZYXW", strict=True)
    )


def test_detect_matches_literal_resource_when_other_candidates_have_ambiguous_parents():
    before = create_deployed_state(
        IDENTICAL
        | {"P": create_function(V=ref("A")), "Q": create_function(V=ref("B")), "Plain": create_function(V="text")}
    )
    after = RENAMED | {
        "R": create_function(V=ref("X")),
        "S": create_function(V=ref("Y")),
        "Simple": create_function(V="text"),
    }
    assert get_moves(detect_moves(before, after)) == {"Plain": "Simple"}
