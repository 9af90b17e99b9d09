"""Draws each policy's distributions of time to first token and time per token, as SVG."""

import math
from collections.abc import Iterator
from xml.sax.saxutils import escape

import numpy as np

from .figures import Results

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # colour-blind eyes tell these apart
_WIDTH, _HEIGHT = 380, 260  # of a panel
_SHARES = np.linspace(0.001, 0.999, 200)


def draw(caption: str, results: Results) -> str:
    first_tokens_s = [[each.ttft_s for each in served] for served in results.values()]
    gaps_s = [[each.tpot_s for each in served if each.tpot_s] for served in results.values()]
    elements = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 920 400" font-family="sans-serif" font-size="13">',
        '<rect width="920" height="400" fill="white"/>',
        _text(460, 24, caption),
        *_legend(list(results)),
        *_panel(60, "Share of requests with a time to first token under", first_tokens_s),
        *_panel(510, "Share of requests with a time per output token under", gaps_s),
        "</svg>\n",
    ]
    return "\n".join(elements)


def _legend(policies: list[str]) -> Iterator[str]:
    for number, (policy, colour) in enumerate(zip(policies, _COLOURS, strict=False)):
        left = 460 + 130 * (number - len(policies) / 2)
        yield f'<path d="M{left:g} 50h24" stroke="{colour}" stroke-width="3"/>'
        yield _text(left + 30, 54, policy, "start")


def _panel(left: int, title: str, samples_s: list[list[float]]) -> Iterator[str]:
    """Cumulative distributions, over a logarithmic axis of whole decades."""
    if not all(samples_s):
        return
    curves = np.log10([np.quantile(sample, _SHARES) for sample in samples_s])
    first, last = math.floor(curves.min()), math.floor(curves.max()) + 1
    decade_width = _WIDTH / (last - first)
    yield f'<g transform="translate({left} 76)">'
    for percent in range(0, 101, 25):
        y = _HEIGHT * (1 - percent / 100)
        yield f'<path d="M0 {y:g}h{_WIDTH}" stroke="#ddd"/>' + _text(-8, y + 4, f"{percent}%", "end")
    for power in range(first, last + 1):
        x, label = (power - first) * decade_width, f"{10.0**power:g} s" if power >= 0 else f"{10.0 ** (power + 3):g} ms"
        yield f'<path d="M{x:g} 0v{_HEIGHT}" stroke="#ddd"/>' + _text(x, _HEIGHT + 18, label)
    for curve, colour in zip(curves, _COLOURS, strict=False):
        points = zip((curve - first) * decade_width, _HEIGHT * (1 - _SHARES), strict=True)
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
    yield _text(_WIDTH / 2, _HEIGHT + 44, title) + "</g>"


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{escape(text)}</text>'
