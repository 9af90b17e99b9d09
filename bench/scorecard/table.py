"""Writes the samples' medians as a Markdown table."""

import re
from collections.abc import Collection, Iterable, Sequence
from statistics import median

from msgspec import structs

from .rows import SERVERS, Probe, Row
from .samples import Machine, Sample
from .shares import is_bound_by_memory

_HEADINGS = ("Work", "Tokenyard", "Against", "Ratio", "Each run", "Bar", "Verdict", "Share of the machine")
_TIMES = "\N{MULTIPLICATION SIGN}"


def markdown(rows: Iterable[Row], entries: Sequence[Sample | Machine], peers: Collection[str]) -> str:
    samples = [entry for entry in entries if isinstance(entry, Sample)]
    machine = _best_of([entry for entry in entries if isinstance(entry, Machine)])
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *(_cells(row, samples, peers, machine) for row in rows)]
    notes = ["Figures are medians; rates are in output tokens/s. Shares are Tokenyard's, then the other's."]
    if machine:
        gigabytes, gigaflops = machine.bytes_per_s / 1e9, machine.flops_per_s / 1e9
        notes.append(f"The machine's memory gives {gigabytes:.1f} GB/s, and its arithmetic {gigaflops:.0f} GFLOP/s.")
    if any(sample.simulated for sample in samples):
        notes.append("**Simulated: these figures are not a real model's.**")
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in lines), "", *notes])


def _best_of(readings: Sequence[Machine]) -> Machine | None:
    """The best reading of each of the machine's limits. One taken on a busy host would inflate every share."""
    if not readings:
        return None
    return Machine(max(each.bytes_per_s for each in readings), max(each.flops_per_s for each in readings))


def _cells(row: Row, samples: Sequence[Sample], peers: Collection[str], machine: Machine | None) -> list[str]:
    bar = f"{'≤' if row.is_a_ceiling else '≥'} {row.bar:g}{_TIMES if row.against else row.unit}"
    if row.compares_gaps:
        samples = [structs.replace(sample, value=sample.gap_p99_ms) for sample in samples]
    sides = _paired_runs([row.ours, row.against] if row.against else [row.ours], samples)
    failures = [sample.failure for sample in samples if sample.probe in row.probes and sample.failure]
    if not sides[0]:
        peer = row.missing_peer(peers)
        absence = f"skipped: no `--{peer}`" if peer else "not run"
        return [row.title, "", "", "", "", bar, f"failed: {_plain(failures[-1])}" if failures else absence, ""]

    values = [[sample.value or 0 for sample in side] for side in sides]
    if row.against:
        ours, theirs = values
        against = f"{_figure(median(theirs), row)} ({_name(row.against, row)})"
        result, each = median(ours) / median(theirs), [one / other for one, other in zip(ours, theirs, strict=True)]
    else:
        against, result, each = "", median(values[0]), values[0]
    verdict = "met" if (result <= row.bar if row.is_a_ceiling else result >= row.bar) else "**missed**"
    decimals = 3 if 0 < abs(row.bar - 1) < 0.05 else 2  # a bar this near to 1 needs the third
    return [
        row.title,
        _figure(median(values[0]), row),
        against,
        f"{result:.{decimals}f}{_TIMES}" if row.against else "",
        ", ".join(f"{one:.{decimals}f}" for one in each),
        bar,
        f"{verdict}; {len(failures)} failed" if failures else verdict,
        _shares(row, sides, machine) if machine else "",
    ]


def _paired_runs(probes: Sequence[Probe], samples: Sequence[Sample]) -> list[list[Sample]]:
    """Each probe's samples, from the runs in which all of them succeeded."""
    by_run = [{each.run: each for each in samples if each.probe == probe and each.value} for probe in probes]
    runs = [run for run in by_run[0] if all(run in side for side in by_run)]
    return [[side[run] for run in runs] for side in by_run]


def _name(against: Probe, row: Row) -> str:
    return "greedy" if row.ours.sampled else SERVERS[against.server].label


def _figure(value: float, row: Row) -> str:
    return f"{value:,.{3 if row.ours.work == 'perplexity' else 1}f}{row.unit}"


def _shares(row: Row, sides: Sequence[Sequence[Sample]], machine: Machine) -> str:
    if row.is_a_ceiling or sides[0][0].demand_per_s is None:
        return ""
    by_memory = is_bound_by_memory(row.ours.work)
    limit, name = (machine.bytes_per_s, "bandwidth") if by_memory else (machine.flops_per_s, "arithmetic")
    shares = " and ".join(f"{median(sample.demand_per_s or 0 for sample in side) / limit:.0%}" for side in sides)
    return f"{shares} of {name}"


def _plain(text: str) -> str:
    """Escapes a server's text, so that Markdown acts on none of it."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", text)
