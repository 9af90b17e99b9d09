"""The search for the highest rate: alone, and through the command."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.bench.server_double import healthy, overloaded
from tokenyard.bench.loadtest.rate_search import RateSearch, Trial
from tokenyard.protocol.errors import SetupError

SEARCH = "--find-max-rate --goodput e2el:60000 --input-len 4 --output-len 2"


@given(capacity=st.floats(0.4, 5000), first_rate=st.floats(0.4, 5000))
def test_the_search_brackets_the_capacity_within_five_percent(capacity, first_rate):
    search, trials = RateSearch(first_rate, min_good_share=0.99, duration_s=30), []
    while (rate := search.next_rate(trials)) is not None:
        trials.append(Trial(rate, 0.99 if rate <= capacity else 0.98))
        assert len({each.rate for each in trials}) == len(trials) < 22
    found = search.result(trials)
    assert found.max_rate <= capacity < found.failing_rate <= 1.05 * found.max_rate


def test_the_command_reports_the_rate_though_higher_ones_had_failures(serve, bench, tmp_path):
    async def take_only_the_first_stage(request, body):
        return await (healthy if len(server.prompts) <= 11 else overloaded)(request, body)

    server, saved, page = serve(take_only_the_first_stage), tmp_path / "out.json", tmp_path / "out.html"
    flags = "--request-rate 100 --burstiness inf --duration 0.095"
    output = bench(f"{server.url} {SEARCH} {flags} --result-filename {saved} --report {page}")
    results = json.loads(saved.read_text())
    assert [stage["load"]["request_rate"] for stage in results["stages"]] == [100, 200, 141, 119, 109, 104]
    assert results["search"] == {"min_good_share": 0.99, "max_rate": 100, "failing_rate": 104}
    assert (output.exit_code, results["whole"]) == (0, True)
    for text in output.stdout, page.read_text():
        assert "The highest rate at which 99% of requests met the targets was 100/s." in text


def test_a_server_that_meets_no_rate_fails_the_command(serve, bench):
    output = bench(f"{serve().url} --find-max-rate --goodput ttft:0.001 --request-rate 100 --duration 0.1")
    assert output.exit_code == 1
    assert "There was no rate at which 99% of requests met the targets." in output.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--find-max-rate", "--find-max-rate needs --goodput"),
        ("--min-good-share 0.9", "--min-good-share needs --find-max-rate"),
        (f"{SEARCH} --num-prompts 5", "does not go with --num-prompts"),
        (f"{SEARCH} --request-rate 1,2", "from one --request-rate"),
        (f"{SEARCH} --runs 2", "is one run on one server"),
    ],
)
def test_flags_that_do_not_fit_a_search_are_refused(bench, flags, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        bench(f"http://127.0.0.1:1 {flags}")
