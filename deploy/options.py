"""The flags of `tokenyard serve`. Its help, its variables and the keys of its config file all follow from this."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..protocol.routing import Disaggregate
from ..worker.settings import Dtype, EngineKind, Quantize
from .config import Config, use_config

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _flag(help: str, **limits: Any) -> Any:
    return typer.Option(help=help, **limits)


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(help=help, min=least, metavar="N")


def _with_vllm_name(ours: str, vllms: str, help: str, **limits: Any) -> Any:
    variables = ["TOKENYARD_" + name.upper().replace("-", "_") for name in (ours, vllms)]
    return typer.Option(f"--{ours}", f"--{vllms}", help=help, envvar=variables, **limits)


def _parser_flag(kind: str, what: str, *aliases: str) -> Any:
    help = f"The format of the model's {what}: a name, none or auto. Default: auto, which may find none."
    return typer.Option(f"--{kind}-parser", f"--{kind}_parser", *aliases, help=help, metavar="NAME")


@dataclass(frozen=True)
class ServeOptions:
    """Serve models behind the OpenAI API."""

    model: Annotated[
        str | None,
        typer.Argument(
            envvar="TOKENYARD_MODEL", help=f"A name on the Hugging Face Hub, or a folder. Default: {DEFAULT_MODEL}."
        ),
    ] = None
    more_models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="Others to serve with it.")] = (
        None
    )
    config: Annotated[
        Config | None,
        _flag("A TOML file of these flags.", metavar="FILE", parser=str, is_eager=True, callback=use_config),
    ] = None

    host: Annotated[str, _flag("The address to listen on.", metavar="ADDRESS")] = "127.0.0.1"
    port: Annotated[int, _flag("0 takes any free port.", min=0, max=65535, metavar="N")] = 8000
    frontends: Annotated[int, _count("HTTP processes, which share the port.")] = 1

    served_model_name: Annotated[str | None, _flag("The name for clients. Default: MODEL.", metavar="NAME")] = None
    revision: Annotated[str | None, _flag("A branch, tag or commit on the Hub.", metavar="REV")] = None
    dtype: Annotated[Dtype, _flag("The type of the weights; on a GPU, of all the arithmetic.")] = "auto"
    quantize: Annotated[Quantize, _flag("int8 rounds the weights as they load, for speed and memory.")] = "none"
    speculate: Annotated[int | None, _count("The most tokens guessed ahead of a sequence. 0 is none.", least=0)] = None
    max_model_len: Annotated[int | None, _count("Prompt and output tokens. Default: the most that fits.")] = None
    chat_template: Annotated[Path | None, _flag("Replaces the model's own template.", metavar="FILE")] = None
    tool_parser: Annotated[str | None, _parser_flag("tool", "tool calls", "--tool-call-parser")] = None
    reasoning_parser: Annotated[str | None, _parser_flag("reasoning", "reasoning")] = None
    blocked_phrases: Annotated[Path | None, _flag("Phrases that end an answer, one a line.", metavar="FILE")] = None

    device: Annotated[Literal["auto", "cpu", "cuda"], _flag("auto takes the GPUs, if there are any.")] = "auto"
    workers: Annotated[int | None, _count("Mixed or decode workers. Default: all that the GPUs hold, or 1.")] = None
    prefill_workers: Annotated[int, _count("Further workers, which compute prompts for the others.", least=0)] = 0
    disaggregate: Annotated[Disaggregate, _flag("When a prompt goes to a prefill worker; auto is if it pays.")] = "auto"
    tensor_parallel: Annotated[
        int, _with_vllm_name("tensor-parallel", "tensor-parallel-size", "GPUs for each worker.", min=1, metavar="N")
    ] = 1
    engine: Annotated[EngineKind, _flag("simulated makes up tokens and timings, and needs no weights.")] = "torch"
    simulated_step_ms: Annotated[
        float | None, _flag("A fixed time for each simulated step. Default: an H100's.", min=0, metavar="MS")
    ] = None

    gpu_memory_fraction: Annotated[
        float | None,
        _with_vllm_name(
            "gpu-memory-fraction",
            "gpu-memory-utilization",
            "A worker's share of its GPU. Default: 0.9, divided among those that share it.",
            metavar="SHARE",
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[int | None, _count("Each rank's KV cache. Default: from the free memory.")] = None
    max_num_batched_tokens: Annotated[int | None, _count("Tokens in one step of a worker.")] = None
    max_num_seqs: Annotated[int | None, _count("Sequences that a worker runs at once.")] = None
    max_waiting: Annotated[int, _count("Sequences in a worker's queue, past which requests get a 429.")] = 1024

    @property
    def source(self) -> str:
        return DEFAULT_MODEL if self.model is None else self.model

    @property
    def name(self) -> str:
        return self.served_model_name or self.source

    def each_model(self) -> "list[ServeOptions]":
        """Models that are named outside the file take the place of its list, and keep their tables in it."""
        tables = self.config.models if self.config else []
        if self.model is not None:
            by_source = {table["model"]: table for table in reversed(tables)}
            tables = [by_source.get(source, {"model": source}) for source in [self.model, *(self.more_models or ())]]
        return [replace(self, more_models=None, config=None, **table) for table in tables or [{}]]
