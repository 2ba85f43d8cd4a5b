"""`make demo` and `make playground`, as a newcomer runs them."""

import os
import subprocess
import sys

import psutil

from testenv.servers import ROOT, wait_until


def start_module(module, directory):
    command, env = [sys.executable, "-m", module], os.environ | {"TMPDIR": str(directory)}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)


def assert_cleaned_up(directory):
    assert list(directory.iterdir()) == []
    processes = [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(directory) in " ".join(process.info["cmdline"] or ())
    ]
    assert processes == []


def test_demo_moves_undoes_and_cleans_up(tmp_path):
    with start_module("testenv.demo", tmp_path) as demo:
        output = demo.stdout.read()
    assert demo.returncode == 0, output
    assert "in ShopApi and in ShopData" in output
    assert output.count("No changes.") == 2
    assert "Undone" in output
    last_step = output[output.index("apply the old code") :]
    assert "Provider configuration not present" in last_step
    assert "Nothing was destroyed" in last_step
    assert_cleaned_up(tmp_path)


def test_playground_instructions_succeed_when_run_as_printed(tmp_path):
    with start_module("testenv.playground", tmp_path) as playground:
        try:
            lines = []
            wait_until(lambda: lines.append(playground.stdout.readline()) or lines[-1].startswith("Ctrl-C"), "its text")
            script = "".join(line for line in lines if line.startswith("  "))
            script += "kubectl wait --for=condition=Ready staterefactor/rename-orders"
            shell = subprocess.run(["sh", "-ec", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
        finally:
            playground.terminate()
    assert shell.returncode == 0, shell.stderr
    assert "PurchasesC1D2E3F4" in shell.stdout
    assert_cleaned_up(tmp_path)
