"""The operator under load: bursts, S3 latency, memory, and thousands of finished resources."""

import time
from collections.abc import Iterator, Sequence

from benchmarks.environment import BenchmarkEnvironment, Manifest, start_environment
from benchmarks.states import create_terraform_state
from benchmarks.timing import IS_SMOKE_TEST, measure_median_ms, measure_ms, print_table, scale_rounds, scale_size
from testenv.proxy import Forward, Reply, delay_request
from tests.helpers.terraform import APP, DATA, TerraformStore

Rows = Iterator[tuple[str, str]]

_REQUESTS_METRIC = "stateshift_storage_requests_total"
_LOCK_WAITS_METRIC = "stateshift_lock_waits_total"
_LATENCY_SECONDS = 0.02


def create_rename(
    environment: BenchmarkEnvironment, store: TerraformStore, stack: str, index: int = 0, **move_fields: str
) -> Manifest:
    move = {"from": f"terraform_data.r{index}", "to": f"terraform_data.new{index}", **move_fields}
    return environment.create_refactor(store, stack, [move])


def generate_stack_names(count: int) -> list[str]:
    return [f"{index}.tfstate" for index in range(scale_size(count))]


def create_stacks(
    environment: BenchmarkEnvironment, stack_names: Sequence[str], size: int, endpoint: str = ""
) -> TerraformStore:
    store, body = TerraformStore(environment.minio), create_terraform_state(APP, scale_size(size))
    for stack in stack_names:
        store.save(stack, body)
    environment.register_store(store, endpoint)
    return store


def measure_apply_seconds(environment: BenchmarkEnvironment, manifests: Sequence[Manifest]) -> float:
    return measure_ms(environment.apply, *manifests) / 1000


def measure_bursts(environment: BenchmarkEnvironment, endpoint: str = "", label_suffix: str = "") -> Rows:
    stack_names = generate_stack_names(500)
    store = create_stacks(environment, stack_names, 10, endpoint)
    seconds = measure_apply_seconds(environment, [create_rename(environment, store, stack) for stack in stack_names])
    yield f"500 concurrent renames on 500 stacks of 10{label_suffix}", f"{len(stack_names) / seconds:.0f} per second"

    store = create_stacks(environment, [APP], 100, endpoint)
    initial_wait_count = environment.operator.get_metric(_LOCK_WAITS_METRIC)
    renames = [create_rename(environment, store, APP, index) for index in range(scale_size(50))]
    seconds = measure_apply_seconds(environment, renames)
    wait_count = environment.operator.get_metric(_LOCK_WAITS_METRIC) - initial_wait_count
    yield f"50 concurrent renames on one stack of 100{label_suffix}", f"{seconds:.1f} s, {wait_count:.0f} lock waits"


def measure_with_latency(environment: BenchmarkEnvironment) -> Rows:
    spans: list[tuple[float, float]] = []

    def delay_and_record(forward: Forward) -> Reply | None:
        start_time = time.perf_counter()
        reply = delay_request(_LATENCY_SECONDS)(forward)
        spans.append((start_time, time.perf_counter()))
        return reply

    environment.proxy.rule = lambda request: delay_and_record
    yield from measure_bursts(environment, environment.proxy.url, ", +20 ms")
    store = create_stacks(environment, [], 0, environment.proxy.url)
    for label, move_fields in (("One rename", {}), ("One move", {"toStack": DATA})):

        def reset_states(move_fields: dict[str, str] = move_fields) -> Manifest:
            store.save(APP, create_terraform_state(APP, 100))
            store.save(DATA, create_terraform_state(DATA, 100, "d"))
            spans.clear()
            return create_rename(environment, store, APP, **move_fields)

        median_ms = measure_median_ms(environment.apply, reset_states)
        yield f"{label}, +20 ms", f"{median_ms:.0f} ms: {len(spans)} requests, {count_sequential(spans)} sequential"


def count_sequential(spans: Sequence[tuple[float, float]]) -> int:
    """Return the length of the longest chain of `spans` that do not overlap."""
    count, previous_end = 0, 0.0
    for start, end in sorted(spans, key=lambda span: span[1]):
        if start >= previous_end:
            count, previous_end = count + 1, end
    return count


def measure_memory(environment: BenchmarkEnvironment) -> Rows:
    stack_names = generate_stack_names(21)
    environment.apply(create_rename(environment, create_stacks(environment, [APP], 10), APP))
    yield "Idle memory, after a run", f"{environment.get_memory_mb():.0f} MB"
    store = create_stacks(environment, stack_names, 10_000)
    environment.apply(create_rename(environment, store, stack_names.pop()))
    yield "Peak memory, one rename in 10,000", f"{environment.get_memory_mb('VmHWM'):.0f} MB"
    seconds = measure_apply_seconds(environment, [create_rename(environment, store, stack) for stack in stack_names])
    yield "Peak memory, 20 such renames concurrently", f"{environment.get_memory_mb('VmHWM'):.0f} MB, {seconds:.1f} s"


def measure_idle_operator(environment: BenchmarkEnvironment) -> Rows:
    stack_names = generate_stack_names(500)
    store = create_stacks(environment, [*stack_names, APP], 10)
    for index in range(scale_rounds(10)):
        environment.apply(*(create_rename(environment, store, stack, index) for stack in stack_names))
    start_time = time.perf_counter()
    environment.restart_operator()
    environment.apply(create_rename(environment, store, APP))
    yield "5,000 finished: from a restart until a new run is Ready", f"{time.perf_counter() - start_time:.1f} s"
    time.sleep(0 if IS_SMOKE_TEST else 20)  # Wait for the first sweep of the stores.
    request_count, cpu_seconds = environment.operator.get_metric(_REQUESTS_METRIC), environment.get_cpu_seconds()
    yield "5,000 finished: storage requests in the first 20 s, including that run's", f"{request_count:.0f}"
    time.sleep(0 if IS_SMOKE_TEST else 30)
    cpu_seconds = environment.get_cpu_seconds() - cpu_seconds
    request_count = environment.operator.get_metric(_REQUESTS_METRIC) - request_count
    usage = f"{request_count:.0f} requests, {cpu_seconds:.2f} s of CPU, {environment.get_memory_mb():.0f} MB"
    yield "5,000 finished: the next 30 s", usage


def main() -> None:
    rows = []
    for measurements in ((measure_memory, measure_bursts, measure_with_latency), (measure_idle_operator,)):
        with start_environment() as environment:
            rows += [row for measure in measurements for row in measure(environment)]
    print_table(("Workload", "Result"), rows)


if __name__ == "__main__":
    main()
