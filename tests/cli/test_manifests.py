import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stateshift.api.reasons import Reason
from stateshift.cli import yaml_files
from stateshift.cli.manifests import Manifests, load_manifests
from stateshift.core.errors import TerminalError

VALID_YAML = """\
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: split
spec:
  storeRef: {name: prod}
  stack: App
  moves:
    - {from: Queue, to: Fila_é}
    - {from: Db, to: Store}
"""
BODY = yaml.safe_load(VALID_YAML)
EXPORTED = BODY | {"metadata": {"name": "split", "uid": "1", "namespace": "default"}, "status": {"conditions": []}}


def parse_resources(content):
    manifests = Manifests("default")
    for document in yaml_files.parse_documents("a.yaml", content if isinstance(content, bytes) else content.encode()):
        manifests.add_document(document)
    return manifests.run_resources


def get_parse_error(content):
    with pytest.raises(TerminalError) as exception_info:
        parse_resources(content)
    return exception_info.value


EQUIVALENT_INPUTS = {
    "byte order mark": "\ufeff" + VALID_YAML,
    "CRLF": VALID_YAML.replace("\n", "\r\n"),
    "UTF-16, as PowerShell redirects": VALID_YAML.encode("utf-16"),
    "no last newline": VALID_YAML.rstrip(),
    "comments and empty documents": f"# Why.\n---\n---\n{VALID_YAML}...\n---\n# The end.\n",
    "an empty field": VALID_YAML + "  forget:\n",
    "other kinds": f"kind: Deployment\napiVersion: apps/v1\nwhen: !Ref x\n---\n{VALID_YAML}",
    "twice": f"{VALID_YAML}---\n{VALID_YAML}",
    "a merge key": VALID_YAML.replace("- {from: Queue", "- &a {from: Queue").replace("{from: Db", "{<<: *a, from: Db"),
    "JSON with tabs": json.dumps(BODY, indent="\t"),
    "kubectl get": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [EXPORTED]}),
    "a JSON array": json.dumps([BODY]),
}


@pytest.mark.parametrize("content", EQUIVALENT_INPUTS.values(), ids=EQUIVALENT_INPUTS)
def test_manifests_parse_identically_when_encoding_or_layout_differs(content):
    (request,) = parse_resources(content)
    assert [(move.from_, move.to) for move in request.spec.moves] == [("Queue", "Fila_é"), ("Db", "Store")]
    assert request == parse_resources(VALID_YAML)[0]


INVALID_INPUTS = [
    (VALID_YAML.replace("moves:", "move:"), "a.yaml:8: spec.move: no such field. The nearest is `moves`."),
    (VALID_YAML.replace("  moves:", "moves:"), "a.yaml:8: moves: no such field at this level. Check its indentation."),
    (VALID_YAML.replace("name: split", "name: split\n  namspace: a"), "The nearest is `namespace`"),
    (VALID_YAML.replace("from: Db", "from: 0123"), "a.yaml:10: spec.moves[1].from: YAML reads this as a number"),
    (VALID_YAML.replace("to: Store", "to: No"), "YAML reads this as true or false"),
    (VALID_YAML.replace("stack: App", "stack: 2026-13-45"), "an invalid date or number"),
    (VALID_YAML.replace("  stack: App\n", ""), "a.yaml:5: spec.stack: is required."),
    (VALID_YAML + "  stack: Data\n", "a.yaml:11: `stack` is given twice, first on line 7."),
    (VALID_YAML + VALID_YAML, "add the missing `-` or `---`"),
    (f"{VALID_YAML}---\n{VALID_YAML.replace('App', 'Data')}", "is also at a.yaml:1, with another spec"),
    (VALID_YAML.replace("v1alpha1", "v1"), "apiVersion: must be stateshift.dev/v1alpha1"),
    (VALID_YAML.replace("StateRefactor", "Refactor"), "kind: must be one of"),
    (VALID_YAML.replace("  stack", "\tstack"), "a.yaml:7: this is not valid YAML"),
    (VALID_YAML.replace("App", "!!python/name:os.getcwd ''"), "this is not valid YAML"),
    (VALID_YAML.replace("name: split", "name: Split"), "a.yaml:4: metadata.name: must be lower-case letters"),
    ("\n", "a.yaml is empty"),
    (VALID_YAML.encode("latin-1"), "Save it as UTF-8"),
]


@pytest.mark.parametrize(("content", "message"), INVALID_INPUTS, ids=[message for _, message in INVALID_INPUTS])
def test_manifests_report_error_with_location_when_input_is_invalid(content, message):
    assert message in get_parse_error(content).message


OVERSIZED_INPUTS = {
    "size": lambda: b"#" * (yaml_files.MAX_BYTES + 1),
    "nesting": lambda: "- " * 100_000,
    "aliases": lambda: "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    "aliases of a long text": lambda: f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]",
    "an alias of itself": lambda: "a: &a [*a]",
}


@pytest.mark.parametrize("content", OVERSIZED_INPUTS.values(), ids=OVERSIZED_INPUTS)
def test_manifests_reject_input_when_limit_is_exceeded(content):
    assert get_parse_error(content()).reason is Reason.LIMIT_EXCEEDED


def test_manifests_generate_unique_name_when_generate_name_is_set():
    first, second = (
        parse_resources(VALID_YAML.replace("name: split", "generateName: split-"))[0].metadata.name for _ in range(2)
    )
    assert first != second
    assert first.startswith("split-")


def test_get_config_map_returns_text_and_binary_data(tmp_path):
    file = tmp_path / "a.yaml"
    file.write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: t}, data: {a: é}, binaryData: {b: AAE=}}")
    assert load_manifests([str(file)]).get_config_map("default", "t") == {"a": "é".encode(), "b": b"\x00\x01"}


def test_load_manifests_names_file_when_it_is_missing(tmp_path):
    with pytest.raises(TerminalError, match=r"nowhere\.yaml: No such file"):
        load_manifests([str(tmp_path / "nowhere.yaml")])


YAML_TOKENS = [*"-:[]{},\"'#?|>%@\t\n \x00", "&a ", "*a", "<<: ", "? ", "---\n", "~", "1", ".inf", '"\\ud800"', "1e999"]
YAML_TOKENS += [
    f"!!{tag} " for tag in ("set", "omap", "pairs", "binary", "int", "float", "bool", "timestamp", "str", "map")
]


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, len(VALID_YAML)), st.integers(0, 12), st.sampled_from(YAML_TOKENS)), max_size=3)
)
def test_manifests_parse_or_raise_terminal_error_when_input_is_mutated(edits):
    text = VALID_YAML
    for offset, length, token in edits:
        text = text[:offset] + token + text[offset + length :]
    try:
        assert all(request.kind == "StateRefactor" for request in parse_resources(text))
    except TerminalError as error:
        assert error.message.startswith("a.yaml")  # noqa: PT017
