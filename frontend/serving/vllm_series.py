"""The series that gateways and autoscalers read from vLLM, derived at each scrape from the frontend's own.

Those tools take each scraped address for one engine, and add the addresses up. But all of a fleet's frontends stand
before the same workers. So a frontend reports only its own share of the running and waiting sequences, and the sum over
the frontends is the fleet's.

There are no `spec_decode_` series, since the workers' own series count drafts. There is no `lora_requests_info`, since
every frontend serves every adapter.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...protocol.generation import FinishReason
from ...protocol.routing import Member

_LABELS = ["model_name", "engine"]
_ENGINE = "0"  # a gateway reads only one sample of each series, so a model's workers appear as one engine

_RENAMED = {
    "vllm:prompt_tokens": "tokenyard_prompt_tokens",
    "vllm:generation_tokens": "tokenyard_completion_tokens",
    "vllm:prefix_cache_queries": "tokenyard_prompt_tokens",
    "vllm:prefix_cache_hits": "tokenyard_cached_tokens",
    "vllm:request_queue_time_seconds": "tokenyard_queue_time_seconds",
    "vllm:time_to_first_token_seconds": "tokenyard_time_to_first_token_seconds",
    "vllm:inter_token_latency_seconds": "tokenyard_token_gap_seconds",
    "vllm:time_per_output_token_seconds": "tokenyard_token_gap_seconds",  # the older name of the last
    "vllm:e2e_request_latency_seconds": "tokenyard_request_duration_seconds",
}

_REASONS = {  # those that vLLM calls something else
    FinishReason.END_OF_SEQUENCE.value: "stop",
    FinishReason.CONTENT_FILTER.value: "stop",
    FinishReason.CANCELLED.value: "abort",
}


def vllm_series(own: Sequence[Metric], members: Sequence[Member]) -> Iterator[Metric]:
    """Yields the `vllm:` series, given the frontend's `own` series and the fleet's live workers."""
    families = {family.name: family for family in own}
    open_choices = {each.labels["model"]: each.value for each in families["tokenyard_open_choices"].samples}
    pools = {model: [each for each in members if each.worker.model == model] for model in open_choices}
    running = {model: _running(open_choices[model], pool) for model, pool in pools.items()}
    waiting = {model: open_choices[model] - running[model] for model in pools}
    yield _gauge("vllm:num_requests_running", "This frontend's share of the sequences being computed.", running)
    yield _gauge("vllm:num_requests_waiting", "This frontend's share of the sequences that are queued.", waiting)

    caches = {model: list(filter(_takes_decodes, pool)) for model, pool in pools.items()}
    usage = {model: _cache_usage(pool) for model, pool in caches.items()}
    for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):  # the second is the older name
        yield _gauge(name, "The part of the fleet's KV blocks that sequences hold, from 0 to 1.", usage)
    yield _cache_config(caches)

    yield _successes(families["tokenyard_finishes"])
    for name, own_name in _RENAMED.items():
        yield _renamed(families[own_name], name)


def _running(open_choices: float, pool: Sequence[Member]) -> float:
    """How many of a frontend's open choices count as running: the same part as of all the workers' sequences.

    Choices that no worker holds, as when none is left, count as waiting.
    """
    running = sum(each.occupancy.running for each in pool)
    held = running + sum(each.occupancy.waiting for each in pool)
    return running * open_choices / max(held, open_choices, 1)


def _takes_decodes(member: Member) -> bool:
    """Whether a worker's KV is room for new sequences. A prefill worker holds each one only for a moment."""
    return member.worker.state == "ready" and member.worker.role != "prefill"


def _cache_usage(pool: Sequence[Member]) -> float:
    return sum(each.occupancy.blocks_in_use for each in pool) / max(_blocks(pool), 1)


def _blocks(pool: Sequence[Member]) -> int:
    return sum(each.occupancy.blocks_total for each in pool)


def _gauge(name: str, meaning: str, by_model: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=_LABELS)
    for model, value in by_model.items():
        family.add_metric([model, _ENGINE], value)
    return family


def _cache_config(caches: Mapping[str, Sequence[Member]]) -> Metric:
    meaning = "Always 1. The labels have the tokens in a KV block, and the fleet's number of blocks."
    family = GaugeMetricFamily("vllm:cache_config_info", meaning, labels=[*_LABELS, "block_size", "num_gpu_blocks"])
    for model, pool in caches.items():
        if (blocks := _blocks(pool)) and (card := pool[0].worker.card):
            family.add_metric([model, _ENGINE, str(card.block_size), str(blocks)], 1)
    return family


def _successes(finishes: Metric) -> Metric:
    counts = Counter[tuple[str, str]]()
    for sample in finishes.samples:
        reason = sample.labels["reason"]
        counts[sample.labels["model"], _REASONS.get(reason, reason)] += int(sample.value)
    family = CounterMetricFamily("vllm:request_success", finishes.documentation, labels=[*_LABELS, "finished_reason"])
    for (model, reason), count in counts.items():
        family.add_metric([model, _ENGINE, reason], count)
    return family


def _renamed(own: Metric, name: str) -> Metric:
    """A copy of a counter or a histogram, under another name and with vLLM's labels."""
    family = Metric(name, own.documentation, own.type)
    for sample in own.samples:
        labels = {"engine": _ENGINE, **sample.labels}
        labels["model_name"] = labels.pop("model")
        family.add_sample(name + sample.name.removeprefix(own.name), labels, sample.value)
    return family
