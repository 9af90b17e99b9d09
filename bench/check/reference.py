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
from ...worker.models.formats.rounding import ROUNDINGS
from ...worker.models.hf_config import HFConfig, one_line
from ...worker.ops.dtypes import type_name
from ...worker.ops.plain.linear import round_to_fp8

# The modules whose outputs are cached, in every native family. Only the native path can have a separate KV type.
_KV_MODULES = ("k_proj", "v_proj", "kv_a_proj_with_mqa")
_QUANTIZERS = {each.dtype: each for each in ROUNDINGS.values()}


class Rounding(NamedTuple):
    """The types to which an engine rounds."""

    weights: torch.dtype = torch.float32  # int8 and FP8 are those of `--quantize`
    activations: torch.dtype = torch.float32
    kv: torch.dtype = torch.float32
    fp8_inputs: bool = False  # of the linear layers, by token

    def __str__(self) -> str:
        weights, activations, kv = map(type_name, self[:3])
        inputs = " that are rounded to FP8 for products" if self.fp8_inputs else ""
        return f"{weights} weights, {activations} activations{inputs}, {kv} KV"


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
                if rounding.fp8_inputs and (isinstance(layer, torch.nn.Linear) or name.endswith(".experts")):
                    hooks.enter_context(layer.register_forward_pre_hook(_round_input))
            yield


class _Weights(torch.nn.Module):
    """A parametrization that rounds each stored weight, as `rounding` says, whenever it is used."""

    rounding = Rounding()

    def forward(self, weight: Tensor) -> Tensor:
        if weight.dim() < 2:
            return _round(weight, self.rounding.activations)
        if (quantize := _QUANTIZERS.get(self.rounding.weights)) is None:
            return _round(weight, self.rounding.weights)
        rows = weight.flatten(0, -2)  # experts come stacked
        return quantize(rows, rows.device).dequantize(torch.arange(len(rows))).view(weight.shape)


def _round_input(module: torch.nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *others = inputs
    return round_to_fp8(x.flatten(0, -2), x.shape[-1]).view(x.shape), *others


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
