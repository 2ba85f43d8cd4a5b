"""The job of a StateRefactor."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from pydantic.alias_generators import to_camel

from stateshift.api.model import RunSpec
from stateshift.api.reasons import Reason, Step
from stateshift.api.refactor import StateRefactor
from stateshift.core.changes import Plan, Stack
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.move_resolver import StackNotFoundError, require_state, resolve_moves
from stateshift.core.pending_writes import PreparedWrite
from stateshift.core.state_format import States
from stateshift.core.text import find_similar, format_list
from stateshift.executor.apply import prepare_validated_writes
from stateshift.executor.job import Job, PreparedPlan
from stateshift.executor.record import dump_statements
from stateshift.executor.state_set import StateSet
from stateshift.jobs.guards import attach_previous_guards, create_guard_policy
from stateshift.jobs.store_factory import StoreClient

_COMMON_FIELDS = {*RunSpec.model_fields, "stack", "forget", "moves", "optional_stack"}
_COMMON_FIELDS |= {"from_", "to", "from_stack", "to_stack", "formerly", "type", "id", "optional"}
_MAX_LISTED_STACKS = 10_000  # A Terraform bucket may also hold any number of unrelated objects.


class RefactorJob(Job):
    finishes_interrupted_moves = True

    def __init__(self, resource: StateRefactor, store: StoreClient, state_set: StateSet) -> None:
        self._name = resource.metadata.name
        self._spec = resource.spec
        self._guard_policy = create_guard_policy(resource)
        self._store = store
        self._state_set = state_set
        self._require_supported_fields()
        self._stack = state_set.resolve_stack(self._spec.stack)
        self._statements = [state_set.resolve_move(self._spec, move) for move in self._spec.moves]
        for stack in self.list_stacks():
            state_set.get_backend(stack).locker.require_lock_mode()

    def list_stacks(self) -> set[Stack]:
        return self._state_set.resolve_stacks(self._spec)

    def create_plan(self, states: States) -> PreparedPlan:
        with self._suggest_stacks():
            return self._create_plan(states)

    def resolve_moves(self, states: States) -> Plan:
        """Return the changes that `moves` and `forget` ask for, before the tool's validation."""
        spec = self._spec
        address_map = self._state_set.format.create_address_map(self._name, spec, self._stack, states)
        forget_items = [(self._stack, item) for item in spec.forget_items]
        with self._suggest_stacks():
            return resolve_moves(
                address_map,
                states,
                forget_items,
                self._statements,
                create_stacks=spec.create_stack,
                optional_stacks=spec.optional_stack,
            )

    @contextmanager
    def _suggest_stacks(self) -> Iterator[None]:
        try:
            yield
        except StackNotFoundError as error:
            raise TerminalError(error.reason, error.message + self._describe_nearest_stacks(error.stack)) from None

    def _describe_nearest_stacks(self, stack: Stack) -> str:
        with suppress(RunError):  # The credentials may allow reading states without listing the whole prefix.
            names = islice(self._state_set.get_backend(stack).states.list_stacks(), _MAX_LISTED_STACKS)
            if nearest_names := find_similar(stack.name, set(names) - {stack.name}):
                return f" The nearest stacks are {format_list(nearest_names)}."
        return ""

    def _create_plan(self, states: States) -> PreparedPlan:
        spec, state_format = self._spec, self._state_set.format
        if not self._statements and not (spec.forget and spec.optional_stack):
            require_state(self._stack, states[self._stack])
        if spec.restructure:
            plan, result = state_format.plan_restructure(spec, self._stack, states[self._stack])
            if result is None:
                return PreparedPlan(plan)
            plan = attach_previous_guards(plan, states, self._state_set)
            plan, result = state_format.add_guards_to_rewrite(plan, states, result, self._guard_policy)
            return PreparedPlan(plan, [PreparedWrite(Step.REWRITTEN, self._stack, result)])
        resolved_plan = attach_previous_guards(self.resolve_moves(states), states, self._state_set)
        plan = state_format.validate_plan(resolved_plan, states)
        plan = state_format.plan_guards(plan, states, self._guard_policy)
        return PreparedPlan(plan, prepare_validated_writes(self._state_set, plan, states), dump_statements(spec))

    def _require_supported_fields(self) -> None:
        """Refuse another tool's field instead of ignoring it, because its author expects it to protect something."""
        supported_fields = _COMMON_FIELDS | self._state_set.format.supported_fields
        for model in (self._spec, *self._spec.moves):
            for field in sorted(model.model_fields_set - supported_fields):
                if getattr(model, field):
                    raise TerminalError(
                        Reason.INVALID_SPEC,
                        f"`{to_camel(field)}` is not supported by {self._store.spec.tool}, "
                        f"the tool of StateStore {self._store.name}. Remove it.",
                    )
