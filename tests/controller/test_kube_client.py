from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import yaml

from stateshift.kube.client import KubeClient, KubeError, ObjectKey


def test_get_sends_token_and_raises_when_server_redirects(tmp_path):
    requests = []

    class RedirectHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers["Authorization"], self.headers["User-Agent"]))
            self.send_response(307)
            self.send_header("Location", "/redirected")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), RedirectHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "test", "user": {"token": "sample-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (tmp_path / "config").write_text(yaml.safe_dump(kubeconfig))
        with pytest.raises(KubeError) as error:
            KubeClient.connect(str(tmp_path / "config")).get(ObjectKey("Secret", "shop", "aws"))
        server.shutdown()

    assert error.value.status == 307
    assert requests == [("/api/v1/namespaces/shop/secrets/aws", "Bearer sample-token", "stateshift")]
