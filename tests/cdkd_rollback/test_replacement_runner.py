"""Tests the rollback of replacements, and of records that use Cloud Control."""

import json

import pytest

from stateshift.api.reasons import Reason
from tests.cdkd_rollback.samples import SAMPLES, ApiClient
from tests.cdkd_rollback.stacks import (
    FailedDeployFixture,
    create_creation_entry,
    create_failed_entry,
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

RETAIN_ON_REPLACE = {"updateReplacePolicy": "Retain"}


def delete_queue(aws, record):
    get_client(aws, "sqs").delete_queue(QueueUrl=record["physicalId"])
    return record


CASES = {
    # Whether the old queue exists, entry fields, new record fields; expected outcome, existing queues, tracked queue.
    "deleted": (False, {}, {}, "Done", [True, False], "old"),
    "its name is taken": (True, {}, {}, "Failed", [True, True], "new"),
    "retained": (True, {"oldResourceRetained": True}, {}, "Done", [True, False], "old"),
    "retained, but gone": (False, {"oldResourceRetained": True}, {}, "Failed", [False, True], "new"),
    "both retained": (True, {"oldResourceRetained": True}, RETAIN_ON_REPLACE, "Warning", [True, True], "old"),
    "deferred": (True, {"oldResourceMaySurvive": "deferred"}, {}, "Done", [True, False], "old"),
    "deferred, and gone": (False, {"oldResourceMaySurvive": "deferred"}, {}, "Done", [True, False], "old"),
    "unconfirmed": (True, {"oldResourceMaySurvive": "unconfirmed"}, {}, "Failed", [True, True], "new"),
    "deleted first": (False, {"oldDeletedBeforeCreate": True}, {}, "Done", [True, False], "old"),
}


@pytest.mark.parametrize("case", CASES)
def test_replacement_restores_old_resource_or_keeps_new_resource(minio, aws, case):
    old_exists, fields, policy, outcome, expected_existing, tracked = CASES[case]
    queues = {
        "old": create_queue(aws) if old_exists else delete_queue(aws, create_queue(aws)),
        "new": create_queue(aws) | policy,
    }
    store = FailedDeployFixture(
        minio,
        aws,
        {"Jobs": queues["new"]},
        create_segment(create_update_entry("Jobs", *queues.values(), **fields)),
        version=16,
    )

    result = store.roll_back()

    assert get_outcomes(result) == {"Jobs": outcome}, get_notes(result)
    assert list_existing_queues(aws, *queues.values()) == expected_existing
    assert store.tracked == {"Jobs": queues[tracked]}


@pytest.mark.parametrize("old_exists", [True, False])
def test_replacement_deletes_new_database_only_when_retained_database_exists(minio, aws, old_exists):
    api, samples = (
        ApiClient(aws),
        [SAMPLES["AWS::RDS::DBInstance"].create_sample(ApiClient(aws), generate_name()) for _ in range(2)],
    )
    old, new = (
        create_resource("RDS::DBInstance", sample.id, sample.properties, attributes=sample.attributes)
        for sample in samples
    )
    if not old_exists:
        api("rds.delete_db_instance", DBInstanceIdentifier=old["physicalId"], SkipFinalSnapshot=True)

    result = FailedDeployFixture(
        minio, aws, {"Db": new}, create_segment(create_update_entry("Db", old | RETAIN_ON_REPLACE, new))
    ).roll_back()

    assert get_outcomes(result) == {"Db": "Done" if old_exists else "Failed"}
    assert [bool(sample.exists()) for sample in samples] == [old_exists, not old_exists]


def test_replacement_derives_name_from_old_id_when_name_was_generated(minio, aws):
    old, new = delete_queue(aws, create_queue(aws)) | {"properties": {"DelaySeconds": 7}}, create_queue(aws)
    result = FailedDeployFixture(
        minio, aws, {"Jobs": new}, create_segment(create_update_entry("Jobs", old, new))
    ).roll_back()

    assert result.plan.warnings == ("Will be re-created empty: Jobs.",)
    response = get_client(aws, "sqs").get_queue_attributes(QueueUrl=old["physicalId"], AttributeNames=["DelaySeconds"])
    assert response["Attributes"] == {"DelaySeconds": "7"}


def test_replacement_deletes_recreated_resource_when_configuration_fails(minio, aws):
    redrive = {"deadLetterTargetArn": "arn:aws:sqs:us-east-1:123456789012:missing", "maxReceiveCount": 1}
    old, new = with_properties(delete_queue(aws, create_queue(aws)), RedrivePolicy=redrive), create_queue(aws)
    store = FailedDeployFixture(minio, aws, {"Jobs": new}, create_segment(create_update_entry("Jobs", old, new)))

    assert get_outcomes(store.roll_back()) == {"Jobs": "Failed"}
    assert (list_existing_queues(aws, old, new), store.tracked) == ([False, True], {"Jobs": new})


def test_replacement_keeps_new_resource_when_dependent_failed(minio, aws):
    old, new, seed = (
        delete_queue(aws, create_queue(aws)),
        create_queue(aws),
        create_resource("Custom::Seed", "x", {}, "Jobs"),
    )
    store = FailedDeployFixture(
        minio,
        aws,
        {"Jobs": new, "Seed": seed},
        create_segment(create_update_entry("Jobs", old, new), create_creation_entry("Seed", seed)),
    )

    result = store.roll_back()

    assert get_outcomes(result) == {"Jobs": "Warning", "Seed": "Failed"}
    assert new["physicalId"] in get_notes(result)["Jobs"]
    assert list_existing_queues(aws, old, new) == [True, True]


def test_replacement_blocks_dependent_revert_when_restore_fails(minio, aws):
    conflicting, new = create_queue(aws), create_queue(aws)
    live = create_parameter(aws, new["physicalId"], "Jobs")
    deploy = create_segment(
        create_update_entry("Jobs", conflicting, new),
        create_update_entry("Url", with_properties(live, Value=conflicting["physicalId"]), live),
    )

    result = FailedDeployFixture(minio, aws, {"Jobs": new, "Url": live}, deploy).roll_back()

    assert (get_outcomes(result), get_parameter_value(aws, live)) == (
        {"Jobs": "Failed", "Url": "Failed"},
        new["physicalId"],
    )


def test_replacement_propagates_new_id_to_dependents_and_older_segments(minio, aws):
    api, family = ApiClient(aws), generate_name()
    first, second = (SAMPLES["AWS::ECS::TaskDefinition"].create_sample(api, family) for _ in range(2))
    api("ecs.deregister_task_definition", taskDefinition=first.id)
    old, new = (create_resource("ECS::TaskDefinition", sample.id, sample.properties) for sample in (first, second))
    live = create_parameter(aws, second.id, "Task")
    newest = create_segment(
        create_update_entry("Task", old, new), create_update_entry("Arn", with_properties(live, Value=first.id), live)
    )
    store = FailedDeployFixture(
        minio, aws, {"Task": new, "Arn": live}, create_segment(create_creation_entry("Task", old)), newest
    )

    assert store.roll_back().reason is Reason.APPLIED

    third = first.id.removesuffix("1") + "3"
    assert get_parameter_value(aws, live) == store.tracked["Arn"]["properties"]["Value"] == third
    assert api("ecs.describe_task_definition", "taskDefinition.status", taskDefinition=third) == "INACTIVE"
    assert "Task" not in store.tracked


class CloudControlClient:
    """Creates and reads Athena work groups through Cloud Control."""

    def __init__(self, server):
        self.api = ApiClient(server)

    def create_work_group(self, **properties):
        properties = {"Name": generate_name(), **properties}
        self.event = self.api(
            "cloudcontrol.create_resource",
            "ProgressEvent",
            TypeName="AWS::Athena::WorkGroup",
            DesiredState=json.dumps(properties),
        )
        return create_resource("Athena::WorkGroup", self.event["Identifier"], properties, provisionedBy="cc-api")

    def read_model(self, record):
        response = self.api.call_if_exists(
            "cloudcontrol.get_resource",
            "ResourceDescription.Properties",
            TypeName=record["resourceType"],
            Identifier=record["physicalId"],
        )
        return response and json.loads(response)


def test_replacement_uses_cloud_control_when_record_is_cc_api(minio, ministack):
    client, name = CloudControlClient(ministack), generate_name()
    old = create_resource(
        "Athena::WorkGroup", name, {"Name": name, "Description": "old", "Tags": None}, provisionedBy="cc-api"
    )
    new = client.create_work_group()
    store = FailedDeployFixture(
        minio, ministack, {"Reports": new}, create_segment(create_update_entry("Reports", old, new))
    )

    assert store.roll_back().reason is Reason.APPLIED

    assert (client.read_model(old), client.read_model(new)) == ({"Name": name, "Description": "old"}, None)
    assert store.tracked == {"Reports": old}


def test_revert_fails_when_cloud_control_cannot_find_sdk_resource(minio, ministack):
    live = create_queue(ministack)
    store = FailedDeployFixture(
        minio,
        ministack,
        {"Jobs": live},
        create_segment(create_update_entry("Jobs", with_properties(live, Future=1), live)),
    )
    assert (get_outcomes(store.roll_back()), store.tracked) == ({"Jobs": "Failed"}, {"Jobs": live})


def test_rollback_queries_request_status_when_create_is_pending(minio, ministack):
    client = CloudControlClient(ministack)
    work_group = client.create_work_group()

    def create_store(token):
        failed_entry = create_failed_entry(
            "CREATE", "Reports", work_group, physicalId=None, pendingCloudControlRequest={"requestToken": token}
        )
        return FailedDeployFixture(minio, ministack, {}, create_segment(failed_entries=[failed_entry]), version=16)

    create_store("unknown").assert_rejected(create_rollback_request(), Reason.UNFINISHED_DEPLOY, "Reports", "`orphan`")
    assert create_store("unknown").roll_back(orphan=["Reports"]).reason is Reason.APPLIED
    assert client.read_model(work_group)
    assert get_outcomes(create_store(client.event["RequestToken"]).roll_back()) == {"Reports": "Done"}
    assert client.read_model(work_group) is None
