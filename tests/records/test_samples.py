"""A run that a release stored is reported, resumed and undone with the same results as in that release."""

import json

import pytest

from stateshift.api.kinds import KINDS
from tests.records.fixtures import (
    SAMPLE_PATHS,
    create_undo_requests,
    format_sample_id,
    load_environment,
    summarize_result,
)


@pytest.mark.parametrize("path", SAMPLE_PATHS, ids=format_sample_id)
def test_run_reports_resumes_and_is_undone_when_stored_by_a_release(request, path):
    sample = json.loads(path.read_text())
    environment = load_environment(sample, request.getfixturevalue)
    store = environment.primary
    manifests = [KINDS[document["kind"]].model_validate(document) for document in sample["manifests"]]

    assert [summarize_result(store.create_runner().get_status(manifest)) for manifest in manifests] == sample["status"]

    results = [store.apply(manifest) for manifest in manifests]
    assert list(map(summarize_result, results)) == sample["apply"], [result.message for result in results]
    assert [result.is_resumed for result in results] == [status["open"] for status in sample["status"]]
    assert environment.list_objects() == sample["objectsAfterApply"]
    assert environment.read_parameters() == sample["parametersAfterApply"]

    results = [store.apply(manifest, approve=True) for manifest in create_undo_requests(manifests)]
    assert list(map(summarize_result, results)) == sample["undo"], [result.message for result in results]
    assert environment.list_objects() == sample["objectsAfterUndo"]
    assert [name for fixture in environment.stores.values() for name in fixture.list_locks_and_markers()] == []
