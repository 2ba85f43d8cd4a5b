"""The output of `terraform show -json PLAN`. Its values include secrets in plain text."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.changes import ResourceIdentity, Stack
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import JsonObject, decode_json
from stateshift.detect.compare import ABSENT, Path, get_at_path, iter_leaves
from stateshift.detect.inputs import decode_text, parse_json, require_max_depth
from stateshift.tools.terraform.resources import MAX_ID_LENGTH

MAX_BYTES = 512 * 2**20
_BUILT_IN_PROVIDER = "terraform.io/builtin/terraform"
_NON_ACCOUNT_SETTINGS = {"default_tags", "ignore_tags", "default_labels", "max_retries", "retry_mode", "region"}
_EXPECTED_INPUT = "a plan as `terraform show -json PLAN` prints it"
_UNSAVED_PLAN_HINT = (
    "See what `plan` printed. `Provider configuration not present` for an alias `stateshift_NAME` means that the "
    "code does not match the run NAME, so deploy code that does. If the alias ends in `--guard` and the change is "
    "intended, run `stateshift unguard NAME` (with `-` for each `_`) or set `guard: false`, and plan again."
)


class Change(msgspec.Struct):
    actions: tuple[str, ...]
    before: JsonObject | None = None
    after: JsonObject | None = None
    after_unknown: Any = None
    before_sensitive: msgspec.Raw = msgspec.Raw(b"false")
    after_sensitive: msgspec.Raw = msgspec.Raw(b"false")
    replace_paths: list[list[str | int]] = []

    @property
    def unknown_mask(self) -> JsonObject:
        """For each attribute of `after`, which parts of its value are unknown."""
        return self.after_unknown if isinstance(self.after_unknown, dict) else {}


class Instance(msgspec.Struct):
    address: str
    type: str
    name: str
    change: Change
    mode: Literal["managed", "data", "ephemeral"] = "managed"
    module_address: str = ""
    index: int | str | None = None
    provider_name: str = ""
    deposed: str | None = None
    previous_address: str | None = None
    action_reason: str = ""

    @property
    def block_address(self) -> str:
        """The address of the instance's block, relative to its module."""
        return f"{'data.' if self.mode == 'data' else ''}{self.type}.{self.name}"

    @property
    def is_built_in(self) -> bool:
        return self.provider_name == _BUILT_IN_PROVIDER

    def get_identity(self) -> ResourceIdentity:
        """Return the identity before the change, without the id if it contains a sensitive value."""
        before = self.change.before or {}
        id = before.get("id")
        if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_LENGTH:
            return ResourceIdentity(self.type)
        paths = _list_sensitive_paths(self.change.before_sensitive)
        secrets = (leaf for path in paths for _, leaf in iter_leaves(get_at_path(before, path)))
        return ResourceIdentity(self.type, None if any(secret and str(secret) in id for secret in secrets) else id)


class Expression(msgspec.Struct):
    references: list[str] = []


class Block(msgspec.Struct):
    address: str
    provider_config_key: str = ""
    expressions: JsonObject = {}
    for_each_expression: Expression | None = None


class Output(msgspec.Struct):
    expression: Expression | None = None


class Module(msgspec.Struct):
    resources: list[Block] = []
    outputs: dict[str, Output] = {}
    module_calls: dict[str, "ModuleCall"] = {}


class ModuleCall(msgspec.Struct):
    module: Module = msgspec.field(default_factory=Module)
    expressions: dict[str, Expression] = {}
    for_each_expression: Expression | None = None


class Provider(msgspec.Struct):
    full_name: str = ""
    alias: str = ""
    expressions: JsonObject = {}

    @property
    def constant_region(self) -> Any:
        region = get_at_path(self.expressions, ("region", "constant_value"))
        return None if region is ABSENT else region


class Configuration(msgspec.Struct):
    provider_config: dict[str, Provider] = {}
    root_module: Module = msgspec.field(default_factory=Module)


class PriorInstance(msgspec.Struct):
    address: str
    mode: str = "managed"
    depends_on: list[str] = []


class PriorModule(msgspec.Struct):
    resources: list[PriorInstance] = []
    child_modules: list["PriorModule"] = []


class PriorValues(msgspec.Struct):
    root_module: PriorModule = msgspec.field(default_factory=PriorModule)


class PriorState(msgspec.Struct):
    values: PriorValues = msgspec.field(default_factory=PriorValues)


class PlanFile(msgspec.Struct):
    format_version: Annotated[str, msgspec.Meta(max_length=16)]
    terraform_version: str | None = None
    resource_changes: list[Instance] | None = None
    planned_values: msgspec.Raw = msgspec.Raw()
    configuration: Configuration = msgspec.field(default_factory=Configuration)
    prior_state: PriorState = msgspec.field(default_factory=PriorState)
    variables: JsonObject = {}
    errored: bool = False
    complete: bool = True

    @property
    def instances(self) -> list[Instance]:
        return self.resource_changes or []

    @property
    def has_state(self) -> bool:
        return any(instance.mode == "managed" and instance.change.before is not None for instance in self.instances)

    @property
    def is_partial(self) -> bool:
        """Whether `-target`, `-exclude` or `-refresh-only` left objects out of a plan that did not fail.

        OpenTofu, and Terraform before 1.8, omit `complete`. A full plan has a change for every managed instance.
        """
        planned_addresses = {instance.address for instance in self.instances}
        is_complete = self.complete and all(prior.address in planned_addresses for prior in self.list_prior_instances())
        return not (is_complete or self.errored)

    def list_prior_instances(self) -> list[PriorInstance]:
        """Return the managed instances of the refreshed state, at their addresses after any `moved` block."""
        modules = [self.prior_state.values.root_module]
        for module in modules:
            modules += module.child_modules
        return [prior for module in modules for prior in module.resources if prior.mode == "managed"]


