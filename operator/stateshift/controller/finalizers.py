"""The finalizer and annotations that the operator manages. Each patch is the `metadata` of a merge patch."""

from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from stateshift.api.model import GROUP
from stateshift.kube.client import KubeObject

FINALIZER = f"{GROUP}/open-run"
RETRY_ANNOTATION = f"{GROUP}/retry"
"""Removed from a run after the retry. It remains on a StateStore, which the operator may not edit."""


class OpenRunAnnotation(NamedTuple):
    """The annotation named `FINALIZER`. It exists because `storeRef` and the store can be edited during an open run.

    It is stored as a JSON array of these fields, so their order must not change.
    """

    store_name: str
    opened_at: datetime
    store_id: str | None = None
    """None if release 0.1.0 wrote the annotation."""


def get_open_run(obj: KubeObject) -> OpenRunAnnotation | None:
    """Return the open run of `obj`, or None if `obj` has no finalizer."""
    metadata = obj["metadata"]
    if FINALIZER not in metadata.get("finalizers", ()):
        return None
    try:
        open_run = msgspec.json.decode(metadata["annotations"][FINALIZER], type=OpenRunAnnotation)
    except (KeyError, msgspec.DecodeError):  # `kubectl replace` drops annotations.
        created_at = datetime.fromisoformat(metadata["creationTimestamp"])
        open_run = OpenRunAnnotation(obj["spec"]["storeRef"]["name"], created_at)
    return open_run._replace(opened_at=open_run.opened_at.astimezone(UTC))


def build_add_patch(obj: KubeObject, store_id: str | None) -> KubeObject:
    opened_at = datetime.now(UTC).replace(microsecond=0)
    open_run = get_open_run(obj) or OpenRunAnnotation(obj["spec"]["storeRef"]["name"], opened_at)
    annotation = msgspec.json.encode(open_run._replace(store_id=store_id)).decode()
    return {"finalizers": [*_list_foreign_finalizers(obj), FINALIZER], "annotations": {FINALIZER: annotation}}


def build_remove_patch(obj: KubeObject) -> KubeObject:
    return {"finalizers": _list_foreign_finalizers(obj), "annotations": {FINALIZER: None}}


def get_retry_annotation(obj: KubeObject) -> str | None:
    value: str | None = obj["metadata"].get("annotations", {}).get(RETRY_ANNOTATION)
    return value


def is_retry_requested(obj: KubeObject) -> bool:
    return get_retry_annotation(obj) is not None


def _list_foreign_finalizers(obj: KubeObject) -> list[str]:
    return [name for name in obj["metadata"].get("finalizers", ()) if name != FINALIZER]
