"""The tower of Qwen3-VL and Qwen3.5, which sees a whole image in its own shape, with rotary rows and columns."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ..hf_config import HFConfig
from ..loader import Loader
from .layers import GELUS, Block, Dense, LayerNorm, Mlp
from .tower import ImageProcessor, Patches, Pieces, Tower

_PREFIX = "model.visual."
_EPS = 1e-6
_MAX_ASPECT = 200  # the image processor refuses any more


def is_qwen3_vl(hf_config: HFConfig) -> bool:
    """Whether the model is a Qwen3-VL, and not a Qwen3.5."""
    return hf_config.model_type in ("qwen3_vl", "qwen3_vl_moe")


def deepstack_blocks(hf_config: HFConfig) -> list[int]:
    """The blocks whose outputs are also added to the language model's first layers. Qwen3.5 has none."""
    return list(hf_config.vision_config.deepstack_visual_indexes) if is_qwen3_vl(hf_config) else []


class QwenTower(Tower):
    """A token is an MLP of a square of patches. The processor puts each square's patches next to each other."""

    def __init__(self, hf_config: HFConfig, processor: ImageProcessor, loader: Loader) -> None:
        vision, device = hf_config.vision_config, loader.ops.device
        width, self._square, self._processor = vision.hidden_size, vision.spatial_merge_size, processor
        self.patches_per_token = self._square**2
        self._hidden_size, merged = loader.config.hidden_size, width * self.patches_per_token

        def mlp(name: str, norm: LayerNorm, sizes: tuple[int, int, int], approximate: str) -> Mlp:
            inputs, inner, outputs = sizes
            up = Dense.read(loader, [f"{name}.linear_fc1"], inner, inputs)
            return Mlp(norm, up, Dense.read(loader, [f"{name}.linear_fc2"], outputs, inner), approximate)

        def block(name: str) -> Block:
            norm, sizes = LayerNorm(loader, f"{name}.norm2", width, _EPS), (width, vision.intermediate_size, width)
            return Block(
                LayerNorm(loader, f"{name}.norm1", width, _EPS),
                Dense.read(loader, [f"{name}.attn.qkv"], 3 * width, width),
                Dense.read(loader, [f"{name}.attn.proj"], width, width),
                mlp(f"{name}.mlp", norm, sizes, GELUS[vision.hidden_act]),
            )

        def merger(name: str, norm_width: int) -> Mlp:
            norm = LayerNorm(loader, f"{name}.norm", norm_width, _EPS)
            return mlp(name, norm, (merged, merged, self._hidden_size), GELUS["gelu"])

        kernel = width, vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size
        embedding = Dense.read_convolution(loader, f"{_PREFIX}patch_embed.proj", kernel)
        blocks = [block(f"{_PREFIX}blocks.{index}") for index in range(vision.depth)]
        super().__init__(loader.ops, embedding, blocks, width, vision.num_heads)
        self._merger = merger(f"{_PREFIX}merger", width)
        self._deepstack = {
            index: merger(f"{_PREFIX}deepstack_merger_list.{place}", merged)
            for place, index in enumerate(deepstack_blocks(hf_config))
        }
        self._projector_flops = self._merger.flops * (1 + len(self._deepstack))
        side = math.isqrt(vision.num_position_embeddings)
        table = loader.checkpoint.read(f"{_PREFIX}pos_embed.weight", (side**2, width))
        self._positions = table.T.reshape(1, width, side, side).to(device, torch.float32)
        half = self._shape.head_size // 2
        self._inv_freq = (1 / vision.rope_parameters["rope_theta"] ** (torch.arange(0, half, 2) / half)).to(device)
        self.max_run_tokens = _most_tokens(processor)

    def preprocess(self, image: Image) -> list[Patches]:
        made = self._processor(image, return_tensors="np")
        columns = int(made["image_grid_thw"][0, 2])
        return [Patches(made["pixel_values"], columns, columns // self._square)]

    def encode(self, patches: Patches) -> Pieces:
        square, sides = self._square, np.array([len(patches.pixels) // patches.columns, patches.columns])
        squares = np.indices(tuple(sides), np.float32).reshape(2, sides[0] // square, square, -1, square)
        places = np.ascontiguousarray(squares.swapaxes(2, 3).reshape(2, -1).T)  # each patch's row and column
        # The learned positions are stretched over the image. torch takes a column and then a row, from -1 to 1.
        stretched = self._ops.upload((2 * places / np.maximum(sides - 1, 1) - 1)[:, ::-1].astype(np.float32))

        def positions(rows: slice) -> Tensor:
            return F.grid_sample(self._positions, stretched[None, None, rows], align_corners=True)[0, :, 0].T

        x = yield from self._embed(patches, positions)
        angles = (self._ops.upload(places)[:, :, None] * self._inv_freq).flatten(1)
        attention = self._attention(torch.stack([angles.cos(), angles.sin()], dim=1))
        out = x.new_empty(1 + len(self._deepstack), len(x) // self.patches_per_token, self._hidden_size)
        deepstack = iter(out[1:])
        for index, block in enumerate(self._blocks):
            yield from self._run_block(block, x, attention)
            if index in self._deepstack:
                yield from self._merge(self._deepstack[index], x, next(deepstack))
        yield from self._merge(self._merger, x, out[0])
        return out

    def _merge(self, merger: Mlp, x: Tensor, out: Tensor) -> Pieces:
        for rows in self._slices(len(out)):
            out[rows] = merger(x.view(len(out), -1)[rows])
            yield (rows.stop - rows.start) * merger.flops
        return out


def _most_tokens(processor: ImageProcessor) -> int:
    """The processor rounds a large image's sides down, though not to nothing, and a small image's up."""
    token_pixels = (processor.patch_size * processor.merge_size) ** 2
    least, most = processor.size.shortest_edge / token_pixels, processor.size.longest_edge / token_pixels
    return math.ceil(max(most, _MAX_ASPECT, least + 2 * math.sqrt(_MAX_ASPECT * least) + 1))
