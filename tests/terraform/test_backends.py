"""S3 settings, workspaces, Secrets, and moves between stores."""

import json
import random
from base64 import b64encode

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import ConflictError
from stateshift.kube.client import ObjectKey
from testenv.terraform import BINARIES
from tests.helpers import fault_injection
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    MOVE,
    RENAME,
    SPLIT,
    TerraformStore,
    create_sample_store,
    create_state,
    render_code,
)
from tests.helpers.terraform_backends import CHUNK_SIZE, SecretsStore, create_large_resource

KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/11111111-2222-4333-8444-555555555555"
MOVE_TO_NEW_STATE = create_refactor(
    stack=APP, createStack=True, moves=[create_move("terraform_data.db", toStack="new")]
)
AFTER_SPLIT = {APP: render_code("key", "db", "fn"), DATA: render_code("logs", "store")}


def test_s3_keeps_encryption_tags_and_grants_when_state_is_rewritten_or_created(moto):
    store = create_sample_store(moto)
    settings = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": KMS_KEY, "ContentType": "application/json"}
    store.put(APP, store.read(APP), Tagging="team=data", ACL="authenticated-read", **settings)
    object_arguments = {"Bucket": store.bucket, "Key": f"{store.prefix}/{APP}"}
    grants = moto.s3.get_object_acl(**object_arguments)["Grants"]

    store.assert_applied(MOVE_TO_NEW_STATE)

    for stack in (APP, "new"):
        assert settings.items() <= moto.s3.head_object(Bucket=store.bucket, Key=f"{store.prefix}/{stack}").items()
    assert moto.s3.get_object_tagging(**object_arguments)["TagSet"] == [{"Key": "team", "Value": "data"}]
    assert sorted(moto.s3.get_object_acl(**object_arguments)["Grants"], key=str) == sorted(grants, key=str)


def test_s3_sends_customer_key_with_every_read_and_write_when_configured(moto):
    store, is_key_missing = create_sample_store(moto), []
    store.specs["prod"]["s3"]["encryption"] = {"customerKeyRef": {"name": "sse", "key": "key"}}
    store.secrets["AWS_SSE_CUSTOMER_KEY"] = b64encode(bytes(32)).decode()
    events = store.create_state_set().primary_backend.record_location.object_store._client.meta.events

    def record_header(request, event_name, **_):
        if event_name.endswith(("GetObject", "PutObject")):
            is_key_missing.append("x-amz-server-side-encryption-customer-key" not in request.headers)

    events.register("before-send.s3", record_header)
    try:
        store.assert_applied(SPLIT)
    finally:
        events.unregister("before-send.s3", record_header)
    assert set(is_key_missing) == {False}


def test_s3_edits_workspace_when_stack_is_its_key(minio, tmp_path):
    store = TerraformStore(minio)
    project = store.create_project(
        tmp_path, APP, code=render_code("queue"), workspace_key_prefix=f"{store.prefix}/env:"
    )
    project.run("workspace", "new", "staging")
    project.apply()

    store.assert_applied(create_refactor(stack=f"env:/staging/{store.prefix}/{APP}", moves=RENAME.spec.moves))

    project.write(render_code("work_queue")).require_clean_plan()
    assert project.run("workspace", "list").stdout.split() == ["default", "*", "staging"]


@pytest.mark.parametrize("stack", ["../other/app.tfstate", "/app.tfstate", "_stateshift/runs/x", f"{APP}.tflock"])
def test_s3_refuses_stack_when_key_is_not_state(minio, stack):
    create_sample_store(minio).assert_rejected(
        create_refactor(stack=stack, moves=RENAME.spec.moves), Reason.INVALID_STACK
    )


@pytest.mark.parametrize("stack", ["App", "a/b/c", "a,tfstate=false", "app-part-1", "/app", "a" * 64])
def test_secrets_refuse_stack_when_name_is_invalid(cluster, stack):
    SecretsStore(cluster).assert_rejected(create_refactor(stack=stack, moves=RENAME.spec.moves), Reason.INVALID_STACK)


@pytest.mark.parametrize("binary", BINARIES)
def test_binary_plans_no_changes_when_split_ran_under_any_lock(store_factory, binary, tmp_path):
    store = store_factory()
    store.assert_applied(SPLIT)
    stack = DATA if binary == "tofu" else APP
    store.create_project(tmp_path, stack, binary, AFTER_SPLIT[stack]).require_clean_plan()


def test_secrets_keep_labels_when_workspace_is_split(cluster, tmp_path):
    store = SecretsStore(cluster, labels={"team": "data"})
    app = store.create_project(tmp_path / "app", "app", code=render_code("db", "queue"))
    app.run("workspace", "new", "staging")
    app.apply()
    moves = [create_move("terraform_data.db", toStack="staging/new")]

    store.assert_applied(create_refactor(stack="staging/app", createStack=True, moves=moves))

    app.write(render_code("queue")).require_clean_plan()
    new = store.create_project(tmp_path / "new", "new", code=render_code("db"))
    new.run("workspace", "select", "staging")
    new.require_clean_plan()
    record_secrets = [
        secret["metadata"]
        for secret in store.list_resources("Secret")
        if secret["metadata"]["name"].startswith("stateshift-")
    ]
    assert record_secrets
    assert not any(label.startswith("tfstate") for secret in record_secrets for label in secret["labels"])


