"""The parts that time one layer's kernels by themselves, tuned and in a graph, so that no model has to fit the card."""

import time
from collections.abc import Callable
from functools import partial
from operator import call
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ...worker.ops import Ops
from ...worker.ops.cuda.device import Device
from ...worker.ops.gated_delta import DeltaShape
from ...worker.ops.latent import LatentShape
from ...worker.ops.lora import LoraShape
from ...worker.startup.self_check.delta_steps import DeltaChunk, DeltaStep, random_delta
from ...worker.startup.self_check.latent_step import LatentStep, random_latent_attention
from ...worker.startup.self_check.lora_step import LoraStep
from ..child_process import call_isolated
from .parts import Bar
from .runs import PART_S, Outcome, measure_bandwidth, print_line, verdict

_TUNING_S = 60.0


class Work(NamedTuple):
    """One step of a layer, to be timed. It must give the same result each time, since the tuner compares results."""

    run: Callable[[], Tensor]
    tokens: int
    moved_bytes: int = 0  # of the cache. If set, the figure is a share of the bandwidth, and otherwise tokens/s


class KernelPart(NamedTuple):
    title: str
    make_work: Callable[[Ops], Work]
    bar: Bar


def delta_decode(ops: Ops, shape: DeltaShape, sequences: int) -> Work:
    """A decode step of a gated delta layer. It reads each sequence's state once, and writes it once."""
    step, delta = DeltaStep.random(ops, shape, [DeltaChunk(1)] * sequences), random_delta(ops, shape)
    state_bytes = sum(tensor[0].nbytes for tensor in step.state)
    return Work(partial(delta, *step.arguments(ops, delta)), sequences, 2 * sequences * state_bytes)


def delta_prefill(ops: Ops, shape: DeltaShape, tokens: int) -> Work:
    step, delta = DeltaStep.random(ops, shape, [DeltaChunk(tokens)]), random_delta(ops, shape)
    return Work(partial(delta, *step.arguments(ops, delta)), tokens)


def latent_decode(ops: Ops, shape: LatentShape, sequences: int, context: int) -> Work:
    """A decode step of latent attention. It reads each cached latent once."""
    step = LatentStep.random(ops, shape, [(1, context)] * sequences)
    return Work(_attending(ops, shape, step), sequences, sequences * context * step.cache[0, 0].nbytes)


def latent_prefill(ops: Ops, shape: LatentShape, tokens: int, cached: int) -> Work:
    return Work(_attending(ops, shape, LatentStep.random(ops, shape, [(tokens, cached + tokens)])), tokens)


def _attending(ops: Ops, shape: LatentShape, step: LatentStep) -> Callable[[], Tensor]:
    attention = random_latent_attention(ops, shape)
    return partial(attention.attend, step.queries, step.cache, step.metadata(ops, attention), step.scale)


def lora_step(ops: Ops, shape: LoraShape, adapters: int, rows: int) -> Work:
    """A step of LoRA products. Every adapter has rank 16, and an equal run of the rows."""
    step = LoraStep.random(ops, shape, [16] * adapters, [row * adapters // rows for row in range(rows)])
    lora = ops.lora(shape)

    def run() -> Tensor:
        lora(step.y, step.x, step.batch, 0)
        return step.y

    return Work(run, rows)


_HALF_THE_BANDWIDTH, _ANY_RATE = Bar(0.5, "{:.1%} of the measured bandwidth"), Bar(0, "{:,.0f} tokens/s")
_QWEN3_5_27B = DeltaShape(key_heads=16, value_heads=48, key_size=128, value_size=128, taps=4)
_DEEPSEEK_V3_RANK = LatentShape(  # one of eight
    heads=16, latent_size=512, plain_size=128, rotary_size=64, value_size=128, interleaved=True
)
_QWEN3_8B_GATE_AND_UP = LoraShape(4096, (12288, 12288))

KERNEL_PARTS = {
    "delta-decode": KernelPart(
        "a gated delta layer of Qwen3.5-27B, 64 sequences",
        partial(delta_decode, shape=_QWEN3_5_27B, sequences=64),
        _HALF_THE_BANDWIDTH,
    ),
    "delta-prefill": KernelPart(
        "a gated delta layer of Qwen3.5-27B, an 8,192-token prompt",
        partial(delta_prefill, shape=_QWEN3_5_27B, tokens=8192),
        _ANY_RATE,
    ),
    "latent-decode": KernelPart(
        "a layer's latent attention on one of DeepSeek-V3's eight ranks, 64 sequences of 4,096 tokens",
        partial(latent_decode, shape=_DEEPSEEK_V3_RANK, sequences=64, context=4096),
        _HALF_THE_BANDWIDTH,
    ),
    "latent-prefill": KernelPart(
        "a layer's latent attention on one of DeepSeek-V3's eight ranks, 4,096 tokens after as many that are cached",
        partial(latent_prefill, shape=_DEEPSEEK_V3_RANK, tokens=4096, cached=4096),
        _ANY_RATE,
    ),
    "lora-decode": KernelPart(
        "16 adapters of Qwen3-8B's gate and up projections, 64 sequences",
        partial(lora_step, shape=_QWEN3_8B_GATE_AND_UP, adapters=16, rows=64),
        _ANY_RATE,
    ),
    "lora-prefill": KernelPart(
        "an adapter of Qwen3-8B's gate and up projections, an 8,192-token prompt",
        partial(lora_step, shape=_QWEN3_8B_GATE_AND_UP, adapters=1, rows=8192),
        _ANY_RATE,
    ),
}


def run_kernel_part(part: KernelPart, open_device: Callable[[], Device]) -> Outcome:
    """Prints the figure without and then with --reproducible. The bar applies to the first."""
    deadline_s, figures = time.monotonic() + PART_S, {}
    for name, bar in ("Tokenyard", part.bar), ("--reproducible", None):
        try:
            figures[name] = call_isolated(partial(_measure, part, open_device, reproducible=bar is None), deadline_s)
        except SetupError as error:
            print_line(name, f"failed: {error}")
        else:
            print_line(name, part.bar.form.format(figures[name]) + verdict(bar, figures[name]))
    return Outcome(len(figures) == 2, "Tokenyard" in figures and part.bar.is_met_by(figures["Tokenyard"]))


@torch.inference_mode()
def _measure(part: KernelPart, open_device: Callable[[], Device], reproducible: bool) -> float:
    from ...worker.ops.cuda.ops import CudaOps  # here, so that the command can say that Triton is missing
    from ...worker.ops.cuda.tuner import Tuner

    device = open_device()
    dtype = torch.bfloat16 if device.properties.is_modern else torch.float16
    tuner = Tuner(device, reproducible, time.monotonic() + _TUNING_S)
    work = part.make_work(CudaOps(device, dtype, 1, reproducible=reproducible, launcher=tuner))
    work.run()  # which tunes
    time_s = device.time_s(device.capture(partial(call, work.run)))
    return work.moved_bytes / time_s / measure_bandwidth(device.place) if work.moved_bytes else work.tokens / time_s
