"""Runs a module's linear layers on the CPU's own kernels, and only on the rows that are not padding.

Unlike torch's, those kernels keep their speed on small batches and on shared cores.
"""

from functools import partial

import torch
from torch import Tensor

from ...protocol.heap import keep_freed_memory
from ..models.transformers_module import Module
from ..ops import Linear, Ops


class CpuLinears:
    """Replaces the `forward` of each `torch.nn.Linear` in a module. The module then keeps this object alive.

    The kernels pack a copy of each weight, and the module keeps its own, so these weights are held twice.
    """

    def __init__(self, module: Module, ops: Ops) -> None:
        torch.set_num_threads(1)  # torch's idle threads would spin on the cores that the kernels need
        keep_freed_memory()
        self._padded_shape: torch.Size | None = None
        self._real_rows = self._sources = torch.empty(0)
        for layer in module.modules():
            if type(layer) is torch.nn.Linear:
                vars(layer)["forward"] = partial(self._multiply, ops.linear(layer.weight, layer.bias))
        module.register_forward_pre_hook(self._note_padding, with_kwargs=True)

    def _note_padding(self, module: Module, args: object, inputs: dict[str, Tensor]) -> None:
        mask = inputs["attention_mask"]
        # A square batch would look the same if a module had swapped its two dimensions.
        self._padded_shape = None if mask.all() or mask.shape[0] == mask.shape[1] else mask.shape
        self._real_rows = mask.flatten().nonzero()[:, 0]
        self._sources = mask.flatten().cumsum(0) - 1  # padding repeats the row before it

    def _multiply(self, linear: Linear, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if x.shape[:-1] == self._padded_shape:
            y = linear(rows.index_select(0, self._real_rows)).index_select(0, self._sources)
        else:
            y = linear(rows.contiguous())
        return y.view(*x.shape[:-1], -1)
