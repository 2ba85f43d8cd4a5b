"""Samples for ECR, ECS and CodeBuild."""

import json

from tests.cdkd_rollback.samples.registry import TAGS, Sample, register_delete_sample, register_sample
from tests.cdkd_rollback.stacks import ACCOUNT


@register_sample("ECR::Repository", tests_update=True, tests_create=True)
def create_repository_sample(api, name):
    arn = api("ecr.create_repository", "repository.repositoryArn", repositoryName=name)
    rule = {
        "rulePriority": 1,
        "selection": {"tagStatus": "any", "countType": "imageCountMoreThan", "countNumber": 5},
        "action": {"type": "expire"},
    }
    change = {
        "ImageTagMutability": "IMMUTABLE",
        "ImageScanningConfiguration": {"ScanOnPush": True},
        "LifecyclePolicy": {"LifecyclePolicyText": json.dumps({"rules": [rule]})},
        "Tags": TAGS,
    }

    def exists():
        return api.call_if_exists(
            "ecr.describe_repositories",
            "repositories[0].[imageTagMutability, imageScanningConfiguration]",
            repositoryNames=[name],
        )

    def read_properties(id):
        lifecycle = api.call_if_exists("ecr.get_lifecycle_policy", "lifecyclePolicyText", repositoryName=id)
        return [*exists(), lifecycle, api("ecr.list_tags_for_resource", "tags", resourceArn=arn)]

    return Sample(name, {}, exists, change, read_properties, {"Arn": arn})


@register_sample("ECS::Cluster", tests_update=True, tests_create=True)
def create_cluster_sample(api, name):
    arn = api("ecs.create_cluster", "cluster.clusterArn", clusterName=name)
    return Sample(
        name,
        {},
        lambda: api("ecs.describe_clusters", "clusters[?status=='ACTIVE']", clusters=[name]),
        {"Tags": TAGS},
        lambda id: [api("ecs.list_tags_for_resource", "tags || null", resourceArn=arn)],
        {"Arn": arn},
    )


@register_sample("ECS::TaskDefinition", tests_update=True, tests_create=True)
def create_task_sample(api, name):
    containers = [{"name": "web", "image": "shop:1", "memory": 128}]
    arn = api(
        "ecs.register_task_definition", "taskDefinition.taskDefinitionArn", family=name, containerDefinitions=containers
    )

    def read_properties(id):
        return [api("ecs.list_tags_for_resource", "tags || null", resourceArn=id)]

    return Sample(
        arn,
        {"ContainerDefinitions": [{"Name": "web", "Image": "shop:1", "Memory": "128"}]},
        lambda: api("ecs.list_task_definitions", "taskDefinitionArns", familyPrefix=name, status="ACTIVE"),
        {"Tags": TAGS},
        read_properties,
    )


@register_sample("ECS::Service", tests_update=True)
def create_service_sample(api, name):
    old, new = create_task_sample(api, name).id, create_task_sample(api, name).id
    arn = api(
        "ecs.create_service",
        "service.serviceArn",
        cluster=create_cluster_sample(api, name).id,
        serviceName=name,
        taskDefinition=old,
        desiredCount=2,
    )

    def read_properties(id=arn):
        return api(
            "ecs.describe_services",
            "services[?status=='ACTIVE'] | [0].[taskDefinition, desiredCount]",
            cluster=name,
            services=[id],
        )

    return Sample(
        arn,
        {"Cluster": name, "TaskDefinition": old, "DesiredCount": 2},
        read_properties,
        {"TaskDefinition": new, "DesiredCount": 3},
        read_properties,
    )


register_delete_sample(
    "CodeBuild::Project",
    "codebuild.create_project",
    "NAME",
    ("codebuild.batch_get_projects", "projects", {"names": ["ID"]}),
    name="NAME",
    source={"type": "S3", "location": "any/any.zip"},
    artifacts={"type": "NO_ARTIFACTS"},
    environment={"type": "LINUX_CONTAINER", "image": "any", "computeType": "BUILD_GENERAL1_SMALL"},
    serviceRole=f"arn:aws:iam::{ACCOUNT}:role/service-role/any",
)
