"""Cross-stack moves and their undo."""

import copy
import os
from base64 import b64encode
from contextlib import contextmanager

import pytest

from stateshift.api.reasons import Reason
from stateshift.executor.recovery import abandon_run
from stateshift.jobs.runner import get_run_id
from tests.helpers import fault_injection
from tests.helpers import pulumi_oracle as oracle
from tests.helpers.pulumi import (
    APP,
    BUCKET,
    DATA,
    MOVE,
    QUEUE,
    SALTS,
    TABLE,
    Program,
    PulumiStore,
    create_sample_programs,
    create_sample_store,
    get_provider_reference,
)
from tests.helpers.store import SECRET, create_move, create_refactor, create_undo


def create_move_to_data(*names, **options):
    return create_refactor(stack=APP, moves=[create_move(name, toStack=DATA, **options) for name in names])


@contextmanager
def apply_and_undo(store, request):
    """Apply `request` and yield its plan. On exit, assert that an undo restores the initial contents."""
    initial_contents = store.read_contents()
    yield store.assert_applied(request).plan
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_move_includes_children_and_secrets_when_source_is_component(minio):
    store = create_sample_store(minio)
    with apply_and_undo(store, MOVE) as plan:
        table, component = store.find_resource(DATA, "table"), store.find_resource(DATA, "store")
        assert table["urn"] == f"urn:pulumi:data::shop::shop:index:Store${TABLE}::table"
        assert table["outputs"] == {"password": {"secret": SECRET}}
        assert table["provider"] == get_provider_reference(store.find_resource(DATA, "default"))
        assert list(oracle.list_referenced_urns(component)) == [table["urn"]] * 2
        assert store.find_resource(DATA, "files")["dependencies"] == [table["urn"]]
        assert "dependencies" not in table
        assert store.find_resource(APP, "worker")["propertyDependencies"]["link"] == [
            store.find_resource(APP, "queue")["urn"]
        ]
        removed_edges = {
            (edge.dependent.address.split("::")[-1], edge.dependency.address.split("::")[-1])
            for edge in plan.removed_dependencies
        }
        assert removed_edges == {("table", "key"), ("worker", "table")}


def test_move_holds_both_locks_when_it_reads_or_writes_checkpoint(minio):
    store = create_sample_store(minio)
    with fault_injection.record_requests() as requests:
        store.assert_applied(MOVE)
    events = "".join(
        "s" if "/stacks/" in request.path else {"PUT": "L", "DELETE": "U"}.get(request.method, "")
        for request in requests
        if "/.pulumi/" in request.path
    )
    assert events == f"LL{'s' * events.count('s')}UU"


def test_move_copies_provider_without_dependencies_when_provider_stays_in_source(minio):
    app = Program(APP)
    role = app.add_resource("aws:iam/role:Role", "role")
    box = app.add_component("x:index:Box", "box")
    provider = app.add_provider("admin", box, dependencies=[role["urn"]], inputs={"token": app.create_secret()})
    app.add_resource(QUEUE, "queue", provider=provider)
    store = PulumiStore(minio, app, Program(DATA))
    with apply_and_undo(store, create_move_to_data("queue")) as plan:
        provider_copy = store.read_resources(DATA)["pulumi:providers:aws::admin"]
        assert (provider_copy["id"], provider_copy["inputs"]) == (provider["id"], {"token": {"secret": SECRET}})
        assert store.find_resource(DATA, "queue")["provider"] == get_provider_reference(provider_copy)
        assert store.find_resource(APP, "admin")["dependencies"] == [role["urn"]]
        assert [(edge.dependent.address, edge.dependency.address) for edge in plan.removed_dependencies] == [
            (provider_copy["urn"], role["urn"])
        ]


def test_move_compares_decrypted_inputs_when_providers_have_secrets(minio):
    app, data = create_sample_programs()
    app.aws["inputs"], data.aws["inputs"] = {"token": app.create_secret("a")}, {"token": data.create_secret("b")}
    PulumiStore(minio, app, data).assert_rejected(MOVE, Reason.DESTINATION_OCCUPIED, "configured differently")
    data.aws["inputs"] = {"token": data.create_secret("a")}
    store = PulumiStore(minio, app, data)
    with apply_and_undo(store, MOVE):
        assert store.find_resource(DATA, "table")["provider"] == get_provider_reference(data.aws)


