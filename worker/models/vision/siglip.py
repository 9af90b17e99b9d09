"""SigLIP's tower, which sees square tiles of one size, with the projectors that SmolVLM and Gemma 3 put after it."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ..hf_config import HFConfig
from ..loader import Loader
from .layers import GELUS, Block, Dense, LayerNorm, Mlp
from .tower import ImageProcessor, Patches, Pieces, Tower


class _Siglip(Tower):
    _positions: Tensor  # [patches, width]

    def __init__(self, vision: HFConfig, processor: ImageProcessor, loader: Loader, prefix: str) -> None:
        width, inner, eps = vision.hidden_size, vision.intermediate_size, vision.layer_norm_eps

        def block(name: str) -> Block:
            up = Dense.read(loader, [f"{name}.mlp.fc1"], inner, width)
            down = Dense.read(loader, [f"{name}.mlp.fc2"], width, inner)
            return Block(
                LayerNorm(loader, f"{name}.layer_norm1", width, eps),
                Dense.read(loader, [f"{name}.self_attn.{each}_proj" for each in "qkv"], width, width),
                Dense.read(loader, [f"{name}.self_attn.out_proj"], width, width),
                Mlp(LayerNorm(loader, f"{name}.layer_norm2", width, eps), up, down, GELUS[vision.hidden_act]),
            )

        self._processor, self._patch_size = processor, vision.patch_size
        self._side = vision.image_size // vision.patch_size  # of the grid of learned positions
        kernel = width, vision.num_channels, vision.patch_size, vision.patch_size
        embedding = Dense.read_convolution(loader, f"{prefix}embeddings.patch_embedding", kernel)
        blocks = [block(f"{prefix}encoder.layers.{index}") for index in range(vision.num_hidden_layers)]
        super().__init__(loader.ops, embedding, blocks, width, vision.num_attention_heads)
        positions = loader.checkpoint.read(f"{prefix}embeddings.position_embedding.weight", (self._side**2, width))
        self._positions = positions.to(loader.ops.device, loader.ops.dtype)
        self._norm = LayerNorm(loader, f"{prefix}post_layernorm", width, eps)

    def preprocess(self, image: Image) -> list[Patches]:
        pixels, size = self._processor(image, return_tensors="np")["pixel_values"], self._patch_size
        channels, side = pixels.shape[-3], pixels.shape[-1] // size
        tiles = pixels[..., : side * size, : side * size].reshape(-1, channels, side, size, side, size)
        return [Patches(tile.transpose(1, 3, 0, 2, 4).reshape(side**2, -1), side) for tile in tiles]

    def encode(self, patches: Patches) -> Pieces:
        x = yield from self._embed(patches, self._positions.__getitem__)
        attention = self._attention(x.new_empty(len(x), 2, 0))
        for block in self._blocks:
            yield from self._run_block(block, x, attention)
        return self._project(self._norm(x).view(patches.columns, patches.columns, -1))[None]

    @abstractmethod
    def _project(self, grid: Tensor) -> Tensor:
        """[rows, columns, width] -> [tokens, hidden_size]"""


class Idefics3Tower(_Siglip):
    """The tower of SmolVLM and Idefics3. A token is a projection of a square of patches, laid end to end."""

    def __init__(self, hf_config: HFConfig, processor: ImageProcessor, loader: Loader) -> None:
        super().__init__(hf_config.vision_config, processor, loader, "model.vision_model.")
        self._square, side = hf_config.scale_factor, processor.max_image_size["longest_edge"] // self._patch_size
        self.patches_per_token = self._square**2
        self.max_run_tokens = side**2 // self.patches_per_token
        # A patch takes the learned position that its corner falls in. transformers finds that in float32, where
        # rounding moves some patches to the one before, and the models were trained so.
        corners, step = torch.arange(side).float() * (1 / torch.tensor(side)), 1 / self._side
        places = torch.bucketize(corners, torch.arange(step, 1.0, step), right=True)
        self._positions = self._positions[(places[:, None] * self._side + places).flatten().to(loader.ops.device)]
        shape = loader.config.hidden_size, self._width * self.patches_per_token
        self._projection = Dense.of(loader, loader.matrix("model.connector.modality_projection.proj", shape))
        self._projector_flops = self._projection.flops

    def _project(self, grid: Tensor) -> Tensor:
        side, square = len(grid) // self._square, self._square
        return self._projection(grid.view(side, square, side, square, -1).transpose(1, 2).reshape(side**2, -1))


class Gemma3Tower(_Siglip):
    """The tower of Gemma 3. A token is a projection of the normalised mean of a square of patches."""

    def __init__(self, hf_config: HFConfig, processor: ImageProcessor, loader: Loader) -> None:
        vision, prefix, projector = hf_config.vision_config, "vision_tower.", "multi_modal_projector."
        if f"{prefix}vision_model.post_layernorm.weight" in loader.checkpoint:  # the older layout
            prefix += "vision_model."
        super().__init__(vision, processor, loader, prefix)
        loader.checkpoint.leave_unread([f"{prefix}head"])
        self.max_run_tokens = hf_config.mm_tokens_per_image
        self._square = self._side // int(self.max_run_tokens**0.5)
        self.patches_per_token = self._square**2
        name, shape = f"{projector}mm_input_projection_weight", (self._width, loader.config.hidden_size)
        self._projection = Dense.of(loader, loader.checkpoint.read(name, shape).T.contiguous())
        self._projector_flops = self._projection.flops
        self._mean_norm = loader.vector(f"{projector}mm_soft_emb_norm.weight", self._width).float() + 1
        self._eps = vision.layer_norm_eps

    def _project(self, grid: Tensor) -> Tensor:
        means = F.avg_pool2d(grid.permute(2, 0, 1), self._square).flatten(1).T
        return self._projection(F.rms_norm(means.float(), [self._width], self._mean_norm, self._eps).to(grid.dtype))
