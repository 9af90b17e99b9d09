"""Decides, as transformers does, whether the embedding is also the output layer. The tensors outrank the config."""

import logging
from pathlib import Path

import torch
from msgspec import structs

from .checkpoint import Checkpoint
from .config import ModelConfig

log = logging.getLogger(__name__)

_COMPARED_ROWS = 4096  # at a time, so that comparing adds little to the peak of memory


def resolve_tying(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config to build the model from, with `tied` false if the stored output layer differs from the embedding.

    Tied weights may be stored under either name, or under both. If only as the head, the tensor is renamed.
    """
    embedding, head = f"{config.prefix}embed_tokens.weight", f"{config.head_name}.weight"
    if not config.tied or head not in checkpoint:
        return config
    if embedding not in checkpoint:
        checkpoint.rename(head, embedding)
        return config
    shape = config.vocab_size, config.hidden_size
    for start in range(0, config.vocab_size, _COMPARED_ROWS):
        rows = slice(start, min(start + _COMPARED_ROWS, config.vocab_size))
        if not torch.equal(checkpoint.read(embedding, shape, rows).float(), checkpoint.read(head, shape, rows).float()):
            warn_of_untied_head(checkpoint.folder)
            return structs.replace(config, tied=False)
    return config


def warn_of_untied_head(folder: Path) -> None:
    log.warning(
        "%s sets tie_word_embeddings, but the stored output layer differs from the embedding, so each is used as "
        "stored. Set it to false.",
        folder / "config.json",
    )
