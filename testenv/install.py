"""Installs the conda-forge packages that FILE lists: `python -m testenv.install FILE DIRECTORY`."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install_packages(requirements_path: Path, directory: Path) -> None:
    specs = requirements_path.read_text().split()
    print(f"Installing {', '.join(specs)} into {directory}", flush=True)
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, directory.resolve(), show_progress=sys.stdout.isatty())


if __name__ == "__main__":
    asyncio.run(install_packages(Path(sys.argv[1]), Path(sys.argv[2])))
    os._exit(0)  # rattler's threads can crash the interpreter during a normal shutdown.
