"""Data written by the real tools. A few cases are in `tests/data`; a larger corpus is used where present."""

import os
from pathlib import Path

from testenv.servers import ROOT

DATA_DIRECTORY = ROOT / "tests" / "data"
CORPUS_DIRECTORY = Path(os.environ.get("TEST_CORPUS", ROOT.parent / "shared" / "corpus"))


def list_cases(tool: str, pattern: str = "*") -> list[Path]:
    """Return the cases of `tool` that match `pattern`, from both directories, sorted by name."""
    paths = {
        path.name: path for root in (DATA_DIRECTORY, CORPUS_DIRECTORY) for path in sorted((root / tool).glob(pattern))
    }
    return [path for name, path in sorted(paths.items()) if name != "README.md"]
