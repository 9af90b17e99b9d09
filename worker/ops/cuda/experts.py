"""A layer's experts as two grouped products, whose grids depend only on the number of rows.

A pick is one row's choice of one expert, and is numbered row * top_k + place. Results are stored by pick, and a row's
are then added in the order of their places, so its bits do not depend on the rows that share its experts.
"""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from ..experts import Activation, ExpertWeights
from . import expert_kernels as kernels
from . import pointwise, torch_products
from .device import DeviceProperties
from .matrix_spec import MatrixSpec
from .product import ROW_CLASSES, Product, row_class, tensors_of
from .tiling import Launcher, Tiling, Tunable, padded

_PICKS_AT_ONCE = 2048
_SUMS_PER_PROGRAM = 512


class CudaExperts:
    """`Experts` on a GPU. A step of few rows takes three launches, and a larger one a fourth, which sorts its picks."""

    def __init__(
        self,
        held: range,
        read: Callable[[int], ExpertWeights],
        activation: Activation,
        device: torch.device,
        dtype: torch.dtype,
        properties: DeviceProperties,
        reproducible: bool,
        launcher: Launcher,
        library: torch_products.TorchProducts,
    ) -> None:
        """Large steps take torch's grouped product, if the `library` offers it for these weights."""
        self._held, self._activation, self._launcher = held, activation, launcher
        self._products = _stacked_products(held, read, device, dtype, properties)
        self._tunables = [
            [
                Tunable(f"experts {product.spec}{name} at {rows} rows", kernels.multiply_picks, choices, ["picks"])
                for rows, choices in zip(ROW_CLASSES, product.tilings(dtype, reproducible), strict=True)
            ]
            for product, name in zip(self._products, [f" with {activation}", ""], strict=True)
        ]
        self._grouped_mm = library.grouped_mm((product.spec for product in self._products), len(held))
        self._compiled = False

    def __call__(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        if not self._compiled:  # a step of no rows compiles its kernels, so no later step has to
            for each in range(len(ROW_CLASSES)):
                self._run(each, x[:0], expert_ids[:0], weights[:0])
            self._compiled = True
        return self._run(row_class(x.shape[0]), x, expert_ids, weights)

    def _run(self, row_class: int, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        (rows, width), top_k, held = x.shape, expert_ids.shape[1], self._held
        order, places, ends = self._sort(expert_ids) if row_class else (None, None, None)
        if self._grouped_mm and row_class == len(ROW_CLASSES) - 1:
            assert order is not None and ends is not None
            gate_up, down = (product.matrices.numbers for product in self._products)
            gates_and_ups = torch_products.grouped_mm(x.index_select(0, order // top_k), gate_up, ends)
            results = torch_products.grouped_mm(pointwise.act_and_mul(gates_and_ups, self._activation), down, ends)
        else:
            hidden = self._multiply(0, row_class, x, expert_ids, order, ends)
            results, places = self._multiply(1, row_class, hidden, expert_ids, order, ends), None
        y = x.new_empty(rows, width)
        kernels.add_picks[rows, triton.cdiv(width, _SUMS_PER_PROGRAM)](
            y, results, places, expert_ids, weights, held.start, len(held), width, top_k, _SUMS_PER_PROGRAM
        )
        return y

    def _sort(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """See `expert_kernels.sort_picks`."""
        picks = expert_ids.numel()
        order, places, ends = (expert_ids.new_empty(size) for size in (picks, picks, len(self._held)))
        kernels.sort_picks[(len(ends) + 1,)](order, places, ends, expert_ids, picks, self._held.start, _PICKS_AT_ONCE)
        return order, places, ends

    def _multiply(
        self, stage: int, row_class: int, x: Tensor, expert_ids: Tensor, order: Tensor | None, ends: Tensor | None
    ) -> Tensor:
        """Stage 0 takes rows through the gate and up projections and the activation. Stage 1 takes picks down."""
        product, picks, held = self._products[stage], expert_ids.numel(), len(self._held)
        y, top_k = x.new_empty(picks, product.spec.outputs // (1 if stage else 2)), expert_ids.shape[1]

        def grid(tiling: Tiling) -> tuple[int]:
            tiles = picks if order is None else min(picks, picks // tiling["ROWS"] + held)
            return (tiles * triton.cdiv(product.spec.outputs, tiling["COLUMNS"]),)

        self._launcher(
            *(self._tunables[stage][row_class], grid, (y,), *product.operand(x), product.matrices),
            *(expert_ids, order, ends, picks, self._held.start, held, padded(held), top_k, padded(top_k)),
            None if stage else self._activation,
        )
        return y


def _stacked_products(
    held: range,
    read: Callable[[int], ExpertWeights],
    device: torch.device,
    dtype: torch.dtype,
    properties: DeviceProperties,
) -> list[Product]:
    """Reads the experts one at a time into the stacks of their two products."""
    specs: list[MatrixSpec] = []
    stacks: list[list[Tensor | None]] = []

    def empty_stack(tensor: Tensor | None, kept: torch.dtype | None) -> Tensor | None:
        if tensor is None:
            return None
        return torch.empty(len(held), *tensor.shape, dtype=kept or tensor.dtype, device=device)

    for at, expert in enumerate(map(read, held)):
        for stage, (weight, bias) in enumerate(
            [(expert.gate_up, expert.gate_up_bias), (expert.down, expert.down_bias)]
        ):
            tensors = tensors_of(weight, bias)
            if at == 0:
                specs.append(MatrixSpec.of(weight, bias))
                stacks.append(
                    list(map(empty_stack, tensors, [None if specs[stage].element else dtype, None, None, dtype]))
                )
            for stack, tensor in zip(stacks[stage], tensors, strict=True):
                if stack is not None and tensor is not None:
                    stack[at].copy_(tensor)
    return [Product(spec, tensors, properties) for spec, tensors in zip(specs, stacks, strict=True)]
