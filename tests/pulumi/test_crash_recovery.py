"""Crash recovery of refactors. tests/executor/test_crash_recovery.py covers undo for every tool."""

import pytest

from tests.helpers import crash_scenarios
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.pulumi import APP, DATA, SPLIT, TABLE, create_sample_store
from tests.helpers.store import create_refactor

STORE = {"type": "shop:index:Store", "name": "store"}
UNWRAP = {"root": STORE, "resources": [{"key": "t", "from": {"type": TABLE, "name": "table"}, "absorbs": [STORE]}]}
RESTRUCTURE = create_refactor(stack=APP, restructure=[UNWRAP])


def create_store(minio, **options):
    store = create_sample_store(minio, **options)
    store.compares_guards = True
    return store


@crash_scenarios.parametrize_faults
def test_move_completes_when_resumed_after_any_fault(minio, fault):
    crash_scenarios.assert_recovers_from_every_crash(lambda: (create_store(minio), SPLIT), fault)


@pytest.mark.parametrize("fault", ["crash before", "crash after"])
def test_restructure_completes_when_resumed_on_unversioned_bucket(minio, fault):
    options = {"versioned": False, "suffix": ".json.gz"}
    crash_scenarios.assert_recovers_from_every_crash(lambda: (create_store(minio, **options), RESTRUCTURE), fault)


def test_guard_removal_completes_when_resumed_after_any_write(minio):
    def create_scenario():
        store = create_store(minio)
        store.assert_applied(SPLIT)
        return store, SPLIT.model_copy(update={"spec": SPLIT.spec.model_copy(update={"guard": False})})

    crash_scenarios.assert_recovers_from_every_crash(create_scenario, "crash after")


def test_undo_keeps_resources_when_later_deploys_added_them(minio):
    assert_undo_keeps_later_deploys(lambda: create_sample_store(minio), SPLIT, [(APP, "one"), (DATA, "two")])
