"""Assuming a role, against a server that simulates AWS."""

from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError, TerminalError
from stateshift.storage.aws import AssumedRole, AwsAccount, AwsClientFactory, translate_aws_errors
from testenv.servers import REGION

ROLE = AssumedRole("arn:aws:iam::111122223333:role/shop-state", "shop")


def create_client_factory(server, monkeypatch):
    for name, value in (server.credentials | {"AWS_ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(name, value)
    return AwsClientFactory()


def test_client_assumes_role_with_namespace_as_external_id(moto, monkeypatch):
    aws, requests = create_client_factory(moto, monkeypatch), []
    operator_sts = aws.get_client("sts", REGION, None, None)
    operator_sts.meta.events.register(
        "provide-client-params.sts.AssumeRole", lambda params, **_: requests.append(params)
    )

    caller = aws.get_client("sts", REGION, None, ROLE).get_caller_identity()
    aws.get_client("s3", REGION, None, ROLE).list_buckets()

    assert caller["Arn"] == "arn:aws:sts::111122223333:assumed-role/shop-state/stateshift-shop"
    assert [request["ExternalId"] for request in requests] == ["stateshift:shop"]
    assert "shop-state" not in operator_sts.get_caller_identity()["Arn"]


def test_client_refreshes_credentials_when_they_expire(moto, monkeypatch):
    aws, issued_tokens, sent_tokens = create_client_factory(moto, monkeypatch), [], []

    def shorten_first_expiration(parsed, **_):
        if not issued_tokens:
            parsed["Credentials"]["Expiration"] = datetime.now(UTC) + timedelta(minutes=11)
        issued_tokens.append(parsed["Credentials"]["SessionToken"])

    aws.get_client("sts", REGION, None, None).meta.events.register(
        "after-call.sts.AssumeRole", shorten_first_expiration
    )
    s3 = aws.get_client("s3", REGION, None, ROLE)
    s3.meta.events.register(
        "before-send", lambda request, **_: sent_tokens.append(request.headers["X-Amz-Security-Token"])
    )
    for _ in range(3):
        s3.list_buckets()

    assert len(issued_tokens) == 2
    assert sent_tokens[-1].decode() == issued_tokens[-1]


def test_error_names_role_when_assume_role_is_denied(minio, monkeypatch):
    aws = create_client_factory(minio, monkeypatch)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "revoked")

    with pytest.raises(TerminalError) as error:
        aws.get_client("s3", REGION, None, ROLE).list_buckets()

    assert error.value.reason is Reason.ACCESS_DENIED
    assert f"AssumeRole on {ROLE.arn} was denied" in error.value.message


@pytest.mark.parametrize("code", ["Throttling", "IDPCommunicationError", "RequestLimitExceeded"])
def test_translate_aws_errors_raises_retryable_error_when_throttled_with_status_400(code):
    with pytest.raises(RetryableError, match=code), translate_aws_errors(ROLE.arn):
        raise ClientError({"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}, "AssumeRole")


def test_get_client_raises_when_region_is_not_an_aws_region(moto, monkeypatch):
    account = AwsAccount(create_client_factory(moto, monkeypatch), REGION, None, None)
    assert account.get_client("sts", "us-gov-west-1").meta.region_name == "us-gov-west-1"
    with pytest.raises(TerminalError, match="not AWS's"):
        account.get_client("sts", "s3-us-west-2")
