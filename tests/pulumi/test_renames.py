"""Edits within one stack: a new name, a new parent, and `forget`."""

import json

import pytest

from stateshift.api.reasons import Reason
from tests.helpers import pulumi_oracle as oracle
from tests.helpers.pulumi import (
    APP,
    BUCKET,
    QUEUE,
    RENAME,
    TABLE,
    Program,
    PulumiStore,
    create_resource_reference,
    create_sample_store,
    get_provider_reference,
)
from tests.helpers.store import create_move, create_refactor, create_undo


def create_request(*moves, name="split", **spec):
    return create_refactor(name, stack=APP, moves=list(moves), **spec)


def test_rename_rewrites_every_field_when_field_contains_old_urn(minio):
    app = Program()
    old_resource = app.add_provider("old")
    urn, nested = (
        old_resource["urn"],
        {
            oracle.SIGNATURE_KEY: oracle.SECRET_SIGNATURE,
            "ciphertext": json.dumps(create_resource_reference(old_resource)),
        },
    )
    values = {
        "plain": [{"deep": create_resource_reference(old_resource)}],
        "hidden": app.create_secret([create_resource_reference(old_resource), nested]),
    }
    values["shown"] = {
        oracle.SIGNATURE_KEY: oracle.SECRET_SIGNATURE,
        "plaintext": json.dumps(create_resource_reference(old_resource)),
    }
    links = {
        "deletedWith": urn,
        "replaceWith": [urn],
        "viewOf": urn,
        "replacementTrigger": create_resource_reference(old_resource),
    }
    app.add_resource(
        QUEUE, "user", old_resource, needs=[old_resource], provider=old_resource, inputs=values, outputs=values, **links
    )
    app.add_resource(QUEUE, "user", old_resource, needs=[old_resource], provider=old_resource, delete=True)
    app.sections["snippets"] = [{"uuid": "u1", "code": "x", "references": {"p": urn}}]
    store = PulumiStore(minio, app)
    expected = json.dumps(store.read_contents()).replace(urn, urn.removesuffix("old") + "new")
    result = store.assert_applied(create_request(create_move("old", "new")))
    assert store.read_contents() == json.loads(expected)
    assert result.plan.warnings == ()


def test_rename_keeps_string_when_it_only_resembles_urn_or_secret(minio):
    app = Program()
    queue = app.add_resource(QUEUE, "queue")
    outputs = {"text": queue["urn"], "ciphertext": "v1:not:ours", "real": app.create_secret()}
    app.add_resource(BUCKET, "files", needs=[queue], outputs=outputs)
    store = PulumiStore(minio, app)
    store.assert_applied(RENAME)
    assert store.load(APP)["checkpoint"]["latest"]["resources"][-1]["outputs"] == outputs


def test_rename_warns_of_undecrypted_secrets_when_key_is_missing(minio):
    store = create_sample_store(minio)
    store.secrets.clear()
    (warning,) = store.assert_applied(create_request(create_move("table", "orders"))).plan.warnings
    assert "were not decrypted" in warning
    outputs = store.find_resource(APP, "store")["outputs"]
    assert outputs["table"]["urn"].endswith("::orders")
    assert outputs["hidden"]["secret"]["table"]["urn"].endswith("::table")


def test_rename_is_refused_when_passphrase_is_wrong(minio):
    store = create_sample_store(minio)
    store.secrets["STATESHIFT_PASSPHRASE"] = "wrong"
    store.assert_rejected(RENAME, Reason.CANNOT_DECRYPT, APP, "passphraseRef")


@pytest.mark.parametrize(
    "address",
    [
        "table",
        f"{TABLE}::table",
        f"shop:index:Store${TABLE}::table",
        f"urn:pulumi:app::shop::shop:index:Store${TABLE}::table",
    ],
)
def test_rename_applies_once_when_address_has_any_supported_form(minio, address):
    store = create_sample_store(minio)
    store.assert_applied(create_request(create_move(address, "orders")))
    assert store.find_resource(APP, "orders")["id"] == "app-table-4"
    second_plan = store.assert_applied(
        create_request(create_move(address, "orders", id="app-table-4"), name="again")
    ).plan
    assert (len(second_plan.changes), len(second_plan.skipped), second_plan.warnings) == (0, 1, ())


def test_rename_succeeds_when_name_contains_urn_separators(minio):
    store = create_sample_store(minio)
    name = 'a::b$c "é" <d>'
    store.assert_applied(create_request(create_move("queue", name)))
    store.assert_applied(create_request(create_move(name, "plain"), name="again"))
    assert store.find_resource(APP, "plain")["urn"] in store.find_resource(APP, "worker")["dependencies"]


def test_rename_requires_type_when_name_is_ambiguous(minio):
    app = Program()
    app.add_resource(QUEUE, "main")
    app.add_resource(BUCKET, "main")
    store = PulumiStore(minio, app)
    store.assert_rejected(create_request(create_move("main", "other")), Reason.AMBIGUOUS, QUEUE, BUCKET)
    store.assert_applied(create_request(create_move("main", "other", type=QUEUE)))
    assert store.find_resource(APP, "other")["type"] == QUEUE


