"""How work is cut into programs. Constants follow from the model and the card alone, so no batch compiles anything."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .device import DeviceProperties

LEAST_DOT = 16  # `tl.dot` takes nothing narrower

Tiling: TypeAlias = dict[str, int]
"""The keyword arguments of a launch that the tuner may choose: the sizes of a tile, `num_warps`, and so on."""

Grid: TypeAlias = Callable[[Tiling], tuple[int, ...]]


class Tunable(NamedTuple):
    """One use of a kernel, for which the tuner picks a tiling."""

    name: str
    kernel: Any
    tilings: list[Tiling]  # the first is the default, which fits every card that it is offered for
    key: list[str]  # the kernel's arguments that tell this use from its others


class Launcher:
    """Launches each tunable kernel with the tiling that was chosen for it, or else its default."""

    def __init__(self, chosen: dict[str, Tiling] | None = None) -> None:
        self.chosen = chosen or {}

    def __call__(self, tunable: Tunable, grid: Grid, outputs: tuple[Tensor, ...], *inputs: object) -> None:
        """The kernel takes its `outputs` first. It fuses a multiply with an add only where its source does.

        Left to the compiler, that would differ between tilings, and so would the bits.
        """
        tiling = self.chosen.get(tunable.name, tunable.tilings[0])
        tunable.kernel[grid(tiling)](*outputs, *inputs, **tiling, enable_fp_fusion=False)


def tilings(names: str, *rows: tuple[int, ...]) -> list[Tiling]:
    """Makes tilings from a table. Each row has a value for each of the `names`, and then the warps and the stages."""
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]


def unspilled(choices: list[Tiling]) -> list[Tiling]:
    """Lets a default with four warps have all the registers that it wants.

    With no limit to aim at, ptxas may spill a few, to fit one more program on an SM.
    """
    default, *others = choices
    return [default | {"maxnreg": 255} if default["num_warps"] == 4 else default, *others]


def uses_tensor_cores(dtype: torch.dtype, properties: DeviceProperties) -> bool:
    """If not, the operands of a product have to fit in registers, and so its tiles are small."""
    return dtype != torch.float32 and properties.is_modern


def padded(size: int) -> int:
    """The next power of two, which each side of a Triton tensor has to be."""
    return 1 << (size - 1).bit_length()


def warps_for(elements: int) -> int:
    """The warps for a program with so many elements.

    Each thread gets a vector of eight or more. With fewer, two warps would hold the same elements.
    """
    return min(max(elements // (32 * 8), 1), 16)
