"""Reads and checks a LoRA adapter in the folder that peft saves. It needs no torch."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import msgspec
import numpy as np
import numpy.typing as npt
import safetensors

from .adapter import Adapter, Factors, FactorType, LoraModule
from .checkpoint import convert_json, read_json
from .errors import SetupError
from .file_stamps import stamp_of

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_Value = TypeVar("_Value")
_Rank = Annotated[int, msgspec.Meta(ge=1)]


class _Config(msgspec.Struct):
    """The fields that decide each module's scale, with peft's defaults."""

    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None


_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("eva_config", "lora_dropout"),  # only training reads these
    *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules"),  # the tensors show the outcome
    *("megatron_core", "qalora_group_size"),  # these belong to options that are refused
    *("unsloth_fixed", "unsloth_load_in_4bit", "unsloth_training_method"),  # Unsloth's notes, which peft ignores
}
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": [None, "CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "nora"],  # the others change the base's weights
}
"""The options of which only some values are supported, each with those values."""
_KEY = re.compile(
    r"base_model\.model\.(.+)\.(?:lora_([AB])\.weight|lora_embedding_([AB])|(base_layer)\.weight)"
    r"|base_model\.model\.((?:.+\.)?(?:embed_tokens|lm_head))\.weight"
)
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model)\.)*")  # what a model's class puts around the layers
_TABLES = ("embed_tokens", "lm_head")
_MERGE = "Merge the adapter into its base model, and serve the result."


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data: bytearray

    def values(self) -> npt.NDArray[np.float32]:
        if self.dtype == "BF16":
            return (np.frombuffer(self.data, "<u2").astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(self.data, "<f4" if self.dtype == "F32" else "<f2").astype(np.float32, copy=False)


def read_adapter(folder: Path) -> Adapter:
    """Raises `SetupError` for a folder that is damaged, or that uses any option of peft's that is not implemented.

    Whether the adapter suits a model is for `LoraSupport.problem_with` to say.
    """
    paths = config_path, weights_path = folder / CONFIG_FILE, folder / WEIGHTS_FILE
    stamp = stamp_of(paths)
    config = _read_config(config_path)
    parts = _read_parts(weights_path)
    if stamp_of(paths) != stamp:
        raise SetupError(f"{folder} changed while it was read. Load it again once all its files are written.")
    factors = [
        _factors(weights_path, config, name, tensors)
        for name, tensors in parts.items()
        if not _is_untrained_tower(name, tensors)
    ]
    if not any(each.module.rank for each in factors):
        raise SetupError(f"{weights_path} holds no LoRA weights for a language model.")
    if len({each.module.name for each in factors}) < len(factors):
        raise SetupError(f"{weights_path} has one module under two names.")
    return Adapter.pack(factors)


def values_digest(pieces: Iterable[npt.NDArray[np.float32]]) -> str:
    """The digest of a tensor's values, which is the same in every type that holds them exactly."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(np.ascontiguousarray(piece).data)
    return digest.hexdigest()[:32]


def _read_config(path: Path) -> _Config:
    if not path.exists():
        raise SetupError(f"{path.parent} has no {CONFIG_FILE}. An adapter is a folder that peft has saved.")
    fields = {"peft_type": None} | read_json(path, dict[str, Any])
    for name, value in fields.items():
        known = name in _Config.__struct_fields__ or name in _WITHOUT_EFFECT
        # Each of peft's other options is off by default, so one that is newer than this code is refused if it is on.
        if not known and (value not in _ALLOWED[name] if name in _ALLOWED else value):
            shown = msgspec.json.encode(value).decode()[:80]
            raise SetupError(f"{path} sets {name} to {shown}, which is not supported. {_MERGE}")
    return convert_json(fields, _Config, path)


