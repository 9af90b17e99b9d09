"""Times a decode step in whichever Tokenyard is on the path. It is run by its file's name, to work in a release too.

A step is all that the engine's thread does for it: scheduling, filling the inputs, launching, reading the tokens and
reporting. Triton's launches and the replays of graphs do nothing, and tensors are in the host's memory.
"""

import gc
import random
import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from triton.runtime import KernelInterface

_NAMES = {
    "current": ("worker.startup.loading:load", "worker.ops.cuda.device:DeviceProperties", "protocol.prompt:Prompt"),
    "release": ("worker.loading:load", "worker.ops.cuda.device:Card", ""),
}
"""Where each tree has the names that differ between them."""


class FreeDevice:
    """An H100 on which work takes no time, and every sampled token is 0."""

    place = torch.device("cpu")

    def __init__(self, properties: Callable[..., object]) -> None:
        self.properties = self.card = properties("H100", 90, 132, 80 << 30)

    def free_bytes(self) -> int:
        return 80 << 30

    def held_bytes(self) -> int:
        return 0

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).clone()

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        zeros = torch.zeros_like(tensor)
        return lambda: zeros

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        result = function()
        return lambda: result


def time_step_s(tree: str, model: str, rows: int, steps: int) -> float:
    load, properties, prompt = map(_find, _NAMES[tree])
    generation = _find("protocol.generation")
    KernelInterface.__getitem__ = lambda *_: lambda *_, **__: None
    torch.set_num_threads(1)
    settings = _find("worker.settings:EngineSettings")(model, max_num_seqs=rows, kv_cache_memory_bytes=1 << 30)
    engine = load(settings, ops=_find("worker.ops.cuda.ops:CudaOps")(FreeDevice(properties), torch.float32, 1)).engine()
    gc.collect()
    gc.freeze()  # as a worker does

    rng = random.Random(0)
    for attempt in range(rows):  # nano-vllm's prompts and temperature
        tokens = rng.choices(range(engine.card.vocab_size), k=rng.randint(100, 1024))
        sampling, stopping = generation.Sampling(seed=attempt, temperature=0.6), generation.Stopping(steps + 1000)
        engine.add(generation.Generate(attempt, prompt(tokens), sampling, stopping))
    while len(engine.step() or ()) < rows:
        pass

    started_s = time.thread_time()
    for _ in range(steps):
        deltas = engine.step()
        engine.report(deltas, [])
    duration_s = time.thread_time() - started_s
    assert len(deltas) == rows
    return duration_s / steps


def _find(name: str) -> Any:
    return resolve_name(f"tokenyard.{name}") if name else list  # the release's prompt is a plain list
