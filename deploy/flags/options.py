"""The flags of the commands that serve. Their help, variables and config keys are all derived from these classes.

So are the tables in docs/configuration.md, which `make docs` rewrites. A help text has a sentence "Default: …" where
the field's own default does not tell the user what happens.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import typer

from ...protocol.routing import Disaggregate, Role
from ...worker.settings import Dtype, EngineKind, Kernels, KVCacheDtype, Quantize
from ..logs import LogFormat, LogLevel, LogStyle
from .config import Config, use_config
from .values import (
    DTYPES,
    KV_CACHE_DTYPES,
    JsonObject,
    choice_parser,
    expand_json_list,
    parse_context,
    parse_object,
    parse_quantity,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _flag(help: str, metavar: str | None = None, **limits: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, **limits)


def _count(help: str, least: int = 1) -> Any:
    return _flag(help, "N", min=least)


def _quantity(help: str, parser: Callable[[str], int | None] = parse_quantity) -> Any:
    return _flag(f"{help} 8k is 8000, and 8K is 8192.", "N", parser=parser)


def _object(help: str) -> Any:
    return _flag(help, "JSON", parser=parse_object)


def _choice(help: str, choices: Mapping[str, str]) -> Any:
    return _flag(help, "|".join(choices), parser=choice_parser(choices))


def _port(help: str) -> Any:
    return _flag(help, "N", min=0, max=65535)


def _keys(help: str) -> Any:
    return _flag(help, "KEY", show_default=False)  # the default may come from --config


def _named(names: list[str], help: str, metavar: str, **limits: Any) -> Any:
    """A flag with several names, each of which has its variable."""
    variables = list(dict.fromkeys("TOKENYARD_" + name.upper().replace("-", "_") for name in names))
    return typer.Option(*(f"--{name}" for name in names), help=help, metavar=metavar, envvar=variables, **limits)


def _parser_flag(kind: str, what: str, *aliases: str) -> Any:
    help = f"The format of the model's {what}: a name, none, or auto to detect it. Default: auto."
    return _named([f"{kind}-parser", f"{kind}_parser", *aliases], help, "NAME")


_MODEL = typer.Argument(
    metavar="MODEL", envvar="TOKENYARD_MODEL", help=f"A name on the Hub, or a folder. Default: {DEFAULT_MODEL}."
)
_MORE_MODELS = typer.Argument(metavar="MORE_MODELS", help="Others to serve with it.")
_CONFIG = _flag("A TOML or YAML file of these flags.", "FILE", parser=str, is_eager=True, callback=use_config)
_HOST = _flag("The address to listen on.", "ADDRESS")
_KEEP_ALIVE = _flag("How long an idle connection stays open. Make it outlast the load balancer's.", "SECONDS", min=1)
_ALLOWED_ORIGINS = _flag(
    "Another site whose pages may call the server, or *. Repeat it for several, or give a JSON list.",
    "ORIGIN",
    callback=expand_json_list,
)
_MEDIA_DOMAINS = _flag("The hosts from which images may be fetched. Default: none.", "HOST...")
_LORA_MODULES = _flag("Adapters to serve: each a name, and a folder from peft or a Hub name.", "NAME=PATH...")
_LORA_UPDATING = typer.Option(
    help="Lets an admin key load and unload adapters.",
    envvar=["TOKENYARD_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ALLOW_RUNTIME_LORA_UPDATING"],
)
_GENERATION_CONFIG = _flag(
    "The source of sampling defaults: the model (auto), none (vllm), or a folder's generation_config.json.",
    "auto|vllm|FOLDER",
)
_MAX_MODEL_LEN = _quantity("Prompt and output tokens together. Default: auto or -1, the most that fits.", parse_context)
_ROUTER = _flag("Where the router listens.", "HOST:PORT")
_DISAGGREGATE = _flag("When a prompt goes to a prefill worker. auto sends it if the measured rates say that it pays.")
_DTYPE = _choice("The type of the weights, and on a GPU of all the arithmetic.", DTYPES)
_KV_CACHE_DTYPE = _choice(
    "fp8 halves the KV cache's memory on a GPU, and a CPU's kernels refuse it. auto is the arithmetic's type.",
    KV_CACHE_DTYPES,
)
_MODEL_ALIAS = _flag("Another name that it answers to, in which * matches anything. Repeat it for several.", "NAME")
_WORKERS = _named(
    ["workers", "min-workers"],
    "Mixed workers, or decode workers if there are prefill workers. Default: all that the GPUs hold, or 1 on a CPU.",
    "N",
    min=1,
)
_PREFILL_WORKERS = _named(
    ["prefill-workers", "min-prefill-workers"], "Further workers, which compute prompts for the others.", "N", min=0
)
_TENSOR_PARALLEL = _named(
    ["tensor-parallel", "tensor-parallel-size"], "Ranks in each worker, each a process with its own GPU.", "N", min=1
)
_GPU_MEMORY_FRACTION = _named(
    ["gpu-memory-fraction", "gpu-memory-utilization"],
    "A worker's share of its GPU's memory. Default: 0.9, divided among those that share it.",
    "SHARE",
)
_LOG_LEVEL = _flag("info logs each request, and debug follows it through the router and the workers.")
_CHAT_TEMPLATE = _flag("A Jinja template: a file, or a text that has {{ or {%. Default: the model's own.", "FILE|TEXT")
_TEMPLATE_KWARGS = _object("Variables for the template. A request's own, and its reasoning effort, override them.")
_KERNELS = _flag("torch runs every operation as plain torch, which is slower, and whose results depend on the batch.")
_SPECULATE = _count("The most draft tokens for a sequence in a step. 0 is none. Default: by model and device.", least=0)
_DRAFT_MODEL = _flag("A small model with the same tokenizer, which drafts for this one.", "MODEL")
_MAX_LORAS = _count("Adapters on a worker's device, and so in a batch. Default: 16, or fewer if memory is short.")
_MAX_CPU_LORAS = _count(
    "Adapters that a worker keeps in host memory. Default: twice --max-loras on a GPU, and the same on a CPU.", least=0
)
_ENGINE = _flag("simulated keeps the real scheduler, but makes up tokens and timings, and needs no weights.")
_SIMULATED_STEP = _flag("A fixed time for each simulated step. Default: that of an 8B model on an H100.", "MS", min=0)
_KV_CACHE_BYTES = _quantity("The size of each rank's KV cache. Default: from the free memory.")
_KV_OFFLOADING = _flag("Host memory in which each worker keeps KV beyond its cache, for all its ranks together.", "GIB")
_KV_DISK_SIZE = _flag("The most KV that a machine's workers keep on disk together. --kv-disk-path needs it.", "GIB")
_PREFIX_CACHING = _flag("Reuses the KV of prompts that begin alike. Prefill workers need it.")
_MAX_BATCHED_TOKENS = _quantity(
    "Tokens in one step. Fewer shorten the gaps that a long prompt causes in other streams. "
    "Default: 512 on a CPU and 8192 on a GPU, or fewer while a stream waits."
)
_MAX_SEQS = _count("Sequences that a worker runs at once. Default: 64 on a CPU, 256 on a GPU.")
_MAX_WAITING = _count("Sequences in a worker's queue, past which the keys that have their share get a 429.")
_KV_TRANSFER = _flag("plain sends KV between workers unencrypted, which is faster, and still asks for the secret.")
_MAX_WORKERS = _count("Lets the workers grow to this many under load, from 1 or --workers. Default: no scaling.")
_MAX_PREFILL_WORKERS = _count("Lets the prefill workers grow to this many under load. Default: no scaling.")


@dataclass(frozen=True)
class ProcessOptions:
    """The flags that every serving command has."""

    config: Annotated[Config | None, _CONFIG] = None
    log_format: Annotated[LogFormat, _flag("json writes one object a line.")] = "text"
    log_level: Annotated[LogLevel, _LOG_LEVEL] = "info"

    @property
    def logs(self) -> LogStyle:
        return LogStyle(self.log_format, self.log_level)


@dataclass(frozen=True)
class ModelOptions(ProcessOptions):
    """The flags that say which models to serve."""

    model: Annotated[str | None, _MODEL] = None
    more_models: Annotated[list[str] | None, _MORE_MODELS] = None
    served_model_name: Annotated[str | None, _flag("The name that clients use. Default: MODEL.", "NAME")] = None
    model_alias: Annotated[list[str] | None, _MODEL_ALIAS] = None
    revision: Annotated[str | None, _flag("A branch, tag or commit on the Hub. Default: main.", "REV")] = None
    download_dir: Annotated[str | None, _flag("Where models are kept. Default: the Hub's cache.", "FOLDER")] = None
    enable_lora: Annotated[bool, _flag("Lets the model run LoRA adapters.")] = False
    lora_modules: Annotated[list[str] | None, _LORA_MODULES] = None

    @property
    def source(self) -> str:
        """Where the model comes from: a name on the Hub, or a folder."""
        return DEFAULT_MODEL if self.model is None else self.model

    @property
    def name(self) -> str:
        """The name that clients ask for."""
        return self.served_model_name or self.source

    def each_model(self) -> list[Self]:
        """One set of options for each model to serve.

        Models named on the command line or in a variable replace the config file's list, but keep their tables from it.
        """
        tables = self.config.models if self.config else []
        if self.model is not None:
            by_source = {table["model"]: table for table in reversed(tables)}
            tables = [by_source.get(source, {"model": source}) for source in [self.model, *(self.more_models or ())]]
        return [replace(self, more_models=None, config=None, **table) for table in tables or [{}]]


@dataclass(frozen=True)
class HttpOptions(ModelOptions):
    """The frontends' flags."""

    host: Annotated[str, _HOST] = "127.0.0.1"
    port: Annotated[int, _port("The port for HTTP. 0 takes any free one.")] = 8000
    frontends: Annotated[int, _count("HTTP processes, which share the port.")] = 1
    api_key: Annotated[list[str] | None, _keys("A key that clients must send. Repeat it for several.")] = None
    api_key_file: Annotated[Path | None, _flag("More keys: one a line, or named in .toml or .yaml.", "FILE")] = None
    admin_key: Annotated[list[str] | None, _keys("A key to drain or reload. With none, clients on loopback may.")] = (
        None
    )
    allowed_origins: Annotated[list[str] | None, _ALLOWED_ORIGINS] = None
    allow_runtime_lora_updating: Annotated[bool, _LORA_UPDATING] = False
    otlp_traces_endpoint: Annotated[str | None, _flag("An OpenTelemetry collector for traces.", "URL")] = None

    max_images: Annotated[int, _count("The most images in one request. 0 serves text alone.", least=0)] = 100
    allowed_media_domains: Annotated[list[str] | None, _MEDIA_DOMAINS] = None

    ssl_certfile: Annotated[str | None, _flag("Serves HTTPS, with this PEM chain of certificates.", "FILE")] = None
    ssl_keyfile: Annotated[str | None, _flag("The certificate's key. Default: in the same file.", "FILE")] = None
    ssl_ciphers: Annotated[str | None, _flag("OpenSSL's ciphers for TLS 1.2. Default: Python's.", "LIST")] = None
    timeout_keep_alive: Annotated[int, _KEEP_ALIVE] = 75

    chat_template: Annotated[str | None, _CHAT_TEMPLATE] = None
    default_chat_template_kwargs: Annotated[JsonObject | None, _TEMPLATE_KWARGS] = None
    generation_config: Annotated[str, _GENERATION_CONFIG] = "auto"
    override_generation_config: Annotated[JsonObject | None, _object("Overrides for the sampling defaults.")] = None
    tool_parser: Annotated[str | None, _parser_flag("tool", "tool calls", "tool-call-parser")] = None
    reasoning_parser: Annotated[str | None, _parser_flag("reasoning", "reasoning")] = None
    blocked_phrases: Annotated[Path | None, _flag("Phrases that end an answer, one a line.", "FILE")] = None


