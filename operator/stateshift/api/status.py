"""Status, following kstatus. It contains addresses, types and ids, but never an attribute's value."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from stateshift.api.model import Model


class Condition(Model):
    type: str
    """Ready, Reconciling, Stalled, Finished, Deployed, or a step of the run."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition is true."""
    reason: str
    """A stable identifier of the cause. The runbooks have an entry for each."""
    message: str
    """A description of the cause, and the next step."""
    observed_generation: int
    """The generation of the spec that this condition describes."""
    last_transition_time: datetime
    """When `status` last changed."""


class Status(Model):
    observed_generation: int = -1
    """The generation of the spec that this status describes; -1 until the operator has reconciled the resource."""
    conditions: Annotated[
        tuple[Condition, ...],
        Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    ] = ()
    """The outcome, and one condition for each step of the run."""


class PlannedChange(Model):
    action: Literal["Rename", "Move", "Forget", "Add", "DropCopy", "Update"]
    """What happens to the object's entry in state."""
    from_stack: str | None = None
    """The stack that tracks the object before the run."""
    from_: str | None = None
    """The object's address before the run."""
    to_stack: str | None = None
    """The stack that tracks the object after the run."""
    to: str | None = None
    """The object's address after the run."""
    type: str
    """The object's type."""
    id: str | None = None
    """The object's id, or a digest of an id that the state marks sensitive."""
    guard: str | None = None
    """The kind of destroy guard that the run writes on the object."""


class PlannedOperation(Model):
    address: str
    """The resource's logical id."""
    type: str
    """The resource's type."""
    id: str | None = None
    """The resource's physical id."""
    action: str
    """What the rollback does to the resource in AWS and in state."""
    note: str | None = None
    """A warning to review before approval, or why the operation did not succeed."""
    outcome: str | None = None
    """The operation's result. Unset until the operation has ended."""


class PlanCounts(Model):
    changes: int = 0
    """Objects whose entry in state changes."""
    guards: int = 0
    """Objects that get a destroy guard."""
    operations: int = 0
    """Operations of a failed deploy to revert."""
    operations_ended: int = 0
    """Operations that have an outcome."""
    dropped_references: int = 0
    """References that are dropped."""
    effects: int = 0
    """Side effects of the run."""
    skipped: int = 0
    """Skipped moves."""
    warnings: int = 0
    """Warnings."""


class PlanStatus(Model):
    id: str
    """A digest of what would change. To approve the plan, copy it to `spec.approvedPlan`."""
    summary: str
    """A one-line summary of the plan."""
    counts: PlanCounts
    """The full length of each list, which may be truncated."""
    changes: tuple[PlannedChange, ...] = ()
    """Each object whose entry in state changes."""
    operations: tuple[PlannedOperation, ...] = ()
    """Each operation of a failed deploy, in the order of its reversal."""
    dropped_references: tuple[str, ...] = ()
    """Dependencies that cannot be kept, because they would cross stacks or name a forgotten object."""
    effects: tuple[str, ...] = ()
    """Side effects of the run."""
    skipped: tuple[str, ...] = ()
    """Skipped moves, with the reason for each."""
    warnings: tuple[str, ...] = ()
    """Warnings to review before the next deploy."""
    hints: tuple[str, ...] = ()
    """Text to paste into the code."""


class StateRef(Model):
    stack: str
    """The stack's canonical name."""
    store: str | None = None
    """The stack's StateStore, if it is not the run's own."""


class RunStatus(Status):
    plan: PlanStatus | None = None
    """The run's plan and its progress."""
    store_name: str | None = None
    """The StateStore in which the run committed."""
    store_id: str | None = None
    """The store's id at commit time. The run stalls as `WrongStore` while the store resolves to another id."""
    states: tuple[StateRef, ...] | None = None
    """The states against which each sweep verifies the finished run."""


class OpenRun(Model):
    kind: str
    """The kind of the resource that started the run."""
    namespace: str
    """The resource's namespace."""
    name: str
    """The resource's name."""
    since: datetime
    """When the run was opened."""
    stacks: tuple[str, ...] = ()
    """The stacks whose locks the run may hold."""


class StoreStatus(Status):
    open_runs: tuple[OpenRun, ...] = ()
    """Unfinished runs that have no resource in this cluster. `stateshift resume` finishes one."""
    verified_digests: tuple[str, ...] = ()
    """For each group of finished runs that share states, a digest of what the last sweep verified."""
