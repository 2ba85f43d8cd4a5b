"""Writes the missing samples of the current record format: `python -m tests.records.generate_samples`.

A sample holds the stores that a scenario left, and what this release then reported, resumed and undid.
"""

import itertools
import json
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from stateshift.api.reasons import Reason
from stateshift.executor.record import RECORD_FORMAT
from testenv import servers
from tests.cdkd_rollback import stacks
from tests.helpers import alchemy, cdkd, fault_injection, pulumi, terraform_backends
from tests.helpers.command import to_document
from tests.helpers.store import create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import APP, DATA, TerraformStore, create_instance, create_resource
from tests.helpers.terraform_backends import SecretsStore
from tests.records.fixtures import SAMPLE_DIRECTORY, Environment, create_undo_requests, dump_store, summarize_result

DB, KEY, QUEUE = (f"terraform_data.{name}" for name in ("db", "key", "queue"))
DB_MOVE = create_refactor(stack=APP, interlock=False, moves=[create_move(DB, "terraform_data.store", toStack=DATA)])


def apply_all(store, *requests, **other_stores):
    for request in requests:
        store.assert_applied(request)
    return Environment({"prod": store, **other_stores}, requests=list(requests))


def interrupt_when(condition, create_environment, request):
    """Return a new environment in which `request` crashed after the first write that satisfies `condition`."""
    for write_index in itertools.count():
        environment = create_environment()
        with fault_injection.inject_crash(match_write(write_index), after=True) as crashed:
            environment.primary.apply(request, approve=True)
        assert crashed.is_set(), f"no write of {request.metadata.name} satisfies {condition}"
        if condition(environment):
            break
    environment.requests.append(request)
    return environment


def match_write(write_index):
    write_indexes = itertools.count()
    return lambda request: request.is_write and next(write_indexes) == write_index


def has_duplicate(environment):
    object_ids = [object_id for *_, object_id in environment.list_objects()]
    return len(set(object_ids)) < len(object_ids)


def create_terraform_store(server, store_class=TerraformStore, **options):
    app = [create_resource("key", create_instance("key-1")), create_resource("db", create_instance("db-1", KEY))]
    return store_class(server, {APP: app, DATA: [create_resource("logs", create_instance("logs-1"))]}, **options)


def create_terraform_open_move(minio, **_):
    """The bucket is versioned, so a base refers to a version and not to a copy."""
    return interrupt_when(has_duplicate, lambda: apply_all(create_terraform_store(minio)), DB_MOVE)


def create_terraform_open_interlock(minio, **_):
    request = create_refactor(stack=APP, interlock=True, moves=[create_move(DB, toStack=DATA)])
    return interrupt_when(has_duplicate, lambda: apply_all(create_terraform_store(minio)), request)


def create_terraform_undone(minio, **_):
    return apply_all(create_terraform_store(minio, versioned=False), DB_MOVE, create_undo())


def create_terraform_swap(minio, **_):
    """A swap without `id` needs approval, and the last move is skipped."""
    moves = [
        create_move(DB, QUEUE),
        create_move(KEY, DB),
        create_move(QUEUE, KEY),
        create_move("terraform_data.absent", QUEUE, optional=True),
    ]
    return apply_all(create_terraform_store(minio), create_refactor(stack=APP, moves=moves))


def create_terraform_open_unguard(minio, **_):
    """One move's destroy guard has been removed, and the removal of the other's has begun."""

    def create_request(*guards):
        moves = (create_move(DB, QUEUE), create_move(KEY, f"{KEY}[0]"))
        return create_refactor(
            stack=APP, moves=[entry | {"guard": guard} for entry, guard in zip(moves, guards, strict=True)]
        )

    def create_environment():
        store = create_terraform_store(minio)
        store.assert_applied(create_request(True, True))
        store.assert_applied(create_request(False, True))
        return Environment({"prod": store})

    def is_unguarding(environment):
        return any(record.unguarding for record in environment.primary.read_records())

    return interrupt_when(is_unguarding, create_environment, create_request(False, False))


def create_terraform_open_unlocked(minio, **_):
    """The backend takes no lock, so both states hold a pending marker."""
    create_store = partial(create_terraform_store, minio, terraform={"locking": "None"})
    return interrupt_when(has_duplicate, lambda: apply_all(create_store()), DB_MOVE)


