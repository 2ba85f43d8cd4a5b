"""Routes each operation on a resource to its type's handler or to Cloud Control, for both planning and applying.

Each `require_*` function raises OperationError if neither supports the operation.
"""

import re
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from stateshift.core.changes import hash_sensitive_id
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers import HANDLERS, cloud_control
from stateshift.tools.cdkd.rollback.providers.handler import Creator, IdFinder, PropertyChange, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, list_changed_keys

MALFORMED_RECORD_ERRORS = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""The exceptions that a handler raises if a record does not match the schema of its type."""

_NULL_HANDLER = ResourceHandler(identifier=None)
_MAX_CLOCK_SKEW_SECONDS = 60


def require_deletable(resource: Resource) -> None:
    _require_supported(resource)
    if not (_get_sdk_handler(resource).delete or _get_identifier(resource)):
        raise OperationError("This release cannot delete a resource of this type.")


def require_updatable(before: Resource, after: Resource, *, is_failed: bool) -> None:
    _require_supported(before)
    if (names := _list_unsettable_properties(before, after, is_failed)) and not _get_identifier(before):
        raise OperationError(f"This release cannot restore the property {format_list(names)}.")


def require_creatable(resource: Resource) -> None:
    _require_supported(resource)
    if not (_get_creator(resource) or _get_identifier(resource)):
        names = _list_uncreatable_properties(resource) if _get_sdk_handler(resource).creator else None
        suffix = f" with the property {format_list(names)}" if names else ""
        raise OperationError(f"This release cannot create a resource of this type{suffix}.")


def can_snapshot(resource: Resource, *, is_replacement: bool = False) -> bool:
    has_separate_call = _get_handler(resource).create_snapshot and not is_replacement
    return bool(_get_sdk_handler(resource).delete_with_snapshot or has_separate_call)


def can_adopt_existing(resource_type: str) -> bool:
    return HANDLERS.get(resource_type, _NULL_HANDLER).can_adopt_existing


def can_check_existence(resource: Resource) -> bool:
    """Return whether a False result of `is_present` is reliable."""
    has_sdk_lookup = _get_id_finder(resource) or _get_sdk_handler(resource).get_creation_time
    return resource.provisioned_by == "cc-api" or bool(has_sdk_lookup)


def has_creation_time(resource: Resource) -> bool:
    return _get_handler(resource).get_creation_time is not None


def has_idempotent_create(resource: Resource) -> bool:
    """Return whether a second `create_resource` with the same idempotency token has no further effect."""
    creator = _get_creator(resource)
    return creator is None or creator.find_id is None


def is_stateful(resource: Resource) -> bool:
    return _get_handler(resource).is_stateful


def is_attachment(resource: Resource) -> bool:
    """Return whether `resource` is a setting on other resources, such as a policy. Two records can overlap."""
    return _get_sdk_handler(resource).list_targets is not None


def is_versioned(resource: Resource) -> bool:
    return bool((creator := _get_creator(resource)) and creator.is_versioned)


def uses_inferred_identifier(resource: Resource) -> bool:
    """Return whether the delete uses an identifier that cdkd never used, so that a not-found error proves nothing."""
    return resource.provisioned_by != "cc-api" and _get_sdk_handler(resource).delete is None


def list_claims(resource: Resource) -> list[str]:
    """Return keys for the AWS objects that `resource` manages, or none if the type's id does not identify an object."""
    handler = _get_handler(resource)
    get_key = handler.get_identity_key or _get_identifier
    with suppress(*MALFORMED_RECORD_ERRORS):
        keys = handler.list_targets(resource) if handler.list_targets else [get_key(resource)]
        return [f"{resource.type} {key}" for key in keys if key]
    return []


def format_id(resource: Resource) -> str:
    """Return the physical id for use in a message. An id that is a secret is hashed."""
    return hash_sensitive_id(resource.id) if resource.id and _get_handler(resource).has_secret_id else resource.id


