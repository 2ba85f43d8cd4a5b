"""Buckets, tables, streams, secrets, databases and catalogs."""

import json

from tests.cdkd_rollback.samples.registry import (
    ROLE,
    TAGS,
    Sample,
    build_policy,
    create_subnet,
    create_subnets,
    register_delete_sample,
    register_sample,
)
from tests.cdkd_rollback.stacks import ACCOUNT


@register_sample("S3::Bucket", tests_update=True, tests_create=True)
def create_bucket_sample(api, name):
    api("s3.create_bucket", Bucket=name)
    api("s3.put_bucket_versioning", Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    blocks = dict.fromkeys(["BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets"], True)
    api("s3.put_public_access_block", Bucket=name, PublicAccessBlockConfiguration=blocks)
    rule = {
        "Status": "Enabled",
        "Prefix": "tmp/",
        "ExpirationInDays": 3,
        "Transitions": [{"StorageClass": "GLACIER", "TransitionInDays": 1}],
    }
    change = {
        "VersioningConfiguration": None,
        "PublicAccessBlockConfiguration": {"BlockPublicAcls": False},
        "CorsConfiguration": {"CorsRules": [{"AllowedMethods": ["GET"], "AllowedOrigins": ["*"], "MaxAge": "60"}]},
        "LifecycleConfiguration": {"Rules": [rule]},
        "BucketEncryption": {
            "ServerSideEncryptionConfiguration": [{"ServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms"}}]
        },
        "Tags": TAGS,
    }
    views = {
        "get_bucket_versioning": "Status",
        "get_public_access_block": "PublicAccessBlockConfiguration",
        "get_bucket_cors": "CORSRules[0].MaxAgeSeconds",
        "get_bucket_lifecycle_configuration": "Rules[0].Expiration.Days",
        "get_bucket_encryption": "(*.Rules[].*.SSEAlgorithm)[] | [?@=='aws:kms'] || null",
        "get_bucket_tagging": "TagSet",
    }
    return Sample(
        name,
        {"VersioningConfiguration": {"Status": "Enabled"}, "PublicAccessBlockConfiguration": blocks},
        lambda: api.call_if_exists("s3.head_bucket", Bucket=name),
        change,
        lambda id: [api.call_if_exists(f"s3.{call}", path, Bucket=id) for call, path in views.items()],
    )


@register_sample("S3::BucketPolicy", tests_update=True, tests_create=True)
def create_bucket_policy_sample(api, name):
    def build_document(action):
        return build_policy(action, Principal="*", Resource=f"arn:aws:s3:::{name}/*")

    def exists():
        return api.call_if_exists("s3.get_bucket_policy", "Policy", Bucket=name)

    api("s3.create_bucket", Bucket=name)
    api("s3.put_bucket_policy", Bucket=name, Policy=json.dumps(build_document("s3:GetObject")))
    properties = {"Bucket": name, "PolicyDocument": build_document("s3:GetObject")}
    return Sample(
        name, properties, exists, {"PolicyDocument": build_document("s3:PutObject")}, lambda id: [json.loads(exists())]
    )


@register_sample("DynamoDB::Table", tests_update=True, tests_create=True)
def create_table_sample(api, name):
    def build_key(attribute):
        return [{"AttributeName": attribute, "KeyType": "HASH"}]

    def read_properties(id):
        response = api("dynamodb.describe_table", "Table", TableName=id)
        return [
            [index["IndexName"] for index in response.get("GlobalSecondaryIndexes", ())],
            response.get("StreamSpecification", {}).get("StreamEnabled", False),
            response["DeletionProtectionEnabled"],
            api("dynamodb.describe_time_to_live", "TimeToLiveDescription.TimeToLiveStatus", TableName=id),
            api(
                "dynamodb.describe_continuous_backups",
                "*.PointInTimeRecoveryDescription.PointInTimeRecoveryStatus",
                TableName=id,
            ),
            api("dynamodb.list_tags_of_resource", "Tags", ResourceArn=arn),
        ]

    attributes = [{"AttributeName": item, "AttributeType": "S"} for item in ("pk", "owner")]
    properties = {
        "KeySchema": build_key("pk"),
        "AttributeDefinitions": attributes[:1],
        "BillingMode": "PAY_PER_REQUEST",
    }
    arn = api("dynamodb.create_table", "TableDescription.TableArn", TableName=name, **properties)
    change = {
        "AttributeDefinitions": attributes,
        "GlobalSecondaryIndexes": [
            {"IndexName": "by-owner", "KeySchema": build_key("owner"), "Projection": {"ProjectionType": "ALL"}}
        ],
        "StreamSpecification": {"StreamViewType": "NEW_IMAGE"},
        "DeletionProtectionEnabled": True,
        "TimeToLiveSpecification": {"AttributeName": "expires", "Enabled": True},
        "PointInTimeRecoverySpecification": {"PointInTimeRecoveryEnabled": True},
        "Tags": TAGS,
    }
    return Sample(
        name,
        properties,
        lambda: api.call_if_exists("dynamodb.describe_table", TableName=name),
        change,
        read_properties,
        {"Arn": arn},
    )


