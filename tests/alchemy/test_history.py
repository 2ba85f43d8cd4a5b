"""A restore tells a file that was created later from one whose earlier versions have expired."""

from datetime import UTC, datetime

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.alchemy import APP, DATA, OUTPUT, RENAME, AlchemyStore, create_action_row, create_row
from tests.helpers.store import create_move, create_refactor, create_rollback


def create_restore_to_now():
    return create_rollback(restore={"stack": APP, "before": datetime.now(UTC).isoformat()})


def expire_noncurrent_versions(store, file):
    """Delete what a lifecycle rule would."""
    listing = store.server.s3.list_object_versions(Bucket=store.bucket, Prefix=f"{store.prefix}/{APP}/{file}")
    for version in listing["Versions"] + listing.get("DeleteMarkers", []):
        if not version["IsLatest"]:
            store.server.s3.delete_object(Bucket=store.bucket, Key=version["Key"], VersionId=version["VersionId"])


LATER_WRITES = {
    "updated": ("Queue.json", lambda store: store.save(APP, create_row("Queue", status="updated"))),
    "replaced": ("Queue.json", lambda store: store.save(APP, create_row("Queue", instanceId="0" * 32))),
    "deleted": ("Queue.json", lambda store: store.delete(f"{APP}/Queue.json")),
    "renamed": ("Queue.json", lambda store: store.assert_applied(RENAME)),
    "relinked": ("Key.json", lambda store: store.assert_applied(RENAME)),
    "action": ("Seed.json", lambda store: store.save(APP, create_action_row("Seed") | {"inputHash": "b7"})),
    "output": (OUTPUT, lambda store: store.put(f"{APP}/{OUTPUT}", b'"second"')),
}


@pytest.mark.parametrize(("file", "write"), LATER_WRITES.values(), ids=LATER_WRITES)
def test_restore_is_refused_when_version_of_one_file_has_expired(minio, file, write):
    store = AlchemyStore(
        minio, {APP: [create_row("Key", "Queue"), create_row("Queue"), create_action_row("Seed"), create_row("Logs")]}
    )
    store.put(f"{APP}/{OUTPUT}", b'"first"')
    request = create_restore_to_now()
    write(store)
    expire_noncurrent_versions(store, file)
    store.assert_rejected(request, Reason.VERSION_NOT_FOUND, file, "expired", "`before`")


def test_restore_removes_rows_when_history_shows_their_later_creation(store, deploy):
    deploy({"Db": {"name": "db"}})
    deploy({"Moved": {"name": "moved"}}, DATA)
    expected_ids, request = store.read_ids(), create_restore_to_now()
    program = {"Table": {"name": "db", "renamedFrom": "Db"}, "New": {"name": "new"}, "Adopted": {"name": "adopted"}}
    assert deploy(program, adoptable=["adopted"]) == ["create New", "update Adopted", "update Table"]
    store.assert_applied(create_refactor(stack=DATA, moves=[create_move("Moved", toStack=APP)]))
    store.assert_applied(request)
    assert store.read_ids() == expected_ids
