"""`operator`."""

import re
from typing import Any

import click
from click import IntRange, option

from stateshift.cli import options
from stateshift.cli.options import NAME_PATTERN, NAMESPACE_PATTERN
from stateshift.cli.terminal import ExitCode


class _PatternType(click.ParamType[str]):
    def __init__(self, name: str, pattern: str, description: str) -> None:
        self.name, self._pattern, self._description = name, pattern, description

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} is not {self._description}.", param, ctx)
        return str(value)


_namespace = _PatternType("namespace", NAMESPACE_PATTERN, "a namespace name")
_url = _PatternType("url", r"https?://\S+", "a URL that begins with http:// or https://")
_lease = _PatternType("[namespace/]name", f"({NAMESPACE_PATTERN}/)?{NAME_PATTERN}", "NAME or NAMESPACE/NAME")


@click.command("operator", context_settings={"show_default": True})
@option("-n", "--namespace", "namespace", type=_namespace, multiple=True, help="Watch this namespace; repeatable.")
@option("-A", "--all-namespaces", "all_namespaces", is_flag=True, help="Watch the whole cluster.")
@options.context
@option("--allow-endpoint", "endpoints", type=_url, multiple=True, help="Let stores use this endpoint; repeatable.")
@option(
    "--allow-secret-writes",
    "allow_secret_writes",
    type=_namespace,
    multiple=True,
    help="Let this namespace's stores keep Terraform state in Secrets; repeatable.",
)
@option(
    "--lend-identity",
    "lend_identity",
    metavar="NAMESPACE=s3://BUCKET[/PREFIX]|NAMESPACE=ROLE_ARN",
    multiple=True,
    help="Let this namespace's stores use the operator's AWS identity for that location or role; repeatable.",
)
@option("--leader-elect", "leader_elect", is_flag=True, help="Reconcile only while holding the Lease.")
@option("--lease", "lease", type=_lease, default="stateshift", help="The Lease for leader election.")
@option("--lease-seconds", "lease_seconds", type=IntRange(2, 600), default=10, help="The Lease duration.")
@option("--metrics-port", "metrics_port", type=IntRange(1, 65535), help="Serve /metrics, /healthz and /readyz.")
@option("--metrics-address", "metrics_address", metavar="IP", help="Bind address.  [default: 127.0.0.1; in a pod, all]")
@option("--sweep-seconds", "sweep_seconds", type=click.FloatRange(0.1, 86400), default=300, help="Store check period.")
@option("--state-memory", "state_memory", type=IntRange(1), default=48, help="MiB of state to read at once.")
@option("--log-level", "log_level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def run_operator(**flags: Any) -> ExitCode:
    """Run the controller, in a pod or with a kubeconfig.

    By default, watches the namespace of the pod or the context. On SIGTERM, finishes the writes in flight.
    """
    if flags["all_namespaces"] and flags["namespace"]:
        raise click.UsageError("Pass --namespace or --all-namespaces, not both.")
    from stateshift.controller.context import ControllerOptions
    from stateshift.controller.manager import ManagerOptions, StartupError, get_default_probe_address, run_manager
    from stateshift.controller.reference_resolver import IdentityGrant, Permissions

    try:
        grants = [IdentityGrant.parse(text) for text in flags["lend_identity"]]
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--lend-identity") from None
    permissions = Permissions(flags["endpoints"], flags["allow_secret_writes"], grants)
    address = flags["metrics_address"] or get_default_probe_address()
    manager_options = ManagerOptions(
        controller_options=ControllerOptions(permissions, flags["sweep_seconds"], flags["state_memory"] * 2**20),
        namespaces=None if flags["all_namespaces"] else sorted(set(flags["namespace"])),
        context=flags["context"],
        listen_address=(address, flags["metrics_port"]) if flags["metrics_port"] else None,
        lease_name=flags["lease"] if flags["leader_elect"] else None,
        lease_seconds=flags["lease_seconds"],
        log_level=flags["log_level"],
    )
    try:
        return ExitCode.SUCCESS if run_manager(manager_options) else ExitCode.FAILURE
    except StartupError as error:
        raise click.ClickException(str(error)) from None
