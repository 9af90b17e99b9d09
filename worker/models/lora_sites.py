"""The matrices of a native model that adapters may change, and which share of each this rank holds."""

import functools
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from ...protocol.adapter import Shape
from ..ops import Ops
from ..ops.lora import Lora, LoraBatch, LoraShape
from .config import ModelConfig
from .partition import Partition


class LoraPart(NamedTuple):
    """A run of one matrix's outputs that comes from one module."""

    module: str  # see `LoraModule.name`
    shape: Shape  # of the whole module
    outputs: list[slice]  # the module's rows, in the matrix's order; any past its end are zeros
    inputs: slice

    @property
    def num_outputs(self) -> int:
        return sum(each.stop - each.start for each in self.outputs)

    @property
    def num_inputs(self) -> int:
        return int(self.inputs.stop - self.inputs.start)


class LoraSite(NamedTuple):
    """One matrix that adapters may change: its kernels, and where its parts begin in `LoraSites.parts`."""

    kernels: Lora
    first_part: int

    def __call__(self, y: Tensor, x: Tensor, batch: LoraBatch | None) -> Tensor:
        """Adds the rows' adapters to `y`, which is the matrix's result for `x`, in place."""
        if batch is not None:
            self.kernels(y, x, batch, self.first_part)
        return y


class LoraSites:
    """Collects every `LoraPart` of a model as its layers are built. That costs nothing unless adapters are run."""

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self.parts: list[LoraPart] = []
        self._config, self._kernels = config, functools.cache(ops.lora)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {part.module: part.shape for part in self.parts}

    def add(self, prefix: str, partition: Partition, is_lookup: bool = False) -> LoraSite:
        """Registers the matrix that `Loader.linear` reads for the same arguments, and returns its site."""
        parts, inputs = [], partition.inputs
        for (name, outputs), run in groupby(partition.outputs, lambda each: (each.name, each.rows.size)):
            held = [each.rows.held for each in run]
            parts.append(LoraPart(self._module(prefix + name), (outputs, inputs.size), held, inputs.held))
        self.parts += parts
        shape = LoraShape(parts[0].num_inputs, tuple(part.num_outputs for part in parts), is_lookup)
        return LoraSite(self._kernels(shape), len(self.parts) - len(parts))

    def _module(self, name: str) -> str:
        """An adapter's name for a module of the checkpoint."""
        config = self._config
        if name == config.head_name:
            return "lm_head"
        first, dot, rest = name.removeprefix(config.prefix).partition(".")
        return ("layers" if first == config.layers_name else first) + dot + rest
