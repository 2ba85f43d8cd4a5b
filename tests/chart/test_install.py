"""The chart in a cluster that has never seen stateshift: its CRDs, its pod, its roles and its approval policy."""

import json
import shutil

import pytest

from stateshift.api.model import API_VERSION
from stateshift.cli.commands.operator import run_operator
from testenv import servers
from testenv.chart import CHART, IMAGE, LATER_RELEASE, Release, run_helm

ACCOUNT = "system:serviceaccount:shop:stateshift"
VALUES = IMAGE | {"approvalPolicy": {"enabled": True}}
RUN = {"storeRef": {"name": "prod"}}
RENAME = RUN | {"stack": "App", "moves": [{"from": "A", "to": "B"}]}
RESTORE = RUN | {"restore": {"stack": "App", "versionId": "v1"}}
REVERT = RUN | {"failedDeploy": {"stack": "App"}}
STORE = {"tool": "cdkd", "s3": {"bucket": "state"}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Installed from a package with no `approvedPlan` in its CRDs, as an older release might be, then upgraded."""
    directory = tmp_path_factory.mktemp("fresh")
    older = shutil.copytree(CHART, directory / "older")
    for path in older.glob("definitions/*"):
        path.write_text(path.read_text().replace("approvedPlan:", "olderField:"))
    run_helm("package", CHART, "--destination", directory)
    with servers.start_cluster(directory) as cluster:
        run_helm("install", "stateshift", older, "-n", "shop", "--create-namespace", values=IMAGE, cluster=cluster)
        run_helm("upgrade", "stateshift", *directory.glob("*.tgz"), "-n", "shop", values=VALUES, cluster=cluster)
        for role in ("viewer", "author", "approver"):
            binding = f"--clusterrole=stateshift-{role}", f"--user={role}"
            cluster.run_kubectl("create", "rolebinding", role, "-nshop", *binding)
        wait_for_policy(cluster)
        yield cluster


def wait_for_policy(cluster):
    approved = RENAME | {"approvedPlan": "abc"}
    servers.wait_until(
        lambda: "approve verb" in get_apply_error(cluster, "author", "StateRefactor", approved), "the policy"
    )


def get_apply_error(cluster, user, kind, spec, name="sample", flags=("--dry-run=server",)):
    """Return the error of applying the manifest as `user`, or an empty string if it is allowed."""
    manifest = json.dumps({"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec})
    arguments = "apply", "--server-side", "--force-conflicts", "-nshop", f"--as={user}", *flags, "-f", "-"
    result = cluster.run_kubectl(*arguments, stdin=manifest, check=False)
    return result.stderr if result.returncode else ""


def get_permissions(cluster, user, namespace):
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": namespace},
    }
    response = cluster.run_kubectl(
        "create", f"--as={user}", "--validate=false", "-ojson", "-f", "-", stdin=json.dumps(review)
    )
    verbs_by_resource = {}
    for rule in json.loads(response.stdout)["status"]["resourceRules"]:
        for resource in rule["resources"]:
            verbs_by_resource.setdefault(resource, set()).update(rule["verbs"])
    return {resource: verbs for resource, verbs in verbs_by_resource.items() if not resource.startswith("selfsubject")}


def test_operator_has_minimal_permissions_only_in_its_namespace(cluster):
    read = {"get", "list", "watch"}
    assert get_permissions(cluster, ACCOUNT, "shop") == {
        "statestores": read,
        "staterefactors": read | {"patch"},
        "staterollbacks": read | {"patch"},
        "statestores/status": {"patch"},
        "staterefactors/status": {"patch"},
        "staterollbacks/status": {"patch"},
        "secrets": {"get"},
        "configmaps": {"get"},
        "events": {"create"},
    }
    assert get_permissions(cluster, ACCOUNT, "default") == {}


def test_pod_meets_restricted_level_when_every_option_is_set(cluster):
    cluster.run_kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    release = Release(
        "default",
        replicas=2,
        watch={"allNamespaces": True},
        allow={"secretWrites": ["shop"]},
        image=IMAGE["image"] | {"digest": "sha256:" + "0" * 64, "pullSecrets": ["registry"]},
        approvalPolicy={"enabled": True},
        caBundle={"configMap": "roots"},
        networkPolicy={"enabled": True, "podIdentity": True, "metricsFrom": [{"podSelector": {}}]},
        monitoring={"dashboard": True},
        podLabels={"team": "platform"},
        podAnnotations={"note": "a: b"},
        nodeSelector={"pool": "system"},
        tolerations=[{"operator": "Exists"}],
        priorityClassName="system-cluster-critical",
        **LATER_RELEASE,
    )

    applied = cluster.run_kubectl("create", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=release.text)

    assert len(applied.stdout.splitlines()) == len(release.objects)
    assert run_operator.make_context("operator", release.flags).params["leader_elect"]


@pytest.mark.parametrize(
    ("user", "kind", "spec", "expected_error"),
    [
        ("viewer", "StateRefactor", RENAME, "cannot patch"),
        ("author", "StateRefactor", RENAME, ""),
        ("author", "StateRefactor", RENAME | {"approval": "Auto"}, ""),
        ("author", "StateRefactor", RENAME | {"approvedPlan": "abc"}, "setting approvedPlan"),
        ("author", "StateRollback", RUN | {"undo": {"name": "split"}}, ""),
        ("author", "StateRollback", RESTORE, ""),
        ("author", "StateRollback", RESTORE | {"approval": "Auto"}, "without approval needs the approve verb"),
        ("author", "StateRollback", REVERT | {"approval": "Auto"}, "without approval needs the approve verb"),
        ("author", "StateStore", STORE, "cannot patch"),
        ("approver", "StateRefactor", RENAME | {"approvedPlan": "abc"}, ""),
        ("approver", "StateRollback", REVERT | {"approval": "Auto"}, ""),
        ("approver", "StateStore", STORE, ""),
    ],
)
def test_role_may_write_only_its_fields(cluster, user, kind, spec, expected_error):
    error = get_apply_error(cluster, user, kind, spec)
    assert expected_error in error if expected_error else error == ""


def test_approval_policy_checks_spec_but_not_metadata(cluster):
    approved = RENAME | {"approvedPlan": "abc"}
    assert get_apply_error(cluster, "approver", "StateRefactor", approved, "approved", flags=()) == ""

    retargeted = approved | {"storeRef": {"name": "other"}}
    assert "approve verb" in get_apply_error(cluster, "author", "StateRefactor", retargeted, "approved")
    assert get_apply_error(cluster, "author", "StateRefactor", approved, "approved") == ""
    finalizer = json.dumps({"metadata": {"finalizers": ["stateshift.dev/open-run"]}})
    cluster.run_kubectl("patch", "-nshop", f"--as={ACCOUNT}", "staterefactor/approved", "--type=merge", "-p", finalizer)


def test_approval_policy_rejects_disabling_approval_when_user_is_not_approver(cluster):
    cluster.run_kubectl("create", "role", "keeper", "-nshop", "--verb=get,create,patch", "--resource=statestores")
    cluster.run_kubectl("create", "rolebinding", "keeper", "-nshop", "--role=keeper", "--user=keeper")
    assert get_apply_error(cluster, "keeper", "StateStore", STORE | {"requireApproval": True}, "strict", flags=()) == ""

    assert "turning requireApproval off" in get_apply_error(cluster, "keeper", "StateStore", STORE, "strict")
    assert get_apply_error(cluster, "approver", "StateStore", STORE, "strict") == ""


def test_chart_adds_fields_on_upgrade_and_keeps_resources_on_uninstall(cluster):
    assert (
        get_apply_error(cluster, "approver", "StateRefactor", RENAME | {"approvedPlan": "abc"}, "kept", flags=()) == ""
    )

    run_helm("uninstall", "stateshift", "-n", "shop", cluster=cluster)
    approved_plan = cluster.run_kubectl("get", "-nshop", "staterefactor/kept", "-ojsonpath={.spec.approvedPlan}").stdout
    run_helm("install", "stateshift", CHART, "-n", "shop", values=VALUES, cluster=cluster)
    wait_for_policy(cluster)

    assert approved_plan == "abc"
