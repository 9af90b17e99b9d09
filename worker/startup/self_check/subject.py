"""What a self-check is run for, and the messages between it and the process that runs its kernels."""

from typing import TypeAlias

import torch
from msgspec import Struct

from ...ops.cuda.tiling import Tiling
from ...ops.plain.attention import FP8
from ...settings import EngineSettings
from .uses import Use

LIBRARY_KERNELS = "scaled_mm", "grouped_mm", "varlen_attn", "chunked_delta"
"""The checks of the kernels of torch and of fla-core. If one fails, our kernel does its work."""


class Subject(Struct, frozen=True):
    """All that decides which kernels a worker launches, and at which shapes."""

    vocab_size: int
    uses: tuple[Use, ...]  # none for a model on the transformers path, which only samples with our kernels
    dtype_name: str
    fp8_kv: bool = False
    reproducible: bool = False
    tp_size: int = 1
    settings: EngineSettings | None = None  # to build the model from; a verdict holds for any with the same uses

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_kv else self.dtype

    @property
    def checks(self) -> list[str]:
        """The checks' names, in order. Whole steps come last, so that they use the fallback of any failed operation."""
        if not self.uses:
            return ["sample"]
        steps = ["log_softmax", "graphs", "batch_invariance"] if self.reproducible else ["graphs"]
        return [*dict.fromkeys(use.operation for use in self.uses), "sample", *steps]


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
    """A message from the child. The first is empty, and says that the card is open. Each later one has a result."""

    tilings: dict[str, Tiling] | None = None
    failure: str | None = None
    out_of_memory: bool = False
