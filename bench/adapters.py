"""Times the `batch` workload with several adapters in the batch, and on an engine that runs no adapters.

python -m tokenyard.bench.adapters
"""

import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from msgspec import structs
from safetensors.torch import save_file

from ..deploy.planning.download import find_model
from ..protocol.adapter import AdapterId, LoraSupport
from ..protocol.generation import Generate
from ..protocol.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from ..worker.settings import Device, EngineSettings
from ..worker.startup.loading import load
from ..worker.startup.startup import warm_up
from .engine_timing import random_requests, timed
from .script import run_script
from .workloads import BATCH, Group


def store_random_adapter(store: Path, support: LoraSupport, rank: int) -> AdapterId:
    """Stores an adapter of every matrix in the model's layers, which is what peft's "all-linear" trains."""
    tensors = {}
    for name, (outputs, inputs), layers in map(structs.astuple, support.targets or ()):
        for key in (f"base_model.model.model.layers.{layer}.{name}" for layer in layers):
            tensors[f"{key}.lora_A.weight"] = torch.randn(rank, inputs).mul_(inputs**-0.5)
            tensors[f"{key}.lora_B.weight"] = torch.randn(outputs, rank).mul_(0.01)
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, WEIGHTS_FILE))
        Path(folder, CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
        adapter = read_adapter(Path(folder))
    (store / adapter.id).write_bytes(adapter.packed)
    return adapter.id


def with_adapters(requests: list[Generate], adapters: Sequence[AdapterId]) -> list[Generate]:
    """The same requests, with the adapters assigned to them in turn."""
    return [
        structs.replace(each, prompt=structs.replace(each.prompt, adapter=adapters[place % len(adapters)]))
        for place, each in enumerate(requests)
    ]


def compare(
    base: EngineSettings, work: Group, count: int, slots: int, rank: int, rounds: int
) -> list[tuple[float, float]]:
    """For each round, the output tokens a second of the base and of `count` adapters. The two engines take turns.

    All of a round's requests are submitted at once, and an engine runs as many together as the workload has clients.
    The slots are filled beforehand, so adapters are loaded during a round only if there are more than fit.
    """
    base = structs.replace(base, max_model_len=work.prompt_tokens + work.output_tokens, max_num_seqs=work.clients)
    with tempfile.TemporaryDirectory() as store:
        plain = load(base).engine()
        adapted = load(structs.replace(base, adapter_store=store, max_loras=slots, max_lora_rank=rank)).engine()
        assert adapted.card.lora
        adapters = [store_random_adapter(Path(store), adapted.card.lora, rank) for _ in range(count)]
        for engine in plain, adapted:
            warm_up(engine)
        adapted.run(with_adapters(random_requests([1] * slots, 1, plain.card.vocab_size), adapters))
        lengths, rates = [work.prompt_tokens] * max(work.requests or work.clients, count), []
        for seed in range(rounds):
            requests = random_requests(lengths, work.output_tokens, plain.card.vocab_size, seed)
            tokens = len(requests) * work.output_tokens
            rates.append((tokens / timed(plain)(requests), tokens / timed(adapted)(with_adapters(requests, adapters))))
    return rates


def main(
    model: Annotated[str, typer.Option(help="A folder, or a name on the Hub.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    adapters: Annotated[int, typer.Option(help="Each gets at least one request.", min=1)] = 16,
    max_loras: Annotated[int, typer.Option(min=1)] = 16,
    rank: Annotated[int, typer.Option(min=1)] = 16,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    device: Device = "cuda" if torch.cuda.is_available() else "cpu"
    base = EngineSettings(str(find_model(model, None, weights=True)), device=device, speculate=0)
    rates = compare(base, BATCH, adapters, max_loras, rank, rounds)
    for plain, adapted in rates:
        print(f"base: {plain:.1f} output tokens/s, adapters: {adapted:.1f}, ratio: {adapted / plain:.3f}")
    print(f"median ratio: {statistics.median(adapted / plain for plain, adapted in rates):.3f}")


if __name__ == "__main__":
    run_script(main)
