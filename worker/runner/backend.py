"""What a runner needs of a model."""

from typing import Protocol

from torch import Tensor

from ..engine.step import SchedulerOutput
from ..kv_cache.allocation import BlockIds
from ..ops import Ops
from ..ops.arrays import Ints
from .input_batch import ChunkArrays


class ModelBackend(Protocol):
    """A model with the KV of its sequences: `NativeBackend` or `TransformersBackend`."""

    ops: Ops
    vocab_size: int
    lookahead: int  # see `Runner`
    block_bytes: int
    hidden: Tensor
    """The latest forward pass's rows: one for each chunk's last token at least, and all if it wants prompt logprobs."""
    latest_tokens: Tensor
    """Each request's last sampled token, and a spare. With a `lookahead`, a step reads it before the host has."""
    sampling_graph_sizes: tuple[int, ...]
    """The numbers of rows at which `logits` and sampling may be captured. If there are any, `hidden` never moves."""

    def forward(self, step: SchedulerOutput, batch: ChunkArrays) -> Ints:
        """Runs the model on the step's chunks, and returns where the rows of each end in `hidden`."""

    def plan_logits(self, req_indices: Ints, size: int) -> None:
        """Says which request each row of the next `logits` belongs to, since an adapter may change the output layer.

        Rows of padding follow those, up to `size`.
        """

    def logits(self, rows: Tensor) -> Tensor:
        """Rows of `hidden` -> [rows, vocab_size], contiguous"""

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None: ...

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None: ...
