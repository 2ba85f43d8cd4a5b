"""Handlers for ECS, ECR and CodeBuild."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, ResourceHandler, Setter
from stateshift.tools.cdkd.rollback.resources import Resource, parse_boolean, rename_keys, to_tag_map

_TASK_PROPERTIES = (
    "ContainerDefinitions", "Cpu", "EnableFaultInjection", "EphemeralStorage", "ExecutionRoleArn", "Family", "IpcMode",
    "Memory", "NetworkMode", "PidMode", "PlacementConstraints", "ProxyConfiguration", "RequiresCompatibilities",
    "RuntimePlatform", "TaskRoleArn", "Volumes",
)  # fmt: skip
_SERVICE_DEFAULTS: JsonObject = {
    "CapacityProviderStrategy": [],
    "DeploymentConfiguration": None,
    "DesiredCount": None,
    "EnableECSManagedTags": False,
    "EnableExecuteCommand": False,
    "HealthCheckGracePeriodSeconds": 0,
    "LoadBalancers": [],
    "NetworkConfiguration": None,
    "PlacementConstraints": [],
    "PlacementStrategies": [],
    "PlatformVersion": "LATEST",
    "PropagateTags": "NONE",
    "ServiceRegistries": [],
    "TaskDefinition": None,
}
_ALIASES = {"PlacementStrategies": "PlacementStrategy"}
_ECR_KEY: JsonObject = {"RepositoryName": ID}
_TAG_SETTER = handler.sync_tags("ecs.tag_resource", "ecs.untag_resource", ResourceArn=get_arn)


def _allows_image_deletion(repository: Resource) -> bool:
    tag_value = to_tag_map(repository.properties.get("Tags")).get("aws-cdk:auto-delete-images")
    return parse_boolean(repository.properties.get("EmptyOnDelete")) or parse_boolean(tag_value)


def _get_lifecycle_policy(repository: Resource) -> object:
    return repository.properties["LifecyclePolicy"]["LifecyclePolicyText"]


def _get_cluster_name(service: Resource) -> str | None:
    """Parse the service's ARN, which ends in `service/CLUSTER/NAME`."""
    return service.id.partition(":service/")[2].rpartition("/")[0] or service.properties.get("Cluster")


def _get_family(definition: Resource) -> str:
    return definition.id.rpartition("/")[2].rpartition(":")[0]


def _register_task_definition(aws: AwsClient, definition: Resource) -> str:
    properties = definition.select_properties(_TASK_PROPERTIES)
    request = rename_keys(properties, {"ProxyConfigurationProperties": "Properties"})
    return str(aws.call("ecs.register_task_definition", **request)["taskDefinition"]["taskDefinitionArn"])


def _find_newest_revision(aws: AwsClient, definition: Resource) -> str | None:
    arns = aws.list_items("ecs.list_task_definitions", "taskDefinitionArns", FamilyPrefix=_get_family(definition))
    family_arns: list[str] = [arn for arn in arns if arn.rpartition(":")[0] == definition.id.rpartition(":")[0]]
    return max(family_arns, key=lambda arn: int(arn.rpartition(":")[2]), default=None)


_SERVICE_KEY: JsonObject = {"Cluster": _get_cluster_name, "Service": from_id(-1, "/")}
_SERVICE_SETTER = Call("ecs.update_service", **_SERVICE_KEY).as_patch_setter(_SERVICE_DEFAULTS, aliases=_ALIASES)
_DESCRIBE_REPOSITORY = Call("ecr.describe_repositories", RepositoryNames=ID)
_DESCRIBE_CLUSTER = Call("ecs.describe_clusters", Clusters=ID)

HANDLERS = {
    "ECR::Repository": ResourceHandler(
        handler.delete_with("ecr.delete_repository", **_ECR_KEY, Force=_allows_image_deletion),
        [
            Call("ecr.put_image_tag_mutability", **_ECR_KEY).as_patch_setter({"ImageTagMutability": "MUTABLE"}),
            Call("ecr.put_image_scanning_configuration", **_ECR_KEY).as_patch_setter(
                {"ImageScanningConfiguration": {"ScanOnPush": False}}
            ),
            handler.put_or_delete(
                "LifecyclePolicy",
                Call("ecr.put_lifecycle_policy", **_ECR_KEY, LifecyclePolicyText=_get_lifecycle_policy),
                Call("ecr.delete_lifecycle_policy", **_ECR_KEY),
            ),
            handler.put_or_delete(
                "RepositoryPolicyText",
                Call("ecr.set_repository_policy", **_ECR_KEY, PolicyText=from_property("RepositoryPolicyText")),
                Call("ecr.delete_repository_policy", **_ECR_KEY),
            ),
            handler.sync_tags("ecr.tag_resource", "ecr.untag_resource", ResourceArn=get_arn),
            Setter(["EmptyOnDelete"], lambda aws, change: None),  # Only the delete reads this property.
        ],
        Call("ecr.create_repository", **_ECR_KEY).as_creator(
            "EncryptionConfiguration", find_id=_DESCRIBE_REPOSITORY.as_finder()
        ),
        name_property=("RepositoryName", ID),
        create_only=["EncryptionConfiguration"],
        is_stateful=True,
        get_creation_time=_DESCRIBE_REPOSITORY.as_query("repositories[0].createdAt"),
    ),
    "ECS::Cluster": ResourceHandler(
        Call(
            "ecs.delete_cluster", Cluster=ID, retry_codes=["ClusterContainsTasksException", "UpdateInProgressException"]
        ).as_delete(status=_DESCRIBE_CLUSTER.as_query("clusters[0].status")),
        [_TAG_SETTER],
        Call("ecs.create_cluster", ClusterName=ID, Settings=from_property("ClusterSettings")).as_creator(
            "CapacityProviders",
            "Configuration",
            "DefaultCapacityProviderStrategy",
            find_id=_DESCRIBE_CLUSTER.as_finder("clusters[?status!='INACTIVE']"),
            bound_properties=["ClusterSettings"],
        ),
        name_property=("ClusterName", ID),
        can_adopt_existing=True,
    ),
    "ECS::TaskDefinition": ResourceHandler(
        Call("ecs.deregister_task_definition", TaskDefinition=ID).as_delete(
            status=Call("ecs.describe_task_definition", TaskDefinition=ID).as_query("taskDefinition.status")
        ),
        [_TAG_SETTER],
        Creator(_TASK_PROPERTIES, _register_task_definition, _find_newest_revision, is_versioned=True),
        name_property=("Family", _get_family),
    ),
    "ECS::Service": ResourceHandler(
        Call("ecs.delete_service", **_SERVICE_KEY, Force=True).as_delete(
            before=[handler.ignore_errors(Call("ecs.update_service", **_SERVICE_KEY, DesiredCount=0))],
            status=Call("ecs.describe_services", Cluster=_get_cluster_name, Services=ID).as_query("services[0].status"),
        ),
        [_SERVICE_SETTER, _TAG_SETTER],
        identifier=lambda service: f"{service.id}|{service.properties.get('Cluster', 'default')}",
        name_property=("ServiceName", from_id(-1, "/")),
    ),
    "CodeBuild::Project": ResourceHandler(handler.delete_with("codebuild.delete_project", Name=ID), identifier=None),
}
