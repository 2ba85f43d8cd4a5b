"""ministack on loopback: the only emulator with Cloud Control, whose resources it stores separately."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testenv.servers import AwsServer, find_free_port, start_process, wait_for_url


@contextmanager
def start_ministack(directory: Path) -> Iterator[AwsServer]:
    port, log_path = find_free_port(), directory / "ministack.log"
    env = {
        # By default ministack listens on every interface, and on two additional ports.
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "IOT_MTLS_ENABLED": "0",
        "SFTP_ENABLED": "0",
        "MINISTACK_ACCOUNT_ID": "123456789012",
        # ministack removes containers from any Docker daemon that it finds, so this socket does not exist.
        "DOCKER_HOST": f"unix://{directory}/no-docker.sock",
        "TMPDIR": str(directory),
    }
    with start_process([sys.executable, "-m", "ministack"], log_path, env) as process:
        wait_for_url(process, log_path, f"http://127.0.0.1:{port}/_ministack/health")
        yield AwsServer(f"http://127.0.0.1:{port}")
