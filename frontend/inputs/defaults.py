"""A checkpoint's generation config: the values for what a request leaves unset."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ...protocol.checkpoint import convert_json, read_json
from ..core.ranges import BAN, Count, Penalty, RepetitionPenalty, Share, StopString, StopStrings, Temperature, TopK

TokenIds: TypeAlias = int | list[int] | None

_FILE = "generation_config.json"
_OVERRIDE_FLAG = "--override-generation-config"

_UNSUPPORTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": 20,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
"""Keys that change what transformers generates but are not applied here, each with the value that has no effect."""


class Defaults(Struct, frozen=True, omit_defaults=True):
    """A checkpoint's default values, under the names of the request's fields."""

    sampling: dict[str, Any] = {}  # only those fields of `Sampling` that the checkpoint sets
    logit_bias: dict[int, float] = {}
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: list[str] = []
    max_tokens_limit: int | None = None  # no request gets more

    def max_tokens_for(self, asked: int | None) -> int | None:
        """The most tokens that a request may generate, given its own `max_tokens`."""
        if asked is None:
            return self.max_tokens
        return min(asked, self.max_tokens_limit or asked)

    def __str__(self) -> str:
        fields = msgspec.to_builtins(self)
        fields = fields.pop("sampling", {}) | fields
        return ", ".join(f"{name} {json.dumps(value)}" for name, value in fields.items())


class GenerationConfig(Struct, frozen=True):
    """What was read from a checkpoint's generation config."""

    origin: str  # the file and the flag that it came from, for the log
    defaults: Defaults
    eos_tokens: list[int]
    unsupported: list[str]  # its keys that are meant to change the output, but are not applied


class _Sampling(Struct, omit_defaults=True):
    """The keys of a generation config that are also fields of `Sampling`."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class _EndTokens(Struct):
    eos_token_id: TokenIds = None


class _Keys(_EndTokens):
    """The other supported keys of a generation config."""

    do_sample: bool | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_new_tokens: Count | None = None
    stop_strings: StopString | StopStrings | None = None
    suppress_tokens: list[int] | None = None
    bad_words_ids: list[list[int]] | None = None
    sequence_bias: list[tuple[list[int], float]] | None = None


def listed_ids(ids: TokenIds) -> list[int]:
    """Normalizes a config's value that may be one token id, a list of them or null."""
    return [ids] if isinstance(ids, int) else ids or []


def read_generation_config(
    folder: Path, source: str = "auto", overrides: Mapping[str, Any] | None = None
) -> GenerationConfig:
    """Reads a model's generation config, as `--generation-config` (the `source`) and its overrides have it.

    The model's own is `generation_config.json` or, as in transformers, `config.json` if there is no such file. Its
    end-of-sequence tokens hold whatever the source. As in vLLM, a `max_new_tokens` that does not come from the model is
    also a limit.
    """
    own = folder / (_FILE if (folder / _FILE).exists() else "config.json")
    fields, origins, overrides = dict[str, Any](), [], overrides or {}
    if source != "vllm":
        path = own if source == "auto" else Path(source).expanduser() / _FILE
        fields = _checked(read_json(path, dict[str, Any]), path)
        origins.append(f"its {path.name}" if path == own else str(path))
    if overrides:
        if "temperature" in overrides:
            fields.pop("do_sample", None)  # or a false one would keep the temperature at 0
        fields |= _checked(overrides, _OVERRIDE_FLAG)
        origins.append(_OVERRIDE_FLAG)
    defaults, unsupported = _defaults(fields)
    if source != "auto" or "max_new_tokens" in overrides:
        defaults = replace(defaults, max_tokens_limit=defaults.max_tokens)
    known = {*_UNSUPPORTED, *_Keys.__struct_fields__, *_Sampling.__struct_fields__}
    return GenerationConfig(
        " and ".join(origins),
        defaults,
        listed_ids(read_json(own, _EndTokens).eos_token_id) + listed_ids(fields.get("eos_token_id")),
        unsupported + [key for key in overrides if key not in known],
    )


def _checked(fields: Mapping[str, Any], origin: Path | str) -> dict[str, Any]:
    """Refuses a value that a request could not have."""
    convert_json(fields, _Keys, origin)
    convert_json(fields, _Sampling, origin)
    return dict(fields)


def _defaults(fields: Mapping[str, Any]) -> tuple[Defaults, list[str]]:
    """The defaults in a checked generation config, and its keys that are unsupported."""
    keys, sampling = msgspec.convert(fields, _Keys), msgspec.to_builtins(msgspec.convert(fields, _Sampling))
    fields = dict(fields)
    if keys.do_sample is False:
        sampling["temperature"] = 0.0
    # A request can bias single tokens only. Longer sequences stay in `fields`, and so count as unsupported.
    biased, banned = keys.sequence_bias or [], keys.bad_words_ids or []
    fields["sequence_bias"] = [ids for ids, _ in biased if len(ids) > 1]
    fields["bad_words_ids"] = [ids for ids in banned if len(ids) > 1]
    logit_bias = {ids[0]: min(max(bias, -BAN), BAN) for ids, bias in biased if len(ids) == 1}
    eos_tokens = listed_ids(keys.eos_token_id)
    logit_bias |= {ids[0]: -BAN for ids in banned if len(ids) == 1 and ids[0] not in eos_tokens}
    logit_bias |= dict.fromkeys(keys.suppress_tokens or (), -BAN)
    stop = [keys.stop_strings] if isinstance(keys.stop_strings, str) else keys.stop_strings or []
    defaults = Defaults(sampling, logit_bias, keys.max_new_tokens, keys.min_new_tokens or 0, list(filter(None, stop)))
    return defaults, [key for key, neutral in _UNSUPPORTED.items() if fields.get(key) not in (None, neutral)]
