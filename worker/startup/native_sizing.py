"""Sizes a native model's KV cache to its device. `sizing` has the arithmetic that needs no torch."""

import torch
from msgspec import structs

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.generation import MAX_TOP_LOGPROBS, Generate, Sampling, Stopping
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ..engine.engine import Engine
from ..engine.step import Limits
from ..kv_cache.spec import group_layers
from ..models.decoder import Decoder
from ..runner.model_runner import ModelRunner
from ..runner.native_backend import NativeBackend
from ..settings import EngineSettings
from .sizing import asked_kv_bytes, fitted_context


def fitted_limits(settings: EngineSettings, model: Decoder, context: int) -> Limits:
    """Sizes the KV cache to the rank with the least room, and cuts the context to what that cache holds."""
    ops, groups = model.ops, group_layers(mixer.kv_cache_spec for mixer in model.mixers)
    block_bytes = sum(group.block_bytes for group in groups)  # on this rank, of one block in every group
    sequences = settings.max_num_seqs or ops.default_sequences
    step_tokens = settings.max_num_batched_tokens or ops.default_step_tokens
    drafts = ops.default_drafts if settings.speculate is None else settings.speculate
    limits = Limits(0, context, sequences, step_tokens, drafts, len(groups))
    budget = asked_kv_bytes(settings, ops.free_bytes()) or _kv_budget_bytes(model, limits, block_bytes)
    own_blocks = torch.tensor([max(budget, 0) // block_bytes], device=ops.device)
    blocks = int(model.tp.all_gather(own_blocks, dim=0).min())
    context = fitted_context(settings, context, blocks * BLOCK_SIZE, block_bytes // BLOCK_SIZE)
    return structs.replace(limits, blocks=blocks, model_len=context)


def _kv_budget_bytes(model: Decoder, limits: Limits, block_bytes: int) -> int:
    """Asks the device how much memory the KV cache may have. A GPU finds that out with a profile run."""
    length = min(max(limits.step_tokens // limits.sequences, 1), limits.model_len - 1)
    profiled = structs.replace(limits, blocks=limits.sequences * (length // BLOCK_SIZE + 2))
    return model.ops.kv_budget_bytes(
        context_bytes=-(-limits.model_len // BLOCK_SIZE) * block_bytes,
        profile_run=lambda: _profile_run(model, profiled, length),
        profile_kv_bytes=(profiled.blocks + 1) * block_bytes,  # with the backend's spare block
    )


def _profile_run(model: Decoder, limits: Limits, prompt_length: int) -> None:
    """Runs the step that takes the most memory: a full one, in which every sequence asks for penalties and logprobs."""
    card = ModelCard("profile run", BLOCK_SIZE, model.config.vocab_size, limits.model_len)
    sampling, top = Sampling(top_p=0.5, repetition_penalty=2), MAX_TOP_LOGPROBS
    runner = ModelRunner(NativeBackend(model, limits), limits)
    Engine(card, limits, runner, runner.block_bytes).run(
        Generate(attempt, Prompt([0] * prompt_length), sampling, Stopping(1), logprobs=top, prompt_logprobs=top)
        for attempt in range(limits.sequences)
    )
