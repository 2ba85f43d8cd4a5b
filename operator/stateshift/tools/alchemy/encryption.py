"""Rewraps the data key of a sealed row, which is bound to the row's stage. The row's secrets are never decrypted."""

import base64
import re
from dataclasses import dataclass, field, replace
from functools import cache

from stateshift.api.reasons import Reason
from stateshift.core.changes import Stack
from stateshift.core.errors import TerminalError
from stateshift.core.storage import StorageProvider
from stateshift.tools.alchemy.row import SEALED_PREFIX, Row
from stateshift.tools.alchemy.stage import Stage
from stateshift.tools.common import ciphers

_BASE64_PATTERN = rb"(?:[A-Za-z0-9+/]{4}){11,}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_HEADER_PATTERN = re.compile(SEALED_PREFIX + rb"1:(passphrase|aws-kms):(" + _BASE64_PATTERN + rb")\r?")
_SALT_BYTES = 16
_SCRYPT_COST = 2**15


@dataclass(frozen=True)
class _WrappedKey:
    scheme: str
    ciphertext: bytes = field(repr=False)

    @staticmethod
    def from_row(row: Row) -> "_WrappedKey":
        match = _HEADER_PATTERN.fullmatch(row.encryption_header)
        if match is None:
            raise TerminalError(
                Reason.UNSUPPORTED_STATE,
                f"{row.uri} has an unsupported encryption header. This release supports version 1 with a "
                "passphrase or AWS KMS. Upgrade stateshift, or keep the row in its stage.",
            )
        return _WrappedKey(match[1].decode(), base64.b64decode(match[2]))


class RowEncryptor:
    def __init__(self, storage: StorageProvider) -> None:
        self._storage = storage
        self._get_wrapping_key = cache(self._derive_key)  # A derivation takes 100 ms, and rows share salts.
        self._get_rewrapped_key = cache(self._rewrap_key)

    def rewrap_row(self, row: Row, source: Stack, destination: Stack, destination_stage: Stage) -> Row:
        """Return `row` of `source` with a header that the program of `destination` can decrypt."""
        if not row.encryption_header:
            return row
        key = _WrappedKey.from_row(row)
        if destination_stage.sealed_row:
            self._require_same_encryption(key, _WrappedKey.from_row(destination_stage.sealed_row), destination)
        ciphertext = base64.b64encode(self._get_rewrapped_key(key, source, destination))
        return replace(row, encryption_header=SEALED_PREFIX + b"1:%b:%b" % (key.scheme.encode(), ciphertext))

    def _require_same_encryption(self, incoming: _WrappedKey, existing: _WrappedKey, destination: Stack) -> None:
        """One row that its program cannot decrypt makes a whole stage unreadable."""
        if incoming.scheme != existing.scheme:
            raise TerminalError(
                Reason.UNSAFE_MOVE,
                f"{destination} is sealed with {existing.scheme}, and the moved rows with {incoming.scheme}. "
                "Deploy both stages with the same state encryption first.",
            )
        if existing.scheme == "passphrase":
            self._unwrap_key(existing, destination)

    def _rewrap_key(self, key: _WrappedKey, source: Stack, destination: Stack) -> bytes:
        if key.scheme == "aws-kms":
            kms = self._storage.get_kms_client()
            data_key, key_id = kms.decrypt(key.ciphertext, _get_encryption_context(source))
            return kms.encrypt(key_id, data_key, _get_encryption_context(destination))
        salt, data_key = key.ciphertext[:_SALT_BYTES], self._unwrap_key(key, source)
        return salt + self._get_wrapping_key(salt).encrypt(data_key, _get_associated_data(destination))

    def _unwrap_key(self, key: _WrappedKey, stack: Stack) -> bytes:
        salt, message = key.ciphertext[:_SALT_BYTES], key.ciphertext[_SALT_BYTES:]
        data_key = self._get_wrapping_key(salt).decrypt(message, _get_associated_data(stack))
        if data_key is None:
            raise TerminalError(
                Reason.CANNOT_DECRYPT,
                f"The passphrase does not decrypt the sealed rows of {stack}. "
                f"Both stages must be sealed with the passphrase in {ciphers.PASSPHRASE_HINT}.",
            )
        return data_key

    def _derive_key(self, salt: bytes) -> ciphers.AesGcmKey:
        passphrase = self._storage.get_passphrase()
        if not passphrase:
            message = f"Moving a sealed row to another stage requires its passphrase. Set {ciphers.PASSPHRASE_HINT}."
            raise TerminalError(Reason.CANNOT_DECRYPT, message)
        return ciphers.derive_scrypt_key(passphrase, salt, _SCRYPT_COST)


def _get_associated_data(stack: Stack) -> bytes:
    return b"alchemy:" + stack.name.replace("/", "\0").encode()


def _get_encryption_context(stack: Stack) -> dict[str, str]:
    return dict(zip(("alchemy:stack", "alchemy:stage"), stack.name.split("/"), strict=True))
