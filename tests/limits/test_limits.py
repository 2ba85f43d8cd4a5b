"""The real CLI rejects input that exceeds a limit, in a process that has the chart's memory limit."""

import gzip
import json
import os
import resource
from functools import partial
from unittest import mock

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from stateshift.api.refactor import MAX_MOVES
from stateshift.core.errors import TerminalError
from tests.helpers import alchemy, cdkd, pulumi, terraform
from tests.helpers.command import save_manifests, start_cli, to_document
from tests.helpers.store import create_move

GIB = 2**30
parametrize_tools = pytest.mark.parametrize("tool", [cdkd, terraform, pulumi, alchemy], ids=lambda tool: tool.__name__)


def apply_rejected_manifests(store, directory, *manifests):
    """Run `apply`, assert that it fails without a write or a traceback, and return its output."""
    path = save_manifests(directory / "manifests.yaml", store.get_store("prod"), *manifests)
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_DATA, (GIB, GIB))
    initial_etags = store.list_etags()
    with (
        mock.patch.dict(os.environ, store.server.credentials),
        start_cli("apply", "-f", path, preexec_fn=limit_memory) as process,
    ):
        text = "".join(process.communicate(timeout=60))
    assert (process.returncode, store.list_etags()) == (1, initial_etags)
    assert "Traceback" not in text
    return text


@pytest.mark.parametrize(("suffix", "compress"), [(".json.gz", gzip.compress), (".json.zst", zstandard.compress)])
def test_apply_rejects_state_when_it_decompresses_to_8_gib(minio, tmp_path, suffix, compress):
    store = pulumi.create_sample_store(minio, suffix=suffix)
    store.put(store.get_state_key(pulumi.APP), compress(b" " * 2**23) * 1024)
    assert "512 MiB" in apply_rejected_manifests(store, tmp_path, pulumi.RENAME)


@parametrize_tools
def test_apply_rejects_state_when_nested_a_million_levels_deep(minio, tmp_path, tool):
    store = tool.create_sample_store(minio)
    for key in store.list_etags():
        if (body := store.get(key)).startswith(b"{"):
            store.put(key, b'{"deep": ' + b"[" * 10**6 + b"]" * 10**6 + b"," + body[1:])
    assert "LimitExceeded" in apply_rejected_manifests(store, tmp_path, tool.RENAME)


def test_apply_rejects_manifest_when_move_count_exceeds_limit(minio, tmp_path):
    manifest = to_document(cdkd.RENAME)
    manifest["spec"]["moves"] = json.loads(json.dumps([create_move("A", "B")] * (MAX_MOVES + 1)))
    assert f"at most {MAX_MOVES}" in apply_rejected_manifests(cdkd.create_sample_store(minio), tmp_path, manifest)


@parametrize_tools
def test_stack_name_stays_inside_prefix_when_accepted(minio, tool):
    store = tool.create_sample_store(minio)
    backend = store.create_state_set().primary_backend
    fragments = st.sampled_from(
        ["/", "/", ".", "..", "a", "eu-west-1", "\\", "%2e", "\n", "\0", "_stateshift", "é", " "]
    )

    @given(st.lists(fragments, max_size=6).map("".join) | st.text())
    def check_stack_name(text):
        try:
            stack = backend.states.normalize_stack_name(text)
        except TerminalError:
            return
        for location in (backend.states.get_state_uri(stack), backend.locker.get_lock_uri(stack)):
            assert location.startswith(f"s3://{store.bucket}/{store.prefix}/")
            assert {".", "..", "_stateshift"}.isdisjoint(location.split("/"))

    check_stack_name()
