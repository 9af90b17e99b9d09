"""Turns the command's flags into a load test's stages, or into an error that says what is wrong with them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from ...protocol.errors import SetupError
from ..options import TARGETS, BenchOptions
from ..trace import read_trace
from .rate_search import RateSearch
from .traffic import Load, Recorded, Stage, Synthetic

DEFAULT_NUM_PROMPTS = 100
DEFAULT_SEARCH_STAGE_S = 30.0
DEFAULT_MIN_GOOD_SHARE = 0.99

_Number = TypeVar("_Number", int, float)
_SYNTHETIC_FLAGS = {  # each with the field that it sets
    "random_input_len": "input_tokens",
    "random_output_len": "output_tokens",
    "random_prefix_len": "prefix_tokens",
    "random_range_ratio": "range_ratio",
    "burstiness": "burstiness",
    "turns": "turns",
    "think_time": "think_s",
}
_NEEDS = {
    "speed": "trace",
    "block_size": "trace",
    "length_scale": "trace",
    "think_time": "turns",
    "burstiness": "request_rate",
    "client_host": "ray_address",
    "find_max_rate": "goodput",
    "min_good_share": "find_max_rate",
}


def plan_stages(options: BenchOptions, urls: Sequence[str], seeds: Sequence[int]) -> list[Stage]:
    """Lists the stages in order. Servers take turns at each load, so that a machine's drift affects all alike."""
    _check_combination(options)
    traffic, loads = _traffic(options), _loads(options)
    limited = options.num_prompts or options.duration or options.trace
    num_prompts = options.num_prompts if limited else DEFAULT_NUM_PROMPTS
    for load in loads:
        if load == Load() and num_prompts is None:
            raise SetupError("--duration alone would send without limit. Add --request-rate or --max-concurrency.")
        _check_concurrency(load, options)
    return [
        Stage(url, traffic, load, seed, num_prompts, options.duration)
        for seed, load, url in itertools.product(seeds, loads, urls)
    ]


def plan_search(options: BenchOptions, urls: Sequence[str], seeds: Sequence[int]) -> tuple[RateSearch, Stage]:
    """The search that `--find-max-rate` asks for, and its first stage. The later ones differ only in their rate."""
    _check_combination(options)
    for name in ("trace", "num_prompts"):
        if name in options.load_flags:
            raise SetupError(f"--find-max-rate holds each rate for --duration, so it does not go with {_flag(name)}.")
    load, *more_loads = _loads(options)
    if more_loads or len(urls) > 1 or len(seeds) > 1:
        raise SetupError("--find-max-rate is one run on one server, from one --request-rate and --max-concurrency.")
    _check_concurrency(load, options)
    duration_s = options.duration or DEFAULT_SEARCH_STAGE_S
    search = RateSearch(load.request_rate or 1.0, options.min_good_share or DEFAULT_MIN_GOOD_SHARE, duration_s)
    first = Load(search.first_rate, load.max_concurrency)
    return search, Stage(urls[0], _traffic(options), first, seeds[0], duration_s=duration_s)


def parse_targets(words: Sequence[str]) -> dict[str, float]:
    """Parses the values of `--goodput` into milliseconds by latency name."""
    targets = {}
    for word in _split(words):
        name, _, value = word.partition(":")
        if name not in TARGETS:
            raise SetupError(f"--goodput takes NAME:MILLISECONDS, where NAME is {' or '.join(TARGETS)}, not {word!r}.")
        targets[name] = _positive(f"--goodput {name}", value, float)
    return targets


def _check_combination(options: BenchOptions) -> None:
    given = options.load_flags
    implied = ["request_rate"] if options.find_max_rate else []
    if options.workload:
        raise SetupError(
            f"--workload has a fixed load, so it does not go with {_flag(given[0])}. "
            "Shape a load test with --random-input-len, --random-output-len and --max-concurrency."
        )
    for name in given:
        if name in _NEEDS and _NEEDS[name] not in given + implied:
            raise SetupError(f"{_flag(name)} needs {_flag(_NEEDS[name])}.")
        if options.trace and name in ("request_rate", *_SYNTHETIC_FLAGS):
            raise SetupError(f"{_flag(name)} does not go with --trace, which has its own. See --speed, --length-scale.")


def _check_concurrency(load: Load, options: BenchOptions) -> None:
    if load.max_concurrency and load.max_concurrency < (options.clients or 1):
        raise SetupError(f"{options.clients} clients cannot share a --max-concurrency of {load.max_concurrency}.")


def _traffic(options: BenchOptions) -> Synthetic | Recorded:
    if options.trace:
        trace = read_trace(options.trace, options.block_size)
        return Recorded(options.trace.name, trace, options.length_scale or 1.0)
    given = {field: getattr(options, name) for name, field in _SYNTHETIC_FLAGS.items() if name in options.load_flags}
    return Synthetic(**given)


def _loads(options: BenchOptions) -> list[Load]:
    """Every combination of the given concurrencies, rates and speeds."""
    rates = [
        None if word == "inf" else _positive("--request-rate", word, float) for word in _split(options.request_rate)
    ]
    limits: list[int | None] = [_positive("--max-concurrency", word, int) for word in _split(options.max_concurrency)]
    speeds: list[float | None] = [_positive("--speed", word, float) for word in _split(options.speed)]
    points = itertools.product(limits or [None], rates or [None], speeds or [1.0 if options.trace else None])
    loads = [Load(rate, limit, speed) for limit, rate, speed in points]
    return list(dict.fromkeys(loads))  # a load that came twice would be answered from the cache


def _split(values: Sequence[str] | None) -> list[str]:
    return [word for value in values or () for word in value.replace(",", " ").split() or [value]]


def _positive(flag: str, word: str, kind: Callable[[str], _Number]) -> _Number:
    try:
        if 0 < (value := kind(word)) < math.inf:
            return value
    except ValueError:
        pass
    raise SetupError(f"{flag} takes a {'whole ' * (kind is int)}number above 0, not {word!r}.")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
