"""The registry of samples. A sample is a resource on an emulator, created and read through its service's own API.

`read_properties` returns a list of values. `change` must alter each value, and a revert must restore each value.
"""

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

import jmespath
from botocore.exceptions import ClientError

from tests.cdkd_rollback.stacks import ACCOUNT, generate_name, get_client

SAMPLES = {}
TAGS = [{"Key": "team", "Value": "shop"}]
ROLE = f"arn:aws:iam::{ACCOUNT}:role/any"


def build_policy(action="sqs:SendMessage", **extra_fields):
    return {
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": action, "Resource": "*", **extra_fields}],
    }


def build_trust_policy(service="lambda"):
    principal = {"Service": f"{service}.amazonaws.com"}
    return {
        "Version": "2012-10-17",
        "Statement": [{"Effect": "Allow", "Action": "sts:AssumeRole", "Principal": principal}],
    }


class ApiClient:
    """Calls an API by name and applies a JMESPath to the response: `api("sqs.list_queues", "QueueUrls")`."""

    def __init__(self, server):
        self.server = server

    def __call__(self, name, path="@", /, **arguments):
        service, method = name.split(".")
        return jmespath.search(path, getattr(get_client(self.server, service), method)(**arguments))

    def call_if_exists(self, name, path="@", /, **arguments):
        """Return None if the service returns a client error, such as not found."""
        try:
            return self(name, path, **arguments)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise
            return None


@dataclass
class Sample:
    id: str
    properties: dict
    exists: Callable[[], object]
    """Returns a falsy value after the resource is deleted."""
    change: dict = field(default_factory=dict)
    read_properties: Callable[[str], list] = lambda id: []
    attributes: dict = field(default_factory=dict)


def register_sample(type, *, emulator="moto", tests_update=False, tests_create=False):
    def register_factory(create_sample):
        SAMPLES[f"AWS::{type}"] = RegisteredSample(create_sample, emulator, tests_update, tests_create)
        return create_sample

    return register_factory


@dataclass
class RegisteredSample:
    create_sample: Callable[[ApiClient, str], Sample]
    emulator: str
    tests_update: bool
    tests_create: bool


def register_delete_sample(type, create, id, read, *, properties=(), emulator="moto", **arguments):
    """Register a sample that tests only the delete. `NAME` and `ID` are substituted in `arguments` and `read`.

    `read` is an API name, a JMESPath that matches only while the resource exists, and the call's parameters.
    """

    def create_sample(api, name):
        def substitute_placeholders(value, id=""):
            return json.loads(json.dumps(value).replace("NAME", name).replace('"ID"', json.dumps(id)))

        response = api(create, **substitute_placeholders(arguments))
        resource_id = name if id == "NAME" else jmespath.search(id, response)
        call, path, parameters = read
        return Sample(
            resource_id,
            substitute_placeholders(dict(properties)),
            lambda: api.call_if_exists(call, path, **substitute_placeholders(parameters, resource_id)),
        )

    register_sample(type, emulator=emulator)(create_sample)


def create_role(api):
    return api(
        "iam.create_role", "Role", RoleName=generate_name(), AssumeRolePolicyDocument=json.dumps(build_trust_policy())
    )


def create_function(api, name, source="def handler(event, context): pass"):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("index.py", source)
    settings = {"Runtime": "python3.12", "Handler": "index.handler", "Role": create_role(api)["Arn"]}
    arn = api(
        "lambda.create_function", "FunctionArn", FunctionName=name, Code={"ZipFile": archive.getvalue()}, **settings
    )
    return arn, settings | {"Code": {"ZipFile": source}}


def create_vpc(api):
    return api("ec2.create_vpc", "Vpc.VpcId", CidrBlock="10.0.0.0/16")


def create_subnet(api, vpc_id=None, zone="a"):
    cidr = f"10.0.{ord(zone)}.0/24"
    return api(
        "ec2.create_subnet",
        "Subnet.SubnetId",
        VpcId=vpc_id or create_vpc(api),
        CidrBlock=cidr,
        AvailabilityZone=f"us-east-1{zone}",
    )


def create_subnets(api):
    vpc_id = create_vpc(api)
    return [create_subnet(api, vpc_id, zone) for zone in "ab"]


def create_queue_arn(api, name):
    api("sqs.create_queue", QueueName=name)
    return f"arn:aws:sqs:us-east-1:{ACCOUNT}:{name}"
