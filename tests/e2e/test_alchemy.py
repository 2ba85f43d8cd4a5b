"""Alchemy through kubectl."""

from stateshift.api.reasons import Reason
from tests.e2e.invariants import list_done_steps
from tests.e2e.tenant import create_secret_manifest, get_ready_message
from tests.helpers.alchemy import DATA, AlchemyStore, DeployResult
from tests.helpers.corpus import DATA_DIRECTORY as SAMPLES
from tests.helpers.store import create_move, create_refactor, create_undo

VAULT = "vault/prod"


def create_split_refactor(**extra_fields):
    return create_refactor(
        stack=VAULT, moves=[create_move("Data/Db", "Db", toStack=DATA, **extra_fields)], createStack=True
    )


def test_refactor_moves_encrypted_row_to_new_stage_and_undo_reverts_it_when_name_is_pinned(tenant, minio):
    store = AlchemyStore(minio, passphraseRef={"name": "alchemy", "key": "passphrase"})
    original = store.upload(SAMPLES / "alchemy" / "beta88-sealed").read_contents()
    tenant.apply(create_secret_manifest("alchemy", passphrase="stateshift-test"))
    tenant.register_store(store)

    tenant.apply(create_split_refactor())
    assert "pin: [name]" in get_ready_message(tenant.wait_for_reason(create_split_refactor(), Reason.UNSAFE_MOVE))

    obj = tenant.assert_applied(create_split_refactor(pin=["name"]))
    assert len(list_done_steps(obj)) == 6
    assert obj["status"]["plan"]["counts"]["droppedReferences"] == 3
    assert store.preview_deploy(DATA, ["Db"]) == DeployResult(updated=["Db"])

    tenant.assert_applied(create_undo())
    assert store.read_contents() == original
    assert store.list_locks_and_markers() == []
