"""The messages between a frontend and a worker. They speak of token ids, never of text."""

from enum import Enum
from typing import TypeAlias

from msgspec import Struct

from .prompt import Prompt

AttemptId: TypeAlias = int
"""One try at one choice on one worker. Frontends draw it at random, so it is unique in the fleet."""

MAX_TOP_LOGPROBS = 20

OUTPUT_BYTES = 4
"""Of each number in an embedding, or of a score: they travel as little-endian float32."""

STUCK_S = 30.0
"""No step that has taken less than this counts as stuck."""


class FinishReason(Enum):
    END_OF_SEQUENCE = "end_of_sequence"
    STOP = "stop"  # a stop string or a stop token
    LENGTH = "length"
    CANCELLED = "cancelled"
    CONTENT_FILTER = "content_filter"
    ERROR = "error"


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How each token is chosen. The draw for a token comes from (seed, choice, position) and nothing else."""

    seed: int = 0
    choice: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: dict[int, float] = {}


class Stopping(Struct, frozen=True, omit_defaults=True):
    """When a choice ends. The token that ends it is sent like any other; none can be drawn before `min_tokens`."""

    max_tokens: int
    min_tokens: int = 0
    eos_tokens: frozenset[int] = frozenset()
    stop_tokens: frozenset[int] = frozenset()


class Generate(Struct, frozen=True, tag=True, omit_defaults=True):
    """Produce one choice. Its whole state follows from this message, so any worker can take it up at any point."""

    attempt: AttemptId
    prompt: Prompt
    sampling: Sampling
    stopping: Stopping
    generated: list[int] = []  # by earlier attempts; they count towards `stopping`
    logprobs: int | None = None  # how many alternatives to report with each generated token
    after_sampling: bool = False  # those logprobs are of the distribution that the token was drawn from
    prompt_logprobs: int | None = None  # the same for the prompt; reported only if nothing is generated yet
    grammar: str | None = None  # in llguidance's form; it covers all the output, and ends with one of `eos_tokens`
    fetch_from: str | None = None  # the `blocks_address` of a worker that may have some of the KV
    admitted: bool = False  # the fleet has already taken this request on, so a full queue does not turn it away
    identity: str | None = None  # of the model that the frontend takes this worker to have; None is any
    request_id: str = ""  # for logs


class PoolingInput(Struct, frozen=True, array_like=True):
    """One input of an embedder or a reranker, special tokens included."""

    tokens: list[int]
    second_segment: int | None = None  # where the tokens of type 1 start, in a pair of texts
    skips_normalize: bool = False  # asks for the vector from before the model's closing Normalize module


class PoolingRequest(Struct, frozen=True, tag=True, omit_defaults=True):
    """Embed or score some passages. One `Delta` answers for them all, so another attempt simply starts again."""

    attempt: AttemptId
    pooling_inputs: list[PoolingInput]
    admitted: bool = False
    identity: str | None = None
    request_id: str = ""


WorkerRequest: TypeAlias = Generate | PoolingRequest


class Cancel(Struct, frozen=True, tag=True):
    """Drop an attempt. There is no reply, and deltas that were under way may still arrive."""

    attempt: AttemptId


class Ping(Struct, frozen=True, tag=True):
    """Every attempt that this frontend still wants from this worker. The worker drops the rest."""

    attempts: list[AttemptId]


class Drain(Struct, frozen=True, tag=True):
    """Ask for no more work, and exit once no attempt is left. Frontends move their attempts if they can."""


class Accepted(Struct, frozen=True, tag=True):
    attempt: AttemptId


class Refused(Struct, frozen=True, tag=True):
    """The worker cannot run this `WorkerRequest`, and has not begun to."""

    attempt: AttemptId
    reason: str
    retry_after_s: float | None = None  # set if the queue is full; otherwise no retry would help


class WrongModel(Struct, frozen=True, tag=True):
    """The request names another identity than this worker's, so it was meant for an earlier worker at this address."""

    attempt: AttemptId


class TokenLogprobs(Struct, frozen=True, array_like=True):
    """Log-probabilities at one position: as a rule the model's own, before penalties, biases and temperature."""

    logprob: float
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


class PromptReport(Struct, frozen=True):
    cached_tokens: int
    logprobs: list[TokenLogprobs] | None = None  # for each prompt token but the first
    queued_s: float = 0.0  # from its arrival at the worker to the first step that it was in


class Delta(Struct, frozen=True, array_like=True):
    """What one step added to one attempt. `tokens` is empty only for pooling, an error or a `max_tokens` of 0."""

    attempt: AttemptId
    position: int  # how many generated tokens come before these
    tokens: list[int]
    logprobs: list[TokenLogprobs] | None = None
    finish: FinishReason | None = None
    prompt: PromptReport | None = None  # set at position 0
    outputs: bytes | None = None  # for a `PoolingRequest`: each passage's embedding or logit, in order
    fault: str | None = None  # with an error that is the request's own: the cause, for the client


class Deltas(Struct, frozen=True, tag=True):
    """All that one step produced for one frontend."""

    deltas: list[Delta]


class Pong(Struct, frozen=True, tag=True):
    """For each attempt in the `Ping`, the position after its last delta, or None if the worker does not hold it.

    A connection keeps its order, so a frontend that is at any other position has lost a message.
    """

    positions: dict[AttemptId, int | None]
    step_s: float = 0.0  # how long the engine has been in its current step
    expected_step_s: float = 0.0

    @property
    def stuck(self) -> bool:
        return self.step_s > max(STUCK_S, 10 * self.expected_step_s)


ToWorker: TypeAlias = WorkerRequest | Cancel | Ping | Drain
FromWorker: TypeAlias = Accepted | Refused | WrongModel | Deltas | Pong
