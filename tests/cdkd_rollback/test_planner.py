"""Tests the planner, which computes steps from a state and a journal without I/O."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.core.errors import TerminalError
from stateshift.core.storage import Blob
from stateshift.tools.cdkd.rollback.classifier import RollbackOptions
from stateshift.tools.cdkd.rollback.dynamic_references import ReferenceScope
from stateshift.tools.cdkd.rollback.journal import Journal
from stateshift.tools.cdkd.rollback.planner import Planner, iter_deletion_levels
from stateshift.tools.cdkd.rollback.working_state import WorkingState
from stateshift.tools.cdkd.state import CdkdState
from tests.cdkd_rollback.stacks import (
    create_creation_entry,
    create_entry,
    create_failed_entry,
    create_journal,
    create_resource,
    create_segment,
    create_update_entry,
    with_properties,
)
from tests.helpers.cdkd import REGION, create_state
from tests.helpers.store import SECRET

MODERN_SCHEMA = 16
OLD = create_resource("SQS::Queue", "https://sqs/1/old", {"QueueName": "old", "DelaySeconds": 1})
NEW = create_resource("SQS::Queue", "https://sqs/1/new", {"QueueName": "new"})
UPDATED = with_properties(OLD, DelaySeconds=2)
OTHER = create_resource("SQS::Queue", "https://sqs/1/other")
DB = create_resource("RDS::DBInstance", "db")
RETAIN, SNAPSHOT = {"deletionPolicy": "Retain"}, {"deletionPolicy": "Snapshot"}
RETAIN_ON_REPLACE = {"updateReplacePolicy": "Retain"}
LEAKED_CREATE = create_failed_entry("CREATE", "R", NEW, physicalIdRecoveredFromError=True)
ORPHAN, REVERT_FAILED, SKIP_SNAPSHOT = {"orphan": ["R"]}, {"revert_failed": True}, {"skip_final_snapshot": True}
UNCHANGED = object()


def plan_rollback(records, *segments, version=8, fields=(), external_ids=(), **options):
    """Return the steps, and the state that they would produce."""
    body = json.dumps(create_state("Shop", records, version=version, **dict(fields))).encode()
    before = CdkdState.parse(Blob("state.json", body, "1"), "state.json")
    working_state = WorkingState(before)
    planner = Planner(
        working_state, RollbackOptions(**options), ReferenceScope.from_state(before, REGION), external_ids
    )
    segment_steps = planner.plan_segments(Journal.parse(json.dumps(create_journal(*segments)).encode(), "the journal"))
    return [step for steps in segment_steps for step in steps], json.loads(working_state.merge_into(before).encode())


def list_actions(steps):
    return [(step.entry.address, step.action) for step in steps]


def create_import_fields(record):
    return {"importedResources": [{"logicalId": "R", **{key: record[key] for key in ("physicalId", "resourceType")}}]}


COMPLETED_CASES = {
    "a delete": (create_entry("DELETE", "R", OLD, previousState=OLD), None, ORPHAN, "unrecoverable", UNCHANGED),
    "an orphaned create": (create_creation_entry("R", NEW), NEW, ORPHAN, "orphan", None),
    "an orphaned create whose id has been reused": (
        create_creation_entry("R", NEW),
        OTHER,
        ORPHAN,
        "orphan",
        UNCHANGED,
    ),
    "an orphaned update": (create_update_entry("R", OLD, UPDATED), UPDATED, ORPHAN, "orphan", UNCHANGED),
    "a create with no record": (create_creation_entry("R", NEW), None, {}, "already-done", UNCHANGED),
    "a create with a mismatched record": (create_creation_entry("R", NEW), OTHER, {}, "mismatch", UNCHANGED),
    "a create with no id": (create_creation_entry("R", NEW, physicalId=None), NEW, {}, "absent", UNCHANGED),
    "a create": (create_creation_entry("R", NEW), NEW, {}, "delete", None),
    "Retain": (create_creation_entry("R", NEW), NEW | RETAIN, {}, "retain", None),
    "RetainExceptOnCreate": (
        create_creation_entry("R", NEW),
        NEW | {"deletionPolicy": "RetainExceptOnCreate"},
        {},
        "delete",
        None,
    ),
    "an unknown policy": (
        create_creation_entry("R", NEW),
        NEW | {"deletionPolicy": "retain"},
        {},
        "refused",
        UNCHANGED,
    ),
    "Snapshot": (create_creation_entry("R", DB), DB | SNAPSHOT, {}, "snapshot-delete", None),
    "Snapshot, skipped": (create_creation_entry("R", DB), DB | SNAPSHOT, SKIP_SNAPSHOT, "delete", None),
    "Snapshot of a queue": (create_creation_entry("R", NEW), NEW | SNAPSHOT, {}, "snapshot-refused", UNCHANGED),
    "Snapshot through Cloud Control": (
        create_creation_entry("R", DB),
        DB | SNAPSHOT | {"provisionedBy": "cc-api"},
        {},
        "snapshot-refused",
        UNCHANGED,
    ),
    "a database with no policy": (create_creation_entry("R", DB), DB, {}, "delete", None),
    "a database with no policy, modern schema": (
        create_creation_entry("R", DB),
        DB,
        {"version": MODERN_SCHEMA},
        "snapshot-delete",
        None,
    ),
    "a cluster's member, modern schema": (
        create_creation_entry("R", with_properties(DB, DBClusterIdentifier="c")),
        DB,
        {"version": MODERN_SCHEMA},
        "delete",
        None,
    ),
    "an update with no record": (create_update_entry("R", OLD, UPDATED), None, {}, "absent", UNCHANGED),
    "an update with nothing before": (create_update_entry("R", None, UPDATED), UPDATED, {}, "absent", UNCHANGED),
    "an update with no properties before": (
        create_update_entry("R", OLD | {"properties": None}, UPDATED),
        UPDATED,
        {},
        "absent",
        UNCHANGED,
    ),
    "an update that is already restored": (
        create_update_entry("R", OLD, UPDATED),
        OLD | RETAIN,
        {},
        "already-done",
        UNCHANGED,
    ),
    "an update": (
        create_update_entry("R", OLD | {"future": 1.50}, UPDATED),
        UPDATED,
        {},
        "revert",
        OLD | {"future": 1.5},
    ),
    "true is not 1": (
        create_update_entry("R", OLD, UPDATED),
        with_properties(OLD, DelaySeconds=True),
        {},
        "revert",
        OLD,
    ),
    "an update of a mismatched record": (create_update_entry("R", OLD, UPDATED), OTHER, {}, "mismatch", UNCHANGED),
    "a new id, but in place": (
        create_update_entry("R", OLD, UPDATED | {"physicalId": "x"}, wasReplaced=False),
        UPDATED | {"physicalId": "x"},
        {},
        "revert",
        OLD,
    ),
    "a replacement": (create_update_entry("R", OLD, NEW), NEW, {}, "recreate", OLD),
    "a replacement that is already restored": (create_update_entry("R", OLD, NEW), OLD, {}, "already-done", UNCHANGED),
    "a replacement that is already restored under another id": (
        create_update_entry("R", OLD, NEW),
        OLD | {"physicalId": "x"},
        {},
        "already-done",
        UNCHANGED,
    ),
    "a replacement with a mismatched record": (create_update_entry("R", OLD, NEW), OTHER, {}, "mismatch", UNCHANGED),
    "a retained old resource": (
        create_update_entry("R", OLD | RETAIN_ON_REPLACE, NEW),
        NEW,
        {},
        "readopt",
        OLD | RETAIN_ON_REPLACE,
    ),
    "said to be retained": (create_update_entry("R", OLD, NEW, oldResourceRetained=True), NEW, {}, "readopt", OLD),
    "said not to be retained": (
        create_update_entry("R", OLD | RETAIN_ON_REPLACE, NEW, oldResourceRetained=False),
        NEW,
        {},
        "recreate",
        OLD | RETAIN_ON_REPLACE,
    ),
    "an old resource that may survive": (
        create_update_entry("R", OLD, NEW, oldResourceMaySurvive="deferred"),
        NEW,
        {},
        "readopt-or-recreate",
        OLD,
    ),
    "one id for both resources": (
        create_update_entry("R", OLD, UPDATED, oldDeletedBeforeCreate=True),
        UPDATED,
        {},
        "recreate",
        OLD,
    ),
    "one id for both, and already restored": (
        create_update_entry("R", OLD, UPDATED, oldDeletedBeforeCreate=True),
        with_properties(OLD, Tags=[]),
        {},
        "already-done",
        UNCHANGED,
    ),
    "one id for both, and retained": (
        create_update_entry("R", OLD, UPDATED, oldDeletedBeforeCreate=True),
        UPDATED | RETAIN_ON_REPLACE,
        {"version": MODERN_SCHEMA},
        "refused",
        UNCHANGED,
    ),
    "a changed type": (
        create_update_entry("R", OLD, DB | {"physicalId": OLD["physicalId"]}),
        DB | {"physicalId": OLD["physicalId"]},
        {},
        "recreate",
        OLD,
    ),
    "two old types": (
        create_update_entry("R", OLD, NEW, previousResourceType="AWS::SNS::Topic"),
        NEW,
        {},
        "refused",
        UNCHANGED,
    ),
}

FAILED_CASES = {
    "without revertFailed": (
        create_failed_entry("UPDATE", "R", UPDATED, previousState=OLD),
        OLD,
        {},
        "failed-left",
        UNCHANGED,
    ),
    "a delete": (create_failed_entry("DELETE", "R", OLD), OLD, REVERT_FAILED, "failed-no-change", UNCHANGED),
    "a create with no id": (
        create_failed_entry("CREATE", "R", NEW, physicalId=None),
        None,
        REVERT_FAILED,
        "failed-no-id",
        UNCHANGED,
    ),
    "a create with no record": (
        create_failed_entry("CREATE", "R", NEW),
        None,
        REVERT_FAILED,
        "failed-no-change",
        UNCHANGED,
    ),
    "a create with a mismatched record": (
        create_failed_entry("CREATE", "R", NEW),
        OTHER,
        REVERT_FAILED,
        "failed-no-change",
        UNCHANGED,
    ),
    "the same, modern schema": (
        create_failed_entry("CREATE", "R", NEW),
        OTHER,
        REVERT_FAILED | {"version": MODERN_SCHEMA},
        "mismatch",
        UNCHANGED,
    ),
    "a create with its record": (create_failed_entry("CREATE", "R", NEW), NEW, REVERT_FAILED, "delete", None),
    "the same, retained": (create_failed_entry("CREATE", "R", NEW), NEW | RETAIN, REVERT_FAILED, "retain", None),
    "an update with no record": (
        create_failed_entry("UPDATE", "R", UPDATED, previousState=OLD),
        None,
        REVERT_FAILED,
        "absent",
        UNCHANGED,
    ),
    "an update": (
        create_failed_entry("UPDATE", "R", UPDATED, previousState=OLD),
        OLD,
        REVERT_FAILED,
        "failed-revert",
        OLD,
    ),
    "an update, orphaned": (
        create_failed_entry("UPDATE", "R", UPDATED, previousState=OLD),
        OLD,
        REVERT_FAILED | ORPHAN,
        "failed-revert",
        OLD,
    ),
    "a change of type": (
        create_failed_entry("UPDATE", "R", DB, previousState=OLD),
        OLD,
        REVERT_FAILED,
        "mismatch",
        UNCHANGED,
    ),
    "create first": (
        create_failed_entry("UPDATE", "R", OLD, previousState=OLD, replacementOrphaned="create-first"),
        OLD,
        REVERT_FAILED,
        "failed-no-change",
        UNCHANGED,
    ),
    "delete first": (
        create_failed_entry("UPDATE", "R", OLD, previousState=OLD, replacementOrphaned="delete-first"),
        OLD,
        REVERT_FAILED,
        "unrecoverable",
        UNCHANGED,
    ),
    "leaked": (LEAKED_CREATE, None, {}, "delete", UNCHANGED),
    "leaked by a replacement": (
        LEAKED_CREATE | {"replacedPhysicalId": OLD["physicalId"]},
        OLD,
        {},
        "delete",
        UNCHANGED,
    ),
    "leaked, and retained": (LEAKED_CREATE | RETAIN, None, {}, "retain", UNCHANGED),
    "leaked, and orphaned": (LEAKED_CREATE, None, ORPHAN, "failed-left", UNCHANGED),
    "leaked, and tracked": (LEAKED_CREATE, NEW, {}, "mismatch", UNCHANGED),
    "leaked, and another stack's": (
        LEAKED_CREATE,
        None,
        {"external_ids": {("AWS::SQS::Queue", NEW["physicalId"])}},
        "mismatch",
        UNCHANGED,
    ),
    "leaked, and among the orphans": (
        LEAKED_CREATE,
        None,
        {"fields": {"orphans": [{"logicalId": "X", "state": NEW}]}},
        "mismatch",
        UNCHANGED,
    ),
    "possibly owned by a later deploy": (
        LEAKED_CREATE | {"physicalIdRecoveredFromError": False},
        None,
        REVERT_FAILED,
        "mismatch",
        UNCHANGED,
    ),
}


@pytest.mark.parametrize(
    ("kind", "case"), [*(("completed", case) for case in COMPLETED_CASES), *(("failed", case) for case in FAILED_CASES)]
)
def test_planner_selects_action_for_each_rule(kind, case):
    operation, current, options, action, record = (COMPLETED_CASES if kind == "completed" else FAILED_CASES)[case]
    segment = create_segment(operation) if kind == "completed" else create_segment(failed_entries=[operation])

    (step,), after = plan_rollback({"R": current} if current else {}, segment, **options)

    assert step.action == action
    assert after["resources"].get("R") == (current if record is UNCHANGED else record)


REFUSED_CASES = {
    "custom resource": (create_creation_entry("R", create_resource("Custom::Seed", "x")), "custom resource"),
    "nested stack": (
        create_creation_entry("R", create_resource("CloudFormation::Stack", "x", provisionedBy="cc-api")),
        "nested stack",
    ),
    "unknown type": (create_creation_entry("R", create_resource("Future::Thing", "x")), "cannot delete"),
    "unknown field": (create_creation_entry("R", NEW, mustNotDelete=True), "mustNotDelete"),
    "unknown value": (create_update_entry("R", OLD, NEW, oldResourceMaySurvive="perhaps"), "oldResourceMaySurvive"),
    "text for a boolean": (create_update_entry("R", OLD, NEW, oldResourceRetained="false"), "oldResourceRetained"),
    "masked value": (create_update_entry("R", with_properties(OLD, KmsMasterKeyId="***"), UPDATED), "***"),
    "unknown reference": (
        create_update_entry("R", with_properties(OLD, KmsMasterKeyId="{{resolve:vault:" + SECRET + "}}"), UPDATED),
        "dynamic reference",
    ),
    "unknown property": (
        create_update_entry(
            "R", create_resource("IAM::Policy", "p", {"Future": SECRET}), create_resource("IAM::Policy", "p")
        ),
        "cannot restore the property Future",
    ),
    "no way to create": (
        create_update_entry("R", create_resource("IAM::AccessKey", "a"), create_resource("IAM::AccessKey", "b")),
        "cannot create",
    ),
}


@pytest.mark.parametrize("case", REFUSED_CASES)
def test_planner_refuses_and_suggests_orphan_when_operation_is_unsupported(case):
    operation, expected_text = REFUSED_CASES[case]
    current = {name: operation[name] for name in ("physicalId", "resourceType", "properties", "provisionedBy")}

    (step,), after = plan_rollback({"R": current}, create_segment(operation))

    assert (step.action, after["resources"]) == ("refused", {"R": current})
    assert expected_text in step.note
    assert "`orphan`" in step.note
    assert SECRET not in step.note
    assert list_actions(plan_rollback({"R": current}, create_segment(operation), orphan=["R"])[0]) == [("R", "orphan")]


def test_planner_refuses_entries_when_segment_has_unknown_field():
    (step,), _ = plan_rollback({"R": NEW}, create_segment(create_creation_entry("R", NEW), protectedIds=["R"]))
    assert (step.action, "protectedIds" in step.note) == ("refused", True)


def test_planner_holds_back_dependencies_when_dependent_is_refused():
    records = {
        "Seed": create_resource("Custom::Seed", "x", {}, "Mid"),
        "Mid": NEW | {"dependencies": ["Base"]},
        "Base": OLD,
        "Free": OTHER,
    }

    steps, _ = plan_rollback(
        records, create_segment(*(create_creation_entry(name, record) for name, record in records.items()))
    )

    assert list_actions(steps) == [("Seed", "refused"), ("Free", "delete"), ("Mid", "held-back"), ("Base", "held-back")]


def test_planner_holds_back_revert_when_dependency_cannot_be_recreated():
    old, new = (create_resource("IAM::AccessKey", id) for id in "ab")
    deploy = create_segment(
        create_update_entry("Key", old, new), create_update_entry("R", OLD | {"dependencies": ["Key"]}, UPDATED)
    )
    assert list_actions(plan_rollback({"Key": new, "R": UPDATED}, deploy)[0]) == [
        ("Key", "refused"),
        ("R", "held-back"),
    ]


def test_planner_skips_delete_when_another_record_tracks_resource():
    steps, after = plan_rollback({"Jobs": OLD, "Renamed": OLD}, create_segment(create_creation_entry("Renamed", OLD)))
    assert (list_actions(steps), after["resources"]) == ([("Renamed", "shared")], {"Jobs": OLD})


@pytest.mark.parametrize(("record", "options"), [(OLD | RETAIN, {}), (OLD, {"orphan": ["Kept"]})])
def test_planner_skips_delete_when_another_create_keeps_resource(record, options):
    steps, _ = plan_rollback(
        {"Kept": record, "Twin": OLD},
        create_segment(create_creation_entry("Kept", OLD), create_creation_entry("Twin", OLD)),
        **options,
    )
    assert dict(list_actions(steps))["Twin"] == "shared"


def test_planner_skips_delete_when_create_adopted_retained_resource():
    renamed = create_segment(
        create_creation_entry("Renamed", OLD), create_entry("DELETE", "Jobs", OLD, previousState=OLD | RETAIN)
    )
    assert dict(list_actions(plan_rollback({"Renamed": OLD}, renamed)[0]))["Renamed"] == "shared"

    orphans = {"orphans": [{"logicalId": "Jobs", "orphanedAt": 1, "state": OLD | RETAIN}]}
    steps, _ = plan_rollback(
        {"Renamed": OLD}, create_segment(create_creation_entry("Renamed", OLD)), version=MODERN_SCHEMA, fields=orphans
    )
    assert list_actions(steps) == [("Renamed", "shared")]


@pytest.mark.parametrize(("peer", "action"), [("sg-app", "shared"), ("sg-other", "delete")])
def test_planner_keeps_security_group_rule_when_another_record_declares_it(peer, action):
    traffic = {"GroupId": "sg-db", "IpProtocol": "tcp", "FromPort": 5432, "ToPort": 5432}
    existing = create_resource(
        "EC2::SecurityGroupIngress", "sg-db|tcp|5432|5432", traffic | {"SourceSecurityGroupId": "sg-app"}
    )
    added = with_properties(existing, SourceSecurityGroupId=peer, Description="renamed")
    records = {"Kept": existing | {"attributes": {"Id": "sgr-1"}}, "Added": added}
    assert list_actions(plan_rollback(records, create_segment(create_creation_entry("Added", added)))[0]) == [
        ("Added", action)
    ]


def test_planner_omits_id_from_note_when_id_is_secret():
    old, new = (create_resource("AppSync::ApiKey", f"api|{key}", {"ApiId": "api"}) for key in (SECRET, "new"))
    (step,), _ = plan_rollback({"R": new}, create_segment(create_update_entry("R", old | RETAIN_ON_REPLACE, new)))
    assert (step.action, SECRET in step.note) == ("readopt", False)


def test_planner_deletes_resource_when_same_id_has_different_parent():
    first, second = (create_resource("ApiGateway::Stage", "prod", {"RestApiId": api}) for api in "ab")
    assert list_actions(
        plan_rollback({"A": first, "B": second}, create_segment(create_creation_entry("B", second)))[0]
    ) == [("B", "delete")]


@pytest.mark.parametrize(("record", "action"), [(NEW, "imported"), (OTHER, "mismatch")])
def test_planner_skips_entry_when_resource_was_imported_after_deploy(record, action):
    assert list_actions(
        plan_rollback({"R": record}, create_segment(create_creation_entry("R", NEW), **create_import_fields(record)))[0]
    ) == [("R", action)]


def test_planner_keeps_leaked_resource_when_later_deploy_superseded_it():
    assert (
        plan_rollback({}, create_segment(failed_entries=[LEAKED_CREATE], supersededLogicalIds=["R"]))[0][0].action
        == "mismatch"
    )
    steps, _ = plan_rollback(
        {"R": NEW | RETAIN},
        create_segment(failed_entries=[LEAKED_CREATE]),
        create_segment(create_creation_entry("R", NEW)),
    )
    assert list_actions(steps) == [("R", "retain"), ("R", "mismatch")]


def test_planner_notes_data_loss_and_cleanup_when_entry_is_replacement():
    (step,), _ = plan_rollback({"R": NEW}, create_segment(create_update_entry("R", OLD, NEW)))
    assert "re-created empty" in step.note
    assert "new resource is deleted with any data" in step.note
    (step,), _ = plan_rollback(
        {"R": NEW | RETAIN_ON_REPLACE},
        create_segment(create_update_entry("R", OLD | RETAIN_ON_REPLACE, NEW)),
        version=MODERN_SCHEMA,
    )
    assert "new resource stays in AWS" in step.note


def test_planner_reverts_secret_before_its_dependents():
    old = create_resource("SecretsManager::Secret", "arn", {"GenerateSecretString": {"PasswordLength": 20}})
    new, reader = with_properties(old, GenerateSecretString={}), {"dependencies": ["Secret"]}

    steps, _ = plan_rollback(
        {"Secret": new, "R": UPDATED},
        create_segment(create_update_entry("Secret", old, new), create_update_entry("R", OLD | reader, UPDATED)),
    )

    assert list_actions(steps) == [("Secret", "revert"), ("R", "revert")]
    assert "new random value" in steps[0].note


@pytest.mark.parametrize("fields", [{"imports": [{"sourceRegion": "eu-west-1"}]}, {"parentStack": "Root"}])
def test_planner_refuses_secret_name_when_region_is_ambiguous(fields):
    def plan_action(token, **extra_fields):
        before = with_properties(OLD, KmsMasterKeyId=token) | extra_fields
        return plan_rollback({"R": UPDATED}, create_segment(create_update_entry("R", before, UPDATED)), fields=fields)[
            0
        ][0].action

    name_reference = "{{resolve:ssm:/key}}"
    assert plan_action(name_reference) == "refused"
    assert plan_action(name_reference, referenceProvenance={name_reference: {"region": "eu-west-1"}}) == "revert"
    assert (
        plan_action("{{resolve:secretsmanager:arn:aws:secretsmanager:eu-west-1:1:secret:a-b:SecretString:k::}}")
        == "revert"
    )


def test_working_state_updates_generations_and_orphans_when_schema_is_modern():
    superseded = [{"logicalId": "R", "state": OLD}, {"logicalId": "X", "state": OTHER}]
    fields = {"stackInstanceId": "u", "skippedOutputs": {"Url": "d"}, "supersededResources": superseded}
    records = {"R": NEW, "Kept": DB | RETAIN, "Gone": create_resource("SNS::Topic", "t", nameGeneration=2)}
    replaced = create_update_entry("R", OLD, NEW, oldResourceMaySurvive="deferred", nameGeneration=3)
    creates = (create_creation_entry(name, records[name]) for name in ("Kept", "Gone"))

    _, after = plan_rollback(records, create_segment(replaced, *creates), version=MODERN_SCHEMA, fields=fields)

    assert after["resources"] == {"R": OLD | {"nameGenerationHigh": 3}}
    assert after["supersededResources"] == superseded[1:]
    assert after["retiredNameGenerations"] == {"Kept": 0, "Gone": 2}
    assert [(orphan["logicalId"], orphan["state"]) for orphan in after["orphans"]] == [("Kept", DB | RETAIN)]
    assert "skippedOutputs" not in after
    assert after["version"] == MODERN_SCHEMA


def test_journal_keeps_unknown_fields_and_supersedes_ids_when_segment_is_removed():
    older = create_segment(create_creation_entry("A", NEW), runId="first")
    journal = create_journal(older, create_segment(create_creation_entry("B", OLD), supersededLogicalIds=["C"])) | {
        "future": 1
    }

    remaining = json.loads(
        Journal.parse(json.dumps(journal).encode(), "j").encode_without_newest_segment(supersede=True)
    )

    assert remaining == journal | {"segments": [older | {"supersededLogicalIds": ["C", "B"]}]}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"{", Reason.DAMAGED_STATE),
        (b'\xef\xbb\xbf{"journalVersion": 1, "segments": []}', Reason.DAMAGED_STATE),
        (b'{"journalVersion": 2, "segments": 0}', Reason.UNSUPPORTED_STATE),
        (b'{"journalVersion": true, "segments": []}', Reason.UNSUPPORTED_STATE),
        (b'{"journalVersion": 1, "segments": {}}', Reason.DAMAGED_STATE),
        (b'{"journalVersion": 1, "segments": [{"operations": [], "initialDeploy": "true"}]}', Reason.DAMAGED_STATE),
        (b'{"journalVersion": 1, "x": ' + b"[" * 100_000, Reason.LIMIT_EXCEEDED),
    ],
    ids=range(7),
)
def test_journal_parse_raises_when_body_is_invalid(body, reason):
    with pytest.raises(TerminalError, match="the journal") as raised:
        Journal.parse(body, "the journal")
    assert raised.value.reason is reason


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def iter_slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_slots(value[key])


@settings(max_examples=300)
@given(st.data())
def test_planner_plans_or_raises_terminal_error_when_input_is_corrupt(data):
    policy = create_resource("IAM::Policy", "p", {"Roles": ["r"], "PolicyName": "p"}, "R", attributes={"Arn": "a"})
    records = {"R": NEW | RETAIN_ON_REPLACE, "P": policy | SNAPSHOT, "U": UPDATED}
    operations = (
        create_update_entry("R", OLD, NEW, oldResourceRetained=False),
        create_creation_entry("P", policy),
        create_update_entry("U", OLD, UPDATED),
    )
    inputs = json.loads(
        json.dumps(
            [records, create_segment(*operations, failed_entries=[LEAKED_CREATE], **create_import_fields(OTHER))]
        )
    )
    container, key = data.draw(st.sampled_from([slot for part in inputs for slot in iter_slots(part)]))
    container[key] = data.draw(JSON_VALUES)

    with suppress(TerminalError):
        steps, _ = plan_rollback(*inputs, revert_failed=True)
        (segment,) = inputs[1:]
        assert len(steps) == len(segment["operations"]) + len(segment["failedOperations"])


@given(st.lists(st.lists(st.integers(0, 7), max_size=3), min_size=8, max_size=8))
def test_iter_deletion_levels_yields_each_node_once_with_dependents_first(edges):
    graph = dict(enumerate(edges))
    assert sorted(key for level in iter_deletion_levels(graph) for key in level) == list(graph)
    acyclic = {
        key: [dependency for dependency in dependencies if dependency < key] for key, dependencies in graph.items()
    }
    depths = {key: depth for depth, level in enumerate(iter_deletion_levels(acyclic)) for key in level}
    assert all(depths[key] < depths[dependency] for key, dependencies in acyclic.items() for dependency in dependencies)
