"""Resolution of an argument's references, through variables, outputs and `each`, to resource instances.

A plan lists what an expression refers to, but not how the expression uses it. Local values are not listed at all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from stateshift.core.changes import Stack, StackAddress
from stateshift.tools.terraform import addresses
from stateshift.tools.terraform.addresses import InstanceKey, ModuleCall, ModulePath
from stateshift.tools.terraform.detect import plans
from stateshift.tools.terraform.detect.plans import Block, Expression, Instance, PlanFile

_MAX_TARGET_INSTANCES = 256
_KEY_OBJECTS = {ModuleCall("each"), ModuleCall("count")}
_CONSTANT_OBJECTS = {"count", "path", "terraform", "tofu"}

Traversal = tuple[ModuleCall, ...]


class Target(NamedTuple):
    """The value comes from some of `addresses`, and from `attribute` if the reference names one."""

    addresses: tuple[StackAddress, ...]
    attribute: str | None = None
    is_inferred_from_key: bool = False
    """Whether the instance was selected only because it has the key of the referring instance."""


UNRESOLVED = Target(())
"""A target that the plan does not show."""


class _Scope(NamedTuple):
    """The module instance and the block instance in which an expression is evaluated."""

    module: ModulePath
    key: InstanceKey = None
    for_each: tuple[str, ...] = ()


class ReferenceIndex:
    def __init__(self, stack: Stack, plan: PlanFile) -> None:
        self._root = plan.configuration.root_module
        self._instances: dict[tuple[ModulePath, str], dict[InstanceKey, StackAddress]] = defaultdict(dict)
        self._module_keys: dict[tuple[ModulePath, str], dict[InstanceKey, None]] = defaultdict(dict)
        self._get_module = cache(self._register_module)
        self._get_blocks = cache(lambda names: {block.address: block for block in self._get_config(names).resources})
        self._target_cache: dict[tuple[_Scope, tuple[str, ...]], tuple[Target, ...]] = {}
        for instance in plan.instances:
            if instance.change.after is not None:
                module, _ = self._get_module(instance.module_address)
                self._instances[module, instance.block_address][instance.index] = StackAddress(stack, instance.address)

    def get_block(self, instance: Instance) -> Block | None:
        return self._get_blocks(self._get_module(instance.module_address)[1]).get(instance.block_address)

    def resolve_references(self, instance: Instance, references: Sequence[str]) -> tuple[Target, ...]:
        block, (module, _) = self.get_block(instance), self._get_module(instance.module_address)
        scope = _Scope(module, instance.index, _get_references(block.for_each_expression if block else None))
        try:
            return self._resolve_all(scope, tuple(references))
        except RecursionError:
            return (UNRESOLVED,)

    def _register_module(self, address: str) -> tuple[ModulePath, tuple[str, ...]]:
        module = addresses.parse_address(address).module if address else ()
        for depth, call in enumerate(module):
            self._module_keys[module[:depth], call.name][call.key] = None
        return module, _get_call_names(module)

    def _get_config(self, call_names: Sequence[str]) -> plans.Module:
        config = self._root
        for name in call_names:
            config = config.module_calls.get(name, plans.ModuleCall()).module
        return config

    def _resolve_all(self, scope: _Scope, references: tuple[str, ...]) -> tuple[Target, ...]:
        if (scope, references) not in self._target_cache:
            self._target_cache[scope, references] = (UNRESOLVED,)  # The result for a cyclic reference.
            traversals = _parse_references(references)
            key_count = sum(steps[0] in _KEY_OBJECTS and steps[1].name != "value" for steps in traversals)
            # With exactly one other reference, the block's own key is most likely the index into that reference.
            key = scope.key if key_count and len(traversals) - key_count == 1 else None
            targets = (target for steps in traversals for target in self._resolve_traversal(scope, steps, key))
            self._target_cache[scope, references] = tuple(dict.fromkeys(targets))
        return self._target_cache[scope, references]

    def _resolve_traversal(self, scope: _Scope, steps: Traversal, key: InstanceKey) -> Iterator[Target]:
        root = steps[0].name
        if root == "var":
            targets = self._resolve_variable(scope.module, steps)
            selects_part = steps[2:] or steps[1].key is not None or key is not None
            yield from _merge_targets(targets) if selects_part else targets
        elif root == "module":
            yield from self._resolve_output(scope.module, steps, key)
        elif root == "each":
            yield from self._resolve_each_value(scope) if steps[1].name == "value" else ()
        elif root not in _CONSTANT_OBJECTS:
            yield from self._resolve_resource(scope.module, steps, key)

    def _resolve_resource(self, module: ModulePath, steps: Traversal, key: InstanceKey) -> Iterator[Target]:
        length = 3 if steps[0].name == "data" else 2
        resource, attributes = steps[:length], steps[length:]
        instances = self._instances.get((module, ".".join(step.name for step in resource)), {})
        keys = _select_keys(instances, resource[-1].key, key)
        if steps[0].name in ("local", "self", "ephemeral") or len(keys) > _MAX_TARGET_INSTANCES:
            yield UNRESOLVED
        elif keys:
            is_inferred = len(instances) > len(keys) and resource[-1].key is None
            yield Target(tuple(instances[key] for key in keys), attributes[0].name if attributes else None, is_inferred)

    def _resolve_variable(self, module: ModulePath, steps: Traversal) -> Sequence[Target]:
        call = self._get_config(_get_call_names(module[:-1])).module_calls.get(module[-1].name) if module else None
        if call is None:
            return ()
        scope = _Scope(module[:-1], module[-1].key, _get_references(call.for_each_expression))
        return self._resolve_all(scope, _get_references(call.expressions.get(steps[1].name)))

    def _resolve_output(self, module: ModulePath, steps: Traversal, key: InstanceKey) -> Iterator[Target]:
        call_name, literal_key = steps[1]
        config = self._get_config((*_get_call_names(module), call_name))
        outputs = [output for name, output in config.outputs.items() if not steps[2:] or steps[2].name == name]
        instances = self._module_keys.get((module, call_name), {literal_key: None})
        keys = _select_keys(instances, literal_key, key)
        if not outputs or len(keys) > _MAX_TARGET_INSTANCES:
            yield UNRESOLVED
            return
        targets: list[Target] = []
        for scope in (_Scope((*module, ModuleCall(call_name, key))) for key in keys):
            for output in outputs:
                targets += self._resolve_all(scope, _get_references(output.expression))
        is_inferred = len(instances) > len(keys) and literal_key is None
        for target in _merge_targets(targets) if len(keys) > 1 or len(outputs) > 1 else targets:
            yield target._replace(is_inferred_from_key=True) if is_inferred and target.addresses else target

    def _resolve_each_value(self, scope: _Scope) -> Iterator[Target]:
        traversals, outer_scope = _parse_references(scope.for_each), scope._replace(for_each=())
        if len(traversals) != 1:
            yield from _merge_targets(self._resolve_all(outer_scope, scope.for_each))
        else:
            yield from self._resolve_traversal(outer_scope, traversals[0], scope.key)


def _get_references(expression: Expression | None) -> tuple[str, ...]:
    return tuple(expression.references) if expression else ()


def _get_call_names(module: ModulePath) -> tuple[str, ...]:
    return tuple(call.name for call in module)


def _select_keys(instances: Mapping[InstanceKey, object], literal: InstanceKey, own: InstanceKey) -> list[InstanceKey]:
    """Return the `literal` key in the reference, or else the referring instance's `own` key, or else every key."""
    if literal is not None:
        return [literal] if literal in instances else []
    return [own] if own is not None and own in instances else list(islice(instances, _MAX_TARGET_INSTANCES + 1))


def _merge_targets(targets: Sequence[Target]) -> list[Target]:
    """Combine `targets` into one, for a value that may come from any of them."""
    if len(targets) < 2:
        return list(targets)
    merged = tuple(dict.fromkeys(address for target in targets for address in target.addresses))
    is_unresolved = UNRESOLVED in targets or len(merged) > _MAX_TARGET_INSTANCES
    return [UNRESOLVED] * is_unresolved + [Target(merged)] * (0 < len(merged) <= _MAX_TARGET_INSTANCES)


@lru_cache(maxsize=4096)
def _parse_references(references: tuple[str, ...]) -> list[Traversal]:
    """Parse `references`, skipping the prefixes that a plan lists after each reference."""
    traversals: list[Traversal] = []
    for index, text in enumerate(references):
        if index == 0 or not references[index - 1].startswith((f"{text}.", f"{text}[")):
            try:
                steps = tuple(addresses.parse_traversal(text))
            except addresses.AddressSyntaxError:
                steps = ()
            traversals.append(steps if len(steps) > 1 else (ModuleCall("local"), ModuleCall("")))
    return traversals
