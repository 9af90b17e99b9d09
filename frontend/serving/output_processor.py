"""Turns one choice's deltas into events, and counts its usage.

Text goes through the detokenizer and the stop strings, and then through the line limits, the content filter and the
parser, where the request has them. Tokens that the worker generated past a stop string are not counted.
"""

from collections import deque
from collections.abc import Iterator

from ...protocol.generation import Delta, FinishReason, Generate, PromptReport, TokenLogprobs
from ..core.aggregator import join
from ..core.events import Event, Finish, Prefilled, PromptDetails, Reasoning, ScoredToken, Text, Usage, UsageUpdate
from ..inputs.model import Model
from ..inputs.planning import Plan
from ..structured.parsing.parser import Parser, ReasoningSplitter
from ..text.blocklist import PhraseFilter
from ..text.detokenizer import Detokenizer
from ..text.lines import LineWatcher
from ..text.repetition import RepetitionDetector
from ..text.stops import StopMatcher
from .prompt_details import SharedPrompt

_NATURAL_ENDS = (FinishReason.END_OF_SEQUENCE, FinishReason.STOP)


class OutputProcessor:
    """The state of one choice's output: text that is held back, counts of tokens, and the reason it finished."""

    def __init__(
        self, choice: int, worker_request: Generate, plan: Plan, model: Model, prompt: SharedPrompt | None
    ) -> None:
        """`prompt` is None unless the request `has_prompt_details`."""
        request, parser_config = plan.request, plan.parser_config
        self.cached_tokens = 0
        self.completion_tokens = 0
        self.finish: FinishReason | None = None
        self._choice = choice
        self._worker_request = worker_request
        self._request = request
        self._prompt = prompt
        self._report_tokens = request.report_tokens
        self._running_usage = request.running_usage
        self._max_model_len = plan.max_model_len
        self._first_s = self._latest_s = 0.0
        self._tokenizer = tokenizer = model.tokenizer
        kept = tokenizer.special_in(parser_config.markers)
        self._detokenizer = Detokenizer(tokenizer, worker_request.prompt.tokens, request.skip_special_tokens, kept)
        self._stops = StopMatcher(request.stop_strings or [], request.keeps_stop)
        self._has_stops = bool(request.stop_strings)
        self._splitter = ReasoningSplitter(parser_config) if request.stop_strings else None
        self._stop_token: int | None = None
        self._loops = RepetitionDetector(request.repetition) if request.repetition else None
        self._lines = LineWatcher(request.lines) if request.lines else None
        self._filter = PhraseFilter(model.blocklist) if model.blocklist else None
        self._parser = Parser(choice, parser_config) if parser_config.reasoning_state or parser_config.tools else None
        self._decoded_chars = 0
        self._cleared_chars = 0  # how many characters the content filter has let through
        self._uncleared: deque[ScoredToken] = deque()  # tokens whose text the filter still holds
        self._interval = request.stream_interval
        self._reported_tokens = 0  # how many tokens the events so far cover
        self._unreported: tuple[str, list[ScoredToken]] | None = None  # what the tokens since then have released

    @property
    def usage(self) -> Usage:
        reasoning_tokens = self._parser.reasoning_tokens if self._parser else 0
        counts = len(self._worker_request.prompt.tokens), self.cached_tokens, self.completion_tokens, reasoning_tokens
        return Usage(*counts, self._first_s, self._latest_s - self._first_s)

    def take(self, delta: Delta, age_s: float) -> list[Event]:
        """Returns the events for the next delta, which came `age_s` after the request. None follow a `Finish`."""
        events: list[Event] = []
        self._first_s, self._latest_s = self._first_s if delta.position else age_s, age_s
        if delta.prompt is not None:
            self.cached_tokens = delta.prompt.cached_tokens
            events += self._prompt_events(delta.prompt)
        text, scored = self._unreported or ("", [])
        for index, token in enumerate(delta.tokens):
            if delta.logprobs is not None or self._report_tokens:
                scored.append(self._score(token, delta.logprobs[index] if delta.logprobs else None))
            text += self._take_token(token)
            if self.finish is not None:
                break
        self.finish = self.finish or delta.finish
        if self.finish is not None:
            text += self._flush()
        elif self._interval > 1 and delta.position and self.completion_tokens - self._reported_tokens < self._interval:
            self._unreported = text, scored
            return events
        self._unreported, self._reported_tokens = None, self.completion_tokens
        if self._filter is not None:
            scored = self._release_scored(scored)
        if self._parser is not None:
            pieces = join(self._parser.drain())
            events += pieces if self._request.include_reasoning else [p for p in pieces if not isinstance(p, Reasoning)]
            if scored:  # ids and logprobs cover the reasoning too, even if it is hidden
                events.append(Text(self._choice, "", scored))
        elif text or scored or self.finish is None:
            events.append(Text(self._choice, text, scored or None, self.usage if self._report_tokens else None))
        if self.finish is not None:
            called = self._parser is not None and self._parser.called and self.finish in _NATURAL_ENDS
            accounting = self.usage, self._worker_request.prompt.tokens, self._max_model_len
            events.append(Finish(self._choice, self.finish, *accounting, called, self._stops.matched, self._stop_token))
        return [UsageUpdate(self._choice, self.usage), *events] if self._running_usage else events

    def _prompt_events(self, report: PromptReport) -> Iterator[Event]:
        yield Prefilled(len(self._worker_request.prompt.tokens), report.cached_tokens)
        if self._prompt is not None:
            facts, self._prompt = self._prompt.facts(report), None  # so that they are freed once they are written
            self._decoded_chars = self._cleared_chars = len(facts.echo or "")
            yield PromptDetails(self._choice, facts)

    def _take_token(self, token: int) -> str:
        """Passes one token through every stage, and returns the text that they release. It may set `finish`."""
        stopping = self._worker_request.stopping
        self.completion_tokens += 1
        if token in stopping.eos_tokens or token in stopping.stop_tokens:
            self.finish = FinishReason.END_OF_SEQUENCE if token in stopping.eos_tokens else FinishReason.STOP
            self._stop_token = None if token in stopping.eos_tokens else token
            if not self._request.keeps_stop:
                return ""
        text = self._detokenizer.push(token)
        self._decoded_chars += len(text)
        if self._has_stops:
            text = self._look_for_stops(text)
        if self._lines is not None:
            text = self._limit_lines(self._lines, text)
        if self._filter is not None:
            text = self._filter_phrases(self._filter, text)
        if self._parser is not None:
            self._parser.push(text)
            if self._parser.done:
                self.finish = self.finish or FinishReason.STOP
        if self._loops is not None and self._loops.push(token) and self.completion_tokens >= stopping.min_tokens:
            self.finish = self.finish or FinishReason.REPETITION
        return text

    def _flush(self) -> str:
        """Releases the text that each stage was holding back, unless a later stage has already ended the answer."""
        text = ""
        if self._stops.matched is None:
            reasoning, text = self._split(self._detokenizer.flush(), last=True)
            text = reasoning + self._stops.push(text) + self._stops.flush()
        if self._lines is not None:
            text = "" if self._lines.reached else self._limit_lines(self._lines, text)
        if self._filter is not None:
            text = "" if self._filter.blocked else self._filter_phrases(self._filter, text) + self._filter.flush()
        if self._parser is not None:
            self._parser.close(text)
        return text

    def _look_for_stops(self, text: str) -> str:
        reasoning, text = self._split(text)
        if self.completion_tokens > self._worker_request.stopping.min_tokens:
            text = self._stops.push(text)
            if self._stops.matched is not None:
                self.finish = FinishReason.STOP
        return reasoning + text

    def _split(self, text: str, last: bool = False) -> tuple[str, str]:
        """Splits text into (reasoning, answer), since stop strings apply only to the answer."""
        return self._splitter.split(text, last) if self._splitter else ("", text)

    def _limit_lines(self, lines: LineWatcher, text: str) -> str:
        text = lines.push(text, self._latest_s - self._first_s)
        if lines.reached:
            self.finish = FinishReason.LENGTH
        return text

    def _filter_phrases(self, phrases: PhraseFilter, text: str) -> str:
        text = phrases.push(text)
        self._cleared_chars += len(text)
        if phrases.blocked:
            self.finish = FinishReason.CONTENT_FILTER
        return text

    def _release_scored(self, scored: list[ScoredToken]) -> list[ScoredToken]:
        """Returns the scored tokens whose text the content filter has let through, and holds back the others.

        A logprob comes with its token's text, so it would otherwise leak a blocked phrase.
        """
        waiting, cleared = self._uncleared, []
        waiting.extend(scored)
        ended_clean = self.finish not in (None, FinishReason.CONTENT_FILTER)
        while waiting and (ended_clean or waiting[0].offset + len(waiting[0].decoded.text) <= self._cleared_chars):
            cleared.append(waiting.popleft())
        return cleared

    def _score(self, token: int, logprobs: TokenLogprobs | None) -> ScoredToken:
        return ScoredToken.of(token, self._decoded_chars, logprobs, self._tokenizer.decode_token)
