"""`failedDeploy`: reverting a failed deploy's cloud changes, through the store's tool."""

from dataclasses import replace

from stateshift.api.kinds import RunResource
from stateshift.api.reasons import Reason
from stateshift.api.rollback import StateRollback
from stateshift.executor.attempt import Attempt
from stateshift.executor.record import Outcome
from stateshift.executor.result import RunPhase, RunResult
from stateshift.jobs.store_factory import StoreClient
from stateshift.tools.registry import open_failed_deploys


def list_stacks_with_journal(store: StoreClient) -> list[str]:
    return open_failed_deploys(store).list_stacks()


def replay(store: StoreClient, attempt: Attempt, is_resumed: bool) -> Outcome:
    return open_failed_deploys(store).apply_plan(attempt, is_resumed=is_resumed)


def check_for_later_failure(result: RunResult, resource: RunResource, store: StoreClient) -> RunResult:
    """Return `NameSpent` in place of a finished rollback's `result` if another deploy has failed since."""
    spec = resource.spec.failed_deploy if isinstance(resource, StateRollback) else None
    if spec is None or result.plan is None or result.is_open or result.attempt:
        return result
    stack = store.create_state_set().resolve_stack(spec.stack)
    unreverted_operations = () if result.phase is RunPhase.SUCCEEDED else result.plan.operations
    known_keys = {operation.journal_entry_key for operation in unreverted_operations}
    if known_keys.issuperset(open_failed_deploys(store).list_journal_entries(stack)):
        return result
    message = (
        f"{result.run} has already run, and a deploy of {stack} has failed since. A name runs once: "
        "create a StateRollback under a new name, or run `stateshift rollback`."
    )
    return replace(result, phase=RunPhase.STALLED, reason=Reason.NAME_SPENT, message=message, plan=None, steps=())
