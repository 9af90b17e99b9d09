"""Builds an engine over a torch model: picks the backend and the device, loads the weights and sizes the KV cache."""

import logging
from pathlib import Path

from msgspec import Struct

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.heap import release_freed_memory
from ...protocol.model import ModelCard
from ..engine.adapter_loader import LoadAdapter
from ..engine.engine import Engine
from ..engine.step import Limits, Runner
from ..memory import fitting_in_memory
from ..models.checkpoint import Checkpoint
from ..models.decoder import MATRIX_ENDINGS
from ..models.registry import unsupported_reason
from ..models.tensor_parallel import TPGroup
from ..ops import Ops
from ..runner.adapter_pool import AdapterPool
from ..runner.image_encoder import TowerEncoder
from ..runner.model_runner import ModelRunner
from ..runner.native_backend import NativeBackend
from ..settings import EngineSettings
from .adapter_loading import make_adapter_pool
from .config_check import check_generator
from .devices import choose_ops
from .draft_loading import load_draft_proposer
from .identity import ModelFiles, numerics_key
from .model_source import ModelSource
from .native_sizing import fitted_limits
from .sizing import rotary_context
from .transformers_loading import load_transformers_backend
from .vision_loading import load_image_encoder, tower_weights

log = logging.getLogger(__name__)

SINGLE_RANK = TPGroup()


class LoadedModel(Struct, frozen=True):
    """One rank's runner, with the card and the limits that an engine over it needs."""

    card: ModelCard
    limits: Limits
    runner: ModelRunner
    image_encoder: TowerEncoder | None = None  # only the first rank has one
    load_adapter: LoadAdapter | None = None

    def engine(self, runner: Runner | None = None) -> Engine:
        """Makes the engine. A `runner`, if given, is a wrapper to use in place of the loaded one."""
        return Engine(
            self.card,
            self.limits,
            runner or self.runner,
            self.runner.block_bytes,
            self.load_adapter,
            image_encoder=self.image_encoder,
        )


def load(settings: EngineSettings, tp: TPGroup = SINGLE_RANK, ops: Ops | None = None) -> LoadedModel:
    """Loads a model that generates. Every rank of a worker calls this, on the thread that is to run its steps."""
    folder = Path(settings.folder)
    files = ModelFiles(folder, settings.hf_overrides)
    hf_config, checkpoint = check_generator(settings, tp.tp_size), Checkpoint(folder)
    encoder: TowerEncoder | None = None
    if reason := unsupported_reason(hf_config):
        checkpoint.check_quantization(None)
        vocab_size = getattr(hf_config.get_text_config(decoder=True), "vocab_size", None)
        ops = ops or choose_ops(settings, checkpoint, MATRIX_ENDINGS, vocab_size)
        log.info("Taking the transformers path, for %s. It is slower, and reuses no prefixes.", reason)
        if settings.draft_ngrams:
            log.warning("Nothing is drafted, since the transformers path cannot take a rejected draft back.")
        backend, limits, weight_dtype = load_transformers_backend(settings, hf_config, checkpoint, ops)
        runner, held_types, adapters = ModelRunner(backend, limits), [weight_dtype], None
    else:
        log.info("Taking the native path, for the model_type %r.", hf_config.model_type)
        source = ModelSource.read(settings, checkpoint)
        ops = ops or choose_ops(settings, checkpoint, MATRIX_ENDINGS, source.config.vocab_size, source, tp)
        runner, limits, encoder, adapters = _load_native(source, ops, tp)
        held_types = source.weights(ops).held_types
    card = ModelCard(
        files.identity(*held_types),
        BLOCK_SIZE,
        runner.vocab_size,
        limits.model_len,
        shares_blocks=settings.prefix_caching and runner.block_bytes > 0,
        max_num_seqs=limits.sequences,
        numerics=numerics_key(ops, tp),
        tokenizer=files.tokenizer,
        fallbacks=ops.fallbacks,
        lora=adapters.support if adapters else None,
    )
    return LoadedModel(card, limits, runner, encoder, adapters.load if adapters else None)


def _load_native(
    source: ModelSource, ops: Ops, tp: TPGroup
) -> tuple[ModelRunner, Limits, TowerEncoder | None, AdapterPool | None]:
    """Loads the weights, the vision tower, the draft model and the adapter slots. The KV cache gets what is left."""
    settings, checkpoint = source.settings, source.checkpoint
    rope = source.hf_config.get_text_config(decoder=True).rope_parameters
    context = rotary_context(settings, source.config.max_positions, rope)
    tower = tower_weights(source, ops) if source.config.images and tp.rank == 0 else None
    weight_bytes = source.weights(ops).nbytes // tp.tp_size + (tower.nbytes if tower else 0)
    with fitting_in_memory(weight_bytes, ops.free_bytes(), ops.device):
        model = source.build(ops, tp)
        if tp.rank == 0:  # the other ranks do not read the row-parallel layers' biases
            checkpoint.report_unread()
        encoder = load_image_encoder(source, tower, model, context) if tower else None
        proposer = None
        if settings.draft_folder and tp.rank == 0:  # no other rank's drafts are read
            proposer = load_draft_proposer(settings, ops, context, model.config.vocab_size)
        release_freed_memory()  # so that the warm-up does not come on top of it
        adapters = make_adapter_pool(settings, model)
        limits = fitted_limits(settings, model, context, encoder.most_bytes if encoder else 0, adapters)
        backend = NativeBackend(model, limits, encoder.encodings if encoder else {}, adapters)
        return ModelRunner(backend, limits, proposer), limits, encoder, adapters
