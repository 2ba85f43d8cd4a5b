"""The interlock: a state entry that makes old code fail, and the HCL that makes new code fail on the old state.

The entry names a provider alias that only the new code declares.

A state that vacates an address gets `moved` blocks that fail only while the state holds that address, so new
workspaces and `terraform test` work. Any other state looks like a new workspace until the run has written it.
It gets a postcondition that fails in both cases, until an expiry date.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from uuid import UUID

from stateshift.api.reasons import Reason
from stateshift.core.changes import Change, ResourceIdentity, Stack, StackAddress
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import encode_raw
from stateshift.tools.terraform.addresses import Address, ModulePath, ProviderAddress, iterate_calls, quote_string
from stateshift.tools.terraform.resources import Instance

RESOURCE_TYPE = "terraform_data"
EXPIRY_PERIOD = timedelta(days=30)
MAX_MOVED_BLOCKS = 20  # One match fails the plan. The others cover workspaces that lack some of the objects.

_PLANTIMESTAMP_VERSION = (1, 5)
_TERRAFORM_CROSS_TYPE_MOVE_VERSION = (1, 8)
_OPENTOFU_CROSS_TYPE_MOVE_VERSION = (1, 10)
_LABEL_PREFIX = "stateshift_"
_ENTRY_ID = re.compile(r"stateshift:([a-z0-9.-]+):[0-9a-f]+")


@dataclass(frozen=True)
class StackSummary:
    """What a run does to the addresses of one state, and which binary wrote that state."""

    sources: Collection[Address]
    """The instances that the run moves or forgets in every environment."""
    final_addresses: Collection[Address]
    """The instances that the state holds after the run."""
    selectors: Collection[Address]
    """The source addresses as the manifest gives them."""
    binary_version: str | None
    may_be_opentofu: bool


def format_label(interlock_name: str) -> str:
    """Return the resource name and provider alias of the interlock."""
    # A name contains no `_`, so `a-b` and `a.b` stay distinct when a dot becomes a dash.
    return _LABEL_PREFIX + re.sub(r"[^a-z0-9.]", "_", interlock_name).replace(".", "-")


def create_change(interlock_name: str, run_name: str, stack: Stack) -> Change:
    """Return the change that adds the entry to `stack`.

    The id names the run. It is deterministic, so that an approval stays valid, and differs in each stack.
    """
    address = f"{RESOURCE_TYPE}.{format_label(interlock_name)}"
    entry_id = f"stateshift:{run_name}:{_hash_entry(address, str(stack)).hex()}"
    return Change(None, StackAddress(stack, address), ResourceIdentity(RESOURCE_TYPE, entry_id))


def is_interlock(change: Change) -> bool:
    """Return whether `change`, from the plan of a StateRefactor, adds an interlock entry."""
    return change.before is None and is_interlock_address(change.destination.address)


def is_interlock_address(address: str) -> bool:
    return address.startswith(f"{RESOURCE_TYPE}.{_LABEL_PREFIX}")


def require_available(interlock_name: str, run_name: str, entry: StackAddress, identity: ResourceIdentity) -> None:
    """Refuse `interlock_name` if another run wrote the existing `entry`.

    Code that is old for this run already declares that entry, so it would not fail. An entry that Terraform
    created or imported in a new workspace belongs to no run.
    """
    owner_run = _find_owner_run(interlock_name, entry, identity)
    if owner_run not in (None, run_name):
        raise TerminalError(
            Reason.DESTINATION_OCCUPIED,
            f"{entry} is the interlock of StateRefactor {owner_run}, so it cannot protect {run_name}. "
            f"Set `spec.interlockName` to a name other than {interlock_name}.",
        )


def create_instance(address: Address, identity: ResourceIdentity) -> Instance:
    """Return a `terraform_data` instance whose provider alias is its own resource name."""
    assert address.resource
    value = {"value": "run", "type": "string"}
    attributes = {"id": identity.id, "input": value, "output": value, "triggers_replace": None}
    values = {"schema_version": 0, "attributes": attributes, "sensitive_attributes": []}
    fields = {name: encode_raw(value) for name, value in values.items()}
    provider = ProviderAddress((), 'provider["terraform.io/builtin/terraform"]', f".{address.resource.name}", "")
    return Instance((fields,), provider, {"mode": encode_raw("managed"), "type": encode_raw(RESOURCE_TYPE)})


def _find_owner_run(interlock_name: str, entry: StackAddress, identity: ResourceIdentity) -> str | None:
    if match := _ENTRY_ID.fullmatch(identity.id or ""):
        return match[1]
    # Release 0.1.0 named each entry after its run, and stored only the hash as the id.
    released_ids = {str(UUID(bytes=_hash_entry(entry.address, name))) for name in (str(entry.stack), entry.stack.name)}
    return interlock_name if identity.id in released_ids else None


def _hash_entry(address: str, stack_name: str) -> bytes:
    return hashlib.sha256(f"{address}\n{stack_name}".encode()).digest()[:16]


def render_blocks(interlock_name: str, summaries: Mapping[Stack, StackSummary]) -> tuple[str, ...]:
    """Return each distinct block. If the run has several stacks, a first comment names the block's stacks."""
    stacks_by_block: dict[str, list[str]] = defaultdict(list)
    for stack in sorted(summaries):
        stacks_by_block[_render_block(interlock_name, summaries[stack])].append(quote_string(str(stack)))
    if len(summaries) == 1:
        return tuple(stacks_by_block)
    return tuple(f"# For the root module of {', '.join(names)}.\n{block}" for block, names in stacks_by_block.items())


