"""The named workloads, and the requests that a seed generates for each."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .paragraphs import PARAGRAPHS

# Vocabularies keep their special tokens at either end. These ids are ordinary in all the common ones.
TOKEN_IDS = range(1_000, 10_000)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    content: str


@dataclass(frozen=True)
class Request:
    prompt: list[int] | list[Message]  # of a completion, or of a chat
    output_tokens: int
    may_stop: bool = False  # if so, the model ends its answer, and `output_tokens` is only a limit

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], Message)


@dataclass(frozen=True)
class Group:
    """Clients that share a queue of requests. Each sends the next one as soon as its last has ended."""

    clients: int
    requests: int | None  # None makes it background load, which goes on until the other groups are done
    prompt_tokens: int  # after the shared prefix, if there is one
    output_tokens: int
    prefixes: int = 1
    prefix_tokens: int = 0

    @property
    def is_background(self) -> bool:
        return self.requests is None

    def make_requests(self, rng: random.Random) -> Iterator[Request]:
        prefixes = [rng.choices(TOKEN_IDS, k=self.prefix_tokens) for _ in range(self.prefixes)]
        for _ in itertools.islice(itertools.count(), self.requests):
            yield Request(rng.choice(prefixes) + rng.choices(TOKEN_IDS, k=self.prompt_tokens), self.output_tokens)

    def __str__(self) -> str:
        clients = "1 client" if self.clients == 1 else f"{self.clients} clients"
        requests = "in the background" if self.is_background else f"{self.requests} requests"
        prefix = f"one of {self.prefixes} shared {self.prefix_tokens:,}-token prefixes + " if self.prefix_tokens else ""
        return f"{clients}, {requests}, {prefix}{self.prompt_tokens:,} in, {self.output_tokens:,} out"


class Proofreading:
    """The `rewrite` workload: one client has paragraphs corrected, so most of each answer repeats its prompt.

    Edits to text and code do the same.
    """

    clients = 1
    is_background = False

    def make_requests(self, rng: random.Random) -> Iterator[Request]:
        task = "Correct the spelling mistakes in this paragraph. Keep everything else the same."
        for paragraph in PARAGRAPHS:
            role = f"Job {rng.randrange(10_000, 100_000)}. You are a careful proofreader."  # new to any cache
            yield Request([Message("system", role), Message("user", f"{task}\n\n{paragraph}")], 128, may_stop=True)

    def __str__(self) -> str:
        return f"1 client, {len(PARAGRAPHS)} chat requests, each to correct a paragraph, up to 128 out"


BATCH = Group(clients=32, requests=64, prompt_tokens=128, output_tokens=128)

WORKLOADS: dict[str, Sequence[Group | Proofreading]] = {
    "single": [Group(clients=1, requests=8, prompt_tokens=128, output_tokens=128)],
    "batch": [BATCH],
    "prefix": [Group(clients=8, requests=48, prefixes=4, prefix_tokens=1024, prompt_tokens=64, output_tokens=32)],
    "mixed": [
        Group(clients=4, requests=8, prompt_tokens=64, output_tokens=256),
        Group(clients=1, requests=None, prompt_tokens=1024, output_tokens=1),
    ],
    "rewrite": [Proofreading()],
}
DEFAULT_WORKLOADS = ("single", "batch", "prefix")


def describe(workload: str) -> str:
    return "; ".join(map(str, WORKLOADS[workload]))


def request_queues(workload: str, seed: int) -> list[tuple[Group | Proofreading, Iterator[Request]]]:
    """Each of a workload's groups, with an iterator over its requests.

    Every group has a generator of its own, so its prompts repeat no other's and don't depend on a server's timing.
    """
    return [
        (group, group.make_requests(random.Random(f"{seed}/{workload}/{index}")))
        for index, group in enumerate(WORKLOADS[workload])
    ]
