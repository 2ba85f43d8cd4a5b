import socket
from urllib.request import urlopen

import pytest
from prometheus_client import CollectorRegistry

from stateshift.controller import manager
from testenv.servers import find_free_port


@pytest.mark.parametrize(
    ("in_pod", "has_ipv6", "address"), [(False, True, "127.0.0.1"), (True, True, "::"), (True, False, "0.0.0.0")]
)
def test_default_probe_address_is_wildcard_only_when_in_pod(monkeypatch, in_pod, has_ipv6, address):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: has_ipv6)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert manager.get_default_probe_address() == address


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_serve_probes_accepts_ipv4_when_socket_is_ipv6():
    port = find_free_port()
    manager.serve_probes("::ffff:127.0.0.1", port, CollectorRegistry(), lambda: True)
    with urlopen(f"http://127.0.0.1:{port}/readyz", timeout=30) as response:
        assert response.status == 200
