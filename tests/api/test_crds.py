"""The CRDs match the models, and the API server and the command line reject the same manifests."""

import hashlib
import json

import pytest
import yaml
from pydantic import ValidationError

from stateshift.api import crds
from stateshift.api.kinds import KINDS
from stateshift.api.model import API_VERSION
from testenv.servers import ROOT

S3 = {"tool": "cdkd", "s3": {"bucket": "state"}}
RUN = {"storeRef": {"name": "prod"}}
RESTORE = {"stack": "App", "versionId": "v1"}
RESTRUCTURE = next(yaml.safe_load_all((ROOT / "examples/pulumi/bucket-v2.yaml").read_text()))["spec"]["restructure"][0]

VALID_SPECS = [
    ("StateStore", S3 | {"credentials": {"operatorIdentity": {}}}),
    ("StateStore", {"tool": "terraform", "kubernetes": {}}),
    ("StateRefactor", RUN | {"stack": "App", "forget": ["A"], "moves": [{"from": "B", "to": "C"}]}),
    ("StateRefactor", RUN | {"stack": "App", "forget": ["A", {"address": "B", "id": "b-1", "type": "T"}]}),
    ("StateRefactor", RUN | {"stack": "App", "forget": [], "restructure": [RESTRUCTURE]}),
    ("StateRollback", RUN | {"restore": {"stack": "App", "before": "2027-01-01T09:00:00+01:00"}}),
]
INVALID_SPECS = [
    ("StateStore", {"tool": "cdkd"}, "exactly one of s3, kubernetes"),
    ("StateStore", {"tool": "cdkd", "kubernetes": {}}, "kubernetes is for tool: terraform"),
    ("StateStore", S3 | {"terraform": {}}, "terraform is for tool: terraform"),
    ("StateStore", {"tool": "terraform", "kubernetes": {}, "terraform": {}}, "settings of the s3 backend"),
    ("StateStore", S3 | {"tool": "terraform", "terraform": {"dynamodbTable": "t", "locking": "None"}}, "not both"),
    ("StateStore", S3 | {"credentials": {}}, "exactly one of secretRef, operatorIdentity"),
    ("StateStore", S3 | {"s3": {"bucket": "state", "encryption": {}}}, "exactly one of algorithm"),
    ("StateStore", S3 | {"s3": {"bucket": "state", "endpoint": "https://user@host"}}, "endpoint"),
    ("StateStore", S3 | {"tool": "chef"}, "tool"),
    ("StateRefactor", RUN | {"stack": "App", "allowDelete": ["A"]}, "allowDelete needs templates"),
    ("StateRefactor", RUN | {"stack": "App", "moves": [{"to": "B"}]}, "from"),
    ("StateRefactor", RUN | {"stack": "App", "moves": [{"from": "A", "toStak": "B"}]}, "toStak"),
    ("StateRefactor", RUN | {"stack": "App", "forget": [{"id": "b-1"}]}, "address"),
    ("StateRefactor", RUN | {"stack": "App", "forget": [""]}, "at least 1 char"),
    ("StateRefactor", RUN | {"stack": "App", "forget": ["A"], "restructure": [RESTRUCTURE]}, "restructure cannot"),
    ("StateRefactor", RUN | {"stack": "App", "forget": [{"address": "A"}], "restructure": [RESTRUCTURE]}, "or forget"),
    ("StateRollback", RUN, "exactly one of undo, restore, failedDeploy"),
    ("StateRollback", RUN | {"undo": {"name": "a"}, "restore": RESTORE}, "exactly one of undo"),
    ("StateRollback", RUN | {"restore": {"stack": "App"}}, "exactly one of versionId, before"),
    ("StateRollback", RUN | {"restore": {"stack": "App", "before": "yesterday"}}, "before"),
]


def create_document(kind, spec):
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "sample"}, "spec": spec}


def submit_dry_run(cluster, kind, spec):
    manifest = json.dumps(create_document(kind, spec))
    return cluster.run_kubectl("create", "--dry-run=server", "-f", "-", "-o", "json", stdin=manifest, check=False)


def test_crd_files_match_generated_output():
    assert {path.name: path.read_text() for path in (ROOT / "crds").iterdir()} == crds.render_files(), "run `make crds`"


def test_crds_describe_every_field():
    def list_undescribed_fields(schema, path):
        for name, field in schema.get("properties", {}).items():
            if "description" not in field:
                yield f"{path}.{name}"
            yield from list_undescribed_fields(field.get("items", field), f"{path}.{name}")

    for name, text in crds.render_files().items():
        root = yaml.safe_load(text)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
        assert [*list_undescribed_fields(root["spec"], name), *list_undescribed_fields(root["status"], name)] == []


@pytest.mark.parametrize(("kind", "spec"), VALID_SPECS)
def test_model_and_api_server_accept_spec_unchanged_when_valid(cluster, kind, spec):
    KINDS[kind].model_validate(create_document(kind, spec))
    result = submit_dry_run(cluster, kind, spec)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["spec"] == spec


@pytest.mark.parametrize(
    ("kind", "spec", "expected_message"),
    INVALID_SPECS,
    ids=[expected_message for *_, expected_message in INVALID_SPECS],
)
def test_model_and_api_server_reject_spec_when_invalid(cluster, kind, spec, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        KINDS[kind].model_validate(create_document(kind, spec))
    assert expected_message in submit_dry_run(cluster, kind, spec).stderr


def test_digest_is_the_released_one_when_forget_lists_addresses():
    spec = (
        KINDS["StateRefactor"]
        .model_validate(create_document("StateRefactor", RUN | {"stack": "App", "forget": ["A"]}))
        .spec
    )
    assert spec.compute_digest() == hashlib.sha256(b'{"forget": ["A"], "stack": "App"}').hexdigest()
