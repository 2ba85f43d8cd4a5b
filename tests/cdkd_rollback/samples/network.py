"""Samples for EC2, load balancers, Route 53, CloudFront and WAF."""

from tests.cdkd_rollback.samples.registry import (
    TAGS,
    Sample,
    create_subnet,
    create_subnets,
    create_vpc,
    register_delete_sample,
    register_sample,
)


def build_tagged_sample(
    api, id, kind, listing, *, properties=(), change=(), read_properties=list, deleted_filter="`false`"
):
    """Return the sample of an EC2 resource. `listing` is the plural name in the type's Describe call."""

    def exists():
        return api.call_if_exists(
            f"ec2.describe_{kind}s", f"{listing}[?!({deleted_filter})]", **{f"{listing.removesuffix('s')}Ids": [id]}
        )

    def read_tags():
        return api("ec2.describe_tags", "Tags[].Key", Filters=[{"Name": "resource-id", "Values": [id]}])

    return Sample(
        id, dict(properties), exists, {"Tags": TAGS, **dict(change)}, lambda id: [read_tags(), *read_properties()]
    )


@register_sample("EC2::VPC", tests_update=True)
def create_vpc_sample(api, name):
    id = create_vpc(api)

    def read_properties():
        return [api("ec2.describe_vpc_attribute", "EnableDnsHostnames", VpcId=id, Attribute="enableDnsHostnames")]

    return build_tagged_sample(
        api, id, "vpc", "Vpcs", change={"EnableDnsHostnames": True}, read_properties=read_properties
    )


@register_sample("EC2::Subnet", tests_update=True)
def create_subnet_sample(api, name):
    id = create_subnet(api)
    api("ec2.create_network_interface", SubnetId=id, Description="AWS Lambda VPC ENI-gone")

    def read_properties():
        return api("ec2.describe_subnets", "Subnets[].MapPublicIpOnLaunch", SubnetIds=[id])

    return build_tagged_sample(
        api, id, "subnet", "Subnets", change={"MapPublicIpOnLaunch": True}, read_properties=read_properties
    )


@register_sample("EC2::InternetGateway", tests_update=True)
def create_gateway_sample(api, name):
    return build_tagged_sample(
        api,
        api("ec2.create_internet_gateway", "InternetGateway.InternetGatewayId"),
        "internet_gateway",
        "InternetGateways",
    )


@register_sample("EC2::VPCGatewayAttachment")
def create_attachment_sample(api, name):
    endpoints = {"InternetGatewayId": create_gateway_sample(api, name).id, "VpcId": create_vpc(api)}
    api("ec2.attach_internet_gateway", **endpoints)
    ids = [endpoints["InternetGatewayId"]]
    return Sample(
        "|".join(endpoints.values()),
        endpoints,
        lambda: api("ec2.describe_internet_gateways", "InternetGateways[0].Attachments", InternetGatewayIds=ids),
    )


@register_sample("EC2::NatGateway", tests_update=True)
def create_nat_sample(api, name):
    id = api(
        "ec2.create_nat_gateway", "NatGateway.NatGatewayId", SubnetId=create_subnet(api), ConnectivityType="private"
    )
    return build_tagged_sample(api, id, "nat_gateway", "NatGateways", deleted_filter="State=='deleted'")


@register_sample("EC2::EIP")
def create_address_sample(api, name):
    ip, allocation = api("ec2.allocate_address", "[PublicIp, AllocationId]", Domain="vpc")
    return Sample(
        f"{ip}|{allocation}",
        {},
        lambda: api.call_if_exists("ec2.describe_addresses", "Addresses", AllocationIds=[allocation]),
    )


@register_sample("EC2::RouteTable", tests_update=True)
def create_route_table_sample(api, name):
    return build_tagged_sample(
        api,
        api("ec2.create_route_table", "RouteTable.RouteTableId", VpcId=create_vpc(api)),
        "route_table",
        "RouteTables",
    )