def create_terraform_reverted(minio, **_):
    """A restore reverts a run that forgot a pinned object."""
    store = create_terraform_store(minio)
    version_id = store.save(APP, store.load(APP))["VersionId"]
    request = create_refactor(stack=APP, interlock=False, forget=[{"address": DB, "id": "db-1"}])
    return apply_all(store, request, create_rollback(restore={"stack": APP, "versionId": version_id}))


def create_terraform_reinstated(minio, **_):
    """The undo of a restore reinstates the run that the restore reverted."""
    environment = create_terraform_reverted(minio)
    environment.requests.append(request := create_undo("back"))
    environment.primary.assert_applied(request)
    return environment


def create_terraform_cross_store(minio, **_):
    store = create_terraform_store(minio, versioned=False, exportTo=["other"])
    other_store = TerraformStore(minio, {DATA: [create_resource("logs", create_instance("logs-2"))]}, versioned=False)
    store.specs["other"] = other_store.specs["prod"]
    moves = [create_move(KEY, toStack=DATA, toStoreRef={"name": "other"})]
    return apply_all(store, create_refactor(stack=APP, interlock=False, moves=moves), other=other_store)


def create_terraform_restore(minio, **_):
    store = create_terraform_store(minio)
    version_id = store.save(DATA, store.load(DATA))["VersionId"]
    store.deploy_resource(DATA, "later")
    return apply_all(store, create_rollback(restore={"stack": DATA, "versionId": version_id}))


def create_terraform_secret_journal(cluster, **_):
    """Any state of several parts is journaled, so small parts keep the sample small."""

    def create_environment():
        with mock.patch.object(terraform_backends, "PART", 200):
            return apply_all(create_terraform_store(cluster, SecretsStore))

    def has_partial_write(environment):
        try:
            environment.list_objects()
        except terraform_backends.UnreadableStateError:
            return True
        return False

    return interrupt_when(has_partial_write, create_environment, DB_MOVE)


def create_cdkd_open_move(minio, **_):
    return interrupt_when(
        has_duplicate, lambda: apply_all(cdkd.create_sample_store(minio, versioned=False)), cdkd.SPLIT
    )


def create_cdkd_chained(minio, **_):
    """The second run replaces the first one's destroy guard."""
    store = cdkd.CdkdStore(minio, {"App": {"Db": cdkd.create_record("db-1", deletionPolicy="Delete")}})
    first = create_refactor("first", stack="App", moves=[create_move("Db", "Store")])
    return apply_all(store, first, create_refactor("second", stack="App", moves=[create_move("Store", "Orders")]))


def create_cdkd_duplicate(minio, **_):
    """The destination already tracks the object, so the source's entry is only dropped."""
    store = cdkd.CdkdStore(
        minio, {"App": {"Db": cdkd.create_record("db-1")}, "Data": {"Store": cdkd.create_record("db-1")}}
    )
    return apply_all(store, cdkd.MOVE)


def create_failed_deploy(minio, moto, **new_copy_fields):
    """The deploy replaced `Banner`, and created `Audit`, which a rollback retains."""
    store = stacks.FailedDeployFixture(minio, moto)
    old, new, audit = (
        stacks.create_parameter(moto, name, name=f"{store.prefix}-{name}") for name in ("old", "new", "audit")
    )
    store.get_client("ssm").delete_parameter(Name=old["physicalId"])
    audit |= {"deletionPolicy": "Retain"}
    segment = stacks.create_segment(
        stacks.create_update_entry("Banner", old, new),
        stacks.create_creation_entry("Audit", audit, deletionPolicy="Retain"),
    )
    store.save("Shop", cdkd.create_state("Shop", {"Banner": new | new_copy_fields, "Audit": audit}))
    store.save("Shop", stacks.create_journal(segment), stacks.JOURNAL)
    return Environment({"prod": store}, moto)


def create_cdkd_failed_deploy(minio, moto, **_):
    """The new copy is retained too, so its operation ends with a note."""
    environment = create_failed_deploy(minio, moto, updateReplacePolicy="Retain")
    environment.requests.append(request := stacks.create_rollback_request(skipFinalSnapshot=True))
    environment.primary.apply(request, approve=True)
    return environment


def create_cdkd_open_failed_deploy(minio, moto, **_):
    def is_old_copy_restored(environment):
        checkpoints = (
            step.checkpoint for record in environment.primary.read_records() for step in record.progress.values()
        )
        return any('"restored"' in checkpoint.get("replacement", "") for checkpoint in checkpoints)

    return interrupt_when(
        is_old_copy_restored, partial(create_failed_deploy, minio, moto), stacks.create_rollback_request()
    )


