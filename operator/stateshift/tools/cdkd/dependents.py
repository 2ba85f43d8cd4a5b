"""Records whose deletion acts on another resource, which that resource's own destroy guard cannot prevent."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.state import NESTED_STACK, CdkdState, RecordHeader, is_custom_resource

AUTO_DELETE_TYPES = ("Custom::S3AutoDeleteObjects", "Custom::ECRAutoDeleteImages")

_BUCKET = "AWS::S3::Bucket"
_ROLE = "AWS::IAM::Role"
_SECRET = "AWS::SecretsManager::Secret"
_TOKEN = re.compile(r"[\w.:/@+=|-]+")
_ARN_SEPARATOR = re.compile(r"[:/]")
_REFERENCE_ATTRIBUTE = re.compile(r"(?i)arn$|^DefaultSecurityGroup$")


class DependentKind(Enum):
    CLEANUP = auto()
    """A CDK custom resource whose Delete destroys its target's content, and whose Create can be repeated."""
    ATTACHMENT = auto()
    """A target has at most one attachment, so deleting the old record also removes what a new record wrote."""
    OPAQUE = auto()
    """State does not show what its deletion does."""


@dataclass(frozen=True)
class DeletionRule:
    kind: DependentKind
    effect: str
    """What the deletion does, as a verb phrase that the target's address completes."""
    target_types: tuple[str, ...] = ()
    """Empty for any type."""
    target_properties: tuple[str, ...] = ()
    """The properties that name the target. Empty for any property."""
    is_applicable: Callable[[JsonObject], bool] = lambda properties: True


_CLEANUP, _ATTACHMENT, _OPAQUE = DependentKind
_REMOVES_POLICY = "removes the policy of"
_RUNS_HANDLER = "runs a handler that may change or delete"
_RULES = {
    "Custom::S3AutoDeleteObjects": DeletionRule(_CLEANUP, "deletes every object in", (_BUCKET,), ("BucketName",)),
    "Custom::ECRAutoDeleteImages": DeletionRule(
        _CLEANUP, "deletes every image in", ("AWS::ECR::Repository",), ("RepositoryName",)
    ),
    "Custom::CDKBucketDeployment": DeletionRule(
        _CLEANUP,
        "deletes the objects under its prefix in",
        (_BUCKET,),
        ("DestinationBucketName",),
        lambda properties: properties.get("RetainOnDelete") in (False, "false"),
    ),
    "Custom::S3BucketNotifications": DeletionRule(
        _CLEANUP, "removes the notifications of", (_BUCKET,), ("BucketName",)
    ),
    "Custom::LogRetention": DeletionRule(
        _CLEANUP,
        "deletes the logs of",
        target_properties=("LogGroupName",),
        is_applicable=lambda properties: properties.get("RemovalPolicy") == "destroy",
    ),
    "AWS::S3::BucketPolicy": DeletionRule(_ATTACHMENT, _REMOVES_POLICY, (_BUCKET,), ("Bucket",)),
    "AWS::SQS::QueuePolicy": DeletionRule(_ATTACHMENT, _REMOVES_POLICY, ("AWS::SQS::Queue",), ("Queues",)),
    "AWS::SNS::TopicPolicy": DeletionRule(_ATTACHMENT, _REMOVES_POLICY, ("AWS::SNS::Topic",), ("Topics",)),
    "AWS::SecretsManager::ResourcePolicy": DeletionRule(_ATTACHMENT, _REMOVES_POLICY, (_SECRET,), ("SecretId",)),
    "AWS::SecretsManager::SecretTargetAttachment": DeletionRule(
        _ATTACHMENT, "removes the connection fields of", (_SECRET,), ("SecretId",)
    ),
    "AWS::IAM::Policy": DeletionRule(
        _ATTACHMENT,
        "removes the inline policy of its name from",
        (_ROLE, "AWS::IAM::User", "AWS::IAM::Group"),
        ("Roles", "Users", "Groups", "PolicyName"),
    ),
    "AWS::IAM::RolePolicy": DeletionRule(
        _ATTACHMENT, "removes the inline policy of its name from", (_ROLE,), ("RoleName", "PolicyName")
    ),
    "Custom::AWS": DeletionRule(_OPAQUE, _RUNS_HANDLER, is_applicable=lambda properties: "Delete" in properties),
    NESTED_STACK: DeletionRule(_OPAQUE, "deletes resources that may act on", target_properties=("Parameters",)),
}
_CUSTOM_RESOURCE_RULE = DeletionRule(_OPAQUE, _RUNS_HANDLER)


@dataclass(frozen=True)
class Dependent:
    logical_id: str
    target_id: str
    rule: DeletionRule


class ReferenceIndex:
    """Finds which of a stack's records a resolved property value names."""

    def __init__(self, state: CdkdState, logical_ids: Iterable[str]) -> None:
        self._state = state
        self._logical_ids: dict[str, list[str]] = defaultdict(list)
        for logical_id in logical_ids:
            attributes = state.get_record(logical_id).get("attributes")
            items = attributes.items() if isinstance(attributes, dict) else ()
            aliases = {value for name, value in items if isinstance(value, str) and _REFERENCE_ATTRIBUTE.search(name)}
            for name in {state.get_record_header(logical_id).physical_id, *aliases} - {""}:
                self._logical_ids[name].append(logical_id)

    def find_references(self, value: Any) -> list[str]:
        """Return the logical ids whose physical id or ARN is in `value`: whole, in an ARN or path, or in JSON text."""
        return sorted({logical_id for name in _split_names(value) for logical_id in self._logical_ids.get(name, ())})

    def find_targets(self, header: RecordHeader) -> Iterator[tuple[str, DeletionRule]]:
        """Yield each indexed logical id that the deletion of `header` acts on."""
        if (rule := get_deletion_rule(header.resource_type)) is None:
            return
        properties = self._state.decode_properties(header)
        if rule.is_applicable(properties):
            names = rule.target_properties or properties.keys() - {"ServiceToken"}
            for target_id in self.find_references([properties.get(name) for name in names]):
                target_type = self._state.get_record_header(target_id).resource_type
                # A bucket policy has its bucket's physical id, and is not what the property names.
                if target_type in rule.target_types if rule.target_types else get_deletion_rule(target_type) is None:
                    yield target_id, rule


def get_deletion_rule(resource_type: str) -> DeletionRule | None:
    return _RULES.get(resource_type) or (_CUSTOM_RESOURCE_RULE if is_custom_resource(resource_type) else None)


def find_dependents(
    state: CdkdState, target_ids: Iterable[str], candidates: Mapping[str, RecordHeader]
) -> list[Dependent]:
    """Return the `candidates` whose deletion acts on one of `target_ids`, which are records of `state`."""
    has_rules = any(get_deletion_rule(header.resource_type) for header in candidates.values())
    index = ReferenceIndex(state, target_ids if has_rules else ())
    return [
        Dependent(logical_id, target_id, rule)
        for logical_id, header in candidates.items()
        for target_id, rule in index.find_targets(header)
    ]


def _split_names(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
        for token in _TOKEN.findall(value):
            yield token
            yield from _ARN_SEPARATOR.split(token)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _split_names(item)
