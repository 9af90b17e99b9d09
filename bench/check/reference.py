"""transformers' own model of a checkpoint, in float32 on the CPU: what an engine's logprobs are compared with."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils import parametrize

from ...protocol.errors import SetupError
from ...worker.machine import available_bytes, format_bytes, usable_cores
from ...worker.models.checkpoint import Checkpoint
from ...worker.models.hf_config import HFConfig, one_line
from ...worker.ops.quantization import quantize

_KV_MODULES = ("k_proj", "v_proj")  # in every family of the native path, which alone has a KV type of its own


class Rounding(NamedTuple):
    """The types to which an engine rounds."""

    weights: torch.dtype = torch.float32  # int8 is that of `--quantize int8`
    activations: torch.dtype = torch.float32
    kv: torch.dtype = torch.float32

    def __str__(self) -> str:
        weights, activations, kv = (str(dtype).removeprefix("torch.") for dtype in self)
        return f"{weights} weights, {activations} activations, {kv} KV"


class Reference:
    """Gives exact logprobs. Weights that would not fit in float32 stay as stored, and are widened as they are used."""

    def __init__(self, folder: Path, config: HFConfig) -> None:
        os.environ["USE_HUB_KERNELS"] = "NO"  # or some modules would download kernels and run them
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        checkpoint, free_bytes = Checkpoint(folder), available_bytes()
        dtype = torch.float32 if 2 * 4 * checkpoint.parameters < free_bytes else checkpoint.dtype
        is_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
        if (needed := checkpoint.parameters * dtype.itemsize) > free_bytes:
            raise SetupError(
                f"transformers needs {format_bytes(needed)} of the host's memory for the comparison, and "
                f"{format_bytes(free_bytes)} is free."
            )
        try:
            self._module = auto_class.from_pretrained(
                folder, config=config, dtype=dtype, use_safetensors=True, local_files_only=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(f"transformers cannot load {folder} to compare with: {one_line(error)}") from error
        self._weights = _Weights()
        self._layers = dict(self._module.named_modules())
        for layer in self._layers.values():
            for name, _ in list(layer.named_parameters(recurse=False)):
                parametrize.register_parametrization(layer, name, self._weights, unsafe=True)

    @torch.inference_mode()
    def logprobs(self, tokens: list[int], rounding: Rounding) -> Tensor:
        """The distribution after each token: [tokens, vocab_size].

        The weights and each module's result are rounded as `rounding` says, which shows what that does to this model.
        """
        with self._rounded(rounding), _all_cores():
            logits: Tensor = self._module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        return logits.float().log_softmax(-1)

    @contextlib.contextmanager
    def _rounded(self, rounding: Rounding) -> Iterator[None]:
        self._weights.rounding = rounding
        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                dtype = rounding.kv if name.endswith(_KV_MODULES) else rounding.activations
                hooks.enter_context(layer.register_forward_hook(partial(_round_result, dtype)))
            yield


class _Weights(torch.nn.Module):
    """Stands between each stored weight and its use."""

    rounding = Rounding()

    def forward(self, weight: Tensor) -> Tensor:
        if weight.dim() < 2:
            return _round(weight, self.rounding.activations)
        if self.rounding.weights != torch.int8:
            return _round(weight, self.rounding.weights)
        levels, scales = quantize(weight)
        return (levels * scales.float()[..., None]).flatten(1)[:, : weight.shape[1]]


def _round_result(dtype: torch.dtype, module: torch.nn.Module, inputs: Any, result: Any) -> Any:
    return _round(result, dtype) if isinstance(result, Tensor) and result.is_floating_point() else result


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest numbers that `dtype` has, in float32. They stay finite, so an overflow never counts as rounding."""
    if dtype in (x.dtype, torch.float32):
        return x.float()
    return x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()


@contextlib.contextmanager
def _all_cores() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(usable_cores())  # an engine on the CPU leaves torch one
    try:
        yield
    finally:
        torch.set_num_threads(threads)
