"""Pulumi's integrity checks, and the building of an edited checkpoint that passes them."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.core.text import format_list
from stateshift.tools.pulumi.checkpoint import Checkpoint, list_required_features
from stateshift.tools.pulumi.resource import Resource
from stateshift.tools.pulumi.urns import is_provider_urn, is_urn

AddedResources = tuple[Checkpoint, Collection[Resource]]
"""A source checkpoint, and the resources that an edit takes from it."""


def require_no_pending_operations(state: Checkpoint) -> None:
    if operations := [f"{operation.type} {operation.resource.urn}" for operation in state.pending_operations]:
        raise TerminalError(
            Reason.UNFINISHED_DEPLOY,
            f"{state.stack_name} has pending operations from an interrupted update: {format_list(operations, 3)}. "
            "Run `pulumi refresh` to resolve them.",
        )


def verify_integrity(
    state: Checkpoint, hint: str = "Run `pulumi state repair`, or restore an earlier version."
) -> None:
    require_no_pending_operations(state)
    if violations := format_list(_find_violations(state), 3):
        message = f"{state.stack_name} fails Pulumi's integrity check: {violations}. {hint}"
        raise TerminalError(Reason.DAMAGED_STATE, message)


def build_checkpoint(
    state: Checkpoint,
    resources: Sequence[Resource],
    reason: Reason,
    *,
    added: Sequence[AddedResources] = (),
    removed: Collection[Resource] = (),
) -> Checkpoint:
    """Return `state` with `resources`, reordered if necessary. Raises `reason` if the result is invalid.

    `added` and `removed` determine which extensions and features the result gains and loses.
    """
    result = replace(state, resources=resources)
    if added or removed:
        result = _update_features(_update_extensions(result, added, removed), added, removed)
    if violations := list(_find_violations(result)):
        result = replace(result, resources=_sort_topologically(resources, reason))
        violations = list(_find_violations(result))
    if unchecked_violations := set(_find_unchecked_violations(result)):
        violations += sorted(unchecked_violations - set(_find_unchecked_violations(state)))
    if violations:
        raise TerminalError(
            reason,
            f"The edit would make {state.stack_name} invalid: {format_list(violations, 3)}. "
            "Move those resources together, or first restore the resources that they need.",
        )
    return result


def sort_by_prior_order(prior: Checkpoint, resources: Sequence[Resource]) -> list[Resource]:
    """Return `resources` in the order of `prior`. Resources that `prior` lacks come last."""
    indexes = {(resource.urn, resource.delete): index for index, resource in enumerate(prior.resources)}
    return sorted(resources, key=lambda resource: indexes.get((resource.urn, resource.delete), len(prior.resources)))


def _find_violations(state: Checkpoint) -> Iterator[str]:
    version = state.manifest.get("version") or ""
    if (state.manifest.get("magic") or "") != (version and hashlib.sha256(str(version).encode()).hexdigest()):
        yield "`manifest.magic` does not match `manifest.version`"
    yield from _find_resource_violations(state.resources)
    uuid_counts = Counter(snippet.uuid for snippet in state.snippets)
    if any(not uuid or count > 1 for uuid, count in uuid_counts.items()):
        yield "a snippet's `uuid` is missing or repeated"


def _find_resource_violations(resources: Sequence[Resource]) -> Iterator[str]:
    seen_urns: set[str] = set()
    live_urns: set[str] = set()
    seen_providers: set[str] = set()
    for index, resource in enumerate(resources):
        urn = resource.urn
        if not (is_urn(urn) and resource.type):
            yield f"resources[{index}] lacks a valid `urn` or a `type`"
            continue
        if resource.id and not resource.custom:
            yield f"{urn} is a component, but has an id"
        may_lack_provider = resource.pending_replacement and is_provider_urn(resource.provider_urn or "")
        if resource.provider and resource.provider not in seen_providers and not may_lack_provider:
            yield f"the provider of {urn}, {resource.provider}, is missing or comes after it"
        if resource.parent and resource.parent not in seen_urns:
            yield f"the parent of {urn}, {resource.parent}, is missing or comes after it"
        if not seen_urns.issuperset(dependencies := resource.list_dependencies()):
            yield f"{urn} depends on {min(set(dependencies) - seen_urns)}, which is missing or comes after it"
        if resource.is_provider:
            if not is_provider_urn(urn):
                yield f"{urn} is a provider, but its URN has another type"
            seen_providers.add(resource.provider_reference)
        if not resource.delete:
            if urn in live_urns:
                yield f"two resources have the URN {urn}"
            live_urns.add(urn)
        seen_urns.add(urn)


def _find_unchecked_violations(state: Checkpoint) -> Iterator[str]:
    """Yield the violations that Pulumi's own check accepts. A state may have them, but no edit may add one."""
    live_resources, extensions = state.live_resources, state.extensions
    snippets = {snippet.uuid: snippet for snippet in state.snippets}
    for resource in state.resources:
        if resource.view_of and resource.view_of not in live_resources:
            yield f"{resource.urn} is a view of {resource.view_of}, which is missing"
        if resource.extension_ref and resource.extension_ref not in extensions:
            yield f"the extension of {resource.urn} is missing"
        if resource.snippet_id and resource.snippet_id not in snippets:
            yield f"the snippet {resource.snippet_id}, which declares one of its resources, is missing"
        for alias in resource.aliases or ():
            if alias != resource.urn and alias in live_resources:
                yield f"{alias} is both a URN and an alias of another resource"
    for uuid, snippet in snippets.items():
        for urn in (snippet.references or {}).values():
            if urn not in live_resources:
                yield f"the snippet {uuid} refers to {urn}, which is missing"


