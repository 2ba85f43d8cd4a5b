"""Destroy guards, checked with a model of `pulumi up` that follows the engine's source."""

import copy
import json

import pytest

from stateshift.api.reasons import Reason
from stateshift.jobs.runner import get_run_id
from tests.helpers.pulumi import APP, BUCKET, DATA, QUEUE, Program, PulumiStore, strip_guard
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo

BOX, BUCKET_V2 = "x:index:Box", "aws:s3/bucketV2:BucketV2"
POSITION = "project:///index.ts#12,3"
FILES = {"type": BUCKET, "name": "files"}
RETYPE = {"key": "files", "from": FILES, "type": BUCKET_V2}
SIDECAR = {"key": "acl", "splitFrom": "files", "type": "aws:s3/acl:Acl", "name": "acl"}
RESTRUCTURE = create_refactor(stack=APP, restructure=[{"root": FILES, "resources": [RETYPE, SIDECAR]}])
RENAME = create_refactor(stack=APP, moves=[create_move("files", "site")])


def create_program(**bucket_fields):
    program = Program()
    program.add_component(BOX, "box")
    program.add_resource(BUCKET, "files", sourcePosition=POSITION, **bucket_fields)
    program.add_resource(QUEUE, "jobs")
    return program


def create_store(minio, **bucket_fields):
    return PulumiStore(minio, create_program(**bucket_fields), Program(DATA))


def get_matching_program(store, stack=APP):
    return [strip_guard(resource) for resource in store.load(stack)["checkpoint"]["latest"]["resources"]]


def list_guarded_names(plan):
    return [change.after.address.split("::")[-1] for change in plan.guarded_changes]


@pytest.mark.parametrize(
    ("request_", "stack", "expected_names"),
    [
        (RENAME, APP, ["site"]),
        (create_refactor(stack=APP, moves=[create_move("files", toParent="box")]), APP, ["files"]),
        (create_refactor(stack=APP, moves=[create_move("files", toStack=DATA)]), DATA, ["files"]),
        (RESTRUCTURE, APP, ["files", "acl"]),
    ],
    ids=["rename", "reparent", "cross-stack", "restructure"],
)
def test_guard_blocks_only_mismatched_program_when_run_or_undo_changes_urn(minio, request_, stack, expected_names):
    store = create_store(minio)
    old_programs = {name: get_matching_program(store, name) for name in (APP, DATA)}
    plan = store.assert_applied(request_).plan
    new_programs = {name: get_matching_program(store, name) for name in (APP, DATA)}
    assert list_guarded_names(plan) == store.list_protected(stack) == expected_names
    assert "`stateshift unguard default/split`" in plan.side_effects[-1]
    assert store.run_program(stack, old_programs[stack]) == (
        [change.after.address for change in plan.guarded_changes],
        [],
    )
    assert store.apply(request_).is_deployed is False

    assert store.run_program(stack, new_programs[stack]) == ([], [])
    assert store.apply(request_).is_deployed is True

    store.assert_applied(create_undo())
    assert store.run_program(APP, new_programs[APP]) == ([old_programs[APP][3]["urn"]], [])
    assert store.run_program(APP, old_programs[APP]) == ([], [])
    assert store.list_protected(APP) == store.list_protected(DATA) == []


def test_guard_blocks_matching_program_when_to_is_mistyped(minio):
    store = create_store(minio)
    new_program = json.loads(json.dumps(get_matching_program(store)).replace("::files", "::site"))
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("files", "stie")]))
    assert store.run_program(APP, new_program) == ([store.find_resource(APP, "stie")["urn"]], [])


def test_undo_guards_entry_when_it_was_forgotten_while_guarded(minio):
    store = create_store(minio)
    store.assert_applied(RENAME)
    store.assert_applied(create_refactor("drop", stack=APP, forget=["site"]))
    new_program = get_matching_program(store)
    store.assert_applied(create_undo("drop"))
    assert store.run_program(APP, new_program) == ([store.find_resource(APP, "site")["urn"]], [])


@pytest.mark.parametrize("request_", [RENAME, RESTRUCTURE], ids=["rename", "restructure"])
def test_run_neither_records_nor_removes_protect_when_user_set_it_before(minio, request_):
    store = create_store(minio, protect=True)
    assert store.assert_applied(request_).plan.guarded_changes == []
    assert store.assert_applied(create_undo()).plan.guarded_changes == []
    assert store.find_resource(APP, "files") == create_program(protect=True).resources[3]


def test_later_runs_keep_protect_when_first_matching_deploy_sets_it(minio):
    store = create_store(minio)
    store.assert_applied(RENAME)
    new_program = get_matching_program(store)
    new_program[3]["protect"] = True
    store.run_program(APP, new_program)
    assert store.apply(RENAME).is_deployed is True
    store.create_runner().unguard("prod", get_run_id(RENAME))
    store.assert_rejected(create_refactor("drop", stack=APP, forget=["site"]), Reason.UNSAFE_MOVE, "protected")
    store.assert_applied(create_rollback(undo={"name": "split"}, guard=False))
    assert store.find_resource(APP, "files") == create_program(protect=True).resources[3]


