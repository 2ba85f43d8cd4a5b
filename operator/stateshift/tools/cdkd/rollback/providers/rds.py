"""Handlers for RDS, Neptune, DocumentDB, ElastiCache and Redshift, which support final snapshots."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.errors import OperationError
from stateshift.tools.cdkd.rollback.providers.getters import ID, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import (
    Call,
    PropertyChange,
    ResourceHandler,
    Setter,
    SnapshotFunction,
    delete_with,
    sync_tags,
)
from stateshift.tools.cdkd.rollback.resources import Resource

_TIMEOUT_MINUTES = 60
_COMMON_DEFAULTS: JsonObject = {
    "BackupRetentionPeriod": 1,
    "CopyTagsToSnapshot": False,
    "DeletionProtection": False,
    "EnableIAMDatabaseAuthentication": False,
    **dict.fromkeys(["MasterUserPassword", "PreferredBackupWindow", "PreferredMaintenanceWindow"]),
}
_INSTANCE_DEFAULTS = _COMMON_DEFAULTS | {
    "MultiAZ": False,
    "AutoMinorVersionUpgrade": True,
    "MonitoringInterval": 0,
    **dict.fromkeys(["DBInstanceClass", "DBParameterGroupName", "PubliclyAccessible", "VPCSecurityGroups"]),
}
_CLUSTER_DEFAULTS: JsonObject = _COMMON_DEFAULTS | dict.fromkeys(
    ["DBClusterParameterGroupName", "ServerlessV2ScalingConfiguration", "VpcSecurityGroupIds"]
)
_MODIFYING_STATUSES = ("modifying", "rebooting", "resetting-master-credentials", "configuring-enhanced-monitoring")


def _build_database_handler(service: str, kind: str, defaults: JsonObject | None = None) -> ResourceHandler:
    """Return the handler for the `kind` `Instance` or `Cluster`, in RDS or in a `service` with the same API."""
    id_property, api_suffix = f"DB{kind}Identifier", f"db_{kind.lower()}"
    id_parameter: JsonObject = {id_property: ID}
    describe = Call(f"{service}.describe_{api_suffix}s", **id_parameter)
    status = describe.as_query("DBClusters[0].Status" if kind == "Cluster" else "DBInstances[0].DBInstanceStatus")
    supports_snapshots = kind == "Cluster" or service == "rds"

    def delete_database(aws: AwsClient, database: Resource, snapshot_name: str | None = None) -> bool:
        is_cluster_member = kind == "Instance" and "DBClusterIdentifier" in database.properties
        snapshot_options: JsonObject = {"SkipFinalSnapshot": True} if supports_snapshots else {}
        if snapshot_name and not is_cluster_member:  # The data of a member instance belongs to its cluster.
            snapshot_options = {"SkipFinalSnapshot": False, "FinalDBSnapshotIdentifier": snapshot_name}
        delete_call = Call(f"{service}.delete_{api_suffix}", **id_parameter, **snapshot_options)
        return delete_call.as_delete(status=status, timeout_minutes=_TIMEOUT_MINUTES)(aws, database)

    modify = Call(f"{service}.modify_{api_suffix}", **id_parameter, ApplyImmediately=True)
    setter = modify.as_patch_setter(defaults or {}, aliases={"VPCSecurityGroups": "VpcSecurityGroupIds"})

    def update_database(aws: AwsClient, change: PropertyChange) -> None:
        setter.apply(aws, change)
        aws.wait_until(lambda: status(aws, change.after) not in _MODIFYING_STATUSES, "the database", _TIMEOUT_MINUTES)

    tags = sync_tags(f"{service}.add_tags_to_resource", f"{service}.remove_tags_from_resource", ResourceName=get_arn)
    return ResourceHandler(
        delete_database,
        [Setter(setter.properties, update_database, setter.required), tags] if defaults else (),
        identifier=None if service == "docdb" else ID,
        name_property=(id_property, ID),
        is_stateful=True,
        get_creation_time=describe.as_query(f"DB{kind}s[0].{kind}CreateTime"),
        delete_with_snapshot=delete_database if supports_snapshots else None,
    )


def _build_subnet_group_handler(service: str) -> ResourceHandler:
    delete = delete_with(f"{service}.delete_db_subnet_group", DBSubnetGroupName=ID)
    identifier = None if service == "docdb" else ID
    return ResourceHandler(delete, identifier=identifier, name_property=("DBSubnetGroupName", ID))


def _build_snapshotter(list_call: Call, path: str, create_call: Call, name_parameter: str) -> SnapshotFunction:
    """Return a snapshot function. `path` selects `[name, status]` for each snapshot of the resource."""

    def create_snapshot(aws: AwsClient, resource: Resource, name: str) -> None:
        def read_statuses() -> dict[str, str]:
            return dict(list_call.list_items(aws, resource, path))

        statuses, prefix = read_statuses(), name.rpartition("-final-")[0] + "-final-"
        in_progress = (key for key, status in statuses.items() if status == "creating" and key.startswith(prefix))
        if (name := name if name in statuses else next(in_progress, name)) not in statuses:
            try:
                if create_call.call_if_exists(aws, resource, **{name_parameter: name}) is None:
                    return  # The resource is already deleted.
            except OperationError:
                if name not in read_statuses():
                    raise
        aws.wait_until(lambda: read_statuses().get(name, "creating") != "creating", "the snapshot", _TIMEOUT_MINUTES)
        if read_statuses()[name] != "available":
            raise OperationError("The final snapshot failed, so the resource is not deleted.")

    return create_snapshot


def _delete_cache(aws: AwsClient, cache: Resource, snapshot_name: str | None = None) -> bool:
    delete_call = Call("elasticache.delete_cache_cluster", CacheClusterId=ID, FinalSnapshotIdentifier=snapshot_name)
    describe = Call("elasticache.describe_cache_clusters", CacheClusterId=ID)
    status = describe.as_query("CacheClusters[0].CacheClusterStatus")
    return delete_call.as_delete(status=status, timeout_minutes=_TIMEOUT_MINUTES)(aws, cache)


_DESCRIBE_GROUP = Call("elasticache.describe_replication_groups", ReplicationGroupId=ID)
_GROUP_STATUS = _DESCRIBE_GROUP.as_query("ReplicationGroups[0].Status")


def _create_group_snapshot(aws: AwsClient, group: Resource, name: str) -> None:
    """Snapshot a replication group, through one of its members if cluster mode is disabled."""
    live = _DESCRIBE_GROUP.as_query("ReplicationGroups[0]")(aws, group)
    if live and live["Status"] != "deleting":
        source: JsonObject = {"ReplicationGroupId": group.id}
        if not live.get("ClusterEnabled"):
            source = {"CacheClusterId": live["MemberClusters"][0]}
        list_call = Call("elasticache.describe_snapshots", **source)
        create_call = Call("elasticache.create_snapshot", **source)
        path = "Snapshots[].[SnapshotName, SnapshotStatus]"
        _build_snapshotter(list_call, path, create_call, "SnapshotName")(aws, group, name)
        aws.wait_until(lambda: _GROUP_STATUS(aws, group) != "snapshotting", "the replication group", _TIMEOUT_MINUTES)


HANDLERS = {
    "RDS::DBInstance": _build_database_handler("rds", "Instance", _INSTANCE_DEFAULTS),
    "RDS::DBCluster": _build_database_handler("rds", "Cluster", _CLUSTER_DEFAULTS),
    "RDS::DBSubnetGroup": _build_subnet_group_handler("rds"),
    "RDS::DBParameterGroup": ResourceHandler(
        delete_with("rds.delete_db_parameter_group", DBParameterGroupName=ID),
        name_property=("DBParameterGroupName", ID),
    ),
    "RDS::DBClusterParameterGroup": ResourceHandler(
        delete_with("rds.delete_db_cluster_parameter_group", DBClusterParameterGroupName=ID),
        name_property=("DBClusterParameterGroupName", ID),
    ),
    "RDS::DBProxy": ResourceHandler(
        Call("rds.delete_db_proxy", DBProxyName=ID).as_delete(
            status=Call("rds.describe_db_proxies", DBProxyName=ID).as_query("DBProxies[0].Status"),
            timeout_minutes=_TIMEOUT_MINUTES,
        )
    ),
    "Neptune::DBInstance": _build_database_handler("neptune", "Instance"),
    "Neptune::DBCluster": _build_database_handler("neptune", "Cluster"),
    "Neptune::DBSubnetGroup": _build_subnet_group_handler("neptune"),
    "DocDB::DBInstance": _build_database_handler("docdb", "Instance"),
    "DocDB::DBCluster": _build_database_handler("docdb", "Cluster"),
    "DocDB::DBSubnetGroup": _build_subnet_group_handler("docdb"),
    "ElastiCache::CacheCluster": ResourceHandler(
        _delete_cache, identifier=None, is_stateful=True, delete_with_snapshot=_delete_cache
    ),
    "ElastiCache::ReplicationGroup": ResourceHandler(
        Call("elasticache.delete_replication_group", ReplicationGroupId=ID).as_delete(
            status=_GROUP_STATUS, timeout_minutes=_TIMEOUT_MINUTES
        ),
        name_property=("ReplicationGroupId", ID),
        is_stateful=True,
        create_snapshot=_create_group_snapshot,
    ),
    "ElastiCache::SubnetGroup": ResourceHandler(
        delete_with("elasticache.delete_cache_subnet_group", CacheSubnetGroupName=ID),
        name_property=("CacheSubnetGroupName", ID),
    ),
    "Redshift::Cluster": ResourceHandler(
        Call(
            "redshift.delete_cluster",
            ClusterIdentifier=ID,
            SkipFinalClusterSnapshot=True,
            retry_codes=["InvalidClusterState"],
        ).as_delete(
            status=Call("redshift.describe_clusters", ClusterIdentifier=ID).as_query("Clusters[0].ClusterStatus"),
            timeout_minutes=_TIMEOUT_MINUTES,
        ),
        name_property=("ClusterIdentifier", ID),
        is_stateful=True,
        create_snapshot=_build_snapshotter(
            Call("redshift.describe_cluster_snapshots", ClusterIdentifier=ID),
            "Snapshots[].[SnapshotIdentifier, Status]",
            Call("redshift.create_cluster_snapshot", ClusterIdentifier=ID),
            "SnapshotIdentifier",
        ),
    ),
}
