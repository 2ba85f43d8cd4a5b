import pytest

from tests.helpers.cdkd import create_sample_store
from tests.helpers.command import save_manifests


@pytest.fixture(autouse=True)
def _terminal_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def store(minio, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)
    return create_sample_store(minio)


@pytest.fixture
def write_manifests(store, tmp_path):
    """A function that writes the StateStore and its arguments to one file, and returns the path."""
    return lambda *resources: save_manifests(tmp_path / "manifests.yaml", store.get_store("prod"), *resources)


@pytest.fixture
def store_file(store, tmp_path):
    """A file that contains only the StateStore."""
    return save_manifests(tmp_path / "store.yaml", store.get_store("prod"))
