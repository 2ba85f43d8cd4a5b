import json

import pytest

from stateshift.api.reasons import Reason
from tests.helpers import fault_injection
from tests.helpers.alchemy import (
    APP,
    RENAME,
    AlchemyStore,
    DeployResult,
    add_guard,
    create_action_row,
    create_row,
    create_sample_store,
    create_unnamed_row,
    derive_instance_id,
    derive_name_fields,
    to_old_generation,
)
from tests.helpers.store import create_move, create_refactor


def create_renames(*moves, name="split"):
    return create_refactor(name, stack=APP, moves=list(moves))


def test_rename_causes_one_update_of_same_instance(minio):
    store = create_sample_store(minio)
    before = store.read_rows()["Queue"]
    store.assert_applied(RENAME)
    after = store.read_rows()["Jobs"]
    assert after.pop("stateshift") == {"branded": "shop/prod/Queue"}
    assert after == before | derive_name_fields("Jobs") | {
        "status": "updating",
        "removalPolicy": "retain",
        "old": add_guard(to_old_generation(before)),
    }
    program = ["Store/Key", "Store/Db", "Jobs", "Legacy", "Api"]
    assert store.deploy_program(APP, program) == DeployResult(updated=["Jobs"])
    assert store.deploy_program(APP, program) == DeployResult()


def test_old_program_only_forgets_moved_row_when_guard_is_disabled(minio):
    store = create_sample_store(minio)
    old_program = list(store.read_rows())
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("Queue", "Jobs")], guard=False))
    assert store.preview_deploy(APP, old_program) == DeployResult(created=["Queue"], forgotten=["Jobs"])


