"""The table of what is measured: each part's model, its work, and its bar on an H100."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...worker.settings import Quantize
from ..engine_timing import Run
from ..random_models import GPT_OSS_20B, QWEN3_0_6B, QWEN3_8B, QWEN3_30B_A3B
from . import work
from .checkpoints import FP8_BLOCKS, INT4, MXFP4


class Bar(NamedTuple):
    value: float  # 0 for a figure that has no bar
    form: str  # formats a figure, with its unit
    is_ceiling: bool = False

    def is_met_by(self, figure: float) -> bool:
        return 0 < figure <= self.value if self.is_ceiling else figure >= self.value

    def __str__(self) -> str:
        return f"at {'most' if self.is_ceiling else 'least'} {self.form.format(self.value)}"


class Part(NamedTuple):
    title: str
    model: dict[str, Any]  # the fields of its config
    context: int
    measure: Callable[[Run, work.Facts], float]
    bar: Bar
    vllm_bar: Bar | None = None  # for Tokenyard's figure over vLLM's
    quantize: Quantize = "none"
    speedup_bar: Bar | None = None  # for the figure with `quantize` over that without


def _one_sequence(title: str, model: dict[str, Any], share: float) -> Part:
    measure = partial(work.bandwidth_share, length=128, steps=256)
    return Part(f"{title}, one sequence", model, 4096, measure, Bar(share, "{:.1%} of the measured bandwidth"))


def _one_prompt(title: str, model: dict[str, Any], tokens_per_s: float = 0) -> Part:
    measure = partial(work.prompt_tokens_per_s, length=8192)
    return Part(f"{title}, an 8,192-token prompt", model, 8448, measure, Bar(tokens_per_s, "{:,.0f} tokens/s"))


_GPT_OSS_20B = GPT_OSS_20B | {"quantization_config": MXFP4}

PARTS = {
    "throughput": Part(
        "nano-vllm's workload, Qwen3-0.6B",
        QWEN3_0_6B,
        4096,
        partial(work.output_tokens_per_s, count=256, lengths=range(100, 1025)),
        Bar(20_000, "{:,.0f} output tokens/s"),
        Bar(1.1, "{:.2f}x vLLM"),
    ),
    "decode": _one_sequence("Qwen3-8B", QWEN3_8B, 0.75),
    "prefill": _one_prompt("Qwen3-8B", QWEN3_8B, 28_000),
    "uneven": Part(
        "Qwen3-0.6B, 127 contexts of 256 tokens and one of 30,000",
        QWEN3_0_6B,
        32_768,
        partial(work.uneven_step_ratio, lengths=[256] * 127 + [30_000], steps=128),
        Bar(1.3, "{:.2f}x an even batch's step", is_ceiling=True),
    ),
    "fp8-decode": _one_sequence("Qwen3-8B in blocks of FP8", QWEN3_8B | {"quantization_config": FP8_BLOCKS}, 0.6),
    "fp8-prefill": _one_prompt("Qwen3-8B with --quantize fp8", QWEN3_8B)._replace(
        quantize="fp8", speedup_bar=Bar(1.25, "{:.2f}x bfloat16")
    ),
    "int4-decode": _one_sequence("Qwen3-8B in int4", QWEN3_8B | {"quantization_config": INT4}, 0.45),
    "experts-decode": _one_sequence("Qwen3-30B-A3B", QWEN3_30B_A3B, 0.4),
    "experts-prefill": _one_prompt("Qwen3-30B-A3B", QWEN3_30B_A3B),
    "mxfp4-decode": _one_sequence("gpt-oss-20b", _GPT_OSS_20B, 0),
    "mxfp4-prefill": _one_prompt("gpt-oss-20b", _GPT_OSS_20B),
}
