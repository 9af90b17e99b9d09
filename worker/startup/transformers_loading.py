"""Loads a model for the transformers backend, and finds how many of its sequences and tokens fit."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ..engine.step import Limits
from ..models.checkpoint import Checkpoint
from ..models.hf_config import HFConfig
from ..models.transformers_module import load_module
from ..ops import Ops
from ..runner.transformers_backend import TransformersBackend
from ..runner.transformers_probe import ProbeResult, probe
from ..settings import EngineSettings
from .sizing import asked_kv_bytes, fitted_context, rotary_context, wanted_context, warn_of_cut

log = logging.getLogger(__name__)

DEFAULT_SEQUENCES = 16
"""Sequences take turns within a step, so more would add to each one's pauses and nothing to the throughput."""

DEFAULT_STEP_TOKENS = 512

UNBOUNDED_CONTEXT = 32_768
"""The context of a model with no limit of its own, such as a recurrent one."""

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def check_generates(folder: Path, hf_config: HFConfig) -> None:
    """Raises `SetupError` unless transformers has a module for this model that generates token by token."""
    _auto_class(hf_config)
    if not getattr(hf_config.get_text_config(decoder=True), "is_causal", True):
        raise SetupError(
            f"{folder / 'config.json'} sets is_causal to false, and such a model cannot generate token by token. "
            "To embed with it, save it from sentence-transformers."
        )


def load_transformers_backend(
    settings: EngineSettings, hf_config: HFConfig, checkpoint: Checkpoint, ops: Ops
) -> tuple[TransformersBackend, Limits, torch.dtype]:
    """Returns the backend, its limits, and the type in which its weights are held."""
    auto_class, text = _auto_class(hf_config), hf_config.get_text_config(decoder=True)
    context = _context(settings, text)
    module = load_module(auto_class, settings, hf_config, checkpoint, ops)
    probed = probe(module, text.vocab_size)
    if probed.max_context and probed.max_context < context:
        warn_of_cut(context, probed.max_context, "transformers' module goes wrong past its sliding window")
        context = wanted_context(settings, probed.max_context)
    limits = _fit(settings, probed, ops.free_bytes(), context)
    return TransformersBackend(module, ops, text.vocab_size, probed.takes_chunks), limits, module.dtype


def _context(settings: EngineSettings, text: HFConfig) -> int:
    """The context to aim for, from the config of the text model and `--max-model-len`."""
    positions = next(filter(None, (getattr(text, key, None) for key in _CONTEXT_KEYS)), None)
    if positions is None:
        if not settings.max_model_len:
            log.info(
                "The model sets no limit, so its context is %d tokens. --max-model-len sets it.", UNBOUNDED_CONTEXT
            )
        return settings.max_model_len or UNBOUNDED_CONTEXT
    return rotary_context(settings, positions, getattr(text, "rope_parameters", None) or {})


def _auto_class(hf_config: HFConfig) -> Any:
    """The auto class that loads this model to generate. A model that also takes images is served for text."""
    classes = [getattr(transformers, name, None) for name in hf_config.architectures or []]
    if not hf_config.is_encoder_decoder and all(each is None or each.can_generate() for each in classes):
        if type(hf_config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        if type(hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
    name = (hf_config.architectures or [hf_config.model_type])[0]
    raise SetupError(
        f"{name} is not a decoder that generates text. Nor is it a reranker, or an embedder with a modules.json. "
        "To embed with it, save it from sentence-transformers."
    )


def _fit(settings: EngineSettings, probed: ProbeResult, free_bytes: int, context: int) -> Limits:
    """Sizes the limits to half of the free memory.

    The other half is left over because transformers' caches grow by copying, and a step's needs vary with the model.
    """
    budget = asked_kv_bytes(settings, free_bytes) or free_bytes // 2
    asked, step_tokens = (
        settings.max_num_seqs or DEFAULT_SEQUENCES,
        settings.max_num_batched_tokens or DEFAULT_STEP_TOKENS,
    )
    # Either estimate is an upper bound on a sequence's cache. Reserving whole windows allows fewer sequences, so that
    # one is taken only if it allows a longer context.
    probed = max(
        (probed, probed.with_full_windows(step_tokens)),
        key=lambda each: min(_room(each, budget, asked)[1] * BLOCK_SIZE, context),
    )
    sequences, room = _room(probed, budget, asked)
    if sequences < asked:
        log.warning(
            "There is memory for %d sequences at once, not %d. Raise --kv-cache-memory-bytes.", sequences, asked
        )
    blocks = min(room, sequences * (context // BLOCK_SIZE + 2))
    context = fitted_context(settings, context, blocks * BLOCK_SIZE, lambda tokens: tokens * probed.token_bytes)
    return Limits(blocks, context, sequences, step_tokens)


def _room(probed: ProbeResult, budget_bytes: int, most_sequences: int) -> tuple[int, int]:
    """How many sequences a budget holds, and how many blocks beside them."""
    sequences = min(most_sequences, max(budget_bytes // 2 // max(probed.sequence_bytes, 1), 1))
    return sequences, max(budget_bytes - sequences * probed.sequence_bytes, 0) // (probed.token_bytes * BLOCK_SIZE)
