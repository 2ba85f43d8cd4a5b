"""The concurrent actors: users who apply manifests, pipelines that deploy, and an injector of process faults."""

import itertools
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from stateshift.api.model import API_VERSION
from stateshift.controller.status import get_conditions
from stateshift.kube.client import KubeError, ObjectKey
from testenv.servers import wait_until

_TIMEOUT_SECONDS = 180  # For one run, including every injected fault.


class ChaosWorkload:
    def __init__(self, seed, cluster, kube, namespace):
        self.fault_counts, self.operation_counts = Counter(), Counter()
        self.expected_reasons = {}
        """For each finished refactor, the reason that it must still report after all later runs and deploys."""
        self.stop_event = threading.Event()
        self._seed, self._cluster, self._kube, self._namespace = seed, cluster, kube, namespace

    def create_rng(self, actor):
        return random.Random(f"{self._seed} {actor}")

    def run_refactors(self, fixture, first_name):
        """Rename and move one object until `stop_event` is set, and verify each Ready condition against the bucket."""
        tool, rng = fixture.store.tool, self.create_rng(f"{fixture.store.tool} {first_name}")
        source = fixture.stacks[0], first_name
        object_id = fixture.get_object_id(*source)
        assert object_id
        for number in itertools.count():
            if self.stop_event.is_set():
                return
            name, destination = f"{tool}-{first_name}-{number}", (rng.choice(fixture.stacks), f"{first_name}{number}")
            move = {
                "from": fixture.format_address(source[1]),
                "to": fixture.format_address(destination[1]),
                "toStack": destination[0],
            }
            spec = {"storeRef": {"name": tool}, "stack": source[0], "interlock": False, "moves": [move]}
            self._apply_until_ready("StateRefactor", name, spec, rng)
            assert (fixture.get_object_id(*source), fixture.get_object_id(*destination)) == (None, object_id), (
                f"{name} is Ready, but the object has not moved"
            )
            self.operation_counts[f"{tool} refactors"] += 1
            self._deploy_stale_code(fixture, destination)
            key = ObjectKey("StateRefactor", self._namespace, name)
            if fixture.has_atomic_rename and source[0] == destination[0] and rng.random() < 0.3:
                self._reverse_manually(fixture, key, source, destination)
            if rng.random() < 0.3:
                self._disable_guards(fixture, key)
            if rng.random() < 0.4:
                self._apply_until_ready(
                    "StateRollback", f"undo-{name}", {"storeRef": {"name": tool}, "undo": {"name": name}}, rng
                )
                assert (fixture.get_object_id(*source), fixture.get_object_id(*destination)) == (object_id, None), (
                    f"{name} is not undone"
                )
                self.operation_counts[f"{tool} undos"] += 1
                self._deploy_stale_code(fixture, source)
                self.expected_reasons[key] = "Undone"
            else:
                source = destination
                self.expected_reasons[key] = "Applied"

    def run_deploys(self, fixture):
        rng, deployed = self.create_rng(f"{fixture.store.tool} deploys"), []
        while not self.stop_event.wait(rng.uniform(1, 3)):
            location = rng.choice(fixture.stacks), f"deployed{len(deployed)}"
            if fixture.try_deploy(*location):
                deployed.append(location)
                self.operation_counts[f"{fixture.store.tool} deploys"] += 1
        assert all(fixture.get_object_id(*location) for location in deployed), "a deploy was overwritten"

    def inject_process_faults(self, replicas):
        rng = self.create_rng("processes")
        kinds = ["SIGKILL", "SIGSTOP", "SIGTERM", "API server restart"] + ["SIGKILL", "SIGSTOP"] * 3
        for kind in itertools.cycle(kinds):
            if self.stop_event.wait(rng.uniform(1, 3)):
                return
            leader = wait_until(
                lambda: [replica for replica in replicas if replica.get_metric("stateshift_leader")], "a leader"
            )[0]
            self.fault_counts[kind] += 1
            if kind == "SIGSTOP":
                leader.pause()
                time.sleep(rng.uniform(1, 5))
                leader.resume()
            elif kind == "API server restart":
                self._cluster.stop()
                self._cluster.start()
            else:
                if kind == "SIGTERM":
                    leader.terminate()
                    assert leader.process.wait(_TIMEOUT_SECONDS) == 0
                leader.kill()
                leader.start()

    def wait_for_condition(self, key, condition_type, field, expected):
        def has_condition():
            time.sleep(0.1)
            with suppress(KubeError):
                resource = self._kube.get(key)
                condition = get_conditions(resource).get(condition_type, {})
                is_current = condition.get("observedGeneration") == resource["metadata"]["generation"]
                return is_current and condition[field] == expected
            return False

        wait_until(has_condition, f"{condition_type} of {key} to have {field} {expected}", _TIMEOUT_SECONDS)

    def _deploy_stale_code(self, fixture, location):
        wait_until(lambda: time.sleep(0.1) or fixture.try_stale_deploy(*location), "a stale deploy", _TIMEOUT_SECONDS)
        self.operation_counts[f"{fixture.store.tool} stale deploys"] += 1

    def _reverse_manually(self, fixture, key, source, destination):
        """Rename the object back to `source`, expect `Drifted`, then repair the state and expect Ready."""
        for old, new, reason in ((destination, source, "Drifted"), (source, destination, "Applied")):
            wait_until(partial(fixture.try_manual_rename, *old, new[1]), "a manual rename", _TIMEOUT_SECONDS)
            self.wait_for_condition(key, "Ready", "reason", reason)
        self.operation_counts[f"{fixture.store.tool} drifts"] += 1

    def _disable_guards(self, fixture, key):
        def try_patch():
            with suppress(KubeError):
                return self._kube.patch(key, {"spec": {"guard": False}})

        wait_until(try_patch, f"{key} to be patched", _TIMEOUT_SECONDS)
        self.wait_for_condition(key, "Ready", "status", "True")
        self.wait_for_condition(key, "Deployed", "status", "Unknown")
        self.operation_counts[f"{fixture.store.tool} guard removals"] += 1

    def _apply_until_ready(self, kind, name, spec, rng):
        key = ObjectKey(kind, self._namespace, name)
        metadata = {"name": name, "namespace": self._namespace}
        manifest = {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}
        pending_deletion = [rng.uniform(0, 0.3), rng.random() < 0.5] if rng.random() < 0.3 else []
        conditions = {}

        def is_ready():
            """Return whether the resource is Ready. Re-create it if it is missing, as a GitOps controller does."""
            with suppress(KubeError):
                resource = self._kube.get(key) or self._kube.create(manifest)
                if pending_deletion:
                    self._delete_resource(key, *pending_deletion)
                    pending_deletion.clear()
                    return False
                conditions.update(
                    {condition["type"]: condition for condition in resource["status"].get("conditions", ())}
                )
                assert "Stalled" not in conditions, f"{key}: {conditions['Stalled']}"
                is_deleted = "deletionTimestamp" in resource["metadata"]
                return "Ready" in conditions and conditions["Ready"]["status"] == "True" and not is_deleted
            return False

        try:
            wait_until(lambda: time.sleep(0.1) or is_ready(), f"{key} to be Ready", _TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise AssertionError(f"{error}: {conditions.get('Ready')}") from None

    def _delete_resource(self, key, delay_seconds, should_remove_finalizers):
        time.sleep(delay_seconds)
        self._kube.delete(key)
        self.fault_counts["resource deleted"] += 1
        if should_remove_finalizers:
            with suppress(KubeError):
                self._kube.patch(key, {"metadata": {"finalizers": None}})
