"""The messages between a frontend and a worker. They carry token ids, never text."""

from collections.abc import Iterator
from enum import Enum
from typing import Self, TypeAlias

from msgspec import Struct, msgpack

from .prompt import Prompt

AttemptId: TypeAlias = int
"""Names one try at one choice on one worker. Frontends pick ids at random, so they are unique in the fleet."""

MAX_TOP_LOGPROBS = 20

NO_TOKEN = -1
"""What is sampled from logits that hold NaN or +inf. The fault thus reaches the host with the tokens, at no cost."""

OUTPUT_BYTES = 4
"""The size of one number in an embedding, or of one score. Both are sent as little-endian float32."""

STUCK_S = 30.0
"""The least time that a step must have run for before its worker counts as stuck."""


class FinishReason(Enum):
    END_OF_SEQUENCE = "end_of_sequence"
    STOP = "stop"  # a stop string or a stop token
    LENGTH = "length"
    CANCELLED = "cancelled"
    CONTENT_FILTER = "content_filter"
    REPETITION = "repetition"  # the request asked for loops to be ended
    ERROR = "error"


class Sampling(Struct, frozen=True, omit_defaults=True):
    """A request's sampling settings. The random number for a token depends only on (seed, choice, position)."""

    seed: int = 0
    choice: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and `frequency_penalty` count generated tokens only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: dict[int, float] = {}


class Stopping(Struct, frozen=True, omit_defaults=True):
    """When a choice ends. The ending token is sent like any other, and cannot be sampled before `min_tokens`."""

    max_tokens: int
    min_tokens: int = 0
    eos_tokens: frozenset[int] = frozenset()
    stop_tokens: frozenset[int] = frozenset()


class ThinkingBudget(Struct, frozen=True):
    """Closes an answer's reasoning by force, if it is still open after `max_tokens` generated tokens."""

    max_tokens: int
    opening: str  # an answer has reasoning only if it starts with this; empty if the prompt has opened the reasoning
    ends: list[str]  # any of these texts ends the reasoning
    closing: list[int]  # the tokens of one of them


class Restrictions(Struct, frozen=True, omit_defaults=True):
    """Rules on which token may come next, apart from a grammar's."""

    allowed_tokens: list[int] | None = None  # None allows all
    bad_words: list[list[int]] = []  # the last token of each is banned where the generated tokens end with the others
    thinking: ThinkingBudget | None = None


class Tenant(Struct, frozen=True, array_like=True):
    """Whose share of the fleet a request uses. The default is that of a fleet with no keys."""

    id: str = ""  # opaque: it gives away neither a key nor its name
    weight: float = 1.0  # busy tenants are served tokens in proportion to their weights


class Sibling(Struct, frozen=True, array_like=True):
    """A further choice of the same prompt, as the fields in which it differs from the `Generate` that carries it."""

    attempt: AttemptId
    choice: int
    generated: list[int]


class Generate(Struct, frozen=True, tag=True, omit_defaults=True):
    """Asks a worker to generate one choice, and any `siblings`. `sharing.Unpacker` makes a request for each of those.

    The sequence's whole state follows from this message, so any worker can resume it at any point.
    """

    attempt: AttemptId
    prompt: Prompt
    sampling: Sampling
    stopping: Stopping
    generated: list[int] = []  # tokens from earlier attempts; they count towards `stopping`
    logprobs: int | None = None  # how many alternatives to report with each generated token
    logprob_tokens: list[int] = []  # the alternatives to report, in place of the likeliest
    after_sampling: bool = False  # report logprobs of the distribution that the token was sampled from
    prompt_logprobs: int | None = None  # alternatives for each prompt token; reported only if nothing is generated yet
    grammar: str | None = None  # in llguidance's form; it covers all the output, and ends with one of `eos_tokens`
    looser_grammars: list[str | None] = []  # each takes over if the one before it fails; None allows any token
    restrictions: Restrictions | None = None
    fetch_from: str | None = None  # the `blocks_address` of a worker that may have some of the KV
    offer_to: str | None = None  # the `blocks_address` of its likely decode worker, which may fetch during prefill
    admitted: bool = False  # the fleet has already taken this request on, so a full queue does not turn it away
    identity: str | None = None  # of the model that the frontend expects on this worker; None accepts any
    request_id: str = ""  # for logs
    tenant: Tenant = Tenant()
    priority: int = 0  # lower is served sooner
    sheddable: bool = False  # its client has been sent nothing, so it may still be `Refused` until its first `Delta`
    siblings: list[Sibling] = []  # they are accepted or refused with this one, and report no prompt logprobs
    rules_id: int | None = None  # names the grammars, biases and token lists, if the request's other prompts share them
    omits_rules: bool = False  # those are left out, since an earlier `Generate` with this `rules_id` had them

    @property
    def masked(self) -> bool:
        """Whether a grammar or `restrictions` may rule out some tokens."""
        return self.grammar is not None or self.restrictions is not None


