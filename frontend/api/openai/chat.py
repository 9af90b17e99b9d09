"""The request and the response of `/v1/chat/completions`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import UNSET, Meta, Struct, UnsetType, field

from ...core.aggregator import Answer, Completed
from ...core.errors import InvalidRequest
from ...core.events import ContentDelta, DecodedToken, Finish, Reasoning, ScoredToken, Text
from ...core.ranges import ParseSpecial
from ...inputs.conversation import Conversation, cap_if_off, template_variables, thinking_switches
from ...inputs.model import Model, Skill
from ...inputs.request import Request
from ...serving.json_pieces import lazy_list
from ..history import Attachments
from ..timings import Timings
from .messages import Message, chat_messages
from .reasoning import ReasoningOptions, ThinkingOptions, thinking_switch
from .request import Alternatives, MaxTokens, OpenAIRequest
from .tools import MessageToolCall, ToolChoice, toolset
from .writer import (
    LOWEST_LOGPROB,
    CompletionUsage,
    Envelope,
    OpenAIWriter,
    Reason,
    StopReason,
    WriterOptions,
    reasons,
    with_prompt,
)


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
        "moderation": [],
        "echo": [False],
        "best_of": [1],
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    max_tokens: MaxTokens | None = None
    """The default, like -1, is the model's own limit, or else none."""
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool | None = None
    """The default is true, unless the last message is continued."""
    continue_final_message: bool = False
    """Has the answer continue the last message. A grammar covers only the new text."""
    parse_special: ParseSpecial = False
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """More variables for the chat template."""
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingOptions | bool = ThinkingOptions()
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @property
    def skill(self) -> Skill:
        return "chat"

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self, model: Model) -> Conversation:
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` leaves the last message open, so `add_generation_prompt` must be false."
            raise InvalidRequest(message, "continue_final_message")
        history = chat_messages(self.messages, attachments := Attachments(model.image_layout is not None))
        given = {"add_generation_prompt": self.add_generation_prompt is not False}
        if (switch := thinking_switch(self.enable_thinking, self.thinking, self.reasoning)) is not None:
            given |= thinking_switches(switch)
        variables = template_variables(
            self.reasoning_effort or self.reasoning.effort, given | self.chat_template_kwargs
        )
        tools = toolset(self.tools, self.tool_choice, self.parallel_tool_calls)
        return Conversation(history, variables, tools, self.continue_final_message, attachments.image_urls)

    def request(self, model: Model) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        conversation = self.conversation(model)
        return self._request(
            model,
            budgets=self._budgets(conversation),
            prompts=[conversation],
            prompt_field="messages",
            parse_special=self.parse_special,
            max_tokens=self._limit(self.max_tokens),
            include_reasoning=self.include_reasoning and not self.reasoning.exclude,
        )

    def writer(self, model: Model, fingerprint: str) -> "ChatWriter":
        return ChatWriter(model.name, fingerprint, self._writer_options())

    def _budgets(self, conversation: Conversation) -> list[int | None]:
        """Each limit on reasoning tokens that the body sets, in any provider's spelling. The least one applies."""
        of_thinking = None if isinstance(self.thinking, bool) else self.thinking.budget_tokens
        return [cap_if_off(conversation, self.chat_template_kwargs), of_thinking, self.reasoning.max_tokens]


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


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Reason | None
    stop_reason: StopReason | UnsetType = UNSET
    token_ids: list[int] | None = None


class ChatCompletion(Envelope, tag="chat.completion"):
    choices: list[ChatChoice]
    usage: CompletionUsage


class MessageDelta(Struct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[MessageToolCall] | None = None


class ChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    finish_reason: Reason | None
    stop_reason: StopReason | UnsetType = UNSET
    token_ids: list[int] | None = None


class ChatChunk(Envelope, tag="chat.completion.chunk"):
    choices: list[ChunkChoice]
    usage: CompletionUsage | None = None


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"

    def __init__(self, model: str, fingerprint: str, options: WriterOptions) -> None:
        super().__init__(model, fingerprint, options)
        self._opened = 0  # how many choices have been sent their role

    def whole(self, answer: Answer) -> ChatCompletion:
        choices, usage = lazy_list(answer.choices, self._choice, piece_items=1), answer.usage
        completion = ChatCompletion(*self._envelope, choices, CompletionUsage.of(usage), timings=Timings.of(usage))
        return with_prompt(completion, answer.choices[0].prompt)

    def _choice(self, choice: Completed) -> ChatChoice:
        text, message = choice.text, AssistantMessage.of(choice)
        token_ids = self._options.generated_ids(text)
        return ChatChoice(text.choice, message, self._logprobs(text), *reasons(choice.finish), token_ids)

    def _chunks(self, content: ContentDelta, finish: Finish | None) -> Iterator[ChatChunk]:
        """The chunks that carry `content`, after empty ones that open choices where the openai SDK needs them.

        A choice is opened by the chunk that has its role. The SDK needs choices to open in order, and counts twice the
        logprobs in an opening chunk. No role is sent before the first token, where it would fake the time to first
        token.
        """
        logprobs = self._logprobs(content)
        while self._opened < content.choice + bool(logprobs):
            yield self._chunk(ChunkChoice(self._opened, MessageDelta(content=""), None, None))
        match content:
            case Text():
                delta = MessageDelta(content=None if finish and content.choice < self._opened else content.text)
            case Reasoning():
                delta = MessageDelta(reasoning_content=content.text, reasoning=content.text)
            case _:
                delta = MessageDelta(tool_calls=[MessageToolCall.of(content, streamed=True)])
        token_ids = self._options.generated_ids(content)
        yield self._chunk(ChunkChoice(content.choice, delta, logprobs, *reasons(finish), token_ids))

    def _chunk(self, choice: ChunkChoice) -> ChatChunk:
        """Wraps a choice in a chunk. A choice's first chunk gets the role, and the stream's the prompt's details."""
        prompt = None if self._opened else next(iter(self._prompts.values()), None)
        if choice.index == self._opened:
            self._opened += 1
            choice.delta.role = "assistant"
        return with_prompt(ChatChunk(*self._envelope, [choice]), prompt)

    def _usage_chunk(self, usage: CompletionUsage) -> ChatChunk:
        return ChatChunk(*self._envelope, [], usage)

    def _logprobs(self, content: ContentDelta) -> ChatLogprobs | None:
        tokens = self._options.scored(content)
        return ChatLogprobs(lazy_list(tokens, self._token_logprob)) if tokens else None

    def _token_logprob(self, token: ScoredToken) -> TokenLogprob:
        assert token.logprob is not None  # a chat echoes no prompt
        top = [TopLogprob(*self._entry(decoded, logprob)) for decoded, logprob in token.top]
        return TokenLogprob(*self._entry(token.decoded, token.logprob), top)

    def _entry(self, decoded: DecodedToken, logprob: float) -> tuple[str, float, list[int]]:
        return self._options.name(decoded), max(LOWEST_LOGPROB, logprob), list(decoded.utf8)
