"""The Secrets or the Leases of one namespace."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import quote, urlencode

from stateshift.api.reasons import Reason
from stateshift.core.errors import ConflictError, RetryableError, RunError, TerminalError
from stateshift.core.json_codec import JsonObject
from stateshift.kube.client import KubeError, send_request

_API_PATHS = {"Secret": "/api/v1", "Lease": "/apis/coordination.k8s.io/v1"}
_TIMEOUT_SECONDS = 30.0


class NamespacedResourceClient:
    def __init__(self, api_client: Any, namespace: str, kind: Literal["Secret", "Lease"]) -> None:
        self._api_client = api_client
        self._namespace = namespace
        self._kind = kind
        self._path = f"{_API_PATHS[kind]}/namespaces/{quote(namespace, safe='')}/{kind.lower()}s"

    def get_uri(self, name: str) -> str:
        return f"{self._kind} {self._namespace}/{name}"

    def get(self, name: str) -> JsonObject | None:
        try:
            return self._send_request("GET", name)
        except ConflictError:
            return None

    def list_by_labels(self, labels: Mapping[str, str]) -> list[JsonObject]:
        query = urlencode({"labelSelector": ",".join(f"{name}={value}" for name, value in labels.items())})
        return list(self._send_request("GET", "*", path_suffix=f"?{query}")["items"])

    def create(self, resource: JsonObject) -> JsonObject:
        return self._send_request("POST", resource["metadata"]["name"], resource, path_suffix="")

    def replace(self, resource: JsonObject) -> JsonObject:
        return self._send_request("PUT", resource["metadata"]["name"], resource)

    def delete(self, resource: JsonObject) -> None:
        metadata = resource["metadata"]
        preconditions = {key: metadata[key] for key in ("uid", "resourceVersion")}
        try:
            self._send_request("DELETE", metadata["name"], {"preconditions": preconditions})
        except ConflictError:
            if self.get(metadata["name"]):
                raise

    def _send_request(
        self, method: str, name: str, body: JsonObject | None = None, path_suffix: str | None = None
    ) -> JsonObject:
        path = self._path + (f"/{quote(name, safe='')}" if path_suffix is None else path_suffix)
        try:
            return send_request(self._api_client, method, path, body, _TIMEOUT_SECONDS)
        except KubeError as error:
            raise self._to_run_error(method, self.get_uri(name), error) from None

    def _to_run_error(self, method: str, uri: str, error: KubeError) -> RunError:
        """Report the status only, because an admission webhook's message can quote the request."""
        if error.status == 404 and method == "POST":
            return TerminalError(Reason.STORAGE_REFUSED, f"The namespace {self._namespace} does not exist. Check -n.")
        if error.status in (404, 409):
            return ConflictError(uri)
        if error.is_transient:
            cause = f"The API server answered {error.status}." if error.status else str(error)
            return RetryableError(Reason.STORAGE_UNAVAILABLE, f"{uri} is unavailable. It will be retried. {cause}")
        if error.status in (401, 403):
            return TerminalError(
                Reason.ACCESS_DENIED,
                f"{method} on {uri} was denied ({error.status}). Check RBAC and the namespace's quota.",
            )
        return TerminalError(
            Reason.STORAGE_REFUSED,
            f"{method} on {uri} was refused ({error.status}). Check `kubernetes.labels` and admission policies.",
        )
