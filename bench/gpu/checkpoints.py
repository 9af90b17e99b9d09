"""Checkpoints in the shapes and formats of real models, written a layer at a time, with random weights.

The experts are left as holes in the files, and so are zeros. A step reads them all the same.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ...protocol.errors import SetupError
from ..random_models import int4_config

FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = int4_config(group_size=128)
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
"""FP8_BLOCKS, INT4 and MXFP4 are the values of `quantization_config` that `save_checkpoint` can write."""

_TYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.int32: "I32",
    torch.int64: "I64",
}
_WEIGHT_SIZE = 0.02


def save_checkpoint(folder: Path, fields: dict[str, Any], device: torch.device) -> dict[str, int]:
    """Saves a model with these config fields, and returns each tensor's bytes.

    The numbers are drawn on `device`. With `meta`, every matrix is a hole.
    """
    fields = dict(fields)
    quantization = fields.pop("quantization_config", None)
    config = AutoConfig.for_model(**fields)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    by_file = defaultdict(list)
    for name, shape in _published_shapes(model):
        layer = re.search(r"layers\.(\d+)", name)
        by_file[f"layer-{layer[1]}.safetensors" if layer else f"{name}.safetensors"].append((name, shape))
    torch.manual_seed(0)
    sizes: dict[str, int] = {}
    weight_map: dict[str, str] = {}
    try:
        for file, shapes in by_file.items():
            tensors: dict[str, Tensor] = {}
            for name, shape in shapes:
                with torch.device("cpu" if len(shape) == 1 else "meta" if ".experts." in name else device):
                    tensors |= _random_tensors(name, shape, quantization)
            _write(folder / file, tensors)
            sizes |= {name: tensor.nbytes for name, tensor in tensors.items()}
            weight_map |= dict.fromkeys(tensors, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
        config.update({"quantization_config": quantization} if quantization else {})
        config.save_pretrained(folder)
    except OSError as error:
        raise SetupError(f"Cannot save random weights in {folder}: {error}. Set TMPDIR to a larger disk.") from error
    return sizes


def _published_shapes(model: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each weight's name and shape. transformers stacks these experts in memory, but they are published one by one."""
    biases = ((name, buffer) for name, buffer in model.named_buffers() if name.endswith("_bias"))  # of routers
    for name, weight in (*model.named_parameters(), *biases):
        if weight.dim() == 3 and model.config.model_type in ("qwen3_moe", "deepseek_v3"):
            (block, stack), (experts, outputs, inputs) = name.rsplit(".", 1), weight.shape
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            shape = outputs // len(parts), inputs
            yield from ((f"{block}.{expert}.{part}.weight", shape) for expert in range(experts) for part in parts)
        else:
            yield name, tuple(weight.shape)


def _random_tensors(name: str, shape: tuple[int, ...], quantization: dict[str, Any] | None) -> dict[str, Tensor]:
    """What a checkpoint stores for one weight."""
    if "norm" in name:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    if quantization == MXFP4 and len(shape) == 3:
        blocks = shape[0], shape[2], shape[1] // 32
        return {
            f"{name}_blocks": _random_bytes(*blocks, 16),
            f"{name}_scales": torch.full(blocks, 120, dtype=torch.uint8),
        }
    if quantization == FP8_BLOCKS and name.endswith(("_proj.weight", "_proj_with_mqa.weight")):
        scales = torch.full([-(-size // 128) for size in shape], _WEIGHT_SIZE / 50)
        return {name: (50 * torch.randn(shape)).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    if quantization == INT4 and name.endswith("_proj.weight"):
        return {
            f"{name}_packed": _random_bytes(shape[0], shape[1] // 2).view(torch.int32),
            f"{name}_scale": torch.full([shape[0], shape[1] // 128], _WEIGHT_SIZE / 5, dtype=torch.bfloat16),
            f"{name}_shape": torch.tensor(shape, device="cpu"),
        }
    return {name: torch.empty(shape, dtype=torch.bfloat16).normal_(std=_WEIGHT_SIZE)}


def _random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a safetensors file, with a hole for each tensor on `meta`, which that library cannot do."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        offsets = end, (end := end + tensor.nbytes)
        header[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            if tensor.is_meta:
                file.seek(tensor.nbytes, 1)
            else:
                file.write(tensor.cpu().view(torch.uint8).numpy().data)
        file.truncate()
