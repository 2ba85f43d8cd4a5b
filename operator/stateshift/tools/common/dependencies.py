"""Dependencies that a move or `forget` removes, and that its undo restores."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping

from stateshift.core.changes import Dependency, Plan, Stack, StackAddress


def index_destination_stacks(plan: Plan) -> dict[StackAddress, Stack | None]:
    """Map each address that leaves its stack to its new stack, or to None if it is forgotten."""
    leaving_moves = (change for change in plan.changes if change.before and (change.is_cross_stack or not change.after))
    return {change.source: change.after.stack if change.after else None for change in leaving_moves}


def find_removed_dependencies(
    stack: Stack, edges: Iterable[tuple[str, str]], destination_stacks: Mapping[StackAddress, Stack | None]
) -> Iterator[Dependency]:
    """Yield the `edges` of `stack`, each a dependent and its dependency, whose two objects end in different stacks."""
    for dependent_address, dependency_address in edges:
        dependent, dependency = StackAddress(stack, dependent_address), StackAddress(stack, dependency_address)
        if destination_stacks.get(dependent, stack) != destination_stacks.get(dependency, stack):
            yield Dependency(dependent, dependency)


def index_restored_dependencies(
    plan: Plan, stack: Stack, existing: Container[str] | None = None, *, by_dependency: bool = False
) -> dict[str, list[str]]:
    """Map each dependent in `stack` to the dependencies that `plan`, an undo, gives back to it.

    With `existing`, skips an edge unless both its addresses are in `existing`. With `by_dependency`, maps each
    dependency to its dependents instead.
    """
    index: dict[str, list[str]] = defaultdict(list)
    for edge in plan.restored_dependencies:
        key, value = (edge.dependency, edge.dependent) if by_dependency else (edge.dependent, edge.dependency)
        if key.stack == value.stack == stack and (
            existing is None or (key.address in existing and value.address in existing)
        ):
            index[key.address].append(value.address)
    return dict(index)


def restore_dependencies(current: Iterable[str], restored: Iterable[str], prior: Iterable[str]) -> list[str]:
    """Return `current` plus `restored`, in the order of `prior`. Addresses that `prior` lacks come last."""
    addresses = dict.fromkeys((*current, *restored))
    return list(dict.fromkeys((*(address for address in prior if address in addresses), *addresses)))
