"""The credentials of a StateStore, in a form that is independent of the storage service."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stateshift.api.reasons import Reason
from stateshift.core.errors import RetryableError, TerminalError


@dataclass(frozen=True)
class SecretVariables:
    """The data of a Kubernetes Secret. Each storage client reads the keys that its service needs."""

    secret_name: str
    values: Mapping[str, bytes] = field(repr=False)

    def get_text(self, key: str, *, allow_empty: bool = False) -> str:
        """Return the value of `key`. Raises RetryableError if it is missing, and TerminalError if it is not UTF-8."""
        value = self.values.get(key)
        if value is None or not (value or allow_empty):
            raise RetryableError(Reason.SECRET_NOT_FOUND, f"The Secret {self.secret_name} has no {key}. Add that key.")
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise self._create_format_error(key, "UTF-8 text") from None

    def get_header_value(self, key: str) -> str:
        """Return the value of `key` as one line of ASCII.

        `kubectl create secret --from-file` keeps a trailing newline, and an HTTP library's error would quote the value.
        """
        text = self.get_text(key).removeprefix("\ufeff").strip()
        if not (text and text.isascii() and text.isprintable()):
            raise self._create_format_error(key, "one line of ASCII")
        return text

    def _create_format_error(self, key: str, expected: str) -> TerminalError:
        return TerminalError(
            Reason.CREDENTIALS_MISSING, f"{key} in the Secret {self.secret_name} is not {expected}. Correct it."
        )


@dataclass(frozen=True)
class OperatorIdentity:
    """The operator's own identity, which an administrator has granted to `namespace`, optionally to assume `role`."""

    namespace: str
    role: str | None = None


@dataclass(frozen=True)
class CallerEnvironment:
    """The credentials that the service's SDK finds in the environment of the CLI."""


Credentials = SecretVariables | OperatorIdentity | CallerEnvironment
