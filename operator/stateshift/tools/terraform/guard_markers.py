"""How destroy guards are encoded in a state. The state alone is enough to recognize and remove one.

A *missing alias* replaces the alias in an entry's `provider` with `MARKER`, or `MARKER--ALIAS` if it had one.
A *self-dependency* adds the instance's own configuration address and `terraform_data.MARKER` to `dependencies`.
"""

import re
from bisect import insort
from collections.abc import Sequence

from stateshift.tools.terraform.addresses import ProviderAddress

_SUFFIX = "--guard"
_ALIAS = re.compile(rf"\.(stateshift_.+?{_SUFFIX})(?:--(.+))?")
_DEPENDENCY_TYPE = "terraform_data."


def create_marker(run_name: str) -> str:
    """Return the identifier of a run's guards. The suffix keeps it distinct from the alias an interlock declares."""
    return f"stateshift_{re.sub(r'[^a-z0-9]', '_', run_name)}{_SUFFIX}"


def get_run_name(marker: str) -> str:
    """Return the run name in `marker`. A `.` in the name comes back as `-`."""
    return marker.removeprefix("stateshift_").removesuffix(_SUFFIX).replace("_", "-")


def add_missing_alias(provider: ProviderAddress, marker: str) -> ProviderAddress:
    return provider._replace(alias=f".{marker}{provider.alias.replace('.', '--')}") if marker else provider


def split_missing_alias(provider: ProviderAddress) -> tuple[ProviderAddress, str]:
    """Return the real provider and the guard's marker, which is empty if there is no guard."""
    match = _ALIAS.fullmatch(provider.alias)
    if not match:
        return provider, ""
    return provider._replace(alias=f".{match[2]}" if match[2] else ""), match[1]


def add_self_dependency(dependencies: Sequence[str], config_address: str, marker: str) -> list[str]:
    result = list(dependencies)
    insort(result, config_address)
    insort(result, _DEPENDENCY_TYPE + marker)
    return result


def split_self_dependency(dependencies: Sequence[str], config_address: str) -> tuple[Sequence[str], str]:
    """Return the real dependencies and the guard's marker, which is empty if there is no guard."""
    if config_address in dependencies:
        for name in dependencies:
            if name.endswith(_SUFFIX) and name.startswith(f"{_DEPENDENCY_TYPE}stateshift_"):
                real_dependencies = [item for item in dependencies if item not in (name, config_address)]
                return real_dependencies, name.removeprefix(_DEPENDENCY_TYPE)
    return dependencies, ""
