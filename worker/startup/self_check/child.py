"""The process that runs kernels for `verdict`. Its arguments are a device's name, a pipe's descriptor and a `Task`."""

import pkgutil
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import msgspec
import torch

from ...ops.cuda.device import Device
from ...ops.cuda.ops import CudaOps
from ...ops.cuda.plain_ops import PlainCudaOps
from ...ops.cuda.tiling import Launcher
from ...ops.cuda.tuner import Tuner
from .operations import Mismatch, check_operation
from .steps import STEP_CHECKS
from .subject import LIBRARY_KERNELS, Check, Report, Subject, Task, Tune
from .workloads import tuning_workloads


@torch.inference_mode()
def main(device_name: str, descriptor: str, encoded_task: str) -> None:
    reports, task = Connection(int(descriptor), readable=False), msgspec.json.decode(encoded_task, type=Task)
    device = pkgutil.resolve_name(device_name)()
    reports.send_bytes(msgspec.json.encode(Report()))
    for report in _tune(device, task) if isinstance(task, Tune) else _check(device, task):
        reports.send_bytes(msgspec.json.encode(report))


def _tune(device: Device, task: Tune) -> Iterator[Report]:
    tuner = Tuner(device, task.subject.reproducible, time.monotonic() + task.budget_s)
    ops = _ops(device, task.subject, tuner, list(LIBRARY_KERNELS))  # our kernels may have to do their work
    for tuner.prefix, work in tuning_workloads(ops, task.subject, device.properties):
        if tuner.out_of_time:
            break
        work()
        yield Report(tuner.chosen)
    yield Report()


def _check(device: Device, task: Check) -> Iterator[Report]:
    launcher = Launcher(task.tilings)
    for name in task.names:
        torch.manual_seed(0)
        try:
            if name in STEP_CHECKS:
                STEP_CHECKS[name](_ops(device, task.subject, launcher, task.fallbacks), task.subject)
            else:  # torch's products are kept out of the checks of our own
                fallbacks = [*task.fallbacks, *(product for product in LIBRARY_KERNELS if product != name)]
                plain = PlainCudaOps(device, task.subject.dtype, 1, task.subject.kv_dtype)
                check_operation(name, _ops(device, task.subject, launcher, fallbacks), plain, task.subject)
        except Exception as error:
            yield Report(failure=_describe(error), out_of_memory=isinstance(error, torch.OutOfMemoryError))
            return
        yield Report()


def _ops(device: Device, subject: Subject, launcher: Launcher, fallbacks: list[str]) -> CudaOps:
    return CudaOps(device, subject.dtype, 1, subject.kv_dtype, subject.reproducible, fallbacks, launcher)


def _describe(error: BaseException) -> str:
    """One line. Triton quotes the source around an error, and puts the error itself at the end of a chain."""
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(getattr(error, "error_message", None) or error).split())[:300]
    return text if isinstance(error, Mismatch) else f"it raised {type(error).__name__}: {text}"


if __name__ == "__main__":
    main(*sys.argv[1:])
