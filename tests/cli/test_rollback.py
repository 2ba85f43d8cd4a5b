import pytest

from tests.cdkd_rollback.stacks import (
    JOURNAL,
    FailedDeployFixture,
    create_creation_entry,
    create_journal,
    create_queue,
    create_resource,
    create_segment,
    list_existing_queues,
)
from tests.helpers import terraform
from tests.helpers.command import run_cli, save_manifests


@pytest.fixture
def queue(moto):
    return create_queue(moto)


@pytest.fixture
def create_failed_deploy(store, minio, moto, tmp_path):
    """A factory that returns a stack whose failed deploy created `records`, and a function that runs `rollback`."""

    def create(**records):
        failed_deploy = FailedDeployFixture(
            minio, moto, records, create_segment(*map(create_creation_entry, records, records.values()))
        )
        store_file = save_manifests(tmp_path / "store.yaml", failed_deploy.get_store("prod"))
        return failed_deploy, lambda *arguments, **options: run_cli("rollback", *arguments, "-f", store_file, **options)

    return create


def test_rollback_reverts_only_journaled_stack_when_approved(create_failed_deploy, queue, moto):
    failed_deploy, run_rollback = create_failed_deploy(Jobs=queue)
    for answer in (None, "n"):
        result = run_rollback(answer=answer)
        assert (result.code, queue["physicalId"] in result.text) == (1, True)
    assert (list_existing_queues(moto, queue), failed_deploy.read_records()) == ([True], [])
    assert run_rollback(answer="y").code == 0
    assert list_existing_queues(moto, queue) == [False]
    assert failed_deploy.read_records()[0].run.name.startswith("rollback-shop-")
    assert run_rollback("--yes").err.startswith("NothingToRevert")


def test_rollback_lists_candidates_when_several_stacks_have_journal(create_failed_deploy, queue, moto):
    failed_deploy, run_rollback = create_failed_deploy(Jobs=queue)
    failed_deploy.save("Other", create_journal(), JOURNAL)
    result = run_rollback("--yes")
    assert (result.code, list_existing_queues(moto, queue)) == (1, [True])
    assert "Other/us-east-1, Shop/us-east-1" in result.err
    assert run_rollback("Shop", "--yes").code == 0


def test_rollback_exits_2_and_can_be_repeated_when_operation_fails(create_failed_deploy, queue, moto):
    failed_deploy, run_rollback = create_failed_deploy(Jobs=queue, Seed=create_resource("Custom::Seed", "seed-1"))
    result = run_rollback("--yes")
    assert (result.code, result.err.splitlines()[-1].partition(":")[0]) == (2, "Partial")
    assert "OUTCOME" in result.out
    assert (list_existing_queues(moto, queue), list(failed_deploy.tracked)) == ([False], ["Seed"])
    assert run_rollback("--yes", "--orphan", "Seed").code == 0
    assert failed_deploy.journal is None


def test_rollback_fails_when_orphan_name_is_empty(create_failed_deploy, queue):
    _, run_rollback = create_failed_deploy(Jobs=queue)
    assert run_rollback("--orphan", "").err.startswith("InvalidSpec")


def test_rollback_fails_when_store_is_not_cdkd(store, minio, tmp_path):
    result = run_cli(
        "rollback",
        "-f",
        save_manifests(tmp_path / "store.yaml", terraform.create_sample_store(minio).get_store("prod")),
    )
    assert (result.code, result.err.partition(":")[0]) == (1, "WrongStore")
