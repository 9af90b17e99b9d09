"""Random inputs at a model's shapes, for the tuner to time and for the checks to compare on."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....protocol.blocks import BLOCK_SIZE
from ...ops import AttentionMetadata, AttentionShape, LayerKV, Linear, Ops, PagedAttention
from ...ops.arrays import Ints, count_up_to
from ...ops.cuda.device import DeviceProperties
from ...ops.cuda.linear import ROW_CLASSES
from ...ops.plain.attention import to_cached
from .subject import Subject

NO_WINDOW = 2**30


def randn(ops: Ops, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=ops.dtype, device=ops.device)


def random_linear(ops: Ops, subject: Subject, outputs: int, inputs: int) -> Linear:
    """A linear layer in the subject's format, which keeps the size of its input's numbers."""
    weight = randn(ops, outputs, inputs).mul_(inputs**-0.5)
    return ops.int8_linear(weight) if subject.int8 else ops.linear(weight)


class AttentionStep(NamedTuple):
    """One layer's inputs in a step. Its blocks are shuffled, and those past a sequence's end hold NaN."""

    qkv: Tensor
    kv: LayerKV
    counts: Ints
    positions: Ints
    req_indices: Ints
    block_tables: Tensor

    @classmethod
    def random(cls, ops: Ops, shape: AttentionShape, chunks: list[tuple[int, int]]) -> "AttentionStep":
        """`chunks` has each sequence's number of rows, and its length with them."""
        counts, ends = np.array(chunks, np.int32).T
        width = -(-int(ends.max()) // BLOCK_SIZE)
        tables = torch.randperm(len(chunks) * width, device=ops.device).view(len(chunks), width)
        [kv] = ops.empty_kv(1, tables.numel(), shape.kv_heads, shape.head_size).layers
        unwritten = torch.arange(width * BLOCK_SIZE, device=ops.device) >= ops.upload(ends.copy())[:, None]
        for cache in kv:
            contents = randn(ops, *cache.shape).masked_fill_(unwritten.view(-1, 1, BLOCK_SIZE, 1), torch.nan)
            cache[tables.flatten()] = to_cached(contents, cache)
        qkv = randn(ops, int(counts.sum()), (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        req_indices = np.arange(len(chunks), dtype=np.int32).repeat(counts)
        return cls(qkv, kv, counts, count_up_to(ends, counts), req_indices, tables.int())

    def one_row(self, row: int) -> "AttentionStep":
        """The step in which only that row decodes."""
        rows = slice(row, row + 1)
        places = {"positions": self.positions[rows], "req_indices": self.req_indices[rows]}
        return AttentionStep(
            self.qkv[rows].clone(), self.kv, np.ones(1, np.int32), block_tables=self.block_tables, **places
        )

    def metadata(self, ops: Ops, attention: PagedAttention) -> AttentionMetadata:
        plan = ops.upload(attention.plan(self.counts, self.positions))
        return AttentionMetadata(ops.upload(self.positions), ops.upload(self.req_indices), self.block_tables, plan)

    def attend(
        self,
        ops: Ops,
        attention: PagedAttention,
        window: int = NO_WINDOW,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(self.qkv, self.kv, self.metadata(ops, attention), window, scale, sinks)


def tuning_workloads(
    ops: Ops, subject: Subject, properties: DeviceProperties
) -> Iterator[tuple[str, Callable[[], object]]]:
    """The start of each tunable kernel's name, and a function that launches it on work that fills the card.

    Those that matter most come first, since the time may run out.
    """
    assert subject.layer
    shape, sms = subject.layer.attention, properties.num_sms

    def attend(chunks: list[tuple[int, int]]) -> Tensor:
        return AttentionStep.random(ops, shape, chunks).attend(ops, ops.paged_attention(shape))

    def multiply(rows: int, outputs: int, inputs: int) -> Tensor:
        return random_linear(ops, subject, outputs, inputs)(randn(ops, rows, inputs))

    yield "decode", partial(attend, [(1, 200 + 1000 * row // sms) for row in range(sms)])
    yield "prefill", partial(attend, [(16 * sms, 32 * sms)])
    if subject.product:
        *layer, head = subject.layer.matrices
        for rows in ROW_CLASSES:
            for matrix in [*layer, head] if rows < ROW_CLASSES[-1] else layer:  # no step has so many rows of logits
                yield "product", partial(multiply, rows, *matrix)
