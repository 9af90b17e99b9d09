"""Ordinary, slow and cancelling clients, which repeat a set of seeded requests and know what each should answer."""

import asyncio
import uuid
from collections import Counter
from typing import NamedTuple

import aiohttp
import msgspec

from tests.soak.deployment import LIMITED, UNLIMITED

HANG_S = 120
SALTS = 8  # with the tenants, they multiply the prefixes until no pool holds them all


class Answer(NamedTuple):
    fingerprint: str  # names the weights and the adapter's contents that gave it
    texts: dict[int, str]  # of each choice, with its finish reason at the end
    logprobs: dict[int, list[float]]

    def begins_with(self, start):
        return all(self.texts[index].startswith(text) for index, text in start.texts.items()) and all(
            self.logprobs[index][: len(logprobs)] == logprobs for index, logprobs in start.logprobs.items()
        )


class OverLimit(Exception):
    """The `LIMITED` tenant has been refused, as it should be at its limit."""


class Traffic:
    """Sends requests, and compares each answer with its twin: what the same version answered with no fault or cache."""

    def __init__(self, url, keys, requests):
        """`keys` has each tenant's key, and may change."""
        self._url, self._keys, self._requests = url, keys, requests
        self.twins = {}  # by request and fingerprint
        self.admitted = Counter()  # every request that got a 200, twins included, by tenant
        self.succeeded = Counter()  # by the client's behaviour
        self.matched = Counter()  # the same requests, by the key of their twin
        self.faults = Counter()
        self.refused = self.most_open = self._open = 0
        self._without_twin = []  # the answers of a version that has not been seen at rest

    async def __aenter__(self):
        timeout = aiohttp.ClientTimeout(sock_read=HANG_S)
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)

    async def __aexit__(self, *_):
        await self._session.close()

    async def learn_twins(self, at_once):
        """Learns the answers of the versions that are being served. Call it on a fleet at rest."""
        turns = asyncio.Semaphore(at_once)

        async def learn(request):
            async with turns:
                answer = await self.ask(request, UNLIMITED[0], uuid.uuid4().hex)
            assert self.twins.setdefault((request, answer.fingerprint), answer) == answer, "two twins differ"

        most_open = self.most_open
        await asyncio.gather(*map(learn, set(self._requests)))
        self.most_open = most_open  # which counts only clients

    def compare_the_rest(self):
        """Compares the answers that came before their twins. One that still has no twin is a fault."""
        while self._without_twin:
            self._compare(*self._without_twin.pop())

    async def client(self, tenant, rng, until):
        await asyncio.sleep(rng.uniform(0, 1))
        while not until.is_set():
            request = rng.choice(self._requests)
            behaviour = rng.choices(["ordinary", "cancelling", "slow"], [18, 1, 1])[0] if request.streams else "whole"
            await self.check(request, tenant, behaviour, rng)

    async def check(self, request, tenant, behaviour, rng):
        """Sends one request, and counts it as a success, a refusal or a fault."""
        events = rng.randint(1, 10) if behaviour == "cancelling" else None
        read_delay_s = rng.uniform(1, 3) if behaviour == "slow" else 0
        try:
            answer = await self.ask(request, tenant, rng.randrange(SALTS), events, read_delay_s)
        except OverLimit:
            self.refused += 1
            await asyncio.sleep(1)
        except (AssertionError, aiohttp.ClientError, TimeoutError) as fault:
            self.faults[f"{type(fault).__name__}: {str(fault).splitlines()[:1]}"] += 1
        else:
            if (request, answer.fingerprint) in self.twins:
                self._compare(request, behaviour, answer)
            else:
                self._without_twin.append((request, behaviour, answer))

    def _compare(self, request, behaviour, answer):
        name, twin = request.adapter or request.model, self.twins.get(key := (request, answer.fingerprint))
        if twin is None:
            self.faults[f"{answer.fingerprint} is no version of {name}"] += 1
        elif twin.begins_with(answer) if behaviour == "cancelling" else twin == answer:
            self.succeeded[behaviour] += 1
            self.matched[key] += 1
        else:
            self.faults[f"an answer of {name} differs from its twin"] += 1

    async def ask(self, request, tenant, salt, events=None, read_delay_s=0):
        """The answer to one request or, given `events`, its start."""
        body = b'{"cache_salt":"%s",%s' % (str(salt).encode(), request.body[1:])
        headers = {"Authorization": f"Bearer {self._keys[tenant]}", "Content-Type": "application/json"}
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        try:
            async with self._session.post(f"{self._url}/v1/{request.route}", data=body, headers=headers) as response:
                if response.status != 200:
                    error = await response.text()
                    if (response.status, tenant) == (429, LIMITED) and "at a time" in error:
                        raise OverLimit
                    raise AssertionError(f"{response.status} {error}")
                self.admitted[tenant] += 1
                if read_delay_s:
                    await asyncio.sleep(read_delay_s)
                return _answer(await _events(response, events) if request.streams else [await response.read()])
        finally:
            self._open -= 1


async def _events(response, limit):
    """The JSON of a stream's events: all of them, or the first `limit`."""
    if limit is None:
        lines = (await response.read()).splitlines()
        events = [line[6:] for line in lines if line.startswith(b"data: ")]
    else:
        events = []
        async for line in response.content:
            if line.startswith(b"data: "):
                events.append(line[6:].strip())
                if len(events) == limit and events[-1] != b"[DONE]":
                    return events
    assert events[-1:] == [b"[DONE]"], f"a stream broke off after {events[-1:]}"
    return events[:-1]


def _answer(bodies):
    fingerprints, texts, logprobs = set(), {}, {}
    for body in map(msgspec.json.decode, bodies):
        assert "error" not in body, body["error"]["message"]
        fingerprints.add(body.get("system_fingerprint"))
        for choice in body["choices"]:
            text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            finish = f"<{reason}>" if (reason := choice.get("finish_reason")) else ""
            texts[choice["index"]] = texts.get(choice["index"], "") + text + finish
            if scores := choice.get("logprobs"):
                values = scores.get("token_logprobs") or [each["logprob"] for each in scores.get("content") or ()]
                logprobs.setdefault(choice["index"], []).extend(values)
    assert len(fingerprints) == 1, f"one answer has the fingerprints {fingerprints}"
    return Answer(fingerprints.pop(), texts, logprobs)
