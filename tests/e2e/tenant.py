"""A user's view of one namespace. Every object that is read is checked against the status invariants."""

import json
from contextlib import suppress

from stateshift.api.kinds import KINDS
from stateshift.api.model import API_VERSION, Resource
from stateshift.kube.client import KubeError, ObjectKey
from testenv.servers import wait_until
from tests.e2e.invariants import assert_history_invariants, assert_status_invariants, get_conditions
from tests.helpers.store import SECRET


def serialize_manifest(manifest):
    """Return `manifest`, a model or a dictionary, as a dictionary for kubectl."""
    if not isinstance(manifest, Resource):
        return manifest
    spec = manifest.spec.model_dump(mode="json", exclude_unset=True)
    return {
        "apiVersion": API_VERSION,
        "kind": manifest.kind,
        "metadata": {"name": manifest.metadata.name},
        "spec": spec,
    }


def create_secret_manifest(name, **values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}


def create_store_manifest(store, name="prod", *, endpoint=None, **extra_fields):
    """Return the StateStore `name` of the fixture `store`, with its credentials in the Secret `aws`."""
    spec = dict(store.specs[name])
    if "s3" in spec:
        spec["credentials"] = {"secretRef": {"name": "aws"}}
        spec["s3"] = spec["s3"] | ({"endpoint": endpoint} if endpoint else {})
    return {"apiVersion": API_VERSION, "kind": "StateStore", "metadata": {"name": name}, "spec": spec | extra_fields}


def get_ready_message(obj):
    return get_conditions(obj)["Ready"]["message"]


class Tenant:
    def __init__(self, cluster, kube, status_recorder, namespace):
        self.cluster, self.kube, self.namespace = cluster, kube, namespace
        self._status_recorder, self._start_index = status_recorder, len(status_recorder.history)

    def run_kubectl(self, *arguments, **options):
        return self.cluster.run_kubectl(f"--namespace={self.namespace}", *arguments, **options)

    def apply(self, *manifests, flags=(), check=True):
        text = "\n".join(json.dumps(serialize_manifest(manifest)) for manifest in manifests)
        return self.run_kubectl("apply", *flags, "-f", "-", stdin=text, check=check)

    def create(self, manifest):
        """Create `manifest` through the API, which is faster than kubectl."""
        serialized = serialize_manifest(manifest)
        return self.kube.create(serialized | {"metadata": serialized["metadata"] | {"namespace": self.namespace}})

    def delete(self, manifest, *flags):
        key = self.get_key(manifest)
        self.run_kubectl("delete", f"{key.kind}/{key.name}", *flags)

    def register_store(self, store, **options):
        """Apply the StateStores and the credentials of `store`, and return `store`."""
        stores = [create_store_manifest(store, name, **options) for name in store.specs]
        self.apply(create_secret_manifest("aws", **store.server.credentials), *stores)
        return store

    def assert_applied(self, manifest):
        self.apply(manifest)
        obj = self.wait_for_finished(manifest)
        assert get_conditions(obj)["Ready"]["status"] == "True", get_ready_message(obj)
        return obj

    def get_key(self, manifest):
        serialized = serialize_manifest(manifest)
        return ObjectKey(serialized["kind"], self.namespace, serialized["metadata"]["name"])

    def get(self, manifest):
        obj = self.kube.get(self.get_key(manifest))
        if obj:
            assert_status_invariants(obj)
        return obj

    def wait_for_status(self, manifest, predicate, description):
        """Return the resource once its status is current and satisfies `predicate`."""

        def get_matching_object():
            obj = self.get(manifest)
            is_current = obj and obj["status"]["observedGeneration"] == obj["metadata"]["generation"]
            return is_current and predicate(obj) and obj

        try:
            return wait_until(get_matching_object, f"{self.get_key(manifest)} to be {description}")
        except TimeoutError as error:
            raise AssertionError(f"{error}. It is {(self.get(manifest) or {}).get('status')}") from None

    def wait_for_reason(self, manifest, reason):
        return self.wait_for_status(manifest, lambda obj: get_conditions(obj)["Ready"]["reason"] == reason, reason)

    def wait_for_finished(self, manifest):
        return self.wait_for_status(
            manifest, lambda obj: get_conditions(obj)["Finished"]["status"] == "True", "Finished"
        )

    def wait_for_event(self, obj, reason):
        """Return the Event with `reason` for the uid of `obj`, once it exists."""
        return wait_until(lambda: self.list_events(obj).get(reason), f"an Event {reason}")

    def list_events(self, obj):
        events = self.kube.list_objects("Event", self.namespace)
        return {event["reason"]: event for event in events if event["involvedObject"]["uid"] == obj["metadata"]["uid"]}

    def list_history(self, manifest=None):
        """Return every version of `manifest`, or of all resources, since the test started."""
        versions = (
            obj
            for obj in self._status_recorder.history[self._start_index :]
            if ObjectKey.from_object(obj).namespace == self.namespace
        )
        return [obj for obj in versions if manifest is None or ObjectKey.from_object(obj) == self.get_key(manifest)]

    def close(self):
        events = list(self.kube.list_objects("Event", self.namespace))
        history = self.list_history()
        for kind in (*KINDS, "Secret", "ConfigMap", "Lease"):
            for obj in list(self.kube.list_objects(kind, self.namespace)):
                with suppress(KubeError):
                    self.kube.delete(ObjectKey.from_object(obj))
                    self.kube.patch(ObjectKey.from_object(obj), {"metadata": {"finalizers": None}})
        assert_history_invariants(history)
        assert SECRET not in json.dumps(events)
