"""The rules that every tool shares, shown on cdkd."""

from unittest import mock

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.state_format import AddressMap
from tests.helpers.cdkd import CdkdStore, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor


def create_app_refactor(*move_specs, **spec):
    return create_refactor(stack="App", moves=list(move_specs), **spec)


@pytest.fixture
def store(minio):
    return CdkdStore(
        minio, {"App": {"A": create_record("a"), "B": create_record("b")}, "Data": {"C": create_record("c")}}
    )


def test_move_succeeds_when_destination_is_free(store):
    store.assert_applied(create_app_refactor(create_move("A", "Z"), create_move("B", toStack="Data")))
    assert (store.read_ids("App"), store.read_ids("Data")) == ({"Z": "a"}, {"C": "c", "B": "b"})


def test_move_uses_from_stack_when_it_is_set(store):
    store.assert_applied(create_app_refactor(create_move("C", fromStack="Data")))
    assert (store.read_ids("App"), store.read_ids("Data")) == ({"A": "a", "B": "b", "C": "c"}, {})


def test_plan_has_one_net_change_when_moves_form_chain(store):
    result = store.assert_applied(
        create_app_refactor(create_move("A", "X"), create_move("X", "Y"), create_move("Y", "Z", toStack="Data"))
    )
    assert [(str(change.before), str(change.after)) for change in result.plan.changes] == [
        ("A in App/us-east-1", "Z in Data/us-east-1")
    ]


def test_move_reuses_address_when_earlier_move_vacated_it(store):
    store.assert_applied(create_app_refactor(create_move("B", "C"), create_move("A", "B")))
    assert store.read_ids("App") == {"B": "a", "C": "b"}


def test_move_is_skipped_with_warning_when_only_destination_exists(store):
    before = store.list_etags()
    plan = store.assert_applied(create_app_refactor(create_move("Old", "A"))).plan
    assert (len(plan.skipped), len(plan.warnings), store.list_etags()) == (1, 1, before)


def test_move_is_skipped_without_warning_when_id_matches_destination(store):
    plan = store.assert_applied(create_app_refactor(create_move("Old", "A", id="a"))).plan
    assert (len(plan.skipped), plan.warnings) == (1, ())


def test_chain_is_skipped_when_object_is_at_last_destination(store):
    plan = store.assert_applied(create_app_refactor(create_move("Older", "Old"), create_move("Old", "A"))).plan
    assert (plan.changes, len(plan.skipped)) == ((), 2)


def test_resolver_does_linear_work_when_two_phase_moves_are_all_skipped(minio):
    numbers = range(200)
    store = CdkdStore(minio, {"App": {f"New{number}": create_record(str(number)) for number in numbers}})
    move_specs = [
        create_move(f"{old}{number}", f"{new}{number}")
        for old, new in (("Old", "Spare"), ("Spare", "New"))
        for number in numbers
    ]
    with mock.patch.object(
        AddressMap, "trace_address", autospec=True, side_effect=AddressMap.trace_address
    ) as trace_address:
        assert len(store.assert_applied(create_app_refactor(*move_specs)).plan.skipped) == len(move_specs)
    assert trace_address.call_count <= len(move_specs)


def test_move_is_refused_with_nearest_address_when_source_is_unknown(minio):
    create_sample_store(minio).assert_rejected(
        create_app_refactor(create_move("Qeue", "Work")), Reason.ADDRESS_NOT_FOUND, "nearest: Queue", "moves[0]"
    )


def test_optional_move_is_skipped_when_object_does_not_exist(store):
    plan = store.assert_applied(
        create_app_refactor(create_move("Cache", "Store", optional=True), create_move("A", "Z"))
    ).plan
    assert (len(plan.skipped), store.read_ids("App")) == (1, {"Z": "a", "B": "b"})


def test_run_writes_nothing_when_one_move_is_invalid(store):
    store.assert_rejected(
        create_app_refactor(create_move("A", "Z"), create_move("Nope", "Y")), Reason.ADDRESS_NOT_FOUND, "moves[1]"
    )


def test_move_uses_formerly_when_from_does_not_exist(store):
    store.assert_applied(create_app_refactor(create_move("Recent", "Z", formerly=["Missing", "A"])))
    assert store.read_ids("App") == {"Z": "a", "B": "b"}


