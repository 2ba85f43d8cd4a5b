"""The `s3` backend with its lock file. A stack's name is the state's key under the store's prefix."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from stateshift.api.reasons import Reason
from stateshift.api.store import StoreSpec
from stateshift.core.backend import METADATA_PREFIX
from stateshift.core.errors import TerminalError
from stateshift.core.locks import LockHandle
from stateshift.core.storage import Blob, StorageProvider
from stateshift.tools.common import object_backend
from stateshift.tools.terraform.backends.base import TerraformLocker, TerraformStateClient, read_marker_token
from stateshift.tools.terraform.state import TerraformState

_LOCK_SUFFIX = ".tflock"


class S3StateClient(TerraformStateClient):
    _unmarked_etags: ClassVar[dict[str, str]] = {}
    """By state URI, the last ETag at which a sweep found no pending marker. Later sweeps skip that version."""

    def __init__(self, spec: StoreSpec, storage: StorageProvider) -> None:
        assert spec.s3
        super().__init__(storage.get_object_store(), storage)
        self.prefix = object_backend.get_key_prefix(spec)
        self._bucket = spec.s3.bucket
        self._sets_encryption = spec.s3.encryption is not None

    def normalize_stack_name(self, stack_name: str) -> str:
        object_backend.require_inside_prefix(stack_name)
        if stack_name.endswith(_LOCK_SUFFIX):
            raise TerminalError(
                Reason.INVALID_STACK, f"{stack_name} is a lock file. Name the state, without `{_LOCK_SUFFIX}`."
            )
        return stack_name

    def get_key(self, stack_name: str) -> str:
        return self.prefix + stack_name

    def get_state_path(self, stack_name: str) -> str:
        """Return the name by which Terraform refers to the state in its locks."""
        return f"{self._bucket}/{self.get_key(stack_name)}"

    def list_stacks(self) -> Iterable[str]:
        keys = object_backend.list_relative_keys(self.object_store, self.prefix)
        return (key for key in keys if not key.endswith(_LOCK_SUFFIX) and f"/{METADATA_PREFIX}" not in f"/{key}")

    def list_overlapping_record_prefixes(self, stack_name: str) -> Sequence[str]:
        directories = self.get_key(stack_name).split("/")[:-1]
        prefixes = ("/".join((*directories[:depth], METADATA_PREFIX)) for depth in range(len(directories) + 1))
        return [prefix for prefix in prefixes if prefix != self.prefix + METADATA_PREFIX]

    def list_marker_candidates(self) -> Iterable[str]:
        """A marked state may have no lock file, for example if a user has restored an old version."""
        for info in self.object_store.list_objects(self.prefix):
            stack_name, uri = info.key.removeprefix(self.prefix), self.object_store.get_uri(info.key)
            if info.key.endswith(".tfstate") and self._unmarked_etags.get(uri) != info.etag:
                if read_marker_token(self, stack_name):
                    yield stack_name
                else:
                    self._unmarked_etags[uri] = info.etag

    def read_blob(self, stack_name: str) -> Blob | None:
        return self.object_store.read(self.get_key(stack_name))

    def write_blob(
        self, stack_name: str, current: Blob | None, body: bytes, template: Blob | None, lock: LockHandle
    ) -> Blob:
        template = None if self._sets_encryption else template
        return object_backend.write_object(self.object_store, self.get_key(stack_name), current, body, lock, template)

    def get_last_serial(self, stack_name: str, current: TerraformState, desired: TerraformState) -> int:
        serial = super().get_last_serial(stack_name, current, desired)
        if current.version is None and serial:  # A deleted state is being restored. Its last version has the highest.
            last_version = next(version for version in self.list_versions(stack_name) if not version.is_delete_marker)
            serial = max(serial, self.read_version(stack_name, last_version).header.serial)
        return serial


class LockFileLocker(TerraformLocker):
    def __init__(self, client: S3StateClient, *, has_lock_mode: bool) -> None:
        super().__init__(client.object_store)
        self._client = client
        self._has_lock_mode = has_lock_mode

    def get_lock_key(self, stack_name: str) -> str:
        return self._client.get_key(stack_name) + _LOCK_SUFFIX

    def get_state_path(self, stack_name: str) -> str:
        return self._client.get_state_path(stack_name)

    def list_locked_stacks(self) -> Iterable[str]:
        keys = object_backend.list_relative_keys(self._client.object_store, self._client.prefix)
        return [key.removesuffix(_LOCK_SUFFIX) for key in keys if key.endswith(_LOCK_SUFFIX)]

    def require_lock_mode(self) -> None:
        if not self._has_lock_mode:
            raise TerminalError(
                Reason.LOCK_MODE_REQUIRED,
                f"The StateStore of s3://{self.get_state_path('')} does not say how its Terraform backend locks, so "
                'an apply could overwrite this run. Read the `backend "s3"` block, and add one line to the '
                "StateStore's `spec`: `terraform: {dynamodbTable: TABLE}` if it sets `dynamodb_table`, "
                "`terraform: {locking: LockfileOnly}` if it sets only `use_lockfile = true`, "
                "or `terraform: {locking: None}` if it sets neither.",
            )
