"""The client through which a rollback reads and changes AWS resources.

Dynamic references are resolved immediately before the request that sends them. AWS's error text is never propagated.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jmespath
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from botocore.parsers import ResponseParserError
from tenacity import RetryError, Retrying, retry_if_exception, retry_if_result, stop_after_attempt, wait_exponential

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError
from stateshift.core.json_codec import JsonObject
from stateshift.storage.aws import AwsAccount, get_error_code
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.errors import AwsApiError, AwsTransportError, OperationError
from stateshift.tools.cdkd.rollback.resources import Provenance, parse_boolean

T = TypeVar("T")

# botocore retries throttling and server errors only briefly. These errors last longer: SQS reserves a deleted
# queue's name for 60 s, and an IAM change takes several seconds to propagate.
_TRANSIENT_CODE = re.compile(
    r"Throttl|TooManyRequests|RequestLimitExceeded|Concurrent|OperationAborted|PriorRequestNotComplete"
    r"|QueueDeletedRecently|DependencyViolation|TooManyUpdates"
)
_TRANSIENT_MESSAGE = re.compile(
    r"cannot be assumed|not authorized to assume|role does not have permissions|Invalid principal"
    r"|update is in progress|operation cannot be performed at this time|scheduled for deletion"
    r"|concurrent modification",  # API Gateway returns this when two parts of one API are deleted concurrently.
    re.IGNORECASE,
)
_MAX_ATTEMPTS = 11  # The delays are 1, 2, 4, 8 and then 10 s, for a total of 75 s.

# These operations take no idempotency token, so a retry after a lost response would create a duplicate.
_NON_IDEMPOTENT_OPERATIONS = {"ec2": "CreateSnapshot", "ecs": "RegisterTaskDefinition", "lambda": "PublishLayerVersion"}
# Maps the response field that holds a pagination cursor to the request parameter that takes the cursor.
_CURSOR_PARAMETERS = {"NextToken": "NextToken", "nextToken": "NextToken", "Marker": "Marker", "NextMarker": "Marker"}


@dataclass(frozen=True)
class AwsClient:
    """Calls AWS APIs by `api_name`, such as `sqs.delete_queue`. A failed call raises an OperationError."""

    account: AwsAccount
    account_id: str
    scope: ReferenceScope
    cancel_event: threading.Event
    idempotency_token: str = ""
    """Unique to one operation, and the same for every attempt at that operation."""
    provenance: Mapping[str, Provenance] = field(default_factory=dict)
    verify_lock: Callable[[], None] = lambda: None
    """Raises an error if the stack's lock has been lost."""

    @property
    def region(self) -> str:
        return self.scope.region

    def call(self, api_name: str, /, *, retry_codes: Collection[str] = (), **parameters: Any) -> JsonObject:
        """Resolve the secrets in `parameters` and send the request. Retry transient errors and `retry_codes`."""
        retrying = Retrying(
            retry=retry_if_exception(
                lambda error: isinstance(error, AwsApiError) and (error.is_transient or error.code in retry_codes)
            ),
            stop=stop_after_attempt(_MAX_ATTEMPTS),
            wait=wait_exponential(max=10),
            sleep=self.sleep,
            reraise=True,
        )
        return retrying(self.send_request, api_name, self.resolve_secrets(parameters))

    def call_if_exists(self, api_name: str, /, **parameters: Any) -> JsonObject | None:
        """Return the result of `call`, or None if AWS reports that the resource does not exist."""
        try:
            return self.call(api_name, **parameters)
        except AwsApiError as error:
            if error.is_not_found:
                return None
            raise

    def list_items(self, api_name: str, path: str, /, **parameters: Any) -> list[Any]:
        """Return the items at the JMESPath `path` in all pages, or no items if the parent resource does not exist."""
        items: list[Any] = []
        while page := self.call_if_exists(api_name, **parameters):
            items += jmespath.search(path, page) or []
            cursor_field = next((name for name in _CURSOR_PARAMETERS if page.get(name)), None)
            if cursor_field is None:
                break
            parameters |= {_CURSOR_PARAMETERS[cursor_field]: page[cursor_field]}
        return items

    def wait_until(self, poll: Callable[[], T | None], description: str, timeout_minutes: int = 15) -> T:
        """Return the first truthy result of `poll`. `cancel_event` interrupts the wait; a resumed run waits again."""
        retrying = Retrying(
            retry=retry_if_result(lambda result: not result),
            stop=lambda retry_state: retry_state.idle_for > timeout_minutes * 60,
            wait=wait_exponential(multiplier=0.25, max=5),
            before_sleep=lambda _: self.raise_if_cancelled(),
            sleep=self.sleep,
        )
        try:
            result = retrying(poll)
        except RetryError:
            raise OperationError(f"Timed out after {timeout_minutes} minutes waiting for {description}.") from None
        if retrying.statistics["attempt_number"] > 1:  # The request that follows a wait is often the delete.
            self.verify_lock()
        assert result
        return result

    def raise_if_cancelled(self) -> None:
        if self.cancel_event.is_set():
            raise RetryableError(Reason.INTERRUPTED, "The run was asked to stop. It keeps the lock and can resume.")

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def resolve_secrets(self, value: Any) -> Any:
        return self.scope.resolve_secrets(value, self.provenance, self.send_request)

    def send_request(self, api_name: str, parameters: JsonObject, region: str | None = None) -> JsonObject:
        """Send `parameters` with only botocore's retries. They must be resolved already, or come from AWS."""
        service, method = api_name.split(".")
        client = self.account.get_client(service, region or self.region)
        operation = client.meta.method_to_api_mapping[method]
        if _NON_IDEMPOTENT_OPERATIONS.get(service) == operation:
            event = f"needs-retry.{service}.{operation}"
            client.meta.events.register_first(event, lambda **_: False, unique_id=event)
        shape, label = client.meta.service_model.operation_model(operation).input_shape, f"{service}:{operation}"
        try:
            response: JsonObject = getattr(client, method)(**_coerce_value(parameters, shape) if shape else {})
        except ClientError as error:
            code, message = get_error_code(error), error.response.get("Error", {}).get("Message") or ""
            was_retried = bool(error.response.get("ResponseMetadata", {}).get("RetryAttempts"))
            is_transient = bool(_TRANSIENT_CODE.search(code) or _TRANSIENT_MESSAGE.search(message))
            raise AwsApiError(label, code[:80], was_retried=was_retried, is_transient=is_transient) from None
        except ParamValidationError:
            raise OperationError(f"The state record does not provide valid parameters for {label}.") from None
        except (BotoCoreError, ResponseParserError) as error:
            raise AwsTransportError(f"{label} received no valid response ({type(error).__name__}).") from None
        return response


def _coerce_value(value: Any, shape: Any) -> Any:
    """Convert a template value to the botocore `shape`. An unknown field raises OperationError and is never dropped.

    A template may write numbers as strings, JSON documents as objects, and names in a different case than the API.
    """
    match shape.type_name:
        case "structure" if not shape.is_document_type:
            return dict(_coerce_member(name, item, shape) for name, item in value.items() if item is not None)
        case "map":
            return {name: _coerce_value(item, shape.value) for name, item in value.items() if item is not None}
        case "list":
            return [_coerce_value(item, shape.member) for item in (value if isinstance(value, list) else [value])]
        case "string":
            return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        case "integer" | "long":
            return int(value)
        case "float" | "double":
            return float(value)
    return parse_boolean(value) if shape.type_name == "boolean" else value


def _coerce_member(name: str, value: Any, shape: Any) -> tuple[str, Any]:
    member = name if name in shape.members else {key.lower(): key for key in shape.members}.get(name.lower())
    if member is None:
        raise OperationError(f"The record sets {name[:64]}, which this release cannot send as part of {shape.name}.")
    return member, _coerce_value(value, shape.members[member])
