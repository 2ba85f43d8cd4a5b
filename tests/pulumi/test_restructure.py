"""N-to-M migrations, their validation and their undo."""

import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from tests.helpers import pulumi_oracle as oracle
from tests.helpers.crash_scenarios import assert_undo_keeps_later_deploys
from tests.helpers.pulumi import APP, BUCKET, QUEUE, Program, PulumiStore, create_resource_reference
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import SECRET, create_refactor, create_undo

BOX, VERSIONING, V2 = "x:index:Box", "aws:s3/versioning:Versioning", "aws:s3/bucketV2:BucketV2"
ROOT = {"type": BOX, "name": "box"}
FILES = {"type": BUCKET, "name": "files"}
SIDECAR = {"type": VERSIONING, "name": "files"}
JOBS = {"type": QUEUE, "name": "jobs"}


def create_program(**sidecar):
    """Return a `box` with a bucket, a sidecar and a queue. `user`, between them, depends on the box and the bucket."""
    app = Program()
    box = app.add_component(BOX, "box")
    inputs = {"size": 1.0, "rule": {"days": 7}, "token": app.create_secret()}
    outputs = inputs | {"__pulumi_raw_state_delta": {}}
    files = app.add_resource(BUCKET, "files", box, inputs=inputs, outputs=outputs, propertyDependencies={"rule": []})
    old = create_resource_reference(box) | {"packageVersion": "1.0.0"}
    app.add_resource(QUEUE, "user", needs=[box, files], outputs={"box": old, "hidden": app.create_secret([old])})
    outputs = {"configuration": [{"status": "Enabled"}], "none": []}
    app.add_resource(VERSIONING, "files", box, **{"id": files["id"], "needs": [files], "outputs": outputs} | sidecar)
    app.add_resource(QUEUE, "jobs", box)
    return app


def create_entry(source=FILES, key="files", **fields):
    return {"key": key, **({"from": source} if source else {}), **fields}


def create_step(*entries, root=ROOT):
    return {"root": root, "resources": list(entries)}


def create_restructure(*steps, name="split"):
    return create_refactor(name, stack=APP, restructure=list(steps))


def create_edit_request(*edits, **fields):
    return create_restructure(create_step(create_entry(edits=list(edits), **fields)))


STATUS = {"set": "/versioning", "copy": "/outputs/configuration", "source": SIDECAR, "list": "unwrap"}
MERGE = create_step(create_entry(type=V2, absorbs=[ROOT, SIDECAR], edits=[STATUS, {"remove": "/rule"}]))
SPLIT = create_step(
    create_entry(),
    create_entry(None, "acl", splitFrom="files", type="aws:s3/acl:Acl", edits=[{"set": "/b", "copy": "/id"}]),
)
WRAP = create_step(
    create_entry(ROOT, "box", parent="outer"),
    create_entry(None, "outer", component=True, type="x:index:Outer", name="o"),
)


def test_merge_redirects_references_to_successor_when_resources_are_absorbed(minio):
    store = PulumiStore(minio, create_program(protect=True))
    plan = store.assert_applied(create_restructure(MERGE)).plan
    resources = store.read_resources(APP)
    assert list(resources)[2:] == [f"{V2}::files", f"{QUEUE}::user", f"{V2}${QUEUE}::jobs"]
    files, user = resources[f"{V2}::files"], resources[f"{QUEUE}::user"]
    properties = {"size": 1, "token": {"secret": SECRET}, "versioning": {"status": "Enabled"}}
    assert (files["inputs"], files["outputs"], files["propertyDependencies"]) == (properties, properties, {})
    assert files["protect"] is True
    assert user["dependencies"] == user["propertyDependencies"]["link"] == [files["urn"]]
    assert user["outputs"] == {
        "box": create_resource_reference(files),
        "hidden": {"secret": [create_resource_reference(files)]},
    }
    assert plan.side_effects[:-1] == (
        "Before restructure[0]:",
        f"  {BOX}::box  (absorbed by {V2}::files)",
        f"  ├─ {BUCKET}::files",
        f"  ├─ {VERSIONING}::files  (absorbed by {V2}::files)",
        f"  └─ {QUEUE}::jobs",
        "After restructure[0]:",
        f"  {V2}::files  (was {BUCKET}::files)",
        f"  └─ {QUEUE}::jobs",
    )
    assert plan.side_effects[-1].startswith("Sets `protect` on 1 resource ")
    (warning,) = plan.warnings
    assert f"{VERSIONING}::files (id app-files-3) is absorbed" in warning
    assert "Enabled" not in msgspec.json.encode(store.read_records()).decode()


