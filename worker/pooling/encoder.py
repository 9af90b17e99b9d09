"""Runs one batch of inputs through transformers' own module, and a head."""

import numpy as np
import torch

from ...protocol.generation import PoolingInput
from ..models.transformers_module import Module
from .heads import Head


class Encoder:
    """Pads a batch of inputs, and gives each one's embedding or score as little-endian float32."""

    def __init__(self, module: Module, head: Head, has_segments: bool) -> None:
        """If the module `has_segments`, it is told which of a pair's two texts each token is from."""
        self._module = module
        self._head = head
        self._padding = getattr(module.config.get_text_config(), "pad_token_id", None) or 0
        self._has_segments = has_segments
        module.config.use_cache = False

    @torch.inference_mode()
    def __call__(self, pooling_inputs: list[PoolingInput]) -> list[bytes]:
        shape = len(pooling_inputs), max(len(each.tokens) for each in pooling_inputs)
        tokens, mask, segments = inputs = np.zeros((3, *shape), np.int64)
        tokens.fill(self._padding)
        for row, each in enumerate(pooling_inputs):
            length = len(each.tokens)
            tokens[row, :length], mask[row, :length] = each.tokens, 1
            segments[row, each.second_segment or length : length] = 1
        input_ids, attention_mask, token_type_ids = torch.from_numpy(inputs).to(self._module.device).unbind()
        extra = {"token_type_ids": token_type_ids} if self._has_segments else {}
        output = self._module(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **extra)
        skips_normalize = torch.tensor([each.skips_normalize for each in pooling_inputs], device=input_ids.device)
        rows = self._head(output, attention_mask.bool(), skips_normalize)
        return [row.tobytes() for row in rows.cpu().numpy().astype("<f4")]
