"""Creates the storage clients and the backend of a StateStore."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Protocol

from stateshift.api.model import KeyRef
from stateshift.api.reasons import Reason
from stateshift.api.store import StateStore
from stateshift.core.backend import METADATA_PREFIX, Backend
from stateshift.core.changes import DestroyGuard, Stack, StackAddress
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.storage import AttributeStore, KeyManagementService, KubeResourceClient, ObjectStore
from stateshift.executor.record_store import RecordStore
from stateshift.executor.state_set import RelatedRecords, StateSet
from stateshift.jobs.guards import find_active_guards
from stateshift.storage.aws import AwsAccount, AwsClientFactory, resolve_aws_credentials
from stateshift.storage.credentials import Credentials
from stateshift.storage.dynamodb import DynamoDbAttributeStore
from stateshift.storage.kms import KmsClient
from stateshift.storage.s3 import S3ObjectStore
from stateshift.tools.registry import CredentialsField, create_backend

_LocationId = tuple[str | None, str]
"""The endpoint and URI of a record prefix. Equal for two stores that share their records."""


class ReferenceResolver(Protocol):
    """Resolves the references in a run's manifests, from one namespace of a cluster or from the caller's shell.

    Each method raises `RetryableError` for an object that may appear later, and `TerminalError` for a forbidden one.
    """

    aws: AwsClientFactory

    def get_store(self, name: str) -> StateStore:
        """Return the StateStore `name`, if its endpoints are allowed."""

    def list_stores(self) -> Iterable[StateStore]:
        """List the namespace's valid StateStores. `get_store` may still refuse one."""

    def get_credentials(self, store: StateStore, purpose: CredentialsField) -> Credentials: ...

    def get_secret(self, ref: KeyRef | None, variable: str) -> str | None:
        """Return the value of `ref` in a cluster, or of the environment variable `variable` in a shell."""

    def get_config_map(self, name: str) -> Mapping[str, bytes]: ...

    def get_kube_client(self) -> Any:
        """Return a Kubernetes `ApiClient`, for a store that keeps its state in Secrets."""


