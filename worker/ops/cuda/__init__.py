"""The operations on an NVIDIA GPU: cuBLAS for linear layers, Triton for the rest, and CUDA graphs for steps.

`startup.devices` opens the card. It tunes the kernels and checks them first, with `startup.self_check`.
"""

import torch

from ....protocol.errors import SetupError
from .device import DeviceProperties


def choose_dtype(
    properties: DeviceProperties, asked: torch.dtype | None, stored: torch.dtype, overflows_float16: bool
) -> torch.dtype:
    """The type of weights and activations: the one `asked` for, or the best for the GPU and the checkpoint."""
    on_older_cards = torch.float32 if overflows_float16 else torch.float16
    if asked == torch.bfloat16 and not properties.is_modern:
        raise SetupError(
            f"bfloat16 needs compute capability 8.0, and the {properties.name} has {properties.capability / 10}. "
            f"Use --dtype {str(on_older_cards).removeprefix('torch.')}."
        )
    if not properties.is_modern:
        return asked or on_older_cards
    return asked or (torch.float16 if stored == torch.float16 and not overflows_float16 else torch.bfloat16)