@dataclass(frozen=True)
class EngineOptions(ModelOptions):
    """The flags of one worker's engine."""

    device: Annotated[Literal["auto", "cpu", "cuda"], _flag("auto takes the GPUs, if there are any.")] = "auto"
    dtype: Annotated[Dtype, _DTYPE] = "auto"
    quantize: Annotated[Quantize, _flag("Rounds the weights as they load, for speed and memory.")] = "none"
    hf_overrides: Annotated[JsonObject | None, _object("Fields that replace those of config.json.")] = None
    language_model_only: Annotated[bool, _flag("Loads no vision tower, and so takes no images.")] = False
    kv_cache_dtype: Annotated[KVCacheDtype, _KV_CACHE_DTYPE] = "auto"
    kernels: Annotated[Kernels, _KERNELS] = "auto"
    reproducible: Annotated[bool, _flag("On a GPU, makes a request's tokens independent of its batch.")] = False
    speculate: Annotated[int | None, _SPECULATE] = None
    draft_model: Annotated[str | None, _DRAFT_MODEL] = None
    draft_revision: Annotated[str | None, _flag("The draft model's revision. Default: main.", "REV")] = None
    draft_quantize: Annotated[Quantize, _flag("Rounds the draft model's weights as they load.")] = "none"
    draft_ngrams: Annotated[bool, _flag("Drafts from n-grams on any device, as a CPU does by default.")] = False
    max_loras: Annotated[int | None, _MAX_LORAS] = None
    max_lora_rank: Annotated[int | None, _count("The largest rank of an adapter. Default: 64.")] = None
    max_cpu_loras: Annotated[int | None, _MAX_CPU_LORAS] = None
    engine: Annotated[EngineKind, _ENGINE] = "torch"
    simulated_step_ms: Annotated[float | None, _SIMULATED_STEP] = None

    max_model_len: Annotated[int | None, _MAX_MODEL_LEN] = None
    gpu_memory_fraction: Annotated[float | None, _GPU_MEMORY_FRACTION] = None
    kv_cache_memory_bytes: Annotated[int | None, _KV_CACHE_BYTES] = None
    kv_offloading_size: Annotated[float | None, _KV_OFFLOADING] = None
    kv_disk_path: Annotated[str | None, _flag("Where a machine's workers keep KV on disk.", "FOLDER")] = None
    kv_disk_size: Annotated[float | None, _KV_DISK_SIZE] = None
    enable_prefix_caching: Annotated[bool, _PREFIX_CACHING] = True
    max_num_batched_tokens: Annotated[int | None, _MAX_BATCHED_TOKENS] = None
    max_num_seqs: Annotated[int | None, _MAX_SEQS] = None
    max_waiting: Annotated[int, _MAX_WAITING] = 1024
    kv_transfer: Annotated[Literal["encrypted", "plain"], _KV_TRANSFER] = "encrypted"


