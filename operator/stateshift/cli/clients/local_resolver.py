"""Resolves a run's references from the files of `-f`, the environment and the caller's own credentials."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stateshift.api.model import KeyRef
from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.cli.manifests import Manifests
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.storage.aws import AwsClientFactory
from stateshift.storage.credentials import CallerEnvironment, Credentials
from stateshift.tools.registry import CredentialsField


@dataclass
class LocalResolver:
    """The files are read once, so a missing reference raises `TerminalError` and never `RetryableError`."""

    manifests: Manifests
    namespace: str
    context: str | None = None
    aws: AwsClientFactory = field(default_factory=AwsClientFactory)

    def with_namespace(self, namespace: str) -> "LocalResolver":
        return replace(self, namespace=namespace)

    def get_store(self, name: str) -> StateStore:
        stores = {store.metadata.namespace: store for store in self.manifests.stores if store.metadata.name == name}
        if self.namespace in stores:
            return stores[self.namespace]
        hint = f"It is in {format_list(stores)}: use one namespace, or pass -n." if stores else "Add its file to -f."
        if not (self.manifests.stores or self.context):
            hint = "Add its file to -f, or name the cluster that has it with --context."
        raise TerminalError(Reason.STORE_NOT_FOUND, f"The files contain no StateStore {self.namespace}/{name}. {hint}")

    def list_stores(self) -> list[StateStore]:
        return [store for store in self.manifests.stores if store.metadata.namespace == self.namespace]

    def get_credentials(self, store: StateStore, purpose: CredentialsField) -> Credentials:
        return CallerEnvironment()

    def get_secret(self, ref: KeyRef | None, variable: str) -> str | None:
        return os.environ.get(variable)

    def get_config_map(self, name: str) -> Mapping[str, bytes]:
        content = self.manifests.get_config_map(self.namespace, name)
        if content is None:
            message = f"The files contain no ConfigMap {self.namespace}/{name}. Add its file to -f."
            raise TerminalError(Reason.TEMPLATES_NOT_FOUND, message)
        return content

    def get_kube_client(self) -> Any:
        from stateshift.kube.client import KubeClient, KubeError

        try:
            return KubeClient.connect(context=self.context).api_client
        except KubeError as error:
            raise TerminalError(Reason.CREDENTIALS_MISSING, str(error)) from None


def select_store(manifests: Manifests, name: str | None = None) -> StateStore:
    """Return the StateStore called `name`, or the only one. Among several, prefer the default namespace."""
    stores = [store for store in manifests.stores if name in (None, store.metadata.name)]
    if len(stores) > 1:
        stores = [store for store in stores if store.metadata.namespace == manifests.namespace] or stores
    if not stores:
        suffix = f" named {name}" if name else ""
        raise TerminalError(Reason.STORE_NOT_FOUND, f"The files contain no StateStore{suffix}. Add its file to -f.")
    if len(stores) > 1:
        names = format_list(f"{store.metadata.namespace}/{store.metadata.name}" for store in stores)
        raise TerminalError(Reason.AMBIGUOUS, f"The files contain the StateStores {names}. Choose with --store and -n.")
    return stores[0]
