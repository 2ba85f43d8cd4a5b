"""Comparing objects by identity and fingerprint, within one state or between two versions of it."""

from collections import defaultdict
from functools import cached_property

from stateshift.core.changes import Change, ResourceIdentity, Stack, StackAddress, hash_sensitive_id
from stateshift.core.state_format import State, States


class IdentityIndex:
    """The identities in one or more versions of a state, indexed on first use."""

    def __init__(self, *states: State) -> None:
        self._states = states

    def is_unique(self, identity: ResourceIdentity) -> bool:
        """Return whether the tool considers `identity` distinctive, and no two objects of one state share it."""
        return all(state.is_distinctive(identity) for state in self._states) and identity not in self._shared_identities

    def find_address(self, resource_type: str | None, resource_id: str) -> str | None:
        """Return the address of the one object that matches a pin, or None if there is no such object."""
        hashed_entries = self._entries_by_id.get(hash_sensitive_id(resource_id), ())
        candidates = (*self._entries_by_id.get(resource_id, ()), *hashed_entries)
        matches = (
            address
            for identity, address in candidates
            if identity.matches(resource_type, None) and self.is_unique(identity)
        )
        return next(matches, None)

    @cached_property
    def _entries_by_id(self) -> dict[str | None, list[tuple[ResourceIdentity, str]]]:
        entries = defaultdict(list)
        for state in self._states:
            for address, identity in index_identities(state).items():
                entries[identity.id].append((identity, address))
        return entries

    @cached_property
    def _shared_identities(self) -> set[ResourceIdentity]:
        """Duplicate entries of one object have equal fingerprints, and do not count as sharing an identity."""
        shared_identities = set()
        for state in self._states:
            first_addresses: dict[ResourceIdentity, str] = {}
            for address, identity in index_identities(state).items():
                if (
                    state.is_distinctive(identity)
                    and (first := first_addresses.setdefault(identity, address)) != address
                ):
                    fingerprint = state.get_fingerprint(first)
                    if fingerprint is None or fingerprint != state.get_fingerprint(address):
                        shared_identities.add(identity)
        return shared_identities


def is_same_object(states: States, first: StackAddress, second: StackAddress) -> bool:
    """Return whether the fingerprints of two entries prove that both track one object."""
    fingerprint = states[first.stack].get_fingerprint(first.address)
    return fingerprint is not None and fingerprint == states[second.stack].get_fingerprint(second.address)


def index_identities(state: State) -> dict[str, ResourceIdentity]:
    return {address: identity for address in state.list_addresses() if (identity := state.get_identity(address))}


def diff_states(stack: Stack, current: State, desired: State) -> tuple[Change, ...]:
    """Describe a rewrite of `current` as the objects that it would rename, forget or add."""
    index = IdentityIndex(current, desired)
    old_keys, new_keys = (_index_comparison_keys(stack, state, index) for state in (current, desired))
    removed_keys = {address: key for address, key in old_keys.items() if new_keys.get(address) != key}
    added_keys = {address: key for address, key in new_keys.items() if old_keys.get(address) != key}
    destinations = defaultdict(list)
    for address, key in added_keys.items():
        if key[0].id is not None:
            destinations[key].append(address)
    changes = [
        Change(address, destinations[key].pop() if destinations[key] else None, key[0])
        for address, key in removed_keys.items()
    ]
    renamed = {change.after for change in changes}
    return (*changes, *(Change(None, address, key[0]) for address, key in added_keys.items() if address not in renamed))


def _index_comparison_keys(
    stack: Stack, state: State, index: IdentityIndex
) -> dict[StackAddress, tuple[ResourceIdentity, str]]:
    """Objects that share an id are compared by fingerprint. A fingerprint holds attribute values: never return one."""
    return {
        StackAddress(stack, address): (
            identity,
            "" if identity.id is None or index.is_unique(identity) else repr(state.get_fingerprint(address)),
        )
        for address, identity in index_identities(state).items()
    }
