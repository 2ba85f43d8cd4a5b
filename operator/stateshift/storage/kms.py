"""KMS, for the data keys of encrypted state."""

from collections.abc import Mapping

from botocore.exceptions import ClientError

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.storage.aws import AwsAccount, get_error_code, translate_aws_errors

_UNUSABLE_KEY_CODES = {"InvalidCiphertextException", "IncorrectKeyException", "NotFoundException", "DisabledException"}
_UNUSABLE_KEY_CODES |= {"KMSInvalidStateException"}  # The key is pending deletion.


class KmsClient:
    def __init__(self, account: AwsAccount, region: str | None) -> None:
        self._client = account.get_client("kms", region)

    def decrypt(self, ciphertext: bytes, context: Mapping[str, str]) -> tuple[bytes, str]:
        with translate_aws_errors("the state's KMS key"):
            try:
                response = self._client.decrypt(CiphertextBlob=ciphertext, EncryptionContext=dict(context))
            except ClientError as error:
                if get_error_code(error) not in _UNUSABLE_KEY_CODES:
                    raise
                raise TerminalError(
                    Reason.CANNOT_DECRYPT,
                    f"KMS cannot decrypt the state's data key ({get_error_code(error)}). "
                    "Check that the key is enabled, and in this account and region.",
                ) from None
        return response["Plaintext"], response["KeyId"]

    def encrypt(self, key_id: str, plaintext: bytes, context: Mapping[str, str]) -> bytes:
        with translate_aws_errors(f"the KMS key {key_id}"):
            response = self._client.encrypt(KeyId=key_id, Plaintext=plaintext, EncryptionContext=dict(context))
        return bytes(response["CiphertextBlob"])