class PoolingInput(Struct, frozen=True, array_like=True):
    """One input of an embedder or a reranker, special tokens included."""

    tokens: list[int]
    second_segment: int | None = None  # where the tokens of type 1 start, in a pair of texts
    skips_normalize: bool = False  # asks for the vector from before the model's closing Normalize module


class PoolingRequest(Struct, frozen=True, tag=True, omit_defaults=True):
    """Asks a worker to embed or score some inputs. One `Delta` answers them all, so a retry simply starts again."""

    attempt: AttemptId
    pooling_inputs: list[PoolingInput]
    admitted: bool = False
    identity: str | None = None
    request_id: str = ""
    tenant: Tenant = Tenant()
    priority: int = 0
    sheddable: bool = False


WorkerRequest: TypeAlias = Generate | PoolingRequest


class Cancel(Struct, frozen=True, tag=True):
    """Tells a worker to drop an attempt. There is no reply, and deltas that were under way may still arrive."""

    attempt: AttemptId


class Ping(Struct, frozen=True, tag=True):
    """Lists every attempt that this frontend still wants from this worker. The worker drops the rest."""

    attempts: list[AttemptId]


class Drain(Struct, frozen=True, tag=True):
    """Tells a worker to stop asking for work, and to exit once it has no attempt. Frontends move theirs if they can."""


class Hold(Struct, frozen=True, tag=True):
    """From the supervisor: for the next `SILENCE_S`, a worker drains only on the supervisor's own `Drain`.

    Until then it serves, and answers each `Hold` with `DrainAsked` if anyone else has asked it to drain.
    """


class DrainAsked(Struct, frozen=True, tag=True):
    """Asks the supervisor for a replacement, and for a `Drain` as soon as the pool can do without this worker."""


class Accepted(Struct, frozen=True, tag=True):
    """The worker has queued this attempt."""

    attempt: AttemptId


class Refused(Struct, frozen=True, tag=True):
    """The worker cannot run this `WorkerRequest`, and has sent no `Delta` of it. It may follow `Accepted`."""

    attempt: AttemptId
    reason: str
    retry_after_s: float | None = None  # set if the queue is full; otherwise no retry would help


class WrongModel(Struct, frozen=True, tag=True):
    """The request names a model identity that is not this worker's: it was meant for an earlier one at this address."""

    attempt: AttemptId


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """The logprobs at one position: before penalties, biases and temperature, unless `after_sampling` is set."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first
    rank: int | None = None  # for a prompt's token: how many tokens are at least as likely, itself included


class PackedLogprobs(Struct, frozen=True):
    """A prompt's logprobs as they travel, with each position still encoded.

    Decoded, those of a long prompt are millions of objects, which would stall a frontend and fill its memory.
    """

    positions: list[bytes]

    @classmethod
    def of(cls, logprobs: "list[TokenLogprobs] | PackedLogprobs") -> Self:
        return cls(list(map(msgpack.encode, logprobs)))

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[TokenLogprobs]:
        return map(msgpack.Decoder(TokenLogprobs).decode, self.positions)


class PromptReport(Struct, frozen=True):
    """What a worker reports about an attempt's prompt, in the attempt's first `Delta`."""

    cached_tokens: int
    logprobs: list[TokenLogprobs] | PackedLogprobs | None = None  # for each prompt token but the first
    queued_s: float = 0.0  # from its arrival at the worker to the first step that it was in


class Delta(Struct, frozen=True, array_like=True, gc=False):
    """What one step added to one attempt. `tokens` is empty only for pooling, an error or a `max_tokens` of 0."""

    attempt: AttemptId
    position: int  # how many generated tokens come before these
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish: FinishReason | None = None
    prompt: PromptReport | None = None  # set at position 0
    outputs: bytes | None = None  # for a `PoolingRequest`: each input's embedding or logit, in order
    fault: str | None = None  # the cause, for the client, of an error that the request itself caused
    failure: str | None = None  # the cause, for the client, of any other error that has a known one


class Deltas(Struct, frozen=True, tag=True):
    """All that one step produced for one frontend."""

    deltas: list[Delta]


class Pong(Struct, frozen=True, tag=True):
    """The reply to a `Ping`: each attempt's position after its last delta, or None if the worker does not hold it.

    A connection keeps messages in order, so a frontend that is at any other position has lost a message.
    """

    positions: dict[AttemptId, int | None]
    step_s: float = 0.0  # how long the engine has been in its current step
    expected_step_s: float = 0.0

    @property
    def stuck(self) -> bool:
        """Whether the engine's current step has run so much longer than expected that it is taken to hang."""
        return self.step_s > max(STUCK_S, 10 * self.expected_step_s)


ToWorker: TypeAlias = WorkerRequest | Cancel | Ping | Drain | Hold
FromWorker: TypeAlias = Accepted | Refused | WrongModel | Deltas | Pong