register_delete_sample(
    "DynamoDB::GlobalTable",
    "dynamodb.create_table",
    "NAME",
    ("dynamodb.describe_table", "Table", {"TableName": "ID"}),
    properties={"Replicas": [{"Region": "us-east-1"}]},
    TableName="NAME",
    BillingMode="PAY_PER_REQUEST",
    KeySchema=[{"AttributeName": "pk", "KeyType": "HASH"}],
    AttributeDefinitions=[{"AttributeName": "pk", "AttributeType": "S"}],
)


@register_sample("Kinesis::Stream", tests_update=True, tests_create=True)
def create_stream_sample(api, name):
    def read_summary(path="@"):
        return api.call_if_exists(
            "kinesis.describe_stream_summary", f"StreamDescriptionSummary | {path}", StreamName=name
        )

    api("kinesis.create_stream", StreamName=name, ShardCount=1)
    change = {
        "RetentionPeriodHours": 48,
        "StreamEncryption": {"EncryptionType": "KMS", "KeyId": "alias/aws/kinesis"},
        "Tags": TAGS,
    }
    return Sample(
        name,
        {"ShardCount": 1},
        read_summary,
        change,
        lambda id: [
            *read_summary("[RetentionPeriodHours, EncryptionType]"),
            api("kinesis.list_tags_for_stream", "Tags", StreamName=id),
        ],
    )


@register_sample("Kinesis::StreamConsumer")
def create_consumer_sample(api, name):
    arn = api("kinesis.describe_stream", "StreamDescription.StreamARN", StreamName=create_stream_sample(api, name).id)
    id = api("kinesis.register_stream_consumer", "Consumer.ConsumerARN", StreamARN=arn, ConsumerName=name)
    return Sample(id, {}, lambda: api("kinesis.list_stream_consumers", "Consumers", StreamARN=arn))


register_delete_sample(
    "KinesisFirehose::DeliveryStream",
    "firehose.create_delivery_stream",
    "NAME",
    ("firehose.describe_delivery_stream", "DeliveryStreamDescription", {"DeliveryStreamName": "ID"}),
    DeliveryStreamName="NAME",
    ExtendedS3DestinationConfiguration={"RoleARN": ROLE, "BucketARN": "arn:aws:s3:::any"},
)


@register_sample("KMS::Key", tests_update=True)
def create_key_sample(api, name):
    id = api("kms.create_key", "KeyMetadata.KeyId", Policy=json.dumps(build_policy("kms:*")))

    def read_properties(id):
        return [
            *api("kms.describe_key", "KeyMetadata.[Description, Enabled]", KeyId=id),
            api("kms.get_key_rotation_status", "KeyRotationEnabled", KeyId=id),
            json.loads(api("kms.get_key_policy", "Policy", KeyId=id, PolicyName="default")),
            api("kms.list_resource_tags", "Tags", KeyId=id),
        ]

    change = {
        "Description": "new",
        "Enabled": False,
        "EnableKeyRotation": True,
        "KeyPolicy": build_policy("kms:Decrypt"),
        "Tags": TAGS,
    }
    return Sample(
        id,
        {"KeyPolicy": build_policy("kms:*")},
        lambda: not api("kms.describe_key", "KeyMetadata.DeletionDate", KeyId=id),
        change,
        read_properties,
    )


