"""The `ObjectStore` contract, tested against two independent S3 servers."""

from unittest import mock

import pytest

from stateshift.api.reasons import Reason
from stateshift.api.store import S3
from stateshift.core.concurrency import map_concurrently
from stateshift.core.errors import ConflictError, RetryableError, TerminalError
from stateshift.storage.aws import AccessKey, AwsAccount, AwsClientFactory
from stateshift.storage.s3 import S3ObjectStore
from testenv import proxy
from testenv.servers import ACCESS_KEY, REGION, SECRET_KEY, find_free_port
from tests.helpers import fault_injection

CLIENT_FACTORY = AwsClientFactory()


def create_object_store(url, bucket_name, **spec):
    account = AwsAccount(CLIENT_FACTORY, REGION, url, AccessKey(ACCESS_KEY, SECRET_KEY))
    return S3ObjectStore(account, S3.model_validate({"bucket": bucket_name, **spec}))


@pytest.fixture(params=["minio", "moto"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket_name(server):
    return server.create_bucket()


@pytest.fixture
def bucket(server, bucket_name):
    return create_object_store(server.url, bucket_name)


def test_create_conflicts_when_key_exists(bucket):
    assert bucket.read("a") is None
    bucket.create("a", b"1")
    with pytest.raises(ConflictError):
        bucket.create("a", b"2")
    assert bucket.read("a").body == b"1"


def test_replace_conflicts_when_etag_is_stale(bucket):
    first = bucket.create("a", b"1")
    bucket.replace(first, b"2")
    with pytest.raises(ConflictError):
        bucket.replace(first, b"3")
    assert (bucket.read("a").body, bucket.read("a", first.version_id).body) == (b"2", b"1")


def test_create_succeeds_when_key_was_deleted(bucket):
    bucket.delete(bucket.create("a", b"1"))
    assert bucket.read("a") is None
    bucket.create("a", b"2")
    assert [version.is_delete_marker for version in bucket.list_versions("a")].count(True) == 1
    assert bucket.read("a", next(bucket.list_versions("a")).id).body == b"2"


def test_create_succeeds_once_when_called_concurrently(minio):
    bucket = create_object_store(minio.url, minio.create_bucket())

    def try_create(index):
        try:
            return bool(bucket.create("lock", b"%d" % index))
        except ConflictError:
            return False

    assert map_concurrently(try_create, range(16)).count(True) == 1


def test_write_creates_one_version_when_response_is_lost(bucket):
    with fault_injection.drop_response(fault_injection.match_index(0)):
        first = bucket.create("a", b"1")
    with fault_injection.drop_response(fault_injection.match_index(0)):
        bucket.replace(first, b"2")
    assert len(list(bucket.list_versions("a"))) == 2


def test_replace_preserves_metadata_and_tags(server, bucket_name, bucket):
    headers = {"ContentType": "text/x-state", "CacheControl": "no-store", "Metadata": {"team": "data"}}
    server.s3.put_object(Bucket=bucket_name, Key="a", Body=b"1", Tagging="env=prod%20eu", **headers)
    bucket.replace(bucket.load_full_metadata(bucket.read("a")), b"2")
    after = server.s3.head_object(Bucket=bucket_name, Key="a")
    assert {header: after[header] for header in headers} == headers
    assert server.s3.get_object_tagging(Bucket=bucket_name, Key="a")["TagSet"] == [{"Key": "env", "Value": "prod eu"}]


def test_write_preserves_kms_key_when_replacing_or_copying(moto):
    bucket_name = moto.create_bucket()
    bucket = create_object_store(moto.url, bucket_name, encryption={"algorithm": "AES256"})
    moto.s3.put_object(Bucket=bucket_name, Key="a", Body=b"1", ServerSideEncryption="aws:kms", SSEKMSKeyId="key-1")
    blob = bucket.read("a")
    bucket.replace(blob, b"2")
    bucket.create("copy", b"1", template=blob)
    bucket.create("new", b"1")
    heads = [moto.s3.head_object(Bucket=bucket_name, Key=key) for key in ("a", "copy", "new")]
    assert [head.get("SSEKMSKeyId", head["ServerSideEncryption"]) for head in heads] == ["key-1", "key-1", "AES256"]


def test_list_objects_returns_sorted_keys_when_keys_have_special_characters(bucket):
    keys = ["p/a b+c%2F&=é", "p/b", "p/deeper/c"]
    for key in [*reversed(keys), "q"]:
        bucket.create(key, key.encode())
    assert [info.key for info in bucket.list_objects("p/")] == keys
    assert [info.key for info in bucket.list_objects("p/", shallow=True)] == keys[:2]
    assert [blob and blob.body.decode() for blob in bucket.read_all([*keys, "none"])] == [*keys, None]


def test_list_versions_raises_when_bucket_is_unversioned(server):
    bucket = create_object_store(server.url, server.create_bucket(versioned=False))
    assert bucket.create("a", b"1").version_id is None
    with pytest.raises(TerminalError, match="keeps no earlier versions"):
        bucket.list_versions("a")


def test_read_raises_when_object_exceeds_size_limit(bucket):
    bucket.create("a", b"12345")
    with mock.patch("stateshift.storage.s3.MAX_STATE_BYTES", 4), pytest.raises(TerminalError) as raised:
        bucket.read("a")
    assert raised.value.reason is Reason.LIMIT_EXCEEDED


def test_read_raises_when_bucket_is_missing(server):
    with pytest.raises(TerminalError) as raised:
        create_object_store(server.url, "no-such-bucket").read("a")
    assert raised.value.reason is Reason.BUCKET_NOT_FOUND


def test_read_is_retryable_when_server_is_down():
    with pytest.raises(RetryableError) as raised:
        create_object_store(f"http://127.0.0.1:{find_free_port()}", "state").read("a")
    assert raised.value.reason is Reason.STORAGE_UNAVAILABLE


def test_probe_is_retryable_and_omits_body_when_response_is_not_from_s3(minio):
    with proxy.start_proxy(minio.url) as fault_proxy:
        fault_proxy.rule = lambda request: lambda forward: proxy.Reply(200, {}, b"<html>Please <b>sign in")
        with pytest.raises(RetryableError) as raised:
            create_object_store(fault_proxy.url, "state").probe("")
    assert "sign in" not in raised.value.message
