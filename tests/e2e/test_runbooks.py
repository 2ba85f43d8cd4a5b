"""Each test sets up the failure that a runbook describes, and runs its commands as written."""

import json

import pytest

from tests.cdkd_rollback.stacks import (
    JOURNAL,
    FailedDeployFixture,
    create_creation_entry,
    create_journal,
    create_queue,
    create_resource,
    create_segment,
    list_existing_queues,
)
from tests.e2e.tenant import create_store_manifest, serialize_manifest
from tests.helpers.cdkd import create_record, create_sample_store
from tests.helpers.command import crash_during_move, run_cli, save_manifests, split_rows
from tests.helpers.runbooks import Runbook, list_exit_codes
from tests.helpers.store import create_move, create_refactor

SPLIT = create_refactor("split-data", stack="App", moves=[create_move("Db", "Store", toStack="Data")])


@pytest.fixture(scope="module")
def operator_flags(moto):
    return [f"--allow-endpoint={moto.url}"]


@pytest.fixture
def store(bare_tenant, minio, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv(
        "KUBECONFIG", str(bare_tenant.cluster.create_kubeconfig(bare_tenant.cluster.token, bare_tenant.namespace))
    )
    return bare_tenant.register_store(create_sample_store(minio))


@pytest.fixture
def runbook(bare_tenant):
    runbooks = []

    def open_runbook(heading):
        runbooks.append(Runbook(heading, bare_tenant.run_kubectl))
        return runbooks[-1]

    yield open_runbook
    assert all(opened_runbook.is_finished for opened_runbook in runbooks)


@pytest.fixture
def open_run(store, namespace):
    """An interrupted move that has no resource."""
    crash_during_move(
        store, SPLIT.model_copy(update={"metadata": SPLIT.metadata.model_copy(update={"namespace": namespace})})
    )


@pytest.fixture
def user_credentials(minio, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)


def is_moved(store):
    return ("Db" in store.read_ids("App"), store.read_ids("Data").get("Store"), store.list_locks_and_markers()) == (
        False,
        "db-1",
        [],
    )


def test_runbook_applies_move_when_there_is_no_leader(store, tenant, operator, runbook, user_credentials):
    steps = runbook("No leader")
    operator.pause()
    try:
        tenant.apply(SPLIT)
        assert list_exit_codes(steps.run_next_step() + steps.run_next_step()) == [0, 0, 0]
        assert is_moved(store)
        expected_etags = store.list_etags()
    finally:
        operator.resume()
    tenant.wait_for_reason(SPLIT, "Applied")
    assert store.list_etags() == expected_etags


def test_runbook_resumes_run_when_it_stays_open(store, open_run, runbook):
    history, resume = runbook("A run stays open").run_next_step()
    assert "Open" in history.text
    assert resume.code == 0
    assert is_moved(store)


def test_runbook_resumes_run_when_cluster_is_lost(
    store, open_run, runbook, user_credentials, monkeypatch, tmp_path, namespace
):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "gone"))
    save_manifests(
        tmp_path / "store.yaml", create_store_manifest(store) | {"metadata": {"name": "prod", "namespace": namespace}}
    )
    assert list_exit_codes(runbook("The cluster is lost").run_next_step()) == [0, 0]
    assert is_moved(store)


def test_runbook_shows_cause_when_storage_fails(store, tenant, runbook):
    broken = create_store_manifest(store)
    broken["spec"]["s3"]["bucket"] = "no-such-bucket"
    tenant.apply(broken)
    tenant.wait_for_reason(broken, "BucketNotFound")
    stores, history = runbook("Storage errors").run_next_step()
    assert "no-such-bucket" in stores.text
    assert (history.code, history.text.partition(":")[0]) == (1, "BucketNotFound")


def test_runbook_retries_run_when_it_is_stalled(store, tenant, runbook):
    store.update("Data", lambda state: state["resources"].update(Store=create_record("stranger")))
    tenant.apply(SPLIT)
    tenant.wait_for_finished(SPLIT)
    steps = runbook("A resource is stalled")
    listing, status = steps.run_next_step()
    assert "DestinationOccupied" in listing.text
    assert (status.code, "stranger" in status.text) == (1, True)
    store.update("Data", lambda state: state["resources"].pop("Store"))
    steps.run_next_step()
    tenant.wait_for_reason(SPLIT, "Applied")


