"""Which guard each move gets, and how later runs treat it. `test_guard_matrix` shows what the guards block."""

import json
import re

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.changes import ResourceIdentity, hash_sensitive_id
from stateshift.executor.recovery import abandon_run
from stateshift.tools.terraform.state import TerraformState
from tests.helpers import fault_injection
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    MOVE,
    RENAME,
    TerraformStore,
    create_instance,
    create_keyed_resource,
    create_resource,
    create_sample_store,
    create_state,
)

WEST = 'provider["example.com/hashicorp/aws"].west'


def create_store(minio):
    resources = [
        create_resource("a", create_instance("a-1", "t.n", "t.unused"), type="t", provider=WEST),
        create_keyed_resource("n", 0, 1, type="t", provider=WEST),
        create_resource("r", create_instance("r-1"), module='module.m["x"]', type="t", provider=WEST),
        create_resource(
            "zone", create_instance("zone-1"), module='module.m["x"]', type="t", mode="data", provider=WEST
        ),
    ]
    return TerraformStore(minio, {APP: resources})


def apply_moves(store, *pairs, name="split", **spec):
    return store.assert_applied(create_refactor(name, stack=APP, moves=[create_move(*pair) for pair in pairs], **spec))


def get_guards(store):
    return {label: kind for (_, label), kind in store.list_guards().items()}


def delete_records(store):
    listing = store.server.s3.list_objects_v2(Bucket=store.bucket, Prefix=f"{store.prefix}/_stateshift/runs/")
    for item in listing["Contents"]:
        store.server.s3.delete_object(Bucket=store.bucket, Key=item["Key"])


@pytest.mark.parametrize(
    ("source", "destination", "expected"),
    [
        ("t.a", "t.b", {"t.b": "alias"}),
        ("t.n", "t.b", {"t.b[0]": "alias", "t.b[1]": "alias"}),
        ("t.n[*]", "t.b[*]", {"t.b[0]": "alias", "t.b[1]": "alias"}),
        ("t.n[1]", "t.b", {"t.b": "alias"}),
        ("module.m", "module.k", {'module.k["x"].t.r': "alias"}),
        ("t.a", "t.b[0]", {"t.b[0]": "alias+dependency"}),
        ("t.n[1]", "t.b[1]", {"t.b[1]": "alias+dependency"}),
        ('module.m["x"]', 'module.k["x"]', {'module.k["x"].t.r': "alias+dependency"}),
        ("t.n[1]", "t.n[2]", {"t.n[2]": "dependency"}),
        ('module.m["x"]', "module.m", {"module.m.t.r": "dependency"}),
        ("t.n[1]", "t.unused", {"t.unused": "dependency"}),  # The old code declares it with `count = 0`.
    ],
)
def test_plan_guards_adds_self_dependency_only_when_alias_is_insufficient(minio, source, destination, expected):
    store = create_store(minio)
    plan = apply_moves(store, (source, destination)).plan
    assert get_guards(store) == expected
    (effect,) = plan.side_effects
    assert ("Provider configuration not present" in effect) == ("alias" in str(expected))
    assert ("Self reference" in effect) == ("dependency" in str(expected))
    assert ("with other keys is not blocked" in effect) == ("alias" in expected.values())
    assert "`stateshift unguard split` or set `guard: false`" in effect
    assert all(change.guard.original == WEST for change in plan.guarded_changes if "Alias" in change.guard.kind)


def test_plan_guards_guards_only_other_instances_when_one_move_opts_out(minio):
    store = create_store(minio)
    moves = [create_move("t.n[0]", 't.b["x"]', guard=False), create_move("t.n[1]", 't.b["y"]')]
    store.assert_applied(create_refactor(stack=APP, moves=moves))
    assert get_guards(store) == {'t.b["y"]': "dependency"}


def test_apply_keeps_sibling_guarded_when_one_move_opts_out_after_run(minio):
    store = create_store(minio)
    apply_moves(store, ("t.n[0]", 't.b["x"]'), ("t.n[1]", 't.b["y"]'))
    store.assert_applied(
        create_refactor(
            stack=APP, moves=[create_move("t.n[0]", 't.b["x"]', guard=False), create_move("t.n[1]", 't.b["y"]')]
        )
    )
    assert get_guards(store) == {'t.b["y"]': "dependency"}


@pytest.mark.parametrize("indent", [2, None])
def test_unguard_gives_same_bytes_as_unguarded_run_when_entries_have_both_guards(minio, indent):
    bodies = []
    for guard in (True, False):
        store = create_store(minio)
        separators = None if indent else (",", ":")
        store.save(APP, json.dumps(store.load(APP), indent=indent, separators=separators).encode())
        result = apply_moves(store, ("t.a", "t.b[0]"), ("t.n[1]", "t.n[2]"), ("module.m", "module.k"), guard=guard)
        assert len(get_guards(store)) == (3 if guard else 0)
        assert store.create_runner().unguard("prod", result.run).reason is Reason.APPLIED
        bodies.append(re.sub(rb'"serial": ?\d+', b"", store.read(APP)))
    assert bodies[0] == bodies[1]


def test_unguard_keeps_other_runs_guard_when_both_guard_one_entry(minio):
    store = create_store(minio)
    first = apply_moves(store, ("t.n", "t.b"), name="first")
    apply_moves(store, ('module.m["x"].t.r', "t.b[2]"), name="second")
    store.create_runner().unguard("prod", first.run)
    assert get_guards(store) == {"t.b[2]": "dependency"}


