import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tokenyard.deploy.cli import app
from tokenyard.protocol.errors import SetupError

POLICIES = ["default", "round-robin", "least-loaded", "dynamo"]
TRACE = "a & b.jsonl"


@pytest.fixture
def replay(tmp_path, monkeypatch):
    request = {"input_length": 2000, "output_length": 3, "hash_ids": [1, 2, 3, 4]}
    (tmp_path / TRACE).write_text("".join(json.dumps({"timestamp": ms} | request) + "\n" for ms in (0, 5000)))
    monkeypatch.chdir(tmp_path)
    return lambda *flags: CliRunner().invoke(app, ["replay", TRACE, *flags])


def test_replay_writes_a_table_and_a_plot_of_all_four_policies(replay, tmp_path):
    caption, *table = replay("--workers", "2", "--speed", "3").stdout.splitlines()
    assert caption == f"{TRACE}: 2 requests in blocks of 512, at 3x speed, on 2 simulated workers"
    hits = dict(row.split()[:2] for row in table[-4:])
    assert hits == {"default": "38.4", "round-robin": "0.0", "least-loaded": "0.0", "dynamo": "38.4"}
    plot = ElementTree.parse(tmp_path / "replay.svg")
    assert len(plot.findall(".//{*}polyline")) == 2 * len(POLICIES)
    assert {caption, *POLICIES} <= {text.text for text in plot.findall(".//{*}text")}


def test_a_plot_that_was_not_named_overwrites_nothing(replay, tmp_path):
    (tmp_path / "replay.svg").write_text("Mine")
    assert "Wrote replay.1.svg" in replay().stderr
    assert "Wrote replay.2.svg" in replay().stderr
    assert (tmp_path / "replay.svg").read_text() == "Mine"


def test_the_plot_may_not_take_the_traces_place(replay, tmp_path):
    (tmp_path / "plot.svg").symlink_to(TRACE)
    assert "The trace and --plot both name" in str(replay("--plot", "plot.svg").exception)


def test_json_has_the_figures_by_policy_and_follows_the_timing_flags(replay, tmp_path):
    timing = "--prefill-tokens-per-s", "1000", "--step-ms", "20", "--context-token-ns", "0"
    figures = json.loads(replay("--json", "--policy", "round-robin", *timing).stdout)
    expected = {"hit_rate": 0, "ttft_mean_s": 2.02, "ttft_p99_s": 2.02, "tpot_mean_s": 0.02}
    assert figures == {"round-robin": pytest.approx(expected)}
    assert [path.name for path in tmp_path.iterdir()] == [TRACE]


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--speed", "0"], "--speed"),
        (["--step-ms", "nan"], "--step-ms"),
        (["--policy", "best"], "least-loaded"),
        (["--plot", "nowhere/plot.svg"], "folder that exists"),
        (["--plot", "plot.png"], "an .svg file"),
        (["--kv-tokens", "1000"], "line 1"),
    ],
)
def test_a_bad_flag_is_explained_before_any_replay(replay, flags, expected_error):
    result = replay(*flags)
    explanation = str(result.exception) if isinstance(result.exception, SetupError) else result.stderr
    assert result.exit_code != 0 and expected_error in explanation
    assert "Replaying" not in result.stderr


def test_other_commands_do_not_pay_for_its_imports():
    check = "import sys, tokenyard.bench.replay.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
