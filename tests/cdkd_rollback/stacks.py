"""Fixtures for a stack with a failed deploy: a state and a journal in a bucket, and resources on an AWS emulator."""

import json
import secrets
import time
from functools import cache

from tests.helpers.cdkd import REGION, CdkdStore, create_state
from tests.helpers.store import create_rollback

ACCOUNT = "123456789012"
JOURNAL = "rollback-journal.json"


@cache
def get_client(server, service):
    return server.create_client(service)


def generate_name(prefix="t"):
    return f"{prefix}{secrets.token_hex(5)}"


def create_resource(type, id, properties=None, *dependencies, **extra_fields):
    """Return a state record."""
    record = {"physicalId": id, "resourceType": type if "Custom" in type else f"AWS::{type}"}
    record["properties"] = properties or {}
    return record | ({"dependencies": list(dependencies)} if dependencies else {}) | extra_fields


def create_entry(change_type, address, record, **extra_fields):
    fields = {"logicalId": address, "changeType": change_type, "resourceType": record["resourceType"]}
    fields |= {"provisionedBy": record.get("provisionedBy", "sdk"), "physicalId": record["physicalId"]}
    return {name: value for name, value in (fields | extra_fields).items() if value is not None}


def create_creation_entry(address, record, **extra_fields):
    return create_entry("CREATE", address, record, properties=record["properties"], **extra_fields)


def create_update_entry(address, old, new, **extra_fields):
    return create_entry("UPDATE", address, new, properties=new["properties"], previousState=old, **extra_fields)


def create_failed_entry(change_type, address, record, **extra_fields):
    return create_entry(change_type, address, record, attemptedProperties=record["properties"], **extra_fields)


def create_segment(*operations, failed_entries=(), **extra_fields):
    header = {"timestamp": int(time.time() * 1000), "reason": "no-rollback-failure", "initialDeploy": False}
    header["operations"] = list(operations)
    return header | ({"failedOperations": list(failed_entries)} if failed_entries else {}) | extra_fields


def create_journal(*segments):
    return {"journalVersion": 1, "stackName": "Shop", "region": REGION, "segments": list(segments)}


def create_rollback_request(name="back", **options):
    return create_rollback(name, failedDeploy={"stack": "Shop", **options})


class FailedDeployFixture(CdkdStore):
    def __init__(self, s3_server, aws, records=None, *segments, version=8, bucket=None):
        super().__init__(s3_server, bucket=bucket, awsEndpoint=aws.url)
        self.emulator = aws
        if records is not None:
            self.save("Shop", create_state("Shop", records, version=version))
            self.save("Shop", create_journal(*segments), JOURNAL)

    def get_client(self, service):
        return get_client(self.emulator, service)

    @property
    def tracked(self):
        return self.load("Shop")["resources"]

    @property
    def journal(self):
        return self.load("Shop", JOURNAL)

    def roll_back(self, name="back", **options):
        return self.apply(create_rollback_request(name, **options), approve=True)


def get_outcomes(result):
    return {
        operation.address: result.progress[index].outcome
        for index, operation in enumerate(result.plan.operations)
        if index in result.progress
    }


def get_notes(result):
    return {
        operation.address: result.progress[index].note or operation.note
        for index, operation in enumerate(result.plan.operations)
        if index in result.progress
    }


def create_queue(aws, name=None, *dependencies, **extra_fields):
    """Create a queue and return its state record."""
    name = name or generate_name("q")
    url = get_client(aws, "sqs").create_queue(QueueName=name)["QueueUrl"]
    attributes = {"Arn": f"arn:aws:sqs:{REGION}:{ACCOUNT}:{name}"}
    return create_resource("SQS::Queue", url, {"QueueName": name}, *dependencies, attributes=attributes, **extra_fields)


def list_existing_queues(aws, *records):
    """Return, for each record, whether its queue exists."""
    urls = get_client(aws, "sqs").list_queues().get("QueueUrls", [])
    return [record["physicalId"] in urls for record in records]


def create_parameter(aws, value, *dependencies, name=None):
    name = name or generate_name("p")
    get_client(aws, "ssm").put_parameter(Name=name, Type="String", Value=value, Overwrite=True)
    attributes = {"Arn": f"arn:aws:ssm:{REGION}:{ACCOUNT}:parameter/{name}"}
    return create_resource(
        "SSM::Parameter", name, {"Type": "String", "Value": value}, *dependencies, attributes=attributes
    )


def get_parameter_value(aws, record):
    return get_client(aws, "ssm").get_parameter(Name=record["physicalId"])["Parameter"]["Value"]


def with_properties(record, **properties):
    return json.loads(json.dumps(record)) | {"properties": record["properties"] | properties}
