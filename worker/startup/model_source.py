"""All that a native model is built from. A GPU's self-check builds it too, so this is the only place that does."""

from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ..hf_overrides import config_origin
from ..models.checkpoint import Checkpoint
from ..models.config import ModelConfig, model_config
from ..models.decoder import Decoder
from ..models.formats.base import CheckpointFormat
from ..models.formats.registry import read_format, skip_unused_tensors
from ..models.formats.rounding import ROUNDINGS
from ..models.hf_config import HFConfig, read_hf_config
from ..models.loader import Loader
from ..models.lora_sites import LoraSites
from ..models.registry import build_model
from ..models.tensor_parallel import TPGroup
from ..models.text_model import locate_text_model
from ..models.vision.registry import image_spec
from ..models.weight_reader import WeightReader
from ..ops import Ops
from ..settings import EngineSettings


class ModelSource(NamedTuple):
    """A native model's configs and tensors, and the settings that say how to hold them."""

    settings: EngineSettings
    hf_config: HFConfig
    config: ModelConfig
    checkpoint: Checkpoint
    checkpoint_format: CheckpointFormat | None = None

    @classmethod
    def read(cls, settings: EngineSettings, checkpoint: Checkpoint) -> "ModelSource":
        folder, overrides = Path(settings.folder), settings.hf_overrides
        hf_config, checkpoint_format = read_hf_config(folder, overrides), read_format(folder, overrides)
        checkpoint.check_quantization(checkpoint_format.quant_method if checkpoint_format else None)
        config = locate_text_model(hf_config, model_config(hf_config, config_origin(folder, overrides)), checkpoint)
        if not settings.language_model_only:
            config = structs.replace(config, images=image_spec(folder, hf_config, config))
        if checkpoint_format:
            skip_unused_tensors(checkpoint)
        return cls(settings, hf_config, config, checkpoint, checkpoint_format)

    def weights(self, ops: Ops) -> WeightReader:
        # On an fp8 checkpoint, `--quantize fp8` only says what is so already.
        rounding = None if self.checkpoint_format else ROUNDINGS.get(self.settings.quantize)
        return WeightReader(self.checkpoint, ops, self.checkpoint_format, rounding)

    def build(self, ops: Ops, tp: TPGroup) -> Decoder:
        """Reads one rank's share of the model onto its device."""
        loader = Loader(self.config, self.checkpoint, self.weights(ops), ops, tp, LoraSites(self.config, ops))
        return build_model(self.hf_config, loader)
