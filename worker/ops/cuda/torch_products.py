"""The kernels of torch and of fla-core, and where they serve. Their rounding may depend on the batch."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import Linear
from ..gated_delta import DeltaShape
from ..latent import LatentShape
from ..plain.linear import QuantizedLinear
from .device import DeviceProperties
from .fp8 import round_rows
from .gated_delta import fla_version
from .matrix_spec import MatrixSpec
from .tiling import uses_tensor_cores

_BLOCK = 128
_MOST_HEAD_SIZE = 256
_MOST_GROUPS = 1023


class TorchProducts(NamedTuple):
    """Chooses which of them a worker uses. Its kernels and its self-check both ask this, so that they cannot differ."""

    properties: DeviceProperties
    dtype: torch.dtype  # of activations
    reproducible: bool
    failed: Collection[str] = ()  # in the self-check

    def scaled_mm(self, spec: MatrixSpec) -> bool:
        return self._allows("scaled_mm") and has_scaled_mm(spec, self.properties)

    def grouped_mm(self, specs: Iterable[MatrixSpec], experts: int) -> bool:
        fit = all(has_grouped_mm(spec, experts, self.dtype, self.properties) for spec in specs)
        return self._allows("grouped_mm") and fit

    def varlen_attn(self, shape: LatentShape) -> bool:
        """It is FlashAttention, which needs tensor cores. Values are padded to the size of a query."""
        fits = shape.value_size <= shape.query_size <= _MOST_HEAD_SIZE and shape.query_size % 8 == 0
        return self._allows("varlen_attn") and uses_tensor_cores(self.dtype, self.properties) and fits

    def chunked_delta(self, shape: DeltaShape) -> bool:
        """It is fla-core's chunked form of the gated delta rule."""
        fits = uses_tensor_cores(self.dtype, self.properties) and shape.key_size <= _MOST_HEAD_SIZE
        return self._allows("chunked_delta") and fits and fla_version() is not None

    def _allows(self, name: str) -> bool:
        return not self.reproducible and name not in self.failed


def has_grouped_mm(spec: MatrixSpec, experts: int, dtype: torch.dtype, properties: DeviceProperties) -> bool:
    """Whether torch has one kernel for these experts. Otherwise it waits for the device, and multiplies one by one."""
    fits = spec.outputs % 8 == spec.inputs % 8 == 0 and experts <= _MOST_GROUPS
    is_plain = dtype == torch.bfloat16 and spec.element is None and not spec.bias
    return properties.capability // 10 in (9, 10) and is_plain and fits


def grouped_mm(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each run of rows by its own weight. weights: [groups, outputs, inputs]. ends: [groups]."""
    if not x.shape[0]:
        return x.new_empty(0, weights.shape[1])
    return F.grouped_mm(x, weights.transpose(1, 2), offs=ends)


def has_scaled_mm(spec: MatrixSpec, properties: DeviceProperties) -> bool:
    """Whether torch multiplies this weight by inputs that are rounded to FP8.

    It takes a scale for each output on any card with FP8. It takes blocks on Hopper alone, from CUDA 12.9, if each row
    of their scales is a multiple of 16 bytes.
    """
    if not spec.fp8_activations or spec.outputs % 16 or spec.inputs % 16:
        return False
    if spec.block[1] == spec.inputs:
        return True
    is_recent = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    is_whole = spec.block == (_BLOCK, _BLOCK) and spec.outputs % _BLOCK == spec.inputs % (4 * _BLOCK) == 0
    return properties.capability == 90 and is_recent and is_whole


class ScaledLinear:
    """A `Linear` on torch's scaled product. With blocks, steps that are small or no multiple of 4 rows take `ours`."""

    def __init__(self, plain: QuantizedLinear, ours: Linear, least_block_rows: int) -> None:
        weight, spec = plain.weight, MatrixSpec.of(plain.weight, plain.bias)
        self._values, self._bias, self._block_inputs = weight.values.T, plain.bias, spec.block[1]
        self._ours, self._least_block_rows, self._has_blocks = ours, least_block_rows, spec.block[1] < spec.inputs
        by_output = weight.scales.float().repeat_interleave(1 if self._has_blocks else spec.block[0], dim=0)
        self._scales = by_output.T if self._has_blocks else by_output[: spec.outputs].view(1, -1)
        self.embedding = plain.embedding
        self._compiled = not self._has_blocks

    def __call__(self, x: Tensor) -> Tensor:
        if not self._compiled:  # so that no later step has to
            self._ours(x[:0])
            self._compiled = True
        if self._has_blocks and (x.shape[0] < self._least_block_rows or x.shape[0] % 4):
            return self._ours(x)
        rounded, scales = round_rows(x.contiguous(), self._block_inputs)
        if self._has_blocks:
            recipes = scales.T, F.ScalingType.BlockWise1x128, self._scales, F.ScalingType.BlockWise128x128
        else:
            recipes = scales.view(-1, 1), F.ScalingType.RowWise, self._scales, F.ScalingType.RowWise
        y = F.scaled_mm(rounded, self._values, *recipes, output_dtype=x.dtype)
        return y if self._bias is None else y.add_(self._bias)