Plans = Mapping[Stack, PlanFile]


def parse_plan(body: bytes, file: str) -> PlanFile:
    if body.startswith(b"PK"):
        raise TerminalError(
            Reason.INVALID_INPUT, f"{file} is a saved plan. Pass the output of `terraform show -json {file}`."
        )
    text = decode_text(body, file, MAX_BYTES)
    if not text or text.isspace():
        raise TerminalError(Reason.INVALID_INPUT, f"{file} is not {_EXPECTED_INPUT}: it is empty. {_UNSAVED_PLAN_HINT}")
    plan = parse_json(text, PlanFile, file, _EXPECTED_INPUT)
    if plan.resource_changes is None and not (plan.planned_values or plan.errored):
        raise TerminalError(
            Reason.INVALID_INPUT, f"{file} is not {_EXPECTED_INPUT}. Without PLAN, that command prints the state."
        )
    if plan.format_version.partition(".")[0] not in ("0", "1"):
        message = f"{file} has format {plan.format_version}, and this release reads format 1. Upgrade stateshift."
        raise TerminalError(Reason.INVALID_INPUT, message)
    changes = [instance.change for instance in plan.instances if instance.change.actions != ("no-op",)]
    values = [value for change in changes for value in (change.before, change.after, change.after_unknown)]
    expressions = [provider.expressions for provider in plan.configuration.provider_config.values()]
    modules = [plan.configuration.root_module]
    for module in modules:
        modules += (call.module for call in module.module_calls.values())
        expressions += (block.expressions for block in module.resources)
    require_max_depth([*values, *expressions, plan.variables], file)
    return plan


def redact_path(path: Path, *instances: Instance) -> Path:
    """Truncate `path` at the first sensitive value, because the keys of a sensitive map are part of the secret."""
    changes = [instance.change for instance in instances]
    masks = (mask for change in changes for mask in (change.before_sensitive, change.after_sensitive))
    sensitive_paths = {sensitive_path for mask in masks for sensitive_path in _list_sensitive_paths(mask)}
    return next((path[: end or 1] for end in range(len(path)) if path[:end] in sensitive_paths), path)


def _list_sensitive_paths(mask: msgspec.Raw) -> list[Path]:
    if b"true" not in bytes(mask):
        return []
    return [path for path, leaf in iter_leaves(decode_json(mask, object, "The plan")) if leaf == (True,)]


def has_same_provider(old_plan: PlanFile, old: Instance, new_plan: PlanFile, new: Instance, config_key: str) -> bool:
    """Return whether `old` has the account and region of `new`, whose provider block has the key `config_key`.

    A plan does not say which provider block a deleted object used, so every possible block must be equivalent.
    """
    blocks = [
        block
        for block in old_plan.configuration.provider_config.values()
        if block.full_name == old.provider_name and not block.alias.startswith("stateshift_")
    ]
    new_block = new_plan.configuration.provider_config.get(config_key)
    if new_block is None or (old_plan is new_plan and len(blocks) < 2):
        return len(blocks) < 2
    region = _get_region(old.change.before or {})
    is_same_region = region is not None and region == (new.change.after or {}).get("region", new_block.constant_region)
    candidates = [block for block in blocks if not is_same_region or block.constant_region in (None, region)] or blocks
    if old_plan is new_plan:
        if not is_same_region and any(block.alias != new_block.alias for block in blocks):
            return False
        candidates = [block for block in candidates if block.alias or block.expressions]  # The others only inherit.
    ignored_settings = _NON_ACCOUNT_SETTINGS if is_same_region else _NON_ACCOUNT_SETTINGS - {"region"}
    expected = _get_settings(new_plan, new_block, ignored_settings)
    return all(_get_settings(old_plan, block, ignored_settings) == expected for block in candidates)


def _get_settings(plan: PlanFile, block: Provider, ignored: set[str]) -> tuple[JsonObject, JsonObject]:
    """Return the expressions of `block` that are not `ignored`, and the variables that they use."""
    settings = {name: expression for name, expression in block.expressions.items() if name not in ignored}
    references = {leaf for path, leaf in iter_leaves(settings) if "references" in path}
    return settings, {name: value for name, value in plan.variables.items() if f"var.{name}" in references}


def _get_region(attributes: JsonObject) -> Any:
    arn_parts = str(attributes.get("arn", "")).split(":")
    return attributes.get("region") or (arn_parts[3] if len(arn_parts) > 5 else None) or None
