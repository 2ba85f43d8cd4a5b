"""A rename, a move that is killed and resumes, a state split, an undo, and a deploy of old code: `make demo`.

The demo verifies each statement that it prints against the bucket, and fails if one is false.
"""

import json
import sys
import textwrap
import time
from contextlib import chdir
from typing import Any

import click

from testenv.playground import BUCKET, STACKS, Playground, get_state_key, start_playground
from testenv.proxy import match_request
from testenv.servers import ROOT
from testenv.terraform import TerraformProject, render_s3_backend

TABLE_ID = "ShopApi-OrdersA9B65338"
PENDING_MOVES_KEY = "cdkd/_refactor/pending.json"

_SERVICE_CODE = 'resource "terraform_data" "service" { input = "checkout" }\n'
_DATABASE_CODE = 'resource "terraform_data" "database" { input = "orders" }\n'
_SPLIT_MANIFEST = """\
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata: {name: split-database}
spec:
  storeRef: {name: infra}
  stack: app.tfstate
  createStack: true
  interlock: true
  moves:
    - {from: terraform_data.database, toStack: data.tfstate}
"""
_RENAME_MANIFEST = """\
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata: {name: rename-database}
spec:
  storeRef: {name: infra}
  stack: data.tfstate
  moves:
    - {from: terraform_data.database, to: terraform_data.orders}
"""


