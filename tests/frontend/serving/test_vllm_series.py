"""What a gateway or an autoscaler that was set up for vLLM reads from the frontends."""

import functools

from prometheus_client.parser import text_string_to_metric_families

from tests.frontend.process import frontend_in_a_process
from tests.frontend.site import CARD, MODEL
from tests.waiting import wait_until
from tokenyard.frontend.serving.metrics import Metrics, RequestMetrics
from tokenyard.frontend.serving.vllm_series import vllm_series
from tokenyard.protocol.routing import Member, Occupancy, WorkerInfo
from tokenyard.protocol.shared_counters import SharedCounters


def samples(families):
    """The `vllm:` samples of `MODEL`, each by its name and then the values of any labels beyond vLLM's usual two."""
    found = {}
    for sample in (each for family in families if family.name.startswith("vllm:") for each in family.samples):
        labels = dict(sample.labels)
        if (labels.pop("model_name"), labels.pop("engine")) == (MODEL, "0"):
            found[" ".join([sample.name.removeprefix("vllm:"), *labels.values()])] = sample.value
    return found


def scrape(client):
    return samples(text_string_to_metric_families(client.get("/metrics").text))


def load(scraped):
    return scraped["num_requests_running"], scraped["num_requests_waiting"]


def member(role="both", state="ready", model=MODEL, **occupancy):
    return Member(WorkerInfo("w", model, "address", "host", 1, role, state, CARD), Occupancy(**occupancy))


def frontend_with(open_choices, *members):
    metrics = Metrics(SharedCounters())
    metrics.of_model("other")
    RequestMetrics(metrics, "key", MODEL, "id", 0).set_open(open_choices)
    return samples(vllm_series(metrics.series(), members))


def test_the_frontends_of_a_fleet_add_up_to_its_load():
    fleet = member(running=20), member(running=10, waiting=10), member(model="other", running=99, waiting=1)
    assert [load(frontend_with(count, *fleet)) for count in (24, 16, 0)] == [(18, 6), (12, 4), (0, 0)]
    assert load(frontend_with(40, *fleet)) == (30, 10)


def test_choices_that_no_worker_holds_are_waiting():
    assert load(frontend_with(7)) == (0, 7)
    assert load(frontend_with(7, member(running=2, waiting=1))) == (2, 5)


def test_the_cache_is_that_of_the_workers_that_can_take_new_decodes():
    scraped = frontend_with(
        0,
        member(blocks_total=100, blocks_in_use=90, blocks_cached=10),
        member("decode", blocks_total=300, blocks_in_use=10),
        member("prefill", blocks_total=1000),
        member(state="draining", blocks_total=1000),
    )
    assert (scraped["kv_cache_usage_perc"], scraped["gpu_cache_usage_perc"]) == (0.25, 0.25)
    assert scraped["cache_config_info 16 400"] == 1
    assert frontend_with(0)["kv_cache_usage_perc"] == 0


def test_what_was_served_is_counted_under_vllms_names(site, worker):
    worker.cached_tokens, worker.queued_s = 1, 0.25
    site.complete([11, 12, 13], n=2, max_tokens=4)
    site.say("one two")
    site.complete([11, 12])
    site.complete([11, 12], stop="two")
    expected = {
        "prompt_tokens_total": 7,
        "prefix_cache_queries_total": 7,
        "prefix_cache_hits_total": 3,
        "generation_tokens_total": 13,
        "request_success_total length": 2,
        "request_success_total stop": 2,
        "request_success_total abort": 0,
        "e2e_request_latency_seconds_count": 3,
        "e2e_request_latency_seconds_bucket +Inf": 3,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 9,
        "request_queue_time_seconds_sum": 1,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
    }
    scraped = scrape(site)
    assert {name: scraped[name] for name in expected} == expected


def test_a_choice_is_open_until_it_ends_or_is_refused_or_its_client_leaves(site, worker):
    worker.pause_at = 0
    with site.complete(stream=True, n=2):
        wait_until(lambda: load(scrape(site)) == (2, 0))
    wait_until(lambda: scrape(site)["request_success_total abort"] == 2)
    worker.refusal = "The queue is full.", 1
    assert site.post("/v1/completions", {"prompt": "x"}).status == 429
    assert site.metric("open_choices") == 0


def test_frontends_on_one_port_report_together_and_a_dead_ones_requests_are_dropped(site, worker, smollm2, counters):
    worker.pause_at = 0
    frontend = functools.partial(frontend_in_a_process, smollm2, site.router.address, counters=counters)
    with frontend() as (_, survivor), frontend() as (process, other), other.complete(stream=True, n=3):
        wait_until(lambda: load(scrape(survivor)) == (3, 0))
        assert load(scrape(site)) == (0, 0)  # a frontend of the same fleet, at another address
        process.kill()
        process.wait()
        assert load(scrape(survivor)) == (0, 0)
