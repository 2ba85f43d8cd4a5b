"""`PulumiFormat` without a server or the executor, for tests with hundreds of cases."""

import json

from stateshift.core.changes import RunId, Stack
from stateshift.core.move_resolver import resolve_moves
from stateshift.core.pending_writes import prepare_writes
from stateshift.core.state_format import GuardPolicy, MoveStatement
from stateshift.core.storage import Blob
from stateshift.core.undo_plan import invert_plan
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.format import PulumiFormat
from tests.helpers.pulumi import PASSPHRASE, CheckpointReader

RUN = RunId("StateRefactor", "default", "test")


class InMemoryStore(CheckpointReader):
    def __init__(self, *programs):
        self.stacks = {}
        for program in programs:
            self.save(program.stack, program.to_document())
        self._format = PulumiFormat()

    def get_passphrase(self):
        return PASSPHRASE

    def load(self, stack):
        return json.loads(self.stacks[stack])

    def save(self, stack, document):
        self.stacks[stack] = json.dumps(document).encode()

    def apply(self, request):
        spec, stack = request.spec, Stack(request.spec.stack)
        self._prior_states = states = self._read_states()
        if spec.restructure:
            plan, result = self._format.plan_restructure(spec, stack, states[stack])
            self.stacks[stack.name] = (result or states[stack]).encode()
            return plan
        statements = [
            MoveStatement(move, Stack(move.from_stack or spec.stack), Stack(move.to_stack or spec.stack))
            for move in spec.moves
        ]
        address_map = self._format.create_address_map("test", spec, stack, states)
        forget = [(stack, item) for item in spec.forget_items]
        self._plan = self._apply_plan(resolve_moves(address_map, states, forget, statements), states)
        return self._plan

    def undo(self):
        states = self._read_states()
        self._apply_plan(invert_plan(RUN, self._plan, states), states)

    def _apply_plan(self, plan, states):
        """Write one stack at a time, and read the states again after each write, as a resumed run does."""
        plan = self._format.plan_guards(self._format.validate_plan(plan, states), states, GuardPolicy(RUN))
        for stack in [write.stack for write in prepare_writes(self._format, plan, states, self._prior_states.get)] * 2:
            for write in prepare_writes(self._format, plan, self._read_states(), self._prior_states.get):
                if write.stack == stack:
                    self.stacks[stack.name] = write.state.encode()
        return plan

    def _read_states(self):
        blobs = {name: Blob(name, body, "etag") for name, body in self.stacks.items()}
        return {Stack(name): Checkpoint.parse(name, blob, name, self) for name, blob in blobs.items()}
