"""`ResourceHandler`, and the builders with which the service modules declare their handlers.

Every delete and setter must be idempotent, because a resumed run repeats the interrupted operation.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jmespath

from stateshift.core.concurrency import map_concurrently
from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import AwsApiError, OperationError
from stateshift.tools.cdkd.rollback.providers.getters import ID, ValueGetter
from stateshift.tools.cdkd.rollback.resources import (
    Resource,
    list_changed_keys,
    subtract_items,
    to_tag_list,
    to_tag_map,
)

DeleteFunction = Callable[[AwsClient, Resource], bool]
"""Returns after the resource is deleted. The result is False if the resource did not exist."""
ChangeApplier = Callable[[AwsClient, "PropertyChange"], object]
SnapshotFunction = Callable[[AwsClient, Resource, str], None]
"""Takes the snapshot name, and returns after the snapshot is complete."""
PreDeleteHook = Callable[[AwsClient, Resource], object]
Query = Callable[[AwsClient, Resource], Any]
IdFinder = Callable[[AwsClient, Resource], str | None]
"""Returns the id of the resource that has the given record's name, or None if the name is free."""

_DELETING_STATUSES = ("deleting", "final-snapshot", "shutting-down", "draining", "deprovisioning")
_DELETED_STATUSES = ("deleted", "terminated", "inactive", "delete_in_progress")


@dataclass(frozen=True)
class PropertyChange:
    """An update from the deployed resource `before` to the desired resource `after`, which has the deployed id."""

    before: Resource
    after: Resource

    def list_changed(self, names: Collection[str]) -> list[str]:
        return [name for name in list_changed_keys(self.before.properties, self.after.properties) if name in names]

    def get_old(self, name: str, default: Any = None) -> Any:
        return default if (value := self.before.properties.get(name)) is None else value

    def get_new(self, name: str, default: Any = None) -> Any:
        return default if (value := self.after.properties.get(name)) is None else value


@dataclass(frozen=True)
class Setter:
    """`apply` is called if any of `properties` has changed."""

    properties: Collection[str]
    apply: ChangeApplier
    required: Collection[str] = ()
    """The properties that `apply` can set but cannot unset."""


@dataclass(frozen=True)
class Creator:
    """Creates a resource with `properties`. The handler's setters then apply the remaining properties."""

    properties: Collection[str]
    create: Callable[[AwsClient, Resource], str]
    """Takes the old record and returns the new physical id."""
    find_id: IdFinder | None = None
    """May be None only if `create` is idempotent."""
    read_attributes: Callable[[AwsClient, Resource], JsonObject] | None = None
    """Waits until the resource is ready, and returns the attributes that differ from those of the old record."""
    is_versioned: bool = False
    """Whether each `create` adds a version. If so, `find_id` returns the newest version."""


@dataclass(frozen=True)
class ResourceHandler:
    """The operations on one resource type through its service's API. Cloud Control is the fallback for the rest."""

    delete: DeleteFunction | None = None
    setters: Sequence[Setter] = ()
    creator: Creator | None = None
    identifier: ValueGetter | None = ID
    """Returns the Cloud Control identifier of a resource that cdkd created by SDK. None disables the fallback."""
    name_property: tuple[str, ValueGetter] | None = None
    """The property that names the resource, and a getter that parses the id, where alone a generated name is stored."""
    create_only: Collection[str] = ()
    """The immutable properties, which `creator` also supports."""
    is_stateful: bool = False
    can_adopt_existing: bool = False
    """Whether a create with a name that is in use succeeds and returns the existing resource."""
    has_secret_id: bool = False
    list_targets: Callable[[Resource], Iterable[str]] | None = None
    """Set only for an attachment, such as a policy. Returns the objects to which the attachment is written."""
    get_identity_key: ValueGetter | None = None
    """Returns a value that is equal for two records of the same resource. The default is `identifier`."""
    get_creation_time: Query | None = None
    """Returns a datetime or a Unix timestamp."""
    delete_with_snapshot: Callable[[AwsClient, Resource, str], bool] | None = None
    create_snapshot: SnapshotFunction | None = None
    """Set for a type whose delete call cannot take a final snapshot."""

    @property
    def settable_properties(self) -> set[str]:
        return {name for setter in self.setters for name in setter.properties}

    @property
    def immutable_properties(self) -> set[str]:
        return {*self.create_only, *(self.name_property or ())[:1]}


