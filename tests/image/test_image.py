"""The Dockerfile, built and run by buildah on a base image made from the host's Python: `make test-image`, as root."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pip
import pytest

from stateshift import __version__
from testenv.servers import ROOT

pytestmark = pytest.mark.skipif("TEST_IMAGE" not in os.environ, reason="`make test-image` runs it")

ISOLATION_FLAGS = "--isolation=chroot", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"


def run_command(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout.strip()


def copy_python_runtime(root):
    """Copy a shell, the interpreter, pip, and the standard library without bytecode, into `root`."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    ignored = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*")
    shutil.copytree(library, root / library.relative_to("/"), ignore=ignored)
    shutil.copytree(Path(pip.__file__).parent, root / "extra/pip")
    programs = ["/bin/sh", python]
    linked_libraries = re.findall(r"(/\S+) \(0x", run_command("ldd", *programs, *library.glob("lib-dynload/*.so")))
    libc = Path(next(path for path in linked_libraries if "/libc.so" in path)).parent
    wheel_libraries = [*libc.glob("libstdc++.so.6"), *libc.glob("libgcc_s.so.1"), *libc.glob("lib[dpr]*.so.[0-2]")]
    for path in map(Path, {*programs, *linked_libraries, *wheel_libraries}):
        (root / path.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to("/"))
    (root / "bin/python3").symlink_to(python)
    (root / "tmp").mkdir(exist_ok=True)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    directory, prefix = tmp_path_factory.mktemp("buildah"), Path(shutil.which("buildah")).parent.parent
    (directory / "containers.conf").write_text(f'[engine]\nhelper_binaries_dir = ["{prefix}/lib/podman"]\n')
    env = {"PATH": os.environ["PATH"], "CONTAINERS_CONF": str(directory / "containers.conf")}
    storage_flags = "--storage-driver=vfs", f"--root={directory}/root", f"--runroot={directory}/run"

    def run_buildah(command, *arguments):
        policy_flags = [f"--signature-policy={prefix}/etc/containers/policy.json"] * (
            command in ("from", "commit", "build")
        )
        return run_command("buildah", *storage_flags, command, *policy_flags, *arguments, env=env)

    yield run_buildah
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def container(buildah, tmp_path_factory):
    root = tmp_path_factory.mktemp("base")
    copy_python_runtime(root)
    download_flags = "--quiet", f"--dest={root}/wheels", f"--constraint={ROOT}/requirements/dev.txt"
    run_command(sys.executable, "-m", "pip", "download", *download_flags, "hatchling", ROOT)
    base = buildah("from", "scratch")
    buildah("copy", base, root, "/")
    settings = "PATH=/bin", "PYTHONPATH=/extra", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"
    buildah("config", *(f"--env={setting}" for setting in settings), base)
    buildah("commit", "--rm", base, "localhost/base")
    buildah(
        "build", *ISOLATION_FLAGS, "--pull=never", "--build-arg=BASE=localhost/base", "--tag=localhost/stateshift", ROOT
    )
    return buildah("from", "--pull=never", *ISOLATION_FLAGS, "localhost/stateshift")


def test_image_runs_operator_as_non_root_user(buildah, container):
    config = json.loads(buildah("inspect", "--type=image", "localhost/stateshift"))["OCIv1"]["config"]
    run_arguments = "run", ISOLATION_FLAGS[0], container, "--"

    assert buildah(*run_arguments, *config["Entrypoint"], "--version") == f"stateshift {__version__}"
    assert "--allow-endpoint" in buildah(*run_arguments, *config["Entrypoint"], *config["Cmd"], "--help")
    assert buildah(*run_arguments, "python", "-c", "import os; print(os.getuid())") == "65532"


def test_image_has_precompiled_read_only_package_and_no_source_tree(buildah, container):
    script = (
        "import os, sys, stateshift.controller.manager\n"
        "modules = [module for module in list(sys.modules.values()) if vars(module).get('__cached__')]\n"
        "print([module.__name__ for module in modules if not os.path.exists(module.__cached__)])\n"
        "print(os.path.exists('/src'), os.access(stateshift.__file__, os.W_OK))"
    )
    assert buildah("run", ISOLATION_FLAGS[0], container, "--", "python", "-c", script) == "[]\nFalse False"
