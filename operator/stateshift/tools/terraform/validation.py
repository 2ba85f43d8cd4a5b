"""Checks a plan for exposed secrets, mismatched providers, removed dependencies and objects that stay behind."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, Plan, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.detect.compare import get_at_path, iter_leaves
from stateshift.tools.terraform.addresses import Address, ProviderAddress, decode_address, decode_provider
from stateshift.tools.terraform.dependencies import DependencyMapper
from stateshift.tools.terraform.resources import ResourceEntry
from stateshift.tools.terraform.state import TerraformState


class _Container(NamedTuple):
    """A resource type whose deletion also deletes the objects inside it."""

    name_attribute: str
    child_type_prefixes: tuple[str, ...]
    child_paths: tuple[tuple[str | int, ...], ...]
    """The attributes in which a child holds the value of `name_attribute`."""


_NAMESPACE = _Container("id", ("kubernetes_", "helm_release"), (("metadata", 0, "namespace"), ("namespace",)))
_CONTAINERS = {
    "aws_route53_zone": _Container("zone_id", ("aws_route53_record",), (("zone_id",),)),
    "aws_s3_bucket": _Container("id", ("aws_s3_object", "aws_s3_bucket_object"), (("bucket",),)),
    "azurerm_resource_group": _Container("name", ("azurerm_",), (("resource_group_name",),)),
    "google_project": _Container("project_id", ("google_",), (("project",),)),
    "google_sql_database_instance": _Container("name", ("google_sql_",), (("instance",),)),
    "google_storage_bucket": _Container("name", ("google_storage_bucket_object",), (("bucket",),)),
    "kubernetes_namespace": _NAMESPACE,
    "kubernetes_namespace_v1": _NAMESPACE,
}
_PROVISIONER_TYPES = frozenset({"null_resource", "terraform_data"})

_DUPLICATE_RISK = "If both entries track one object, deleting either destroys it. Add the entry that stays to `forget`."
_CONTAINER_RISK = (
    "Deleting or replacing it can delete the contents that leave. "
    "Move it with them, or keep it in the code with `prevent_destroy`."
)
_PROVISIONER_RISK = (
    "If it has a `when = destroy` provisioner, replacing or destroying it runs that against the object that leaves. "
    "Move it too, or add it to `forget`."
)


def validate_plan(plan: Plan, states: Mapping[Stack, TerraformState]) -> Plan:
    warnings: dict[str, None] = {}
    departures: dict[Stack, list[Change]] = defaultdict(list)
    for change in plan.changes:
        if change.before and (change.after is None or change.is_cross_stack):
            departures[change.before.stack].append(change)
        if change.before and change.after and not change.is_duplicate and not plan.undoes:
            source, destination = states[change.before.stack], states[change.after.stack]
            provider = source.require_instance(change.before.address).provider
            if change.is_cross_stack and destination.version:
                _require_compatible_states(change, provider, source, destination)
            warnings |= dict.fromkeys(_list_provider_warnings(change, provider, destination))
    sources = sorted({change.before.stack for change in plan.changes if change.before})
    mappers = (DependencyMapper(stack, states[stack], plan) for stack in sources)
    removed = dict.fromkeys(dependency for mapper in mappers for dependency in mapper.list_removed_dependencies())
    plan = plan.with_appended(removed_dependencies=tuple(removed), warnings=tuple(warnings))
    for stack, changes in sorted(departures.items()):
        plan = _HazardFinder(stack, states[stack], changes).add_hazards(plan)
    return plan


def _require_compatible_states(
    change: Change, provider: ProviderAddress, source: TerraformState, destination: TerraformState
) -> None:
    stack = change.destination.stack
    if source.envelope and not destination.envelope:
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"{change.before} is in an encrypted state, and {stack} is not encrypted, so its secrets would be "
            "written in plaintext. Enable encryption there and apply once.",
        )
    if provider.key and not (destination.is_opentofu or any(map(_has_provider_key, destination.providers))):
        raise TerminalError(
            Reason.UNSAFE_MOVE,
            f"{change.before} uses a provider with `for_each`, and {stack} appears to be written by Terraform, which "
            "would silently drop the object. If OpenTofu runs that stack, apply a change with `tofu` first.",
        )


def _has_provider_key(text: str) -> bool:
    provider = decode_provider(text)
    return bool(provider and provider.key)


def _list_provider_warnings(change: Change, provider: ProviderAddress, destination: TerraformState) -> Iterator[str]:
    if "provider" in change.attribute_changes:
        return
    module = decode_address(change.destination.address).config.module
    if module[: len(provider.module)] != provider.module:
        yield (
            f"Objects leave the module that configures {provider.configuration}. Their new provider in "
            f"{change.destination.stack} must reach the same account and region."
        )
    elif change.is_cross_stack and provider.alias and str(provider) not in destination.providers:
        yield (
            f"Nothing in {change.destination.stack} uses {provider.configuration} yet. Its code must give the objects "
            "a provider that reaches the same account and region."
        )


class _HazardFinder:
    """Finds the objects that stay in a state and whose deletion can destroy an object that leaves it.

    No destroy guard blocks that, because Terraform plans no change to the object that left.
    """

    def __init__(self, stack: Stack, state: TerraformState, departures: Sequence[Change]) -> None:
        self._stack = stack
        self._state = state
        self._departures = {decode_address(change.source.address): change for change in departures}
        self._departures_by_id: dict[str, list[Address]] = defaultdict(list)
        for address, change in self._departures.items():
            if change.identity.id and state.is_distinctive(change.identity):
                self._departures_by_id[change.identity.id].append(address)

    def add_hazards(self, plan: Plan) -> Plan:
        """Refuse an exact duplicate, and require approval for the other hazards. An undo only warns about those.

        The state does not show whether the code deletes a container, or has a destroy provisioner. Entries with one
        id and different attributes can be different objects, such as two `helm_release` in different namespaces.
        """
        duplicates = self._find_duplicates()
        for address, (original,) in duplicates.items():
            if self._state.get_fingerprint(str(address)) == self._state.get_fingerprint(str(original)):
                raise TerminalError(
                    Reason.CANNOT_UNDO if plan.undoes else Reason.UNSAFE_MOVE,
                    f"{address} would stay in {self._stack} and tracks the same object as {original}, which moves "
                    f"out. Deleting either entry destroys the object. Add {address} to `forget`"
                    f"{' in a new StateRefactor, and apply that first' if plan.undoes else ''}.",
                )
        for kind, hazards, relation, risk in (
            ("duplicateStays", duplicates, "has the type, id and provider of", _DUPLICATE_RISK),
            ("containerStays", self._find_containers(), "contains", _CONTAINER_RISK),
            ("provisionerStays", self._find_provisioners(plan), "holds the id of", _PROVISIONER_RISK),
        ):
            items = (f"{address} ({relation} {format_list(departures, 2)})" for address, departures in hazards.items())
            message = f"{format_list(items)} stays in {self._stack}. {risk}"
            if hazards and plan.undoes:
                plan = plan.with_appended(warnings=(message,))
            elif hazards:
                inputs = tuple(sorted((kind, str(self._stack), str(address)) for address in hazards))
                plan = replace(plan, approval_reason=f"{plan.approval_reason} {message}".strip())
                plan = plan.with_appended(approval_inputs=inputs)
        return plan

    def _find_duplicates(self) -> dict[Address, list[Address]]:
        """Check only moves, because forgetting one of two entries resolves a duplicate."""
        moved_addresses = {
            (change.identity, instance.provider): address
            for address, change in self._departures.items()
            if change.after and (instance := self._state.get_instance(address))
        }
        duplicates = {}
        for block, entry in self._list_entries({identity.type for identity, _ in moved_addresses}):
            if block in self._departures or self._departures_by_id.keys().isdisjoint(entry.list_ids()):
                continue
            for address in self._list_remaining(block, entry):
                instance, identity = self._state.get_instance(address), self._state.get_identity(str(address))
                original = instance and identity and moved_addresses.get((identity, instance.provider))
                if original and identity and identity.id in self._departures_by_id:
                    duplicates[address] = [original]
        return duplicates

    def _find_containers(self) -> dict[Address, list[Address]]:
        containers: dict[_Container, dict[str, Address]] = defaultdict(dict)
        for block, entry in self._list_entries(_CONTAINERS):
            container = _CONTAINERS[entry.header.type]
            for address in self._list_remaining(block, entry):
                if isinstance(name := get_at_path(self._decode_attributes(address), (container.name_attribute,)), str):
                    containers[container][name] = address
        children: dict[Address, list[Address]] = defaultdict(list)
        for container, addresses_by_name in containers.items():
            for address, change in self._departures.items():
                if change.identity.type.startswith(container.child_type_prefixes) and not address.is_data:
                    attributes = self._decode_attributes(address)
                    for name in (get_at_path(attributes, path) for path in container.child_paths):
                        if isinstance(name, str) and name in addresses_by_name:
                            children[addresses_by_name[name]].append(address)
        return children

    def _find_provisioners(self, plan: Plan) -> dict[Address, list[Address]]:
        dependents = {
            edge.dependent.address for edge in plan.removed_dependencies if edge.dependent.stack == self._stack
        }
        provisioners = {}
        for address in map(decode_address, sorted(dependents)):
            if address.resource and address.resource.type in _PROVISIONER_TYPES and address not in self._departures:
                values = (value for _, value in iter_leaves(self._decode_attributes(address)) if isinstance(value, str))
                if targets := {target for value in values for target in self._departures_by_id.get(value, ())}:
                    provisioners[address] = sorted(targets, key=str)
        return provisioners

    def _list_entries(self, types: Collection[str]) -> Iterator[tuple[Address, ResourceEntry]]:
        entries = self._state.entries.items()
        return ((block, entry) for block, entry in entries if entry.header.type in types and not block.is_data)

    def _list_remaining(self, block: Address, entry: ResourceEntry) -> Iterator[Address]:
        return (address for key in entry.list_keys() if (address := block._replace(key=key)) not in self._departures)

    def _decode_attributes(self, address: Address) -> object:
        instance = self._state.get_instance(address)
        return instance.decode_attributes(self._state.location) if instance else None
