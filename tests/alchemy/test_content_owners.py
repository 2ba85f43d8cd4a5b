"""Rows that stay in a stage and whose deletion would destroy what left it."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers.alchemy import APP, DATA, AlchemyStore, create_row
from tests.helpers.store import create_move, create_refactor

OWNERS = {
    "bucket": ("AWS.S3.Bucket", "AWS.Website.AssetDeployment", "bucketName"),
    "repository": ("AWS.ECR.Repository", "AWS.ECR.Image", "repositoryName"),
}
MOVE = create_refactor(stack=APP, moves=[create_move("Store", toStack=DATA)])


def create_container_store(minio, container_type, owner_type, attribute, *, name="store", purge=True):
    container = create_row("Store", resourceType=container_type, attr={attribute: "store"})
    owner = create_row("Files", resourceType=owner_type, attr={attribute: name}, props={"purge": purge})
    return AlchemyStore(minio, {APP: [container, owner], DATA: [create_row("Logs")]})


@pytest.mark.parametrize("types", OWNERS.values(), ids=OWNERS)
def test_run_is_refused_when_owner_of_contents_stays(minio, types):
    store = create_container_store(minio, *types)
    for request in (MOVE, create_refactor(stack=APP, forget=["Store"])):
        store.assert_rejected(request, Reason.UNSAFE_MOVE, "Store in shop/prod", types[1], "Move Files too", "`forget`")


@pytest.mark.parametrize(
    "spec",
    [
        {"moves": [create_move("Store", toStack=DATA), create_move("Files", toStack=DATA)]},
        {"moves": [create_move("Store", toStack=DATA)], "forget": ["Files"]},
        {"moves": [create_move("Store", "Assets")]},
    ],
    ids=["moved too", "forgotten", "same stage"],
)
def test_run_is_applied_when_owner_of_contents_is_not_left_behind(minio, spec):
    create_container_store(minio, *OWNERS["bucket"]).assert_applied(create_refactor(stack=APP, **spec))


@pytest.mark.parametrize("options", [{"purge": False}, {"name": "another"}], ids=["no purge", "another bucket"])
def test_run_is_applied_when_remaining_row_deletes_nothing_in_bucket(minio, options):
    create_container_store(minio, *OWNERS["bucket"], **options).assert_applied(MOVE)


@pytest.mark.parametrize("stage", [APP, DATA])
def test_run_is_refused_when_replaced_generation_is_the_moved_resource(minio, stage):
    store = AlchemyStore(minio, {APP: [create_row("Store")], DATA: [create_row("Logs")]})
    store.save(stage, create_row("Successor", status="replaced", old=create_row("Store")))
    store.assert_rejected(MOVE, Reason.UNFINISHED_DEPLOY, "Successor is replaced")
