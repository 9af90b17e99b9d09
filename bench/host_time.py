"""Times the host's share of a GPU worker's decode step, with every kernel free. It needs no GPU.

A step is all that the engine's thread does for it: scheduling, filling the inputs, launching, reading the tokens and
reporting. Triton's launches and the replays of graphs do nothing, and tensors are in the host's memory.
"""

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Annotated, Any, cast

import numpy.typing as npt
import torch
import typer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime import KernelInterface

from ..protocol.generation import Generate, Sampling, Stopping
from ..protocol.prompt import Prompt
from ..worker.ops.cuda.device import Device, DeviceProperties
from ..worker.ops.cuda.ops import CudaOps
from ..worker.settings import EngineSettings
from ..worker.startup.loading import load

# Qwen3-0.6B's heads, which decide how attention is planned. All else is so small that torch's arithmetic takes no time.
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 4096}
_SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "head_dim": 16, "num_hidden_layers": 1}


class FreeDevice:
    """An H100 on which work takes no time, and every sampled token is 0."""

    place = torch.device("cpu")
    properties = DeviceProperties("H100", 90, 132, 80 << 30)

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


def time_step_s(model: str, rows: int, steps: int) -> float:
    """The mean decode step of a new engine."""
    settings = EngineSettings(model, max_num_seqs=rows, kv_cache_memory_bytes=1 << 30)
    engine = load(settings, ops=CudaOps(cast(Device, FreeDevice()), torch.float32, 1)).engine()
    gc.collect()
    gc.freeze()  # as a worker does

    rng = random.Random(0)
    for attempt in range(rows):  # nano-vllm's prompts and temperature
        prompt = Prompt(rng.choices(range(engine.card.vocab_size), k=rng.randint(100, 1024)))
        engine.add(Generate(attempt, prompt, Sampling(seed=attempt, temperature=0.6), Stopping(steps + 1000)))
    while len(engine.step() or ()) < rows:
        pass

    started_s = time.thread_time()
    for _ in range(steps):
        deltas = engine.step() or []
        engine.report(deltas, [])
    duration_s = time.thread_time() - started_s
    gc.unfreeze()  # so that the next round can collect this engine
    assert len(deltas) == rows
    return duration_s / steps


def main(
    rows: Annotated[int, typer.Option(min=1, help="The sequences in a step.")] = 256,
    steps: Annotated[int, typer.Option(min=1, max=2000, help="The steps in a round.")] = 500,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Prints the median of the rounds' mean steps, and their range."""
    KernelInterface.__getitem__ = lambda *_: lambda *_, **__: None
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as model:
        config = AutoConfig.for_model("qwen3", **_HEADS, **_SIZES)
        AutoModelForCausalLM.from_config(config).save_pretrained(model)  # type: ignore[no-untyped-call]
        times_ms = [1000 * time_step_s(model, rows, steps) for _ in range(rounds)]
    median_ms = statistics.median(times_ms)
    print(f"{median_ms:.2f} ms for a step of {rows} rows ({min(times_ms):.2f} to {max(times_ms):.2f})")


if __name__ == "__main__":
    typer.run(main)
