"""Plans in the shape that `terraform show -json` prints, for what the built-in provider cannot show."""

import json

from stateshift.core.changes import Stack
from stateshift.tools.terraform.detect import plans, renames

AWS = "example.com/hashicorp/aws"


def _create_change(address, actions, **change):
    type, name = address.partition("[")[0].split(".")
    index = {"index": json.loads(address.partition("[")[2][:-1])} if "[" in address else {}
    fields = {"address": address, "mode": "managed", "type": type, "name": name, "provider_name": AWS, **index}
    return fields | {"change": {"actions": actions, **change}}


def create_deletion(address, sensitive=None, **before):
    before = {"id": f"id-of-{address}"} | before
    return _create_change(address, ["delete"], before=before, after=None, before_sensitive=sensitive or {})


def create_addition(address, *computed, references=None, provider="aws", **after):
    """`references` maps each unknown argument to the attribute that it refers to."""
    references = references or {}
    unknown = dict.fromkeys(("id", *computed, *references), True)
    expressions = {name: {"constant_value": value} for name, value in after.items() if value is not None}
    expressions |= {
        name: {"references": [reference, reference.rpartition(".")[0]]} for name, reference in references.items()
    }
    block = {"address": address.partition("[")[0], "provider_config_key": provider, "expressions": expressions}
    return _create_change(address, ["create"], before=None, after=after, after_unknown=unknown) | {"block": block}


def create_provider(alias="", **settings):
    expressions = {name: {"constant_value": value} for name, value in settings.items()}
    return {f"aws.{alias}".strip("."): {"name": "aws", "full_name": AWS, "alias": alias, "expressions": expressions}}


def create_plan(*changes, providers=None, **extra_fields):
    blocks = [change["block"] for change in changes if "block" in change]
    configuration = {"provider_config": providers or create_provider(), "root_module": {"resources": blocks}}
    changes = [{key: value for key, value in change.items() if key != "block"} for change in changes]
    return {"format_version": "1.2", "resource_changes": changes, "configuration": configuration} | extra_fields


def detect_moves(same_provider=False, **stacks):
    parsed = {Stack(name): plans.parse_plan(json.dumps(body).encode(), name) for name, body in stacks.items()}
    return renames.detect_moves(parsed, same_provider=same_provider)


def get_moves(result):
    return {move.old.address: move.new.address for move in result.moves}
