"""The Pulumi CLI's integrity checks and secret format, implemented independently of the product."""

import json
import os
from base64 import b64decode, b64encode
from functools import cache
from hashlib import sha256

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.pbkdf2 import PBKDF2HMAC

SIGNATURE_KEY = "4dabf18193072939515e22adb298388d"
SECRET_SIGNATURE = "1b47061264138c4ac30d75fd1eb44270"
REFERENCE_SIGNATURE = "5cf8f73096256a8f31e491e813e4eb8e"
ROOT = "pulumi:pulumi:Stack"
FEATURES = {
    "refreshBeforeUpdate": "refreshBeforeUpdate",
    "viewOf": "views",
    "resourceHooks": "hooks",
    "taint": "taint",
    "replaceWith": "replaceWith",
    "extensionRef": "extensionParameterization",
    "snippetID": "snippets-prototype",
}


@cache
def derive_key(passphrase, salt):
    return PBKDF2HMAC(SHA256(), 32, b64decode(salt), 1_000_000).derive(passphrase.encode())


def encrypt(key, text):
    nonce = os.urandom(12)
    return ":".join(["v1", *(b64encode(part).decode() for part in (nonce, AESGCM(key).encrypt(nonce, text, None)))])


def decrypt(key, ciphertext):
    return AESGCM(key).decrypt(*map(b64decode, ciphertext.split(":")[1:]), None)


def decrypt_secrets(value, key):
    """Replace each secret with {"secret": its value}. `key` is None inside a secret, which is never encrypted twice."""
    if isinstance(value, list):
        return [decrypt_secrets(item, key) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get(SIGNATURE_KEY) == SECRET_SIGNATURE:
        assert ("ciphertext" in value) != ("plaintext" in value)
        text = value.get("plaintext") or (decrypt(key, value["ciphertext"]) if key else value["ciphertext"])
        return {"secret": decrypt_secrets(json.loads(text), None)}
    return {name: decrypt_secrets(item, key) for name, item in value.items()}


def list_referenced_urns(value):
    """Yield the URN of each resource reference in a decrypted `value`."""
    if isinstance(value, dict) and value.get(SIGNATURE_KEY) == REFERENCE_SIGNATURE:
        yield value["urn"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from list_referenced_urns(item)


def split_urn(urn):
    assert urn.startswith("urn:pulumi:"), urn
    stack, project, qualified_type, name = urn[len("urn:pulumi:") :].split("::", 3)
    return stack, project, qualified_type, name


def verify_checkpoint(document, project, stack):
    latest = document["checkpoint"].get("latest", {})
    manifest = latest.get("manifest", {})
    version = manifest.get("version", "")
    assert manifest.get("magic", "") == (sha256(version.encode()).hexdigest() if version else "")
    assert document["version"] == (4 if document.get("features") else 3)
    uuids = [snippet["uuid"] for snippet in latest.get("snippets", [])]
    assert all(uuids)
    assert len(set(uuids)) == len(uuids)

    resources = latest.get("resources", [])
    live_urns = [resource["urn"] for resource in resources if not resource.get("delete")]
    assert len(set(live_urns)) == len(live_urns), "a URN is repeated"
    seen_urns, providers = set(), set()
    for resource in resources:
        _verify_urn(resource, project, stack)
        _verify_links(resource, seen_urns, providers)
        seen_urns.add(resource["urn"])
        if resource["type"].startswith("pulumi:providers:"):
            providers.add(f"{resource['urn']}::{resource['id']}")
        assert resource.get("custom") or "id" not in resource
        assert "extensionRef" not in resource or resource["extensionRef"] in latest["extensions"]
        assert "viewOf" not in resource or resource["viewOf"] in live_urns
        assert {FEATURES[field] for field in FEATURES if resource.get(field)} <= set(document.get("features", []))


def plan_update(resources, declared_resources):
    """Return the protected URNs that an update would delete, all that it would delete, and the resulting entries.

    As in the engine's step generator, a registered resource keeps only its id, outputs and timestamps.
    """
    undeclared = {resource["urn"]: resource for resource in resources}
    result = []
    for declared in declared_resources:
        old = undeclared.pop(declared["urn"], {})
        result.append(declared | {name: old[name] for name in ("id", "outputs", "created", "modified") if name in old})
    return [urn for urn, resource in undeclared.items() if resource.get("protect")], list(undeclared), result


def _verify_urn(resource, project, stack):
    parent_type = split_urn(resource["parent"])[2] if "parent" in resource else ROOT
    qualified_type = resource["type"] if parent_type == ROOT else f"{parent_type}${resource['type']}"
    assert split_urn(resource["urn"])[:3] == (stack, project, qualified_type), resource["urn"]


def _verify_links(resource, seen_urns, providers):
    linked_urns = [resource[field] for field in ("parent", "deletedWith") if field in resource]
    linked_urns += resource.get("dependencies", []) + resource.get("replaceWith", [])
    for urns in resource.get("propertyDependencies", {}).values():
        linked_urns += urns or []
    assert set(linked_urns) <= seen_urns, f"{resource['urn']} needs {set(linked_urns) - seen_urns}"
    if "provider" in resource and not resource.get("pendingReplacement"):
        assert resource["provider"] in providers, f"{resource['urn']} has no provider"