@dataclass(frozen=True)
class FleetOptions(EngineOptions):
    """The flags that size, place and scale a model's workers."""

    workers: Annotated[int | None, _WORKERS] = None
    max_workers: Annotated[int | None, _MAX_WORKERS] = None
    prefill_workers: Annotated[int, _PREFILL_WORKERS] = 0
    max_prefill_workers: Annotated[int | None, _MAX_PREFILL_WORKERS] = None
    scale_up_delay: Annotated[float, _flag("How long a pool is strained before it grows.", "SECONDS", min=1)] = 10
    scale_down_delay: Annotated[float, _flag("How long a pool is slack before it shrinks.", "SECONDS", min=1)] = 300
    tensor_parallel: Annotated[int, _TENSOR_PARALLEL] = 1

    ray_address: Annotated[str | None, _flag("A cluster's head, or auto. Default: a private Ray.", "ADDRESS")] = None
    fleet_name: Annotated[str, _flag("Tells apart fleets that share a Ray cluster.", "NAME")] = "default"
    worker_cpus: Annotated[int, _count("CPUs that each rank claims on a Ray cluster.")] = 1


@dataclass(frozen=True)
class ServeOptions(FleetOptions, HttpOptions):
    """Serve models behind the OpenAI API."""

    disaggregate: Annotated[Disaggregate, _DISAGGREGATE] = "auto"


