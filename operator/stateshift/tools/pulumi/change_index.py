"""A plan's changes, indexed by source address, and the keys of their attribute changes. Run records store the keys."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from stateshift.core.changes import Change, Stack, StackAddress
from stateshift.tools.pulumi.checkpoint import Checkpoint
from stateshift.tools.pulumi.resource import Resource

PARENT = "parent"
PROVIDER = "provider"
"""`PARENT` and `PROVIDER` hold the value of the resource's field of that name before and after the run."""
COPY_OF = "copyOf"
"""The added resource is a copy of the provider with this URN."""
NEW_ROOT = "newRoot"
"""The added resource is the root of a stack that had none."""


def with_attribute_change(change: Change, key: str, values: tuple[str | None, str | None] | None) -> Change:
    unchanged_changes = {name: pair for name, pair in change.attribute_changes.items() if name != key}
    return replace(change, attribute_changes=unchanged_changes | ({key: values} if values else {}))


def get_new_fields(change: Change) -> dict[str, str | None]:
    return {key: change.attribute_changes[key][1] for key in (PARENT, PROVIDER) if key in change.attribute_changes}


class ChangeIndex:
    def __init__(self, changes: Iterable[Change], states: Mapping[Stack, Checkpoint]) -> None:
        self.states = states
        self.by_source: dict[StackAddress, Change] = {}
        self._additions: list[Change] = []
        for change in changes:
            self.put_change(change)

    @property
    def changes(self) -> tuple[Change, ...]:
        return (*self.by_source.values(), *self._additions)

    def put_change(self, change: Change) -> None:
        if change.before is None:
            self._additions.append(change)
        elif change.before != change.after or change.attribute_changes:
            self.by_source[change.before] = change
        else:
            self.by_source.pop(change.before, None)

    def get_change(self, address: StackAddress) -> Change:
        """Return a no-op change if the plan does not change `address`."""
        return self.by_source.get(address) or Change(address, address, self.get_resource(address).identity)

    def get_resource(self, address: StackAddress) -> Resource:
        return self.states[address.stack].live_resources[address.address]

    def get_destination(self, address: StackAddress) -> StackAddress | None:
        return self.by_source[address].after if address in self.by_source else address

    def ends_in(self, address: StackAddress, stack: Stack) -> bool:
        destination = self.get_destination(address)
        return destination is not None and destination.stack == stack

    def list_source_stacks(self) -> list[Stack]:
        """Return, sorted, the stacks that lose a resource to a cross-stack move or to `forget`."""
        return sorted({address.stack for address in self.by_source if not self.ends_in(address, address.stack)})

    def map_provider_copies(self) -> dict[StackAddress, StackAddress]:
        """Map the address of each added provider copy to that of its original, if a stack still has the original."""
        stacks, originals = self.list_source_stacks(), {}
        for change in self._additions:
            if urn := change.attribute_changes.get(COPY_OF, (None, None))[1]:
                matching_stacks = [stack for stack in stacks if self.states[stack].get_identity(urn) == change.identity]
                if matching_stacks:
                    originals[change.destination] = StackAddress(matching_stacks[0], urn)
        return originals

    def iterate_retained(self, stacks: Iterable[Stack]) -> Iterator[tuple[StackAddress, Resource, StackAddress]]:
        """Yield the source, resource and destination of each live resource that is not forgotten or a duplicate."""
        for stack in sorted(stacks):
            for urn, resource in self.states[stack].live_resources.items():
                address = StackAddress(stack, urn)
                change = self.by_source.get(address)
                if change is None:
                    yield address, resource, address
                elif change.after and not change.is_duplicate:
                    yield address, resource, change.after
