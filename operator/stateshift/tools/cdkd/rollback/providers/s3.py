"""Handlers for S3 and the other file storage services: EFS, FSx and CodeCommit."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler
from stateshift.tools.cdkd.rollback.resources import Resource, parse_boolean, rename_keys, to_tag_list, to_tag_map

_CORS_ALIASES = {"CorsRules": "CORSRules", "ExposedHeaders": "ExposeHeaders", "MaxAge": "MaxAgeSeconds"}
_ENCRYPTION_ALIASES = {
    "ServerSideEncryptionConfiguration": "Rules",
    "ServerSideEncryptionByDefault": "ApplyServerSideEncryptionByDefault",
}
_LOGGING_ALIASES = {"DestinationBucketName": "TargetBucket", "LogFilePrefix": "TargetPrefix"}
_EXPIRATION_ALIASES = {
    "ExpirationInDays": "Days",
    "ExpirationDate": "Date",
    "ExpiredObjectDeleteMarker": "ExpiredObjectDeleteMarker",
}
_FILTER_PROPERTIES = ("Prefix", "ObjectSizeGreaterThan", "ObjectSizeLessThan", "TagFilters")
_DEFAULT_VERSIONING = {"VersioningConfiguration": {"Status": "Suspended"}}  # Versioning cannot be disabled.
_DEFAULT_OWNERSHIP = {"OwnershipControls": {"Rules": [{"ObjectOwnership": "BucketOwnerEnforced"}]}}
# A bucket without the property has every block enabled. Deleting the setting would disable all of them.
_PUBLIC_ACCESS_BLOCKS = ("BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets")
_DEFAULT_PUBLIC_ACCESS = {"PublicAccessBlockConfiguration": dict.fromkeys(_PUBLIC_ACCESS_BLOCKS, True)}


def _empty_if_tagged(aws: AwsClient, bucket: Resource) -> None:
    """Delete all object versions, but only if the bucket has CDK's auto-delete tag."""
    if not parse_boolean(to_tag_map(bucket.properties.get("Tags")).get("aws-cdk:auto-delete-objects")):
        return
    parameters = {"Bucket": bucket.id, "ExpectedBucketOwner": aws.account_id}

    def delete_objects() -> bool:
        while page := aws.call_if_exists("s3.list_object_versions", **parameters):
            versions = [*page.get("Versions", ()), *page.get("DeleteMarkers", ())]
            if not versions:
                break
            objects = [{"Key": item["Key"], "VersionId": item["VersionId"]} for item in versions]
            request = parameters | {"Delete": {"Objects": objects, "Quiet": True}}
            if errors := aws.send_request("s3.delete_objects", request).get("Errors"):
                raise OperationError(f"Cannot delete an object in the bucket ({errors[0].get('Code')}).")
            if aws.cancel_event.is_set():
                return False
        return True

    aws.wait_until(delete_objects, "the bucket to be emptied")


def _create_bucket(aws: AwsClient, bucket: Resource) -> str:
    config = None if aws.region == "us-east-1" else {"LocationConstraint": aws.region}
    lock = bucket.properties.get("ObjectLockEnabled")
    aws.call("s3.create_bucket", Bucket=bucket.id, CreateBucketConfiguration=config, ObjectLockEnabledForBucket=lock)
    return bucket.id


def _find_bucket_id(aws: AwsClient, bucket: Resource) -> str | None:
    """Raise an error for another account's bucket with the same name, so that it is never adopted."""
    head = Call("s3.head_bucket", Bucket=ID, ExpectedBucketOwner=aws.account_id, not_found_codes=["404"])
    return bucket.id if head.call_if_exists(aws, bucket) else None


def _get_bucket_creation_time(aws: AwsClient, bucket: Resource) -> float | None:
    buckets = aws.call("s3.list_buckets", Prefix=bucket.id).get("Buckets", ())
    return next((item["CreationDate"].timestamp() for item in buckets if item["Name"] == bucket.id), None)


def _get_encryption(bucket: Resource) -> object:
    return rename_keys(bucket.properties["BucketEncryption"], _ENCRYPTION_ALIASES)


def _get_cors(bucket: Resource) -> object:
    return rename_keys(bucket.properties["CorsConfiguration"], _CORS_ALIASES)


def _build_lifecycle(bucket: Resource) -> JsonObject:
    rules = bucket.properties["LifecycleConfiguration"]["Rules"]
    return {"Rules": [_convert_lifecycle_rule(dict(rule)) for rule in rules]}


def _convert_lifecycle_rule(rule: JsonObject) -> JsonObject:
    conditions = {name: rule.pop(name) for name in _FILTER_PROPERTIES if name in rule}
    conditions = rename_keys(conditions, {"TagFilters": "Tags"})
    if len(conditions) > 1 or len(conditions.get("Tags", ())) > 1:
        rule["Filter"] = {"And": conditions}
    else:
        rule["Filter"] = {"Tag": conditions["Tags"][0]} if conditions.get("Tags") else conditions or {"Prefix": ""}
    rule["Expiration"] = {alias: rule.pop(name) for name, alias in _EXPIRATION_ALIASES.items() if name in rule} or None
    if "NoncurrentVersionExpirationInDays" in rule:
        rule["NoncurrentVersionExpiration"] = {"NoncurrentDays": rule.pop("NoncurrentVersionExpirationInDays")}
    rule["Transitions"] = rename_keys(rule.get("Transitions"), {"TransitionInDays": "Days", "TransitionDate": "Date"})
    transitions = rule.get("NoncurrentVersionTransitions")
    rule["NoncurrentVersionTransitions"] = rename_keys(transitions, {"TransitionInDays": "NoncurrentDays"})
    return rule


