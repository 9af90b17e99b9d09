"""`fp8`: float8_e4m3fn weights, with a scale for the tensor, for each output, or for each block."""

import math
from typing import Literal

import torch

from ..weight_file import FLOATS
from .base import CheckpointFormat, is_listed
from .matrix import HostWeight, StoredMatrix
from .scales import Block, held_weight, read_scales


class Fp8(CheckpointFormat, frozen=True, kw_only=True):
    """FP8 (e4m3) weights, with a scale for each tensor, output or block."""

    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None

    def unsupported(self) -> str | None:
        if self.fmt != "e4m3":
            return f"the fmt {self.fmt!r}"
        if self.expert_dtype != "fp8":
            return f"the expert_dtype {self.expert_dtype!r}"
        return Block(*self.weight_block_size).unsupported() if self.weight_block_size else None

    def excludes(self, module: str) -> bool:
        return is_listed(module, self.ignored_layers) or is_listed(module, self.modules_to_not_convert)

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return _scale_name(matrix) in matrix.checkpoint or not matrix.checkpoint.stored(matrix.name).is_float

    def read(self, matrix: StoredMatrix) -> HostWeight:
        values, name = matrix.read_weight([torch.float8_e4m3fn]), _scale_name(matrix)
        block = Block(*self.weight_block_size) if self.weight_block_size else _block_of_rows(matrix, name)
        scales = read_scales(matrix, name, block, (*FLOATS, torch.float8_e8m0fnu)).float()
        return HostWeight(held_weight(matrix, "fp8", values, scales, block)._replace(fp8_activations=True))


def _scale_name(matrix: StoredMatrix) -> str:
    """The name of a matrix's scales. Despite its name, `_scale_inv` multiplies the weights just as `_scale` does."""
    inverse = f"{matrix.name}_scale_inv"
    return inverse if inverse in matrix.checkpoint else f"{matrix.name}_scale"


def _block_of_rows(matrix: StoredMatrix, scale_name: str) -> Block:
    """The weights that share a scale, worked out from the number of scales if the config gives no block size."""
    scales = math.prod(matrix.stored_shape(scale_name))
    if scales == 2 and matrix.expert is not None:  # one for an expert's gate, and one for its up projection
        return Block(matrix.outputs.size // 2, None)
    return Block(None if scales == 1 else 1, None)
