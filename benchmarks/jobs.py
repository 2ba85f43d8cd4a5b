"""Each tool's rename, move, undo and restore, on small and large states, through the operator and the CLI."""

import statistics
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from benchmarks import states
from benchmarks.environment import BenchmarkEnvironment, Manifest, start_environment
from benchmarks.timing import measure_ms, print_table, scale_rounds, scale_size
from stateshift.core.concurrency import map_concurrently
from testenv.servers import AwsServer
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.store import StoreFixture

_ROUNDS = scale_rounds(3)


class StackPair(NamedTuple):
    store: StoreFixture
    source: str
    destination: str
    address_prefix: str = ""


def create_cdkd_stacks(server: AwsServer, size: int) -> StackPair:
    store = cdkd.CdkdStore(server)
    store.save("App", states.create_cdkd_state("App", size))
    store.save("Data", states.create_cdkd_state("Data", size, "d"))
    return StackPair(store, "App", "Data")


def create_terraform_stacks(server: AwsServer, size: int) -> StackPair:
    store = terraform.TerraformStore(server)
    store.save(terraform.APP, states.create_terraform_state(terraform.APP, size))
    store.save(terraform.DATA, states.create_terraform_state(terraform.DATA, size, "d"))
    return StackPair(store, terraform.APP, terraform.DATA, "terraform_data.")


def create_pulumi_stacks(server: AwsServer, size: int) -> StackPair:
    programs = states.create_pulumi_program(pulumi.APP, size), states.create_pulumi_program(pulumi.DATA, size, "d")
    return StackPair(pulumi.PulumiStore(server, *programs), pulumi.APP, pulumi.DATA)


def create_alchemy_stacks(server: AwsServer, size: int) -> StackPair:
    store = alchemy.AlchemyStore(server)
    map_concurrently(lambda row: store.save(alchemy.APP, row), states.create_alchemy_rows(size))
    map_concurrently(lambda row: store.save(alchemy.DATA, row), states.create_alchemy_rows(size, "d"))
    return StackPair(store, alchemy.APP, alchemy.DATA)


SIZES = {
    create_cdkd_stacks: (100, 10_000),
    create_terraform_stacks: (100, 10_000),
    create_pulumi_stacks: (100, 10_000),
    create_alchemy_stacks: (100, 1_000),
}


def iter_round_manifests(environment: BenchmarkEnvironment, stacks: StackPair) -> Iterator[Manifest]:
    """Yield a rename, its restore, a move and its undo, which together leave every resource at its address."""
    store, source, destination, address_prefix = stacks
    move, start_time = {"from": f"{address_prefix}r10", "to": f"{address_prefix}renamed"}, datetime.now(UTC)
    yield environment.create_refactor(store, source, [move])
    yield environment.create_rollback(store, restore={"stack": source, "before": start_time.isoformat()})
    yield (refactor := environment.create_refactor(store, source, [move | {"toStack": destination}]))
    yield environment.create_rollback(store, undo={"name": refactor["metadata"]["name"]})


def measure_jobs(environment: BenchmarkEnvironment, stacks: StackPair) -> list[str]:
    """Return `operator ms / CLI ms` for each job of a round."""
    store_manifest = environment.create_store(stacks.store)
    environment.apply(store_manifest)

    def apply_with_cli(manifest: Manifest) -> None:
        environment.run_cli("apply", "-f", environment.save_manifests(store_manifest, manifest))

    def measure_medians(apply_manifest: Callable[[Manifest], None]) -> list[float]:
        rounds = [
            [measure_ms(apply_manifest, manifest) for manifest in iter_round_manifests(environment, stacks)]
            for _ in range(_ROUNDS)
        ]
        return [statistics.median(times_ms) for times_ms in zip(*rounds, strict=True)]

    medians = zip(measure_medians(environment.apply), measure_medians(apply_with_cli), strict=True)
    return [f"{operator_ms:,.0f} / {cli_ms:,.0f}" for operator_ms, cli_ms in medians]


def main() -> None:
    rows = []
    with start_environment() as environment:
        for create_stacks, sizes in SIZES.items():
            for size in sorted(set(map(scale_size, sizes))):
                stacks = create_stacks(environment.minio, size)
                rows.append((stacks.store.tool, f"{size:,}", *measure_jobs(environment, stacks)))
    print_table(("Tool", "Resources in each stack", "Rename", "Restore", "Move", "Undo of the move"), rows)


if __name__ == "__main__":
    main()
