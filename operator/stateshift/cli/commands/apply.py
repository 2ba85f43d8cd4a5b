"""`plan`, `apply` and `status`, which take a batch of manifests."""

from typing import Any

import click

from stateshift.cli import options
from stateshift.cli.clients import create_batch, create_client
from stateshift.cli.options import RunName
from stateshift.cli.terminal import ExitCode


@click.command("plan", cls=options.ManifestCommand)
@options.add_batch_options
def plan_manifests(**option_values: Any) -> ExitCode:
    """Show what manifests would change.

    Writes nothing and takes no lock. Exit code 0 means that each manifest can run or has been applied.
    """
    return create_batch(option_values).plan_all()


@click.command("apply", cls=options.ManifestCommand)
@options.add_batch_options
@options.auto_approve
@options.timeout
def apply_manifests(**option_values: Any) -> ExitCode:
    """Run manifests without an operator.

    A manifest runs once. Applying it again resumes the run or reports its result. A plan that needs
    approval is shown with a prompt; without a terminal, --yes is required.
    """
    return create_batch(option_values).apply_all()


@click.command("status", cls=options.StoreCommand)
@options.optional_run_name
@options.add_client_options
@options.timeout
def show_status(run_name: RunName | None, **option_values: Any) -> ExitCode:
    """Follow a run, or report whether manifests have run.

    With only NAME, follows that resource until the operator has finished. With -f, reads the store once.
    Exit code 0 means that the new code is safe to deploy.
    """
    if run_name:
        return create_client(option_values, run_name).show_status(run_name)
    if not option_values["files"]:
        raise click.UsageError("Pass the NAME of a resource in the cluster, or manifests with -f.")
    return create_batch(option_values).show_status()
