"""Quantised weights in the one form that every device takes, and the rounding of weights to int8."""

from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32
"""Weights that share a scale."""

_LEAST_SCALE = 1e-30  # for a group of zeros


Element: TypeAlias = Literal["int8", "fp8", "int4", "mxfp4"]

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
"""What each of MXFP4's sixteen codes stands for."""


class QuantizedWeight(NamedTuple):
    """A matrix [outputs, inputs] of small numbers, in blocks that each have a scale: (number - zero point) * scale.

    Every checkpoint format is read into this form, so a device needs one kernel for each `Element`.

    | element | values                                    | scales                                  |
    | int8    | int8 [outputs, inputs]                    | any floating-point type                 |
    | fp8     | float8_e4m3fn [outputs, inputs]           | likewise                                |
    | int4    | uint8 [outputs, inputs / 2], from 0 to 15 | likewise                                |
    | mxfp4   | likewise, as codes of `FP4_VALUES`        | uint8 e, which stands for 2 ** (e - 127) |

    A byte's low half is the earlier input. A block's inputs are a multiple of 32, or all of them. Only fp8 has blocks
    of more than one output. The last block of either axis may be partial.
    """

    element: Element
    values: Tensor
    scales: Tensor  # [blocks of outputs, blocks of inputs]
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    zero_points: Tensor | None = None  # uint8, one for each scale, for int4 alone; None means 8 there
    fp8_activations: bool = False  # a card with FP8 arithmetic may round the inputs to FP8 too

    @property
    def shape(self) -> tuple[int, int]:
        outputs, columns = self.values.shape
        return outputs, columns * (2 if self.element in ("int4", "mxfp4") else 1)

    def to(self, device: torch.device) -> "QuantizedWeight":
        """A contiguous copy on `device`."""

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

        zero_points = None if self.zero_points is None else moved(self.zero_points)
        return self._replace(values=moved(self.values), scales=moved(self.scales), zero_points=zero_points)

    def dequantize(self, outputs: Tensor) -> Tensor:
        """These rows of the matrix, in float32: [rows] -> [rows, inputs]"""
        values, inputs = self.values.view(torch.uint8)[outputs].view(self.values.dtype), self.shape[1]

        def by_input(by_block: Tensor) -> Tensor:
            return by_block[outputs // self.block[0]].float().repeat_interleave(self.block[1], 1)[:, :inputs]

        if self.element in ("int8", "fp8"):
            return values.float() * by_input(self.scales)
        codes = nibbles(values)
        if self.element == "mxfp4":
            return torch.tensor(FP4_VALUES).to(codes.device)[codes.int()] * (by_input(self.scales) - 127).exp2()
        return (codes.float() - (8 if self.zero_points is None else by_input(self.zero_points))) * by_input(self.scales)


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [rows, bytes] -> [rows, 2 * bytes], with each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[..., inputs] -> int8 [..., groups, GROUP] and their scales in bfloat16. Zeros fill the last group."""
    groups = F.pad(weight, (0, -weight.shape[-1] % GROUP)).float().reshape(*weight.shape[:-1], -1, GROUP)
    scales = (groups.abs().amax(-1) / 127).clamp_(min=_LEAST_SCALE).bfloat16()  # too fine to round a weight past 127
    return (groups / scales[..., None].float()).round_().char(), scales