@register_sample("KMS::Alias", tests_update=True, tests_create=True)
def create_alias_sample(api, name):
    old, new = (api("kms.create_key", "KeyMetadata.KeyId") for _ in range(2))
    api("kms.create_alias", AliasName=f"alias/{name}", TargetKeyId=old)

    def read_properties(id=None):
        return api("kms.list_aliases", f"Aliases[?AliasName=='alias/{name}'].TargetKeyId")

    return Sample(f"alias/{name}", {"TargetKeyId": old}, read_properties, {"TargetKeyId": new}, read_properties)


@register_sample("SecretsManager::Secret", tests_update=True, tests_create=True)
def create_secret_sample(api, name):
    arn = api("secretsmanager.create_secret", "ARN", Name=name, SecretString="old", Description="old")
    return Sample(
        arn,
        {"SecretString": "old", "Description": "old"},
        lambda: api.call_if_exists("secretsmanager.describe_secret", "!DeletedDate", SecretId=name),
        {"SecretString": "new", "Description": "new", "Tags": TAGS},
        lambda id: [
            *api("secretsmanager.describe_secret", "[Description, Tags || null]", SecretId=id),
            api("secretsmanager.get_secret_value", "SecretString", SecretId=id),
        ],
    )


@register_sample("SSM::Parameter", tests_update=True, tests_create=True)
def create_parameter_sample(api, name):
    api("ssm.put_parameter", Name=name, Type="String", Value="old")
    return Sample(
        name,
        {"Type": "String", "Value": "old"},
        lambda: api.call_if_exists("ssm.get_parameter", Name=name),
        {"Value": "new", "Tags": {"team": "shop"}},
        lambda id: [
            api("ssm.get_parameter", "Parameter.Value", Name=id),
            api("ssm.list_tags_for_resource", "TagList", ResourceType="Parameter", ResourceId=id),
        ],
    )


_LOGIN = {"MasterUsername": "shop", "MasterUserPassword": "not-a-real-password"}


@register_sample("RDS::DBInstance", tests_update=True)
def create_database_sample(api, name):
    settings = {"Engine": "postgres", "DBInstanceClass": "db.t3.micro"}
    arn = api(
        "rds.create_db_instance",
        "DBInstance.DBInstanceArn",
        DBInstanceIdentifier=name,
        AllocatedStorage=20,
        **settings,
        **_LOGIN,
    )

    def read_properties(id=name):
        return api.call_if_exists(
            "rds.describe_db_instances",
            "DBInstances[0].[DBInstanceClass, DeletionProtection, TagList]",
            DBInstanceIdentifier=id,
        )

    change = {"DBInstanceClass": "db.t3.large", "DeletionProtection": True, "Tags": TAGS}
    return Sample(name, settings, read_properties, change, read_properties, {"Arn": arn})


@register_sample("RDS::DBCluster", tests_update=True)
def create_cluster_sample(api, name):
    api("rds.create_db_cluster", DBClusterIdentifier=name, Engine="aurora-postgresql", **_LOGIN)

    def read_properties(id=name):
        return api.call_if_exists(
            "rds.describe_db_clusters", "DBClusters[0].[BackupRetentionPeriod]", DBClusterIdentifier=id
        )

    return Sample(name, {}, read_properties, {"BackupRetentionPeriod": "9"}, read_properties)


def _register_database_samples(service, prefix, engine):
    register_delete_sample(
        f"{prefix}::DBCluster",
        f"{service}.create_db_cluster",
        "NAME",
        (f"{service}.describe_db_clusters", "DBClusters", {"DBClusterIdentifier": "ID"}),
        DBClusterIdentifier="NAME",
        Engine=engine,
        **_LOGIN,
    )

    @register_sample(f"{prefix}::DBInstance")
    def create_instance(api, name):
        # The emulator implements these services with its RDS, which lacks their engines for an instance.
        create_database_sample(api, name)
        return Sample(
            name,
            {"DBClusterIdentifier": "any"},
            lambda: api.call_if_exists("rds.describe_db_instances", DBInstanceIdentifier=name),
        )


def _register_subnet_group_sample(service, prefix):
    @register_sample(f"{prefix}::DBSubnetGroup")
    def create_group(api, name):
        api(
            f"{service}.create_db_subnet_group",
            DBSubnetGroupName=name,
            DBSubnetGroupDescription="any",
            SubnetIds=create_subnets(api),
        )
        return Sample(
            name,
            {},
            lambda: api.call_if_exists(
                f"{service}.describe_db_subnet_groups", "DBSubnetGroups", DBSubnetGroupName=name
            ),
        )


