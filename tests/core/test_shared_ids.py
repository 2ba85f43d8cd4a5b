"""An id that several objects share proves nothing."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.cdkd import CdkdStore, create_record
from tests.helpers.store import create_move, create_refactor
from tests.helpers.terraform import APP, TerraformStore, create_instance, create_password, create_resource


def test_skipped_move_warns_when_pinned_id_is_a_placeholder(minio):
    store = TerraformStore(minio, {APP: [create_password("new")]})
    request = create_refactor(stack=APP, moves=[create_move("random_password.old", "random_password.new", id="none")])
    assert "other objects share its `id`" in store.assert_applied(request).plan.warnings[0]


def test_skipped_move_warns_when_pinned_id_repeats_in_state(minio):
    policies = {name: create_record("Default") | {"properties": {"Roles": [name]}} for name in ("New", "Other")}
    request = create_refactor(stack="App", moves=[create_move("Old", "New", id="Default")])
    assert (
        "other objects share its `id`" in CdkdStore(minio, {"App": policies}).assert_applied(request).plan.warnings[0]
    )


def test_move_is_refused_when_source_is_forgotten_and_destination_has_shared_id(minio):
    store = TerraformStore(minio, {APP: [create_password("old"), create_password("new")]})
    moves = [create_move("random_password.old", "random_password.new", id="none")]
    store.assert_rejected(create_refactor(stack=APP, forget=["random_password.old"], moves=moves), Reason.INVALID_SPEC)


@pytest.mark.parametrize(
    ("ids", "expected_reason"), [(("none", "none"), Reason.AWAITING_APPROVAL), (("a", "b"), Reason.APPLIED)]
)
def test_swap_needs_approval_when_pinned_ids_are_shared(minio, ids, expected_reason):
    resources = [create_password("p", module=f"module.{name}") for name in "ab"]
    resources += [create_resource("db", create_instance(name), module=f"module.{name}") for name in "ab"]
    moves = [
        create_move("module.a", "module.spare", id=ids[0]),
        create_move("module.b", "module.a", id=ids[1]),
        create_move("module.spare", "module.b", id=ids[0]),
    ]
    assert (
        TerraformStore(minio, {APP: resources}).apply(create_refactor(stack=APP, moves=moves)).reason is expected_reason
    )


def test_forget_needs_approval_when_pinned_id_is_shared(minio):
    store = TerraformStore(minio, {APP: [create_password("db")]})
    result = store.apply(create_refactor(stack=APP, forget=[{"address": "random_password.db", "id": "none"}]))
    assert (result.reason, list(store.read_ids(APP))) == (Reason.AWAITING_APPROVAL, ["random_password.db"])


def test_forget_needs_no_approval_when_id_repeats_only_in_duplicate_entry(minio):
    store = CdkdStore(minio, {"App": {"A": create_record("a"), "Copy": create_record("a")}})
    assert store.apply(create_refactor(stack="App", forget=[{"address": "Copy", "id": "a"}])).reason is Reason.APPLIED
