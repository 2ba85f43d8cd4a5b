import pytest

from tests.helpers.terraform import create_sample_store
from tests.helpers.terraform_backends import DynamoDbStore, SecretsStore


@pytest.fixture(params=["lock file", "table", "lease"])
def store_factory(request):
    """A function that creates the sample store, once for each kind of lock."""
    server = request.getfixturevalue("cluster" if request.param == "lease" else "minio")
    if request.param == "table":
        moto = request.getfixturevalue("moto")
        return lambda: create_sample_store(server, DynamoDbStore, moto=moto)
    return lambda: (
        create_sample_store(server, SecretsStore) if request.param == "lease" else create_sample_store(server)
    )