def test_rename_keeps_policy_when_row_is_protected(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue", removalPolicy="protect")]})
    store.assert_applied(RENAME)
    assert store.read_rows()["Jobs"]["removalPolicy"] == "protect"


def test_rename_updates_downstream_in_all_generations_and_writes_no_other_row(minio):
    store = AlchemyStore(
        minio,
        {
            APP: [
                create_row("Db", "Api", "Queue"),
                create_action_row("Seed", "Queue"),
                create_row("Queue"),
                create_row("Api"),
            ]
        },
    )
    store.assert_applied(create_renames(create_move("Db", "Table"), name="first"))
    expected_etag = store.list_etags()[f"{APP}/Api.json"]
    store.assert_applied(RENAME)
    rows = store.read_rows()
    assert rows["Table"]["downstream"] == rows["Table"]["old"]["downstream"] == ["Api", "Jobs"]
    assert rows["Seed"] == create_action_row("Seed", "Jobs")
    assert store.list_etags()[f"{APP}/Api.json"] == expected_etag


def test_rename_keeps_old_generation_when_row_is_renamed_twice(minio):
    store = create_sample_store(minio)
    store.assert_applied(RENAME)
    store.assert_applied(create_renames(create_move("Jobs", "Work/Jobs"), name="again"))
    assert store.read_rows()["Work/Jobs"]["old"] == add_guard(
        to_old_generation(create_row("Queue", "Api")), "StateRefactor default/again"
    )


def test_rename_moves_member_rows_when_source_is_namespace(minio):
    slashed = create_row("Site/x", logicalId="Site/x")
    del slashed["namespace"]
    rows = [
        create_row("Site"),
        create_row("Site/Cdn/Raw", "Site"),
        create_action_row("Site/Seed"),
        create_row("Sitemap"),
        slashed,
    ]
    store = AlchemyStore(minio, {APP: rows})
    store.assert_applied(create_renames(create_move("Site", "Web/Shop")))
    rows = store.read_rows()
    assert set(rows) == {"Web/Shop", "Web/Shop/Cdn/Raw", "Web/Shop/Seed", "Sitemap", "Site/x"}
    raw = rows["Web/Shop/Cdn/Raw"]
    assert raw["namespace"] == {"Id": "Cdn", "Parent": {"Id": "Shop", "Parent": {"Id": "Web"}}}
    assert (raw["logicalId"], raw["downstream"]) == ("Raw", ["Web/Shop"])
    assert rows["Web/Shop/Seed"] == create_action_row("Web/Shop/Seed")


@pytest.mark.parametrize(
    ("source", "destination", "logical_id", "namespace"),
    [
        ("Git", "Code", "org/repo", {"Id": "Code"}),
        ("Git/org/repo", "Code/org/repo", "org/repo", {"Id": "Code"}),
        ("Git/org/repo", "org/repo", "org/repo", None),
        ("Git/org/repo", "Git/org/other", "org/other", {"Id": "Git"}),
        ("Git/org/repo", "Code/Repo", "Repo", {"Id": "Code"}),
    ],
)
def test_rename_keeps_logical_id_whole_when_it_contains_slash(minio, source, destination, logical_id, namespace):
    store = AlchemyStore(minio, {APP: [create_row("Git/org/repo", logicalId="org/repo", namespace={"Id": "Git"})]})
    store.assert_applied(create_renames(create_move(source, destination)))
    (moved,) = store.read_rows().values()
    assert (moved["logicalId"], moved.get("namespace")) == (logical_id, namespace)


def test_formerly_selects_older_id_and_drops_duplicate_and_skips_reused_id(minio):
    duplicate = create_row("Oldest", instanceId=derive_instance_id("Older"))
    store = AlchemyStore(
        minio, {APP: [create_row("Older"), duplicate, create_row("Reused"), create_row("Key", "Older", "Oldest")]}
    )
    store.assert_applied(create_renames(create_move("Old", "New", formerly=["Older", "Oldest", "Reused"])))
    assert store.read_ids() == {
        "New": derive_instance_id("Older"),
        "Reused": derive_instance_id("Reused"),
        "Key": derive_instance_id("Key"),
    }
    assert store.read_rows()["Key"]["downstream"] == ["New"]


def test_rename_removes_duplicate_when_native_rename_was_interrupted(minio):
    store = AlchemyStore(
        minio, {APP: [create_row("Queue"), create_row("Jobs", instanceId=derive_instance_id("Queue"))]}
    )
    assert store.preview_deploy(APP, ["Jobs"]).deleted == ["Queue"]
    store.assert_applied(RENAME)
    assert store.preview_deploy(APP, ["Jobs"]) == DeployResult(updated=["Jobs"])


def test_rename_is_refused_when_duplicate_row_is_unlisted(minio):
    store = AlchemyStore(
        minio, {APP: [create_row("Queue"), create_row("Copy", instanceId=derive_instance_id("Queue"))]}
    )
    store.assert_rejected(RENAME, Reason.UNSAFE_MOVE, "Copy in shop/prod", "`formerly`")


@pytest.mark.parametrize(
    ("jobs", "move"),
    [
        (create_unnamed_row("Queue") | derive_name_fields("Jobs"), create_move("Queue", "Jobs")),
        (
            create_row("Jobs", status="updating", old=create_row("Jobs"), stateshift={"branded": f"{APP}/Queue"}),
            create_move("Queue", "Jobs"),
        ),
        (create_row("Jobs"), create_move("Tasks", "Jobs", formerly=["Queue"])),
    ],
    ids=["named after it", "tagged with it", "only in formerly"],
)
def test_rename_is_skipped_when_another_resource_reuses_source(minio, jobs, move):
    store = AlchemyStore(minio, {APP: [create_row("Queue", instanceId=derive_instance_id("newcomer")), jobs]})
    store.assert_rejected(
        create_renames(move, create_move("Jobs", "Work")), Reason.DESTINATION_OCCUPIED, "list that move first"
    )
    before = store.list_etags()
    plan = store.assert_applied(create_renames(move)).plan
    assert "Queue in shop/prod now holds another object" in plan.warnings[0]
    assert store.list_etags() == before


def test_rename_requires_id_when_destination_has_no_evidence_of_origin(minio):
    store = AlchemyStore(minio, {APP: [create_row("Queue"), create_unnamed_row("Jobs")]})
    store.assert_rejected(RENAME, Reason.DESTINATION_OCCUPIED, "`id`")
    before = store.list_etags()
    assert store.assert_applied(
        create_renames(create_move("Queue", "Jobs", id=derive_instance_id("Jobs")))
    ).plan.skipped
    assert store.list_etags() == before


def test_rename_is_idempotent_when_destination_is_inside_source(minio):
    store = AlchemyStore(minio, {APP: [create_row("Db"), create_row("Db/Key"), create_row("Site/Cdn")]})
    moves = create_move("Db", "Db/Main"), create_move("Site", "Site/Web")
    store.assert_applied(create_renames(*moves))
    store.deploy_resource(APP, "Db/Backup")
    assert len(store.assert_applied(create_renames(*moves, name="again")).plan.skipped) == 2
    assert set(store.read_rows()) == {"Db/Main", "Db/Main/Key", "Db/Backup", "Site/Web/Cdn"}
    store.deploy_resource(APP, "Site/Dns")
    store.assert_rejected(create_renames(*moves, name="unclear"), Reason.AMBIGUOUS, "Site/Dns")


def test_rename_is_refused_when_types_differ(minio):
    other = create_row("Jobs", resourceType="AWS.S3.Bucket", instanceId=derive_instance_id("Queue"))
    store = AlchemyStore(minio, {APP: [create_row("Queue"), other]})
    store.assert_rejected(RENAME, Reason.DESTINATION_OCCUPIED, "AWS.S3.Bucket")
    store.assert_rejected(
        create_renames(create_move("Queue", "Work", type="AWS.SNS.Topic")), Reason.IDENTITY_MISMATCH, "AWS.SQS.Queue"
    )


def test_run_is_refused_when_two_moves_share_source(minio):
    claims = create_renames(create_move("Queue", "Jobs"), create_move("Legacy", "Archive", formerly=["Queue"]))
    create_sample_store(minio).assert_rejected(claims, Reason.AMBIGUOUS, "moves[0] and moves[1] both claim Queue")


def test_shift_is_applied_and_swap_requires_temporary_name(minio):
    store = AlchemyStore(minio, {APP: [create_row("A", "B"), create_row("B")]})
    store.assert_rejected(
        create_renames(create_move("A", "B"), create_move("B", "A")), Reason.DESTINATION_OCCUPIED, "temporary address"
    )
    store.assert_applied(create_renames(create_move("B", "C"), create_move("A", "B")))
    assert store.read_ids() == {"B": derive_instance_id("A"), "C": derive_instance_id("B")}
    store.assert_applied(
        create_renames(create_move("B", "Spare"), create_move("C", "B"), create_move("Spare", "C"), name="swap")
    )
    assert store.read_ids() == {"C": derive_instance_id("A"), "B": derive_instance_id("B")}
    assert store.read_rows()["C"]["downstream"] == ["B"]


def test_rename_repairs_row_when_file_name_cannot_encode_its_id(minio):
    store = AlchemyStore(minio, {APP: [create_row("a__b"), create_row("Queue")]})
    store.assert_rejected(
        create_renames(create_move("Queue", "a/b")), Reason.DESTINATION_OCCUPIED, "share its file with a__b"
    )
    store.assert_applied(create_renames(create_move("a__b", "a-b")))
    assert set(store.read_rows()) == {"a-b", "Queue"}


def test_forget_removes_row_and_its_dependencies(minio):
    store = create_sample_store(minio)
    result = store.assert_applied(create_refactor(stack=APP, forget=["Api", "Store"]))
    assert store.read_rows() == {"Queue": create_row("Queue"), "Legacy": create_row("Legacy")}
    assert sorted(map(str, result.plan.removed_dependencies)) == [
        "Api -> Legacy in shop/prod",
        "Api -> Queue in shop/prod",
    ]


def test_rename_preserves_unknown_fields_number_text_and_s3_metadata(minio):
    store = AlchemyStore(minio)
    body = json.dumps(create_row("Queue", future={"n": "NUMBER", "text": "é"})).replace('"NUMBER"', "1.50e+21")
    store.put(f"{APP}/Queue.json", body.encode(), Metadata={"team": "shop"}, Tagging="tier=gold")
    store.assert_applied(RENAME)
    assert store.get(f"{APP}/Jobs.json").count(b'"n": 1.50e+21,') == 2
    assert store.read_rows()["Jobs"]["future"]["text"] == "é"
    object_parameters = {"Bucket": store.bucket, "Key": f"{store.prefix}/{APP}/Jobs.json"}
    assert minio.s3.head_object(**object_parameters)["Metadata"] == {"team": "shop"}
    assert minio.s3.get_object_tagging(**object_parameters)["TagSet"] == [{"Key": "tier", "Value": "gold"}]


def test_rename_is_unaffected_when_row_has_bom_and_crlf(minio):
    clean, edited = AlchemyStore(minio, {APP: [create_row("Queue")]}), AlchemyStore(minio)
    edited.put(f"{APP}/Queue.json", json.dumps(create_row("Queue"), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    for store in (clean, edited):
        store.assert_applied(RENAME)
    assert edited.read_contents() == clean.read_contents()


def test_row_is_downloaded_once_when_stage_is_read_repeatedly(minio):
    store = create_sample_store(minio)
    with fault_injection.record_requests() as requests:
        plan = store.create_runner().plan(RENAME).plan
        store.assert_applied(
            create_refactor(stack=APP, moves=[create_move("Queue", "Jobs")], approval="Manual", approvedPlan=plan.id)
        )
    fetches = [request for request in requests if request.method == "GET" and request.path.endswith("/Api.json")]
    assert len(fetches) == 2  # Once for the plan, and once for the run.


def test_metadata_keys_never_have_json_suffix(minio):
    store = create_sample_store(minio)
    store.assert_applied(RENAME)
    metadata_objects = minio.s3.list_objects_v2(Bucket=store.bucket, Prefix=f"{store.prefix}/_stateshift/")["Contents"]
    assert {item["Key"].rpartition(".")[2] for item in metadata_objects} == {"record", "copy", "journal", "id"}
    assert store.list_locks_and_markers() == []
