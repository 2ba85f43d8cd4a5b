"""Handlers for EC2: VPC networking, instances and volumes."""

from typing import Any

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import AwsApiError, OperationError
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property
from stateshift.tools.cdkd.rollback.providers.handler import (
    Call,
    Creator,
    PreDeleteHook,
    PropertyChange,
    ResourceHandler,
    Setter,
    as_setter,
    delete_with,
)
from stateshift.tools.cdkd.rollback.resources import Resource, subtract_items, to_tag_list, to_tag_map

_SOURCE_VOLUME_TAG = "cdkd:final-snapshot-of"
_PEER_FIELDS = {
    "CidrIp": ("IpRanges", "CidrIp"),
    "CidrIpv6": ("Ipv6Ranges", "CidrIpv6"),
    "SourcePrefixListId": ("PrefixListIds", "PrefixListId"),
    "DestinationPrefixListId": ("PrefixListIds", "PrefixListId"),
    "SourceSecurityGroupId": ("UserIdGroupPairs", "GroupId"),
    "SourceSecurityGroupName": ("UserIdGroupPairs", "GroupName"),
    "DestinationSecurityGroupId": ("UserIdGroupPairs", "GroupId"),
}
_ROUTE_TARGETS = (
    "CarrierGatewayId", "CoreNetworkArn", "EgressOnlyInternetGatewayId", "GatewayId", "InstanceId", "LocalGatewayId",
    "NatGatewayId", "NetworkInterfaceId", "TransitGatewayId", "VpcEndpointId", "VpcPeeringConnectionId",
)  # fmt: skip
_ROUTE_DESTINATIONS = ("DestinationCidrBlock", "DestinationIpv6CidrBlock", "DestinationPrefixListId")
_VOLUME_STATUS = Call("ec2.describe_volumes", VolumeIds=ID).as_query("Volumes[0].State")
_VPC_DEFAULTS: JsonObject = {"EnableDnsSupport": True, "EnableDnsHostnames": False}
_SUBNET_DEFAULTS: JsonObject = {"MapPublicIpOnLaunch": False}
_DEFAULT_EGRESS_RULES = [{"IpProtocol": "-1", "CidrIp": "0.0.0.0/0"}]


def _list_matching(aws: AwsClient, api_name: str, path: str, filters: dict[str, str]) -> list[Any]:
    return aws.list_items(api_name, path, Filters=[{"Name": key, "Values": [value]} for key, value in filters.items()])


@as_setter("Tags")
def _set_tags(aws: AwsClient, change: PropertyChange) -> None:
    old, new = to_tag_map(change.get_old("Tags")), to_tag_map(change.get_new("Tags"))
    if removed_tags := [{"Key": key} for key in old if key not in new]:
        aws.call("ec2.delete_tags", Resources=change.after.id, Tags=removed_tags)
    if new:
        aws.call("ec2.create_tags", Resources=change.after.id, Tags=to_tag_list(new))


def _build_attribute_setter(call: Call, defaults: JsonObject) -> Setter:
    """Return a setter that sends one attribute per call, as EC2 requires."""

    def apply_change(aws: AwsClient, change: PropertyChange) -> None:
        for name in change.list_changed(defaults):
            call(aws, change.after, **{name: {"Value": change.get_new(name, defaults[name])}})

    return Setter(defaults, apply_change)


def _delete_lambda_interfaces(filter_name: str) -> PreDeleteHook:
    """Return a hook that waits for Lambda to release a deleted function's interfaces, which can take almost an hour."""

    def delete_available(aws: AwsClient, resource: Resource) -> bool:
        items = _list_matching(aws, "ec2.describe_network_interfaces", "NetworkInterfaces", {filter_name: resource.id})
        interfaces = [item for item in items if item.get("Description", "").startswith("AWS Lambda VPC ENI")]
        for interface in interfaces:
            if interface["Status"] == "available":
                aws.call_if_exists("ec2.delete_network_interface", NetworkInterfaceId=interface["NetworkInterfaceId"])
        return all(interface["Status"] == "available" for interface in interfaces)

    return lambda aws, resource: aws.wait_until(lambda: delete_available(aws, resource), "Lambda's ENIs", 45)


def _to_ip_permission(rule: JsonObject) -> JsonObject:
    permission = {name: rule.get(name) for name in ("IpProtocol", "FromPort", "ToPort")}
    for name, (kind, field) in _PEER_FIELDS.items():
        if rule.get(name):
            owner = {"UserId": rule.get("SourceSecurityGroupOwnerId")} if kind == "UserIdGroupPairs" else {}
            return permission | {kind: [{field: rule[name], "Description": rule.get("Description"), **owner}]}
    raise OperationError("A security group rule has no source or destination.")