_register_database_samples("neptune", "Neptune", "neptune")
_register_database_samples("docdb", "DocDB", "aurora-postgresql")
for _names in (("rds", "RDS"), ("neptune", "Neptune"), ("docdb", "DocDB")):
    _register_subnet_group_sample(*_names)
for _kind, _noun in (
    ("DBParameterGroup", "db_parameter_group"),
    ("DBClusterParameterGroup", "db_cluster_parameter_group"),
):
    register_delete_sample(
        f"RDS::{_kind}",
        f"rds.create_{_noun}",
        "NAME",
        (f"rds.describe_{_noun}s", f"{_kind}s", {f"{_kind}Name": "ID"}),
        DBParameterGroupFamily="postgres16",
        Description="any",
        **{f"{_kind}Name": "NAME"},
    )


register_delete_sample(
    "ElastiCache::CacheCluster",
    "elasticache.create_cache_cluster",
    "NAME",
    ("elasticache.describe_cache_clusters", "CacheClusters[?CacheClusterStatus!='deleted']", {"CacheClusterId": "ID"}),
    CacheClusterId="NAME",
    Engine="redis",
    NumCacheNodes=1,
    CacheNodeType="cache.t4g.micro",
    emulator="ministack",
)
register_delete_sample(
    "ElastiCache::ReplicationGroup",
    "elasticache.create_replication_group",
    "NAME",
    ("elasticache.describe_replication_groups", "ReplicationGroups", {"ReplicationGroupId": "ID"}),
    ReplicationGroupId="NAME",
    ReplicationGroupDescription="any",
    Engine="redis",
    CacheNodeType="cache.t4g.micro",
    NumCacheClusters=1,
    emulator="ministack",
)
register_delete_sample(
    "ElastiCache::SubnetGroup",
    "elasticache.create_cache_subnet_group",
    "NAME",
    ("elasticache.describe_cache_subnet_groups", "CacheSubnetGroups", {"CacheSubnetGroupName": "ID"}),
    CacheSubnetGroupName="NAME",
    CacheSubnetGroupDescription="any",
    SubnetIds=["subnet-1"],
    emulator="ministack",
)
register_delete_sample(
    "Redshift::Cluster",
    "redshift.create_cluster",
    "NAME",
    ("redshift.describe_clusters", "Clusters", {"ClusterIdentifier": "ID"}),
    ClusterIdentifier="NAME",
    NodeType="ra3.large",
    ClusterType="single-node",
    **_LOGIN,
)
register_delete_sample(
    "S3Tables::TableBucket",
    "s3tables.create_table_bucket",
    "arn",
    ("s3tables.get_table_bucket", "arn", {"tableBucketARN": "ID"}),
    name="NAME",
)


@register_sample("S3Tables::Namespace")
def create_namespace_sample(api, name):
    arn = api("s3tables.create_table_bucket", "arn", name=name)
    api("s3tables.create_namespace", tableBucketARN=arn, namespace=[name])
    return Sample(f"{arn}|{name}", {}, lambda: api("s3tables.list_namespaces", "namespaces", tableBucketARN=arn))


@register_sample("S3Tables::Table")
def create_iceberg_table_sample(api, name):
    arn = create_namespace_sample(api, name).id.partition("|")[0]
    api("s3tables.create_table", tableBucketARN=arn, namespace=name, name=name, format="ICEBERG")
    properties = {"TableBucketARN": arn, "Namespace": name, "TableName": name}
    return Sample(f"{arn}|{name}|{name}", properties, lambda: api("s3tables.list_tables", "tables", tableBucketARN=arn))


register_delete_sample(
    "S3Vectors::VectorBucket",
    "s3vectors.create_vector_bucket",
    "NAME",
    ("s3vectors.get_vector_bucket", "vectorBucket", {"vectorBucketName": "ID"}),
    vectorBucketName="NAME",
)
register_delete_sample(
    "EFS::FileSystem",
    "efs.create_file_system",
    "FileSystemId",
    ("efs.describe_file_systems", "FileSystems", {"FileSystemId": "ID"}),
    CreationToken="NAME",
)


