"""Checks the invariants after each write in a bucket's history. It shares no code with the product or the fixtures."""

import json
import re
from collections import defaultdict


def _iter_cdkd_objects(files):
    for key, state in files.items():
        if key.endswith("/state.json"):
            yield from ((key.split("/")[0], record["physicalId"]) for record in state["resources"].values())


def _iter_terraform_objects(files):
    for key, state in files.items():
        if key.endswith(".tfstate"):
            instances = (instance for entry in state["resources"] for instance in entry["instances"])
            yield from ((key, instance["attributes"]["id"]) for instance in instances)


def _iter_pulumi_objects(files):
    for key, state in files.items():
        if stack := re.fullmatch(r"\.pulumi/stacks/(.+)\.json", key):
            resources = state["checkpoint"]["latest"]["resources"]
            yield from ((stack[1], resource["id"]) for resource in resources if "provider" in resource)


def _iter_alchemy_objects(files):
    for key, row in files.items():
        if key.endswith(".json") and "instanceId" in row and "stateshift-fence" not in key:
            yield key.rpartition("/")[0], row["instanceId"]


def _has_pending_move(files, stack):
    moves = files.get("_refactor/pending.json", {"moves": []})["moves"]
    return any(stack in (move["fromStack"], move["toStack"]) for move in moves)


_OBJECT_ITERATORS = {
    "cdkd": _iter_cdkd_objects,
    "terraform": _iter_terraform_objects,
    "pulumi": _iter_pulumi_objects,
    "alchemy": _iter_alchemy_objects,
}
_IS_DEPLOY_BLOCKED = {
    "cdkd": _has_pending_move,
    "terraform": lambda files, stack: f"{stack}.tflock" in files,
    "pulumi": lambda files, stack: any(key.startswith(f".pulumi/locks/organization/{stack}/") for key in files),
    "alchemy": lambda files, stack: f"{stack}/stateshift-fence.json" in files,
}
_LOCK_KEY = re.compile(r".*(/lock\.json|\.tflock|/__lease__\.json)|\.pulumi/locks/.*")
_IGNORED_KEY = re.compile(r"_stateshift/.*|\.pulumi/meta\.yaml|(?!\.pulumi/).*/stateshift-(?!fence).*")


def iter_versions(s3, bucket, prefix, writes):
    """Yield `(key, document, is_operator_request)` for each write under `prefix`. A delete has no document."""
    pages = list(s3.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=f"{prefix}/"))
    stored, deleted = (
        {(item["Key"], item["VersionId"]) for page in pages for item in page.get(kind, ())}
        for kind in ("Versions", "DeleteMarkers")
    )
    prefix_writes = [write for write in writes if write.key.startswith(f"{prefix}/")]
    assert {write[:2] for write in prefix_writes} == stored | deleted, "a write bypassed the proxy"
    for write in prefix_writes:
        key = write.key.removeprefix(f"{prefix}/")
        if write[:2] in deleted:
            yield key, None, write.is_operator_request
        elif not _IGNORED_KEY.fullmatch(key):
            body = s3.get_object(Bucket=bucket, Key=write.key, VersionId=write.version_id)["Body"].read()
            yield key, json.loads(body), write.is_operator_request


def find_violations(tool, history):
    """Yield a message for each violation. No run or deploy removes an object, so every id must stay tracked."""
    files, deploy_locks, tracked_ids = {}, set(), set()
    for write_index, (key, document, is_operator_request) in enumerate(history):
        location = f"{tool}, write {write_index} ({key})"
        if is_operator_request and key in deploy_locks:
            yield f"{location}: a deploy's lock was broken"
        if document is None:
            files.pop(key, None)
        else:
            files[key] = document
        (
            deploy_locks.add
            if _LOCK_KEY.fullmatch(key) and document and not is_operator_request
            else deploy_locks.discard
        )(key)

        stacks_by_id = defaultdict(list)
        for stack, object_id in _OBJECT_ITERATORS[tool](files):
            stacks_by_id[object_id].append(stack)
        if lost_ids := tracked_ids - set(stacks_by_id):
            yield f"{location}: no state tracks {sorted(lost_ids)}"
        tracked_ids = set(stacks_by_id)
        for object_id, stacks in stacks_by_id.items():
            if len(stacks) > 1 and not all(_IS_DEPLOY_BLOCKED[tool](files, stack) for stack in stacks):
                yield f"{location}: {object_id} is tracked twice, without a pending marker, in {stacks}"
