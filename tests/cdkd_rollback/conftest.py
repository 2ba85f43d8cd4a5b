import os

import pytest

from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from testenv import servers
from testenv.ministack import start_ministack
from tests.cdkd_rollback.recorded import reset_moto


@pytest.fixture(autouse=True)
def disabled_sleep(monkeypatch):
    monkeypatch.setattr(AwsClient, "sleep", lambda client, seconds: None)


@pytest.fixture(scope="session")
def aws(tmp_path_factory):
    """A separate moto server, because these tests reset it."""
    os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"  # Each AMI adds a snapshot, which slows the listings.
    with servers.start_moto(tmp_path_factory.mktemp("aws")) as server:
        yield server


@pytest.fixture
def empty_aws(aws):
    reset_moto(aws)
    return aws


@pytest.fixture(scope="session")
def ministack(tmp_path_factory):
    with start_ministack(tmp_path_factory.mktemp("ministack")) as server:
        yield server
