"""Builds the engine of an embedder or a reranker, and warms it up."""

import logging
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING

from ...protocol.blocks import BLOCK_SIZE
from ...protocol.errors import SetupError
from ...protocol.generation import OUTPUT_BYTES, PoolingInput
from ...protocol.model import ModelCard
from ...protocol.pipeline import read_saved_pipeline
from ...protocol.tasks import Task
from ..engine.step import Limits
from ..models.checkpoint import Checkpoint
from ..models.hf_config import HFConfig, one_line, read_hf_config
from ..models.transformers_module import Module, load_module
from ..ops import Ops
from ..pooling.encoder import Encoder
from ..pooling.engine import PoolingEngine
from ..pooling.heads import classifier_head, read_embedding_head
from ..pooling.linears import CpuLinears
from ..settings import EngineSettings
from .devices import choose_ops
from .identity import ModelFiles
from .sizing import wanted_context

log = logging.getLogger(__name__)

DEFAULT_STEP_TOKENS = {"cpu": 1024, "cuda": 16_384}
DEFAULT_INPUTS = 256  # in a batch


def load_pooling_engine(settings: EngineSettings, task: Task) -> PoolingEngine:
    folder = Path(settings.folder)
    files = ModelFiles(folder, settings.hf_overrides)
    hf_config, checkpoint = read_hf_config(folder, settings.hf_overrides), Checkpoint(folder)
    checkpoint.check_quantization(None)
    pipeline = read_saved_pipeline(folder, task)
    _refuse_relative_positions(folder, hf_config)
    ops = choose_ops(settings, checkpoint, matrix_endings=("weight",))
    log.info("Taking the transformers path, to %s with the model_type %r.", task, hf_config.model_type)
    head = classifier_head if task == "rerank" else read_embedding_head(folder, pipeline, ops.device)
    auto_class = _reranker_class(folder, hf_config) if task == "rerank" else _embedder_class(hf_config)
    module = load_module(auto_class, settings, hf_config, checkpoint, ops)
    skips_padding = False
    if ops.device.type == "cpu" and settings.kernels == "auto" and module.dtype == ops.dtype:
        skips_padding = _replace_layers(module, ops)
        CpuLinears(module, ops)
    encoder = Encoder(module, head, task == "rerank" and _takes_segments(folder, hf_config))
    width = _warm_up(folder, encoder)

    context = _context(settings, _positions(module), pipeline.max_length)
    step_tokens = settings.max_num_batched_tokens or DEFAULT_STEP_TOKENS[settings.device]
    limits = Limits(0, context, settings.max_num_seqs or DEFAULT_INPUTS, step_tokens)
    vocab_size = hf_config.get_text_config().vocab_size
    card = ModelCard(
        files.identity(module.dtype),
        BLOCK_SIZE,
        vocab_size,
        context,
        shares_blocks=False,
        dimensions=width,
        max_num_seqs=limits.sequences,
        tokenizer=files.tokenizer,
    )
    return PoolingEngine(card, limits, encoder, skips_padding)


def _warm_up(folder: Path, encoder: Encoder) -> int:
    """Runs a batch with padding in it, and returns how many numbers each input gets."""
    try:
        return len(encoder([PoolingInput([0, 0]), PoolingInput([0])])[0]) // OUTPUT_BYTES
    except Exception as error:  # each model type has its own ways to fail
        raise SetupError(f"The model in {folder} cannot be run on text: {one_line(error)}") from error


def _refuse_relative_positions(folder: Path, hf_config: HFConfig) -> None:
    """Refuses relative position embeddings, which transformers 5 has dropped from BERT and would silently ignore."""
    if (kind := getattr(hf_config, "position_embedding_type", None)) in ("relative_key", "relative_key_query"):
        raise SetupError(
            f"{folder / 'config.json'} has the position_embedding_type {kind!r}, which transformers no longer runs. "
            "Use another checkpoint."
        )


def _replace_layers(module: Module, ops: Ops) -> bool:
    """Puts the CPU's own kernels in place of the module's layers, if they are BERT's. Says whether it did."""
    from ..ops.cpu import CpuOps  # here, so that a GPU's worker does without Numba
    from ..pooling.bert import CpuBertLayers, has_bert_layers

    assert isinstance(ops, CpuOps)
    if known := has_bert_layers(module):
        CpuBertLayers(module, ops)
    return known


def _embedder_class(hf_config: HFConfig) -> Any:
    """The auto class that loads an embedder. Of an encoder-decoder it loads only the encoder."""
    has_own = type(hf_config) in MODEL_FOR_TEXT_ENCODING_MAPPING
    return transformers.AutoModelForTextEncoding if has_own else transformers.AutoModel


def _reranker_class(folder: Path, hf_config: HFConfig) -> Any:
    """The auto class that loads a reranker, once its config has been checked."""
    path = folder / "config.json"
    if hf_config.num_labels != 1:
        raise SetupError(f"{path} describes a classifier with {hf_config.num_labels} labels. A reranker has one.")
    if hf_config.get_text_config().pad_token_id is None:
        raise SetupError(f"{path} has no pad_token_id, by which the model finds the end of each input. Add one.")
    return transformers.AutoModelForSequenceClassification


def _positions(module: Module) -> int:
    """The most tokens that a module has positions for. RoBERTa and its kin number theirs from past the padding's."""
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    positions: int = getattr(module.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    return positions if padding is None else positions - int(padding) - 1


def _context(settings: EngineSettings, positions: int, trained_length: int | None) -> int:
    """The longest input to accept. By default, that is the length at which sentence-transformers would cut one."""
    if settings.max_model_len or trained_length is None or trained_length >= positions:
        return wanted_context(settings, positions)
    log.info("Inputs may have %d tokens, the checkpoint's own limit. --max-model-len raises it.", trained_length)
    return trained_length


def _takes_segments(folder: Path, hf_config: HFConfig) -> bool:
    """Whether a reranker gets token types. It does only if its tokenizer's class hands them over."""
    if getattr(hf_config, "type_vocab_size", 0) < 2:
        return False
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=hf_config, trust_remote_code=False)
    except Exception as error:  # each tokenizer has its own ways to fail
        raise SetupError(f"transformers cannot load the tokenizer in {folder}: {one_line(error)}") from error
    return "token_type_ids" in tokenizer.model_input_names
