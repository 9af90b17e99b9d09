"""Turns each model's flags, folder and layout into the workers to run and the frontends' settings."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import Struct, structs

from ...frontend.settings import ModelSettings
from ...protocol.file_stamps import weights_stamp
from ...protocol.identity import tokenizer_digest
from ...protocol.routing import Role, WorkerId
from ...protocol.tasks import Task
from ...worker.settings import Device, EngineSettings
from ..adapters.catalog import AdapterPlan
from ..flags.options import EngineOptions, FleetOptions, HttpOptions
from .layout import USABLE_MEMORY, Layout

NO_ADAPTERS = AdapterPlan()


class Snapshot(Struct, frozen=True):
    """A model on the Hub, at the commit that its config and tokenizer came from. A branch may have moved on since."""

    name: str
    commit: str
    cache: str | None = None  # the folder to download into, in place of the Hub's own cache


class Served(Struct, frozen=True):
    """One of the models to serve."""

    options: FleetOptions
    folder: Path
    task: Task
    layout: Layout
    draft_folder: Path | None = None

    @property
    def ranks(self) -> int:
        """The most worker processes that this model can have."""
        return sum(self.layout.workers.values()) * self.options.tensor_parallel

    @property
    def snapshot(self) -> Snapshot | None:
        return snapshot_of(self.options, self.folder)

    @property
    def draft_snapshot(self) -> Snapshot | None:
        return draft_snapshot_of(self.options, self.draft_folder)

    @property
    def own_folders(self) -> list[Path]:
        """The model's folders that are not from the Hub, whose files can change."""
        folders = (self.folder, self.snapshot), (self.draft_folder, self.draft_snapshot)
        return [folder for folder, snapshot in folders if folder and not snapshot]


class Pool(Struct, frozen=True):
    """A set of workers with the same model, role and settings."""

    model_name: str
    role: Role
    size: int  # its first size, which is also its minimum
    engine: EngineSettings
    max_waiting: int
    task: Task = "generate"
    gpu_claim: float = 0  # of each rank
    cpu_claim: float = 0.01  # tiny on a private Ray, which cannot gain CPUs for the workers that a reload adds
    headroom: int = 0  # how many more it may have under load
    encrypt_blocks: bool = True
    snapshot: Snapshot | None = None  # on a cluster, each node downloads this in place of the engine's folder
    draft_snapshot: Snapshot | None = None  # and this in place of its `draft_folder`
    tokenizer: str = ""  # the `tokenizer_digest` of the engine's folder, when the plan was made
    stamps: tuple[str, ...] = ()  # the `weights_stamp` of each of its folders that is not from the Hub

    @property
    def key(self) -> tuple[str, bool]:
        """Equal for a pool and its successor in a later plan. Mixed and decode workers stand in for each other."""
        return self.model_name, self.role == "prefill"

    @property
    def one_worker(self) -> "Pool":
        """The pool with its size set to 1, so that comparing two pools ignores their sizes."""
        return structs.replace(self, size=1, headroom=0, engine=structs.replace(self.engine, colocated_workers=1))

    def same_workers(self, other: "Pool | None") -> bool:
        return other is not None and self.one_worker == other.one_worker

    @property
    def max_size(self) -> int:
        return self.size + self.headroom

    @property
    def max_ranks(self) -> int:
        return self.max_size * self.engine.tensor_parallel


class Delays(Struct, frozen=True):
    """How long a pool must be overloaded before it grows, and underused before it shrinks."""

    up_s: float
    down_s: float


class Plan(Struct, frozen=True):
    """Everything that the supervisor is to run."""

    pools: list[Pool]
    gpus: int
    delays: Delays
    ray_address: str | None  # None for a private Ray
    fleet_name: str
    adapters: AdapterPlan = NO_ADAPTERS

    @property
    def workers(self) -> int:
        return sum(pool.size for pool in self.pools)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys(pool.model_name for pool in self.pools))


def make_plan(served: Sequence[Served], gpus: int, adapters: AdapterPlan = NO_ADAPTERS) -> Plan:
    pools = [_pool(each, role, served, adapters.store) for each in served for role in each.layout.workers]
    shared = served[0].options
    delays = Delays(shared.scale_up_delay, shared.scale_down_delay)
    return Plan(pools, gpus, delays, shared.ray_address, shared.fleet_name, adapters)


