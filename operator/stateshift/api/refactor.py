"""StateRefactor: rename, move or forget objects in state."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, JsonValue, Tag

from stateshift.api.model import RUN_COLUMNS, Model, Name, Ref, Resource, Rule, RunSpec, Text, require_exactly_one
from stateshift.api.status import RunStatus

MAX_MOVES = 10_000


class Move(Model):
    from_: Text
    """The object's current address."""
    to: Text | None = None
    """The new address; for Pulumi, the new name. The default is `from`."""
    from_stack: Text | None = None
    """The source stack. The default is `spec.stack`."""
    to_stack: Text | None = None
    """The destination stack. The default is `spec.stack`."""
    to_store_ref: Ref | None = None
    """Terraform and Pulumi: the StateStore of `toStack`. This store's `exportTo` must list it."""
    formerly: Annotated[tuple[Text, ...], Field(max_length=32)] = ()
    """Older addresses to try if `from` does not exist, newest first."""
    type: Text | None = None
    """Reject the run unless the object has this type."""
    id: Text | None = None
    """Reject the run unless the object has this id."""
    optional: bool = False
    """Skip the move if the object does not exist in this environment."""
    guard: bool = True
    """Set to false to write no destroy guard for this move, or after the run to remove its guards."""
    construct_path: Text | None = None
    """cdkd: the construct path to record for the resource."""
    to_parent: Text | None = None
    """Pulumi: the address of the new parent."""
    pin: Annotated[tuple[Text, ...], Field(max_length=32)] = ()
    """Alchemy: attributes to copy into `props`, so that a generated name survives the move."""
    allow_replace: bool = False
    """Alchemy: move a row with a generated name although the next deploy may replace its resource."""


class Forget(Model):
    """An address, or an object with `address` and a pin. A pinned item is skipped if the pin does not match."""

    address: Text
    """The address to stop tracking."""
    type: Text | None = None
    """Skip the item unless the object has this type."""
    id: Text | None = None
    """Skip the item unless the object has this id."""

    @property
    def is_pinned(self) -> bool:
        return self.type is not None or self.id is not None


# With a discriminator, a validation error describes only the form that the item has.
ForgetItem = Annotated[
    Annotated[Text, Tag("address")] | Annotated[Forget, Tag("pinned")],
    Discriminator(lambda item: "address" if isinstance(item, str) else "pinned"),
]


Values = Annotated[dict[str, Annotated[str, Field(max_length=8192)]], Field(max_length=200)]


class TemplateInputs(Model):
    """Values that a template resolves at deploy time. Do not put secrets here."""

    account: Annotated[str, Field(pattern=r"^[0-9]{12}$", max_length=12)] | None = None
    """The store's AWS account. The default is the one that the assembly names, or else that of the credentials."""
    availability_zones: Annotated[tuple[Text, ...], Field(max_length=200)] = ()
    """The result of `Fn::GetAZs`, in order. Each region uses the zones that begin with its name."""
    parameters: Values = {}  # noqa: RUF012
    """Values of template parameters, by name."""
    ssm: Values = {}  # noqa: RUF012
    """Values of SSM parameters, by name, for parameters of an SSM type and for `{{resolve:ssm:...}}`."""


class TemplatePrefix(Model):
    folder: Text
    """A key prefix, relative to the store's prefix."""


class Templates(TemplateInputs):
    config_map_ref: Ref | None = None
    """A ConfigMap with a key for each `STACK.template.json` of `cdk.out`, and optionally its `manifest.json`."""
    s3: TemplatePrefix | None = None
    """The same files as objects in the store's bucket."""

    rules = (require_exactly_one("config_map_ref", "s3"),)


Pointer = Annotated[str, Field(pattern=r"^(/([^~/]|~[01])*)+$", max_length=1024)]
Key = Annotated[str, Field(min_length=1, max_length=253)]
Side = Literal["inputs", "outputs"]


def _require_finite(value: JsonValue) -> JsonValue:
    json.dumps(value, allow_nan=False)  # YAML has `.nan` and `.inf`.
    return value


Value = Annotated[JsonValue, AfterValidator(_require_finite)]


class Selector(Model):
    urn: Text | None = None
    """The resource's full URN."""
    type: Text | None = None
    """The resource's type."""
    name: Text | None = None
    """The resource's name."""

    rules = (
        Rule(
            "set either urn, or type and name",
            "has(self.urn) != has(self.name) && has(self.type) == has(self.name)",
            lambda selector: bool(selector.urn) != bool(selector.name) and bool(selector.type) == bool(selector.name),
        ),
    )


class Expectation(Model):
    path: Pointer
    """A JSON Pointer into the properties of the entry's source resource."""
    equals: Value = None
    """The expected value. Null also matches a missing property."""
    in_: Side | None = None
    """Check only the inputs, or only the outputs. The default is both."""


class Translation(Model):
    from_: Value = None
    """The original value."""
    to: Value = None
    """The replacement value."""


class PropertyEdit(Model):
    remove: Pointer | None = None
    """A JSON Pointer to a property to remove. It need not exist."""
    set_: Pointer | None = None
    """A JSON Pointer to a property to set, from `value` or `copy`. Missing parent objects are created."""
    value: Value = None
    """The value to set."""
    copy_: Pointer | None = None
    """A JSON Pointer to a value of the original resource: `/id`, `/inputs/...` or `/outputs/...`."""
    source: Selector | None = None
    """An absorbed resource for `copy` to read. The default is the entry's source resource."""
    map: Annotated[tuple[Translation, ...], Field(max_length=256)] = ()
    """A table that translates the copied value. A value that is not in the table is rejected."""
    list_: Literal["wrap", "unwrap"] | None = None
    """Wrap the copied value in a list, or unwrap a single-item list."""
    optional: bool = False
    """Skip the edit if the value to copy does not exist."""
    in_: Side | None = None
    """Edit only the inputs, or only the outputs. The default is both."""

    rules = (
        Rule(
            "set exactly one of remove, set",
            "has(self.remove) != has(self.set)",
            lambda edit: (edit.remove is None) != (edit.set_ is None),
        ),
    )