class Call:
    """An AWS API call whose parameters are constants or ValueGetters. A caller can pass `extra` parameters."""

    def __init__(
        self,
        api_name: str,
        /,
        *,
        not_found_codes: Collection[str] = (),
        retry_codes: Collection[str] = (),
        **parameters: Any,
    ) -> None:
        """`not_found_codes` and `retry_codes` extend the error codes that count as not found and as transient."""
        self._api_name, self._parameters = api_name, parameters
        self._not_found_codes, self._retry_codes = not_found_codes, retry_codes

    def __call__(self, aws: AwsClient, resource: Resource, /, **extra: Any) -> JsonObject:
        return aws.call(self._api_name, retry_codes=self._retry_codes, **self._build_parameters(resource) | extra)

    def list_items(self, aws: AwsClient, resource: Resource, path: str) -> list[Any]:
        return aws.list_items(self._api_name, path, **self._build_parameters(resource))

    def call_if_exists(self, aws: AwsClient, resource: Resource, /, **extra: Any) -> JsonObject | None:
        try:
            return self(aws, resource, **extra)
        except AwsApiError as error:
            if error.is_not_found or error.code in self._not_found_codes:
                return None
            raise

    def delete(self, aws: AwsClient, resource: Resource, /, **extra: Any) -> bool:
        """Send the call as a DeleteFunction. After a retry, a missing resource counts as deleted by this call."""
        try:
            self(aws, resource, **extra)
        except AwsApiError as error:
            if error.is_not_found or error.code in self._not_found_codes:
                return error.was_retried
            raise
        return True

    def as_query(self, path: str) -> Query:
        """Return a function that reads the JMESPath `path` in the response, or None if the resource does not exist."""
        return lambda aws, resource: jmespath.search(path, self.call_if_exists(aws, resource) or {})

    def as_finder(self, path: str = "ResponseMetadata") -> IdFinder:
        """Return an IdFinder for a type whose name determines its id."""
        return lambda aws, resource: resource.id if self.as_query(path)(aws, resource) else None

    def as_delete(
        self, *, before: Sequence[PreDeleteHook] = (), status: Query | None = None, timeout_minutes: int = 15
    ) -> DeleteFunction:
        """Return a delete that runs the `before` hooks concurrently, sends this call, and then polls `status`."""

        def delete_and_wait(aws: AwsClient, resource: Resource) -> bool:
            def read_status() -> str:
                return str((status and status(aws, resource)) or "deleted").lower()

            map_concurrently(lambda hook: hook(aws, resource), before)
            try:
                did_exist = self.delete(aws, resource)
            except AwsApiError:
                if status is None or read_status() not in (*_DELETING_STATUSES, *_DELETED_STATUSES):
                    raise
                did_exist = True
            if status:
                aws.wait_until(lambda: read_status() in _DELETED_STATUSES, "the delete to finish", timeout_minutes)
            return did_exist

        return delete_and_wait

    def as_patch_setter(self, defaults: JsonObject, *, parent_key: str = "", aliases: Mapping[str, str] = {}) -> Setter:
        """Return a setter that sends only the changed properties, renamed by `aliases` and nested under `parent_key`.

        A removed property is sent as its value in `defaults`. A default of None means that the property is required.
        """

        def apply_change(aws: AwsClient, change: PropertyChange) -> None:
            names = change.list_changed(defaults)
            values = {aliases.get(name, name): change.get_new(name, defaults[name]) for name in names}
            self(aws, change.after, **{parent_key: values} if parent_key else values)

        return Setter(defaults, apply_change, [name for name, default in defaults.items() if default is None])

    def as_put_setter(self, *names: str) -> Setter:
        """Return a setter for a call that overwrites the whole resource, and so unsets each omitted property."""
        return Setter(names, lambda aws, change: self(aws, change.after, **change.after.select_properties(names)))

    def as_creator(self, *names: str, bound_properties: Collection[str] = (), **options: Any) -> Creator:
        """Return a Creator for a type whose name determines its id. This call already reads `bound_properties`."""

        def create_resource(aws: AwsClient, resource: Resource) -> str:
            self(aws, resource, **resource.select_properties(names))
            return resource.id

        return Creator([*names, *bound_properties], create_resource, **options)

    def _build_parameters(self, resource: Resource) -> JsonObject:
        return {name: value(resource) if callable(value) else value for name, value in self._parameters.items()}


