"""Tests the safety checks of a rollback: approval, the account, the lock, reused run names and secrets."""

import json
import threading

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.executor.attempt import RunHooks
from stateshift.executor.result import RunPhase
from stateshift.jobs import failed_deploy
from stateshift.jobs.store_factory import StoreClient
from stateshift.storage.s3 import S3ObjectStore
from tests.cdkd_rollback.stacks import (
    ACCOUNT,
    JOURNAL,
    FailedDeployFixture,
    create_creation_entry,
    create_failed_entry,
    create_journal,
    create_parameter,
    create_queue,
    create_resource,
    create_rollback_request,
    create_segment,
    create_update_entry,
    generate_name,
    get_client,
    get_notes,
    get_outcomes,
    get_parameter_value,
    list_existing_queues,
    with_properties,
)
from tests.helpers import fault_injection
from tests.helpers.cdkd import PENDING_MOVES_KEY, RENAME, create_pending_move, create_sample_store, create_state
from tests.helpers.store import SECRET, create_rollback, create_undo


@pytest.fixture
def queue(aws):
    return create_queue(aws)


@pytest.fixture
def store(minio, aws, queue):
    return FailedDeployFixture(minio, aws, {"Jobs": queue}, create_segment(create_creation_entry("Jobs", queue)))


def test_rollback_requires_new_approval_when_journal_changes(store, aws, queue):
    before = store.list_etags()
    waiting = store.apply(create_rollback_request())
    assert (waiting.reason, store.list_etags(), store.read_records()) == (Reason.AWAITING_APPROVAL, before, [])
    assert ACCOUNT in waiting.plan.side_effects[0]

    def apply_approved(plan):
        return store.apply(create_rollback(failedDeploy={"stack": "Shop"}, approvedPlan=plan.id))

    store.save("Shop", create_journal(*store.journal["segments"], create_segment()), JOURNAL)
    stale = apply_approved(waiting.plan)
    assert (stale.reason, list_existing_queues(aws, queue)) == (Reason.AWAITING_APPROVAL, [True])
    assert (apply_approved(stale.plan).reason, list_existing_queues(aws, queue)) == (Reason.APPLIED, [False])


def test_rollback_is_rejected_when_credentials_are_for_another_account(minio, aws, queue):
    foreign_queue = json.loads(json.dumps(queue).replace(ACCOUNT, "999999999999"))
    FailedDeployFixture(
        minio, aws, {"Jobs": foreign_queue}, create_segment(create_creation_entry("Jobs", foreign_queue))
    ).assert_rejected(create_rollback_request(), Reason.WRONG_ACCOUNT, "999999999999", ACCOUNT)
    FailedDeployFixture(
        minio, aws, {"Jobs": foreign_queue, "Ours": queue}, create_segment(create_creation_entry("Jobs", foreign_queue))
    ).assert_rejected(create_rollback_request(), Reason.WRONG_ACCOUNT)
    assert list_existing_queues(aws, queue) == [True]


def test_rollback_keeps_record_of_missing_resource_when_account_is_unverified(minio, aws):
    group = create_resource("Logs::LogGroup", generate_name())
    store = FailedDeployFixture(minio, aws, {"Logs": group}, create_segment(create_creation_entry("Logs", group)))

    result = store.roll_back()

    assert "No record names an AWS account" in result.plan.warnings[0]
    assert (result.reason, get_outcomes(result), store.tracked) == (
        Reason.PARTIAL,
        {"Logs": "Warning"},
        {"Logs": group},
    )


def test_resume_keeps_record_of_missing_resource_when_account_is_unverified(minio, aws):
    live, group = create_parameter(aws, "new") | {"attributes": {}}, create_resource("Logs::LogGroup", generate_name())
    deploy = create_segment(
        create_creation_entry("Logs", group), create_update_entry("P", with_properties(live, Value="old"), live)
    )
    store = FailedDeployFixture(minio, aws, {"Logs": group, "P": live}, deploy)

    result = store.create_runner().resume("prod", interrupt_after_first_operation(store).run)

    assert (get_outcomes(result), store.tracked["Logs"]) == ({"P": "Done", "Logs": "Warning"}, group)


