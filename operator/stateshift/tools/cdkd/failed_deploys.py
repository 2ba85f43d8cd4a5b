"""The entry points of `failedDeploy`. The AWS resource handlers are imported only to plan or apply a rollback."""

from collections.abc import Collection

from stateshift.api.rollback import FailedDeploy
from stateshift.core.changes import Stack
from stateshift.executor.attempt import Attempt
from stateshift.executor.job import Job
from stateshift.executor.record import Outcome
from stateshift.tools.cdkd.backend import CdkdStateClient
from stateshift.tools.cdkd.names import JOURNAL_FILE
from stateshift.tools.registry import Store


class CdkdFailedDeploys:
    def __init__(self, store: Store) -> None:
        assert isinstance(store.backend.states, CdkdStateClient)
        self._client = store.backend.states
        self._store = store

    def list_stacks(self) -> list[str]:
        return sorted(self._client.list_stacks_with_file(JOURNAL_FILE))

    def list_journal_entries(self, stack: Stack) -> Collection[str]:
        from stateshift.tools.cdkd.rollback.working_state import read_journal

        blob = self._client.object_store.read(self._client.get_key(stack.name, JOURNAL_FILE))
        return [entry.key for entry in read_journal(self._client, blob).iter_entries()]

    def create_job(self, spec: FailedDeploy, stack: Stack) -> Job:
        from stateshift.tools.cdkd.rollback.classifier import RollbackOptions
        from stateshift.tools.cdkd.rollback.job import FailedDeployJob

        options = RollbackOptions(spec.orphan, spec.revert_failed, spec.skip_final_snapshot)
        return FailedDeployJob(self._client, stack, options, self._store.get_aws_account("deployCredentials"))

    def apply_plan(self, attempt: Attempt, *, is_resumed: bool) -> Outcome:
        from stateshift.tools.cdkd.rollback.apply import apply_rollback

        return apply_rollback(attempt, self._store.get_aws_account("deployCredentials"), is_resumed=is_resumed)
