"""The table of what is measured: each part's model, its work, and its bar on an H100."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..engine_timing import Run
from ..random_models import QWEN3_0_6B, QWEN3_8B
from . import work


class Bar(NamedTuple):
    value: float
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


PARTS = {
    "throughput": Part(
        "nano-vllm's workload, Qwen3-0.6B",
        QWEN3_0_6B,
        4096,
        partial(work.output_tokens_per_s, count=256, lengths=range(100, 1025)),
        Bar(20_000, "{:,.0f} output tokens/s"),
        Bar(1.1, "{:.2f}x vLLM"),
    ),
    "decode": Part(
        "Qwen3-8B, one sequence",
        QWEN3_8B,
        4096,
        partial(work.bandwidth_share, length=128, steps=256),
        Bar(0.75, "{:.1%} of the measured bandwidth"),
    ),
    "prefill": Part(
        "Qwen3-8B, an 8,192-token prompt",
        QWEN3_8B,
        8448,
        partial(work.prompt_tokens_per_s, length=8192),
        Bar(28_000, "{:,.0f} tokens/s"),
    ),
    "uneven": Part(
        "Qwen3-0.6B, 127 contexts of 256 tokens and one of 30,000",
        QWEN3_0_6B,
        32_768,
        partial(work.uneven_step_ratio, lengths=[256] * 127 + [30_000], steps=128),
        Bar(1.3, "{:.2f}x an even batch's step", is_ceiling=True),
    ),
}
