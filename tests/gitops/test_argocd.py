"""The Argo CD health checks, under Lua 5.1 as Argo CD runs them, on every status that the operator can write."""

import itertools

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from stateshift.api.kinds import KINDS
from stateshift.api.model import GROUP
from stateshift.api.reasons import Reason
from stateshift.controller import status
from stateshift.core.changes import RunId
from stateshift.executor.result import RunPhase, RunResult
from testenv.servers import ROOT

EXAMPLE = ROOT / "examples/argocd"
SCRIPTS = yaml.safe_load((EXAMPLE / "health.yaml").read_text())["data"]
HEALTH = {RunPhase.SUCCEEDED: "Healthy", RunPhase.RETRYING: "Progressing", RunPhase.STALLED: "Degraded"}


def evaluate_health(obj):
    lua = LuaRuntime()
    lua.execute("string, math, io, os = nil")  # Argo CD leaves these libraries closed.
    lua.globals().obj = lua.table_from(obj, recursive=True)
    return dict(lua.execute(SCRIPTS[f"resource.customizations.health.{GROUP}_{obj['kind']}"]))


def create_object(kind, phase, reason):
    obj = {"kind": kind, "metadata": {"generation": 2}, "spec": {"storeRef": {"name": "prod"}}}
    if kind == "StateStore":
        return obj | {"status": status.build_store_status(obj, phase, reason, "Why.", [])}
    return obj | {
        "status": status.build_run_status(obj, RunResult(RunId(kind, "shop", "split"), phase, reason, "Why."))
    }


@pytest.mark.parametrize("kind", KINDS)
def test_health_matches_phase(kind):
    for phase, reason in itertools.product(RunPhase, Reason):
        waits_for_approval = (phase, reason) == (RunPhase.STALLED, Reason.AWAITING_APPROVAL)
        expected = "Suspended" if waits_for_approval else HEALTH[phase]
        assert evaluate_health(create_object(kind, phase, reason)) == {"status": expected, "message": "Why."}


@pytest.mark.parametrize("kind", KINDS)
def test_health_is_progressing_when_status_is_not_current(kind):
    new = {"kind": kind, "metadata": {"generation": 1}}
    unseen = [new, new | {"status": {"observedGeneration": -1}}, new | {"status": {"observedGeneration": 1}}]
    edited = [create_object(kind, phase, Reason.APPLIED) | {"metadata": {"generation": 3}} for phase in RunPhase]

    assert {evaluate_health(obj)["status"] for obj in unseen + edited} == {"Progressing"}


def test_sync_waves_order_runs_between_store_and_deploy():
    manifests = [yaml.safe_load(path.read_text()) for path in EXAMPLE.glob("*/*.yaml")]
    wave = {
        manifest["kind"]: int(manifest["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"])
        for manifest in manifests
    }

    assert wave["StateStore"] < wave["StateRefactor"] == wave["StateRollback"] < wave["Job"]
