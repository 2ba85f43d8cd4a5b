"""Two tenants of one operator, installed by the chart for the whole cluster and started with the chart's own flags.

RBAC lets it read both tenants' Secrets, and its own identity can write every bucket, so only its rules keep them apart.
"""

from contextlib import closing

import pytest

from testenv.chart import LATER_RELEASE, Release
from tests.e2e.tenant import Tenant, create_secret_manifest, create_store_manifest, get_ready_message
from tests.helpers import terraform
from tests.helpers.cdkd import MOVE, RENAME, create_sample_store
from tests.helpers.store import create_move, create_refactor, create_undo

ROLE = "arn:aws:iam::111122223333:role/shop"
OPERATOR_IDENTITY = {"operatorIdentity": {}}


@pytest.fixture(scope="module")
def granted_bucket(minio):
    return minio.create_bucket()


@pytest.fixture(scope="module")
def operator_arguments(cluster, minio, _proxy, namespace, granted_bucket):
    grant = {"namespace": namespace, "folders": [f"s3://{granted_bucket}/granted"], "roles": [ROLE]}
    allow = {"endpoints": [minio.url], "operatorIdentity": [grant]}
    release = Release(f"{namespace}-system", watch={"allNamespaces": True}, allow=allow, **LATER_RELEASE)
    for name in (namespace, f"{namespace}-other"):
        cluster.run_kubectl("create", "namespace", name)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (minio.credentials | {"AWS_ENDPOINT_URL": _proxy.url}).items():  # The proxy simulates AWS.
            patch.setenv(name, value)
        yield release.apply(cluster), *release.flags


@pytest.fixture
def other_tenant(cluster, kube, status_recorder, namespace, operator):
    with closing(Tenant(cluster, kube, status_recorder, f"{namespace}-other")) as tenant:
        yield tenant


def create_aws_store(minio, bucket, prefix, credentials):
    """Return a store fixture under `prefix`, and its StateStore manifest, which has no endpoint."""
    store = create_sample_store(minio, bucket=bucket)
    states = {stack: store.load(stack) for stack in store.stacks}
    store.prefix = f"{prefix}/{store.prefix}"
    for stack, state in states.items():
        store.save(stack, state)
    return store, create_store_manifest(store, s3={"bucket": bucket, "prefix": store.prefix}, credentials=credentials)


def test_runs_are_isolated_when_tenants_use_same_names(tenant, other_tenant, minio):
    own_store, other_store = (
        tenant.register_store(create_sample_store(minio)),
        other_tenant.register_store(create_sample_store(minio)),
    )
    original = own_store.list_tracked_ids()

    tenant.assert_applied(MOVE)
    other_tenant.assert_applied(RENAME)
    tenant.assert_applied(create_undo())

    assert own_store.list_tracked_ids() == original
    assert other_store.read_ids("App")["WorkQueue"] == "queue-1"
    assert tenant.wait_for_event(tenant.wait_for_reason(MOVE, "Undone"), "Undone")
    assert other_tenant.wait_for_reason(RENAME, "Applied")


def test_references_are_not_found_when_objects_are_in_another_namespace(tenant, other_tenant, minio):
    store = other_tenant.register_store(create_sample_store(minio))
    other_tenant.wait_for_reason(create_store_manifest(store), "Reachable")
    original = store.list_etags()

    tenant.apply(RENAME)
    assert f"{tenant.namespace}/prod" in get_ready_message(tenant.wait_for_reason(RENAME, "StoreNotFound"))
    tenant.apply(create_store_manifest(store))
    assert f"{tenant.namespace}/aws" in get_ready_message(tenant.wait_for_reason(RENAME, "SecretNotFound"))
    for reference in (
        {"name": "aws", "namespace": other_tenant.namespace},
        {"name": f"../{other_tenant.namespace}/aws"},
    ):
        assert (
            "secretRef"
            in tenant.apply(create_store_manifest(store, credentials={"secretRef": reference}), check=False).stderr
        )

    assert store.list_etags() == original


def test_undo_finds_no_run_when_run_belongs_to_another_tenant(tenant, other_tenant, minio):
    store = other_tenant.register_store(create_sample_store(minio))
    other_tenant.assert_applied(RENAME)
    expected_etags = store.list_etags()

    tenant.register_store(store)
    tenant.apply(create_undo())

    tenant.wait_for_reason(create_undo(), "RunNotFound")
    assert store.list_etags() == expected_etags