def _render_block(interlock_name: str, summary: StackSummary) -> str:
    label = format_label(interlock_name)
    header = f"""\
provider "terraform" {{ alias = "{label}" }}
resource "{RESOURCE_TYPE}" "{label}" {{
  provider = terraform.{label}
"""
    # Older binaries reject a `moved` block between two resource types, whatever the state holds.
    minimum = _OPENTOFU_CROSS_TYPE_MOVE_VERSION if summary.may_be_opentofu else _TERRAFORM_CROSS_TYPE_MOVE_VERSION
    if _is_at_least(summary.binary_version, minimum) and (vacated_addresses := _find_vacated_addresses(summary)):
        return f'{header}  input    = "run"\n}}\n{_render_moved_blocks(interlock_name, vacated_addresses)}'
    value = '"not-run"'
    if _is_at_least(summary.binary_version, _PLANTIMESTAMP_VERSION):
        expiry = datetime.now(UTC) + EXPIRY_PERIOD
        value = f'timecmp(plantimestamp(), "{expiry:%Y-%m-%d}T00:00:00Z") > 0 ? "expired" : {value}'
    return f"""\
{header}  input    = {value}
  lifecycle {{
    ignore_changes = [input]
    postcondition {{
      condition     = self.input != "not-run"
      error_message = {quote_string(f"StateRefactor {interlock_name} has not run on this state.")}
    }}
  }}
}}
"""


def _render_moved_blocks(interlock_name: str, vacated: Mapping[Address, bool]) -> str:
    """Move each address to a resource that has no instances and cannot be destroyed."""
    prefix = f"{format_label(interlock_name)}_not_run"
    resource_names: dict[str, None] = {}
    blocks = []
    for index, (address, is_whole_resource) in enumerate(vacated.items()):
        # Two `moved` blocks cannot share a destination.
        name, key = (f"{prefix}_{index}", "") if is_whole_resource else (prefix, f'["{index}"]')
        resource_names[name] = None
        blocks.append(f"moved {{\n  from = {address}\n  to   = {RESOURCE_TYPE}.{name}{key}\n}}\n")
    resources = (
        f'resource "{RESOURCE_TYPE}" "{name}" {{\n  count = 0\n  lifecycle {{ prevent_destroy = true }}\n}}\n'
        for name in resource_names
    )
    comment = f"# These blocks fail the plan of a state on which StateRefactor {interlock_name} has not run.\n"
    return "".join((comment, *resources, *blocks))


def _find_vacated_addresses(summary: StackSummary) -> dict[Address, bool]:
    """Return old addresses that the new code does not declare, each with whether it means every instance.

    Workspaces share the block and can have different keys, so a key is used only if the manifest gives it.
    """
    final_addresses = set(summary.final_addresses)
    final_blocks = {address.block for address in final_addresses}
    highest_indexes: dict[Address, int] = {}
    for address in final_addresses:
        for parent, index in _iterate_count_indexes(address):
            highest_indexes[parent] = max(index, highest_indexes.get(parent, 0))
    selectors = set(summary.selectors)
    named_modules = {module[: depth + 1] for module, _, _ in selectors for depth in range(len(module))}

    vacated_addresses: dict[Address, bool] = {}
    for source in summary.sources:
        is_whole_resource = source.key is not None and source not in selectors
        is_declared = source.block in final_blocks if is_whole_resource else source in final_addresses
        # `count` leaves no gaps: a higher index that remains means that the code declares this one.
        is_declared |= any(index < highest_indexes.get(parent, 0) for parent, index in _iterate_count_indexes(source))
        if not (source.is_data or is_declared) and _has_only_named_keys(source.module, named_modules):
            vacated_addresses[source.block if is_whole_resource else source] = is_whole_resource
    whole_resources = {address for address, is_whole_resource in vacated_addresses.items() if is_whole_resource}
    disjoint = (item for item in vacated_addresses.items() if item[1] or item[0].block not in whole_resources)
    return dict(islice(disjoint, MAX_MOVED_BLOCKS))


def _has_only_named_keys(module: ModulePath, named_modules: Collection[ModulePath]) -> bool:
    return all(call.key is None or module[: depth + 1] in named_modules for depth, call in enumerate(module))


def _iterate_count_indexes(address: Address) -> Iterator[tuple[Address, int]]:
    """Yield each integer key of `address` with the module call or resource that it indexes."""
    for call, instance in iterate_calls(address.module):
        if isinstance(index := instance[-1].key, int):
            yield call, index
    if isinstance(address.key, int):
        yield address.block, address.key


def _is_at_least(binary_version: str | None, minimum: Iterable[int]) -> bool:
    """An unknown version counts as a current one."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})", binary_version or "")
    return match is None or tuple(map(int, match.groups())) >= tuple(minimum)
