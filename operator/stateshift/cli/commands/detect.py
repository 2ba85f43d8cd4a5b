"""`detect`, `check` and `convert`, which read infrastructure code and write no state."""

import re
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stateshift.api.reasons import Reason
from stateshift.cli import options
from stateshift.cli.options import F
from stateshift.cli.terminal import ExitCode

if TYPE_CHECKING:
    from stateshift.tools.registry import InputFormat

_ASSEMBLY_OPTIONS = ("mapping", "revert", "stacks", "account", "zones", "parameters", "ssm")
_PLAN_OPTIONS = ("moved_blocks", "same_provider")


class PlanFilesCommand(options.ManifestCommand):
    """Reads `--plan a b` as `--plan a --plan b`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        expanded_args: list[str] = []
        for arg in args:
            expanded_args += ["--plan", arg] if expanded_args[-2:-1] == ["--plan"] and self.is_file(arg) else [arg]
        return super().parse_args(ctx, expanded_args)


def _parse_plans(_context: object, _parameter: object, values: tuple[str, ...]) -> list[tuple[str | None, str]]:
    parts = ((value, *value.partition("=")) for value in values)
    return [
        (stack, file) if stack and file and not Path(value).is_file() else (None, value)
        for value, stack, _, file in parts
    ]


def _parse_assignments(_context: object, _parameter: object, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter("write it as NAME=VALUE.")
    return dict(value.split("=", 1) for value in values)


def _parse_zones(_context: object, _parameter: object, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(",".join(values).replace(",", " ").split())


def _validate_account(_context: object, _parameter: object, value: str | None) -> str | None:
    if value is not None and not re.fullmatch(r"[0-9]{12}", value):
        raise click.BadParameter("an account is twelve digits.")
    return value


def create_allow_option(flag: str, help: str) -> Callable[[F], F]:
    return click.option(flag, multiple=True, metavar="ADDRESS", help=f"{help} Repeat it, or use * for any text.")


account_option = click.option("--account", metavar="ID", callback=_validate_account, help="cdkd: the AWS account.")
name_option = click.option("--name", metavar="NAME", help="The StateRefactor's name. Default: a hash of its moves.")
no_pin_option = click.option("--no-pin", is_flag=True, help="Leave out `type` and `id`, to serve several environments.")
revert_option = click.option("--revert", is_flag=True, help="cdkd: reverse each move in the mapping file.")


def add_code_options(command: F) -> F:
    """Add the options that locate the new code and its store."""
    repeated_option = partial(click.option, multiple=True)
    assignment = partial(repeated_option, metavar="NAME=VALUE", callback=_parse_assignments)
    plan_help = "Terraform: the output of `terraform show -json PLAN` for each state; - for stdin."
    decorators: list[Callable[[F], F]] = [
        click.option("--cdk-out", metavar="DIR", type=click.Path(), help="cdkd: the output of `cdk synth`."),
        repeated_option("--plan", "plans", metavar="[STACK=]FILE...", callback=_parse_plans, help=plan_help),
        options.create_files_option("The StateStore's file."),
        options.store,
        options.namespace,
        repeated_option("--stack", "stacks", metavar="NAME", help="cdkd: only these stacks."),
        account_option,
        repeated_option(
            "--availability-zones", "zones", callback=_parse_zones, metavar="A,B", help="cdkd: Fn::GetAZs's value."
        ),
        assignment("--parameter", "parameters", help="cdkd: a template parameter's value."),
        assignment("--ssm", help="cdkd: an SSM parameter's value."),
        create_allow_option("--allow-delete", "The next deploy may delete this."),
    ]
    return reduce(lambda decorated, decorator: decorator(decorated), reversed(decorators), command)


def get_input_format(values: dict[str, Any]) -> "InputFormat":
    """Return the format that the option `values` select. Raises `UsageError` if they mix formats."""
    if bool(values["cdk_out"]) == bool(values["plans"]):
        raise click.UsageError("Give either --cdk-out or --plan.")
    if values["cdk_out"] and not values["files"]:
        raise click.UsageError("--cdk-out needs -f, with the file of the StateStore.")
    if values["plans"] and any(map(values.get, _ASSEMBLY_OPTIONS)):
        raise click.UsageError("An option marked `cdkd` cannot be used with --plan.")
    if values["cdk_out"] and any(map(values.get, _PLAN_OPTIONS)):
        raise click.UsageError("An option marked `Terraform` cannot be used with --cdk-out.")
    return "cloud-assembly" if values["cdk_out"] else "plan"


@click.command("detect", cls=PlanFilesCommand)
@add_code_options
@name_option
@no_pin_option
@click.option("--mapping", metavar="FILE", type=click.Path(), help="cdkd: pairs that you name, as for `cdk refactor`.")
@revert_option
@click.option("--moved-blocks", is_flag=True, help="Terraform: print `moved` blocks instead.")
@click.option("--same-provider", is_flag=True, help="Terraform: no resource changes its account or region.")
def detect(**values: Any) -> ExitCode:
    """Find renames, and print a StateRefactor.

    A pair is printed only when it is proven. The report goes to standard error. Exit 1 means that the next
    deploy would still delete something, or that some objects can be paired in more than one way.
    """
    from stateshift.cli.inputs import create_detector
    from stateshift.cli.output.check_printer import print_detect_output

    input_format = get_input_format(values)
    if values["revert"] and not values["mapping"]:
        raise click.UsageError("--revert needs --mapping.")
    for stack, file in values["plans"]:
        if stack is None and not values["moved_blocks"]:
            raise click.UsageError(f"A plan does not name its state. Write --plan STACK={file}.")
    output = create_detector(input_format, **values).detect_moves()
    print_detect_output(output)
    has_failed = output.error or output.result.destructive_changes or output.result.ambiguities
    return ExitCode.FAILURE if has_failed else ExitCode.SUCCESS


@click.command("check", cls=PlanFilesCommand)
@add_code_options
@create_allow_option("--allow-replace", "The next deploy may replace this.")
@click.option("-o", "--output", type=click.Choice(["text", "markdown", "json"]), default="text", help="The format.")
def check(allow_delete: tuple[str, ...], allow_replace: tuple[str, ...], output: str, **values: Any) -> ExitCode:
    """Fail if the next deploy would destroy something.

    It says why each object would be deleted or replaced, and exits 1 unless a flag allows every one.
    """
    from stateshift.cli.inputs import create_detector
    from stateshift.cli.output.check_printer import print_check_result
    from stateshift.detect.destroy_check import AllowList, evaluate_check

    detector = create_detector(get_input_format(values), **values)
    deletions, replacements = (
        AllowList(names, detector.get_address_aliases) for names in (allow_delete, allow_replace)
    )
    result = evaluate_check(detector.predict_changes(), deletions, replacements)
    print_check_result(result, output)
    return ExitCode.SUCCESS if result.passes else ExitCode.FAILURE


@click.command("convert")
@click.argument("paths", nargs=-1, required=True, type=click.Path(), metavar="FILE...")
@options.create_files_option("The StateStore's file.")
@options.store
@options.namespace
@name_option
@no_pin_option
@click.option("--optional", is_flag=True, help="Mark each move `optional`, for environments that never had it.")
@account_option
@revert_option
@click.option("--stack", metavar="KEY", help="Terraform: the state. The default is terraform.tfstate.")
@click.option("--module", metavar="ADDRESS", help="Terraform: the module whose blocks these are, as module.net[*].")
@click.option("--only", type=click.Choice(["moved", "removed"]), help="Terraform: convert only these blocks.")
def convert(paths: tuple[str, ...], **values: Any) -> ExitCode:
    """Print a mapping file, or `moved` blocks, as a StateRefactor.

    FILE is a `cdk refactor` mapping file; or Terraform code, or a directory of it, whose `moved` and `removed`
    blocks are read. The moves are not checked against state, so run `stateshift plan` next.
    """
    from stateshift.cli.inputs import create_detector
    from stateshift.core.errors import TerminalError
    from stateshift.core.text import format_list
    from stateshift.detect.manifest_builder import render_manifests
    from stateshift.tools.common.detector import HCL_SUFFIXES

    hcl_paths = [path for path in paths if Path(path).is_dir() or path.lower().endswith(HCL_SUFFIXES)]
    if hcl_paths and len(hcl_paths) < len(paths):
        raise click.UsageError(f"Give either mapping files or Terraform code ({', '.join(HCL_SUFFIXES)}).")
    if any(values[name] for name in (("account", "revert") if hcl_paths else ("stack", "module", "only"))):
        raise click.UsageError(
            f"An option marked `{'cdkd' if hcl_paths else 'Terraform'}` cannot be used with these files."
        )
    manifests = create_detector("hcl" if hcl_paths else "cdk-mapping", paths=paths, **values).convert_files()
    if not manifests:
        raise TerminalError(Reason.INVALID_INPUT, f"There is no move to convert in {format_list(paths)}.")
    click.echo(render_manifests(manifests), nl=False)
    return ExitCode.SUCCESS