def _read_parts(path: Path) -> dict[str, dict[str, _Tensor]]:
    """The file's tensors, by module and then as "A", "B" or "base_layer"."""
    if not path.exists():
        raise SetupError(f"{path.parent} has no {WEIGHTS_FILE}. Save the adapter as safetensors; a .bin is not read.")
    try:
        tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except safetensors.SafetensorError as error:
        raise SetupError(f"{path} is damaged: {error}.") from error
    parts: dict[str, dict[str, _Tensor]] = defaultdict(dict)
    for key, fields in sorted(tensors, key=lambda each: each[0]):
        if not (found := _KEY.fullmatch(key)):
            raise SetupError(f"{path} holds {key}, which is not a LoRA's A or B. {_MERGE}")
        tensor = _Tensor(fields["dtype"], fields["shape"], fields["data"])
        if tensor.dtype not in get_args(FactorType) or len(tensor.shape) != 2 or not all(tensor.shape):
            raise SetupError(f"{path} holds {key} as {tensor.dtype} {tensor.shape}, and not as a matrix of floats.")
        if not np.isfinite(tensor.values()).all():
            raise SetupError(f"{path} has values that are not finite in {key}. Its training may have diverged.")
        parts[found[1] or found[5]][found[2] or found[3] or "base_layer"] = tensor
    return parts


def _is_untrained_tower(name: str, tensors: Mapping[str, _Tensor]) -> bool:
    """Whether a module lies outside the language model, and changes nothing.

    `all-linear`, or a bare `q_proj`, also gives a vision tower factors. Training on text leaves their B at zero.
    """
    in_language_model = _WRAPPERS.sub("", name).startswith(("layers.", *_TABLES))
    return not in_language_model and tensors.keys() == {"A", "B"} and not tensors["B"].values().any()


def _factors(path: Path, config: _Config, name: str, tensors: Mapping[str, _Tensor]) -> Factors:
    """One module's factors. peft saves both embedding tables if either is adapted, so a module may have rank 0."""
    short_name, base = _WRAPPERS.sub("", name), tensors.get("base_layer")
    base_digest = values_digest([base.values()]) if base else None
    if base and short_name not in _TABLES:
        raise SetupError(f"{path} replaces the whole weight of {name}. {_MERGE}")
    if base and len(tensors) == 1:
        rows, columns = base.shape
        shape = (rows, columns) if short_name == "lm_head" else (columns, rows)
        return Factors(LoraModule(short_name, shape, 0, 0.0, "F32", base_digest), memoryview(b""), memoryview(b""))
    if (a := tensors.get("A")) is None or (b := tensors.get("B")) is None:
        raise SetupError(f"{path} has only one of A and B for {name}.")
    rank = _by_pattern(path, config.rank_pattern, name, config.r)
    if (a.shape[0], b.shape[1], a.dtype) != (rank, rank, b.dtype):
        raise SetupError(
            f"{path} has {a.dtype} {a.shape} and {b.dtype} {b.shape} as the A and B of {name}, "
            f"which should be of one type, and of the rank {rank} that {CONFIG_FILE} gives."
        )
    scale = _by_pattern(path, config.alpha_pattern, name, config.lora_alpha)
    scale /= math.sqrt(rank) if config.use_rslora else rank
    if not math.isfinite(scale):
        raise SetupError(f"{path.with_name(CONFIG_FILE)} gives {name} a lora_alpha that is not finite.")
    dtype = msgspec.convert(a.dtype, FactorType)
    module = LoraModule(short_name, (b.shape[0], a.shape[1]), rank, scale, dtype, base_digest)
    return Factors(module, memoryview(a.data), memoryview(b.data))


def _by_pattern(path: Path, patterns: Mapping[str, _Value] | None, name: str, default: _Value) -> _Value:
    """The value of the first pattern that matches the name, or all of it that follows a dot."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", name):
                return value
        except re.error as error:
            raise SetupError(f"{path.with_name(CONFIG_FILE)} has the bad pattern {pattern!r}: {error}.") from error
    return default
