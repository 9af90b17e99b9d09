"""What a self-check is run for, and the messages between it and the process that runs its kernels."""

from typing import TypeAlias

import torch
from msgspec import Struct

from ...models.config import ModelConfig
from ...models.tensor_parallel import TPGroup
from ...ops import AttentionShape
from ...ops.cuda.tiling import Tiling
from ...ops.plain.attention import FP8


class LayerShape(Struct, frozen=True):
    """The sizes of a native model on one rank."""

    hidden_size: int
    intermediate_size: int
    attention: AttentionShape
    vocab_share: int

    @classmethod
    def of(cls, config: ModelConfig, tp: TPGroup) -> "LayerShape":
        """It is the same for every rank, so that they all take one verdict."""
        attention = tp.attention_shape(config.heads, config.kv_heads, config.head_size)
        width, share = (-(-size // tp.tp_size) for size in (config.intermediate_size, config.vocab_size))
        return cls(config.hidden_size, width, attention, share)

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of each weight, beginning with those that take most of a step."""
        (heads, kv_heads, size), hidden, width = self.attention, self.hidden_size, self.intermediate_size
        attention = [((heads + 2 * kv_heads) * size, hidden), (hidden, heads * size)]
        return [(2 * width, hidden), (hidden, width), *attention, (self.vocab_share, hidden)]


class Subject(Struct, frozen=True):
    """All that decides which kernels a worker launches, and at which shapes."""

    vocab_size: int
    layer: LayerShape | None  # a model on the transformers path only samples with our kernels
    dtype_name: str
    fp8_kv: bool = False
    int8: bool = False
    reproducible: bool = False

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_kv else self.dtype

    @property
    def product(self) -> str | None:
        """The operation that makes this model's linear layers, if their kernel is ours."""
        return "int8_linear" if self.int8 else "linear" if self.reproducible else None

    @property
    def checks(self) -> list[str]:
        """The operations, and then the checks of whole steps, which take the fallback of any that has failed."""
        if self.layer is None:
            return ["sample"]
        operations = ["fused_add_rms_norm", "qk_norm", "silu_and_mul", "paged_attention", "sample", self.product]
        steps = ["log_softmax", "graphs", "batch_invariance"] if self.reproducible else ["graphs"]
        return [*filter(None, operations), *steps]


class Tune(Struct, frozen=True, tag=True):
    """Asks the child to tune. It reports all its tilings so far after each kernel, and ends with an empty report."""

    subject: Subject
    budget_s: float


class Check(Struct, frozen=True, tag=True):
    """Asks the child to run checks in order. It reports each, and exits at the first that fails."""

    subject: Subject
    tilings: dict[str, Tiling]
    names: list[str]
    fallbacks: list[str]


Task: TypeAlias = Tune | Check


class Report(Struct, frozen=True):
    """The child's word that it has opened the card, and then each result."""

    tilings: dict[str, Tiling] | None = None
    failure: str | None = None
    out_of_memory: bool = False
