"""Crashes a rollback at each of its requests, to the state bucket and to AWS, and checks that it resumes."""

import json
import re

import pytest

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
    get_parameter_value,
    list_existing_queues,
    with_properties,
)
from tests.helpers import crash_scenarios


class ObservedFailedDeploy(FailedDeployFixture):
    """Adds AWS's resources to `read_contents`, and masks the names and times that differ between runs."""

    def with_observer(self, name, read_aws):
        self.name, self.read_aws = name, read_aws
        return self

    def read_contents(self):
        state = self.load("Shop")
        contents = [state and state | {"lastModified": None}, self.journal, self.read_aws()]
        return re.sub(r"\d{13}", "TIME", json.dumps(contents).replace(self.name, "NAME"))

    def list_tracked_ids(self):
        return {}  # A rollback removes records by design. `read_contents` verifies the result.


def create_update_and_replacement_scenario(minio, aws):
    """Create two segments. The newer segment has a failed entry."""
    name, api = generate_name(), ApiClient(aws)
    old, new, banner = (
        create_queue(aws, f"{name}-old"),
        create_queue(aws, f"{name}-new"),
        create_parameter(aws, "3", name=name),
    )
    api("sqs.delete_queue", QueueUrl=old["physicalId"])
    first, second = with_properties(banner, Value="1"), with_properties(banner, Value="2")
    segments = (
        create_segment(
            create_update_entry("Jobs", with_properties(old, DelaySeconds=5), new),
            create_update_entry("Banner", first, second),
        ),
        create_segment(failed_entries=[create_failed_entry("UPDATE", "Banner", banner, previousState=second)]),
    )

    def read_aws():
        delay = api.call_if_exists(
            "sqs.get_queue_attributes", "Attributes", QueueUrl=old["physicalId"], AttributeNames=["DelaySeconds"]
        )
        return delay, list_existing_queues(aws, new), get_parameter_value(aws, banner)

    store = ObservedFailedDeploy(minio, aws, {"Jobs": new, "Banner": second}, *segments)
    return store.with_observer(name, read_aws), create_rollback_request(revertFailed=True)


def create_non_idempotent_create_scenario(minio, aws):
    """A repeated create would add a fourth revision, and the new table must be deleted before the old is created."""
    name, api = generate_name(), ApiClient(aws)
    revisions = [SAMPLES["AWS::ECS::TaskDefinition"].create_sample(api, name) for _ in range(2)]
    api("ecs.deregister_task_definition", taskDefinition=revisions[0].id)
    old, new = (create_resource("ECS::TaskDefinition", revision.id, revision.properties) for revision in revisions)
    table = create_resource(
        "DynamoDB::Table", name, SAMPLES["AWS::DynamoDB::Table"].create_sample(api, name).properties
    )
    before = json.loads(json.dumps(table).replace('"pk"', '"id"'))
    segment = create_segment(
        create_update_entry("Task", old, new), create_update_entry("Orders", before, table, oldDeletedBeforeCreate=True)
    )

    def read_aws():
        key = api.call_if_exists("dynamodb.describe_table", "Table.KeySchema", TableName=name)
        return key, api("ecs.list_task_definitions", "taskDefinitionArns", familyPrefix=name, status="ACTIVE")

    return ObservedFailedDeploy(minio, aws, {"Task": new, "Orders": table}, segment).with_observer(
        name, read_aws
    ), create_rollback_request()


def create_snapshot_scenario(minio, aws):
    name, api = generate_name(), ApiClient(aws)
    volume = api("ec2.create_volume", "VolumeId", AvailabilityZone="us-east-1a", Size=1)
    records = {
        "Disk": create_resource("EC2::Volume", volume, deletionPolicy="Snapshot"),
        "Jobs": create_queue(aws, name, "Disk"),
    }
    segment = create_segment(
        *(create_creation_entry(address, record) for address, record in records.items()), initialDeploy=True
    )

    def read_aws():
        snapshots = api(
            "ec2.describe_snapshots", "length(Snapshots)", Filters=[{"Name": "volume-id", "Values": [volume]}]
        )
        return (
            snapshots,
            bool(api.call_if_exists("ec2.describe_volumes", VolumeIds=[volume])),
            list_existing_queues(aws, records["Jobs"]),
        )

    return ObservedFailedDeploy(minio, aws, records, segment).with_observer(name, read_aws), create_rollback_request()


def create_modern_first_deploy_scenario(minio, aws):
    """The rollback also writes `retained.json`, unregisters the stack and purges the journal's versions."""
    name, bucket, registry_key = generate_name(), minio.create_bucket(), "_cdkd-registry/us-east-1/Shop.json"
    jobs = create_queue(aws, name)
    segment = create_segment(create_creation_entry("Jobs", jobs), initialDeploy=True)
    store = ObservedFailedDeploy(minio, aws, {"Jobs": jobs}, segment, version=16, bucket=bucket)
    minio.s3.put_object(Bucket=bucket, Key=registry_key, Body=json.dumps({"prefix": store.prefix}))

    def read_aws():
        registered = minio.s3.list_objects_v2(Bucket=bucket, Prefix=registry_key)["KeyCount"]
        return registered, store.load("Shop", "retained.json"), list_existing_queues(aws, jobs)

    return store.with_observer(name, read_aws), create_rollback_request()


# A crash after one request is equivalent to a crash before the next request.
@pytest.mark.parametrize("fault", ["crash before", "response dropped"])
@pytest.mark.parametrize(
    "scenario",
    [
        create_update_and_replacement_scenario,
        create_non_idempotent_create_scenario,
        create_snapshot_scenario,
        create_modern_first_deploy_scenario,
    ],
)
def test_apply_rollback_recovers_when_any_request_fails(minio, aws, scenario, fault):
    crash_scenarios.assert_recovers_from_every_crash(lambda: scenario(minio, aws), fault)
