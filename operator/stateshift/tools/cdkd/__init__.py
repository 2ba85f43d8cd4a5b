"""cdkd: CDK apps deployed without CloudFormation, with their state in S3."""
