"""Two replicas refactor all four tools under concurrent deploys and injected faults. `make chaos` runs it longer.

The seed fixes each actor's choices, but not how they interleave. The server is moto, which honours conditional deletes.
"""

import os
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

from stateshift.kube.client import KubeClient
from testenv.operator import OperatorProcess
from testenv.proxy import start_proxy
from testenv.servers import AwsServer, wait_until
from tests.chaos import history
from tests.chaos.fault_rule import FaultRule
from tests.chaos.tool_fixtures import FIXTURE_CLASSES, OBJECT_NAMES
from tests.chaos.workload import ChaosWorkload
from tests.helpers.pulumi import PASSPHRASE
from tests.helpers.store import SECRET

FAULT_COUNT = int(os.environ.get("CHAOS_FAULTS", "60"))
SEED = os.environ.get("CHAOS_SEED", "1")
NAMESPACE = "chaos"


def create_state_stores(cluster, kube, server, fixtures):
    cluster.run_kubectl("create", "namespace", NAMESPACE)
    values = server.credentials | {"passphrase": PASSPHRASE}
    kube.create(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "aws", "namespace": NAMESPACE},
            "stringData": values,
        }
    )
    secrets = {"credentials": {"secretRef": {"name": "aws"}}, "passphraseRef": {"name": "aws", "key": "passphrase"}}
    for store in (fixture.store for fixture in fixtures):
        metadata = {"name": store.tool, "namespace": NAMESPACE}
        manifest = {"kind": "StateStore", "metadata": metadata, "spec": store.specs["prod"] | secrets}
        kube.create({"apiVersion": "stateshift.dev/v1alpha1"} | manifest)


def test_operator_keeps_invariants_when_faults_are_injected(cluster, moto, tmp_path):
    kube = KubeClient.connect(str(cluster.kubeconfig))
    workload = ChaosWorkload(SEED, cluster, kube, NAMESPACE)
    fault_rule = FaultRule(workload.create_rng("network"), workload.fault_counts)
    with ExitStack() as exit_stack:
        proxy = exit_stack.enter_context(start_proxy(moto.url))
        proxy.rule = fault_rule
        server, bucket = AwsServer(proxy.url), moto.create_bucket()
        fixtures = [fixture_class(server, tmp_path, bucket=bucket) for fixture_class in FIXTURE_CLASSES]
        create_state_stores(cluster, kube, server, fixtures)
        flags = f"--namespace={NAMESPACE}", f"--allow-endpoint={proxy.url}", "--sweep-seconds=3", "--lease-seconds=2"
        election_flags = "--leader-elect", f"--lease={NAMESPACE}/leader"
        replicas = [
            exit_stack.enter_context(OperatorProcess(tmp_path, cluster.kubeconfig, *flags, *election_flags))
            for _ in range(2)
        ]

        fault_rule.fault_rate = 0.03
        with ThreadPoolExecutor(32) as pool:
            actors = [
                pool.submit(workload.run_refactors, fixture, name) for fixture in fixtures for name in OBJECT_NAMES[:2]
            ]
            actors += [pool.submit(workload.run_deploys, fixture) for fixture in fixtures]
            actors.append(pool.submit(workload.inject_process_faults, replicas))
            while workload.fault_counts.total() <= FAULT_COUNT and not wait(actors, 0.2, FIRST_EXCEPTION).done:
                pass
            fault_rule.fault_rate = 0
            workload.stop_event.set()
        print(f"{workload.fault_counts.total()} faults: {dict(workload.fault_counts)}")
        print(f"Operations: {dict(sorted(workload.operation_counts.items()))}")
        for actor in actors:
            actor.result()
        for key, reason in workload.expected_reasons.items():
            workload.wait_for_condition(key, "Ready", "reason", reason)

        for store in (fixture.store for fixture in fixtures):
            wait_until(
                lambda store=store: not store.list_locks_and_markers(),
                f"every {store.tool} lock and marker to be removed",
                30,
            )
            assert [record.run for record in store.read_records() if record.is_open] == []
        for replica in replicas:
            replica.kill()
            assert SECRET not in replica.log.read_text()
            assert [
                line for line in replica.read_log_lines() if "stateshift" in line["logger"] and "exception" in line
            ] == []
    for store in (fixture.store for fixture in fixtures):
        assert (
            list(
                history.find_violations(
                    store.tool, history.iter_versions(moto.s3, bucket, store.prefix, fault_rule.writes)
                )
            )
            == []
        )


def create_state(*ids):
    return {"resources": [{"instances": [{"attributes": {"id": id}}]} for id in ids]}


@pytest.mark.parametrize(
    ("writes", "expected_text"),
    [
        ([("a.tfstate", create_state(), True)], "no state tracks"),
        ([("a.tfstate.tflock", {"Who": "us"}, True), ("b.tfstate", create_state("x"), True)], "tracked twice"),
        ([("a.tfstate.tflock", {"Who": "ci"}, False), ("a.tfstate.tflock", None, True)], "lock was broken"),
    ],
)
def test_find_violations_reports_write_when_invariant_is_broken(writes, expected_text):
    (violation,) = history.find_violations("terraform", [("a.tfstate", create_state("x"), False), *writes])
    assert expected_text in violation
