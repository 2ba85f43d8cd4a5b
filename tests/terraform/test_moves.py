"""Each kind of move, and the moves that are rejected."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import (
    APP,
    BUILT_IN,
    DATA,
    TerraformStore,
    create_instance,
    create_keyed_resource,
    create_resource,
    strip_guards,
)

AWS = 'provider["example.com/hashicorp/aws"]'


def create_single(name, module=None, **options):
    return create_resource(
        name, create_instance(f"{module}/{name}" if module else name), module=module, type="t", **options
    )


def create_keyed(name, *keys, **options):
    return create_keyed_resource(name, *keys, type="t", **options)


def create_moves(*pairs, **spec):
    return create_refactor(stack=APP, moves=[create_move(*pair) for pair in pairs], **spec)


SHAPES = {
    "count to for_each": (
        [create_keyed("a", 0, 1)],
        [("t.a[0]", 't.a["x"]'), ("t.a[1]", 't.a["0"]')],
        {'t.a["x"]': "a-0", 't.a["0"]': "a-1"},
    ),
    "a resource gains a key": ([create_single("a")], [("t.a", "t.a[0]")], {"t.a[0]": "a"}),
    "a resource loses its key": ([create_keyed("a", "")], [('t.a[""]', "t.a")], {"t.a": "a-"}),
    "out of a module": ([create_keyed("a", 0, module="module.m")], [("module.m.t.a", "t.b")], {"t.b[0]": "a-0"}),
    "a name that only begins alike": (
        [create_single("a", "module.m"), create_single("a", "module.m2")],
        [("module.m", "module.n")],
        {"module.n.t.a": "module.m/a", "module.m2.t.a": "module.m2/a"},
    ),
    "one instance of a call": (
        [create_single("a", "module.m[1]"), create_single("a", "module.m[10]")],
        [("module.m[1]", "module.n")],
        {"module.n.t.a": "module.m[1]/a", "module.m[10].t.a": "module.m[10]/a"},
    ),
    "a module below itself": (
        [create_single("a", "module.m"), create_single("a", "module.m.module.in")],
        [("module.m", "module.m.module.in")],
        {"module.m.module.in.t.a": "module.m/a", "module.m.module.in.module.in.t.a": "module.m.module.in/a"},
    ),
    "a module in place of its parent": (
        [create_single("a", "module.m.module.in")],
        [("module.m.module.in", "module.m")],
        {"module.m.t.a": "module.m.module.in/a"},
    ),
    "a chain through a module": (
        [create_single("a")],
        [("t.a", "module.m.t.a"), ("module.m", 'module.n["k"]')],
        {'module.n["k"].t.a': "a"},
    ),
    "a shift": (
        [create_keyed("a", 0, 1)],
        [("t.a[1]", "t.a[2]"), ("t.a[0]", "t.a[1]")],
        {"t.a[1]": "a-0", "t.a[2]": "a-1"},
    ),
    "a swap": (
        [create_single("a"), create_single("b")],
        [("t.a", "t.spare"), ("t.b", "t.a"), ("t.spare", "t.b")],
        {"t.a": "b", "t.b": "a"},
    ),
    "every key becomes a module's": (
        [create_keyed("a", "x", "y")],
        [("t.a[*]", "module.m[*].t.this")],
        {'module.m["x"].t.this': "a-x", 'module.m["y"].t.this': "a-y"},
    ),
    "every module's key becomes a resource's": (
        [create_single("a", "module.m[0]"), create_single("a", "module.m[1]")],
        [("module.m[*].t.a", "t.a[*]")],
        {"t.a[0]": "module.m[0]/a", "t.a[1]": "module.m[1]/a"},
    ),
    "a rename in every instance of a module": (
        [create_keyed("a", 0, module='module.m["x"]'), create_keyed("a", 1, module='module.m["y"]')],
        [("module.m[*].t.a", "module.m[*].t.b")],
        {'module.m["x"].t.b[0]': "a-0", 'module.m["y"].t.b[1]': "a-1"},
    ),
    "a merge that is asked for": (
        [create_keyed("a", "x"), create_keyed("b", "y")],
        [("t.a[*]", "t.b[*]")],
        {'t.b["x"]': "a-x", 't.b["y"]': "b-y"},
    ),
    "two calls with different keys become one": (
        [create_single("a", "module.m[0]"), create_single("a", "module.n[1]")],
        [("module.m", "module.n")],
        {"module.n[0].t.a": "module.m[0]/a", "module.n[1].t.a": "module.n[1]/a"},
    ),
    "a call gains a key, and its data source stays behind": (
        [create_single("a", "module.m"), create_single("zone", "module.m", mode="data")],
        [("module.m.t.a", "module.m[0].t.a")],
        {"module.m[0].t.a": "module.m/a", "module.m.data.t.zone": "module.m/zone"},
    ),
    "a data source": (
        [create_single("a", mode="data"), create_single("a")],
        [("data.t.a", "data.t.b")],
        {"data.t.b": "a", "t.a": "a"},
    ),
    "onto an entry with no instances": (
        [create_single("a"), create_keyed("b", provider=AWS)],
        [("t.a", "t.b")],
        {"t.b": "a"},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_move_reaches_destination_and_is_undone_when_shape_is_supported(minio, shape):
    resources, pairs, expected = SHAPES[shape]
    store = TerraformStore(minio, {APP: resources})
    before = store.read_ids(APP)
    store.assert_applied(create_moves(*pairs))
    assert store.read_ids(APP) == expected
    store.assert_applied(create_undo())
    assert store.read_ids(APP) == before


RERUNS = [shape for shape in SHAPES if shape not in ("a module below itself", "a shift", "a swap")]


@pytest.mark.parametrize("shape", RERUNS)
def test_move_is_skipped_when_state_already_has_destination(minio, shape):
    resources, pairs, _ = SHAPES[shape]
    store = TerraformStore(minio, {APP: resources})
    store.assert_applied(create_moves(*pairs))
    before = store.list_etags()
    assert store.assert_applied(create_moves(*pairs, name="again")).plan.skipped
    assert store.list_etags() == before


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("t.a", {"module.m[0].t.a", "module.m[1].module.in.t.a"}),
        ("t.a[0]", {"t.a[1]", "module.m[0].t.a", "module.m[1].module.in.t.a"}),
        ("module.m", {"t.a[0]", "t.a[1]"}),
        ("module.m[1]", {"t.a[0]", "t.a[1]", "module.m[0].t.a"}),
        ("module.m[*].t.a", {"t.a[0]", "t.a[1]", "module.m[1].module.in.t.a"}),
    ],
)
def test_forget_removes_selected_objects_and_undo_restores_them_when_selector_matches(minio, selector, expected):
    store = TerraformStore(
        minio,
        {
            APP: [
                create_keyed("a", 0, 1),
                create_single("a", "module.m[0]"),
                create_single("a", "module.m[1].module.in"),
            ]
        },
    )
    before = store.read_contents()
    store.assert_applied(create_refactor(stack=APP, forget=[selector]))
    assert set(store.read_ids(APP)) == expected
    store.assert_applied(create_undo())
    assert store.read_contents() == before


REFUSALS = [
    (("t.a", "u.a"), Reason.UNSAFE_MOVE, "type"),
    (("t.a", "data.t.a"), Reason.UNSAFE_MOVE, "data source"),
    (("t.a", "module.m"), Reason.INVALID_ADDRESS, "write module.m.t.a"),
    (("module.k", "t.b"), Reason.INVALID_ADDRESS, "one by one"),
    (("t.n[*]", "t.b"), Reason.INVALID_ADDRESS, "[*]"),
    (("t.n", "t.b[0]"), Reason.INVALID_ADDRESS, "has keys"),
    (("module.k", "module.b[0]"), Reason.INVALID_ADDRESS, "has keys"),
    (("t.n[0]", 't.n["x"]'), Reason.UNSAFE_MOVE, "different kinds"),
    (("t.a", "t.n[2]", "t.n[0]", "t.n"), Reason.UNSAFE_MOVE, "different kinds"),
    (('module.k["x"]', "module.k[0]"), Reason.UNSAFE_MOVE, "different kinds"),
    (("t.a", "module.k.t.b"), Reason.UNSAFE_MOVE, "different kinds"),
    (("t.west", "t.n[2]"), Reason.UNSAFE_MOVE, f"{AWS}.west"),
    (("t.later", "t.n"), Reason.DESTINATION_OCCUPIED, "[*]"),
    (("module.plain", 'module.k["x"]'), Reason.DESTINATION_OCCUPIED, "one by one"),
    (("t.n[x]", "t.b"), Reason.INVALID_ADDRESS, 'Write t.n["x"]'),
    (('t.n["0"]', "t.b"), Reason.ADDRESS_NOT_FOUND, "t.n[0]"),
    (("t.wets", "t.b"), Reason.ADDRESS_NOT_FOUND, "nearest: t.west"),
    (("module.k.t.a", "t.b"), Reason.ADDRESS_NOT_FOUND, 'module.k["x"].t.a'),
    (("t.b", "t.c", "t.a", "t.b"), Reason.ADDRESS_NOT_FOUND, "moves[1] fills it"),
    (("t.n[7]", "t.later"), Reason.ADDRESS_NOT_FOUND, "t.n[7]"),
]


@pytest.mark.parametrize(
    ("addresses", "reason", "expected_text"), REFUSALS, ids=[" ".join(case[0]) for case in REFUSALS]
)
def test_move_is_refused_when_addresses_are_invalid_or_unsafe(minio, addresses, reason, expected_text):
    modules = [
        create_single("a", 'module.k["x"]'),
        create_single("a", 'module.k["y"]'),
        create_single("b", "module.plain"),
    ]
    resources = [
        create_single("a"),
        create_keyed("n", 0, 1),
        create_keyed("later", 5),
        create_single("west", provider=f"{AWS}.west"),
        *modules,
    ]
    store = TerraformStore(minio, {APP: resources})
    store.assert_rejected(create_moves(*zip(addresses[::2], addresses[1::2], strict=True)), reason, expected_text)


def test_move_keeps_objects_together_when_instance_is_tainted_and_has_deposed_objects(minio):
    def create_objects(key):
        current = create_instance("new", key=key, status="tainted", create_before_destroy=True)
        return [
            current,
            create_instance("old", key=key, deposed="00000001"),
            create_instance("older", key=key, deposed="0000000a"),
        ]

    store = TerraformStore(
        minio, {APP: [create_resource("a", *create_objects(0), create_instance("other", key=1), type="t")], DATA: []}
    )
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("t.a[0]", 't.b["k"]', toStack=DATA)]))
    assert strip_guards(store.load(DATA))["resources"] == [create_resource("b", *create_objects("k"), type="t")]
    assert store.read_ids(APP) == {"t.a[1]": "other"}


def test_move_refuses_occupied_destination_when_only_ids_are_equal(minio):
    def create_password(name, result):
        return create_resource(name, create_instance("none", attributes={"id": "none", "result": result}), type="t")

    store = TerraformStore(
        minio, {APP: [create_password("a", "one"), create_password("b", "two"), create_password("copy", "two")]}
    )
    store.assert_rejected(create_moves(("t.a", "t.b")), Reason.DESTINATION_OCCUPIED)
    store.assert_applied(create_moves(("t.copy", "t.b")))
    assert set(store.read_ids(APP)) == {"t.a", "t.b"}


def test_move_refuses_occupied_destination_when_only_source_has_deposed_object(minio):
    copy = create_resource("a", create_instance("x"), create_instance("old", deposed="00000001"), type="t")
    store = TerraformStore(minio, {APP: [copy, create_resource("b", create_instance("x"), type="t")]})
    store.assert_rejected(create_moves(("t.a", "t.b")), Reason.DESTINATION_OCCUPIED)


def test_module_move_refuses_merge_when_modules_share_only_data_source(minio):
    zones = [
        create_resource("zone", create_instance("z"), module=f"module.{name}", type="t", mode="data") for name in "abc"
    ]
    store = TerraformStore(minio, {APP: [*zones, create_single("db", "module.a"), create_single("queue", "module.b")]})
    store.assert_rejected(create_moves(("module.a", "module.b")), Reason.DESTINATION_OCCUPIED, "module.b.t.queue")
    store.assert_applied(create_moves(("module.a", "module.c")))
    assert store.read_ids(APP)["module.c.t.db"] == "module.a/db"


def test_undo_succeeds_when_data_source_was_refreshed(minio):
    store = TerraformStore(minio, {APP: [create_single("ami", "module.m", mode="data")]})
    store.assert_applied(create_moves(("module.m", "module.n")))
    store.update(APP, lambda state: state["resources"][0]["instances"][0]["attributes"].update(id="newer"))
    store.assert_applied(create_undo())
    assert store.read_ids(APP) == {"module.m.data.t.ami": "newer"}


def list_providers(store, stack=APP):
    return [entry.get("provider") for entry in strip_guards(store.load(stack))["resources"]]


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("module.m", "module.n.module.in", f"module.n.module.in.{AWS}.own"),
        ("module.m", 'module.n["k"]', f"module.m.{AWS}.own"),  # Terraform drops an entry whose string has a key.
        ("module.m.t.a", "module.m.module.in.t.a", f"module.m.{AWS}.own"),
    ],
)
def test_provider_follows_module_when_module_contains_provider_block(minio, source, target, expected):
    store = TerraformStore(minio, {APP: [create_single("a", "module.m", provider=f"module.m.{AWS}.own")]})
    before = store.read_contents()
    store.assert_applied(create_moves((source, target)))
    assert list_providers(store) == [expected]
    store.assert_applied(create_undo())
    assert store.read_contents() == before


def test_plan_warns_when_object_leaves_module_or_stack_of_its_provider(minio):
    resources = [create_single("a", "module.m", provider=f"module.m.{AWS}"), create_single("b", provider=f"{AWS}.west")]
    store = TerraformStore(minio, {APP: resources, DATA: [create_single("c", provider=BUILT_IN)]})
    result = store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("module.m.t.a", "t.a"), create_move("t.b", toStack=DATA)])
    )
    assert ["same account and region" in warning for warning in result.plan.warnings] == [True, True]


def test_move_keeps_provider_keys_and_refuses_terraform_state_when_provider_has_for_each(minio):
    instances = [create_instance(key, key=key, provider=f'{AWS}.by["{key}"]') for key in ("eu", "us")]
    store = TerraformStore(minio, {APP: [create_resource("a", *instances, type="t", provider=None)], DATA: []})

    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("t.a", toStack=DATA)]), Reason.UNSAFE_MOVE, "for_each"
    )
    store.assert_applied(create_moves(("t.a[*]", "module.m[*].t.a")))

    assert list_providers(store) == [None, None]
    assert [entry["instances"][0]["provider"] for entry in strip_guards(store.load(APP))["resources"]] == [
        instance["provider"] for instance in instances
    ]
