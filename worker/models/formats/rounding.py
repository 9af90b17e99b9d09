"""`--quantize`, which rounds a checkpoint's floating-point matrices as they load."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.lazy_matrix import LazyMatrix
from ...ops.quantization import GROUP, Element, QuantizedWeight, quantize
from ...settings import Quantize

_FP8 = torch.float8_e4m3fn
_LEAST_SCALE = 1e-30  # for a row of zeros
# The weights that are rounded at a time. A CPU's copies in float32 then stay in its cache.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 24


class Rounding(NamedTuple):
    """One value of `--quantize`. Each output has scales of its own."""

    element: Element
    dtype: torch.dtype
    scale_dtype: torch.dtype
    group: int | None  # the inputs that share a scale; None is all of them
    round_rows: Callable[[Tensor], tuple[Tensor, Tensor]]  # [rows, inputs] -> their values and their scales
    rounds_vocabulary: bool  # the embedding and the output layer

    def applies_to(self, name: str) -> bool:
        """Whether it rounds the matrix that has this name."""
        return self.rounds_vocabulary or not ("embed_tokens" in name or "lm_head" in name)

    def nbytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs * self.dtype.itemsize + self._groups(inputs) * self.scale_dtype.itemsize)

    def __call__(self, weight: Tensor | LazyMatrix, device: torch.device) -> QuantizedWeight:
        """Rounds a matrix of the host's, a piece at a time on `device`."""
        outputs, inputs = weight.shape
        step = max((_CPU_PIECE if device.type == "cpu" else _GPU_PIECE) // inputs, 1)
        values = weight[:step].new_empty((outputs, inputs), dtype=self.dtype)
        scales = values.new_empty((outputs, self._groups(inputs)), dtype=self.scale_dtype)
        for first in () if values.is_meta else range(0, outputs, step):
            piece = slice(first, first + step)
            values[piece], scales[piece] = self.round_rows(weight[piece].to(device))
        return QuantizedWeight(self.element, values, scales, (1, self.group or inputs), None, self.element == "fp8")

    def _groups(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = quantize(rows)
    return values.flatten(1)[:, : rows.shape[1]], scales


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(_FP8).max
    scales = (rows.abs().amax(1, keepdim=True).float() / largest).clamp_(min=_LEAST_SCALE)
    return (rows / scales).clamp_(-largest, largest).to(_FP8), scales


ROUNDINGS: dict[Quantize, Rounding] = {
    "int8": Rounding("int8", torch.int8, torch.bfloat16, GROUP, _to_int8, rounds_vocabulary=True),
    "fp8": Rounding("fp8", _FP8, torch.float32, None, _to_fp8, rounds_vocabulary=False),
}
"""By the value of `--quantize`."""
