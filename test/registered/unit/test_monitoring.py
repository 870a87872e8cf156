"""The alert rules and the dashboard, by Prometheus's own tool. test_rollout.py checks their names against a server."""

import os
import shutil
import subprocess

import pytest
import yaml

from support.monitoring import DEPLOY, alert_rules, dashboard_queries

pytestmark = pytest.mark.skipif(not shutil.which("promtool") and not os.environ.get("CI"), reason="needs promtool")

WAITING, SLOWNESS = 'sglang_ep_step_share{phase="prefill",part="waiting"}', 'sglang_ep_rank_slowness{rank="3"}'
TRIED, OFF = 'sglang_ep_trial{phase="decode",figure="high"}', 'sglang_ep_mode{mode="off"}'
ON, STEPS = 'sglang_ep_mode{mode="on"}', 'sglang_ep_steps_total{phase="prefill"}'
LATE, FAILED = 'sglang_ep_late_jobs_total{work="slots"}', 'sglang_ep_skipped_rebalances_total{reason="failed"}'
# A sample a minute, for 25 hours.
HEALTHY = {
    WAITING: "0.02x1500",
    SLOWNESS: "1x1500",
    TRIED: "1.01x1500",
    TRIED.replace("high", "low"): "0.97x1500",
    OFF: "0x1500",
    ON: "1x1500",
    STEPS: "0+100x1500",
    LATE: "0x1500",
    FAILED: "0x1500",
}


def promtool(*arguments):
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_and_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(dashboard_queries())]
    assert len(rules) > 10
    (file := tmp_path / "queries.yaml").write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", DEPLOY / "alerts.yaml", file)


CASES = [
    ({}, []),
    ({WAITING: "0.12x1500"}, ["SglangEpPrefillUneven"]),
    ({TRIED: "0.98x1500"}, ["SglangEpSlowerThanBaseline"]),
    ({SLOWNESS: "1.3x1500"}, ["SglangEpSlowRank"]),
    ({OFF: "0x1400 1x100", ON: "1x1400 0x100"}, ["SglangEpStopped"]),
    # An idle server's last figure is no news.
    ({WAITING: "0.2x1500", STEPS: "5x1500"}, []),
    ({WAITING: "0.2x1500", TRIED: "0.98x1500", ON: "0x1500"}, ["SglangEpLeftOff"]),
    ({LATE: "0x1490 1x10"}, ["SglangEpJobLate"]),
    ({FAILED: "0x1490 1x10"}, ["SglangEpRebalanceFailed"]),
]


@pytest.mark.parametrize(("changes", "firing"), CASES)
def test_each_alert_fires_for_its_fault_alone(changes, firing, tmp_path):
    assert {name for _, names in CASES for name in names} == {rule["alert"] for rule in alert_rules()}
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": values} for series, values in (HEALTHY | changes).items()],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": "1500m",
                "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
            }
        ],
    }
    (file := tmp_path / "test.yaml").write_text(
        yaml.dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [test]})
    )
    promtool("test", "rules", file)
