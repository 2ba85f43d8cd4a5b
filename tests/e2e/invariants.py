"""The invariants of every status, and a recorder of each status that the API server stores."""

import json
import threading
import time
from contextlib import suppress

from urllib3 import PoolManager
from urllib3.exceptions import HTTPError

from stateshift.api.kinds import KINDS
from stateshift.api.model import API_VERSION
from stateshift.api.reasons import Reason, Step
from tests.helpers.store import SECRET

FINALIZER = "stateshift.dev/open-run"


def get_conditions(obj):
    return {condition["type"]: condition for condition in obj["status"].get("conditions", ())}


def list_done_steps(obj):
    return [
        name for name, condition in get_conditions(obj).items() if name in tuple(Step) and condition["status"] == "True"
    ]


def assert_status_invariants(obj):
    status, by_type = obj["status"], get_conditions(obj)
    KINDS[obj["kind"]].status_model.model_validate(status)
    assert SECRET not in json.dumps(status)
    if status["observedGeneration"] == -1:
        assert not by_type
        return
    assert status["observedGeneration"] <= obj["metadata"]["generation"]
    assert {condition["observedGeneration"] for condition in by_type.values()} == {status["observedGeneration"]}
    ready, blocking = by_type["Ready"], [by_type[name] for name in ("Reconciling", "Stalled") if name in by_type]
    assert ready["reason"] in tuple(Reason)
    assert ready["message"]
    assert "Traceback" not in ready["message"]
    assert len(blocking) == (ready["status"] != "True")
    for condition in blocking:
        assert (condition["status"], condition["reason"], condition["message"]) == (
            "True",
            ready["reason"],
            ready["message"],
        )
    assert "Stalled" not in by_type or ready["status"] == "False"
    assert by_type["Finished"]["status"] == str("Reconciling" not in by_type)
    if obj["kind"] != "StateStore":
        _assert_step_invariants(obj, ready)


def _assert_step_invariants(obj, ready):
    steps, done_steps = [name for name in get_conditions(obj) if name in tuple(Step)], list_done_steps(obj)
    assert steps[0] == "Planned"
    assert done_steps == steps[: len(done_steps)]
    assert not done_steps or "plan" in obj["status"]
    assert ready["status"] == "True" or get_conditions(obj)["Deployed"]["status"] == "Unknown"
    if ready["status"] == "True":
        assert (ready["reason"], done_steps) == ("Applied", steps)
        is_removing_guards = obj["spec"].get("guard") is False and get_conditions(obj)["Deployed"]["status"] == "False"
        assert is_removing_guards or FINALIZER not in obj["metadata"].get("finalizers", ())


def assert_history_invariants(history):
    """Check the object versions in `history`, which are from one namespace and in order for each resource."""
    latest_by_uid = {}
    for obj in history:
        assert_status_invariants(obj)
        previous = latest_by_uid.get(obj["metadata"]["uid"])
        if previous and len(list_done_steps(previous)) > 1 and _get_reason(obj) not in ("NameSpent", "Abandoned"):
            assert set(list_done_steps(previous)) <= set(list_done_steps(obj)) or _is_edited(previous, obj), (
                "steps went backwards"
            )
        if previous and _get_reason(previous) == "Undone" and not _is_undone_by_restore(previous):
            assert _get_reason(obj) != "Applied"
        latest_by_uid[obj["metadata"]["uid"]] = obj


def _is_undone_by_restore(resource):
    """Undoing a restore makes the runs that it reverted Ready again. Tests begin each restore's name with `restore`."""
    return f"StateRollback {resource['metadata']['namespace']}/restore" in get_conditions(resource)["Ready"]["message"]


def _get_reason(obj):
    return get_conditions(obj).get("Ready", {}).get("reason")


def _is_edited(previous, obj):
    return previous["status"]["observedGeneration"] != obj["status"]["observedGeneration"]


def _get_tls_options(configuration):
    return {"ca_certs": configuration.ssl_ca_cert, "cert_reqs": "REQUIRED" if configuration.verify_ssl else "NONE"}


class StatusRecorder:
    """Watches the three kinds in every namespace until it is closed, across restarts of the API server."""

    def __init__(self, cluster, kube):
        self.history = []
        self._is_open = True
        self._pool = PoolManager(**_get_tls_options(kube.api_client.configuration))
        self._headers = {"Authorization": f"Bearer {cluster.token}"}
        for kind in KINDS.values():
            url = f"{cluster.url}/apis/{API_VERSION}/{kind.plural}?watch=true"
            threading.Thread(target=self._record_events, args=(url,), daemon=True).start()

    def close(self):
        self._is_open = False

    def _record_events(self, url):
        while self._is_open:
            with suppress(HTTPError, ValueError):
                for line in self._pool.request("GET", url, headers=self._headers, preload_content=False, retries=0):
                    if (event := json.loads(line)).get("type") in ("ADDED", "MODIFIED"):
                        self.history.append(event["object"])
            time.sleep(0.2)
