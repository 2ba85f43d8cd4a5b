"""A failed deploy reverted with kubectl alone."""

import json

import pytest

from tests.cdkd_rollback.stacks import (
    FailedDeployFixture,
    create_creation_entry,
    create_parameter,
    create_queue,
    create_rollback_request,
    create_segment,
    create_update_entry,
    generate_name,
    get_client,
    get_parameter_value,
    list_existing_queues,
    with_properties,
)
from tests.e2e.invariants import get_conditions
from tests.e2e.tenant import create_store_manifest, get_ready_message
from tests.helpers.store import SECRET


@pytest.fixture(scope="module")
def operator_flags(moto):
    return [f"--allow-endpoint={moto.url}"]


def test_rollback_reverts_failed_deploy_when_plan_is_approved(tenant, minio, moto):
    secret_arn = get_client(moto, "secretsmanager").create_secret(Name=generate_name(), SecretString=SECRET)["ARN"]
    jobs, banner = create_queue(moto), create_parameter(moto, "new")
    original = with_properties(banner, Value="{{resolve:secretsmanager:" + secret_arn + "}}")
    deploy = create_segment(create_creation_entry("Jobs", jobs), create_update_entry("Banner", original, banner))
    store, request = (
        tenant.register_store(FailedDeployFixture(minio, moto, {"Jobs": jobs, "Banner": banner}, deploy)),
        create_rollback_request(),
    )

    tenant.apply(request)
    assert "deployCredentials" in get_ready_message(tenant.wait_for_reason(request, "CredentialsMissing"))

    tenant.apply(create_store_manifest(store, deployCredentials={"secretRef": {"name": "aws"}}))
    plan = tenant.wait_for_reason(request, "AwaitingApproval")["status"]["plan"]
    assert [(operation["action"], operation["address"]) for operation in plan["operations"]] == [
        ("revert", "Banner"),
        ("delete", "Jobs"),
    ]
    assert (list_existing_queues(moto, jobs), store.list_locks_and_markers()) == ([True], [])

    tenant.run_kubectl(
        "patch", "staterollback/back", "--type=merge", "-p", json.dumps({"spec": {"approvedPlan": plan["id"]}})
    )
    tenant.run_kubectl("wait", "--for=condition=Ready", "--timeout=60s", "staterollback/back")

    obj = tenant.get(request)
    assert get_conditions(obj)["Reverted"]["status"] == "True"
    assert [operation["outcome"] for operation in obj["status"]["plan"]["operations"]] == ["Done", "Done"]
    assert obj["status"]["plan"]["counts"]["operationsEnded"] == 2
    assert (list_existing_queues(moto, jobs), get_parameter_value(moto, banner)) == ([False], SECRET)
    assert (store.tracked, store.journal, store.list_locks_and_markers()) == ({"Banner": original}, None, [])
