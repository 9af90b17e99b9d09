"""The replay's stand-in for a frontend: sends each request of a trace where the router says, and times its tokens."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from ...protocol.generation import AttemptId, Delta, Generate, Sampling, Stopping
from ...protocol.prompt import Prompt, block_hashes
from ...protocol.routing import Placement, Role, Route, WorkerId
from ...router.core import Router
from ..trace import Request, Trace
from .clock import Clock
from .figures import Served
from .policies import POLICIES, DynamoLoad
from .settings import PolicyName, Setup
from .worker import MODEL, ReplayContext, VirtualWorker


def run(trace: Trace, policy: PolicyName, setup: Setup) -> list[Served]:
    """Replays a trace under one policy. Returns every request's timings, in the order in which they ended."""
    return _Fleet(trace, policy, setup).run()


@dataclass(slots=True)
class _Stream:
    request: Request
    prompt: Prompt
    own_token: int  # in no other request; it is all that this one generates
    arrived_s: float
    first_token_s: float = 0.0
    cached_tokens: int = 0


class _Fleet:
    def __init__(self, trace: Trace, policy: PolicyName, setup: Setup) -> None:
        self._block_size = trace.block_size
        self._clock = Clock()
        self._dynamo_load = DynamoLoad()
        self._router = Router(POLICIES[policy](self._dynamo_load, setup.disaggregate))
        self._workers: dict[WorkerId, VirtualWorker] = {}
        self._numbers = itertools.count()  # for attempts and for tokens
        self._token_of: defaultdict[int | str, int] = defaultdict(self._numbers.__next__)  # by hash id
        self._attempts: dict[AttemptId, tuple[_Stream, Placement]] = {}
        self._served: list[Served] = []
        replay = ReplayContext(self._clock, self._router, self._workers, setup, trace.block_size, self._receive)
        self._card = replay.card
        for number in range(setup.workers + setup.prefill_workers):
            role: Role = "both" if number < setup.workers else "prefill"
            self._workers[str(number)] = VirtualWorker(str(number), role, replay)
        for request, arrival_s in zip(trace.requests, trace.arrivals_s(setup.speed), strict=True):
            self._clock.call_at(arrival_s, partial(self._arrive, request))

    def run(self) -> list[Served]:
        self._clock.run()
        assert not self._attempts, f"{len(self._attempts)} requests never ended"
        return self._served

    def _arrive(self, request: Request) -> None:
        """Makes a prompt for a trace's request, and places it. Each hash id becomes a block of one repeated token."""
        prompt: list[int] = []
        for hash_id in request.hash_ids:
            prompt += [self._token_of[hash_id]] * self._block_size
        own_token = next(self._numbers)
        prompt = prompt[: request.input_length] + [own_token] * (request.input_length - len(prompt))
        self._place(_Stream(request, Prompt(prompt), own_token, self._clock.now_s), generated=[])

    def _place(self, stream: _Stream, generated: list[int], source: WorkerId | None = None) -> None:
        attempt, tokens = next(self._numbers), len(stream.prompt.tokens) + len(generated)
        blocks = {self._card.kv_key: block_hashes(stream.prompt, self._card, generated)}
        route = Route(attempt, MODEL, tokens, blocks, source=source, resuming=bool(generated))
        placement = self._router.place(route, self._clock.now_s)
        assert placement.worker is not None
        self._attempts[attempt] = stream, placement
        wanted = stream.request.output_length
        sampling, stopping = Sampling(stream.own_token), Stopping(min(wanted, 1) if placement.prefill_only else wanted)
        request = Generate(attempt, stream.prompt, sampling, stopping, generated, fetch_from=placement.fetch_from)
        self._workers[placement.worker].submit(request)

    def _receive(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if delta.prompt is not None:
                stream, _ = self._attempts[delta.attempt]
                stream.first_token_s, stream.cached_tokens = self._clock.now_s, delta.prompt.cached_tokens
                self._dynamo_load.end_prefill(delta.attempt)
            if delta.finish is not None:
                self._end_attempt(delta)

    def _end_attempt(self, last: Delta) -> None:
        stream, placement = self._attempts.pop(last.attempt)
        self._dynamo_load.close(last.attempt)
        gaps = stream.request.output_length - 1
        if placement.prefill_only and gaps > 0:
            self._place(stream, last.tokens, source=placement.worker)
            return
        tpot_s = (self._clock.now_s - stream.first_token_s) / gaps if gaps > 0 else None
        ttft_s = stream.first_token_s - stream.arrived_s
        self._served.append(Served(len(stream.prompt.tokens), stream.cached_tokens, ttft_s, tpot_s))
