"""The chart's alerts and dashboard, in a real Prometheus that scrapes an operator with every kind of failure."""

import json
import re
from string import Template

from testenv.chart import Release
from testenv.prometheus import start_prometheus
from testenv.proxy import match_request, respond_with_error
from testenv.servers import ROOT, wait_until
from tests.e2e.tenant import create_store_manifest
from tests.helpers.cdkd import MOVE, create_sample_store
from tests.helpers.store import create_move, create_refactor

LABELS = {"namespace": "stateshift", "job": "stateshift"}
RUNBOOKS = "https://docs.example.com/runbooks"


def inject_failures(tenant, fault_proxy, store, locked_store):
    """A run that succeeds, one that stalls, one with no store, one behind a lock, one left open, and a denied store."""
    tenant.assert_applied(create_refactor("done", stack="App", moves=[create_move("Queue", "Jobs")]))
    locked_store.lock("App")
    held_request = fault_proxy.hold(match_request("PUT", store.get_state_key("Data")))
    tenant.apply(
        create_store_manifest(locked_store) | {"metadata": {"name": "locked"}},
        create_refactor("behind", storeRef={"name": "locked"}, stack="App", forget=["Legacy"]),
        create_refactor("typo", storeRef={"name": "locked"}, stack="Data", moves=[create_move("Lgs", "Trail")]),
        create_refactor("lost", storeRef={"name": "absent"}, stack="App", forget=["Legacy"]),
        MOVE,
    )
    held_request.wait()
    fault_proxy.rule = lambda request: respond_with_error(403, "AccessDenied")
    return held_request


def test_alerts_fire_and_panels_have_data_when_runs_fail(bare_tenant, start_operator, minio, fault_proxy, tmp_path):
    release = Release(monitoring={"alerts": True, "dashboard": True, "openRunSeconds": 1, "runbookUrl": RUNBOOKS})
    rules = release.get_object("PrometheusRule")["spec"]
    alerts = {rule["alert"]: rule for rule in rules["groups"][0]["rules"]}
    for rule in alerts.values():
        del rule["for"]
    dashboard = json.loads(release.get_object("ConfigMap")["data"]["stateshift.json"])
    store, operator = (
        bare_tenant.register_store(create_sample_store(minio), endpoint=fault_proxy.url),
        start_operator("--sweep-seconds=0.2"),
    )

    with start_prometheus(tmp_path, operator.url, LABELS, rules) as server:

        def list_firing_alerts():
            return {alert["labels"]["alertname"] for alert in server.list_firing_alerts()}

        held_request = inject_failures(bare_tenant, fault_proxy, store, create_sample_store(minio))
        wait_until(lambda: list_firing_alerts() == alerts.keys() - {"StateshiftNoLeader"}, "all the other alerts")
        fired = server.list_firing_alerts()
        for query in list_queries(dashboard):
            wait_until(lambda query=query: server.query(query), query, timeout_seconds=10)
        all_series = server.query('{__name__=~"stateshift_.*"}')
        operator.kill()
        held_request.drop()
        wait_until(lambda: "StateshiftNoLeader" in list_firing_alerts(), "StateshiftNoLeader")
        fired += server.list_firing_alerts()

    headings = re.findall(r"^#+ (.*)", (ROOT / "docs/runbooks.md").read_text(), re.MULTILINE)
    links = {f"{RUNBOOKS}#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {alert["annotations"]["runbook_url"] for alert in fired} <= links
    assert [alert for alert in fired if re.search(r"error expanding|  |: \.", alert["annotations"]["summary"])] == []
    labels = {value for series in all_series for value in series["metric"].values()}
    names = {bare_tenant.namespace, store.bucket, "prod", "App", "Data", "done", "behind", "typo", "lost", "split"}
    assert names.isdisjoint(re.findall(r"[\w-]+", " ".join(labels)))


def list_queries(dashboard):
    """Return the queries as Grafana sends them. `or vector(0)` is dropped, since it would hide a misspelt metric."""
    variables = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    expressions = [re.sub(r"label_values\((.*), (\w+)\)", r'\1 and on (\2) {\2=~".+"}', query) for query in variables]
    expressions += [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return [
        Template(query.removesuffix(" or vector(0)")).substitute(LABELS, __rate_interval="1m") for query in expressions
    ]
