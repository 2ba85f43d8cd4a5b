from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from tests.helpers import fault_injection
from tests.helpers.alchemy import (
    APP,
    DATA,
    OUTPUT,
    RENAME,
    AlchemyStore,
    DeployResult,
    create_row,
    create_sample_store,
    derive_instance_id,
)
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

FQNS = ["Store/Key", "Store/Db", "Queue", "Legacy", "Api"]


@st.composite
def draw_refactors(draw):
    """Each row is kept, forgotten, renamed, moved, or given the id that the previous row vacated."""
    forget, moves, vacated = [], [], None
    for fqn in draw(st.permutations(FQNS)):
        action = draw(st.sampled_from(["rename", "move", "shift", "forget", *(["keep"] if forget or moves else [])]))
        if action == "forget":
            forget.append(fqn)
        elif action == "move":
            moves.append(create_move(fqn, toStack=DATA))
        elif action != "keep":
            moves.append(create_move(fqn, vacated if action == "shift" and vacated else f"New/{fqn}"))
        vacated = None if action == "keep" else fqn
    return create_refactor(stack=APP, forget=forget, moves=moves)


@settings(max_examples=8)
@given(
    draw_refactors(), st.lists(st.tuples(st.sampled_from([APP, DATA]), st.sampled_from(["X", "Other/Y"])), max_size=2)
)
def test_undo_keeps_later_deploys(minio, request_, deploys):
    """No deploy adds to a namespace that the run created: such a row would go back with it."""
    assert_undo_keeps_later_deploys(lambda: create_sample_store(minio), request_, deploys)


def test_undo_retags_resource_when_rename_was_deployed(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue")]})
    store.assert_applied(RENAME)
    store.deploy_program(APP, ["Jobs"])
    store.assert_applied(create_undo())
    assert store.read_ids() == {"Queue": derive_instance_id("Queue")}
    assert store.preview_deploy(APP, ["Queue"]) == DeployResult(updated=["Queue"])
    assert store.preview_deploy(APP, ["Jobs"]).deleted == []


def test_undo_is_refused_when_resource_was_replaced(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue")]})
    store.assert_applied(RENAME)
    store.save(APP, create_row("Jobs"))
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, derive_instance_id("Jobs"))


def create_restore(name="back"):
    """Return a restore to the current time."""
    return create_rollback(name, restore={"stack": APP, "before": datetime.now(UTC).isoformat()})


def test_restore_replaces_rows_and_output_and_can_be_undone(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue"), create_row("Lost"), create_row("Gone")]})
    store.put(f"{APP}/{OUTPUT}", b'"first"')
    store.delete(f"{APP}/Gone.json")
    earlier, request = store.read_contents(), create_restore()
    store.delete(f"{APP}/Lost.json")
    store.save(APP, create_row("Queue", status="updating", old=create_row("Queue")))
    store.put(f"{APP}/{OUTPUT}", b'"second"')
    store.deploy_resource(APP, "Later")
    later = store.read_contents()
    plan = store.assert_applied(request).plan
    assert {(str(change.before), str(change.after)) for change in plan.changes} == {
        ("Later in shop/prod", "None"),
        ("None", "Lost in shop/prod"),
    }
    assert (store.read_contents(), read_output(store)) == (earlier, '"first"')
    store.assert_applied(create_undo("back"))
    assert (store.read_contents(), read_output(store)) == (later, '"second"')


def read_output(store):
    return store.get(f"{APP}/{OUTPUT}").decode().strip()


def test_restore_retags_resource_when_rename_was_deployed(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue")]})
    request, again = create_restore(), create_restore("again")
    store.assert_applied(RENAME)
    store.deploy_program(APP, ["Jobs"])
    deployed = store.read_contents()
    store.assert_applied(request)
    assert store.preview_deploy(APP, ["Queue"]) == DeployResult(updated=["Queue"])
    assert store.assert_applied(again).plan.skipped
    store.assert_applied(create_undo("back"))
    assert store.read_contents() == deployed


def test_restore_is_refused_when_target_is_not_complete_state(minio):
    too_early = create_restore()
    store = AlchemyStore(
        minio, {APP: [create_row("Queue"), create_row("Twin", instanceId=derive_instance_id("Queue"))]}
    )
    with_duplicate = create_restore()
    store.delete(f"{APP}/Twin.json")
    with fault_injection.inject_crash(fault_injection.match_request("PUT", "/Jobs.json"), after=True):
        store.apply(RENAME)
    during_run = create_restore()
    store.assert_applied(RENAME)
    store.assert_rejected(too_early, Reason.VERSION_NOT_FOUND, "no state from before")
    store.assert_rejected(with_duplicate, Reason.UNSAFE_MOVE, "Queue, Twin")
    store.assert_rejected(during_run, Reason.VERSION_NOT_FOUND, "had not finished editing")
    newest, *_ = store.create_state_set().primary_backend.history.list_versions(APP)
    store.assert_rejected(
        create_rollback(restore={"stack": APP, "versionId": newest.id}), Reason.INVALID_SPEC, "`before`"
    )
