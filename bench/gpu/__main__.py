"""python -m tokenyard.bench.gpu [PART ...]

A part is a name in `PARTS` or `KERNEL_PARTS`, or `all`. The default is `throughput`. It takes no flags, so that it
needs no package that the engine does not.
"""

import sys

import torch

from ...protocol.errors import SetupError
from ...worker.driver import find_driver
from ...worker.ops.cuda.device import Gpu
from ...worker.ops.cuda.requirements import check_requirements
from .kernels import KERNEL_PARTS, KernelPart, run_kernel_part
from .parts import PARTS, Part
from .runs import run_part


def run_parts(names: list[str]) -> bool:
    """Returns whether every engine ran and, on an H100, whether the bars were met."""
    parts: dict[str, Part | KernelPart] = {**PARTS, **KERNEL_PARTS}
    if unknown := [name for name in names if name not in ("all", *parts)]:
        raise SetupError(f"There is no part {unknown[0]!r}. The parts that measure speed are {', '.join(parts)}.")
    check_requirements()
    driver = find_driver()
    assert driver is not None
    card = driver.cards()[0].name  # torch would give this process a context, and take memory from the engines
    has_bars = "H100" in card
    print(f"{card}, torch {torch.__version__}.", *([] if has_bars else ["The bars are an H100's, and do not bind it."]))
    passed = True
    for name in parts if "all" in names else names:
        print(f"{name}: {(part := parts[name]).title}", flush=True)
        outcome = run_part(part, "cuda") if isinstance(part, Part) else run_kernel_part(part, Gpu)
        passed &= outcome.ran and (outcome.met or not has_bars)
    return passed


if __name__ == "__main__":
    try:
        sys.exit(0 if run_parts(sys.argv[1:] or ["throughput"]) else 1)
    except SetupError as error:
        sys.exit(f"Error: {error}")
