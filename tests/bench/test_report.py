"""What the command prints."""

import json
import re
import subprocess
import sys

import pytest

from tests.bench.server_double import event, llama_cpp_events, openai_events, streaming
from tokenyard.bench.workloads import WORKLOADS


@pytest.fixture
def two_urls(serve):
    ours = serve(streaming(lambda tokens: openai_events(tokens, cached_tokens=30)))
    theirs = serve(streaming(lambda tokens: llama_cpp_events(tokens, cached_tokens=20)))
    return f"{ours.url} {theirs.url}"


def test_the_table_gives_medians_and_ratios_to_the_last_server(bench, two_urls):
    output = bench(f"{two_urls} --workload single --runs 2")
    assert re.search(r"Cached tokens +240 \(1\.50x\) +160\b", output.stdout)
    assert "Medians of 2 runs" in output.stdout
    assert "simulated" not in output.stdout


def test_json_has_stdout_to_itself_and_progress_goes_to_stderr(bench, two_urls):
    output = bench(f"{two_urls} --workload single --seed 5 --json")
    ours, theirs = json.loads(output.stdout)["results"]
    assert (ours["median"]["cached_tokens"], ours["ratio"]["cached_tokens"], theirs["ratio"]) == (240, 1.5, None)
    assert re.findall(r"seed 5, single, (\S+): .* cached tokens \d+", output.stderr) == two_urls.split()


@pytest.mark.parametrize(
    "behaviour",
    [
        {"models": [{"id": "first", "owned_by": "tokenyard-simulated"}]},
        {"answer": streaming(lambda tokens: openai_events(tokens, system_fingerprint="tokenyard-simulated"))},
    ],
)
def test_a_simulated_server_is_called_so(serve, bench, behaviour):
    assert "serves first (simulated" in bench(f"{serve(**behaviour).url} --workload single").stdout


def test_a_servers_words_are_shown_as_plain_text(serve, bench):
    failing = streaming(lambda _: [event(error={"message": "[/bold] :smile: \x1b[2J\nmore"})])
    output = bench(f"{serve(failing, models=[{'id': '[red]model'}]).url} --workload single")
    assert "serves [red]model" in output.stdout
    assert "[/bold] :smile: \N{REPLACEMENT CHARACTER}[2J more" in output.stdout
    assert "\x1b[2J" not in output.stderr


def test_the_help_lists_every_workload(bench):
    help_text = bench("--help").stdout
    assert all(f"{name}: " in help_text for name in WORKLOADS)


def test_other_commands_do_not_pay_for_the_http_client():
    code = "import sys, tokenyard.bench.cli; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
