"""The geometry of a chart: round ticks, and where on the plot each value falls. `chart.html` draws it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

PALETTE = [
    ("#0072b2", "#56b4e9"),
    ("#e07b1a", "#e07b1a"),
    ("#009e73", "#009e73"),
    ("#cc79a7", "#cc79a7"),
    ("#8a6fd6", "#8a6fd6"),
    ("#9a8f2a", "#9a8f2a"),
]
"""The series' colours, each on a light and on a dark page. Colour-blind eyes tell them apart."""

_MOST_TICKS = 6


@dataclass(frozen=True)
class Series:
    """One line, area or scatter in a chart. A numbered `colour` is an index into `PALETTE`."""

    name: str
    points: Sequence[tuple[float, float]]
    colour: int | Literal["bad"] = 0
    style: Literal["line", "dashed", "area", "dots"] = "line"


@dataclass(frozen=True)
class Axis:
    """An axis's range, and the text at each of its ticks."""

    label: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, value: float) -> float:
        """Where a value falls on the axis, from 0 at the low end to 1 at the high."""
        if self.is_log:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    """Some series on a pair of axes, with an optional horizontal line for a target."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    target: float | None = None  # on the y axis
    marked: bool = False  # whether each point of a line is a measurement of its own


def linear(label: str, values: Iterable[float], suffix: str = "") -> Axis:
    """A linear axis from zero to a round number at or above all the values."""
    most = max(values, default=0) or 1
    power = 10.0 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if most / (power * factor) <= _MOST_TICKS)
    ticks = [step * index for index in range(math.ceil(most / step) + 1)]
    return Axis(label, 0, ticks[-1], {tick: f"{tick:,.10g}{suffix}" for tick in ticks})


def durations(label: str, values_ms: Iterable[float]) -> Axis:
    """An axis for milliseconds. It is logarithmic, since an overloaded server's latencies dwarf an idle one's."""
    known_ms = [max(value_ms, 0.1) for value_ms in values_ms] or [1.0]
    rounds = [factor * 10.0**power for power in range(-2, 14) for factor in (1, 2, 5)]
    low = max(each for each in rounds if each < min(known_ms))
    high = min(each for each in rounds if each > max(known_ms))
    ticks = [each for each in rounds if low <= each <= high]
    if len(ticks) > _MOST_TICKS + 3:
        ticks = [each for each in rounds[::3] if low <= each <= high]
    return Axis(label, low, high, {tick: duration(tick) for tick in ticks}, is_log=True)


def categories(label: str, names: Sequence[str]) -> Axis:
    """An axis on which each name stands at its index. If they do not all fit, only some are labelled."""
    every = math.ceil(sum(len(name) + 2 for name in names) / 64)  # about as many characters as fit
    return Axis(label, -0.4, len(names) - 0.6, {index: names[index] for index in range(0, len(names), every)})


def duration(time_ms: float) -> str:
    """Formats a time to three significant digits, in milliseconds or seconds."""
    value, unit = (time_ms / 1000, "s") if time_ms >= 1000 else (time_ms, "ms")
    return f"{float(f'{value:.3g}'):,g} {unit}"


def heights(series: Iterable[Series], *more: float | None) -> list[float]:
    """Every y value in the series, and those of `more` that are not None."""
    return [y for each in series for _, y in each.points] + [value for value in more if value is not None]
