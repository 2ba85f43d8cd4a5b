"""Resources that stay in the source stack, and whose deletion would destroy a resource that moved or was forgotten."""

import pytest

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from tests.helpers.pulumi import APP, BUCKET, DATA, QUEUE, TABLE, Program, PulumiStore
from tests.helpers.pulumi_memory import InMemoryStore
from tests.helpers.store import create_move, create_refactor

BUCKET_FIELDS = {"id": "files", "outputs": {"arn": "arn:aws:s3:::files"}}


def create_move_to_data(*names, **spec):
    return create_refactor(stack=APP, moves=[create_move(name, toStack=DATA) for name in names], **spec)


def apply_request(program, request):
    return InMemoryStore(program, Program(DATA)).apply(request)


def test_run_is_refused_when_it_separates_resource_from_its_deleted_with():
    program = Program()
    program.add_resource(TABLE, "table", deletedWith=program.add_resource(QUEUE, "server")["urn"])
    for request in (
        create_move_to_data("table"),
        create_move_to_data(forget=["table"]),
        create_move_to_data("server", forget=["table"]),
    ):
        with pytest.raises(TerminalError, match=r"::table in shop/app has `deletedWith` \S+::server"):
            apply_request(program, request)
    assert len(apply_request(program, create_move_to_data("table", "server")).changes) == 2
    assert len(apply_request(program, create_move_to_data(forget=["table", "server"])).changes) == 2
    assert len(apply_request(program, create_move_to_data("server")).removed_dependencies) == 1


@pytest.mark.parametrize(
    ("handler_type", "fields", "harmless_fields"),
    [
        ("command:local:Command", {"inputs": {"delete": "./empty.sh"}}, {"inputs": {"create": "./fill.sh"}}),
        ("pulumi-nodejs:dynamic:Resource", {}, {"retainOnDelete": True}),
        ("aws:lambda/invocation:Invocation", {"inputs": {"lifecycleScope": "CRUD"}}, {}),
        (QUEUE, {"resourceHooks": {"AfterDelete": ["empty"]}}, {"resourceHooks": {"AfterCreate": ["fill"]}}),
    ],
)
def test_move_is_refused_when_dependent_that_stays_runs_code_on_delete(handler_type, fields, harmless_fields):
    def create_program(handler_fields):
        program = Program()
        program.add_resource(handler_type, "cleaner", needs=[program.add_resource(BUCKET, "files")], **handler_fields)
        return program

    with pytest.raises(TerminalError, match="::cleaner stays in shop/app and runs the program's own code"):
        apply_request(create_program(fields), create_move_to_data("files"))
    assert len(apply_request(create_program(fields), create_move_to_data("files", "cleaner")).changes) == 2
    assert len(apply_request(create_program(harmless_fields), create_move_to_data("files")).changes) == 1


def test_forget_is_refused_when_parent_that_stays_has_delete_hook():
    program = Program()
    program.add_resource(
        BUCKET, "files", program.add_component("x:index:Box", "box", resourceHooks={"BeforeDelete": ["x"]})
    )
    with pytest.raises(TerminalError, match="::box stays in shop/app"):
        apply_request(program, create_move_to_data(forget=["files"]))


def test_move_is_refused_when_second_entry_for_same_object_stays():
    program = Program()
    program.add_resource(BUCKET, "files", **BUCKET_FIELDS)
    program.add_resource("aws:s3/bucketPolicy:BucketPolicy", "policy", **BUCKET_FIELDS)
    program.add_resource(BUCKET, "reader", external=True, **BUCKET_FIELDS)
    duplicate = program.add_resource("aws:s3/bucketV2:BucketV2", "duplicate", **BUCKET_FIELDS)
    with pytest.raises(TerminalError, match="::duplicate stays in shop/app and tracks the same object"):
        apply_request(program, create_move_to_data("files"))
    assert len(apply_request(program, create_move_to_data("files", forget=["duplicate"])).changes) == 2
    assert len(apply_request(program, create_move_to_data(forget=["files"])).changes) == 1
    duplicate["delete"] = True
    with pytest.raises(TerminalError, match="pulumi state delete"):
        apply_request(program, create_move_to_data(forget=["files"]))


@pytest.mark.parametrize(
    ("container_type", "inputs"), [("kubernetes:core/v1:Namespace", {}), (BUCKET, {"forceDestroy": True})]
)
def test_move_needs_approval_when_unprotected_container_stays(minio, container_type, inputs):
    program = Program()
    container = program.add_resource(container_type, "container", inputs=inputs)
    program.add_resource(TABLE, "content", container)
    result = PulumiStore(minio, program, Program(DATA)).apply(create_move_to_data("content"))
    assert result.reason is Reason.AWAITING_APPROVAL
    assert container["urn"] in result.plan.approval_reason
    assert apply_request(program, create_move_to_data("container")).approval_reason == ""
    container["protect"] = True
    assert apply_request(program, create_move_to_data("content")).approval_reason == ""
