"""The few operations that a model is written in. The packages `plain`, `cpu` and `cuda` implement them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt
import torch
from torch import Tensor

from .arrays import Ints
from .experts import Activation, Experts, ExpertWeights, Router, Routing
from .gated_delta import DeltaShape, DeltaWeights, GatedDelta
from .latent import LatentShape
from .lazy_matrix import LazyMatrix
from .lora import Lora, LoraShape
from .noise import Noise
from .quantization import QuantizedWeight


class AttentionMetadata(NamedTuple):
    """Where a step's tokens lie in their sequences, and in the KV cache of one group of layers.

    There is one row for each token, perhaps followed by padding, and the tensors are int32.
    """

    positions: Tensor  # [rows]
    req_indices: Tensor  # [rows]: which of `block_tables` is that of each token's sequence
    block_tables: Tensor  # [sequences, blocks]: each sequence's blocks, in order
    plan: Tensor  # begins with what `AttentionPlanner.plan` gave for these rows
    # [rows]: the last position that each row attends to, if some see past their own, as in a bidirectional image. Its
    # KV is stored by this step or an earlier one. Along a sequence these never decrease, and the plan is made from them
    # in place of the positions.
    last_keys: Tensor | None = None
    rotary_rows: Tensor | None = None  # [rows]: each row's entry in the rotary table, if that is not its position

    def rotary_entries(self) -> Tensor:
        return self.positions if self.rotary_rows is None else self.rotary_rows

    def attended_ends(self) -> Tensor:
        """The last position that each row attends to."""
        return self.positions if self.last_keys is None else self.last_keys


class AttentionShape(NamedTuple):
    """The heads of one attention layer on one rank."""

    heads: int
    kv_heads: int
    head_size: int


class LayerKV(NamedTuple):
    """One layer's cached keys and values, in the layout that the device's attention kernels read."""

    keys: Tensor
    values: Tensor


class KVTensors(NamedTuple):
    """The KV cache of several layers of one shape. All three fields are views of the same memory."""

    keys: Tensor  # [layers, blocks, kv_heads, BLOCK_SIZE, head_size], on any device
    values: Tensor  # likewise
    layers: list[LayerKV]


class Linear(Protocol):
    """A weight [outputs, inputs] and perhaps a bias, in whatever layout suits the device."""

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]"""

    def embedding(self, indices: Tensor) -> Tensor:
        """Looks up rows of the weight. An index that is out of range gives zeros. [rows] -> [rows, inputs]"""


class AttentionPlanner(Protocol):
    """The part of an attention's kernels that lays out a step's work on the host."""

    def plan(self, counts: Ints, positions: Ints) -> Ints:
        """Divides a step's work among programs, once for all layers. Kernels that do so themselves return nothing.

        counts: the rows of each sequence in the step. positions: those of all the rows, without padding.
        """

    def max_plan_size(self, rows: int) -> int:
        """The most numbers that the plan for so many rows can have. At 0, no plan is asked for."""