class StoreClient:
    """The `StorageProvider` of one StateStore, and the backend that its tool builds on that provider."""

    def __init__(self, name: str, resolver: ReferenceResolver) -> None:
        self.resolver = resolver
        self.resource = resolver.get_store(name)
        self.name = name
        self.spec = self.resource.spec

    @cached_property
    def backend(self) -> Backend[Any]:
        return create_backend(self.spec, self)

    def create_state_set(self) -> StateSet:
        return StateSet(self.resource, self.backend, self._open_export_backend, self._open_related_records)

    def find_active_guards(
        self, addresses: set[StackAddress], states: Mapping[Stack, Any]
    ) -> dict[StackAddress, DestroyGuard]:
        return find_active_guards(addresses, states, self.create_state_set())

    def get_aws_account(self, field: CredentialsField = "credentials") -> AwsAccount:
        """Return the account for every service except S3."""
        s3 = self.spec.s3
        endpoint = self.spec.aws_endpoint or (s3.endpoint if s3 else None)
        credentials = resolve_aws_credentials(self.resolver.get_credentials(self.resource, field))
        return AwsAccount(self.resolver.aws, s3.region if s3 else "us-east-1", endpoint, credentials)

    def get_object_store(self) -> ObjectStore:
        s3 = self.spec.s3
        assert s3
        return S3ObjectStore(replace(self.get_aws_account(), endpoint=s3.endpoint), s3, self._read_customer_key())

    def get_attribute_store(self, table: str, attribute: str) -> AttributeStore:
        return DynamoDbAttributeStore(self.get_aws_account(), table, attribute)

    def get_kube_resource_client(self, kind: Literal["Secret", "Lease"]) -> KubeResourceClient:
        from stateshift.storage.kubernetes import NamespacedResourceClient

        return NamespacedResourceClient(self._kube_api_client, self.resource.metadata.namespace, kind)

    def get_kms_client(self, region: str | None = None) -> KeyManagementService:
        return KmsClient(self.get_aws_account(), region)

    def get_passphrase(self) -> str | None:
        return self.resolver.get_secret(self.spec.passphrase_ref, "STATESHIFT_PASSPHRASE")

    @cached_property
    def _kube_api_client(self) -> Any:
        return self.resolver.get_kube_client()

    def _read_customer_key(self) -> bytes | None:
        ref = self.spec.s3 and self.spec.s3.encryption and self.spec.s3.encryption.customer_key_ref
        if not ref:
            return None
        try:
            key = base64.b64decode(self.resolver.get_secret(ref, "AWS_SSE_CUSTOMER_KEY") or "")
        except ValueError:
            key = b""
        if len(key) != 32:
            raise TerminalError(
                Reason.CREDENTIALS_MISSING,
                f"The SSE-C key of StateStore {self.name} is not the base64 of 32 bytes. Correct "
                f"{ref.key} in the Secret {ref.name}, or on the command line AWS_SSE_CUSTOMER_KEY.",
            )
        return key

    def _open_export_backend(self, name: str) -> Backend[Any]:
        if name not in self.spec.export_to:
            message = f"StateStore {self.name} does not allow moves to {name}. Add {name} to its `exportTo`."
            raise TerminalError(Reason.NOT_ALLOWED, message)
        destination = StoreClient(name, self.resolver)
        if destination.spec.tool != self.spec.tool:
            raise TerminalError(
                Reason.WRONG_STORE,
                f"StateStore {name} is for {destination.spec.tool}, and {self.name} for {self.spec.tool}. "
                "Choose a destination store of the same tool.",
            )
        return destination.backend

    def _open_related_records(self, stack_name: str) -> RelatedRecords:
        """Return the records of the stores that this one exports to, that export to it, or that overlap it."""
        prefixes = self.backend.states.list_overlapping_record_prefixes(stack_name)
        errors: list[RunError] = []
        declared_stores = self._open_declared_records(prefixes, errors)
        # The operator's identity is granted for this store's prefix only.
        is_confined = self.spec.credentials and self.spec.credentials.operator_identity
        allowed_prefix = self.backend.record_location.prefix.removesuffix(METADATA_PREFIX) if is_confined else ""
        undeclared_stores = [
            RecordStore(self.backend, prefix)
            for prefix in prefixes
            if prefix.startswith(allowed_prefix) and self._get_location_id(prefix) not in declared_stores
        ]
        return RelatedRecords(list(declared_stores.values()), undeclared_stores, errors)

    def _open_declared_records(self, prefixes: Sequence[str], errors: list[RunError]) -> dict[_LocationId, RecordStore]:
        """Return the records of each related StateStore by location, and append each failure to `errors`."""
        names, records = set(self.spec.export_to), {}
        try:
            names |= {store.metadata.name for store in self.resolver.list_stores() if self._is_related(store, prefixes)}
        except RunError as error:
            errors.append(error)
        for name in sorted(names - {self.name}):
            try:
                related_store = StoreClient(name, self.resolver)
                records[related_store._get_location_id()] = RecordStore(related_store.backend)
            except RunError as error:
                errors.append(error)
        records.pop(self._get_location_id(), None)
        return records

    def _is_related(self, store: StateStore, overlapping_prefixes: Sequence[str]) -> bool:
        spec, s3 = store.spec, self.spec.s3
        if spec.tool != self.spec.tool:
            return False
        if self.name in spec.export_to:
            return True
        if not (s3 and spec.s3 and (s3.bucket, s3.endpoint) == (spec.s3.bucket, spec.s3.endpoint)):
            return False
        return f"{(spec.s3.prefix or '').strip('/')}/{METADATA_PREFIX}".lstrip("/") in overlapping_prefixes

    def _get_location_id(self, record_prefix: str | None = None) -> _LocationId:
        location, s3 = self.backend.record_location, self.spec.s3
        return s3.endpoint if s3 else None, location.object_store.get_uri(record_prefix or location.prefix)
