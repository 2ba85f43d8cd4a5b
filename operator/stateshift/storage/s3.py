"""An `ObjectStore` in an S3 bucket. It relies only on the two conditional writes that every S3 server enforces."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlencode

from botocore.exceptions import ClientError

from stateshift.api.reasons import Reason
from stateshift.api.store import S3
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import ConflictError, TerminalError
from stateshift.core.json_codec import MAX_STATE_BYTES, SizeLimitError, acquire_memory
from stateshift.core.storage import Blob, ObjectInfo, ObjectMetadata, ObjectVersion
from stateshift.storage.aws import AwsAccount, get_error_code, get_http_status, translate_aws_errors

_ENCRYPTION_HEADERS = ("ServerSideEncryption", "SSEKMSKeyId", "BucketKeyEnabled")
_CONTENT_HEADERS = ("ContentType", "ContentEncoding", "ContentDisposition", "ContentLanguage", "CacheControl")
# A PUT resets every header that it omits.
_INHERITED_HEADERS = (*_ENCRYPTION_HEADERS, *_CONTENT_HEADERS, "Metadata", "StorageClass")
_GRANT_HEADERS = {
    "FULL_CONTROL": "GrantFullControl",
    "READ": "GrantRead",
    "READ_ACP": "GrantReadACP",
    "WRITE_ACP": "GrantWriteACP",
}
_GRANTEE_TYPES = {"ID": "id", "URI": "uri", "EmailAddress": "emailAddress"}
_IS_COMPLETE_KEY = "Complete"


class S3ObjectStore:
    def __init__(self, account: AwsAccount, spec: S3, customer_key: bytes | None = None) -> None:
        self._client = account.get_client("s3")
        self._bucket = spec.bucket
        self._acl = {"ACL": spec.acl} if spec.acl else {}
        self._sse_c_headers: dict[str, Any] = {}
        self._default_headers: dict[str, Any] = {"ContentType": "application/json"}
        if customer_key:
            self._sse_c_headers = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": customer_key}
        elif spec.encryption and spec.encryption.kms_key_id:
            self._default_headers |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": spec.encryption.kms_key_id}
        elif spec.encryption:
            self._default_headers["ServerSideEncryption"] = spec.encryption.algorithm

    def get_uri(self, key: str) -> str:
        return f"s3://{self._bucket}/{key}"

    def read(self, key: str, version_id: str | None = None) -> Blob | None:
        with translate_aws_errors(self.get_uri(key)):
            response = self._get_object(key, version_id)
            # MinIO blocks writes to an object while a response is open, so it is closed during a wait for memory.
            if response and acquire_memory.get()(response.get("ContentLength", 0), response["Body"].close):
                response = self._get_object(key, version_id)
            if response is None:
                return None
            body = response["Body"].read()
        metadata = {name: response[name] for name in (*_INHERITED_HEADERS, "TagCount") if response.get(name)}
        return Blob(key, body, response["ETag"], _get_version_id(response), metadata)

    def read_all(self, keys: Iterable[str]) -> list[Blob | None]:
        return map_concurrently(self.read, keys)

    def create(self, key: str, body: bytes, template: Blob | None = None) -> Blob:
        return self._put(key, body, template.metadata if template else {}, {"IfNoneMatch": "*"})

    def replace(self, current: Blob, body: bytes) -> Blob:
        return self._put(current.key, body, current.metadata, {"IfMatch": current.etag})

    def delete(self, current: Blob) -> str | None:
        with translate_aws_errors(self.get_uri(current.key)):
            try:
                return _get_version_id(
                    self._client.delete_object(Bucket=self._bucket, Key=current.key, IfMatch=current.etag)
                )
            except ClientError as error:
                if get_http_status(error) == 501:
                    return self._delete_if_unchanged(current)
                if get_http_status(error) == 412:
                    raise ConflictError(self.get_uri(current.key)) from None
                if get_error_code(error) != "NoSuchKey":
                    raise
                return None

    def load_full_metadata(self, blob: Blob) -> Blob:
        if _IS_COMPLETE_KEY in blob.metadata:
            return blob
        metadata = {**blob.metadata, _IS_COMPLETE_KEY: True}
        with translate_aws_errors(self.get_uri(blob.key)):
            if "TagCount" in metadata:
                tags = self._client.get_object_tagging(Bucket=self._bucket, Key=blob.key)["TagSet"]
                metadata["Tagging"] = urlencode({tag["Key"]: tag["Value"] for tag in tags}, quote_via=quote)
            if not self._acl:
                metadata |= self._read_grant_headers(blob.key)
        return replace(blob, metadata=metadata)

    def list_objects(self, prefix: str, *, shallow: bool = False) -> Iterator[ObjectInfo]:
        for page in self._list_pages("list_objects_v2", prefix, **({"Delimiter": "/"} if shallow else {})):
            for item in page.get("Contents", ()):
                yield ObjectInfo(item["Key"], item["ETag"], item["LastModified"], item["Size"])

    def list_versions(self, prefix: str) -> Iterator[ObjectVersion]:
        pages = self._list_pages("list_object_versions", prefix)
        kinds = ("Versions", "DeleteMarkers")
        items = [(item, kind) for page in pages for kind in kinds for item in page.get(kind, ())]
        if items and all(item["VersionId"] == "null" for item, _ in items):
            raise TerminalError(
                Reason.VERSION_NOT_FOUND,
                f"The bucket keeps no earlier versions of {self.get_uri(prefix)}. Enable versioning for future "
                "restores. To revert a run of stateshift, use `undo`, which needs no versions.",
            )
        items.sort(key=lambda pair: (pair[0]["IsLatest"], pair[0]["LastModified"]), reverse=True)
        versions = (
            ObjectVersion(item["Key"], item["VersionId"], item["LastModified"], kind == "DeleteMarkers")
            for item, kind in items
        )
        return iter(sorted(versions, key=lambda version: version.key))

    def purge_old_versions(self, key: str) -> None:
        def delete_version(version_id: str) -> None:
            with translate_aws_errors(self.get_uri(key)):
                self._client.delete_object(Bucket=self._bucket, Key=key, VersionId=version_id)

        items = (item for page in self._list_pages("list_object_versions", key) for item in page.get("Versions", ()))
        old_ids = [item["VersionId"] for item in items if item["Key"] == key and not item["IsLatest"]]
        map_concurrently(delete_version, old_ids)

    def probe(self, prefix: str) -> None:
        with translate_aws_errors(self.get_uri(prefix)):
            self._client.list_objects_v2(Bucket=self._bucket, Prefix=prefix, MaxKeys=1)

    def _get_object(self, key: str, version_id: str | None) -> Any:
        version = {"VersionId": version_id} if version_id else {}
        try:
            response = self._client.get_object(Bucket=self._bucket, Key=key, **version, **self._sse_c_headers)
        except ClientError as error:
            if get_error_code(error) in ("NoSuchKey", "NoSuchVersion"):
                return None
            raise
        if response.get("ContentLength", 0) > MAX_STATE_BYTES:
            response["Body"].close()
            raise SizeLimitError(self.get_uri(key))
        return response

    def _list_pages(self, operation: str, prefix: str, **options: str) -> Iterator[Mapping[str, Any]]:
        with translate_aws_errors(self.get_uri(prefix)):
            yield from self._client.get_paginator(operation).paginate(Bucket=self._bucket, Prefix=prefix, **options)

    def _put(self, key: str, body: bytes, metadata: ObjectMetadata, condition: Mapping[str, str]) -> Blob:
        headers = {name: value for name, value in metadata.items() if name not in (_IS_COMPLETE_KEY, "TagCount")}
        if "ServerSideEncryption" not in headers:
            headers = self._default_headers | headers
        headers |= self._acl | self._sse_c_headers
        with translate_aws_errors(self.get_uri(key)):
            try:
                response = self._client.put_object(Bucket=self._bucket, Key=key, Body=body, **condition, **headers)
            except ClientError as error:
                if get_http_status(error) not in (409, 412) and get_error_code(error) != "NoSuchKey":
                    raise
                # A retry after a lost response conflicts with its own first attempt.
                retry_count = error.response["ResponseMetadata"].get("RetryAttempts")
                if retry_count and (stored := self.read(key)) and stored.body == body:
                    return replace(stored, metadata=metadata)
                raise ConflictError(self.get_uri(key)) from None
        return Blob(key, body, response["ETag"], _get_version_id(response), metadata)

    def _delete_if_unchanged(self, current: Blob) -> str | None:
        """Emulate the condition for a server that rejects a conditional DELETE."""
        stored = self.read(current.key)
        if stored and stored.etag != current.etag:
            raise ConflictError(self.get_uri(current.key))
        return _get_version_id(self._client.delete_object(Bucket=self._bucket, Key=current.key)) if stored else None

    def _read_grant_headers(self, key: str) -> dict[str, str]:
        try:
            grants = self._client.get_object_acl(Bucket=self._bucket, Key=key)["Grants"]
        except ClientError as error:
            if get_http_status(error) in (403, 501):  # Most buckets have ACLs off, and most policies omit them.
                return {}
            raise
        if len(grants) < 2:  # By default only the owner has a grant.
            return {}
        headers: dict[str, list[str]] = {}
        for grant in grants:
            field = next(field for field in _GRANTEE_TYPES if field in grant["Grantee"])
            if header := _GRANT_HEADERS.get(grant["Permission"]):
                headers.setdefault(header, []).append(f'{_GRANTEE_TYPES[field]}="{grant["Grantee"][field]}"')
        return {header: ", ".join(grantees) for header, grantees in headers.items()}


def _get_version_id(response: Mapping[str, Any]) -> str | None:
    """Return None for the version `null`, which the next write overwrites."""
    return None if response.get("VersionId") == "null" else response.get("VersionId")
