"""Ready describes the current states, and not only the run's record."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.result import RunPhase
from stateshift.executor.state_set import ReadCache
from stateshift.jobs.runner import Runner, get_run_id
from tests.helpers import alchemy, cdkd, fault_injection, pulumi, terraform
from tests.helpers.cdkd import MOVE, RENAME, create_record
from tests.helpers.store import SECRET, create_move, create_refactor, create_undo

every_tool = pytest.mark.parametrize("tool", [cdkd, terraform, pulumi, alchemy], ids=lambda tool: tool.__name__[14:])


@pytest.fixture
def store(minio):
    return cdkd.create_sample_store(minio)


def get_reason(store, request):
    return store.create_runner().get_status(request).reason


def read_files(store):
    return {key: store.get(key) for key in store.list_etags()}


def write_files(store, files):
    for key in store.list_etags().keys() - files.keys():
        store.delete(key)
    for key, body in files.items():
        store.put(key, body)


def set_resources(store, stack, **resources):
    """Act as a deploy that creates or replaces these resources, and deletes those set to None."""

    def update(state):
        state["resources"] = {name: value for name, value in (state["resources"] | resources).items() if value}

    store.update(stack, update)


@every_tool
@pytest.mark.parametrize("shape", ["RENAME", "MOVE"])
def test_status_is_drifted_until_repaired_when_old_state_is_put_back(minio, tool, shape):
    store, request = tool.create_sample_store(minio), getattr(tool, shape)
    old_files = read_files(store)
    store.assert_applied(request)
    new_files = read_files(store)

    write_files(store, old_files)
    result = store.create_runner().get_status(request)
    assert (result.phase, result.reason) == (RunPhase.STALLED, Reason.DRIFTED)
    assert "remove this manifest" in result.message
    assert SECRET not in result.message
    store.assert_rejected(request, Reason.DRIFTED)

    write_files(store, new_files)
    assert get_reason(store, request) is Reason.APPLIED


@every_tool
def test_status_is_drifted_when_old_state_is_put_back_after_skipped_move(minio, tool):
    store = tool.create_sample_store(minio)
    old_files = read_files(store)
    store.assert_applied(tool.RENAME)
    second = tool.RENAME.model_copy(update={"metadata": tool.RENAME.metadata.model_copy(update={"name": "second"})})
    assert store.assert_applied(second).plan.skipped
    assert get_reason(store, second) is Reason.APPLIED
    write_files(store, old_files)
    assert get_reason(store, second) is Reason.DRIFTED


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        pytest.param(
            {"WorkQueue": None, "Queue": create_record("queue-2")}, Reason.DRIFTED, id="old code re-created it"
        ),
        pytest.param({"Queue": create_record("queue-1")}, Reason.DRIFTED, id="both addresses hold it"),
        pytest.param(
            {"Queue": create_record("q"), "WorkQueue": create_record("q")},
            Reason.DRIFTED,
            id="both hold its replacement",
        ),
        pytest.param({"WorkQueue": None}, Reason.APPLIED, id="deleted"),
        pytest.param({"WorkQueue": create_record("queue-2")}, Reason.APPLIED, id="replaced"),
        pytest.param({"Queue": create_record("other")}, Reason.APPLIED, id="source reused"),
    ],
)
def test_status_follows_state_when_deploy_changes_renamed_object(store, resources, expected):
    store.assert_applied(RENAME)
    set_resources(store, "App", **resources)
    assert get_reason(store, RENAME) is expected


SHIFT = [create_move("Queue", "Last"), create_move("Db", "Queue")]


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        pytest.param({}, Reason.APPLIED, id="untouched"),
        pytest.param({"Last": None}, Reason.APPLIED, id="last deleted"),
        pytest.param({"Last": None, "Queue": create_record("db-2")}, Reason.APPLIED, id="last deleted, other replaced"),
        pytest.param({"Last": None, "Db": create_record("new")}, Reason.APPLIED, id="last deleted, first reused"),
        pytest.param(
            {"Last": None, "Db": create_record("a"), "Queue": create_record("b")}, Reason.DRIFTED, id="old code"
        ),
    ],
)
def test_status_follows_state_when_deploy_changes_shifted_objects(store, resources, expected):
    request = create_refactor(stack="App", moves=SHIFT, guard=False)
    store.assert_applied(request)
    set_resources(store, "App", **resources)
    assert get_reason(store, request) is expected


def test_status_is_drifted_when_swap_is_reversed(store):
    request = create_refactor(
        stack="App", moves=[create_move("Db", "Spare"), create_move("Queue", "Db"), create_move("Spare", "Queue")]
    )
    old_files = read_files(store)
    store.assert_applied(request)
    assert get_reason(store, request) is Reason.APPLIED
    write_files(store, old_files)
    assert get_reason(store, request) is Reason.DRIFTED


@pytest.mark.parametrize(("physical_id", "expected"), [("legacy-1", Reason.DRIFTED), ("legacy-2", Reason.APPLIED)])
@pytest.mark.parametrize("is_skipped", [False, True])
def test_status_follows_id_when_forgotten_address_is_filled(store, physical_id, expected, is_skipped):
    request = create_refactor(stack="App", forget=[{"address": "Legacy", "id": "legacy-1"}])
    if is_skipped:
        set_resources(store, "App", Legacy=None)
    store.assert_applied(request)
    set_resources(store, "App", Legacy=create_record(physical_id, type="AWS::S3::Bucket"))
    assert get_reason(store, request) is expected


def test_status_is_drifted_when_source_of_optional_move_appears(store):
    request = create_refactor(stack="App", moves=[create_move("Cache", "Store", optional=True)])
    store.assert_applied(request)
    store.deploy_resource("App", "Cache")
    assert get_reason(store, request) is Reason.DRIFTED


def test_status_ignores_shared_id_when_source_is_reused(minio):
    def create_password(name):
        return terraform.create_resource(name, terraform.create_instance("none"), type="random_password")

    store = terraform.TerraformStore(minio, {terraform.APP: [create_password("old")]})
    request = create_refactor(stack=terraform.APP, moves=[create_move("random_password.old", "random_password.new")])
    store.assert_applied(request)
    store.update(terraform.APP, lambda state: state["resources"].append(create_password("old")))
    assert get_reason(store, request) is Reason.APPLIED


def test_status_stays_applied_when_later_runs_and_deploys_reshape_the_stack(store):
    history = [
        RENAME,
        create_refactor("back", stack="App", moves=[create_move("WorkQueue", "Queue")]),
        create_refactor("out", stack="App", moves=[create_move("Queue", toStack="Data")]),
        create_refactor("reuse", stack="App", moves=[create_move("Legacy", "Queue")]),
        create_refactor("drop", stack="Data", forget=["Queue"]),
    ]
    for index, request in enumerate(history):
        store.assert_applied(request)
        store.deploy_resource("App", f"Added{index}")
        assert {get_reason(store, earlier) for earlier in history[: index + 1]} == {Reason.APPLIED}
    store.delete(store.get_state_key("App"))
    assert {get_reason(store, request) for request in history} == {Reason.APPLIED}


def test_status_is_drifted_when_only_later_run_was_undone(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("later", stack="App", moves=[create_move("WorkQueue", "Jobs")]))
    store.assert_applied(create_undo("later"))
    set_resources(store, "App", WorkQueue=None, Queue=create_record("queue-2"))
    assert get_reason(store, RENAME) is Reason.DRIFTED


def test_status_of_undo_is_drifted_when_new_state_is_put_back(store):
    store.assert_applied(RENAME)
    new_files = read_files(store)
    store.assert_applied(create_undo())
    write_files(store, new_files)
    assert (get_reason(store, RENAME), get_reason(store, create_undo())) == (Reason.UNDONE, Reason.DRIFTED)


def test_status_gives_storage_reason_when_state_is_unreadable(store):
    store.assert_applied(RENAME)
    store.save("App", b"{")
    result = store.create_runner().get_status(RENAME)
    assert (result.phase, result.reason, result.is_committed) == (RunPhase.STALLED, Reason.DAMAGED_STATE, True)


def test_status_ignores_unparsable_record_when_looking_for_later_runs(store):
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("back", stack="App", moves=[create_move("WorkQueue", "Queue")]))
    store.put("_stateshift/runs/StateRefactor/default/empty.record", b"")
    assert get_reason(store, RENAME) is Reason.APPLIED


def test_status_reads_state_once_when_runners_share_a_cache(store):
    requests = [
        create_refactor(name.lower(), stack="App", moves=[create_move(name, f"New{name}")])
        for name in ("Db", "Fn", "Key")
    ]
    for request in requests:
        store.assert_applied(request)
    cache = ReadCache()
    with fault_injection.record_requests() as sent:
        assert {Runner(store, cache=cache).get_status(request).reason for request in requests} == {Reason.APPLIED}
    assert sum(request.path.endswith(store.get_state_key("App")) for request in sent) == 1


def test_status_is_wrong_store_when_record_was_copied_to_another_prefix(minio, store):
    store.assert_applied(RENAME)
    other, key = cdkd.create_sample_store(minio), "_stateshift/runs/StateRefactor/default/split.record"
    other.put(key, store.get(key))
    other.assert_rejected(RENAME, Reason.WRONG_STORE, store.prefix, other.prefix)


def test_apply_writes_nothing_until_store_is_restored_when_store_id_differs(minio, store):
    store_id = store.assert_applied(create_refactor("first", stack="App", forget=["Legacy"])).store_id
    with fault_injection.inject_crash(fault_injection.match_request("PUT", store.get_state_key("Data")), after=True):
        store.apply(MOVE)
    other = cdkd.create_sample_store(minio)
    before = other.list_etags()
    results = (
        other.apply(MOVE, store_id=store_id),
        other.create_runner().resume("prod", get_run_id(MOVE), store_id=store_id),
    )
    assert [(result.reason, result.is_open) for result in results] == [(Reason.WRONG_STORE, None)] * 2
    assert (other.list_etags(), other.read_records()) == (before, [])
    assert store.apply(MOVE, store_id=store_id).reason is Reason.APPLIED


def test_move_treats_same_bucket_and_key_as_two_states_when_servers_differ(minio, moto):
    store = terraform.create_sample_store(minio, exportTo=["far"])
    far = terraform.TerraformStore(moto, bucket=moto.create_bucket(store.bucket))
    far.prefix = store.prefix
    far.save_stacks({terraform.APP: []})
    store.specs["far"] = store.specs["prod"] | {"s3": store.specs["prod"]["s3"] | {"endpoint": moto.url}}
    request = create_refactor(
        stack=terraform.APP, interlock=False, moves=[create_move("terraform_data.queue", toStoreRef={"name": "far"})]
    )
    assert store.create_runner().plan(request).reason is Reason.NOT_APPLIED
    store.assert_applied(request)
    assert far.read_ids(terraform.APP) == {"terraform_data.queue": "queue-1"}
    assert get_reason(store, request) is Reason.APPLIED

    store.specs["far"]["s3"]["endpoint"] = minio.url
    store.assert_rejected(request, Reason.WRONG_STORE, "StateStore far")
    store.assert_rejected(create_undo(), Reason.WRONG_STORE, "StateStore far")


def test_move_is_refused_when_two_endpoints_reach_one_state(minio):
    store = terraform.create_sample_store(minio, exportTo=["alias"])
    store.specs["alias"] = store.specs["prod"] | {"s3": store.specs["prod"]["s3"] | {"endpoint": f"{minio.url}/"}}
    moves = [create_move("terraform_data.queue", "terraform_data.jobs", toStoreRef={"name": "alias"})]
    store.assert_rejected(
        create_refactor(stack=terraform.APP, interlock=False, moves=moves), Reason.INVALID_SPEC, "one state"
    )


def test_status_is_drifted_when_object_is_back_at_first_address_of_two_runs(store):
    old_files = read_files(store)
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("later", stack="App", moves=[create_move("WorkQueue", "Jobs")]))
    write_files(store, old_files)
    assert get_reason(store, RENAME) is Reason.DRIFTED


@pytest.mark.parametrize(("is_guard_cleared", "expected"), [(False, Reason.DRIFTED), (True, Reason.APPLIED)])
def test_status_follows_guard_when_deploy_drops_object_and_creates_another(store, is_guard_cleared, expected):
    store.assert_applied(RENAME)
    if is_guard_cleared:
        set_resources(store, "App", WorkQueue=create_record("queue-1"))
    set_resources(store, "App", WorkQueue1234=create_record("queue-2"))
    set_resources(store, "App", WorkQueue=None)
    assert get_reason(store, RENAME) is expected