def test_split_shares_id_and_flags_when_source_is_custom_resource():
    app = create_program()
    app.resources[3] |= {"retainOnDelete": True, "external": True, "importID": "files"}
    store = InMemoryStore(app)
    store.apply(create_restructure(SPLIT))
    files, acl = (
        store.read_resources(APP)[f"{BOX}${BUCKET}::files"],
        store.read_resources(APP)[f"{BOX}${BUCKET}$aws:s3/acl:Acl::files"],
    )
    shared_fields = {name: files[name] for name in ("custom", "id", "provider", "retainOnDelete", "external")}
    own_fields = {
        "inputs": {"b": files["id"]},
        "outputs": {"b": files["id"]},
        "type": "aws:s3/acl:Acl",
        "urn": acl["urn"],
    }
    assert acl == shared_fields | own_fields | {"parent": files["urn"], "dependencies": [files["urn"]]}


def test_restructure_wraps_root_when_its_parent_is_new_component():
    store = InMemoryStore(create_program())
    store.apply(create_restructure(WRAP))
    assert f"x:index:Outer${BOX}${QUEUE}::jobs" in store.read_resources(APP)


def test_merge_omits_unrelated_resources_from_plan_when_root_is_stack():
    app = Program()
    app.add_resource(VERSIONING, "files", id=app.add_resource(BUCKET, "files")["id"])
    app.add_resource(QUEUE, "unrelated")
    store = InMemoryStore(app)
    plan = store.apply(create_restructure(create_step(create_entry(absorbs=[SIDECAR]), root={"urn": app.root["urn"]})))
    assert list(store.read_resources(APP))[2:] == [f"{BUCKET}::files", f"{QUEUE}::unrelated"]
    assert len(plan.side_effects) == 7
    assert "unrelated" not in str(plan)


def create_rename_steps(*pairs):
    return create_restructure(
        *(create_step(create_entry({"type": QUEUE, "name": old}, name=new)) for old, new in pairs)
    )


def test_restructure_plans_one_change_when_steps_form_chain():
    (change,) = InMemoryStore(create_program()).apply(create_rename_steps(("jobs", "b"), ("b", "c"))).changes
    assert (change.source.address[-6:], change.destination.address[-3:]) == ("::jobs", "::c")


def test_restructure_is_refused_when_steps_swap_names():
    app = create_program()
    app.add_resource(QUEUE, "mail", app.resources[2])
    assert "each time" in get_error_message(
        app, create_rename_steps(("jobs", "spare"), ("mail", "jobs"), ("spare", "mail"))
    )


def test_skipped_step_names_resource_when_predecessor_is_missing():
    (warning,) = (
        InMemoryStore(create_program()).apply(create_edit_request(absorbs=[SIDECAR | {"name": "filez"}])).warnings
    )
    assert "filez" in warning


@pytest.mark.parametrize(
    "request_",
    [
        create_restructure(MERGE),
        create_restructure(SPLIT),
        create_restructure(WRAP),
        create_restructure(create_step(create_entry(JOBS, "jobs", parent="files"), create_entry())),
        create_restructure(
            MERGE, create_step(create_entry(FILES | {"type": V2}, name="last"), root=FILES | {"type": V2})
        ),
        create_edit_request({"set": "/rules", "copy": "/inputs/rule", "list": "wrap"}, {"remove": "/rule"}),
        create_edit_request({"set": "/rule", "copy": "/inputs/rule", "list": "wrap"}),
        create_edit_request({"set": "/size", "copy": "/inputs/size", "map": [{"from": 1, "to": "small"}]}),
        create_edit_request({"set": "/size", "value": 2}, expect=[{"path": "/size", "equals": 1}]),
    ],
)
def test_restructure_changes_nothing_when_applied_again(request_):
    store = InMemoryStore(create_program())
    assert store.apply(request_).changes
    first_contents = store.read_contents()
    second_plan = store.apply(request_)
    assert (second_plan.changes, len(second_plan.skipped)) == ((), len(request_.spec.restructure))
    assert store.read_contents() == first_contents


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"set": "/a/b~1c", "value": None}, {"a": {"b/c": None}}),
        ({"set": "/a", "copy": "/outputs/token"}, {"a": {"secret": SECRET}}),
        ({"set": "/a", "copy": "/outputs/configuration/0/status", "source": SIDECAR}, {"a": "Enabled"}),
        (STATUS | {"copy": "/outputs/none", "optional": True}, {}),
        ({"set": "/a", "value": 1, "in": "outputs"}, {}),
        ({"remove": "/no/such/path"}, {}),
    ],
)
def test_edit_produces_expected_inputs_when_valid(edit, expected):
    store = InMemoryStore(create_program())
    before = store.read_resources(APP)[f"{BOX}${BUCKET}::files"]["inputs"]
    store.apply(create_edit_request(edit, absorbs=[SIDECAR]))
    assert store.read_resources(APP)[f"{BOX}${BUCKET}::files"]["inputs"] == before | expected


