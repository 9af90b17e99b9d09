"""Decides how many workers each model gets, and how they share the GPUs."""

from msgspec import Struct

from ..protocol.errors import SetupError
from ..protocol.routing import Role
from ..protocol.tasks import Task
from ..worker.settings import Device
from .options import ServeOptions

USABLE_MEMORY = 0.9
"""Of a GPU, by default."""

ENCODER_MEMORY = 0.1
"""Of a shared GPU, by default, for an embedder or a reranker. It needs room for little but its weights."""

_ENCODER_CLAIM = 0.001


class Layout(Struct, frozen=True):
    device: Device
    workers: dict[Role, int]
    gpu_claim: float = 1  # how much of a GPU each rank asks of Ray
    gpu_memory_fraction: float = USABLE_MEMORY


def may_use_gpus(options: ServeOptions) -> bool:
    return options.device != "cpu" and options.engine != "simulated"


def check(models: list[ServeOptions], gpus: int) -> None:
    """Refuses all that can be refused without the models, and so before a download."""
    names = [each.name for each in models]
    if twice := [name for name in names if names.count(name) > 1]:
        raise SetupError(
            f"Two models are named {twice[0]!r}. Give each its own name, in a [[models]] table of --config."
        )
    if models[0].disaggregate == "always" and not any(each.prefill_workers for each in models):
        raise SetupError("--disaggregate always needs a prefill worker. Add --prefill-workers 1.")
    for options in models:
        if (fraction := options.gpu_memory_fraction) is not None and not 0 < fraction <= 1:
            raise SetupError(f"--gpu-memory-fraction is {fraction:g}. Give a share above 0, up to 1.")
        if options.engine == "simulated" and options.tensor_parallel > 1:
            raise SetupError("--engine simulated has no weights to divide. Leave out --tensor-parallel.")
        workers, prefill, group = options.workers or 1, options.prefill_workers, options.tensor_parallel
        if _on_gpus(options, gpus) and (needed := (workers + prefill) * group) > gpus:
            raise SetupError(
                f"Too few GPUs: {needed} needed, {gpus} visible (--workers {workers}, --prefill-workers {prefill}, "
                f"--tensor-parallel {group}). Ask for fewer, check CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )


def lay_out(models: list[tuple[ServeOptions, Task]], gpus: int) -> list[Layout]:
    """The models that generate divide the GPUs. The others take those that are left, or else share theirs."""
    for options, task in models:
        if task != "generate" and (
            options.engine == "simulated" or options.tensor_parallel > 1 or options.prefill_workers
        ):
            raise SetupError(
                f"{options.name} does not generate, so it takes none of --engine simulated, --tensor-parallel and "
                "--prefill-workers. Set those for the other models alone, in their [[models]] tables of --config."
            )
    on_gpus = [(options, task) for options, task in models if _on_gpus(options, gpus)]
    fillers = [options for options, task in on_gpus if task == "generate"] or [options for options, _ in on_gpus]
    counts = {
        options.name: _workers(options, gpus // len(fillers) if options in fillers else 0) for options, _ in models
    }
    ranks = [
        (options, task)
        for options, task in on_gpus
        for _ in range(sum(counts[options.name].values()) * options.tensor_parallel)
    ]
    shares = _share(ranks, gpus) if len(ranks) > gpus else {}
    return [
        Layout(
            "cuda" if _on_gpus(options, gpus) else "cpu",
            counts[options.name],
            *shares.get(options.name, (1, options.gpu_memory_fraction or USABLE_MEMORY)),
        )
        for options, _ in models
    ]


def _on_gpus(options: ServeOptions, gpus: int) -> bool:
    return may_use_gpus(options) and (gpus > 0 or options.device == "cuda")


def _workers(options: ServeOptions, gpus: int) -> dict[Role, int]:
    prefill = options.prefill_workers
    workers = options.workers or max(1, gpus // options.tensor_parallel - prefill)
    return {"decode": workers, "prefill": prefill} if prefill else {"both": workers}


def _share(ranks: list[tuple[ServeOptions, Task]], gpus: int) -> dict[str, tuple[float, float]]:
    """Each model's claim and memory. Ray picks the GPUs, so these have to work whichever ranks it puts together."""
    large = [options for options, task in ranks if task == "generate"]
    small = [options for options, task in ranks if task != "generate"]
    together = max(-(-len(large) // gpus), 1)
    if together > 1 and any(options.tensor_parallel > 1 for options in large):
        raise SetupError(f"Too few GPUs: with --tensor-parallel the models need {len(large)}, and {gpus} are visible.")
    taken = sum(options.gpu_memory_fraction or ENCODER_MEMORY for options in small)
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
        options.name: (_ENCODER_CLAIM, options.gpu_memory_fraction or ENCODER_MEMORY) for options in small
    }
