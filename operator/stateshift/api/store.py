"""StateStore: the location of one tool's state, and its credentials."""

from typing import Annotated, Literal

from pydantic import Field

from stateshift.api import model
from stateshift.api.model import KeyRef, Model, Name, PrinterColumn, Ref, Resource, Rule, Text
from stateshift.api.status import StoreStatus

Tool = Literal["cdkd", "terraform", "pulumi", "alchemy"]
Endpoint = Annotated[str, Field(pattern=r"^https?://[^\s/?#@\\]+(/[^\s?#]*)?$", max_length=2048)]
Acl = Literal["private", "bucket-owner-read", "bucket-owner-full-control"]


class Encryption(Model):
    algorithm: Literal["AES256"] | None = None
    """Encrypt with keys that S3 manages (SSE-S3)."""
    kms_key_id: Text | None = None
    """Encrypt with this KMS key (SSE-KMS)."""
    customer_key_ref: KeyRef | None = None
    """A Secret key holding the base64 of a 32-byte key (SSE-C), used to read and write every object.
    The command line reads AWS_SSE_CUSTOMER_KEY instead."""

    rules = (model.require_exactly_one("algorithm", "kms_key_id", "customer_key_ref"),)


class S3(Model):
    bucket: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", min_length=3, max_length=255)]
    """The bucket that holds the state."""
    region: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$", max_length=63)] = "us-east-1"
    """The bucket's region. For cdkd it is also the region of a stack that names none."""
    prefix: Annotated[str, Field(max_length=512)] | None = None
    """The key prefix within the bucket. The default is the tool's own: `cdkd` for cdkd, else none."""
    endpoint: Endpoint | None = None
    """The URL of an S3-compatible server. The operator must be started with it in --allow-endpoint."""
    encryption: Encryption | None = None
    """How to encrypt new objects: locks, records and new states. A rewritten state keeps its encryption."""
    acl: Acl | None = None
    """A canned ACL for every object written. Without it a rewritten state keeps its grants."""


class OperatorIdentity(Model):
    role_arn: Annotated[str, Field(pattern=r"^arn:[a-z-]+:iam::\d{12}:role/\S+$", max_length=2048)] | None = None
    """A role for the operator to assume."""


class Credentials(Model):
    secret_ref: Ref | None = None
    """A Secret with the keys AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and optionally AWS_SESSION_TOKEN."""
    operator_identity: OperatorIdentity | None = None
    """Use the operator's own AWS identity. The administrator must grant it to this namespace with --lend-identity."""

    rules = (model.require_exactly_one("secret_ref", "operator_identity"),)


class Terraform(Model):
    dynamodb_table: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]+$", max_length=1024)] | None = None
    """The backend's `dynamodb_table`. The lock file is always taken; this adds the table's lock."""
    locking: Literal["LockfileOnly", "None"] | None = None
    """How a backend without `dynamodb_table` locks: `LockfileOnly` if it sets `use_lockfile`, otherwise `None`.
    A run on S3 needs either this or `dynamodbTable`."""

    rules = (
        Rule(
            "set dynamodbTable or locking, not both",
            "!has(self.dynamodbTable) || !has(self.locking)",
            lambda settings: settings.dynamodb_table is None or settings.locking is None,
        ),
    )


class Kubernetes(Model):
    labels: dict[str, str] = Field(default_factory=dict)
    """The backend's `labels`, for the Secrets and Leases that a run creates."""


def _require_terraform(field: str) -> Rule:
    return Rule(
        f"{field} is for tool: terraform",
        f"!has(self.{field}) || self.tool == 'terraform'",
        lambda spec: getattr(spec, field) is None or spec.tool == "terraform",
    )


class StoreSpec(Model):
    tool: Tool
    """The tool that owns the state. `terraform` covers OpenTofu."""
    s3: S3 | None = None
    """State in an S3 bucket."""
    kubernetes: Kubernetes | None = None
    """State in Secrets of this namespace, as Terraform's `kubernetes` backend keeps it."""
    terraform: Terraform | None = None
    """Settings of Terraform's S3 backend."""
    aws_endpoint: Endpoint | None = None
    """The URL of every other AWS service: DynamoDB, KMS, and those that `failedDeploy` calls.
    The default is `s3.endpoint`. The operator must be started with it in --allow-endpoint."""
    credentials: Credentials | None = None
    """The operator's access to the bucket. The command line uses the caller's credentials instead."""
    deploy_credentials: Credentials | None = None
    """The operator's access to cloud resources, for `failedDeploy`. Without it, none can be changed."""
    passphrase_ref: KeyRef | None = None
    """The passphrase of encrypted OpenTofu, Pulumi or Alchemy state.
    The command line reads STATESHIFT_PASSPHRASE instead."""
    require_approval: bool = False
    """Every run waits for its plan to be approved, regardless of its `approval`."""
    export_to: Annotated[tuple[Name, ...], Field(max_length=64)] = ()
    """The stores that a move's `toStoreRef` may name."""

    rules = (
        model.require_exactly_one("s3", "kubernetes"),
        _require_terraform("kubernetes"),
        _require_terraform("terraform"),
        Rule(
            "terraform holds settings of the s3 backend, not of kubernetes",
            "!has(self.terraform) || has(self.s3)",
            lambda spec: spec.terraform is None or spec.s3 is not None,
        ),
    )


class StateStore(Resource):
    """The location of one tool's state, and the credentials to access it."""

    plural = "statestores"
    short_name = "sst"
    status_model = StoreStatus
    columns = (
        PrinterColumn("Tool", ".spec.tool"),
        PrinterColumn("Bucket", ".spec.s3.bucket"),
        model.create_ready_column("Ready", "status"),
        model.create_ready_column("Reason", "reason"),
        model.create_ready_column("Message", "message"),
    )

    spec: StoreSpec
    """The tool, the storage location and the credentials."""
