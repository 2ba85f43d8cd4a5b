"""Edits and example manifests on checkpoints that Pulumi wrote. Most tests need the corpus."""

import json

import pytest
import yaml

from stateshift.api.refactor import StateRefactor
from stateshift.core.errors import TerminalError
from testenv.servers import ROOT
from tests.helpers import corpus
from tests.helpers import pulumi_oracle as oracle
from tests.helpers.pulumi import DATA, Program, PulumiStore, create_sample_store
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import create_move, create_refactor, create_undo


def load_case(path):
    """Return the stack's name, and the document that S3 would store."""
    document = json.loads(path.read_text())
    latest = document.pop("deployment", None) or document.get("checkpoint", {}).get("latest", {})
    urns = [resource["urn"] for resource in latest.get("resources", [])] or ["urn:pulumi:dev::empty::::"]
    stack, project = oracle.split_urn(urns[0])[:2]
    return f"{project}/{stack}", {
        "checkpoint": {"stack": f"organization/{project}/{stack}", "latest": latest}
    } | document


def is_valid(stack, document):
    try:
        oracle.verify_checkpoint(document, *stack.split("/"))
    except (AssertionError, KeyError):
        return False
    has_known_features = set(document.get("features", [])) <= {*oracle.FEATURES.values(), "byteString"}
    return has_known_features and "pending_operations" not in document["checkpoint"]["latest"]


CASES = {path.name: load_case(path) for path in corpus.list_cases("pulumi", "*.json")}
VALID_CASES = [name for name, case in CASES.items() if is_valid(*case)]


def create_store(name):
    store = InMemoryStore(Program(DATA, empty=True))
    store.save(*CASES[name])
    return store


def summarize_resources(store):
    """Return each cloud object with its decrypted properties, and the count of dangling resource references."""
    resources = [resource for stack in store.stacks for resource in store.read_resources(stack).values()]
    objects = [
        [resource["id"], resource.get("inputs"), resource.get("outputs")]
        for resource in resources
        if "provider" in resource
    ]
    dangling_urns = set(oracle.list_referenced_urns(resources)) - {resource["urn"] for resource in resources}
    objects_without_urns = json.loads(
        json.dumps(objects), object_hook=lambda node: node | {"urn": 0} if oracle.SIGNATURE_KEY in node else node
    )
    return sorted(map(json.dumps, objects_without_urns)), len(dangling_urns)


@pytest.mark.parametrize("name", VALID_CASES)
def test_rename_preserves_resources_when_checkpoint_is_real(name):
    stack, store = CASES[name][0], create_store(name)
    initial = summarize_resources(store)
    for index, resource in enumerate(
        reversed(store.read_resources(stack).values())
    ):  # Children first, to avoid derived names.
        store.apply(create_refactor(stack=stack, moves=[create_move(resource["urn"], f"renamed-{index}")]))
        oracle.verify_checkpoint(store.load(stack), *stack.split("/"))
    assert summarize_resources(store) == initial
    assert all("::renamed-" in address for address in store.read_resources(stack))


@pytest.mark.parametrize("name", VALID_CASES)
def test_move_and_undo_preserve_resources_when_checkpoint_is_real(name):
    stack, initial = CASES[name][0], create_store(name)
    for resource in initial.read_resources(stack).values():
        if oracle.ROOT in resource.get("parent", "") and not resource["type"].startswith("pulumi:providers:"):
            store = create_store(name)
            store.apply(create_refactor(stack=stack, moves=[create_move(resource["urn"], toStack=DATA)]))
            assert (
                resource["urn"].split("::", 2)[2]
                in store.read_resources(DATA).keys() - store.read_resources(stack).keys()
            )
            assert summarize_resources(store) == summarize_resources(initial)
            store.undo()
            assert store.read_contents() == initial.read_contents()


@pytest.mark.parametrize("name", sorted(CASES.keys() - set(VALID_CASES)))
def test_refactor_is_refused_when_real_checkpoint_is_invalid(name):
    with pytest.raises(TerminalError, match=r"version|features|pending operations|integrity check"):
        create_store(name).apply(create_refactor(stack=CASES[name][0], forget=["anything"]))


def test_rename_changes_all_derived_names_when_component_is_real_vpc():
    case = "export-awsx-vpc-explicit-provider.json"
    if case not in CASES:
        pytest.skip("needs the corpus")
    stack, store = CASES[case][0], create_store(case)
    expected = [address.replace("::vpc-1", "::main") for address in store.read_resources(stack)]
    store.apply(create_refactor(stack=stack, moves=[create_move("awsx:ec2:Vpc::vpc-1", "main")]))
    assert list(store.read_resources(stack)) == expected


def load_example(name):
    return StateRefactor.model_validate(yaml.safe_load((ROOT / "examples" / "pulumi" / name).read_text()))


def apply_example(minio, manifest, case):
    """Return the resources after `manifest`. Also assert that it is idempotent and that an undo reverts it."""
    if case not in CASES:
        pytest.skip("needs the corpus")
    store, request = PulumiStore(minio), load_example(manifest)
    store.save(*CASES[case])
    initial = store.read_contents()
    store.assert_applied(request)
    resources = store.read_resources(request.spec.stack)
    assert store.assert_applied(
        create_refactor("again", stack=request.spec.stack, restructure=request.spec.restructure)
    ).plan.skipped
    store.assert_applied(create_undo(request.metadata.name))
    assert store.read_contents() == initial
    return {address: resource for address, resource in resources.items() if not address.startswith("pulumi:")}


def test_awsx_example_leaves_repository_and_policy_when_applied(minio):
    resources = apply_example(minio, "awsx-ecr.yaml", "export-awsx-ecr.json")
    assert list(resources) == [
        "aws:ecr/repository:Repository::repository",
        "aws:ecr/repository:Repository$aws:ecr/lifecyclePolicy:LifecyclePolicy::lifecycle-policy",
    ]
    repository, policy = resources.values()
    assert policy["dependencies"] == policy["propertyDependencies"]["repository"] == [repository["urn"]]
    assert policy["id"] == repository["id"] == repository["outputs"]["name"]


def test_bucket_example_leaves_bucket_v2_and_sidecars_when_applied(minio):
    bucket, versioning, encryption = apply_example(minio, "bucket-v2.yaml", "export-aws-bucket.json").values()
    assert bucket["type"] == "aws:s3/bucketV2:BucketV2"
    assert {"versioning", "serverSideEncryptionConfiguration"}.isdisjoint(bucket["outputs"])
    assert versioning["inputs"] == {"bucket": bucket["id"], "versioningConfiguration": {"status": "Disabled"}}
    assert encryption["outputs"]["rules"][0]["applyServerSideEncryptionByDefault"]["sseAlgorithm"] == "AES256"
    assert {(resource["id"], resource["parent"]) for resource in (versioning, encryption)} == {
        (bucket["id"], bucket["urn"])
    }


def test_split_example_moves_table_when_applied(minio):
    store = create_sample_store(minio)
    store.assert_applied(load_example("split.yaml"))
    assert store.find_resource(DATA, "table")["id"] == "app-table-4"
