"""Assembles the Terraform backend that a store describes."""

from stateshift.api.store import StoreSpec, Terraform
from stateshift.core.backend import METADATA_PREFIX, Backend, RecordLocation, StoreCapabilities
from stateshift.core.locks import Locker
from stateshift.core.storage import StorageProvider
from stateshift.tools.terraform.backends.base import TerraformPendingMarker
from stateshift.tools.terraform.backends.dynamodb import DynamoDbStateClient
from stateshift.tools.terraform.backends.kubernetes import KubernetesStateClient, LeaseLocker
from stateshift.tools.terraform.backends.s3 import LockFileLocker, S3StateClient
from stateshift.tools.terraform.format import TerraformFormat
from stateshift.tools.terraform.state import TerraformState


def create_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[TerraformState]:
    if spec.kubernetes is None:
        return _create_s3_backend(spec, storage)
    client = KubernetesStateClient(spec.kubernetes.labels, storage)
    return Backend(
        TerraformFormat(),
        client,
        LeaseLocker(spec.kubernetes.labels, storage.get_kube_resource_client("Lease")),
        RecordLocation(client.object_store, METADATA_PREFIX),
        StoreCapabilities(has_versions=False),
        pending_marker=TerraformPendingMarker(client),
    )


def _create_s3_backend(spec: StoreSpec, storage: StorageProvider) -> Backend[TerraformState]:
    options = spec.terraform or Terraform()
    client: S3StateClient
    locker: Locker
    if options.dynamodb_table:
        client = DynamoDbStateClient(spec, storage, options.dynamodb_table)
        locker = client.locker
    else:
        client = S3StateClient(spec, storage)
        locker = LockFileLocker(client, has_lock_mode=options.locking is not None)
    return Backend(
        TerraformFormat(),
        client,
        locker,
        RecordLocation(client.object_store, client.prefix + METADATA_PREFIX),
        StoreCapabilities(lock_survives_crash=options.locking != "None"),  # With `None`, Terraform ignores the lock.
        history=client,
        pending_marker=TerraformPendingMarker(client),
    )
