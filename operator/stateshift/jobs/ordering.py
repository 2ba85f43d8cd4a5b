"""The order of runs: evaluation of `spec.dependsOn`, and refusal of a run whose result depends on an unstated order.

Most pairs of runs commute, or have only one order in which both succeed. Two kinds of pair succeed in both orders
with different results:

- This run fills an address that an earlier run's move selects, and that was empty when the earlier run ran.
- This run moves a group, such as a module, to which an earlier run has just added an object.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from stateshift.api.model import RunRef
from stateshift.api.reasons import Reason
from stateshift.api.refactor import StateRefactor
from stateshift.core.changes import Plan, RunId, Stack, StackAddress
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.state_format import States
from stateshift.executor.job import Job, PreparedPlan
from stateshift.executor.record import Record
from stateshift.executor.result import RunResult
from stateshift.executor.state_set import StateSet

_RUN_KINDS = ("StateRefactor", "StateRollback")
_MAX_CYCLE_NAMES = 20


@dataclass(frozen=True)
class RunSummary:
    reason: Reason | None
    """The reason of the run's Ready condition. None if the run has not been evaluated yet."""
    depends_on: Sequence[RunRef] = ()
    is_committed: bool = False


class RunCatalog(Protocol):
    """The runs that have a manifest: the resources of a cluster, or the files of `-f`."""

    unmet_dependency_error: ClassVar[type[RunError]]
    """`RetryableError` if a dependency can appear or become Ready later, otherwise `TerminalError`."""

    def get_summary(self, run: RunId) -> RunSummary | None:
        """Return None if `run` has no manifest."""


def list_candidates(run: RunId, reference: RunRef) -> list[RunId]:
    """Return the runs other than `run` that its `reference` can name."""
    kinds = (reference.kind,) if reference.kind else _RUN_KINDS
    return [candidate for kind in kinds if (candidate := RunId(kind, run.namespace, reference.name)) != run]


def require_dependencies(
    run: RunId, depends_on: Sequence[RunRef], catalog: RunCatalog, read_result: Callable[[RunId], RunResult | None]
) -> None:
    """Raise `RunError` unless every run in `depends_on` is Ready.

    `read_result` evaluates a dependency that has no manifest from its record, and returns None if it has none.
    """
    if cycle := _find_cycle(run, depends_on, catalog):
        raise _create_cycle_error(cycle)
    for reference in depends_on:
        candidates = list_candidates(run, reference)
        reasons = {candidate: summary.reason for candidate in candidates if (summary := catalog.get_summary(candidate))}
        reasons = reasons or {run_id: result.reason for run_id in candidates if (result := read_result(run_id))}
        if not reasons and reference.name == run.name and reference.kind in (None, run.kind):
            raise _create_cycle_error([run, run])
        if not reasons:
            raise catalog.unmet_dependency_error(
                Reason.DEPENDENCY_NOT_FOUND,
                f"{run} depends on {reference.name}, but no {reference.kind or ' or '.join(_RUN_KINDS)} "
                f"{run.namespace}/{reference.name} has a manifest here or a record in this store. "
                "Apply that manifest, or correct `dependsOn`.",
            )
        if len(reasons) > 1:
            raise TerminalError(
                Reason.AMBIGUOUS,
                f"{run} depends on {reference.name}, which names both a StateRefactor and a StateRollback. "
                "Set `kind` in that `dependsOn` entry.",
            )
        ((dependency, reason),) = reasons.items()
        if reason is not Reason.APPLIED:
            raise catalog.unmet_dependency_error(
                Reason.DEPENDENCY_NOT_READY,
                f"{run} depends on {dependency}, which is not Ready ({reason or Reason.NOT_APPLIED}). "
                "Make that run Ready, or remove it from `dependsOn`.",
            )


def find_transitive_dependencies(run: RunId, depends_on: Sequence[RunRef], catalog: RunCatalog) -> set[RunId]:
    """Return every run that `dependsOn` orders before `run`."""
    return {dependency for _, dependency in _walk_edges(run, depends_on, catalog, skip_committed=False)}


def _find_cycle(run: RunId, depends_on: Sequence[RunRef], catalog: RunCatalog) -> list[RunId]:
    """Return the shortest path from `run` back to itself, or an empty list. A committed run waits for nothing."""
    parents: dict[RunId, RunId] = {}
    for dependent, dependency in _walk_edges(run, depends_on, catalog, skip_committed=True):
        parents.setdefault(dependency, dependent)
        if dependency == run:
            path = [run, dependent]
            while path[-1] != run:
                path.append(parents[path[-1]])
            return path[::-1]
    return []


def _walk_edges(
    run: RunId, depends_on: Sequence[RunRef], catalog: RunCatalog, *, skip_committed: bool
) -> Iterator[tuple[RunId, RunId]]:
    """Yield each (dependent, dependency) pair that is reachable from `run`, breadth first."""
    queue, visited_runs = deque([(run, depends_on)]), {run}
    while queue:
        dependent, references = queue.popleft()
        for dependency in (
            candidate for reference in references for candidate in list_candidates(dependent, reference)
        ):
            yield dependent, dependency
            if dependency not in visited_runs:
                visited_runs.add(dependency)
                summary = catalog.get_summary(dependency)
                if summary and not (skip_committed and summary.is_committed):
                    queue.append((dependency, summary.depends_on))


def _create_cycle_error(cycle: Sequence[RunId]) -> TerminalError:
    names = [run.name for run in cycle]
    if len(names) > _MAX_CYCLE_NAMES:
        names[_MAX_CYCLE_NAMES - 1 : -1] = ["..."]
    return TerminalError(
        Reason.DEPENDENCY_CYCLE,
        f"{cycle[0]} is in a `dependsOn` cycle: {' -> '.join(names)}. Remove one of those entries.",
    )