def get_error_message(app, request):
    with pytest.raises(TerminalError) as error:
        InMemoryStore(app).apply(request)
    assert SECRET not in error.value.message
    return error.value.message


@pytest.mark.parametrize(
    "entries",
    [
        [create_entry(type="aws-native:s3:Bucket")],
        [create_entry(), create_entry(None, "acl", splitFrom="files", type="gcp:storage:Acl")],
    ],
    ids=["retype", "split"],
)
def test_restructure_is_refused_when_provider_does_not_serve_new_package(entries):
    with pytest.raises(TerminalError, match=r"the provider of \S+::files does not serve"):
        InMemoryStore(create_program()).apply(create_restructure(create_step(*entries)))


NEW = {"component": True, "type": "x:index:New", "name": "new"}


@pytest.mark.parametrize(
    ("entries", "expected_text"),
    [
        ([create_entry(), create_entry(JOBS)], "have the key"),
        ([create_entry(), create_entry(key="twice")], "claimed twice"),
        ([create_entry(parent="nobody")], "no entry's key"),
        ([create_entry(parent="jobs"), create_entry(JOBS, "jobs", parent="files")], "form a cycle"),
        ([create_entry(ROOT, "box", parent="box")], "form a cycle"),
        ([create_entry({"type": QUEUE, "name": "user"})], "not in the subtree"),
        ([create_entry({"urn": "files"})], "not a URN"),
        ([create_entry(name="urn:pulumi:a::b::c::d")], "whole URN"),
        ([create_entry(type="a$b")], "own type alone"),
        ([create_entry(type="pulumi:providers:aws")], "only Pulumi creates"),
        ([create_entry(**JOBS)], "Choose another `name`"),
        ([create_entry(absorbs=[ROOT], type=QUEUE, name="user")], "two resources would have"),
        ([create_entry(**JOBS), create_entry(JOBS, "jobs", **FILES)], "pass from one resource to another"),
        ([create_entry(absorbs=[ROOT], **ROOT)], "stop being a component"),
        ([create_entry(absorbs=[JOBS])], "differ in `id`"),
        ([create_entry(None, **NEW, absorbs=[JOBS])], "a component has no cloud object"),
        ([create_entry(ROOT), create_entry(None, "part", splitFrom="files", type=V2)], "splits from a component"),
        ([create_entry(SIDECAR, absorbs=[ROOT])], "dependency cycle"),
        ([create_entry(type=V2, expect=[{"path": "/size", "equals": True}])], "/inputs/size, which has another value"),
        ([create_entry(edits=[{"remove": "/token/ciphertext"}])], "into a secret"),
        ([create_entry(edits=[{"set": "/a", "copy": "/inputs/nope"}])], "`optional`"),
        ([create_entry(edits=[{"set": "/a", "copy": "/inputs/token", "map": [{"from": 1, "to": 2}]}])], "`map`"),
        ([create_entry(edits=[{"set": "/a", "copy": "/inputs/rule", "list": "unwrap"}])], "not a list"),
        ([create_entry(edits=[{"set": "/size/a", "value": 1}])], "scalar value"),
        ([create_entry(edits=[{"set": "/a"}])], "exactly one of `value` and `copy`"),
        ([create_entry(edits=[{"set": "/a", "value": {oracle.SIGNATURE_KEY: "x"}}])], "special values"),
        ([create_entry(edits=[STATUS])], "not in the `absorbs`"),
        ([create_entry(edits=[{"set": "/rule/old", "copy": "/inputs/rule"}])], "each time"),
    ],
)
def test_restructure_is_refused_when_step_breaks_rule(entries, expected_text):
    assert expected_text in get_error_message(create_program(), create_restructure(create_step(*entries)))


@pytest.mark.parametrize(
    ("mutate_program", "expected_text"),
    [
        (lambda app, box: app.resources[5].update(taint=True), "differ in `taint`"),
        (lambda app, box: app.add_provider("inner", box), "must not change a provider"),
        (lambda app, box: app.add_provider("outer", dependencies=[box["urn"]]), "must not change a provider"),
        (lambda app, box: app.add_resource(QUEUE, "jobs", box, delete=True), "awaits deletion"),
        (lambda app, box: app.add_resource(QUEUE, "view", box, viewOf=box["urn"]), "is a view"),
        (lambda app, box: app.sections.update(snippets=[{"uuid": "u", "references": {"b": box["urn"]}}]), "snippet u"),
        (lambda app, box: app.sections.update(pending_operations=[{"resource": box, "type": "creating"}]), "refresh"),
        (lambda app, box: app.add_resource(BUCKET, "files", app.resources[-1]), "Select one by its `urn`"),
    ],
)
def test_restructure_is_refused_when_state_does_not_allow_step(mutate_program, expected_text):
    app = create_program()
    mutate_program(app, app.resources[2])
    assert expected_text in get_error_message(app, create_restructure(MERGE))