def delete_with(api_name: str, /, **parameters: Any) -> DeleteFunction:
    """Return a delete that consists of one API call."""
    return Call(api_name, **parameters).delete


def skip_delete(aws: AwsClient, resource: Resource) -> bool:
    """Do nothing. This is the DeleteFunction of a type that has no object in AWS."""
    return True


def call_for_each(list_call: Call, path: str, call: Call, parameter: str = "") -> PreDeleteHook:
    """Return a hook that sends `call` for each item at `path`, as `parameter`. The default is `path`'s last field."""

    def send_calls(aws: AwsClient, resource: Resource) -> None:
        for item in list_call.list_items(aws, resource, path):
            call.call_if_exists(aws, resource, **{parameter or path.rpartition(".")[2]: item})

    return send_calls


def ignore_errors(hook: PreDeleteHook) -> PreDeleteHook:
    """Make `hook` best-effort, such as stopping the resource. The delete itself fails if the hook was necessary."""

    def run_hook(aws: AwsClient, resource: Resource) -> None:
        with suppress(OperationError):
            hook(aws, resource)

    return run_hook


def as_setter(*names: str, required: Collection[str] = ()) -> Callable[[ChangeApplier], Setter]:
    return lambda apply: Setter(names, apply, required)


def put_or_delete(name: str, put: Call, delete: Call) -> Setter:
    """Return a setter for a property that has one call to set it and another call to remove it."""
    unset = delete.call_if_exists
    return Setter([name], lambda aws, change: (unset if change.get_new(name) is None else put)(aws, change.after))


def sync_members(name: str, add: Call, remove: Call, parameter: str) -> Setter:
    """Return a setter for a list property whose items are added and removed individually, as `parameter`."""

    def apply_change(aws: AwsClient, change: PropertyChange) -> None:
        old, new = change.get_old(name, []), change.get_new(name, [])
        for item in subtract_items(new, old):
            add(aws, change.after, **{parameter: item})
        for item in subtract_items(old, new):
            remove.call_if_exists(aws, change.after, **{parameter: item})

    return Setter([name], apply_change)


def sync_tags(tag_api: str, untag_api: str, *, encode: Callable[[Any], Any] = to_tag_list, **parameters: Any) -> Setter:
    """Return a setter for `Tags`. It preserves the tags that the template never had, such as those of other tools."""
    add, remove = Call(tag_api, **parameters), Call(untag_api, **parameters)

    def apply_change(aws: AwsClient, change: PropertyChange) -> None:
        old, new = to_tag_map(change.get_old("Tags")), to_tag_map(change.get_new("Tags"))
        if removed_keys := [key for key in old if key not in new]:
            remove(aws, change.after, TagKeys=removed_keys)
        if new:
            add(aws, change.after, Tags=encode(new))

    return Setter(["Tags"], apply_change)


def build_attachment_handler(
    list_targets: Callable[[Resource], Sequence[str]],
    write: Callable[[AwsClient, str, Resource | None], None],
    *names: str,
) -> ResourceHandler:
    """Return the handler of a setting on other resources. `write` sets it on one target, or unsets it for None."""

    def detach_from(aws: AwsClient, targets: Iterable[str]) -> bool:
        for target in targets:
            try:
                write(aws, target, None)
            except AwsApiError as error:
                if not error.is_not_found:
                    raise
        return True

    def create_attachment(aws: AwsClient, attachment: Resource) -> str:
        for target in list_targets(attachment):
            write(aws, target, attachment)
        return attachment.id

    def update_attachment(aws: AwsClient, change: PropertyChange) -> None:
        create_attachment(aws, change.after)
        detach_from(aws, subtract_items(list_targets(change.before), list_targets(change.after)))

    return ResourceHandler(
        lambda aws, attachment: detach_from(aws, list_targets(attachment)),
        [Setter(names, update_attachment)],
        Creator(names, create_attachment),
        identifier=None,
        list_targets=list_targets,
    )