def test_rollback_is_rejected_when_orphan_is_misspelled(store):
    store.assert_rejected(create_rollback_request(orphan=["jobs"]), Reason.ADDRESS_NOT_FOUND, "jobs", "Jobs")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"segments": []}, Reason.NOTHING_TO_REVERT),
        ({"region": "eu-west-1"}, Reason.WRONG_STORE),
        ({"stackName": "Other"}, Reason.WRONG_STORE),
        ({"segments": [create_segment(reason="nested-pending-parent")]}, Reason.UNSUPPORTED_STATE),
    ],
)
def test_rollback_is_rejected_when_journal_is_empty_foreign_or_nested(store, change, reason):
    store.save("Shop", store.journal | change, JOURNAL)
    store.assert_rejected(create_rollback_request(), reason, "Shop")


def test_rollback_is_rejected_when_stack_has_pending_move(store):
    store.put(PENDING_MOVES_KEY, json.dumps({"moves": [create_pending_move("Jobs", "Jobs", "Shop")]}))
    store.assert_rejected(create_rollback_request(), Reason.UNFINISHED_MOVE, "Jobs")


def test_rollback_is_rejected_when_store_is_not_cdkd(store):
    store.specs["prod"] |= {"tool": "terraform", "terraform": {"locking": "LockfileOnly"}}
    store.assert_rejected(create_rollback_request(), Reason.WRONG_STORE, "only cdkd")


def test_rollback_waits_when_cdkd_holds_lock(store, aws, queue):
    store.lock("Shop")
    assert (store.roll_back().reason, list_existing_queues(aws, queue)) == (Reason.LOCK_HELD, [True])
    store.force_unlock()
    assert store.roll_back().reason is Reason.APPLIED


def test_rollback_keeps_queue_when_another_stack_tracks_it(store, aws, queue):
    store.save("Other", create_state("Other", {"Theirs": queue}))
    store.save("Damaged", b"{")
    result = store.roll_back()
    assert (result.plan.operations[0].action, list_existing_queues(aws, queue), store.tracked) == ("shared", [True], {})


def test_rollback_keeps_queue_when_queue_predates_deploy(store, aws, queue, monkeypatch):
    # No emulator can backdate a queue, so the maximum deploy duration is made negative.
    monkeypatch.setattr("stateshift.tools.cdkd.rollback.operation_runner._MAX_DEPLOY_MILLIS", -1000)
    result = store.roll_back()
    assert (result.reason, list_existing_queues(aws, queue)) == (Reason.PARTIAL, [True])
    assert "`orphan`" in get_notes(result)["Jobs"]


def test_rollback_sets_lock_operation_to_rollback(minio, aws):
    store, _ = create_two_updates(minio, aws)
    interrupt_after_first_operation(store)
    assert store.load("Shop", "lock.json")["operation"] == "rollback"


def list_versions(store, file):
    response = store.server.s3.list_object_versions(Bucket=store.bucket, Prefix=store.prefix)
    names = (version["Key"].rpartition("/")[2] for version in response["Versions"])
    return [name for name in names if name.startswith(file)]


def test_rollback_purges_only_journal_versions(store):
    store.save("Shop", store.journal, JOURNAL)
    for _ in range(2):
        store.save("Shop", {}, f"{JOURNAL}.copy")

    assert store.roll_back().reason is Reason.APPLIED

    assert (list_versions(store, JOURNAL), len(list_versions(store, "state.json"))) == ([f"{JOURNAL}.copy"] * 2, 2)


def test_rollback_succeeds_with_hint_when_purge_is_denied(store, monkeypatch):
    def raise_access_denied(bucket, key):
        raise TerminalError(Reason.ACCESS_DENIED, "Denied.")

    monkeypatch.setattr(S3ObjectStore, "purge_old_versions", raise_access_denied)
    result = store.roll_back()
    assert (result.reason, "s3:DeleteObjectVersion" in result.message) == (Reason.APPLIED, True)


def test_list_stacks_with_journal_omits_stacks_without_journal(store):
    store.save("Calm", create_state("Calm", {}))
    assert failed_deploy.list_stacks_with_journal(StoreClient("prod", store)) == ["Shop/us-east-1"]


