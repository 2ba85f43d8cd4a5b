"""Handlers for SQS, SNS, Kinesis and Firehose."""

from stateshift.core.json_codec import JsonObject
from stateshift.tools.cdkd.rollback.aws_client import AwsClient
from stateshift.tools.cdkd.rollback.providers import handler
from stateshift.tools.cdkd.rollback.providers.getters import ID, from_id, from_property, get_arn
from stateshift.tools.cdkd.rollback.providers.handler import Call, Creator, PropertyChange, ResourceHandler, Setter
from stateshift.tools.cdkd.rollback.resources import Resource, to_tag_map

_QUEUE_DEFAULTS = {
    "ContentBasedDeduplication": False, "DeduplicationScope": "queue", "DelaySeconds": 0,
    "FifoThroughputLimit": "perQueue", "KmsDataKeyReusePeriodSeconds": 300, "KmsMasterKeyId": "",
    "MaximumMessageSize": 1048576, "MessageRetentionPeriod": 345600, "ReceiveMessageWaitTimeSeconds": 0,
    "RedriveAllowPolicy": "", "RedrivePolicy": "", "SqsManagedSseEnabled": True, "VisibilityTimeout": 30,
}  # fmt: skip
_TOPIC_DEFAULTS = {
    "ArchivePolicy": "{}", "ContentBasedDeduplication": False, "DisplayName": "", "FifoThroughputScope": "Topic",
    "KmsMasterKeyId": "", "SignatureVersion": "1", "TracingConfig": "PassThrough",
}  # fmt: skip
_SUBSCRIPTION_DEFAULTS = {
    "DeliveryPolicy": "{}",
    "FilterPolicyScope": "MessageAttributes",
    "FilterPolicy": "{}",
    "RawMessageDelivery": False,
    "RedrivePolicy": "",
}
_GET_QUEUE_TIMESTAMP = Call("sqs.get_queue_attributes", QueueUrl=ID, AttributeNames=["CreatedTimestamp"])
_DESCRIBE_STREAM = Call("kinesis.describe_stream_summary", StreamName=ID)
_DESCRIBE_DELIVERY_STREAM = Call("firehose.describe_delivery_stream", DeliveryStreamName=ID)
_STREAM_STATUS = _DESCRIBE_STREAM.as_query("StreamDescriptionSummary.StreamStatus")


def _build_attribute_setter(call: Call, defaults: JsonObject) -> Setter:
    """Return a setter that sends one attribute per call, in `defaults` order: a filter's scope must be set first."""

    def apply_change(aws: AwsClient, change: PropertyChange) -> None:
        for name in sorted(change.list_changed(defaults), key=list(defaults).index):
            call(aws, change.after, AttributeName=name, AttributeValue=change.get_new(name, defaults[name]))

    return Setter(defaults, apply_change)


def _from_fifo_suffix(name: str) -> object:
    """Return a getter for the FIFO attribute `name`, which the API accepts only if it is true."""
    return lambda resource: {name: True} if resource.id.endswith(".fifo") else None


def _set_queue_policy(aws: AwsClient, queue: str, policy: Resource | None) -> None:
    document = policy.properties["PolicyDocument"] if policy else ""
    aws.call("sqs.set_queue_attributes", QueueUrl=queue, Attributes={"Policy": document})


def _set_topic_policy(aws: AwsClient, topic: str, policy: Resource | None) -> None:
    document = policy.properties["PolicyDocument"] if policy else _build_default_topic_policy(topic)
    aws.call("sns.set_topic_attributes", TopicArn=topic, AttributeName="Policy", AttributeValue=document)


def _build_default_topic_policy(topic: str) -> JsonObject:
    """Return the policy of a new topic, because SNS rejects an empty policy."""
    actions = ["GetTopicAttributes", "SetTopicAttributes", "AddPermission", "RemovePermission", "DeleteTopic"]
    actions += ["Subscribe", "ListSubscriptionsByTopic", "Publish"]
    statement = {
        "Sid": "__default_statement_ID",
        "Effect": "Allow",
        "Principal": {"AWS": "*"},
        "Action": [f"SNS:{action}" for action in actions],
        "Resource": topic,
        "Condition": {"StringEquals": {"AWS:SourceOwner": topic.split(":")[4]}},
    }
    return {"Version": "2008-10-17", "Id": "__default_policy_ID", "Statement": [statement]}


def _create_subscription(aws: AwsClient, resource: Resource) -> str:
    """Subscribe with the filter policy already set, so that the endpoint never receives unfiltered messages."""
    attributes = resource.select_properties([*_SUBSCRIPTION_DEFAULTS, "SubscriptionRoleArn"])
    parameters = resource.select_properties(["TopicArn", "Protocol", "Endpoint"])
    response = aws.call("sns.subscribe", **parameters, Attributes=attributes or None, ReturnSubscriptionArn=True)
    return str(response["SubscriptionArn"])


def _wait_until_active(aws: AwsClient, stream: Resource) -> JsonObject:
    aws.wait_until(lambda: _STREAM_STATUS(aws, stream) not in ("CREATING", "UPDATING"), "the stream")
    return dict(_DESCRIBE_STREAM(aws, stream)["StreamDescriptionSummary"])


@handler.as_setter("RetentionPeriodHours")
def _set_stream_retention(aws: AwsClient, change: PropertyChange) -> None:
    live_hours = _wait_until_active(aws, change.after)["RetentionPeriodHours"]
    hours = int(change.get_new("RetentionPeriodHours", 24))
    if hours > live_hours:
        aws.call("kinesis.increase_stream_retention_period", StreamName=change.after.id, RetentionPeriodHours=hours)
    elif hours < live_hours:
        aws.call("kinesis.decrease_stream_retention_period", StreamName=change.after.id, RetentionPeriodHours=hours)


