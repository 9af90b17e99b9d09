"""The gated delta mixer of Qwen3-Next and Qwen3.5. `ops.gated_delta` has its arithmetic."""

from itertools import accumulate

import torch
from torch import Tensor

from ....protocol.errors import SetupError
from ...kv_cache.spec import StateSection, StateSpec, StateTensor
from ...ops.dtypes import type_name
from ...ops.gated_delta import DeltaShape, DeltaState, DeltaWeights
from ..batch import ForwardBatch
from ..loader import Loader
from ..partition import Partition, Projection
from ..tensor_parallel import Split, TPGroup
from .linear import ColumnParallelLinear, RowParallelLinear, UnroundedLinear, projections


class GatedDeltaNet:
    """The mixer of the layer numbered `layer`. Each rank has some key heads, their value heads, and those states."""

    rotary = None

    def __init__(self, loader: Loader, prefix: str, layer: int, whole: DeltaShape, *, by_key_head: bool) -> None:
        """`whole` has the heads of all ranks. With `by_key_head`, the checkpoint interleaves its projections."""
        ops, tp = loader.ops, loader.tp
        self._shape = shape = share_of(whole, tp)
        self._layer = layer
        keys, values = tp.split(whole.key_heads, whole.key_size), tp.split(whole.value_heads, whole.value_size)
        if by_key_head:
            sizes = [whole.key_size] * 2 + [whole.value_width // whole.key_heads] * 2
            outputs = _ungrouped("in_proj_qkvz", sizes, whole, tp)
        else:
            outputs = [*projections("in_proj_qkv", [keys, keys, values]), Projection("in_proj_z", values)]
        self._qkvz = ColumnParallelLinear(loader, prefix, outputs, bias=False)
        ba = Partition(_ba_outputs(whole, tp, by_key_head), Split.whole(loader.config.hidden_size))
        self._ba = UnroundedLinear(loader, prefix, ba)  # errors in these would build up in the state
        self._output = RowParallelLinear(loader, prefix, "out_proj", values, bias=False)
        self.kernels = ops.gated_delta(shape, _read_weights(loader, prefix, whole, [keys, keys, values]))

        key_section = StateSection(whole.key_heads, shape.key_heads, shape.key_size)
        value_section = StateSection(whole.value_heads, shape.value_heads, shape.value_size)
        matrices = StateSection(whole.value_heads, shape.value_heads, shape.value_size * shape.key_size)
        window = StateTensor(type_name(ops.dtype), shape.taps - 1, (key_section, key_section, value_section))
        self.kv_cache_spec = StateSpec((StateTensor("float32", 1, (matrices,)), window))

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """[rows, hidden_size] -> [rows, hidden_size]"""
        assert batch.states
        (recurrent, window), shape = batch.states.tensors[self._layer], self._shape
        state = DeltaState(recurrent.view(-1, shape.value_heads, shape.value_size, shape.key_size), window)
        mixed = self.kernels(self._qkvz(x, batch), self._ba(x, batch), state, batch.states.metadata, batch.states.plan)
        return self._output(mixed, batch)


def share_of(whole: DeltaShape, tp: TPGroup) -> DeltaShape:
    """A rank's heads. Raises `SetupError` for a shape that no layer can have, or that the ranks cannot divide."""
    if min(whole) < 1 or whole.taps < 2 or whole.value_heads % whole.key_heads:
        raise SetupError(
            f"config.json is malformed: its linear attention has {whole.key_heads} key heads of {whole.key_size}, "
            f"{whole.value_heads} value heads of {whole.value_size} and a convolution of {whole.taps}. Each key head "
            "needs equally many value heads, and the convolution a width of at least 2."
        )
    if whole.key_heads % tp.tp_size:
        raise SetupError(
            f"The model's {whole.key_heads} key heads of linear attention cannot be divided evenly among "
            f"{tp.tp_size} ranks. Choose another --tensor-parallel."
        )
    return whole._replace(key_heads=whole.key_heads // tp.tp_size, value_heads=whole.value_heads // tp.tp_size)


def _ungrouped(name: str, sizes: list[int], whole: DeltaShape, tp: TPGroup) -> list[Projection]:
    """Takes apart a matrix that has, for each key head, rows of several kinds in runs of these `sizes`."""
    *offsets, group = accumulate(sizes, initial=0)
    firsts = range(0, whole.key_heads * group, group)[tp.split(whole.key_heads).held]
    return [
        Projection(name, Split(whole.key_heads * group, slice(first + offset, first + offset + size)))
        for offset, size in zip(offsets, sizes, strict=True)
        for first in firsts
    ]


def _ba_outputs(whole: DeltaShape, tp: TPGroup, by_key_head: bool) -> list[Projection]:
    """Every b and then every a of this rank."""
    if not by_key_head:
        return [Projection(f"in_proj_{name}", tp.split(whole.value_heads)) for name in "ba"]
    return _ungrouped("in_proj_ba", [whole.value_heads // whole.key_heads] * 2, whole, tp)


def _read_weights(loader: Loader, prefix: str, whole: DeltaShape, channels: list[Split]) -> DeltaWeights:
    read, heads = loader.checkpoint.read, loader.tp.split(whole.value_heads).held
    conv = read(f"{prefix}conv1d.weight", (whole.channels, 1, whole.taps))[:, 0]
    return DeltaWeights(
        conv=torch.cat([conv[part.rows.held] for part in projections("conv1d", channels)]).T,
        decay_rates=-read(f"{prefix}A_log", (whole.value_heads,))[heads].float().exp(),
        dt_bias=read(f"{prefix}dt_bias", (whole.value_heads,))[heads].clone(),
        norm=read(f"{prefix}norm.weight", (whole.value_size,)),
        eps=loader.config.norm_eps,
    )