@dataclass(frozen=True, slots=True)
class Selector:
    """A move's `from` as written, where it selected no object or a group of objects."""

    stack_name: str
    address: str
    is_skipped: bool


@dataclass(frozen=True, slots=True)
class Footprint:
    """The addresses on which a committed refactor's result depends."""

    run: RunId
    selectors: Sequence[Selector]
    sources: frozenset[StackAddress]
    destinations: frozenset[StackAddress]

    @staticmethod
    def from_record(record: Record) -> "Footprint":
        assert record.commit
        spec, changes = record.commit.parse_spec(), record.commit.plan.changes
        sources = frozenset(change.before for change in changes if change.before)
        source_addresses = {source.address for source in sources}
        applied_indexes = {index for change in changes for index in change.move_indexes}
        selectors = [
            Selector(move.from_stack or spec.stack, address, index not in applied_indexes)
            for index, move in enumerate(spec.moves if spec else ())
            for address in (move.from_, *(() if index in applied_indexes else move.formerly))
            if spec and (index not in applied_indexes or address not in source_addresses)
        ]
        return Footprint(record.run, selectors, sources, frozenset(change.after for change in changes if change.after))


@dataclass(frozen=True, slots=True)
class Peer:
    """A refactor of the same store that has committed."""

    footprint: Footprint
    is_concurrent: bool
    """Whether it was submitted together with the run being planned, so that chance decided which ran first."""


class PeerCatalog(RunCatalog, Protocol):
    def list_peers(self, resource: StateRefactor, read_record: Callable[[RunId], Record | None]) -> Iterable[Peer]:
        """Return at least the peers that skipped a move and those that are concurrent with `resource`."""


class EmptyCatalog:
    """For a run that is made alone: its dependencies are evaluated from their records."""

    unmet_dependency_error: ClassVar[type[RunError]] = TerminalError

    def get_summary(self, run: RunId) -> RunSummary | None:
        return None

    def list_peers(self, resource: StateRefactor, read_record: Callable[[RunId], Record | None]) -> Iterable[Peer]:
        return ()


class OrderCheckedJob(Job):
    """Wraps a refactor's job, and refuses with `Ambiguous` a plan whose result depends on an unspecified order."""

    finishes_interrupted_moves = True

    def __init__(self, resource: StateRefactor, job: Job, state_set: StateSet, catalog: PeerCatalog) -> None:
        self._run = RunId(resource.kind, resource.metadata.namespace, resource.metadata.name)
        self._resource = resource
        self._job = job
        self._state_set = state_set
        self._catalog = catalog

    def list_stacks(self) -> set[Stack]:
        return self._job.list_stacks()

    def create_plan(self, states: States) -> PreparedPlan:
        prepared_plan = self._job.create_plan(states)
        if not prepared_plan.plan.changes:
            return prepared_plan
        peers = list(self._catalog.list_peers(self._resource, self._state_set.records.read))
        if peers:
            dependencies = find_transitive_dependencies(self._run, self._resource.spec.depends_on, self._catalog)
            peers = [peer for peer in peers if peer.footprint.run not in dependencies]
            self._check_destinations(prepared_plan, states, peers)
            self._check_groups(prepared_plan.plan, [peer.footprint for peer in peers if peer.is_concurrent])
        return prepared_plan

    def _check_destinations(self, prepared: PreparedPlan, states: States, peers: Sequence[Peer]) -> None:
        pairs = ((peer, selector) for peer in peers for selector in peer.footprint.selectors)
        selectors = [
            (peer.footprint, selector) for peer, selector in pairs if selector.is_skipped or peer.is_concurrent
        ]
        if not selectors:
            return
        spec, state_set = self._resource.spec, self._state_set
        resulting_states = {**states, **{write.stack: write.state for write in prepared.writes}}
        default_stack = state_set.resolve_stack(spec.stack)
        address_map = state_set.format.create_address_map(self._run.name, spec, default_stack, resulting_states)
        destinations = {change.after for change in prepared.plan.changes if change.after != change.before}
        for footprint, selector in selectors:
            try:
                stack = state_set.resolve_stack(selector.stack_name)
                selector_address = StackAddress(stack, selector.address)
                selected_addresses = address_map.select_addresses(selector_address) if stack in resulting_states else ()
            except TerminalError:  # The peer's selector is not valid on these states, so it selects nothing.
                continue
            for address in selected_addresses:
                if address in destinations and address not in footprint.sources:
                    raise self._create_order_error(
                        footprint.run,
                        f"would put an object at {address}, which the move from {selector.address} in "
                        f"{footprint.run} selects but found empty",
                    )

    def _check_groups(self, plan: Plan, footprints: Sequence[Footprint]) -> None:
        sources_by_move: dict[int, set[StackAddress]] = defaultdict(set)
        for change in plan.changes:
            if change.before and change.move_indexes:
                sources_by_move[change.move_indexes[0]].add(change.before)
        groups = [sources for sources in sources_by_move.values() if len(sources) > 1]
        for sources in groups:
            for footprint in footprints:
                added = sources & footprint.destinations
                if added and added != sources:  # If the peer added them all, this run could not have run first.
                    raise self._create_order_error(
                        footprint.run, f"would also move {min(added)}, which {footprint.run} has just put there"
                    )

    def _create_order_error(self, peer: RunId, conflict: str) -> TerminalError:
        return TerminalError(
            Reason.AMBIGUOUS,
            f"{self._run} {conflict}. The result depends on the order of the two runs, and `dependsOn` does not "
            f"specify it. If this run comes second, add `dependsOn: [{{name: {peer.name}}}]`. If it comes first, "
            f"undo {peer.name}, delete its manifest, and apply it under a new name that depends on {self._run.name}.",
        )
