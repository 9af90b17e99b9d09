"""The operations on an NVIDIA GPU: cuBLAS for linear layers, Triton for the rest, and CUDA graphs for steps.

`startup.devices` opens the card. It tunes the kernels and checks them first, with `startup.self_check`.
"""

import torch

from ....protocol.errors import SetupError
from .device import DeviceProperties


def choose_dtype(properties: DeviceProperties, asked: torch.dtype | None, stored: torch.dtype) -> torch.dtype:
    """The type of weights and activations: the one `asked` for, or the best for the GPU and the checkpoint."""
    if asked == torch.bfloat16 and not properties.is_modern:
        raise SetupError(
            f"bfloat16 needs compute capability 8.0, and the {properties.name} has {properties.capability / 10}. "
            "Use --dtype float16."
        )
    return asked or (torch.bfloat16 if properties.is_modern and stored != torch.float16 else torch.float16)
