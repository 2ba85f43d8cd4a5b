"""What a caller gives the executor: a `RunRequest` that identifies the run, and a `Job` that plans it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Plan, RunId, Stack
from stateshift.core.pending_writes import PreparedWrite
from stateshift.core.state_format import States


@dataclass(frozen=True)
class PreparedPlan:
    plan: Plan
    writes: Sequence[PreparedWrite] = ()
    """For a rewrite: one write of the result, or none if the state already has that content."""
    spec: Mapping[str, Any] = field(default_factory=dict)
    """The value of `Commit.spec`."""


class Job(ABC):
    """The work that a manifest asks for. No method writes."""

    finishes_interrupted_moves: ClassVar[bool] = False
    """Whether the run first finishes a move that the tool's own command left half done. Otherwise it is refused."""

    @abstractmethod
    def list_stacks(self) -> set[Stack]:
        """Return the stacks to lock and read."""

    @abstractmethod
    def create_plan(self, states: States) -> PreparedPlan:
        """Plan the run on `states`, which include `list_stacks`. Raises `RunError` to refuse the run."""

    def get_predecessor(self) -> RunId | None:
        """Return a run that must be closed before this one can be planned."""
        return None


@dataclass(frozen=True)
class ApprovalPolicy:
    is_required: bool = False
    plan_id: str | None = None
    """If set, the only plan that may run."""
    auto_approve: bool = False
    """Approves any plan, unless `plan_id` is set."""

    @property
    def depends_on_plan(self) -> bool:
        return bool(self.plan_id) or (self.is_required and not self.auto_approve)

    def allows_plan(self, plan: Plan) -> bool:
        if self.plan_id:
            return self.plan_id == plan.id
        return self.auto_approve or not (self.is_required or plan.approval_reason)


@dataclass(frozen=True)
class RunRequest:
    """Identifies a run. A caller that has no manifest sets only the first two fields."""

    run: RunId
    expected_store_id: str | None = None
    """If the store has another id, the executor raises `WrongStore` and writes nothing."""
    spec_digest: str | None = None
    approval: ApprovalPolicy = field(default_factory=ApprovalPolicy)
    stacks: Collection[Stack] = ()
    """The stacks that the manifest names. They select the record if runs are per region."""
    refactor_spec: RefactorSpec | None = None
