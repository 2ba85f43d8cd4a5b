"""Handlers for Elastic Load Balancing, Route 53, CloudFront, Certificate Manager and WAF."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import AwsApiError
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id
from stateshift.tools.cdkd.rollback.providers.handler import (
    Call,
    Creator,
    DeleteFunction,
    PropertyChange,
    ResourceHandler,
)
from stateshift.tools.cdkd.rollback.resources import Resource

_RECORD_PROPERTIES = (
    "AliasTarget", "Failover", "GeoLocation", "HealthCheckId", "MultiValueAnswer", "Region", "ResourceRecords", "TTL",
    "Weight",
)  # fmt: skip
_RECORD_KEY = ("HostedZoneId", "HostedZoneName", "Name", "SetIdentifier", "Type")
_HEALTH_CHECK_DEFAULTS: JsonObject = {
    "HealthCheckEnabled": True,
    "HealthCheckIntervalSeconds": 30,
    "HealthCheckPath": "/",
    "HealthCheckPort": "traffic-port",
    "HealthyThresholdCount": 5,
    "UnhealthyThresholdCount": 2,
    **dict.fromkeys(["HealthCheckProtocol", "HealthCheckTimeoutSeconds", "Matcher"]),
}
_LISTENER_DEFAULTS = dict.fromkeys(["Certificates", "DefaultActions", "Port", "Protocol", "SslPolicy"])
_TAG_SETTER = handler.sync_tags("elbv2.add_tags", "elbv2.remove_tags", ResourceArns=ID)


def _normalize_dns_name(name: str) -> str:
    return name.lower().replace("\\052", "*").rstrip(".")


def _read_record(aws: AwsClient, record: Resource) -> JsonObject | None:
    zone, name, type = record.id.split("|")[:3]
    set_id = record.properties.get("SetIdentifier")
    start = {"StartRecordName": name, "StartRecordType": type, "StartRecordIdentifier": set_id}
    response = aws.call_if_exists("route53.list_resource_record_sets", HostedZoneId=zone, **start) or {}
    for live in response.get("ResourceRecordSets", ()):
        if (_normalize_dns_name(live["Name"]), live["Type"], live.get("SetIdentifier")) == (
            _normalize_dns_name(name),
            type,
            set_id,
        ):
            return dict(live)
    return None


def _submit_record_change(aws: AwsClient, record: Resource, action: str, body: JsonObject | None = None) -> str:
    if body is None:
        body = record.select_properties([*_RECORD_PROPERTIES, "Name", "SetIdentifier", "Type"])
        if "ResourceRecords" in body:
            body["ResourceRecords"] = [{"Value": value} for value in body["ResourceRecords"]]
        if "AliasTarget" in body:
            body["AliasTarget"] = {"EvaluateTargetHealth": False} | body["AliasTarget"]
    batch = {"Changes": [{"Action": action, "ResourceRecordSet": body}]}
    aws.call("route53.change_resource_record_sets", HostedZoneId=from_id(0)(record), ChangeBatch=batch)
    return record.id


def _delete_record(aws: AwsClient, record: Resource) -> bool:
    """Send the live record set, because Route 53 deletes a record set only if every field matches."""
    live = _read_record(aws, record)
    if live:
        try:
            _submit_record_change(aws, record, "DELETE", live)
        except AwsApiError:
            if _read_record(aws, record):
                raise
    return live is not None


@handler.as_setter(*_RECORD_PROPERTIES, "Comment")
def _upsert_record(aws: AwsClient, change: PropertyChange) -> None:
    _submit_record_change(aws, change.after, "UPSERT")


def _get_record_identifier(record: Resource) -> str:
    zone, name, type = record.id.split("|")[:3]
    return f"{name}|{zone}|{type}|{record.properties.get('SetIdentifier', '')}"


def _delete_distribution(aws: AwsClient, distribution: Resource) -> bool:
    get_call = Call("cloudfront.get_distribution", Id=ID)
    response = get_call.call_if_exists(aws, distribution)
    if response is None:
        return False
    config = response["Distribution"]["DistributionConfig"]
    if config["Enabled"]:
        disabled_config = config | {"Enabled": False}
        disable_request = {"Id": distribution.id, "IfMatch": response["ETag"], "DistributionConfig": disabled_config}
        aws.send_request("cloudfront.update_distribution", disable_request)
    status = get_call.as_query("Distribution.Status")
    aws.wait_until(lambda: status(aws, distribution) != "InProgress", "the distribution to be disabled", 60)
    etag = get_call(aws, distribution)["ETag"]
    return Call("cloudfront.delete_distribution", Id=ID).delete(aws, distribution, IfMatch=etag)


def _build_conditional_delete(get_call: Call, delete_call: Call, *, uses_lock_token: bool = False) -> DeleteFunction:
    """Return a delete that first reads the version token that `delete_call` requires: an ETag, or WAF's LockToken."""
    token_field, token_parameter = ("LockToken", "LockToken") if uses_lock_token else ("ETag", "IfMatch")

    def delete_resource(aws: AwsClient, resource: Resource) -> bool:
        response = get_call.call_if_exists(aws, resource)
        return response is not None and delete_call.delete(aws, resource, **{token_parameter: response[token_field]})

    return delete_resource


