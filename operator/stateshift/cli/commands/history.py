"""`history`."""

from typing import Any

import click

from stateshift.cli import options
from stateshift.cli.clients import create_client
from stateshift.cli.terminal import ExitCode


@click.command("history", cls=options.StoreCommand)
@click.argument("stack", required=False)
@options.add_client_options
@click.option(
    "--limit", "limit", type=click.IntRange(1), default=20, show_default=True, metavar="N", help="Rows in each list."
)
def show_history(stack: str | None, limit: int, **option_values: Any) -> ExitCode:
    """List a store's runs and a stack's versions.

    The newest come first, and open runs are always listed. Use a version's id as `restore.versionId`.
    """
    from stateshift.cli.output.history_printer import print_history
    from stateshift.cli.output.progress import show_elapsed_time
    from stateshift.jobs.history import read_history

    store = create_client(option_values).get_store()
    with show_elapsed_time():
        history = read_history(store.create_state_set(), stack, limit)
    return print_history(history, stack, option_values["output_format"])
