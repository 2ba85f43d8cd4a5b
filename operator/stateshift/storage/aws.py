"""AWS clients and assumed roles that runs share, and the translation of the SDK's errors to `RunError`."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import boto3
import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import CredentialProvider, CredentialResolver, DeferredRefreshableCredentials
from botocore.parsers import ResponseParserError
from botocore.utils import determine_content_length

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError, RunError, TerminalError
from stateshift.storage.credentials import Credentials, OperatorIdentity, SecretVariables


@dataclass(frozen=True)
class AssumedRole:
    arn: str
    namespace: str
    """The namespace that uses the role. CloudTrail records it, and the role's trust policy can require it."""

    @property
    def request_parameters(self) -> dict[str, str]:
        session_name = f"stateshift-{self.namespace}"[:64]
        return {"RoleArn": self.arn, "RoleSessionName": session_name, "ExternalId": f"stateshift:{self.namespace}"}


def create_refreshing_session(assume_role: Callable[[], Mapping[str, Any]]) -> boto3.Session:
    """Return a session that calls `assume_role` before its first request and before each expiry."""
    session = botocore.session.Session()
    session.register_component("credential_provider", CredentialResolver([_AssumeRoleProvider(assume_role)]))
    return boto3.Session(botocore_session=session)


class _AssumeRoleProvider(CredentialProvider):
    def __init__(self, assume_role: Callable[[], Mapping[str, Any]]) -> None:
        self._assume_role = assume_role

    def load(self) -> DeferredRefreshableCredentials:
        return DeferredRefreshableCredentials(self._fetch_credentials, "assume-role")

    def _fetch_credentials(self) -> dict[str, str]:
        credentials = self._assume_role()["Credentials"]
        return {
            "access_key": credentials["AccessKeyId"],
            "secret_key": credentials["SecretAccessKey"],
            "token": credentials["SessionToken"],
            "expiry_time": credentials["Expiration"].isoformat(),
        }


