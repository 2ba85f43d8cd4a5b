"""The move rules that all tools share. They turn a manifest's ordered moves into a set of net changes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Forget, Move
from stateshift.core.changes import Change, Plan, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.pending_writes import require_resumable
from stateshift.core.state_diff import IdentityIndex, is_same_object
from stateshift.core.state_format import AddressMap, MoveStatement, State, States
from stateshift.core.text import find_similar, format_list

_STACK_NAME_HINT = "Check its name and the store's bucket and prefix"

_Pin = Move | Forget
_AddressPairs = Mapping[StackAddress, StackAddress]


class StackNotFoundError(TerminalError):
    def __init__(self, stack: Stack, hint: str) -> None:
        super().__init__(Reason.STACK_NOT_FOUND, f"{stack} has no state. {_STACK_NAME_HINT}{hint}.")
        self.stack = stack


def resolve_moves(
    address_map: AddressMap,
    states: States,
    forget_items: Sequence[tuple[Stack, Forget]],
    statements: Sequence[MoveStatement],
    *,
    create_stacks: bool = False,
    optional_stacks: bool = False,
) -> Plan:
    """Apply `forget_items`, then `statements` in order, to `address_map`, and return the net changes."""
    resolver = _MoveResolver(address_map, states, statements, create_stacks, create_stacks or optional_stacks)
    resolver.apply_forgets(forget_items)
    for index in range(len(statements)):
        resolver.apply_move(index)
    plan = address_map.finalize_plan(resolver.build_plan())
    require_resumable(plan.changes, states)
    return plan


def require_state(stack: Stack, state: State, hint: str = "") -> None:
    if state.version is None:
        raise StackNotFoundError(stack, hint)


class _MoveResolver:
    """Tracks each object by its origin: its address in the state before the run."""

    def __init__(
        self,
        address_map: AddressMap,
        states: States,
        statements: Sequence[MoveStatement],
        create_stacks: bool,
        allow_absent_sources: bool,
    ) -> None:
        self._address_map = address_map
        self._states = states
        self._statements = statements
        self._create_stacks = create_stacks
        self._allow_absent_sources = allow_absent_sources
        self._identity_indexes = {stack: IdentityIndex(state) for stack, state in states.items()}
        self._origins: dict[StackAddress, StackAddress | None] = {}  # By changed address; None if it is empty.
        self._current_addresses: dict[StackAddress, StackAddress | None] = {}  # By origin; None if forgotten.
        self._retained_entries: dict[StackAddress, StackAddress] = {}  # By the origin of each duplicate.
        self._move_indexes: dict[StackAddress, tuple[int, ...]] = {}  # By origin.
        self._pin_matches: dict[StackAddress, StackAddress] = {}  # By origin: the origin that matched its move's `id`.
        self._forgotten: dict[StackAddress, None] = {}
        self._absent_stacks: set[Stack] = set()  # The sources of skipped moves that have no state.
        self._unproven_forgets: list[StackAddress] = []
        self._mismatched_forgets: list[StackAddress] = []
        self._skipped: list[str] = []
        self._warnings: list[str] = []

    def apply_forgets(self, items: Sequence[tuple[Stack, Forget]]) -> None:
        for stack, item in items:
            selector = StackAddress(stack, item.address)
            addresses = self._address_map.select_addresses(selector)
            if not addresses and item.id is None:
                raise self._create_not_found_error(selector, "Correct the address, or remove it from `forget`.")
            if not self._matches_pin(item, addresses):
                self._skip_forget(selector, item, addresses)
                continue
            resource_types = (self._get_identity(address).type for address in addresses)
            is_harmless = all(map(self._address_map.is_safe_to_forget_again, resource_types))
            if item.id is not None and not is_harmless and not self._is_proven(item, addresses):
                self._unproven_forgets.append(selector)
            self._forgotten |= dict.fromkeys(addresses)
        if self._forgotten:
            self._relocate(self._forgotten, None)

    def apply_move(self, index: int) -> None:
        statement, move = self._statements[index], self._statements[index].move
        sources = [StackAddress(statement.source, address) for address in (move.from_, *move.formerly)]
        candidates = [pairs for source in sources if (pairs := self._address_map.map_addresses(source, statement))]
        matching_pairs = [pairs for pairs in candidates if self._matches_pin(move, pairs)]
        if not matching_pairs:
            self._skip_move(index, sources[0], list(candidates[0]) if candidates else [])
            return
        unmoved_pairs = [
            pairs
            for pairs in matching_pairs
            if not self._address_map.is_source_reused(pairs, statement) or self._is_proven(move, pairs)
        ]
        if not unmoved_pairs:
            self._skip_reused_source(index, next(iter(matching_pairs[0])))
            return
        self._move_objects(index, unmoved_pairs[0])
        for source in sources[1:]:
            self._remove_duplicates(source, statement)

    def build_plan(self) -> Plan:
        changes = [
            Change(
                origin, address, self._get_original_identity(origin), move_indexes=self._move_indexes.get(origin, ())
            )
            for origin, address in self._current_addresses.items()
            if origin != address and origin not in self._retained_entries
        ]
        approval_reason = " ".join((*self._describe_unpinned_cycle(changes), *self._describe_doubtful_forgets()))
        changes += [
            Change(origin, self._get_final_address(origin), self._get_original_identity(origin), is_duplicate=True)
            for origin in self._retained_entries
        ]
        absent_stacks = sorted(self._absent_stacks)
        absent = (f"{stack} has no state, so nothing moves out of it. {_STACK_NAME_HINT}." for stack in absent_stacks)
        return Plan(
            tuple(changes),
            skipped=tuple(self._skipped),
            warnings=(*absent, *self._warnings),
            approval_reason=approval_reason,
            approval_inputs=tuple(
                ("notForgotten", address.stack.name, address.address) for address in self._mismatched_forgets
            ),
        )

    def _move_objects(self, index: int, pairs: _AddressPairs) -> None:
        statement = self._statements[index]
        if statement.move.to_parent is None and all(source == destination for source, destination in pairs.items()):
            raise TerminalError(
                Reason.INVALID_SPEC,
                f"moves[{index}] would leave {next(iter(pairs))} where it is. Give the move a `to` or a `toStack`.",
            )
        if not self._create_stacks:
            require_state(statement.destination, self._states[statement.destination], ", or deploy it first")
        destinations: dict[StackAddress, StackAddress | None] = dict(pairs)
        sources: dict[StackAddress, StackAddress] = {}
        for source, destination in pairs.items():
            if sources.setdefault(destination, source) != source:
                raise TerminalError(
                    Reason.DESTINATION_OCCUPIED,
                    f"{sources[destination].address} and {source.address} would both become {destination}. "
                    "Rename one of the two first.",
                )
            if destination not in pairs and self._is_occupied(destination):
                if not self._is_same_object(source, destination):
                    raise self._create_occupied_error(index, source, destination)
                self._retained_entries[self._get_origin(source)] = self._get_origin(destination)
                destinations[source] = None
        if statement.move.id is not None:
            match = self._get_origin(next(source for source in pairs if self._matches_pin(statement.move, [source])))
            self._pin_matches |= dict.fromkeys(map(self._get_origin, pairs), match)
        for origin in map(self._get_origin, pairs):
            self._move_indexes[origin] = (*self._move_indexes.get(origin, ()), index)
        self._relocate(destinations, statement)

    def _remove_duplicates(self, former_source: StackAddress, statement: MoveStatement) -> None:
        """Clear a `formerly` address that holds a copy of the moved object, and leave one that was reused."""
        for source, destination in self._address_map.map_addresses(former_source, statement).items():
            if source != destination and self._is_occupied(destination) and self._is_same_object(source, destination):
                self._retained_entries[self._get_origin(source)] = self._get_origin(destination)
                self._relocate({source: None}, statement)

    def _relocate(
        self, destinations: Mapping[StackAddress, StackAddress | None], statement: MoveStatement | None
    ) -> None:
        addresses = {self._get_origin(source): destination for source, destination in destinations.items()}
        self._origins |= dict.fromkeys(destinations)
        self._origins |= {address: origin for origin, address in addresses.items() if address}
        self._current_addresses |= addresses
        self._address_map.apply_moves(destinations, statement)

    def _skip_forget(self, selector: StackAddress, item: Forget, mismatched: Sequence[StackAddress]) -> None:
        self._require_optional_source(selector.stack)
        self._require_not_elsewhere(selector, item, "the address in `forget`")
        # The pinned id is not repeated, because the state may have marked it sensitive.
        self._skipped.append(f"{selector} does not hold the pinned object, so it is not forgotten.")
        self._mismatched_forgets += mismatched[:1]

    def _skip_move(self, index: int, source: StackAddress, mismatched: Sequence[StackAddress]) -> None:
        """Skip a move whose object is not at `source`. Refuse unless the object has arrived, or never existed."""
        move, select_addresses = self._statements[index].move, self._address_map.select_addresses
        if self._states[source.stack].version is None:
            self._absent_stacks.add(source.stack)
        has_arrived = (self._is_proven(move, select_addresses(selector)) for selector in self._iter_destinations(index))
        if move.optional and not mismatched and not select_addresses(self._get_destination(index)):
            self._require_optional_source(source.stack)
            if move.id is not None and not any(has_arrived):
                self._require_not_elsewhere(source, move, f"`from` in moves[{index}]")
            self._skipped.append(f"{source} is optional, and does not exist.")
            return
        if source in self._forgotten and not mismatched and not any(has_arrived):
            raise TerminalError(
                Reason.INVALID_SPEC,
                f"{source} is in `forget`, and moves[{index}] would move it. Keep one of the two. "
                "To free an address for the object, forget the destination instead.",
            )
        for destination in self._iter_destinations(index):
            addresses = select_addresses(destination)
            is_proven = self._is_proven(move, addresses)
            if is_proven or (self._matches_pin(move, addresses) and not mismatched):
                self._skipped.append(f"{source} is already at {destination}.")
                if not is_proven:
                    detail = "an `id` would" if move.id is None else "other objects share its `id`"
                    self._warnings.append(
                        f"{source} does not exist and {destination} does, so the move is skipped. "
                        f"Nothing proves that it is the same object; {detail}."
                    )
                return
            mismatched = mismatched or addresses
        if mismatched:
            expected = " ".join(filter(None, (move.type, move.id)))
            raise TerminalError(
                Reason.IDENTITY_MISMATCH,
                f"{mismatched[0]} is {self._get_identity(mismatched[0])}, but moves[{index}] expects {expected}. "
                "Check that this is the right environment, then correct `type` or `id`.",
            )
        for later_index in range(index + 1, len(self._statements)):
            if self._statements[later_index].destination_selector == source:
                hint = f"moves[{later_index}] fills it, and moves run in order: list that move first."
                raise self._create_not_found_error(source, hint)
        raise self._create_not_found_error(source, f"Correct moves[{index}], or mark it `optional`.")

    def _skip_reused_source(self, index: int, source: StackAddress) -> None:
        self._skipped.append(f"moves[{index}] has already reached {self._get_destination(index)}.")
        self._warnings.append(
            f"{source} now holds another object ({self._get_identity(source)}), which is not moved. "
            "The next deploy deletes that object unless the code declares it."
        )

    def _require_optional_source(self, stack: Stack) -> None:
        """Raise `StackNotFound` if `stack` has no state, unless the spec expects that. Its name may be mistyped."""
        if not self._allow_absent_sources:
            require_state(stack, self._states[stack], ". If it is not deployed yet, set `optionalStack: true`")
        if self._states[stack].version is None:
            self._absent_stacks.add(stack)

    def _require_not_elsewhere(self, selector: StackAddress, pin: _Pin, field: str) -> None:
        """Refuse to skip `selector` if the pinned object has another address in its stack: `selector` is mistyped."""
        if pin.id is not None and (address := self._identity_indexes[selector.stack].find_address(pin.type, pin.id)):
            message = f"{selector} does not hold the pinned object, but {address} does. Correct {field}."
            raise TerminalError(Reason.ADDRESS_NOT_FOUND, message)

    def _get_destination(self, index: int) -> StackAddress:
        return self._address_map.get_destination_selector(self._statements[index])

    def _iter_destinations(self, index: int) -> Iterator[StackAddress]:
        """Yield the move's destination, then each address to which later moves would take the object."""
        destination = self._get_destination(index)
        yield destination
        # Tracing through all later moves is quadratic, so the moves whose `from` matches literally are tried first.
        for statements in (
            self._iter_successors(index),
            map(self._statements.__getitem__, range(index + 1, len(self._statements))),
        ):
            address = destination
            for statement in statements:
                if (next_address := self._address_map.trace_address(address, statement)) != address:
                    address = next_address
                    yield address

    def _iter_successors(self, index: int) -> Iterator[MoveStatement]:
        while index in self._successor_indexes:
            index = self._successor_indexes[index]
            yield self._statements[index]

    @cached_property
    def _successor_indexes(self) -> dict[int, int]:
        """For each move, the index of the next move whose `from` is its `to`."""
        successor_indexes: dict[int, int] = {}
        indexes_by_source: dict[StackAddress, int] = {}
        for index, statement in reversed(list(enumerate(self._statements))):
            if statement.destination_selector in indexes_by_source:
                successor_indexes[index] = indexes_by_source[statement.destination_selector]
            indexes_by_source[StackAddress(statement.source, statement.move.from_)] = index
        return successor_indexes

    def _get_final_address(self, origin: StackAddress) -> StackAddress | None:
        while origin in self._retained_entries:
            origin = self._retained_entries[origin]
        return self._current_addresses.get(origin, origin)

    def _is_occupied(self, address: StackAddress) -> bool:
        if address in self._origins:
            return self._origins[address] is not None
        return self._states[address.stack].get_identity(address.address) is not None

    def _get_origin(self, address: StackAddress) -> StackAddress:
        origin = self._origins.get(address, address)
        assert origin is not None, "an AddressMap selects only occupied addresses"
        return origin

    def _get_identity(self, address: StackAddress) -> ResourceIdentity:
        return self._get_original_identity(self._get_origin(address))

    def _get_original_identity(self, origin: StackAddress) -> ResourceIdentity:
        identity = self._states[origin.stack].get_identity(origin.address)
        assert identity is not None
        return identity

    def _matches_pin(self, pin: _Pin, addresses: Iterable[StackAddress]) -> bool:
        return any(self._get_identity(address).matches(pin.type, pin.id) for address in addresses)

    def _is_proven(self, pin: _Pin, addresses: Iterable[StackAddress]) -> bool:
        """Return whether `pin` has an id that identifies one object, and that object is at one of `addresses`."""
        matches = (address for address in addresses if self._matches_pin(pin, [address]))
        return pin.id is not None and any(self._has_unique_id(self._get_origin(match)) for match in matches)

    def _has_unique_id(self, origin: StackAddress) -> bool:
        return self._identity_indexes[origin.stack].is_unique(self._get_original_identity(origin))

    def _is_same_object(self, first: StackAddress, second: StackAddress) -> bool:
        origins = self._get_origin(first), self._get_origin(second)
        return is_same_object(self._states, *origins) and self._get_identity(first) == self._get_identity(second)

    def _describe_unpinned_cycle(self, changes: Sequence[Change]) -> Iterator[str]:
        """A swap has the same addresses before and after, so an environment that has swapped would swap back."""
        destinations = {change.source: change.after for change in changes}
        while destinations:
            start, address = destinations.popitem()
            chain = [start]
            while address and address in destinations:
                chain.append(address)
                address = destinations.pop(address)
            matches = map(self._pin_matches.get, chain)
            if address == start and not all(match and self._has_unique_id(match) for match in matches):
                yield (
                    f"{format_list(chain)} swap addresses, so this run would reverse a swap that has already happened. "
                    "Give each of those moves an `id` that no other object has, or approve the plan."
                )
                return

    def _describe_doubtful_forgets(self) -> Iterator[str]:
        if self._unproven_forgets:
            yield (
                f"`forget` pins {format_list(self._unproven_forgets)} by an `id` that other objects share, so the "
                "address may hold a newer object. Approve the plan, or remove that `id`."
            )
        if self._mismatched_forgets:
            objects = (f"{address} holds {self._get_identity(address)}" for address in self._mismatched_forgets)
            yield (
                f"{format_list(objects)}, which does not match its pin in `forget` and stays in state. The next deploy "
                "deletes that object unless the code declares it. Correct the pin, or approve the plan."
            )

    def _create_occupied_error(self, index: int, source: StackAddress, destination: StackAddress) -> TerminalError:
        hint = "Move or forget that object first. If the move has run and its old address was reused, set `id`."
        for later_index, statement in enumerate(self._statements[index + 1 :], index + 1):
            if destination in self._address_map.select_addresses(StackAddress(statement.source, statement.move.from_)):
                hint = f"moves[{later_index}] frees it, so list that move first; a swap needs a temporary address."
                break
        return TerminalError(
            Reason.DESTINATION_OCCUPIED,
            f"{source} ({self._get_identity(source)}) cannot become {destination}, which holds another object "
            f"({self._get_identity(destination)}). {hint}",
        )

    def _create_not_found_error(self, selector: StackAddress, hint: str) -> TerminalError:
        state = self._states[selector.stack]
        require_state(selector.stack, state)
        if selector in self._current_addresses:
            problem = "is taken by an earlier move, or forgotten"
        else:
            nearest_addresses = find_similar(selector.address, state.list_addresses())
            problem = "does not exist" + (f" (nearest: {format_list(nearest_addresses)})" if nearest_addresses else "")
        return TerminalError(Reason.ADDRESS_NOT_FOUND, f"{selector} {problem}. {hint}")
