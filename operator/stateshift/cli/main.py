"""The entry point. Commands are imported on demand."""

import gc
import io
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from stateshift import __version__
from stateshift.api.reasons import Reason
from stateshift.cli import terminal
from stateshift.cli.terminal import ExitCode

# The `module:function` of each command, in the order of `--help`.
_COMMANDS = {
    "plan": "commands.apply:plan_manifests",
    "apply": "commands.apply:apply_manifests",
    "status": "commands.apply:show_status",
    "detect": "commands.detect:detect",
    "convert": "commands.detect:convert",
    "check": "commands.detect:check",
    "history": "commands.history:show_history",
    "approve": "commands.runs:approve_run",
    "undo": "commands.runs:undo_run",
    "rollback": "commands.runs:revert_failed_deploy",
    "resume": "commands.runs:resume_run",
    "abandon": "commands.runs:abandon_run",
    "unguard": "commands.runs:remove_guards",
    "operator": "commands.operator:run_operator",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        target = _COMMANDS.get(cmd_name)
        return pkgutil.resolve_name(f"{__package__}.{target}") if target else None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="stateshift %(version)s")
def cli() -> None:
    """Rename and move resources in cdkd, Terraform, OpenTofu, Pulumi or Alchemy state.

    With -f a command needs no cluster, and uses your own AWS credentials.

    Exit codes: 0 for success; 1 if a run was rejected, failed or has not run; 2 if it is partly applied.
    """


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode every address.
    if sys.argv[1:2] != ["operator"]:
        gc.set_threshold(200_000)  # A short-lived command creates little garbage, so collect rarely.
    exit_code = run_command(sys.argv[1:])
    gc.freeze()  # Skip the collection at interpreter exit.
    sys.exit(exit_code)


def run_command(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code. Any exception is printed and gives exit code 1."""
    name = "kubectl stateshift" if Path(sys.argv[0]).stem == "kubectl-stateshift" else "stateshift"
    parsed_options: dict[str, str] = {}
    try:
        exit_code = cli.main(arguments, name, "_STATESHIFT_COMPLETE", standalone_mode=False, obj=parsed_options)
        return int(exit_code or ExitCode.SUCCESS)
    except click.ClickException as error:
        _print_usage_error(error)  # click would exit with 2, which here means `ExitCode.PARTIAL`.
    except click.Abort:
        terminal.print_note("Stopped.")
    except Exception as error:
        reason, message = _describe_error(error)
        terminal.print_error(reason, message)
        if parsed_options.get("output_format") == "json":
            terminal.print_json({"error": {"reason": reason, "message": message}})
    return ExitCode.FAILURE


def _print_usage_error(error: click.ClickException) -> None:
    text = io.StringIO()
    error.show(text)
    terminal.Console(err=True).write(map(terminal.escape_control_characters, text.getvalue().rstrip().split("\n")))


def _describe_error(error: Exception) -> tuple[Reason, str]:
    from stateshift.core.errors import RunError

    if isinstance(error, RunError):
        return error.reason, error.message
    # The exception's message could quote state, so only its type and source location are printed.
    frames = traceback.extract_tb(error.__traceback__)
    package_path = str(Path(__file__).parent.parent) + os.sep
    last_frame = [frame for frame in frames if frame.filename.startswith(package_path)][-1]
    return (
        Reason.INTERNAL_ERROR,
        f"stateshift {__version__} raised {type(error).__name__} at {last_frame.filename.removeprefix(package_path)}:"
        f"{last_frame.lineno}. Please report this bug. `stateshift history` shows whether a run is still open, "
        "and `stateshift resume` finishes it.",
    )
