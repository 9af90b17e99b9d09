"""Decides how many workers each model gets, and how they share the GPUs."""

from collections.abc import Sequence

from msgspec import Struct

from ..protocol.errors import SetupError
from ..protocol.routing import Role
from ..protocol.tasks import Task
from ..worker.settings import Device
from .options import EngineOptions, FleetOptions

USABLE_MEMORY = 0.9
"""Of a GPU, by default."""

ENCODER_MEMORY = 0.1
"""Of a GPU, by default, for an embedder or a reranker beside a model that generates. It has no KV to keep."""

_ENCODER_CLAIM = 0.001
"""What such a model asks of Ray on a shared GPU: next to nothing, so that it fits beside any other."""


class Layout(Struct, frozen=True):
    """One model's workers."""

    device: Device
    workers: dict[Role, int]  # at the most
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
    """The models that generate divide the GPUs. The others take those that are left, or else share theirs."""
    for options, task in models:
        for_generating = options.engine == "simulated" or options.tensor_parallel > 1 or most_prefill_workers(options)
        if task != "generate" and for_generating:
            raise SetupError(
                f"{options.name} does not generate, so it takes none of --engine simulated, --tensor-parallel and "
                "--prefill-workers. Set those for the other models alone, in their [[models]] tables of --config."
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
    prefill = most_prefill_workers(options)
    workers = options.max_workers or options.workers or max(1, gpus // options.tensor_parallel - prefill)
    return {"decode": workers, "prefill": prefill} if prefill else {"both": workers}


def _own_share(options: FleetOptions, task: Task) -> tuple[float, float]:
    """A cluster's GPUs come and go, so a rank claims what it will use, whoever else there is."""
    share = options.gpu_memory_fraction or (None if task == "generate" else ENCODER_MEMORY)
    return (share, share) if share else (1, USABLE_MEMORY)


def _share(ranks: list[tuple[FleetOptions, Task]], gpus: int) -> dict[str, tuple[float, float]]:
    """Each model's claim and memory. Ray picks the GPUs, so these have to work whichever ranks it puts together."""
    large = [options for options, task in ranks if task == "generate"]
    small = [options for options, task in ranks if task != "generate"]
    together = max(-(-len(large) // gpus), 1)
    if together > 1 and any(options.tensor_parallel > 1 for options in large):
        raise SetupError(f"Too few GPUs: with --tensor-parallel the models need {len(large)}, and {gpus} are visible.")
    small_memory = ENCODER_MEMORY if large else USABLE_MEMORY / len(small)
    taken = sum(options.gpu_memory_fraction or small_memory for options in small)
    asked = sorted((options.gpu_memory_fraction for options in large if options.gpu_memory_fraction), reverse=True)
    # Those that ask for no share divide what the greediest of their possible neighbours leave.
    counts = range(1, min(together, len(large) - len(asked)) + 1)
    left = min(((USABLE_MEMORY - taken - sum(asked[: together - count])) / count for count in counts), default=1.0)
    if (total := taken + sum(asked[:together])) > 1 + 1e-9 or left < 0.01:
        raise SetupError(
            f"The workers that share a GPU take {total:g} of its memory, which leaves too little. Give each model a "
            "lower gpu-memory-fraction, in its [[models]] table of --config, or move some to the CPU."
        )
    claim = int(1000 * (1 - len(small) * _ENCODER_CLAIM) / together) / 1000
    return {options.name: (claim, options.gpu_memory_fraction or left) for options in large} | {
        options.name: (_ENCODER_CLAIM, options.gpu_memory_fraction or small_memory) for options in small
    }