@pytest.mark.parametrize(
    ("move", "reason", "expected_text"),
    [
        (create_move("queue", f"urn:pulumi:app::shop::{QUEUE}::jobs"), Reason.INVALID_ADDRESS, "`to: jobs`"),
        (create_move("queue", f"{QUEUE}::jobs"), Reason.INVALID_ADDRESS, "`to: jobs`"),
        (create_move("legacy", "aws:s3/bucketV2:BucketV2::old"), Reason.INVALID_ADDRESS, "`restructure`"),
        (create_move("queu", "jobs"), Reason.ADDRESS_NOT_FOUND, "Queue::queue"),
        (create_move("legacy", "files", toParent="store"), Reason.DESTINATION_OCCUPIED, "app-files-5"),
        (create_move("queue", toParent="nowhere"), Reason.ADDRESS_NOT_FOUND, "toParent"),
        (create_move("store", toParent="table"), Reason.UNSAFE_MOVE, "its own descendant"),
        (create_move("key", toParent="worker"), Reason.UNSAFE_MOVE, "dependency cycle"),
        (create_move("shop-app", toParent="store"), Reason.UNSAFE_MOVE, "root"),
    ],
)
def test_move_is_refused_when_statement_is_invalid(minio, move, reason, expected_text):
    create_sample_store(minio).assert_rejected(create_request(move), reason, expected_text)


def test_reparent_changes_descendant_urns_and_order_when_parent_has_another_type(minio):
    app = Program()
    inner = app.add_component("x:index:Inner", "inner")
    provider = app.add_provider("own", inner)
    app.add_resource(QUEUE, "queue", inner, provider=provider)
    app.add_resource(BUCKET, "outsider", provider=provider)
    app.add_component("x:index:Outer", "outer")
    store = PulumiStore(minio, app)
    initial_contents = store.read_contents()
    assert len(store.assert_applied(create_request(create_move("inner", toParent="outer"))).plan.changes) == 3
    assert f"x:index:Outer$x:index:Inner${QUEUE}::queue" in store.read_resources(APP)
    assert store.find_resource(APP, "outsider")["provider"] == get_provider_reference(store.find_resource(APP, "own"))
    assert store.assert_applied(create_request(create_move("inner", toParent="outer"), name="again")).plan.changes == ()
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_reparent_keeps_urn_when_new_parent_has_same_type(minio):
    app = Program()
    queue = app.add_resource(QUEUE, "queue", app.add_component("x:index:Box", "one"))
    second_box = app.add_component("x:index:Box", "two")
    store = PulumiStore(minio, app)
    initial_contents = store.read_contents()
    store.assert_applied(create_request(create_move("queue", toParent="two")))
    assert store.find_resource(APP, "queue") == queue | {"parent": second_box["urn"]}
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_reparent_moves_resource_to_top_level_when_parent_is_root_type(minio):
    store = create_sample_store(minio)
    store.assert_applied(create_request(create_move("files", toParent=oracle.ROOT)))
    assert f"{BUCKET}::files" in store.read_resources(APP)


def test_rename_removes_duplicate_only_when_more_than_id_matches(minio):
    app = Program()
    old_resource = app.add_resource(BUCKET, "old", id="files", outputs={"arn": "arn:aws:s3:::files"})
    app.add_resource(QUEUE, "user", old_resource, needs=[old_resource])
    new_resource = app.add_resource(BUCKET, "new", id="files", outputs={"arn": "arn:aws:s3:::files"})
    for name in ("one", "two"):
        app.add_resource(
            "random:index:Password", name, id="none", created="", outputs={"result": app.create_secret(name)}
        )
    store = PulumiStore(minio, app)
    store.assert_rejected(create_request(create_move("one", "two")), Reason.DESTINATION_OCCUPIED)
    store.assert_applied(create_request(create_move("old", "new")))
    user = store.find_resource(APP, "user")
    assert (user["parent"], user["dependencies"]) == (new_resource["urn"], [new_resource["urn"]])
    assert f"{BUCKET}::old" not in store.read_resources(APP)


def test_rename_is_refused_when_new_urn_is_alias_of_another_resource(minio):
    app = Program()
    app.add_resource(QUEUE, "queue")
    app.add_resource(QUEUE, "other", aliases=[f"urn:pulumi:app::shop::{QUEUE}::jobs"])
    PulumiStore(minio, app).assert_rejected(RENAME, Reason.UNSAFE_MOVE, "alias")


def test_rename_is_refused_when_resource_has_pending_delete(minio):
    app = Program()
    app.add_resource(QUEUE, "queue")
    app.add_resource(QUEUE, "queue", delete=True)
    PulumiStore(minio, app).assert_rejected(RENAME, Reason.UNFINISHED_DEPLOY, "Queue::queue", "pulumi up")


def test_forget_is_refused_when_resource_is_protected_or_has_dependents(minio):
    store = create_sample_store(minio)
    for address, dependent in (("queue", "worker"), ("store", "files"), ("default", "key")):
        store.assert_rejected(create_request(forget=[address]), Reason.UNSAFE_MOVE, f"::{dependent}")
    store.update(APP, lambda resources: resources[-1].update(protect=True))
    store.assert_rejected(create_request(forget=["legacy"]), Reason.UNSAFE_MOVE, "protected")
    initial_contents = store.read_contents()
    store.assert_applied(create_request(forget=["queue", "worker"]))
    assert {"app-queue-6", "app-worker-7"}.isdisjoint(store.list_tracked_ids().values())
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_forget_removes_component_when_its_children_are_reparented(minio):
    store = create_sample_store(minio)
    initial_contents, ids = store.read_contents(), set(store.list_tracked_ids().values())
    store.assert_applied(
        create_request(*(create_move(name, toParent=oracle.ROOT) for name in ("table", "files")), forget=["store"])
    )
    assert set(store.list_tracked_ids().values()) == ids
    assert not any("Store" in address for address in store.read_resources(APP))
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents
