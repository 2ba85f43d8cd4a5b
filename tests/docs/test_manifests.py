"""Every stateshift manifest in the README, the docs and the examples is valid."""

import json
import re

import pytest
import yaml

from stateshift.api.kinds import KINDS
from stateshift.api.model import GROUP
from stateshift.cli import manifests
from testenv.chart import Release
from testenv.servers import ROOT

_FENCE = re.compile(r"^( *)```ya?ml\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def list_yaml_snippets():
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]):
        page = path.read_text()
        for block in _FENCE.finditer(page):
            yield f"{path.relative_to(ROOT)}:{len(page[: block.start()].splitlines()) + 1}", block[2]
    for path in sorted(ROOT.glob("examples/**/*.y*ml")):
        yield str(path.relative_to(ROOT)), path.read_text()


def parse_manifests(text):
    """Return the stateshift manifests in `text`. A fragment without apiVersion and kind only has to be valid YAML."""
    documents = [document for document in yaml.safe_load_all(text) if isinstance(document, dict)]
    return [
        document for document in documents if document.get("kind") in KINDS or GROUP in document.get("apiVersion", "")
    ]


SNIPPETS = dict(list_yaml_snippets())


@pytest.mark.parametrize("location", SNIPPETS)
def test_load_manifests_accepts_documented_manifest(location, tmp_path):
    for document in parse_manifests(SNIPPETS[location]):
        (tmp_path / "manifest.yaml").write_text(yaml.safe_dump(document))
        loaded = manifests.load_manifests([str(tmp_path / "manifest.yaml")])
        assert len(loaded.stores or loaded.run_resources) == 1


def test_api_server_accepts_all_documented_manifests(cluster):
    cluster.run_kubectl("create", "namespace", "manual")
    documents = [
        document | {"metadata": document["metadata"] | {"namespace": "manual"}}
        for text in SNIPPETS.values()
        for document in parse_manifests(text)
    ]
    stream = "\n".join(json.dumps(document, default=lambda timestamp: timestamp.isoformat()) for document in documents)

    created = cluster.run_kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=stream)

    assert len(created.stdout.splitlines()) == len(documents) > 10


@pytest.mark.parametrize(
    "location", [location for location, text in SNIPPETS.items() if text.startswith("# values.yaml")]
)
def test_chart_accepts_documented_values(location):
    assert Release(**yaml.safe_load(SNIPPETS[location])).get_object("Deployment")
