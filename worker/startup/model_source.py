"""All that a native model is built from. A GPU's self-check builds it too, so this is the only place that does."""

from pathlib import Path
from typing import NamedTuple

from ..models.checkpoint import Checkpoint
from ..models.config import ModelConfig, read_config
from ..models.decoder import Decoder
from ..models.hf_config import HFConfig, read_hf_config
from ..models.loader import Loader
from ..models.registry import build_model
from ..models.tensor_parallel import TPGroup
from ..models.text_model import locate_text_model
from ..models.weight_formats import WEIGHT_FORMATS, WeightFormat
from ..ops import Ops
from ..settings import EngineSettings


class ModelSource(NamedTuple):
    """A native model's configs and tensors, and the settings that say how to hold them."""

    settings: EngineSettings
    hf_config: HFConfig
    config: ModelConfig
    checkpoint: Checkpoint

    @classmethod
    def read(cls, settings: EngineSettings, checkpoint: Checkpoint) -> "ModelSource":
        folder, overrides = Path(settings.folder), settings.hf_overrides
        hf_config = read_hf_config(folder, overrides)
        config = locate_text_model(hf_config, read_config(folder, overrides), checkpoint)
        return cls(settings, hf_config, config, checkpoint)

    def weight_format(self, ops: Ops) -> WeightFormat:
        return WEIGHT_FORMATS[self.settings.quantize](ops)

    def build(self, ops: Ops, tp: TPGroup) -> Decoder:
        """Reads one rank's share of the model onto its device."""
        loader = Loader(self.config, self.checkpoint, self.weight_format(ops), ops, tp)
        return build_model(self.hf_config, loader)