def test_runbook_shows_holder_when_run_waits_for_lock(store, tenant, runbook):
    store.lock("Data")
    tenant.apply(SPLIT)
    tenant.wait_for_reason(SPLIT, "LockHeld")
    (status,) = runbook("A run is waiting on a lock").run_next_step()
    assert status.code == 1
    assert "held by ana@build-7:4242" in status.text
    store.force_unlock("Data")
    tenant.wait_for_reason(SPLIT, "Applied")


def test_runbook_approves_plan_when_approval_is_manual(store, tenant, runbook):
    manual = serialize_manifest(SPLIT)
    manual["spec"]["approval"] = "Manual"
    tenant.apply(manual)
    tenant.wait_for_finished(manual)
    store.deploy_resource("App", "Unrelated")
    assert list_exit_codes(runbook("Approve a plan").run_next_step()) == [0]
    assert is_moved(store)


def test_runbook_undoes_refactor_when_resource_is_deleted(store, tenant, runbook):
    original = store.list_tracked_ids()
    tenant.assert_applied(SPLIT)
    tenant.delete(SPLIT)
    store.deploy_resource("Data", "Later")
    assert list_exit_codes(runbook("Undo a refactor").run_next_step()) == [0, 0]
    assert store.list_tracked_ids() == original | {("Data", "Later"): "Data-Later"}


def test_runbook_undoes_refactor_when_manifest_is_in_git(store, tenant, runbook):
    original = store.list_tracked_ids()
    tenant.assert_applied(SPLIT)
    assert list_exit_codes(runbook("Undo a refactor in Git").run_next_step()) == [0, 0, 0]
    tenant.apply(SPLIT)
    tenant.wait_for_reason(SPLIT, "Undone")
    assert store.list_tracked_ids() == original


def test_runbook_restores_state_when_given_version(store, tenant, runbook):
    original = store.list_tracked_ids()
    store.deploy_resource("App", "Mistake")
    steps = runbook("Restore an earlier state")
    (history,) = steps.run_next_step()
    (version,) = (row[1] for row in split_rows(history.text) if row[2:3] == ["5"])
    (approve,) = steps.run_next_step(VERSION=version)
    assert (approve.code, "Mistake" in approve.text) == (0, True)
    assert store.list_tracked_ids() == original


def test_runbook_abandons_and_undoes_run_when_it_cannot_finish(store, open_run, tenant, runbook):
    store.force_unlock()
    store.update("Data", lambda state: state["resources"].update(Store=create_record("stranger")))
    tenant.apply(SPLIT)
    tenant.wait_for_reason(SPLIT, "Diverged")
    steps = runbook("A run cannot finish")
    (abandon,) = steps.run_next_step()
    assert (abandon.code, "stranger" in abandon.text, store.list_locks_and_markers()) == (0, True, [])
    assert run_cli("status", "split-data").err.splitlines()[-1].startswith("Abandoned")
    (undo,) = steps.run_next_step()
    assert undo.code == 0, undo.text
    assert (store.read_ids("App")["Db"], store.read_ids("Data")["Store"]) == ("db-1", "stranger")
    tenant.wait_for_reason(SPLIT, "Undone")
    assert "pendingMovesOut" not in json.dumps(store.load("App"))


def test_runbook_reverts_resources_when_deploy_failed(store, tenant, runbook, minio, moto):
    records = {"Jobs": create_queue(moto), "Seed": create_resource("Custom::Seed", "seed-1")}
    failed = FailedDeployFixture(
        minio, moto, records, create_segment(*map(create_creation_entry, records, records.values()))
    )
    tenant.register_store(failed, deployCredentials={"secretRef": {"name": "aws"}})
    steps = runbook("Revert a failed deploy")
    assert list_exit_codes(steps.run_next_step()) == [2]
    assert list_existing_queues(moto, records["Jobs"]) == [False]

    later = create_queue(moto)
    failed.update("Shop", lambda state: state["resources"].update(Later=later))
    failed.save("Shop", create_journal(create_segment(create_creation_entry("Later", later))), JOURNAL)
    assert list_exit_codes(steps.run_next_step(App="Shop")) == [0]
    assert list_existing_queues(moto, later) == [False]
