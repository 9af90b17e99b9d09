"""A runner with a stated timing model in place of a model's arithmetic. Its tokens are made up."""

import hashlib
import math
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from ...protocol.adapter import Adapter, AdapterId, LoraSupport
from ...protocol.errors import SetupError
from ...protocol.generation import Generate, TokenLogprobs
from ...protocol.prompt import PromptImage
from ..engine.engine import Engine
from ..engine.image_runs import EncodeWork, Pixels, RunKey
from ..engine.step import Bitmasks, ModelRunnerOutput, SchedulerOutput
from ..kv_cache.allocation import BlockIds, ReqIndex
from .ngram import NgramProposer
from .simulated_timing import Timing

SIMULATED_BLOCK_BYTES = 64
"""The size of the dummy bytes that are transferred in place of a block's KV. A state's are in proportion."""


def modelled_block_bytes(engine: Engine) -> int:
    """The size of an engine's block or, if that is dummy bytes, of the block that they stand for."""
    is_dummy = engine.block_bytes == SIMULATED_BLOCK_BYTES
    return Timing().kv_bytes_per_token * engine.card.block_size if is_dummy else engine.block_bytes


class _RequestState(NamedTuple):
    request: Generate
    key: bytes  # everything that its tokens depend on, but for their positions


class SimulatedRunner:
    """Takes as long over each step and each copy as `timing` says, in real time."""

    lookahead = 1  # as on a GPU, the host's work overlaps the step before

    def __init__(self, timing: Timing, vocab_size: int, block_size: int, max_drafts: int = 0) -> None:
        self._timing = timing
        self._vocab_size = vocab_size
        self._every_token = (1 << vocab_size) - 1  # as a mask
        self._block_size = block_size
        self._requests: dict[ReqIndex, _RequestState] = {}
        self._proposer = NgramProposer(max_drafts)
        self._device = _Queue()
        self._bus = _Queue()

    def forward(self, step: SchedulerOutput) -> None:
        self._launched = step, self._device.enqueue(self._timing.step_s(step))
        for new in step.new_requests:
            self._requests[new.req_index] = _RequestState(new.request, _key(new.request))

    def sample(self, bitmasks: Bitmasks) -> Callable[[], ModelRunnerOutput]:
        step, wait = self._launched
        output = ModelRunnerOutput({}, {}, {})
        for chunk in step.chunks:
            request, key = self._requests[chunk.req_index]
            if chunk.prompt_logprob_ids:
                output.prompt_logprobs[chunk.req_index] = [
                    self._logprobs(each, request.prompt_logprobs or 0) for each in chunk.prompt_logprob_ids
                ]
            if chunk.num_samples:
                ends = range(chunk.end + 1 - chunk.num_samples, chunk.end + 1)
                masks = chunk.split_bitmasks(bitmasks[chunk.req_index]) if chunk.req_index in bitmasks else None
                output.tokens[chunk.req_index] = tokens = [
                    self._sample(request, key, end, masks[end - ends.start] if masks else None) for end in ends
                ]
                if request.logprobs is not None:
                    output.logprobs[chunk.req_index] = [self._sample_logprobs(token, request) for token in tokens]

        def result() -> ModelRunnerOutput:
            wait()
            return structs.replace(output, drafts=self._proposer.propose(step, output.tokens))

        return result

    def read_blocks(self, block_ids: BlockIds, out: memoryview) -> None:
        self._copy(block_ids, out)
        out[:] = bytes(len(out))

    def write_blocks(self, block_ids: BlockIds, contents: memoryview) -> None:
        self._copy(block_ids, contents)

    def load_adapter(self, store: Path, support: LoraSupport, slot: int, adapter_id: AdapterId) -> None:
        """Given its first two arguments, this is a `LoadAdapter`."""
        adapter = Adapter.from_store(store, adapter_id)
        if problem := support.problem_with(adapter.modules):
            raise SetupError(problem)
        self._bus.enqueue(len(adapter.packed) / self._timing.copy_bytes_per_s)()

    def occupy(self, prefill_tokens: float) -> None:
        """Delays the next step by as long as so many prompt tokens take."""
        self._device.enqueue(prefill_tokens / self._timing.prefill_tokens_per_s)

    def _copy(self, block_ids: BlockIds, wire: memoryview) -> None:
        (blocks, *slots), timing = block_ids, self._timing
        count = len(blocks) + sum(map(len, slots)) * timing.state_blocks
        if wire.nbytes != count * SIMULATED_BLOCK_BYTES:
            raise ValueError(f"{wire.nbytes} bytes are not {count} blocks of {SIMULATED_BLOCK_BYTES} bytes.")
        self._bus.enqueue(count * self._block_size * timing.kv_bytes_per_token / timing.copy_bytes_per_s)()

    def _sample(self, request: Generate, key: bytes, end: int, mask: bytes | None) -> int:
        """A token picked by hash, or the next after it that may be sampled."""
        position, stopping = end - len(request.prompt.tokens), request.stopping
        digest = hashlib.blake2b(position.to_bytes(8), key=key, digest_size=8).digest()
        token = int.from_bytes(digest) % self._vocab_size
        banned = stopping.eos_tokens | stopping.stop_tokens if position < stopping.min_tokens else frozenset()
        if mask is None and token not in banned:
            return token
        allowed = self._every_token
        if mask is not None:
            allowed &= int.from_bytes(mask, "little")
        allowed = allowed & ~sum(1 << each for each in banned if each < self._vocab_size) or allowed
        onwards = allowed >> token << token or allowed or 1
        return (onwards & -onwards).bit_length() - 1

    def _logprobs(self, token: int, alternatives: int) -> TokenLogprobs:
        """Gives `token` a probability of a half, the next id a quarter, and so on."""
        ranks = range(min(alternatives, self._vocab_size))
        half = math.log(0.5)
        return TokenLogprobs(half, [((token + rank) % self._vocab_size, (rank + 1) * half) for rank in ranks], 1)

    def _sample_logprobs(self, token: int, request: Generate) -> TokenLogprobs:
        logprobs = self._logprobs(token, request.logprobs or 0)
        ranks = sorted(((each - token) % self._vocab_size, each) for each in request.logprob_tokens)
        named = [(each, (rank + 1) * logprobs.logprob) for rank, each in ranks]
        return TokenLogprobs(logprobs.logprob, named or logprobs.top)