@pytest.mark.parametrize("has_records", [True, False])
def test_later_move_restores_real_provider_and_dependencies_when_source_is_guarded(minio, has_records):
    store = create_store(minio)
    apply_moves(store, ("t.a", "t.b[0]"), name="first")
    if not has_records:
        delete_records(store)

    plan = apply_moves(store, ("t.b[0]", "t.c"), guard=False).plan

    assert plan.removed_dependencies == ()
    expected = create_resource("c", create_instance("a-1", "t.n", "t.unused"), type="t", provider=WEST)
    assert expected in store.load(APP)["resources"]
    assert b"stateshift" not in store.read(APP)


def test_later_move_keeps_guard_on_remaining_instance_when_only_part_of_block_moves(minio):
    store = create_store(minio)
    apply_moves(store, ("t.n[0]", 't.b["x"]'), ("t.n[1]", 't.b["y"]'), name="first")

    plan = apply_moves(store, ('t.b["y"]', "t.c")).plan

    assert plan.removed_dependencies == ()
    assert get_guards(store) == {'t.b["x"]': "alias+dependency", "t.c": "alias"}
    assert store.read_dependencies(APP) == {"t.a": ["t.b", "t.c", "t.unused"]}


def test_later_move_keeps_self_dependency_when_no_deploy_has_confirmed_keys(minio):
    store = create_store(minio)
    apply_moves(store, ("t.a", 't.b["x"]'), name="first")
    apply_moves(store, ("t.b", "t.c"))
    assert get_guards(store) == {'t.c["x"]': "alias+dependency"}


@pytest.mark.parametrize(("type", "expected"), [("t", "alias+dependency"), ("other", "alias")])
def test_rename_adds_self_dependency_only_when_undeployed_run_moved_same_type(minio, type, expected):
    resources = [create_keyed_resource("a", 0, type=type), create_keyed_resource("c", 0, 1, type="t")]
    store = TerraformStore(minio, {APP: resources})
    apply_moves(store, (f"{type}.a", f"{type}.b"), name="first")
    apply_moves(store, ("t.c", "t.a"))
    assert get_guards(store) == {f"{type}.b[0]": "alias", "t.a[0]": expected, "t.a[1]": expected}


def test_status_is_not_deployed_when_later_run_replaced_guard(minio):
    store = create_sample_store(minio)
    store.assert_applied(RENAME)
    apply_moves(store, ("terraform_data.work_queue", "terraform_data.jobs"), name="second")
    assert not store.create_runner().get_status(RENAME).is_deployed


def test_undo_of_forget_writes_only_its_own_guard_when_forgotten_object_was_guarded(minio):
    store = create_store(minio)
    apply_moves(store, ("t.a", "t.b[0]"), name="first")
    store.assert_applied(create_refactor(stack=APP, forget=["t.b"]))
    store.assert_applied(create_undo())
    assert set(re.findall(rb"stateshift_\w+", store.read(APP))) == {b"stateshift_undo_split"}
    assert get_guards(store) == {"t.b[0]": "alias"}


def test_new_run_drops_duplicate_when_abandoned_move_left_guarded_copy(minio):
    store, baseline = create_sample_store(minio), create_sample_store(minio)
    with fault_injection.record_requests() as requests:
        baseline.assert_applied(MOVE)
    destination_write = next(request for request in requests if request.is_write and request.path.endswith(DATA))
    with fault_injection.inject_crash(fault_injection.match_index(destination_write.index), after=True):
        store.apply(MOVE)
    (record,) = store.read_records()
    assert abandon_run(store.create_state_set(), record.run).reason is Reason.ABANDONED
    delete_records(store)

    (change,) = store.assert_applied(create_refactor("again", stack=APP, moves=MOVE.spec.moves)).plan.changes

    assert change.is_duplicate
    assert "terraform_data.db" not in store.read_ids(APP)
    assert store.list_guards() == {(DATA, "terraform_data.store"): "alias"}


def test_restore_returns_guards_of_that_version_when_state_was_guarded(minio):
    store = create_sample_store(minio)
    run = store.assert_applied(RENAME).run
    version = store.deploy_resource(APP, "later")["VersionId"]
    store.create_runner().unguard("prod", run)
    assert store.assert_applied(create_rollback(restore={"stack": APP, "versionId": version})).plan.changes == ()
    assert get_guards(store) == {"terraform_data.work_queue": "alias"}


def test_guard_alias_differs_from_interlock_alias_when_run_has_both(minio):
    """The new code declares the interlock's alias, so a guard with that alias would block nothing."""
    store = TerraformStore(minio)
    store.save(APP, create_state(APP, [create_resource("a", create_instance("a-1"))]))
    apply_moves(store, ("terraform_data.a", "terraform_data.b"), interlock=True)
    assert len({entry["provider"] for entry in store.load(APP)["resources"]}) == 2
    assert get_guards(store) == {"terraform_data.b": "alias"}


def test_guard_adds_no_storage_request_when_no_source_is_guarded(minio):
    request_counts = []
    for guard in (True, False):
        store = create_store(minio)
        with fault_injection.record_requests() as requests:
            apply_moves(store, ("t.a", "t.b[0]"), guard=guard)
        request_counts.append(len(requests))
    assert request_counts[0] == request_counts[1]


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        (ResourceIdentity("aws_sqs_queue", "orders"), True),
        (ResourceIdentity("aws_sqs_queue", hash_sensitive_id("orders")), True),
        (ResourceIdentity("random_bytes"), False),
        (ResourceIdentity("random_password", "none"), False),
        (ResourceIdentity("random_password", hash_sensitive_id("none")), False),
        (ResourceIdentity("random_shuffle", "-"), False),
        (ResourceIdentity("random_integer", "7"), False),
    ],
)
def test_is_distinctive_returns_false_when_unrelated_objects_share_id(identity, expected):
    assert TerraformState("location").is_distinctive(identity) is expected
