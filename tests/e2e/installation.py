"""Installs the operator with the chart, so that every test runs with the RBAC permissions that the chart grants.

E2E_SCOPE is `namespace`, the default, or `cluster`.
"""

import os

from testenv.chart import LATER_RELEASE, Release

CLUSTER_WIDE = os.environ.get("E2E_SCOPE") == "cluster"


def install_chart(cluster, namespace, flags=()):
    """Create `namespace`. Return a kubeconfig with the permissions for `flags`, and the watch scope flags."""
    allows_secret_writes = any(flag.startswith("--allow-secret-writes") for flag in flags)
    release = Release(
        namespace,
        replicas=2,  # Grants access to the Lease. Each test decides whether to enable leader election.
        watch={"allNamespaces": CLUSTER_WIDE},
        allow={"secretWrites": [namespace] * allows_secret_writes},
        **LATER_RELEASE,
    )
    scope_flags = [flag for flag in release.flags if flag.startswith(("--namespace", "--all-namespaces"))]
    return release.apply(cluster), scope_flags
