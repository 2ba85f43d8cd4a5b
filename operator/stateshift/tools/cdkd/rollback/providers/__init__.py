"""The handlers that delete, update and create each resource type, with one module for each group of AWS services."""

from importlib import import_module

from stateshift.tools.cdkd.rollback.providers.handler import ResourceHandler

_MODULE_NAMES = (
    "apigateway", "cloudwatch", "dynamodb", "ec2", "ecs", "elb_route53_cloudfront", "eventbridge", "glue", "iam", "kms",
    "lambda_", "rds", "s3", "sqs_sns_kinesis",
)  # fmt: skip

HANDLERS: dict[str, ResourceHandler] = {
    f"AWS::{resource_type}": handler
    for module_name in _MODULE_NAMES
    for resource_type, handler in import_module(f"{__name__}.{module_name}").HANDLERS.items()
}