def create_pulumi_store(minio):
    app = pulumi.Program(pulumi.APP)
    component = app.add_component("shop:index:Store", "store")
    app.add_resource(pulumi.BUCKET, "files", component, outputs={"token": app.create_secret()})
    return pulumi.PulumiStore(minio, app, pulumi.Program(pulumi.DATA))


def create_pulumi_open_move(minio, **_):
    return interrupt_when(has_duplicate, lambda: apply_all(create_pulumi_store(minio)), pulumi.MOVE)


def create_pulumi_restructure(minio, **_):
    files = {"key": "files", "from": {"type": pulumi.BUCKET, "name": "files"}, "type": "aws:s3/bucketV2:BucketV2"}
    root = {"type": "shop:index:Store", "name": "store"}
    step = {"root": root, "resources": [files | {"absorbs": [root]}]}
    return apply_all(create_pulumi_store(minio), create_refactor(stack=pulumi.APP, restructure=[step]))


def create_alchemy_open_journal(minio, **_):
    def create_environment():
        rows = [alchemy.create_row("Queue", "Api"), alchemy.create_row("Api")]
        return apply_all(alchemy.AlchemyStore(minio, {alchemy.APP: rows}, versioned=False))

    def has_partial_write(environment):
        return any("stateshift-spare-" in key for key in environment.primary.list_etags()) or has_duplicate(environment)

    return interrupt_when(has_partial_write, create_environment, alchemy.RENAME)


SCENARIOS = {
    "alchemy-open-journal": create_alchemy_open_journal,
    "cdkd-chained": create_cdkd_chained,
    "cdkd-duplicate": create_cdkd_duplicate,
    "cdkd-failed-deploy": create_cdkd_failed_deploy,
    "cdkd-open-failed-deploy": create_cdkd_open_failed_deploy,
    "cdkd-open-move": create_cdkd_open_move,
    "pulumi-open-move": create_pulumi_open_move,
    "pulumi-restructure": create_pulumi_restructure,
    "terraform-cross-store": create_terraform_cross_store,
    "terraform-open-interlock": create_terraform_open_interlock,
    "terraform-open-move": create_terraform_open_move,
    "terraform-open-secret-journal": create_terraform_secret_journal,
    "terraform-open-unguard": create_terraform_open_unguard,
    "terraform-open-unlocked": create_terraform_open_unlocked,
    "terraform-reinstated": create_terraform_reinstated,
    "terraform-restore": create_terraform_restore,
    "terraform-reverted": create_terraform_reverted,
    "terraform-swap": create_terraform_swap,
    "terraform-undone": create_terraform_undone,
}


def create_sample(environment):
    store, requests = environment.primary, environment.requests
    sample = {
        "stores": {name: dump_store(fixture) for name, fixture in environment.stores.items()},
        "parameters": environment.read_parameters(),
        "manifests": [to_document(request) for request in requests],
        "status": [summarize_result(store.create_runner().get_status(request)) for request in requests],
        "apply": [summarize_result(store.apply(request, approve=True)) for request in requests],
        "objectsAfterApply": environment.list_objects(),
        "parametersAfterApply": environment.read_parameters(),
    }
    results = [store.apply(undo_request, approve=True) for undo_request in create_undo_requests(requests)]
    assert all(result.reason in (Reason.APPLIED, Reason.CANNOT_UNDO) for result in results), results
    return sample | {"undo": list(map(summarize_result, results)), "objectsAfterUndo": environment.list_objects()}


def write_samples():
    servers.isolate_environment()
    output_directory = SAMPLE_DIRECTORY / f"format-{RECORD_FORMAT}"
    output_directory.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as minio_directory,
        tempfile.TemporaryDirectory() as moto_directory,
        tempfile.TemporaryDirectory() as cluster_directory,
        servers.start_minio(Path(minio_directory)) as minio,
        servers.start_moto(Path(moto_directory)) as moto,
        servers.start_cluster(Path(cluster_directory)) as cluster,
    ):
        for name, create_environment in SCENARIOS.items():
            if not (path := output_directory / f"{name}.json").exists():
                sample = create_sample(create_environment(minio=minio, moto=moto, cluster=cluster))
                path.write_text(f"{json.dumps(sample, indent=1)}\n")


if __name__ == "__main__":
    write_samples()
