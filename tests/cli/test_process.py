"""Process-level behaviour: signals, pipes, imports and exit codes."""

import os
import signal
import time
from unittest import mock

import pytest

from tests.helpers.cdkd import MOVE, RENAME
from tests.helpers.command import run_cli, start_cli
from tests.helpers.fault_injection import match_request, pause_worker
from tests.helpers.store import SECRET, create_move, create_refactor


def list_imported_modules(*arguments):
    with mock.patch.dict(os.environ, PYTHONPROFILEIMPORTTIME="1"), start_cli(*arguments) as process:
        _, err = process.communicate()
    assert process.returncode == 0
    return {line.rpartition("|")[2].strip() for line in err.splitlines()}


def test_help_imports_no_heavy_library():
    modules = list_imported_modules("--help")
    assert "click" in modules
    assert not modules & {"pydantic", "msgspec", "botocore", "yaml", "rich", "asyncio", "kubernetes", "kopf"}


def test_apply_imports_no_kubernetes_client_when_store_is_in_files(write_manifests):
    modules = list_imported_modules("apply", "-f", write_manifests(RENAME))
    assert "botocore" in modules
    assert not modules & {"kubernetes", "kopf", "aiohttp", "prometheus_client", "rich"}


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda signal_number: signal_number.name
)
def test_apply_finishes_current_move_and_stops_when_signal_arrives(store, write_manifests, signal_number):
    def send_signal_twice():
        for _ in range(2):
            os.kill(os.getpid(), signal_number)
            time.sleep(0.05)

    manifest_file = write_manifests(MOVE, create_refactor("next", stack="App", moves=[create_move("Queue", "Jobs")]))
    previous_handler = signal.signal(
        signal_number, signal.default_int_handler
    )  # The tests themselves may run under nohup.
    try:
        with pause_worker(match_request("PUT", store.get_state_key("Data")), send_signal_twice):
            result = run_cli("apply", "-f", manifest_file)
    finally:
        signal.signal(signal_number, previous_handler)
    assert result.code == 1
    assert "Not tried: StateRefactor default/next." in result.err
    assert (sorted(store.read_ids("App")), store.list_locks_and_markers()) == (["Fn", "Key", "Legacy", "Queue"], [])


def test_apply_stops_waiting_for_lock_when_sigterm_arrives(store, write_manifests):
    store.lock("App")
    with start_cli("apply", "-f", write_manifests(RENAME)) as process:
        assert "LockHeld" in process.stderr.readline()
        process.terminate()
        _, err = process.communicate(timeout=30)
    assert process.returncode == 1
    assert "Stopped waiting on a signal." in err


def test_apply_finishes_move_when_stdout_is_closed(store, write_manifests):
    with start_cli("apply", "-f", write_manifests(MOVE)) as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
        process.wait()
    assert (store.read_ids("Data")["Store"], "Db" in store.read_ids("App"), store.list_locks_and_markers()) == (
        "db-1",
        False,
        [],
    )


@pytest.mark.parametrize(
    "arguments",
    [("aply",), ("apply",), ("status",), ("undo", "../x"), ("history", "-n", "A"), ("status", "a", "--timeout", "x")],
    ids=" ".join,
)
def test_cli_exits_1_when_usage_is_invalid(arguments):
    result = run_cli(*arguments)
    assert result.code == 1
    assert "Usage: stateshift" in result.err


def test_cli_prints_location_without_message_when_internal_error_occurs(write_manifests):
    with mock.patch("stateshift.jobs.runner.Runner.plan", side_effect=KeyError(SECRET)):
        result = run_cli("plan", "-f", write_manifests(RENAME))
    assert result.code == 1
    assert result.err.startswith("InternalError: stateshift")
    assert "KeyError at cli/clients/batch.py" in result.err