def test_terraform_reads_state_when_it_has_grown_into_chunks(cluster, tmp_path):
    store = SecretsStore(
        cluster,
        {
            APP: [create_large_resource("db", CHUNK_SIZE * 2 // 3)],
            DATA: [create_large_resource("logs", CHUNK_SIZE * 2 // 3)],
        },
    )
    store.assert_applied(MOVE)
    assert len(store.list_chunks(DATA)) == 2
    addresses = store.create_project(tmp_path, DATA).run("state", "list").stdout.split()
    assert addresses == ["terraform_data.logs", "terraform_data.store"]


def test_move_is_refused_when_opentofu_state_would_exceed_one_secret(cluster):
    store = SecretsStore(cluster, {APP: [create_large_resource("db", CHUNK_SIZE * 2 // 3)]})
    store.save(
        DATA,
        json.dumps(
            create_state(DATA, [create_large_resource("logs", CHUNK_SIZE * 2 // 3)]), separators=(",", ":")
        ).encode(),
    )
    store.assert_rejected(MOVE, Reason.LIMIT_EXCEEDED, "OpenTofu")


def test_undo_restores_forgotten_object_when_copy_exceeds_one_secret(cluster):
    store = SecretsStore(cluster, {APP: [create_large_resource("db", CHUNK_SIZE * 2)]})
    before = store.read_contents()
    store.assert_applied(create_refactor(stack=APP, forget=["terraform_data.db"]))
    assert len(store.list_chunks(APP)) == 1
    store.assert_applied(create_undo())
    assert store.read_contents() == before


def test_secret_store_replaces_conditionally_and_deletes_chunks_when_record_is_large(cluster):
    store, key = SecretsStore(cluster), "_stateshift/runs/a"
    objects, large = (
        store.create_state_set().primary_backend.record_location.object_store,
        random.Random(0).randbytes(CHUNK_SIZE + 1),
    )
    first = objects.create(key, large)
    assert objects.read(key).body == large
    second = objects.replace(first, b"small")
    with pytest.raises(ConflictError):
        objects.replace(first, large)
    assert (
        len(store.list_resources("Secret")),
        [entry.key for entry in objects.list_objects("_stateshift/runs/")],
    ) == (1, [key])
    objects.delete(second)
    assert objects.read(key) is None


def test_secrets_keep_concurrent_write_when_state_changes_during_run(cluster):
    store = create_sample_store(cluster, SecretsStore)
    with fault_injection.pause_worker(
        fault_injection.match_request("PUT", f"secrets/tfstate-default-{APP}"),
        lambda: store.deploy_resource(APP, "later"),
    ):
        assert store.apply(RENAME).reason is Reason.STATE_CHANGED
    store.assert_applied(RENAME)
    assert {"terraform_data.later", "terraform_data.work_queue"} <= set(store.read_ids(APP))


def test_move_is_refused_before_any_write_when_secret_is_immutable(cluster):
    store = create_sample_store(cluster, SecretsStore)
    store.kube.patch(ObjectKey.from_object(store.list_chunks(APP)[0]), {"immutable": True})
    store.assert_rejected(MOVE, Reason.STORAGE_REFUSED, "immutable")


def test_restore_is_refused_when_store_is_secrets(cluster):
    request = create_rollback(restore={"stack": APP, "versionId": "1"})
    create_sample_store(cluster, SecretsStore).assert_rejected(request, Reason.VERSION_NOT_FOUND, "`undo`")


@pytest.mark.parametrize("store_kinds", ["bucket to bucket", "bucket to secrets", "secrets to bucket"])
def test_move_and_undo_succeed_when_destination_is_another_store(minio, cluster, store_kinds):
    def create_store(kind):
        return (
            create_sample_store(cluster, SecretsStore)
            if kind == "secrets"
            else create_sample_store(minio, bucket=minio.create_bucket())
        )

    source, destination = map(create_store, store_kinds.split(" to "))
    before = source.read_contents(), destination.read_contents()
    source.specs["other"] = destination.specs["prod"]
    if isinstance(destination, SecretsStore):
        source.api_client, get_own_store = destination.api_client, source.get_store
        source.get_store = lambda name: destination.get_store("prod") if name == "other" else get_own_store(name)
    source.key = TerraformStore(minio).key
    moves = [create_move("terraform_data.db", "terraform_data.store", toStack=DATA, toStoreRef={"name": "other"})]
    request = create_refactor(stack=APP, moves=moves)

    source.assert_rejected(request, Reason.NOT_ALLOWED, "exportTo")
    source.specs["prod"]["exportTo"] = ["other"]
    source.assert_applied(request)

    assert destination.read_ids(DATA)["terraform_data.store"] == "db-1"
    assert "db-1" not in source.list_tracked_ids().values()
    source.assert_applied(create_undo())
    assert (source.read_contents(), destination.read_contents()) == before
    assert source.list_locks_and_markers() == destination.list_locks_and_markers() == []
