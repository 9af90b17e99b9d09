"""Compares an engine's logprobs with the reference's, in prefill and in decode."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...protocol.errors import SetupError
from ...protocol.generation import Generate, Sampling, Stopping, TokenLogprobs
from ...protocol.prompt import Prompt
from ...protocol.tokenizer import read_tokenizer
from ...worker.engine.engine import Engine
from ..perplexity import passages
from .reference import Reference, Rounding

PROMPT_LENGTHS = (11, 75, 300)  # within a block, across several, and across several tiles of attention
OUTPUTS = 24
_ALTERNATIVES = 5

_MEAN_MARGIN, _WORST_MARGIN = 3, 6
"""An engine's gaps may be this many times the rounded reference's, since it does not round in just the same places."""

_FLOAT32_MEAN, _FLOAT32_WORST = 5e-4, 5e-3
"""What the order of a sum in float32 may add to the gaps."""


class Scored(NamedTuple):
    """A prompt and its continuation, with an engine's logprobs for every token but the first."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[TokenLogprobs]


class Gap(NamedTuple):
    """How far logprobs are from the exact ones, over some positions, and how far rounding could take them."""

    mean: float
    worst: float
    allowed_mean: float
    allowed_worst: float

    @property
    def is_rounding(self) -> bool:
        return self.mean <= self.allowed_mean and self.worst <= self.allowed_worst  # which a NaN is not

    def __str__(self) -> str:
        return (
            f"off by {self.mean:.2g} on average and {self.worst:.2g} at worst; rounding explains "
            f"{'' if self.is_rounding else 'ONLY '}{self.allowed_mean:.2g} and {self.allowed_worst:.2g}"
        )


def random_prompts(vocab_size: int, context: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=length) for length in _lengths(context)]


def prose_prompts(folder: Path, context: int) -> list[list[int]]:
    """Prose in the model's own tokens. On random tokens a trained model is far more sensitive to rounding."""
    tokenizer = read_tokenizer(folder)
    opening = tokenizer.backend.encode("").ids[:1]
    if tokenizer.needs_bos and (bos := tokenizer.special_tokens.get("bos_token")):
        opening = tokenizer.backend.encode(bos, add_special_tokens=False).ids
    texts = (opening + tokenizer.backend.encode(text, add_special_tokens=False).ids for text in passages())
    return [tokens[:length] for tokens, length in zip(texts, _lengths(context), strict=False)]


def _lengths(context: int) -> list[int]:
    if context < OUTPUTS + 2:
        raise SetupError(f"The comparison needs a context of {OUTPUTS + 2} tokens, and the model has {context}.")
    return [min(length, context - OUTPUTS) for length in PROMPT_LENGTHS]


def score(engine: Engine, prompts: Sequence[list[int]]) -> list[Scored]:
    """Continues the prompts greedily, all in one batch."""
    sampling, stopping, top = Sampling(temperature=0), Stopping(OUTPUTS), _ALTERNATIVES
    requests = [
        Generate(attempt, Prompt(prompt), sampling, stopping, logprobs=top, prompt_logprobs=top)
        for attempt, prompt in enumerate(prompts)
    ]
    if problem := next(filter(None, map(engine.validate, requests)), None):
        raise SetupError(f"The model cannot run its own tokenizer's text. {problem}")
    streams, scored = engine.run(requests), []
    for attempt, prompt in enumerate(prompts):
        tokens, logprobs = list(prompt), []
        for delta in streams[attempt]:
            tokens += delta.tokens
            logprobs += [*((delta.prompt and delta.prompt.logprobs) or ()), *(delta.logprobs or ())]
        if len(logprobs) != len(prompt) + OUTPUTS - 1:
            raise SetupError(f"The engine gave {len(logprobs)} logprobs of {len(prompt) + OUTPUTS - 1}.")
        scored.append(Scored(tokens, len(prompt), logprobs))
    return scored


def compare(reference: Reference, rounding: Rounding, scored: Sequence[Scored]) -> dict[str, Gap]:
    """The gaps of prefill and of decode. What `rounding` explains is measured, since models differ widely in that."""
    ours, rounded = torch.cat([_gaps(reference, rounding, each) for each in scored], dim=1)
    # The prefill also produces the first new token.
    in_prefill = torch.cat([torch.arange(len(each.logprobs)) < each.prompt_length for each in scored])
    return {
        phase: Gap(
            float(ours[held].mean()),
            float(ours[held].max()),
            _MEAN_MARGIN * float(rounded[held].mean()) + _FLOAT32_MEAN,
            _WORST_MARGIN * float(rounded.max()) + _FLOAT32_WORST,  # of all positions, since that of a few is erratic
        )
        for phase, held in {"prefill": in_prefill, "decode": ~in_prefill}.items()
    }


def _gaps(reference: Reference, rounding: Rounding, scored: Scored) -> Tensor:
    """The engine's gaps and the rounded reference's: [2, positions].

    A position's gap is the mean distance from the exact logprobs of its own token and of the likeliest few.
    """
    rows = [[(token, each.logprob), *each.top] for token, each in zip(scored.tokens[1:], scored.logprobs, strict=True)]
    tokens = torch.tensor([[token for token, _ in row] for row in rows])
    ours = torch.tensor([[logprob for _, logprob in row] for row in rows])
    exact, rounded = (reference.logprobs(scored.tokens[:-1], each).gather(1, tokens) for each in (Rounding(), rounding))
    return (torch.stack([ours, rounded]) - exact).abs().mean(-1)
