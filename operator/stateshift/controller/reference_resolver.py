"""Resolves the StateStores, Secrets, ConfigMaps and credentials that a run refers to, within its own namespace."""

import re
import threading
import time
from base64 import b64decode
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from stateshift.api.kinds import format_validation_error
from stateshift.api.model import KeyRef
from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.controller.workqueue import WorkQueue
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.kube.client import KubeClient, KubeError, KubeObject, ObjectKey
from stateshift.storage.aws import AWS_REGION, AwsClientFactory
from stateshift.storage.credentials import Credentials, OperatorIdentity, SecretVariables
from stateshift.tools.common.object_backend import get_key_prefix
from stateshift.tools.registry import CredentialsField, get_default_prefix

_POLL_INTERVAL_SECONDS = 1.0
_NOT_FOUND_REASONS = {
    "StateStore": Reason.STORE_NOT_FOUND,
    "Secret": Reason.SECRET_NOT_FOUND,
    "ConfigMap": Reason.TEMPLATES_NOT_FOUND,
}
_GRANT_PATTERN = re.compile(
    r"(?P<namespace>[a-z0-9]([-a-z0-9]*[a-z0-9])?)="
    r"((?P<s3_uri>s3://[A-Za-z0-9][\w.-]*(/[^/*]+)*)/?|(?P<role_arn>arn:[a-z-]+:iam::\d{12}:role/[^\s*]+))",
    re.ASCII,
)


@dataclass(frozen=True)
class IdentityGrant:
    """Allows `namespace` to use the operator's AWS identity for `target`: a role ARN, or `s3://bucket/prefix/`."""

    namespace: str
    target: str

    @staticmethod
    def parse(text: str) -> "IdentityGrant":
        if not (match := _GRANT_PATTERN.fullmatch(text)):
            raise ValueError(
                f"{text!r} is not NAMESPACE=s3://BUCKET, NAMESPACE=s3://BUCKET/PREFIX or NAMESPACE=ROLE_ARN, "
                "with no wildcard"
            )
        return IdentityGrant(match["namespace"], match["role_arn"] or f"{match['s3_uri']}/")


@dataclass(frozen=True)
class Permissions:
    """What the administrator allows. The defaults allow nothing."""

    endpoints: Collection[str] | None = ()
    """None allows any endpoint. The command line uses None, because it runs on the user's own network."""
    secret_writes: Collection[str] = ()
    """The namespaces whose stores may keep state in Secrets."""
    identity_grants: Collection[IdentityGrant] = ()

    def allows_endpoint(self, endpoint: str) -> bool:
        return self.endpoints is None or endpoint.rstrip("/") in {url.rstrip("/") for url in self.endpoints}


class ClusterResolver:
    """The ReferenceResolver of one run. It reads each object once, so create a new resolver to see changes."""

    def __init__(
        self,
        kube: KubeClient,
        namespace: str,
        aws: AwsClientFactory,
        permissions: Permissions,
        fallback_objects: Mapping[ObjectKey, KubeObject] = {},
    ) -> None:
        """`fallback_objects` are used while the API server is unavailable."""
        self.aws = aws
        self.objects: dict[ObjectKey, KubeObject | None] = {}
        """Every object that has been requested, with None for those that do not exist."""
        self._kube = kube
        self._namespace = namespace
        self._permissions = permissions
        self._fallback_objects = fallback_objects

    def get_store(self, name: str) -> StateStore:
        try:
            store = StateStore.model_validate(self._get_object("StateStore", name))
        except ValidationError as error:
            message = f"StateStore {name} is not valid: {format_validation_error(error)}."
            raise TerminalError(Reason.INVALID_SPEC, message) from None
        for endpoint in (store.spec.s3 and store.spec.s3.endpoint, store.spec.aws_endpoint):
            if endpoint and not self._permissions.allows_endpoint(endpoint):
                raise TerminalError(
                    Reason.NOT_ALLOWED,
                    f"StateStore {name} names the endpoint {endpoint}, which the operator may not use. "
                    f"An administrator can start the operator with `--allow-endpoint {endpoint}`.",
                )
        return store

    def list_stores(self) -> list[StateStore]:
        stores = []
        try:
            for obj in self._kube.list_objects("StateStore", self._namespace):
                with suppress(ValidationError):
                    stores.append(StateStore.model_validate(obj))
        except KubeError as error:
            message = f"The StateStores of the namespace {self._namespace} could not be listed. {error}"
            if error.is_transient:
                raise RetryableError(Reason.STORAGE_UNAVAILABLE, message) from None
            raise TerminalError(Reason.ACCESS_DENIED, message) from None
        return stores

    def get_credentials(self, store: StateStore, field: CredentialsField) -> Credentials:
        name = store.metadata.name
        credentials = store.spec.credentials if field == "credentials" else store.spec.deploy_credentials
        if credentials is None:
            message = f"StateStore {name} has no `{field}`. Set `{field}.secretRef` to a Secret of this namespace."
            raise TerminalError(Reason.CREDENTIALS_MISSING, message)
        if identity := credentials.operator_identity:
            grants = self._permissions.identity_grants
            return resolve_operator_identity(grants, self._namespace, store, field, identity.role_arn)
        assert credentials.secret_ref
        return self._read_secret(credentials.secret_ref.name)

    def get_secret(self, ref: KeyRef | None, variable: str) -> str | None:
        # Pulumi allows an empty passphrase.
        return self._read_secret(ref.name).get_text(ref.key, allow_empty=True) if ref else None

    def get_config_map(self, name: str) -> Mapping[str, bytes]:
        config_map = self._get_object("ConfigMap", name)
        text_data = {key: text.encode() for key, text in config_map.get("data", {}).items()}
        return text_data | {key: b64decode(encoded) for key, encoded in config_map.get("binaryData", {}).items()}

    def get_kube_client(self) -> Any:
        if self._namespace not in self._permissions.secret_writes:
            raise TerminalError(
                Reason.NOT_ALLOWED,
                f"The operator may not write Secrets in the namespace {self._namespace}, where this store keeps its "
                f"state. An administrator can start the operator with `--allow-secret-writes {self._namespace}`.",
            )
        return self._kube.api_client

    def _read_secret(self, name: str) -> SecretVariables:
        data = self._get_object("Secret", name).get("data", {})
        return SecretVariables(name, {key: b64decode(encoded_value) for key, encoded_value in data.items()})

    def _get_object(self, kind: str, name: str) -> KubeObject:
        key = ObjectKey(kind, self._namespace, name)
        if key not in self.objects:
            self.objects[key] = self._fetch_object(key)
        if (obj := self.objects[key]) is None:
            raise RetryableError(_NOT_FOUND_REASONS[kind], f"{key} does not exist. Create it to continue.")
        return obj

    def _fetch_object(self, key: ObjectKey) -> KubeObject | None:
        try:
            return self._kube.get(key)
        except KubeError as error:
            if not error.is_transient:
                raise TerminalError(Reason.ACCESS_DENIED, f"{key} could not be read. Check RBAC. {error}") from None
            if key in self._fallback_objects:
                return self._fallback_objects[key]
            raise RetryableError(Reason.STORAGE_UNAVAILABLE, f"{key} could not be read. {error}") from None


