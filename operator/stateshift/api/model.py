"""The base models of the three kinds, and validation rules in both CEL and Python."""

import hashlib
import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

GROUP = "stateshift.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Text = Annotated[str, Field(min_length=1, max_length=2048)]


class Rule(NamedTuple):
    """A validation rule over several fields. The API server evaluates `cel`; the CLI calls `predicate`."""

    message: str
    cel: str
    predicate: Callable[[Any], bool]


def require_exactly_one(*fields: str) -> Rule:
    names = [to_camel(field) for field in fields]
    return Rule(
        f"set exactly one of {', '.join(names)}",
        f"[{', '.join(f'has(self.{name})' for name in names)}].exists_one(given, given)",
        lambda model: sum(getattr(model, field) is not None for field in fields) == 1,
    )


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda field: to_camel(field.rstrip("_")),
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
    )
    rules: ClassVar[tuple[Rule, ...]] = ()

    @model_validator(mode="after")
    def _validate_rules(self) -> Self:
        for rule in self.rules:
            if not rule.predicate(self):
                raise ValueError(rule.message)
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = handler(core_schema)
        if cls.rules:
            validations = [{"rule": rule.cel, "message": rule.message} for rule in cls.rules]
            handler.resolve_ref_schema(schema)["x-kubernetes-validations"] = validations
        return schema


class Ref(Model):
    name: Name
    """The object's name, in this namespace."""


class KeyRef(Model):
    name: Name
    """The Secret's name, in this namespace."""
    key: Text
    """The key within the Secret."""


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: Name
    namespace: Name = "default"


class PrinterColumn(NamedTuple):
    name: str
    path: str
    type: str = "string"
    is_wide: bool = False


def create_ready_column(name: str, field: str) -> PrinterColumn:
    return PrinterColumn(name, f'.status.conditions[?(@.type=="Ready")].{field}', is_wide=field == "message")


class Resource(Model):
    """A manifest. Its `status` is ignored, because status is the operator's output."""

    model_config = ConfigDict(extra="ignore")

    plural: ClassVar[str]
    short_name: ClassVar[str]
    columns: ClassVar[tuple[PrinterColumn, ...]]
    status_model: ClassVar[type[Model]]

    metadata: Metadata

    @property
    def kind(self) -> str:
        return type(self).__name__


Approval = Literal["Auto", "Manual"]

RUN_COLUMNS = (
    PrinterColumn("Store", ".spec.storeRef.name"),
    create_ready_column("Ready", "status"),
    create_ready_column("Reason", "reason"),
    PrinterColumn("Deployed", '.status.conditions[?(@.type=="Deployed")].status'),
    PrinterColumn("Changes", ".status.plan.summary"),
    PrinterColumn("Plan", ".status.plan.id", is_wide=True),
    create_ready_column("Message", "message"),
)


class RunRef(Model):
    name: Name
    """The name of a StateRefactor or StateRollback in this namespace."""
    kind: Literal["StateRefactor", "StateRollback"] | None = None
    """Required only if a StateRefactor and a StateRollback both have that name."""


class RunSpec(Model):
    store_ref: Ref
    """The StateStore that holds the state and this run's record."""
    approval: Approval | None = None
    """With `Manual`, the run writes nothing and takes no lock until `approvedPlan` matches its plan.
    The default is `Auto`, except for `restore` and `failedDeploy`."""
    approved_plan: Annotated[str, Field(max_length=64)] | None = None
    """The `status.plan.id` that may run. Any other plan is rejected."""
    guard: bool = True
    """Write a destroy guard on each moved object, so that a deploy of mismatched code cannot delete it.
    The default is true. Setting it to false after the run removes the run's guards."""
    depends_on: Annotated[tuple[RunRef, ...], Field(max_length=64)] = ()
    """Runs that must be Ready before this run starts."""

    @property
    def default_approval(self) -> Approval:
        return "Auto"

    def compute_digest(self) -> str:
        """Return the hash that distinguishes this spec from another spec under the same name.

        Records store it, so it must not change when a release adds a field: defaults are excluded.
        """
        return hashlib.sha256(json.dumps(self._dump_digest_fields(), sort_keys=True).encode()).hexdigest()

    def _dump_digest_fields(self) -> dict[str, Any]:
        excluded_fields = {"store_ref", "approval", "approved_plan", "guard", "depends_on"}
        return self.model_dump(mode="json", exclude_defaults=True, exclude=excluded_fields)
