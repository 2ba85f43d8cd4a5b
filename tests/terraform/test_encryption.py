"""OpenTofu's encrypted state, which is never written or copied as plaintext."""

import json
from base64 import b64encode

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import TerraformProject
from tests.helpers import fault_injection
from tests.helpers.store import SECRET, create_move, create_refactor, create_rollback, create_undo
from tests.helpers.terraform import (
    APP,
    DATA,
    MOVE,
    TerraformStore,
    create_instance,
    create_resource,
    create_state,
    render_code,
)

PASSPHRASE = "correct horse battery staple"
ENCRYPTION = f"""
terraform {{
  encryption {{
    key_provider "pbkdf2" "main" {{
      passphrase               = "{PASSPHRASE}"
      iterations               = 200000
      hash_function            = "sha256"
      encrypted_metadata_alias = "team"
    }}
    method "aes_gcm" "main" {{ keys = key_provider.pbkdf2.main }}
    state {{ method = method.aes_gcm.main }}
  }}
}}
"""
RENAME = create_refactor(stack=APP, moves=[create_move("terraform_data.db", "terraform_data.store")])


@pytest.fixture(scope="module")
def encrypted_state(tmp_path_factory):
    project = TerraformProject(tmp_path_factory.mktemp("sealed"), "tofu").write(
        ENCRYPTION + render_code("db", "legacy")
    )
    project.init().apply()
    return (project.directory / "terraform.tfstate").read_bytes()


@pytest.fixture
def store(minio, encrypted_state):
    store = TerraformStore(minio, bucket=minio.create_bucket())
    store.secrets["STATESHIFT_PASSPHRASE"] = PASSPHRASE
    store.save(APP, encrypted_state)
    return store


def assert_no_plaintext(store, *excluded_versions):
    s3 = store.server.s3
    for version in s3.list_object_versions(Bucket=store.bucket)["Versions"]:
        body = s3.get_object(Bucket=store.bucket, Key=version["Key"], VersionId=version["VersionId"])["Body"].read()
        assert version["VersionId"] in excluded_versions or not (SECRET.encode() in body or PASSPHRASE.encode() in body)


def test_split_and_undo_stay_readable_by_tofu_when_state_is_encrypted(store, tmp_path):
    moves = [create_move("terraform_data.db", "terraform_data.store", toStack=DATA)]
    store.assert_applied(create_refactor(stack=APP, forget=["terraform_data.legacy"], moves=moves, createStack=True))
    store.create_project(tmp_path / "data", DATA, "tofu", ENCRYPTION + render_code("store")).require_clean_plan()

    store.assert_applied(create_undo())

    store.create_project(tmp_path / "app", APP, "tofu", ENCRYPTION + render_code("db", "legacy")).require_clean_plan()
    assert_no_plaintext(store)


def test_pending_markers_keep_both_states_encrypted_when_backend_takes_no_lock(store, tmp_path):
    store.specs["prod"]["terraform"] = {"locking": "None"}
    request = create_refactor(stack=APP, createStack=True, moves=[create_move("terraform_data.db", toStack=DATA)])
    with fault_injection.inject_crash(fault_injection.match_request("PUT", DATA), after=True):
        store.apply(request)
    project = store.create_project(tmp_path, DATA, "tofu", ENCRYPTION + render_code("db"), use_lockfile=False)
    assert "stateshift-pending-move" in project.apply(check=False).stderr

    store.assert_applied(request)

    project.require_clean_plan()
    assert_no_plaintext(store)


def test_restore_encrypts_version_when_it_predates_encryption(store, encrypted_state):
    plaintext_state = create_state(
        APP, [create_resource("old", create_instance("old-1"))], lineage=json.loads(encrypted_state)["lineage"]
    )
    version = store.save(APP, plaintext_state)["VersionId"]
    store.save(APP, encrypted_state)
    store.assert_applied(create_rollback(restore={"stack": APP, "versionId": version}))
    assert list(store.create_state_set().primary_backend.states.read(APP).list_addresses()) == ["terraform_data.old"]
    assert_no_plaintext(store, version)


def test_move_and_restore_are_refused_when_destination_is_not_encrypted(store, encrypted_state):
    store.save(DATA, create_state(DATA, []))
    store.assert_rejected(MOVE, Reason.UNSAFE_MOVE, "plaintext")
    version = store.save(APP, encrypted_state)["VersionId"]
    store.save(APP, create_state(APP, [], lineage=json.loads(encrypted_state)["lineage"]))
    store.assert_rejected(
        create_rollback(restore={"stack": APP, "versionId": version}), Reason.UNSAFE_MOVE, "plaintext"
    )


@pytest.mark.parametrize(
    ("passphrase", "expected_text"),
    [(None, "passphraseRef"), ("wrong", "does not decrypt"), (f"{PASSPHRASE}\n", "line break")],
)
def test_apply_explains_error_when_passphrase_is_missing_or_wrong(store, passphrase, expected_text):
    store.secrets["STATESHIFT_PASSPHRASE"] = passphrase
    assert PASSPHRASE not in store.assert_rejected(RENAME, Reason.CANNOT_DECRYPT, expected_text).message


def encode_metadata(**fields):
    return b64encode(json.dumps(fields).encode()).decode()


@pytest.mark.parametrize(
    ("change", "reason", "expected_text"),
    [
        (
            {"meta": {"key_provider.aws_kms.main": encode_metadata(ciphertext_blob="AA==")}},
            Reason.UNSUPPORTED_STATE,
            "aws_kms",
        ),
        ({"encryption_version": "v1"}, Reason.UNSUPPORTED_STATE, "v1"),
        ({"encrypted_data": "AAAA"}, Reason.DAMAGED_STATE, "truncated"),
        (
            {"meta": {"team": encode_metadata(salt="AA==", iterations=10**12, hash_function="sha512", key_length=32)}},
            Reason.LIMIT_EXCEEDED,
            "iterations",
        ),
    ],
)
def test_apply_names_problem_when_envelope_is_unsupported_or_corrupt(
    store, encrypted_state, change, reason, expected_text
):
    store.save(APP, json.loads(encrypted_state) | change)
    store.assert_rejected(RENAME, reason, expected_text)
