import pytest
import yaml

from stateshift.api.reasons import Reason
from testenv.servers import ROOT
from tests.helpers.alchemy import APP, AlchemyStore, DeployResult, to_old_generation
from tests.helpers.corpus import DATA_DIRECTORY, list_cases
from tests.helpers.store import create_manifest, create_move, create_refactor, create_rollback


def test_rename_matches_alchemy_output_when_input_is_real_state(minio):
    case = DATA_DIRECTORY / "alchemy" / "beta80-rename"
    actual_store = AlchemyStore(minio).upload(case / "before")
    expected_store = AlchemyStore(minio).upload(case / "after")
    actual_store.assert_applied(create_refactor(stack=APP, moves=[create_move("Bucket", "Assets", allowReplace=True)]))

    def read_addresses_and_dependents(store):
        fields = ("fqn", "logicalId", "namespace", "instanceId", "downstream")
        return {fqn: [row.get(field) for field in fields] for fqn, row in store.read_rows().items()}

    assert read_addresses_and_dependents(actual_store) == read_addresses_and_dependents(expected_store)
    assert actual_store.deploy_program(APP, list(expected_store.read_rows())) == DeployResult(updated=["Assets"])
    assert actual_store.read_rows() == expected_store.read_rows()


def test_rename_requires_pin_when_real_bucket_name_is_generated(minio):
    store = AlchemyStore(minio).upload(DATA_DIRECTORY / "alchemy" / "beta80-rename" / "before")
    store.assert_rejected(
        create_refactor(stack=APP, moves=[create_move("Bucket", "Assets")]), Reason.UNSAFE_MOVE, "pin: [bucketName]"
    )
    store.assert_applied(
        create_refactor(
            stack=APP, moves=[create_move("Bucket", "Assets", pin=["bucketName"]), create_move("Orders", "Sales")]
        )
    )


@pytest.mark.parametrize("case", list_cases("alchemy"), ids=lambda case: case.name)
def test_undo_restores_exact_bytes_when_every_corpus_row_was_renamed(minio, case):
    store = AlchemyStore(minio).upload(case / "before" if (case / "before").exists() else case)
    original = store.read_files()
    ((stage, rows),) = store.read_stages().items()
    request = create_refactor(
        stack=stage, moves=[create_move(fqn, f"Moved/{fqn}", allowReplace=True) for fqn in sorted(rows, reverse=True)]
    )
    if unfinished := [fqn for fqn, row in rows.items() if row["status"] not in ("created", "updated", "ran")]:
        store.assert_rejected(request, Reason.UNFINISHED_DEPLOY, *unfinished[:5])
        return
    store.assert_applied(request)
    deploy = store.preview_deploy(stage, [f"Moved/{fqn}" for fqn in rows])
    assert deploy == DeployResult(updated=[f"Moved/{fqn}" for fqn, row in rows.items() if "instanceId" in row])
    store.assert_applied(create_rollback(undo={"name": "split"}, guard=False))
    assert {key: body.rstrip() for key, body in store.read_files().items()} == original


def test_examples_apply_when_run_in_sequence_on_real_rows(minio):
    store = AlchemyStore(minio).upload(DATA_DIRECTORY / "alchemy" / "beta80-rename" / "before")
    stages = []
    for name in ("rename", "split", "undo"):
        example = yaml.safe_load((ROOT / "examples" / "alchemy" / f"{name}.yaml").read_text())
        store.assert_applied(create_manifest(example["kind"], example["metadata"]["name"], **example["spec"]))
        stages.append(store.read_contents())
    assert list(stages[1]["sales/prod"]) == ["Sales/Dead", "Sales/Jobs"]
    for fqn in ("Sales/Dead", "Sales/Jobs"):  # The undo replaces the guard and marks the change of stage in `old`.
        expected, actual = (stages[index][APP][fqn].pop("old") for index in (0, 2))
        guard = {"policy": "destroy", "guard": store.get_guard_owners()[fqn]}
        assert guard["guard"].startswith("StateRollback ")
        assert actual == to_old_generation(expected) | {"stateshift": guard}
    assert stages[2] == stages[0]
