"""Errors that fail one operation. The rollback records the failure and continues with the other operations.

A message contains names and error codes. It never contains a property value or AWS's error text, which can quote one.
"""

import re

_NOT_FOUND_CODE = re.compile(r"NotFound|NoSuch|DoesNotExist|NonExistent|Nonexistent")
_ACCESS_DENIED_CODE = re.compile(r"AccessDenied|Unauthorized|AuthorizationError|ExpiredToken")
_HINTS_BY_CODE = {
    "BucketNotEmpty": "Empty the bucket if its objects are not needed.",
    "RepositoryNotEmptyException": "Delete the repository's images if they are not needed.",
    "HostedZoneNotEmpty": "Delete the zone's records if they are not needed.",
    **dict.fromkeys(["DependencyViolation", "DeleteConflict"], "Another resource still depends on this resource."),
}


class OperationError(Exception):
    """An operation cannot be planned or applied. The message becomes the operation's note."""


class AwsApiError(OperationError):
    """AWS returned the error `code`. If `was_retried`, an earlier attempt may have succeeded without a response."""

    def __init__(self, api_name: str, code: str, *, was_retried: bool = False, is_transient: bool = False) -> None:
        is_denied = _ACCESS_DENIED_CODE.search(code)
        hint = "Check the deploy credentials and their policy." if is_denied else _HINTS_BY_CODE.get(code)
        super().__init__(f"{api_name} failed with {code}. {hint or 'CloudTrail has the full error.'}")
        self.code = code
        self.was_retried = was_retried
        self.is_transient = is_transient
        self.is_not_found = bool(_NOT_FOUND_CODE.search(code))


class AwsTransportError(OperationError):
    """No valid response arrived, so AWS may or may not have executed the request."""
