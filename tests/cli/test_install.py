"""Each installation source gives a command that works outside the checkout. Nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from testenv.servers import ROOT
from tests.helpers.cdkd import RENAME


def run_process(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    directory = tmp_path / "checkout"
    shutil.copytree(ROOT / "operator", directory / "operator", ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, directory)
    return directory


def get_directory(checkout):
    return checkout


def build_wheel(checkout):
    run_process(sys.executable, "-m", "hatchling", "build", "--target=wheel", cwd=checkout)
    return next(checkout.glob("dist/*.whl"))


def create_git_url(checkout):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "--message=Test")):
        run_process(*git, *arguments, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("get_source", [get_directory, build_wheel, create_git_url])
def test_installed_command_applies_rename_when_checkout_is_deleted(
    get_source, checkout, tmp_path, store, write_manifests
):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    # Share the dependencies. This excludes an editable install of the project, which is itself a .pth file.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline_flags = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir")
    run_process(
        environment / "bin/python",
        "-m",
        "pip",
        "install",
        "--ignore-installed",
        *offline_flags,
        get_source(checkout),
        cwd="/",
    )
    shutil.rmtree(checkout)

    assert "Applied" in run_process(environment / "bin/stateshift", "apply", "-f", write_manifests(RENAME), cwd="/")
    assert "WorkQueue" in store.read_ids("App")
    assert "Usage: kubectl stateshift" in run_process(environment / "bin/kubectl-stateshift", "--help", cwd="/")
    assert (packages / "stateshift/py.typed").exists()
    assert (packages / "stateshift/tools/cdkd/detect/create_only.txt").exists()