def test_unguard_restores_entry_when_guard_is_that_runs(minio):
    store = create_store(minio)
    other_request = create_refactor("other", stack=APP, moves=[create_move("jobs", "tasks")])
    store.assert_applied(RENAME)
    store.assert_applied(other_request)
    store.create_runner().unguard("prod", get_run_id(RENAME))
    assert store.list_protected(APP) == ["tasks"]
    assert store.find_resource(APP, "site")["sourcePosition"] == POSITION


def test_move_writes_no_guard_and_removes_earlier_one_when_guard_is_false(minio):
    store = create_store(minio)
    store.assert_applied(RENAME)
    store.assert_applied(
        create_refactor(
            "later", stack=APP, moves=[create_move("site", "www", guard=False), create_move("jobs", "tasks")]
        )
    )
    assert store.list_protected(APP) == ["tasks"]
    assert store.find_resource(APP, "www")["sourcePosition"] == POSITION


def test_restructure_does_not_inherit_earlier_guard_as_user_protect_when_splitting(minio):
    store = create_store(minio)
    store.assert_applied(create_refactor("first", stack=APP, moves=[create_move("files", toParent="box")]))
    store.assert_applied(create_refactor(stack=APP, restructure=RESTRUCTURE.spec.restructure, guard=False))
    assert store.list_protected(APP) == []


def test_restructure_keeps_earlier_guard_when_urn_stays(minio):
    store = create_store(minio)
    first_request = create_refactor("first", stack=APP, moves=[create_move("files", toParent="box")])
    store.assert_applied(first_request)
    entry = {"key": "files", "from": FILES, "edits": [{"remove": "/note"}]}
    assert store.assert_applied(
        create_refactor(stack=APP, restructure=[{"root": FILES, "resources": [entry]}])
    ).plan.changes
    assert store.apply(first_request).active_guard_count == 1


def test_move_leaves_entry_unguarded_when_matching_program_may_drop_it(minio):
    program = Program()
    box = program.add_component(BOX, "box")
    owner = program.add_resource(BUCKET, "owner", box)
    program.add_resource(QUEUE, "view", owner, viewOf=owner["urn"])
    program.add_resource(QUEUE, "read", box, external=True)
    program.add_resource(QUEUE, "deleted", box, pendingReplacement=True)
    store = PulumiStore(minio, program, Program(DATA, empty=True))
    moves = [create_move("default", "default_7_0_0"), create_move("box", toStack=DATA)]
    plan = store.assert_applied(create_refactor(stack=APP, moves=moves)).plan
    assert list_guarded_names(plan) == store.list_protected(DATA) == ["box", "owner"]
    assert store.list_protected(APP) == []
    (warning,) = plan.warnings
    assert f"a copy of their provider: {BUCKET}::owner." in warning


def test_plan_names_resources_when_guard_cannot_stop_old_program(minio):
    program = Program()
    program.add_resource(QUEUE, "blue")
    program.add_resource(QUEUE, "green")
    program.add_resource(BUCKET, "files", resourceHooks={"BeforeDelete": ["empty"]})
    moves = [
        create_move("blue", "spare"),
        create_move("green", "blue"),
        create_move("spare", "green"),
        create_move("files", "site"),
    ]
    swap_warning, hook_warning = (
        PulumiStore(minio, program).assert_applied(create_refactor(stack=APP, moves=moves)).plan.warnings
    )
    assert f"{QUEUE}::green, {QUEUE}::blue." in swap_warning
    assert f"{BUCKET}::site." in hook_warning


def test_move_guards_retained_entry_when_it_drops_duplicate(minio):
    program = Program()
    for name in ("files", "site"):
        program.add_resource(BUCKET, name, id="files", outputs={"arn": "arn:aws:s3:::files"})
    store = PulumiStore(minio, program)
    old_program = copy.deepcopy(program.resources[:3])
    assert list_guarded_names(store.assert_applied(RENAME).plan) == ["site"]
    assert store.run_program(APP, old_program) == ([program.resources[3]["urn"]], [])


def test_restore_brings_back_removable_guard_when_version_had_one(minio):
    store = create_store(minio)
    store.assert_applied(RENAME)
    version_id = store.save(APP, store.load(APP))["VersionId"]
    store.run_program(APP, get_matching_program(store))
    store.assert_applied(create_rollback(restore={"stack": APP, "versionId": version_id}))
    assert store.list_protected(APP) == ["site"]
    store.create_runner().unguard("prod", get_run_id(RENAME))
    assert store.list_protected(APP) == []
