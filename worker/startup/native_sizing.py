"""Sizes a native model's KV cache to its device. `sizing` has the arithmetic that needs no torch."""

import logging

import torch
from msgspec import structs

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.generation import MAX_TOP_LOGPROBS, Generate, Sampling, Stopping
from ...protocol.model import ModelCard
from ...protocol.prompt import Prompt
from ..engine.engine import Engine
from ..engine.step import Limits
from ..models.decoder import Decoder
from ..runner.adapter_pool import AdapterPool
from ..runner.kv_cache import cache_groups, state_group, with_groups
from ..runner.model_runner import ModelRunner
from ..runner.native_backend import NativeBackend
from ..settings import EngineSettings
from .draft_loading import most_drafts
from .sizing import KVNeeds, asked_kv_bytes
from .state_sizing import TYPICAL_SLOTS, StateNeeds, sequences_for

log = logging.getLogger(__name__)


def fitted_limits(
    settings: EngineSettings, model: Decoder, context: int, image_bytes: int = 0, adapters: AdapterPool | None = None
) -> Limits:
    """Sizes the KV cache to the rank with the least room, and cuts the context to what that cache holds.

    `image_bytes` is the most that this rank's image encoder may come to take.
    """
    ops, is_context_fixed = model.ops, bool(settings.max_model_len)
    sequences = settings.max_num_seqs or ops.default_sequences
    step_tokens = settings.max_num_batched_tokens or ops.default_step_tokens
    if (images := model.config.images) and images.bidirectional_tokens:  # room to finish an image past the budget
        step_tokens += min(images.bidirectional_tokens, context) - 1
    drafts, paced = most_drafts(settings, ops), settings.max_num_batched_tokens is None
    limits = with_groups(Limits(0, context, sequences, step_tokens, drafts, paced=paced), model)
    needs, group = KVNeeds.of(cache_groups(model), limits, is_context_fixed), state_group(model)
    states = StateNeeds.of(group.slot_bytes, limits, is_context_fixed) if group else None
    kept_bytes = 0 if ops.device.type == "cpu" else image_bytes  # a CPU's cache leaves half of the memory free anyway
    asked_bytes = asked_kv_bytes(settings, ops.free_bytes() - kept_bytes)
    own_budget = asked_bytes or _kv_budget_bytes(model, limits, needs, states, adapters) - kept_bytes
    budget = least_of_ranks(model, max(own_budget, 0))
    if states:
        limits, budget = states.fit(settings, limits, needs, budget)
    context, blocks, window_blocks = needs.fit(settings, context, budget)
    if not needs.window_bytes:
        return structs.replace(limits, blocks=blocks, model_len=context)
    log.info(
        "The KV cache holds %d tokens of the window layers, of which a decoding sequence takes at most %d%s.",
        window_blocks * BLOCK_SIZE,
        needs.window_blocks * BLOCK_SIZE,
        f", and {blocks * BLOCK_SIZE} tokens of the other layers" if needs.full_bytes else "",
    )
    return structs.replace(limits, blocks=blocks, window_blocks=window_blocks, model_len=context)


def least_of_ranks(model: Decoder, value: int) -> int:
    """The least of the values that the ranks pass. Every rank must call this."""
    return int(model.tp.all_gather(torch.tensor([value], device=model.ops.device), dim=0).min())


def _kv_budget_bytes(
    model: Decoder, limits: Limits, needs: KVNeeds, states: StateNeeds | None, adapters: AdapterPool | None
) -> int:
    """Asks the device how much memory the KV cache may have. A GPU finds that out with a profile run."""
    context_bytes, state_bytes = needs.context_bytes(limits.model_len), 0
    if states:  # the profile run has as many sequences as could run if all the free memory went to states
        slots = least_of_ranks(model, model.ops.free_bytes()) // states.slot_bytes
        sequences = min(limits.sequences, sequences_for(slots))
        context_bytes += (TYPICAL_SLOTS * limits.sequences + limits.drafts) * states.slot_bytes
        limits = structs.replace(limits, sequences=sequences, state_slots=sequences)
        state_bytes = sequences * states.slot_bytes
    length = min(max(limits.step_tokens // limits.sequences, 1), limits.model_len - 1)
    profiled = structs.replace(limits, blocks=limits.sequences * (length // BLOCK_SIZE + 2))
    paged_bytes = (profiled.blocks + 1) * (needs.full_bytes + needs.window_bytes)  # with the spare block
    return model.ops.kv_budget_bytes(
        context_bytes=context_bytes,
        profile_run=lambda: _profile_run(model, profiled, length, adapters),
        profile_kv_bytes=paged_bytes + state_bytes,
    )


def _profile_run(model: Decoder, limits: Limits, prompt_length: int, adapters: AdapterPool | None) -> None:
    """Runs the step that takes the most memory: a full one, in which every sequence asks for penalties and logprobs."""
    card = ModelCard("profile run", BLOCK_SIZE, model.config.vocab_size, limits.model_len)
    sampling, top = Sampling(top_p=0.5, repetition_penalty=2), MAX_TOP_LOGPROBS
    runner = ModelRunner(NativeBackend(model, limits, adapters=adapters), limits)
    Engine(card, limits, runner, runner.block_bytes).run(
        Generate(attempt, Prompt([0] * prompt_length), sampling, Stopping(1), logprobs=top, prompt_logprobs=top)
        for attempt in range(limits.sequences)
    )
