"""Each event is counted once, whichever process is asked."""

import prometheus_client
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import running_site
from tests.waiting import wait_until
from tokenyard.frontend.serving.shared_counters import BOUNDS_S, Histogram, Tallies


def test_metrics_count_what_was_served_and_what_was_refused(site, worker):
    worker.cached_tokens, worker.queued_s = 1, 0.25
    site.complete([11, 12, 13], n=2, max_tokens=4)
    site.post("/v1/completions", {})
    site.get("/nowhere")
    expected = {
        "requests_total": 1,
        'refusals_total{status="400"}': 1,
        'refusals_total{status="404"}': 1,
        "prompt_tokens_total": 3,
        "cached_tokens_total": 1,
        "completion_tokens_total": 8,
        'finishes_total{model="smol",reason="length"}': 2,
        "time_to_first_token_seconds_count": 2,
        "token_gap_seconds_count": 6,
        "queue_time_seconds_sum": 0.5,
        "request_duration_seconds_count": 1,
    }
    assert {name: site.metric(name) for name in expected} == expected


def test_tokens_are_counted_as_they_come_and_not_past_a_stop_string(site, worker):
    site.say("one two three four five", tokens_per_step=2)
    worker.pause_at = 2
    stream = site.complete(stream=True, stop="three")
    wait_until(lambda: site.metric("completion_tokens_total") == 2)
    worker.pause_at = None
    list(stream)
    assert site.metric("completion_tokens_total") == 3


def test_the_workers_series_are_left_to_a_router_that_exports_them(shared_site, model):
    def names(site):
        return {family.name for family in text_string_to_metric_families(site.get("/metrics").text)}

    with running_site(model, exports_workers=False) as site:
        site.add_worker()
        assert names(site) == {name for name in names(shared_site) if not name.startswith("tokenyard_worker")}
    assert shared_site.metric('workers{model="smol",role="both",state="ready"}') == 1


def test_frontends_that_share_a_folder_report_their_sum_even_after_one_has_died(model, smollm2, tmp_path):
    with running_site(model, metrics_folder=tmp_path) as site:
        site.add_worker()
        with frontend_in_a_process(smollm2, site.router.address, metrics_folder=tmp_path) as (_, other):
            other.complete(max_tokens=3)
            site.complete(max_tokens=4)
            for each in (site, other):
                assert (each.metric("completion_tokens_total"), each.metric("token_gap_seconds_count")) == (7, 5)
                assert each.metric("workers{") == 1
        assert site.metric("requests_total") == 2


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(BOUNDS_S) | st.floats(0, 1000)))
def test_a_histogram_reads_as_one_of_prometheus_own(durations_s):
    ours = Histogram("wait_seconds", "A wait.", model=["m"])
    tallies = Tallies([ours], None)
    theirs = prometheus_client.Histogram("tokenyard_wait_seconds", "", ["model"], buckets=BOUNDS_S, registry=None)
    series = theirs.labels("m")
    for duration_s in durations_s:
        ours.add(duration_s, "m")
        series.observe(duration_s)
    (family,), (expected,) = tallies.report(), theirs.collect()
    assert family.samples == [sample for sample in expected.samples if not sample.name.endswith("_created")]
