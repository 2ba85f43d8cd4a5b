"""StateRollback: undo a run, restore an earlier state, or revert a failed deploy."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from stateshift.api.model import RUN_COLUMNS, Approval, Model, Name, Resource, RunSpec, Text, require_exactly_one
from stateshift.api.status import RunStatus


class Undo(Model):
    name: Name
    """The run to undo: the name of its resource, in this namespace. The resource need not exist."""
    kind: Literal["StateRefactor", "StateRollback"] | None = None
    """Needed only when a StateRefactor and a StateRollback have both run under that name."""


class Restore(Model):
    stack: Text
    """The stack to restore."""
    version_id: Text | None = None
    """The S3 version to restore, as `stateshift history` lists it."""
    before: AwareDatetime | None = None
    """Restore the last version written before this RFC 3339 time."""

    rules = (require_exactly_one("version_id", "before"),)


class FailedDeploy(Model):
    stack: Text
    """The cdkd stack whose rollback journal to replay."""
    orphan: Annotated[tuple[Text, ...], Field(max_length=1000)] = ()
    """Logical ids of resources that must not be changed in AWS."""
    revert_failed: bool = False
    """Also revert the operations that were in flight when the deploy failed."""
    skip_final_snapshot: bool = False
    """Delete resources whose DeletionPolicy is Snapshot without a final snapshot."""


class RollbackSpec(RunSpec):
    undo: Undo | None = None
    """Apply a run's inverse to the current state. Later deploys are kept."""
    restore: Restore | None = None
    """Write an earlier version of a state as its newest. Later deploys are lost; cloud resources are not changed."""
    failed_deploy: FailedDeploy | None = None
    """Revert a failed cdkd deploy. This changes and deletes resources in AWS."""

    rules = (require_exactly_one("undo", "restore", "failed_deploy"),)

    @property
    def default_approval(self) -> Approval:
        return "Auto" if self.undo else "Manual"


class StateRollback(Resource):
    """Undoes a run, restores an earlier state or reverts a failed deploy, once."""

    plural = "staterollbacks"
    short_name = "srb"
    status_model = RunStatus
    columns = RUN_COLUMNS

    spec: RollbackSpec
    """The requested rollback. The spec can be edited until the run commits to a plan."""
