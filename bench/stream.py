"""Reads a streamed completion: notes when its text arrives, and checks that it is whole."""

import msgspec

from .figures import Timeline

_QUOTED_CHARACTERS = 300


class RequestError(Exception):
    """A request did not get its whole answer. The message is the cause."""


class _Delta(msgspec.Struct, frozen=True):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta = _Delta()  # what a chat has in place of text
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Error(msgspec.Struct):
    message: str


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None  # OpenAI gives it an event of its own; llama.cpp puts it beside the finish reason
    system_fingerprint: str | None = None
    error: _Error | str | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class Stream:
    """Collects the events of one answer, with their arrival times, and checks at the end that it is complete."""

    def __init__(self, expected_tokens: int, sent_s: float) -> None:
        self.fingerprint = ""
        self._expected_tokens = expected_tokens
        self._sent_s = sent_s
        self._arrivals_s: list[float] = []
        self._pieces: list[str] = []
        self._finish_reason: str | None = None
        self._usage: _Usage | None = None

    def add(self, data: bytes, now_s: float) -> None:
        """Records one event's `data`. Raises `RequestError` if it is unreadable, or reports an error."""
        try:
            event = _decode_event(data)
        except ValueError as error:
            raise RequestError(f"unreadable event ({error}): {quote(data)}") from error
        if event.error is not None:
            raise RequestError(f"error event: {error_message(data)}")
        for choice in event.choices or ():
            piece = choice.text or choice.delta.content or ""
            if piece or choice.delta.reasoning_content or choice.delta.reasoning:
                self._arrivals_s.append(now_s)
                self._pieces.append(piece)
            self._finish_reason = choice.finish_reason or self._finish_reason
        self._usage = event.usage or self._usage
        self.fingerprint = event.system_fingerprint or self.fingerprint

    def end(self, now_s: float) -> Timeline:
        """Returns the answer's timeline. Raises `RequestError` if it lacks a finish reason, usage or some tokens."""
        if self._finish_reason is None:
            raise RequestError("the stream had no finish reason")
        if self._usage is None:
            raise RequestError("the stream had no usage; the server must support stream_options.include_usage")
        tokens, details = self._usage.completion_tokens, self._usage.prompt_tokens_details
        if tokens < self._expected_tokens:
            raise RequestError(
                f"got {tokens} of {self._expected_tokens} tokens (finish reason: {quote(self._finish_reason)}); "
                "the server must honour ignore_eos and have room for the whole answer"
            )
        cached, text = details.cached_tokens if details else None, "".join(self._pieces)
        return Timeline(self._sent_s, self._arrivals_s, now_s, tokens, cached, self._usage.prompt_tokens, text)


def error_message(body: bytes) -> str:
    """The message of an OpenAI-shaped error, or else the body as it is."""
    try:
        error = _decode_event(body).error
    except ValueError:
        error = None
    return quote(error.message if isinstance(error, _Error) else error or body)


def quote(words: str | bytes) -> str:
    """A server's text as one short line, with nothing in it that a terminal would act on."""
    text = words if isinstance(words, str) else words.decode(errors="replace")
    line = " ".join(text.split())[:_QUOTED_CHARACTERS]
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in line)
