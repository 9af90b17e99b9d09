"""Ordinary, slow and cancelling clients, which repeat a set of seeded requests and know what each should answer."""

import asyncio
from collections import Counter

import aiohttp
import msgspec

HANG_S = 120
SUBJECTS = "tides", "bread", "glaciers", "chess", "bees", "the violin", "comets", "bridges"
PREAMBLES = "", "You are a patient teacher who likes examples from the kitchen. " * 6, "Answer like a sailor. " * 12
FACT = {
    "type": "object",
    "properties": {"subject": {"type": "string"}, "facts": {"type": "array", "items": {"type": "string"}}},
    "required": ["subject", "facts"],
}


def seeded_requests(size, longest, rng):
    def request(seed):
        preamble, question = rng.choice(PREAMBLES), f"Tell me about {rng.choice(SUBJECTS)}."
        fields = {"seed": seed, "max_tokens": rng.randint(longest // 5, longest), "stream": seed % 8 != 7}
        chat = {"messages": [{"role": "user", "content": preamble + question}]}
        return [
            ("completions", fields | {"prompt": preamble + question, "ignore_eos": True}),
            ("completions", fields | {"prompt": preamble + question, "n": 2, "frequency_penalty": 0.4}),
            ("chat/completions", fields | chat | {"temperature": 0.7, "top_p": 0.9, "stop": ["\n\n"]}),
            ("chat/completions", fields | chat | {"temperature": 0}),
            ("chat/completions", fields | chat | {"response_format": _schema(FACT)}),
        ][seed % 5]

    return [request(seed) for seed in range(size)]


def _schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


class Traffic:
    def __init__(self, session, url, requests):
        self._session, self._url, self._requests = session, url, requests
        self._expected = []
        self.succeeded = Counter()  # requests, by the client's behaviour
        self.faults = Counter()
        self.most_open = self._open = 0

    async def learn_answers(self):
        self._expected = await asyncio.gather(*(self._ask(*request) for request in self._requests))
        self.most_open = 0

    async def client(self, rng, until):
        await asyncio.sleep(rng.uniform(0, 5))
        while not until.is_set():
            number = rng.randrange(len(self._requests))
            (route, fields), expected = self._requests[number], self._expected[number]
            behaviour = rng.choices(["ordinary", "cancelling", "slow"], [8, 1, 1])[0] if fields["stream"] else "whole"
            try:
                answer = await self._ask(
                    route,
                    fields | {"cache_salt": str(rng.randrange(8))},
                    events=rng.randint(1, 10) if behaviour == "cancelling" else None,
                    read_delay_s=rng.uniform(1, 6) if behaviour == "slow" else 0,
                )
                if behaviour == "cancelling":
                    assert all(expected[index].startswith(text) for index, text in answer.items()), "a start differs"
                else:
                    assert answer == expected, f"the answer to request {number} differs"
                self.succeeded[behaviour] += 1
            except (AssertionError, aiohttp.ClientError, TimeoutError) as fault:
                self.faults[f"{type(fault).__name__}: {str(fault).splitlines()[:1]}"] += 1

    async def _ask(self, route, fields, events=None, read_delay_s=0):
        """Sends one request, and returns each choice's text, which ends with its finish reason."""
        timeout = aiohttp.ClientTimeout(sock_read=HANG_S)
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        try:
            async with self._session.post(f"{self._url}/v1/{route}", json=fields, timeout=timeout) as response:
                assert response.status == 200, f"{response.status} {await response.text()}"
                if not fields["stream"]:
                    return _add({}, await response.read())
                texts = {}
                await asyncio.sleep(read_delay_s)
                async for line in response.content:
                    if line.startswith(b"data: [DONE]") or events == 0:
                        return texts
                    if line.startswith(b"data: "):
                        _add(texts, line[6:])
                        events = events and events - 1
                raise AssertionError("a stream broke off")
        finally:
            self._open -= 1


def _add(texts, body):
    answer = msgspec.json.decode(body)
    assert "error" not in answer, answer["error"]["message"]
    for choice in answer["choices"]:
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        finish = f"<{reason}>" if (reason := choice.get("finish_reason")) else ""
        texts[choice["index"]] = texts.get(choice["index"], "") + text + finish
    return texts
