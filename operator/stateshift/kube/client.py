"""A Kubernetes API client that exchanges plain dictionaries. It imports neither kopf nor the generated models."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import msgspec
import yaml
from kubernetes import client, config
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from stateshift.api.kinds import KINDS
from stateshift.api.model import API_VERSION

KubeObject = dict[str, Any]

_COLLECTIONS = {name: (f"/apis/{API_VERSION}", kind.plural) for name, kind in KINDS.items()} | {
    "Secret": ("/api/v1", "secrets"),
    "ConfigMap": ("/api/v1", "configmaps"),
    "Event": ("/api/v1", "events"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
}
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubeError(Exception):
    """A failed request. The message is safe to print. `status` is the HTTP status, or 0 if there was no response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class ObjectKey(NamedTuple):
    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    @staticmethod
    def from_object(obj: Mapping[str, Any]) -> "ObjectKey":
        return ObjectKey(obj["kind"], obj["metadata"]["namespace"], obj["metadata"]["name"])


@dataclass(frozen=True)
class KubeClient:
    """A thread-safe client. Every method raises KubeError on failure, and none repeats a POST or a PATCH."""

    api_client: Any
    namespace: str
    """The namespace of the kubeconfig context, or of the pod."""
    timeout: float = 10.0

    @staticmethod
    def connect(kubeconfig: str | None = None, context: str | None = None) -> "KubeClient":
        """Use the kubeconfig if one exists, and otherwise the pod's ServiceAccount, as kubectl does."""
        configuration = client.Configuration()
        configuration.connection_pool_maxsize = 64
        configuration.retries = Retry(total=1, redirect=False)  # The server may have closed a pooled connection.
        paths = kubeconfig or os.environ.get("KUBECONFIG") or str(Path("~/.kube/config").expanduser())
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not any(map(os.path.isfile, paths.split(os.pathsep))):
                config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
                namespace = _POD_NAMESPACE_FILE.read_text().strip()
            else:
                config.load_kube_config(paths, context, configuration)  # type: ignore[no-untyped-call]
                contexts, current = config.list_kube_config_contexts(paths)  # type: ignore[no-untyped-call]
                selected_context = next((candidate for candidate in contexts if candidate["name"] == context), current)
                namespace = selected_context["context"].get("namespace") or "default"
        except (config.ConfigException, yaml.YAMLError, OSError, ValueError, TypeError) as error:
            cause = f" {error}" if isinstance(error, config.ConfigException) else ""  # Other errors may quote a token.
            raise KubeError(0, f"No cluster could be loaded from {paths}. Check KUBECONFIG.{cause}") from None
        api_client = client.ApiClient(configuration)
        api_client.user_agent = "stateshift"
        return KubeClient(api_client, namespace)

    def get(self, key: ObjectKey) -> KubeObject | None:
        try:
            return send_request(self.api_client, "GET", _build_path(*key), None, self.timeout)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    def list_objects(self, kind: str, namespace: str | None, page_size: int = 500) -> Iterator[KubeObject]:
        """List `namespace`, or all namespaces if it is None. Status 404 means that the CRD is not installed."""
        path, query = _build_path(kind, namespace), {"limit": str(page_size)}
        while True:
            page = send_request(self.api_client, "GET", f"{path}?{urlencode(query)}", None, self.timeout)
            yield from ({"kind": kind} | item for item in page["items"])
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def create(self, obj: KubeObject) -> KubeObject:
        path = _build_path(obj["kind"], obj["metadata"]["namespace"])
        return send_request(self.api_client, "POST", path, obj, self.timeout)

    def replace(self, obj: KubeObject, subresource: str = "") -> KubeObject:
        """Replace the object. Fail with status 409 unless `metadata.resourceVersion` of `obj` is current."""
        path = _build_path(*ObjectKey.from_object(obj), subresource)
        return send_request(self.api_client, "PUT", path, obj, self.timeout)

    def patch(self, key: ObjectKey, patch: KubeObject | list[KubeObject], subresource: str = "") -> KubeObject:
        """Apply `patch` as a JSON patch if it is a list, and otherwise as a merge patch."""
        content_type = f"application/{'json' if isinstance(patch, list) else 'merge'}-patch+json"
        return send_request(self.api_client, "PATCH", _build_path(*key, subresource), patch, self.timeout, content_type)

    def delete(self, key: ObjectKey) -> None:
        send_request(self.api_client, "DELETE", _build_path(*key), None, self.timeout)


def send_request(
    api_client: Any, method: str, path: str, body: object, timeout: float, content_type: str = "application/json"
) -> KubeObject:
    """Send one authenticated request with a `kubernetes.client.ApiClient`. Return the response, or raise KubeError."""
    headers = {"Accept": "application/json", "Content-Type": content_type}
    try:
        _, url, headers, *_ = api_client.param_serialize(
            method, path, header_params=headers, auth_settings=["BearerToken"]
        )
        body = msgspec.to_builtins(body)  # Encodes the bytes in a Secret as base64.
        response = api_client.call_api(method, url, headers, body, _request_timeout=(timeout, timeout))
        data = response.read()
        if response.status >= 300:
            raise KubeError(response.status, _format_error_response(response.status, data))
        return msgspec.json.decode(data, type=KubeObject)
    except (HTTPError, client.ApiException, config.ConfigException, msgspec.DecodeError) as error:
        reason = getattr(error, "reason", None)
        cause = type(reason if isinstance(reason, Exception) else error).__name__
        raise KubeError(0, f"The API server at {api_client.configuration.host} did not answer ({cause}).") from None


def _format_error_response(status: int, body: bytes) -> str:
    with suppress(msgspec.DecodeError, KeyError):
        return f"The API server answered {status}: {msgspec.json.decode(body, type=KubeObject)['message']}"
    return f"The API server answered {status}."


def _build_path(kind: str, namespace: str | None, name: str = "", subresource: str = "") -> str:
    api_root, plural = _COLLECTIONS[kind]
    segments = (*(("namespaces", namespace) if namespace else ()), plural, name, subresource)
    return "/".join((api_root, *(quote(segment, safe="") for segment in segments if segment)))
