"""One item of `restructure`: its validation without a state, and its entries' `expect` and `edits`.

A message names a property's path, and never the property's value.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import msgspec
from jsonpointer import JsonPointer

from stateshift.api.reasons import Reason
from stateshift.api.refactor import Entry, PropertyEdit, Restructure, Selector, Side
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, encode_raw
from stateshift.core.text import format_list
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import PROVIDER_TYPE_PREFIX, ROOT_TYPE, URN_PREFIX, Urn, UrnPattern, is_urn
from stateshift.tools.pulumi.values import SIGNATURE_KEY, contains_text

_MISSING: Any = object()
_DECODER = msgspec.json.Decoder(float_hook=lambda text: int(float(text)) if float(text).is_integer() else float(text))


class Step:
    def __init__(self, index: int, spec: Restructure) -> None:
        self.label = f"restructure[{index}]"
        self.root = spec.root
        self.entries = {entry.key: entry for entry in spec.resources}
        for key, count in Counter(entry.key for entry in spec.resources).items():
            if count > 1:
                raise self.create_error(f"{count} entries have the key {key!r}. Use unique keys", Reason.INVALID_SPEC)
        predecessors = [selector for entry in spec.resources for selector in (entry.from_, *entry.absorbs) if selector]
        edit_sources = [edit.source for entry in spec.resources for edit in entry.edits if edit.source]
        for urn in (selector.urn for selector in (self.root, *predecessors, *edit_sources)):
            if urn and not is_urn(urn):
                raise self.create_error(f"{urn} is not a URN. Write `type` and `name`", Reason.INVALID_ADDRESS)
        for entry in spec.resources:
            for problem in self._find_entry_problems(entry):
                raise self.create_error(f"the entry {entry.key!r} {problem}", Reason.INVALID_SPEC)
        self.predecessor_patterns = list(map(_parse_selector, predecessors))
        """The resources that the entries continue or absorb."""

    def create_error(self, message: str, reason: Reason = Reason.UNSAFE_MOVE) -> TerminalError:
        return TerminalError(reason, f"{self.label}: {message}.")

    def get_result_pattern(self, entry: Entry) -> UrnPattern:
        """Return the type and name that `entry` has after the step."""
        base_entry = self.entries[entry.split_from] if entry.split_from else entry
        source = _parse_selector(base_entry.from_) if base_entry.from_ else UrnPattern("")
        return UrnPattern(entry.name or base_entry.name or source.name, entry.type or source.own_type)

    def select_resource(self, selector: Selector, resources: Iterable[Resource], scope: str) -> Resource:
        """Return the only match of `selector`. `scope` describes `resources` in an error message."""
        pattern = _parse_selector(selector)
        candidates = [resource for resource in resources if resource.urn.endswith(f"::{pattern.name}")]
        matches = [resource for resource in candidates if pattern.matches(Urn.parse(resource.urn))]
        if len(matches) > 1:
            problem = f"{pattern} matches {format_list(match.urn for match in matches)}. Select one by its `urn`"
            raise self.create_error(problem, Reason.AMBIGUOUS)
        if not matches:
            addresses = format_list(Urn.parse(resource.urn).short_address for resource in candidates)
            hint = f" (same name: {addresses})" if addresses else ""
            problem = f"{pattern} is not in {scope}{hint}, and the step's result is incomplete. Correct the selector"
            raise self.create_error(problem, Reason.ADDRESS_NOT_FOUND)
        return matches[0]

    def _find_entry_problems(self, entry: Entry) -> Iterator[str]:
        for field, key in (("parent", entry.parent), ("splitFrom", entry.split_from)):
            if key and key not in self.entries:
                yield f"has the {field} {key!r}, which is no entry's key. List that resource as an entry, with `from`"
        if entry.split_from and not self.entries[entry.split_from].from_:
            yield "splits from an entry that has no `from`. Name the entry that continues the cloud object"
        if entry.name and entry.name.startswith(URN_PREFIX):
            yield "has a whole URN as its `name`. Write the name alone"
        if entry.type and ("::" in f"{entry.type}:" or "$" in entry.type):
            yield "has a `type` that contains `::` or `$`. Write its own type alone; `parent` supplies the rest"
        if entry.type and entry.type.startswith((PROVIDER_TYPE_PREFIX, ROOT_TYPE)):
            yield "would become a provider or a stack's root, which only Pulumi creates. Correct its `type`"
        if entry.component and entry.expect:
            yield "is a new component, which has no properties. Remove its `expect`"
        for edit in entry.edits:
            yield from _find_edit_problems(entry, edit)


@dataclass(frozen=True)
class PropertyEditor:
    step: Step
    entry: Entry
    source: JsonObject
    """The resource that `entry` continues or splits from, before the step. Empty for a new component."""
    absorbed: Sequence[Resource]

    def require_expected_values(self) -> None:
        for expectation in self.entry.expect:
            for path in _expand_path(expectation.in_, expectation.path):
                actual = self._get_value(self.source, path)
                if not _is_json_equal(None if actual is _MISSING else actual, expectation.equals):
                    problem = "is missing" if actual is _MISSING else "has another value"
                    raise self._create_error(
                        f"has an `expect` for {path}, which {problem}. Compare it with `pulumi stack export`, and "
                        "set `in` if only `inputs` or only `outputs` has the property"
                    )

    def apply_edits(self, document: JsonObject, *, keeps_urn: bool) -> None:
        """Edit `document` in place. With `keeps_urn`, skip each edit that an earlier run has already applied."""
        for edit in self.entry.edits:
            for path in _expand_path(edit.in_, edit.remove or edit.set_ or ""):
                if edit.remove:
                    self._remove_value(document, path)
                elif not (keeps_urn and self._is_applied(edit, path)):
                    value = self._get_copied_value(edit, edit.copy_) if edit.copy_ else edit.value
                    if value is not _MISSING:
                        self._set_value(document, path, deepcopy(value))

    def _is_applied(self, edit: PropertyEdit, path: str) -> bool:
        """Return whether `path` exists, and the copied property is removed or converted as the edits would leave it."""
        if not edit.copy_ or edit.source or self._get_value(self.source, path) is _MISSING:
            return False
        value, copied_path = self._get_value(self.source, edit.copy_), "/" + edit.copy_.split("/", 2)[-1]
        if value is _MISSING:
            removed_paths = (removal.remove for removal in self.entry.edits if removal.remove)
            return any(f"{copied_path}/".startswith(f"{removed_path}/") for removed_path in removed_paths)
        if edit.set_ != copied_path:
            return False
        if edit.list_:
            return isinstance(value, list) == (edit.list_ == "wrap")
        is_mapped = any(_is_json_equal(value, row.to) for row in edit.map)
        return is_mapped and not any(_is_json_equal(value, row.from_) for row in edit.map)

    def _get_copied_value(self, edit: PropertyEdit, path: str) -> Any:
        document = self.source
        if edit.source:
            scope = f"the `absorbs` of the entry {self.entry.key!r}"
            document = self.step.select_resource(edit.source, self.absorbed, scope).decode_document()
        value = self._get_value(document, path)
        if edit.list_ == "unwrap" and value not in (_MISSING, None):
            if not isinstance(value, list) or len(value) > 1:
                raise self._create_error(f"unwraps {path}, which is not a list of at most one item. Copy one by index")
            value = value[0] if value else _MISSING
        if edit.optional and (value is _MISSING or value is None):
            return _MISSING
        if value is _MISSING:
            raise self._create_error(f"copies {path}, which does not exist. Correct it, or mark the edit `optional`")
        if edit.map:
            value = next((row.to for row in edit.map if _is_json_equal(row.from_, value)), _MISSING)
            if value is _MISSING:
                raise self._create_error(f"has a `map` without the value of {path}. Add it; a secret cannot be mapped")
        if edit.list_ == "wrap":
            return [] if value is None else [value]
        return value

    def _get_value(self, document: JsonObject, path: str) -> Any:
        return _get_item(*self._resolve_container(document, path))

    def _remove_value(self, document: JsonObject, path: str) -> None:
        container, key = self._resolve_container(document, path)
        if _get_item(container, key) is not _MISSING:
            del container[int(key) if isinstance(container, list) else key]

    def _set_value(self, document: JsonObject, path: str, value: Any) -> None:
        container, key = self._resolve_container(document, path, create_missing=True)
        if isinstance(container, dict):
            container[key] = value
        elif isinstance(container, list) and key in ("-", str(len(container))):
            container.append(value)
        elif _get_item(container, key) is not _MISSING:
            container[int(key)] = value
        else:
            raise self._create_error(f"sets {path}, which leads through a scalar value or past the end of a list")

    def _resolve_container(self, document: JsonObject, path: str, *, create_missing: bool = False) -> tuple[Any, str]:
        """Return the node that contains the last segment of `path`, and that segment."""
        *segments, key = JsonPointer(path).parts
        node: Any = document
        for segment in segments:
            if create_missing and isinstance(node, dict) and node.get(segment) is None:
                node[segment] = {}
            node = _get_item(node, segment)
            if isinstance(node, dict) and SIGNATURE_KEY in node:
                raise self._create_error(f"has the path {path}, which leads into a secret or reference. Copy it whole")
        return node, key

    def _create_error(self, problem: str) -> TerminalError:
        return self.step.create_error(f"the entry {self.entry.key!r} {problem}", Reason.RESOURCE_CHANGED)


def _parse_selector(selector: Selector) -> UrnPattern:
    return UrnPattern.parse(selector.urn) if selector.urn else UrnPattern(selector.name or "", selector.type)


def _find_edit_problems(entry: Entry, edit: PropertyEdit) -> Iterator[str]:
    has_value = "value" in edit.model_fields_set
    if edit.remove and (has_value or edit.copy_):
        yield f"has a `value` or a `copy` for `remove: {edit.remove}`. Use `set` with those fields"
    if edit.set_ and has_value == bool(edit.copy_):
        yield f"needs exactly one of `value` and `copy` for `set: {edit.set_}`"
    if not edit.copy_ and (edit.source or edit.map or edit.list_ or edit.optional):
        yield f"has `source`, `map`, `list` or `optional` without `copy`, for {edit.set_ or edit.remove}"
    if edit.copy_ and edit.copy_.split("/")[1] not in ("id", "inputs", "outputs"):
        yield f"copies {edit.copy_}. Begin the path with /id, /inputs or /outputs"
    if edit.copy_ and entry.component and not edit.source:
        yield "is a new component, so its `copy` needs a `source`"
    if contains_text(encode_raw([edit.set_, edit.value, [row.to for row in edit.map]]), SIGNATURE_KEY):
        yield "contains a literal secret or another of Pulumi's special values. Use `copy` for such a value"


def _expand_path(side: Side | None, path: str) -> list[str]:
    return [f"/{section}{path}" for section in ((side,) if side else ("inputs", "outputs"))]


def _get_item(node: Any, key: str) -> Any:
    if isinstance(node, dict):
        return node.get(key, _MISSING)
    if isinstance(node, list) and key.isascii() and key.isdigit() and int(key) < len(node):
        return node[int(key)]
    return _MISSING


def _is_json_equal(left: Any, right: Any) -> bool:
    """Compare as JSON does: 1.0 equals 1, and neither equals true."""
    normalized_values = (_DECODER.decode(msgspec.json.encode(value)) for value in (left, right))
    return len({msgspec.json.encode(value, order="sorted") for value in normalized_values}) == 1
