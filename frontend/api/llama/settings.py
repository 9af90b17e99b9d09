"""The sampling settings of a request in llama.cpp's dialect, with its names and defaults. A response repeats them."""

from typing import Annotated, Any, Self, TypeAlias

import msgspec
from msgspec import Meta, Struct

from ....protocol.generation import MAX_TOP_LOGPROBS, Sampling
from ...core.errors import InvalidRequest
from ...core.ranges import BAN, MAX_BIASES, Penalty, RepetitionPenalty, Seed, Share, StopStrings, TopK
from ...inputs.defaults import Defaults
from ...text.tokenizer import Tokenizer

RANDOM_SEEDS = (-1, 2**32 - 1)

_Bias: TypeAlias = Annotated[float, Meta(ge=-BAN, le=BAN)] | bool
_Word: TypeAlias = Annotated[str, Meta(max_length=256)]
_BiasPairs: TypeAlias = Annotated[list[tuple[int | _Word, _Bias]], Meta(max_length=MAX_BIASES)]

NEUTRAL: dict[str, Any] = {
    "dynatemp_range": 0.0,
    "top_n_sigma": -1.0,
    "xtc_probability": 0.0,
    "typical_p": 1.0,
    "dry_multiplier": 0.0,
    "mirostat": 0,
    "adaptive_target": -1.0,
    "grammar_lazy": False,
    "lora": [],
}
"""llama.cpp's settings that this server does not support, each with the one value that turns it off."""

_NO_EFFECT: dict[str, Any] = {
    "dynatemp_exponent": 1.0,
    "xtc_threshold": 0.1,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "dry_penalty_last_n": 0,
    "dry_sequence_breakers": [],
    "mirostat_tau": 5.0,
    "mirostat_eta": 0.1,
    "adaptive_decay": 0.9,
    "n_keep": 0,
    "n_discard": 0,
    "min_keep": 0,
    "grammar_triggers": [],
    "preserved_tokens": [],
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
    "speculative.types": "none",
    "backend_sampling": False,
}
"""Settings that have no effect here. Responses report them all the same, since typed clients expect them."""


_SAMPLING: dict[str, tuple[str, float]] = {
    "temperature": ("temperature", 0.8),
    "top_k": ("top_k", 40),
    "top_p": ("top_p", 0.95),
    "min_p": ("min_p", 0.05),
    "repeat_penalty": ("repetition_penalty", 1.0),
    "presence_penalty": ("presence_penalty", 0.0),
    "frequency_penalty": ("frequency_penalty", 0.0),
}
"""For each setting, its name in `Sampling`, and llama.cpp's default, which holds unless the model has its own."""


class Settings(Struct, frozen=True, kw_only=True):
    seed: Seed = -1
    temperature: Annotated[float, Meta(le=100)] | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: RepetitionPenalty | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1)] = -1
    """0 turns the penalties off. With any other value they count all tokens, and not only the last ones."""
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    samplers: Annotated[list[_Word], Meta(max_length=32)] = msgspec.field(
        default_factory=lambda: ["penalties", "temperature", "top_k", "top_p", "min_p"]
    )
    """A sampler that is not listed is off. The order is always penalties, temperature, `top_k`, `top_p`, `min_p`."""
    logit_bias: _BiasPairs | Annotated[dict[_Word, _Bias], Meta(max_length=MAX_BIASES)] = []
    """By token id or by text. False bans a token."""
    n_predict: Annotated[int, Meta(ge=-1)] | None = None
    """The default, like -1, is the model's own limit, or else none. 0 only fills the cache, where llama.cpp gives one
    token."""
    max_tokens: Annotated[int, Meta(ge=-1)] = -1
    stop: StopStrings | None = None
    ignore_eos: bool = False
    grammar: str = ""
    stream: bool = False
    n_probs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    post_sampling_probs: bool = False
    timings_per_token: bool = False

    @property
    def limit(self) -> int:
        """The most tokens to generate, or -1 for no limit."""
        return self.max_tokens if self.n_predict is None else self.n_predict

    def with_defaults(self, defaults: Defaults) -> Self:
        """A copy with the model's or llama.cpp's default in each unset field. Call `sampling` and `described` on it."""
        unset = {
            name: defaults.sampling.get(own_name, value)
            for name, (own_name, value) in _SAMPLING.items()
            if getattr(self, name) is None
        }
        limit = defaults.max_tokens if self.limit < 0 and defaults.max_tokens else self.limit
        stop = defaults.stop if self.stop is None else self.stop
        return msgspec.structs.replace(self, **unset, n_predict=limit, stop=stop)

    def sampling(self, tokenizer: Tokenizer) -> Sampling:
        """Converts the settings to a `Sampling`. A sampler that `samplers` does not list is off."""
        stages: dict[str, dict[str, Any]] = {
            "temperature": {"temperature": max(self.temperature or 0.0, 0.0)},
            "top_k": {"top_k": self.top_k},
            "top_p": {"top_p": self.top_p},
            "min_p": {"min_p": self.min_p},
        }
        if self.repeat_last_n:
            stages["penalties"] = {
                "repetition_penalty": self.repeat_penalty,
                "presence_penalty": self.presence_penalty,
                "frequency_penalty": self.frequency_penalty,
            }
        fields = {name: value for stage in stages if stage in self.samplers for name, value in stages[stage].items()}
        return Sampling(logit_bias=self._biases(tokenizer), **fields)

    def described(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """The settings as a response reports them."""
        own = {name: getattr(self, name) for name in Settings.__struct_fields__}
        biases = [{"token": token, "bias": bias} for token, bias in self._biases(tokenizer).items()]
        return own | {"n_predict": self.limit, "max_tokens": self.limit, "logit_bias": biases} | NEUTRAL | _NO_EFFECT

    def _biases(self, tokenizer: Tokenizer) -> dict[int, float]:
        """`logit_bias` by token id. A string key biases each of its tokens, and a value of `false` bans them."""
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(key) if key.isdecimal() and len(key) < 20 else key, bias) for key, bias in pairs.items()]
        if any(bias is True for _, bias in pairs):
            raise InvalidRequest("`logit_bias` takes a number for each token, or false to ban it.", "logit_bias")
        return {
            token: -BAN if bias is False else bias
            for key, bias in pairs
            for token in (tokenizer.encode_plain(key, continuing=True) if isinstance(key, str) else [key])
        }
