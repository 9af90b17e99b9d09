"""What a worker is told when it starts. Importing this does not import torch."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ..protocol.routing import Role, WorkerId

Device: TypeAlias = Literal["cpu", "cuda"]
Dtype: TypeAlias = Literal["auto", "bfloat16", "float16", "float32"]
EngineKind: TypeAlias = Literal["torch", "simulated"]
Kernels: TypeAlias = Literal["auto", "torch"]
KVCacheDtype: TypeAlias = Literal["auto", "fp8"]
Quantize: TypeAlias = Literal["none", "int8", "fp8"]


class EngineSettings(Struct, frozen=True):
    """What a worker's engine is built from.

    None leaves a choice to the engine, which knows the model and the device.
    """

    folder: str
    kind: EngineKind = "torch"
    device: Device = "cpu"
    dtype: Dtype = "auto"
    hf_overrides: dict[str, Any] = {}  # fields that replace those of config.json
    tensor_parallel: int = 1
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None  # for each rank
    kv_offloading_bytes: int = 0  # of host memory, for all ranks together
    kv_disk_path: str | None = None
    kv_disk_bytes: int = 0  # for all the workers that share that folder
    gpu_memory_fraction: float = 0.9
    colocated_workers: int = 1  # the processes that divide this machine's cores and memory, this one included
    memory_share_bytes: int | None = None  # all that a CPU rank may hold; by default what is free is divided
    prefix_caching: bool = True
    language_model_only: bool = False  # no vision tower is loaded
    quantize: Quantize = "none"
    kernels: Kernels = "auto"  # "torch" takes the plain version of every operation
    kv_cache_dtype: KVCacheDtype = "auto"  # "auto" is the activations' type
    reproducible: bool = False  # on a GPU, a row's bits do not depend on its batch; on a CPU they never do
    speculate: int | None = None  # the most tokens drafted for a sequence in one step
    draft_folder: str | None = None  # of a small model that proposes draft tokens
    draft_quantize: Quantize = "none"
    draft_ngrams: bool = False  # n-grams are drafted even on a device whose default is no drafts
    adapter_store: str | None = None  # the folder of packed adapters on this node; with None, no adapter is run
    max_loras: int | None = None  # the adapters on the device, and so in one batch
    max_lora_rank: int | None = None
    max_cpu_loras: int | None = None  # the adapters in host memory, which on a CPU includes those in the slots
    simulated_step_s: float | None = None  # every step of a simulated engine takes this long, whatever it holds


class WorkerSettings(Struct, frozen=True):
    """A worker's place in the fleet, and the settings of its engine."""

    id: WorkerId
    model_name: str
    router_address: str
    engine: EngineSettings
    role: Role = "both"
    host: str = "127.0.0.1"  # the worker listens on this address, and tells its peers to use it
    max_waiting: int = 1024  # sequences in the queue, past which new requests are refused
    encrypt_blocks: bool = True  # in a cluster with a secret
    use_nixl: bool = True  # if it is installed
