"""Crash recovery of undo and restore, for every tool. Each tool's own tests cover its refactors."""

from datetime import UTC, datetime

import pytest

from tests.helpers import alchemy, cdkd, crash_scenarios, pulumi, terraform, terraform_backends
from tests.helpers.store import create_rollback, create_undo

# The executor handles a fault in the same way for every tool, so only cdkd is tested with every kind of fault.
TOOL_FAULTS = [
    *(("cdkd", fault) for fault in crash_scenarios.FAULTS),
    *((tool, "crash after") for tool in ("terraform", "pulumi", "alchemy")),
]


def create_scenario(name, get_server, *, alchemy_versioned=True):
    """Return a new store and a refactor for it. `name` is a tool, or Terraform with another lock than a lock file."""
    match name:
        case "cdkd":
            return cdkd.create_sample_store(get_server("minio")), cdkd.SPLIT
        case "pulumi":
            return pulumi.create_sample_store(get_server("minio")), pulumi.SPLIT
        case "alchemy":  # Each row costs several requests, so this stage is smaller than the sample store's.
            rows = [alchemy.create_row("Key", "Queue"), alchemy.create_row("Queue")]
            return alchemy.AlchemyStore(
                get_server("minio"), {alchemy.APP: rows}, versioned=alchemy_versioned
            ), alchemy.RENAME
        case "terraform":
            store = terraform.create_sample_store(get_server("minio"))
        case "terraform-dynamodb":
            store_class = terraform_backends.DynamoDbStore
            store = terraform.create_sample_store(get_server("minio"), store_class, moto=get_server("moto"))
        case "terraform-kubernetes":
            store = terraform.create_sample_store(get_server("cluster"), terraform_backends.SecretsStore)
    return store, terraform.SPLIT


def compare_guards(store):
    """Make `store.read_contents` include destroy guards. Terraform's guards are asserted in tests/terraform."""
    match store.tool:
        case "cdkd":
            assert not store.compare_guards
            store.compare_guards = True
        case "pulumi":
            assert not store.compares_guards
            store.compares_guards = True
        case "alchemy":
            store.read_contents = store.read_stages


def create_cdkd_restore(minio):
    store = cdkd.create_sample_store(minio)
    version_id = store.save("App", store.load("App"))["VersionId"]
    store.deploy_resource("App", "Later")
    return store, create_rollback(restore={"stack": "App", "versionId": version_id})


def create_terraform_restore(minio):
    store = terraform.create_sample_store(minio)
    version_id = store.deploy_resource(terraform.APP, "earlier")["VersionId"]
    store.deploy_resource(terraform.APP, "later")
    return store, create_rollback(restore={"stack": terraform.APP, "versionId": version_id})


def create_alchemy_restore(minio):
    store = alchemy.AlchemyStore(minio, {alchemy.APP: [alchemy.create_row("A", "B"), alchemy.create_row("B")]})
    request = create_rollback(restore={"stack": alchemy.APP, "before": datetime.now(UTC).isoformat()})
    store.delete(f"{alchemy.APP}/A.json")
    store.deploy_resource(alchemy.APP, "Later")
    return store, request


RESTORE_SCENARIOS = {
    "cdkd": create_cdkd_restore,
    "terraform": create_terraform_restore,
    "alchemy": create_alchemy_restore,
}


@pytest.mark.parametrize(("tool", "fault"), TOOL_FAULTS)
def test_undo_completes_when_resumed_after_any_crash(request, tool, fault):
    def create_undo_scenario():
        store, refactor = create_scenario(tool, request.getfixturevalue, alchemy_versioned=False)
        compare_guards(store)
        store.assert_applied(refactor)
        return store, create_undo()

    crash_scenarios.assert_recovers_from_every_crash(create_undo_scenario, fault)


@pytest.mark.parametrize(("tool", "fault"), [case for case in TOOL_FAULTS if case[0] in RESTORE_SCENARIOS])
def test_restore_completes_when_resumed_after_any_crash(minio, tool, fault):
    crash_scenarios.assert_recovers_from_every_crash(lambda: RESTORE_SCENARIOS[tool](minio), fault)


@pytest.mark.parametrize("name", ["cdkd", "terraform-kubernetes", "pulumi", "alchemy"])
def test_undo_restores_initial_state_when_refactor_crashed_after_any_write(request, name):
    crash_scenarios.assert_undoable_after_every_crash(
        lambda: create_scenario(name, request.getfixturevalue, alchemy_versioned=False)
    )


@pytest.mark.parametrize("name", ["cdkd", "terraform-dynamodb", "terraform-kubernetes", "pulumi", "alchemy"])
def test_stale_worker_changes_nothing_when_refactor_was_undone(request, name):
    """For Alchemy this holds although MinIO ignores If-Match on a DELETE."""
    crash_scenarios.assert_tolerates_stale_worker(lambda: create_scenario(name, request.getfixturevalue))
