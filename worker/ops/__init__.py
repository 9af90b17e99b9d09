"""The few operations that a model is written in. `cpu` and `cuda` implement them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt
import torch
from torch import Tensor


class AttentionMetadata(NamedTuple):
    """Where a step's tokens belong. There is one row for each token, and the tensors are int32."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]
    blocks: Tensor  # [rows]: where each token's KV goes
    tiles: Tensor  # [tiles + 1]: the rows at which each run of one sequence's consecutive tokens starts, and the end
    singles: int  # how many of the first tiles have one row each
    tables: Tensor  # [slots, blocks]: each sequence's blocks, in order


class AttentionShape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int


class Linear(Protocol):
    """A weight [outputs, inputs], in whatever layout suits the device."""

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""

    def lookup(self, indices: Tensor) -> Tensor:
        """The weight's own rows, as an embedding, and zeros for those that it lacks: [rows] -> [rows, inputs]"""


class PagedAttention(Protocol):
    """Owns the KV of all layers. Its two views are [layers, blocks, kv_heads, BLOCK_SIZE, head_size]."""

    keys: Tensor
    values: Tensor
    tile_tokens: int  # the most rows that a tile may have

    def rotate_and_store(self, layer: int, qkv: Tensor, rotations: Tensor, batch: AttentionMetadata) -> None:
        """Rotates the queries in place, and stores the rotated keys and the values.

        qkv: [rows, (heads + 2 * kv_heads) * head_size]. rotations: [positions, 2, head_size / 2], cosines and sines.
        """

    def attend(self, layer: int, qkv: Tensor, batch: AttentionMetadata, window: int) -> Tensor:
        """Each query attends to the last `window` positions, its own included. -> [rows, heads * head_size]"""


class Ops(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations and KV
    weight_dtype: torch.dtype  # of matrices; int8 means as `quantising` makes them
    default_sequences: int  # in a step
    default_step_tokens: int
    default_drafts: int  # see `Limits`
    lookahead: int  # see `Runner`
    graph_sizes: tuple[int, ...]  # the batch sizes at which decoding is worth capturing, in rising order

    def free_bytes(self) -> int:
        """The memory that this worker may still take."""

    def kv_budget_bytes(self, context_bytes: int, rehearse: Callable[[], None]) -> int:
        """The memory to give to KV. One whole context takes `context_bytes`, and `rehearse` runs the largest step."""

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """Takes tensors from the host, in any floating-point type."""

    def paged_attention(self, shape: AttentionShape, blocks: int) -> PagedAttention: ...

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMS norm of the sum."""

    def norm_heads(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """The RMS norm of the leading heads, in place. weight: [those heads, head_size]"""

    def gate(self, x: Tensor) -> Tensor:
        """silu(first half) * second half: [rows, 2 * width] -> [rows, width]"""

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Picks a token for each row, as int32. `logits` may be overwritten.

        settings: [rows, 5] of temperature, top_k, top_p, min_p and a uniform number in [0, 1). The token is the one
        at that point of the cumulative distribution, in the vocabulary's order. Tokens tied at a cut-off are kept.
        """

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        """Puts an array on the device without waiting."""

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a copy to the host. The result waits for it."""

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A cheaper way to call a function that always does the same work on the same memory.

        Its result lasts until any captured function is called.
        """