@register_sample("EC2::Route", tests_update=True)
def create_route_sample(api, name):
    table, old, new = (
        create_route_table_sample(api, name).id,
        create_gateway_sample(api, name).id,
        create_gateway_sample(api, name).id,
    )
    properties = {"RouteTableId": table, "DestinationCidrBlock": "0.0.0.0/0", "GatewayId": old}
    api("ec2.create_route", **properties)

    def read_properties(id=None):
        return api(
            "ec2.describe_route_tables", "RouteTables[0].Routes[?GatewayId!='local'].GatewayId", RouteTableIds=[table]
        )

    return Sample(f"{table}|0.0.0.0/0", properties, read_properties, {"GatewayId": new}, read_properties)


@register_sample("EC2::SubnetRouteTableAssociation")
def create_association_sample(api, name):
    table = create_route_table_sample(api, name).id
    id = api("ec2.associate_route_table", "AssociationId", RouteTableId=table, SubnetId=create_subnet(api))
    return Sample(
        id, {}, lambda: api("ec2.describe_route_tables", "RouteTables[0].Associations", RouteTableIds=[table])
    )


def create_group(api, name):
    return api("ec2.create_security_group", "GroupId", GroupName=name, Description="any", VpcId=create_vpc(api))


def build_https_rule(**extra_fields):
    return {"IpProtocol": "tcp", "FromPort": 443, "ToPort": 443, **extra_fields}


@register_sample("EC2::SecurityGroup", tests_update=True, tests_create=True)
def create_security_group_sample(api, name):
    vpc_id, rules = create_vpc(api), [build_https_rule(CidrIp="10.0.0.0/8")]

    def read_properties(id=None):
        path = "SecurityGroups[?Description=='own'] | [0].[IpPermissions, IpPermissionsEgress]"
        return api("ec2.describe_security_groups", path, Filters=[{"Name": "vpc-id", "Values": [vpc_id]}])

    id = api("ec2.create_security_group", "GroupId", GroupName=name, Description="own", VpcId=vpc_id)
    change = {"SecurityGroupIngress": rules, "SecurityGroupEgress": rules}
    return Sample(id, {"GroupDescription": "own", "VpcId": vpc_id}, read_properties, change, read_properties)


def _register_rule_sample(direction, field):
    @register_sample(f"EC2::SecurityGroup{direction.title()}")
    def create_rule(api, name):
        id = create_group(api, name)
        api(
            f"ec2.authorize_security_group_{direction}",
            GroupId=id,
            IpPermissions=[build_https_rule(IpRanges=[{"CidrIp": "10.0.0.0/8"}])],
        )
        return Sample(
            f"{id}|tcp|443|443",
            build_https_rule(GroupId=id, CidrIp="10.0.0.0/8"),
            lambda: api("ec2.describe_security_groups", f"SecurityGroups[0].{field}[?FromPort]", GroupIds=[id]),
        )


_register_rule_sample("ingress", "IpPermissions")
_register_rule_sample("egress", "IpPermissionsEgress")


@register_sample("EC2::NetworkAcl", tests_update=True)
def create_acl_sample(api, name, vpc_id=None):
    return build_tagged_sample(
        api,
        api("ec2.create_network_acl", "NetworkAcl.NetworkAclId", VpcId=vpc_id or create_vpc(api)),
        "network_acl",
        "NetworkAcls",
    )


@register_sample("EC2::NetworkAclEntry")
def create_acl_entry_sample(api, name):
    properties = {"NetworkAclId": create_acl_sample(api, name).id, "RuleNumber": 100, "Egress": False}
    api("ec2.create_network_acl_entry", **properties, Protocol="-1", RuleAction="allow", CidrBlock="10.0.0.0/8")
    ids = [properties["NetworkAclId"]]
    return Sample(
        "entry",
        properties,
        lambda: api("ec2.describe_network_acls", "NetworkAcls[0].Entries[?RuleNumber==`100`]", NetworkAclIds=ids),
    )


