"""The flags of `tokenyard bench`. Where `vllm bench serve` has the same one, the name is the same."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from .workloads import DEFAULT_WORKLOADS, WORKLOADS, describe

TARGETS = ("ttft", "tpot", "e2el")

API_KEY_HELP = (
    "Repeat it to give one for each URL, in order, with '' for none. Default: TOKENYARD_API_KEY, which goes only to "
    "loopback and to the server in TOKENYARD_URL."
)
_WORKLOAD_HELP = "\n\n".join(
    [
        f"What to run. Repeat it for several; the default is {', '.join(DEFAULT_WORKLOADS)}.",
        *(f"{name}: {describe(name)}" for name in WORKLOADS),
    ]
)


def _flag(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, **settings)


def _amount(metavar: str, help: str, *names: str, may_be_zero: bool = False, most: float = 1e9) -> Any:
    """A number in a range. Typer's own `min` and `max` would let `nan` through."""

    def check(value: float | None) -> float | None:
        if value is not None and not (0 < value <= most or (may_be_zero and value == 0)):
            raise typer.BadParameter(
                f"{value:g} is not a number {'from' if may_be_zero else 'above'} 0, up to {most:g}."
            )
        return value

    return _flag(metavar, help, *names, callback=check)


@dataclass(frozen=True)
class _CommonOptions:
    arguments: Annotated[list[str], typer.Argument(metavar="URL", help="Several take turns, and are compared.")]
    workload: Annotated[list[str] | None, _flag("NAME", _WORKLOAD_HELP)] = None
    runs: Annotated[int, _flag("N", "Repeat everything this often.", min=1)] = 1
    seed: Annotated[int | None, _flag("N", "The first run's seed; later runs count up. Default: fresh.")] = None
    model: Annotated[str | None, _flag("NAME", "Default: the first on each server that generates.")] = None
    api_key: Annotated[list[str] | None, _flag("KEY", API_KEY_HELP)] = None
    temperature: Annotated[float, _amount("T", "0 is greedy.", may_be_zero=True)] = 0.0
    top_p: Annotated[float, _amount("P", "1 keeps every token.", may_be_zero=True, most=1)] = 1.0
    timeout_s: Annotated[
        float, _amount("SECONDS", "How long a request may make no progress.", "--timeout", most=math.inf)
    ] = 300
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")] = False
    result_filename: Annotated[Path | None, _flag("FILE", "Also write the JSON here.")] = None
    report: Annotated[Path | None, _flag("FILE", "Also write an HTML report with plots here.")] = None


@dataclass(frozen=True)
class BenchOptions(_CommonOptions):
    """Measure the speed of OpenAI-compatible servers.

    By default it runs fixed workloads. Any flag from --request-rate on makes it a load test, which holds every
    request's timings in memory, at about 32 bytes a token.

    Each server first gets one request that is not measured, and each request has a new connection. A request fails on
    an error, a timeout or an incomplete stream, and the exit status is then 1.
    """

    request_rate: Annotated[
        list[str] | None, _flag("R[,R...]", "Requests (or chats) started a second. Several make a sweep. Default: inf.")
    ] = None
    burstiness: Annotated[
        float | None, _amount("SHAPE", "1, the default, is Poisson; less is burstier; inf is even.", most=math.inf)
    ] = None
    max_concurrency: Annotated[
        list[str] | None, _flag("N[,N...]", "The most requests (or chats) open at once. Several make a sweep.")
    ] = None
    duration: Annotated[float | None, _amount("SECONDS", "How long each stage goes on starting requests.")] = None
    num_prompts: Annotated[
        int | None, _flag("N", "Requests (or chats) a stage. Default: 100, without --duration or --trace.", min=1)
    ] = None

    random_input_len: Annotated[
        int | None, _flag("N", "Tokens in a prompt. Default: 128.", "--random-input-len", "--input-len", min=1)
    ] = None
    random_output_len: Annotated[
        int | None, _flag("N", "Tokens in an answer. Default: 128.", "--random-output-len", "--output-len", min=1)
    ] = None
    random_prefix_len: Annotated[int | None, _flag("N", "Further tokens that every prompt starts with.", min=0)] = None
    random_range_ratio: Annotated[
        float | None, _amount("SHARE", "Lengths vary by up to this share.", may_be_zero=True, most=1)
    ] = None
    turns: Annotated[int | None, _flag("N", "Hold chats of this many turns, with the real answers.", min=1)] = None
    think_time: Annotated[
        float | None, _amount("SECONDS", "From an answer to the chat's next turn.", may_be_zero=True)
    ] = None

    trace: Annotated[Path | None, _flag("FILE", "Replay requests in Mooncake's format, one a line.")] = None
    speed: Annotated[list[str] | None, _flag("X[,X...]", "Speeds up the trace. Several make a sweep.")] = None
    length_scale: Annotated[float | None, _amount("X", "Multiplies the trace's lengths.", most=100)] = None
    block_size: Annotated[int | None, _flag("N", "Tokens for each of its hash ids. Default: inferred.", min=1)] = None

    goodput: Annotated[
        list[str] | None, _flag("NAME:MS...", f"Latency targets, as in ttft:500 tpot:50. Names: {', '.join(TARGETS)}.")
    ] = None
    find_max_rate: Annotated[
        bool | None, typer.Option("--find-max-rate", help="Search for the highest rate that meets --goodput.")
    ] = None
    min_good_share: Annotated[
        float | None, _amount("SHARE", "Of a rate's requests, those that must meet it. Default: 0.99.", most=1)
    ] = None
    save_detailed: Annotated[bool | None, typer.Option("--save-detailed", help="Put every request in the JSON.")] = None

    clients: Annotated[int | None, _flag("N", "Processes that share the load, as Ray actors.", min=1)] = None
    ray_address: Annotated[
        str | None, _flag("ADDRESS", "Spread the clients over this cluster's nodes. Default: a private Ray here.")
    ] = None
    client_host: Annotated[
        list[str] | None, _flag("ADDRESS", "Use only the node at this address. Repeat it for several.")
    ] = None

    @property
    def load_flags(self) -> list[str]:
        """The names of the load test's flags that were given. Any of them makes the command a load test."""
        names = [field.name for field in fields(self)[len(fields(_CommonOptions)) :]]
        return [name for name in names if getattr(self, name) not in (None, [])]

    @property
    def targets(self) -> list[str]:
        """The values of `--goodput`. In `--goodput ttft:500 tpot:50`, the second arrives among the arguments."""
        strays = [word for word in self.arguments if word.partition(":")[0] in TARGETS]
        return [*self.goodput, *strays] if self.goodput else []

    @property
    def urls(self) -> list[str]:
        return [word for word in self.arguments if word not in self.targets]
