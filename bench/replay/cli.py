"""The `tokenyard replay` command."""

import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ...protocol.errors import SetupError
from ...protocol.routing import Disaggregate
from ...worker.runner.simulated_timing import Timing
from .settings import PolicyName, Setup

_SETUP, _TIMING = Setup(), Timing()
_PLOT = Path("replay.svg")
_PLOT_HELP = "Where to write the plot, as SVG. Default: replay.svg, numbered if that exists, or nowhere with --json."


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value:g} is not a number above 0.")
    return value


def _not_negative(value: float) -> float:
    return value and _positive(value)


def _figure(meaning: str, check: Callable[[float], float] = _positive) -> Any:
    return typer.Option(help=meaning, callback=check)


def replay(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="Requests in Mooncake's format, one a line.")],
    workers: Annotated[int, typer.Option(min=1, help="Workers that decode.")] = _SETUP.workers,
    speed: Annotated[float, _figure("Requests arrive this many times as fast.")] = 1.0,
    policy: Annotated[list[PolicyName] | None, typer.Option(help="Repeat it for several. Default: all.")] = None,
    prefill_workers: Annotated[int, typer.Option(min=0, help="More workers, in the prefill pool.")] = 0,
    disaggregate: Annotated[Disaggregate, typer.Option(help="When the default policy uses that pool.")] = "auto",
    block_size: Annotated[int | None, typer.Option(min=1, help="Tokens for each hash id. Default: inferred.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help=_PLOT_HELP)] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    kv_tokens: Annotated[int, _figure("Tokens of KV that a worker holds.")] = _TIMING.kv_tokens,
    prefill_tokens_per_s: Annotated[float, _figure("A worker's speed at prompts.")] = _TIMING.prefill_tokens_per_s,
    step_ms: Annotated[float, _figure("What any step takes.")] = _TIMING.step_base_s * 1e3,
    context_token_ns: Annotated[
        float, _figure("Added by each token of context.", _not_negative)
    ] = _TIMING.context_token_s * 1e9,
    fetch_gb_per_s: Annotated[float, _figure("The speed of a worker's link.")] = _TIMING.fetch_bytes_per_s / 1e9,
    kv_bytes_per_token: Annotated[int, _figure("What a fetch moves.")] = _TIMING.kv_bytes_per_token,
    max_num_seqs: Annotated[int, _figure("Sequences that a worker runs at once.")] = _SETUP.max_sequences,
    max_num_batched_tokens: Annotated[int, _figure("Tokens in a step.")] = _SETUP.max_step_tokens,
    host_kv_tokens: Annotated[int, _figure("Tokens in a worker's host tier.", _not_negative)] = _SETUP.host_tokens,
    host_gb_per_s: Annotated[float, _figure("The speed of loads from it.")] = _TIMING.copy_bytes_per_s / 1e9,
) -> None:
    """Compare routing policies on a trace, with simulated workers in virtual time.

    The default timing is a model of an 8B network on an H100.
    """
    # Every command imports this module, and only this one should wait for what follows.
    from ..files import check_distinct, check_writable, unused_name, write_file
    from ..trace import read_trace
    from .fleet import run
    from .plot import draw
    from .report import describe, print_json, print_table

    if plot:
        if plot.suffix.lower() != ".svg":
            raise SetupError(f"--plot needs the name of an .svg file, not {plot}.")
        check_distinct({"The trace": trace, "--plot": plot})
    if plot or not as_json:
        check_writable(plot or unused_name(_PLOT))
    times = step_ms / 1e3, context_token_ns / 1e9
    fetch_bytes_per_s, host_bytes_per_s = fetch_gb_per_s * 1e9, host_gb_per_s * 1e9
    timing = Timing(kv_tokens, prefill_tokens_per_s, *times, fetch_bytes_per_s, kv_bytes_per_token, host_bytes_per_s)
    sizes = max_num_seqs, max_num_batched_tokens, host_kv_tokens
    setup = Setup(workers, prefill_workers, disaggregate, speed, timing, *sizes)
    requests = read_trace(trace, block_size, kv_tokens)

    results = {}
    for name in dict.fromkeys(policy or PolicyName):
        print(f"Replaying with the {name} policy", file=sys.stderr, flush=True)
        results[name.value] = run(requests, name, setup)
    caption = describe(trace.name, requests, setup)
    try:  # the plot comes first, since printing ends the command if its pipe has closed
        if plot or not as_json:
            write_file(plot or unused_name(_PLOT), draw(caption, results))
    finally:
        if as_json:
            print_json(results)
        else:
            print_table(caption, results)
