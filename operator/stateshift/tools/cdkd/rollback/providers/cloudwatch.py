"""Handlers for CloudWatch, CloudWatch Logs and CloudTrail."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, to_tag_map

_ALARM_PROPERTIES = (
    "ActionsEnabled", "AlarmActions", "AlarmDescription", "ComparisonOperator", "DatapointsToAlarm", "Dimensions",
    "EvaluateLowSampleCountPercentile", "EvaluationPeriods", "ExtendedStatistic", "InsufficientDataActions",
    "MetricName", "Metrics", "Namespace", "OKActions", "Period", "Statistic", "Threshold", "ThresholdMetricId",
    "TreatMissingData", "Unit",
)  # fmt: skip
_PUT_ALARM = Call("cloudwatch.put_metric_alarm", AlarmName=ID)
_FIND_ALARM = Call("cloudwatch.describe_alarms", AlarmNames=ID).as_finder("MetricAlarms")
_FIND_DASHBOARD = Call("cloudwatch.get_dashboard", DashboardName=ID).as_finder()
_PUT_DASHBOARD = Call("cloudwatch.put_dashboard", DashboardName=ID)
_GROUP_NAME: JsonObject = {"LogGroupName": ID}


def _describe_log_group(aws: AwsClient, group: Resource) -> JsonObject:
    """Read only the first page: results are sorted by name, so an exact match precedes all longer names."""
    live_groups = aws.call("logs.describe_log_groups", LogGroupNamePrefix=group.id)["logGroups"]
    return next((live for live in live_groups if live["logGroupName"] == group.id), {})


def _get_group_arn(group: Resource) -> str:
    return get_arn(group).removesuffix(":*")


HANDLERS = {
    "Logs::LogGroup": ResourceHandler(
        handler.delete_with("logs.delete_log_group", **_GROUP_NAME),
        [
            handler.put_or_delete(
                "RetentionInDays",
                Call("logs.put_retention_policy", **_GROUP_NAME, RetentionInDays=from_property("RetentionInDays")),
                Call("logs.delete_retention_policy", **_GROUP_NAME),
            ),
            handler.put_or_delete(
                "KmsKeyId",
                Call("logs.associate_kms_key", **_GROUP_NAME, KmsKeyId=from_property("KmsKeyId")),
                Call("logs.disassociate_kms_key", **_GROUP_NAME),
            ),
            handler.sync_tags(
                "logs.tag_resource", "logs.untag_resource", ResourceArn=_get_group_arn, encode=to_tag_map
            ),
        ],
        Call("logs.create_log_group", **_GROUP_NAME).as_creator(
            "KmsKeyId", "LogGroupClass", find_id=lambda aws, group: _describe_log_group(aws, group).get("logGroupName")
        ),
        name_property=("LogGroupName", ID),
        is_stateful=True,
        get_creation_time=lambda aws, group: _describe_log_group(aws, group).get("creationTime", 0) / 1000,
        can_adopt_existing=True,
    ),
    "CloudWatch::Alarm": ResourceHandler(
        handler.delete_with("cloudwatch.delete_alarms", AlarmNames=ID),
        [
            _PUT_ALARM.as_put_setter(*_ALARM_PROPERTIES),
            handler.sync_tags("cloudwatch.tag_resource", "cloudwatch.untag_resource", ResourceARN=get_arn),
        ],
        _PUT_ALARM.as_creator(*_ALARM_PROPERTIES, find_id=_FIND_ALARM),
        name_property=("AlarmName", ID),
        can_adopt_existing=True,
    ),
    "CloudWatch::Dashboard": ResourceHandler(
        handler.delete_with("cloudwatch.delete_dashboards", DashboardNames=ID),
        [_PUT_DASHBOARD.as_put_setter("DashboardBody")],
        _PUT_DASHBOARD.as_creator("DashboardBody", find_id=_FIND_DASHBOARD),
        name_property=("DashboardName", ID),
        can_adopt_existing=True,
    ),
    "CloudTrail::Trail": ResourceHandler(
        Call("cloudtrail.delete_trail", Name=from_id(-1, "/")).as_delete(
            before=[handler.ignore_errors(Call("cloudtrail.stop_logging", Name=from_id(-1, "/")))]
        ),
        identifier=from_id(-1, "/"),
        name_property=("TrailName", from_id(-1, "/")),
    ),
}
