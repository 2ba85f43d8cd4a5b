from types import SimpleNamespace

import botocore.endpoint
import hypothesis
import pytest

from testenv import servers

pytest.register_assert_rewrite("tests.helpers", "tests.e2e", "tests.chaos")
servers.isolate_environment()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
botocore.endpoint.time = SimpleNamespace(sleep=lambda seconds: None)  # Disable the SDK's retry delays.


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.start_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with servers.start_moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with servers.start_cluster(tmp_path_factory.mktemp("cluster")) as control_plane:
        control_plane.install_crds()
        yield control_plane
