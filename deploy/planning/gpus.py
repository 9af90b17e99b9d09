"""Counts and checks this machine's GPUs, without starting Ray, torch or CUDA in this process."""

import sys
from itertools import takewhile

from ...worker.driver import find_driver
from ...worker.settings import Device, Kernels
from .child_check import check_in_child


def count_gpus() -> int:
    """The number of GPUs that Ray can hand out and CUDA can then open."""
    from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager as Nvidia

    visible = Nvidia.get_current_process_visible_accelerator_ids()
    # Ray takes the customary CUDA_VISIBLE_DEVICES=-1 for a GPU. CUDA stops reading at such an entry.
    allowed = sys.maxsize if visible is None else len(list(takewhile(lambda each: each and each[0] != "-", visible)))
    installed = Nvidia.get_current_node_num_accelerators()
    if allowed and not installed:
        find_driver()  # raises if the driver is only off the linker's path, which Ray takes for having no GPU
    return min(installed, allowed)


def check_device(device: Device, kernels: Kernels) -> None:
    """Raises `SetupError` if a worker would find the driver, the cards or the compiler wanting."""
    if device == "cuda":
        check_in_child("tokenyard.worker.ops.cuda.requirements", "check_requirements", kernels)
