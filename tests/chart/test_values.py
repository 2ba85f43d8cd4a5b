"""What the chart renders, and the values that it refuses."""

import subprocess

import pytest
import yaml

from stateshift import __version__
from testenv.chart import CHART, IMAGE, LATER_RELEASE, Release, run_helm
from testenv.servers import ROOT

ROLE = "arn:aws:iam::111122223333:role/shop"


def test_chart_passes_lint_and_has_package_version():
    run_helm("lint", "--strict", CHART, values=IMAGE)
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__, __version__)


def test_chart_watches_own_namespace_and_allows_nothing_when_values_are_default():
    release = Release("shop")

    assert [flag for flag in release.flags if "namespace" in flag] == ["--namespace=shop"]
    assert [flag for flag in release.flags if flag.startswith(("--allow", "--lend"))] == []
    assert release.list_objects("ClusterRoleBinding") == []
    assert release.get_object("Role")["metadata"]["namespace"] == "shop"
    assert release.container["image"] == f"registry.example.com/stateshift:{__version__}"
    assert release.container["securityContext"]["readOnlyRootFilesystem"]


def test_chart_passes_values_verbatim_when_they_contain_special_characters():
    s3_uri = 's3://state/a "b": #c $(HOME)'
    release = Release(
        watch={"namespaces": ["shop", "1234"]},
        allow={
            "endpoints": ["https://minio.example.com"],
            "secretWrites": ["1234"],
            "operatorIdentity": [{"namespace": "shop", "folders": [s3_uri], "roles": [ROLE]}],
        },
        serviceAccount={"annotations": {"eks.amazonaws.com/role-arn": ROLE}},
        caBundle={"configMap": "roots"},
    )

    assert release.flags[2:] == [
        "--namespace=shop",
        "--namespace=1234",
        "--allow-endpoint=https://minio.example.com",
        "--allow-secret-writes=1234",
        f"--lend-identity=shop={s3_uri}",
        f"--lend-identity=shop={ROLE}",
    ]
    assert [role["metadata"]["namespace"] for role in release.list_objects("Role")] == ["shop", "1234", "1234"]
    assert release.get_object("ServiceAccount")["metadata"]["annotations"] == {"eks.amazonaws.com/role-arn": ROLE}
    assert {"name": "AWS_CA_BUNDLE", "value": "/etc/stateshift/ca.crt"} in release.container["env"]


def test_network_policy_allows_no_ingress_when_no_peer_is_set():
    assert "ingress" not in Release(networkPolicy={"enabled": True}).get_object("NetworkPolicy")["spec"]


@pytest.mark.parametrize(
    ("values", "expected_error"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"replica": 2}, "replica"),
        ({"watch": {"namespaces": ["team-*"]}}, "/watch/namespaces/0"),
        ({"watch": {"namespaces": ["shop"], "allNamespaces": True}}, "not both"),
        ({"allow": {"secretWrites": ["bank"]}}, "bank, which is not watched"),
        ({"allow": {"operatorIdentity": [{"namespace": "bank", "roles": [ROLE]}]}}, "bank, which is not watched"),
        ({"allow": {"operatorIdentity": [{"namespace": "stateshift", "folders": ["s3://state/*"]}]}}, "folders/0"),
    ],
)
def test_chart_fails_when_values_are_invalid(values, expected_error):
    with pytest.raises(RuntimeError, match=expected_error):
        Release(**LATER_RELEASE | values)


def test_make_manifests_renders_valid_kustomization(tmp_path):
    settings = ["IMAGE=registry.example.com/stateshift", "NAMESPACE=shop", f"MANIFESTS={tmp_path}"]
    subprocess.run(["make", "-C", ROOT, "--assume-old=.tools/.installed", "manifests", *settings], check=True)

    built = subprocess.run(["kubectl", "kustomize", tmp_path], check=True, capture_output=True).stdout

    kinds = [obj["kind"] for obj in yaml.load_all(built, yaml.CSafeLoader)]
    assert sorted(kinds) == sorted(["Namespace", *(obj["kind"] for obj in Release("shop").objects)])


def test_workflows_pass_actionlint():
    workflows = [*ROOT.glob(".github/workflows/*.yaml"), ROOT / "examples/pipeline/workflow.yaml"]
    result = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
