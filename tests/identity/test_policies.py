"""The policies in examples/iam are enough for every kind of run, and no more, by MinIO's policy engine."""

import json
from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError

from stateshift.api.reasons import Reason
from stateshift.executor.recovery import release_orphaned_locks
from stateshift.storage.aws import AccessKey
from testenv.servers import REGION, ROOT
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.store import create_rollback, create_undo

pytestmark = pytest.mark.parametrize("tool", [cdkd, terraform, pulumi, alchemy], ids=lambda tool: tool.__name__)


def restrict_to_policy(store, omitted_sid=None):
    """Return `store` with credentials that are restricted to its tool's policy."""
    text = (ROOT / f"examples/iam/{store.tool}.json").read_text()
    text = text.replace(f"acme-state/{store.tool}/", f"acme-state/{store.prefix}/").replace("acme-state", store.bucket)
    policy = json.loads(text)
    policy["Statement"] = [statement for statement in policy["Statement"] if statement["Sid"] != omitted_sid]
    session = {"RoleArn": "arn:aws:iam::111122223333:role/state", "RoleSessionName": "test"}
    granted = store.server.create_client("sts").assume_role(**session, Policy=json.dumps(policy))["Credentials"]
    store.key = AccessKey(granted["AccessKeyId"], granted["SecretAccessKey"], granted["SessionToken"])
    return store


@pytest.mark.parametrize("versioned", [True, False], ids=["versioned", "plain"])
def test_policy_allows_move_undo_and_sweep(minio, tool, versioned):
    store = restrict_to_policy(tool.create_sample_store(minio, versioned=versioned))
    original = store.list_tracked_ids()

    store.assert_applied(tool.MOVE)
    store.assert_applied(create_undo())
    release_orphaned_locks(store.create_state_set())

    assert (store.list_tracked_ids(), store.list_locks_and_markers()) == (original, [])


def test_policy_allows_restore(minio, tool):
    store, stack = restrict_to_policy(tool.create_sample_store(minio)), tool.MOVE.spec.stack
    original, restore_time = store.list_tracked_ids(), datetime.now(UTC)
    store.assert_applied(tool.RENAME)

    store.assert_applied(create_rollback(restore={"stack": stack, "before": restore_time}))

    assert (store.list_tracked_ids(), store.list_locks_and_markers()) == (original, [])


@pytest.mark.parametrize("statement", ["List", "Read", "Write", "Delete"])
def test_policy_denies_run_when_statement_is_removed(minio, tool, statement):
    store = restrict_to_policy(tool.create_sample_store(minio), omitted_sid=statement)
    restore = create_rollback(restore={"stack": tool.MOVE.spec.stack, "before": datetime.now(UTC)})

    reasons = [store.apply(request, approve=True).reason for request in (tool.RENAME, restore)]

    assert Reason.ACCESS_DENIED in reasons


def test_policy_denies_other_prefixes_and_state_deletion(minio, tool):
    store, other_store = restrict_to_policy(tool.create_sample_store(minio)), tool.create_sample_store(minio)
    s3, bucket = store.aws.get_client("s3", REGION, minio.url, store.key), store.bucket
    own_key, other_key = (f"{fixture.prefix}/{max(fixture.list_etags())}" for fixture in (store, other_store))
    attempts = [
        lambda: s3.get_object(Bucket=bucket, Key=other_key),
        lambda: s3.put_object(Bucket=bucket, Key=other_key),
        lambda: s3.delete_object(Bucket=bucket, Key=other_key),
        lambda: s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"}),
    ]
    if tool is not alchemy:  # Its rename is a new row and a deleted one.
        attempts.append(lambda: s3.delete_object(Bucket=bucket, Key=own_key))

    for attempt in attempts:
        with pytest.raises(ClientError, match="AccessDenied"):
            attempt()
