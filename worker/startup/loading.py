"""Builds an engine over a torch model: picks the path and the operations, loads the weights and sizes the pool."""

import logging
from pathlib import Path

import torch
from msgspec import Struct, structs

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ...protocol.generation import MAX_TOP_LOGPROBS, Generate, Sampling, Stopping
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ..engine.engine import Engine
from ..engine.step import Limits, Runner
from ..memory import fitting_in_memory
from ..models.checkpoint import Checkpoint
from ..models.config import read_config, unsupported_reason
from ..models.decoder import MATRIX_ENDINGS, Decoder
from ..models.hf_config import read_hf_config
from ..models.tensor_parallel import TPGroup
from ..models.tying import resolve_tying
from ..ops import Ops
from ..runner.model_runner import ModelBackend, ModelRunner
from ..runner.native_backend import NativeBackend
from ..settings import EngineSettings
from .identity import ModelFiles, numerics_key
from .sizing import asked_kv_bytes, fitted_context, wanted_context
from .transformers_loading import load_transformers_backend

log = logging.getLogger(__name__)

WHOLE = TPGroup()


class Loaded(Struct, frozen=True):
    card: ModelCard
    limits: Limits
    runner: ModelRunner

    def engine(self, runner: Runner | None = None) -> Engine:
        """`runner` may stand in front of the loaded one."""
        return Engine(self.card, self.limits, runner or self.runner, self.runner.block_bytes)


def load(settings: EngineSettings, shard: TPGroup = WHOLE, ops: Ops | None = None) -> Loaded:
    """Every rank of a worker calls this, on the thread that is to run its steps."""
    folder = Path(settings.folder)
    files = ModelFiles(folder)
    architecture, weights = read_hf_config(folder), Checkpoint(folder)
    if reason := unsupported_reason(architecture):
        _refuse_native_flags(settings, shard, reason)
    ops = ops or choose_ops(settings, weights, MATRIX_ENDINGS)
    network: ModelBackend
    if reason:
        log.info("Taking the transformers path, for %s. It is slower, and reuses no prefixes.", reason)
        network, limits, weight_format = load_transformers_backend(settings, architecture, weights, ops)
    else:
        log.info("Taking the native path, for the model_type %r.", architecture.model_type)
        network, limits = _load_native(settings, weights, ops, shard)
        weight_format = ops.weight_dtype
    card = ModelCard(
        files.identity(weight_format),
        BLOCK_SIZE,
        network.vocab_size,
        limits.model_len,
        shares_blocks=network.block_bytes > 0,
        max_num_seqs=limits.sequences,
        numerics=numerics_key(ops),
        tokenizer=files.tokenizer,
    )
    return Loaded(card, limits, ModelRunner(network, limits))


def _refuse_native_flags(settings: EngineSettings, shard: TPGroup, reason: str) -> None:
    flags = {
        "--tensor-parallel": shard.ranks > 1,
        "--speculate": settings.speculate,
        "--quantize": settings.quantize != "none",
    }
    if flag := next(filter(flags.get, flags), None):
        raise SetupError(f"A model with {reason} takes the transformers path, which has no {flag}.")


def _load_native(
    settings: EngineSettings, weights: Checkpoint, ops: Ops, shard: TPGroup
) -> tuple[NativeBackend, Limits]:
    config = resolve_tying(read_config(weights.folder), weights)
    context = wanted_context(settings, config.max_positions)
    with fitting_in_memory(weights.parameters * ops.weight_dtype.itemsize // shard.ranks, ops.free_bytes(), ops.device):
        decoder = Decoder(config, weights, ops, shard)
        if shard.rank == 0:  # the others leave some biases to it
            weights.report_unread()
        limits = _fit(settings, decoder, context)
        forward = NativeBackend(decoder, limits)
    return forward, limits


def choose_ops(settings: EngineSettings, weights: Checkpoint, matrix_endings: tuple[str, ...]) -> Ops:
    """Unless the settings name a type, a CPU holds the matrices in one that rounds none of them."""
    asked = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    quantised = settings.quantize == "int8"
    if settings.device == "cuda":
        from ..ops.cuda import open_gpu

        return open_gpu(asked, weights.dtype, settings.gpu_memory_fraction, quantised)
    from ..ops.cpu import CpuOps

    return CpuOps(torch.int8 if quantised else asked or weights.exact_dtype(matrix_endings), settings.neighbours)


def _fit(settings: EngineSettings, decoder: Decoder, context: int) -> Limits:
    ops, shape = decoder.ops, decoder.attention_shape
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_size * ops.dtype.itemsize
    sequences = settings.max_num_seqs or ops.default_sequences
    drafts = ops.default_drafts if settings.speculate is None else settings.speculate
    limits = Limits(0, context, sequences, settings.max_num_batched_tokens or ops.default_step_tokens, drafts)
    context_bytes = -(-context // BLOCK_SIZE) * BLOCK_SIZE * token_bytes
    asked = asked_kv_bytes(settings, ops.free_bytes())
    budget = asked or ops.kv_budget_bytes(context_bytes, lambda: _rehearse(decoder, limits))
    own_blocks = torch.tensor([max(budget, 0) // (token_bytes * BLOCK_SIZE)], device=ops.device)
    blocks = int(decoder.shard.join(own_blocks, dim=0).min())
    context = fitted_context(settings, context, blocks * BLOCK_SIZE, token_bytes)
    return structs.replace(limits, blocks=blocks, model_len=context)


def _rehearse(decoder: Decoder, limits: Limits) -> None:
    """Runs the step that takes the most memory: a full one, in which every sequence asks for everything."""
    length = min(max(limits.step_tokens // limits.sequences, 1), limits.model_len - 1)
    limits = structs.replace(limits, blocks=limits.sequences * (length // BLOCK_SIZE + 2))
    card = ModelCard("rehearsal", BLOCK_SIZE, decoder.config.vocab_size, limits.model_len)
    sampling, top = Sampling(top_p=0.5, repetition_penalty=2), MAX_TOP_LOGPROBS
    Loaded(card, limits, ModelRunner(NativeBackend(decoder, limits), limits)).engine().run(
        Generate(attempt, Prompt([0] * length), sampling, Stopping(1), logprobs=top, prompt_logprobs=top)
        for attempt in range(limits.sequences)
    )
