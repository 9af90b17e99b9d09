"""The multimodal types that take images, and what an image asks of each one's language model."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from ....protocol.errors import SetupError
from ....protocol.pixels import read_image_processor
from ..config import ImageSpec, ModelConfig
from ..hf_config import HFConfig, one_line
from ..loader import Loader
from .layers import GELUS
from .qwen3_vl import QwenTower, deepstack_blocks, is_qwen3_vl
from .siglip import Gemma3Tower, Idefics3Tower
from .tower import ImageProcessor, Tower

log = logging.getLogger(__name__)


class VisionFamily(NamedTuple):
    tower: Callable[[HFConfig, ImageProcessor, Loader], Tower]
    processor: str  # the name of transformers' class
    prefixes: tuple[str, ...]  # of the tower's tensors
    spec: Callable[[HFConfig, ModelConfig], ImageSpec] = lambda hf_config, config: ImageSpec()


def _qwen_spec(hf_config: HFConfig, config: ModelConfig) -> ImageSpec:
    """The frequencies go to the three axes in turn, until the second and the third have had their sections."""
    default = [24, 20, 20] if is_qwen3_vl(hf_config) else [11, 11, 10]
    sections = hf_config.text_config.rope_parameters.get("mrope_section", default)
    axes = tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(len(config.rotary.inv_freq)))
    return ImageSpec(deepstack_layers=len(deepstack_blocks(hf_config)), rotary_axes=axes)


def _gemma3_spec(hf_config: HFConfig, config: ModelConfig) -> ImageSpec:
    return ImageSpec(bidirectional_tokens=hf_config.mm_tokens_per_image)


_IDEFICS3 = VisionFamily(Idefics3Tower, "Idefics3ImageProcessorPil", ("vision_model.", "connector."))
_QWEN = VisionFamily(QwenTower, "Qwen2VLImageProcessorPil", ("visual.",), _qwen_spec)

VISION_FAMILIES = {
    "gemma3": VisionFamily(
        Gemma3Tower, "Gemma3ImageProcessorPil", ("vision_tower.", "multi_modal_projector."), _gemma3_spec
    ),
    "idefics3": _IDEFICS3,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "smolvlm": _IDEFICS3._replace(processor="SmolVLMImageProcessorPil"),
}
"""By the outer `model_type`."""


def image_spec(folder: Path, hf_config: HFConfig, config: ModelConfig) -> ImageSpec | None:
    """What images ask of this model, or None if it takes none. `config` is its language model's."""
    if hf_config.model_type not in VISION_FAMILIES or not read_image_processor(folder):
        return None
    if (activation := hf_config.vision_config.hidden_act) not in GELUS:
        log.warning("The vision tower's hidden_act %r is not implemented, so the model takes no images.", activation)
    elif (token := hf_config.image_token_id) >= config.vocab_size:
        log.warning("The image token %d is outside the vocabulary, so the model takes no images.", token)
    else:
        return VISION_FAMILIES[hf_config.model_type].spec(hf_config, config)
    return None


def build_tower(hf_config: HFConfig, loader: Loader) -> Tower:
    """Reads the tower of a model that has an `image_spec`."""
    family, folder = VISION_FAMILIES[hf_config.model_type], loader.checkpoint.folder
    processor_class: Any = getattr(transformers, family.processor)
    try:
        processor = processor_class.from_dict(read_image_processor(folder))
    except Exception as error:  # transformers' validators raise many kinds
        raise SetupError(f"The image processor's config in {folder} is malformed: {one_line(error)}") from error
    return family.tower(hf_config, processor, loader)
