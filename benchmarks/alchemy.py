"""An Alchemy rename, against a baseline that only reads every row of the stage concurrently."""

import itertools
import tempfile
from pathlib import Path

from benchmarks.timing import measure_median_ms, print_table, scale_size
from stateshift.core.concurrency import map_concurrently
from stateshift.jobs.store_factory import StoreClient
from testenv import servers
from tests.helpers.alchemy import APP, AlchemyStore, create_row
from tests.helpers.store import create_move, create_refactor

SIZES = (10, 100, 1000)


def create_store(server: servers.AwsServer, row_count: int) -> AlchemyStore:
    """Return a store with one stage, in which each row depends on the previous row."""
    store = AlchemyStore(server)
    map_concurrently(lambda index: store.save(APP, create_row(f"Queue{index}", f"Queue{index + 1}")), range(row_count))
    return store


def measure_rename(store: AlchemyStore, row_count: int) -> tuple[object, ...]:
    object_store = StoreClient("prod", store).get_object_store()
    row_indexes = itertools.count(1)

    def read_rows(_: None) -> None:
        rows = object_store.read_all(info.key for info in object_store.list_objects(f"{store.prefix}/{APP}/"))
        assert len(rows) == row_count

    def rename_row(index: int) -> None:
        moves = [create_move(f"Queue{index}", f"Jobs{index}")]
        store.assert_applied(create_refactor(f"rename-{index}", stack=APP, moves=moves))

    baseline_ms, rename_ms = measure_median_ms(read_rows), measure_median_ms(rename_row, lambda: next(row_indexes))
    return f"{row_count:,}", baseline_ms, rename_ms, f"{rename_ms / baseline_ms:.2f}"


def main() -> None:
    servers.isolate_environment()
    with tempfile.TemporaryDirectory() as directory, servers.start_minio(Path(directory)) as server:
        rows = [measure_rename(create_store(server, size), size) for size in map(scale_size, SIZES)]
    print_table(("Rows", "Baseline, ms", "Rename, ms", "Ratio"), rows)


if __name__ == "__main__":
    main()
