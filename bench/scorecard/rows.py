"""The scorecard's rows: what each measures, on which servers, and its target, the "bar"."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXPERTS_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class ServerConfig(NamedTuple):
    """A server that rows can measure: Tokenyard with some flags, or a peer."""

    label: str
    flags: tuple[str, ...] | None  # of `tokenyard serve`. A peer has none, since the user starts it.
    model: str = SMALL_MODEL
    weight_bytes: float = 2


# Looping answers to random prompts would flatter speculation, so it is off outside its own rows.
_PLAIN = ("--speculate", "0")
SERVERS = {
    "plain": ServerConfig("Tokenyard, `--speculate 0`", _PLAIN),
    "default": ServerConfig("Tokenyard", ()),
    "int8": ServerConfig("Tokenyard, int8", (*_PLAIN, "--quantize", "int8"), weight_bytes=1),
    "large": ServerConfig("Tokenyard, 360M", _PLAIN, LARGE_MODEL),
    "granite": ServerConfig("Tokenyard, Granite", _PLAIN, EXPERTS_MODEL),
    "paced": ServerConfig(
        "Tokenyard", (*_PLAIN, "--engine", "simulated", "--simulated-step-ms", "6", "--workers", "2")
    ),
    "llama-f16": ServerConfig("llama.cpp, F16", None),
    "llama-q8": ServerConfig("llama.cpp, Q8_0", None, weight_bytes=34 / 32),
    "llama-360m": ServerConfig("llama.cpp, F16", None, LARGE_MODEL),
    "llama-granite": ServerConfig("llama.cpp, F16", None, EXPERTS_MODEL),
    "dynamo": ServerConfig("Dynamo", None),
}


class Probe(Struct, frozen=True):
    """One figure to measure on one server. Rows that name the same probe share its runs."""

    server: str
    work: str  # a workload of `tokenyard bench`, or one of the `UNITS`
    sampled: bool = False  # at temperature 0.7 and top-p 0.9, and not greedy

    def __str__(self) -> str:
        return f"{self.work}{', sampled,' if self.sampled else ''} on {self.server}"


UNITS = {"token-cpu": " µs", "request-cpu": " µs", "start": " s", "perplexity": ""}
"""The units of the figures that are better when lower. All the others are output tokens a second."""


class Row(NamedTuple):
    """One row of the scorecard: Tokenyard's figure, the figure that it is compared with, and the target."""

    name: str
    title: str
    ours: Probe
    against: Probe | None
    bar: float  # for the ratio, or with nothing to be against, for the figure
    compares_gaps: bool = False  # the p99 gap between tokens in the probes' runs, in place of their rates

    @property
    def probes(self) -> list[Probe]:
        return [self.against, self.ours] if self.against else [self.ours]

    @property
    def is_a_ceiling(self) -> bool:
        """Whether lower is better, so that the bar is an upper limit."""
        return self.compares_gaps or self.ours.work in UNITS

    @property
    def unit(self) -> str:
        return " ms" if self.compares_gaps else UNITS.get(self.ours.work, "")

    def missing_peer(self, given: Collection[str]) -> str | None:
        """The name of the peer that this row needs, if it is not among those `given`."""
        peer = self.against and self.against.server
        return peer if peer and SERVERS[peer].flags is None and peer not in given else None


def _row(name: str, title: str, work: str, ours: str, against: str, bar: float, gaps: bool = False) -> Row:
    return Row(name, title, Probe(ours, work), Probe(against, work), bar, gaps)


ROW_GROUPS = [
    [
        _row("single", "`single`", "single", "plain", "llama-f16", 1.4),
        _row("batch", "`batch`", "batch", "plain", "llama-f16", 2),
        _row("prefix", "`prefix`", "prefix", "plain", "llama-f16", 4),
        _row("mixed", "`mixed`", "mixed", "default", "llama-f16", 1),
        *(
            _row(f"gap-{work}", f"p99 gap in `{work}`", work, "default", "llama-f16", 1, gaps=True)
            for work in ("batch", "mixed")
        ),
        Row("top-p", "`batch` at 0.7, top-p 0.9", Probe("plain", "batch", sampled=True), Probe("plain", "batch"), 0.9),
        _row("rewrite", "`rewrite` with speculation", "rewrite", "default", "plain", 1.8),
        *(
            _row(f"speculation-{work}", f"`{work}` with speculation", work, "default", "plain", 0.97)
            for work in ("single", "batch", "prefix")
        ),
    ],
    [_row("int8", "`single` with int8", "single", "int8", "llama-q8", 1.3)],
    [_row("perplexity", "Perplexity with int8", "perplexity", "int8", "plain", 1.01)],
    [
        _row("token-cpu", "Frontend and router CPU, per token", "token-cpu", "paced", "dynamo", 0.7),
        _row("request-cpu", "The same, per request", "request-cpu", "paced", "dynamo", 1),
    ],
    [Row("start", "Start, with model and kernels cached", Probe("default", "start"), None, 20)],
    [_row("batch-360m", "`batch` on the 360M model", "batch", "large", "llama-360m", 1.3)],
    [
        _row(f"{work}-granite", f"`{work}` on Granite", work, "granite", "llama-granite", 1.3)
        for work in ("single", "batch")
    ],
]
"""The rows, in groups that are measured together: a group's rows take turns, with only their servers up."""

ROWS = {row.name: row for group in ROW_GROUPS for row in group}


def turns(rows: Iterable[Row]) -> list[Probe]:
    """The order of probes in one run: each once, next to those it is compared with, since a machine's speed drifts."""
    by_work: dict[str, dict[Probe, None]] = {}
    for row in rows:
        by_work.setdefault(row.ours.work, {}).update(dict.fromkeys(row.probes))
    return [probe for probes in by_work.values() for probe in probes]
