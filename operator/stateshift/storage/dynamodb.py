"""Terraform's lock table, whose hash key is `LockID`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import ClientError

from stateshift.api.reasons import Reason
from stateshift.core.errors import ConflictError, TerminalError
from stateshift.core.storage import Blob
from stateshift.storage.aws import AwsAccount, get_error_code, translate_aws_errors

_HASH_KEY = "LockID"


class DynamoDbAttributeStore:
    """One text attribute of the table's items. A value serves as its own ETag."""

    def __init__(self, account: AwsAccount, table: str, attribute: str) -> None:
        self._client = account.get_client("dynamodb")
        self._table = table
        self._attribute = attribute

    def get_uri(self, key: str) -> str:
        return f"dynamodb://{self._table}/{key}"

    def read(self, key: str) -> Blob | None:
        with self._translate_errors(key):
            item_key = {_HASH_KEY: {"S": key}}
            item = self._client.get_item(TableName=self._table, Key=item_key, ConsistentRead=True).get("Item")
        return _to_blob(key, item.get(self._attribute, {}).get("S", "")) if item else None

    def create(self, key: str, body: bytes) -> Blob:
        return self._put(key, body, {"ConditionExpression": f"attribute_not_exists({_HASH_KEY})"})

    def replace(self, current: Blob, body: bytes) -> Blob:
        return self._put(current.key, body, self._create_condition(current))

    def delete(self, current: Blob) -> None:
        """DynamoDB enforces the condition, so the SDK may retry this request."""
        try:
            with self._translate_errors(current.key):
                self._client.delete_item(
                    TableName=self._table, Key={_HASH_KEY: {"S": current.key}}, **self._create_condition(current)
                )
        except ConflictError:
            if self.read(current.key):
                raise

    def list_keys(self, prefix: str) -> Iterator[str]:
        with self._translate_errors(prefix):
            pages = self._client.get_paginator("scan").paginate(
                TableName=self._table,
                ProjectionExpression=_HASH_KEY,
                FilterExpression=f"begins_with({_HASH_KEY}, :prefix) AND attribute_exists(#value)",
                ExpressionAttributeNames={"#value": self._attribute},
                ExpressionAttributeValues={":prefix": {"S": prefix}},
            )
            yield from (item[_HASH_KEY]["S"] for page in pages for item in page["Items"])

    def _put(self, key: str, body: bytes, condition: dict[str, Any]) -> Blob:
        item = {_HASH_KEY: {"S": key}, self._attribute: {"S": body.decode()}}
        try:
            with self._translate_errors(key):
                self._client.put_item(TableName=self._table, Item=item, **condition)
        except ConflictError:
            # A retry after a lost response conflicts with its own first attempt.
            if (stored := self.read(key)) is None or stored.body != body:
                raise
        return _to_blob(key, body.decode())

    def _create_condition(self, current: Blob) -> dict[str, Any]:
        return {
            "ConditionExpression": "#value = :expected",
            "ExpressionAttributeNames": {"#value": self._attribute},
            "ExpressionAttributeValues": {":expected": {"S": current.etag}},
        }

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        with translate_aws_errors(self.get_uri(key)):
            try:
                yield
            except ClientError as error:
                if get_error_code(error) == "ConditionalCheckFailedException":
                    raise ConflictError(self.get_uri(key)) from None
                if get_error_code(error) == "ResourceNotFoundException":
                    raise TerminalError(
                        Reason.STORAGE_REFUSED,
                        f"The DynamoDB table {self._table} does not exist. "
                        "Check `terraform.dynamodbTable`, `s3.region` and `awsEndpoint`.",
                    ) from None
                raise


def _to_blob(key: str, text: str) -> Blob:
    return Blob(key, text.encode(), text)
