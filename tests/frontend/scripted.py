"""A worker that keeps to the protocol but computes nothing: its tokens come from a script."""

import random
import struct
from dataclasses import dataclass

from tokenyard.protocol.generation import (
    Accepted,
    Cancel,
    Delta,
    Deltas,
    Drain,
    FinishReason,
    Generate,
    PackedLogprobs,
    Ping,
    Pong,
    PoolingRequest,
    PromptReport,
    Refused,
    TokenLogprobs,
    WrongModel,
)
from tokenyard.protocol.sharing import Unpacker

EOS = 2  # SmolLM2's <|im_end|>
WORDS = range(1000, 40_000)  # none of them is special


def sampled(sampling, position, identity="weights"):
    """The token of a worker with no script. Like real sampling, it depends on the model, seed, choice and position."""
    model = "" if identity == "weights" else identity
    return random.Random(f"{model}{sampling.seed} {sampling.choice} {position}").choice(WORDS)


def scores(token, alternatives, named=()):
    """Made-up logprobs: the token has -0.5, and is likelier than its alternatives, which are the first `WORDS`."""
    others = [(other, -1.0 - rank) for rank, other in enumerate(WORDS[:alternatives])]
    top = [(other, -9.0) for other in named] or [(token, -0.5), *others][:alternatives]
    return TokenLogprobs(-0.5, top, rank=1)


@dataclass
class Run:
    """An attempt in progress on a scripted worker."""

    request: Generate
    position: int


class ScriptedWorker:
    """A worker with no socket and no clock. It talks to one frontend, through `receive` and `send`."""

    def __init__(self, send, identity):
        self.identity = identity
        self.script = None  # the tokens before `EOS`, or a function from a request to them; None to sample them
        self.pause_at = None  # the position that no choice gets past
        self.encode = lambda pooling_input: [len(pooling_input.tokens), pooling_input.tokens[1], 12]
        self.tokens_per_step = 1
        self.cached_tokens = 0
        self.queued_s = 0.0
        self.refusal = None  # (reason, retry_after_s) for each request that is not yet admitted
        self.sheds = None  # (reason, retry_after_s) for each accepted request that may be shed
        self.step_s = 0.0
        self.draining = False
        self.messages = []  # every `WorkerRequest` received
        self.requests = []  # the same, unpacked
        self.unpacker = Unpacker()
        self.runs = {}
        self._send = send

    def receive(self, message):
        match message:
            case Generate() | PoolingRequest() if message.identity != self.identity:
                self._send(WrongModel(message.attempt))
            case Generate() | PoolingRequest():
                self.messages.append(message)
                self.requests += (requests := self.unpacker.requests(message))
                if self.refusal and not message.admitted:
                    self._send(Refused(message.attempt, *self.refusal))
                else:
                    for request in requests:
                        self.runs[request.attempt] = Run(request, len(getattr(request, "generated", ())))
                        self._send(Accepted(request.attempt))
            case Cancel(attempt):
                self.runs.pop(attempt, None)
            case Ping(attempts):
                self.runs = {attempt: run for attempt, run in self.runs.items() if attempt in attempts}
                positions = {attempt: run.position for attempt, run in self.runs.items()}
                self._send(Pong({attempt: positions.get(attempt) for attempt in attempts}, self.step_s))
            case Drain():
                self.draining = True

    def step(self):
        for attempt in [attempt for attempt, run in self.runs.items() if self.sheds and run.request.sheddable]:
            del self.runs[attempt]
            self._send(Refused(attempt, *self.sheds))
        running = [run for run in self.runs.values() if self.pause_at is None or run.position < self.pause_at]
        if running:
            self._send(Deltas([self._advance(run) for run in running]))

    def fail(self, fault=None):
        """Ends every attempt in an error."""
        runs, self.runs = self.runs, {}
        self._send(
            Deltas(
                [
                    Delta(attempt, run.position, [], finish=FinishReason.ERROR, fault=fault)
                    for attempt, run in runs.items()
                ]
            )
        )

    def _advance(self, run):
        if isinstance(run.request, PoolingRequest):
            del self.runs[run.request.attempt]
            numbers = [number for pooling_input in run.request.pooling_inputs for number in self.encode(pooling_input)]
            return Delta(
                run.request.attempt, 0, [], None, FinishReason.STOP, outputs=struct.pack(f"<{len(numbers)}f", *numbers)
            )
        request, start, tokens = run.request, run.position, []
        finish = None if request.stopping.max_tokens else FinishReason.LENGTH
        while finish is None and len(tokens) < self.tokens_per_step:
            tokens.append(self._token(request, run.position))
            run.position += 1
            finish = _finish(request.stopping, tokens[-1], run.position)
        if finish:
            del self.runs[request.attempt]
        logprobs = (
            None
            if request.logprobs is None
            else [scores(token, request.logprobs, request.logprob_tokens) for token in tokens]
        )
        return Delta(request.attempt, start, tokens, logprobs, finish, None if start else self._report(request))

    def _token(self, request, position):
        if self.script is None:
            return sampled(request.sampling, position, self.identity)
        script = self.script(request) if callable(self.script) else self.script
        token = script[position] if position < len(script) else EOS
        forbidden = position < request.stopping.min_tokens and token in request.stopping.eos_tokens
        return WORDS[0] if forbidden else token

    def _report(self, request):
        if request.prompt_logprobs is None:
            return PromptReport(self.cached_tokens, queued_s=self.queued_s)
        logprobs = [scores(token, request.prompt_logprobs) for token in request.prompt.tokens[1:]]
        return PromptReport(0, PackedLogprobs.of(logprobs))


def _finish(stopping, token, generated):
    if token in stopping.eos_tokens:
        return FinishReason.END_OF_SEQUENCE
    if token in stopping.stop_tokens:
        return FinishReason.STOP
    return FinishReason.LENGTH if generated >= stopping.max_tokens else None
