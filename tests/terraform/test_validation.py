"""Objects that stay in a state and can destroy one that leaves it."""

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import BINARIES
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import APP, BUILT_IN, DATA, TerraformStore, create_instance, create_resource


def create_hazard_resource(address, id, *dependencies, provider=BUILT_IN, **attributes):
    type, name = address.split(".")
    return create_resource(
        name, create_instance(id, *dependencies, attributes={"id": id} | attributes), type=type, provider=provider
    )


def create_departure(*moved_addresses, forget=()):
    moves = [create_move(address, toStack=DATA) for address in moved_addresses]
    return create_refactor(stack=APP, moves=moves, forget=list(forget))


def get_approval_reason(store, *moved_addresses, forget=()):
    plan = store.create_runner().plan(create_departure(*moved_addresses, forget=forget)).plan
    assert plan.warnings == ()
    assert bool(plan.approval_inputs) == bool(plan.approval_reason)
    return plan.approval_reason


def test_validate_plan_refuses_move_when_duplicate_entry_stays(minio):
    resources = [
        create_hazard_resource("t.a", "orders"),
        create_hazard_resource("t.copy", "orders"),
        create_hazard_resource("t.other_region", "orders", provider=f"{BUILT_IN}.west"),
        create_hazard_resource("t.password", "none"),
        create_hazard_resource("t.other_password", "none"),
    ]
    store = TerraformStore(minio, {APP: resources, DATA: []})
    store.assert_rejected(create_departure("t.a", "t.password"), Reason.UNSAFE_MOVE, "Add t.copy to `forget`")
    assert get_approval_reason(store, "t.a", "t.password", forget=["t.copy"]) == ""
    assert get_approval_reason(store, forget=["t.copy"]) == ""


def test_validate_plan_requires_approval_when_entry_that_stays_has_same_id_and_other_attributes(minio):
    resources = [create_hazard_resource(f"helm_release.{name}", "redis", namespace=name) for name in "ab"]
    store = TerraformStore(minio, {APP: resources, DATA: []})
    reason = get_approval_reason(store, "helm_release.a")
    assert reason.startswith(f"helm_release.b (has the type, id and provider of helm_release.a) stays in {APP}")
    store.assert_applied(create_departure("helm_release.a"))


def test_undo_is_refused_until_duplicate_is_forgotten_when_destination_has_gained_one(minio):
    store = TerraformStore(minio, {APP: [create_hazard_resource("t.a", "orders")], DATA: []})
    store.assert_applied(create_departure("t.a"))
    store.update(DATA, lambda document: document["resources"].append(create_hazard_resource("t.copy", "orders")))

    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "Add t.copy to `forget` in a new StateRefactor")

    store.assert_applied(create_refactor("drop", stack=DATA, forget=["t.copy"]))
    store.assert_applied(create_undo())
    assert store.list_tracked_ids() == {(APP, "t.a"): "orders"}


def test_validate_plan_requires_approval_when_container_stays_and_its_content_leaves(minio):
    namespace, volume = "kubernetes_namespace.shop", "kubernetes_persistent_volume_claim.db"
    resources = [
        create_hazard_resource(namespace, "shop"),
        create_hazard_resource("kubernetes_namespace.other", "other"),
        create_hazard_resource(volume, "shop/db", metadata=[{"namespace": "shop"}]),
    ]
    store = TerraformStore(minio, {APP: resources, DATA: []})
    etags = store.list_etags()
    reason = get_approval_reason(store, volume)
    assert reason.startswith(f"{namespace} (contains {volume}) stays in {APP}")
    assert get_approval_reason(store, forget=[volume]) == reason
    assert get_approval_reason(store, volume, namespace) == ""
    assert (store.apply(create_departure(volume)).reason, store.list_etags()) == (Reason.AWAITING_APPROVAL, etags)


@pytest.mark.parametrize("binary", BINARIES)
def test_validate_plan_requires_approval_when_destroy_provisioner_stays(minio, tmp_path, binary):
    cleanup = """
    resource "terraform_data" "cleanup" {
      triggers_replace = BUCKET
      provisioner "local-exec" {
        when    = destroy
        command = "echo emptied ${self.triggers_replace}"
      }
    }
    """
    bucket = 'resource "terraform_data" "bucket" {}\n'
    bucket += 'resource "terraform_data" "unrelated" { depends_on = [terraform_data.bucket] }\n'
    store = TerraformStore(minio, {DATA: []})
    project = store.create_project(
        tmp_path, APP, binary, bucket + cleanup.replace("BUCKET", "terraform_data.bucket.id")
    )
    project.apply()
    bucket_id = store.read_ids(APP)["terraform_data.bucket"]
    assert get_approval_reason(store, "terraform_data.bucket", forget=["terraform_data.cleanup"]) == ""

    reason = store.assert_applied(create_departure("terraform_data.bucket")).plan.approval_reason

    assert reason.startswith(f"terraform_data.cleanup (holds the id of terraform_data.bucket) stays in {APP}")
    assert f"emptied {bucket_id}" in project.write(cleanup.replace("BUCKET", '"other"')).apply().stdout
