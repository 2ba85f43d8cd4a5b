"""States and moves recorded from the real binaries."""

import json
import re
import shutil

import pytest

from stateshift.api.reasons import Reason
from testenv.terraform import TerraformProject
from tests.helpers import corpus
from tests.helpers.store import create_move, create_refactor, create_rollback
from tests.helpers.terraform import APP, DATA, TerraformStore, index_dependencies, index_ids

CASES = [case for case in corpus.list_cases("terraform") if (case / "case.json").exists()]

REFUSED = {
    "chain": Reason.ADDRESS_NOT_FOUND,  # Its links are listed last first, which `state mv` refuses too.
    "cross-type": Reason.UNSAFE_MOVE,
    "cycle": Reason.DESTINATION_OCCUPIED,
    "destination-occupied": Reason.DESTINATION_OCCUPIED,
    "keyed-to-one-instance": Reason.INVALID_ADDRESS,
    "public-legacy-simple": Reason.UNSAFE_MOVE,  # It would leave a number and a string as keys of one resource.
    "two-into-one": Reason.DESTINATION_OCCUPIED,
}


def for_each_case(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def load_metadata(case):
    return json.loads((case / "case.json").read_text())


def load_case(minio, case, order=list):
    """Return a store with the states of `case`, and a refactor with its moves."""
    metadata, store = load_metadata(case), TerraformStore(minio)
    store.secrets["STATESHIFT_PASSPHRASE"] = metadata.get("passphrase")
    for stack, name in ((APP, "before.tfstate"), (DATA, "before.dest.tfstate")):
        if (case / name).exists():
            store.save(stack, (case / name).read_bytes())
    destination = {"toStack": DATA} if metadata.get("cross_state") else {}
    moves = [
        create_move(move["from"], move["to"], **destination) for move in order(metadata["moves"]) if "from" in move
    ]
    forget = [move["forget"] for move in metadata["moves"] if "forget" in move]
    return store, create_refactor(stack=APP, moves=moves, forget=forget, createStack=True)


def load_document(case, name):
    return json.loads((case / name).read_text()) if (case / name).exists() else None


def load_plaintext(store, stack):
    """Return the state. Only an encrypted state is read through stateshift."""
    if "encrypted_data" not in (store.load(stack) or {}):
        return store.load(stack)
    entries = store.create_state_set().primary_backend.states.read(stack).entries.values()
    return {"resources": [json.loads(bytes(entry.text)) for entry in entries]}


@for_each_case([case for case in CASES if case.name not in REFUSED])
def test_move_matches_real_tool_and_undo_restores_bytes_when_case_is_supported(minio, case):
    store, request = load_case(minio, case)
    metadata, before = load_metadata(case), {stack: store.read(stack) for stack in store.stacks}
    after = load_document(case, "after.plain.json") or load_document(case, "after.tfstate")

    write_count = 2 if store.assert_applied(request).plan.changes else 0

    if after is None:
        assert sorted(store.read_ids(APP)) == sorted(metadata["expected"]["addresses_after"])
    else:
        assert index_ids(load_plaintext(store, APP)) == index_ids(after)
        assert index_ids(load_plaintext(store, DATA)) == index_ids(load_document(case, "after.dest.tfstate"))
    if metadata["method"] == "moved":
        assert store.read_dependencies(APP) == index_dependencies(after)

    store.assert_applied(create_rollback("undo-split", undo={"name": "split"}, guard=False))

    for stack, body in before.items() if "passphrase" not in metadata else ():
        assert store.load(stack) == json.loads(body) | {"serial": json.loads(body)["serial"] + write_count}
        if "credit" not in metadata:  # Those were typed by hand, in a layout of their own.
            assert strip_serial(store.read(stack)) == strip_serial(body)


def strip_serial(body):
    return re.sub(rb'"serial": ?\d+', b"", body, count=1)


@for_each_case([case for case in CASES if case.name in REFUSED])
def test_move_is_refused_when_real_tool_destroys_or_partly_applies(minio, case):
    store, request = load_case(minio, case)
    store.assert_rejected(request, REFUSED[case.name])


@for_each_case([case for case in CASES if case.name == "chain"])
def test_chain_matches_moved_blocks_when_moves_are_in_order(minio, case):
    store, request = load_case(minio, case, order=reversed)
    store.assert_applied(request)
    assert store.read_ids(APP) == index_ids(load_document(case, "after.tfstate"))


def has_clean_offline_plan(case):
    """The real tool left nothing to do, and the code needs no provider that is not built in."""
    metadata, files = load_metadata(case), list(case.glob("config-after/**/*.tf"))
    is_clean = metadata["expected"].get("next_plan", "No changes") == "No changes" and case.name not in REFUSED
    return files and is_clean and not any("example.com" in file.read_text() for file in files)


@for_each_case([case for case in CASES if has_clean_offline_plan(case)])
def test_new_code_plans_no_changes_when_case_has_been_applied(minio, case, tmp_path):
    store, request = load_case(minio, case)
    store.assert_applied(request)
    shutil.copytree(case / "config-after", tmp_path, dirs_exist_ok=True)
    project = TerraformProject(tmp_path, load_metadata(case)["written_by"].split()[0], store.render_backend(APP)).init()
    assert "No changes" in project.require_clean_plan()
