"""Turns each model's flags, folder and layout into the processes to run."""

from pathlib import Path

from msgspec import Struct

from ..frontend.settings import ModelSettings
from ..protocol.routing import Disaggregate, Role
from ..protocol.tasks import Task
from ..worker.settings import EngineSettings
from .layout import Layout
from .options import ServeOptions


class Served(Struct, frozen=True):
    """One of the models to serve."""

    options: ServeOptions
    folder: Path
    task: Task
    layout: Layout

    @property
    def ranks(self) -> int:
        return sum(self.layout.workers.values()) * self.options.tensor_parallel


class Pool(Struct, frozen=True):
    """Workers that are all alike."""

    model_name: str
    role: Role
    size: int
    engine: EngineSettings
    max_waiting: int
    task: Task = "generate"
    gpu_claim: float = 0  # of each rank

    @property
    def ranks(self) -> int:
        return self.size * self.engine.tensor_parallel


class Plan(Struct, frozen=True):
    models: list[ModelSettings]
    frontends: int
    disaggregate: Disaggregate
    pools: list[Pool]
    gpus: int

    @property
    def workers(self) -> int:
        return sum(pool.size for pool in self.pools)


def make_plan(served: list[Served], gpus: int) -> Plan:
    pools = [
        Pool(
            each.options.name,
            role,
            size,
            _engine(each, served),
            each.options.max_waiting,
            each.task,
            each.layout.gpu_claim if each.layout.device == "cuda" else 0,
        )
        for each in served
        for role, size in each.layout.workers.items()
    ]
    shared = served[0].options
    return Plan([_model(each) for each in served], shared.frontends, shared.disaggregate, pools, gpus)


def _model(served: Served) -> ModelSettings:
    options = served.options
    template, phrases = (
        str(Path(path).expanduser()) if path else None for path in (options.chat_template, options.blocked_phrases)
    )
    return ModelSettings(
        options.name, str(served.folder), template, options.tool_parser, options.reasoning_parser, phrases
    )


def _engine(served: Served, everything: list[Served]) -> EngineSettings:
    """Models that generate divide the cores. The others work in bursts, so each of them may use all."""
    options = served.options
    rivals = [each for each in everything if each is served or each.task == served.task == "generate"]
    return EngineSettings(
        folder=str(served.folder),
        kind=options.engine,
        device=served.layout.device,
        dtype=options.dtype,
        tensor_parallel=options.tensor_parallel,
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        gpu_memory_fraction=served.layout.gpu_memory_fraction,
        neighbours=sum(each.ranks for each in rivals),
        quantize=options.quantize,
        speculate=options.speculate,
        simulated_step_s=None if options.simulated_step_ms is None else options.simulated_step_ms / 1000,
    )
