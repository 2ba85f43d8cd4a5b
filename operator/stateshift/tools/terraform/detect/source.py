"""The objects that plans delete and create, as input for the matcher.

An unknown value with no expression in the code is computed by the provider. One that refers to created objects will
equal the values of their matches. Any other is undecided, unless the other arguments determine the object's id.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from stateshift.core.changes import ResourceIdentity, StackAddress
from stateshift.core.json_codec import JsonObject
from stateshift.detect import compare
from stateshift.detect.compare import Comparison, Leaf, Match, Path, UnknownValue
from stateshift.detect.source import Matches, MatchLookup, MatchSource
from stateshift.tools.terraform import addresses
from stateshift.tools.terraform.detect.plans import Instance, Plans, has_same_provider, redact_path
from stateshift.tools.terraform.detect.references import UNRESOLVED, ReferenceIndex, Target
from stateshift.tools.terraform.interlock import is_interlock_address

_ALWAYS_COMPUTED = {"id", "arn", "output", "tags_all"}
_ARN_PREFIX = re.compile(r"\Aarn:[^:]*:(?:s3:::|(?:[^:]*:){3}(?:[a-zA-Z-]+[:/])?)")  # An S3 ARN has no resource type.
_POSSIBLE_NAME = re.compile(r"[^\s{]+")
_GENERATED_NAME_PATTERN = re.compile(r".*[0-9a-f]{26}(\.fifo)?")


class _ValueSet(frozenset[Hashable]):
    """The values to which a reference can evaluate."""

    def occurs_in(self, values: Collection[Hashable]) -> bool:
        if not self.isdisjoint(values):
            return True
        tokens = compare.tokenize(list(values))
        return any(required <= tokens for token in tokens for required in self._token_index.get(token, ()))

    @cached_property
    def _token_index(self) -> Mapping[str, list[set[str]]]:
        """The token set of each value, keyed by its rarest token."""
        token_sets = [tokens for value in self if (tokens := compare.tokenize(value))]
        counts, index = Counter(token for tokens in token_sets for token in tokens), defaultdict(list)
        for tokens in token_sets:
            index[min(tokens, key=counts.__getitem__)].append(tokens)
        return index


@dataclass(frozen=True)
class _DerivedValue(UnknownValue):
    """An argument that is wholly or partly unknown. The order of its items is ignored, as in a set."""

    known_leaves: tuple[Leaf, ...]
    unknown_paths: frozenset[Path]
    required_values: tuple[_ValueSet, ...]
    """One set for each reference whose targets are all matched."""
    possible_values: tuple[_ValueSet, ...]
    """One set for each reference to unmatched objects of one kind: the values of every possible match."""
    parent_values: tuple[_ValueSet, ...]
    """One set for each matched object that the argument may refer to."""
    unchanged_values: frozenset[Hashable]
    """The values of references to objects that keep their address."""
    is_pending: bool
    targets: tuple[Target, ...] = field(compare=False)

    @property
    def has_unmatched_parent(self) -> bool:
        return self.is_pending

    def match_value(self, recorded: Any) -> Match:
        parts, expected = self.extract_unknown_parts(recorded), (*self.required_values, *self.possible_values)
        if parts is None or not all(values.occurs_in(parts) for values in expected):
            return Match.DIFFERENT
        is_explained = self.unchanged_values.union(*self.parent_values).issuperset(parts)
        uses_every_parent = self.parent_values and not any(values.isdisjoint(parts) for values in self.parent_values)
        return Match.SAME if is_explained and uses_every_parent and not self.is_pending else Match.UNDECIDED

    def get_required_tokens(self) -> Iterable[Collection[str]]:
        yield from ((leaf,) for _, leaf in self.known_leaves if isinstance(leaf, str))
        for values in self.required_values:
            if len(texts := [value for value in values if isinstance(value, str)]) == len(values):
                yield texts

    def extract_unknown_parts(self, recorded: Any) -> list[Hashable] | None:
        """Return the leaves of `recorded` under `unknown_paths`, or None if `recorded` differs elsewhere."""
        if recorded is compare.ABSENT:
            return None
        if isinstance(recorded, str) and () in self.unknown_paths:
            return [recorded]
        counts = Counter(_iter_unordered_leaves(recorded))
        counts.subtract(self.known_leaves)
        extra = [(path, leaf) for (path, leaf), count in counts.items() if count]
        is_covered = all(any(path[:end] in self.unknown_paths for end in range(len(path) + 1)) for path, _ in extra)
        return [leaf for _, leaf in extra] if is_covered and min(counts.values(), default=0) >= 0 else None


@dataclass(frozen=True)
class _GeneratedName(UnknownValue):
    """A name that the provider generates. It does not match an object that was named explicitly."""

    def match_value(self, recorded: Any) -> Match:
        is_explicit = isinstance(recorded, str) and not _GENERATED_NAME_PATTERN.fullmatch(recorded)
        return Match.DIFFERENT if is_explicit else Match.SAME


_GENERATED_NAME = _GeneratedName("")


class PlanSource(MatchSource):
    def __init__(self, plans: Plans, *, same_provider: bool = False) -> None:
        self.instances = {
            StackAddress(stack, instance.address): instance
            for stack, plan in plans.items()
            for instance in plan.instances
            if not instance.deposed
        }
        self._plans = plans
        self._same_provider = same_provider
        self._get_references = cache(lambda stack: ReferenceIndex(stack, plans[stack]))
        self._get_values = cache(self._read_values)
        self._get_kind_values = cache(self._read_kind_values)
        self._get_value_index = cache(self._index_removed_by_value)
        self._get_tree = cache(lambda old: _build_tree(self.instances[old], self.instances[old].change.before))
        by_actions: dict[tuple[str, ...], dict[StackAddress, Hashable]] = defaultdict(dict)
        for address, instance in self.instances.items():
            is_moved_and_deleted = instance.previous_address and instance.change.after is None
            if instance.mode == "managed" and not (is_moved_and_deleted or is_interlock_address(instance.address)):
                by_actions[instance.change.actions][address] = instance.type, instance.provider_name.split("/", 1)[-1]
        modifying_actions = (("update",), ("delete", "create"), ("create", "delete"))
        known_matches = {address: address for actions in modifying_actions for address in by_actions[actions]}
        super().__init__(by_actions["delete",], by_actions["create",], known_matches)

    def get_identity(self, old: StackAddress) -> ResourceIdentity:
        return self.instances[old].get_identity()

    def get_recorded_value(self, old: StackAddress) -> JsonObject:
        return self._get_tree(old)

    def evaluate_declaration(self, new: StackAddress, get_match: MatchLookup) -> JsonObject:
        instance = self.instances[new]
        tree, block = _build_tree(instance, instance.change.after), self._get_references(new.stack).get_block(instance)
        masks = instance.change.unknown_mask
        for name, mask in masks.items():
            expression = block.expressions.get(name) if block else None if name in _ALWAYS_COMPUTED else {}
            if mask is True and expression is None:
                has_prefix = f"{name}_prefix" in masks or f"{name}_prefix" in (instance.change.after or {})
                tree[name] = _GENERATED_NAME if has_prefix else compare.ANY
            elif mask:
                tree[name] = self._evaluate_argument(new, tree.get(name), mask, expression, get_match)
        return _omit_nulls(tree)

    def get_substitutions(
        self, unknown: UnknownValue, recorded: Any
    ) -> Iterator[tuple[StackAddress, Collection[StackAddress]]]:
        assert isinstance(unknown, _DerivedValue)
        parts = unknown.extract_unknown_parts(recorded) or ()
        for targets, attribute, is_inferred_from_key in unknown.targets:
            if len(targets) == 1 and not is_inferred_from_key and (new := targets[0]) in self.added:
                index = self._get_value_index(self.added[new], self._list_unknown_attributes(new, attribute))
                if olds := [old for part in parts for old in index.get(part, ())]:
                    yield new, olds

    def compare_pair(self, new: StackAddress, old: StackAddress, matches: Matches) -> Comparison:
        comparison, declared_value = super().compare_pair(new, old, matches), self.get_declared_value(new, matches)
        before, after = self.instances[old], self.instances[new]
        undecided_paths = comparison.undecided
        if undecided_paths and self._is_id_determined(declared_value, old, undecided_paths):
            undecided_paths = {}
        comparison.different = [redact_path(path, before, after) for path in comparison.different]
        comparison.undecided = {redact_path(path, before, after): unknown for path, unknown in undecided_paths.items()}
        block = self._get_references(new.stack).get_block(after)
        key, plans = block.provider_config_key if block else "", self._plans
        if not (self._same_provider or has_same_provider(plans[old.stack], before, plans[new.stack], after, key)):
            comparison.rejection_reason = (
                "the plan does not show that both use one provider configuration, and so one account and region; "
                "if they do, pass --same-provider"
            )
        elif block and not block.expressions and self._list_computed(declared_value, old) - _ALWAYS_COMPUTED:
            comparison.rejection_reason = "the new block sets no argument, and the old one may have set some"
        elif self.get_parents(new) and not _has_consistent_keys(declared_value, old, matches):
            comparison.rejection_reason = (
                "the plan does not show which instance it refers to; plan again after the other moves"
            )
        return comparison

    def list_unknown_dependencies(self, new: StackAddress) -> list[StackAddress]:
        """Return the instances from whose unknown attributes an argument of `new` is computed."""
        return [
            address
            for target in _iter_targets(self.get_declared_value(new, {}))
            for address in target.addresses
            if self._list_unknown_attributes(address, target.attribute)
        ]

    def _evaluate_argument(
        self, new: StackAddress, value: Any, mask: Any, expression: Any, get_match: MatchLookup
    ) -> Any:
        """Return `value` with a placeholder wherever `mask` marks it as unknown."""
        paths = frozenset(path for path, leaf in _iter_unordered_leaves(mask) if leaf == (True,))
        if not paths:
            return value
        if _is_block_list(value, mask, expression):
            is_static = len(value) <= len(expression)  # A plan lists no expression for a `dynamic` block.
            blocks = [dict(block) for block in value]
            for block, block_mask in zip(blocks, mask, strict=True):
                for name, item_mask in block_mask.items():
                    # A set of blocks has its own order, so any block in the code may correspond to this one.
                    options = [config[name] for config in expression if name in config]
                    if item_mask is True and is_static and not options:
                        block[name] = compare.ANY
                    elif item_mask:
                        merged_value = _merge_expressions(options)
                        block[name] = self._evaluate_argument(new, block.get(name), item_mask, merged_value, get_match)
            return list(map(_omit_nulls, blocks))
        if isinstance(expression, dict) and "constant_value" in expression:
            return _mask_computed(value, mask)
        targets = self._get_references(new.stack).resolve_references(self.instances[new], _list_references(expression))
        return self._derive_value(value, paths, targets or (UNRESOLVED,), get_match)

    def _derive_value(
        self, value: Any, unknown_paths: frozenset[Path], targets: tuple[Target, ...], get_match: MatchLookup
    ) -> _DerivedValue:
        required_tokens, parents, is_pending = [], [], False
        possible: list[_ValueSet] = []
        unchanged_values: set[Hashable] = set()
        for target in targets:
            matched, unique_only = [], target.attribute is None
            unmatched_references: list[tuple[Hashable, tuple[str, ...]]] = []
            for address in target.addresses:
                attributes = self._list_unknown_attributes(address, target.attribute)
                if address not in self.added or not attributes:
                    unchanged_values |= self._get_values(address, attributes or (target.attribute or "id",))
                elif old := get_match(address):
                    matched.append(self._get_values(old, attributes, unique_only=unique_only))
                else:
                    unmatched_references.append((self.added[address], attributes))
            is_pending |= bool(unmatched_references)
            if matched and len(matched) == len(target.addresses) and all(matched):
                required_tokens.append(matched[0] if len(matched) == 1 else _ValueSet(frozenset().union(*matched)))
            elif len(set(unmatched_references)) == 1 and len(unmatched_references) == len(target.addresses):
                possible += filter(None, [self._get_kind_values(*unmatched_references[0], unique_only)])
            parents += matched
        cause = "a value that the plan leaves unknown; plan again once the other moves are made"
        value_sets = tuple(required_tokens), tuple(possible), tuple(parents), frozenset(unchanged_values)
        known_leaves = tuple(_iter_unordered_leaves(value))
        return _DerivedValue(cause, known_leaves, unknown_paths, *value_sets, is_pending, targets)

    def _list_unknown_attributes(self, address: StackAddress, attribute: str | None) -> tuple[str, ...]:
        """Return the unknown attributes that a reference to `attribute`, or to the whole instance, may use."""
        masks = self.instances[address].change.unknown_mask
        if attribute is None and not self.instances[address].is_built_in:
            return tuple(name for name, mask in masks.items() if mask is True)
        name = "id" if attribute is None else attribute  # The `output` of terraform_data only copies its input.
        return (name,) if masks.get(name) else ()

    def _read_values(
        self, address: StackAddress, attributes: tuple[str, ...], *, unique_only: bool = False
    ) -> _ValueSet:
        """With `unique_only`, return only the strings that no other removed object of the same kind has."""
        change = self.instances[address].change
        tree = (change.before if change.after is None else change.after) or {}
        values = {leaf for name in attributes for _, leaf in _iter_unordered_leaves(tree.get(name)) if leaf != ""}
        if not unique_only:
            return _ValueSet(values)
        index = self._get_value_index(self.removed[address], attributes)
        return _ValueSet(value for value in values if isinstance(value, str) and len(index[value]) == 1)

    def _read_kind_values(self, kind: Hashable, attributes: tuple[str, ...], unique_only: bool) -> _ValueSet:
        olds = self.removed_by_kind.get(kind, ())
        return _ValueSet(value for old in olds for value in self._get_values(old, attributes, unique_only=unique_only))

    def _index_removed_by_value(
        self, kind: Hashable, attributes: tuple[str, ...]
    ) -> Mapping[Hashable, list[StackAddress]]:
        index = defaultdict(list)
        for old in self.removed_by_kind.get(kind, ()):
            for value in self._get_values(old, attributes):
                index[value].append(old)
        return index

    def _list_computed(self, declared: JsonObject, old: StackAddress) -> set[str]:
        """Return the attributes of `old` that `declared` leaves to the provider."""
        return {name for name in self.get_recorded_value(old) if declared.get(name) in (compare.ANY, _GENERATED_NAME)}

    def _is_id_determined(self, declared: JsonObject, old: StackAddress, undecided_paths: Iterable[Path]) -> bool:
        """Return whether the ARN or the id of `old` consists of arguments that are shown to be equal.

        An id may be unique only within a parent, as a key is within its bucket, so it counts only if no undecided
        argument could be the name of a parent.
        """
        recorded_value, undecided = self.get_recorded_value(old), {str(path[0]) for path in undecided_paths}
        unproven = undecided | self._list_computed(declared, old)
        proven = [value for name, value in recorded_value.items() if name not in unproven and isinstance(value, str)]
        may_be_scoped = any(
            isinstance(text, str) and _POSSIBLE_NAME.fullmatch(text) for text in map(recorded_value.get, undecided)
        )
        id_attributes = ["arn"] if may_be_scoped else ["arn", "id"]
        return any(_is_composed_of(recorded_value.get(name), proven) for name in id_attributes)


def _iter_targets(declared: JsonObject) -> Iterator[Target]:
    leaves = compare.iter_leaves(declared)
    return (target for _, leaf in leaves if isinstance(leaf, _DerivedValue) for target in leaf.targets)


def _has_consistent_keys(declared: JsonObject, old: StackAddress, matches: Matches) -> bool:
    """Trust a target that was inferred from a key only if its match has the key of `old` too."""
    parents = [matches.get(target.addresses[0]) for target in _iter_targets(declared) if target.is_inferred_from_key]
    return all(_get_last_key(parent) in (None, _get_last_key(old)) for parent in parents if parent)


def _get_last_key(address: StackAddress) -> addresses.InstanceKey:
    return next((key for key in reversed(addresses.parse_address(address.address).keys) if key is not None), None)


def _build_tree(instance: Instance, attributes: JsonObject | None) -> JsonObject:
    return _omit_nulls(attributes or {}) if instance.is_built_in else _omit_zero_values(attributes or {})


def _omit_nulls(tree: JsonObject) -> JsonObject:
    return {name: value for name, value in tree.items() if value is not None}


def _omit_zero_values(value: Any) -> Any:
    """Many providers store a zero value for an unset argument of a resource or a block."""
    if isinstance(value, dict):
        return {key: _omit_zero_values(item) if type(item) is list else item for key, item in value.items() if item}
    return [_omit_zero_values(item) for item in value] if isinstance(value, list) else value


def _iter_unordered_leaves(value: Any) -> Iterator[Leaf]:
    """Yield the leaves that are neither null nor empty containers, without the list indexes in their paths."""
    for path, leaf in compare.iter_leaves(value):
        if leaf not in (None, list, dict):
            yield tuple(step for step in path if isinstance(step, str)), leaf


def _is_composed_of(id: Any, parts: list[str]) -> bool:
    name = remainder = _ARN_PREFIX.sub("", id) if isinstance(id, str) else ""
    for part in sorted(parts, key=len, reverse=True):
        remainder = remainder.replace(part, "")
    return remainder != name and not any(map(str.isalnum, remainder))


def _is_block_list(value: Any, mask: Any, expression: Any) -> bool:
    trees = value, mask, expression
    are_lists = all(isinstance(tree, list) for tree in trees)
    return are_lists and len(value) == len(mask) and all(isinstance(item, dict) for tree in trees for item in tree)


def _list_references(expression: Any) -> list[str]:
    return [str(leaf) for path, leaf in compare.iter_leaves(expression) if path[-2:-1] == ("references",)]


def _merge_expressions(expressions: list[Any]) -> Any:
    """Combine the expressions that several blocks have for one argument, or for one type of nested block."""
    if all(isinstance(expression, list) for expression in expressions):
        return [block for expression in expressions for block in expression]
    return expressions[0] if len(expressions) == 1 else {"references": _list_references(expressions)}


def _mask_computed(value: Any, mask: Any) -> Any:
    """Replace the unknown parts of a constant with `ANY`, because only the provider can have added them."""
    if isinstance(value, dict) and isinstance(mask, dict):
        return value | _omit_nulls({key: _mask_computed(value.get(key), item) for key, item in mask.items()})
    if isinstance(value, list) and isinstance(mask, list):
        return [_mask_computed(item, compare.get_at_path(mask, (index,))) for index, item in enumerate(value)]
    return compare.ANY if mask is True else value
