"""The `tokenyard check` command. Its flags are those of `serve` that decide what a worker computes."""

import inspect
from typing import Annotated, Any

import typer

from ...deploy.flags.options import EngineOptions

_FLAGS = (
    *("revision", "download_dir", "hf_overrides", "device", "dtype", "quantize", "kv_cache_dtype", "kernels"),
    *("reproducible", "max_model_len", "gpu_memory_fraction"),
)
_MODEL = typer.Argument(
    metavar="MODEL", envvar="TOKENYARD_MODEL", help="A folder, or a name in the Hub's cache. Default: random weights."
)


def check(model: Annotated[str | None, _MODEL] = None, **flags: Any) -> None:
    """Show what this machine can do, check that it computes rightly, and time it.

    It downloads nothing. It exits with 1 if a worker could not start, if a kernel fails the self-check, or if the
    logprobs differ from transformers' by more than rounding.

    On a GPU it runs the self-check afresh, which also fills the tuner's cache for a later `serve`. Each speed is timed
    once, at a short context and with speculation off.
    """
    from .command import run  # every command imports this module, and only this one needs torch

    if not run(EngineOptions(model=model, **flags)):
        raise typer.Exit(1)


# Typer takes a function's signature for the command's parameters.
_OWN, _SHARED = inspect.signature(check).parameters, inspect.signature(EngineOptions).parameters
vars(check)["__signature__"] = inspect.Signature([_OWN["model"], *(_SHARED[name] for name in _FLAGS)])
