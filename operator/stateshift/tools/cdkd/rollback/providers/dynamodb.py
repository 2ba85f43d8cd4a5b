"""Handlers for DynamoDB. Setters read the table first, because UpdateTable rejects concurrent and no-op updates."""

from typing import Any

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, parse_boolean, rename_keys

_DESCRIBE = Call("dynamodb.describe_table", TableName=ID)
_STATUS = _DESCRIBE.as_query("Table.TableStatus")
_DELETE = Call("dynamodb.delete_table", TableName=ID, retry_codes=["ResourceInUseException", "LimitExceededException"])
_UPDATE_BACKUPS = Call(
    "dynamodb.update_continuous_backups", TableName=ID, retry_codes=["ContinuousBackupsUnavailableException"]
)
_CREATE_PROPERTIES = (
    "AttributeDefinitions", "BillingMode", "GlobalSecondaryIndexes", "KeySchema", "LocalSecondaryIndexes",
    "OnDemandThroughput", "ProvisionedThroughput", "SSESpecification", "StreamSpecification", "TableClass",
)  # fmt: skip
_CAPACITY_FIELDS = ("ReadCapacityUnits", "WriteCapacityUnits")


def _wait_until_active(aws: AwsClient, table: Resource) -> JsonObject:
    def read_if_active() -> JsonObject | None:
        live: JsonObject = _DESCRIBE(aws, table)["Table"]
        indexes = (index.get("IndexStatus", "ACTIVE") for index in live.get("GlobalSecondaryIndexes", ()))
        return live if {live["TableStatus"], *indexes} == {"ACTIVE"} else None

    return aws.wait_until(read_if_active, "the table", 60)


def _update_table(aws: AwsClient, table: Resource, **changes: Any) -> None:
    aws.call("dynamodb.update_table", TableName=table.id, **changes)
    _wait_until_active(aws, table)


def _create_table(aws: AwsClient, table: Resource) -> str:
    request = rename_keys(table.select_properties(_CREATE_PROPERTIES), {"SSEEnabled": "Enabled"})
    if "StreamSpecification" in request:
        request["StreamSpecification"]["StreamEnabled"] = True
    aws.call("dynamodb.create_table", TableName=table.id, **request)
    return table.id


def _read_attributes(aws: AwsClient, table: Resource) -> JsonObject:
    stream = _wait_until_active(aws, table).get("LatestStreamArn")
    return {"StreamArn": stream} if stream else {}


def _get_capacity_units(throughput: JsonObject | None) -> list[int]:
    return [int((throughput or {}).get(name, 0)) for name in _CAPACITY_FIELDS]


def _index_by_name(indexes: list[JsonObject] | None) -> dict[str, JsonObject]:
    return {index["IndexName"]: index for index in indexes or ()}


def _get_index_schema(index: JsonObject | None) -> object:
    projection = index["Projection"] if index else {}
    return index and (index["KeySchema"], projection.get("ProjectionType"), set(projection.get("NonKeyAttributes", ())))


@handler.as_setter("AttributeDefinitions", "GlobalSecondaryIndexes", "BillingMode", "ProvisionedThroughput")
def _set_indexes_and_capacity(aws: AwsClient, change: PropertyChange) -> None:
    table, desired = change.after, _index_by_name(change.get_new("GlobalSecondaryIndexes"))
    live = _index_by_name(_wait_until_active(aws, table).get("GlobalSecondaryIndexes"))
    for name in _index_by_name(change.get_old("GlobalSecondaryIndexes")):
        if name in live and _get_index_schema(live[name]) != _get_index_schema(desired.get(name)):
            _update_table(aws, table, GlobalSecondaryIndexUpdates=[{"Delete": {"IndexName": name}}])
            del live[name]
    _set_capacity(aws, change, {name: index for name, index in desired.items() if name in live})
    for name in [name for name in desired if name not in live]:
        definitions, updates = change.get_new("AttributeDefinitions"), [{"Create": desired[name]}]
        _update_table(aws, table, AttributeDefinitions=definitions, GlobalSecondaryIndexUpdates=updates)