@register_sample("EC2::SubnetNetworkAclAssociation")
def create_acl_association_sample(api, name):
    vpc_id = create_vpc(api)
    endpoints = {"SubnetId": create_subnet(api, vpc_id), "NetworkAclId": create_acl_sample(api, name, vpc_id).id}
    path = "NetworkAcls[].Associations[].NetworkAclAssociationId"
    (default,) = api("ec2.describe_network_acls", path, Filters=[{"Name": "vpc-id", "Values": [vpc_id]}])
    id = api(
        "ec2.replace_network_acl_association",
        "NewAssociationId",
        AssociationId=default,
        NetworkAclId=endpoints["NetworkAclId"],
    )
    return Sample(
        id, endpoints, lambda: api("ec2.describe_network_acls", path, NetworkAclIds=[endpoints["NetworkAclId"]])
    )


@register_sample("EC2::Instance", tests_update=True)
def create_instance_sample(api, name):
    id = api(
        "ec2.run_instances",
        "Instances[0].InstanceId",
        ImageId="ami-12345678",
        MinCount=1,
        MaxCount=1,
        SubnetId=create_subnet(api),
    )
    sample = build_tagged_sample(api, id, "instance", "Instances")
    sample.exists = lambda: (
        api("ec2.describe_instances", "Reservations[0].Instances[0].State.Name", InstanceIds=[id]) != "terminated"
    )
    return sample


@register_sample("EC2::Volume", tests_update=True)
def create_volume_sample(api, name):
    return build_tagged_sample(
        api, api("ec2.create_volume", "VolumeId", AvailabilityZone="us-east-1a", Size=1), "volume", "Volumes"
    )


_ELB = "ElasticLoadBalancingV2"


def build_fixed_response(status):
    return [{"Type": "fixed-response", "FixedResponseConfig": {"StatusCode": status, "ContentType": "text/plain"}}]


@register_sample(f"{_ELB}::LoadBalancer", tests_update=True)
def create_balancer_sample(api, name):
    arn = api("elbv2.create_load_balancer", "LoadBalancers[0].LoadBalancerArn", Name=name, Subnets=create_subnets(api))
    return Sample(
        arn,
        {},
        lambda: api.call_if_exists("elbv2.describe_load_balancers", LoadBalancerArns=[arn]),
        {"Tags": TAGS},
        lambda id: [api("elbv2.describe_tags", "TagDescriptions[0].Tags", ResourceArns=[id])],
    )


@register_sample(f"{_ELB}::TargetGroup", tests_update=True)
def create_target_group_sample(api, name):
    arn = api(
        "elbv2.create_target_group",
        "TargetGroups[0].TargetGroupArn",
        Name=name,
        Protocol="HTTP",
        Port=80,
        VpcId=create_vpc(api),
    )

    def read_properties(id=arn):
        return api.call_if_exists(
            "elbv2.describe_target_groups", "TargetGroups[0].[HealthCheckPath]", TargetGroupArns=[id]
        )

    return Sample(arn, {}, read_properties, {"HealthCheckPath": "/ready"}, read_properties)


@register_sample(f"{_ELB}::Listener", tests_update=True)
def create_listener_sample(api, name):
    properties = {
        "LoadBalancerArn": create_balancer_sample(api, name).id,
        "Protocol": "HTTP",
        "Port": 80,
        "DefaultActions": build_fixed_response("404"),
    }
    arn = api("elbv2.create_listener", "Listeners[0].ListenerArn", **properties)

    def read_properties(id=arn):
        return api.call_if_exists(
            "elbv2.describe_listeners",
            "Listeners[0].[Port, DefaultActions[0].FixedResponseConfig.StatusCode]",
            ListenerArns=[id],
        )

    return Sample(
        arn, properties, read_properties, {"Port": 8080, "DefaultActions": build_fixed_response("503")}, read_properties
    )