def test_move_keeps_former_address_when_it_holds_another_object(store):
    store.assert_applied(create_app_refactor(create_move("A", "Z", formerly=["B"])))
    assert store.read_ids("App") == {"Z": "a", "B": "b"}


def test_move_removes_duplicate_and_updates_dependents_when_destination_holds_object(minio):
    store = CdkdStore(
        minio, {"App": {"Old": create_record("a"), "New": create_record("a"), "Fn": create_record("fn", "Old")}}
    )
    store.assert_applied(create_app_refactor(create_move("Old", "New"), guard=False))
    assert store.load("App")["resources"] == {"New": create_record("a"), "Fn": create_record("fn", "New")}


def test_move_is_refused_when_destination_has_same_id_but_other_properties(minio):
    policies = {name: create_record("Default") | {"properties": {"Roles": [name]}} for name in ("Old", "New")}
    CdkdStore(minio, {"App": policies}).assert_rejected(
        create_app_refactor(create_move("Old", "New")), Reason.DESTINATION_OCCUPIED
    )


def test_move_is_refused_when_destination_is_occupied(store):
    store.assert_rejected(
        create_app_refactor(create_move("A", "B")),
        Reason.DESTINATION_OCCUPIED,
        "AWS::SQS::Queue a",
        "AWS::SQS::Queue b",
    )


def test_error_names_later_move_when_that_move_frees_destination(store):
    store.assert_rejected(
        create_app_refactor(create_move("A", "B"), create_move("B", "C")),
        Reason.DESTINATION_OCCUPIED,
        "moves[1] frees it",
    )


def test_move_is_skipped_when_source_is_reused_and_id_matches_destination(store):
    assert store.assert_applied(create_app_refactor(create_move("A", "B", id="b"))).plan.changes == ()


@pytest.mark.parametrize("pin", [{"id": "other"}, {"type": "AWS::S3::Bucket"}])
def test_move_is_refused_when_source_does_not_match_pin(store, pin):
    store.assert_rejected(
        create_app_refactor(create_move("A", "Z", **pin)), Reason.IDENTITY_MISMATCH, "AWS::SQS::Queue a"
    )


@pytest.mark.parametrize("stack_field", ["toStack", "fromStack"])
def test_move_is_refused_when_stack_has_no_state(store, stack_field):
    store.assert_rejected(
        create_app_refactor(create_move("A", "Z", **{stack_field: "Nowhere"})), Reason.STACK_NOT_FOUND, "Nowhere"
    )


def test_run_is_refused_when_stack_both_loses_and_gains_objects(store):
    store.assert_rejected(
        create_app_refactor(create_move("A", toStack="Data"), create_move("C", fromStack="Data")), Reason.NEEDS_TWO_RUNS
    )


def test_shift_is_refused_when_reused_address_gets_equal_identity(minio):
    store = CdkdStore(minio, {"App": {"A": create_record("same"), "B": create_record("same")}})
    store.assert_rejected(create_app_refactor(create_move("B", "C"), create_move("A", "B")), Reason.NEEDS_TWO_RUNS)


def test_swap_needs_approval_when_moves_have_no_id(store):
    move_specs = create_move("A", "Spare"), create_move("B", "A"), create_move("Spare", "B")
    result = store.apply(create_app_refactor(*move_specs))
    assert (result.reason, store.read_ids("App")) == (Reason.AWAITING_APPROVAL, {"A": "a", "B": "b"})

    assert store.apply(create_app_refactor(*move_specs, approvedPlan=result.plan.id)).reason is Reason.APPLIED
    assert store.read_ids("App") == {"B": "a", "A": "b"}


def test_swap_runs_once_when_moves_have_ids(store):
    move_specs = create_move("A", "Spare", id="a"), create_move("B", "A", id="b"), create_move("Spare", "B", id="a")
    for name in ("first", "again"):
        assert store.apply(create_app_refactor(*move_specs, name=name)).reason is Reason.APPLIED
        assert store.read_ids("App") == {"B": "a", "A": "b"}