@register_sample("EFS::MountTarget")
def create_mount_target_sample(api, name):
    system = api("efs.create_file_system", "FileSystemId", CreationToken=name)
    id = api("efs.create_mount_target", "MountTargetId", FileSystemId=system, SubnetId=create_subnet(api))
    return Sample(id, {}, lambda: api("efs.describe_mount_targets", "MountTargets", FileSystemId=system))


@register_sample("EFS::AccessPoint")
def create_access_point_sample(api, name):
    system = api("efs.create_file_system", "FileSystemId", CreationToken=name)
    id = api("efs.create_access_point", "AccessPointId", FileSystemId=system)
    return Sample(id, {}, lambda: api.call_if_exists("efs.describe_access_points", "AccessPoints", AccessPointId=id))


register_delete_sample(
    "FSx::FileSystem",
    "fsx.create_file_system",
    "FileSystem.FileSystemId",
    ("fsx.describe_file_systems", "FileSystems", {"FileSystemIds": ["ID"]}),
    FileSystemType="LUSTRE",
    StorageCapacity=1200,
    SubnetIds=["subnet-0123456789abcdef0"],
)
register_delete_sample(
    "CodeCommit::Repository",
    "codecommit.create_repository",
    "NAME",
    ("codecommit.get_repository", "repositoryMetadata", {"repositoryName": "ID"}),
    repositoryName="NAME",
)
register_delete_sample(
    "Glue::Database",
    "glue.create_database",
    "NAME",
    ("glue.get_database", "Database", {"Name": "ID"}),
    DatabaseInput={"Name": "NAME"},
)
register_delete_sample(
    "Glue::Connection",
    "glue.create_connection",
    "NAME",
    ("glue.get_connection", "Connection", {"Name": "ID"}),
    ConnectionInput={"Name": "NAME", "ConnectionType": "JDBC", "ConnectionProperties": {}},
    emulator="ministack",
)
register_delete_sample(
    "Glue::Crawler",
    "glue.create_crawler",
    "NAME",
    ("glue.get_crawler", "Crawler", {"Name": "ID"}),
    Name="NAME",
    Role=ROLE,
    Targets={},
)
register_delete_sample(
    "Glue::Trigger",
    "glue.create_trigger",
    "NAME",
    ("glue.get_trigger", "Trigger", {"Name": "ID"}),
    Name="NAME",
    Type="ON_DEMAND",
    Actions=[{"JobName": "any"}],
)
register_delete_sample(
    "Glue::Job",
    "glue.create_job",
    "NAME",
    ("glue.get_job", "Job", {"JobName": "ID"}),
    Name="NAME",
    Role=ROLE,
    Command={"Name": "glueetl"},
)
register_delete_sample(
    "Glue::Workflow", "glue.create_workflow", "NAME", ("glue.get_workflow", "Workflow", {"Name": "ID"}), Name="NAME"
)


@register_sample("Glue::Table")
def create_glue_table_sample(api, name):
    api("glue.create_database", DatabaseInput={"Name": name})
    api("glue.create_table", DatabaseName=name, TableInput={"Name": "orders"})
    return Sample(
        f"{name}|orders", {"CatalogId": ACCOUNT}, lambda: api("glue.get_tables", "TableList", DatabaseName=name)
    )


# The call and the JMESPath that list each type's final snapshots, for the types that an emulator can snapshot.
SNAPSHOTS = {
    "AWS::RDS::DBInstance": ("rds.describe_db_snapshots", "DBSnapshots[].DBSnapshotIdentifier"),
    "AWS::RDS::DBCluster": ("rds.describe_db_cluster_snapshots", "DBClusterSnapshots[].DBClusterSnapshotIdentifier"),
    "AWS::Neptune::DBCluster": (
        "rds.describe_db_cluster_snapshots",
        "DBClusterSnapshots[].DBClusterSnapshotIdentifier",
    ),
    "AWS::DocDB::DBCluster": ("rds.describe_db_cluster_snapshots", "DBClusterSnapshots[].DBClusterSnapshotIdentifier"),
    "AWS::ElastiCache::ReplicationGroup": ("elasticache.describe_snapshots", "Snapshots[].SnapshotName"),
    "AWS::Redshift::Cluster": ("redshift.describe_cluster_snapshots", "Snapshots[].SnapshotIdentifier"),
    "AWS::EC2::Volume": ("ec2.describe_snapshots", "Snapshots[].Description"),
}
