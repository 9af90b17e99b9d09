"""Writes a copy of a dense model with 4-bit weights, in compressed-tensors' W4A16 format, to measure speed with.

Each weight is rounded to the nearest level, with no calibration, so a published quantisation gives better answers.
"""

import json
import shutil
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..deploy.planning.download import find_model
from ..protocol.errors import SetupError
from ..worker.hf_overrides import read_fields
from ..worker.models.checkpoint import Checkpoint
from ..worker.models.weight_paths import weight_files
from ..worker.ops.quantization import GROUP
from .random_models import int4_config
from .script import run_script


def save_int4_model(source: Path, target: Path, group_size: int) -> None:
    """Writes the copy in `target`. As in published checkpoints, the embedding and the output layer keep their type."""
    Checkpoint(source).check_quantization(None)
    if target.exists():
        raise SetupError(f"{target} exists. Name a new folder.")
    tensors: dict[str, Tensor] = {}
    for path in weight_files(source):
        for name, tensor in load_file(path).items():
            tensors |= _packed(name, tensor, group_size) if name.endswith("_proj.weight") else {name: tensor}
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    fields = read_fields(source) | {"quantization_config": int4_config(group_size)}
    (target / "config.json").write_text(json.dumps(fields, indent=2))


def _packed(name: str, weight: Tensor, group_size: int) -> dict[str, Tensor]:
    if weight.shape[1] % group_size or group_size % GROUP:
        raise SetupError(f"{name} has {weight.shape[1]} inputs. --group-size has to divide that, in steps of {GROUP}.")
    groups = weight.float().view(len(weight), -1, group_size)
    scales = (groups.abs().amax(2) / 7.5).to(weight.dtype).clamp_(min=torch.finfo(weight.dtype).tiny)
    levels = ((groups / scales[:, :, None]).round_().clamp_(-8, 7) + 8).byte().flatten(1)
    return {
        f"{name}_packed": (levels[:, 0::2] | levels[:, 1::2] << 4).view(torch.int32),
        f"{name}_scale": scales,
        f"{name}_shape": torch.tensor(weight.shape),
    }


def main(
    model: Annotated[str, typer.Argument(help="A name on the Hub, or a folder.")],
    folder: Annotated[Path, typer.Argument(help="Where to write the copy.")],
    group_size: Annotated[int, typer.Option(help="The inputs that share a scale.", min=GROUP)] = 64,
) -> None:
    save_int4_model(find_model(model, None, weights=True), folder, group_size)


if __name__ == "__main__":
    run_script(main)
