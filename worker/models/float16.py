"""The models whose activations pass 65,504, the largest number in float16. Their logits would be NaN."""

from .hf_config import HFConfig

OVERFLOWING = ("gemma2", "gemma3_text", "glm4", "gpt_oss")
"""By the `model_type` of the text model."""


def overflows_float16(hf_config: HFConfig) -> bool:
    return hf_config.get_text_config(decoder=True).model_type in OVERFLOWING
