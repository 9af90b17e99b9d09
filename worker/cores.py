"""How many cores the workers on this machine have between them. Importing this does not import torch."""

import os

import psutil


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
