"""Builds the status of each kind, following the kstatus conventions. No other module decides conditions."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from stateshift.api.reasons import Reason, Step
from stateshift.api.status import OpenRun, StateRef
from stateshift.controller import finalizers
from stateshift.executor.record import Record
from stateshift.executor.result import RunPhase, RunResult, build_plan_status, describe_deployment
from stateshift.kube.client import KubeObject

ACCESS_REASONS = frozenset({
    Reason.SECRET_NOT_FOUND, Reason.TEMPLATES_NOT_FOUND, Reason.BUCKET_NOT_FOUND, Reason.ACCESS_DENIED,
    Reason.STORAGE_REFUSED, Reason.CREDENTIALS_MISSING, Reason.NOT_ALLOWED, Reason.WRONG_ACCOUNT, Reason.CANNOT_DECRYPT,
})  # fmt: skip
"""The errors that a change to a Secret or a ConfigMap can resolve."""

RETRIED_REASONS = ACCESS_REASONS.union(
    (Reason.AWAITING_APPROVAL, Reason.RUN_NOT_FOUND, Reason.INTERNAL_ERROR, Reason.DEPENDENCY_CYCLE)
)
"""The reasons for which a stalled run is retried automatically.

An error that depends on the content of a state is final until a user acts. A pipeline has seen the error and kept the
old code, so a run that succeeded unattended weeks later would leave that code with the new state.
"""

_MAX_LIST_LENGTH = 50
_MAX_MESSAGE_LENGTH = 4096
_MAX_DIGESTS = 10_000  # About 200 KB. A group without a digest is verified in every sweep.


class _Condition(NamedTuple):
    type: str
    status: str
    reason: str
    message: str = ""


class StorePin(NamedTuple):
    """The store in which a run committed."""

    name: str
    id: str | None
    """None for a run of release 0.1.0."""


def format_current_time() -> str:
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def get_conditions(obj: KubeObject) -> dict[str, KubeObject]:
    return {condition["type"]: condition for condition in obj.get("status", {}).get("conditions", ())}


def is_status_current(obj: KubeObject) -> bool:
    return bool(obj.get("status", {}).get("observedGeneration") == obj["metadata"]["generation"])


def get_store_pin(obj: KubeObject) -> StorePin | None:
    """Return the store in which the run committed, or None if it has not committed in the store of `storeRef`."""
    status, store_name = obj.get("status", {}), obj["spec"].get("storeRef", {}).get("name")
    if "storeName" in status:
        return StorePin(store_name, status.get("storeId")) if status["storeName"] == store_name else None
    if is_status_current(obj) and get_conditions(obj).get("Ready", {}).get("reason") in (Reason.APPLIED, Reason.UNDONE):
        return StorePin(store_name, None)  # Release 0.1.0 wrote no `storeName`.
    return None


def build_run_status(obj: KubeObject, result: RunResult) -> KubeObject:
    return _build_run_conditions(obj, result) | _build_store_fields(obj, result) | _build_states(obj, result)


def build_store_status(
    obj: KubeObject,
    phase: RunPhase,
    reason: Reason,
    message: str,
    open_runs: Sequence[Record] | None,
    verified_digests: Sequence[str] = (),
) -> KubeObject:
    """Return a store's status. If `open_runs` is None, they could not be read and the previous list is kept."""
    previous_runs = obj.get("status", {}).get("openRuns")
    listed_runs = previous_runs if open_runs is None else [*map(_build_open_run, open_runs[:_MAX_LIST_LENGTH])]
    lists = {"openRuns": listed_runs, "verifiedDigests": sorted(verified_digests)[:_MAX_DIGESTS]}
    status = _build_status(obj, _build_phase_conditions(phase, reason, message))
    return status | {name: items for name, items in lists.items() if items}


def _build_store_fields(obj: KubeObject, result: RunResult) -> KubeObject:
    pin, open_run = get_store_pin(obj), finalizers.get_open_run(obj)
    if result.is_committed:  # An open run stays in the store of its annotation when `storeRef` is edited.
        store_name = open_run.store_name if open_run else obj["spec"]["storeRef"]["name"]
        pin = StorePin(store_name, result.store_id or (open_run.store_id if open_run else pin.id if pin else None))
    if pin is None:
        return {}
    return {"storeName": pin.name} | ({"storeId": pin.id} if pin.id else {})


