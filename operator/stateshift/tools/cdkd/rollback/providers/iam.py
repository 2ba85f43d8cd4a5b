"""Handlers for IAM. IAM rejects the delete of an entity with attachments, so each delete first removes all of them."""

from collections.abc import Sequence
from typing import Any

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property
from stateshift.tools.cdkd.rollback.providers.handler import (
    Call,
    DeleteFunction,
    PreDeleteHook,
    PropertyChange,
    ResourceHandler,
    Setter,
    as_setter,
    build_attachment_handler,
    call_for_each,
    delete_with,
    put_or_delete,
    sync_members,
    sync_tags,
)
from stateshift.tools.cdkd.rollback.resources import Resource, is_json_equal

_ENTITY_KINDS = ("role", "user", "group")
_MAX_POLICY_VERSIONS = 5


def _bind_call(kind: str, action: str, **parameters: Any) -> Call:
    """Return a call that passes the resource's id as the role, user or group name. `kind` replaces `{}` in `action`."""
    parameters[f"{kind.title()}Name"] = ID
    return Call(f"iam.{action.format(kind)}", **parameters)


def _remove_all(kind: str, list_action: str, path: str, remove_action: str, parameter: str = "") -> PreDeleteHook:
    return call_for_each(_bind_call(kind, list_action), path, _bind_call(kind, remove_action), parameter)


def _build_entity_delete(kind: str, *hooks: PreDeleteHook) -> DeleteFunction:
    detach_managed = _remove_all(kind, "list_attached_{}_policies", "AttachedPolicies[].PolicyArn", "detach_{}_policy")
    delete_inline = _remove_all(kind, "list_{}_policies", "PolicyNames", "delete_{}_policy", "PolicyName")
    return _bind_call(kind, "delete_{}").as_delete(before=[detach_managed, delete_inline, *hooks])


def _build_policy_setters(kind: str) -> list[Setter]:
    def set_inline_policies(aws: AwsClient, change: PropertyChange) -> None:
        old = {policy["PolicyName"]: policy for policy in change.get_old("Policies", [])}
        new = {policy["PolicyName"]: policy for policy in change.get_new("Policies", [])}
        for name, policy in new.items():
            if not is_json_equal(policy, old.get(name)):
                _bind_call(kind, "put_{}_policy")(aws, change.after, **policy)
        for name in old.keys() - new.keys():
            _bind_call(kind, "delete_{}_policy").call_if_exists(aws, change.after, PolicyName=name)

    attach, detach = _bind_call(kind, "attach_{}_policy"), _bind_call(kind, "detach_{}_policy")
    return [sync_members("ManagedPolicyArns", attach, detach, "PolicyArn"), Setter(["Policies"], set_inline_policies)]


def _build_boundary_setter(kind: str) -> Setter:
    put = _bind_call(kind, "put_{}_permissions_boundary", PermissionsBoundary=from_property("PermissionsBoundary"))
    return put_or_delete("PermissionsBoundary", put, _bind_call(kind, "delete_{}_permissions_boundary"))


def _list_inline_targets(policy: Resource) -> Sequence[str]:
    name = policy.properties.get("PolicyName", policy.id)
    entities = ((kind, entity) for kind in _ENTITY_KINDS for entity in policy.properties.get(f"{kind.title()}s") or ())
    return [f"{kind}/{entity.rpartition('/')[2]}/{name}" for kind, entity in entities]


def _set_inline_policy(aws: AwsClient, target: str, policy: Resource | None) -> None:
    kind, entity, name = target.split("/")
    if policy:
        document = policy.properties["PolicyDocument"]
        _bind_call(kind, "put_{}_policy")(aws, Resource(kind, entity), PolicyName=name, PolicyDocument=document)
    else:
        _bind_call(kind, "delete_{}_policy")(aws, Resource(kind, entity), PolicyName=name)


