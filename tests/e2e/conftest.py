"""Most tests need only `tenant`, a namespace that a running operator serves:

    def test_refactor_is_applied_when_it_renames(tenant, minio):
        store = tenant.register_store(create_sample_store(minio))
        tenant.assert_applied(RENAME)

A module shares one operator, and may override `operator_flags`. Tests that signal an operator start their own
with `start_operator` and `bare_tenant`, in modules that do not use `tenant`.
"""

import secrets
from contextlib import ExitStack, closing, contextmanager

import pytest

from stateshift.kube.client import KubeClient
from testenv.operator import OperatorProcess
from testenv.proxy import start_proxy
from tests.e2e.installation import install_chart
from tests.e2e.invariants import StatusRecorder
from tests.e2e.tenant import Tenant
from tests.helpers.store import SECRET


@pytest.fixture(scope="session")
def kube(cluster):
    return KubeClient.connect(str(cluster.kubeconfig))


@pytest.fixture(scope="session")
def status_recorder(cluster, kube):
    with closing(StatusRecorder(cluster, kube)) as status_recorder:
        yield status_recorder


@pytest.fixture(scope="session")
def _proxy(minio):
    with start_proxy(minio.url) as server:
        yield server


@pytest.fixture
def fault_proxy(_proxy):
    """MinIO through a proxy: `tenant.register_store(store, endpoint=fault_proxy.url)`."""
    _proxy.seen.clear()
    yield _proxy
    _proxy.rule = None


@pytest.fixture(scope="module")
def namespace():
    return f"team-{secrets.token_hex(4)}"


@pytest.fixture(scope="module")
def operator_flags():
    """Additional flags for this module's operators, such as another `--allow-endpoint`."""
    return []


@pytest.fixture(scope="module")
def operator_arguments(cluster, minio, _proxy, namespace, operator_flags):
    """The operator's kubeconfig, and its flags."""
    flags = [f"--allow-endpoint={minio.url}", f"--allow-endpoint={_proxy.url}", "--log-level=debug", *operator_flags]
    kubeconfig, scope = install_chart(cluster, namespace, flags)
    return kubeconfig, *scope, *flags


@contextmanager
def _run_and_check_logs(operator):
    with operator:
        yield operator
    assert SECRET not in operator.log.read_text()
    assert [
        line for line in operator.read_log_lines() if line["logger"].startswith("stateshift") and "exception" in line
    ] == []


@pytest.fixture(scope="module")
def operator(operator_arguments, tmp_path_factory):
    with _run_and_check_logs(OperatorProcess(tmp_path_factory.mktemp("operator"), *operator_arguments)) as process:
        yield process


@pytest.fixture
def bare_tenant(cluster, kube, status_recorder, namespace, operator_arguments):
    with closing(Tenant(cluster, kube, status_recorder, namespace)) as tenant:
        yield tenant


@pytest.fixture
def tenant(operator, bare_tenant):
    yield bare_tenant
    assert SECRET not in operator.get("/metrics")


@pytest.fixture
def start_operator(operator_arguments, bare_tenant, tmp_path):
    with ExitStack() as operators:
        yield lambda *flags: operators.enter_context(
            _run_and_check_logs(OperatorProcess(tmp_path, *operator_arguments, *flags))
        )
