"""`mxfp4`: gpt-oss's experts, as 4-bit floats with a power of two for each 32 inputs."""

import torch

from ...ops.quantization import GROUP
from .base import CheckpointFormat, is_listed
from .matrix import HostWeight, StoredMatrix
from .scales import Block, held_weight

_BLOCK = Block(1, GROUP)


class Mxfp4(CheckpointFormat, frozen=True, kw_only=True):
    """4-bit floats in gpt-oss's experts. It is that family's only format, and no other family has it."""

    modules_to_not_convert: list[str] | None = None

    def excludes(self, module: str) -> bool:
        return is_listed(module, self.modules_to_not_convert)

    def is_quantized(self, matrix: StoredMatrix) -> bool:
        return f"{matrix.name}_blocks" in matrix.checkpoint

    def read(self, matrix: StoredMatrix) -> HostWeight:
        """Reads the whole matrix, since only experts have this format, and no expert is divided among ranks."""
        grid = _BLOCK.grid(matrix)
        values = matrix.read(f"{matrix.name}_blocks", (*grid, GROUP // 2), [torch.uint8]).flatten(1)
        scales = matrix.read(f"{matrix.name}_scales", grid, [torch.uint8])
        return HostWeight(held_weight(matrix, "mxfp4", values[:, : matrix.inputs.size // 2], scales, _BLOCK))
