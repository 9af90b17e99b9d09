"""Decides how many workers each model gets, and how they share the GPUs."""

from collections.abc import Sequence

from msgspec import Struct

from ...protocol.errors import SetupError
from ...protocol.routing import Role
from ...protocol.tasks import Task
from ...worker.settings import Device
from ..flags.options import EngineOptions, FleetOptions

USABLE_MEMORY = 0.9
"""The share of a GPU's memory that its workers use by default."""

POOLING_MEMORY = 0.1
"""The default share of a GPU for an embedder or a reranker beside a generating model. It needs no KV cache."""

_POOLING_CLAIM = 0.001
"""The share of a GPU that an embedder or a reranker asks of Ray: almost none, so that it fits beside any model."""

_PARALLEL_CLAIM = 0.501
"""The least that a tensor-parallel rank asks of Ray. Ray fills one GPU before the next, and NCCL refuses two ranks of
a worker on one card."""


class Layout(Struct, frozen=True):
    """How many workers one model has, on what device, and with what share of each GPU."""

    device: Device
    workers: dict[Role, int]  # the most of each role
    gpu_claim: float = 1  # how much of a GPU each rank asks of Ray
    gpu_memory_fraction: float = USABLE_MEMORY


def may_use_gpus(options: EngineOptions) -> bool:
    return options.device != "cpu" and options.engine != "simulated"


def device_for(options: EngineOptions, gpus: int) -> Device:
    return "cuda" if may_use_gpus(options) and (gpus > 0 or options.device == "cuda") else "cpu"


def on_gpus(options: FleetOptions, gpus: int) -> bool:
    return device_for(options, gpus) == "cuda"


def most_prefill_workers(options: FleetOptions) -> int:
    return options.max_prefill_workers or options.prefill_workers


def lay_out(models: Sequence[tuple[FleetOptions, Task]], gpus: int) -> list[Layout]:
    """Returns each model's layout. Generating models divide the GPUs; the others take those left, or else share."""
    for options, task in models:
        for_generating = options.engine == "simulated" or options.tensor_parallel > 1 or most_prefill_workers(options)
        if task != "generate" and for_generating:
            raise SetupError(
                f"{options.name} does not generate, so it takes none of --engine simulated, --tensor-parallel and "
                "--prefill-workers. Set those for the other models alone, in their [[models]] tables of --config."
            )
        if task != "generate" and options.enable_lora:
            raise SetupError(
                f"{options.name} does not generate, so it runs no adapters. Merge one into the model, and set "
                "enable-lora for the other models alone, in their [[models]] tables of --config."
            )
    gpu_models = [(options, task) for options, task in models if on_gpus(options, gpus)]
    fillers = [options for options, task in gpu_models if task == "generate"] or [options for options, _ in gpu_models]
    counts = {
        options.name: _workers(options, gpus // len(fillers) if options in fillers else 0) for options, _ in models
    }
    ranks = [
        (options, task)
        for options, task in gpu_models
        for _ in range(sum(counts[options.name].values()) * options.tensor_parallel)
    ]
    if models[0][0].ray_address is not None:
        shares = {options.name: _own_share(options, task) for options, task in ranks}
    else:
        shares = _share(ranks, gpus) if len(ranks) > gpus else {}
    return [
        Layout(
            device_for(options, gpus),
            counts[options.name],
            *shares.get(options.name, (1, options.gpu_memory_fraction or USABLE_MEMORY)),
        )
        for options, _ in models
    ]


def _workers(options: FleetOptions, gpus: int) -> dict[Role, int]:
    """The most workers of each role for a model. By default they fill its `gpus`."""
    prefill = most_prefill_workers(options)
    workers = options.max_workers or options.workers or max(1, gpus // options.tensor_parallel - prefill)
    return {"decode": workers, "prefill": prefill} if prefill else {"both": workers}


def _own_share(options: FleetOptions, task: Task) -> tuple[float, float]:
    """A rank's (GPU claim, memory fraction) on a cluster. GPUs come and go there, so other models are ignored."""
    share = options.gpu_memory_fraction or (None if task == "generate" else POOLING_MEMORY)
    if not share:
        return 1, USABLE_MEMORY
    return max(share, _PARALLEL_CLAIM) if options.tensor_parallel > 1 else share, share


def _share(ranks: list[tuple[FleetOptions, Task]], gpus: int) -> dict[str, tuple[float, float]]:
    """Each model's (GPU claim, memory fraction) when there are more ranks than GPUs.

    Ray picks the GPUs, so these must work whichever ranks it puts together.
    """
    large = [options for options, task in ranks if task == "generate"]
    small = [options for options, task in ranks if task != "generate"]
    together = max(-(-len(large) // gpus), 1)
    if together > 1 and any(options.tensor_parallel > 1 for options in large):
        raise SetupError(f"Too few GPUs: with --tensor-parallel the models need {len(large)}, and {gpus} are visible.")
    small_memory = POOLING_MEMORY if large else USABLE_MEMORY / len(small)
    taken = sum(options.gpu_memory_fraction or small_memory for options in small)
    asked = sorted((options.gpu_memory_fraction for options in large if options.gpu_memory_fraction), reverse=True)
    # Models with no explicit share divide what is left if they land beside the largest explicit shares.
    counts = range(1, min(together, len(large) - len(asked)) + 1)
    left = min(((USABLE_MEMORY - taken - sum(asked[: together - count])) / count for count in counts), default=1.0)
    if (total := taken + sum(asked[:together])) > 1 + 1e-9 or left < 0.01:
        raise SetupError(
            f"The workers that share a GPU take {total:g} of its memory, which leaves too little. Give each model a "
            "lower gpu-memory-fraction, in its [[models]] table of --config, or move some to the CPU."
        )
    claim = int(1000 * (1 - len(small) * _POOLING_CLAIM) / together) / 1000
    return {options.name: (claim, options.gpu_memory_fraction or left) for options in large} | {
        options.name: (_POOLING_CLAIM, options.gpu_memory_fraction or small_memory) for options in small
    }
