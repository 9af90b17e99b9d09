"""Builds an engine over a torch model: picks the backend and the device, loads the weights and sizes the KV cache."""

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
from ..kv_cache.spec import group_layers
from ..memory import fitting_in_memory, release_freed_memory
from ..models.checkpoint import Checkpoint
from ..models.config import ModelConfig, read_config
from ..models.decoder import MATRIX_ENDINGS, Decoder
from ..models.hf_config import HFConfig, read_hf_config
from ..models.loader import Loader
from ..models.registry import FAMILIES, unsupported_reason
from ..models.tensor_parallel import TPGroup
from ..models.tying import resolve_tying
from ..models.weight_formats import WEIGHT_FORMATS, WeightFormat
from ..ops import Ops
from ..runner.model_runner import ModelRunner
from ..runner.native_backend import NativeBackend
from ..settings import EngineSettings
from .devices import choose_ops
from .identity import ModelFiles, numerics_key
from .self_check.subject import LayerShape
from .sizing import asked_kv_bytes, fitted_context, wanted_context
from .transformers_loading import load_transformers_backend

log = logging.getLogger(__name__)

SINGLE_RANK = TPGroup()


class LoadedModel(Struct, frozen=True):
    """One rank's runner, with the card and the limits that an engine over it needs."""

    card: ModelCard
    limits: Limits
    runner: ModelRunner

    def engine(self, runner: Runner | None = None) -> Engine:
        """Makes the engine. A `runner`, if given, is a wrapper to use in place of the loaded one."""
        return Engine(self.card, self.limits, runner or self.runner, self.runner.block_bytes)


def load(settings: EngineSettings, tp: TPGroup = SINGLE_RANK, ops: Ops | None = None) -> LoadedModel:
    """Loads a model that generates. Every rank of a worker calls this, on the thread that is to run its steps."""
    folder = Path(settings.folder)
    files = ModelFiles(folder, settings.hf_overrides)
    hf_config, checkpoint = read_hf_config(folder, settings.hf_overrides), Checkpoint(folder)
    if reason := unsupported_reason(hf_config):
        _refuse_native_flags(settings, tp, reason)
        vocab_size = getattr(hf_config.get_text_config(decoder=True), "vocab_size", None)
        ops = ops or choose_ops(settings, checkpoint, MATRIX_ENDINGS, vocab_size)
        log.info("Taking the transformers path, for %s. It is slower, and reuses no prefixes.", reason)
        backend, limits, weight_dtype = load_transformers_backend(settings, hf_config, checkpoint, ops)
        runner = ModelRunner(backend, limits)
    else:
        log.info("Taking the native path, for the model_type %r.", hf_config.model_type)
        config = resolve_tying(read_config(folder, settings.hf_overrides), checkpoint)
        ops = ops or choose_ops(settings, checkpoint, MATRIX_ENDINGS, config.vocab_size, LayerShape.of(config, tp), tp)
        weight_format = WEIGHT_FORMATS[settings.quantize](ops)
        runner, limits = _load_native(settings, hf_config, config, checkpoint, weight_format, ops, tp)
        weight_dtype = weight_format.dtype
    card = ModelCard(
        files.identity(weight_dtype),
        BLOCK_SIZE,
        runner.vocab_size,
        limits.model_len,
        shares_blocks=settings.prefix_caching and runner.block_bytes > 0,
        max_num_seqs=limits.sequences,
        numerics=numerics_key(ops, tp),
        tokenizer=files.tokenizer,
        fallbacks=ops.fallbacks,
    )
    return LoadedModel(card, limits, runner)


def _refuse_native_flags(settings: EngineSettings, tp: TPGroup, reason: str) -> None:
    """Refuses the flags that only the native backend has. `reason` is why this model cannot use it."""
    flags = {
        "--tensor-parallel": tp.tp_size > 1,
        "--speculate": settings.speculate,
        "--quantize": settings.quantize != "none",
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--reproducible": settings.reproducible,
    }
    if flag := next(filter(flags.get, flags), None):
        raise SetupError(f"A model with {reason} takes the transformers path, which has no {flag}.")


def _load_native(
    settings: EngineSettings,
    hf_config: HFConfig,
    config: ModelConfig,
    checkpoint: Checkpoint,
    weight_format: WeightFormat,
    ops: Ops,
    tp: TPGroup,
) -> tuple[ModelRunner, Limits]:
    context = wanted_context(settings, config.max_positions)
    weight_bytes = sum(map(weight_format.nbytes, checkpoint.shapes)) // tp.tp_size
    with fitting_in_memory(weight_bytes, ops.free_bytes(), ops.device):
        model = FAMILIES[hf_config.model_type](hf_config, Loader(config, checkpoint, weight_format, ops, tp))
        if tp.rank == 0:  # the other ranks do not read the row-parallel layers' biases
            checkpoint.report_unread()
        release_freed_memory()  # so that the warm-up does not come on top of it
        limits = _fit(settings, model, context)
        return ModelRunner(NativeBackend(model, limits), limits), limits


def _fit(settings: EngineSettings, model: Decoder, context: int) -> Limits:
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
    LoadedModel(card, limits, ModelRunner(NativeBackend(model, limits), limits)).engine().run(
        Generate(attempt, Prompt([0] * prompt_length), sampling, Stopping(1), logprobs=top, prompt_logprobs=top)
        for attempt in range(limits.sequences)
    )
