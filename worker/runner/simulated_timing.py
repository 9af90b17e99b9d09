"""The timing model of a simulated worker. Every command imports this module, so it imports no heavy library."""

import math

from msgspec import Struct

from ...protocol.blocks import BLOCK_SIZE
from ..engine.step import SchedulerOutput


class Timing(Struct, frozen=True):
    """How much a worker holds and how fast it goes. The defaults model an 8B model on an H100."""

    kv_tokens: int = 450_000
    prefill_tokens_per_s: float = 25_000
    step_base_s: float = 6e-3  # reading the weights
    context_token_s: float = 47e-9  # reading one token's KV
    fetch_bytes_per_s: float = 2.8e9
    kv_bytes_per_token: int = 131_072
    copy_bytes_per_s: float = 25e9  # between the device and the host
    state_blocks: int = 0  # a hybrid model's recurrent state is as large as this many blocks of KV

    @classmethod
    def fixed(cls, step_s: float | None) -> "Timing":
        """Every step takes `step_s`, whatever it holds. None gives the defaults."""
        return cls() if step_s is None else cls(prefill_tokens_per_s=math.inf, step_base_s=step_s, context_token_s=0)

    def step_s(self, step: SchedulerOutput) -> float:
        """The time to read the weights and each sequence's KV, and to read and write its state, plus prefill.

        A decode's arithmetic overlaps the reads, so it adds nothing.
        """
        prefill_tokens = sum(tokens for chunk in step.chunks if (tokens := chunk.end - chunk.start) > 1)
        context_tokens = sum(chunk.end for chunk in step.chunks)
        if step.states:
            context_tokens += (len(step.chunks) + len(step.states.targets)) * self.state_blocks * BLOCK_SIZE
        return self.step_base_s + context_tokens * self.context_token_s + prefill_tokens / self.prefill_tokens_per_s

    def fetch_s(self, tokens: int) -> float:
        return tokens * self.kv_bytes_per_token / self.fetch_bytes_per_s
