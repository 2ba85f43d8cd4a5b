"""A stack that has no state, in every tool and backend."""

import pytest

from stateshift.api.reasons import Reason
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.store import create_move, create_refactor
from tests.helpers.terraform_backends import SecretsStore

TOOLS = {
    "cdkd": (cdkd.create_sample_store, "App/us-east-1", "Ap/us-east-1"),
    "terraform": (terraform.create_sample_store, terraform.APP, "ap.tfstate"),
    "pulumi": (pulumi.create_sample_store, pulumi.APP, pulumi.APP[:-1]),
    "alchemy": (alchemy.create_sample_store, alchemy.APP, alchemy.APP[:-1]),
}
OPTIONAL_MOVE = create_move("t.a", "t.b", optional=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_optional_move_is_refused_with_nearest_stacks_when_stack_has_no_state(minio, tool):
    create_store, stack, misspelled_stack = TOOLS[tool]
    store = create_store(minio)
    request = create_refactor(stack=misspelled_stack, moves=[OPTIONAL_MOVE])
    result = store.assert_rejected(
        request, Reason.STACK_NOT_FOUND, "`optionalStack: true`", f"nearest stacks are {stack}"
    )
    assert "_stateshift" not in result.message
    assert len(store.assert_applied(create_refactor(stack=stack, moves=[OPTIONAL_MOVE])).plan.skipped) == 1


def test_optional_move_is_refused_with_nearest_stacks_when_state_is_in_secrets(cluster):
    store = terraform.create_sample_store(cluster, SecretsStore)
    request = create_refactor(stack="ap.tfstate", moves=[OPTIONAL_MOVE])
    store.assert_rejected(request, Reason.STACK_NOT_FOUND, f"nearest stacks are {terraform.APP}")


@pytest.mark.parametrize("field", ["optionalStack", "createStack"])
def test_optional_move_is_skipped_when_spec_expects_no_state(minio, field):
    request = create_refactor(stack="new.tfstate", moves=[OPTIONAL_MOVE], **{field: True})
    assert len(terraform.create_sample_store(minio).assert_applied(request).plan.skipped) == 1


def test_pinned_forget_is_skipped_when_stack_is_optional(minio):
    request = create_refactor(stack="New", forget=[{"address": "A", "id": "a"}], optionalStack=True)
    assert len(cdkd.create_sample_store(minio).assert_applied(request).plan.skipped) == 1
