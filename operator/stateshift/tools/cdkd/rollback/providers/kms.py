"""Handlers for KMS, Secrets Manager and SSM Parameter Store."""

import json

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import AwsApiError
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_property
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, parse_boolean

_DESCRIBE_KEY = Call("kms.describe_key", KeyId=ID)
_DESCRIBE_SECRET = Call("secretsmanager.describe_secret", SecretId=ID)
_DESCRIBE_SECRET_BY_NAME = Call("secretsmanager.describe_secret", SecretId=from_property("Name"))
_GET_PARAMETER = Call("ssm.get_parameter", Name=ID)
_KEY_STATE = _DESCRIBE_KEY.as_query("KeyMetadata.KeyState")
_SECRET_VALUE_PROPERTIES = ("SecretString", "GenerateSecretString")
_PARAMETER_DEFAULTS: JsonObject = {
    "AllowedPattern": "",
    "DataType": None,
    "Description": "",
    "Policies": "[]",
    "Tier": None,
    "Type": None,
    "Value": None,
}
_PARAMETER_KEY: JsonObject = {"ResourceType": "Parameter", "ResourceId": ID}


def _schedule_deletion(aws: AwsClient, key: Resource) -> bool:
    """Schedule the deletion, because KMS has no immediate delete. The key is unusable but recoverable until then."""
    schedule = Call("kms.schedule_key_deletion", KeyId=ID, PendingWindowInDays=from_property("PendingWindowInDays", 7))
    try:
        return schedule.delete(aws, key)
    except AwsApiError:
        if _KEY_STATE(aws, key) not in ("PendingDeletion", "PendingReplicaDeletion"):
            raise
        return True


@handler.as_setter("Enabled", "EnableKeyRotation", "RotationPeriodInDays", "PendingWindowInDays")
def _set_key_state_and_rotation(aws: AwsClient, change: PropertyChange) -> None:
    """Set rotation while the key is enabled, as KMS requires. Only the delete reads `PendingWindowInDays`."""
    key_id, is_toggled = change.after.id, change.list_changed(["Enabled"])
    is_enabled = parse_boolean(change.get_new("Enabled", True))
    if is_toggled and is_enabled:
        aws.call("kms.enable_key", KeyId=key_id)
    if change.list_changed(["EnableKeyRotation", "RotationPeriodInDays"]):
        if parse_boolean(change.get_new("EnableKeyRotation")):
            period_days = change.get_new("RotationPeriodInDays", 365)
            aws.call("kms.enable_key_rotation", KeyId=key_id, RotationPeriodInDays=period_days)
        else:
            aws.call("kms.disable_key_rotation", KeyId=key_id)
    if is_toggled and not is_enabled:
        aws.call("kms.disable_key", KeyId=key_id)


def _encode_key_tags(tags: JsonObject) -> object:
    return [{"TagKey": key, "TagValue": value} for key, value in tags.items()]


def _build_secret_value(aws: AwsClient, secret: Resource) -> object:
    options = secret.properties.get("GenerateSecretString")
    if options is None:
        return secret.properties.get("SecretString")
    options = dict(options)
    template, key = (options.pop("SecretStringTemplate", None), options.pop("GenerateStringKey", None))
    password = aws.call("secretsmanager.get_random_password", **options)["RandomPassword"]
    return json.loads(template) | {key: password} if template else password


@handler.as_setter(*_SECRET_VALUE_PROPERTIES)
def _put_secret_value(aws: AwsClient, change: PropertyChange) -> None:
    """Use the idempotency token as the version id, so that a retry does not write a second value."""
    secret, token = change.after, aws.idempotency_token
    versions = _DESCRIBE_SECRET(aws, secret).get("VersionIdsToStages", {})
    if token not in versions and (value := _build_secret_value(aws, secret)) is not None:
        aws.call("secretsmanager.put_secret_value", SecretId=secret.id, SecretString=value, ClientRequestToken=token)