def _set_capacity(aws: AwsClient, change: PropertyChange, indexes: dict[str, JsonObject]) -> None:
    """Restore only the throughput that the deploy changed, because auto scaling may have set the rest."""
    live, mode = _wait_until_active(aws, change.after), change.get_new("BillingMode", "PROVISIONED")
    is_mode_changed = mode != live.get("BillingModeSummary", {}).get("BillingMode", "PROVISIONED")
    request: JsonObject = {"BillingMode": mode} if is_mode_changed else {}

    def needs_update(*items: JsonObject | None) -> bool:
        desired, deployed, current = (_get_capacity_units((item or {}).get("ProvisionedThroughput")) for item in items)
        return mode == "PROVISIONED" and (is_mode_changed or desired not in (deployed, current))

    if needs_update(change.after.properties, change.before.properties, live):
        request["ProvisionedThroughput"] = change.get_new("ProvisionedThroughput")
    deployed = _index_by_name(change.get_old("GlobalSecondaryIndexes"))
    current = _index_by_name(live.get("GlobalSecondaryIndexes"))
    if updates := [
        {"Update": {"IndexName": name, "ProvisionedThroughput": index["ProvisionedThroughput"]}}
        for name, index in indexes.items()
        if needs_update(index, deployed.get(name), current.get(name))
    ]:
        request["GlobalSecondaryIndexUpdates"] = updates
    if request:
        _update_table(aws, change.after, **request)


@handler.as_setter("StreamSpecification")
def _set_stream(aws: AwsClient, change: PropertyChange) -> None:
    live = _wait_until_active(aws, change.after).get("StreamSpecification", {})
    current = live.get("StreamViewType") if live.get("StreamEnabled") else None
    if current != (desired := change.get_new("StreamSpecification", {}).get("StreamViewType")):
        if current:
            _update_table(aws, change.after, StreamSpecification={"StreamEnabled": False})
        if desired:
            _update_table(aws, change.after, StreamSpecification={"StreamEnabled": True, "StreamViewType": desired})


@handler.as_setter("TimeToLiveSpecification")
def _set_time_to_live(aws: AwsClient, change: PropertyChange) -> None:
    table, spec = change.after.id, change.get_new("TimeToLiveSpecification", {})
    live = aws.call("dynamodb.describe_time_to_live", TableName=table)["TimeToLiveDescription"]
    current = live.get("AttributeName") if live["TimeToLiveStatus"] in ("ENABLED", "ENABLING") else None
    desired = spec["AttributeName"] if parse_boolean(spec.get("Enabled")) else None
    for name, is_enabled in ((current, False), (desired, True)):
        if name and current != desired:
            setting = {"AttributeName": name, "Enabled": is_enabled}
            aws.call("dynamodb.update_time_to_live", TableName=table, TimeToLiveSpecification=setting)


@handler.as_setter("DeletionProtectionEnabled")
def _set_deletion_protection(aws: AwsClient, change: PropertyChange) -> None:
    desired = parse_boolean(change.get_new("DeletionProtectionEnabled"))
    if _wait_until_active(aws, change.after).get("DeletionProtectionEnabled", False) != desired:
        _update_table(aws, change.after, DeletionProtectionEnabled=desired)


def _delete_replicas(aws: AwsClient, table: Resource) -> None:
    """Delete only the replicas that the template declares."""
    declared = {replica["Region"] for replica in table.properties.get("Replicas", ())} - {aws.region}
    regions = _DESCRIBE.as_query("Table.Replicas[].RegionName")
    deleting_regions = _DESCRIBE.as_query("Table.Replicas[?ReplicaStatus=='DELETING'].RegionName")
    for region in sorted(declared.intersection(regions(aws, table) or ())):
        if region not in (deleting_regions(aws, table) or ()):
            _update_table(aws, table, ReplicaUpdates=[{"Delete": {"RegionName": region}}])
    aws.wait_until(lambda: not declared.intersection(regions(aws, table) or ()), "the replicas to be deleted", 60)


HANDLERS = {
    "DynamoDB::Table": ResourceHandler(
        _DELETE.as_delete(status=_STATUS),
        [
            _set_indexes_and_capacity,
            _set_stream,
            _set_time_to_live,
            _UPDATE_BACKUPS.as_patch_setter(
                {"PointInTimeRecoverySpecification": {"PointInTimeRecoveryEnabled": False}}
            ),
            handler.sync_tags("dynamodb.tag_resource", "dynamodb.untag_resource", ResourceArn=get_arn),
            _set_deletion_protection,
        ],
        Creator(_CREATE_PROPERTIES, _create_table, _DESCRIBE.as_finder(), _read_attributes),
        name_property=("TableName", ID),
        create_only=["KeySchema", "LocalSecondaryIndexes"],
        is_stateful=True,
        get_creation_time=_DESCRIBE.as_query("Table.CreationDateTime"),
    ),
    "DynamoDB::GlobalTable": ResourceHandler(
        _DELETE.as_delete(before=[_delete_replicas], status=_STATUS),
        name_property=("TableName", ID),
        is_stateful=True,
        get_creation_time=_DESCRIBE.as_query("Table.CreationDateTime"),
    ),
}
