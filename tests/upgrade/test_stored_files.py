"""What users stored with 0.1 still opens, and what they read from its results is still there.

The files in stored/ were written by 0.1's code, against scripted and simulated servers. The exception is fleet.toml,
of which fleet.jsonl is 0.1's reading, with a line for each model.
"""

import json
import re
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from tests.bench.conftest import bench, serve
from tests.deploy.conftest import parse_models
from tokenyard.bench.scorecard import __main__ as scorecard
from tokenyard.deploy.cli import app

__all__ = ["bench", "parse_models", "serve"]

STORED = Path(__file__).with_name("stored")


def read(name):
    return json.loads((STORED / name).read_text())


def read_lines(name):
    return list(map(json.loads, (STORED / name).read_text().splitlines()))


def paths_in(value, path=""):
    """The path of each value in a JSON document that is not null, with its kind."""
    match value:
        case dict():
            return {each for key, inner in value.items() for each in paths_in(inner, f"{path}.{key}")}
        case list():
            return {each for inner in value for each in paths_in(inner, f"{path}[]")}
        case None:
            return set()
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def test_a_config_gives_the_settings_that_it_gave(parse_models):
    models = parse_models(config=(STORED / "fleet.toml").read_text(), env={"TOKENYARD_DEVICE": None})
    for options, expected in zip(models, read_lines("fleet.jsonl"), strict=True):
        assert {name: msgspec.to_builtins(getattr(options, name), enc_hook=str) for name in expected} == expected


def test_a_trace_replays_with_the_hits_that_it_had():
    flags = ["--workers=2", "--policy=round-robin", "--json"]
    figures = json.loads(CliRunner().invoke(app, ["replay", str(STORED / "trace.jsonl"), *flags]).stdout)
    expected = read("replay.json")
    assert paths_in(expected) <= paths_in(figures)
    assert figures["round-robin"]["hit_rate"] == expected["round-robin"]["hit_rate"] > 0


def test_the_scorecard_prints_its_stored_results(capsys):
    scorecard.main(row=["single"], runs=0, results=STORED / "scorecard.jsonl")
    _machine, theirs, ours = read_lines("scorecard.jsonl")
    [row] = re.findall(r"\| `single` \|.*", capsys.readouterr().out)
    printed = [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", row)]
    assert [sample for sample in (ours, theirs) if pytest.approx(sample["value"], rel=0.01) not in printed] == []


def test_a_comparison_has_every_key_that_it_had(serve, bench):
    results = json.loads(bench(f"{serve().url} {serve().url} --workload single --json").stdout)
    assert paths_in(read("comparison.json")) - paths_in(results) == set()


def test_a_load_test_has_every_key_that_it_had(serve, bench):
    flags = "--request-rate 50 --num-prompts 2 --input-len 4 --output-len 3 --goodput ttft:500 --save-detailed"
    results = json.loads(bench(f"{serve().url} {flags} --json").stdout)
    assert paths_in(read("load-test.json")) - paths_in(results) == set()
