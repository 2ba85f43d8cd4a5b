"""A stack's secrets manager: a passphrase or AWS KMS, either of which yields one AES-256-GCM key."""

import re
from base64 import b64decode, b64encode
from functools import cached_property, lru_cache
from urllib.parse import parse_qsl

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject
from stateshift.core.storage import StorageProvider
from stateshift.tools.common.ciphers import NONCE_BYTES, PASSPHRASE_HINT, AesGcmKey, derive_pbkdf2_key

_PBKDF2_ITERATIONS = 1_000_000
_KMS_ARN_REGION = re.compile(r"arn:[a-z-]+:kms:([^:]*):")
_REGION = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[0-9]+")


class SecretsManager:
    """Encrypts and decrypts one stack's secrets. Derives or fetches the key on first use."""

    def __init__(self, stack_name: str, provider: JsonObject | None, storage: StorageProvider) -> None:
        self._stack_name = stack_name
        self._storage = storage
        self.provider = provider or {}

    @property
    def missing_key_reason(self) -> str:
        """Why there is no key, or empty if there is one. A wrong passphrase raises `CannotDecrypt` instead."""
        return self._key_or_reason if isinstance(self._key_or_reason, str) else ""

    def decrypt(self, ciphertext: str) -> bytes:
        plaintext = _decrypt(self._require_key(), ciphertext)
        if plaintext is None:
            raise CorruptStateError(self._stack_name, "a secret does not decrypt with the stack's secrets provider")
        return plaintext

    def encrypt(self, plaintext: bytes) -> str:
        encrypted = self._require_key().encrypt(plaintext)
        return f"v1:{b64encode(encrypted[:NONCE_BYTES]).decode()}:{b64encode(encrypted[NONCE_BYTES:]).decode()}"

    def _require_key(self) -> AesGcmKey:
        if isinstance(key := self._key_or_reason, str):
            message = f"Secrets must be re-encrypted, which needs the key of {self._stack_name}. {key}"
            raise TerminalError(Reason.CANNOT_DECRYPT, message)
        return key

    @cached_property
    def _key_or_reason(self) -> AesGcmKey | str:
        provider_type, state = self.provider.get("type"), self.provider.get("state")
        state = state if isinstance(state, dict) else {}
        url = str(state.get("url"))
        if not provider_type:
            return "The stack has no secrets provider. Run `pulumi up` on it once, even with an empty program."
        try:
            if provider_type == "passphrase":
                return self._load_passphrase_key(str(state.get("salt")))
            if provider_type == "cloud" and url.startswith("awskms://"):
                return self._load_kms_key(url, b64decode(str(state.get("encryptedkey")), validate=True))
        except ValueError:
            raise CorruptStateError(self._stack_name, "its `secrets_providers` is malformed") from None
        name = url.partition(":")[0] if provider_type == "cloud" else provider_type
        return (
            f"The stack's secrets provider is {name!s:.40}, and only a passphrase and AWS KMS are supported. "
            "Change it with `pulumi stack change-secrets-provider`."
        )

    def _load_passphrase_key(self, salt_field: str) -> AesGcmKey | str:
        _, salt, check_ciphertext = salt_field.split(":", 2)
        passphrase = self._storage.get_passphrase()
        if passphrase is not None:
            key = _derive_key(passphrase, b64decode(salt, validate=True))
            if _decrypt(key, check_ciphertext) == b"pulumi":
                return key
        if passphrase:  # Pulumi allows an empty passphrase, but an unset pipeline secret is also empty.
            message = f"The passphrase is not that of {self._stack_name}. Correct {PASSPHRASE_HINT}."
            raise TerminalError(Reason.CANNOT_DECRYPT, message)
        return f"No passphrase was given. Set {PASSPHRASE_HINT}."

    def _load_kms_key(self, url: str, encrypted_key: bytes) -> AesGcmKey | str:
        """Ignore `endpoint` and `profile` in `url`, because `url` comes from the state."""
        key_id, _, query = url.partition("?")
        options = dict(parse_qsl(query, keep_blank_values=True))
        context = {name.removeprefix("context_"): options[name] for name in options if name.startswith("context_")}
        region = match[1] if (match := _KMS_ARN_REGION.search(key_id)) else options.get("region")
        if not encrypted_key or (region and not _REGION.fullmatch(region)):
            raise ValueError
        try:
            return AesGcmKey(self._storage.get_kms_client(region or None).decrypt(encrypted_key, context)[0])
        except TerminalError as error:
            return error.message


@lru_cache(maxsize=64)
def _derive_key(passphrase: str, salt: bytes) -> AesGcmKey:
    return derive_pbkdf2_key(passphrase, salt, _PBKDF2_ITERATIONS)


def _decrypt(key: AesGcmKey, ciphertext: str) -> bytes | None:
    try:
        version, nonce, encrypted_data = ciphertext.split(":")
        return key.decrypt(b64decode(nonce) + b64decode(encrypted_data)) if version == "v1" else None
    except ValueError:
        return None
