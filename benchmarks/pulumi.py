"""Runs on Pulumi checkpoints in MinIO, against a baseline that only reads, parses and writes the checkpoint."""

import json
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.timing import measure_median_ms, print_table, scale_size
from testenv import servers
from tests.helpers.pulumi import APP, DATA, QUEUE, Program, PulumiStore, create_resource_reference
from tests.helpers.store import create_move, create_refactor

COMPONENT_TYPE = "x:index:Box"


def create_program(size: int) -> Program:
    """Return components of ten 2 KB resources. Each component has a reference and a secret."""
    app, properties = Program(APP), {f"key{index}": "v" * 30 for index in range(18)}
    for group in range(size // 10):
        component, dependencies = app.add_component(COMPONENT_TYPE, f"box{group}"), []
        for index in range(9):
            dependencies = [
                app.add_resource(
                    QUEUE, f"q{group}-{index}", component, needs=dependencies, inputs=properties, outputs=properties
                )
            ]
        component["outputs"] = {"queue": create_resource_reference(dependencies[0]), "token": app.create_secret()}
    return app


def measure_runs(minio: servers.AwsServer, size: int) -> list[object]:
    store, run_indexes = PulumiStore(minio, versioned=False), count()
    texts = {
        program.stack: json.dumps(program.to_document(), separators=(",", ":"))
        for program in (create_program(size), Program(DATA))
    }

    def reset_states() -> None:
        for stack, text in texts.items():
            store.save(stack, text.encode())

    def rewrite_checkpoint(_: None) -> None:
        store.put(
            store.get_state_key(APP), json.dumps(json.loads(store.get(store.get_state_key(APP))), separators=(",", ":"))
        )

    def measure_refactor(**spec: object) -> float:
        return measure_median_ms(
            lambda _: store.assert_applied(create_refactor(f"run-{next(run_indexes)}", stack=APP, **spec)), reset_states
        )

    component = {"type": COMPONENT_TYPE, "name": "box0"}
    baseline_ms, rename_ms = (
        measure_median_ms(rewrite_checkpoint, reset_states),
        measure_refactor(moves=[create_move("q0-8", "renamed")]),
    )
    return [
        f"{size:,}",
        f"{len(texts[APP]) / 1e6:.1f} MB",
        baseline_ms,
        rename_ms,
        f"{rename_ms / baseline_ms:.1f}",
        measure_refactor(moves=[create_move("box0", toStack=DATA)]),
        measure_refactor(
            restructure=[{"root": component, "resources": [{"key": "box", "from": component, "type": "x:index:Crate"}]}]
        ),
        measure_refactor(moves=[create_move(f"box{group}", toStack=DATA) for group in range(size // 10)]),
    ]


if __name__ == "__main__":
    servers.isolate_environment()
    with tempfile.TemporaryDirectory() as directory, servers.start_minio(Path(directory)) as server:
        header = [
            "Resources",
            "Size",
            "Baseline, ms",
            "Rename, ms",
            "Ratio",
            "Move, ms",
            "Restructure, ms",
            "Move all, ms",
        ]
        print_table(header, [measure_runs(server, size) for size in map(scale_size, (100, 1000, 10_000))])
    print("The passphrase's key is derived once for each process, and is not in these figures.")
