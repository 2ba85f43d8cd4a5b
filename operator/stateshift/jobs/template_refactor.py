"""The job for a StateRefactor with `templates`: it verifies the named moves and detects the others."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Move, StateRefactor
from stateshift.core.changes import Plan, Stack, StackAddress
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.core.text import format_list
from stateshift.detect.destroy_check import AllowList, exclude_allowed
from stateshift.detect.result import DetectionResult
from stateshift.detect.source import Matches
from stateshift.executor.job import Job, PreparedPlan
from stateshift.executor.state_set import StateSet
from stateshift.jobs.refactor import RefactorJob
from stateshift.jobs.store_factory import StoreClient
from stateshift.tools.registry import load_templates

_MAX_HINTS = 100
_MAX_PROBLEMS_IN_MESSAGE = 3


class TemplateRefactorJob(Job):
    finishes_interrupted_moves = True

    def __init__(self, resource: StateRefactor, store: StoreClient, state_set: StateSet) -> None:
        spec = resource.spec
        assert spec.templates
        self._resource = resource
        self._store = store
        self._state_set = state_set
        self._named_job = RefactorJob(resource, store, state_set)
        self._stack = state_set.resolve_stack(spec.stack)
        self._error_type = RetryableError if spec.templates.s3 else TerminalError  # An upload raises no event.
        try:
            self._templates = load_templates(store, spec.templates, store.resolver.get_config_map)
        except TerminalError as error:
            if error.reason is Reason.TEMPLATES_NOT_FOUND:
                raise self._error_type(error.reason, error.message) from None
            raise
        if not spec.moves and self._stack not in self._templates.declared_addresses:
            raise self._create_not_found_error(f"has no template for {self._stack}. Add it.")

    def list_stacks(self) -> set[Stack]:
        return self._named_job.list_stacks() | self._templates.declared_addresses.keys()

    def create_plan(self, states: Mapping[Stack, Any]) -> PreparedPlan:
        changes = self._named_job.resolve_moves(states).changes
        named = {change.destination: change.source for change in changes if change.after and not change.is_duplicate}
        forgotten = [change.source for change in changes if change.is_duplicate or not change.after]
        result = self._templates.detect_moves(states, named, forgotten)
        self._require_new_code(result, named)
        allow_list = AllowList(self._resource.spec.allow_delete, self._templates.get_address_aliases)
        result = exclude_allowed(result, allow_list)
        prepared_plan = self._create_complete_job(result, named).create_plan(states)
        plan = prepared_plan.plan.with_appended(warnings=(*result.notes, *self._templates.notes))
        _require_resolved(result, plan)
        return replace(prepared_plan, plan=plan)

    def _require_new_code(self, result: DetectionResult, named: Matches) -> None:
        """The manifest can arrive before its templates. A run on the previous templates would be Ready, and unsafe."""
        spec = self._resource.spec
        destinations = set(map(self._get_destination, spec.moves))
        if reverted_olds := [move.old for move in result.moves if move.old in destinations and move.new not in named]:
            raise self._create_not_found_error(
                f"does not declare {format_list(reverted_olds)}, a destination in `moves`. Supply the new templates."
            )
        if spec.moves or result.moves or result.ambiguities or result.destructive_changes:
            return
        declared_addresses = self._templates.declared_addresses[self._stack]
        if all(item.address in declared_addresses for item in spec.forget_items):
            raise self._create_not_found_error(
                "declares every resource that is in state, so it may be from before the change. Supply the new "
                "templates. If the state has the new ids already, list the `moves`, which are then skipped."
            )

    def _create_not_found_error(self, problem: str) -> RetryableError | TerminalError:
        return self._error_type(Reason.TEMPLATES_NOT_FOUND, f"{self._templates.location} {problem}")

    def _get_destination(self, move: Move) -> StackAddress:
        stack = self._state_set.resolve_stack(move.to_stack or self._resource.spec.stack)
        return StackAddress(stack, move.to or move.from_)

    def _create_complete_job(self, result: DetectionResult, named: Matches) -> RefactorJob:
        """Return a job with the named and then the detected moves, each with a construct path, and the cleanups."""
        spec, paths = self._resource.spec, {move.new: move.construct_path for move in result.moves}
        detected_moves = (
            Move.model_validate(_encode_move(move.old, move.new)) for move in result.moves if move.new not in named
        )
        moves = tuple(
            move.model_copy(update={"construct_path": move.construct_path or paths.get(self._get_destination(move))})
            for move in (*spec.moves, *detected_moves)
        )
        # `forget` cannot name another stack. Plan validation rejects a cleanup resource there, and gives the next step.
        cleanups = (cleanup.address for cleanup in result.cleanups_to_forget if cleanup.stack == self._stack)
        spec = spec.model_copy(update={"moves": moves, "forget": (*spec.forget, *cleanups)})
        return RefactorJob(self._resource.model_copy(update={"spec": spec}), self._store, self._state_set)


def _encode_move(old: StackAddress, new: StackAddress) -> dict[str, str]:
    return {"from": old.address, "to": new.address, "fromStack": old.stack.name, "toStack": new.stack.name}


def _require_resolved(result: DetectionResult, plan: Plan) -> None:
    if not (problems := (*map(str, result.ambiguities), *map(str, result.destructive_changes))):
        return
    message = " ".join(problems[:_MAX_PROBLEMS_IN_MESSAGE])
    if omitted_problems := problems[_MAX_PROBLEMS_IN_MESSAGE:]:
        message += f" The plan's warnings list {len(omitted_problems)} more."
    reason, hint = Reason.WOULD_DELETE, "Revert the change and deploy it later, or list the resource in `allowDelete`."
    if result.ambiguities:
        reason, hint = Reason.AMBIGUOUS, "Copy the right pairs from the plan's hints into `moves`."
    candidates = (
        "- {" + ", ".join(f'{field}: "{value}"' for field, value in _encode_move(old, new).items()) + "}"
        for ambiguity in result.ambiguities
        for old, new in product(ambiguity.olds, ambiguity.news)
    )
    preview = Plan(plan.changes, warnings=problems, hints=tuple(islice(candidates, _MAX_HINTS)))
    raise TerminalError(
        reason, f"{message} Nothing has been written. {hint}", preview.with_appended(warnings=plan.warnings)
    )
