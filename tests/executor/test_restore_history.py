"""A restore and the runs around the restored version, whichever store recorded them."""

import time
from datetime import UTC, datetime

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.result import get_change_action
from tests.helpers import alchemy, cdkd, fault_injection, pulumi, terraform
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import APP, DATA, MOVE, RENAME, TerraformStore, create_password


def get_version(store, stack=APP):
    return store.server.s3.head_object(Bucket=store.bucket, Key=f"{store.prefix}/{stack}")["VersionId"]


def create_restore(version_id, name="back", stack=APP, store="prod"):
    return create_rollback(name, storeRef={"name": store}, restore={"stack": stack, "versionId": version_id})


def get_reason(store, request):
    return store.create_runner().get_status(request).reason


def get_names(runs):
    return [run.name for run in runs]


def get_time_between_writes():
    time.sleep(0.002)  # MinIO lists times in milliseconds.
    now = datetime.now(UTC)
    time.sleep(0.002)
    return now


def add_store(store, name, prefix, **spec):
    store.specs[name] = store.specs["prod"] | {"s3": store.specs["prod"]["s3"] | {"prefix": prefix}} | spec


@pytest.fixture
def store(minio):
    return terraform.create_sample_store(minio)


@pytest.mark.parametrize("tool", [terraform, cdkd, pulumi, alchemy], ids=lambda tool: tool.__name__.split(".")[-1])
def test_restore_marks_run_undone_until_later_version_is_restored(minio, tool):
    store, stack = tool.create_sample_store(minio), tool.RENAME.spec.stack
    before_run = get_time_between_writes()
    store.assert_applied(tool.RENAME)
    after_run = get_time_between_writes()

    plan = store.assert_applied(create_rollback(restore={"stack": stack, "before": before_run})).plan
    assert (get_names(plan.reverts), "StateRefactor default/split" in plan.side_effects[1]) == (["split"], True)
    store.assert_rejected(tool.RENAME, Reason.UNDONE, "StateRollback default/back")

    plan = store.assert_applied(create_rollback("forward", restore={"stack": stack, "before": after_run})).plan
    assert (get_names(plan.reverts), get_names(plan.reinstates)) == (["back"], ["split"])
    assert get_reason(store, tool.RENAME) is Reason.APPLIED


@pytest.mark.parametrize("spec", [{}, {"forget": ["terraform_data.legacy"]}], ids=["version", "copy"])
def test_restore_reverts_only_later_runs_when_version_is_between_two(store, spec):
    store.assert_applied(
        create_refactor("first", stack=APP, moves=[create_move("terraform_data.fn", "terraform_data.a")], **spec)
    )
    version_id = get_version(store)
    store.deploy_resource(APP, "later")
    store.assert_applied(
        create_refactor("second", stack=APP, moves=[create_move("terraform_data.a", "terraform_data.b")])
    )
    store.assert_applied(
        create_refactor("elsewhere", stack=DATA, moves=[create_move("terraform_data.logs", "terraform_data.c")])
    )
    assert get_names(store.assert_applied(create_restore(version_id)).plan.reverts) == ["second"]


def test_run_stays_undone_when_restored_version_follows_earlier_restore(store):
    initial_version_id = get_version(store)
    store.assert_applied(RENAME)
    store.assert_applied(create_restore(initial_version_id))
    version_id = get_version(store)
    store.deploy_resource(APP, "later")
    plan = store.assert_applied(create_restore(version_id, "again")).plan
    assert (plan.reverts, plan.reinstates, get_reason(store, RENAME)) == ((), (), Reason.UNDONE)


def test_restore_reinstates_run_when_version_precedes_its_undo(store):
    store.assert_applied(RENAME)
    version_id = get_version(store)
    store.assert_applied(create_undo())
    store.assert_applied(create_restore(version_id))
    assert (get_reason(store, RENAME), get_reason(store, create_undo())) == (Reason.APPLIED, Reason.UNDONE)


def test_undo_stays_applied_when_version_precedes_its_run(store):
    version_id = get_version(store)
    store.assert_applied(RENAME)
    store.assert_applied(create_undo())
    store.deploy_resource(APP, "later")
    store.assert_applied(create_restore(version_id))
    assert (get_reason(store, RENAME), get_reason(store, create_undo())) == (Reason.UNDONE, Reason.APPLIED)


@pytest.mark.parametrize("order", [("app", "data"), ("data", "app")])
def test_run_is_ready_again_only_when_restores_of_all_its_stacks_are_undone(store, order):
    version_ids = {stack: get_version(store, stack) for stack in (APP, DATA)}
    moves = [*RENAME.spec.moves, create_move("terraform_data.logs", "terraform_data.c", fromStack=DATA, toStack=DATA)]
    request = create_refactor(stack=APP, moves=moves)
    store.assert_applied(request)
    store.assert_applied(create_restore(version_ids[APP], "app"))
    store.assert_applied(create_restore(version_ids[DATA], "data", DATA))
    store.assert_applied(create_undo(order[0]))
    assert get_reason(store, request) is Reason.UNDONE
    store.assert_applied(create_undo(order[1]))
    assert get_reason(store, request) is Reason.APPLIED


@pytest.mark.parametrize("is_undo", [False, True], ids=["restore", "undo of restore"])
def test_run_is_never_ready_on_restored_state_when_worker_crashes_at_any_write(minio, is_undo):
    def prepare():
        store = terraform.create_sample_store(minio)
        request = create_restore(get_version(store))
        store.assert_applied(RENAME)
        if is_undo:
            store.assert_applied(request)
        return store, create_undo("back") if is_undo else request

    store, request = prepare()
    with fault_injection.record_requests() as requests:
        store.assert_applied(request)
    for write in (item for item in requests if item.is_write):
        store, request = prepare()
        with fault_injection.inject_crash(fault_injection.match_index(write.index), after=True):
            store.apply(request, approve=True)
        if "terraform_data.queue" in store.read_ids(APP):
            assert store.read_records()[0].undone_by, write
        store.assert_applied(request)
        assert get_reason(store, RENAME) is (Reason.APPLIED if is_undo else Reason.UNDONE), write


