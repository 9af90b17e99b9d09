"""Each event is counted once, whichever process is asked."""

import functools

import prometheus_client
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import running_site
from tests.waiting import wait_until
from tokenyard.frontend.serving.metrics import Metrics, observe
from tokenyard.frontend.serving.series import BOUNDS_S
from tokenyard.protocol.shared_counters import SharedCounters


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


def test_services_in_one_process_count_apart(site, model):
    with running_site(model) as other:
        site.complete(max_tokens=3)
        assert (site.metric("completion_tokens_total"), other.metric("completion_tokens_total")) == (3, 0)


def series_of(client):
    """The name, labels and type of each of a frontend's own series."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sorted((each.name, *each.labels.items(), family.type) for family in families for each in family.samples)


def test_frontends_that_share_counters_report_their_sum_even_after_one_has_died(site, worker, smollm2, counters):
    frontend = functools.partial(frontend_in_a_process, smollm2, site.router.address, counters=counters)
    with frontend() as (_, survivor):
        with frontend() as (_, other):
            other.complete(max_tokens=3)
            survivor.complete(max_tokens=4)
            for each in (survivor, other):
                assert (each.metric("completion_tokens_total"), each.metric("token_gap_seconds_count")) == (7, 5)
                assert each.metric("workers{") == 1
        assert survivor.metric("requests_total") == 2
        assert series_of(survivor) == series_of(site)
        with frontend() as (_, replacement):
            assert replacement.metric("completion_tokens_total") == 7
            worker.pause_at = 2
            with replacement.complete(stream=True):
                wait_until(lambda: survivor.metric("completion_tokens_total") == 9)  # of a stream that is still open


def test_a_folder_that_the_user_set_for_another_program_is_left_alone(site, smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with frontend_in_a_process(smollm2, site.router.address) as (_, client):
        client.complete(max_tokens=3)
        assert client.metric("completion_tokens_total") == 3
    assert list(tmp_path.iterdir()) == []


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(BOUNDS_S) | st.floats(0, 1000)))
def test_a_histogram_reads_as_the_librarys_own_does(durations_s):
    metrics = Metrics(SharedCounters())
    theirs = prometheus_client.Histogram("tokenyard_token_gap_seconds", "", ["model"], buckets=BOUNDS_S, registry=None)
    our_series, their_series = metrics.of_model("m").token_gap, theirs.labels("m")
    for duration_s in durations_s:
        observe(our_series, duration_s)
        their_series.observe(duration_s)

    def values(families):
        (family,) = (each for each in families if each.name == "tokenyard_token_gap_seconds")
        return {(each.name, *each.labels.items()): each.value for each in family.samples if "_created" not in each.name}

    assert values(metrics.series()) == values(theirs.collect())