def test_rollback_stalls_when_used_name_meets_new_journal(store, aws):
    store.roll_back()
    assert store.roll_back().reason is Reason.APPLIED
    later = create_queue(aws)
    store.update("Shop", lambda document: document["resources"].update(Later=later))
    store.save("Shop", create_journal(create_segment(create_creation_entry("Later", later))), JOURNAL)

    store.assert_rejected(create_rollback_request(), Reason.NAME_SPENT, "new name")

    assert store.create_runner().get_status(create_rollback_request()).reason is Reason.NAME_SPENT
    assert list_existing_queues(aws, later) == [True]
    store.assert_rejected(create_undo("back"), Reason.CANNOT_UNDO)
    assert store.roll_back("again").reason is Reason.APPLIED


def test_rollback_keeps_dependencies_for_next_run_when_delete_fails(minio, aws):
    s3, name, base, independent, older = (
        get_client(aws, "s3"),
        generate_name(),
        create_queue(aws),
        create_queue(aws),
        create_queue(aws),
    )
    s3.create_bucket(Bucket=name)
    s3.put_object(Bucket=name, Key="order", Body=b"1")
    records = {"Base": base, "Bucket": create_resource("S3::Bucket", name, {}, "Base"), "Free": independent}
    newest = create_segment(*(create_creation_entry(address, record) for address, record in records.items()))
    store = FailedDeployFixture(
        minio, aws, records | {"Older": older}, create_segment(create_creation_entry("Older", older)), newest
    )

    result = store.roll_back()

    assert (result.reason, result.phase, result.is_open) == (Reason.PARTIAL, RunPhase.STALLED, False)
    assert get_outcomes(result) == {"Bucket": "Failed", "Base": "Failed", "Free": "Done"}
    assert "BucketNotEmpty" in get_notes(result)["Bucket"]
    assert "Bucket cannot be rolled back" in get_notes(result)["Base"]
    assert (list_existing_queues(aws, base, independent, older), len(store.journal["segments"])) == (
        [True, False, True],
        2,
    )
    assert store.roll_back().reason is Reason.PARTIAL

    assert store.roll_back("again", orphan=["Bucket"]).reason is Reason.APPLIED
    assert (list_existing_queues(aws, base, older), store.tracked, store.journal) == ([False, False], {}, None)
    assert s3.get_object(Bucket=name, Key="order")["Body"].read() == b"1"


def test_rollback_removes_reverted_failed_entry_when_journal_remains(minio, aws):
    old, custom = create_parameter(aws, "new"), create_resource("Custom::Seed", "x")
    failed_entry = create_failed_entry("UPDATE", "Banner", old, previousState=with_properties(old, Value="old"))
    store = FailedDeployFixture(
        minio,
        aws,
        {"Banner": old, "Seed": custom},
        create_segment(create_creation_entry("Seed", custom), failed_entries=[failed_entry]),
    )

    assert store.roll_back(revertFailed=True).reason is Reason.PARTIAL

    assert get_parameter_value(aws, old) == "old"
    assert "failedOperations" not in store.journal["segments"][0]


def create_two_updates(minio, aws):
    records = {name: create_parameter(aws, "new") for name in "AB"}
    updates = (
        create_update_entry(name, with_properties(record, Value="old"), record) for name, record in records.items()
    )
    return FailedDeployFixture(minio, aws, records, create_segment(*updates)), records


def interrupt_after_first_operation(store):
    cancel_event = threading.Event()
    hooks = RunHooks(lambda record, step: record.progress and cancel_event.set(), cancel_event)
    return store.create_runner(hooks).apply(create_rollback_request(), approve=True)


def test_rollback_keeps_lock_and_resumes_when_cancelled(minio, aws):
    store, records = create_two_updates(minio, aws)

    result = interrupt_after_first_operation(store)

    assert (result.reason, result.is_open, get_outcomes(result)) == (Reason.INTERRUPTED, True, {"B": "Done"})
    assert [get_parameter_value(aws, records[name]) for name in "AB"] == ["new", "old"]
    assert [store.tracked[name]["properties"]["Value"] for name in "AB"] == ["new", "old"]
    assert store.list_locks_and_markers() == [store.get_state_key("Shop", "lock.json")]
    assert store.create_runner().resume("prod", result.run).reason is Reason.APPLIED
    assert get_parameter_value(aws, records["A"]) == "old"


