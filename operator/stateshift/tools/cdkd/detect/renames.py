"""Detecting the renames and moves between cdkd's state and new templates, and verifying explicit ones.

An attachment moves with its target even if it has changed, and a cleanup resource that cannot move is forgotten.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

from stateshift.api.reasons import Reason
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.detect.matcher import match_resources
from stateshift.detect.result import (
    DetectedMove,
    DetectionResult,
    build_result,
    explain_mismatch,
    format_relative_address,
)
from stateshift.detect.source import Matches
from stateshift.tools.cdkd.dependents import DependentKind, find_dependents, get_deletion_rule
from stateshift.tools.cdkd.detect.intrinsics import App
from stateshift.tools.cdkd.detect.source import TemplateSource
from stateshift.tools.cdkd.names import split_stack_name
from stateshift.tools.cdkd.state import States


def detect_moves(
    app: App, states: States, explicit: Matches, forgotten: Collection[StackAddress] = ()
) -> DetectionResult:
    """The result's moves include the `explicit` matches. Raise `TerminalError` if one of those cannot be verified."""
    source = TemplateSource(app, states, explicit, forgotten)
    for new, old in explicit.items():
        if new not in source.known:
            raise TerminalError(
                Reason.ADDRESS_NOT_FOUND,
                f"{old} is to become {new}, which the new templates do not declare. "
                "Correct the pair, or supply the templates of the new code.",
            )
    match_result = match_resources(source)
    proven_pairs = match_result.proven
    _require_unchanged(source, explicit, proven_pairs)
    result = build_result(source, match_result, source.create_deletion)
    ambiguous_olds = {old for ambiguity in result.ambiguities for old in ambiguity.olds}
    attachments = {new: old for new, old in _match_attachments(source, proven_pairs) if old not in ambiguous_olds}
    matches = {**explicit, **{move.new: move.old for move in result.moves}, **attachments}
    cleanups = _find_cleanups_to_forget(states, {*matches.values(), *forgotten})
    explained_olds = {*attachments.values(), *cleanups}
    notes = [f"{old} changes, but is attached to the same resource, so it moves too." for old in attachments.values()]
    notes += (f"{old} is forgotten, because deleting it would damage a resource that moves." for old in cleanups)
    if explicit:
        notes += _describe_contradictions(TemplateSource(app, states, {}, forgotten), explicit, proven_pairs)
    moves = (
        DetectedMove(old, new, source.get_identity(old), app.get_resource(new).construct_path)
        for new, old in matches.items()
    )
    deletions = tuple(change for change in result.destructive_changes if change.address not in explained_olds)
    return DetectionResult(tuple(moves), result.ambiguities, deletions, tuple(notes), tuple(cleanups))


def get_address_aliases(address: StackAddress) -> Iterable[str]:
    stack_name, logical_id = address.stack.name, address.address
    return logical_id, f"{split_stack_name(stack_name)[0]}.{logical_id}", f"{address.stack}.{logical_id}"


def group_by_stack(addresses: Iterable[StackAddress]) -> Mapping[Stack, list[str]]:
    groups = defaultdict(list)
    for address in addresses:
        groups[address.stack].append(address.address)
    return groups


def _require_unchanged(source: TemplateSource, explicit: Matches, proven: Matches) -> None:
    mismatches = [
        f"{old} to {format_relative_address(new, old)}: {explain_mismatch(new, comparison)}"
        for new, old in explicit.items()
        if not (comparison := source.compare_pair(new, old, proven)).is_same
        and (comparison.rejection_reason or not _is_same_attachment(source, new, old, proven))
    ]
    if mismatches:
        raise TerminalError(
            Reason.RESOURCE_CHANGED,
            f"A named pair is not shown to be unchanged. {format_list(mismatches)}. Correct the pair, supply the "
            "missing input, or revert the change and deploy it after the rename.",
        )


def _describe_contradictions(source: TemplateSource, explicit: Matches, proven: Matches) -> Iterator[str]:
    """Yield a note for each reference that implies another match than `explicit`. `source` must lack `explicit`."""
    for referrer, old_referrer in {**source.known, **explicit, **proven}.items():
        for new, olds in source.infer_parent_matches(referrer, old_referrer, {}):
            if olds and new in explicit and explicit[new] not in olds:
                yield (
                    f"{referrer} refers to {new.address} where it had {min(olds).address}, and not "
                    f"{explicit[new].address}. Check that the pairs are not swapped."
                )


def _match_attachments(source: TemplateSource, matches: Matches) -> Iterator[tuple[StackAddress, StackAddress]]:
    """Yield the new and old address of unmatched attachments that have the same target, and so are the same object."""
    matched_addresses = {*matches, *matches.values()}
    olds: dict[Hashable, list[StackAddress]] = defaultdict(list)
    news: dict[Hashable, list[StackAddress]] = defaultdict(list)
    for old, kind in source.removed.items():
        if old not in matched_addresses and (key := _get_attachment_key(source.get_recorded_value(old))):
            olds[kind, key].append(old)
    for new, kind in source.added.items() if olds else ():
        if new not in matched_addresses and (key := _get_attachment_key(source.get_declared_value(new, matches))):
            news[kind, key].append(new)
    candidates = ((news[key][0], olds[key][0]) for key in olds if len(olds[key]) == len(news[key]) == 1)
    return ((new, old) for new, old in candidates if not source.compare_pair(new, old, matches).rejection_reason)


def _is_same_attachment(source: TemplateSource, new: StackAddress, old: StackAddress, matches: Matches) -> bool:
    key = _get_attachment_key(source.get_recorded_value(old))
    return key is not None and key == _get_attachment_key(source.get_declared_value(new, matches))


def _get_attachment_key(resource: JsonObject) -> Hashable | None:
    """Return the type and the target of an attachment, or None for another type or an unresolved target."""
    rule, properties = get_deletion_rule(resource["Type"]), resource["Properties"]
    if rule is None or rule.kind is not DependentKind.ATTACHMENT or not isinstance(properties, dict):
        return None
    values = (properties.get(name, []) for name in rule.target_properties)
    targets = tuple(tuple(value) if isinstance(value, list) else (value,) for value in values)
    names = [name for target in targets for name in target]
    return (resource["Type"], targets) if names and all(isinstance(name, str) for name in names) else None


def _find_cleanups_to_forget(states: States, vacated: set[StackAddress]) -> list[StackAddress]:
    """Return the cleanup resources outside `vacated` whose target is in `vacated`."""
    cleanups = {
        StackAddress(stack, dependent.logical_id)
        for stack, logical_ids in group_by_stack(vacated).items()
        for dependent in find_dependents(states[stack], logical_ids, states[stack].headers)
        if dependent.rule.kind is DependentKind.CLEANUP
    }
    return sorted(cleanups - vacated)