def test_restructure_is_refused_when_state_is_partly_migrated():
    app = create_program()
    del app.resources[5]
    assert "the step's result is incomplete" in get_error_message(app, create_restructure(MERGE))


@pytest.mark.parametrize(
    "fields",
    [
        {"component": True},
        {"from": {"name": "files"}},
        {"edits": [{"remove": "no-slash"}]},
        {"edits": [{"set": "/a", "value": float("nan")}]},
    ],
)
def test_manifest_is_invalid_when_entry_is_malformed(fields):
    with pytest.raises(ValidationError):
        create_restructure(create_step(create_entry() | fields))


def test_plan_id_changes_when_edit_value_changes():
    assert (
        len(
            {
                InMemoryStore(create_program()).apply(create_edit_request({"set": "/size", "value": size})).id
                for size in (2, 3)
            }
        )
        == 2
    )


_selectors, _keys = st.sampled_from([ROOT, FILES, SIDECAR, JOBS]), st.sampled_from("abc")
_paths = st.sampled_from(["/size", "/rule/days", "/token/x", "/configuration/0", "/configuration/-", "/new/0", "/"])
_edits = st.fixed_dictionaries({"remove": _paths}) | st.fixed_dictionaries(
    {"set": _paths, "copy": _paths.map("/outputs".__add__), "optional": st.booleans()},
    optional={"list": st.sampled_from(["wrap", "unwrap"])},
)
_optional_fields = {"absorbs": st.lists(_selectors, max_size=1), "parent": _keys, "edits": st.lists(_edits, max_size=2)}
_entries = (
    st.fixed_dictionaries({"from": _selectors}, optional=_optional_fields | {"type": st.just(V2), "name": _keys})
    | st.fixed_dictionaries({"splitFrom": _keys, "type": st.just(VERSIONING), "name": _keys}, optional=_optional_fields)
    | st.fixed_dictionaries(
        {"component": st.just(True), "type": st.just(BOX), "name": _keys}, optional=_optional_fields
    )
)


@settings(max_examples=200)
@given(st.lists(_entries, min_size=1, max_size=3))
def test_restructure_is_refused_or_idempotent_and_keeps_ids_when_step_is_generated(entries):
    store = InMemoryStore(create_program())
    ids = set(store.list_tracked_ids().values())
    request = create_restructure(create_step(*(item | {"key": key} for key, item in zip("abc", entries, strict=False))))
    try:
        store.apply(request)
    except TerminalError:
        return
    assert set(store.list_tracked_ids().values()) == ids
    first_contents = store.read_contents()
    assert set(oracle.list_referenced_urns(first_contents)) <= {
        item["urn"] for item in store.read_resources(APP).values()
    }
    with contextlib.suppress(TerminalError):
        store.apply(request)
    assert store.read_contents() == first_contents


@pytest.mark.parametrize("step", [MERGE, SPLIT, WRAP])
def test_undo_keeps_later_deploys_when_they_are_unrelated(minio, step):
    assert_undo_keeps_later_deploys(
        lambda: PulumiStore(minio, create_program()), create_restructure(step), [(APP, "later")]
    )


def test_undo_keeps_update_when_restructure_changed_only_links_of_resource(minio):
    app = create_program()
    app.add_resource(QUEUE, "bystander", needs=[app.resources[2]])
    store = PulumiStore(minio, app)
    store.assert_applied(create_restructure(MERGE))
    store.update(APP, lambda resources: resources[-1].update(outputs={"size": 9}))
    store.assert_applied(create_undo())
    assert store.find_resource(APP, "bystander") == app.resources[-1] | {"outputs": {"size": 9}}


@pytest.mark.parametrize(
    ("update_store", "expected_text"),
    [
        (lambda store: store.update(APP, lambda resources: resources[2]["outputs"].update(size=2)), f"{V2}::files"),
        (lambda store: store.update(APP, list.pop), "::jobs"),
        (lambda store: store.deploy_resource(APP, "later", needs=[store.find_resource(APP, "files")]), "::later"),
    ],
)
def test_undo_is_refused_when_update_changed_or_refers_to_migrated_resource(minio, update_store, expected_text):
    store = PulumiStore(minio, create_program())
    store.assert_applied(create_restructure(MERGE))
    update_store(store)
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, expected_text)