def format_snapshot_name(resource: Resource, snapshot_time: datetime) -> str:
    """Return a name in cdkd's format. `snapshot_time` is the run's commit time, so a resumed run gets the same name."""
    base = re.sub(r"[^a-z0-9]+", "-", resource.id.lower()).strip("-")
    base, suffix = base if base[:1].isalpha() else f"r{base}", f"-final-{snapshot_time:%Y%m%d-%H%M%S}"
    max_length = 50 if "::ElastiCache::" in resource.type else 255
    return base[: max_length - len(suffix)].rstrip("-") + suffix


def find_id_by_name(aws: AwsClient, old: Resource) -> str | None:
    """Return the id of the resource that currently has the name of `old`."""
    if creator := _get_creator(old):
        return creator.find_id(aws, _with_name(old)) if creator.find_id else None
    return old.id if cloud_control.read_resource(aws, old.type, _get_identifier(old)) is not None else None


def is_present(aws: AwsClient, resource: Resource) -> bool:
    if find_id := _get_id_finder(resource):
        return find_id(aws, _with_name(resource)) == resource.id
    if get_creation_time := _get_sdk_handler(resource).get_creation_time:
        return bool(get_creation_time(aws, resource))
    if is_attachment(resource):
        return False  # Writing an attachment again has the same result as finding it.
    if not _get_identifier(resource):
        raise OperationError("This release cannot check whether the old resource still exists.")
    return cloud_control.read_resource(aws, resource.type, _get_identifier(resource)) is not None


def is_created_after(aws: AwsClient, resource: Resource, timestamp_millis: float) -> bool:
    return _read_creation_timestamp(aws, resource) > timestamp_millis / 1000 + _MAX_CLOCK_SKEW_SECONDS


def is_created_before(aws: AwsClient, resource: Resource, timestamp_millis: float) -> bool:
    return 0 < _read_creation_timestamp(aws, resource) < timestamp_millis / 1000


def delete_resource(aws: AwsClient, resource: Resource, snapshot_time: datetime | None = None) -> bool:
    """Delete `resource`, after a final snapshot if `snapshot_time` is set. Return False if it did not exist."""
    handler = _get_sdk_handler(resource)
    if snapshot_time:
        snapshot_name = format_snapshot_name(resource, snapshot_time)
        if handler.delete_with_snapshot:
            return handler.delete_with_snapshot(aws, resource, snapshot_name)
        create_snapshot = _get_handler(resource).create_snapshot
        assert create_snapshot, "the planner refuses a snapshot that cannot be taken"
        create_snapshot(aws, resource, snapshot_name)
    if handler.delete:
        return handler.delete(aws, resource)
    return cloud_control.delete_resource(aws, resource.type, _get_identifier(resource))


def update_resource(aws: AwsClient, before: Resource, after: Resource, *, is_failed: bool) -> None:
    """Give `before` the properties of `after`. `is_failed` means that the deploy's update did not complete."""
    change = PropertyChange(before, replace(after, id=before.id, attributes=before.attributes | after.attributes))
    if _list_unsettable_properties(before, after, is_failed):
        cloud_control.update_resource(aws, change, _get_identifier(before), is_failed=is_failed)
    else:
        _apply_setters(aws, _get_sdk_handler(before), change)


def create_resource(aws: AwsClient, old: Resource) -> str:
    """Re-create `old` under its previous name and return the new id. The caller must then call `configure_resource`."""
    if creator := _get_creator(old):
        return creator.create(aws, _with_name(old))
    identifier = cloud_control.create_resource(aws, _with_name(old))
    return old.id if identifier == _get_identifier(old) else identifier


def configure_resource(aws: AwsClient, old: Resource, new_id: str) -> Resource:
    """Apply the properties of `old` that `create_resource` did not set, and return the new state record."""
    fields: JsonObject = {"physicalId": new_id, "observedProperties": None}
    if creator := _get_creator(old):
        created_resource = replace(_with_name(old), id=new_id)
        new_attributes = creator.read_attributes(aws, created_resource) if creator.read_attributes else {}
        desired = replace(created_resource, attributes=old.attributes | new_attributes)
        current = replace(desired, properties=desired.select_properties(creator.properties))
        _apply_setters(aws, _get_sdk_handler(old), PropertyChange(current, desired))
    else:
        model = cloud_control.read_resource(aws, old.type, _get_identifier(old) if new_id == old.id else new_id) or {}
        # Copy only the attributes that the record had, because the model can contain a resolved secret.
        new_attributes = {name: model[name] for name in old.attributes if name in model and name not in old.properties}
        if new_id != old.id and old.provisioned_by != "cc-api":
            fields["provisionedBy"] = "cc-api"  # The physical id is now a Cloud Control identifier.
    attributes = {name: new_id if value == old.id else value for name, value in old.attributes.items()} | new_attributes
    return old.with_fields(**fields, **{"attributes": attributes} if attributes else {})