@dataclass(frozen=True)
class FrontendOptions(HttpOptions):
    """Run the HTTP side alone, for a router elsewhere."""

    router: Annotated[str, _ROUTER] = "127.0.0.1:7000"


@dataclass(frozen=True)
class RouterOptions(ProcessOptions):
    """Run the router alone."""

    host: Annotated[str, _HOST] = "127.0.0.1"
    port: Annotated[int, _port("The port for frontends, workers and the supervisor.")] = 7000
    metrics_port: Annotated[int, _port("The port at which Prometheus finds the workers' series.")] = 7001
    disaggregate: Annotated[Disaggregate, _DISAGGREGATE] = "auto"


@dataclass(frozen=True)
class SupervisorOptions(FleetOptions):
    """Have a Ray cluster place workers, and replace and scale them."""

    router: Annotated[str, _ROUTER] = "127.0.0.1:7000"
    ray_address: Annotated[str, _flag("The head of the cluster that this machine is in, or auto.", "ADDRESS")] = "auto"


@dataclass(frozen=True)
class WorkerOptions(EngineOptions):
    """Run one worker, with no Ray and no supervisor."""

    router: Annotated[str, _ROUTER] = "127.0.0.1:7000"
    host: Annotated[str | None, _flag("Its address for peers. Default: the one towards the router.", "ADDRESS")] = None
    role: Annotated[Role, _flag("Whether it computes prompts, answers or both.")] = "both"
