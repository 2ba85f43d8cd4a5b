"""Assignment of an existing or a copied provider to each resource that a move separates from its provider."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject
from stateshift.core.text import format_list
from stateshift.tools.pulumi.change_index import COPY_OF, PARENT, PROVIDER, ChangeIndex, with_attribute_change
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import Urn, is_default_provider, split_provider_reference
from stateshift.tools.pulumi.values import SECRET_SIGNATURE, contains_text, normalize_value

_VERSION_SPECIFIC_INPUT = re.compile(r"version$|pluginDownloadURL$|__|skip[A-Z]")
"""Provider inputs that select the plugin, or whose defaults its releases change. None selects an account or region."""


class _Provider(NamedTuple):
    source_stack: Stack
    resource: Resource


class ProviderAssigner:
    def __init__(self, index: ChangeIndex) -> None:
        self._index = index
        moves = [change for change in index.by_source.values() if change.is_cross_stack]
        self._stacks = {address.stack for change in moves for address in (change.source, change.destination)}
        self._by_destination: dict[Stack, dict[str, _Provider]] = defaultdict(dict)
        self._urns_by_identity: dict[tuple[Stack, ResourceIdentity], list[str]] = defaultdict(list)
        self._default_urns_by_type: dict[tuple[Stack, str], list[str]] = defaultdict(list)
        self._replacements: dict[tuple[StackAddress, Stack], str] = {}
        for source, resource, destination in index.iterate_retained(self._stacks):
            if resource.is_provider:
                self._register_provider(_Provider(source.stack, resource), destination)

    def assign_providers(self) -> None:
        """Add to the index each provider copy, and the new `provider` of each resource that needs one."""
        for source, resource, destination in self._index.iterate_retained(self._stacks):
            change = self._index.get_change(source)
            if resource.provider and not self._can_restore_provider(change, resource):
                reference = self._get_replacement(source.stack, resource.provider, destination.stack)
                values = (resource.provider, reference) if reference else None
                self._index.put_change(with_attribute_change(change, PROVIDER, values))

    def list_warnings(self) -> Iterator[str]:
        for (provider, stack), reference in self._replacements.items():
            if provider.stack == stack:
                yield (
                    f"{provider.address} moves with its parent, but resources that stay in {stack} use it. They will "
                    f"use {split_provider_reference(reference)[0]}: declare that provider, with the same settings."
                )

    def _register_provider(self, provider: _Provider, destination: StackAddress) -> None:
        self._by_destination[destination.stack][destination.address] = provider
        self._urns_by_identity[destination.stack, provider.resource.identity].append(destination.address)
        if is_default_provider(destination.address):
            self._default_urns_by_type[destination.stack, provider.resource.type].append(destination.address)

    def _can_restore_provider(self, change: Change, resource: Resource) -> bool:
        """Return whether `change`, in an undo, can give `resource` the provider that it had before the run."""
        current, prior = change.attribute_changes.get(PROVIDER, (None, None))
        urn, provider_id = split_provider_reference(prior or "")
        provider = self._by_destination[change.destination.stack].get(urn)
        return current == resource.provider and provider is not None and provider.resource.id == provider_id

    def _get_replacement(self, source_stack: Stack, reference: str, stack: Stack) -> str | None:
        """Return None if the provider also ends in `stack`, or is missing, which the integrity check rejects."""
        urn, provider_id = split_provider_reference(reference)
        address, provider = StackAddress(source_stack, urn), self._index.states[source_stack].live_resources.get(urn)
        is_forgotten = self._index.get_destination(address) is None and source_stack == stack
        if provider is None or provider.id != provider_id or is_forgotten or self._index.ends_in(address, stack):
            return None
        if (address, stack) not in self._replacements:
            self._replacements[address, stack] = self._reuse_or_copy_provider(_Provider(source_stack, provider), stack)
        return self._replacements[address, stack]

    def _reuse_or_copy_provider(self, provider: _Provider, stack: Stack) -> str:
        resource, existing_providers = provider.resource, self._by_destination[stack]
        root_urn = self._index.states[stack].root_urn
        urn = str(Urn.parse(resource.urn).with_parent(root_urn))
        address, same_id_urns = StackAddress(stack, urn), self._urns_by_identity[stack, resource.identity]
        if is_default_provider(urn) and provider.source_stack != stack:
            # The next update gives each resource the default provider of the destination's own SDK version.
            for default_urn in self._default_urns_by_type[stack, resource.type]:
                if default_urn not in (urn, *same_id_urns):
                    self._require_same_inputs(provider, StackAddress(stack, default_urn), _VERSION_SPECIFIC_INPUT)
        if same_id_urns:
            return f"{urn if urn in same_id_urns else same_id_urns[0]}::{resource.id}"
        if urn in existing_providers:
            self._require_same_inputs(provider, address)
        else:
            self._register_provider(provider, address)
            attributes = {COPY_OF: (None, resource.urn), **({PARENT: (None, str(root_urn))} if resource.parent else {})}
            self._index.put_change(Change(None, address, resource.identity, attribute_changes=attributes))
        return f"{urn}::{existing_providers[urn].resource.id}"

    def _require_same_inputs(
        self, expected: _Provider, address: StackAddress, ignored_inputs: re.Pattern[str] | None = None
    ) -> None:
        actual = self._by_destination[address.stack][address.address]
        expected_inputs, actual_inputs = self._get_inputs(expected), self._get_inputs(actual)
        differing_keys = sorted(
            key
            for key in expected_inputs.keys() | actual_inputs.keys()
            if expected_inputs.get(key) != actual_inputs.get(key) and not (ignored_inputs and ignored_inputs.match(key))
        )
        if differing_keys:
            missing_key_reason = self._get_missing_key_reason(expected) or self._get_missing_key_reason(actual)
            alternative = "use an explicit provider" if is_default_provider(address.address) else "rename one of them"
            raise TerminalError(
                Reason.DESTINATION_OCCUPIED,
                f"{address.stack} needs the provider {expected.resource.urn}, but its own {address.address} is "
                f"configured differently, in {format_list(differing_keys)}. With another account or region, the next "
                f"update replaces the moved resources. Configure both identically, or {alternative} first."
                + (f" Their secrets could not be compared. {missing_key_reason}" if missing_key_reason else ""),
            )

    def _get_inputs(self, provider: _Provider) -> JsonObject:
        inputs = provider.resource.decode_document().get("inputs") or {}
        if not isinstance(inputs, dict):
            raise CorruptStateError(provider.resource.urn, "its `inputs` is not an object")
        return dict(normalize_value(inputs, self._index.states[provider.source_stack].secrets, provider.resource.urn))

    def _get_missing_key_reason(self, provider: _Provider) -> str:
        has_secret = contains_text(provider.resource.raw, SECRET_SIGNATURE)
        return self._index.states[provider.source_stack].secrets.missing_key_reason if has_secret else ""
