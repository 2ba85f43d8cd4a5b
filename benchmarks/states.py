"""States of any size, at about 2 KB for each resource. Resource N is named rN, and most depend on an earlier one."""

import hashlib
import json

from tests.helpers import alchemy, cdkd, pulumi, terraform


def generate_text(name: str, size: int) -> str:
    return hashlib.shake_128(name.encode()).hexdigest(size // 2)


def list_dependencies(index: int, prefix: str) -> list[str]:
    """Return the dependencies of resource `index`. In each group of ten, nine depend on the first."""
    return [f"{prefix}{index - index % 10}"] if index % 10 else []


def create_terraform_state(stack: str, size: int, prefix: str = "r", module_size: int = 0) -> bytes:
    """The first `module_size` resources, a multiple of ten, are in `module.old`."""

    def create_resource(index: int) -> dict[str, object]:
        name = f"{prefix}{index}"
        value = {"value": generate_text(name, 740), "type": "string"}
        attributes = {"id": generate_text(name, 36), "input": value, "output": value, "triggers_replace": None}
        module = "module.old" if index < module_size else None
        address_prefix = f"{module}.terraform_data" if module else "terraform_data"
        dependencies = (f"{address_prefix}.{dependency}" for dependency in list_dependencies(index, prefix))
        return terraform.create_resource(
            name, terraform.create_instance("", *dependencies, attributes=attributes), module=module
        )

    return json.dumps(terraform.create_state(stack, [*map(create_resource, range(size))]), indent=2).encode() + b"\n"


def render_terraform_code(size: int, renamed: dict[str, str]) -> str:
    """Return the code and `moved` blocks for `create_terraform_state` after the renames in `renamed`."""

    def render_block(index: int) -> str:
        name, dependencies = (
            f"r{index}",
            [f"terraform_data.{renamed.get(dependency, dependency)}" for dependency in list_dependencies(index, "r")],
        )
        body = f'input = "{generate_text(name, 740)}"\n  depends_on = [{", ".join(dependencies)}]'
        return f'resource "terraform_data" "{renamed.get(name, name)}" {{\n  {body}\n}}\n'

    moved_blocks = (
        f"moved {{\n  from = terraform_data.{old}\n  to = terraform_data.{new}\n}}\n" for old, new in renamed.items()
    )
    return "".join((*map(render_block, range(size)), *moved_blocks))


def _generate_properties(name: str) -> dict[str, str]:
    return {f"Setting{index}": generate_text(f"{name} {index}", 56) for index in range(20)}


def create_cdkd_state(stack: str, size: int, prefix: str = "r") -> bytes:
    names = {f"{prefix}{index}": list_dependencies(index, prefix) for index in range(size)}
    records = {
        name: cdkd.create_record(generate_text(name, 36), *names[name], properties=_generate_properties(name))
        for name in names
    }
    return json.dumps(cdkd.create_state(stack, records), indent=2).encode()


def create_pulumi_program(stack: str, size: int, prefix: str = "r") -> pulumi.Program:
    program, resources = pulumi.Program(stack), {}
    for index in range(size):
        name, dependencies = (
            f"{prefix}{index}",
            [resources[dependency] for dependency in list_dependencies(index, prefix)],
        )
        resources[name] = program.add_resource(
            pulumi.QUEUE, name, needs=dependencies, outputs=_generate_properties(name)
        )
    return program


def create_alchemy_rows(size: int, prefix: str = "r") -> list[dict[str, object]]:
    def create_row(index: int) -> dict[str, object]:
        name = f"{prefix}{index}"
        row = alchemy.create_row(name, *(() if index % 10 else (f"{prefix}{index + step}" for step in range(1, 10))))
        return row | {"attr": row["attr"] | _generate_properties(name)}

    return [*map(create_row, range(size))]