@as_setter("PolicyDocument", required=["PolicyDocument"])
def _create_policy_version(aws: AwsClient, change: PropertyChange) -> None:
    versions = _LIST_VERSIONS.list_items(aws, change.after, "Versions")
    if len(versions) >= _MAX_POLICY_VERSIONS:
        oldest = min((item for item in versions if not item["IsDefaultVersion"]), key=lambda item: item["CreateDate"])
        _DELETE_VERSION(aws, change.after, VersionId=oldest["VersionId"])
    document = change.get_new("PolicyDocument")
    aws.call("iam.create_policy_version", PolicyArn=change.after.id, PolicyDocument=document, SetAsDefault=True)


def _detach_from_entities(kind: str) -> PreDeleteHook:
    path = f"Policy{kind.title()}s[].{kind.title()}Name"
    return call_for_each(_LIST_ENTITIES, path, Call(f"iam.detach_{kind}_policy", PolicyArn=ID))


def _build_entities_setter(kind: str) -> Setter:
    attach, detach = (Call(f"iam.{verb}_{kind}_policy", PolicyArn=ID) for verb in ("attach", "detach"))
    return sync_members(f"{kind.title()}s", attach, detach, f"{kind.title()}Name")


def _read_role_attributes(aws: AwsClient, role: Resource) -> JsonObject:
    live = _bind_call("role", "get_{}")(aws, role)["Role"]
    return {"Arn": live["Arn"], "RoleId": live["RoleId"]}


@as_setter("Roles")
def _set_profile_role(aws: AwsClient, change: PropertyChange) -> None:
    """Remove the current role first, because an instance profile can have only one role."""
    profile, desired = change.after, change.get_new("Roles", [])
    live = _GET_PROFILE.as_query(_PROFILE_ROLES_PATH)(aws, profile) or []
    for role in [role for role in live if role not in desired]:
        _REMOVE_FROM_PROFILE(aws, profile, RoleName=role)
    for role in [role for role in desired if role not in live]:
        aws.call("iam.add_role_to_instance_profile", InstanceProfileName=profile.id, RoleName=role)


def _list_memberships(addition: Resource) -> Sequence[str]:
    return [f"{addition.properties['GroupName']}/{user}" for user in addition.properties["Users"]]


def _set_membership(aws: AwsClient, target: str, addition: Resource | None) -> None:
    group, user = target.split("/")
    aws.call("iam.add_user_to_group" if addition else "iam.remove_user_from_group", GroupName=group, UserName=user)


_REMOVE_FROM_ALL_PROFILES = _remove_all(
    "role", "list_instance_profiles_for_{}", "InstanceProfiles[].InstanceProfileName", "remove_{}_from_instance_profile"
)
_GET_PROFILE = Call("iam.get_instance_profile", InstanceProfileName=ID)
_PROFILE_ROLES_PATH = "InstanceProfile.Roles[].RoleName"
_REMOVE_FROM_PROFILE = Call("iam.remove_role_from_instance_profile", InstanceProfileName=ID)
_UPDATE_ACCESS_KEY = Call("iam.update_access_key", UserName=from_property("UserName"), AccessKeyId=ID)
_LIST_VERSIONS = Call("iam.list_policy_versions", PolicyArn=ID)
_DELETE_VERSION = Call("iam.delete_policy_version", PolicyArn=ID)
_DELETE_OLD_VERSIONS = call_for_each(_LIST_VERSIONS, "Versions[?!IsDefaultVersion].VersionId", _DELETE_VERSION)
_FIND_USER = _bind_call("user", "get_{}").as_finder()
_LIST_ENTITIES = Call("iam.list_entities_for_policy", PolicyArn=ID)
_REMOVE_FROM_GROUP = Call("iam.remove_user_from_group", UserName=ID)

