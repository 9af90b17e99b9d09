"""A short benchmark of one engine: a prompt, one sequence and a batch, each timed once."""

from typing import NamedTuple

from ...worker.engine.engine import Engine
from ...worker.settings import Device
from ..engine_timing import random_requests, timed


class _Sizes(NamedTuple):
    prompt: int
    outputs: int
    batch: int


_SIZES: dict[Device, _Sizes] = {"cpu": _Sizes(256, 32, 16), "cuda": _Sizes(4096, 256, 128)}


def measure_speed(engine: Engine, device: Device) -> list[str]:
    """A line for each rate. The sequences that decode start from one token, so their contexts are short."""
    run, sizes, vocab_size, room = timed(engine), _SIZES[device], engine.card.vocab_size, engine.limits.model_len - 1
    prompt, outputs = min(sizes.prompt, room), min(sizes.outputs, room)
    rate = prompt / run(random_requests([prompt], 1, vocab_size))
    lines = [f"{rate:,.0f} tokens/s for a prompt of {prompt:,}"]
    for count in 1, min(sizes.batch, engine.limits.sequences):
        rate = count * outputs / run(random_requests([1] * count, outputs, vocab_size, seed=count))
        lines.append(f"{rate:,.1f} output tokens/s for {count} {'sequence' if count == 1 else 'sequences'}")
    return lines