class Entry(Model):
    key: Key
    """The identifier by which `parent` and `splitFrom` refer to this entry."""
    from_: Selector | None = None
    """The source resource. The entry inherits all its fields."""
    split_from: Key | None = None
    """An entry with the same cloud object. This entry gets its id and provider, and starts with no properties."""
    component: bool = False
    """A new component."""
    absorbs: Annotated[tuple[Selector, ...], Field(max_length=64)] = ()
    """Resources to remove from the state. References to them are redirected to this entry."""
    type: Text | None = None
    """The new type. The default is that of `from`."""
    name: Text | None = None
    """The new name. The default is that of `from` or `splitFrom`."""
    parent: Key | None = None
    """The entry that is the new parent. The default is the old parent, or the entry that absorbs it."""
    expect: Annotated[tuple[Expectation, ...], Field(max_length=64)] = ()
    """Reject the run unless these properties have these values."""
    edits: Annotated[tuple[PropertyEdit, ...], Field(max_length=64)] = ()
    """Changes to the properties, in order."""

    rules = (
        Rule(
            "set exactly one of from, splitFrom, component",
            "[has(self.from), has(self.splitFrom), has(self.component) && self.component].exists_one(given, given)",
            lambda entry: sum(map(bool, (entry.from_, entry.split_from, entry.component))) == 1,
        ),
        Rule(
            "splitFrom needs a type, and component a type and a name",
            "has(self.from) || (has(self.type) && (has(self.splitFrom) || has(self.name)))",
            lambda entry: bool(entry.from_ or (entry.type and (entry.split_from or entry.name))),
        ),
    )


class Restructure(Model):
    root: Selector
    """The root of the subtree that changes."""
    resources: Annotated[tuple[Entry, ...], Field(min_length=1, max_length=128)]
    """The resources after the migration. A resource of the subtree that no entry mentions is kept."""


class RefactorSpec(RunSpec):
    stack: Text
    """The default for both ends of every move. cdkd: `App` or `App/eu-west-1`. Terraform: the state's key
    under the prefix, or for Secrets `suffix` or `workspace/suffix`. Pulumi: `project/stack`.
    Alchemy: `stack/stage`."""
    forget: Annotated[tuple[ForgetItem, ...], Field(max_length=MAX_MOVES)] = ()
    """Addresses in `stack` to stop tracking, before the moves. The cloud objects are not deleted."""
    moves: Annotated[tuple[Move, ...], Field(max_length=MAX_MOVES)] = ()
    """Renames and moves, evaluated in order and applied atomically."""
    create_stack: bool = False
    """Terraform and Alchemy: create a destination stack that has no state."""
    optional_stack: bool = False
    """Skip `optional` moves and pinned `forget` items whose stack has no state, because it is not deployed yet."""
    interlock: bool | None = None
    """Terraform: add an entry to each state that makes old code fail on the new state, and the reverse.
    Required, as true or false, if the run moves an object out of a state or forgets one."""
    interlock_name: Name | None = None
    """Terraform: the name of the interlock, so that workspaces can share one block. The default is `metadata.name`."""
    templates: Templates | None = None
    """cdkd: the new templates. The named moves are verified against them and the rest are detected."""
    allow_delete: Annotated[tuple[Text, ...], Field(max_length=MAX_MOVES)] = ()
    """cdkd, with `templates`: resources that the next deploy may delete, as `Id` or `Stack.Id`."""
    restructure: Annotated[tuple[Restructure, ...], Field(max_length=100)] = ()
    """Pulumi: migrations of whole components within `stack`, in order."""

    rules = (
        # The items of `forget` have no single type, so CEL's type checker omits the field. `dyn` defers the lookup.
        Rule(
            "restructure cannot share a StateRefactor with moves or forget",
            "!has(self.restructure) || size(self.restructure) == 0"
            " || ((!has(self.moves) || size(self.moves) == 0)"
            " && (!has(dyn(self).forget) || size(dyn(self).forget) == 0))",
            lambda spec: not (spec.restructure and (spec.moves or spec.forget)),
        ),
        Rule(
            "allowDelete needs templates",
            "!has(self.allowDelete) || size(self.allowDelete) == 0 || has(self.templates)",
            lambda spec: not spec.allow_delete or spec.templates is not None,
        ),
    )

    @property
    def forget_items(self) -> list[Forget]:
        """The items of `forget`, with each plain address converted to an unpinned `Forget`."""
        return [Forget(address=item) if isinstance(item, str) else item for item in self.forget]

    def _dump_digest_fields(self) -> dict[str, Any]:
        fields = super()._dump_digest_fields()
        if not self.interlock:  # Format 1 digests do not distinguish `interlock: false` from an absent field.
            fields.pop("interlock", None)
        for move in fields.get("moves", ()):
            move.pop("guard", None)
        return fields


class StateRefactor(Resource):
    """Renames, moves or forgets objects in state, once. Deleting it undoes nothing."""

    plural = "staterefactors"
    short_name = "srf"
    status_model = RunStatus
    columns = RUN_COLUMNS

    spec: RefactorSpec
    """The requested changes. The spec can be edited until the run commits to a plan."""