def resolve_operator_identity(
    grants: Collection[IdentityGrant], namespace: str, store: StateStore, field: CredentialsField, role_arn: str | None
) -> OperatorIdentity:
    """Return the identity that `store` requests, or raise TerminalError.

    Any author of a StateStore can request the operator's identity, so it requires a grant and is sent only to AWS.
    """
    prefix, s3 = f"StateStore {store.metadata.name} requests the operator's own AWS identity, which", store.spec.s3
    if store.spec.aws_endpoint or (s3 and (s3.endpoint is not None or not AWS_REGION.fullmatch(s3.region))):
        message = f"{prefix} is never sent to a custom endpoint or a non-AWS region. Use `{field}.secretRef`."
        raise TerminalError(Reason.NOT_ALLOWED, message)
    granted_targets = tuple(grant.target for grant in grants if grant.namespace == namespace)
    if role_arn:
        target, is_granted = role_arn, role_arn in granted_targets
    elif field == "credentials" and s3:
        target = f"s3://{s3.bucket}/{get_key_prefix(store.spec, get_default_prefix(store.spec.tool))}"
        is_granted = target.startswith(granted_targets)
    else:
        raise TerminalError(
            Reason.NOT_ALLOWED,
            f"{prefix} without a role is granted only for state in a bucket. "
            f"Set `{field}.operatorIdentity.roleArn`, or use `{field}.secretRef`.",
        )
    if not is_granted:
        raise TerminalError(
            Reason.NOT_ALLOWED,
            f"{prefix} is not granted to the namespace {namespace} for {target}. Use `{field}.secretRef`, "
            f"or an administrator can start the operator with `--lend-identity {namespace}={target}`.",
        )
    return OperatorIdentity(namespace, role_arn or None)


class ReferencePoller:
    """Requeues a resource when a Secret or a ConfigMap that it refers to is created or changed.

    It polls, because a watch would require permission to list all Secrets and would stream all of them.
    """

    def __init__(self, kube: KubeClient, queue: WorkQueue) -> None:
        self._kube = kube
        self._queue = queue
        self._versions_by_referrer: dict[ObjectKey, dict[ObjectKey, str | None]] = {}
        threading.Thread(target=self._poll_references, name="reference-poller", daemon=True).start()

    def track_references(self, referrer: ObjectKey, objects: Mapping[ObjectKey, KubeObject | None]) -> None:
        versions = {key: _get_resource_version(obj) for key, obj in objects.items() if key.kind != "StateStore"}
        self._versions_by_referrer[referrer] = versions

    def forget(self, referrer: ObjectKey) -> None:
        self._versions_by_referrer.pop(referrer, None)

    def _poll_references(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            versions_by_referrer = self._versions_by_referrer.copy()
            current_versions: dict[ObjectKey, str | None] = {}
            for key in {key for versions in versions_by_referrer.values() for key in versions}:
                with suppress(KubeError):
                    current_versions[key] = _get_resource_version(self._kube.get(key))
            for referrer, versions in versions_by_referrer.items():
                if any(current_versions.get(key, version) != version for key, version in versions.items()):
                    self.forget(referrer)
                    self._queue.add(referrer)


def _get_resource_version(obj: KubeObject | None) -> str | None:
    return obj["metadata"]["resourceVersion"] if obj else None