class SimulatedEncoder:
    """An `ImageEncoder` that reads no pixels. To encode a token takes half as long as to compute it."""

    max_run_tokens, capacity_tokens, is_bidirectional = 1 << 15, 1 << 16, False

    def __init__(self, runner: SimulatedRunner) -> None:
        self._runner = runner
        self._progress: dict[RunKey, float] = {}

    def cost(self, run_tokens: int) -> int:
        return -(-run_tokens // 2)

    def preprocess(self, image: PromptImage) -> Pixels:
        pixels: Pixels = Future()
        pixels.set_result(None)
        return pixels

    def encode(self, work: EncodeWork) -> None:
        self._runner.occupy((work.progress - self._progress.get(work.key, 0)) * self.cost(work.key.tokens))
        self._progress[work.key] = work.progress

    def drop(self, key: RunKey) -> None:
        self._progress.pop(key, None)


class SimulatedLink:
    """The network that a simulated worker lends over. Peers that fetch together share it."""

    def __init__(self, timing: Timing, block_size: int) -> None:
        self._timing = timing
        self._block_size = block_size
        self._ends_s = 0.0

    def delay_s(self, contents: memoryview, now_s: float) -> float:
        """How long until the blocks that these dummy bytes stand for would have arrived."""
        tokens = len(contents) // SIMULATED_BLOCK_BYTES * self._block_size
        self._ends_s = max(self._ends_s, now_s) + self._timing.fetch_s(tokens)
        return self._ends_s - now_s


class _Queue:
    """A device or bus that does one piece of work at a time. Each has a deadline, so late wake-ups do not add up."""

    def __init__(self) -> None:
        self._ends_s = 0.0
        self._lock = threading.Lock()

    def enqueue(self, duration_s: float) -> Callable[[], None]:
        """Returns a function that sleeps until this piece is done."""
        with self._lock:
            self._ends_s = ends_s = max(self._ends_s, time.monotonic()) + duration_s
        return lambda: time.sleep(max(ends_s - time.monotonic(), 0))


def _key(request: Generate) -> bytes:
    sampling = request.sampling
    stream = f"{sampling.seed}/{sampling.choice}/" if sampling.temperature else "greedy/"
    stream += request.prompt.adapter or ""
    tokens = struct.pack(f"<{len(request.prompt.tokens)}I", *request.prompt.tokens)
    return hashlib.blake2b(
        b"".join([stream.encode(), tokens, *(each.digest for each in request.prompt.images)])
    ).digest()
