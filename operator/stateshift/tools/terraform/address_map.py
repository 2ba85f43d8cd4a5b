"""Resolves a manifest's moves against Terraform's addresses, and adds the interlock to the plan."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Change, Plan, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.state_format import AddressMap, MoveStatement
from stateshift.core.text import format_list
from stateshift.tools.terraform import interlock
from stateshift.tools.terraform.address_index import AddressIndex, MovePattern, matches_selector
from stateshift.tools.terraform.addresses import MAX_MODULE_DEPTH, Address, ModulePath, decode_address, parse_address
from stateshift.tools.terraform.state import TerraformState


class _UnkeyedSelector(StackAddress, frozen=True):
    """Selects only the instance without a key. The address syntax cannot express that."""


class TerraformAddressMap(AddressMap):
    def __init__(self, states: Mapping[Stack, TerraformState], run_name: str, spec: RefactorSpec) -> None:
        self._states = states
        self._indexes = {stack: AddressIndex(state) for stack, state in states.items()}
        self._parse_pattern = cache(MovePattern.from_selectors)
        self._interlock = _InterlockPlanner(states, run_name, spec)
        self._module_moves: dict[StackAddress, tuple[tuple[ModulePath, ModulePath], ...]] = {}
        """For each moved object, by its current address, the module moves that it has been part of."""

    def select_addresses(self, selector: StackAddress) -> Sequence[StackAddress]:
        self._interlock.add_selector(selector)
        parsed_address = parse_address(selector.address, wildcards=True)
        matches = self._indexes[selector.stack].select_addresses(parsed_address)
        if isinstance(selector, _UnkeyedSelector):
            matches = (address for address in matches if matches_selector(parsed_address, address, all_instances=False))
        return [StackAddress(selector.stack, str(address)) for address in matches]

    def map_addresses(self, source: StackAddress, statement: MoveStatement) -> Mapping[StackAddress, StackAddress]:
        self._interlock.add_selector(source, statement.destination)
        pattern = self._parse_pattern(source.address, statement.destination_selector.address)
        matches, step = list(self._indexes[source.stack].select_addresses(pattern.source)), pattern.last_step
        # As in `state mv`, a name without a key means the instance without a key wherever one exists.
        unkeyed_parents = {address.keys[:step] for address in matches if address.keys[step] is None}
        address_map = {}
        for address in matches:
            keys = address.keys
            if pattern.source.keys[-1] is None and keys[step] is not None and keys[:step] in unkeyed_parents:
                continue
            if destination := pattern.map_address(address):
                _require_depth_within_limit(destination)
                address_map[StackAddress(source.stack, str(address))] = StackAddress(
                    statement.destination, str(destination)
                )
            elif (source.stack, pattern.source.config) != (statement.destination, pattern.destination.config):
                raise TerminalError(
                    Reason.INVALID_ADDRESS,
                    f"{source} has keys, as in {address}, so it cannot become the one instance {pattern.destination}. "
                    "Give a key on both sides, or on neither.",
                )
        return address_map

    def apply_moves(
        self, address_map: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        for source in address_map:
            self._indexes[source.stack].remove_address(decode_address(source.address))
        earlier_moves = {source: self._module_moves.pop(source, ()) for source in address_map}
        moves = {source: destination for source, destination in address_map.items() if destination}
        if statement is None or not moves:
            return
        selector = parse_address(statement.destination_selector.address, wildcards=True)
        # A duplicate shows that the source and the destination are already the same resource or module.
        # A duplicate data source does not, because any module can read the same data.
        if all(decode_address(duplicate.address).is_data for duplicate in address_map.keys() - moves.keys()):
            self._require_no_merge([decode_address(new.address) for new in moves.values()], selector, statement)
        for source, destination in moves.items():
            old, new = decode_address(source.address), decode_address(destination.address)
            self._indexes[destination.stack].add_address(new)
            self._module_moves[destination] = earlier_moves[source]
            if not selector.resource:
                old_depth = len(old.module) - (len(new.module) - len(selector.module))
                self._module_moves[destination] += ((old.module[:old_depth], new.module[: len(selector.module)]),)

    def get_destination_selector(self, statement: MoveStatement) -> StackAddress:
        address = statement.destination_selector.address
        keeps_keys = self._parse_pattern(statement.move.from_, address).keeps_keys
        return (StackAddress if keeps_keys else _UnkeyedSelector)(statement.destination, address)

    def trace_address(self, selector: StackAddress, statement: MoveStatement) -> StackAddress:
        if selector.stack != statement.source:
            return selector
        pattern = self._parse_pattern(statement.move.from_, statement.destination_selector.address)
        parsed_address = parse_address(selector.address, wildcards=True)
        if matches_selector(parsed_address, pattern.source):
            return self.get_destination_selector(statement)
        destination = pattern.map_address(parsed_address)
        return type(selector)(statement.destination, str(destination)) if destination else selector

    def finalize_plan(self, plan: Plan) -> Plan:
        plan = replace(plan, changes=tuple(map(self._add_provider_change, plan.changes)))
        return self._interlock.complete_plan(plan, self._indexes)

    def _add_provider_change(self, change: Change) -> Change:
        """A provider block moves with the module that contains it."""
        if change.after is None or change.is_duplicate or not self._module_moves.get(change.after):
            return change
        provider = original = self._states[change.source.stack].require_instance(change.source.address).provider
        for source, destination in self._module_moves[change.after]:
            provider = provider.move_with_module(source, destination)
        if provider == original:
            return change
        return replace(change, attribute_changes={"provider": (str(original), str(provider))})

    def _require_no_merge(self, destinations: Collection[Address], selector: Address, statement: MoveStatement) -> None:
        """Refuse to merge a whole resource or module into another. Terraform never does, so it is probably a typo."""
        for sibling in _list_siblings(destinations, selector, self._indexes[statement.destination]):
            hint = "End both addresses in `[*]`" if selector.resource else "Move its resources one by one"
            raise TerminalError(
                Reason.DESTINATION_OCCUPIED,
                f"{statement.move.from_} cannot become {StackAddress(statement.destination, str(selector))}, which "
                f"already holds {sibling}. {hint} if the two are to merge.",
            )


class _InterlockPlanner:
    """Every stack that the manifest names gets the entry, even if its moves are skipped, because its code has it."""

    def __init__(self, states: Mapping[Stack, TerraformState], run_name: str, spec: RefactorSpec) -> None:
        self._states = states
        self._run_name = run_name
        self._interlock_name = spec.interlock_name or run_name
        self._spec = spec
        self._stacks = {stack for stack, state in states.items() if state.version}
        self._selectors: dict[Stack, list[str]] = defaultdict(list)

    def add_selector(self, selector: StackAddress, destination: Stack | None = None) -> None:
        self._selectors[selector.stack].append(selector.address)
        if destination and self._spec.create_stack:
            self._stacks.add(destination)

    def complete_plan(self, plan: Plan, indexes: Mapping[Stack, AddressIndex]) -> Plan:
        """Add the interlock to `plan`, or refuse a plan that needs `spec.interlock` to be set."""
        if self._spec.interlock:
            return self._add_entries(plan, indexes)
        departures = [change.source for change in plan.changes if change.is_cross_stack or change.after is None]
        if departures and self._spec.interlock is None:
            label = interlock.format_label(self._interlock_name)
            raise TerminalError(
                Reason.INTERLOCK_REQUIRED,
                f"The run takes {format_list(departures, 3)} out of its state, and old code would create or adopt it "
                "again. Add `interlock: true` to `spec`, and add to each root module its block "
                f'`resource "{interlock.RESOURCE_TYPE}" "{label}"` from `stateshift plan` or `status.plan.hints`. '
                "If old code cannot be applied after the run, add `interlock: false` instead.",
                plan.with_appended(hints=self._render_hints(plan)),
            )
        if self._spec.interlock_name:
            raise TerminalError(
                Reason.INVALID_SPEC,
                f"`interlockName: {self._interlock_name}` has no effect without `interlock: true`. "
                "Add that line to `spec`, or remove the name.",
            )
        return plan

    def _add_entries(self, plan: Plan, indexes: Mapping[Stack, AddressIndex]) -> Plan:
        changes, warnings, changed_stacks = [], [], plan.stacks
        for stack in sorted(self._stacks):
            change = interlock.create_change(self._interlock_name, self._run_name, stack)
            if not any(indexes[stack].select_addresses(parse_address(change.destination.address))):
                changes.append(change)
            elif identity := self._states[stack].get_identity(change.destination.address):
                interlock.require_available(self._interlock_name, self._run_name, change.destination, identity)
                if stack in changed_stacks:
                    warnings.append(f"{change.destination} exists already, so code that declares it is not blocked.")
        return plan.with_appended(changes=tuple(changes), warnings=tuple(warnings), hints=self._render_hints(plan))

    def _render_hints(self, plan: Plan) -> tuple[str, ...]:
        changes: dict[Stack, list[Change]] = defaultdict(list)
        for change in plan.changes:
            for stack in {endpoint.stack for endpoint in (change.before, change.after) if endpoint}:
                changes[stack].append(change)
        summaries = {stack: self._summarize_stack(stack, changes[stack]) for stack in self._stacks}
        return interlock.render_blocks(self._interlock_name, summaries)

    def _is_required(self, change: Change) -> bool:
        """Return whether every environment that awaits the run holds the source address of `change`."""
        moves = (self._spec.moves[index] for index in change.move_indexes)
        return not change.is_duplicate and not any(move.optional or move.formerly for move in moves)

    def _summarize_stack(self, stack: Stack, changes: Sequence[Change]) -> interlock.StackSummary:
        entries = self._states[stack].entries
        final_addresses = {block._replace(key=key) for block, entry in entries.items() for key in entry.list_keys()}
        final_addresses.difference_update(_decode_endpoints(stack, (change.before for change in changes)))
        final_addresses.update(_decode_endpoints(stack, (change.after for change in changes)))
        # A state that the run creates is assumed to use the same binary as the others.
        candidates = (self._states[candidate] for candidate in (stack, *sorted(self._states)))
        state = next((candidate for candidate in candidates if candidate.version), self._states[stack])
        return interlock.StackSummary(
            sources=_decode_endpoints(stack, (change.before for change in changes if self._is_required(change))),
            final_addresses=final_addresses,
            selectors=[parse_address(text, wildcards=True) for text in self._selectors[stack]],
            binary_version=state.header.terraform_version if state.version else None,
            may_be_opentofu=state.is_opentofu or any("opentofu" in provider for provider in state.providers),
        )


def _list_siblings(destinations: Collection[Address], selector: Address, index: AddressIndex) -> Iterator[Address]:
    """Yield the existing objects in the modules or resources that `selector` names as a whole."""
    if not selector.resource:
        for module in dict.fromkeys(address.module for address in destinations):
            yield from (address for address in index.list_direct_addresses(module) if not address.is_data)
    elif selector.key is None:
        for block in dict.fromkeys(address.block for address in destinations if address.key is not None):
            yield from index.select_addresses(block)


def _require_depth_within_limit(address: Address) -> None:
    if len(address.module) > MAX_MODULE_DEPTH:
        raise TerminalError(
            Reason.LIMIT_EXCEEDED,
            f"{str(address)[:200]}… would be more than {MAX_MODULE_DEPTH} modules deep. Check for a repeated move.",
        )


def _decode_endpoints(stack: Stack, endpoints: Iterable[StackAddress | None]) -> list[Address]:
    return [decode_address(endpoint.address) for endpoint in endpoints if endpoint and endpoint.stack == stack]
