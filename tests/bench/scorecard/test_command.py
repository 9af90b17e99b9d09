"""The whole command, with a simulated engine and a scripted peer."""

import re
import subprocess
import sys

import pytest

from tokenyard.bench.scorecard import samples


def scorecard(arguments):
    command = [sys.executable, "-m", "tokenyard.bench.scorecard", *arguments.split()]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8")


@pytest.mark.slow
def test_rows_are_measured_in_turn_and_can_be_printed_again(serve, tmp_path):
    peer, results = serve(), tmp_path / "results.jsonl"
    flags = f"--row batch,top-p,int8 --results {results}"
    first = scorecard(f"{flags} --llama-f16 {peer.url} --runs 1 --simulated")
    assert first.returncode == 0, first.stderr
    _machine, *measured = samples.read(results)
    order = ["batch on llama-f16", "batch on plain", "batch, sampled, on plain"]
    assert [str(sample.probe) for sample in measured] == order
    assert re.search(r"\| `batch` \|.*\(llama.cpp, F16\).*% of arithmetic", first.stdout)
    assert "skipped: no `--llama-q8`" in first.stdout
    assert "Simulated" in first.stdout
    assert scorecard(f"{flags} --runs 0").stdout == first.stdout


def test_a_peer_that_does_not_answer_is_reported_before_anything_starts(serve):
    ended = scorecard(f"--llama-f16 {serve(api_key='key').url}")
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "Error: Cannot list the models" in ended.stderr


def test_an_unknown_row_is_explained():
    assert "no row named 'fast'. Choose from single, batch" in scorecard("--row fast").stderr
