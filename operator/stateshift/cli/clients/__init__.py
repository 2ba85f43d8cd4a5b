"""Clients that execute runs in this process or through a cluster. The imports are lazy to keep `--help` fast."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from stateshift.cli.options import CommonOptions, RunName

if TYPE_CHECKING:
    from stateshift.cli.clients.base import RunClient
    from stateshift.cli.clients.batch import ManifestBatch


def create_client(option_values: Mapping[str, Any], run_name: RunName | None = None) -> "RunClient":
    """Return a `LocalClient` if `-f` is set, and otherwise a `ClusterClient`. `run_name` overrides `--namespace`."""
    options = CommonOptions(**option_values)
    if run_name and run_name.namespace:
        options = options._replace(namespace=run_name.namespace)
    if options.files:
        from stateshift.cli.clients.local import LocalClient

        return LocalClient(options)
    from stateshift.cli.clients.cluster import ClusterClient

    return ClusterClient(options)


def create_batch(option_values: Mapping[str, Any]) -> "ManifestBatch":
    from stateshift.cli.clients.batch import ManifestBatch

    return ManifestBatch(CommonOptions(**option_values))
