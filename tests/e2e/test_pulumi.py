"""Pulumi through kubectl."""

from tests.e2e.tenant import create_secret_manifest, serialize_manifest
from tests.helpers.pulumi import APP, DATA, PASSPHRASE, TABLE, create_sample_store
from tests.helpers.store import SECRET, create_move, create_refactor, create_undo


def test_undo_restores_contents_when_move_and_approved_restructure_were_applied(tenant, minio):
    tenant.apply(create_secret_manifest("pulumi", passphrase=PASSPHRASE))
    store = tenant.register_store(create_sample_store(minio), passphraseRef={"name": "pulumi", "key": "passphrase"})
    original_contents = store.read_contents()

    moved = tenant.assert_applied(create_refactor(stack=APP, moves=[create_move("store", toStack=DATA)]))
    assert moved["status"]["plan"]["counts"]["droppedReferences"] == 2

    component = {"type": "shop:index:Store", "name": "store"}
    edits = [{"set": "/limits", "value": {"read": [1, None]}, "in": "outputs"}]
    entry = {"key": "table", "from": {"type": TABLE, "name": "table"}, "absorbs": [component], "edits": edits}
    unwrap = create_refactor(
        "unwrap", stack=DATA, approval="Manual", restructure=[{"root": component, "resources": [entry]}]
    )
    tenant.apply(unwrap)
    plan = tenant.wait_for_reason(unwrap, "AwaitingApproval")["status"]["plan"]
    assert f"  shop:index:Store::store  (absorbed by {TABLE}::table)" in plan["effects"]
    approved = serialize_manifest(unwrap)
    approved["spec"]["approvedPlan"] = plan["id"]
    tenant.assert_applied(approved)
    outputs = store.read_resources(DATA)[f"{TABLE}::table"]["outputs"]
    assert outputs == {"password": {"secret": SECRET}, "limits": {"read": [1, None]}}

    entry = approved["spec"]["restructure"][0]["resources"][0]
    entry["splitFrom"] = "table"
    assert "set exactly one of from, splitFrom, component" in tenant.apply(approved, check=False).stderr

    tenant.assert_applied(create_undo("unwrap"))
    tenant.assert_applied(create_undo("split"))
    assert store.read_contents() == original_contents
