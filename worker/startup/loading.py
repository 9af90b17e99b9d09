"""Builds an engine over a torch model: picks the backend and the device, loads the weights and sizes the KV cache."""

import logging
from pathlib import Path

from msgspec import Struct

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ...protocol.model import ModelCard
from ..engine.engine import Engine
from ..engine.step import Limits, Runner
from ..memory import fitting_in_memory, release_freed_memory
from ..models.checkpoint import Checkpoint
from ..models.config import ModelConfig, read_config
from ..models.decoder import MATRIX_ENDINGS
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
from .native_sizing import fitted_limits
from .self_check.subject import LayerShape
from .sizing import wanted_context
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
        limits = fitted_limits(settings, model, context)
        return ModelRunner(NativeBackend(model, limits), limits), limits