HANDLERS = {
    "IAM::Role": ResourceHandler(
        _build_entity_delete("role", _REMOVE_FROM_ALL_PROFILES),
        [
            _bind_call("role", "update_assume_{}_policy").as_patch_setter(
                {"AssumeRolePolicyDocument": None}, aliases={"AssumeRolePolicyDocument": "PolicyDocument"}
            ),
            _bind_call("role", "update_{}").as_patch_setter({"Description": "", "MaxSessionDuration": 3600}),
            _build_boundary_setter("role"),
            *_build_policy_setters("role"),
            sync_tags("iam.tag_role", "iam.untag_role", RoleName=ID),
        ],
        _bind_call("role", "create_{}").as_creator(
            "AssumeRolePolicyDocument",
            "Path",
            "PermissionsBoundary",
            find_id=_bind_call("role", "get_{}").as_finder(),
            read_attributes=_read_role_attributes,
        ),
        name_property=("RoleName", ID),
        create_only=["Path"],
        get_creation_time=_bind_call("role", "get_{}").as_query("Role.CreateDate"),
    ),
    "IAM::User": ResourceHandler(
        _build_entity_delete(
            "user",
            _remove_all("user", "list_groups_for_{}", "Groups[].GroupName", "remove_{}_from_group"),
            _remove_all("user", "list_access_keys", "AccessKeyMetadata[].AccessKeyId", "delete_access_key"),
            _bind_call("user", "delete_login_profile").call_if_exists,
        ),
        [
            _build_boundary_setter("user"),
            *_build_policy_setters("user"),
            sync_members("Groups", _bind_call("user", "add_{}_to_group"), _REMOVE_FROM_GROUP, "GroupName"),
            sync_tags("iam.tag_user", "iam.untag_user", UserName=ID),
        ],
        _bind_call("user", "create_{}").as_creator("Path", "PermissionsBoundary", find_id=_FIND_USER),
        name_property=("UserName", ID),
    ),
    "IAM::Group": ResourceHandler(
        _build_entity_delete("group", _remove_all("group", "get_{}", "Users[].UserName", "remove_user_from_{}")),
        _build_policy_setters("group"),
        _bind_call("group", "create_{}").as_creator("Path", find_id=_bind_call("group", "get_{}").as_finder()),
        name_property=("GroupName", ID),
    ),
    "IAM::Policy": build_attachment_handler(
        _list_inline_targets, _set_inline_policy, "PolicyName", "PolicyDocument", "Roles", "Users", "Groups"
    ),
    "IAM::ManagedPolicy": ResourceHandler(
        Call("iam.delete_policy", PolicyArn=ID).as_delete(
            before=[*map(_detach_from_entities, _ENTITY_KINDS), _DELETE_OLD_VERSIONS]
        ),
        [_create_policy_version, *map(_build_entities_setter, _ENTITY_KINDS)],
        Call("iam.create_policy", PolicyName=from_property("ManagedPolicyName")).as_creator(
            "Description", "Path", "PolicyDocument", find_id=Call("iam.get_policy", PolicyArn=ID).as_finder()
        ),
        name_property=("ManagedPolicyName", from_id(-1, "/")),
        create_only=["Description", "Path"],
    ),
    "IAM::InstanceProfile": ResourceHandler(
        Call("iam.delete_instance_profile", InstanceProfileName=ID).as_delete(
            before=[call_for_each(_GET_PROFILE, _PROFILE_ROLES_PATH, _REMOVE_FROM_PROFILE)]
        ),
        [_set_profile_role],
        Call("iam.create_instance_profile").as_creator("InstanceProfileName", "Path", find_id=_GET_PROFILE.as_finder()),
        name_property=("InstanceProfileName", ID),
        create_only=["Path"],
    ),
    "IAM::AccessKey": ResourceHandler(
        delete_with("iam.delete_access_key", UserName=lambda key: key.properties["UserName"], AccessKeyId=ID),
        [_UPDATE_ACCESS_KEY.as_patch_setter({"Status": "Active"})],
        identifier=None,
    ),
    "IAM::UserToGroupAddition": build_attachment_handler(_list_memberships, _set_membership, "GroupName", "Users"),
}
