import pytest


@pytest.fixture
def server(minio, monkeypatch):
    for name, value in minio.credentials.items():
        monkeypatch.setenv(name, value)
    return minio
