"""When the alerts fire, and when they do not. conda-forge has no promtool; Debian's `prometheus` package has."""

import shutil
import subprocess

import pytest
import yaml

from testenv.chart import Release

SELECTOR = 'namespace="stateshift",job="stateshift"'
LEADER = {"leader{%s}": "1x60"}
ERRORS, REQUESTS = (f'storage_{name}_total{{%s,service="s3"}}' for name in ("errors", "requests"))


def create_resource_series(state, reason):
    return {f'{state}_resources{{%s,kind="StateRefactor",reason="{reason}"}}': "1x60"}


# Series with a value for each minute, the evaluation minute, and the expected alert.
CASES = [
    (LEADER | {"oldest_open_run_age_seconds{%s}": "0+60x60"}, 15, None),
    (LEADER | {"oldest_open_run_age_seconds{%s}": "0+60x60"}, 17, "RunOpenTooLong"),
    (LEADER | create_resource_series("stalled", "Diverged"), 14, None),
    (LEADER | create_resource_series("stalled", "Diverged"), 15, "Stalled"),
    (LEADER | create_resource_series("stalled", "AwaitingApproval"), 60, None),
    (LEADER | create_resource_series("waiting", "LockHeld"), 29, None),
    (LEADER | create_resource_series("waiting", "LockHeld"), 30, "WaitingOnLock"),
    (LEADER | create_resource_series("waiting", "SecretNotFound"), 30, "Waiting"),
    (LEADER | {ERRORS: "0+1x60", REQUESTS: "0+1x60"}, 20, "StorageErrors"),
    (LEADER | {ERRORS: "0 4x59", REQUESTS: "0 4x59"}, 20, None),
    (LEADER | {ERRORS: "0+1x60", REQUESTS: "0+100x60"}, 60, None),
    (LEADER | {'leader{%s,pod="standby"}': "0x60"}, 60, None),
    ({"leader{%s}": "0x60"}, 5, "NoLeader"),
    ({}, 5, "NoLeader"),
]


def create_rule_test(series, minute, alert):
    firing = [{"labels": f'{{alertname="Stateshift{alert}"}}', "value": 1}] if alert else []
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    return {
        "interval": "1m",
        "input_series": [
            {"series": f"stateshift_{name % SELECTOR}", "values": values} for name, values in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": firing}],
    }


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_alert_fires_only_when_its_duration_has_elapsed(tmp_path):
    rules = Release(monitoring={"alerts": True}).get_object("PrometheusRule")["spec"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    tests = {"rule_files": ["rules.yaml"], "tests": [create_rule_test(*case) for case in CASES]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))

    subprocess.run(["promtool", "check", "rules", "rules.yaml"], cwd=tmp_path, check=True)
    subprocess.run(["promtool", "test", "rules", "tests.yaml"], cwd=tmp_path, check=True)


def test_service_monitor_selects_pod_port_and_job_of_alerts():
    release = Release(monitoring={"serviceMonitor": True, "labels": {"release": "prometheus"}})
    monitor, service = release.get_object("ServiceMonitor"), release.get_object("Service")
    (port,) = service["spec"]["ports"]

    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"][0]["port"] == port["name"]
    assert release.container["ports"] == [{"name": port["targetPort"], "containerPort": 8080}]
    assert "--metrics-port=8080" in release.container["args"]
    assert f'job="{service["metadata"]["name"]}"' in SELECTOR
