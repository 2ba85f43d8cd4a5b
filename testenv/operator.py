"""`stateshift operator` as a process that can be signalled, scraped and restarted."""

import json
import signal
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from testenv.servers import find_free_port, start_process, wait_for_url


class OperatorProcess:
    """As a context manager, it starts the process on entry and kills it on exit."""

    def __init__(self, directory: Path, kubeconfig: Path, *flags: str) -> None:
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = directory / f"operator-{port}.log"
        self._command = [sys.executable, "-m", "stateshift", "operator", f"--metrics-port={port}", *flags]
        self._kubeconfig = kubeconfig
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> Self:
        """Start the process and wait until it is ready. A restart appends to the same log."""
        env = {"KUBECONFIG": str(self._kubeconfig)}
        self.process = self._exit_stack.enter_context(start_process(self._command, self.log, env))
        wait_for_url(self.process, self.log, f"{self.url}/readyz")
        return self

    def kill(self) -> None:
        self._exit_stack.close()

    def terminate(self) -> None:
        self.process.send_signal(signal.SIGTERM)

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path, timeout=10) as response:
            return response.read().decode()

    def get_metric(self, name: str, **labels: str) -> float:
        """Return the sum of the series of metric `name` that have `labels`."""
        samples = (
            sample for family in text_string_to_metric_families(self.get("/metrics")) for sample in family.samples
        )
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def read_log_lines(self) -> list[dict[str, Any]]:
        """Parse the log. Every complete line must be JSON."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]
