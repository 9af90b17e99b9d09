"""What a frontend reads from a model's folder: all but the weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from ..protocol.checkpoint import read_json, read_text
from ..protocol.generation import Sampling
from ..protocol.tasks import Task
from .encoding.pipeline import Pipeline, read_pipeline
from .infill import FAMILIES, Infiller
from .parsing.formats import CallFormat, ThinkFormat
from .parsing.selection import Clues, choose_call_format, choose_think_format
from .ranges import RepetitionPenalty, Share, Temperature, TopK
from .text.blocklist import Blocklist
from .text.chat_template import ChatTemplate
from .text.tokenizer import Tokenizer

Skill: TypeAlias = Task | Literal["chat", "infill"]


@dataclass(frozen=True)
class Model:
    """One that generates."""

    name: str
    tokenizer: Tokenizer
    special_tokens: dict[str, str]  # by role, such as `bos_token`
    chat_template: ChatTemplate | None
    sampling: Sampling  # for what a request leaves unset
    eos_tokens: frozenset[int]
    call_format: CallFormat | None  # None leaves calls in the content, unless a grammar has made them
    think_format: ThinkFormat | None
    blocklist: Blocklist | None
    infiller: Infiller | None
    tool_template: ChatTemplate | None = None  # some checkpoints have a second one, for requests with tools

    def template_for(self, has_tools: bool) -> ChatTemplate | None:
        return (has_tools and self.tool_template) or self.chat_template

    @property
    def skills(self) -> set[Skill]:
        means: dict[Skill, object] = {"generate": True, "chat": self.chat_template, "infill": self.infiller}
        return {skill for skill in means if means[skill]}

    @property
    def lack_of_infill(self) -> str:
        known = ", ".join(family.prefix for family in FAMILIES.values())
        return f"{self.name} cannot fill in the middle: its tokenizer has no tokens for that, such as {known}."

    def sampling_with(self, **fields: Any) -> Sampling:
        """A field that is None is unset."""
        given = {name: value for name, value in fields.items() if value is not None}
        return msgspec.structs.replace(self.sampling, **given)


@dataclass(frozen=True)
class EncodingModel:
    """An embedder or a reranker."""

    name: str
    tokenizer: Tokenizer
    special_tokens: dict[str, str]
    skills: set[Skill]
    pipeline: Pipeline


AnyModel: TypeAlias = Model | EncodingModel


class _Config(Struct):
    model_type: str | None = None
    eos_token_id: int | list[int] | None = None

    def eos_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


class _GenerationConfig(_Config):
    do_sample: bool | None = None
    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: RepetitionPenalty | None = None

    def sampling(self) -> Sampling:
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.convert(given | ({"temperature": 0.0} if self.do_sample is False else {}), Sampling)


class _NamedTemplate(Struct):
    name: str
    template: str


class _TemplateConfig(Struct):
    chat_template: str | list[_NamedTemplate] | None = None

    def default(self) -> str | None:
        if isinstance(self.chat_template, list):
            return next((each.template for each in self.chat_template if each.name == "default"), None)
        return self.chat_template


def load_model(
    name: str,
    folder: Path,
    chat_template: Path | None = None,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
    blocked_phrases: Path | None = None,
) -> Model:
    """Raises `SetupError` for a bad file or parser. `chat_template` replaces the model's own."""
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    config = read_json(folder / "config.json", _Config)
    generation_path = folder / "generation_config.json"
    generation = read_json(generation_path, _GenerationConfig) if generation_path.exists() else _GenerationConfig()
    special_tokens = _read_special_tokens(folder)
    tokenizer_eos = tokenizer.backend.token_to_id(special_tokens.get("eos_token", ""))
    eos_tokens = [*config.eos_tokens(), *generation.eos_tokens(), tokenizer_eos]
    template = _read_chat_template(folder, chat_template, special_tokens)
    repository = [part for part in folder.parts if part.startswith("models--")]  # in the Hub's cache
    clues = Clues(config.model_type, " ".join([name, folder.name, *repository]), template.source if template else "")
    return Model(
        name=name,
        tokenizer=tokenizer,
        special_tokens=special_tokens,
        chat_template=template,
        sampling=generation.sampling(),
        eos_tokens=frozenset(token for token in eos_tokens if token is not None),
        call_format=choose_call_format(tool_parser, clues),
        think_format=choose_think_format(reasoning_parser, clues),
        blocklist=Blocklist.load(blocked_phrases) if blocked_phrases else None,
        infiller=Infiller.find(tokenizer),
    )


def load_encoding_model(name: str, folder: Path, task: Task) -> EncodingModel:
    tokenizer = Tokenizer.load(folder / "tokenizer.json")
    return EncodingModel(name, tokenizer, _read_special_tokens(folder), {task}, read_pipeline(folder))


def _read_special_tokens(folder: Path) -> dict[str, str]:
    tokens = {}
    for path in filter(Path.exists, [folder / "special_tokens_map.json", folder / "tokenizer_config.json"]):
        for name, value in read_json(path, dict[str, Any]).items():
            match value:
                case str(text) | {"content": str(text)} if name.endswith("_token"):
                    tokens[name] = text
    return tokens


def _read_chat_template(folder: Path, override: Path | None, special_tokens: dict[str, str]) -> ChatTemplate | None:
    path, config_path = override or folder / "chat_template.jinja", folder / "tokenizer_config.json"
    if override or path.exists():
        return ChatTemplate(read_text(path), str(path), special_tokens)
    if config_path.exists() and (source := read_json(config_path, _TemplateConfig).default()):
        return ChatTemplate(source, str(config_path), special_tokens)
    return None
