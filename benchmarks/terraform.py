"""Runs on Terraform states: against the faster of `terraform` and `tofu`, by size, and with destroy guards."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from benchmarks import states
from benchmarks.chart import Bar, render_chart
from benchmarks.environment import BenchmarkEnvironment, Manifest, start_environment
from benchmarks.timing import IS_SMOKE_TEST, measure_median_ms, measure_ms, print_table, scale_rounds, scale_size
from testenv.servers import ROOT
from testenv.terraform import BINARIES, TerraformProject
from tests.helpers.terraform import APP, DATA, TerraformStore

_get_state = cache(states.create_terraform_state)


def _format_address(name: str) -> str:
    return f"terraform_data.{name}"


@dataclass
class Scenario:
    environment: BenchmarkEnvironment
    resource_count: int
    move_count: int = 1
    is_cross_stack: bool = False

    def __post_init__(self) -> None:
        self.resource_count, self.move_count = scale_size(self.resource_count), scale_size(self.move_count)

    @cached_property
    def store(self) -> TerraformStore:
        store = TerraformStore(self.environment.minio)
        self.environment.register_store(store)
        return store

    @cached_property
    def renames(self) -> dict[str, str]:
        indexes = range(0, self.resource_count, self.resource_count // self.move_count)
        return {f"r{index}": f"new{index}" for index in indexes}

    def reset_states(self) -> Manifest:
        """Write the initial states, and return a new StateRefactor for them."""
        self.store.save(APP, _get_state(APP, self.resource_count))
        if self.is_cross_stack:
            self.store.save(DATA, _get_state(DATA, self.resource_count, "d"))
        fields = {"toStack": DATA} if self.is_cross_stack else {}
        moves = [
            {"from": _format_address(old), "to": _format_address(new), **fields} for old, new in self.renames.items()
        ]
        return self.environment.create_refactor(self.store, APP, moves)

    def assert_moved(self) -> None:
        addresses = self.store.read_ids(DATA if self.is_cross_stack else APP)
        assert {*map(_format_address, self.renames.values())} <= set(addresses)

    def measure_operator(self, rounds: int = 9) -> float:
        median_ms = measure_median_ms(self.environment.apply, self.reset_states, rounds)
        self.assert_moved()
        return median_ms

    def measure_cli(self) -> float:
        median_ms = measure_median_ms(
            lambda path: self.environment.run_cli("apply", "-f", path),
            lambda: self.environment.save_manifests(self.environment.create_store(self.store), self.reset_states()),
        )
        self.assert_moved()
        return median_ms

    def measure_native(self, measure_binary: Callable[["Scenario", str], float]) -> tuple[float, str]:
        """Return the time and the name of the faster binary."""
        results = []
        for binary in BINARIES:
            results.append((measure_binary(self, binary), binary))
            self.assert_moved()
        return min(results)

    def create_project(self, binary: str, stack: str, code: str = "") -> TerraformProject:
        directory = self.environment.directory / f"{self.store.prefix}-{binary}-{stack}"
        return self.store.create_project(directory, stack, binary, code)


def measure_state_mv(scenario: Scenario, binary: str) -> float:
    project, addresses = scenario.create_project(binary, APP), [*map(_format_address, ("r0", "new0"))]
    return measure_median_ms(lambda _: project.run("state", "mv", *addresses), scenario.reset_states)


def measure_pull_mv_push(scenario: Scenario, binary: str) -> float:
    projects = {stack: scenario.create_project(binary, stack) for stack in (APP, DATA)}
    local_project = TerraformProject(scenario.environment.directory / f"{scenario.store.prefix}-{binary}", binary)
    paths = {stack: local_project.directory / stack for stack in projects}

    def move_resource(_: object) -> None:
        for stack, project in projects.items():
            paths[stack].write_text(project.run("state", "pull").stdout)
        addresses = map(_format_address, ("r0", "new0"))
        local_project.run("state", "mv", f"-state={paths[APP]}", f"-state-out={paths[DATA]}", *addresses)
        for stack in (DATA, APP):
            projects[stack].run("state", "push", str(paths[stack]))

    return measure_median_ms(move_resource, scenario.reset_states, rounds=3)


def measure_moved_blocks(scenario: Scenario, binary: str) -> float:
    code = states.render_terraform_code(scenario.resource_count, scenario.renames)
    project = scenario.create_project(binary, APP, code)
    return measure_median_ms(lambda _: project.apply("-refresh=false"), scenario.reset_states, rounds=1, warm_up=False)


def print_native_comparison(environment: BenchmarkEnvironment) -> None:
    comparisons = [
        (label.format(size), Scenario(environment, size, **options), native_command, measure_binary)
        for label, sizes, options, native_command, measure_binary in (
            ("One rename in {:,}", (100, 1_000, 10_000), {}, "`state mv`", measure_state_mv),
            (
                "A move between two of {:,}",
                (1_000, 10_000),
                {"is_cross_stack": True},
                "pull, mv, push",
                measure_pull_mv_push,
            ),
            ("100 renames in {:,}", (1_000, 10_000), {"move_count": 100}, "`moved`, apply", measure_moved_blocks),
        )
        for size in (sizes[:1] if IS_SMOKE_TEST else sizes)
    ]
    rows, bars = [], []
    for label, scenario, native_command, measure_binary in comparisons:
        operator_ms, cli_ms = scenario.measure_operator(), scenario.measure_cli()
        native_ms, binary = scenario.measure_native(measure_binary)
        operator_speedup, cli_speedup = f"{native_ms / operator_ms:.1f}", f"{native_ms / cli_ms:.1f}"
        rows.append(
            (label, f"{native_command} ({binary})", native_ms, operator_ms, operator_speedup, cli_ms, cli_speedup)
        )
        bars.append(Bar(label, operator_ms, native_ms))
    print_table(("Workload", "Native command", "Native", "Operator", "Speedup", "`apply -f`", "Speedup"), rows)
    output_directory = environment.directory if IS_SMOKE_TEST else ROOT / "docs"
    (output_directory / "performance.svg").write_text(render_chart(bars))


def print_scaling(environment: BenchmarkEnvironment) -> None:
    rows = [
        (
            f"{resource_count:,}",
            f"{move_count:,}",
            Scenario(environment, resource_count, move_count).measure_operator(3),
        )
        for resource_count, move_count in ((10_000, 500), (10_000, 5_000), (10_000, 1), (100_000, 1))
    ]
    print_table(("Resources", "Renames", "Operator"), rows)


def measure_guard_cost(environment: BenchmarkEnvironment, move: dict[str, str], module_size: int) -> tuple[object, ...]:
    """Return the median times of `move` without and with guards, and the overhead.

    The two settings alternate, so that a change in the machine's load affects both equally.
    """
    body = _get_state(APP, scale_size(10_000), module_size=module_size)
    times_ms: dict[bool, list[float]] = {False: [], True: []}
    rounds = scale_rounds(9)
    for round_index in range(rounds + 1):  # The first round is a warm-up.
        for has_guard in (False, True) if round_index % 2 else (True, False):
            store = TerraformStore(environment.minio)  # A new store has no records of earlier rounds.
            store.save(APP, body)
            environment.register_store(store)
            refactor = environment.create_refactor(store, APP, [move], guard=has_guard)
            times_ms[has_guard].append(measure_ms(environment.apply, refactor))
            assert len(store.list_guards()) == ((module_size or 1) if has_guard else 0)
    unguarded_ms, guarded_ms = (statistics.median(times_ms[has_guard][1:]) for has_guard in (False, True))
    return unguarded_ms, guarded_ms, f"{guarded_ms / unguarded_ms - 1:+.0%}"


def print_guard_cost(environment: BenchmarkEnvironment) -> None:
    rename = {"from": _format_address("r0"), "to": _format_address("new0")}
    module_rename = {"from": "module.old", "to": "module.new"}
    rows = [
        ("One rename in 10,000", *measure_guard_cost(environment, rename, module_size=0)),
        ("A module of 5,000 in 10,000", *measure_guard_cost(environment, module_rename, scale_size(10_000) // 2)),
    ]
    print_table(("Workload", "`guard: false`", "`guard: true`", "Overhead"), rows)


def main() -> None:
    with start_environment() as environment:
        print_native_comparison(environment)
        print_scaling(environment)
        print_guard_cost(environment)
        help_ms = measure_median_ms(lambda _: environment.run_cli("--help"))
        print_table(("Command", "ms"), [("`stateshift --help`", help_ms)])


if __name__ == "__main__":
    main()
