"""The one value that describes a step's rows to a native model."""

from typing import NamedTuple

from torch import Tensor

from ..ops import AttentionMetadata, LayerKV
from ..ops.lora import LoraBatch
from ..ops.state import StateMetadata


class BatchStates(NamedTuple):
    """What the recurrent layers read."""

    tensors: dict[int, tuple[Tensor, ...]]  # by layer: one for each `StateTensor` of its spec, [slots, rows, columns]
    metadata: StateMetadata
    plan: Tensor  # begins with what `StatePlanner.plan` gave for these rows


class BatchImages(NamedTuple):
    """The rows whose embeddings come from a vision tower."""

    is_image: Tensor  # [rows, 1], bool
    embeddings: tuple[Tensor, ...]  # for the input, then each deepstack layer: [rows, hidden_size], zero in text rows


class ForwardBatch(NamedTuple):
    """All that a forward pass reads besides the weights, with one row for each token.

    Every layer is passed this value, down to the linear ones, so nothing about a step is kept in a layer or a global.
    """

    tokens: Tensor  # [rows], int32
    cos_sin_caches: dict[int, Tensor]  # of the layers that have a rotary embedding: [positions, 2, rotary_size / 2]
    attention: list[AttentionMetadata]  # by layer; the layers of a cache group share theirs
    kv: list[LayerKV]  # by layer
    states: BatchStates | None = None  # if the model has recurrent layers
    lora: LoraBatch | None = None  # if any row has an adapter
    per_layer_inputs: Tensor | None = None  # [rows, layers, width], which the decoder adds if its family has them
    images: BatchImages | None = None  # if the model takes images
