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
from ...ops.cuda.matrix_spec import MatrixSpec
from ...ops.cuda.product import ROW_CLASSES
from ...ops.experts import Activation, Experts, ExpertWeights, Router, Routing
from ...ops.plain.attention import FP8, to_cached
from ...ops.quantization import QuantizedWeight
from .delta_steps import DeltaChunk, DeltaStep, random_delta
from .latent_step import LatentStep, random_latent_attention
from .lora_step import LoraStep
from .subject import LIBRARY_KERNELS, Subject
from .uses import AttentionUse, DeltaUse, ExpertsUse, LatentUse, LinearUse, LoraUse, RouterUse

NO_WINDOW = 2**30


def randn(ops: Ops, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=ops.dtype, device=ops.device)


def random_weight(ops: Ops, spec: MatrixSpec) -> tuple[Tensor | QuantizedWeight, Tensor | None]:
    """A weight that keeps the size of its input's numbers, and perhaps a bias."""
    outputs, inputs = spec.outputs, spec.inputs
    bias = randn(ops, outputs) if spec.bias else None
    if spec.element is None:
        return randn(ops, outputs, inputs).mul_(inputs**-0.5), bias

    def integers(stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, dtype=torch.uint8, device=ops.device)

    match spec.element:
        case "int8":
            values, size = integers(256, outputs, inputs).view(torch.int8), 74
        case "fp8":
            values, size = randn(ops, outputs, inputs).mul_(100).clamp_(-448, 448).to(FP8), 100
        case "int4" | "mxfp4":
            values, size = integers(256, outputs, inputs // 2), 4
    blocks = -(-outputs // spec.block[0]), -(-inputs // spec.block[1])
    scales = (0.5 + torch.rand(blocks, device=ops.device)) * inputs**-0.5 / size
    scales = (scales.log2().round() + 127 if spec.element == "mxfp4" else scales).to(getattr(torch, spec.scale_type))
    zero_points = integers(16, *blocks) if spec.zero_points else None
    return QuantizedWeight(spec.element, values, scales, spec.block, zero_points, spec.fp8_activations), bias


def random_linear(ops: Ops, spec: MatrixSpec) -> Linear:
    """Each `Ops` of one device gives the same layer for the same spec. So do the next two functions."""
    torch.manual_seed(0)
    weight, bias = random_weight(ops, spec)
    return ops.linear(weight, bias) if isinstance(weight, Tensor) else ops.quantized_linear(weight, bias)


def random_router(ops: Ops, spec: MatrixSpec, weight_type: str, routing: Routing) -> Router:
    torch.manual_seed(0)
    weight, bias = random_weight(ops, spec)
    assert isinstance(weight, Tensor)
    score_bias, expert_scales = torch.rand(spec.outputs) / spec.outputs, 0.5 + torch.rand(spec.outputs)
    routing = routing._replace(score_bias=score_bias, expert_scales=expert_scales)
    return ops.router(weight.to(getattr(torch, weight_type)), bias, routing)


def random_experts(ops: Ops, held: range, gate_up: MatrixSpec, down: MatrixSpec, activation: Activation) -> Experts:
    def read(expert: int) -> ExpertWeights:
        torch.manual_seed(expert)
        (first, first_bias), (second, second_bias) = random_weight(ops, gate_up), random_weight(ops, down)
        return ExpertWeights(first, second, first_bias, second_bias)

    return ops.experts(held, read, activation)


def random_choices(
    ops: Ops, rows: int, experts: int, top_k: int, favourite: int | None = None
) -> tuple[Tensor, Tensor]:
    """What a router might give. A `favourite` expert comes first in two rows of every three."""
    scores = torch.rand(rows, max(experts, top_k), device=ops.device)
    if favourite is not None:
        scores[::3, favourite] = scores[1::3, favourite] = 1
    weights, expert_ids = scores.topk(top_k)
    return expert_ids.int(), weights / top_k


class AttentionStep(NamedTuple):
    """One layer's inputs in a step. Its blocks are shuffled, and those past a sequence's end hold NaN."""

    qkv: Tensor
    kv: LayerKV
    counts: Ints
    positions: Ints
    req_indices: Ints
    block_tables: Tensor
    last_keys: Ints | None = None
    rotary_rows: Ints | None = None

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

    @classmethod
    def of(cls, ops: Ops, use: AttentionUse, chunks: list[tuple[int, int]]) -> "AttentionStep":
        """A random step for this use, with queries scaled so that the scores have the same size at any `scale`."""
        step, (heads, _, size) = cls.random(ops, use.shape, chunks), use.shape
        step.qkv[:, : heads * size] *= size**-0.5 / (use.scale or size**-0.5)
        if use.last_keys:  # in runs of 32, which straddle the kernels' tiles
            ends = np.array([end for _, end in chunks], np.int32).repeat(step.counts)
            step = step._replace(last_keys=np.minimum(((step.positions + 8) | 31) - 8, ends - 1))
        if use.rotary_rows:
            step = step._replace(rotary_rows=step.positions[::-1].copy())
        return step._replace(qkv=step.qkv[:, : use.width].contiguous())

    def spoil_before(self, window: int) -> None:
        """Puts NaN in the blocks that have left a window, which other sequences may have been given."""
        for table, first in zip(self.block_tables, self.positions[self.counts.cumsum() - self.counts], strict=True):
            left = table[: max(first + 1 - window, 0) // BLOCK_SIZE]
            for cache in self.kv:
                cache[left] = to_cached(torch.tensor(torch.nan, device=cache.device), cache)

    def one_row(self, row: int) -> "AttentionStep":
        """The step in which only that row decodes."""
        rows = slice(row, row + 1)
        places = self.positions[rows], self.req_indices[rows], self.block_tables
        optional = (None if each is None else each[rows] for each in (self.last_keys, self.rotary_rows))
        return AttentionStep(self.qkv[rows].clone(), self.kv, np.ones(1, np.int32), *places, *optional)

    def metadata(self, ops: Ops, attention: PagedAttention) -> AttentionMetadata:
        plan = ops.upload(attention.plan(self.counts, self.positions if self.last_keys is None else self.last_keys))
        places = ops.upload(self.positions), ops.upload(self.req_indices), self.block_tables
        optional = (None if each is None else ops.upload(each) for each in (self.last_keys, self.rotary_rows))
        return AttentionMetadata(*places, plan, *optional)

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
    sms, uses = properties.num_sms, [use for use in subject.uses if use.operation not in LIBRARY_KERNELS]

    def attend(use: AttentionUse, chunks: list[tuple[int, int]]) -> Tensor:
        sinks = torch.zeros(use.shape.heads, device=ops.device) if use.sinks else None
        return AttentionStep.of(ops, use, chunks).attend(
            ops, ops.paged_attention(use.shape), NO_WINDOW, use.scale, sinks
        )

    def attend_latents(use: LatentUse, chunks: list[tuple[int, int]]) -> Tensor:
        return LatentStep.random(ops, use.shape, chunks).attend(ops, random_latent_attention(ops, use.shape))

    def recur(use: DeltaUse) -> Tensor:
        """Each chunk writes a new slot, so every candidate tiling starts from the same state."""
        return DeltaStep.random(ops, use.shape, [DeltaChunk(1)] * sms).run(ops, random_delta(ops, use.shape))

    def multiply(spec: MatrixSpec, rows: int) -> Tensor:
        return random_linear(ops, spec)(randn(ops, rows, spec.inputs))

    def adapt(use: LoraUse) -> Tensor:
        return LoraStep.random(ops, use.shape, [16] * 8, [row % 8 for row in range(32)]).run(ops)

    def route(use: RouterUse) -> object:
        return random_router(ops, use.matrix, use.weight_type, use.routing)(randn(ops, 1, use.matrix.inputs))

    def mix(use: ExpertsUse, rows: int) -> Tensor:
        experts = random_experts(ops, range(use.held), use.gate_up, use.down, use.activation)
        return experts(randn(ops, rows, use.gate_up.inputs), *random_choices(ops, rows, use.held, use.top_k))

    for attention in {use.shape: use for use in uses if isinstance(use, AttentionUse)}.values():
        yield "decode", partial(attend, attention, [(1, 200 + 1000 * row // sms) for row in range(sms)])
        yield "prefill", partial(attend, attention, [(16 * sms, 32 * sms)])
    for latent in (use for use in uses if isinstance(use, LatentUse)):
        yield "decode", partial(attend_latents, latent, [(1, 200 + 4000 * row // sms) for row in range(0, sms, 2)])
        yield "prefill", partial(attend_latents, latent, [(4 * sms + 8, 32 * sms)])
    yield from (("delta", partial(recur, use)) for use in uses if isinstance(use, DeltaUse))
    matrices = [use.matrix for use in uses if isinstance(use, LinearUse)]
    for rows in ROW_CLASSES:
        yield from (("experts", partial(mix, use, rows)) for use in uses if isinstance(use, ExpertsUse))
        for spec in matrices:
            is_head = spec.outputs == -(-subject.vocab_size // subject.tp_size)
            if not is_head or rows < ROW_CLASSES[-1]:  # no step has so many rows of logits
                yield "product", partial(multiply, spec, rows)
    yield from (("lora", partial(adapt, use)) for use in uses if isinstance(use, LoraUse))
    yield from (("router", partial(route, use)) for use in uses if isinstance(use, RouterUse))
