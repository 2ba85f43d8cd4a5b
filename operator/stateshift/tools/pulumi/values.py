"""Property values, and the rewriting of the URNs in a resource's links, values and secrets.

Secrets and resource references are JSON objects that carry a signature.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from stateshift.core import json_codec
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject, NestingLimitError
from stateshift.tools.pulumi.resource import Resource, merge_fields
from stateshift.tools.pulumi.secrets import SecretsManager
from stateshift.tools.pulumi.urns import split_provider_reference

SIGNATURE_KEY = "4dabf18193072939515e22adb298388d"
SECRET_SIGNATURE = "1b47061264138c4ac30d75fd1eb44270"
REFERENCE_SIGNATURE = "5cf8f73096256a8f31e491e813e4eb8e"
BYTE_STRING_SIGNATURE = "803fd3297a5875dc03ca845dda5d2a98"

_VALUE_FIELDS = ("inputs", "outputs", "replacementTrigger")
_CIPHERTEXT = re.compile(rb'"ciphertext"\s*:\s*("v1:[^"]*")')

_Visitor = Callable[[JsonObject], Any]


def contains_text(encoded: bytes | msgspec.Raw, text: str) -> bool:
    return text.encode() in bytes(encoded)


def normalize_value(value: Any, secrets: SecretsManager, location: str, visit_reference: _Visitor = dict) -> Any:
    """Return `value` in a comparable form. Decrypts its secrets if there is a key, because each encryption differs."""

    def decrypt_secret(secret: JsonObject) -> Any:
        if secret.get("ciphertext") and secrets.missing_key_reason:
            return secret
        content = json_codec.decode_json_losslessly(_read_secret(secret, secrets), location)
        return {SECRET_SIGNATURE: _transform_value(content, location, visit_reference, dict)}

    return _transform_value(value, location, visit_reference, decrypt_secret)


@dataclass(frozen=True)
class ResourceRewriter:
    """Rewrites the URNs that a resource mentions, and re-encrypts its secrets if the two secrets providers differ."""

    map_link: Callable[[str], str | None]
    """Returns a link's new URN. None removes a dependency, and leaves a parent or provider to the caller."""
    reference_fields: Mapping[str, JsonObject]
    """By old URN, the fields to change in each resource reference to that URN."""
    source_secrets: SecretsManager
    destination_secrets: SecretsManager

    def rewrite_resource(self, resource: Resource) -> Resource:
        """Return `resource` itself if no field changes."""
        has_changed_link = any(self.map_link(urn) != urn for urn in resource.list_links())
        fields = self._rewrite_links(resource) if has_changed_link else {}
        if self._may_change_values(resource):
            document, rewrite_secret = resource.decode_document(), partial(self._rewrite_secret, resource.urn)
            for name in document.keys() & _VALUE_FIELDS:
                value = _transform_value(document[name], resource.urn, self._rewrite_reference, rewrite_secret)
                if value != document[name]:
                    fields[name] = value
        return resource.with_fields(fields) if fields else resource

    def _rewrite_links(self, resource: Resource) -> JsonObject:
        own_urn = self.map_link(resource.urn)
        fields: JsonObject = {}

        def map_dependencies(urns: Iterable[str]) -> list[str]:
            return [urn for urn in dict.fromkeys(map(self.map_link, urns)) if urn and urn != own_urn]

        for name, urn in (("parent", resource.parent), ("viewOf", resource.view_of)):
            if urn:
                fields[name] = self.map_link(urn) or urn
        if resource.provider:
            urn, provider_id = split_provider_reference(resource.provider)
            fields["provider"] = f"{self.map_link(urn) or urn}::{provider_id}"
        if resource.deleted_with:
            fields["deletedWith"] = next(iter(map_dependencies([resource.deleted_with])), None)
        for name, urns in (("dependencies", resource.dependencies), ("replaceWith", resource.replace_with)):
            if urns:
                fields[name] = map_dependencies(urns) or None
        if by_input := resource.property_dependencies:
            fields["propertyDependencies"] = {name: urns and map_dependencies(urns) for name, urns in by_input.items()}
        return fields

    @property
    def _changes_key(self) -> bool:
        return self.source_secrets.provider != self.destination_secrets.provider

    def _may_change_values(self, resource: Resource) -> bool:
        """Decide from the raw bytes, so that most resources are never parsed."""
        if not (self.reference_fields or self._changes_key) or not contains_text(resource.raw, SIGNATURE_KEY):
            return False
        if self._changes_key or contains_text(resource.raw, REFERENCE_SIGNATURE):
            return True
        ciphertexts = [
            json_codec.decode_json(quoted_text, str, resource.urn) for quoted_text in _CIPHERTEXT.findall(resource.raw)
        ]
        if not ciphertexts or self.source_secrets.missing_key_reason:
            return False
        try:
            return any(contains_text(self.source_secrets.decrypt(text), REFERENCE_SIGNATURE) for text in ciphertexts)
        except TerminalError:  # A corrupt secret, or a plain property named `ciphertext`. Parsing distinguishes them.
            return True

    def _rewrite_reference(self, reference: JsonObject) -> JsonObject:
        return merge_fields(reference, self.reference_fields.get(reference["urn"], {}))

    def _rewrite_secret(self, urn: str, secret: JsonObject) -> JsonObject:
        is_encrypted = _get_content_field(secret) == "ciphertext"
        if is_encrypted and not self._changes_key and self.source_secrets.missing_key_reason:
            return secret
        plaintext = _read_secret(secret, self.source_secrets)
        rewritten = self._rewrite_plaintext(urn, plaintext)
        if self._changes_key or (is_encrypted and rewritten != plaintext):
            return merge_fields(secret, {"plaintext": None, "ciphertext": self.destination_secrets.encrypt(rewritten)})
        return secret if is_encrypted else secret | {"plaintext": rewritten.decode()}

    def _rewrite_plaintext(self, urn: str, plaintext: bytes) -> bytes:
        def rewrite_nested_secret(secret: JsonObject) -> JsonObject:
            field = _get_content_field(secret)  # A nested secret is not encrypted again, even in `ciphertext`.
            return secret | {field: self._rewrite_plaintext(urn, secret[field].encode()).decode()}

        if not contains_text(plaintext, REFERENCE_SIGNATURE):
            return plaintext
        value = json_codec.decode_json_losslessly(plaintext, f"A secret of {urn}")
        rewritten = _transform_value(value, urn, self._rewrite_reference, rewrite_nested_secret)
        return plaintext if rewritten == value else msgspec.json.encode(rewritten)


def _transform_value(value: Any, location: str, visit_reference: _Visitor, visit_secret: _Visitor) -> Any:
    """Return a copy of `value` with each resource reference and secret replaced. Does not descend into a secret."""

    def visit_node(node: Any) -> Any:
        if isinstance(node, list):
            return [visit_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node.get(SIGNATURE_KEY) == REFERENCE_SIGNATURE and isinstance(node.get("urn"), str):
            return visit_reference(node)
        if node.get(SIGNATURE_KEY) == SECRET_SIGNATURE:
            if not isinstance(node.get(_get_content_field(node)), str):
                raise CorruptStateError(location, "one of its secrets has neither `ciphertext` nor `plaintext`")
            return visit_secret(node)
        return {name: visit_node(item) for name, item in node.items()}

    try:
        return visit_node(value)
    except RecursionError:
        raise NestingLimitError(location) from None


def _get_content_field(secret: JsonObject) -> str:
    return "ciphertext" if secret.get("ciphertext") else "plaintext"


def _read_secret(secret: JsonObject, secrets: SecretsManager) -> bytes:
    return secrets.decrypt(secret["ciphertext"]) if secret.get("ciphertext") else str(secret["plaintext"]).encode()
