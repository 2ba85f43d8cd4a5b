"""The commands that approve, reverse or recover a run, or revert a failed deploy."""

from typing import Any

import click

from stateshift.cli import options
from stateshift.cli.clients import create_client
from stateshift.cli.options import RunName
from stateshift.cli.terminal import ExitCode


@click.command("approve", cls=options.StoreCommand)
@options.run_name
@options.add_client_options
@options.auto_approve
@options.timeout
def approve_run(run_name: RunName, **option_values: Any) -> ExitCode:
    """Review and approve a pending plan.

    Only the plan that is shown can run. Without a terminal, --yes is required.
    """
    return create_client(option_values, run_name).approve_run(run_name)


@click.command("undo", cls=options.StoreCommand)
@options.run_name
@options.add_client_options
@options.auto_approve
@options.timeout
def undo_run(run_name: RunName, **option_values: Any) -> ExitCode:
    """Reverse a run, keeping later deploys.

    Creates a StateRollback with a generated name, shows its plan and prompts for approval. The run's
    resource need not exist. Without a terminal, --yes is required.
    """
    return create_client(option_values, run_name).undo_run(run_name)


@click.command("rollback", cls=options.StoreCommand)
@click.argument("stack", required=False)
@click.option("--orphan", "orphan", multiple=True, metavar="ID", help="Do not change this resource in AWS; repeatable.")
@click.option("--revert-failed", "revert_failed", is_flag=True, help="Also revert the operations that were in flight.")
@click.option(
    "--skip-final-snapshot", "skip_snapshot", is_flag=True, help="Skip the snapshot that DeletionPolicy requires."
)
@options.add_client_options
@options.auto_approve
@options.timeout
def revert_failed_deploy(
    stack: str | None, orphan: tuple[str, ...], revert_failed: bool, skip_snapshot: bool, **option_values: Any
) -> ExitCode:
    """Revert a failed cdkd deploy in AWS.

    This changes and deletes resources. Creates a StateRollback with a generated name, shows its plan and
    prompts for approval. STACK defaults to the only stack that has a rollback journal. Exit code 2 means that
    some operations failed; run the command again to retry them.
    """
    fields = {"orphan": orphan, "revertFailed": revert_failed, "skipFinalSnapshot": skip_snapshot}
    set_fields = {name: value for name, value in fields.items() if value}
    return create_client(option_values).revert_failed_deploy(stack, set_fields)


@click.command("resume", cls=options.StoreCommand)
@options.run_name
@options.add_client_options
@options.timeout
def resume_run(run_name: RunName, **option_values: Any) -> ExitCode:
    """Finish an open run from its record.

    Needs neither the manifest nor the operator, and is safe while another worker executes the same run.
    A run that has not committed to a plan is aborted, and its locks are released.
    """
    return create_client(option_values, run_name).resume_run(run_name)


@click.command("abandon", cls=options.StoreCommand)
@options.run_name
@options.add_client_options
@options.auto_approve
@options.timeout
def abandon_run(run_name: RunName, **option_values: Any) -> ExitCode:
    """Close a run that cannot finish, and release its locks.

    Every object stays in its current state file. Lists the location of each object and prompts for
    confirmation; without a terminal, --yes is required.
    """
    return create_client(option_values, run_name).abandon_run(run_name)


@click.command("unguard", cls=options.StoreCommand)
@options.run_name
@options.add_client_options
@click.option("--interlock", "interlock", is_flag=True, help="Also remove the run's Terraform interlock entries.")
@options.timeout
def remove_guards(run_name: RunName, interlock: bool, **option_values: Any) -> ExitCode:
    """Remove a run's destroy guards.

    Use this command when a guard blocks a deploy that is meant to delete or replace a moved object. A deploy
    of mismatched code can then delete that object too. Settings from your own code are not removed.
    """
    return create_client(option_values, run_name).remove_guards(run_name, interlock=interlock)
