"""Writes a message, whole or streamed, and an error, in Anthropic's shapes."""

from collections.abc import Iterator
from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from ....protocol.generation import FinishReason
from ...core.aggregator import Answer
from ...core.errors import ContextOverflow, RequestError
from ...core.events import ContentDelta, Finish, Prefilled, Reasoning, ToolCall
from ...structured.parsing.values import decode
from ..opaque import pack
from ..parts import Frame, PartsWriter, new_id

StopReason: TypeAlias = Literal[
    "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded", "refusal"
]

_CUT_OFF: dict[FinishReason, StopReason] = {FinishReason.LENGTH: "max_tokens", FinishReason.CONTENT_FILTER: "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Fault(Struct):
    type: str
    message: str


class FaultBody(Struct, tag="error"):
    """An error response in Anthropic's shape."""

    error: Fault

    @classmethod
    def of(cls, error: RequestError) -> Self:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return cls(Fault(kind, _overflow_message(error) if isinstance(error, ContextOverflow) else str(error)))


def _overflow_message(error: ContextOverflow) -> str:
    """Anthropic's own words. Clients recognise the opening, and Claude Code sizes its compaction by the numbers."""
    if error.tokens is None:
        return f"prompt is too long: {error}"
    # A prompt that fills the context exactly is refused too, since it leaves no room for an answer.
    return f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str  # clients drop a block whose signature is empty


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Block: TypeAlias = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int  # excludes the tokens read from the cache
    cache_read_input_tokens: int
    output_tokens: int = 0
    output_tokens_details: ThinkingTokens | None = None
    cache_creation_input_tokens: int = 0


class OutputMessage(Struct, tag="message"):
    id: str
    model: str
    usage: MessageUsage
    content: list[Block] = []
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class MessagesWriter(PartsWriter):
    """The `ResponseWriter` of `/v1/messages`. Unless it `shows_thinking`, that is only in its block's signature."""

    def __init__(self, model: str, shows_thinking: bool) -> None:
        super().__init__()
        self._shows_thinking = shows_thinking
        self._id = new_id("msg")
        self._model = model

    def whole(self, answer: Answer) -> OutputMessage:
        (choice,), usage = answer.choices, answer.usage
        counts = usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens
        reason = _stop_reason(choice.finish)
        return OutputMessage(
            self._id,
            self._model,
            MessageUsage(*counts, ThinkingTokens(usage.reasoning_tokens)),
            [self._block(part) for part in choice.parts],
            reason,
            choice.finish.stop_string if reason == "stop_sequence" else None,
        )

    def stream_failure(self, error: RequestError) -> bytes:
        return self._encode(("error", {"error": FaultBody.of(error).error}))

    def heartbeat(self) -> bytes:
        return self._encode(("ping", {}))

    def _begin(self, prefilled: Prefilled) -> Iterator[Frame]:
        usage = MessageUsage(prefilled.prompt_tokens - prefilled.cached_tokens, prefilled.cached_tokens)
        yield "message_start", {"message": OutputMessage(self._id, self._model, usage)}

    def _open(self, first: ContentDelta) -> Iterator[Frame]:
        empty = replace(first, text="{}" if isinstance(first, ToolCall) else "")
        block = ThinkingBlock("", "") if isinstance(first, Reasoning) else self._block(empty)
        yield "content_block_start", {"index": self._index, "content_block": block}

    def _extend(self, first: ContentDelta, text: str) -> Iterator[Frame]:
        match first:
            case Reasoning():
                if not self._shows_thinking:
                    return
                delta = {"type": "thinking_delta", "thinking": text}
            case ToolCall():
                delta = {"type": "input_json_delta", "partial_json": text}
            case _:
                delta = {"type": "text_delta", "text": text}
        yield "content_block_delta", {"index": self._index, "delta": delta}

    def _close(self, part: ContentDelta, finish: Finish | None) -> Iterator[Frame]:
        if isinstance(part, Reasoning):
            delta = {"type": "signature_delta", "signature": self._thinking(part).signature}
            yield "content_block_delta", {"index": self._index, "delta": delta}
        yield "content_block_stop", {"index": self._index}

    def _end(self, answer: Answer) -> Iterator[Frame]:
        message = self.whole(answer)
        delta = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        yield "message_delta", {"delta": delta, "usage": message.usage}
        yield "message_stop", {}

    def _block(self, part: ContentDelta) -> Block:
        """Converts a part to a block. A malformed or cut-off call becomes text, since `tool_use` needs an object.

        A call that has already begun to stream stays a `tool_use` block, but `stop_reason` is then not `tool_use`.
        """
        match part:
            case Reasoning():
                return self._thinking(part)
            case ToolCall() if isinstance(arguments := decode(part.text), dict):
                return ToolUseBlock(part.id, part.name, arguments)
            case ToolCall():
                return TextBlock(f"{part.name} {part.text}")
            case _:
                return TextBlock(part.text)

    def _thinking(self, part: Reasoning) -> ThinkingBlock:
        return ThinkingBlock(part.text, pack("")) if self._shows_thinking else ThinkingBlock("", pack(part.text))


def _stop_reason(finish: Finish) -> StopReason:
    if finish.called:
        return "tool_use"
    if finish.filled_context:
        return "model_context_window_exceeded"
    return _CUT_OFF.get(finish.reason, "end_turn" if finish.stop_string is None else "stop_sequence")
