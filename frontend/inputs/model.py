"""Loads what a frontend needs from a model's folder: the tokenizer, templates and configs, but not the weights."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ...protocol.adapter_list import ServedAdapter
from ...protocol.checkpoint import read_json
from ...protocol.generation import Sampling
from ...protocol.image_layouts import ImageLayout, read_layout
from ...protocol.tasks import Task, read_task
from ...protocol.tokenizer import read_tokenizer
from ..settings import ModelSettings
from ..structured.parsing.formats import ReasoningFormat, ToolCallFormats
from ..structured.parsing.selection import ModelHints, choose_call_formats, choose_reasoning_format
from ..text.blocklist import Blocklist
from ..text.chat_template import ChatTemplate
from ..text.control import ControlTokens
from ..text.infill import FAMILIES, Infiller
from ..text.template_files import read_templates
from ..text.tokenizer import Tokenizer
from ..text.turn_end import missing_turn_end
from .defaults import Defaults, GenerationConfig, TokenIds, listed_ids, read_generation_config
from .pipeline import Pipeline, read_pipeline

log = logging.getLogger(__name__)

Skill: TypeAlias = Task | Literal["chat", "infill", "vision"]
"""A kind of request that a model can serve. `/v1/models` lists them as `skills`."""


@dataclass(frozen=True)
class Model:
    """A model that generates text, as the frontend knows it."""

    name: str
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by role, such as `bos_token`
    chat_template: ChatTemplate | None
    defaults: Defaults
    eos_tokens: frozenset[int]
    call_formats: ToolCallFormats | None  # None leaves calls in the content, unless a grammar has made them
    reasoning_format: ReasoningFormat | None
    blocklist: Blocklist | None
    infiller: Infiller | None
    tool_template: ChatTemplate | None = None  # some checkpoints have a second template, for requests with tools
    turn_ends: frozenset[int] = frozenset()  # tokens that end a chat's answer, besides the `eos_tokens`
    template_variables: dict[str, Any] = field(default_factory=dict)  # for those that a request leaves unset
    aliases: tuple[str, ...] = ()
    image_layout: ImageLayout | None = None  # None if it takes no images
    takes_adapters: bool = False
    adapter: ServedAdapter | None = None  # if set, this is `base` served under the adapter's name
    base: "Model | None" = None
    # Each model has its own cache, since a global one would keep every tokenizer that a reload has replaced.
    control_tokens: Callable[[Tokenizer, str], ControlTokens] = field(
        default_factory=lambda: functools.cache(ControlTokens), compare=False
    )

    def with_adapter(self, adapter: ServedAdapter) -> "Model":
        """The model that a request gets by naming the adapter. It shares this one's tokenizer and templates."""
        return replace(self, name=adapter.name, aliases=(), adapter=adapter, base=self)

    @property
    def base_name(self) -> str:
        """The name by which workers know the model. For an adapter, that is its base model's."""
        return self.adapter.model if self.adapter else self.name

    def template_for(self, has_tools: bool) -> ChatTemplate | None:
        return (has_tools and self.tool_template) or self.chat_template

    @property
    def skills(self) -> set[Skill]:
        needed: dict[Skill, object] = {
            "generate": True,
            "chat": self.template_for(has_tools=True),
            "infill": self.infiller,
            "vision": self.image_layout,
        }
        return {skill for skill in needed if needed[skill]}

    @property
    def lack_of_infill(self) -> str:
        """The error message for a fill-in-the-middle request to a model that has no tokens for it."""
        known = ", ".join(family.prefix for family in FAMILIES.values())
        return f"{self.name} cannot fill in the middle: its tokenizer has no tokens for that, such as {known}."

    def sampling_with(self, **fields: Any) -> Sampling:
        """The sampling settings for a request's `fields`, with the model's default for each that is None."""
        given = {name: value for name, value in fields.items() if value is not None}
        return Sampling(**self.defaults.sampling | given)


@dataclass(frozen=True)
class PoolingModel:
    """An embedder or a reranker."""

    name: str
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    skills: set[Skill]
    pipeline: Pipeline
    chat_template: ChatTemplate | None = None  # for an embedder's `messages`
    template_variables: dict[str, Any] = field(default_factory=dict)  # for those that a request leaves unset
    aliases: tuple[str, ...] = ()

    @property
    def base_name(self) -> str:
        return self.name


AnyModel: TypeAlias = Model | PoolingModel


