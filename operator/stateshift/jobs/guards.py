"""The steps that a refactor and an undo share to replace earlier runs' destroy guards with their own."""

from msgspec.structs import replace

from stateshift.api.kinds import RunResource
from stateshift.api.refactor import StateRefactor
from stateshift.core.changes import DestroyGuard, Plan, RunId, StackAddress
from stateshift.core.state_format import GuardPolicy, States
from stateshift.executor.state_set import StateSet
from stateshift.executor.verification import has_active_guard


def create_guard_policy(resource: RunResource) -> GuardPolicy:
    moves = resource.spec.moves if isinstance(resource, StateRefactor) else ()
    run = RunId(resource.kind, resource.metadata.namespace, resource.metadata.name)
    disabled_indexes = frozenset(index for index, move in enumerate(moves) if not move.guard)
    return GuardPolicy(run, resource.spec.guard, disabled_indexes, tuple(move.to or move.from_ for move in moves))


def attach_previous_guards(plan: Plan, states: States, state_set: StateSet) -> Plan:
    """Set `Change.previous_guard` on each change whose source entry carries an earlier run's guard."""
    sources = (change.before for change in plan.changes if change.before)
    candidates = {source for source in sources if states[source.stack].may_have_guard(source.address)}
    if not candidates:
        return plan
    guards = find_active_guards(candidates, states, state_set)
    changes = (
        replace(change, previous_guard=guards[change.source]) if change.before in guards else change
        for change in plan.changes
    )
    return replace(plan, changes=tuple(changes))


def find_active_guards(
    addresses: set[StackAddress], states: States, state_set: StateSet
) -> dict[StackAddress, DestroyGuard]:
    """Return the guard that a recorded run wrote at each of `addresses`, if the entry still carries it."""
    stacks = {address.stack for address in addresses}
    records = (
        record
        for store in {"", *(stack.store for stack in stacks)}
        for record in state_set.get_records(store).read_all_records(skip_unparsable=True)
    )
    guards = {}
    for record in sorted(records, key=lambda record: record.timestamp):
        matching_stacks = state_set.match_base_states(record.commit, stacks) if record.commit else {}
        for index, change in record.guarded_changes.items():
            if change.guard and (stack := matching_stacks.get(change.destination.stack)):
                address = StackAddress(stack, change.destination.address)
                if address in addresses and has_active_guard(record, index, states[stack]):
                    guards[address] = change.guard
    return guards
