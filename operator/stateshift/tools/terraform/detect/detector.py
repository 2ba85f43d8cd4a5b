"""`detect` and `check` for plans, and `convert` for `moved` and `removed` blocks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from stateshift.api.model import Ref
from stateshift.api.reasons import Reason
from stateshift.api.refactor import RefactorSpec
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.errors import RunError, TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.core.state_diff import IdentityIndex
from stateshift.core.text import format_list
from stateshift.detect import manifest_builder
from stateshift.detect.destroy_check import AllowList, PredictedChanges, exclude_allowed
from stateshift.detect.manifest_builder import MoveSpec
from stateshift.detect.result import DetectionResult
from stateshift.tools.common.detector import HCL_SUFFIXES, Detector, DetectOutput
from stateshift.tools.terraform.addresses import Address, parse_address
from stateshift.tools.terraform.detect import blocks, renames
from stateshift.tools.terraform.detect.plans import MAX_BYTES, Plans, parse_plan
from stateshift.tools.terraform.interlock import StackSummary, render_blocks

_DEFAULT_STACK = "terraform.tfstate"


class TerraformDetector(Detector):
    def detect_moves(self) -> DetectOutput:
        builder = None if self.options.moved_blocks else self.create_builder()
        plans = self._read_plans()
        result = renames.detect_moves(plans, same_provider=self.options.same_provider)
        result = exclude_allowed(result, AllowList(self.options.allow_delete, self.get_address_aliases))
        if builder is None:
            return _create_block_output(result, with_headings=len(plans) > 1)
        manifests, hints = [], []
        move_specs = [MoveSpec.from_detected(move, pin=not self.options.no_pin) for move in result.moves]
        runs = manifest_builder.split_into_runs(move_specs)
        for number, moves in manifest_builder.enumerate_runs(runs):
            is_cross_stack = any(move.old.stack != move.new.stack for move in moves)
            is_new = not all(plans[stack].has_state for stack in {move.new.stack for move in moves})
            manifests.append(builder.build_refactor(moves, number=number, createStack=is_new, interlock=is_cross_stack))
            if is_cross_stack:
                interlock = _render_interlock(manifests[-1]["metadata"]["name"], moves, plans)
                hints.append(f"Add each interlock block to the root module that it names:\n{interlock}")
        if unguarded := [move.new for move in result.moves if not move.guard]:
            note = (
                f"The moves to {format_list(unguarded)} have `guard: false`: they refer to an object that the plan "
                "replaces, so the deploy may replace them too, which a destroy guard would block."
            )
            result = replace(result, notes=(*result.notes, note))
        return DetectOutput(
            manifest_builder.render_manifests(manifests), result, _format_ambiguity_hint(result), "\n".join(hints)
        )

    def predict_changes(self) -> PredictedChanges:
        return renames.predict_changes(self._read_plans())

    def get_address_aliases(self, address: StackAddress) -> Iterable[str]:
        """An instance may be named by its address, or by that of any resource or module that contains it."""
        text = address.address
        return [text, *(text[:end] for end, char in enumerate(text) if char in ".[" and text[:end] != "module")]

    def convert_files(self) -> list[JsonObject]:
        options, builder = self.options, self.create_builder()
        files = list(self._read_blocks())
        moved_blocks = [block for file_blocks, _ in files for block in file_blocks if options.only != "removed"]
        removed = dict.fromkeys(block for _, file_blocks in files for block in file_blocks if options.only != "moved")
        ordered = manifest_builder.order_chained_moves(blocks.create_path_move(old, new) for old, new in moved_blocks)
        for address, (old, new) in product(removed, moved_blocks):
            if blocks.is_overlapping(address, old) or blocks.is_overlapping(address, new):
                raise TerminalError(
                    Reason.NEEDS_TWO_RUNS,
                    f"{address} is removed, and {old} moves to {new}. Terraform moves first, and a StateRefactor "
                    "forgets first. Convert with --only moved, apply that, and then convert with --only removed.",
                )
        if not (moved_blocks or removed):
            return []
        if options.stack is None:
            self.host.print_note(f"The state is assumed to be {_DEFAULT_STACK}. Name another with --stack.")
        stack, fields = Stack(options.stack or _DEFAULT_STACK), {"optional": True} if options.optional else {}
        moves = [MoveSpec(StackAddress(stack, move.old), StackAddress(stack, move.new), fields) for move in ordered]
        if removed:
            self.host.print_note(
                "The manifest sets `interlock: true`, because old code would create a forgotten object again. "
                "Replace the converted blocks in the code with the interlock block that `stateshift plan` prints, or "
                "set `interlock: false`."
            )
        forget = self._pin_forget_items(stack, list(map(str, removed))) if removed else []
        return [builder.build_refactor(moves, stack=stack, forget=forget, interlock=bool(removed))]

    def _pin_forget_items(self, stack: Stack, selectors: Sequence[str]) -> Sequence[str | JsonObject]:
        """Pin each selector to an id from the state, so that a repeated run cannot forget a newer object."""
        if self.options.no_pin:
            return selectors
        pins, cause = {}, "No state was read"
        if self.options.files:
            try:
                pins, cause = self._read_pins(stack, selectors), f"{stack} has no id at that address"
            except RunError as error:
                cause = f"The state could not be read ({error.message})"
        if unpinned_text := format_list(selector for selector in selectors if selector not in pins):
            hint = "add the ids from `stateshift plan`"
            self.host.print_note(f"{cause}, so `forget` pins no `id` for {unpinned_text}: {hint}.")
        return [pins.get(selector, selector) for selector in selectors]

    def _read_pins(self, stack: Stack, selectors: Sequence[str]) -> dict[str, JsonObject]:
        """A pin on a module or a resource needs to match only one instance, so prefer one whose id is unique."""
        store = self.host.open_store()
        backend = store.backend
        stack = Stack(backend.states.normalize_stack_name(stack.name))
        state = backend.states.read(stack.name)
        spec = RefactorSpec.model_construct(store_ref=Ref(name=store.name), stack=stack.name)
        address_map = backend.format.create_address_map("", spec, stack, {stack: state})
        index, pins = IdentityIndex(state), {}
        for selector in selectors:
            addresses = address_map.select_addresses(StackAddress(stack, selector))
            identities = (state.get_identity(address.address) for address in addresses)
            if candidates := [identity for identity in identities if identity and identity.id]:
                identity = max(candidates, key=index.is_unique)
                pins[selector] = {"address": selector, "type": identity.type, "id": identity.id}
        return pins

    def _read_plans(self) -> Plans:
        """A plan that has no stack name is keyed by the name of its file."""
        plans = {}
        for stack_name, file in self.options.plans:
            location = "stdin" if file == "-" else file
            if (stack := Stack(stack_name or location)) in plans:
                raise TerminalError(Reason.AMBIGUOUS, f"--plan names {stack} twice. Give one plan for each state.")
            plans[stack] = parse_plan(self.host.read_file(file, MAX_BYTES), location)
        return plans

    def _read_blocks(self) -> Iterator[tuple[list[tuple[Address, Address]], list[Address]]]:
        module = parse_address(self.options.module, wildcards=True) if self.options.module else Address()
        if module.resource:
            raise TerminalError(Reason.INVALID_ADDRESS, f"--module {module} is a resource. Write it as module.NAME.")
        for path in map(Path, self.options.paths):
            children = (file for file in sorted(path.glob("[!.]*")) if file.name.endswith(HCL_SUFFIXES))
            for file in children if path.is_dir() else [path]:
                yield blocks.parse_blocks(self.host.read_file(file, blocks.MAX_BYTES), str(file), module.module)


def _render_interlock(run_name: str, moves: Sequence[MoveSpec], plans: Plans) -> str:
    summaries = {}
    for stack in {address.stack for move in moves for address in (move.old, move.new)}:
        plan = plans[stack]
        sources = [parse_address(move.old.address) for move in moves if move.old.stack == stack]
        declared = [parse_address(instance.address) for instance in plan.instances if instance.change.after is not None]
        summaries[stack] = StackSummary(sources, declared, sources, plan.terraform_version, may_be_opentofu=True)
    return "\n".join(render_blocks(run_name, summaries))


def _create_block_output(result: DetectionResult, *, with_headings: bool) -> DetectOutput:
    moves = tuple(move for move in result.moves if move.old.stack == move.new.stack)
    code = _render_moved_blocks(((move.old, move.new) for move in moves), with_headings=with_headings)
    omitted = format_list(move.old for move in result.moves if move.old.stack != move.new.stack)
    error = omitted and f"No `moved` block can take {omitted} to another state. Run this again without --moved-blocks."
    return DetectOutput(code, replace(result, moves=moves), _format_ambiguity_hint(result), error=error)


def _render_moved_blocks(moves: Iterable[tuple[StackAddress, StackAddress]], *, with_headings: bool) -> str:
    texts, previous_stack = [], None
    for old, new in moves:
        heading = ""
        if with_headings and old.stack != previous_stack:  # A line break in the name would end the comment.
            heading = f"# For {''.join(char if char.isprintable() else ascii(char)[1:-1] for char in str(old.stack))}\n"
        texts.append(heading + blocks.render_moved_block(old.address, new.address))
        previous_stack = old.stack
    return "\n".join(texts)


def _format_ambiguity_hint(result: DetectionResult) -> str:
    guesses = list(result.guess_ambiguous_moves())
    code = _render_moved_blocks(((old, new) for old, new in guesses if old.stack == new.stack), with_headings=True)
    moves = "".join(f"  {old} -> {new}\n" for old, new in guesses if old.stack != new.stack)
    code_hint = code and f"These pairs are guesses. Correct them, add them to the code and plan again:\n{code}"
    move_hint = (
        moves and f"These pairs are guesses. Correct them, and add them to the StateRefactor's `moves`:\n{moves}"
    )
    return code_hint + move_hint
