"""A Pulumi checkpoint. A resource that no edit changes keeps the bytes that were read.

Version 4 is version 3 with a list of the features that a reader must support.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

import msgspec

from stateshift.api.reasons import Reason
from stateshift.core import compression, json_codec
from stateshift.core.changes import DestroyGuard, ResourceIdentity
from stateshift.core.errors import TerminalError
from stateshift.core.json_codec import CorruptStateError, JsonObject, RawFields
from stateshift.core.state_format import State
from stateshift.core.storage import Blob, StorageProvider
from stateshift.core.text import format_list
from stateshift.tools.pulumi.resource import Resource, merge_fields
from stateshift.tools.pulumi.secrets import SecretsManager
from stateshift.tools.pulumi.urns import ROOT_TYPE, Urn, is_urn
from stateshift.tools.pulumi.values import BYTE_STRING_SIGNATURE, SECRET_SIGNATURE, contains_text, normalize_value

T = TypeVar("T")

_INDENT = re.compile(rb"\s*\{\r?\n([ \t]+)")
_FEATURE_PREDICATES: Mapping[str, Callable[[Resource], object]] = {
    "byteString": lambda resource: contains_text(resource.raw, BYTE_STRING_SIGNATURE),
    "extensionParameterization": lambda resource: resource.extension_ref,
    "hooks": lambda resource: resource.resource_hooks,
    "refreshBeforeUpdate": lambda resource: resource.refresh_before_update,
    "replaceWith": lambda resource: resource.replace_with,
    "snippets-prototype": lambda resource: resource.snippet_id,
    "taint": lambda resource: resource.taint,
    "views": lambda resource: resource.view_of,
}


class Snippet(msgspec.Struct):
    uuid: str = ""
    references: dict[str, str] | None = None


class PendingOperation(msgspec.Struct):
    resource: Resource
    type: str = ""


@dataclass(frozen=True)
class Checkpoint(State):
    stack_name: str
    location: str
    secrets: SecretsManager
    blob: Blob | None = None
    envelope: RawFields = field(default_factory=dict, repr=False)
    """The top-level object: `version`, `features`, `checkpoint` and unknown fields."""
    body: RawFields = field(default_factory=dict, repr=False)
    """The `checkpoint` object: `stack`, `latest` and unknown fields."""
    deployment: RawFields = field(default_factory=dict, repr=False)
    """The `latest` object. Its `resources` is stale, and only preserves the order of the fields."""
    resources: Sequence[Resource] = field(default=(), repr=False)
    indent: int = 0

    @staticmethod
    def parse(stack_name: str, blob: Blob, location: str, storage: StorageProvider) -> "Checkpoint":
        text = compression.decompress(blob.body, location).removeprefix(BOM_UTF8)
        envelope = json_codec.decode_json(text, RawFields, location)
        _require_supported_version(envelope, location)
        if "checkpoint" not in envelope:
            export_hint = " (it is the output of `pulumi stack export`)" if "deployment" in envelope else ""
            raise CorruptStateError(location, f"it has no `checkpoint`{export_hint}")
        body = json_codec.decode_json(envelope["checkpoint"], RawFields, location)
        deployment = json_codec.decode_optional_field(body, "latest", RawFields, location) or {}
        resources = json_codec.decode_optional_field(deployment, "resources", list[Resource], location) or []
        raw_resources = json_codec.decode_optional_field(deployment, "resources", list[msgspec.Raw], location) or []
        for resource, raw in zip(resources, raw_resources, strict=True):
            resource.raw = raw
        secrets_provider = json_codec.decode_optional_field(deployment, "secrets_providers", JsonObject, location)
        secrets = SecretsManager(stack_name, secrets_provider, storage)
        indent = min(len(match[1]), 8) if (match := _INDENT.match(text)) else 0
        return Checkpoint(stack_name, location, secrets, blob, envelope, body, deployment, resources, indent)

    @property
    def version(self) -> str | None:
        return self.blob.content_version if self.blob else None

    def list_addresses(self) -> Iterable[str]:
        return self.live_resources

    def get_identity(self, address: str) -> ResourceIdentity | None:
        return self.live_resources[address].identity if address in self.live_resources else None

    def get_fingerprint(self, address: str) -> object | None:
        """Use more than the id: every random password has the id `none`, and a name recurs in each region.

        An external resource (`Bucket.get`) is never a duplicate of the resource that manages the cloud object.
        """
        resource = self.live_resources[address]
        document = resource.decode_document()
        outputs, is_managed = document.get("outputs"), not resource.external
        if resource.custom and isinstance(outputs, dict) and isinstance(outputs.get("arn"), str) and outputs["arn"]:
            return is_managed, outputs["arn"]
        if not (resource.custom or resource.created):
            return None
        provider = self.live_resources.get(resource.provider_urn or "")
        provider_inputs = provider and provider.decode_document().get("inputs")
        values = [resource.created, document.get("inputs"), outputs, provider_inputs]
        return is_managed, normalize_value(values, self.secrets, address, lambda reference: reference.get("id"))

    def is_distinctive(self, identity: ResourceIdentity) -> bool:
        return identity.id not in (None, "none")

    def may_have_guard(self, address: str) -> bool:
        return address in self.live_resources and self.live_resources[address].guard_fingerprint is not None

    def has_guard(self, address: str, guard: DestroyGuard) -> bool:
        return address in self.live_resources and self.live_resources[address].has_guard(guard)

    @cached_property
    def live_resources(self) -> Mapping[str, Resource]:
        """The resources that do not await deletion, by URN, parents first."""
        return {resource.urn: resource for resource in self.resources if not resource.delete}

    @cached_property
    def pending_deletes(self) -> Sequence[Resource]:
        return [resource for resource in self.resources if resource.delete]

    @cached_property
    def root_urn(self) -> Urn:
        """The URN that the root stack resource has, or would have."""
        for resource in self.resources:
            if resource.is_root and not resource.delete:
                return Urn.parse(resource.urn)
        project, _, stack = self.stack_name.rpartition("/")
        if not (project := project or self.project):
            raise TerminalError(
                Reason.STACK_NOT_FOUND,
                f"{self.stack_name} is empty, and the legacy layout does not record its project. "
                "Run `pulumi up` on it once, even with an empty program.",
            )
        return Urn(stack, project, ROOT_TYPE, f"{project}-{stack}")

    @property
    def project(self) -> str:
        """The project in the first URN, or empty if there is no URN."""
        return next((Urn.parse(resource.urn).project for resource in self.resources if is_urn(resource.urn)), "")

    @property
    def features(self) -> list[str]:
        return json_codec.decode_optional_field(self.envelope, "features", list[str], self.location) or []

    @property
    def manifest(self) -> JsonObject:
        return self._decode_section("manifest", JsonObject) or {}

    @property
    def snippets(self) -> Sequence[Snippet]:
        return self._decode_section("snippets", list[Snippet]) or ()

    @property
    def extensions(self) -> RawFields:
        return self._decode_section("extensions", RawFields) or {}

    @property
    def pending_operations(self) -> Sequence[PendingOperation]:
        return self._decode_section("pending_operations", list[PendingOperation]) or ()

    def _decode_section(self, name: str, section_type: type[T]) -> T | None:
        return json_codec.decode_optional_field(self.deployment, name, section_type, self.location)

    def with_sections(self, sections: Mapping[str, object]) -> "Checkpoint":
        """Return a copy with `sections` set in the deployment. A value of None removes its section."""
        fields = {name: None if value is None else json_codec.encode_raw(value) for name, value in sections.items()}
        return replace(self, deployment=merge_fields(self.deployment, fields))

    def with_features(self, features: Collection[str]) -> "Checkpoint":
        version, encoded_features = (4, json_codec.encode_raw(sorted(features))) if features else (3, None)
        fields = {"version": json_codec.encode_raw(version), "features": encoded_features}
        return replace(self, envelope=merge_fields(self.envelope, fields))

    def with_new_timestamp(self) -> "Checkpoint":
        """Return a copy with a new `manifest.time`, so that its bytes differ from those of every stored version."""
        manifest = self.manifest or {"magic": "", "version": ""}
        return self.with_sections({"manifest": manifest | {"time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"}})

    def with_renamed_snippet_references(self, new_urns: Mapping[str, str]) -> "Checkpoint":
        if not any(urn in new_urns for snippet in self.snippets for urn in (snippet.references or {}).values()):
            return self
        snippets = json_codec.decode_json_losslessly(self.deployment["snippets"], self.location)
        for snippet in snippets:
            if references := snippet.get("references"):
                snippet["references"] = {name: new_urns.get(urn, urn) for name, urn in references.items()}
        return self.with_sections({"snippets": snippets})

    def list_secret_warnings(self) -> tuple[str, ...]:
        """Return a warning if there are encrypted secrets but no key with which to search them for references."""
        with_secrets = (resource.raw for resource in self.resources if contains_text(resource.raw, SECRET_SIGNATURE))
        if not (any(contains_text(raw, '"ciphertext"') for raw in with_secrets) and self.secrets.missing_key_reason):
            return ()
        return (
            f"The secrets of {self.stack_name} were not decrypted, so a resource reference inside a secret keeps its "
            f"old URN. {self.secrets.missing_key_reason}",
        )

    def encode_json(self) -> bytes:
        latest = merge_fields(self.deployment, {"resources": [resource.raw for resource in self.resources] or None})
        return msgspec.json.encode(self.envelope | {"checkpoint": self.body | ({"latest": latest} if latest else {})})

    def encode(self) -> bytes:
        """Return the bytes to store, with the indentation and the compression of the stored object."""
        text = msgspec.json.format(self.encode_json(), indent=self.indent) if self.indent else self.encode_json()
        return compression.compress(text, compression.detect_codec(self.blob.body) if self.blob else None)


def list_required_features(resources: Collection[Resource], source_features: Collection[str]) -> set[str]:
    """Return the features that `resources` use. A secret may hide a byte string if `source_features` allows one."""
    features = {name for name, uses_feature in _FEATURE_PREDICATES.items() if any(map(uses_feature, resources))}
    if "byteString" in source_features and any(contains_text(resource.raw, SECRET_SIGNATURE) for resource in resources):
        features.add("byteString")
    return features


def _require_supported_version(envelope: RawFields, location: str) -> None:
    version = json_codec.decode_json(envelope.get("version", b"0"), int, f"`version` of {location}")
    if version < 3:
        problem = f"is a version {version} checkpoint. Run `pulumi refresh` with a current CLI, which upgrades it"
    elif version > 4:
        problem = f"is a version {version} checkpoint, and this release supports 3 and 4. Upgrade stateshift"
    else:
        features = json_codec.decode_optional_field(envelope, "features", list[str], location) or ()
        if not (unsupported := [f"{name!r:.80}" for name in features if name not in _FEATURE_PREDICATES]):
            return
        problem = f"needs features that this release does not support: {format_list(unsupported)}. Upgrade stateshift"
    raise TerminalError(Reason.UNSUPPORTED_STATE, f"{location} {problem}.")
