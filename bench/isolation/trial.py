"""Sends one case to a server, while it watches another stream and the frontends' memory."""

import asyncio
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import NoReturn

import aiohttp
import msgspec
import psutil

from ..processes import cpu_time_s
from ..stream import error_message
from .cases import GENERATOR, Case

MAX_GAP_S = 0.25
MAX_GROWTH_BYTES = 300 * 10**6
READ_TIMEOUT_S = 60
"""A server that sends nothing for this long is taken to be frozen."""

_SAMPLE_S = 0.02
_END_BYTES = 2048
_USAGE = re.compile(rb'"(?:completion|output)_tokens":(\d+)')
_OTHER_STREAM = {"model": GENERATOR, "prompt": "x", "max_tokens": -1, "ignore_eos": True, "stream": True}


@dataclass
class Outcome:
    """What one case did to the server and to the other stream."""

    longest_gap_s: float = 0.0  # in the other stream
    growth_bytes: int = 0  # the peak of the frontends' resident memory, less what they held before the first case
    cpu_s: float = 0.0  # of the frontends, with their work for the other stream
    answer_bytes: int = 0
    flaw: str | None = None  # why the answer is not the full one

    @property
    def passed(self) -> bool:
        return self.flaw is None and self.longest_gap_s < MAX_GAP_S and self.growth_bytes < MAX_GROWTH_BYTES


class Trials:
    """Runs cases against one server, whose frontends are the processes `pids`."""

    def __init__(self, http: aiohttp.ClientSession, url: str, pids: Sequence[int]) -> None:
        self._http = http
        self._url = url
        self._frontends = [psutil.Process(pid) for pid in pids]
        self._idle_bytes = self._resident_bytes()

    async def run(self, case: Case) -> Outcome:
        outcome, body, token_came = Outcome(), msgspec.json.encode({"model": case.model} | case.body), asyncio.Event()
        try:
            async with asyncio.TaskGroup() as group:
                watchers = [self._watch_stream(outcome, token_came), self._watch_memory(outcome)]
                tasks = list(map(group.create_task, watchers))
                await token_came.wait()
                before_s = cpu_time_s(self._frontends)
                for _ in range(case.repeats):
                    outcome.flaw = outcome.flaw or await self._send(case, body, outcome)
                outcome.cpu_s = cpu_time_s(self._frontends) - before_s
                token_came.clear()
                await token_came.wait()  # a gap counts only once it has ended
                for task in tasks:
                    task.cancel()
        except* (aiohttp.ClientError, TimeoutError, psutil.NoSuchProcess) as errors:
            outcome.flaw = f"{type(error := errors.exceptions[0]).__name__}: {error}"
        return outcome

    async def _send(self, case: Case, body: bytes, outcome: Outcome) -> str | None:
        """Sends the request, and returns what is wrong with its answer. Only the answer's ends are kept."""
        payload = aiohttp.BytesPayload(body, content_type="application/json")
        async with self._http.post(self._url + case.path, data=payload) as response:
            await asyncio.sleep(case.unread_s)
            head = tail = b""
            async for chunk in response.content.iter_any():
                outcome.answer_bytes += len(chunk)
                head, tail = head + chunk[: _END_BYTES - len(head)], (tail + chunk[-_END_BYTES:])[-_END_BYTES:]
        if response.status != HTTPStatus.OK:
            overflows = case.may_overflow and b"context_length_exceeded" in tail
            return None if overflows else f"HTTP {response.status}: {error_message(tail)}"
        tokens = int(found[1]) if (found := _USAGE.search(tail) or _USAGE.search(head)) else 0
        return None if case.tokens in (None, tokens) else f"{tokens} tokens of {case.tokens}"

    async def _watch_stream(self, outcome: Outcome, token_came: asyncio.Event) -> NoReturn:
        """Reads an ordinary stream, and another whenever that fills the context."""
        while True:
            async with self._http.post(f"{self._url}/v1/completions", json=_OTHER_STREAM) as response:
                response.raise_for_status()
                last_s = None
                async for line in response.content:
                    if line.startswith(b'data: {"error"'):
                        raise aiohttp.ClientPayloadError(f"the other stream failed: {error_message(line[6:])}")
                    if line.startswith(b"data:"):
                        now_s = time.perf_counter()
                        outcome.longest_gap_s, last_s = max(outcome.longest_gap_s, now_s - (last_s or now_s)), now_s
                        token_came.set()

    async def _watch_memory(self, outcome: Outcome) -> NoReturn:
        while True:
            outcome.growth_bytes = max(outcome.growth_bytes, self._resident_bytes() - self._idle_bytes)
            await asyncio.sleep(_SAMPLE_S)

    def _resident_bytes(self) -> int:
        return sum(frontend.memory_info().rss for frontend in self._frontends)
