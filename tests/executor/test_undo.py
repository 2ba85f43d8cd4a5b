import pytest

from stateshift.api.reasons import Reason
from tests.helpers.cdkd import MOVE, RENAME, SPLIT, CdkdStore, create_record, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo


@pytest.fixture
def store(minio):
    return create_sample_store(minio)


@pytest.mark.parametrize("versioned", [True, False])
def test_undo_restores_objects_and_dependencies_when_run_removed_them(minio, versioned):
    store = create_sample_store(minio, versioned=versioned)
    start = store.read_contents()
    store.assert_applied(SPLIT)
    store.assert_applied(create_undo())
    assert store.read_contents() == start


def test_undo_succeeds_when_old_versions_have_expired(store):
    start = store.read_contents()
    store.assert_applied(SPLIT)
    for version in store.server.s3.list_object_versions(Bucket=store.bucket, Prefix=store.prefix)["Versions"]:
        if not version["IsLatest"]:
            store.server.s3.delete_object(Bucket=store.bucket, Key=version["Key"], VersionId=version["VersionId"])
    store.assert_applied(create_undo())
    assert store.read_contents() == start


def test_undo_keeps_update_when_moved_object_was_updated(store):
    store.assert_applied(MOVE)
    store.update("Data", lambda document: document["resources"]["Store"]["properties"].update(Size=2))
    store.assert_applied(create_undo())
    assert store.load("App")["resources"]["Db"]["properties"]["Size"] == 2


def test_undo_is_refused_when_object_was_replaced(store):
    store.assert_applied(MOVE)
    store.deploy_resource("Data", "Store")
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "db-1", "Data-Store")


@pytest.mark.parametrize(("spec", "address"), [(RENAME, "Queue"), (SPLIT, "Legacy")], ids=["renamed", "forgotten"])
def test_undo_is_refused_when_old_address_was_reused(store, spec, address):
    store.assert_applied(spec)
    store.deploy_resource("App", address)
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "has been filled")


def import_forgotten_object(store, **differences):
    entry = store.load("App")["resources"]["Legacy"] | differences
    store.assert_applied(SPLIT)
    store.update("App", lambda document: document["resources"].update(Imported=entry))


def test_undo_is_refused_when_forgotten_object_was_imported_again(store):
    import_forgotten_object(store)
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "tracked again as Imported")
    store.assert_applied(create_refactor("drop", stack="App", forget=["Imported"]))
    store.assert_applied(create_undo())


def test_undo_needs_approval_when_forgotten_object_may_have_been_imported(store):
    import_forgotten_object(store, properties={"Other": 1})
    result = store.apply(create_undo())
    assert (result.reason, "Legacy" in store.read_ids("App")) == (Reason.AWAITING_APPROVAL, False)
    assert "has the type and id of Imported" in result.message
    store.assert_applied(create_undo())


def test_undo_succeeds_when_equal_identity_predates_run(minio):
    store = CdkdStore(minio, {"App": {name: create_record("Default") for name in "ABC"}})
    store.assert_applied(create_refactor(stack="App", forget=["A"], moves=[create_move("B", "Z")]))
    assert store.apply(create_undo()).reason is Reason.APPLIED


def test_undo_warns_when_run_skipped_a_move(store):
    store.assert_applied(create_refactor(stack="App", moves=[create_move("Old", "Queue")]))
    assert "skipped 1 move" in store.assert_applied(create_undo()).plan.warnings[0]


def test_undo_restores_id_when_no_move_could_name_it(minio):
    store = CdkdStore(minio, {"App": {"my-queue": create_record("q")}})
    store.assert_applied(create_refactor(stack="App", moves=[create_move("my-queue", "Queue")]))
    store.assert_applied(create_undo())
    assert store.read_ids("App") == {"my-queue": "q"}


def test_undo_is_refused_when_later_run_moved_object(store):
    start = store.read_contents()
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("next", stack="App", moves=[create_move("WorkQueue", "Jobs")]))
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "Undo the run that has moved the object since")
    store.assert_applied(create_undo("next"))
    store.assert_applied(create_undo())
    assert store.read_contents() == start


def test_refactor_reports_undone_when_applied_after_its_undo(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    store.assert_rejected(RENAME, Reason.UNDONE, "undo-split", "new name")
    store.assert_applied(create_undo())


def test_undo_is_refused_when_run_has_not_committed(store):
    store.assert_rejected(create_undo(), Reason.RUN_NOT_FOUND)


def test_undo_is_refused_when_target_is_undone_or_is_an_undo(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    store.assert_rejected(create_rollback("again", undo={"name": "split"}), Reason.CANNOT_UNDO, "already been undone")
    store.assert_rejected(create_undo("undo-split"), Reason.CANNOT_UNDO, "itself an undo")
