"""Rejection of a plan that separates a resource from an entry whose later deletion would destroy the resource.

A destroy guard cannot prevent that: the deletion is of another entry, and may be in another stack.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Plan, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.tools.pulumi.change_index import ChangeIndex
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.values import contains_text

_CUSTOM_DELETE_TYPES = (
    "pulumi-nodejs:dynamic",
    "pulumi-python:dynamic",
    "aws-native:cloudformation:CustomResourceEmulator",
)
"""Prefixes of the types whose deletion always runs the user's code."""
_CONTAINER_TYPES = frozenset(
    {
        "kubernetes:core/v1:Namespace",
        "azure-native:resources:ResourceGroup",
        "azure:core/resourceGroup:ResourceGroup",
        "gcp:organizations/project:Project",
    }
)
"""Types whose deletion also deletes their contents. So does that of any resource with `forceDestroy`."""

_Resources = Mapping[StackAddress, Resource]


def check_cascading_deletes(plan: Plan, index: ChangeIndex) -> Plan:
    """Reject `plan`, or make it need approval if it only separates a resource from a container that stays in use."""
    outgoing = {
        address: resource
        for address, change in index.by_source.items()
        if not change.is_duplicate and not index.ends_in(address, address.stack)
        if _is_managed(resource := index.get_resource(address))
    }
    for find_problems in (_find_deleted_with, _find_delete_handlers, _find_duplicates):
        for problem in find_problems(index, outgoing):
            raise TerminalError(Reason.CANNOT_UNDO if plan.undoes else Reason.UNSAFE_MOVE, problem)
    containers = [] if plan.undoes else _find_containers(index, outgoing)
    if not containers:
        return plan
    approval_reason = (
        f"Resources that leave are children of, or depend on, {format_list(containers)}. A deploy that deletes such a "
        "container destroys its contents. Move it too, or keep it in the program with `protect` and approve the plan."
    )
    inputs = tuple(("containerStays", address.stack.name, address.address) for address in containers)
    plan = replace(plan, approval_reason=f"{plan.approval_reason} {approval_reason}".strip())
    return plan.with_appended(approval_inputs=inputs)


def _find_containers(index: ChangeIndex, outgoing: _Resources) -> list[StackAddress]:
    """Return the unprotected containers that stay in their stack, among the parents and dependencies of `outgoing`."""
    linked_urns = {(address.stack, urn) for address, resource in outgoing.items() for urn in resource.list_links()}
    addresses = (StackAddress(stack, urn) for stack, urn in linked_urns if urn in index.states[stack].live_resources)
    remaining_addresses = (address for address in addresses if index.ends_in(address, address.stack))
    return sorted(address for address in remaining_addresses if _is_cascading_container(index.get_resource(address)))


def _find_deleted_with(index: ChangeIndex, outgoing: _Resources) -> Iterator[str]:
    for address, resource in outgoing.items():
        if resource.deleted_with:
            container_destination = index.get_destination(StackAddress(address.stack, resource.deleted_with))
            destination = index.get_destination(address)
            if container_destination and not (destination and destination.stack == container_destination.stack):
                yield (
                    f"{address} has `deletedWith` {resource.deleted_with}, so a deploy of "
                    f"{container_destination.stack} that deletes or replaces that resource would destroy it. Move or "
                    "forget the two together, or remove `deletedWith` from the program and run `pulumi up` first."
                )


def _find_delete_handlers(index: ChangeIndex, outgoing: _Resources) -> Iterator[str]:
    children = {(address.stack, resource.parent): address.address for address, resource in outgoing.items()}
    for stack in sorted({address.stack for address in outgoing}):
        for handler in filter(_has_delete_handler, index.states[stack].live_resources.values()):
            if not index.ends_in(StackAddress(stack, handler.urn), stack):
                continue
            for urn in filter(None, (children.get((stack, handler.urn)), *handler.list_dependencies())):
                if StackAddress(stack, urn) in outgoing:
                    yield (
                        f"{handler.urn} stays in {stack} and runs the program's own code when it is deleted. That code "
                        f"could destroy or empty its child or dependency {urn}. Move or forget the two together, or "
                        "remove the link or the delete code from the program and run `pulumi up` first."
                    )


def _find_duplicates(index: ChangeIndex, outgoing: _Resources) -> Iterator[str]:
    """Allow `forget` of one of two live entries, which is the repair, unless the remaining entry awaits deletion."""
    by_id = defaultdict(list)
    for address, resource in outgoing.items():
        if index.states[address.stack].is_distinctive(resource.identity):
            by_id[address.stack, _get_base_type(resource), resource.id].append(address)
    for stack in sorted({stack for stack, _, _ in by_id}):
        for duplicate in index.states[stack].resources:
            addresses = by_id.get((stack, _get_base_type(duplicate), duplicate.id))
            if not addresses or not (duplicate.delete or index.ends_in(StackAddress(stack, duplicate.urn), stack)):
                continue
            for address in addresses if _is_destroyed_on_delete(duplicate) else ():
                is_unsafe = duplicate.delete or index.get_destination(address)
                if is_unsafe and _is_same_object(outgoing[address], duplicate):
                    hint = "Remove it with `pulumi state delete`" if duplicate.delete else "Add it to `forget`"
                    yield (
                        f"{duplicate.urn} stays in {stack} and tracks the same object as {address.address} "
                        f"({duplicate.identity}), so its deletion would destroy that object. {hint}."
                    )


def _is_managed(resource: Resource) -> bool:
    return resource.custom and not (resource.external or resource.is_provider)


def _is_destroyed_on_delete(resource: Resource) -> bool:
    return _is_managed(resource) and not resource.retain_on_delete


def _is_cascading_container(resource: Resource) -> bool:
    if resource.has_user_protect or not _is_destroyed_on_delete(resource):
        return False
    if resource.type in _CONTAINER_TYPES:
        return True
    return contains_text(resource.raw, "forceDestroy") and _get_property(resource, "inputs", "forceDestroy") is True


def _has_delete_handler(resource: Resource) -> bool:
    hooks = resource.resource_hooks or {}
    if hooks.get("BeforeDelete") or hooks.get("AfterDelete"):
        return True
    if resource.type.startswith("command:"):
        return _is_destroyed_on_delete(resource) and _get_property(resource, "inputs", "delete") is not None
    if resource.type == "aws:lambda/invocation:Invocation":
        return _is_destroyed_on_delete(resource) and _get_property(resource, "inputs", "lifecycleScope") == "CRUD"
    return resource.type.startswith(_CUSTOM_DELETE_TYPES) and _is_destroyed_on_delete(resource)


def _get_base_type(resource: Resource) -> str:
    """Return `Bucket` for `aws:s3/bucket:Bucket`, `aws:s3/bucketV2:BucketV2` and `aws-native:s3:Bucket`."""
    return resource.type.rpartition(":")[2].removesuffix("V2")


def _is_same_object(first: Resource, second: Resource) -> bool:
    """Compare two entries with one id. An id can recur in each region or cluster, so it does not decide alone."""
    first_arn, second_arn = (_get_property(resource, "outputs", "arn") for resource in (first, second))
    if first_arn and second_arn:
        return first_arn == second_arn
    has_same_outputs = first.decode_document().get("outputs") == second.decode_document().get("outputs")
    return has_same_outputs and (first.type, first.provider) == (second.type, second.provider)


def _get_property(resource: Resource, section: str, name: str) -> object:
    properties = resource.decode_document().get(section)
    return properties.get(name) if isinstance(properties, dict) else None
