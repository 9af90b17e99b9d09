"""The operations on an NVIDIA GPU: cuBLAS for linear layers, Triton for the rest, and CUDA graphs for decoding."""

import torch

from ....protocol.errors import SetupError
from .. import Ops
from .device import DeviceProperties, Gpu
from .requirements import check_requirements


def open_gpu(asked: torch.dtype | None, stored: torch.dtype, memory_fraction: float) -> Ops:
    """The operations on this process's GPU, for a checkpoint whose weights are `stored` in that type."""
    check_requirements()
    from .ops import CudaOps  # it imports Triton, which has only now been found

    gpu = Gpu()
    return CudaOps(gpu, choose_dtype(gpu.properties, asked, stored), memory_fraction)


def choose_dtype(properties: DeviceProperties, asked: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
    """The type of weights, activations and KV: the one `asked` for, or the best for the GPU and the checkpoint."""
    if asked == torch.bfloat16 and not properties.is_modern:
        raise SetupError(
            f"bfloat16 needs compute capability 8.0, and the {properties.name} has {properties.capability / 10}. "
            "Use --dtype float16."
        )
    return asked or (torch.bfloat16 if properties.is_modern and stored != torch.float16 else torch.float16)
