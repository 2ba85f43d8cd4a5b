"""Records store spec digests, and users commit plan ids as `approvedPlan`, so neither may change between releases."""

import pytest
from msgspec.structs import replace

from stateshift.core.changes import (
    Change,
    Dependency,
    DestroyGuard,
    Operation,
    Plan,
    ResourceIdentity,
    Stack,
    StackAddress,
)
from tests.helpers.store import create_refactor, create_rollback

MOVE = {"from": "a", "to": "b"}
FULL_MOVE = MOVE | {
    "fromStack": "Old",
    "toStack": "Data",
    "toStoreRef": {"name": "other"},
    "formerly": ["z"],
    "type": "Queue",
    "id": "queue-1",
    "optional": True,
    "constructPath": "App/B",
    "toParent": "parent",
    "pin": ["queueName"],
    "allowReplace": True,
}
BUCKET = {"type": "aws:s3/bucket:Bucket", "name": "files"}
RESTRUCTURE = {"root": BUCKET, "resources": [{"key": "files", "from": BUCKET, "edits": [{"remove": "/acl"}]}]}

# Each digest was computed by the first release.
DIGESTS = {
    "rename": (
        create_refactor(stack="App", moves=[MOVE]),
        "910203cf07e04cd519257bea6603ced8a5d20d198c4cc87c91411e7680c3631c",
    ),
    "interlock false": (
        create_refactor(stack="App", moves=[MOVE], interlock=False),
        "910203cf07e04cd519257bea6603ced8a5d20d198c4cc87c91411e7680c3631c",
    ),
    "interlock true": (
        create_refactor(stack="App", moves=[MOVE], interlock=True),
        "d8c82fb7b9d1ca4d733ab52891c647697d56d3da3bb4dc5a21d1c2d674af5bf7",
    ),
    "every move field": (
        create_refactor(stack="App", moves=[FULL_MOVE], createStack=True),
        "0e28ecac1e2bf2c50d380b26ab517d486ce41f97f5f2a438163bb1a331fba354",
    ),
    "forget": (
        create_refactor(stack="App", forget=["a", "größe"]),
        "5c3943591399d7a608655c44d22afa5aa72c25cf1d197dd5409353511f1f42f5",
    ),
    "templates": (
        create_refactor(stack="App", templates={"configMapRef": {"name": "app"}}, allowDelete=["A"]),
        "00bdcde3819c59bbc386f3755e82b95974517ab663142386b58756d302b3b553",
    ),
    "restructure": (
        create_refactor(stack="shop/app", restructure=[RESTRUCTURE]),
        "0acad7b8f560ba43992d165139f80a148e76c8179933627e57f6c7e9aa21f91a",
    ),
    "undo": (
        create_rollback(undo={"name": "split", "kind": "StateRefactor"}),
        "3707b8087aa2c4102b6e855c85a151f1b0f25cadd075b10dae278fbc6801e130",
    ),
    "restore version": (
        create_rollback(restore={"stack": "App", "versionId": "v1"}),
        "232b920749565a621bbbaebdf380079ecec0fbc89c30d636ba852596296f0376",
    ),
    "restore time": (
        create_rollback(restore={"stack": "App", "before": "2026-01-02T03:04:05+01:00"}),
        "62c3d41b48d152eac57b9eca3151e96401d62a5a30c8904dcc50ba87839c7dc4",
    ),
    "failed deploy": (
        create_rollback(
            failedDeploy={"stack": "App", "orphan": ["A"], "revertFailed": True, "skipFinalSnapshot": True}
        ),
        "1f824d03e7aa743607d60948f17fe1667d21826971ad9ffea6f8131e80950c49",
    ),
}

SOURCE, DESTINATION = StackAddress(Stack("App"), "a"), StackAddress(Stack("Data", "other"), "b")
IDENTITY = ResourceIdentity("Queue", "queue-1")
PLANS = {
    "edit": (
        Plan(
            (Change(SOURCE, DESTINATION, IDENTITY, is_duplicate=True, attribute_changes={"path": ("App/A", None)}),),
            removed_dependencies=(Dependency(StackAddress(Stack("App"), "c"), SOURCE),),
            restored_dependencies=(Dependency(StackAddress(Stack("App"), "d"), SOURCE),),
        ),
        "pbb694665a7bfc77c",
    ),
    "guarded edit": (
        Plan((Change(SOURCE, DESTINATION, IDENTITY, guard=DestroyGuard("MissingAlias")),)),
        "pbe6cb7cf2796e08a",
    ),
    "rewrite": (
        Plan(
            (Change(SOURCE, None, IDENTITY),),
            "rewrite",
            approval_inputs=(("restore", "App", "v1"),),
            approval_digest="etag",
        ),
        "p5db65f4f540266c8",
    ),
    "replay": (
        Plan(
            method="replay",
            operations=(Operation("a", IDENTITY, "Delete", journal_entry_key="0/1"),),
            approval_inputs=(("account", "123456789012"),),
            approval_digest="etag",
        ),
        "p2dfdd3869cf8d40c",
    ),
}


@pytest.mark.parametrize(("manifest", "expected"), DIGESTS.values(), ids=DIGESTS)
def test_digest_equals_released_digest_when_manifest_is_unchanged(manifest, expected):
    assert manifest.spec.compute_digest() == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"guard": False},
        {"moves": [MOVE | {"guard": False}]},
        {"dependsOn": [{"name": "earlier"}]},
        {"approval": "Manual", "approvedPlan": "p0"},
        {"storeRef": {"name": "renamed"}},
    ],
    ids=str,
)
def test_digest_is_unchanged_when_field_does_not_affect_result(fields):
    assert create_refactor(**{"stack": "App", "moves": [MOVE]} | fields).spec.compute_digest() == DIGESTS["rename"][1]


def test_rollback_digest_is_unchanged_when_guard_and_depends_on_are_set():
    manifest = create_rollback(
        undo={"name": "split", "kind": "StateRefactor"}, guard=False, dependsOn=[{"name": "split"}]
    )
    assert manifest.spec.compute_digest() == DIGESTS["undo"][1]


@pytest.mark.parametrize(("plan", "expected"), PLANS.values(), ids=PLANS)
def test_plan_id_equals_literal_when_plan_is_unchanged(plan, expected):
    assert plan.id == expected


@pytest.mark.parametrize(("plan", "expected"), PLANS.values(), ids=PLANS)
def test_plan_id_is_unchanged_when_text_is_reworded(plan, expected):
    text = ("Reworded.",)
    operations = tuple(replace(operation, note="Reworded.") for operation in plan.operations)
    reworded = replace(
        plan,
        operations=operations,
        side_effects=text,
        approval_reason="Reworded.",
        warnings=text,
        hints=text,
        skipped=text,
    )
    assert reworded.id == expected


@pytest.mark.parametrize(("plan", "expected"), PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("fields", [{"approval_inputs": (("other",),)}, {"approval_digest": "other"}], ids=str)
def test_plan_id_changes_when_approved_data_changes(plan, expected, fields):
    assert replace(plan, **fields).id != expected
