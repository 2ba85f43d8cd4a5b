"""Functions that compute an API parameter or a Cloud Control identifier from a resource."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from stateshift.tools.cdkd.rollback.resources import Resource

ValueGetter = Callable[[Resource], Any]
ID: ValueGetter = attrgetter("id")


def get_arn(resource: Resource) -> str:
    return str(resource.id if resource.id.startswith("arn:") else resource.attributes["Arn"])


def from_id(index: int, separator: str = "|") -> ValueGetter:
    """Return a getter for the component of the physical id at `index`."""
    return lambda resource: resource.id.split(separator)[index]


def from_property(name: str, default: Any = None) -> ValueGetter:
    return lambda resource: resource.properties.get(name, default)


def join_fields(*names: str) -> ValueGetter:
    """Return a getter for a compound Cloud Control identifier. Each name is a property, or `id` for the physical id."""
    return lambda resource: "|".join(resource.id if name == "id" else resource.properties[name] for name in names)
