"""Every later release reads a stored record without losing a field, and rejects a newer format."""

import json
from contextlib import suppress

import msgspec
import pytest
from botocore.exceptions import ClientError

from stateshift.api.kinds import KINDS
from stateshift.api.reasons import Reason
from stateshift.executor.record import RECORD_FORMAT
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.cdkd import RENAME, create_sample_store
from tests.helpers.store import create_undo
from tests.records.fixtures import SAMPLE_DIRECTORY

TOOLS = {"cdkd": cdkd, "terraform": terraform, "pulumi": pulumi, "alchemy": alchemy}


@pytest.mark.parametrize("path", sorted(SAMPLE_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_run_is_decoded_resumed_and_undone_when_stored_in_format_1(minio, path):
    sample = json.loads(path.read_text())
    store = TOOLS[path.stem.rpartition("-")[2]].create_sample_store(minio)
    store.bucket, store.prefix = sample["bucket"], sample["prefix"]
    store.specs["prod"]["s3"] |= {"bucket": store.bucket, "prefix": store.prefix}
    with suppress(ClientError):  # The samples of one format share a bucket.
        minio.create_bucket(store.bucket, versioned=False)
    for key, body in sample["objects"].items():
        store.put(key, body.encode())

    stored_records = [json.loads(body) for key, body in sample["objects"].items() if key.endswith(".record")]
    decoded_records = [json.loads(msgspec.json.encode(record)) for record in store.read_records()]
    assert (len(decoded_records), [record for record in stored_records if record not in decoded_records]) == (2, [])

    requests = [KINDS[document["kind"]].model_validate(document) for document in sample["manifests"]]
    assert [store.assert_applied(request).is_resumed for request in requests] == [False, True]
    for request in reversed(requests):
        store.assert_applied(create_undo(request.metadata.name))
    objects = sorted([*address, object_id] for address, object_id in store.list_tracked_ids().items())
    assert (objects, store.list_locks_and_markers()) == (sample["start"], [])


def test_apply_is_rejected_when_record_format_is_newer(minio):
    store = create_sample_store(minio)
    store.put("_stateshift/runs/StateRefactor/default/split.record", json.dumps({"format": RECORD_FORMAT + 1}))
    store.assert_rejected(RENAME, Reason.UNSUPPORTED_STATE, "Upgrade stateshift")