def _get_handler(resource: Resource) -> ResourceHandler:
    return HANDLERS.get(resource.type, _NULL_HANDLER)


def _get_sdk_handler(resource: Resource) -> ResourceHandler:
    """Return no handler for a `cc-api` record, because the service's own API may not accept its physical id."""
    return _NULL_HANDLER if resource.provisioned_by == "cc-api" else _get_handler(resource)


def _get_identifier(resource: Resource) -> str:
    """Return the Cloud Control identifier, or an empty string if Cloud Control cannot be used."""
    if resource.provisioned_by == "cc-api":
        return resource.id
    getter = _get_handler(resource).identifier
    with suppress(*MALFORMED_RECORD_ERRORS):
        return str(getter(resource) or "") if getter else ""
    return ""


def _get_creator(resource: Resource) -> Creator | None:
    return None if _list_uncreatable_properties(resource) else _get_sdk_handler(resource).creator


def _get_id_finder(resource: Resource) -> IdFinder | None:
    """Return None for a versioned type, whose finder returns only the newest version."""
    creator = _get_sdk_handler(resource).creator
    return creator.find_id if creator and not creator.is_versioned else None


def _require_supported(resource: Resource) -> None:
    if resource.type.startswith("Custom::") or resource.type == "AWS::CloudFormation::CustomResource":
        raise OperationError("Only `cdkd rollback` can invoke the handler of a custom resource.")
    if resource.type == "AWS::CloudFormation::Stack":
        raise OperationError("Only `cdkd rollback` can roll back a nested stack.")
    if resource.provisioned_by not in (None, "sdk", "cc-api"):
        raise OperationError("The record's `provisionedBy` is neither `sdk` nor `cc-api`.")
    if not resource.id:
        raise OperationError("The state record has no physical id.")


def _with_name(resource: Resource) -> Resource:
    """Return `resource` with its name property set, from the physical id if the name was generated."""
    name_property = _get_handler(resource).name_property
    if name_property is None or resource.properties.get(name_property[0]) is not None:
        return resource
    return replace(resource, properties=resource.properties | {name_property[0]: name_property[1](resource)})


def _read_creation_timestamp(aws: AwsClient, resource: Resource) -> float:
    """Return a Unix timestamp, or 0 if AWS does not report one."""
    get_creation_time = _get_handler(resource).get_creation_time
    created_at = get_creation_time(aws, resource) if get_creation_time else None
    return created_at.timestamp() if isinstance(created_at, datetime) else float(created_at or 0)


def _list_unsettable_properties(before: Resource, after: Resource, is_failed: bool) -> list[str]:
    handler = _get_sdk_handler(before)
    # A failed change of an immutable property was a replacement that did not happen, so it needs no revert.
    supported_names = handler.settable_properties | (handler.immutable_properties if is_failed else set())
    required_names = {name for setter in handler.setters for name in setter.required}
    supported_names -= {name for name in required_names if after.properties.get(name) is None}
    return [name for name in list_changed_keys(before.properties, after.properties) if name not in supported_names]


def _list_uncreatable_properties(resource: Resource) -> list[str]:
    handler = _get_sdk_handler(resource)
    creator_properties = handler.creator.properties if handler.creator else ()
    supported_properties = handler.settable_properties.union(handler.immutable_properties, creator_properties)
    return [name for name in list_changed_keys({}, resource.properties) if name not in supported_properties]


def _apply_setters(aws: AwsClient, handler: ResourceHandler, change: PropertyChange) -> None:
    for setter in handler.setters:
        if change.list_changed(setter.properties):
            setter.apply(aws, change)
