"""The request and the response of `/v1/chat/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, field

from ....protocol.generation import MAX_TOP_LOGPROBS
from ...core.aggregator import Answer, Completed
from ...core.errors import InvalidRequest
from ...core.events import ContentDelta, DecodedToken, Reasoning, ScoredToken, Text
from ...core.ranges import ParseSpecial
from ...inputs.conversation import Conversation, template_variables
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ..timings import Timings
from .messages import Message
from .request import OpenAIRequest
from .tools import MessageToolCall, ToolChoice, toolset
from .writer import LOWEST_LOGPROB, CompletionUsage, Envelope, OpenAIWriter, Reason, reason_of


class ChatRequest(OpenAIRequest, frozen=True, kw_only=True):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        **OpenAIRequest.unsupported,
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "web_search_options": [],
        "documents": [[]],
        "chat_template": [],
        "continue_final_message": [False],
        "echo": [False],
        "best_of": [1],
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    add_generation_prompt: bool = True
    parse_special: ParseSpecial = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def skill(self) -> Skill:
        return "chat"

    def conversation(self) -> Conversation:
        history = [message.chat_message(f"messages[{index}]") for index, message in enumerate(self.messages)]
        variables = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
        tools = toolset(self.tools, self.tool_choice, self.parallel_tool_calls)
        return Conversation(history, template_variables(self.reasoning_effort, variables), tools)

    def request(self, model: Model) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self._request(
            model,
            prompts=[self.conversation()],
            prompt_field="messages",
            parse_special=self.parse_special,
            max_tokens=self._limit(self.max_completion_tokens or self.max_tokens),
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def writer(self, model: Model, fingerprint: str) -> "ChatWriter":
        return ChatWriter(model.name, fingerprint, bool(self.stream_options.include_usage))


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class AssistantMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None  # some clients read this, and others `reasoning`
    reasoning: str | None = None
    tool_calls: list[MessageToolCall] | None = None

    @classmethod
    def of(cls, choice: Completed) -> Self:
        reasoning = choice.reasoning or None
        calls = [MessageToolCall.of(call, streamed=False) for call in choice.calls] or None
        return cls("assistant", choice.text.text or (None if reasoning or calls else ""), reasoning, reasoning, calls)


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Reason


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: CompletionUsage


class MessageDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[MessageToolCall] | None = None


class ChunkChoice(Struct):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: Reason | None


class ChatChunk(Envelope, tag="chat.completion.chunk"):
    choices: list[ChunkChoice]
    usage: CompletionUsage | None = None


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"

    def __init__(self, model: str, fingerprint: str, include_usage: bool) -> None:
        super().__init__(model, fingerprint, include_usage)
        self._opened = 0  # how many choices have been sent their role

    def whole(self, answer: Answer) -> ChatCompletion:
        choices = [
            ChatChoice(each.finish.choice, AssistantMessage.of(each), _logprobs(each.text), reason_of(each.finish))
            for each in answer.choices
        ]
        return ChatCompletion(
            *self._envelope, choices, CompletionUsage.of(answer.usage), timings=Timings.of(answer.usage)
        )

    def _chunks(self, content: ContentDelta, reason: Reason | None) -> Iterator[ChatChunk]:
        """The chunks that carry `content`, after empty ones that open choices where the openai SDK needs them.

        A choice is opened by the chunk that has its role. The SDK needs choices to open in order, and counts twice the
        logprobs in an opening chunk. No role is sent before the first token, where it would fake the time to first
        token.
        """
        logprobs = _logprobs(content) if isinstance(content, Text) else None
        while self._opened < content.choice + bool(logprobs):
            yield self._chunk(self._opened, MessageDelta(content=""), None, None)
        match content:
            case Text():
                delta = MessageDelta(content=None if reason and content.choice < self._opened else content.text)
            case Reasoning():
                delta = MessageDelta(reasoning_content=content.text, reasoning=content.text)
            case _:
                delta = MessageDelta(tool_calls=[MessageToolCall.of(content, streamed=True)])
        yield self._chunk(content.choice, delta, logprobs, reason)

    def _chunk(
        self, choice: int, delta: MessageDelta, logprobs: ChatLogprobs | None, reason: Reason | None
    ) -> ChatChunk:
        if choice == self._opened:
            self._opened += 1
            delta.role = "assistant"
        return ChatChunk(*self._envelope, [ChunkChoice(choice, delta, logprobs, reason)])

    def _usage_chunk(self, usage: CompletionUsage) -> ChatChunk:
        return ChatChunk(*self._envelope, [], usage)


def _logprobs(text: Text) -> ChatLogprobs | None:
    return ChatLogprobs([_token_logprob(token) for token in text.tokens]) if text.tokens else None


def _token_logprob(token: ScoredToken) -> TokenLogprob:
    assert token.logprob is not None  # a chat echoes no prompt
    top = [TopLogprob(*_entry(decoded, logprob)) for decoded, logprob in token.top]
    return TokenLogprob(*_entry(token.decoded, token.logprob), top)


def _entry(decoded: DecodedToken, logprob: float) -> tuple[str, float, list[int]]:
    return decoded.text, max(LOWEST_LOGPROB, logprob), list(decoded.utf8)