@pytest.mark.parametrize("deploy", ["succeeded", "failed"])
def test_resume_makes_no_changes_when_cdkd_deployed_after_interruption(minio, aws, deploy):
    store, records = create_two_updates(minio, aws)
    interrupt_after_first_operation(store)
    store.force_unlock()
    store.save(
        "Shop",
        create_journal(*store.journal["segments"], create_segment(create_creation_entry("A", records["A"]))),
        JOURNAL,
    )
    if deploy == "succeeded":
        store.delete(store.get_state_key("Shop", JOURNAL))

    result = store.roll_back()

    assert (result.reason, get_parameter_value(aws, records["A"]), store.list_locks_and_markers()) == (
        Reason.PARTIAL,
        "new",
        [],
    )


def test_rollback_stops_before_next_write_when_lock_is_forced(minio, aws):
    store, records = create_two_updates(minio, aws)
    with fault_injection.pause_worker(fault_injection.match_request("POST", "/", 1), lambda: store.lock("Shop")):
        result = store.roll_back()
    assert (result.reason, store.tracked, get_parameter_value(aws, records["A"])) == (Reason.LOCK_LOST, records, "new")


def test_rollback_deletes_concurrently_without_blocking_other_runs(minio, aws):
    records = {name: create_queue(aws) for name in "ABC"}
    store = FailedDeployFixture(
        minio, aws, records, create_segment(*(create_creation_entry(name, record) for name, record in records.items()))
    )
    other_store, results = create_sample_store(minio), []
    barrier = threading.Barrier(3, lambda: results.append(other_store.apply(RENAME)), timeout=60)

    def wait_for_all_deletes(request, send):
        if request.method == "POST" and threading.current_thread().name.startswith("replay"):
            barrier.wait()
        return send()

    with fault_injection.intercept_requests(wait_for_all_deletes):
        result = store.roll_back()

    assert [run_result.reason for run_result in (result, results[0])] == [Reason.APPLIED] * 2
    assert list_existing_queues(aws, *records.values()) == [False] * 3


def test_rollback_deletes_state_and_registration_when_first_deploy_failed(minio, aws, queue):
    store = FailedDeployFixture(
        minio,
        aws,
        {"Jobs": queue},
        create_segment(create_creation_entry("Jobs", queue), initialDeploy=True),
        version=16,
        bucket=minio.create_bucket(),
    )
    marker = {"Bucket": store.bucket, "Key": "_cdkd-registry/us-east-1/Shop.json"}
    minio.s3.put_object(**marker, Body=json.dumps({"prefix": store.prefix}))

    assert store.roll_back().reason is Reason.APPLIED

    assert list(store.list_etags()) == [store.get_state_key("Shop", "retained.json")]
    assert minio.s3.list_objects_v2(Bucket=store.bucket, Prefix=marker["Key"])["KeyCount"] == 0


def create_secret(aws, value=SECRET):
    return get_client(aws, "secretsmanager").create_secret(Name=generate_name(), SecretString=value)


def test_rollback_hides_secret_when_aws_error_quotes_it(minio, aws, queue):
    token = "{{resolve:secretsmanager:" + create_secret(aws)["ARN"] + "}}"
    redrive = {"deadLetterTargetArn": f"arn:aws:sqs:us-east-1:{ACCOUNT}:{token}", "maxReceiveCount": 1}
    with pytest.raises(Exception, match=SECRET):
        get_client(aws, "sqs").set_queue_attributes(
            QueueUrl=queue["physicalId"], Attributes={"RedrivePolicy": json.dumps(redrive).replace(token, SECRET)}
        )
    store = FailedDeployFixture(
        minio,
        aws,
        {"Jobs": queue},
        create_segment(create_update_entry("Jobs", with_properties(queue, RedrivePolicy=redrive), queue)),
    )

    result = store.roll_back()

    assert "sqs:SetQueueAttributes failed" in get_notes(result)["Jobs"]
    assert SECRET not in repr((result, store.read_records(), store.load("Shop"), store.journal))


def test_rollback_resolves_deployed_secret_version_without_storing_it(minio, aws):
    first, live = create_secret(aws), create_parameter(aws, "new")
    get_client(aws, "secretsmanager").put_secret_value(SecretId=first["ARN"], SecretString="rotated")
    token = "{{resolve:secretsmanager:" + first["Name"] + ":SecretString:::}}"
    old = with_properties(live, Value=f"a-{token}") | {
        "referenceProvenance": {token: {"versions": [first["VersionId"]]}}
    }
    store = FailedDeployFixture(minio, aws, {"P": live}, create_segment(create_update_entry("P", old, live)))

    assert store.roll_back().reason is Reason.APPLIED

    assert (get_parameter_value(aws, live), store.tracked) == (f"a-{SECRET}", {"P": old})


