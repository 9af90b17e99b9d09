"""Hands a prompt from a busy prefill worker to a decode worker, on a real model."""

from pathlib import Path
from statistics import median

from ...protocol.blocks import BLOCK_SIZE
from ...worker.settings import EngineSettings
from .driven_worker import DrivenWorker, driving, random_tokens

PROMPT_TOKENS = 2000


async def measure_handover(model: Path, runs: int) -> str:
    settings = EngineSettings(str(model), colocated_workers=2)
    async with driving(settings) as lender, driving(settings) as reader:
        times_s = [await hand_over(lender, reader, PROMPT_TOKENS, PROMPT_TOKENS) for _ in range(runs)]
    prefill_s, handover_s = map(median, zip(*times_s, strict=True))
    return (
        f"handover: {handover_s:.3f} s, {handover_s / prefill_s:.1%} of a prefill of {prefill_s:.2f} s "
        "(target: under 10%)"
    )


async def hand_over(lender: DrivenWorker, reader: DrivenWorker, tokens: int, other_tokens: int) -> tuple[float, float]:
    """Times a prompt's prefill, and then its next token on the `reader`. The `lender` goes on to other prompts."""
    assert lender.info
    expected = reader.blocks_fetched + tokens // BLOCK_SIZE
    prefilled = await lender.ask(prompt := random_tokens(tokens))
    others = [lender.send(random_tokens(other_tokens), max_tokens=30) for _ in range(2)]
    resumed = await reader.ask(prompt, 2, generated=prefilled.delta.tokens, fetch_from=lender.info.blocks_address)
    for attempt in others:
        lender.cancel(attempt)
    await reader.until(lambda: reader.blocks_fetched >= expected, "Some of the prompt was computed, and not fetched.")
    await lender.ask(random_tokens(1))  # so that the next prefill waits for no step of theirs
    return prefilled.first_token_s, resumed.first_token_s
