"""Turns one choice's deltas into events. It does the accounting, however far the worker overran a stop string."""

from ..protocol.generation import Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from .events import Event, Finish, ScoredToken, Text
from .request import Request
from .text.detokenizer import Detokenizer
from .text.stops import StopMatcher
from .text.tokenizer import Tokenizer


class Transcriber:
    def __init__(self, choice: int, order: Generate, request: Request, tokenizer: Tokenizer) -> None:
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.finish: FinishReason | None = None
        self._choice = choice
        self._order = order
        self._echo = request.echo
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, order.prompt, request.skip_special_tokens)
        self._stops = StopMatcher(request.stop_strings)
        self._decoded_chars = 0

    def take(self, delta: Delta) -> list[Event]:
        """The events for the next delta. There are no more once `finish` is set."""
        events: list[Event] = []
        if delta.prompt is not None:
            self.cached_tokens = delta.prompt.cached_tokens
            if self._echo:
                events.append(self._echo_prompt(delta.prompt))
        text, scored = "", []
        for index, token in enumerate(delta.tokens):
            if delta.logprobs is not None:
                scored.append(self._score(token, delta.logprobs[index]))
            text += self._take_token(token)
            if self.finish is not None:
                break
        self.finish = self.finish or delta.finish
        if self.finish is None:
            events.append(Text(self._choice, text, scored or None))
            return events
        if self._stops.matched is None:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        if text or scored:
            events.append(Text(self._choice, text, scored or None))
        return [*events, Finish(self._choice, self.finish)]

    def _take_token(self, token: int) -> str:
        stopping = self._order.stopping
        self.completion_tokens += 1
        if token in stopping.eos_tokens or token in stopping.stop_tokens:
            self.finish = FinishReason.END_OF_SEQUENCE if token in stopping.eos_tokens else FinishReason.STOP
            return ""
        text = self._detokenizer.push(token)
        self._decoded_chars += len(text)
        if self.completion_tokens > stopping.min_tokens:
            text = self._stops.push(text)
            if self._stops.matched is not None:
                self.finish = FinishReason.STOP
        return text

    def _echo_prompt(self, report: PromptReport) -> Text:
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        pieces, scored = [], []
        for index, token in enumerate(self._order.prompt):
            if report.logprobs is not None:
                scored.append(self._score(token, report.logprobs[index - 1] if index else None))
            pieces.append(detokenizer.push(token))
            self._decoded_chars += len(pieces[-1])
        text = "".join(pieces) + detokenizer.flush()
        self._decoded_chars = len(text)
        return Text(self._choice, text, scored or None)

    def _score(self, token: int, logprobs: TokenLogprobs | None) -> ScoredToken:
        spell = self._tokenizer.spell
        if logprobs is None:
            return ScoredToken(spell(token), self._decoded_chars, None, [])
        top = [(spell(alternative), logprob) for alternative, logprob in logprobs.top]
        return ScoredToken(spell(token), self._decoded_chars, logprobs.logprob, top)