@handler.as_setter("StreamModeDetails", "ShardCount")
def _set_stream_capacity(aws: AwsClient, change: PropertyChange) -> None:
    stream, mode = change.after, change.get_new("StreamModeDetails", {"StreamMode": "PROVISIONED"})
    if (live := _wait_until_active(aws, stream)).get("StreamModeDetails", mode) != mode:
        aws.call("kinesis.update_stream_mode", StreamARN=live["StreamARN"], StreamModeDetails=mode)
    shard_count = change.get_new("ShardCount")
    if shard_count and _wait_until_active(aws, stream)["OpenShardCount"] != int(shard_count):
        aws.call(
            "kinesis.update_shard_count",
            StreamName=stream.id,
            TargetShardCount=shard_count,
            ScalingType="UNIFORM_SCALING",
        )


@handler.as_setter("StreamEncryption")
def _set_stream_encryption(aws: AwsClient, change: PropertyChange) -> None:
    live, desired = _wait_until_active(aws, change.after), change.get_new("StreamEncryption")
    stream_name = change.after.id
    if desired:
        aws.call("kinesis.start_stream_encryption", StreamName=stream_name, **desired)
    elif live.get("EncryptionType") == "KMS":
        aws.call("kinesis.stop_stream_encryption", StreamName=stream_name, EncryptionType="KMS", KeyId=live["KeyId"])


HANDLERS = {
    "SQS::Queue": ResourceHandler(
        handler.delete_with("sqs.delete_queue", QueueUrl=ID),
        [
            Call("sqs.set_queue_attributes", QueueUrl=ID).as_patch_setter(_QUEUE_DEFAULTS, parent_key="Attributes"),
            handler.sync_tags("sqs.tag_queue", "sqs.untag_queue", QueueUrl=ID, encode=to_tag_map),
        ],
        Call("sqs.create_queue", Attributes=_from_fifo_suffix("FifoQueue")).as_creator(
            "QueueName", find_id=Call("sqs.get_queue_url", QueueName=from_property("QueueName")).as_finder()
        ),
        name_property=("QueueName", from_id(-1, "/")),
        create_only=["FifoQueue"],
        is_stateful=True,
        get_creation_time=_GET_QUEUE_TIMESTAMP.as_query("Attributes.CreatedTimestamp"),
        can_adopt_existing=True,
    ),
    "SQS::QueuePolicy": handler.build_attachment_handler(
        lambda policy: policy.properties["Queues"], _set_queue_policy, "Queues", "PolicyDocument"
    ),
    "SNS::Topic": ResourceHandler(
        handler.delete_with("sns.delete_topic", TopicArn=ID),
        [
            _build_attribute_setter(Call("sns.set_topic_attributes", TopicArn=ID), _TOPIC_DEFAULTS),
            handler.sync_tags("sns.tag_resource", "sns.untag_resource", ResourceArn=ID),
        ],
        Call("sns.create_topic", Name=from_property("TopicName"), Attributes=_from_fifo_suffix("FifoTopic")).as_creator(
            find_id=Call("sns.get_topic_attributes", TopicArn=ID).as_finder()
        ),
        name_property=("TopicName", from_id(-1, ":")),
        create_only=["FifoTopic"],
        can_adopt_existing=True,
    ),
    "SNS::TopicPolicy": handler.build_attachment_handler(
        lambda policy: policy.properties["Topics"], _set_topic_policy, "Topics", "PolicyDocument"
    ),
    "SNS::Subscription": ResourceHandler(
        handler.delete_with("sns.unsubscribe", SubscriptionArn=ID),
        [_build_attribute_setter(Call("sns.set_subscription_attributes", SubscriptionArn=ID), _SUBSCRIPTION_DEFAULTS)],
        Creator([*_SUBSCRIPTION_DEFAULTS, "SubscriptionRoleArn"], _create_subscription),
        create_only=["TopicArn", "Protocol", "Endpoint"],
    ),
    "Kinesis::Stream": ResourceHandler(
        Call(
            "kinesis.delete_stream",
            StreamName=ID,
            EnforceConsumerDeletion=True,
            retry_codes=["LimitExceededException", "ResourceInUseException"],
        ).as_delete(status=_STREAM_STATUS),
        [
            _set_stream_capacity,
            _set_stream_retention,
            _set_stream_encryption,
            handler.sync_tags(
                "kinesis.add_tags_to_stream",
                "kinesis.remove_tags_from_stream",
                StreamName=ID,
                retry_codes=["ResourceInUseException"],
                encode=to_tag_map,
            ),
        ],
        Call("kinesis.create_stream", StreamName=ID).as_creator(
            "ShardCount",
            "StreamModeDetails",
            find_id=_DESCRIBE_STREAM.as_finder(),
            read_attributes=lambda aws, stream: {"Arn": _wait_until_active(aws, stream)["StreamARN"]},
        ),
        name_property=("Name", ID),
        is_stateful=True,
        get_creation_time=_DESCRIBE_STREAM.as_query("StreamDescriptionSummary.StreamCreationTimestamp"),
    ),
    "Kinesis::StreamConsumer": ResourceHandler(
        handler.delete_with("kinesis.deregister_stream_consumer", ConsumerARN=get_arn)
    ),
    "KinesisFirehose::DeliveryStream": ResourceHandler(
        Call("firehose.delete_delivery_stream", DeliveryStreamName=ID).as_delete(
            status=_DESCRIBE_DELIVERY_STREAM.as_query("DeliveryStreamDescription.DeliveryStreamStatus")
        ),
        name_property=("DeliveryStreamName", ID),
    ),
}
