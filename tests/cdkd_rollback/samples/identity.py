"""Samples for IAM. Each resource has attachments that its state record does not list."""

import json

from tests.cdkd_rollback.samples.registry import (
    TAGS,
    Sample,
    build_policy,
    build_trust_policy,
    create_role,
    register_sample,
)
from tests.cdkd_rollback.stacks import generate_name


def create_managed_policy(api):
    return api("iam.create_policy", "Policy.Arn", PolicyName=generate_name(), PolicyDocument=json.dumps(build_policy()))


def build_principal_sample(api, kind, name, properties, change, read_properties):
    name_parameter, arn = {f"{kind.title()}Name": name}, create_managed_policy(api)
    api(f"iam.put_{kind}_policy", **name_parameter, PolicyName="by-hand", PolicyDocument=json.dumps(build_policy()))
    api(f"iam.attach_{kind}_policy", **name_parameter, PolicyArn=create_managed_policy(api))
    return Sample(
        name,
        properties,
        lambda: api.call_if_exists(f"iam.get_{kind}", **name_parameter),
        change | {"ManagedPolicyArns": [arn], "Policies": [{"PolicyName": "own", "PolicyDocument": build_policy()}]},
        lambda id: [
            arn in api(f"iam.list_attached_{kind}_policies", "AttachedPolicies[].PolicyArn", **name_parameter),
            "own" in api(f"iam.list_{kind}_policies", "PolicyNames", **name_parameter),
            *read_properties(),
        ],
    )


@register_sample("IAM::Role", tests_update=True, tests_create=True)
def create_role_sample(api, name):
    api("iam.create_role", RoleName=name, AssumeRolePolicyDocument=json.dumps(build_trust_policy()))
    api("iam.create_instance_profile", InstanceProfileName=name)
    api("iam.add_role_to_instance_profile", InstanceProfileName=name, RoleName=name)
    change = {
        "AssumeRolePolicyDocument": build_trust_policy("ec2"),
        "MaxSessionDuration": 7200,
        "PermissionsBoundary": create_managed_policy(api),
        "Tags": TAGS,
    }
    path = (
        "Role.[AssumeRolePolicyDocument, MaxSessionDuration, PermissionsBoundary.PermissionsBoundaryArn, Tags || null]"
    )
    return build_principal_sample(
        api,
        "role",
        name,
        {"AssumeRolePolicyDocument": build_trust_policy()},
        change,
        lambda: api("iam.get_role", path, RoleName=name),
    )


@register_sample("IAM::User", tests_update=True, tests_create=True)
def create_user_sample(api, name):
    api("iam.create_user", UserName=name)
    api("iam.create_access_key", UserName=name)
    api("iam.create_login_profile", UserName=name, Password="not-a-real-password")
    api("iam.create_group", GroupName=name)
    return build_principal_sample(
        api, "user", name, {}, {"Groups": [name]}, lambda: [api("iam.get_group", "Users[].UserName", GroupName=name)]
    )


@register_sample("IAM::Group", tests_update=True, tests_create=True)
def create_group_sample(api, name):
    api("iam.create_group", GroupName=name)
    api("iam.create_user", UserName=name)
    api("iam.add_user_to_group", GroupName=name, UserName=name)
    return build_principal_sample(api, "group", name, {}, {}, list)


@register_sample("IAM::Policy", tests_update=True, tests_create=True)
def create_inline_policy_sample(api, name):
    first, second = create_role(api)["RoleName"], create_role(api)["RoleName"]
    api("iam.put_role_policy", RoleName=first, PolicyName=name, PolicyDocument=json.dumps(build_policy()))

    def read_policy(role_name):
        return api.call_if_exists("iam.get_role_policy", "PolicyDocument", RoleName=role_name, PolicyName=name)

    return Sample(
        name,
        {"PolicyName": name, "PolicyDocument": build_policy(), "Roles": [first]},
        lambda: read_policy(first),
        {"PolicyDocument": build_policy("s3:*"), "Roles": [first, second]},
        lambda id: [read_policy(first), read_policy(second)],
    )


@register_sample("IAM::ManagedPolicy", tests_update=True, tests_create=True)
def create_managed_policy_sample(api, name):
    arn, first, second = create_managed_policy(api), create_role(api)["RoleName"], create_role(api)["RoleName"]
    api("iam.attach_role_policy", RoleName=first, PolicyArn=arn)
    for _ in range(4):  # Reach IAM's limit of five versions.
        api("iam.create_policy_version", PolicyArn=arn, PolicyDocument=json.dumps(build_policy()))

    def read_properties(id):
        version = api("iam.get_policy", "Policy.DefaultVersionId", PolicyArn=id)
        return [
            api("iam.get_policy_version", "PolicyVersion.Document", PolicyArn=id, VersionId=version),
            api("iam.list_entities_for_policy", "PolicyRoles[].RoleName", PolicyArn=id),
        ]

    change = {"PolicyDocument": build_policy("s3:*"), "Roles": [second]}
    return Sample(
        arn,
        {"PolicyDocument": build_policy(), "Roles": [first]},
        lambda: api.call_if_exists("iam.get_policy", PolicyArn=arn),
        change,
        read_properties,
    )


@register_sample("IAM::InstanceProfile", tests_update=True, tests_create=True)
def create_profile_sample(api, name):
    first, second = create_role(api)["RoleName"], create_role(api)["RoleName"]
    api("iam.create_instance_profile", InstanceProfileName=name)
    api("iam.add_role_to_instance_profile", InstanceProfileName=name, RoleName=first)

    def read_properties(id=name):
        return api.call_if_exists(
            "iam.get_instance_profile", "[InstanceProfile.Roles[].RoleName]", InstanceProfileName=id
        )

    return Sample(name, {"Roles": [first]}, read_properties, {"Roles": [second]}, read_properties)


@register_sample("IAM::AccessKey", tests_update=True)
def create_access_key_sample(api, name):
    api("iam.create_user", UserName=name)
    id = api("iam.create_access_key", "AccessKey.AccessKeyId", UserName=name)

    def read_properties(id=None):
        return api("iam.list_access_keys", "AccessKeyMetadata[].Status", UserName=name)

    return Sample(id, {"UserName": name}, read_properties, {"Status": "Inactive"}, read_properties)


@register_sample("IAM::UserToGroupAddition", tests_update=True, tests_create=True)
def create_addition_sample(api, name):
    api("iam.create_group", GroupName=name)
    for item in (name, f"{name}-2"):
        api("iam.create_user", UserName=item)
    api("iam.add_user_to_group", GroupName=name, UserName=name)

    def exists():
        return api("iam.get_group", "Users[].UserName", GroupName=name)

    return Sample(
        "Members", {"GroupName": name, "Users": [name]}, exists, {"Users": [f"{name}-2"]}, lambda id: [exists()]
    )
