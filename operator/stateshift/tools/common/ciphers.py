"""AES-GCM and key derivation. `cryptography` is imported only when a state is encrypted."""

import hashlib
import os

PASSPHRASE_HINT = "the StateStore's `passphraseRef`, or on the command line STATESHIFT_PASSPHRASE"
"""For messages: where a user sets the passphrase."""

NONCE_BYTES, TAG_BYTES = 12, 16


class AesGcmKey:
    """An encrypted message is a random nonce, the ciphertext and the tag, in that order."""

    def __init__(self, key_bytes: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self._cipher = AESGCM(key_bytes)

    def encrypt(self, plaintext: bytes, associated_data: bytes | None = None) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, plaintext, associated_data)

    def decrypt(self, message: bytes, associated_data: bytes | None = None) -> bytes | None:
        """Return None if `message` is corrupt, or was encrypted with another key or other `associated_data`."""
        from cryptography.exceptions import InvalidTag

        view = memoryview(message)
        try:
            return self._cipher.decrypt(view[:NONCE_BYTES], view[NONCE_BYTES:], associated_data)
        except (InvalidTag, ValueError):
            return None


def derive_pbkdf2_key(
    passphrase: str, salt: bytes, iterations: int, hash_function: str = "sha256", length: int = 32
) -> AesGcmKey:
    return AesGcmKey(hashlib.pbkdf2_hmac(hash_function, _encode_passphrase(passphrase), salt, iterations, length))


def derive_scrypt_key(passphrase: str, salt: bytes, cost: int) -> AesGcmKey:
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    return AesGcmKey(Scrypt(salt, length=32, n=cost, r=8, p=1).derive(_encode_passphrase(passphrase)))


def _encode_passphrase(passphrase: str) -> bytes:
    """The environment may hold bytes that are not UTF-8."""
    return passphrase.encode(errors="surrogateescape")
