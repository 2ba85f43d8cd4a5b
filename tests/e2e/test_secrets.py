"""A marker secret in each tool's state appears in no output, whether runs succeed, fail or read corrupt state."""

import json
from base64 import b64encode
from datetime import UTC, datetime

import pytest

from testenv.servers import SECRET_KEY
from tests.e2e.tenant import create_secret_manifest, serialize_manifest
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.store import SECRET, create_move, create_refactor, create_rollback, create_undo

FORGOTTEN_ADDRESSES = {cdkd: "Legacy", terraform: "terraform_data.legacy", pulumi: "legacy", alchemy: "Legacy"}


def list_encodings(text):
    """Return `text`, and its base64 encoding at each of the three offsets."""
    return [text, *(b64encode(b"." * offset + text.encode()).decode()[4:-4] for offset in range(3))]


def read_raw_records(store):
    prefix = f"{store.prefix}/_stateshift/runs/"
    objects = store.server.s3.list_objects_v2(Bucket=store.bucket, Prefix=prefix)["Contents"]
    return [store.get(item["Key"].removeprefix(f"{store.prefix}/")).decode() for item in objects]


def approve_plan(tenant, request):
    plan = tenant.wait_for_reason(request, "AwaitingApproval")["status"]["plan"]["id"]
    manifest = serialize_manifest(request)
    tenant.assert_applied(manifest | {"spec": manifest["spec"] | {"approvedPlan": plan}})


@pytest.mark.parametrize("tool", FORGOTTEN_ADDRESSES, ids=lambda tool: tool.__name__)
def test_outputs_contain_no_secret_when_runs_succeed_or_fail(tenant, operator, minio, tool):
    stack, source = tool.RENAME.spec.stack, tool.RENAME.spec.moves[0].from_
    tenant.apply(create_secret_manifest("passphrase", key=pulumi.PASSPHRASE))
    passphrase_fields = {"passphraseRef": {"name": "passphrase", "key": "key"}} if tool is pulumi else {}
    store = tenant.register_store(tool.create_sample_store(minio), **passphrase_fields)
    states = [key for key in store.list_etags() if SECRET.encode() in store.get(key)]
    assert states

    tenant.assert_applied(tool.MOVE)
    tenant.assert_applied(create_undo())
    restore = create_rollback(restore={"stack": stack, "before": datetime.now(UTC)})
    tenant.assert_applied(create_refactor("forget", stack=stack, forget=[FORGOTTEN_ADDRESSES[tool]]))
    tenant.create(restore)
    approve_plan(tenant, restore)
    mismatch = create_refactor(
        "mismatch", stack=stack, moves=[create_move(source, tool.RENAME.spec.moves[0].to, id="another")]
    )
    tenant.create(mismatch)
    tenant.wait_for_reason(mismatch, "IdentityMismatch")
    for key in states:
        store.put(key, store.get(key).replace(f'"{SECRET}"'.encode(), f'"{SECRET}"{SECRET}'.encode()))
    damaged = create_refactor("damaged", stack=stack, forget=[FORGOTTEN_ADDRESSES[tool]])
    tenant.create(damaged)
    tenant.wait_for_event(tenant.wait_for_reason(damaged, "DamagedState"), "DamagedState")

    outputs = {
        "status": json.dumps(tenant.list_history()),
        "events": json.dumps(list(tenant.kube.list_objects("Event", tenant.namespace))),
        "log": operator.log.read_text(),
        "metrics": operator.get("/metrics"),
        "records": "".join(read_raw_records(store)),
    }
    assert all("Applied" in output for output in outputs.values())
    secrets = [encoding for text in (SECRET, SECRET_KEY, pulumi.PASSPHRASE) for encoding in list_encodings(text)]
    assert [(name, text) for name, output in outputs.items() for text in secrets if text in output] == []
