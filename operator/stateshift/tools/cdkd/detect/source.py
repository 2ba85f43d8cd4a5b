"""The `MatchSource` that compares new templates with cdkd's state."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cache
from typing import Any

from stateshift.core.changes import ResourceIdentity, StackAddress
from stateshift.core.json_codec import JsonObject
from stateshift.detect.compare import Comparison, UnknownValue
from stateshift.detect.result import DestroyAction, DestructiveChange
from stateshift.detect.source import Matches, MatchLookup, MatchSource
from stateshift.tools.cdkd.detect.intrinsics import App, Record, build_comparable, decode_record, resolve_reference
from stateshift.tools.cdkd.detect.unknown_values import PartialString, Reference, UnmatchedValue
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import CDK_METADATA, NESTED_STACK, States, is_custom_resource

_SNAPSHOT_SUFFIXES = ("Version", "Deployment", "::WaitCondition", "::WaitConditionHandle")
"""Suffixes of the types that capture other resources when created. Successive snapshots have equal properties."""
_SELF_CONTAINED_TYPES = ("AWS::Lambda::LayerVersion", "AWS::AppConfig::HostedConfigurationVersion")
"""Versions whose content is in their own properties."""
_DELETION_POLICIES = {
    "Retain": (DestroyAction.ABANDONED, ", so it would stay in AWS, untracked"),
    "RetainExceptOnCreate": (DestroyAction.ABANDONED, ", so it would stay in AWS"),
    "Snapshot": (DestroyAction.DELETED, ", so a snapshot would be taken first"),
    "Delete": (DestroyAction.DELETED, ""),
}
_GUARD_NOTE = (
    "A run moved it to this id, which the code does not declare, so its destroy guard would leave it in AWS, "
    "untracked. Deploy the code that has this id, move the resource again, or undo the run."
)


class TemplateSource(MatchSource):
    def __init__(self, app: App, states: States, explicit: Matches, forgotten: Collection[StackAddress] = ()) -> None:
        """`explicit` has the matches that the user specified. The `forgotten` records count as absent."""
        self.app = app
        self.states = states
        self.get_record = cache(self._read_record)
        self._get_dependencies = cache(self._find_dependencies)
        self._get_transitive_dependencies = cache(self._find_transitive_dependencies)
        self._get_value_index = cache(self._index_by_value)
        excluded_olds = {*explicit.values(), *forgotten}
        recorded = (StackAddress(stack, logical_id) for stack in app.scopes for logical_id in states[stack].records)
        olds = _assign_kinds({old: self.get_record(old).resource_type for old in recorded if old not in excluded_olds})
        news = _assign_kinds({new: app.get_resource(new).type for new in app.list_addresses()})
        known_matches = {new: explicit.get(new, new) for new in news if new in explicit or new in olds}
        removed = {old: kind for old, kind in olds.items() if old not in news}
        super().__init__(removed, {new: kind for new, kind in news.items() if new not in known_matches}, known_matches)

    def get_identity(self, old: StackAddress) -> ResourceIdentity:
        record = self.get_record(old)
        return ResourceIdentity(record.resource_type, record.physical_id or None)

    def get_recorded_value(self, old: StackAddress) -> JsonObject:
        record = self.get_record(old)
        policies = record.deletion_policy, record.update_replace_policy
        return build_comparable(record.resource_type, record.properties, *policies)

    def evaluate_declaration(self, new: StackAddress, get_match: MatchLookup) -> JsonObject:
        def get_value(reference: Reference) -> Any:
            target, attribute = reference
            if target in self.added:
                if old := get_match(target):
                    return resolve_reference(self.get_record(old), attribute)
                return UnmatchedValue(reference=reference, equality_key=(self.added[target], attribute))
            if target in self.known:
                return self.resolve_known_reference(reference)
            return UnknownValue(f"{target.address}, which is not deployed")

        return self.app.resolve_resource(new, get_value)

    def resolve_known_reference(self, reference: Reference) -> Any:
        return resolve_reference(self.get_record(self.known[reference.target]), reference.attribute)

    def get_substitutions(
        self, unknown: UnknownValue, recorded: Any
    ) -> Iterator[tuple[StackAddress, Collection[StackAddress]]]:
        if not isinstance(recorded, str):
            return
        parts = unknown.match_unknowns(recorded) if isinstance(unknown, PartialString) else [(unknown, recorded, True)]
        for part, text, is_exact in parts:
            if isinstance(part, UnmatchedValue) and part.reference:
                index = self._get_value_index(self.added[part.reference.target], part.reference.attribute)
                values = [text] if is_exact else [value for value in index if value and value in text]
                olds = [old for value in values for old in index.get(value, ())]
                if olds or None not in index:
                    yield part.reference.target, [*olds, *index.get(None, ())]

    def get_parents(self, new: StackAddress) -> Collection[StackAddress]:
        if self._may_capture_dependencies(new):
            return [address for address in self._get_transitive_dependencies(new) if address in self.added]
        return super().get_parents(new)

    def compare_pair(self, new: StackAddress, old: StackAddress, matches: Matches) -> Comparison:
        comparison = self.compare_fields(new, old, matches)
        comparison.rejection_reason = self._explain_immovable(new, old) or self._explain_new_snapshot(new, old, matches)
        return comparison

    def compare_fields(self, new: StackAddress, old: StackAddress, matches: Matches) -> Comparison:
        """Compare only the resource's own fields. A masked property is compared by its fingerprint."""
        comparison, properties = super().compare_pair(new, old, matches), self.app.get_resource(new).properties or {}
        for name, digest in (self.get_record(old).masked_property_fingerprints or {}).items():
            if name in properties and str(digest).startswith("sha256:") and digest != _hash_property(properties[name]):
                comparison.different.append(("Properties", name))
        return comparison

    def create_deletion(self, old: StackAddress, reason: str, likely_match: StackAddress | None) -> DestructiveChange:
        """Describe what a deploy does to `old`, which the templates do not declare."""
        record, action, note = self.get_record(old), DestroyAction.DELETED, ""
        if old in self.app.guards:
            action, note = DestroyAction.ABANDONED, _GUARD_NOTE
        elif record.deletion_policy in _DELETION_POLICIES:
            action, effect = _DELETION_POLICIES[record.deletion_policy]
            note = f"Its DeletionPolicy is {record.deletion_policy}{effect}."
        return DestructiveChange(old, record.resource_type, action, f"{reason} {note}".strip(), likely_match)

    def _read_record(self, old: StackAddress) -> Record:
        """Return the record as its last deploy left it, without a destroy guard."""
        record = decode_record(self.states[old.stack], old.address)
        if guard := self.app.guards.get(old):
            record.deletion_policy = guard.original
        return record

    def _explain_immovable(self, new: StackAddress, old: StackAddress) -> str:
        """Return why `old` cannot move to `new` whatever their properties are, or an empty string."""
        resource, record = self.app.get_resource(new), self.get_record(old)
        if self.states[new.stack].version is None:
            return f"{new.stack} has no state yet: first deploy that stack without the resource"
        if resource.type == NESTED_STACK:
            return "a nested stack's own state is stored under its logical id, which must not change"
        if isinstance(condition := self.app.evaluate_condition(new.stack, resource.condition), UnknownValue):
            return f"its condition depends on {condition.cause}"
        if record.unsettled_properties or record.unsettled_items:
            return "a failed update has left it unsettled: deploy the old code first"
        for address in (old, new):
            if self.states[address.stack].has_orphan(address.address):
                return f"{address.address} is also the id of a resource that a rollback left behind"
        return ""

    def _is_snapshot(self, new: StackAddress) -> bool:
        type = self.app.get_resource(new).type
        return type.endswith(_SNAPSHOT_SUFFIXES) and type not in _SELF_CONTAINED_TYPES

    def _may_capture_dependencies(self, new: StackAddress) -> bool:
        """A custom resource may get a new logical id so that it runs again on its changed dependencies."""
        return self._is_snapshot(new) or is_custom_resource(self.app.get_resource(new).type)

    def _explain_new_snapshot(self, new: StackAddress, old: StackAddress, matches: Matches) -> str:
        """Return an empty string only if everything that `new` captures is unchanged, and a rename explains its id."""
        if not self._may_capture_dependencies(new):
            return ""
        dependencies = self._get_transitive_dependencies(new)
        old_addresses = {address: self.known.get(address) or matches.get(address) for address in dependencies}
        for address, old_address in old_addresses.items():
            if old_address is None or not self.compare_fields(address, old_address, matches).is_same:
                return f"it captures {address.address}, which is new or may have changed"
        if not self._is_snapshot(new):
            return ""
        captured = {old_addresses.get(address) for address in self._get_dependencies(new)}
        for logical_id in self.get_record(old).dependencies or ():
            if logical_id in self.states[old.stack].records and StackAddress(old.stack, logical_id) not in captured:
                return f"it no longer captures {logical_id}"
        if new in self.added and all(address == old_address for address, old_address in old_addresses.items()):
            return "CDK changes the logical id of this type to create a new resource"
        return ""

    def _find_transitive_dependencies(self, new: StackAddress) -> Collection[StackAddress]:
        visited_addresses, pending = {new}, [new]
        while pending:
            pending += (unvisited_addresses := self._get_dependencies(pending.pop()) - visited_addresses)
            visited_addresses |= unvisited_addresses
        return sorted(visited_addresses - {new})

    def _find_dependencies(self, new: StackAddress) -> set[StackAddress]:
        names = self.app.get_resource(new).depends_on
        dependencies = {StackAddress(new.stack, name) for name in ([names] if isinstance(names, str) else names)}

        def collect_target(reference: Reference) -> UnknownValue:
            dependencies.add(reference.target)
            return UnmatchedValue()

        self.app.resolve_resource(new, collect_target)
        return {address for address in dependencies if address in self.added or address in self.known}

    def _index_by_value(self, kind: Hashable, attribute: str | None) -> Mapping[str | None, list[StackAddress]]:
        """Index the removed resources of `kind` by the value of `attribute`, or by None if state lacks that value."""
        index = defaultdict(list)
        for old in self.removed_by_kind.get(kind, ()):
            value = resolve_reference(self.get_record(old), attribute)
            index[value if isinstance(value, str) else None].append(old)
        return index


def _assign_kinds(types: Mapping[StackAddress, str]) -> dict[StackAddress, Hashable]:
    """Only resources of one type and region can match. CDK's metadata resource is excluded."""
    resources = ((address, type) for address, type in types.items() if type != CDK_METADATA)
    return {address: (type, split_stack_name(address.stack.name)[1]) for address, type in resources}


def _hash_property(value: Any) -> str:
    text = json.dumps({"layout": 1, "value": value}, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"
