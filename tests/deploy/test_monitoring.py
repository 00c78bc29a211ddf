"""promtool judges the server's metrics, the alerts and the dashboard's queries."""

import json
import os
import re
import sys
import urllib.request

import pytest
import yaml

from modelkiln import Client
from tests.deploy.programs import DEPLOY, ROOT, SMALL_SPEC, run, serving
from tests.server.metrics import declared_metrics

MONITORING = DEPLOY / "components/monitoring"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$__rate_interval", "5m") for panel in PANELS for target in panel["targets"]]

# For each alert: the labels that it fires with, and for each series its values when all is well, and when it is not.
CASES = {
    "ModelkilnDown": ({}, {'up{job="modelkiln",pod="a"}': ("0x40", "0x40"), 'up{job="modelkiln"}': ("1x40", "0x40")}),
    "ModelkilnServerErrors": (
        {},
        {
            'modelkiln_requests_total{code="INVALID_ARGUMENT"}': ("0+100x40", "0+100x40"),
            'modelkiln_requests_total{code="INTERNAL"}': ("0+1x40", "0+5x40"),
        },
    ),
    "ModelkilnRefusingCalls": (
        {},
        {
            'modelkiln_requests_total{code="OK"}': ("0+100x40", "0+100x40"),
            'modelkiln_requests_total{code="RESOURCE_EXHAUSTED"}': ("0+5x40", "0+20x40"),
        },
    ),
    "ModelkilnSlowQueue": (
        {"pool": "build"},
        {
            'modelkiln_queue_duration_seconds_bucket{pool="build",le="30.0"}': ("0+95x40", "0+50x40"),
            'modelkiln_queue_duration_seconds_bucket{pool="build",le="60.0"}': ("0+100x40", "0+100x40"),
            'modelkiln_queue_duration_seconds_bucket{pool="build",le="+Inf"}': ("0+100x40", "0+100x40"),
        },
    ),
    "ModelkilnWorkersLost": (
        {"reason": "memory"},
        {
            'modelkiln_worker_restarts_total{reason="cancelled"}': ("0+9x40", "0+9x40"),
            'modelkiln_worker_restarts_total{reason="memory"}': ("0x20 1x20", "0+1x40"),
        },
    ),
    "ModelkilnStoreDown": ({}, {"modelkiln_store_up": ("1x37 0x3", "0x40")}),
    "ModelkilnBuildsNotShared": ({}, {"modelkiln_store_unpublished": ("3x20 0 3x20", "1x40")}),
    "ModelkilnDamagedBlobs": ({"tier": "disk"}, {'modelkiln_damaged_blobs_total{tier="disk"}': ("2x40", "0x20 1x20")}),
    "ModelkilnLibraryFailed": ({}, {'modelkiln_registry_libraries{state="failed"}': ("0x40", "1x40")}),
}


@pytest.mark.parametrize("query", [*(rule["expr"] for rule in ALERTS.values()), *QUERIES])
def test_a_query_names_only_metrics_and_labels_that_exist(query):
    exported = {each.name + "_bucket" * (each.type == "histogram"): each.labels for each in declared_metrics()}
    labels = {"job", "namespace", "le"}.union(*(exported[name] for name in re.findall(r"modelkiln_\w+", query)))
    grouped = {label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")}
    assert grouped | set(re.findall(r'(\w+)=~?"', query)) <= labels


def test_every_alert_is_tested_and_documented():
    assert set(CASES) == set(ALERTS) == set(re.findall(r"`(Modelkiln\w+)`", (ROOT / "docs/kubernetes.md").read_text()))


@pytest.mark.integration
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    queries = {"name": "dashboard", "rules": [{"record": f"query_{n}", "expr": each} for n, each in enumerate(QUERIES)]}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [*RULES["groups"], queries]}))
    assert (
        f"{len(ALERTS) + len(QUERIES)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yaml").stdout
    )


@pytest.mark.integration
@pytest.mark.parametrize("alert", CASES)
def test_an_alert_fires_when_it_should_and_not_otherwise(alert, tmp_path):
    labels, series = CASES[alert]
    firing = {"exp_labels": ALERTS[alert]["labels"] | labels, "exp_annotations": ALERTS[alert]["annotations"]}
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values[is_wrong]} for name, values in series.items()],
            "alert_rule_test": [{"eval_time": "40m", "alertname": alert, "exp_alerts": [firing] * is_wrong}],
        }
        for is_wrong in (False, True)
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml").stdout


@pytest.mark.integration
def test_promtool_accepts_a_real_servers_metrics(tmp_path):
    command = [sys.executable, "-m", "modelkiln", "serve", "--no-prewarm", f"--cache-dir={tmp_path / 'cache'}"]
    with serving(command, dict(os.environ), tmp_path) as (_, line), Client(line["address"]) as kiln:
        assert [kiln.compile(SMALL_SPEC).cache_hit for _ in range(2)] == [False, True]
        with urllib.request.urlopen(f"http://{line['metrics_address']}/metrics") as response:
            metrics = response.read().decode()
    run("promtool", "check", "metrics", input=metrics)
    assert 'modelkiln_builds_total{format="safetensors",outcome="ok"} 1.0' in metrics
    # The alerts count on this spelling of a status.
    assert 'modelkiln_requests_total{code="OK",method="Compile"} 2.0' in metrics
