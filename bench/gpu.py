"""Times the engine alone on one GPU, with random weights in the shape of Qwen3-0.6B. `make gpu-check` runs it."""

import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..protocol.errors import SetupError
from ..protocol.generation import Generate, Sampling, Stopping
from ..protocol.prompt import Prompt
from ..worker.engine.engine import Engine
from ..worker.ops.cuda.requirements import check_requirements
from ..worker.settings import EngineSettings
from ..worker.startup.loading import load
from ..worker.startup.startup import warm_up

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Result:
    """One timed run of a workload."""

    output_tokens: int
    least_bytes: int  # what any engine has to read from memory to do the same work
    duration_s: float

    def describe(self, peak_bytes_per_s: float) -> str:
        bytes_per_s = self.least_bytes / self.duration_s
        return (
            f"{self.output_tokens / self.duration_s:,.0f} output tokens/s "
            f"({self.output_tokens:,} in {self.duration_s:.2f} s)\n"
            f"{bytes_per_s / peak_bytes_per_s:.0%} of the memory bandwidth "
            f"({bytes_per_s / 1e9:,.0f} of {peak_bytes_per_s / 1e9:,.0f} GB/s)"
        )


def save_random_model(folder: Path, fields: dict[str, Any], device: torch.device) -> int:
    """Saves a checkpoint with these config fields and random weights, and returns the weights' size in bytes."""
    config = AutoConfig.for_model(**fields)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    return sum(parameter.nbytes for parameter in model.parameters())


def make_requests(count: int, lengths: range, vocab_size: int) -> list[Generate]:
    """Random requests, whose prompts and outputs each have a length from `lengths`. No token ends an output early."""
    rng = random.Random(0)
    return [
        Generate(
            attempt,
            Prompt(rng.choices(range(vocab_size), k=rng.choice(lengths))),
            Sampling(seed=attempt, temperature=0.6),
            Stopping(rng.choice(lengths)),
        )
        for attempt in range(count)
    ]


def measure(engine: Engine, requests: list[Generate], weight_bytes: int) -> Result:
    """Times the requests, and works out the least that any engine would have to read for them.

    That is the weights once for each token of the longest output, and each token's context.
    """
    warm_up(engine)
    started_s = time.perf_counter()
    streams = engine.run(requests)
    duration_s = time.perf_counter() - started_s
    outputs = [sum(len(delta.tokens) for delta in streams[request.attempt]) for request in requests]
    context_tokens = sum(
        len(request.prompt.tokens) + generated
        for request, output in zip(requests, outputs, strict=True)
        for generated in range(1, output)
    )
    kv_bytes = context_tokens * engine.block_bytes // engine.card.block_size
    return Result(sum(outputs), max(outputs) * weight_bytes + kv_bytes, duration_s)


def main() -> None:
    check_requirements()
    with tempfile.TemporaryDirectory() as folder:
        weight_bytes = save_random_model(Path(folder), QWEN3_0_6B, torch.device("cuda"))
        engine = load(EngineSettings(folder, device="cuda", max_model_len=4096)).engine()
    result = measure(engine, make_requests(256, range(100, 1025), engine.card.vocab_size), weight_bytes)
    card = torch.cuda.get_device_properties()
    peak_bytes_per_s = 2 * card.memory_clock_rate * 1000 * card.memory_bus_width / 8  # two transfers a cycle; kHz, bits
    print(f"{card.name}, torch {torch.__version__}, {engine.scheduler.preemptions} preemptions")
    print(result.describe(peak_bytes_per_s))


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
