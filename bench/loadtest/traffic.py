"""What a load test sends, and when. It all follows from the seed, so clients divide it without communicating."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from ..trace import Trace
from ..workloads import TOKEN_IDS, Message, Request

# Each is one token, with its space, in the common vocabularies.
_WORDS = (  # noqa: SIM905
    "air bank boat book bread bridge city class cloud coast day door dream earth farm field fire fish floor food "
    "forest friend game garden glass gold grass hand hill home horse house ice island key king lake land letter light "
    "map market milk moon morning music night north paper park plant rain river road rock room salt school sea ship "
    "sky snow song south star stone storm story street summer sun table town train tree wall water wind window winter"
).split()


class Load(Struct, frozen=True):
    """One point of a sweep: a request rate or a trace's speed, and a limit on concurrency."""

    request_rate: float | None = None  # None sends as fast as `max_concurrency` allows
    max_concurrency: int | None = None
    speed: float | None = None  # of a trace

    def __str__(self) -> str:
        parts = {"/s": self.request_rate, "x speed": self.speed, " at once": self.max_concurrency}
        return ", ".join(f"{value:g}{unit}" for unit, value in parts.items() if value) or "all at once"


class Synthetic(Struct, frozen=True):
    """Made-up traffic: prompts of random token ids or, with `turns`, conversations in random words."""

    input_tokens: int = 128
    output_tokens: int = 128
    prefix_tokens: int = 0  # which all prompts share, before their own
    range_ratio: float = 0.0  # each length is drawn from within this share of its mean
    burstiness: float = 1.0  # the shape of the gamma distribution of waits: 1 is Poisson, and infinity is even
    turns: int | None = None
    think_s: float = 0.0

    def arrivals_s(self, load: Load, seed: str) -> Iterator[float]:
        rng, due_s = random.Random(seed), 0.0
        while True:
            yield due_s
            wait = 1.0 if self.burstiness == math.inf else rng.gammavariate(self.burstiness, 1 / self.burstiness)
            due_s += wait / (load.request_rate or math.inf)

    def requests(self, index: int, seed: str) -> list[Request]:
        shared, own = random.Random(f"{seed}/prefix"), random.Random(f"{seed}/{index}")

        def near(mean: int) -> int:
            return max(1, round(mean * own.uniform(1 - self.range_ratio, 1 + self.range_ratio)))

        if self.turns is None:
            prompt = shared.choices(TOKEN_IDS, k=self.prefix_tokens) + own.choices(TOKEN_IDS, k=near(self.input_tokens))
            return [Request(prompt, near(self.output_tokens))]
        turns = [[Message("user", _text(own, near(self.input_tokens)))] for _ in range(self.turns)]
        if self.prefix_tokens:
            turns[0].insert(0, Message("system", _text(shared, self.prefix_tokens)))
        return [Request(messages, near(self.output_tokens)) for messages in turns]

    def __str__(self) -> str:
        kind = "Random prompts" if self.turns is None else f"Chats of {self.turns} turns, each"
        prefix = f"{self.prefix_tokens:,} shared + " if self.prefix_tokens else ""
        spread = f", give or take {self.range_ratio:.0%}" if self.range_ratio else ""
        thinking = f", with {self.think_s:g} s between turns" if self.think_s else ""
        return f"{kind} of {prefix}{self.input_tokens:,} tokens, and {self.output_tokens:,} out{spread}{thinking}"


class Recorded(Struct, frozen=True):
    """Traffic from a trace. Each hash id becomes its own random tokens, so prompts share what the originals did."""

    name: str
    trace: Trace
    length_scale: float = 1.0

    def arrivals_s(self, load: Load, seed: str) -> Iterator[float]:
        return self.trace.arrivals_s(load.speed or 1)

    def requests(self, index: int, seed: str) -> list[Request]:
        original, block_size = self.trace.requests[index], max(1, round(self.trace.block_size * self.length_scale))
        length = math.ceil(original.input_length * block_size / self.trace.block_size)
        prompt: list[int] = []
        for hash_id in original.hash_ids:
            prompt += random.Random(f"{seed}/block/{hash_id}").choices(TOKEN_IDS, k=block_size)
        prompt += random.Random(f"{seed}/{index}").choices(TOKEN_IDS, k=length - len(prompt))
        return [Request(prompt[:length], max(1, round(original.output_length * self.length_scale)))]

    def __str__(self) -> str:
        scale = "" if self.length_scale == 1 else f", at {self.length_scale:g} times its lengths"
        return f"The trace {self.name}{scale}"


class Session(NamedTuple):
    """One request, or a conversation's turns. Each turn's request holds only the messages that it adds."""

    number: int
    due_s: float
    requests: list[Request]


class Stage(Struct, frozen=True):
    """One load on one server. Stages share no prompt unless they differ only in their server."""

    url: str
    traffic: Synthetic | Recorded
    load: Load
    seed: int
    num_prompts: int | None = None
    duration_s: float | None = None

    @property
    def is_chat(self) -> bool:
        return isinstance(self.traffic, Synthetic) and self.traffic.turns is not None

    @property
    def is_closed_loop(self) -> bool:
        """Whether the stage has no arrival schedule, so that each session is due when a slot comes free."""
        return self.load.request_rate is None and self.load.speed is None

    @property
    def think_s(self) -> float:
        return self.traffic.think_s if isinstance(self.traffic, Synthetic) else 0.0

    def admits(self, due_s: float) -> bool:
        """Whether a request that is due at this time falls within the stage's duration."""
        return self.duration_s is None or due_s < self.duration_s

    def sessions(self, client: int = 0, clients: int = 1) -> Iterator[Session]:
        """Yields one client's share of the sessions. Together the clients send what one would, at the same times."""
        seed = f"{self.seed}/{self.load}"
        arrivals_s = itertools.takewhile(self.admits, self.traffic.arrivals_s(self.load, seed))
        for number, due_s in itertools.islice(enumerate(arrivals_s), client, self.num_prompts, clients):
            yield Session(number, due_s, self.traffic.requests(number, seed))

    def slots(self, client: int, clients: int) -> int | None:
        """One client's share of `max_concurrency`, or None if there is no limit."""
        return self.load.max_concurrency and len(range(client, self.load.max_concurrency, clients))


def _text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words))
