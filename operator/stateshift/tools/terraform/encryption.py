"""OpenTofu's state encryption: AES-GCM with a key that PBKDF2 derives from a passphrase."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Literal

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, RawFields, decode_json, encode_raw
from stateshift.core.text import format_list
from stateshift.tools.common import ciphers

MAX_ITERATIONS = 10_000_000
_MAX_KEY_PROVIDERS = 8


class KdfParameters(msgspec.Struct, frozen=True):
    salt: bytes
    iterations: Annotated[int, msgspec.Meta(ge=1)]
    hash_function: Literal["sha256", "sha512"]
    key_length: Literal[16, 24, 32]


class _EncryptedState(msgspec.Struct):
    encryption_version: str
    encrypted_data: bytes
    meta: dict[str, bytes] = {}


@dataclass(frozen=True)
class Envelope:
    fields: RawFields = field(repr=False)
    kdf_parameters: KdfParameters = field(repr=False)


class Cipher:
    """Encrypts one store's states. Loads the passphrase only for an encrypted state, and derives each key once."""

    def __init__(self, load_passphrase: Callable[[], str | None]) -> None:
        self._load_passphrase = cache(load_passphrase)
        self._derive_key = cache(_derive_key)

    def decrypt(self, fields: RawFields, location: str) -> tuple[bytes, Envelope]:
        state = decode_json(encode_raw(fields), _EncryptedState, location)
        candidates = _list_kdf_parameters(state, location)
        if len(state.encrypted_data) < ciphers.NONCE_BYTES + ciphers.TAG_BYTES:
            raise CorruptStateError(location, "its `encrypted_data` is truncated")
        passphrase = self.require_passphrase(location)
        for parameters in candidates:
            if (body := self._derive_key(passphrase, parameters).decrypt(state.encrypted_data)) is not None:
                return body, Envelope(fields | {"encrypted_data": encode_raw("")}, parameters)
        hint = "Check it. A method with `aad`, or a `chain` of key providers, is not supported."
        if passphrase != passphrase.strip().removeprefix("\ufeff"):
            hint = "It begins or ends with a line break, a space or a byte order mark. Check that this is intended."
        raise TerminalError(Reason.CANNOT_DECRYPT, f"The passphrase does not decrypt {location}. {hint}")

    def encrypt(self, envelope: Envelope, body: bytes, serial: int, lineage: str, location: str) -> bytes:
        data = self._derive_key(self.require_passphrase(location), envelope.kdf_parameters).encrypt(body)
        return msgspec.json.encode({**envelope.fields, "serial": serial, "lineage": lineage, "encrypted_data": data})

    def require_passphrase(self, location: str) -> str:
        if passphrase := self._load_passphrase():
            return passphrase
        raise TerminalError(
            Reason.CANNOT_DECRYPT,
            f"{location} needs OpenTofu's state passphrase, and its store has none. Set {ciphers.PASSPHRASE_HINT}.",
        )


def _derive_key(passphrase: str, kdf: KdfParameters) -> ciphers.AesGcmKey:
    return ciphers.derive_pbkdf2_key(passphrase, kdf.salt, kdf.iterations, kdf.hash_function, kdf.key_length)


def _list_kdf_parameters(state: _EncryptedState, location: str) -> list[KdfParameters]:
    if state.encryption_version != "v0":
        raise TerminalError(
            Reason.UNSUPPORTED_STATE,
            f"{location} has encryption version {state.encryption_version[:20]!r}, and this release supports v0. "
            "Upgrade stateshift.",
        )
    candidates = []
    for name, metadata in state.meta.items():
        # `encrypted_metadata_alias` can give a key provider any name. Only its metadata then shows its type.
        if name.startswith("key_provider.pbkdf2.") or not name.startswith("key_provider."):
            with suppress(TerminalError):
                candidates.append(decode_json(metadata, KdfParameters, name))
    if not candidates:
        key_providers = format_list(name[:100] for name in state.meta) or "an unnamed key provider"
        raise TerminalError(
            Reason.UNSUPPORTED_STATE,
            f"{location} is encrypted by {key_providers}, and stateshift supports only `pbkdf2`. "
            "Use `moved` blocks or `tofu state mv` for this state.",
        )
    if len(candidates) > _MAX_KEY_PROVIDERS or sum(kdf.iterations for kdf in candidates) > MAX_ITERATIONS:
        raise TerminalError(
            Reason.LIMIT_EXCEEDED,
            f"{location} requires more than {MAX_ITERATIONS:,} iterations of PBKDF2, or has more than "
            f"{_MAX_KEY_PROVIDERS} key providers. Reduce them in the `encryption` block and apply once.",
        )
    return candidates
