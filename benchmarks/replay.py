"""Reverting a failed first deploy of 21 resources on moto: `python -m benchmarks.replay`."""

import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.environment import BenchmarkEnvironment, Manifest
from benchmarks.timing import measure_median_ms, print_table
from stateshift.tools.cdkd.rollback import apply
from stateshift.tools.cdkd.rollback.planner import iter_deletion_levels
from stateshift.tools.cdkd.rollback.working_state import ProgressWriter
from testenv import servers
from tests.cdkd_rollback.recorded import RecordedRollback, reset_moto
from tests.cdkd_rollback.stacks import FailedDeployFixture, create_rollback_request
from tests.helpers import fault_injection
from tests.helpers.corpus import DATA_DIRECTORY

CDKD_MS = 1700.0  # `cdkd rollback` 0.284.40 of the same deploy, from start to exit, on moto and two cores.
LATENCY_SECONDS = 0.05


def create_failed_deploy(moto: servers.AwsServer) -> FailedDeployFixture:
    """Rebuild the recorded failed deploy. Its state is on moto too, as in the cdkd measurement."""
    reset_moto(moto)
    return RecordedRollback(DATA_DIRECTORY / "cdkd" / "rollback-first-deploy").rebuild(moto, moto, moto.create_bucket())


def create_approved_rollback(environment: BenchmarkEnvironment, moto: servers.AwsServer) -> Manifest:
    store = create_failed_deploy(moto)
    manifest = environment.create_store(store, moto.url)
    manifest["spec"]["deployCredentials"] = manifest["spec"]["credentials"]
    environment.apply(manifest)
    plan = store.create_runner().plan(create_rollback_request()).plan
    return environment.create_rollback(store, failedDeploy={"stack": "Shop"}, approval="Manual", approvedPlan=plan.id)


def run_sequentially(
    graph: Mapping[int, Collection[int]], run_operation: Callable[[int], None], writer: ProgressWriter
) -> None:
    """Run the deletes as cdkd does: sequentially, with a state write after each one."""
    for level in iter_deletion_levels(graph):
        for index in level:
            run_operation(index)
            writer.flush()


def roll_back_with_latency(store: FailedDeployFixture) -> None:
    def send_after_delay(request: fault_injection.Request, send: Callable[[], Any]) -> Any:
        time.sleep(LATENCY_SECONDS)
        return send()

    with fault_injection.intercept_requests(send_after_delay):
        store.assert_applied(create_rollback_request())


def main() -> None:
    servers.isolate_environment()
    with tempfile.TemporaryDirectory() as directory, servers.start_moto(Path(directory)) as moto:
        with ExitStack() as exit_stack:
            environment = BenchmarkEnvironment(Path(directory), exit_stack, [moto.url])
            ready_ms = measure_median_ms(environment.apply, partial(create_approved_rollback, environment, moto))
        concurrent_ms = measure_median_ms(roll_back_with_latency, partial(create_failed_deploy, moto), 3)
        with mock.patch.object(apply, "run_dependents_first", run_sequentially):
            sequential_ms = measure_median_ms(roll_back_with_latency, partial(create_failed_deploy, moto), 3)
    rows = [
        ("From approval to Ready", ready_ms, "`cdkd rollback` (recorded)", CDKD_MS),
        (
            f"With {LATENCY_SECONDS * 1000:.0f} ms added to each call",
            concurrent_ms,
            "Sequential deletes",
            sequential_ms,
        ),
    ]
    print_table(
        ("21 creates rolled back", "ms", "Baseline", "ms", "Speedup"),
        [(*row, f"{row[3] / row[1]:.1f}") for row in rows],
    )


if __name__ == "__main__":
    main()