def test_revert_fails_without_sending_reference_when_secret_is_missing(minio, aws):
    live = create_parameter(aws, "new")
    store = FailedDeployFixture(
        minio,
        aws,
        {"P": live},
        create_segment(create_update_entry("P", with_properties(live, Value="{{resolve:ssm-secure:/no:1}}"), live)),
    )
    assert (get_outcomes(store.roll_back()), get_parameter_value(aws, live)) == ({"P": "Failed"}, "new")


@pytest.mark.parametrize(
    ("change", "is_rewritten"), [({"Description": "new"}, False), ({"GenerateSecretString": {}}, True)]
)
def test_revert_rewrites_secret_value_only_when_value_changed(minio, aws, change, is_rewritten):
    arn = create_secret(aws)["ARN"]
    generator_options = {
        "SecretStringTemplate": '{"user": "shop"}',
        "GenerateStringKey": "password",
        "PasswordLength": 12,
    }
    old = create_resource(
        "SecretsManager::Secret", arn, {"Description": "old", "GenerateSecretString": generator_options}
    )
    store = FailedDeployFixture(
        minio,
        aws,
        {"S": with_properties(old, **change)},
        create_segment(create_update_entry("S", old, with_properties(old, **change))),
    )

    assert store.roll_back().reason is Reason.APPLIED

    value = get_client(aws, "secretsmanager").get_secret_value(SecretId=arn)["SecretString"]
    assert len(json.loads(value)["password"]) == 12 if is_rewritten else value == SECRET


def test_rollback_keeps_group_membership_when_another_record_declares_it(minio, aws):
    iam, name = get_client(aws, "iam"), generate_name()
    iam.create_group(GroupName=name)
    for user in (name, f"{name}-2"):
        iam.create_user(UserName=user)
        iam.add_user_to_group(GroupName=name, UserName=user)
    existing = create_resource("IAM::UserToGroupAddition", "Kept", {"GroupName": name, "Users": [name]})
    added = with_properties(existing, Users=[name, f"{name}-2"]) | {"physicalId": "Added"}

    FailedDeployFixture(
        minio, aws, {"Kept": existing, "Added": added}, create_segment(create_creation_entry("Added", added))
    ).roll_back()

    assert [user["UserName"] for user in iam.get_group(GroupName=name)["Users"]] == [name]


def test_rollback_restores_policy_when_new_record_overwrote_it(minio, aws):
    iam, name = get_client(aws, "iam"), generate_name()
    old, new = (
        {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Action": action, "Resource": "*"}]}
        for action in ("s3:*", "sqs:*")
    )
    iam.create_role(RoleName=name, AssumeRolePolicyDocument="{}")
    iam.put_role_policy(RoleName=name, PolicyName="p", PolicyDocument=json.dumps(new))
    existing = create_resource("IAM::Policy", "p", {"PolicyName": "p", "Roles": [name], "PolicyDocument": old})
    added = with_properties(existing, PolicyDocument=new)
    store = FailedDeployFixture(
        minio, aws, {"Kept": existing, "Added": added}, create_segment(create_creation_entry("Added", added))
    )

    assert store.roll_back().reason is Reason.APPLIED

    assert iam.get_role_policy(RoleName=name, PolicyName="p")["PolicyDocument"] == old


@pytest.mark.parametrize(
    ("case", "outcome"), [("unowned", "Done"), ("created later", "Warning"), ("another stack's", "Warning")]
)
@pytest.mark.parametrize("identity", ["token", None])
def test_rollback_deletes_leaked_resource_only_when_it_has_no_other_owner(minio, aws, queue, case, outcome, identity):
    failed_entry = create_failed_entry(
        "CREATE", "Jobs", queue, physicalIdRecoveredFromError=True, createdResourceIdentity=identity
    )
    store = FailedDeployFixture(
        minio,
        aws,
        {},
        create_segment(failed_entries=[failed_entry], **({"timestamp": 1} if case == "created later" else {})),
        version=16,
    )
    if case == "another stack's":
        store.save("Other", create_state("Other", {"Adopted": queue}))
    assert (get_outcomes(store.roll_back()), list_existing_queues(aws, queue)) == (
        {"Jobs": outcome},
        [outcome != "Done"],
    )