_CLIENT_CONFIG = Config(
    connect_timeout=5,
    read_timeout=30,
    max_pool_connections=64,
    retries={"mode": "standard", "total_max_attempts": 4},
    tcp_keepalive=True,
    user_agent_extra="stateshift",
)
_MAX_SMALL_BODY_BYTES = 64 * 1024
_DENIED_CODES = {"AccessDeniedException", "ExpiredToken", "ExpiredTokenException", "InvalidToken"}
_DENIED_CODES |= {"InvalidSignatureException", "UnrecognizedClientException"}
# These codes are transient although their status is 4xx.
_TRANSIENT_CODES = {
    *("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "KMS.ThrottlingException"),  # S3
    *("ProvisionedThroughputExceededException", "RequestLimitExceeded", "ThrottlingException"),  # DynamoDB, KMS
    *("ReplicatedWriteConflictException", "TransactionConflictException"),  # DynamoDB
    *("IDPCommunicationError", "Throttling"),  # STS
}

AWS_REGION = re.compile(r"[a-z]+(-[a-z]+)+-[0-9]+")
"""A region becomes part of a host name, and `sts.s3-us-west-2.amazonaws.com` is a third party's bucket."""

RequestObserver = Callable[[str, str, bool], None]
"""Receives each request's service and operation, and whether it failed."""


@dataclass(frozen=True)
class AccessKey:
    id: str
    secret: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


AwsCredentials = AccessKey | AssumedRole | None
"""None selects the SDK's default credential chain."""


def resolve_aws_credentials(credentials: Credentials) -> AwsCredentials:
    if isinstance(credentials, SecretVariables):
        return AccessKey(
            credentials.get_header_value("AWS_ACCESS_KEY_ID"),
            credentials.get_header_value("AWS_SECRET_ACCESS_KEY"),
            credentials.get_header_value("AWS_SESSION_TOKEN") if credentials.values.get("AWS_SESSION_TOKEN") else None,
        )
    if isinstance(credentials, OperatorIdentity) and credentials.role:
        return AssumedRole(credentials.role, credentials.namespace)
    return None


class AwsClientFactory:
    """Caches sessions (120 ms each) and clients (10 ms), whose creation is not thread-safe. Use one per process."""

    def __init__(self, observer: RequestObserver | None = None) -> None:
        self._observer = observer
        self._creation_lock = threading.Lock()
        self._get_session = lru_cache(maxsize=64)(self._create_session)
        self._get_cached_client = lru_cache(maxsize=256)(self._create_client)

    def get_client(self, service: str, region: str, endpoint: str | None, credentials: AwsCredentials) -> Any:
        with self._creation_lock, translate_aws_errors(service):
            return self._get_cached_client(service, region, endpoint, credentials)

    def _create_session(self, role: AssumedRole | None = None, region: str = "") -> boto3.Session:
        return create_refreshing_session(partial(self._assume_role, role, region)) if role else boto3.Session()

    def _assume_role(self, role: AssumedRole, region: str) -> Any:
        with translate_aws_errors(role.arn):
            return self.get_client("sts", region, None, None).assume_role(**role.request_parameters)

    def _create_client(self, service: Any, region: str, endpoint: str | None, credentials: AwsCredentials) -> Any:
        is_role = isinstance(credentials, AssumedRole)
        session = self._get_session(credentials, region) if is_role else self._get_session()
        access_key = credentials if isinstance(credentials, AccessKey) else None
        client = session.client(
            service,
            region_name=region,
            endpoint_url=endpoint,
            aws_access_key_id=access_key.id if access_key else None,
            aws_secret_access_key=access_key.secret if access_key else None,
            aws_session_token=access_key.token if access_key else None,
            config=_CLIENT_CONFIG.merge(Config(s3={"addressing_style": "path"})) if endpoint else _CLIENT_CONFIG,
        )
        # Some servers ignore If-Match on DELETE, where a retry would remove another holder's lock.
        client.meta.events.register_first("needs-retry.s3.DeleteObject", lambda **_: False)
        client.meta.events.register("before-sign.s3.PutObject", _skip_expect_header)
        if self._observer:
            client.meta.events.register("response-received", self._notify_observer)
        return client

    def _notify_observer(self, event_name: str, response_dict: dict[str, Any] | None, **_: object) -> None:
        assert self._observer
        _event, service, operation = event_name.split(".")
        status = response_dict["status_code"] if response_dict else None
        # A missing key and a failed condition are expected results.
        has_failed = status is None or (status >= 400 and status not in (404, 409, 412))
        self._observer(service, operation, has_failed)


@dataclass(frozen=True)
class AwsAccount:
    """Credentials, with the default region and the endpoint to use them at."""

    client_factory: AwsClientFactory
    region: str
    endpoint: str | None
    credentials: AwsCredentials

    def get_client(self, service: str, region: str | None = None) -> Any:
        """`region` comes from a state or a stack's name, which no administrator has validated."""
        if region and region != self.region and not (self.endpoint or AWS_REGION.fullmatch(region)):
            raise TerminalError(
                Reason.INVALID_STACK,
                f"A request to {service} would go to a region that is not AWS's. Check the stack's name and its state.",
            )
        return self.client_factory.get_client(service, region or self.region, self.endpoint, self.credentials)


def _skip_expect_header(request: Any, **_: object) -> None:
    """The SDK sends `Expect: 100-continue` with any body, which doubles the round trips for a lock or a record."""
    if (determine_content_length(request.data) or 0) <= _MAX_SMALL_BODY_BYTES:
        del request.headers["Expect"]


def get_error_code(error: exceptions.ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code", "Unknown"))


def get_http_status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)


@contextmanager
def translate_aws_errors(uri: str) -> Iterator[None]:
    """Raise a `RunError` with the error's code only, because a server's message can quote the request."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _to_run_error(uri, error) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ProfileNotFound):
        raise TerminalError(
            Reason.CREDENTIALS_MISSING,
            f"No AWS credentials were found for {uri}. "
            "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        ) from None
    except (exceptions.SSOError, exceptions.TokenRetrievalError):
        raise TerminalError(
            Reason.CREDENTIALS_MISSING, f"The SSO session for {uri} has expired. Run `aws sso login`."
        ) from None
    except exceptions.ParamValidationError:
        raise TerminalError(
            Reason.INVALID_SPEC, f"The parameters of a request for {uri} are invalid. Check the store's settings."
        ) from None
    except (exceptions.BotoCoreError, ResponseParserError) as error:
        raise _create_unavailable_error(uri, type(error).__name__) from None


def _to_run_error(uri: str, error: exceptions.ClientError) -> RunError:
    code, status = get_error_code(error), get_http_status(error)
    if code == "NoSuchBucket":
        return TerminalError(
            Reason.BUCKET_NOT_FOUND,
            f"The bucket of {uri} does not exist. Check `s3.bucket` and `s3.endpoint`.",
        )
    if status in (401, 403) or code in _DENIED_CODES:
        return TerminalError(
            Reason.ACCESS_DENIED,
            f"{error.operation_name} on {uri} was denied ({code}). Check the store's credentials and their policy.",
        )
    # The code is numeric if the error's body was truncated or came from a proxy.
    if (status >= 500 and status != 501) or status == 429 or code in _TRANSIENT_CODES or code.isdigit():
        return _create_unavailable_error(uri, code)
    return TerminalError(
        Reason.STORAGE_REFUSED,
        f"{error.operation_name} on {uri} was refused ({code}). "
        "Check the store's region, endpoint and encryption settings.",
    )


def _create_unavailable_error(uri: str, cause: str) -> RetryableError:
    return RetryableError(
        Reason.STORAGE_UNAVAILABLE,
        f"{uri} is unavailable ({cause}). The request will be retried. If the error persists, check the endpoint.",
    )
