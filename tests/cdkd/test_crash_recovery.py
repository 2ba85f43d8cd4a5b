"""Crash recovery of refactors. tests/executor/test_crash_recovery.py covers undo, restore and stale workers."""

from tests.helpers import crash_scenarios
from tests.helpers.cdkd import RENAME, SPLIT, create_sample_store

CREATE_TOKENS = {"ledgerVersion": 1, "nonce": "first", "sent": {"Db": {"token": "t"}}}


@crash_scenarios.parametrize_faults
def test_rename_completes_when_resumed_after_any_crash_without_versioning(minio, fault):
    crash_scenarios.assert_recovers_from_every_crash(
        lambda: (create_sample_store(minio, versioned=False, compare_guards=True), RENAME), fault
    )


@crash_scenarios.parametrize_faults
def test_move_completes_when_resumed_after_any_crash(minio, fault):
    def create_scenario():
        store = create_sample_store(minio, compare_guards=True)
        store.save("App", CREATE_TOKENS, "create-tokens.json")
        return store, SPLIT

    crash_scenarios.assert_recovers_from_every_crash(create_scenario, fault)