def test_move_is_refused_when_default_provider_of_another_version_has_another_region(minio):
    app, data = create_sample_programs()
    data.aws["urn"] += "_7_0_0"
    data.resources[-1]["provider"] = get_provider_reference(data.aws)
    data.aws["inputs"] = {"region": "us-east-1", "version": "7.0.0", "skipRegionValidation": "true"}
    PulumiStore(minio, app, data).assert_rejected(
        MOVE, Reason.DESTINATION_OCCUPIED, "configured differently, in region."
    )
    data.aws["inputs"]["region"] = app.aws["inputs"]["region"]
    store = PulumiStore(minio, app, data)
    with apply_and_undo(store, MOVE):
        assert store.find_resource(DATA, "default")["id"] == app.aws["id"]


@pytest.mark.parametrize("used_by_outsider", [False, True])
def test_move_includes_provider_when_provider_is_child_of_component(minio, used_by_outsider):
    app = Program(APP)
    cluster = app.add_component("x:index:Cluster", "cluster")
    provider = app.add_provider("own", cluster, dependencies=[app.add_resource(BUCKET, "state", cluster)["urn"]])
    app.add_resource(QUEUE, "inside", cluster, provider=provider)
    app.add_resource(QUEUE, "outside", provider=provider if used_by_outsider else None)
    store = PulumiStore(minio, app, Program(DATA))
    with apply_and_undo(store, create_move_to_data("cluster")) as plan:
        assert store.find_resource(DATA, "inside")["provider"] == get_provider_reference(
            store.find_resource(DATA, "own")
        )
        assert store.find_resource(DATA, "own")["parent"] == store.find_resource(DATA, "cluster")["urn"]
        assert ("pulumi:providers:aws::own" in store.read_resources(APP)) == used_by_outsider == bool(plan.warnings)


def test_move_needs_two_runs_when_provider_copy_would_fill_urn_of_reparented_provider(minio):
    app = Program(APP)
    app.add_component("x:index:Cluster", "cluster")
    app.add_resource(QUEUE, "outside", provider=app.add_provider("own"))
    store = PulumiStore(minio, app, Program(DATA))
    initial_contents = store.read_contents()
    reparent_move, cross_stack_move = create_move("own", toParent="cluster"), create_move("cluster", toStack=DATA)
    request = create_refactor(stack=APP, moves=[reparent_move, cross_stack_move])
    store.assert_rejected(request, Reason.NEEDS_TWO_RUNS, "aws::own", "Reparent or forget that provider")

    store.assert_applied(create_refactor("reparent", stack=APP, moves=[reparent_move]))
    store.assert_applied(create_refactor("move", stack=APP, moves=[cross_stack_move]))
    assert store.find_resource(APP, "outside")["provider"] == get_provider_reference(store.find_resource(APP, "own"))
    store.assert_applied(create_undo("move"))
    store.assert_applied(create_undo("reparent"))
    assert store.read_contents() == initial_contents


def test_move_needs_two_runs_when_provider_copy_would_fill_urn_of_forgotten_provider(minio):
    app, data = Program(APP), Program(DATA)
    provider = app.add_provider("own")
    app.add_resource(QUEUE, "queue", provider=provider)
    data.add_provider("own")["id"] = provider["id"]
    store = PulumiStore(minio, app, data)
    moves = [create_move("queue", fromStack=APP, toStack=DATA)]
    store.assert_rejected(create_refactor(stack=DATA, moves=moves, forget=["own"]), Reason.NEEDS_TWO_RUNS, "aws::own")
    store.assert_applied(create_refactor("forget", stack=DATA, forget=["own"]))
    with apply_and_undo(store, create_move_to_data("queue")):
        assert store.find_resource(DATA, "own")["id"] == provider["id"]


def test_move_adds_root_and_provider_when_destination_is_empty(minio):
    app, _ = create_sample_programs()
    store = PulumiStore(minio, app, Program(DATA, empty=True))
    with apply_and_undo(store, MOVE):
        assert list(store.read_resources(DATA))[:2] == [f"{oracle.ROOT}::shop-data", "pulumi:providers:aws::default"]


def test_undo_keeps_root_and_provider_when_later_deploy_uses_them(minio):
    app, _ = create_sample_programs()
    store = PulumiStore(minio, app, Program(DATA, empty=True))
    store.assert_applied(MOVE)
    store.deploy_resource(DATA, "later", provider=store.find_resource(DATA, "default"))
    store.assert_applied(create_undo())
    assert [address.split("::")[1] for address in store.read_resources(DATA)] == ["shop-data", "default", "later"]


