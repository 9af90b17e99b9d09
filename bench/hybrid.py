"""Times the `batch` workload on a random model in Qwen3.5-0.8B's shape, natively and on the transformers path.

python -m tokenyard.bench.hybrid
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from msgspec import structs

from ..worker.settings import EngineSettings
from ..worker.startup.loading import load
from ..worker.startup.startup import warm_up
from .child_process import call_isolated
from .engine_timing import random_requests, timed
from .gpu.checkpoints import save_checkpoint
from .random_models import QWEN3_5_0_8B
from .script import run_script
from .workloads import BATCH, Group

_NOT_NATIVE = {"hidden_act": "swish"}  # transformers' other name for SiLU, which the native path does not take
_LIMIT_S = 4 * 3600


def compare(model: dict[str, Any], work: Group, transformers_requests: int) -> Iterator[float]:
    """Yields the output tokens a second of the native path, and then of the other. Each has a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), model, torch.device("cpu"))
        context = work.prompt_tokens + work.output_tokens
        native = EngineSettings(folder, device="cpu", max_model_len=context, max_num_seqs=work.clients, speculate=0)
        other = structs.replace(native, hf_overrides=_NOT_NATIVE)
        for settings, requests in (native, work.requests or work.clients), (other, transformers_requests):
            yield call_isolated(partial(_output_tokens_per_s, settings, work, requests), time.monotonic() + _LIMIT_S)


def _output_tokens_per_s(settings: EngineSettings, work: Group, count: int) -> float:
    """All the requests are submitted at once, and the engine runs as many together as the workload has clients."""
    warm_up(engine := load(settings).engine())
    requests = random_requests([work.prompt_tokens] * count, work.output_tokens, engine.card.vocab_size)
    return count * work.output_tokens / timed(engine)(requests)


def main(
    transformers_requests: Annotated[
        int,
        typer.Option(
            help="How many of the requests the transformers path gets. It computes one sequence after another, so "
            "more take longer and give the same rate.",
            min=1,
        ),
    ] = 2,
) -> None:
    rates = []
    for path, rate in zip(["native", "transformers"], compare(QWEN3_5_0_8B, BATCH, transformers_requests), strict=True):
        print(f"{path}: {rate:.1f} output tokens/s", flush=True)
        rates.append(rate)
    print(f"ratio: {rates[0] / rates[1]:.2f}")


if __name__ == "__main__":
    run_script(main)
