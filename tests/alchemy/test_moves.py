import base64
import hashlib
import json

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stateshift.api.reasons import Reason
from tests.helpers.alchemy import (
    APP,
    DATA,
    MOVE,
    AlchemyStore,
    DeployResult,
    add_guard,
    create_row,
    create_sample_store,
    decode_row,
    to_old_generation,
)
from tests.helpers.corpus import DATA_DIRECTORY as SAMPLES
from tests.helpers.store import create_move, create_refactor, create_undo

VAULT, PASSPHRASE = "vault/prod", "stateshift-test"
TOKEN = create_refactor(stack=VAULT, moves=[create_move("Token", toStack=DATA)], createStack=True)


def create_sealed_store(minio, passphrase=PASSPHRASE):
    store = AlchemyStore(minio).upload(SAMPLES / "alchemy" / "beta88-sealed")
    store.secrets["STATESHIFT_PASSPHRASE"] = passphrase
    return store


def get_wrapped_key(body):
    return base64.b64decode(body.partition(b"\n")[0].rpartition(b":")[2])


def save_sealed_row(store, stage, document, scheme, wrapped):
    header = b"alchemy:sealed:1:%b:%b\n" % (scheme, base64.b64encode(wrapped))
    store.put(f"{stage}/{document['fqn']}.json", header + json.dumps(document).encode())


def test_move_keeps_internal_dependencies_and_reports_removed_ones(minio):
    store = create_sample_store(minio)
    result = store.assert_applied(MOVE)
    assert list(map(str, result.plan.removed_dependencies)) == ["Api -> Store/Db in shop/prod"]
    moved = store.read_rows(DATA)
    assert (moved["Store/Key"]["downstream"], moved["Store/Db"]["downstream"]) == (["Store/Db"], [])
    assert moved["Store/Db"]["old"] == add_guard(to_old_generation(create_row("Store/Db")))
    assert store.deploy_program(DATA, ["Logs", "Store/Db", "Store/Key"]) == DeployResult(
        updated=["Store/Db", "Store/Key"]
    )
    assert store.deploy_program(APP, ["Api", "Legacy", "Queue"]) == DeployResult()


def test_move_removes_dependent_from_rows_that_stay(minio):
    store = create_sample_store(minio)
    store.assert_applied(
        create_refactor(stack=APP, moves=[create_move("Api", toStack=DATA), create_move("Store/Db", "Api")])
    )
    assert {fqn: row["downstream"] for fqn, row in store.read_rows().items()} == {
        "Api": [],
        "Legacy": [],
        "Queue": [],
        "Store/Key": ["Api"],
    }


def test_move_requires_create_stack_only_when_stage_never_existed(minio):
    store = AlchemyStore(minio, {APP: [create_row("Store")]})
    store.assert_rejected(MOVE, Reason.STACK_NOT_FOUND, DATA)
    store.assert_applied(create_refactor(stack=APP, moves=[create_move("Store", toStack=DATA)], createStack=True))
    assert list(store.read_stages()) == [DATA]
    store.assert_applied(create_undo())
    assert store.read_contents() == {APP: {"Store": create_row("Store")}}


def test_rename_needs_no_key_when_row_is_sealed(minio):
    store = create_sealed_store(minio, passphrase=None)
    before = store.get(f"{VAULT}/Token.json")
    store.assert_applied(create_refactor(stack=VAULT, moves=[create_move("Token", "Key")]))
    after = store.get(f"{VAULT}/Key.json")
    assert after.partition(b"\n")[0] == before.partition(b"\n")[0]
    assert decode_row(after)["old"] == add_guard(to_old_generation(decode_row(before)))


def test_move_rewraps_data_key_when_row_is_sealed(minio):
    store = create_sealed_store(minio)
    assert "same state encryption" in store.assert_applied(TOKEN).plan.warnings[0]
    body = store.get(f"{DATA}/Token.json")
    wrapped, secret = get_wrapped_key(body), base64.b64decode(decode_row(body)["attr"]["text"]["__sealed__"])
    key = hashlib.scrypt(PASSPHRASE.encode(), salt=wrapped[:16], n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    data_key = AESGCM(key).decrypt(wrapped[16:28], wrapped[28:], b"alchemy:data\0prod")
    assert AESGCM(data_key).decrypt(secret[:12], secret[12:], None) == b'"f8cd038e58e6cf0f"'


@pytest.mark.parametrize("passphrase", [None, "wrong"])
def test_move_is_refused_when_passphrase_is_missing_or_wrong(minio, passphrase):
    create_sealed_store(minio, passphrase).assert_rejected(TOKEN, Reason.CANNOT_DECRYPT, "passphraseRef")


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [(b"passphrase", Reason.CANNOT_DECRYPT), (b"aws-kms", Reason.UNSAFE_MOVE), (b"vault", Reason.UNSUPPORTED_STATE)],
)
def test_move_is_refused_when_destination_has_other_encryption(minio, scheme, reason):
    store = create_sealed_store(minio)
    save_sealed_row(store, DATA, create_row("Logs"), scheme, bytes(76))
    store.assert_rejected(TOKEN, reason, DATA)


def test_move_rewraps_data_key_with_same_kms_key(minio, moto):
    kms = moto.create_client("kms")
    key = kms.create_key()["KeyMetadata"]["Arn"]
    context = {"alchemy:stack": "vault", "alchemy:stage": "prod"}
    data_key = kms.generate_data_key(KeyId=key, KeySpec="AES_256", EncryptionContext=context)
    store = AlchemyStore(minio, awsEndpoint=moto.url)
    save_sealed_row(store, VAULT, create_row("Token"), b"aws-kms", data_key["CiphertextBlob"])
    store.assert_applied(TOKEN)
    wrapped = get_wrapped_key(store.get(f"{DATA}/Token.json"))
    decrypted = kms.decrypt(CiphertextBlob=wrapped, EncryptionContext=context | {"alchemy:stack": "data"})
    assert (decrypted["Plaintext"], decrypted["KeyId"]) == (data_key["Plaintext"], key)
