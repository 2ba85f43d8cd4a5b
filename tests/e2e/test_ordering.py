"""`dependsOn`, and runs whose result depends on their order."""

import pytest

from tests.e2e.invariants import get_conditions
from tests.e2e.tenant import get_ready_message, serialize_manifest
from tests.helpers.cdkd import create_sample_store
from tests.helpers.command import crash_during_move
from tests.helpers.store import create_move, create_refactor, create_rollback
from tests.helpers.terraform import TerraformStore, create_instance, create_lock_body, create_resource


def create_rename(name, source, destination, *dependencies):
    depends_on = [{"name": dependency} for dependency in dependencies]
    return create_refactor(name, stack="App", moves=[create_move(source, destination)], dependsOn=depends_on)


FORWARD = create_rename("forward", "Queue", "Jobs")
REVERSE = create_rename("reverse", "Jobs", "Queue")
ORDERED_REVERSE = create_rename("reverse", "Jobs", "Queue", "forward")


def test_depends_on_holds_run_until_dependency_is_ready_when_dependent_arrives_first(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.create(ORDERED_REVERSE)
    assert "forward" in get_ready_message(tenant.wait_for_reason(ORDERED_REVERSE, "DependencyNotFound"))
    store.lock("App")
    tenant.create(FORWARD)
    assert "Reconciling" in get_conditions(tenant.wait_for_reason(ORDERED_REVERSE, "DependencyNotReady"))

    store.force_unlock("App")

    assert tenant.wait_for_reason(ORDERED_REVERSE, "Applied")["status"]["plan"]["counts"]["changes"] == 1
    tenant.wait_for_reason(FORWARD, "Applied")
    assert store.read_ids("App")["Queue"] == "queue-1"


def test_depends_on_holds_rollback_when_dependency_is_missing(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(FORWARD)
    undo = create_rollback(undo={"name": "forward"}, dependsOn=[{"name": "other", "kind": "StateRefactor"}])
    tenant.create(undo)
    tenant.wait_for_reason(undo, "DependencyNotFound")
    assert "Jobs" in store.read_ids("App")

    tenant.create(create_rename("other", "Db", "Store"))

    tenant.wait_for_reason(undo, "Applied")


def test_depends_on_stalls_cycle_until_one_entry_is_removed(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    runs = [create_rename("a", "Queue", "Jobs", "b"), create_rename("b", "Db", "Store", "c")]
    runs.append(create_rename("c", "Key", "MainKey", "a"))
    tenant.apply(*runs)
    resources = [tenant.wait_for_reason(run, "DependencyCycle") for run in runs]
    assert "a -> b -> c -> a" in get_ready_message(resources[0])
    assert "Stalled" in get_conditions(resources[0])
    assert store.read_records() == []

    tenant.apply(create_rename("c", "Key", "MainKey"))

    tenant.wait_for_reason(runs[0], "Applied")
    assert [record.run.name for record in store.read_records()] == ["c", "b", "a"]


def test_depends_on_uses_record_when_dependency_was_pruned(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(FORWARD)
    tenant.delete(FORWARD)
    tenant.assert_applied(ORDERED_REVERSE)
    assert store.read_ids("App")["Queue"] == "queue-1"


def test_depends_on_is_ignored_when_run_has_committed(tenant, minio):
    store = create_sample_store(minio)
    spec = {"stack": "App", "moves": [create_move("Db", "Store", toStack="Data")]}
    request = create_refactor(**spec)
    metadata = request.metadata.model_copy(update={"namespace": tenant.namespace})
    crash_during_move(store, request.model_copy(update={"metadata": metadata}))
    tenant.register_store(store)

    tenant.assert_applied(create_refactor(**spec, dependsOn=[{"name": "absent"}]))

    assert store.list_locks_and_markers() == []


@pytest.mark.parametrize("runs", [(FORWARD, REVERSE), (REVERSE, FORWARD)], ids=["forward-first", "reverse-first"])
def test_unordered_runs_end_at_original_address_when_applied_together(tenant, minio, runs):
    store = tenant.register_store(create_sample_store(minio))
    for run in runs:
        tenant.create(run)

    reasons = [get_conditions(tenant.wait_for_finished(run))["Ready"]["reason"] for run in (FORWARD, REVERSE)]

    assert reasons in (["Applied", "Applied"], ["Ambiguous", "Applied"])
    assert store.read_ids("App")["Queue"] == "queue-1"


def test_run_stalls_as_ambiguous_until_ordered_when_it_fills_source_of_skipped_move(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(REVERSE)
    tenant.delete(REVERSE)  # The operator must find the skipped move in the record, as after a restart.
    tenant.assert_applied(REVERSE)
    tenant.apply(FORWARD)
    assert "dependsOn: [{name: reverse}]" in get_ready_message(tenant.wait_for_reason(FORWARD, "Ambiguous"))
    assert "Queue" in store.read_ids("App")

    manifest = serialize_manifest(FORWARD)
    manifest["spec"]["dependsOn"] = [{"name": "reverse"}]
    tenant.assert_applied(manifest)

    assert store.read_ids("App")["Jobs"] == "queue-1"


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["module-first", "resource-first"])
def test_second_run_stalls_as_ambiguous_when_module_rename_and_move_into_module_are_unordered(tenant, minio, order):
    resources = [
        create_resource("db", create_instance("db-1"), module="module.old"),
        create_resource("queue", create_instance("queue-1")),
    ]
    store = tenant.register_store(TerraformStore(minio, {"app.tfstate": resources}))
    moves = [
        create_move("module.old", "module.new"),
        create_move("terraform_data.queue", "module.old.terraform_data.queue"),
    ]
    runs = [create_refactor(f"run-{index}", stack="app.tfstate", moves=[moves[index]]) for index in order]
    store.put("app.tfstate.tflock", create_lock_body())  # Both resources exist before either can finish.
    for run in runs:
        tenant.create(run)
    store.delete("app.tfstate.tflock")

    reasons = [get_conditions(tenant.wait_for_finished(run))["Ready"]["reason"] for run in runs]

    assert sorted(reasons) == ["Ambiguous", "Applied"]