def _build_rules_setter(direction: str, default_rules: list[JsonObject]) -> Setter:
    """Return a setter for a group's inline rules. It does not modify rules that are separate resources."""
    name = f"SecurityGroup{direction.title()}"
    revoke = Call(f"ec2.revoke_security_group_{direction}", GroupId=ID)
    authorize = Call(f"ec2.authorize_security_group_{direction}", GroupId=ID)

    def apply_change(aws: AwsClient, change: PropertyChange) -> None:
        group, old, new = change.after, change.get_old(name) or default_rules, change.get_new(name) or default_rules
        for rule in subtract_items(old, new):
            revoke.call_if_exists(aws, group, IpPermissions=[_to_ip_permission(rule)])
        for rule in subtract_items(new, old):
            try:
                authorize(aws, group, IpPermissions=[_to_ip_permission(rule)])
            except AwsApiError as error:
                if error.code != "InvalidPermission.Duplicate":
                    raise

    return Setter([name], apply_change)


def _get_group_name(aws: AwsClient, group: Resource) -> str:
    """Use the idempotency token if the name was generated: the record lacks that name, and nothing refers to it."""
    return str(group.properties.get("GroupName") or aws.idempotency_token)


def _create_group(aws: AwsClient, group: Resource) -> str:
    call = Call(
        "ec2.create_security_group", Description=from_property("GroupDescription"), VpcId=from_property("VpcId")
    )
    return str(call(aws, group, GroupName=_get_group_name(aws, group))["GroupId"])


def _find_group_id(aws: AwsClient, group: Resource) -> str | None:
    """Return the id of the old group if it exists, or else of the group that has its name."""
    vpc_filter = {"vpc-id": group.properties["VpcId"]} if "VpcId" in group.properties else {}
    for filters in ({"group-id": group.id}, {"group-name": _get_group_name(aws, group), **vpc_filter}):
        if ids := _list_matching(aws, "ec2.describe_security_groups", "SecurityGroups[].GroupId", filters):
            return str(ids[0])
    return None


def _build_rule_handler(direction: str) -> ResourceHandler:
    """Return the handler for a security group rule that is a separate resource."""

    def revoke(aws: AwsClient, rule: Resource) -> bool:
        revoke_call = Call(f"ec2.revoke_security_group_{direction}", GroupId=rule.properties["GroupId"])
        if (rule_id := str(rule.attributes.get("Id", rule.id))).startswith("sgr-"):
            return revoke_call.delete(aws, rule, SecurityGroupRuleIds=[rule_id])
        return revoke_call.delete(aws, rule, IpPermissions=[_to_ip_permission(rule.properties)])

    return ResourceHandler(revoke, identifier=lambda rule: rule.attributes["Id"], get_identity_key=_get_traffic_key)


def _get_traffic_key(rule: Resource) -> str:
    """Identify the rule by its traffic, because a group has only one rule for all records with the same traffic."""
    ports = () if str(rule.properties["IpProtocol"]) == "-1" else ("FromPort", "ToPort")
    return "|".join(str(rule.properties.get(name)) for name in ("GroupId", "IpProtocol", *ports, *_PEER_FIELDS))


def _delete_route(aws: AwsClient, route: Resource) -> bool:
    destination = route.select_properties(_ROUTE_DESTINATIONS)
    return Call("ec2.delete_route", RouteTableId=from_id(0)).delete(aws, route, **destination)


@as_setter(*_ROUTE_TARGETS)
def _set_route_target(aws: AwsClient, change: PropertyChange) -> None:
    parameters = change.after.select_properties([*_ROUTE_DESTINATIONS, *_ROUTE_TARGETS])
    Call("ec2.replace_route", RouteTableId=from_id(0))(aws, change.after, **parameters)


def _detach_gateway(aws: AwsClient, attachment: Resource) -> bool:
    if "VpnGatewayId" in attachment.properties:
        call = Call("ec2.detach_vpn_gateway", VpnGatewayId=from_property("VpnGatewayId"), VpcId=from_property("VpcId"))
        return call.delete(aws, attachment)
    codes = ["Gateway.NotAttached"]
    call = Call("ec2.detach_internet_gateway", InternetGatewayId=from_id(0), VpcId=from_id(1), not_found_codes=codes)
    return call.delete(aws, attachment)


def _restore_default_acl(aws: AwsClient, association: Resource) -> bool:
    """Associate the subnet with its VPC's default ACL, because a subnet must always have an ACL."""
    subnet = association.properties["SubnetId"]
    acls = _list_matching(aws, "ec2.describe_network_acls", "NetworkAcls", {"association.subnet-id": subnet})
    if not acls or acls[0]["NetworkAclId"] != association.properties["NetworkAclId"]:
        return False
    defaults = _list_matching(aws, "ec2.describe_network_acls", "NetworkAcls[?IsDefault]", {"vpc-id": acls[0]["VpcId"]})
    link_id = next(item["NetworkAclAssociationId"] for item in acls[0]["Associations"] if item["SubnetId"] == subnet)
    aws.call("ec2.replace_network_acl_association", AssociationId=link_id, NetworkAclId=defaults[0]["NetworkAclId"])
    return True