@pytest.mark.parametrize("identity", [{}, {"roleArn": ROLE}], ids=["itself", "role"])
def test_operator_identity_is_used_when_granted(tenant, minio, fault_proxy, granted_bucket, identity):
    store, manifest = create_aws_store(minio, granted_bucket, "granted", {"operatorIdentity": identity})
    uses_session_token = set()

    def record_token_use(request):
        if store.prefix in request.path:
            uses_session_token.add("X-Amz-Security-Token" in request.headers)

    fault_proxy.rule = record_token_use

    tenant.apply(manifest)
    tenant.assert_applied(MOVE)

    assert store.read_ids("Data")["Store"] == "db-1"
    assert uses_session_token == {bool(identity)}


@pytest.mark.parametrize(
    ("tenant_fixture", "prefix", "changes", "reason", "expected_text"),
    [
        ("tenant", "granted", {"credentials": None}, "CredentialsMissing", "has no `credentials`"),
        ("other_tenant", "granted", {}, "NotAllowed", "is not granted"),
        (
            "other_tenant",
            "granted",
            {"credentials": {"operatorIdentity": {"roleArn": ROLE}}},
            "NotAllowed",
            "is not granted",
        ),
        ("tenant", "granted-not", {}, "NotAllowed", "is not granted"),
        ("tenant", "granted", {"awsEndpoint": "LISTED"}, "NotAllowed", "never sent to a custom endpoint"),
    ],
    ids=["unasked", "namespace", "role", "prefix", "endpoint"],
)
def test_operator_identity_is_rejected_when_not_granted(
    request, minio, fault_proxy, granted_bucket, tenant_fixture, prefix, changes, reason, expected_text
):
    tenant = request.getfixturevalue(tenant_fixture)
    store, manifest = create_aws_store(minio, granted_bucket, prefix, OPERATOR_IDENTITY)
    manifest["spec"] |= {name: minio.url if value == "LISTED" else value for name, value in changes.items()}

    tenant.apply(manifest, RENAME)

    assert expected_text in get_ready_message(tenant.wait_for_reason(RENAME, reason))
    assert expected_text in get_ready_message(tenant.wait_for_reason(manifest, reason))
    assert [path for _, path in fault_proxy.seen if store.prefix in path or path == "/"] == []
    assert "Queue" in store.read_ids("App")


@pytest.mark.parametrize("field", ["endpoint", "awsEndpoint"])
def test_endpoint_receives_no_request_when_not_allowed(tenant, minio, fault_proxy, field):
    store = tenant.register_store(create_sample_store(minio), **{field: fault_proxy.url})
    tenant.apply(RENAME)

    assert "--allow-endpoint" in get_ready_message(tenant.wait_for_reason(RENAME, "NotAllowed"))
    assert [path for _, path in fault_proxy.seen if store.bucket in path] == []


def test_stack_name_is_rejected_when_it_leaves_store_prefix(tenant, minio):
    other_store = terraform.create_sample_store(minio)
    tenant.register_store(terraform.create_sample_store(minio))
    original, outside = other_store.list_etags(), f"../{other_store.prefix}/{terraform.APP}"
    runs = [
        create_refactor("from", stack=outside, forget=["terraform_data.db"]),
        create_refactor(
            "to", stack=terraform.APP, moves=[create_move("terraform_data.db", "terraform_data.x", toStack=outside)]
        ),
    ]

    tenant.apply(*runs)

    for run in runs:
        assert "leave the store's prefix" in get_ready_message(tenant.wait_for_reason(run, "InvalidStack"))
    assert other_store.list_etags() == original


def test_next_run_uses_new_credentials_when_secret_is_rotated(tenant, minio):
    store = tenant.register_store(create_sample_store(minio))
    tenant.assert_applied(RENAME)
    later = create_refactor("later", stack="App", forget=["Legacy"])

    tenant.apply(create_secret_manifest("aws", **minio.credentials | {"AWS_SECRET_ACCESS_KEY": "mistyped"}), later)
    tenant.wait_for_reason(later, "AccessDenied")
    tenant.apply(create_secret_manifest("aws", **minio.credentials))

    tenant.wait_for_reason(later, "Applied")
    assert "Legacy" not in store.read_ids("App")
