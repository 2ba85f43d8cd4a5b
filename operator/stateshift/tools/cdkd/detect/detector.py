"""`detect` and `check` for a cloud assembly, and `convert` for the mapping files of `cdk refactor`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from stateshift.api.reasons import Reason
from stateshift.api.refactor import TemplateInputs
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.core.text import format_list
from stateshift.detect import manifest_builder
from stateshift.detect.destroy_check import AllowList, PredictedChanges, exclude_allowed
from stateshift.detect.manifest_builder import ManifestBuilder, MoveSpec, PathMove
from stateshift.detect.source import Matches
from stateshift.tools.cdkd import names
from stateshift.tools.cdkd.detect import assembly, renames
from stateshift.tools.cdkd.state import States
from stateshift.tools.common.detector import Detector, DetectorHost, DetectOutput

if TYPE_CHECKING:
    from stateshift.tools.cdkd.detect.app_loader import AppLoader

_Entry = tuple[StackAddress, StackAddress]


class CdkdDetector(Detector):
    def detect_moves(self) -> DetectOutput:
        options, loader = self.options, self._create_loader()
        entries = self._read_mapping([options.mapping], loader.account) if options.mapping else []
        selected = [(old, new) for old, new in entries if {old.stack, new.stack} & loader.templates.keys()]
        states = loader.read_states(sorted({*loader.templates, *(end.stack for entry in selected for end in entry)}))
        pending = _find_pending_entries(selected, states, loader.templates)
        result = loader.detect_moves(states, pending)
        result = exclude_allowed(result, AllowList(options.allow_delete, self.get_address_aliases))
        skipped_moves = {
            "are for other stacks or regions": set(entries) - set(selected),
            "have been made already": {(old, new) for old, new in selected if new not in pending},
        }
        notes = [
            f"The mapping's moves of {format_list(old for old, _ in sorted(moves))} {cause}."
            for cause, moves in skipped_moves.items()
            if moves
        ]
        forget_items: dict[Stack, list[JsonObject]] = defaultdict(list)
        for address in result.cleanups_to_forget:
            header = states[address.stack].get_record_header(address.address)
            pin = {"id": header.physical_id} if header.physical_id and not options.no_pin else {}
            forget_items[address.stack].append({"address": address.address, "type": header.resource_type, **pin})
        move_specs = [MoveSpec.from_detected(move, pin=not options.no_pin) for move in result.moves]
        runs = manifest_builder.split_into_runs(move_specs)
        manifests = _build_manifests(self.create_builder(loader.format_stack), runs, forget_items)
        guesses = [*selected, *result.guess_ambiguous_moves()]
        mapping = _render_mapping(loader.account, guesses) if result.ambiguities else ""
        return DetectOutput(
            manifest_builder.render_manifests(manifests),
            replace(result, notes=(*loader.notes, *notes, *result.notes)),
            f"These pairs are guesses. Save them to a file, correct them, and pass it as --mapping:\n{mapping}",
        )

    def predict_changes(self) -> PredictedChanges:
        return self._create_loader().predict_changes()

    def get_address_aliases(self, address: StackAddress) -> Iterable[str]:
        return renames.get_address_aliases(address)

    def convert_files(self) -> list[JsonObject]:
        builder, fields = self.create_builder(), {"optional": True} if self.options.optional else {}
        entries = self._read_mapping(self.options.paths, self.options.account)
        moves = sorted((MoveSpec(old, new, fields) for old, new in entries), key=lambda move: _get_region(move.old))
        regions = groupby(moves, lambda move: _get_region(move.old))
        runs = [run for _, region_moves in regions for run in manifest_builder.split_into_runs(list(region_moves))]
        return [builder.build_refactor(run, number=number) for number, run in manifest_builder.enumerate_runs(runs)]

    def _create_loader(self) -> "AppLoader":
        from stateshift.tools.cdkd.detect.app_loader import AppLoader  # `convert` does not need the AWS SDK.

        options = self.options
        assert options.cdk_out
        inputs = TemplateInputs.model_construct(
            account=options.account, availability_zones=options.zones, parameters=options.parameters, ssm=options.ssm
        )
        reader = _DirectoryReader(Path(options.cdk_out), self.host)
        return AppLoader(self.host.open_store(), reader, inputs, options.stacks)

    def _read_mapping(self, paths: Iterable[str], account: str | None) -> list[_Entry]:
        """Return the entries for `account`, or for the only account, in an order in which they can be applied."""
        environments = self.host.read_mappings(paths)
        accounts = sorted({environment.account for environment in environments})
        account = account or (accounts[0] if len(accounts) == 1 else None)
        if accounts and account not in accounts:
            hint = f"and not for {account}" if account else "so choose one with --account"
            message = f"The mapping is for the accounts {format_list(accounts)}, {hint}."
            raise TerminalError(Reason.WRONG_ACCOUNT, message)
        entries = [
            (_add_region(old, environment.region), _add_region(new, environment.region))
            for environment in environments
            if environment.account == account
            for old, new in environment.moves
        ]
        entries = sorted((new, old) if self.options.revert else (old, new) for old, new in entries)
        by_move = {PathMove(str(old), str(new), (old,), (new,)): (old, new) for old, new in entries}
        return [by_move[move] for move in manifest_builder.order_simultaneous_moves(by_move)]


@dataclass(frozen=True)
class _DirectoryReader:
    directory: Path
    host: DetectorHost

    def get_location(self, name: str = "") -> str:
        return str(self.directory / name)

    def list_names(self) -> Iterable[str]:
        return [file.name for file in self.directory.glob("*")]

    def read(self, name: str) -> bytes | None:
        file = self.directory / name
        return self.host.read_file(file, assembly.MAX_FILE_BYTES) if file.is_file() else None


def _find_pending_entries(
    entries: Iterable[_Entry], states: States, templates: Mapping[Stack, assembly.Template]
) -> Matches:
    """Return the `entries` that have not been applied. Raises `TerminalError` for one that cannot be applied."""
    pending = {}
    for old, new in entries:
        has_old, has_new = (address.address in states[address.stack].records for address in (old, new))
        if not (has_old or has_new):
            message = f"The mapping moves {old}, which is not in state. Correct it."
            raise TerminalError(Reason.ADDRESS_NOT_FOUND, message)
        if has_old and (has_new or (old.stack in templates and old.address in templates[old.stack].resources)):
            conflict = f"{new.address} is in state already" if has_new else f"the code still declares {old.address}"
            message = f"The mapping moves {old} to {new}, but {conflict}. Correct it."
            raise TerminalError(Reason.DESTINATION_OCCUPIED, message)
        if has_old:
            pending[new] = old
    return pending


def _build_manifests(
    builder: ManifestBuilder, runs: Sequence[Sequence[MoveSpec]], forget_items: Mapping[Stack, list[JsonObject]]
) -> list[JsonObject]:
    """A manifest forgets only in its own `stack`, so each other stack gets one before the first move."""
    parts: list[tuple[Stack, Sequence[MoveSpec], list[JsonObject]]] = []
    for index, moves in enumerate(runs):
        stack = moves[0].old.stack
        if index == 0:
            parts += ((other_stack, (), items) for other_stack, items in forget_items.items() if other_stack != stack)
        parts.append((stack, moves, forget_items.get(stack, []) if index == 0 else []))
    return [
        builder.build_refactor(moves, number=number, stack=stack, forget=items)
        for number, (stack, moves, items) in manifest_builder.enumerate_runs(parts)
    ]


def _render_mapping(account: str | None, entries: Iterable[_Entry]) -> str:
    regions: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        old, new = (f"{names.split_stack_name(address.stack.name)[0]}.{address.address}" for address in entry)
        regions[_get_region(entry[0])][old] = new
    environments = [{"account": account or "", "region": name, "resources": moves} for name, moves in regions.items()]
    return json.dumps({"environments": environments}, indent=2)


def _get_region(address: StackAddress) -> str:
    return names.split_stack_name(address.stack.name)[1]


def _add_region(address: StackAddress, region: str) -> StackAddress:
    return StackAddress(Stack(names.normalize_stack_name(f"{address.stack.name}/{region}", region)), address.address)
