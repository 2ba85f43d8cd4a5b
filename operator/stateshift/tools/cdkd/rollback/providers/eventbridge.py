"""Handlers for EventBridge, EventBridge Scheduler and Step Functions."""

import json
import re

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, rename_keys

_RULE_PROPERTIES = ("Description", "EventPattern", "RoleArn", "ScheduleExpression", "State")
_SCHEDULE_PROPERTIES = (
    "Description", "EndDate", "FlexibleTimeWindow", "KmsKeyArn", "ScheduleExpression", "ScheduleExpressionTimezone",
    "StartDate", "State", "Target",
)  # fmt: skip
_TARGET_ALIASES = {"TagList": "Tags", "PlacementStrategies": "PlacementStrategy"}
_DEFINITION_PROPERTIES = ("Definition", "DefinitionString", "DefinitionSubstitutions")
_MACHINE_DEFAULTS: JsonObject = {
    "RoleArn": None,
    "LoggingConfiguration": {"Level": "OFF"},
    "TracingConfiguration": {"Enabled": False},
}
_DESCRIBE_MACHINE = Call("stepfunctions.describe_state_machine", StateMachineArn=ID)
_MACHINE_STATUS = _DESCRIBE_MACHINE.as_query("status")
_UPDATE_MACHINE = Call("stepfunctions.update_state_machine", StateMachineArn=ID)


def _get_bus_name(rule: Resource) -> str | None:
    """Parse the rule's ARN, which ends in `rule/NAME` or `rule/BUS/NAME`."""
    return rule.id.partition(":rule/")[2].rpartition("/")[0] or rule.properties.get("EventBusName")


_RULE_KEY: JsonObject = {"Name": from_id(-1, "/"), "EventBusName": _get_bus_name}
_PARENT_RULE_KEY: JsonObject = {"Rule": from_id(-1, "/"), "EventBusName": _get_bus_name}
_DELETE_RULE = Call("events.delete_rule", **_RULE_KEY)
_PUT_RULE = Call("events.put_rule", **_RULE_KEY)
_TAG_SETTER = handler.sync_tags("events.tag_resource", "events.untag_resource", ResourceARN=get_arn)


def _require_no_failed_entries(response: JsonObject | None) -> None:
    """Check `response`, because PutTargets and RemoveTargets succeed even if some of their entries fail."""
    if response and response.get("FailedEntryCount"):
        raise OperationError(f"EventBridge rejected a target ({response['FailedEntries'][0].get('ErrorCode')}).")


def _remove_targets(aws: AwsClient, rule: Resource, ids: list[str] | None = None) -> None:
    if ids is None:
        ids = Call("events.list_targets_by_rule", **_PARENT_RULE_KEY).list_items(aws, rule, "Targets[].Id")
    if ids:
        _require_no_failed_entries(Call("events.remove_targets", **_PARENT_RULE_KEY).call_if_exists(aws, rule, Ids=ids))


@handler.as_setter("Targets")
def _set_targets(aws: AwsClient, change: PropertyChange) -> None:
    desired = change.get_new("Targets", [])
    desired_ids = {target["Id"] for target in desired}
    removed_ids = [target["Id"] for target in change.get_old("Targets", []) if target["Id"] not in desired_ids]
    _remove_targets(aws, change.after, removed_ids)
    if desired:
        targets = rename_keys(desired, _TARGET_ALIASES)
        _require_no_failed_entries(Call("events.put_targets", **_PARENT_RULE_KEY)(aws, change.after, Targets=targets))


def _delete_rules(aws: AwsClient, bus: Resource) -> None:
    for name in aws.list_items("events.list_rules", "Rules[].Name", EventBusName=bus.id):
        rule = Resource("AWS::Events::Rule", name, {"EventBusName": bus.id})
        _remove_targets(aws, rule)
        _DELETE_RULE.call_if_exists(aws, rule)


def _render_definition(aws: AwsClient, machine: Resource) -> str:
    properties = machine.properties
    text = properties.get("DefinitionString") or json.dumps(aws.resolve_secrets(properties["Definition"]))
    substitutions = properties.get("DefinitionSubstitutions", {})
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in substitutions.items()}
    return re.sub(r"\$\{([^{}]*)\}", lambda match: values.get(match[1], match[0]), text)


@handler.as_setter(*_DEFINITION_PROPERTIES)
def _set_definition(aws: AwsClient, change: PropertyChange) -> None:
    _UPDATE_MACHINE(aws, change.after, Definition=_render_definition(aws, change.after))


def _create_machine(aws: AwsClient, machine: Resource) -> str:
    name, type = from_property("StateMachineName"), from_property("StateMachineType")
    create = Call("stepfunctions.create_state_machine", Name=name, Type=type)
    parameters = machine.select_properties(_MACHINE_DEFAULTS)
    return str(create(aws, machine, Definition=_render_definition(aws, machine), **parameters)["stateMachineArn"])


_SCHEDULE_KEY: JsonObject = {"Name": ID, "GroupName": from_property("GroupName")}

HANDLERS = {
    "Events::Rule": ResourceHandler(
        _DELETE_RULE.as_delete(before=[_remove_targets]),
        [_PUT_RULE.as_put_setter(*_RULE_PROPERTIES), _set_targets, _TAG_SETTER],
        _PUT_RULE.as_creator(*_RULE_PROPERTIES, find_id=Call("events.describe_rule", **_RULE_KEY).as_finder()),
        name_property=("Name", from_id(-1, "/")),
        create_only=["EventBusName"],
        can_adopt_existing=True,
    ),
    "Events::EventBus": ResourceHandler(
        Call("events.delete_event_bus", Name=ID).as_delete(before=[_delete_rules]),
        [_TAG_SETTER],
        Call("events.create_event_bus").as_creator(
            "Name",
            "DeadLetterConfig",
            "Description",
            "EventSourceName",
            "KmsKeyIdentifier",
            find_id=Call("events.describe_event_bus", Name=ID).as_finder(),
        ),
        name_property=("Name", ID),
    ),
    "Scheduler::Schedule": ResourceHandler(
        handler.delete_with("scheduler.delete_schedule", **_SCHEDULE_KEY),
        [Call("scheduler.update_schedule", **_SCHEDULE_KEY).as_put_setter(*_SCHEDULE_PROPERTIES)],
        Call("scheduler.create_schedule", **_SCHEDULE_KEY).as_creator(
            *_SCHEDULE_PROPERTIES, find_id=Call("scheduler.get_schedule", **_SCHEDULE_KEY).as_finder()
        ),
        identifier=None,
        name_property=("Name", ID),
        create_only=["GroupName"],
    ),
    "StepFunctions::StateMachine": ResourceHandler(
        Call("stepfunctions.delete_state_machine", StateMachineArn=ID).as_delete(status=_MACHINE_STATUS),
        [
            _UPDATE_MACHINE.as_patch_setter(_MACHINE_DEFAULTS),
            _set_definition,
            handler.sync_tags("stepfunctions.tag_resource", "stepfunctions.untag_resource", ResourceArn=ID),
        ],
        Creator([*_DEFINITION_PROPERTIES, *_MACHINE_DEFAULTS], _create_machine, _DESCRIBE_MACHINE.as_finder()),
        name_property=("StateMachineName", from_id(-1, ":")),
        create_only=["StateMachineType"],
        can_adopt_existing=True,
    ),
}
