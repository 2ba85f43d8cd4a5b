"""Builders for templates and their deployed state, and cdkd detection without a server."""

import json
from dataclasses import dataclass, field

from stateshift.api.refactor import TemplateInputs
from stateshift.core.changes import Stack, StackAddress
from stateshift.core.storage import Blob
from stateshift.tools.cdkd.detect import assembly, predict, renames
from stateshift.tools.cdkd.detect.intrinsics import App
from stateshift.tools.cdkd.detect.scope import Scope
from stateshift.tools.cdkd.state import CdkdState
from tests.helpers.cdkd import REGION, create_state

ACCOUNT = "123456789012"


def create_resource(type="AWS::SQS::Queue", attributes=None, **properties):
    return {"Type": type, "Properties": properties, **(attributes or {})}


def ref(name):
    return {"Ref": name}


def arn(name):
    return {"Fn::GetAtt": [name, "Arn"]}


def join(*parts):
    return {"Fn::Join": ["", list(parts)]}


def create_deployed_state(resources, stack="App"):
    """Return the records that cdkd would write, for templates that use only `ref`, `arn` and `join`."""

    def resolve_value(value, dependencies):
        match value:
            case {"Ref": name}:
                dependencies.append(name)
                return f"{stack}-{name}"
            case {"Fn::GetAtt": [name, _]}:
                return f"arn:aws:x:{resolve_value(ref(name), dependencies)}"
            case {"Fn::Join": [_, parts]}:
                return "".join(resolve_value(parts, dependencies))
            case dict():
                return {key: resolve_value(item, dependencies) for key, item in value.items()}
        return [resolve_value(item, dependencies) for item in value] if isinstance(value, list) else value

    def create_record(name, resource):
        dependencies = list(resource.get("DependsOn", ()))
        fields = {"physicalId": f"{stack}-{name}", "resourceType": resource["Type"]}
        fields |= {"properties": resolve_value(resource["Properties"], dependencies), "dependencies": dependencies}
        policy = {"deletionPolicy": resource["DeletionPolicy"]} if "DeletionPolicy" in resource else {}
        return fields | {"attributes": {"Arn": f"arn:aws:x:{stack}-{name}"}} | policy

    return {name: create_record(name, resource) for name, resource in resources.items()}


@dataclass
class FakeEnvironment:
    inputs: TemplateInputs = field(default_factory=TemplateInputs)
    account: str | None = ACCOUNT
    asset_stores: tuple | None = None
    exports: dict = field(default_factory=dict)

    def get_asset_stores(self, region):
        return self.asset_stores

    def get_export(self, name, region):
        return self.exports.get(name)

    def get_outputs(self, stack):
        return self.exports


def create_address(name):
    stack, _, logical_id = name.rpartition(".")
    return StackAddress(Stack(f"{stack or 'App'}/{REGION}"), logical_id)


def format_address(address):
    return f"{address.stack.name.partition('/')[0]}.{address.address}".removeprefix("App.")


def create_app(records, templates, environment=None, **fields):
    """Return the app and its states. `records` and `templates` are by stack name; a template may be only resources."""
    states, scopes = {}, {}
    for name, body in templates.items():
        stack = create_address(f"{name}.").stack
        state_json = json.dumps(create_state(name, records.get(name), **fields)).encode()
        states[stack] = CdkdState.parse(Blob(name, state_json, "1"), name) if name in records else CdkdState(name)
        parsed = assembly.parse_template(
            json.dumps(body if "Resources" in body else {"Resources": body}).encode(), name
        )
        scopes[stack] = Scope(stack, parsed, states[stack], environment or FakeEnvironment())
    return App(scopes), states


def detect_moves(records, resources, explicit=None, environment=None):
    """Detect moves in the single stack `App`. `explicit` maps old to new logical ids."""
    matches = {create_address(new): create_address(old) for old, new in (explicit or {}).items()}
    return renames.detect_moves(*create_app({"App": records}, {"App": resources}, environment), matches)


def predict_changes(records, resources):
    return {
        change.address.address: change
        for change in predict.predict_changes(*create_app({"App": records}, {"App": resources})).destructive_changes
    }


def get_moves(result):
    return {format_address(move.old): format_address(move.new) for move in result.moves}


def get_reasons(result):
    return {format_address(change.address): change.reason for change in result.destructive_changes}