def test_undo_moves_child_when_later_deploy_added_it(minio):
    store = create_sample_store(minio)
    store.assert_applied(MOVE)
    store.deploy_resource(DATA, "later", parent=store.find_resource(DATA, "store"))
    (warning,) = store.assert_applied(create_undo()).plan.warnings
    assert "later" in warning
    assert store.find_resource(APP, "later")["parent"] == store.find_resource(APP, "store")["urn"]


def test_undo_copies_provider_when_source_has_removed_it(minio):
    app = Program(APP)
    app.add_resource(QUEUE, "queue")
    store = PulumiStore(minio, app, Program(DATA))
    store.assert_applied(create_move_to_data("queue"))
    store.update(APP, list.pop)
    store.assert_applied(create_undo())
    assert store.find_resource(APP, "queue")["provider"] == get_provider_reference(store.find_resource(APP, "default"))


def test_undo_is_refused_when_old_parent_is_missing(minio):
    store = create_sample_store(minio)
    store.assert_applied(create_move_to_data("table", "files"))
    store.assert_applied(create_refactor("tidy", stack=APP, forget=["store"]))
    store.assert_rejected(create_undo(), Reason.CANNOT_UNDO, "Store::store")


def crash_between_writes(store):
    with fault_injection.inject_crash(fault_injection.match_request("PUT", store.get_state_key(APP))):
        store.apply(MOVE)
    abandon_run(store.create_state_set(), get_run_id(MOVE))


def test_undo_restores_initial_state_when_move_was_abandoned_between_writes(minio):
    store = create_sample_store(minio)
    initial_contents = store.read_contents()
    crash_between_writes(store)
    store.assert_applied(create_undo())
    assert store.read_contents() == initial_contents


def test_move_removes_duplicates_when_resources_are_in_both_stacks(minio):
    store, baseline_store = create_sample_store(minio), create_sample_store(minio)
    baseline_store.assert_applied(MOVE)
    crash_between_writes(store)
    plan = store.assert_applied(create_refactor("again", stack=APP, moves=MOVE.spec.moves)).plan
    assert [change.is_duplicate for change in plan.changes] == [True] * 3
    assert store.read_contents() == baseline_store.read_contents()


def test_rename_is_skipped_when_later_move_has_moved_its_parent(minio):
    store, moves = create_sample_store(minio), [create_move("table", "orders"), create_move("store", toStack=DATA)]
    store.assert_applied(create_refactor(stack=APP, moves=moves))
    assert len(store.assert_applied(create_refactor("again", stack=APP, moves=moves)).plan.skipped) == 2
    unrelated_moves = [create_move("table", "logs"), create_move("store", toStack=DATA)]
    store.assert_rejected(create_refactor("typo", stack=APP, moves=unrelated_moves), Reason.ADDRESS_NOT_FOUND, "table")


def test_move_is_refused_when_destination_has_external_resource_for_same_object(minio):
    app, data = Program(APP), Program(DATA)
    bucket = {"id": "assets", "outputs": {"arn": "arn:aws:s3:::assets"}}
    app.add_resource(BUCKET, "assets", **bucket)
    data.add_resource(BUCKET, "assets", external=True, **bucket)
    PulumiStore(minio, app, data).assert_rejected(
        create_move_to_data("assets"), Reason.DESTINATION_OCCUPIED, "forget that object first"
    )


def test_move_copies_features_and_extensions_when_resource_uses_them(minio):
    app = Program(APP)
    app.sections["extensions"] = {"ext": {"name": "crds"}}
    anchor = app.add_resource(BUCKET, "anchor")
    app.add_resource(QUEUE, "queue", taint=True, extensionRef="ext", replaceWith=[anchor["urn"]])
    store = PulumiStore(minio, app, Program(DATA))
    with apply_and_undo(store, create_move_to_data("queue")):
        document = store.read_decrypted(DATA)
        assert (document["version"], document["features"]) == (4, ["extensionParameterization", "taint"])
        assert document["checkpoint"]["latest"]["extensions"] == app.sections["extensions"]


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("default", "is a provider"), ("shop-app", "root"), ("owner", "view"), ("named", "snippet")],
)
def test_move_is_refused_when_resource_is_bound_to_its_stack(minio, name, expected_text):
    app = Program(APP)
    app.add_resource(QUEUE, "view", viewOf=app.add_resource(BUCKET, "owner")["urn"])
    app.sections["snippets"] = [{"uuid": "u1", "references": {"n": app.add_resource(BUCKET, "named")["urn"]}}]
    PulumiStore(minio, app, Program(DATA)).assert_rejected(create_move_to_data(name), Reason.UNSAFE_MOVE, expected_text)


