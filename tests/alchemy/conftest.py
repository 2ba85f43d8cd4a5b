"""Fixtures that run Alchemy's own engine, in one Node.js process for the whole session."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers.alchemy import APP, LEASE, AlchemyStore

DRIVER = Path(__file__).with_name("engine.mjs")
RESULT_PREFIX = "result: "


@pytest.fixture
def store(minio):
    return AlchemyStore(minio)


@pytest.fixture(scope="session")
def run_engine(tmp_path_factory):
    """Return a function that deploys a program on a copy of `files`. `engine.mjs` describes its result."""
    link = shutil.which("alchemy-node")
    assert link, "alchemy-node is not on PATH. Run the tests with `make test`, which installs it."
    node = Path(link).resolve()
    home = str(tmp_path_factory.mktemp("alchemy"))
    with subprocess.Popen(
        [node, "--input-type=module", "--eval", DRIVER.read_text()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        cwd=node.parents[1],  # It holds node_modules.
        env={"HOME": home, "ALCHEMY_DIR": home, "ALCHEMY_TELEMETRY_DISABLED": "1"},
    ) as process:

        def run_command(files, program, stage=APP, passphrase=None, adoptable=()):
            command = dict(zip(("stack", "stage"), stage.split("/"), strict=True))
            command |= {"files": {key: body.decode() for key, body in files.items()}, "program": program}
            command |= {"passphrase": passphrase, "adoptable": adoptable}
            print(json.dumps(command), file=process.stdin, flush=True)
            result = next((line for line in process.stdout if line.startswith(RESULT_PREFIX)), None)
            assert result, f"The engine exited with code {process.wait()}."
            return json.loads(result.removeprefix(RESULT_PREFIX))

        yield run_command


@pytest.fixture
def deploy(store, run_engine):
    """Return a function that deploys a program, repeats its writes in `store` and returns the provider's calls."""

    def deploy_program(program, stage=APP, adoptable=(), expected_error=None):
        result = run_engine(store.read_files(), program, stage, store.secrets.get("STATESHIFT_PASSPHRASE"), adoptable)
        assert expected_error in result["error"] if expected_error else result["error"] is None
        for key, text in result["writes"]:
            if key.endswith(LEASE):
                continue
            if text is None:
                store.delete(key)
            else:
                store.put(key, text.encode())
        return result["events"]

    return deploy_program
