"""Reads vLLM's `--speculative-config`. Each of its keys is translated, ignored with a notice, or refused."""

import re
from typing import Any

from ...protocol.errors import SetupError
from .values import Value, json_object

_FLAG = "--speculative-config"
_NGRAM = ("ngram", "ngram_gpu", "[ngram]")
_IMPLEMENTED = (*_NGRAM, "draft_model")
_HEAD_NAME = re.compile(r"eagle|medusa|dflash|speculator|\bmtp\b", re.IGNORECASE)
"""Matches the name of a draft head, which reads the target's hidden states and cannot run as a model by itself."""

_ROUNDINGS = ("int8", "fp8")
STORED_FORMATS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16", "compressed-tensors", "mxfp4")

_TRANSLATED = ("method", "model", "num_speculative_tokens", "revision", "quantization")
_IGNORED = {
    key: text
    for keys, text in {
        "prompt_lookup_min prompt_lookup_max": "An n-gram is followed for as long as it matches.",
        "disable_by_batch_size num_speculative_tokens_per_batch_size": "Drafting stops by itself when it does not pay.",
        "draft_tensor_parallel_size": "A worker's first rank holds all of the draft model.",
        "max_model_len": "The draft model drafts as far as its own context and its KV cache reach.",
        "speculative_token_tree parallel_drafting": "Drafts are one chain, made a token at a time.",
        "draft_sample_method disable_logprobs": "Tokens and logprobs are always those of plain decoding.",
        "code_revision": "No code from a model is run.",
        "enforce_eager disable_padded_drafter_batch use_local_argmax_reduction attention_backend moe_backend "
        "kv_cache_dtype draft_load_config": "The draft model runs as the served model does.",
    }.items()
    for key in keys.split()
}


def own_flags(value: Value) -> dict[str, Value]:
    """Tokenyard's flags for a value of `--speculative-config`."""
    config = _read(value)
    if (method := _method(config)) not in _IMPLEMENTED:
        return {"--draft-ngrams": "true"}  # its count of tokens was chosen for the other method
    flags: dict[str, Value] = {}
    if method in _NGRAM or "num_speculative_tokens" in config:
        if not (drafts := str(config.get("num_speculative_tokens"))).isdecimal():
            raise SetupError(f"{_FLAG} needs a whole number as its num_speculative_tokens.")
        flags["--speculate"] = drafts
    return flags if method in _NGRAM else flags | _model_flags(config)


def notices(value: Value) -> list[str]:
    """A line for each part of the value that has no effect."""
    config = _read(value)
    if (method := _method(config)) not in _IMPLEMENTED:
        return [f"Ignoring vLLM's {_FLAG}. The method {method!r} is not implemented, so drafts come from n-grams."]
    texts = dict(_IGNORED)
    if method in _NGRAM:
        unused = ["revision", "quantization"] + ["model"] * (config.get("model") not in _NGRAM)
        texts |= dict.fromkeys(unused, "N-grams need no model.")
    elif config.get("quantization") in STORED_FORMATS:
        texts["quantization"] = "A checkpoint's format is read from its config."
    return [f"Ignoring vLLM's {_FLAG}.{key}. {texts[key]}" for key in config if key in texts]


def _read(value: Value) -> dict[str, Any]:
    """The keys that are set. Those of a method that is not implemented are not checked."""
    config = {key: each for key, each in json_object(_FLAG, value).items() if each is not None}
    for key in ("method", "model"):
        if not isinstance(text := config.get(key, key), str) or not text:
            raise SetupError(f"{_FLAG} has {text!r} as its {key}. Give a name.")
    if _method(config) in _IMPLEMENTED:
        for key in config:
            if key not in _TRANSLATED and key not in _IGNORED:
                raise SetupError(f"vLLM's {_FLAG}.{key} is not supported. The keys are {', '.join(_TRANSLATED)}.")
    return config


def _method(config: dict[str, Any]) -> str:
    """The method that is named or, as in vLLM, the one that the model's name implies."""
    if "method" in config:
        return str(config["method"])
    if "model" not in config:
        raise SetupError(f"{_FLAG} needs a model to draft with, or a method such as ngram.")
    if (model := str(config["model"])) in _NGRAM:
        return model
    head = _HEAD_NAME.search(model.rstrip("/").rpartition("/")[2])
    return head[0].lower() if head else "draft_model"


def _model_flags(config: dict[str, Any]) -> dict[str, Value]:
    if "model" not in config:
        raise SetupError(f"{_FLAG} has the method draft_model, and no model. Give a name on the Hub, or a folder.")
    flags: dict[str, Value] = {"--draft-model": config["model"]}
    if "revision" in config:
        flags["--draft-revision"] = str(config["revision"])
    if (quantization := config.get("quantization")) in _ROUNDINGS:
        flags["--draft-quantize"] = str(quantization)
    elif quantization not in (None, *STORED_FORMATS):
        raise SetupError(f"vLLM's {_FLAG}.quantization {quantization} is not supported. Use int8 or fp8.")
    return flags
