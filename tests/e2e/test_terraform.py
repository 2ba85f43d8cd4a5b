"""Terraform state split through kubectl, and judged by the real binaries."""

import pytest

from tests.e2e.invariants import list_done_steps
from tests.e2e.tenant import create_store_manifest
from tests.helpers.store import create_move, create_refactor, create_undo
from tests.helpers.terraform import APP, DATA, create_sample_store, render_code
from tests.helpers.terraform_backends import SecretsStore

SPLIT = create_refactor(
    stack=APP, interlock=True, moves=[create_move("terraform_data.db", "terraform_data.store", toStack=DATA)]
)


@pytest.fixture(scope="module")
def operator_flags(namespace):
    return [f"--allow-secret-writes={namespace}"]


def assert_split_and_undo(tenant, store, directory, binary):
    original = store.read_contents()

    tenant.apply(SPLIT)
    tenant.run_kubectl("wait", "--for=condition=Ready", "srf/split", "--timeout=60s")

    obj = tenant.get(SPLIT)
    assert list_done_steps(obj)[-2:] == ["SourceDropped", "PendingCleared"]
    blocks = dict(zip((APP, DATA), obj["status"]["plan"]["hints"], strict=True))
    for stack, names in ((APP, ("key", "queue", "legacy", "fn")), (DATA, ("logs", "store"))):
        store.create_project(directory / stack, stack, binary, render_code(*names) + blocks[stack]).require_clean_plan()

    tenant.assert_applied(create_undo())

    assert (store.read_contents(), store.list_locks_and_markers()) == (original, [])


def test_split_plans_clean_and_is_undone_when_state_is_in_bucket(tenant, minio, tmp_path):
    assert_split_and_undo(tenant, tenant.register_store(create_sample_store(minio)), tmp_path, "terraform")


def test_split_plans_clean_and_is_undone_when_state_is_in_secrets(tenant, cluster, tmp_path):
    store = create_sample_store(cluster, SecretsStore, namespace=tenant.namespace)
    tenant.apply(create_store_manifest(store))
    assert_split_and_undo(tenant, store, tmp_path, "tofu")