def snapshot_of(options: EngineOptions, folder: Path) -> Snapshot | None:
    """The name and commit on the Hub of the model that was found in `folder`, or None if that is the user's own."""
    if Path(options.source).expanduser().is_dir():
        return None
    return Snapshot(options.source, folder.name, options.download_dir)


def draft_snapshot_of(options: EngineOptions, folder: Path | None) -> Snapshot | None:
    """`snapshot_of` for the draft model, if there is one."""
    return snapshot_of(replace(options, model=options.draft_model), folder) if folder else None


def new_worker_id(role: Role) -> WorkerId:
    """A random id, so that it is new even to frontends that have outlived a supervisor."""
    return f"{'worker' if role == 'both' else role}-{secrets.token_hex(4)}"


def model_settings(options: HttpOptions, folder: Path) -> ModelSettings:
    """What a frontend is told of one model."""
    return ModelSettings(
        options.name,
        str(folder),
        aliases=tuple(options.model_alias or ()),
        chat_template=options.chat_template,
        template_variables=options.default_chat_template_kwargs or {},
        generation_config=options.generation_config,
        generation_overrides=options.override_generation_config or {},
        tool_parser=options.tool_parser,
        reasoning_parser=options.reasoning_parser,
        blocked_phrases=str(options.blocked_phrases) if options.blocked_phrases else None,
        takes_adapters=options.enable_lora,
    )


def engine_settings(
    options: EngineOptions, folder: Path, device: Device, draft_folder: Path | None = None
) -> EngineSettings:
    """The engine's settings for a worker of one rank that has its machine to itself."""
    return EngineSettings(
        folder=str(folder),
        kind=options.engine,
        device=device,
        dtype=options.dtype,
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        kv_cache_memory_bytes=options.kv_cache_memory_bytes,
        kv_offloading_bytes=math.ceil((options.kv_offloading_size or 0) * 2**30),
        kv_disk_path=options.kv_disk_path and str(Path(options.kv_disk_path).expanduser().absolute()),
        kv_disk_bytes=math.ceil((options.kv_disk_size or 0) * 2**30),
        gpu_memory_fraction=options.gpu_memory_fraction or USABLE_MEMORY,
        quantize=options.quantize,
        hf_overrides=options.hf_overrides or {},
        prefix_caching=options.enable_prefix_caching,
        language_model_only=options.language_model_only,
        kernels=options.kernels,
        kv_cache_dtype=options.kv_cache_dtype,
        reproducible=options.reproducible,
        speculate=options.speculate,
        draft_folder=str(draft_folder) if draft_folder else None,
        draft_quantize=options.draft_quantize,
        draft_ngrams=options.draft_ngrams,
        simulated_step_s=None if options.simulated_step_ms is None else options.simulated_step_ms / 1000,
    )


def _pool(served: Served, role: Role, everything: Sequence[Served], adapter_store: str) -> Pool:
    """The pool of one role of a model.

    Generating models divide the cores. Embedders and rerankers work in bursts, so each of them may use all the cores.
    """
    options, layout = served.options, served.layout
    sharing_cores = [each for each in everything if each is served or each.task == served.task == "generate"]
    engine = structs.replace(
        engine_settings(options, served.folder, layout.device, served.draft_folder),
        tensor_parallel=options.tensor_parallel,
        gpu_memory_fraction=layout.gpu_memory_fraction,
        colocated_workers=sum(each.ranks for each in sharing_cores),
    )
    if options.enable_lora:
        engine = structs.replace(
            engine,
            adapter_store=adapter_store,  # only its name, which each rank turns into the folder on its own node
            max_loras=options.max_loras,
            max_lora_rank=options.max_lora_rank,
            max_cpu_loras=options.max_cpu_loras,
        )
    most = layout.workers[role]
    if role == "prefill":
        least = options.prefill_workers or 1
    else:
        least = options.workers or (1 if options.max_workers else most)
    pool = Pool(
        options.name,
        role,
        least,
        engine,
        options.max_waiting,
        served.task,
        gpu_claim=layout.gpu_claim if layout.device == "cuda" else 0,
        headroom=most - least,
        encrypt_blocks=options.kv_transfer == "encrypted",
        tokenizer=tokenizer_digest(served.folder),
        stamps=tuple(map(weights_stamp, served.own_folders)),
    )
    if options.ray_address is None:
        return pool
    return structs.replace(
        pool, cpu_claim=options.worker_cpus, snapshot=served.snapshot, draft_snapshot=served.draft_snapshot
    )