def _get_acl_scope(acl: Resource) -> str:
    """Parse the ACL's ARN, which ends in `global/webacl/NAME/ID` or `regional/webacl/NAME/ID`."""
    return "CLOUDFRONT" if ":global/" in acl.id else "REGIONAL"


_ACL_KEY: JsonObject = {"Name": from_id(-2, "/"), "Id": from_id(-1, "/"), "Scope": _get_acl_scope}

HANDLERS = {
    "ElasticLoadBalancingV2::LoadBalancer": ResourceHandler(
        Call("elbv2.delete_load_balancer", LoadBalancerArn=ID).as_delete(
            status=Call("elbv2.describe_load_balancers", LoadBalancerArns=ID).as_query("LoadBalancers[0].State.Code")
        ),
        [Call("elbv2.set_security_groups", LoadBalancerArn=ID).as_patch_setter({"SecurityGroups": None}), _TAG_SETTER],
        name_property=("Name", from_id(-2, "/")),
    ),
    "ElasticLoadBalancingV2::TargetGroup": ResourceHandler(
        handler.delete_with("elbv2.delete_target_group", TargetGroupArn=ID, retry_codes=["ResourceInUse"]),
        [Call("elbv2.modify_target_group", TargetGroupArn=ID).as_patch_setter(_HEALTH_CHECK_DEFAULTS), _TAG_SETTER],
        name_property=("Name", from_id(-2, "/")),
    ),
    "ElasticLoadBalancingV2::Listener": ResourceHandler(
        handler.delete_with("elbv2.delete_listener", ListenerArn=ID),
        [Call("elbv2.modify_listener", ListenerArn=ID).as_patch_setter(_LISTENER_DEFAULTS)],
    ),
    "ElasticLoadBalancingV2::ListenerRule": ResourceHandler(
        handler.delete_with("elbv2.delete_rule", RuleArn=ID),
        [Call("elbv2.modify_rule", RuleArn=ID).as_patch_setter(dict.fromkeys(["Actions", "Conditions"]))],
    ),
    "Route53::HostedZone": ResourceHandler(handler.delete_with("route53.delete_hosted_zone", Id=ID)),
    "Route53::RecordSet": ResourceHandler(
        _delete_record,
        [_upsert_record],
        Creator(
            [*_RECORD_PROPERTIES, "Comment"],
            lambda aws, record: _submit_record_change(aws, record, "CREATE"),
            lambda aws, record: record.id if _read_record(aws, record) else None,
        ),
        identifier=_get_record_identifier,
        create_only=_RECORD_KEY,
    ),
    "CloudFront::Distribution": ResourceHandler(_delete_distribution),
    "CloudFront::OriginAccessControl": ResourceHandler(
        _build_conditional_delete(
            Call("cloudfront.get_origin_access_control", Id=ID), Call("cloudfront.delete_origin_access_control", Id=ID)
        )
    ),
    "CloudFront::CloudFrontOriginAccessIdentity": ResourceHandler(
        _build_conditional_delete(
            Call("cloudfront.get_cloud_front_origin_access_identity", Id=ID),
            Call("cloudfront.delete_cloud_front_origin_access_identity", Id=ID),
        )
    ),
    "CertificateManager::Certificate": ResourceHandler(
        handler.delete_with("acm.delete_certificate", CertificateArn=ID, retry_codes=["ResourceInUseException"]),
        identifier=None,
    ),
    "WAFv2::WebACL": ResourceHandler(
        _build_conditional_delete(
            Call("wafv2.get_web_acl", **_ACL_KEY), Call("wafv2.delete_web_acl", **_ACL_KEY), uses_lock_token=True
        ),
        identifier=lambda acl: "|".join(getter(acl) for getter in _ACL_KEY.values()),
    ),
}