def test_move_is_refused_when_destination_stack_is_missing(minio):
    PulumiStore(minio, create_sample_programs()[0]).assert_rejected(MOVE, Reason.STACK_NOT_FOUND, "pulumi stack init")


@pytest.mark.parametrize(
    ("provider", "expected_text"),
    [(None, "no secrets provider"), ({"type": "cloud", "state": {"url": "gcpkms://projects/p"}}, "gcpkms")],
)
def test_move_of_secret_is_refused_when_destination_has_no_supported_secrets_provider(minio, provider, expected_text):
    app, data = create_sample_programs()
    data.secrets_provider = provider
    store = PulumiStore(minio, app, data)
    store.assert_rejected(MOVE, Reason.CANNOT_DECRYPT, DATA, expected_text)
    store.assert_applied(create_move_to_data("queue"))


def test_move_requires_passphrase_when_stacks_have_different_keys(minio):
    store = create_sample_store(minio)
    store.secrets.clear()
    store.assert_rejected(MOVE, Reason.CANNOT_DECRYPT, "passphraseRef")
    app, data = create_sample_programs()
    data.secrets_provider = app.secrets_provider
    store.save(DATA, data.to_document())
    store.assert_applied(MOVE)
    assert store.find_resource(DATA, "table")["outputs"] == {"password": {"secret": SECRET}}


def test_empty_passphrase_counts_as_unset_when_it_does_not_match_stack(minio):
    store = create_sample_store(minio)
    store.secrets["STATESHIFT_PASSPHRASE"] = ""
    assert (
        "not decrypted"
        in store.assert_applied(
            create_refactor("within", stack=APP, moves=[create_move("queue", "jobs")])
        ).plan.warnings[-1]
    )
    app, key = Program(APP), oracle.derive_key("", SALTS["app"])
    app.key, app.secrets_provider["state"]["salt"] = key, f"v1:{SALTS['app']}:{oracle.encrypt(key, b'pulumi')}"
    app.add_resource(QUEUE, "queue", outputs={"token": app.create_secret()})
    store.save(APP, app.to_document())
    assert store.assert_applied(create_refactor(stack=APP, moves=[create_move("queue", "jobs")])).plan.warnings == ()


def test_move_reencrypts_secrets_when_destination_uses_kms(moto):
    kms, (app, data) = moto.create_client("kms"), create_sample_programs()
    arn = kms.create_key()["KeyMetadata"]["Arn"]
    encrypted_key = kms.encrypt(KeyId=arn, Plaintext=os.urandom(32), EncryptionContext={"team": "shop"})[
        "CiphertextBlob"
    ]
    url = f"awskms:///{arn}?context_team=shop&awssdk=v2"
    data.secrets_provider = {"type": "cloud", "state": {"url": url, "encryptedkey": b64encode(encrypted_key).decode()}}
    store = PulumiStore(moto, app, data)
    with apply_and_undo(store, MOVE):
        assert store.find_resource(DATA, "table")["outputs"] == {"password": {"secret": SECRET}}


def test_move_succeeds_when_destination_has_same_name_in_another_store(minio):
    source_store = PulumiStore(minio, create_sample_programs()[0], exportTo=["far"])
    destination_store = PulumiStore(minio, Program(APP, salt="ZGF0YXNhbHQ="))
    source_store.specs["far"] = copy.deepcopy(destination_store.specs["prod"])
    initial_contents = destination_store.read_contents()
    with apply_and_undo(
        source_store, create_refactor(stack=APP, moves=[create_move("store", toStoreRef={"name": "far"})])
    ):
        assert destination_store.find_resource(APP, "table")["outputs"] == {"password": {"secret": SECRET}}
        assert "app-table-4" not in source_store.list_tracked_ids().values()
    assert destination_store.read_contents() == initial_contents
