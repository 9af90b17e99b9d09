"""The bodies of `/completion` and `/infill`."""

import itertools
import secrets
from collections.abc import Iterable
from typing import Annotated, Self, TypeAlias, cast

from msgspec import Meta, field

from ...asgi.bodies import decode_body
from ...core.errors import InvalidRequest, NotImplementedByModel
from ...core.prompts import MAX_CHOICES, check_chars, check_choices
from ...core.ranges import MAX_N, CacheSalt, Count, Priority
from ...core.tools import Schema
from ...inputs.model import Model, Skill
from ...inputs.request import PromptInput, Request
from ...structured.grammar.constraint import Constraint, Grammar, JsonSchema
from ...text.infill import FimPrompt, Snippet
from ...text.lines import LineLimits
from ...text.tokenizer import Tokenizer
from .settings import NEUTRAL, RANDOM_SEEDS, Settings
from .writer import NativeWriter

MAX_STRINGS = 4 * MAX_CHOICES

Mixed: TypeAlias = list[int | str]
"""One prompt as a list of token ids and strings."""
_Choices: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_N)]


def check_texts(parts: Iterable[int | str], field: str) -> None:
    """Limits the number and total length of the strings among `parts`, since each costs a call to the tokenizer."""
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) > MAX_STRINGS:
        raise InvalidRequest(f"`{field}` has {len(texts)} strings; the limit is {MAX_STRINGS}.", field)
    check_chars(sum(map(len, texts)), field)


def tokenize(parts: Mixed, tokenizer: Tokenizer, add_special: bool, parse_special: bool = True) -> list[int]:
    """Tokenizes the strings in `parts` and keeps the ids. Only a prompt that starts with text is given a BOS."""
    encode = tokenizer.encode if parse_special else tokenizer.encode_plain
    tokens = [token for part in parts for token in (encode(part) if isinstance(part, str) else [part])]
    return tokenizer.missing_bos(tokens) + tokens if add_special and parts and isinstance(parts[0], str) else tokens


class NativeRequest(Settings, frozen=True, kw_only=True):
    """The base of the bodies of `/completion` and `/infill`."""

    model: str | None = None
    n_cmpl: _Choices | None = None
    """The same as `n`. Several choices come as an array."""
    n: _Choices = 1
    cache_prompt: bool = True
    cache_salt: CacheSalt = ""
    priority: Priority = 0
    add_special_tokens: bool = True
    return_tokens: bool = False
    json_schema: Schema | None = None
    response_fields: Annotated[list[str], Meta(max_length=256)] = field(default_factory=list)
    n_indent: Count = 0
    """Stops at a line that is indented less than this."""
    t_max_predict_ms: float = 0
    """Stops at the end of a line, this long after the first token."""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        return decode_body(raw, cls, {name: [value] for name, value in NEUTRAL.items()})

    def writer(self, model: Model, fingerprint: str) -> NativeWriter:
        return NativeWriter(model, self.with_defaults(model.defaults), self.return_tokens, self.response_fields)

    def _request(self, model: Model, prompts: list[PromptInput], prompt_field: str) -> Request:
        lines = LineLimits(self.n_indent, self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None)
        return Request(
            prompts=prompts,
            prompt_field=prompt_field,
            sampling=self.with_defaults(model.defaults).sampling(model.tokenizer),
            add_special_tokens=self.add_special_tokens,
            seed=None if self.seed in RANDOM_SEEDS else self.seed,
            n=self.n_cmpl or self.n,
            max_tokens=None if self.limit < 0 else self.limit,
            ignore_eos=self.ignore_eos,
            stop_strings=self.stop and list(filter(None, self.stop)),
            lines=None if lines == LineLimits() else lines,
            logprobs=self.n_probs or None,
            after_sampling=self.post_sampling_probs,
            report_tokens=True,
            cache_salt=self.cache_salt if self.cache_prompt else secrets.token_hex(16),
            constraint=self._constraint(),
        )

    def _constraint(self) -> Constraint | None:
        if self.json_schema is None:
            return Grammar("grammar", self.grammar) if self.grammar else None
        if self.grammar:
            raise InvalidRequest("Give either `json_schema` or `grammar`, not both.", "json_schema")
        return JsonSchema("json_schema", self.json_schema)


class NativeCompletionRequest(NativeRequest, frozen=True, kw_only=True):
    prompt: str | Annotated[list[str | int | Mixed], Meta(min_length=1)]
    """Text, token ids, a mix of them, or a list of prompts."""

    @property
    def skill(self) -> Skill:
        return "generate"

    def request(self, model: Model) -> Request:
        given = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        kinds = set(map(type, given))
        if {int, list} <= kinds:
            raise InvalidRequest("`prompt` mixes token ids with lists. Put each prompt in a list of its own.", "prompt")
        check_choices(1 if int in kinds else len(given), self.n_cmpl or self.n)
        several = [cast(Mixed, given)] if int in kinds else [e if isinstance(e, list) else [e] for e in given]
        check_texts(itertools.chain.from_iterable(several), "prompt")
        prompts: list[PromptInput] = [tokenize(parts, model.tokenizer, self.add_special_tokens) for parts in several]
        return self._request(model, prompts, "prompt")


class InfillRequest(NativeRequest, frozen=True, kw_only=True):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Annotated[list[Snippet], Meta(max_length=1024)] = field(default_factory=list)
    prompt: str = ""
    """The current line, up to the cursor."""

    @property
    def skill(self) -> Skill:
        return "infill"

    def request(self, model: Model) -> Request:
        if model.infiller is None:
            raise NotImplementedByModel(model.lack_of_infill, "model")
        fim = FimPrompt(self.input_prefix + self.prompt, self.input_suffix, self.input_extra, trim=True)
        return self._request(model, [fim], "input_prefix")
