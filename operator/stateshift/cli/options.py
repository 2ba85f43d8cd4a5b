"""The options and arguments that commands share."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")

NAMESPACE_PATTERN = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
NAME_PATTERN = r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?"
_RUN_KINDS = ("StateRefactor", "StateRollback")
_RUN_PATTERN = rf"(?:((?i:{'|'.join(_RUN_KINDS)}))(?:\.stateshift\.dev)?/)?(?:({NAMESPACE_PATTERN})/)?({NAME_PATTERN})"


class CommonOptions(NamedTuple):
    """The values of the shared options. Each field is the destination of one option in this module."""

    files: tuple[str, ...] = ()
    namespace: str | None = None
    context: str | None = None
    store: str | None = None
    output_format: str = "text"
    auto_approve: bool = False
    timeout_seconds: float = 0


class RunName(NamedTuple):
    """A parsed NAME argument. `kinds` holds both run kinds unless the argument specifies one."""

    kinds: tuple[str, ...]
    namespace: str | None
    name: str


class ManifestCommand(click.Command):
    """Parses `-f a b` as `-f a -f b`, so that a shell glob works and keeps its order."""

    def is_file(self, word: str) -> bool:
        return word == "-" or not word.startswith("-")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for word in args:
            if len(expanded_args) > 1 and expanded_args[-2] in ("-f", "--filename") and self.is_file(word):
                expanded_args.append("-f")
            expanded_args.append(word)
        return super().parse_args(ctx, expanded_args)


class StoreCommand(ManifestCommand):
    """A command with a positional argument, which may follow the files."""

    def is_file(self, word: str) -> bool:
        return word == "-" or (super().is_file(word) and word.lower().endswith(MANIFEST_SUFFIXES))


def _parse_duration(_context: click.Context, _parameter: click.Parameter, text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smh]?)", text)):
        raise click.BadParameter(f"{text!r} is not a duration such as 90s, 5m or 1h.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def _validate_namespace(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(NAMESPACE_PATTERN, text):
        raise click.BadParameter(f"{text!r} is not a namespace. Use only lower-case letters, digits and dashes.")
    return text


def _parse_run_name(_context: click.Context, _parameter: click.Parameter, text: str | None) -> RunName | None:
    """Parse `[KIND/][NAMESPACE/]NAME`, or the output of `kubectl create -o name`."""
    if text is None:
        return None
    if not (match := re.fullmatch(_RUN_PATTERN, text)):
        raise click.BadParameter(f"{text!r} does not match NAME, NAMESPACE/NAME or KIND/NAMESPACE/NAME.")
    kinds = tuple(kind for kind in _RUN_KINDS if kind.lower() == (match[1] or kind).lower())
    return RunName(kinds, match[2], match[3])


def _save_format(context: click.Context, _parameter: click.Parameter, output_format: str) -> str:
    context.ensure_object(dict)["output_format"] = output_format  # `run_command` prints errors in this format.
    return output_format


def create_files_option(help: str, *, required: bool = False) -> Callable[[F], F]:
    return click.option(
        "-f", "--filename", "files", multiple=True, required=required, type=click.Path(), metavar="FILE...", help=help
    )


run_name = click.argument("run_name", callback=_parse_run_name, metavar="NAME")
optional_run_name = click.argument("run_name", required=False, callback=_parse_run_name, metavar="[NAME]")
namespace = click.option(
    "-n", "--namespace", "namespace", metavar="NAME", callback=_validate_namespace, help="The default namespace."
)
context = click.option("--context", "context", metavar="NAME", help="The kubeconfig context to use.")
store = click.option("--store", "store", metavar="NAME", help="The StateStore to use, if there are several.")
_formats = click.Choice(["text", "json"])
output = click.option(
    "-o", "--output", "output_format", type=_formats, default="text", callback=_save_format, help="The output format."
)
auto_approve = click.option("-y", "--yes", "auto_approve", is_flag=True, help="Approve without a prompt.")
timeout = click.option(
    "--timeout",
    "timeout_seconds",
    default="5m",
    show_default=True,
    callback=_parse_duration,
    metavar="TIME",
    help="How long to wait for a lock, the store or the operator.",
)


def add_batch_options(command: F) -> F:
    files = create_files_option("Manifests and their StateStores: files, directories, or - for stdin.", required=True)
    return files(namespace(context(output(command))))


def add_client_options(command: F) -> F:
    """Add the options of a command that works either on files or on a cluster."""
    files = create_files_option("Use the StateStore in these files and your own credentials, without a cluster.")
    return files(namespace(context(store(output(command)))))