@register_sample(f"{_ELB}::ListenerRule", tests_update=True)
def create_listener_rule_sample(api, name):
    properties = {
        "ListenerArn": create_listener_sample(api, name).id,
        "Priority": 1,
        "Actions": build_fixed_response("200"),
    }
    arn = api(
        "elbv2.create_rule", "Rules[0].RuleArn", **properties, Conditions=[{"Field": "path-pattern", "Values": ["/a"]}]
    )

    def read_properties(id=arn):
        return api.call_if_exists(
            "elbv2.describe_rules", "Rules[0].[Actions[0].FixedResponseConfig.StatusCode]", RuleArns=[id]
        )

    return Sample(arn, properties, read_properties, {"Actions": build_fixed_response("503")}, read_properties)


register_delete_sample(
    "Route53::HostedZone",
    "route53.create_hosted_zone",
    "HostedZone.Id",
    ("route53.get_hosted_zone", "HostedZone", {"Id": "ID"}),
    Name="NAME.example",
    CallerReference="NAME",
)


@register_sample("Route53::RecordSet", tests_update=True, tests_create=True)
def create_record_sample(api, name):
    zone = api("route53.create_hosted_zone", "HostedZone.Id", Name=f"{name}.example", CallerReference=name).rpartition(
        "/"
    )[2]
    rule_id = {"Name": f"www.{name}.example.", "Type": "A", "TTL": 60}
    change = {"Action": "CREATE", "ResourceRecordSet": rule_id | {"ResourceRecords": [{"Value": "192.0.2.1"}]}}
    api("route53.change_resource_record_sets", HostedZoneId=zone, ChangeBatch={"Changes": [change]})

    def read_properties(id=None):
        return api(
            "route53.list_resource_record_sets",
            "ResourceRecordSets[?Type=='A'] | [0].[TTL, ResourceRecords]",
            HostedZoneId=zone,
        )

    properties = rule_id | {"HostedZoneId": zone, "TTL": "60", "ResourceRecords": ["192.0.2.1"]}
    return Sample(
        f"{zone}|{rule_id['Name']}|A",
        properties,
        read_properties,
        {"TTL": "300", "ResourceRecords": ["192.0.2.2"]},
        read_properties,
    )


register_delete_sample(
    "CloudFront::Distribution",
    "cloudfront.create_distribution",
    "Distribution.Id",
    ("cloudfront.get_distribution", "Distribution", {"Id": "ID"}),
    DistributionConfig={
        "CallerReference": "NAME",
        "Comment": "",
        "Enabled": True,
        "Origins": {
            "Quantity": 1,
            "Items": [
                {"Id": "one", "DomainName": "any.s3.amazonaws.com", "S3OriginConfig": {"OriginAccessIdentity": ""}}
            ],
        },
        "DefaultCacheBehavior": {"TargetOriginId": "one", "ViewerProtocolPolicy": "allow-all"},
    },
)
register_delete_sample(
    "CloudFront::OriginAccessControl",
    "cloudfront.create_origin_access_control",
    "OriginAccessControl.Id",
    ("cloudfront.get_origin_access_control", "OriginAccessControl", {"Id": "ID"}),
    OriginAccessControlConfig={
        "Name": "NAME",
        "SigningProtocol": "sigv4",
        "SigningBehavior": "always",
        "OriginAccessControlOriginType": "s3",
    },
)
register_delete_sample(
    "CertificateManager::Certificate",
    "acm.request_certificate",
    "CertificateArn",
    ("acm.describe_certificate", "Certificate", {"CertificateArn": "ID"}),
    DomainName="NAME.example",
)


@register_sample("WAFv2::WebACL")
def create_web_acl_sample(api, name):
    visibility = {"SampledRequestsEnabled": False, "CloudWatchMetricsEnabled": False, "MetricName": name}
    id, arn = api(
        "wafv2.create_web_acl",
        "Summary.[Id, ARN]",
        Name=name,
        Scope="REGIONAL",
        DefaultAction={"Allow": {}},
        VisibilityConfig=visibility,
    )
    return Sample(arn, {}, lambda: api.call_if_exists("wafv2.get_web_acl", Name=name, Scope="REGIONAL", Id=id))
