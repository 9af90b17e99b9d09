"""Writes a replay's figures for people or for programs."""

from ..output import as_json, number, plain_console, plain_table
from ..trace import Trace
from .figures import Results, summarize
from .settings import Setup

# A field of `Figures`, with its heading, its scale and its decimal places.
_COLUMNS = {
    "hit_rate": ("Cache hits, %", 100, 1),
    "ttft_mean_s": ("First token, mean s", 1, 3),
    "ttft_p99_s": ("First token, p99 s", 1, 3),
    "tpot_mean_s": ("Per token, mean ms", 1000, 1),
}


def describe(name: str, trace: Trace, setup: Setup) -> str:
    prefill = f" and {setup.prefill_workers} for prefill" if setup.prefill_workers else ""
    host = f", each with {setup.host_tokens:,} tokens in host memory" if setup.host_tokens else ""
    return (
        f"{name}: {len(trace.requests):,} requests in blocks of {trace.block_size}, at {setup.speed:g}x speed, "
        f"on {setup.workers} simulated worker{'s' * (setup.workers > 1)}{prefill}{host}"
    )


def print_json(results: Results) -> None:
    print(as_json({policy: summarize(served) for policy, served in results.items()}))


def print_table(caption: str, results: Results) -> None:
    table = plain_table("Policy")
    for heading, _, _ in _COLUMNS.values():
        table.add_column(heading.replace(", ", ",\n"), justify="right")
    for policy, served in results.items():
        figures = summarize(served)
        table.add_row(policy, *(_cell(getattr(figures, field), *style) for field, (_, *style) in _COLUMNS.items()))
    console = plain_console()
    console.print(caption, soft_wrap=True)
    console.print(table)


def _cell(value: float | None, scale: int, decimals: int) -> str:
    return number(value and value * scale, decimals)