def _create_secret(aws: AwsClient, secret: Resource) -> str:
    parameters = secret.select_properties(["Name", "Description", "KmsKeyId"])
    replicas = secret.properties.get("ReplicaRegions")
    value = _build_secret_value(aws, secret)
    response = aws.call("secretsmanager.create_secret", **parameters, AddReplicaRegions=replicas, SecretString=value)
    return str(response["ARN"])


def _get_secret_name(secret: Resource) -> str:
    return secret.id.partition(":secret:")[2].rpartition("-")[0]


def _delete_secret(aws: AwsClient, secret: Resource) -> bool:
    if regions := [replica["Region"] for replica in secret.properties.get("ReplicaRegions", ())]:
        live = _DESCRIBE_SECRET.as_query("ReplicationStatus[].Region")(aws, secret)
        if regions := [region for region in live or () if region in regions]:
            aws.call("secretsmanager.remove_regions_from_replication", SecretId=secret.id, RemoveReplicaRegions=regions)
    return Call("secretsmanager.delete_secret", SecretId=ID, ForceDeleteWithoutRecovery=True).delete(aws, secret)


@handler.as_setter(*_PARAMETER_DEFAULTS, required=["Type", "Value"])
def _put_parameter(aws: AwsClient, change: PropertyChange) -> None:
    defaults = {name: _PARAMETER_DEFAULTS[name] for name in change.list_changed(_PARAMETER_DEFAULTS)}
    properties = defaults | change.after.select_properties(_PARAMETER_DEFAULTS)
    aws.call("ssm.put_parameter", Name=change.after.id, Overwrite=True, **properties)


HANDLERS = {
    "KMS::Key": ResourceHandler(
        _schedule_deletion,
        [
            Call("kms.update_key_description", KeyId=ID).as_patch_setter({"Description": ""}),
            Call("kms.put_key_policy", KeyId=ID, PolicyName="default").as_patch_setter(
                {"KeyPolicy": None}, aliases={"KeyPolicy": "Policy"}
            ),
            _set_key_state_and_rotation,
            handler.sync_tags("kms.tag_resource", "kms.untag_resource", KeyId=ID, encode=_encode_key_tags),
        ],
        is_stateful=True,
    ),
    "KMS::Alias": ResourceHandler(
        handler.delete_with("kms.delete_alias", AliasName=ID),
        [Call("kms.update_alias", AliasName=ID).as_patch_setter({"TargetKeyId": None})],
        Call("kms.create_alias", AliasName=ID).as_creator("TargetKeyId", find_id=_DESCRIBE_KEY.as_finder()),
        name_property=("AliasName", ID),
    ),
    "SecretsManager::Secret": ResourceHandler(
        _delete_secret,
        [
            Call("secretsmanager.update_secret", SecretId=ID).as_patch_setter({"Description": "", "KmsKeyId": ""}),
            _put_secret_value,
            handler.sync_tags("secretsmanager.tag_resource", "secretsmanager.untag_resource", SecretId=ID),
        ],
        Creator(
            [*_SECRET_VALUE_PROPERTIES, "Description", "KmsKeyId", "ReplicaRegions"],
            _create_secret,
            _DESCRIBE_SECRET_BY_NAME.as_query("!DeletedDate && ARN || null"),
        ),
        name_property=("Name", _get_secret_name),
        is_stateful=True,
        get_creation_time=_DESCRIBE_SECRET.as_query("CreatedDate"),
    ),
    "SSM::Parameter": ResourceHandler(
        handler.delete_with("ssm.delete_parameter", Name=ID),
        [
            _put_parameter,
            handler.sync_tags("ssm.add_tags_to_resource", "ssm.remove_tags_from_resource", **_PARAMETER_KEY),
        ],
        Call("ssm.put_parameter", Name=ID).as_creator(*_PARAMETER_DEFAULTS, find_id=_GET_PARAMETER.as_finder()),
        name_property=("Name", ID),
        is_stateful=True,
    ),
}