@pytest.fixture
def exporting_store(store):
    """`db` has moved to the store `data`. Returns the version of each state from before that."""
    target = TerraformStore(store.server, {DATA: []})
    add_store(store, "data", target.prefix)
    store.specs["prod"]["exportTo"] = ["data"]
    version_ids = get_version(store), get_version(target, DATA)
    request = create_refactor(
        stack=APP, moves=[create_move("terraform_data.db", toStack=DATA, toStoreRef={"name": "data"})]
    )
    store.assert_applied(request)
    return request, target, *version_ids


def test_restore_marks_run_of_exporting_store_when_object_was_moved_in(store, exporting_store):
    request, _, app_version_id, data_version_id = exporting_store
    store.assert_rejected(create_restore(app_version_id), Reason.UNSAFE_MOVE, "db-1", "store data")
    plan = store.assert_applied(create_restore(data_version_id, stack=DATA, store="data")).plan
    assert (get_names(plan.reverts), "no state tracks it" in plan.warnings[0]) == (["split"], True)
    assert get_reason(store, request) is Reason.UNDONE
    store.assert_applied(create_restore(app_version_id, "source"))
    assert "terraform_data.db" in store.read_ids(APP)


def test_restore_is_refused_when_undo_in_exporting_store_moved_object_back(store, exporting_store):
    version_id = get_version(exporting_store[1], DATA)
    store.assert_applied(create_undo())
    store.assert_rejected(
        create_restore(version_id, stack=DATA, store="data"), Reason.UNSAFE_MOVE, "db-1", "undo-split"
    )


def test_restore_needs_approval_when_related_store_cannot_be_read(store):
    add_store(store, "data", "data")
    store.specs["data"]["s3"]["bucket"] = "no-such-bucket"
    store.specs["prod"]["exportTo"] = ["data"]
    version_id = get_version(store)
    store.deploy_resource(APP, "later")
    result = store.apply(create_rollback(restore={"stack": APP, "versionId": version_id}, approval="Auto"))
    assert (result.reason, "no-such-bucket" in result.message) == (Reason.AWAITING_APPROVAL, True)


@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "undeclared"])
@pytest.mark.parametrize("is_wider", [True, False], ids=["wider", "narrower"])
def test_restore_sees_runs_of_other_store_when_prefixes_overlap(minio, is_wider, is_declared):
    store = TerraformStore(minio)
    store.prefix += "/team"
    store.save_stacks({APP: [terraform.create_keyed_resource("db", 0)], DATA: []})
    parent = store.prefix.removesuffix("/team")
    add_store(store, "other", parent if is_wider else store.prefix)
    add_store(store, "prod", store.prefix if is_wider else parent)
    run_directory, restore_directory = ("", "team/") if is_wider else ("team/", "")
    version_ids = {stack: get_version(store, stack) for stack in (APP, DATA)}
    request = create_refactor(
        stack=run_directory + APP, moves=[create_move("terraform_data.db", toStack=run_directory + DATA)]
    )
    store.assert_applied(request)
    specs = dict(store.specs)
    if not is_declared:
        del store.specs["prod"]

    source_restore = create_restore(version_ids[APP], stack=restore_directory + APP, store="other")
    assert store.apply(source_restore, approve=True).reason is Reason.UNSAFE_MOVE
    store.assert_applied(create_restore(version_ids[DATA], stack=restore_directory + DATA, store="other"))
    store.specs = specs
    assert get_reason(store, request) is Reason.UNDONE


def test_restore_reads_nothing_outside_prefix_when_store_uses_operator_identity(store):
    store.specs["prod"]["credentials"] = {"operatorIdentity": {}}
    version_id = get_version(store)
    store.assert_applied(MOVE)
    with fault_injection.record_requests() as requests:
        store.assert_rejected(create_restore(version_id), Reason.UNSAFE_MOVE)
    assert [request.path for request in requests if store.prefix not in request.path] == []


@pytest.fixture
def password_store(minio):
    """The password `a` has moved to DATA. Returns the store, and the version of APP from before that."""
    store = TerraformStore(minio, {APP: [create_password("a"), create_password("b")], DATA: []})
    version_id = get_version(store)
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("random_password.a", toStack=DATA)]))
    return store, version_id


@pytest.mark.parametrize("name", ["a", "c"])
def test_restore_is_refused_when_new_object_has_id_of_moved_object(password_store, name):
    store, version_id = password_store
    store.update(APP, lambda document: document["resources"].append(create_password(name, value="new")))
    store.assert_rejected(create_restore(version_id), Reason.UNSAFE_MOVE, "random_password.a")


def test_restore_is_refused_when_another_object_with_same_id_moved_in_later(password_store):
    store, version_id = password_store
    store.update(DATA, lambda document: document["resources"].append(create_password("c")))
    store.assert_applied(create_refactor("in", stack=APP, moves=[create_move("random_password.c", fromStack=DATA)]))
    store.assert_rejected(create_restore(version_id), Reason.UNSAFE_MOVE, "random_password.a")


def test_restore_lists_both_objects_when_password_was_replaced_after_unrelated_move(password_store):
    store, _ = password_store
    version_id = get_version(store)
    store.update(APP, lambda document: document.update(resources=[create_password("b", value="new")]))
    assert list(map(get_change_action, store.assert_applied(create_restore(version_id)).plan.changes)) == [
        "Forget",
        "Add",
    ]
