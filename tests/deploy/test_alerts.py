"""Each alert fires in the trouble that it is named for, and no other does."""

import json
import subprocess

import pytest
import yaml

from tests.deploy.chart import CHART
from tests.tools import require

RULES = CHART / "monitoring/alerts.yaml"


def latencies(name, bound, count):
    """A histogram's series: of 100 requests a minute, `count` are within the lower bound, and all within the higher."""
    buckets = {bound: count, 60: 100, "+Inf": 100}
    return {f'tokenyard_{name}_seconds_bucket{{model="m",le="{le}"}}': f"0+{n}x40" for le, n in buckets.items()}


# In promtool's notation, where 0+100x40 rises by 100 a minute for 40 minutes. It includes some failures.
HEALTHY = {
    'up{component="frontend",instance="a"}': "1x40",
    'up{component="frontend",instance="b"}': "0x40",
    'up{component="router"}': "1x19 0 1x19",
    'tokenyard_workers{model="m",state="ready"}': "2x9 0 0 2x28",
    'tokenyard_requests_total{model="m"}': "0+1000x40",
    'tokenyard_refusals_total{status="400"}': "0+500x40",
    'tokenyard_key_throttled_total{key="k",cause="queue_full"}': "0x19 30x20",
    'tokenyard_key_throttled_total{key="k",cause="tokens_per_minute"}': "0+500x40",
    'tokenyard_refusals_total{status="503"}': "0+1x40",
    'tokenyard_finishes_total{model="m",reason="stop"}': "0+1000x40",
    'tokenyard_finishes_total{model="m",reason="error"}': "0+1x40",
    'tokenyard_resumptions_total{model="m",cause="crash"}': "0x9 50x30",
    'tokenyard_resumptions_total{model="m",cause="prefill"}': "0+1000x40",
    'tokenyard_worker_deaths_total{model="m"}': "0x9 1x9 2x20",
    'tokenyard_restarts_total{process="router"}': "0x9 1x9 2x20",
    'tokenyard_log_lines_lost_total{process="frontend"}': "0x40",
    'tokenyard_worker_preemptions_total{model="m",worker="a"}': "0+50x40",
    'tokenyard_worker_blocks_cached{model="m",worker="a"}': "5x40",
    'tokenyard_worker_tier_capacity_bytes{worker="a",tier="host"}': "0x40",
    'tokenyard_worker_tier_used_bytes{worker="a",tier="host"}': "0x40",
    'tokenyard_worker_tier_capacity_bytes{worker="a",tier="disk"}': "1000x40",
    'tokenyard_worker_tier_used_bytes{worker="a",tier="disk"}': "0 0 1000x38",
    'tokenyard_worker_blocks{model="m",role="both"}': "100x40",
    'tokenyard_worker_blocks_in_use{model="m",role="both"}': "90x40",
    'tokenyard_worker_fallbacks{model="m",worker="a"}': "0x40",
    'tokenyard_worker_fallbacks{model="m",worker="b"}': "0x40",
    **latencies("time_to_first_token", 5, 97),
    **latencies("token_gap", 0.25, 97),
}
TROUBLE = {
    "TokenyardFrontendsDown": {'up{component="frontend",instance="a"}': "1x9 stale"},
    "TokenyardRouterDown": {
        'up{component="router"}': "1x9 0x30",
        'tokenyard_workers{model="m",state="ready"}': "2x9 stale",
    },
    "TokenyardNoWorkers": {'tokenyard_workers{model="m",state="ready"}': "2x9 stale"},
    "TokenyardRequestsFailing": {'tokenyard_refusals_total{status="503"}': "0+20x40"},
    "TokenyardStreamsFailing": {'tokenyard_finishes_total{model="m",reason="error"}': "0+20x40"},
    "TokenyardWorkersCrashing": {'tokenyard_resumptions_total{model="m",cause="crash"}': "0+1x40"},
    "TokenyardWorkersRestarting": {'tokenyard_worker_deaths_total{model="m"}': "0x9 1 1 2 2 3x26"},
    "TokenyardProcessRestarting": {'tokenyard_restarts_total{process="router"}': "0x9 1 1 2 2 3x26"},
    "TokenyardLogLinesLost": {'tokenyard_log_lines_lost_total{process="frontend"}': "0x9 70x30"},
    "TokenyardKernelFallback": {'tokenyard_worker_fallbacks{model="m",worker="b"}': "1x40"},
    "TokenyardOverloaded": {'tokenyard_key_throttled_total{key="k",cause="queue_full"}': "0+1x40"},
    "TokenyardKvCacheFull": {'tokenyard_worker_blocks_in_use{model="m",role="both"}': "98x40"},
    "TokenyardPreempting": {'tokenyard_worker_preemptions_total{model="m",worker="a"}': "0+300x40"},
    "TokenyardTierEmpty": {'tokenyard_worker_tier_used_bytes{worker="a",tier="disk"}': "0x40"},
    "TokenyardSlowFirstToken": latencies("time_to_first_token", 5, 90),
    "TokenyardSlowTokens": latencies("token_gap", 0.25, 90),
}


def promtool(*arguments):
    ran = subprocess.run([require("promtool"), *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_rules_are_valid_and_each_has_a_case_here():
    promtool("check", "rules", "--lint-fatal", RULES)
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(TROUBLE)


@pytest.mark.parametrize("alert", [None, *TROUBLE])
def test_an_alert_fires_only_in_its_trouble(alert, tmp_path):
    series = HEALTHY | TROUBLE.get(alert, {})
    case = {
        "interval": "1m",
        "input_series": [{"series": name.replace("{", '{job="tokenyard",'), "values": series[name]} for name in series],
        "promql_expr_test": [
            {
                "expr": 'count by (alertname) (last_over_time(ALERTS{alertstate="firing"}[40m]))',
                "eval_time": "40m",
                "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
            }
        ],
    }
    (tmp_path / "case.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "case.yaml")
