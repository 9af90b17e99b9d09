"""The geometry of a chart: round ticks, and where on the plot each value falls. `chart.html` draws it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

_MOST_TICKS = 6


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    colour: int | Literal["bad"] = 0
    style: Literal["line", "dashed", "area", "dots"] = "line"


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def place(self, value: float) -> float:
        """From 0 at the low end to 1 at the high."""
        if self.is_log:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    target: float | None = None  # on the y axis
    marked: bool = False  # whether each point of a line is a measurement of its own


def linear(label: str, values: Iterable[float], suffix: str = "") -> Axis:
    """From zero to a round number."""
    most = max(values, default=0) or 1
    power = 10.0 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if most / (power * factor) <= _MOST_TICKS)
    ticks = [step * index for index in range(math.ceil(most / step) + 1)]
    return Axis(label, 0, ticks[-1], {tick: f"{tick:,.10g}{suffix}" for tick in ticks})


def durations(label: str, values_ms: Iterable[float]) -> Axis:
    """Logarithmic, since an overloaded server's latencies are many times an idle one's."""
    known_ms = [max(value_ms, 0.1) for value_ms in values_ms] or [1.0]
    rounds = [factor * 10.0**power for power in range(-2, 14) for factor in (1, 2, 5)]
    low = max(each for each in rounds if each < min(known_ms))
    high = min(each for each in rounds if each > max(known_ms))
    ticks = [each for each in rounds if low <= each <= high]
    if len(ticks) > _MOST_TICKS + 3:
        ticks = [each for each in rounds[::3] if low <= each <= high]
    return Axis(label, low, high, {tick: duration(tick) for tick in ticks}, is_log=True)


def categories(label: str, names: Sequence[str]) -> Axis:
    """Each name stands at its index."""
    every = math.ceil(sum(len(name) + 2 for name in names) / 64)  # about as many characters as fit
    return Axis(label, -0.4, len(names) - 0.6, {index: names[index] for index in range(0, len(names), every)})


def duration(time_ms: float) -> str:
    value, unit = (time_ms / 1000, "s") if time_ms >= 1000 else (time_ms, "ms")
    return f"{float(f'{value:.3g}'):,g} {unit}"


def heights(series: Iterable[Series], *more: float | None) -> list[float]:
    return [y for each in series for _, y in each.points] + [value for value in more if value is not None]
