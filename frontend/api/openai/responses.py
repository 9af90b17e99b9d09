"""The body of `/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from ...asgi.bodies import convert
from ...core.errors import InvalidRequest, Unsupported
from ...core.ranges import ParseSpecial
from ...inputs.conversation import Conversation, cap_if_off, template_variables
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ...inputs.reshaping.messages import inline_late_instructions
from ...serving.dialect import ResponseWriter
from ...structured.grammar.constraint import Constraint
from ...text.chat_template import ChatMessage
from ..history import Attachments
from ..parts import new_id
from .compaction import MAX_SUMMARY_TOKENS, CompactedWriter, CompactionWriter, summarising
from .formats import ResponseFormat
from .request import MaxTokens, SamplingRequest
from .response_input import InputItem, input_messages
from .response_items import ResponseObject, ResponsesWriter
from .response_tools import ResponseToolChoice, ToolCatalog, ToolUpdate

_LOGPROBS = "message.output_text.logprobs"


class TextConfig(Struct, frozen=True):
    format: ResponseFormat | None = None


class ReasoningConfig(Struct, frozen=True):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # the former name of `summary`


class PromptCacheOptions(Struct, frozen=True):
    prewarm: bool | None = None
    """Fills the prefix cache, and generates nothing."""


class _AddedTools(Struct, frozen=True):
    """An item's `tools`, wrapped so that `convert` can validate them."""

    tools: list[dict[str, Any]]


class ResponsesRequest(SamplingRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **SamplingRequest.unsupported,
        "previous_response_id": [],
        "previous_input_messages": [[]],
        "enable_response_messages": [False],
        "conversation": [],
        "prompt": [],
        "background": [False],
        "context_management": [[]],
        "moderation": [],
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "structured_outputs": [{}],
        **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
    }

    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    """The whole conversation, since nothing is stored."""
    instructions: str | None = None
    max_output_tokens: MaxTokens | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Of type `function`, `namespace` or `custom`. A custom tool's grammar is shown to the model, but not enforced."""
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = field(default_factory=lambda: {"format": {"type": "text"}})
    """Its `format` is enforced, and the rest is only echoed."""
    reasoning: ReasoningConfig = ReasoningConfig()
    """Its `effort` and `summary` apply. A `summary` of `none` drops the summary, and with any other value the
    reasoning is streamed only as a summary."""
    include_reasoning: bool = True
    include: list[str] = field(default_factory=list)
    """It has no effect, except that asking for logprobs is refused."""
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
    """Its `prewarm` only fills the cache."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """It is echoed."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    parse_special: ParseSpecial = False

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        body = super().decode(raw)
        if body.max_output_tokens == 0:
            raise InvalidRequest("`max_output_tokens` is 0. Give at least 1, or -1 for no limit.", "max_output_tokens")
        if _LOGPROBS in body.include:
            raise Unsupported(f"`include` has {_LOGPROBS}, but only chat completions have logprobs.", "include")
        if any(item.type == "compaction_trigger" for item in body._items[:-1]):
            raise InvalidRequest("A `compaction_trigger` must be the last item of `input`.", "input")
        if body._compacts and body.prompt_cache_options.prewarm:
            field = "prompt_cache_options.prewarm"
            raise InvalidRequest(f"`{field}` generates nothing, and compaction needs a summary. Leave it out.", field)
        return body

    @property
    def skill(self) -> Skill:
        return "chat"

    def conversation(self, model: Model) -> Conversation:
        attachments = Attachments(model.image_layout is not None)
        system = [ChatMessage("system", self.instructions)] if self.instructions else []
        if not (history := inline_late_instructions(system + input_messages(self._items, attachments))):
            raise InvalidRequest("`input` has no item for the model to read.", "input")
        if self._compacts:
            return replace(summarising(history, self.chat_template_kwargs), image_urls=attachments.image_urls)
        efforts = [convert(value, ReasoningConfig, place).effort for value, place in self._updates("reasoning")]
        effort = next(filter(None, reversed(efforts)), self.reasoning.effort)
        toolset = self._catalog().toolset(self.tool_choice, self.parallel_tool_calls)
        variables = template_variables(effort, self.chat_template_kwargs)
        return Conversation(history, variables, toolset, image_urls=attachments.image_urls)

    def request(self, model: Model) -> Request:
        conversation = self.conversation(model)
        max_tokens = self._max_tokens or (MAX_SUMMARY_TOKENS if self._compacts else None)
        return self._request(
            model,
            budgets=[cap_if_off(conversation, self.chat_template_kwargs)],
            prompts=[conversation],
            prompt_field="input",
            parse_special=self.parse_special,
            max_tokens=0 if self.prompt_cache_options.prewarm else max_tokens,
            include_reasoning=self.include_reasoning,
            constraint=None if self._compacts else self._constraint(),
        )

    def writer(self, model: Model, fingerprint: str) -> ResponseWriter:
        if self._compacts:
            return CompactionWriter(model.name, self._echoed())
        asked = self.reasoning.summary or self.reasoning.generate_summary
        summary = None if asked is None else asked != "none"
        return ResponsesWriter(model.name, self._echoed(), self._catalog().targets, summary)

    @property
    def _items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def _compacts(self) -> bool:
        return self._items[-1].type == "compaction_trigger"

    @property
    def _max_tokens(self) -> int | None:
        return None if self.max_output_tokens == -1 else self.max_output_tokens

    def _echoed(self) -> dict[str, Any]:
        """The members of the response that come from the request, with only values that OpenAI's SDKs can read."""
        echoed = {name: getattr(self, name) for name in ResponseObject.echoed}
        echoed |= {"id": self.request_id or new_id("resp"), "max_output_tokens": self._max_tokens}
        if self.tool_choice == "any":
            echoed["tool_choice"] = "required"
        if self.reasoning.summary == "none":
            echoed["reasoning"] = replace(self.reasoning, summary=None)
        return echoed

    def _updates(self, name: str) -> list[tuple[object, str]]:
        """The values, and their paths, that `configuration_update` items give the field `name`, in order."""
        updates = [(index, item) for index, item in enumerate(self._items) if item.type == "configuration_update"]
        return [(value, f"input[{index}].{name}") for index, item in updates if (value := getattr(item, name))]

    def _constraint(self) -> Constraint | None:
        text, place = [(self.text, "text"), *self._updates("text")][-1]
        text_format = convert(text, TextConfig, place).format
        return text_format.constraint(f"{place}.format") if text_format else None

    def _catalog(self) -> ToolCatalog:
        catalog = ToolCatalog()
        catalog.define(self.tools, "tools")
        for index, item in enumerate(self._items):
            if item.tools and item.type in ("additional_tools", "tool_search_output"):
                place = f"input[{index}]"
                catalog.define(convert({"tools": item.tools}, _AddedTools, place).tools, f"{place}.tools")
            elif item.tools and item.type == "configuration_update":
                catalog.update(convert(item.tools, ToolUpdate, f"input[{index}].tools"))
        return catalog


class CompactRequest(ResponsesRequest, frozen=True, kw_only=True):
    """The body of `/v1/responses/compact`. Its answer has the messages that are not the model's, and the summary."""

    stream: Literal[False] = False

    def writer(self, model: Model, fingerprint: str) -> ResponseWriter:
        retained = [item for item in self._items if item.kind == "message" and item.role != "assistant"]
        messages = [message for item in retained for message in item.chat_messages("input", newest=False)]
        return CompactedWriter(model.name, self._echoed(), messages)

    @property
    def _compacts(self) -> bool:
        return True
