"""`detect` and `check` after start-up, from reading the files to printing, with every resource renamed."""

import gc
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks.timing import measure_median_ms, print_table, scale_size
from testenv import servers
from tests.detect import plans
from tests.detect.stacks import ACCOUNT, arn, create_deployed_state, create_resource, join, ref
from tests.helpers.cdkd import CdkdStore
from tests.helpers.command import run_cli, save_manifests


def create_resources(size: int, prefix: str) -> dict:
    """Return `size` resources. A tenth are identical roles, distinguished only by the functions that use them."""
    trust = {"Statement": [{"Action": "sts:AssumeRole", "Effect": "Allow", "Principal": {"Service": "lambda"}}]}
    resources = {}
    for number in range(size // 10):
        role, table, *queues = (f"{prefix}{name}{number}" for name in ("Role", "Table", "Qa", "Qb", "Qc"))
        grants = [{"Action": ["sqs:SendMessage"], "Effect": "Allow", "Resource": arn(queue)} for queue in queues]
        variables = {"Variables": {"TABLE": ref(table), "INDEX": join(arn(table), "/index/*")}}
        resources[role] = create_resource("AWS::IAM::Role", AssumeRolePolicyDocument=trust)
        resources[table] = create_resource(
            "AWS::DynamoDB::Table", TableName=f"t{number}", KeySchema=[{"AttributeName": "pk"}]
        )
        resources[f"{prefix}Policy{number}"] = create_resource(
            "AWS::IAM::Policy", PolicyDocument={"Statement": grants}, Roles=[ref(role)]
        )
        resources[f"{prefix}Fn{number}"] = create_resource(
            "AWS::Lambda::Function", Role=arn(role), Environment=variables
        )
        for index, queue in enumerate(queues):
            resources[queue] = create_resource(QueueName=f"q{number}-{index}", VisibilityTimeout=60)
            resources[f"{queue}Url"] = create_resource("AWS::SSM::Parameter", Type="String", Value=ref(queue))
    return resources


def save_assembly(directory: Path, server: servers.AwsServer, size: int) -> tuple:
    store = CdkdStore(server, {"App": create_deployed_state(create_resources(size, "Old"))})
    (directory / "App.template.json").write_text(json.dumps({"Resources": create_resources(size, "New")}, indent=1))
    return (
        "--cdk-out",
        directory,
        "-f",
        save_manifests(directory / "store.yaml", store.get_store("prod")),
        "--account",
        ACCOUNT,
    )


def create_values(changes: list[dict], side: str) -> dict:
    """Return a plan's values representation of the `before` or `after` side of `changes`."""
    resources = [
        {field: change[field] for field in ("address", "mode", "type", "name", "provider_name")} | {"values": values}
        for change in changes
        if (values := change["change"][side])
    ]
    return {"root_module": {"resources": resources}}


def save_plan(directory: Path, size: int) -> tuple:
    """Save a plan and return its CLI arguments. Half the resources differ only in a reference to a renamed parent."""
    changes = []
    for number in range(size // 2):
        vpc = {
            "cidr_block": f"10.{number // 256}.{number % 256}.0/24",
            "region": "us-east-1",
            "tags": {"Name": f"net-{number}"},
        }
        group = {"name": "web", "region": "us-east-1", "ingress": [{"from_port": 443, "protocol": "tcp"}], "tags": None}
        computed = {"arn": f"arn:aws:ec2:us-east-1:{ACCOUNT}:x/{number}", "owner_id": ACCOUNT}
        changes += [
            plans.create_deletion(f"aws_vpc.old{number}", id=f"vpc-{number:017x}", **vpc, **computed),
            plans.create_addition(f"aws_vpc.new{number}", *computed, **vpc),
            plans.create_deletion(f"aws_security_group.old{number}", vpc_id=f"vpc-{number:017x}", **group, **computed),
            plans.create_addition(
                f"aws_security_group.new{number}", *computed, references={"vpc_id": f"aws_vpc.new{number}.id"}, **group
            ),
        ]
    state_sections = {
        "prior_state": {"values": create_values(changes, "before")},
        "planned_values": create_values(changes, "after"),
    }
    (directory / "plan.json").write_text(json.dumps(plans.create_plan(*changes, **state_sections)))
    return "--plan", f"app={directory / 'plan.json'}"


def measure_commands(name: str, size: int, arguments: tuple) -> list:
    cpu_times_ms = []

    def run_detect(_: object) -> None:
        start = time.process_time()
        result = run_cli("detect", *arguments)
        cpu_times_ms.append((time.process_time() - start) * 1000)
        assert (result.code, result.out.count("- from: ")) == (0, size), result.text

    detect_ms = measure_median_ms(run_detect, gc.collect, rounds=3)
    check_ms = measure_median_ms(lambda _: run_cli("check", *arguments), gc.collect, rounds=3)
    return [name, f"{size:,}", detect_ms, min(cpu_times_ms), check_ms]


def main() -> None:
    servers.isolate_environment()
    gc.set_threshold(200_000)  # The CLI sets the same threshold.
    with tempfile.TemporaryDirectory() as name, servers.start_minio(directory := Path(name)) as server:
        os.environ.update(server.credentials)
        rows = [
            measure_commands("cdkd assembly", size, save_assembly(directory, server, size))
            for size in map(scale_size, (500, 5_000))
        ]
        rows += [
            measure_commands("Terraform plan", size, save_plan(directory, size))
            for size in map(scale_size, (1_000, 10_000))
        ]
    print_table(["Input", "Resources renamed", "detect, ms", "of which CPU, ms", "check, ms"], rows)


if __name__ == "__main__":
    main()