@handler.as_setter("LoggingConfiguration")
def _set_logging(aws: AwsClient, change: PropertyChange) -> None:
    desired, bucket = change.get_new("LoggingConfiguration"), change.after.id
    defaults = {"TargetBucket": bucket, "TargetPrefix": ""}
    logging_config = None if desired is None else defaults | rename_keys(desired, _LOGGING_ALIASES)
    aws.call("s3.put_bucket_logging", Bucket=bucket, BucketLoggingStatus={"LoggingEnabled": logging_config})


@handler.as_setter("Tags")
def _set_bucket_tags(aws: AwsClient, change: PropertyChange) -> None:
    """Read and preserve the tags of other tools, because S3 replaces the whole tag set."""
    bucket, old = change.after.id, to_tag_map(change.get_old("Tags"))
    live = to_tag_map((aws.call_if_exists("s3.get_bucket_tagging", Bucket=bucket) or {}).get("TagSet"))
    if desired := {key: value for key, value in live.items() if key not in old} | to_tag_map(change.get_new("Tags")):
        aws.call("s3.put_bucket_tagging", Bucket=bucket, Tagging={"TagSet": to_tag_list(desired)})
    else:
        aws.call("s3.delete_bucket_tagging", Bucket=bucket)


def _set_bucket_policy(aws: AwsClient, bucket: str, policy: Resource | None) -> None:
    if policy:
        aws.call("s3.put_bucket_policy", Bucket=bucket, Policy=policy.properties["PolicyDocument"])
    else:
        aws.call("s3.delete_bucket_policy", Bucket=bucket)


HANDLERS = {
    "S3::Bucket": ResourceHandler(
        Call("s3.delete_bucket", Bucket=ID).as_delete(before=[_empty_if_tagged]),
        [
            Call("s3.put_public_access_block", Bucket=ID).as_patch_setter(_DEFAULT_PUBLIC_ACCESS),
            Call("s3.put_bucket_ownership_controls", Bucket=ID).as_patch_setter(_DEFAULT_OWNERSHIP),
            handler.put_or_delete(
                "BucketEncryption",
                Call("s3.put_bucket_encryption", Bucket=ID, ServerSideEncryptionConfiguration=_get_encryption),
                Call("s3.delete_bucket_encryption", Bucket=ID),
            ),
            Call("s3.put_bucket_versioning", Bucket=ID).as_patch_setter(_DEFAULT_VERSIONING),
            handler.put_or_delete(
                "CorsConfiguration",
                Call("s3.put_bucket_cors", Bucket=ID, CORSConfiguration=_get_cors),
                Call("s3.delete_bucket_cors", Bucket=ID),
            ),
            handler.put_or_delete(
                "LifecycleConfiguration",
                Call("s3.put_bucket_lifecycle_configuration", Bucket=ID, LifecycleConfiguration=_build_lifecycle),
                Call("s3.delete_bucket_lifecycle", Bucket=ID),
            ),
            _set_logging,
            _set_bucket_tags,
        ],
        Creator(["ObjectLockEnabled"], _create_bucket, _find_bucket_id),
        name_property=("BucketName", ID),
        is_stateful=True,
        get_creation_time=_get_bucket_creation_time,
        can_adopt_existing=True,
    ),
    "S3::BucketPolicy": handler.build_attachment_handler(
        lambda policy: [policy.id], _set_bucket_policy, "Bucket", "PolicyDocument"
    ),
    "S3Express::DirectoryBucket": ResourceHandler(
        handler.delete_with("s3.delete_bucket", Bucket=ID), name_property=("BucketName", ID), is_stateful=True
    ),
    "S3Tables::TableBucket": ResourceHandler(
        handler.delete_with("s3tables.delete_table_bucket", TableBucketARN=get_arn), is_stateful=True
    ),
    "S3Tables::Namespace": ResourceHandler(
        handler.delete_with("s3tables.delete_namespace", TableBucketARN=from_id(0), Namespace=from_id(1))
    ),
    "S3Tables::Table": ResourceHandler(
        handler.delete_with(
            "s3tables.delete_table",
            TableBucketARN=from_property("TableBucketARN"),
            Namespace=from_property("Namespace"),
            Name=from_property("TableName"),
        ),
        identifier=lambda table: table.attributes["TableARN"],
        is_stateful=True,
    ),
    "S3Vectors::VectorBucket": ResourceHandler(
        handler.delete_with("s3vectors.delete_vector_bucket", VectorBucketName=ID),
        identifier=lambda bucket: bucket.attributes["VectorBucketArn"],
        is_stateful=True,
    ),
    "EFS::FileSystem": ResourceHandler(
        Call("efs.delete_file_system", FileSystemId=ID).as_delete(
            status=Call("efs.describe_file_systems", FileSystemId=ID).as_query("FileSystems[0].LifeCycleState")
        ),
        is_stateful=True,
    ),
    "EFS::MountTarget": ResourceHandler(
        Call("efs.delete_mount_target", MountTargetId=ID).as_delete(
            status=Call("efs.describe_mount_targets", MountTargetId=ID).as_query("MountTargets[0].LifeCycleState")
        )
    ),
    "EFS::AccessPoint": ResourceHandler(handler.delete_with("efs.delete_access_point", AccessPointId=ID)),
    "FSx::FileSystem": ResourceHandler(
        Call("fsx.delete_file_system", FileSystemId=ID).as_delete(
            status=Call("fsx.describe_file_systems", FileSystemIds=ID).as_query("FileSystems[0].Lifecycle"),
            timeout_minutes=60,
        ),
        identifier=None,
        is_stateful=True,
    ),
    "CodeCommit::Repository": ResourceHandler(
        handler.delete_with("codecommit.delete_repository", RepositoryName=ID),
        identifier=lambda repository: repository.attributes["RepositoryId"],
        is_stateful=True,
    ),
}