class Demo:
    def __init__(self, playground: Playground) -> None:
        self._playground = playground
        self._app, self._data = (
            TerraformProject(
                playground.directory / name, backend=render_s3_backend(playground.minio, BUCKET, f"{name}.tfstate")
            )
            for name in ("app", "data")
        )

    def rename_table(self) -> None:
        _print_heading("1. Rename a DynamoDB table in a real cdkd state")
        self._verify_table_address("ShopApi", "OrdersA9B65338")
        self._apply_example("rename")
        self._wait_for_condition("Ready", "staterefactor/rename-orders")
        self._verify_table_address("ShopApi", "PurchasesC1D2E3F4")

    def kill_operator_during_move(self) -> None:
        _print_heading("2. Move it to another stack, and kill the operator halfway")
        playground, resource = self._playground, "staterefactor/move-purchases"
        blocked_write = playground.proxy.hold(match_request("PUT", get_state_key("ShopApi"), skip=1))
        self._apply_example("move")
        blocked_write.wait()
        self._wait_for_condition("DestinationAdded", resource)
        playground.operator.kill()
        blocked_write.drop()
        click.echo("A proxy blocked the last write to state, and the operator has been sent SIGKILL.")
        self._print_conditions(resource)
        self._verify_table_address("ShopApi", "PurchasesC1D2E3F4", "ShopData")
        click.echo(f"cdkd refuses to deploy either stack while {PENDING_MOVES_KEY} lists the move:")
        _print_output(json.dumps(playground.read_json(PENDING_MOVES_KEY)["moves"], indent=2))

        _print_heading("3. Start the operator again: it resumes from the record in the bucket")
        playground.operator.start()
        self._wait_for_condition("Ready", resource)
        self._print_conditions(resource)
        self._verify_table_address("ShopData", "PurchasesC1D2E3F4")
        _verify_claim(playground.read_json(PENDING_MOVES_KEY)["moves"] == [], f"{PENDING_MOVES_KEY} is empty again.")

    def split_terraform_state(self) -> None:
        _print_heading("4. Split a real Terraform state in two")
        playground, app, data = self._playground, self._app, self._data
        app.write(_SERVICE_CODE + _DATABASE_CODE).init().apply()
        click.echo(
            "`terraform apply` has created a service and a database. Now the database's code moves from app to data."
        )
        app.write(_SERVICE_CODE)
        data.write(_DATABASE_CODE).init()
        for project in (app, data):
            _print_plan(project, project.run("plan").stdout)
        playground.add_store("infra", tool="terraform", terraform={"locking": "LockfileOnly"})
        self._run_kubectl("apply", "-f", "-", stdin=_SPLIT_MANIFEST)
        self._wait_for_condition("Ready", "staterefactor/split-database")
        click.echo("Each root module gets its interlock block from status.plan.hints.")
        blocks = self._get_status("staterefactor/split-database")["plan"]["hints"]
        for project, block in zip((app, data), blocks, strict=True):
            _print_plan(project, project.write(block, "interlock.tf").require_clean_plan())

    def undo_move(self) -> None:
        _print_heading("5. Undo the cdkd move")
        self._apply_example("undo")
        self._wait_for_condition("Ready", "staterollback/undo-move-purchases")
        self._wait_for_condition("Stalled", "staterefactor/move-purchases")
        self._verify_table_address("ShopApi", "PurchasesC1D2E3F4")
        self._run_kubectl("get", "staterefactors,staterollbacks")

    def apply_old_code(self) -> None:
        _print_heading("6. Rename the Terraform database with default settings, then apply the old code")
        database_id = self._read_terraform_ids()["database"]
        self._run_kubectl("apply", "-f", "-", stdin=_RENAME_MANIFEST)
        self._wait_for_condition("Ready", "staterefactor/rename-database")
        renamed_ids = self._read_terraform_ids()
        click.echo(
            "The code still says terraform_data.database. Without a destroy guard, this would replace the database."
        )
        _print_command(f"terraform -chdir={self._data.directory.name} apply -auto-approve")
        result = self._data.apply(check=False)
        _print_output(result.stderr.strip())
        _verify_claim(
            result.returncode != 0 and "stateshift_rename_database" in result.stderr, "The guard blocked the apply."
        )
        _verify_claim(
            self._read_terraform_ids() == renamed_ids and renamed_ids.get("orders") == database_id,
            f"Nothing was destroyed: the database {database_id} is tracked as terraform_data.orders.",
        )

    def _read_terraform_ids(self) -> dict[str, str]:
        resources = self._playground.read_json("data.tfstate")["resources"]
        return {resource["name"]: resource["instances"][0]["attributes"]["id"] for resource in resources}

    def _get_status(self, resource: str) -> Any:
        return json.loads(self._playground.cluster.run_kubectl("get", resource, "-o", "json").stdout)["status"]

    def _apply_example(self, example: str) -> None:
        path = f"examples/cdkd/{example}.yaml"
        _print_command(f"cat {path}")
        _print_output((ROOT / path).read_text())
        self._run_kubectl("apply", "-f", path)

    def _wait_for_condition(self, condition: str, resource: str) -> None:
        self._run_kubectl("wait", f"--for=condition={condition}", resource)

    def _run_kubectl(self, *arguments: str, stdin: str | None = None) -> None:
        _print_command(f"kubectl {' '.join(arguments)}{' <<EOF' if stdin else ''}")
        if stdin:
            _print_output(f"{stdin}EOF")
        _print_output(self._playground.cluster.run_kubectl(*arguments, stdin=stdin).stdout)

    def _print_conditions(self, resource: str) -> None:
        status = self._get_status(resource)
        click.echo(f"The conditions of {resource}:")
        _print_output(
            "\n".join(
                f"{condition['type']:<18}{condition['status']:<9}{condition['reason']}"
                for condition in status["conditions"]
            )
        )

    def _verify_table_address(self, stack: str, address: str, *additional_stacks: str) -> None:
        addresses = [
            (name, logical_id)
            for name in STACKS
            for logical_id, record in self._playground.read_json(get_state_key(name))["resources"].items()
            if record["physicalId"] == TABLE_ID
        ]
        stacks = (stack, *additional_stacks)
        claim = f"The table {TABLE_ID} is tracked as {address} in {' and in '.join(stacks)}."
        _verify_claim(addresses == [(name, address) for name in stacks], claim)


def _print_plan(project: TerraformProject, output: str) -> None:
    _print_command(f"terraform -chdir={project.directory.name} plan")
    _print_output(next(line for line in output.splitlines() if line.startswith(("Plan:", "No changes."))))


def _verify_claim(is_true: bool, claim: str) -> None:
    if not is_true:
        sys.exit(f"The demo failed. This statement is false: {claim}")
    click.secho(claim, fg="green")


def _print_heading(text: str) -> None:
    click.secho(f"\n{text}\n", bold=True)


def _print_command(text: str) -> None:
    click.secho(f"$ {text}", fg="cyan")


def _print_output(text: str) -> None:
    click.echo(textwrap.indent(text.rstrip(), "  "))


def main() -> None:
    start_time = time.monotonic()
    click.echo("Starting etcd, kube-apiserver, MinIO and the operator on loopback.")
    with chdir(ROOT), start_playground() as playground:
        demo = Demo(playground)
        demo.rename_table()
        demo.kill_operator_during_move()
        demo.split_terraform_state()
        demo.undo_move()
        demo.apply_old_code()
    click.echo(f"\nDone in {time.monotonic() - start_time:.0f} s, and cleaned up. To explore, run `make playground`.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped, and cleaned up.")