def test_move_succeeds_when_destination_is_forgotten(store):
    store.assert_applied(create_app_refactor(create_move("A", "B"), forget=["B"]))
    assert store.read_ids("App") == {"B": "a"}


def test_move_is_refused_when_source_is_forgotten(store):
    store.assert_rejected(
        create_app_refactor(create_move("A", "B"), forget=["A"]), Reason.INVALID_SPEC, "forget the destination instead"
    )


def test_optional_move_warns_when_optional_stack_has_no_state(store):
    plan = store.assert_applied(
        create_app_refactor(create_move("A", "Z", fromStack="Ap", optional=True), optionalStack=True)
    ).plan
    assert plan.warnings[0].startswith("Ap/us-east-1 has no state")


def test_forget_is_refused_when_address_is_unknown(store):
    store.assert_rejected(create_app_refactor(forget=["Nope"]), Reason.ADDRESS_NOT_FOUND, "`forget`")


def test_move_is_refused_when_destination_equals_source(store):
    store.assert_rejected(create_app_refactor(create_move("A")), Reason.INVALID_SPEC, "where it is")


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        (create_app_refactor(create_move("A", "Z"), interlock=True), "interlock"),
        (create_app_refactor(create_move("A", "Z", pin=["name"])), "pin"),
    ],
)
def test_run_is_refused_when_field_belongs_to_another_tool(store, spec, field):
    store.assert_rejected(spec, Reason.INVALID_SPEC, f"`{field}`")


@pytest.mark.parametrize("pin", [{"id": "a"}, {"type": "AWS::SQS::Queue"}, {}])
def test_forget_removes_object_when_pin_matches(store, pin):
    store.assert_applied(create_app_refactor(forget=[{"address": "A", **pin}]))
    assert store.read_ids("App") == {"B": "b"}


@pytest.mark.parametrize("pin", [{"id": "previous"}, {"id": "a", "type": "AWS::S3::Bucket"}])
def test_forget_keeps_object_when_address_was_reused(store, pin):
    plan = store.assert_applied(create_app_refactor(forget=[{"address": "A", **pin}, "B"])).plan
    assert (store.read_ids("App"), len(plan.skipped)) == ({"A": "a"}, 1)
    assert "holds AWS::SQS::Queue a" in plan.approval_reason


def test_forget_is_skipped_when_pinned_address_is_empty(store):
    etags = store.list_etags()
    plan = store.assert_applied(create_app_refactor(forget=[{"address": "Gone", "id": "gone"}])).plan
    assert (len(plan.skipped), plan.warnings, store.list_etags()) == (1, (), etags)


def test_forget_is_refused_when_pinned_stack_has_no_state(store):
    request = create_refactor(
        stack="Ap", forget=[{"address": "A", "id": "a"}], moves=[create_move("C", fromStack="Data", toStack="App")]
    )
    store.assert_rejected(request, Reason.STACK_NOT_FOUND)


def test_forget_needs_approval_when_address_holds_another_object(store):
    result = store.apply(create_app_refactor(forget=[{"address": "A", "id": "previous"}]))
    assert result.reason is Reason.AWAITING_APPROVAL
    assert "previous" not in repr(result)


@pytest.mark.parametrize(
    "spec",
    [
        {"forget": [{"address": "Typo", "id": "a"}]},
        {"forget": [{"address": "B", "id": "a"}]},
        {"moves": [create_move("Typo", "Z", id="a", optional=True)]},
    ],
)
def test_pinned_item_is_refused_when_object_has_another_address(store, spec):
    store.assert_rejected(create_refactor(stack="App", **spec), Reason.ADDRESS_NOT_FOUND, "but A does")


def test_forget_is_refused_when_address_is_empty_and_only_type_is_pinned(store):
    request = create_app_refactor(forget=[{"address": "Typo", "type": "AWS::SQS::Queue"}])
    store.assert_rejected(request, Reason.ADDRESS_NOT_FOUND)


def test_optional_chain_is_skipped_when_pinned_object_is_at_last_destination(store):
    moves = create_move("Older", "Old", id="a", optional=True), create_move("Old", "A")
    assert len(store.assert_applied(create_app_refactor(*moves)).plan.skipped) == 2