def _build_states(obj: KubeObject, result: RunResult) -> KubeObject:
    """Return `status.states`. When it is present, the store's sweep replaces the run's own retries."""
    if result.state_versions:
        references = (StateRef(stack=stack.name, store=stack.store or None) for stack in sorted(result.state_versions))
        return {"states": [state.model_dump(mode="json", exclude_none=True) for state in references]}
    states = obj["status"].get("states") if is_status_current(obj) else None
    if result.is_open or result.reason in (Reason.RUNNING, Reason.LOCK_HELD):
        return {}
    if result.plan and result.is_committed:
        is_verifiable = result.plan.method != "replay" and tuple(result.steps) == result.plan.steps
        return {"states": states or []} if is_verifiable else {}
    return {} if states is None else {"states": states}  # The record could not be read. The sweep retries.


def _build_deployed_condition(result: RunResult) -> _Condition:
    if result.phase is not RunPhase.SUCCEEDED:
        return _Condition("Deployed", "Unknown", "NotReady")
    if result.is_deployed is None:
        return _Condition("Deployed", "Unknown", "NoGuards", describe_deployment(result))
    if result.is_deployed:
        return _Condition("Deployed", "True", "GuardsCleared", describe_deployment(result))
    return _Condition("Deployed", "False", "GuardsActive", describe_deployment(result))


def _build_run_conditions(obj: KubeObject, result: RunResult) -> KubeObject:
    previous_plan, previous_conditions = obj.get("status", {}).get("plan"), get_conditions(obj)
    done_steps = {step for step in Step if previous_conditions.get(step, {}).get("status") == "True"}
    if result.plan:
        plan_status = build_plan_status(result.plan, result.progress, _MAX_LIST_LENGTH)
        plan, steps = plan_status.model_dump(mode="json", exclude_none=True), list(result.plan.steps)
        # A resumed run repeats its steps, but a step that is done must remain done in the status.
        is_same_plan = result.is_committed and previous_plan and previous_plan["id"] == plan["id"]
        done_steps = {*result.steps, *(done_steps if is_same_plan else ())}
    elif previous_plan and result.is_open is not False:  # The record could not be read, so keep the previous plan.
        plan, steps = previous_plan, [Step(name) for name in previous_conditions if name in tuple(Step)]
    else:
        plan, steps, done_steps = {}, [Step.PLANNED], set()
    conditions = [
        *_build_phase_conditions(result.phase, result.reason, result.message),
        _build_deployed_condition(result),
        *(_Condition(step, *(("True", "Done") if step in done_steps else ("False", "NotYet"))) for step in steps),
    ]
    return _build_status(obj, conditions) | ({"plan": plan} if plan else {})


def _build_phase_conditions(phase: RunPhase, reason: Reason, message: str) -> Iterator[_Condition]:
    """Omit Reconciling and Stalled when they are false, because kstatus uses the first of the two that it finds."""
    ready_while_retrying = "Unknown" if reason is Reason.RUNNING else "False"
    statuses = {
        RunPhase.SUCCEEDED: {"Ready": "True", "Finished": "True"},
        RunPhase.STALLED: {"Ready": "False", "Stalled": "True", "Finished": "True"},
        RunPhase.RETRYING: {"Ready": ready_while_retrying, "Reconciling": "True", "Finished": "False"},
    }[phase]
    for name, status in statuses.items():
        yield _Condition(name, status, reason, "" if name == "Finished" else message[:_MAX_MESSAGE_LENGTH])


def _build_status(obj: KubeObject, conditions: Iterable[_Condition]) -> KubeObject:
    generation, timestamp = obj["metadata"]["generation"], format_current_time()
    previous_conditions = get_conditions(obj)

    def serialize_condition(condition: _Condition) -> KubeObject:
        previous = previous_conditions.get(condition.type, {})
        transition_time = previous["lastTransitionTime"] if previous.get("status") == condition.status else timestamp
        return condition._asdict() | {"observedGeneration": generation, "lastTransitionTime": transition_time}

    return {"observedGeneration": generation, "conditions": [*map(serialize_condition, conditions)]}


def _build_open_run(record: Record) -> KubeObject:
    run, stacks = record.run, tuple(map(str, record.stacks[:_MAX_LIST_LENGTH]))
    opened_at = record.opened_at.replace(microsecond=0)
    open_run = OpenRun(kind=run.kind, namespace=run.namespace, name=run.name, since=opened_at, stacks=stacks)
    return open_run.model_dump(mode="json")
