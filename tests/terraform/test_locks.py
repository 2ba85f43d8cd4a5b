"""The lock file, the DynamoDB lock and the Lease, tested against the real binaries."""

import hashlib
from datetime import UTC, datetime

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.recovery import release_orphaned_locks
from stateshift.executor.result import RunPhase
from testenv.servers import wait_until
from testenv.terraform import BINARIES
from tests.helpers import fault_injection
from tests.helpers.store import create_move, create_refactor
from tests.helpers.terraform import APP, DATA, MOVE, RENAME, create_lock_body, create_sample_store, render_code
from tests.helpers.terraform_backends import DynamoDbStore, SecretsStore

for_each_binary = pytest.mark.parametrize("binary", BINARIES)


def crash_while_locked(store, request=RENAME):
    with fault_injection.inject_crash(
        lambda http_request: (
            http_request.method == "PUT" and http_request.path.endswith(APP) and "lease" not in http_request.path
        )
    ):
        store.apply(request)
    assert store.is_deploy_blocked(APP)


def test_apply_retries_and_keeps_lock_when_another_client_holds_it(store_factory):
    store = store_factory()
    store.lock(DATA)
    lock_info = store.read_lock_info(DATA)

    for _ in range(2):
        result = store.assert_rejected(
            MOVE, Reason.LOCK_HELD, "ana@build-7 (Apply)", "2020-01-02 03:04:05", lock_info["ID"]
        )

    assert result.phase is RunPhase.RETRYING
    assert store.read_lock_info(DATA) == lock_info
    store.force_unlock(DATA)
    store.assert_applied(MOVE)


@pytest.mark.parametrize(
    "body", ["not json", "[]", '{"ID": 7, "Created": "yesterday"}', create_lock_body("\x1b[2Jana\n")]
)
def test_apply_reports_lock_held_when_lock_body_is_malformed(minio, body):
    store = create_sample_store(minio)
    store.lock(APP, body)
    assert store.assert_rejected(RENAME, Reason.LOCK_HELD).message.isprintable()


def test_apply_reports_lock_held_when_lease_holder_is_empty(cluster):
    store = create_sample_store(cluster, SecretsStore)
    store.lock(APP, create_lock_body(id=""))
    store.assert_rejected(RENAME, Reason.LOCK_HELD)


def test_apply_reports_lock_held_when_table_store_has_lock_file(minio, moto):
    store = create_sample_store(minio, DynamoDbStore, moto=moto)
    store.put(f"{APP}.tflock", create_lock_body())
    store.assert_rejected(RENAME, Reason.LOCK_HELD, ".tflock")


@for_each_binary
def test_run_resumes_when_binary_force_unlocked_its_lock(store_factory, binary, tmp_path):
    store = store_factory()
    backend_options = {"use_lockfile": True} if isinstance(store, DynamoDbStore) else {}
    project = store.create_project(
        tmp_path, APP, binary, render_code("key", "db", "work_queue", "legacy", "fn"), **backend_options
    )
    crash_while_locked(store)
    assert abs(datetime.fromisoformat(store.read_lock_info(APP)["Created"]) - datetime.now(UTC)).seconds < 600

    project.run("force-unlock", "-force", store.read_lock_info(APP)["ID"])

    assert store.list_locks_and_markers() == []
    store.assert_applied(RENAME)
    project.require_clean_plan()


def test_sweep_releases_lock_when_its_run_is_closed(store_factory):
    store = store_factory()
    store.assert_applied(RENAME)
    state_set = store.create_state_set()
    state_set.primary_backend.locker.acquire(APP, store.read_records()[0].token)
    if isinstance(store, DynamoDbStore):
        store.delete(f"{APP}.tflock")  # The item alone must be found too.

    assert len(release_orphaned_locks(state_set)) == 1
    assert store.list_locks_and_markers() == []


def test_apply_refuses_and_keeps_digest_when_digest_is_stale(minio, moto):
    store = create_sample_store(minio, DynamoDbStore, moto=moto)
    stale_digest = hashlib.md5(b"an earlier state").hexdigest()
    store.set_item(APP, "Digest", stale_digest, "-md5")

    store.assert_rejected(RENAME, Reason.DAMAGED_STATE, "digest", f"{APP}-md5")
    assert store.get_item(APP, "Digest", "-md5") == stale_digest

    store.lock(APP)
    assert store.create_runner().plan(RENAME).reason is Reason.LOCK_HELD  # An apply may be between its two writes.


def test_apply_refuses_digest_when_its_state_was_deleted(minio, moto):
    store = create_sample_store(minio, DynamoDbStore, moto=moto)
    store.delete(DATA)
    request = create_refactor(stack=APP, createStack=True, moves=[create_move("terraform_data.db", toStack=DATA)])
    store.assert_rejected(request, Reason.DAMAGED_STATE, f"{DATA}-md5")


def test_apply_names_table_when_table_is_missing(minio, moto):
    store = create_sample_store(minio, terraform={"dynamodbTable": "absent"}, awsEndpoint=moto.url)
    before = store.read_contents()
    result = store.apply(RENAME)
    assert (result.reason, "absent does not exist" in result.message) == (Reason.STORAGE_REFUSED, True)
    assert (store.read_contents(), store.list_locks_and_markers(), result.is_open) == (before, [], False)


BLOCKING_RESOURCE = """
resource "terraform_data" "slow" {
  provisioner "local-exec" {
    command = "touch started; until [ -e go ]; do sleep 0.05; done"
  }
}
"""


def test_move_loses_no_object_when_real_apply_runs_concurrently(store_factory, tmp_path):
    store = store_factory()
    project = store.create_project(tmp_path, DATA, code=render_code("logs") + BLOCKING_RESOURCE)

    with project.start_command("apply", "-auto-approve") as apply_process:
        try:
            wait_until((tmp_path / "started").exists, "the apply to be under way")
            assert store.apply(MOVE).reason is Reason.LOCK_HELD
        finally:
            (tmp_path / "go").touch()
        wait_until(lambda: store.apply(MOVE).phase is RunPhase.SUCCEEDED, "the move")
        assert apply_process.wait() == 0

    assert set(store.read_ids(DATA)) == {f"terraform_data.{name}" for name in ("logs", "slow", "store")}
    assert "db-1" not in store.read_ids(APP).values()


def test_move_keeps_concurrent_write_when_apply_takes_no_lock(minio, tmp_path):
    store = create_sample_store(minio)
    project = store.create_project(tmp_path, DATA, "tofu", render_code("logs", "new"))

    with fault_injection.pause_worker(fault_injection.match_request("PUT", DATA), lambda: project.apply("-lock=false")):
        assert store.apply(MOVE).reason is Reason.STATE_CHANGED
    store.assert_applied(MOVE)

    assert set(store.read_ids(DATA)) == {f"terraform_data.{name}" for name in ("logs", "new", "store")}


@for_each_binary
def test_saved_plan_is_stale_when_run_has_written_state(minio, binary, tmp_path):
    store = create_sample_store(minio)
    project = store.create_project(tmp_path, DATA, binary, render_code("logs", "new"))
    project.run("plan", "-out=saved")

    store.assert_applied(MOVE)

    assert "Saved plan is stale" in project.run("apply", "saved", check=False).stderr
    assert store.read_ids(DATA)["terraform_data.store"] == "db-1"
