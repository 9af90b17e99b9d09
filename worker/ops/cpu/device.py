"""A CPU's memory and defaults, and `Ops` on it in plain torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy.typing as npt
import psutil
import torch
from torch import Tensor

from ...machine import available_bytes, held_bytes, usable_cores
from ..noise import Noise, UniformNoise
from ..plain import PlainOps
from ..plain.sample import sample_by_inverse_cdf

_AMPLE_KV_BYTES = 4 << 30


class CpuDevice:
    """The part of `Ops` that any kernels on a CPU share. Every call has finished its work when it returns."""

    device = torch.device("cpu")
    default_sequences = 64
    default_step_tokens = 512
    lookahead = 0
    fallbacks: tuple[str, ...] = ()

    def __init__(self, colocated_workers: int, share_bytes: int | None) -> None:
        """The machine's cores are divided evenly among `colocated_workers` processes, this one included.

        So is its free memory, unless `share_bytes` says how much this process may hold in all.
        """
        self._share_bytes = share_bytes
        self._colocated_workers = colocated_workers

    def free_bytes(self) -> int:
        if self._share_bytes is None:
            return available_bytes() // self._colocated_workers
        return max(min(available_bytes(), self._share_bytes - held_bytes(psutil.Process())), 0)

    def kv_budget_bytes(self, context_bytes: int, profile_run: Callable[[], None], profile_kv_bytes: int) -> int:
        """At most half of what is free, since a CPU's memory has other uses. No profile run is needed."""
        return min(self.free_bytes() // 2, max(context_bytes, _AMPLE_KV_BYTES))

    def noise(self, max_requests: int) -> Noise:
        return UniformNoise(max_requests)

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """It needs no copy, since each step's results are read before the next step starts."""
        return lambda: tensor

    def copy_stream(self) -> AbstractContextManager[None]:
        return nullcontext()


class PlainCpuOps(CpuDevice, PlainOps):
    """`Ops` on a CPU under `--kernels torch`. As on a GPU, weights and activations have one type."""

    default_drafts = 0

    sample = staticmethod(sample_by_inverse_cdf)

    def __init__(
        self,
        dtype: torch.dtype,
        kv_dtype: torch.dtype | None = None,
        colocated_workers: int = 1,
        share_bytes: int | None = None,
    ) -> None:
        super().__init__(colocated_workers, share_bytes)
        self.dtype, self.weight_dtype, self.kv_dtype = dtype, dtype, kv_dtype or dtype
        self.numerics = f"cpu plain {self.kv_dtype}"
        torch.set_num_threads(max(usable_cores() // colocated_workers, 1))

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return function
