"""Picks tilings with Triton's autotuner. Only the time budget, and the filter on a candidate's results, are ours."""

import math
import time
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from .device import Device
from .tiling import Grid, Launcher, Tunable

_ROUNDING = 0.02  # the most that a candidate may differ from the default, as a share of the results' size


class Tuner(Launcher):
    """A `Launcher` that tunes each kernel whose name starts with `prefix`, on the arguments of its first launch."""

    def __init__(self, device: Device, reproducible: bool, deadline_s: float) -> None:
        """No candidate is tried after `deadline_s`, by `time.monotonic`."""
        super().__init__()
        self.prefix = ""
        self._device, self._reproducible, self._deadline_s = device, reproducible, deadline_s

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self._deadline_s

    def __call__(self, tunable: Tunable, grid: Grid, outputs: tuple[Tensor, ...], *inputs: object) -> None:
        def run_chosen() -> None:
            Launcher.__call__(self, tunable, grid, outputs, *inputs)

        if tunable.name.startswith(self.prefix) and tunable.name not in self.chosen and all(grid(tunable.tilings[0])):
            expected = _results(run_chosen, outputs)
            configs = {_config(tiling): tiling for tiling in tunable.tilings}
            # Its cache on disk stays off. That tells cards apart only by architecture, and would keep our infinities.
            tuned = triton.autotune(
                list(configs), tunable.key, do_bench=lambda run, quantiles: [self._time_s(run, outputs, expected)]
            )(tunable.kernel)
            tuned[grid](*outputs, *inputs, enable_fp_fusion=False)
            self.chosen[tunable.name] = configs[tuned.best_config]
        run_chosen()

    def _time_s(self, run: Callable[[], None], outputs: tuple[Tensor, ...], expected: list[Tensor]) -> float:
        """A candidate's time. It is infinity if it comes too late, does not build, or differs from the default."""
        try:
            if self.out_of_time or not self._agree(_results(run, outputs), expected):
                return math.inf
        except Exception:  # of any kind, since the compiler's passes raise RuntimeError
            return math.inf
        return self._device.time_s(run)

    def _agree(self, results: list[Tensor], expected: list[Tensor]) -> bool:
        pairs = zip(results, expected, strict=True)
        if self._reproducible:
            return all(torch.equal(result, default) for result, default in pairs)
        return all((result - default).norm() <= _ROUNDING * default.norm() for result, default in pairs)


def _config(tiling: dict[str, int]) -> triton.Config:
    sizes = {name: value for name, value in tiling.items() if name.isupper()}
    return triton.Config(sizes, **{name: value for name, value in tiling.items() if name not in sizes})


def _results(run: Callable[[], None], outputs: tuple[Tensor, ...]) -> list[Tensor]:
    """Copies of what a launch writes. What it leaves alone is 0."""
    for output in outputs:
        output.zero_()
    run()
    return [output.to(torch.float32, copy=True) for output in outputs]
