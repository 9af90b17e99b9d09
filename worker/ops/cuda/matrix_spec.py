"""A weight matrix without its numbers: all that decides which kernel multiplies by it."""

from typing import NamedTuple

from torch import Tensor

from ..dtypes import type_name
from ..quantization import Element, QuantizedWeight


class MatrixSpec(NamedTuple):
    """The shape and the format of a weight. The fields after `bias` are as in `QuantizedWeight`."""

    outputs: int
    inputs: int
    bias: bool = False
    element: Element | None = None  # None if it is not quantised
    block: tuple[int, int] = (1, 1)
    scale_type: str = ""  # the name of a torch dtype
    zero_points: bool = False
    fp8_activations: bool = False

    @classmethod
    def of(cls, weight: Tensor | QuantizedWeight, bias: Tensor | None) -> "MatrixSpec":
        outputs, inputs = weight.shape
        if isinstance(weight, Tensor):
            return cls(outputs, inputs, bias is not None)
        block = min(weight.block[0], outputs), min(weight.block[1], inputs)
        scale_type = type_name(weight.scales.dtype)
        flags = weight.zero_points is not None, weight.fp8_activations
        return cls(outputs, inputs, bias is not None, weight.element, block, scale_type, *flags)

    def __str__(self) -> str:
        blocks = " in {} with blocks of {} x {}".format(self.element, *self.block) if self.element else ""
        return f"{self.outputs} x {self.inputs}{blocks}"