def _create_volume_snapshot(aws: AwsClient, volume: Resource, name: str) -> None:
    """Create the snapshot `name`. An earlier run's completed snapshot is not reused: it may lack later writes."""

    def list_snapshots() -> list[JsonObject]:
        snapshots = _list_matching(aws, "ec2.describe_snapshots", "Snapshots", {f"tag:{_SOURCE_VOLUME_TAG}": volume.id})
        named_snapshots = [item for item in snapshots if to_tag_map(item.get("Tags")).get("Name") == name]
        return named_snapshots or [item for item in snapshots if item["State"] == "pending"]

    if not list_snapshots():
        tags = [{"ResourceType": "snapshot", "Tags": to_tag_list({_SOURCE_VOLUME_TAG: volume.id, "Name": name})}]
        create = Call("ec2.create_snapshot", VolumeId=ID, Description=name, TagSpecifications=tags)
        try:
            if create.call_if_exists(aws, volume) is None:
                return  # The volume is already deleted.
        except OperationError:
            if not list_snapshots():
                raise
    snapshot_id = aws.wait_until(list_snapshots, "the snapshot")[0]["SnapshotId"]
    state = Call("ec2.describe_snapshots", SnapshotIds=snapshot_id).as_query("Snapshots[0].State")
    aws.wait_until(lambda: state(aws, volume) != "pending", "the snapshot", 60)
    if state(aws, volume) != "completed":
        raise OperationError("The final snapshot failed, so the volume is not deleted.")


HANDLERS = {
    "EC2::VPC": ResourceHandler(
        delete_with("ec2.delete_vpc", VpcId=ID),
        [_build_attribute_setter(Call("ec2.modify_vpc_attribute", VpcId=ID), _VPC_DEFAULTS), _set_tags],
    ),
    "EC2::Subnet": ResourceHandler(
        Call("ec2.delete_subnet", SubnetId=ID).as_delete(before=[_delete_lambda_interfaces("subnet-id")]),
        [_build_attribute_setter(Call("ec2.modify_subnet_attribute", SubnetId=ID), _SUBNET_DEFAULTS), _set_tags],
    ),
    "EC2::InternetGateway": ResourceHandler(
        delete_with("ec2.delete_internet_gateway", InternetGatewayId=ID), [_set_tags]
    ),
    "EC2::VPCGatewayAttachment": ResourceHandler(
        _detach_gateway,
        identifier=lambda link: f"{'VGW' if 'VpnGatewayId' in link.properties else 'IGW'}|{link.properties['VpcId']}",
    ),
    "EC2::NatGateway": ResourceHandler(
        Call("ec2.delete_nat_gateway", NatGatewayId=ID).as_delete(
            status=Call("ec2.describe_nat_gateways", NatGatewayIds=ID).as_query("NatGateways[0].State")
        ),
        [_set_tags],
    ),
    "EC2::EIP": ResourceHandler(
        delete_with("ec2.release_address", AllocationId=from_id(-1), retry_codes=["InvalidIPAddress.InUse"])
    ),
    "EC2::RouteTable": ResourceHandler(delete_with("ec2.delete_route_table", RouteTableId=ID), [_set_tags]),
    "EC2::Route": ResourceHandler(_delete_route, [_set_route_target]),
    "EC2::SubnetRouteTableAssociation": ResourceHandler(delete_with("ec2.disassociate_route_table", AssociationId=ID)),
    "EC2::SecurityGroup": ResourceHandler(
        Call("ec2.delete_security_group", GroupId=ID).as_delete(before=[_delete_lambda_interfaces("group-id")]),
        [_build_rules_setter("ingress", []), _build_rules_setter("egress", _DEFAULT_EGRESS_RULES), _set_tags],
        Creator([], _create_group, _find_group_id),
        create_only=["GroupDescription", "GroupName", "VpcId"],
    ),
    "EC2::SecurityGroupIngress": _build_rule_handler("ingress"),
    "EC2::SecurityGroupEgress": _build_rule_handler("egress"),
    "EC2::NetworkAcl": ResourceHandler(delete_with("ec2.delete_network_acl", NetworkAclId=ID), [_set_tags]),
    "EC2::NetworkAclEntry": ResourceHandler(
        delete_with(
            "ec2.delete_network_acl_entry",
            NetworkAclId=from_property("NetworkAclId"),
            RuleNumber=from_property("RuleNumber"),
            Egress=from_property("Egress", False),
        ),
        identifier=None,
    ),
    "EC2::SubnetNetworkAclAssociation": ResourceHandler(_restore_default_acl),
    "EC2::Instance": ResourceHandler(
        Call("ec2.terminate_instances", InstanceIds=ID).as_delete(
            status=Call("ec2.describe_instances", InstanceIds=ID).as_query("Reservations[0].Instances[0].State.Name")
        ),
        [_set_tags],
        is_stateful=True,
    ),
    "EC2::Volume": ResourceHandler(
        Call("ec2.delete_volume", VolumeId=ID).as_delete(status=_VOLUME_STATUS),
        [_set_tags],
        is_stateful=True,
        create_snapshot=_create_volume_snapshot,
    ),
}
