"""Turns the flags and the number of GPUs into the processes to run."""

from pathlib import Path

from msgspec import Struct

from ..protocol.errors import SetupError
from ..protocol.routing import Role
from ..worker.settings import Device, EngineSettings
from .options import Disaggregate, ServeOptions


class Layout(Struct, frozen=True):
    device: Device
    workers: dict[Role, int]


class Pool(Struct, frozen=True):
    """Workers that are all alike."""

    model_name: str
    role: Role
    size: int
    engine: EngineSettings
    max_waiting: int

    @property
    def ranks(self) -> int:
        return self.size * self.engine.tensor_parallel


class Plan(Struct, frozen=True):
    model_name: str
    folder: str
    chat_template: str | None
    tool_parser: str | None
    reasoning_parser: str | None
    blocked_phrases: str | None
    frontends: int
    disaggregate: Disaggregate
    pools: list[Pool]

    @property
    def workers(self) -> int:
        return sum(pool.size for pool in self.pools)


def may_use_gpus(options: ServeOptions) -> bool:
    return options.device != "cpu" and options.engine != "simulated"


def lay_out(options: ServeOptions, gpus: int) -> Layout:
    """Refuses all that can be refused without the model, and so before a download."""
    _check(options)
    prefill, group = options.prefill_workers, options.tensor_parallel
    on_gpus = may_use_gpus(options) and (gpus > 0 or options.device == "cuda")
    workers = options.workers or (max(1, gpus // group - prefill) if on_gpus else 1)
    if on_gpus and (needed := (workers + prefill) * group) > gpus:
        raise SetupError(
            f"Too few GPUs: {needed} needed, {gpus} visible (--workers {workers}, --prefill-workers {prefill}, "
            f"--tensor-parallel {group}). Ask for fewer, check CUDA_VISIBLE_DEVICES, or pass --device cpu."
        )
    return Layout(
        "cuda" if on_gpus else "cpu", {"decode": workers, "prefill": prefill} if prefill else {"both": workers}
    )


def make_plan(options: ServeOptions, layout: Layout, folder: Path) -> Plan:
    name = options.served_model_name or options.model
    engine = EngineSettings(
        folder=str(folder),
        kind=options.engine,
        device=layout.device,
        dtype=options.dtype,
        tensor_parallel=options.tensor_parallel,
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        gpu_memory_fraction=options.gpu_memory_fraction,
        neighbours=sum(layout.workers.values()) * options.tensor_parallel,
    )
    return Plan(
        model_name=name,
        folder=str(folder),
        chat_template=str(options.chat_template.expanduser()) if options.chat_template else None,
        tool_parser=options.tool_parser,
        reasoning_parser=options.reasoning_parser,
        blocked_phrases=str(options.blocked_phrases.expanduser()) if options.blocked_phrases else None,
        frontends=options.frontends,
        disaggregate=options.disaggregate,
        pools=[Pool(name, role, size, engine, options.max_waiting) for role, size in layout.workers.items()],
    )


def _check(options: ServeOptions) -> None:
    if not 0 < options.gpu_memory_fraction <= 1:
        raise SetupError(f"--gpu-memory-fraction is {options.gpu_memory_fraction:g}. Give a share above 0, up to 1.")
    if options.disaggregate == "always" and not options.prefill_workers:
        raise SetupError("--disaggregate always needs a prefill worker. Add --prefill-workers 1.")
    if options.engine == "simulated" and options.tensor_parallel > 1:
        raise SetupError("--engine simulated has no weights to divide. Leave out --tensor-parallel.")
