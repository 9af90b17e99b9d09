"""Runs one part on each engine, within the part's time, and prints the figures beside the bars."""

import importlib.util
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec import structs

from ...protocol.errors import SetupError
from ...worker.settings import Device, EngineSettings
from ...worker.startup.loading import load
from ...worker.startup.startup import warm_up
from ..child_process import call_isolated
from ..engine_timing import random_requests, timed
from .checkpoints import save_checkpoint
from .parts import Bar, Part
from .vllm_engine import start_vllm
from .work import Facts

PART_S = 460.0
"""A part is stopped after this long, which with its start and its clean-up is under 8 minutes."""

_BANDWIDTH_BYTES = {"cuda": 2 << 30, "cpu": 64 << 20}  # more than the caches hold


class Figure(NamedTuple):
    value: float
    fallbacks: tuple[str, ...] = ()


class Outcome(NamedTuple):
    ran: bool  # every engine gave a figure
    met: bool  # the bars


def run_part(part: Part, device: Device) -> Outcome:
    """Measures a part on each engine, and prints the figures.

    Tokenyard runs first, without and then with --reproducible. If vLLM then runs out of time, only its figure is lost.
    """
    deadline_s = time.monotonic() + PART_S
    with tempfile.TemporaryDirectory() as folder:
        try:
            facts = call_isolated(partial(_prepare, part, Path(folder), device), deadline_s)
        except SetupError as error:
            print_line("Random weights", f"failed: {error}")
            return Outcome(False, False)
        print_line("Memory", f"{facts.bytes_per_s / 1e9:,.0f} GB/s, measured")
        settings = EngineSettings(
            folder,
            device=device,
            max_model_len=part.context,
            max_num_seqs=256,
            max_num_batched_tokens=8192,
            speculate=0,
            quantize=part.quantize,
        )

        def attempt(name: str, function: Callable[..., Figure], bar: Bar | None, **changes: Any) -> float | None:
            try:
                figure = call_isolated(partial(function, part, structs.replace(settings, **changes), facts), deadline_s)
            except SetupError as error:
                print_line(name, f"failed: {error}")
                return None
            fallbacks = f", with plain torch for {', '.join(figure.fallbacks)}" if figure.fallbacks else ""
            print_line(name, part.bar.form.format(figure.value) + verdict(bar, figure.value) + fallbacks)
            return figure.value

        ours = attempt("Tokenyard", _measure_tokenyard, part.bar)
        ran, met = ours is not None, ours is not None and part.bar.is_met_by(ours)
        if part.speedup_bar:
            unquantized = attempt("Unquantised", _measure_tokenyard, None, quantize="none")
            ran, met = ran and unquantized is not None, _compare(ours, unquantized, part.speedup_bar) and met
        ran &= attempt("--reproducible", _measure_tokenyard, None, reproducible=True) is not None
        if importlib.util.find_spec("vllm") is None:
            print_line("vLLM", "not installed")
            return Outcome(ran, met)
        theirs = attempt("vLLM", _measure_vllm, None)
    return Outcome(ran and theirs is not None, _compare(ours, theirs, part.vllm_bar) and met)


def _compare(ours: float | None, other: float | None, bar: Bar | None) -> bool:
    """Prints the ratio of two figures, if there are both and it has a bar. Returns False only if it misses that."""
    if not (ours and other and bar):
        return True
    print_line("Ratio", bar.form.format(ours / other) + verdict(bar, ours / other))
    return bar.is_met_by(ours / other)


def verdict(bar: Bar | None, figure: float) -> str:
    return f" ({'meets' if bar.is_met_by(figure) else 'MISSES'} the bar: {bar})" if bar and bar.value else ""


def print_line(name: str, text: str) -> None:
    print(f"  {name:<16}{text}", flush=True)


def _prepare(part: Part, folder: Path, device: Device) -> Facts:
    """Saves the part's model, and measures the device."""
    bytes_per_s, model = measure_bandwidth(torch.device(device)), part.model
    sizes = save_checkpoint(folder, model, torch.device(device))
    if not model["tie_word_embeddings"]:  # then a step reads only one row of the embedding
        del sizes["model.embed_tokens.weight"]
    active = model.get("num_experts_per_tok", 1) / model.get("num_experts", model.get("num_local_experts", 1))
    weight_bytes = round(sum(size * (active if ".experts." in name else 1) for name, size in sizes.items()))
    token_kv_bytes = 2 * 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
    return Facts(model["vocab_size"], weight_bytes, token_kv_bytes, bytes_per_s)


def measure_bandwidth(device: torch.device) -> float:
    """The most bytes a second that the device's memory moves, in a sum or in a copy."""
    source = torch.ones(_BANDWIDTH_BYTES[device.type] // 4, device=device)
    target, synchronize, rates = torch.empty_like(source), torch.get_device_module(device).synchronize, []
    moves: list[tuple[int, Callable[[], object]]] = [(1, source.sum), (2, partial(target.copy_, source))]
    for passes, move in moves * 5:
        synchronize()
        started_s = time.perf_counter()
        for _ in range(10):
            move()
        synchronize()
        rates.append(10 * passes * source.nbytes / (time.perf_counter() - started_s))
    return max(rates)


def _measure_tokenyard(part: Part, settings: EngineSettings, facts: Facts) -> Figure:
    warm_up(engine := load(settings).engine())
    return Figure(part.measure(timed(engine), facts), engine.card.fallbacks)


def _measure_vllm(part: Part, settings: EngineSettings, facts: Facts) -> Figure:
    run = start_vllm(settings)
    run(random_requests([part.context // 8] * 4, 4, facts.vocab_size, seed=-1))  # its warm-up
    return Figure(part.measure(run, facts))
