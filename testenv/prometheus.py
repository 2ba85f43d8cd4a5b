"""A Prometheus on loopback that scrapes one target, five times a second."""

import json
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import yaml

from testenv.servers import find_free_port, start_process, wait_for_url


@dataclass(frozen=True)
class Prometheus:
    url: str

    def query(self, expression: str) -> list[dict[str, Any]]:
        return self._call_api(f"query?{urlencode({'query': expression})}")["result"]

    def list_firing_alerts(self) -> list[dict[str, Any]]:
        return [alert for alert in self._call_api("alerts")["alerts"] if alert["state"] == "firing"]

    def _call_api(self, path: str) -> Any:
        with urllib.request.urlopen(f"{self.url}/api/v1/{path}", timeout=10) as response:
            return json.load(response)["data"]


@contextmanager
def start_prometheus(
    directory: Path, target: str, labels: Mapping[str, str], rules: Mapping[str, Any]
) -> Iterator[Prometheus]:
    scrape_config = {
        "job_name": "target",
        "static_configs": [{"targets": [urlsplit(target).netloc], "labels": dict(labels)}],
    }
    intervals = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config = {"global": intervals, "rule_files": ["rules.yaml"], "scrape_configs": [scrape_config]}
    (directory / "rules.yaml").write_text(yaml.safe_dump(rules))
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address, log_path = f"127.0.0.1:{find_free_port()}", directory / "prometheus.log"
    options = f"--config.file={directory}/prometheus.yaml", f"--storage.tsdb.path={directory}/data"
    with start_process(["prometheus", f"--web.listen-address={address}", *options], log_path) as process:
        wait_for_url(process, log_path, f"http://{address}/-/ready")
        yield Prometheus(f"http://{address}")
