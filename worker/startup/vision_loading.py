"""Loads a model's vision tower, on the first rank."""

import logging

from ...protocol.errors import SetupError
from ..machine import format_bytes
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.formats.registry import skip_unused_tensors
from ..models.loader import Loader
from ..models.lora_sites import LoraSites
from ..models.tensor_parallel import TPGroup
from ..models.vision.registry import VISION_FAMILIES, build_tower
from ..models.weight_reader import WeightReader
from ..ops import Ops
from ..runner.image_encoder import TowerEncoder
from .model_source import ModelSource

log = logging.getLogger(__name__)


def tower_weights(source: ModelSource, ops: Ops) -> WeightReader:
    """The tower's tensors, which the language model's checkpoint has set aside. `--quantize` leaves them alone."""
    checkpoint, prefixes = Checkpoint(source.checkpoint.folder), VISION_FAMILIES[source.hf_config.model_type].prefixes
    checkpoint.skip_where(lambda name: not name.removeprefix("model.").startswith(prefixes))
    if source.checkpoint_format:
        skip_unused_tensors(checkpoint)
    return WeightReader(checkpoint, ops, source.checkpoint_format)


def load_image_encoder(source: ModelSource, weights: WeightReader, model: Decoder, context: int) -> TowerEncoder:
    unused_sites = LoraSites(source.config, model.ops)  # no adapter changes a tower
    loader = Loader(source.config, weights.checkpoint, weights, model.ops, TPGroup(), unused_sites)
    try:
        tower = build_tower(source.hf_config, loader)
    except SetupError as error:
        raise SetupError(f"{error} To serve text alone, pass --language-model-only.") from error
    weights.checkpoint.report_unread()
    encoder = TowerEncoder(tower, model, context)
    log.info(
        "The vision tower takes %s, and its images up to %s more. --language-model-only would save both.",
        format_bytes(weights.nbytes),
        format_bytes(encoder.most_bytes),
    )
    return encoder
