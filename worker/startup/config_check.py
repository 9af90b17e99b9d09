"""Refuses a model that cannot be served as the settings ask, from its config alone.

Workers do so as they start. A launcher does so before it downloads weights, in a child process, since this needs torch.
"""

from pathlib import Path

import msgspec

from ...protocol.errors import SetupError
from ...protocol.tasks import Task, read_task
from ..hf_overrides import config_origin
from ..models.config import model_config
from ..models.float16 import overflows_float16
from ..models.formats.base import CheckpointFormat
from ..models.formats.registry import read_format
from ..models.hf_config import HFConfig, read_hf_config
from ..models.registry import check_sizes, unsupported_reason
from ..models.tensor_parallel import TPGroup
from ..settings import EngineSettings
from .draft_source import check_pair, draft_settings, naming_the_draft_model
from .transformers_loading import check_generates

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_encoded(engines_json: str) -> None:
    """Checks each of a list of `EngineSettings`. Their folders need not have any weights."""
    for settings in msgspec.json.decode(engines_json, type=list[EngineSettings]):
        if (task := read_task(Path(settings.folder))) == "generate":
            check_generator(settings, settings.tensor_parallel)
        else:
            check_pooler(settings, task)


def check_generator(settings: EngineSettings, ranks: int) -> HFConfig:
    """Checks a model that generates, and its draft model if it has one. Returns the config that it has read."""
    folder, overrides = Path(settings.folder), settings.hf_overrides
    checkpoint_format, hf_config = read_format(folder, overrides), read_hf_config(folder, overrides)
    reason = unsupported_reason(hf_config)
    _check_dtype(settings, hf_config, is_native=not reason)
    if reason:
        flags = {"--tensor-parallel": ranks > 1, "--speculate": bool(settings.speculate)} | _native_flags(settings)
        path = f"A model with {reason} takes the transformers path"
        if checkpoint_format:
            raise SetupError(
                f"{path}, which reads no quantised checkpoint. Use one that is not in {checkpoint_format.quant_method}."
            )
        if flag := next(filter(flags.get, flags), None):
            raise SetupError(f"{path}, which has no {flag}.")
        check_generates(folder, hf_config)
        return hf_config
    config = model_config(hf_config, config_origin(folder, overrides))
    for layer in config.by_layer or [config]:
        TPGroup(tp_size=ranks).attention_shape(layer.heads, layer.kv_heads, layer.head_size)
    check_sizes(hf_config, TPGroup(tp_size=ranks))
    if checkpoint_format:
        _check_format(settings, hf_config, checkpoint_format)
    if settings.draft_folder:
        with naming_the_draft_model():
            check_pair(folder, Path(settings.draft_folder))
            check_generator(draft_settings(settings), ranks=1)
    return hf_config


def check_pooler(settings: EngineSettings, task: Task) -> None:
    """Checks an embedder or a reranker."""
    folder, flags = Path(settings.folder), _native_flags(settings)
    if flag := next(filter(flags.get, flags), None):
        raise SetupError(f"{flag} is for models that generate text, and {folder} is one to {task}.")
    if checkpoint_format := read_format(folder, settings.hf_overrides):
        raise SetupError(
            f"{folder} is a model to {task}, and only those that generate text may be quantised. Use a checkpoint that "
            f"is not in {checkpoint_format.quant_method}."
        )
    _check_dtype(settings, read_hf_config(folder, settings.hf_overrides), is_native=False)


def _check_dtype(settings: EngineSettings, hf_config: HFConfig, is_native: bool) -> None:
    """Refuses float16 activations for a model that overflows them. The CPU's kernels have only weights in that type."""
    is_widened = is_native and settings.device == "cpu" and settings.kernels != "torch"
    if settings.dtype == "float16" and not is_widened and overflows_float16(hf_config):
        raise SetupError(
            f"The activations of the model_type {hf_config.model_type!r} overflow float16, which would make its "
            "answers nonsense. Leave out --dtype float16."
        )


def _native_flags(settings: EngineSettings) -> dict[str, bool]:
    """Whether each of some flags that need the native path is set."""
    return {
        "--quantize": settings.quantize != "none",
        "--kv-cache-dtype": settings.kv_cache_dtype != "auto",
        "--reproducible": settings.reproducible,
        "--enable-lora": settings.adapter_store is not None,
        "--draft-model": settings.draft_folder is not None,
    }


def _check_format(settings: EngineSettings, hf_config: HFConfig, stored: CheckpointFormat) -> None:
    """Refuses a format that cannot go with this family, or with these flags."""
    method, text = stored.quant_method, hf_config.get_text_config(decoder=True)
    subject = f"{config_origin(Path(settings.folder), settings.hf_overrides)} describes a checkpoint in {method}"
    if settings.quantize not in ("none", method):
        raise SetupError(f"{subject}, which is quantised already. Leave out --quantize {settings.quantize}.")
    if (method == "mxfp4") != (text.model_type == "gpt_oss"):
        raise SetupError(
            f"{subject} of the model_type {text.model_type!r}. mxfp4 is read only for gpt_oss, and gpt_oss only in "
            "mxfp4 or unquantised."
        )
    if stored.reorders_inputs and any(getattr(text, key, None) for key in _EXPERT_KEYS):
        raise SetupError(f"{subject} with act-order, which is not supported in experts. Use one without it.")
