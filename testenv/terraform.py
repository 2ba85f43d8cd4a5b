"""The real `terraform` and `tofu`, run offline against the servers on loopback."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from testenv.servers import ACCESS_KEY, REGION, SECRET_KEY, AwsServer, Cluster, start_process

BINARIES = ("terraform", "tofu")


def list_providers() -> dict[str, Path]:
    """Return the installed providers' directories by type. Their source address is `example.com/hashicorp/TYPE`."""
    prefix = Path(shutil.which("terraform") or "").parent.parent
    return {directory.name: directory for directory in prefix.glob("plugins/*/hashicorp/*")}


def render_s3_backend(
    server: AwsServer, bucket: str, key: str, *, dynamodb: AwsServer | None = None, **settings: object
) -> str:
    """Render a backend that uses the lock file unless `settings` override it. `dynamodb` serves `dynamodb_table`."""
    checks = ("credentials_validation", "requesting_account_id", "metadata_api_check", "region_validation")
    return _render_backend(
        "s3",
        {"bucket": bucket, "key": key, "region": REGION, "use_path_style": True, "use_lockfile": True}
        | {"endpoints": {"s3": server.url, "dynamodb": (dynamodb or server).url}}
        | {f"skip_{check}": True for check in checks}
        | settings,
    )


def render_kubernetes_backend(cluster: Cluster, namespace: str, suffix: str, **settings: object) -> str:
    return _render_backend(
        "kubernetes",
        {"config_path": str(cluster.kubeconfig), "namespace": namespace, "secret_suffix": suffix} | settings,
    )


def _render_backend(kind: str, settings: Mapping[str, object]) -> str:
    lines = "".join(f"    {name} = {json.dumps(value)}\n" for name, value in settings.items())
    return f'terraform {{\n  backend "{kind}" {{\n{lines}  }}\n}}\n'


class TerraformProject:
    """A root module in `directory`. Without `backend`, its state is the local `terraform.tfstate`."""

    def __init__(self, directory: Path, binary: str = "terraform", backend: str = "") -> None:
        self.directory = directory
        self.binary = binary
        mirror = directory / ".mirror"
        mirror.mkdir(parents=True, exist_ok=True)
        for provider_type, provider_directory in list_providers().items():
            target = mirror / "example.com" / "hashicorp" / provider_type
            if not target.exists():
                shutil.copytree(provider_directory, target, copy_function=os.symlink)
        # With no `direct` block, `init` contacts no registry.
        self.write(f'provider_installation {{\n  filesystem_mirror {{ path = "{mirror}" }}\n}}\n', ".tfrc")
        if backend:
            self.write(backend, "backend.tf")
        self.env = {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "CHECKPOINT_DISABLE": "1",
            "TF_CLI_CONFIG_FILE": str(directory / ".tfrc"),
            "TF_IN_AUTOMATION": "1",
            "TF_INPUT": "0",
        }

    def write(self, code: str, name: str = "main.tf") -> "TerraformProject":
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(code)
        return self

    def run(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self._build_command(arguments),
            env={**os.environ, **self.env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if check and result.returncode:
            raise RuntimeError(f"{self.binary} {' '.join(arguments)} failed:\n{result.stdout}{result.stderr}")
        return result

    @contextmanager
    def start_command(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Run a command in the background, with its output in `started.log`."""
        with start_process(self._build_command(arguments), self.directory / "started.log", self.env) as process:
            yield process

    def init(self) -> "TerraformProject":
        self.run("init")
        return self

    def apply(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.run("apply", "-auto-approve", *arguments, check=check)

    def require_clean_plan(self) -> str:
        """Return the output of `plan`. Raise RuntimeError if the plan has changes."""
        return self.run("plan", "-detailed-exitcode").stdout

    def _build_command(self, arguments: tuple[str, ...]) -> list[str]:
        subcommand_length = 2 if arguments[0] in ("state", "workspace") else 1
        return [
            self.binary,
            f"-chdir={self.directory}",
            *arguments[:subcommand_length],
            "-no-color",
            *arguments[subcommand_length:],
        ]