class _Config(Struct):
    model_type: str | None = None
    eos_token_id: TokenIds = None
    text_config: "_Config | None" = None  # of a model that has other parts too

    def eos_tokens(self) -> list[int]:
        return listed_ids(self.eos_token_id) + (self.text_config.eos_tokens() if self.text_config else [])


def load_any_model(settings: ModelSettings) -> AnyModel:
    """Loads a generator, an embedder or a reranker, as its folder says. Raises `SetupError` for a bad file."""
    folder = Path(settings.folder)
    if (task := read_task(folder)) != "generate":
        pooler = load_pooling_model(settings.name, folder, task, settings.chat_template)
        return replace(pooler, template_variables=settings.template_variables, aliases=settings.aliases)
    model = load_model(
        settings.name,
        folder,
        settings.chat_template,
        settings.tool_parser,
        settings.reasoning_parser,
        Path(settings.blocked_phrases).expanduser() if settings.blocked_phrases else None,
        read_generation_config(folder, settings.generation_config, settings.generation_overrides),
    )
    return replace(
        model,
        template_variables=settings.template_variables,
        aliases=settings.aliases,
        takes_adapters=settings.takes_adapters,
    )


def load_model(
    name: str,
    folder: Path,
    chat_template: Path | str | None = None,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
    blocked_phrases: Path | None = None,
    generation: GenerationConfig | None = None,
) -> Model:
    """Loads a model that generates. Raises `SetupError` for a bad file or an unknown parser.

    `chat_template` and `generation` replace the model's own.
    """
    tokenizer, special_tokens = load_tokenizer(folder)
    config, generation = read_json(folder / "config.json", _Config), generation or read_generation_config(folder)
    _log_defaults(name, generation)
    tokenizer_eos = tokenizer.backend.token_to_id(special_tokens.get("eos_token", ""))
    eos_tokens = frozenset([*config.eos_tokens(), *generation.eos_tokens, *listed_ids(tokenizer_eos)])
    template, tool_template = read_templates(folder, chat_template, special_tokens)
    templates = [each for each in (template, tool_template) if each]
    repository = [part for part in folder.parts if part.startswith("models--")]  # in the Hub's cache
    names, sources = " ".join([name, folder.name, *repository]), "\n".join(each.source for each in templates)
    hints = ModelHints(config.model_type, names, sources)
    return Model(
        name=name,
        tokenizer=tokenizer,
        special_tokens=special_tokens,
        chat_template=template,
        defaults=generation.defaults,
        eos_tokens=eos_tokens,
        call_formats=choose_call_formats(tool_parser, hints),
        reasoning_format=choose_reasoning_format(reasoning_parser, hints),
        blocklist=Blocklist.load(blocked_phrases) if blocked_phrases else None,
        infiller=Infiller.find(tokenizer),
        tool_template=tool_template,
        turn_ends=_turn_ends(name, templates, tokenizer, eos_tokens),
        image_layout=read_layout(folder, config.model_type, tokenizer.markers),
    )


def load_pooling_model(name: str, folder: Path, task: Task, chat_template: Path | str | None = None) -> PoolingModel:
    tokenizer, special_tokens = load_tokenizer(folder)
    template = read_templates(folder, chat_template, special_tokens)[0] if task == "embed" else None
    return PoolingModel(name, tokenizer, special_tokens, {task}, read_pipeline(folder), template)


def load_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Returns a folder's tokenizer, and the texts of its special tokens by role."""
    backend, special_tokens, needs_bos = read_tokenizer(folder)
    return Tokenizer(backend, special_tokens.get("bos_token") if needs_bos else None), special_tokens


def _log_defaults(name: str, generation: GenerationConfig) -> None:
    origin = generation.origin
    if described := str(generation.defaults):
        log.info("Unless a request says otherwise, %s uses these values from %s: %s", name, origin, described)
    if generation.unsupported:
        keys = ", ".join(generation.unsupported)
        log.warning("For %s, Tokenyard does not apply these keys from %s: %s", name, origin, keys)


def _turn_ends(
    name: str, templates: list[ChatTemplate], tokenizer: Tokenizer, eos_tokens: frozenset[int]
) -> frozenset[int]:
    """The tokens with which the templates close an answer, where those are not among the `eos_tokens`."""
    found = (missing_turn_end(template, tokenizer, eos_tokens) for template in templates)
    ends = frozenset(token for token in found if token is not None)
    for token in ends:
        line = "The template of %s closes an answer with %s, which is no end-of-sequence token. Chats end there too."
        log.info(line, name, tokenizer.backend.id_to_token(token))
    return ends
