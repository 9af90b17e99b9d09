"""Finds the text model among a checkpoint's tensors, and sets the others aside."""

from msgspec import structs

from .checkpoint import Checkpoint
from .config import ModelConfig
from .hf_config import HFConfig
from .registry import MULTIMODAL, TEXT_MODELS
from .tying import resolve_tying

# Where a multimodal checkpoint may keep its text model. The first is the older layout, and the more common.
_PREFIXES = ("language_model.model.", "model.language_model.", "model.language_model.model.", "model.text_model.")
_NESTED_HEAD = "language_model.lm_head"
_TOWERS = (
    *("vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector.", "mm_projector."),
    *("vision_model.", "connector."),
    *("audio_tower.", "embed_audio."),
    *("visual.", "mtp."),  # the second predicts further tokens
)
# The text models that transformers also loads from the tensors of their multimodal type.
_NESTED_OR_NOT = ("qwen3_5_text", "qwen3_5_moe_text")


def locate_text_model(hf_config: HFConfig, config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config to build the model from, with its tensors' names and its tying as this checkpoint has them.

    The checkpoint forgets the tensors that text has no use for, so they are neither reported nor counted as memory.
    """
    is_nested = hf_config.model_type in _NESTED_OR_NOT and f"{config.prefix}norm.weight" not in checkpoint
    if is_nested or hf_config.model_type in MULTIMODAL:
        checkpoint.skip(_TOWERS)
        config = _nested(hf_config, config, checkpoint)
    text = hf_config.get_text_config(decoder=True)
    checkpoint.skip(tuple(config.prefix + name for name in TEXT_MODELS[text.model_type].unused(text)))
    return resolve_tying(config, checkpoint)


def _nested(hf_config: HFConfig, config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    prefix = next((each for each in _PREFIXES if f"{each}norm.weight" in checkpoint), _PREFIXES[0])
    head = _NESTED_HEAD if f"{_NESTED_HEAD}.weight" in checkpoint else config.head_name
    # The outer config decides, and by default it ties. Where the inner one says no and both are stored, it is right.
    has_both = f"{head}.weight" in checkpoint and f"{prefix}embed_tokens.weight" in checkpoint
    tied = bool(hf_config.tie_word_embeddings) and (config.tied or not has_both)
    # transformers saves a kimi_k25's layers under the name of its vision tower's.
    layers_name = "blocks" if f"{prefix}blocks.0.input_layernorm.weight" in checkpoint else config.layers_name
    return structs.replace(config, prefix=prefix, head_name=head, layers_name=layers_name, tied=tied)