def _sort_topologically(resources: Sequence[Resource], reason: Reason) -> list[Resource]:
    """Keep the order of `resources`, except that a parent, provider or dependency moves before its dependent."""
    first_indexes = {resource.urn: index for index, resource in reversed(list(enumerate(resources)))}
    providers = {resource.provider_reference: index for index, resource in enumerate(resources) if resource.is_provider}

    def iterate_prerequisites(resource: Resource) -> Iterator[int]:
        indexes = {first_indexes.get(urn) for urn in (resource.parent or "", *resource.list_dependencies())}
        return iter(sorted(index for index in (*indexes, providers.get(resource.provider or "")) if index is not None))

    sorted_indexes: dict[int, None] = {}
    for start in range(len(resources)):
        path = {} if start in sorted_indexes else {start: iterate_prerequisites(resources[start])}
        while path:
            prerequisite = next((index for index in next(reversed(path.values())) if index not in sorted_indexes), None)
            if prerequisite is None:
                sorted_indexes[path.popitem()[0]] = None
            elif prerequisite in path:
                cycle = list(path)[list(path).index(prerequisite) :]
                raise TerminalError(
                    reason,
                    f"{format_list(resources[index].urn for index in cycle)} would form a dependency cycle. "
                    "Choose another parent, or remove one of the dependencies in a deploy first.",
                )
            else:
                path[prerequisite] = iterate_prerequisites(resources[prerequisite])
    return [resources[index] for index in sorted_indexes]


def _update_extensions(state: Checkpoint, added: Sequence[AddedResources], removed: Collection[Resource]) -> Checkpoint:
    used_refs = {resource.extension_ref for resource in state.resources}
    unused_refs = {resource.extension_ref for resource in removed} - used_refs
    extensions = {ref: value for ref, value in state.extensions.items() if ref not in unused_refs}
    for source, resources in added:
        added_refs = {resource.extension_ref for resource in resources}
        extensions = {ref: value for ref, value in source.extensions.items() if ref in added_refs} | extensions
    return state if extensions == state.extensions else state.with_sections({"extensions": extensions or None})


def _update_features(state: Checkpoint, added: Sequence[AddedResources], removed: Collection[Resource]) -> Checkpoint:
    features = declared = set(state.features)
    if possibly_unused := declared & list_required_features(removed, declared) - {"snippets-prototype"}:
        features = declared - (possibly_unused - list_required_features(state.resources, declared))
    features = features.union(*(list_required_features(resources, source.features) for source, resources in added))
    return state if features == declared else state.with_features(features)
