"""Starts a small fleet with named keys, runs the scenarios on it, and holds their figures to the targets.

Each scenario runs a second time with all its traffic under one key, which shows what the fleet would do without shares.
"""

import asyncio
import contextlib
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import typer

from ...deploy.console.api_endpoint import ApiEndpoint
from ...protocol.secret import new_secret
from ..client import Client, connect
from ..script import run_script
from ..serving import serving
from .scenarios import FLOOD, WARM_UP_SHARE, Scenarios, Waits
from .traffic import BULK_CHOICES, BULK_PROMPTS

WEIGHTS = {"light": 1, "greedy": 1, "favoured": 3}
SLOTS, MAX_WAITING = 8, 16  # of each worker; so few that a client on the same machine can offer ten times the capacity
MAX_SHARE_ERROR = 0.1
MIN_THROUGHPUT = 0.95

WINDOWS = ("own keys", "one key", "one key", "own keys", "own keys", "one key")
"""The order of the measurements of throughput. They alternate because a machine's speed drifts by several percent."""


def main(
    model: Annotated[str, typer.Argument()] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    engine: Literal["simulated", "torch"] = "simulated",
    workers: Annotated[int, typer.Option(min=1)] = 2,
    output_tokens: Annotated[int, typer.Option(min=4, help="Of a greedy key's mean request.")] = 192,
    seconds: Annotated[float, typer.Option(min=1, help="Of a flood. The other measurements scale with it.")] = 12,
) -> None:
    """Measure how a fleet is shared between keys, and exit with 1 if a target is missed.

    Each p99 rests on the slowest few requests, so it varies from run to run.
    """
    flags = {"engine": engine, "workers": workers, "max-num-seqs": SLOTS, "max-waiting": MAX_WAITING}
    arguments = [model, *(f"--{name}={value}" for name, value in flags.items())]
    if not asyncio.run(_run(arguments, Scenarios(output_tokens, workers * SLOTS), seconds)):
        raise typer.Exit(1)


async def _run(arguments: list[str], scenarios: Scenarios, duration_s: float) -> bool:
    keys = {name: new_secret() for name in WEIGHTS}
    async with contextlib.AsyncExitStack() as stack:
        key_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.toml")
        tables = (f'[[keys]]\nname = "{name}"\nkey = "{key}"\nweight = {WEIGHTS[name]}\n' for name, key in keys.items())
        key_file.write_text("".join(tables))
        url, _ = await stack.enter_async_context(serving([*arguments, f"--api-key-file={key_file}"]))
        clients = [await stack.enter_async_context(connect(ApiEndpoint.parse(url, key))) for key in keys.values()]
        light, greedy, favoured = clients
        await light.warm_up()
        print(light.server)
        await scenarios.measure_capacity(greedy, duration_s / 3)
        shares_hold = await _check_shares(scenarios, greedy, favoured, duration_s)
        return await _check_waits(scenarios, light, greedy, duration_s) and shares_hold


async def _check_shares(scenarios: Scenarios, greedy: Client, favoured: Client, duration_s: float) -> bool:
    senders = {"own keys": [greedy, favoured], "one key": [greedy, greedy]}
    windows: dict[str, list[list[float]]] = {kind: [] for kind in senders}  # each has a rate for each sender
    for kind in WINDOWS:
        windows[kind].append(await scenarios.shares(senders[kind], duration_s / 2, WARM_UP_SHARE * duration_s))
    fair, one_key = ([fmean(rates) for rates in zip(*each, strict=True)] for each in windows.values())
    wanted = WEIGHTS["favoured"] / WEIGHTS["greedy"]
    ratio, throughput = _ratio(fair[1], fair[0]), _ratio(sum(fair), sum(one_key))
    is_shared, is_fast = abs(ratio / wanted - 1) <= MAX_SHARE_ERROR, throughput >= MIN_THROUGHPUT
    print(f"Two greedy keys, whose weights are 1:{wanted:g}")
    print(f"  own keys: tokens 1:{ratio:.2f} {_verdict(is_shared)}")
    print(f"            {sum(fair):.0f} tokens/s, {throughput:.1%} of one key's {_verdict(is_fast)}")
    print(f"  one key:  tokens 1:{_ratio(one_key[1], one_key[0]):.2f}, {sum(one_key):.0f} tokens/s")
    for kind, each in windows.items():
        print(f"  tokens/s in each window with {kind}: {', '.join(f'{sum(rates):.0f}' for rates in each)}")
    return is_shared and is_fast


async def _check_waits(scenarios: Scenarios, light: Client, greedy: Client, duration_s: float) -> bool:
    idle = await scenarios.idle(light, duration_s / 2)
    bound_s = 2 * (idle.first_token_p99_s or 0) + 3 * scenarios.step_s
    print(f"A light key on the idle fleet: {_describe(idle)}")
    print(f"A loaded step takes {1000 * scenarios.step_s:.1f} ms, so its bound is {1000 * bound_s:.0f} ms")
    loads = {
        f"{FLOOD} times the capacity of {scenarios.requests_per_s:.1f} requests/s": scenarios.flood,
        f"one request of {BULK_PROMPTS} prompts with n={BULK_CHOICES}": scenarios.bulk,
    }
    verdicts = []
    for name, scenario in loads.items():
        print(f"Beside {name}")
        waits = await scenario(light, greedy, duration_s)
        verdicts.append(not waits.refused and (waits.first_token_p99_s or 0) <= bound_s)
        print(f"  own keys: {_describe(waits)} {_verdict(verdicts[-1])}")
        print(f"  one key:  {_describe(await scenario(greedy, greedy, duration_s / 4))}")
    return all(verdicts)


def _ratio(rate: float, other_rate: float) -> float:
    """The ratio of two rates. If the second is zero it is NaN, which meets no target."""
    return rate / other_rate if other_rate else math.nan


def _describe(waits: Waits) -> str:
    wait = "" if waits.first_token_p99_s is None else f", p99 first token {1000 * waits.first_token_p99_s:.0f} ms"
    return f"{waits.refused} of {waits.sent} refused{wait}"


def _verdict(is_met: bool) -> str:
    return "(met)" if is_met else "(MISSED)"


if __name__ == "__main__":
    run_script(main)
