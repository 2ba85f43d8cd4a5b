import msgspec

from stateshift.api.reasons import Reason
from tests.helpers.alchemy import APP, DATA, RENAME, AlchemyStore, create_row, create_unnamed_row, generate_name
from tests.helpers.store import create_move, create_refactor, create_undo

NAME = generate_name(APP, "Queue")


def create_rename(**options):
    return create_refactor(stack=APP, moves=[create_move("Queue", "Jobs", **options)])


def create_queue_store(minio):
    return AlchemyStore(minio, {APP: [create_unnamed_row("Queue")]})


def test_rename_is_refused_with_pin_hint_when_name_is_generated(minio):
    line = 'queueName: "<attr.queueName of shop/prod/Queue.json>",'
    result = create_queue_store(minio).assert_rejected(
        RENAME, Reason.UNSAFE_MOVE, "pin: [queueName]", line, "allowReplace"
    )
    assert NAME not in result.message


def test_pin_copies_name_to_both_generations_and_not_to_record(minio):
    store = create_queue_store(minio)
    result = store.assert_applied(create_rename(pin=["queueName"]))
    moved = store.read_rows()["Jobs"]
    assert moved["props"] == moved["old"]["props"] == {"queueName": NAME}
    assert "queueName: " in result.plan.hints[0]
    assert any("vacated id (Queue)" in warning for warning in result.plan.warnings)
    assert NAME not in msgspec.json.encode(store.read_records()).decode()


def test_pin_sets_prop_when_prop_is_null(minio):
    store = AlchemyStore(minio, {APP: [create_unnamed_row("Queue") | {"props": {"queueName": None}}]})
    store.assert_applied(create_rename(pin=["queueName"]))
    assert store.read_rows()["Jobs"]["props"] == {"queueName": NAME}


def test_undo_removes_pin(minio):
    store = create_queue_store(minio)
    store.assert_applied(create_rename(pin=["queueName"]))
    store.assert_applied(create_undo())
    assert store.read_contents() == {APP: {"Queue": create_unnamed_row("Queue")}}


def test_rename_is_refused_when_pin_does_not_keep_name(minio):
    store = create_queue_store(minio)
    store.assert_rejected(create_rename(pin=["queueArn"]), Reason.UNSAFE_MOVE, "pin: [queueName]")
    store.assert_rejected(create_rename(pin=["name"]), Reason.INVALID_SPEC, "no attribute name", "queueArn, queueName")


def test_rename_warns_when_allow_replace_is_set(minio):
    store = create_queue_store(minio)
    assert "may replace it" in store.assert_applied(create_rename(allowReplace=True)).plan.warnings[0]
    assert store.read_rows()["Jobs"]["props"] == {}


def test_rename_is_applied_when_props_state_generated_name(minio):
    AlchemyStore(minio, {APP: [create_unnamed_row("Queue") | {"props": {"queueName": NAME}}]}).assert_applied(RENAME)


def test_rename_is_refused_when_generated_name_is_truncated_or_nested(minio):
    attr = {"endpoint": {"host": f"SHOP-QU{NAME[-16:-8].upper()}.example"}}
    AlchemyStore(minio, {APP: [create_row("Queue", attr=attr)]}).assert_rejected(RENAME, Reason.UNSAFE_MOVE, "endpoint")


def test_namespace_move_requires_pin_only_when_stage_changes(minio):
    store = AlchemyStore(
        minio, {APP: [create_unnamed_row("Orders/Jobs"), create_row("Orders/Dead")], DATA: [create_row("Logs")]}
    )
    store.assert_applied(create_refactor("within", stack=APP, moves=[create_move("Orders", "Sales")]))
    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("Sales", toStack=DATA)]), Reason.UNSAFE_MOVE, "Sales/Jobs"
    )
    result = store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("Sales", toStack=DATA, pin=["queueName"])])
    )
    assert len(result.plan.hints) == 1
    assert store.read_rows(DATA)["Sales/Dead"]["props"] == create_row("Orders/Dead")["props"]