class PagedAttention(AttentionPlanner, Protocol):
    """The attention kernels for one `AttentionShape`. They hold no KV, and work on the tensors that they are given.

    qkv: [rows, (heads + 2 * kv_heads) * head_size], with the queries first and the values last. In a layer that reads
    another's KV it has only the queries, and nothing is stored.
    """

    def rotate_and_store(self, qkv: Tensor, cos_sin_cache: Tensor, kv: LayerKV, metadata: AttentionMetadata) -> None:
        """Applies the rotary embedding to the queries in place, and writes the rotated keys and the values to `kv`.

        cos_sin_cache: [positions, 2, rotary_size / 2]. Only a head's first `rotary_size` numbers turn, and each of the
        first half of those pairs with the one rotary_size / 2 after it.
        """

    def attend(
        self,
        qkv: Tensor,
        kv: LayerKV,
        metadata: AttentionMetadata,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Each query attends to the last `window` positions, its own included, and on to its `last_keys`.

        -> [rows, heads * head_size]

        `scale` multiplies the scores, and is 1 / sqrt(head_size) if None. sinks: [heads], in float32, gives each head
        one more logit, which is not scaled and enters only the softmax's denominator.
        """


class PagedLatentAttention(AttentionPlanner, Protocol):
    """One layer's latent attention. It holds the matrix that makes keys and values of latents, and no cache.

    queries: [rows, heads * query_size]. cache: [blocks, BLOCK_SIZE, cached_size]. The sizes are a `LatentShape`'s.
    """

    def rotate_and_store(
        self,
        queries: Tensor,
        compressed: Tensor,
        norm_weight: Tensor,
        cos_sin_cache: Tensor,
        cache: Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        """Applies the rotary embedding to the queries in place, and writes each row's entry to `cache`.

        compressed: [rows, cached_size]. Its latent gets an RMS norm with `norm_weight`, and its key is rotated.
        """

    def attend(self, queries: Tensor, cache: Tensor, metadata: AttentionMetadata, scale: float) -> Tensor:
        """Each query attends to all positions up to its own. -> [rows, heads * value_size]"""


class Ops(Protocol):
    """One device's kernels, memory and defaults."""

    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype
    weight_dtype: torch.dtype  # in which `linear` holds a weight
    default_sequences: int  # in a step
    default_step_tokens: int
    default_drafts: int  # see `Limits`
    lookahead: int  # see `Runner`
    graph_sizes: tuple[int, ...]  # the numbers of rows at which a step is worth capturing, in rising order
    numerics: str  # what another worker's `Ops` must have in common with these, for the two to exchange KV
    fallbacks: tuple[str, ...]  # the operations that run as plain torch because their kernels failed the self-check

    def free_bytes(self) -> int:
        """The memory that this worker may still take."""

    def kv_budget_bytes(self, context_bytes: int, profile_run: Callable[[], None], profile_kv_bytes: int) -> int:
        """The memory to give to the KV cache, of which one whole context would take `context_bytes`.

        `profile_run` runs the largest step, with a small KV cache of its own that takes `profile_kv_bytes`.
        """

    def linear(self, weight: Tensor | LazyMatrix, bias: Tensor | None = None) -> Linear:
        """Puts a weight on the device in `weight_dtype`. The tensors are the host's, in any floating-point type."""

    def quantized_linear(self, weight: QuantizedWeight, bias: Tensor | None = None) -> Linear:
        """Puts a weight on the device, still packed. The tensors are the host's."""

    def lora(self, shape: LoraShape) -> Lora: ...

    def empty_lora_factors(self, slots: int, numbers: int) -> Tensor:
        """Allocates `LoraBatch.factors`, uninitialised."""

    def encode_lora_factors(self, numbers: Tensor) -> Tensor:
        """Turns a multiple of 16 numbers in the activations' type into what a slot holds. Any thread may call this."""

    def router(self, weight: Tensor, bias: Tensor | None, routing: Routing) -> Router:
        """Puts a router on the device. The tensors are the host's, in any floating-point type."""

    def experts(self, held: range, read: Callable[[int], ExpertWeights], activation: Activation) -> Experts:
        """Puts the `held` experts on the device. `read` is called with each in turn, so the host holds only one."""

    def empty_kv(self, layers: int, blocks: int, kv_heads: int, head_size: int) -> KVTensors:
        """Allocates a KV cache for `kv_dtype`, uninitialised. The caller owns it."""

    def paged_attention(self, shape: AttentionShape) -> PagedAttention: ...

    def latent_attention(self, shape: LatentShape, expansion: Tensor) -> PagedLatentAttention:
        """expansion: [heads * (plain_size + value_size), latent_size], on the host, in any floating-point type."""

    def gated_delta(self, shape: DeltaShape, weights: DeltaWeights) -> GatedDelta:
        """Puts a gated delta layer's weights on the device. The tensors are the host's, in any floating-point type."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> None:
        """x *= sigmoid(gates), in place. x: [rows, width], contiguous. gates: the same, or [rows, 1]."""

    def fused_add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` to `residual` in place, and returns the RMS norm of the sum."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """[rows, width] -> the same. Every norm's weight is in the activations' type or in float32."""

    def qk_norm(self, qkv: Tensor, weight: Tensor, eps: float) -> None:
        """Applies an RMS norm to each of the leading heads, in place. weight: [those heads, head_size]"""

    def act_and_mul(self, x: Tensor, activation: Activation) -> Tensor:
        """Combines the gates, which are the first half, with the second half: [rows, 2 * width] -> [rows, width]"""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap), in place. x: [rows, width]"""

    def log_softmax(self, logits: Tensor) -> Tensor:
        """[rows, vocab_size] -> the same, in float32. The result may take the place of the `logits`."""

    def noise(self, max_requests: int) -> Noise:
        """Makes the source of the random numbers that `sample` takes."""

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """Samples a token for each row, as int32. `logits` may be overwritten.

        settings: each row's temperature, top_k, top_p and min_p, and then its `noise`. Tokens tied at a cut-off are
        kept. At a temperature of 0 the token is the first of the likeliest. A row with NaN or +inf gives `NO_TOKEN`.
        """

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        """Puts an array on the device without waiting. On a CPU the result shares the array's memory."""

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts copying a tensor to the host, and returns a function that waits for the copy."""

    def copy_stream(self) -> AbstractContextManager[None]:
        """Runs the calling thread's work beside the steps, in no order with them. Leaving waits for that work."""

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Turns a function that always does the same work on the same memory into a graph, which is cheaper to call.

        Graphs share their memory, so a result is valid only until any graph is next called.
        """
